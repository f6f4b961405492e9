"""The two kinds of chunk, which differ in how long they keep their full buffer. See Note [A stage is a policy]."""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections.abc import Callable

from torch import Tensor

from ignite_zero import _torch
from ignite_zero._memory.policy import Reluctance
from ignite_zero._memory.tiers import DEVICE
from ignite_zero._memory.weights import RoundedShard, WeightShard
from ignite_zero._sharding.chunk import Chunk
from ignite_zero._sharding.layout import rounds_on_gather
from ignite_zero._sharding.member import Member

gathered_chunks: dict[int, weakref.ref[ShardedChunk]] = {}
"""The sharded chunks by the storage of their full buffers, so that a tensor can be recognised as weights."""


class ResidentChunk(Chunk):
    """A chunk that keeps its full buffer for life. Its shard is a slice of that buffer."""

    resident = True

    def _allocate_weights(self) -> WeightShard:
        pool = self.context.pool
        self.lease = pool.lease(DEVICE, "weights", self.full_length * self.dtype.itemsize, lasting=True)
        self.flat = self.lease.view(self.dtype, self.full_length)
        shard_start = self.context.transport.index * self.length
        return WeightShard(pool, "weights", self.length, self.dtype, None, within=(self.lease, shard_start))

    def view_of(self, member: Member) -> Tensor:
        """Return a view with a storage of its own, so that ``torch.save`` of one parameter leaves out the rest."""
        assert self.flat is not None
        if self.flat.is_meta:
            return super().view_of(member)
        start = member.offset * self.dtype.itemsize
        storage = self.flat.untyped_storage()[start : start + member.numel * self.dtype.itemsize]
        return self.flat.new_empty(0).set_(storage, 0, member.shape, member.strides)


class ShardedChunk(Chunk):
    """A chunk whose full buffer comes and goes.

    The buffer is *in use* while the chunk is pinned or any tensor points into the buffer. Otherwise it is only cached.

    Attributes:
        viewed: whether any tensor has been made from the present full buffer. If not, ``has_views`` need not count.
        in_graph: whether a graph made by ``create_graph=True`` may hold the full buffer.
    """

    resident = False
    viewed = False
    in_graph = False
    _on_release: Callable[[], object]

    def _allocate_weights(self) -> WeightShard:
        pool = self.context.pool
        placement = self.context.config.offload_params
        if rounds_on_gather(self.context.config, self.context.device, self.context.transport.size, self.kind):
            return RoundedShard(pool, self.length, self.master_dtype, self.dtype, self.index)
        mapped = self.context.backend.mapped_shard(pool, self.length, self.dtype)
        return mapped or WeightShard(pool, "weights", self.length, self.dtype, placement, chunk=self.index)

    @property
    def has_views(self) -> bool:
        """Whether a tensor other than ``flat`` points into the full buffer."""
        return self.viewed and self.lease is not None and self.lease.allocation.outside_users() > 1

    @property
    def in_use(self) -> bool:
        return bool(self.pins) or self.has_views

    @property
    def is_kept(self) -> bool:
        """Whether user code holds a view of the full buffer, outside any use of it."""
        return not (self.pins or self.in_graph) and self.has_views

    def view_of(self, member: Member) -> Tensor:
        assert self.flat is not None
        self.viewed = True
        start = self.flat.storage_offset() + member.offset
        return self.flat.as_strided(member.shape, member.strides, start).data  # ``.data``, so autograd sees no view

    def reserve(self, horizon: float | None, on_release: Callable[[], object]) -> bool:
        """Get a full buffer, and return whether that worked. Nothing needed within ``horizon`` moments is evicted."""
        nbytes = self.full_length * self.dtype.itemsize
        if self.context.transport.size == 1:  # the shard is the whole, so no second copy is made
            self.weights.open(DEVICE)
            self.lease = self.weights.leases[self.weights.near(DEVICE)]
            self.present = True
        elif self.uncounted and horizon is None:  # inside gathered(), whose buffers bypass the pool's cache
            self.lease = self.context.pool.lease(DEVICE, "gathered", nbytes, lasting=True)
        else:
            self.lease = self.weights.lease_full(nbytes, horizon)
        if self.lease is None:
            return False
        self.flat = self.lease.view(self.dtype, self.full_length).data  # a view's bases would count as users
        self._on_release = on_release
        storage = _torch.storage_id(self.flat)
        gathered_chunks[storage] = weakref.ref(self, functools.partial(gathered_chunks.pop, storage))
        return True

    def release(self) -> None:
        if self.lease is None or self.flat is None:
            return
        if self.context.transport.size > 1 and self.lease.allocation.writers:
            with contextlib.suppress(RuntimeError):  # a failed transfer has ended the connection, which will say so
                self.wait()
        gathered_chunks.pop(_torch.storage_id(self.flat), None)
        self.lease = None
        self.flat = None
        self.present = False
        self.viewed = False
        self.in_graph = False
        self._on_release()
        if self.context.transport.size == 1:
            self.weights.close(DEVICE)

    # As an ``Evictable``

    uncached_bytes = 0

    @property
    def reluctance(self) -> Reluctance:
        trace = self.context.pool.trace
        is_spent = trace.known and self.updates > 0 and trace.next_use(self.index) > trace.until_end()
        return Reluctance.SPENT if is_spent else Reluctance.COPIES

    def next_use(self) -> float:
        return self.context.pool.trace.next_use(self.index)

    def can_evict(self, tier: str) -> bool:
        return self.lease is not None and not self.in_use and self.lease.allocation.tier == tier

    def evict(self, tier: str) -> None:
        self.release()
