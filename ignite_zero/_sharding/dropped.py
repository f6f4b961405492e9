"""Keeping the shards of a model that this rank has dropped, while another rank may still need them.

A function often ends with rank 0 saving the model. The other ranks have returned from it by then, and their model is
garbage. So a dropped chunk goes to ``Coordinator.dropped``, until all ranks have dropped the model or are at one place.
"""

import contextlib
import gc
import sys
import time
import weakref

from ignite_zero._comm.group import RankGroup
from ignite_zero._sharding.chunk import Chunk, Chunks
from ignite_zero._sharding.server import Server

_PATIENCE = 2.0  # seconds that a rank waits for the others to drop the model too, so that the memory returns at once
_PAUSE = 0.001


def keep_for_others(group: RankGroup, service: int, part: object, parts: int = 1) -> None:
    """Keep a part of a service alive from its ``__del__``. The service has been dropped once all ``parts`` are here."""
    connection = group.connection
    if connection.failure or connection.store is None or sys.is_finalizing():
        return
    kept = group.coordinator.dropped.setdefault(service, [])
    kept.append(part)
    if len(kept) < parts:
        return
    key = f"dropped/{service}"
    deadline = time.monotonic() + (0 if _collector.runs_by_itself else _PATIENCE)
    with contextlib.suppress(RuntimeError):  # without the store, the parts stay until the ranks meet
        ranks = connection.store.add(key, 1)
        while ranks < connection.size and time.monotonic() < deadline:
            time.sleep(_PAUSE)
            ranks = connection.store.add(key, 0)
        if ranks == connection.size:
            group.coordinator.dropped.pop(service, None)


class ChunkKeeper:
    """Takes in one model's chunks as their parameters go. Each holds it, and so the model's ``Server``."""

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
    """Holds all chunks during a run of the cyclic collector, which would clear the weak references to them."""

    def __init__(self) -> None:
        self.runs_by_itself = False
        self._held: list[Chunk] = []

    def __call__(self, phase: str, info: dict[str, int]) -> None:
        if phase == "start" and info["generation"]:
            self.runs_by_itself = gc.get_count()[0] > gc.get_threshold()[0]
            self._held.extend(chunk for keeper in list(_keepers) for chunk in keeper.chunks.values())
        elif phase == "stop":
            self._held.clear()
            self.runs_by_itself = False


_keepers: weakref.WeakSet[ChunkKeeper] = weakref.WeakSet()
_collector = _Collector()
gc.callbacks.append(_collector)
