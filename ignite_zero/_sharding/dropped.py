"""Keeping the shards of a model that this rank has dropped, while another rank may still need them.

A function often ends with rank 0 saving the model. The other ranks have returned from it by then, and their model is
garbage. So a dropped chunk goes to ``Coordinator.dropped``, until all ranks have dropped the model or are at one place.

A rank that drops a model waits briefly for the others to do the same, so that the memory returns at once. That wait is
inside a finaliser, where the rank serves nobody. So the waits between two meetings are bounded in sum, and a garbage
collection that Python starts by itself does not wait at all: the other ranks collect at other times.
"""

import contextlib
import gc
import sys
import time
import weakref

from ignite_zero._comm.coordinator import Coordinator
from ignite_zero._comm.group import RankGroup
from ignite_zero._sharding.chunk import Chunk, Chunks
from ignite_zero._sharding.server import Server

_PATIENCE_SECONDS = 2.0
_POLL_SECONDS = 0.001

_vain_waits: weakref.WeakKeyDictionary[Coordinator, tuple[int, int]] = weakref.WeakKeyDictionary()
"""For each coordinator, the number of a meeting, and how many waits have run out since that meeting."""


def keep_for_others(group: RankGroup, service: int, part: object, parts: int = 1) -> None:
    """Keep ``part`` of a service, such as a model's chunk, alive for the other ranks. Its ``__del__`` calls this.

    Once all of the service's ``parts`` have come, wait briefly, and free them if every rank has dropped the service.
    """
    connection = group.connection
    coordinator = group.coordinator
    if connection.failure or connection.store is None or sys.is_finalizing():
        return
    kept = coordinator.dropped.setdefault(service, [])
    kept.append(part)
    if len(kept) < parts:
        return

    meeting, vain_waits = _vain_waits.get(coordinator, (0, 0))
    if meeting != coordinator.meetings:
        vain_waits = 0
    # This rank alone may drop dozens of models between two meetings, as in one ``gc.collect()``. Each wait that runs
    # out halves the next one, so that together they take at most twice ``_PATIENCE_SECONDS``.
    patience = 0.0 if _collector.runs_by_itself else _PATIENCE_SECONDS * 0.5**vain_waits
    deadline = time.monotonic() + patience
    key = f"dropped/{service}"
    with contextlib.suppress(RuntimeError):  # without the store, the parts stay until the ranks meet
        ranks_done = connection.store.add(key, 1)
        while ranks_done < connection.size and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)
            ranks_done = connection.store.add(key, 0)
        if ranks_done == connection.size:
            coordinator.dropped.pop(service, None)
        elif patience:
            _vain_waits[coordinator] = (coordinator.meetings, vain_waits + 1)


class ChunkKeeper:
    """The ``on_drop`` of one model's chunks. Each chunk holds the keeper, and through it the model's ``Server``."""

    def __init__(self, server: Server, chunks: Chunks) -> None:
        self._server = server
        self.chunks = chunks
        _keepers.add(self)

    def __call__(self, chunk: Chunk) -> None:
        context = chunk.context
        is_needed = context.alive and not all(member.moved for member in chunk.members)
        if is_needed:
            keep_for_others(context.group, context.number, chunk, len(self.chunks))


class _Collector:
    """A callback that holds all chunks while the cyclic collector runs, which would clear the weak references to them.

    Attributes:
        runs_by_itself: whether a collection is running that no call of ``gc.collect`` has asked for.
    """

    def __init__(self) -> None:
        self.runs_by_itself = False
        self._held: list[Chunk] = []

    def __call__(self, phase: str, info: dict[str, int]) -> None:
        if phase == "stop":
            self._held.clear()
            self.runs_by_itself = False
            return
        # Python does not say why it collects. Its count of allocations is a hint, but may have fallen below the
        # threshold again, as when another thread has freed objects since. So the interrupted code is looked at too.
        is_due = gc.get_count()[0] > gc.get_threshold()[0]
        interrupted = sys._getframe().f_back
        self.runs_by_itself = is_due or interrupted is None or "collect" not in interrupted.f_code.co_names
        if info["generation"] > 0:
            for keeper in list(_keepers):
                self._held.extend(keeper.chunks.values())


_keepers: weakref.WeakSet[ChunkKeeper] = weakref.WeakSet()
_collector = _Collector()
gc.callbacks.append(_collector)
