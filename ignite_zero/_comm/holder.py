"""Values that one rank holds, and that the others can fetch while it is busy with something else."""

import atexit
import contextlib
import pickle
import threading
import weakref
from collections.abc import Callable, Hashable
from typing import Any, Generic, TypeVar

import torch

from ignite_zero._comm.coordinator import Coordinator
from ignite_zero._comm.group import RankGroup
from ignite_zero._comm.link import PeerLost

K = TypeVar("K", bound=Hashable)
_TAG = 2**31 - 3
_PERIOD = 0.02  # seconds between two looks at the store
_exiting = threading.Event()
_threads: weakref.WeakSet[threading.Thread] = weakref.WeakSet()


class Holder(Generic[K]):
    """Made on all ranks at once. On the rank ``index`` a thread answers, until the first meeting after this is dropped.

    A rank asks through the store, because a receive on the link cannot be given up without closing that.

    Args:
        look_up: called on that rank with a key. It returns the value, or an error for the rank that asks to raise.
    """

    def __init__(self, group: RankGroup, index: int, look_up: Callable[[K], object]) -> None:
        self._group, self._index, self._name = group, index, f"holder/{next(group.coordinator.holders)}"
        if group.connection.store and group.rank == index:
            arguments = weakref.ref(self), weakref.ref(group.coordinator), self._name, group.timeout, look_up
            _threads.add(thread := threading.Thread(target=_answer, args=arguments, daemon=True))
            thread.start()

    def fetch(self, key: K, label: str) -> Any:
        if (store := self._group.connection.store) is None:
            return None
        link, length = self._group.connection.link, torch.zeros(1, dtype=torch.int64, device="cpu")
        with self._group.waiting_for(label) as seconds:
            store.set(f"{self._name}/{store.add(self._name, 1)}", pickle.dumps((self._group.rank, key)))  # type: ignore[arg-type]
            link.finish([link.receive(length, self._index, _TAG)], seconds)
            data = bytearray(int(length))
            link.finish([link.receive(torch.frombuffer(data, dtype=torch.uint8), self._index, _TAG)], seconds)
        if isinstance(value := pickle.loads(data), Exception):
            raise value
        return value


def _answer(
    holder: weakref.ref[Holder[K]],
    reference: weakref.ref[Coordinator],
    name: str,
    timeout: float,
    look_up: Callable[[K], object],
) -> None:
    answered, meetings = 0, None  # at the time when the holder was dropped
    with contextlib.suppress(RuntimeError, PeerLost):  # a rank that has asked then names this one as missing
        while not _exiting.wait(_PERIOD) and (coordinator := reference()) and meetings in (None, coordinator.meetings):
            meetings = None if holder() else coordinator.meetings
            link, store = coordinator.connection.link, coordinator.connection.store
            while store and store.check([question := f"{name}/{answered + 1}"]):
                rank, key = pickle.loads(store.get(question))
                store.delete_key(question)
                answered += 1
                data = torch.frombuffer(bytearray(pickle.dumps(look_up(key))), dtype=torch.uint8)
                for message in (torch.tensor([len(data)]), data):
                    link.finish([link.send(message, rank, _TAG)], timeout)
            del coordinator, link, store  # they must be free to go with their process group


@atexit.register
def _stop() -> None:
    """A daemon thread that is inside torch when the interpreter ends can crash the process."""
    _exiting.set()
    for thread in list(_threads):
        thread.join(1)
