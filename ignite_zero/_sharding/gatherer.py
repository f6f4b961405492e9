"""The sharded chunks that have a full buffer, and the cap on their total size."""

import gc
import time
import weakref

from ignite_zero._memory.policy import choose_victim
from ignite_zero._sharding.chunk import ShardedChunk


def too_small(cap: int, name: str, needed: int) -> ValueError:
    return ValueError(
        f"max_live_parameters={cap:,} is too small: {name} needs {needed:,} at once. Raise it, or lower chunk_size."
    )


class Gatherer:
    """A cap that the user has set is ``strict``. The default one is exceeded for a model that needs more."""

    def __init__(self, cap: int | None) -> None:
        self.cap, self.strict = cap or 0, cap is not None
        self.held: weakref.WeakValueDictionary[int, ShardedChunk] = weakref.WeakValueDictionary()
        self.peak = 0

    @property
    def live(self) -> int:
        return sum(chunk.numel for chunk in self.held.values())

    def reserve(self, chunk: ShardedChunk) -> None:
        """Give a full buffer to a chunk that is needed now, or raise if the cap forbids that."""
        if not (chunk.uncounted or self.make_room(chunk.numel)) and self.strict:
            gc.collect()
            time.sleep(0.05)  # a backend's thread may be about to let go of a finished transfer
            if not self.make_room(chunk.numel):
                kept = self._counted()
                name = f"{chunk.name}, beside {kept[0].name} which is still in use," if kept else chunk.name
                raise too_small(self.cap, name, chunk.numel + sum(each.numel for each in kept))
        self._hold(chunk, None)

    def reserve_ahead(self, chunk: ShardedChunk) -> bool:
        """Give a full buffer to a chunk that is needed later, if that evicts nothing that is needed sooner."""
        horizon = chunk.next_use()
        if chunk.lease is not None or not self.make_room(chunk.numel, horizon):
            return False
        return self._hold(chunk, None if chunk.context.config.lockstep else horizon)  # only the cap is alike on all

    def fits_ahead(self, chunk: ShardedChunk) -> bool:
        """Whether the cap has room for a chunk beside those that are needed before it."""
        horizon = chunk.next_use()
        staying = (each for each in self._counted() if each.in_use or each.next_use() < horizon)
        return sum(each.numel for each in staying) + chunk.numel <= self.cap

    def make_room(self, numel: int, horizon: float = -1) -> bool:
        """Release cached chunks until ``numel`` more fit, but none that is needed within ``horizon`` moments."""
        while sum(chunk.numel for chunk in self._counted()) + numel > self.cap:
            victim = choose_victim((chunk for chunk in self._counted() if not chunk.in_use), horizon)
            if victim is None:
                return False
            victim.release()
        return True

    def release_cached(self) -> None:
        for chunk in list(self.held.values()):
            if not chunk.in_use:
                chunk.release()

    def _hold(self, chunk: ShardedChunk, horizon: float | None) -> bool:
        if not chunk.reserve(horizon, self.held.pop):
            return False
        self.held[chunk.index] = chunk
        self.peak = max(self.peak, self.live)
        return True

    def _counted(self) -> list[ShardedChunk]:
        return [chunk for chunk in self.held.values() if not (chunk.uncounted or (chunk.in_graph and chunk.has_views))]
