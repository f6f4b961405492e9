"""The sharded chunks that have a full buffer, and the cap on their total size."""

import functools
import gc
import statistics
import time
import weakref
from collections.abc import Callable, Sequence

import torch

from ignite_zero._config import ZeroConfig
from ignite_zero._memory.tiers import HOST
from ignite_zero._sharding.chunk_kinds import ShardedChunk
from ignite_zero._sharding.context import ChunkContext
from ignite_zero._sizes import SoftCap

_UNBOUNDED = 1 << 62
_LARGE_CAP = 4  # a cap is large from this many times the most that a block needs


def too_small(cap: int, name: str, needed: int) -> ValueError:
    """Return the error for a cap that ``name`` does not fit under."""
    return ValueError(
        f"max_live_parameters={cap:,} is too small: {name} needs {needed:,} at once. Raise it, or lower chunk_size."
    )


def default_cap(config: ZeroConfig, device: torch.device, overlaps: bool, needs: Sequence[int], largest: int) -> int:
    """Return the cap for a model without ``max_live_parameters``: the least that leaves room to prefetch.

    Args:
        overlaps: whether transfers go on during compute.
        needs: the elements that each block needs at once.
        largest: the elements of the largest sharded chunk.
    """
    at_once = max([largest, *needs])
    if not (overlaps or config.offload_params):
        return at_once
    if device.type == "cpu":
        return at_once + largest
    # Two ordinary blocks are on their way, or one beside the largest, such as an embedding.
    ordinary = statistics.median_high(needs or [largest])
    return max(at_once + ordinary, 3 * ordinary)


class Gatherer:
    """Gives full buffers to one model's sharded chunks, and releases cached ones to stay under the cap.

    Under ``max_live_parameters="auto"`` there is no cap, and the pool evicts chunks as the device fills.

    Attributes:
        cap: the most elements that may be gathered at once.
        live: the elements that are gathered now.
        peak: the most elements that have been gathered at once.
        strict: whether a model that needs more than the cap is refused. The default cap, and one from a DeepSpeed
            config, give way instead.
        keeps: whether chunks stay gathered from one pass to the next.
        is_lifted: whether the cap is set aside while the model generates.
    """

    def __init__(self, setting: int | str | None) -> None:
        self._setting = setting
        self.strict = isinstance(setting, int) and not isinstance(setting, SoftCap)
        self.cap = _UNBOUNDED if isinstance(setting, str) else int(setting or 0)
        self.keeps = False
        self.is_lifted = False
        self.peak = 0
        self.live = 0
        self._chunks: dict[int, weakref.ref[ShardedChunk]] = {}  # by index, the chunks that have a full buffer

    def set_cap(self, context: ChunkContext, needs: Sequence[int], largest: int, total: int) -> None:
        """Choose the cap after a layout. ``total`` is the elements of all sharded chunks. See ``default_cap``."""
        config = context.config
        at_once = max([largest, *needs])
        default = default_cap(config, context.device, context.transport.overlaps, needs, largest)
        if self._setting is None:
            self.cap = max(self.cap, default)
        elif self._setting == "auto" and not context.pool.headroom:  # activations cannot be measured, so leave half
            affordable = context.pool.free(HOST) / 2 / torch.float32.itemsize
            self.cap = max(default, int(min(affordable, _UNBOUNDED)))
        # Chunks are kept between passes only under a large cap. A cap of a few chunks is there to save memory, and
        # the next pass would evict them before it could use them.
        is_large = self.cap > _LARGE_CAP * max(at_once, config.chunk_size or 0)
        holds_all = self.cap >= total and not config.chunk_size
        self.keeps = self._setting is not None and (is_large or holds_all)

    def may_hold(self, numel: int) -> bool:
        """Return whether the user's setting allows that many elements at once."""
        return not isinstance(self._setting, int) or numel <= self._setting

    def reserve(self, chunk: ShardedChunk) -> None:
        """Give a full buffer to a chunk that is needed now, or raise if the cap forbids that."""
        fits = chunk.uncounted or self.make_room(chunk.numel)
        if self.strict and not fits:
            gc.collect()  # a view of another chunk may be waiting in a reference cycle
            time.sleep(0.05)  # a backend's thread may be about to let go of a finished transfer
            if not self.make_room(chunk.numel):
                kept = self._counted()
                name = f"{chunk.name}, beside {kept[0].name} which is still in use," if kept else chunk.name
                raise too_small(self.cap, name, chunk.numel + sum(other.numel for other in kept))
        self._hold(chunk, None)

    def reserve_ahead(self, chunk: ShardedChunk, horizon: int) -> bool:
        """Give a full buffer to a chunk that is needed in ``horizon`` moments, and return whether there was room."""
        if not self.make_room(chunk.numel, horizon):
            return False
        # In lockstep all ranks must prefetch alike. The cap is the same on all, but their free memory is not.
        return self._hold(chunk, None if chunk.context.config.lockstep else horizon)

    def make_room(self, numel: int, horizon: float = -1) -> bool:
        """Release cached chunks until ``numel`` more elements fit under the cap, and return whether they do.

        No chunk is released that is needed within ``horizon`` moments.
        """
        if self.live + numel <= self.cap or self.is_lifted:
            return True
        excess = numel - self.cap
        spare: list[ShardedChunk] = []
        next_uses: dict[ShardedChunk, float] = {}
        spare_numel = 0
        for chunk in self._counted():
            excess += chunk.numel
            if chunk.pins:
                continue
            next_uses[chunk] = chunk.context.pool.trace.next_use(chunk.index)
            if next_uses[chunk] > horizon and not chunk.has_views:
                spare.append(chunk)
                spare_numel += chunk.numel
        if horizon >= 0 and spare_numel < excess:  # evict nothing in vain
            return False
        for victim in sorted(spare, key=next_uses.__getitem__, reverse=True):  # the one that is needed last goes first
            if excess <= 0:
                break
            victim.release()
            excess -= victim.numel
        return excess <= 0

    def release_cached(self, keep: Callable[[ShardedChunk], bool] = lambda chunk: False) -> None:
        """Release every chunk that is not in use, except for the chunks to ``keep``."""
        for chunk in self.held():
            if not (chunk.in_use or keep(chunk)):
                chunk.release()

    def _hold(self, chunk: ShardedChunk, horizon: float | None) -> bool:
        """Get a full buffer for a chunk and count it. Return whether the pool had room."""
        forget = functools.partial(self._forget, chunk.index, chunk.numel)
        if not chunk.reserve(horizon, forget):
            return False
        self._chunks[chunk.index] = weakref.ref(chunk, forget)
        self.live += chunk.numel
        self.peak = max(self.peak, self.live)
        return True

    def _forget(self, index: int, numel: int, _: object = None) -> None:
        """Stop counting a chunk that has been released, or dropped while it was gathered."""
        del self._chunks[index]
        self.live -= numel

    def _counted(self) -> list[ShardedChunk]:
        """Return the gathered chunks that count against the cap."""
        counted = []
        for reference in list(self._chunks.values()):
            chunk = reference()
            if chunk is not None and not (chunk.uncounted or (chunk.in_graph and chunk.has_views)):
                counted.append(chunk)
        return counted

    def held(self) -> list[ShardedChunk]:
        """Return the chunks that have a full buffer."""
        chunks = []
        for reference in list(self._chunks.values()):
            chunk = reference()
            if chunk is not None:
                chunks.append(chunk)
        return chunks
