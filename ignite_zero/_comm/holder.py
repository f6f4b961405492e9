"""Values that one rank holds, and that the others can fetch while it is busy with something else."""

import atexit
import contextlib
import pickle
import threading
import weakref
from collections.abc import Callable, Hashable
from typing import Any

import torch
import torch.distributed as dist

from ignite_zero._comm.group import RankGroup
from ignite_zero._comm.link import PeerLost

_TAG = 2**31 - 3
_PERIOD = 0.02  # seconds between two looks at the store
_threads: weakref.WeakKeyDictionary[threading.Thread, threading.Event] = weakref.WeakKeyDictionary()


class Holder:
    """Made on all ranks at once. On the rank ``index``, a thread answers for as long as this object lives.

    A rank asks through the store, because a receive on the link cannot be given up without closing that.

    Args:
        look_up: called on that rank with a key. It returns the value, or ``None`` if it no longer has it.
    """

    def __init__(self, group: RankGroup, index: int, look_up: Callable[[Any], object]) -> None:
        self._group, self._index, store = group, index, group.connection.store
        self._store = store and dist.PrefixStore(f"holder/{next(group.coordinator.holders)}", store)
        if self._store and group.rank == index:
            thread = threading.Thread(target=_answer, args=(group, self._store, look_up, stop := threading.Event()))
            thread.daemon, _threads[thread] = True, stop
            weakref.finalize(self, stop.set)
            thread.start()

    def fetch(self, key: Hashable, label: str) -> Any:
        if self._store is None:
            return None
        link, length = self._group.connection.link, torch.zeros(1, dtype=torch.int64, device="cpu")
        with self._group.waiting_for(label) as seconds:
            self._store.set(str(self._store.add("asked", 1)), pickle.dumps((self._group.rank, key)))  # type: ignore[arg-type]
            link.finish([link.receive(length, self._index, _TAG)], seconds)
            data = bytearray(int(length))
            link.finish([link.receive(torch.frombuffer(data, dtype=torch.uint8), self._index, _TAG)], seconds)
        return pickle.loads(data)


def _answer(group: RankGroup, store: dist.Store, look_up: Callable[[Any], object], stop: threading.Event) -> None:
    link, answered = group.connection.link, 0
    with contextlib.suppress(RuntimeError, PeerLost):  # a rank that has asked then names this one as missing
        while not stop.wait(_PERIOD):
            while store.check([str(answered + 1)]):
                answered += 1
                rank, key = pickle.loads(store.get(str(answered)))
                store.delete_key(str(answered))
                data = torch.frombuffer(bytearray(pickle.dumps(look_up(key))), dtype=torch.uint8)
                for message in (torch.tensor([len(data)]), data):
                    link.finish([link.send(message, rank, _TAG)], group.timeout)


@atexit.register
def _stop() -> None:
    """A daemon thread that is inside torch when the interpreter ends can crash the process."""
    for thread, stop in list(_threads.items()):
        stop.set()
        thread.join(1)
