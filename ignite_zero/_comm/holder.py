"""Values that one rank holds, and that the others can fetch while it is busy with something else."""

import contextlib
import pickle
import threading
import weakref
from collections.abc import Callable, Hashable
from typing import Any, Generic, TypeVar

import torch

from ignite_zero._comm.connection import Connection
from ignite_zero._comm.group import RankGroup
from ignite_zero._comm.link import HOLDER_TAG, PeerLost, as_tensor
from ignite_zero._comm.threads import PollingThread

K = TypeVar("K", bound=Hashable)
_PERIOD = 0.02  # seconds between two looks at the store


class Holder(Generic[K]):
    """Lets any rank fetch values from one rank, where a thread answers. All ranks make a holder at once.

    A rank asks through the store, because a receive on the link cannot be cancelled without closing the link. The
    answer comes over the link: first its length, and then its bytes.

    Args:
        owner: the rank of the group that holds the values.
        look_up: called on the owner with a key. It returns the value, or an error for the rank that asks to raise.
    """

    def __init__(self, group: RankGroup, owner: int, look_up: Callable[[K], object]) -> None:
        self._group = group
        self._owner = owner
        self._name = f"holder/{next(group.coordinator.holders)}"
        if group.connection.store and group.rank == owner:
            responder = _Responder(self, group, self._name, look_up)
            PollingThread("holder", responder.run, seconds_to_stop=1.0).start()

    def fetch(self, key: K, label: str) -> Any:
        """Return the owner's value for ``key``, or ``None`` in torch's fake process group."""
        store = self._group.connection.store
        if store is None:
            return None
        link = self._group.connection.link
        length = torch.zeros(1, dtype=torch.int64, device="cpu")
        with self._group.waiting_for(label) as seconds:
            question_number = store.add(self._name, 1)
            store.set(f"{self._name}/{question_number}", pickle.dumps((self._group.rank, key)))  # type: ignore[arg-type]
            link.finish([link.receive(length, self._owner, HOLDER_TAG)], seconds)
            data = bytearray(int(length))
            link.finish([link.receive(as_tensor(data), self._owner, HOLDER_TAG)], seconds)
        value = pickle.loads(data)
        if isinstance(value, Exception):
            raise value
        return value


class _Responder(Generic[K]):
    """The thread on a holder's owner. It keeps neither the holder nor the process group alive.

    It ends at the first meeting after the holder was dropped: until then, another rank may still be about to ask.
    """

    def __init__(self, holder: Holder[K], group: RankGroup, name: str, look_up: Callable[[K], object]) -> None:
        self._holder = weakref.ref(holder)
        self._coordinator = weakref.ref(group.coordinator)
        self._timeout = group.timeout
        self._name = name
        self._look_up = look_up
        self._answered = 0
        self._meetings_when_dropped: int | None = None

    def run(self, stopped: threading.Event) -> None:
        with contextlib.suppress(RuntimeError, PeerLost):  # a rank that has asked then names the owner as missing
            while not stopped.wait(_PERIOD) and self._look():
                pass

    def _look(self) -> bool:
        """Answer the questions that are in the store, and return whether to look again."""
        coordinator = self._coordinator()
        if coordinator is None:
            return False
        if self._meetings_when_dropped is None:
            if self._holder() is None:
                self._meetings_when_dropped = coordinator.meetings
        elif coordinator.meetings != self._meetings_when_dropped:
            return False
        while self._answer_next(coordinator.connection):
            self._answered += 1
        return True

    def _answer_next(self, connection: Connection) -> bool:
        """Answer the next question, and return whether there was one."""
        store = connection.store
        question = f"{self._name}/{self._answered + 1}"
        if store is None or not store.check([question]):
            return False
        rank, key = pickle.loads(store.get(question))
        store.delete_key(question)
        data = as_tensor(bytearray(pickle.dumps(self._look_up(key))))
        for message in (torch.tensor([len(data)]), data):
            connection.link.finish([connection.link.send(message, rank, HOLDER_TAG)], self._timeout)
        return True
