"""A shard of weights that the other ranks of the host map, so that a gather copies nothing."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import torch
from torch import Tensor

from ignite_zero import _torch
from ignite_zero._comm.streams import Transfer
from ignite_zero._comm.transport import Job, Transport
from ignite_zero._config import ZeroConfig
from ignite_zero._cpu.region import Region, can_open_region, reserve_addresses
from ignite_zero._cpu.shared_memory import SharedMemory
from ignite_zero._memory.pool import Lease, MemoryPool
from ignite_zero._memory.tiers import DEVICE, HOST, Allocation, host_tensor
from ignite_zero._memory.weights import WeightShard

_SMALLEST_BYTES = 2 << 20  # of a chunk; a smaller one is copied as quickly
_PAUSE_GATHERS = 32  # before a shard that had to leave its region joins another, since joining costs several copies

# The flags that a rank tells the others at a gather.
_WILLING_TO_MAP = 1
_IN_REGION = 2  # its shard lies in the region
_TAKES_MAPPING = 4  # it has a buffer to fill, and does not only serve


def mapped_shard(
    transport: Transport, config: ZeroConfig, pool: MemoryPool, numel: int, dtype: torch.dtype
) -> MappedShard | None:
    """Return a shard that the other ranks map, or ``None`` if a copy is as fast. All ranks decide alike."""
    is_large = transport.size * numel * dtype.itemsize >= _SMALLEST_BYTES
    if isinstance(transport, SharedMemory) and is_large and not config.offload_params:
        return MappedShard(pool, numel, dtype, transport)
    return None


class _MappableLease(Lease):
    """A full buffer that has addresses but no memory, until a region is mapped over it or it is written to."""


class MappedShard(WeightShard):
    """A shard that starts in private memory, and moves into a ``Region`` at a gather, on all ranks together.

    A rank that has to write while the region is mapped moves its shard out again, which takes no other rank's help.
    See Note [A mapping is a snapshot]. Gathers then copy, until the ranks make a new region.
    """

    def __init__(self, pool: MemoryPool, numel: int, dtype: torch.dtype, transport: SharedMemory) -> None:
        super().__init__(pool, "weights", numel, dtype, None)
        self._transport = transport
        self._region: Region | None = None
        # The first gather copies: a model that is only being built, or is called once, would gain nothing by mapping.
        self._gathers_to_copy = 1

    def open(self, tier: str, read: bool = True, write: bool = False) -> Tensor:
        if write:
            self._make_writable()
        return super().open(tier, read, write)

    @contextlib.contextmanager
    def edit(self, start: int, stop: int, read: bool = True) -> Iterator[Tensor]:
        self._make_writable()
        with super().edit(start, stop, read) as elements:
            yield elements

    def free(self) -> None:
        super().free()
        self._region = None

    def lease_full(self, nbytes: int, horizon: float | None) -> Lease | None:
        """Return a full buffer that can be mapped over, or an ordinary one if the gather is sure to copy.

        Both count as memory, because an edit of a mapping makes the system copy its pages.
        """
        pool = self.pool
        may_map = self._is_willing_to_map() and (self._region is not None or can_open_region())
        if may_map and pool.used(HOST) + nbytes <= pool.limit(HOST):
            return _MappableLease(pool, self._allocation(reserve_addresses(nbytes)), "gathered", cached=False)
        return super().lease_full(nbytes, horizon)

    def gather(
        self, transport: Transport, target: Lease | None, full: Tensor | None, job: Job, in_call: bool
    ) -> Transfer:
        if self._try_to_map(target, job, in_call):
            return Transfer()
        return super().gather(transport, target, full, job, in_call)

    def _try_to_map(self, target: Lease | None, job: Job, in_call: bool) -> bool:
        """Map the chunk over ``target``, and return whether that was possible. If not, the shards must be sent.

        All ranks call this at once and get the same result. A rank that only serves has no ``target``.
        """
        status = 0
        if self._is_willing_to_map() and (target is None or isinstance(target, _MappableLease)):
            status |= _WILLING_TO_MAP
        if self._region is not None:
            status |= _IN_REGION
        if target is not None:
            status |= _TAKES_MAPPING
        if in_call and self._gathers_to_copy > 0:
            self._gathers_to_copy -= 1

        shared_flags = _WILLING_TO_MAP | _IN_REGION  # those that every rank has set
        new_mappings = 0
        for rank_status in self._transport.exchange(job, status):
            shared_flags &= rank_status
            if rank_status & _TAKES_MAPPING:
                new_mappings += 1
        all_in_region = shared_flags & _IN_REGION

        if not shared_flags & _WILLING_TO_MAP:
            # A region that some ranks have left would keep their old shards in memory.
            if self._region is not None and not all_in_region and not self._pins:
                self._leave_region()
            return False
        if not all_in_region and not self._join_new_region(job):
            return False
        assert self._region is not None
        self._region.mappings_made += new_mappings
        if target is not None:
            self._region.map_over(target.allocation.raw)
        return True

    def _is_willing_to_map(self) -> bool:
        """Return whether this rank agrees to map at the next gather.

        It never does under a budget: leaving a region takes room for a second shard, at a time that depends on the
        other ranks.
        """
        return not (self._gathers_to_copy or self._pins or self.pool.budgeted)

    def _join_new_region(self, job: Job) -> bool:
        """Move every rank's shard into a new region. Return whether the ranks could open one."""
        self.pool.drop_cache()  # frees the full buffers that gathers have copied into so far
        region = self._transport.open_region(self.nbytes, job)
        if region is None:
            self._gathers_to_copy = _PAUSE_GATHERS
            return False
        self._move_to(region.shard)
        self._region = region
        self._transport.exchange(job, 0)  # waits until every shard is in place
        return True

    def _make_writable(self) -> None:
        if self._region is not None and self._region.is_mapped:
            self._leave_region()

    def _leave_region(self) -> None:
        with _torch.internal_ops():
            self._move_to(host_tensor(self.nbytes, torch.uint8))
        self._region = None
        self._gathers_to_copy = _PAUSE_GATHERS

    def _move_to(self, raw: Tensor) -> None:
        """Copy the shard's bytes into ``raw``, and keep the shard there from now on."""
        raw.copy_(self.leases[DEVICE].allocation.raw)
        self.derived.clear()
        del self.leases[DEVICE]  # first, so that the pool never counts the shard twice
        self.leases[DEVICE] = Lease(self.pool, self._allocation(raw), self.kind, cached=False)

    def _allocation(self, raw: Tensor) -> Allocation:
        return Allocation(DEVICE, raw.nbytes, self.pool.device, raw)
