"""A shard of weights that the other ranks of the host map, so that a gather copies nothing."""

from __future__ import annotations

import contextlib
import enum
from collections.abc import Iterator

import torch
from torch import Tensor

from ignite_zero import _torch
from ignite_zero._comm.streams import Transfer
from ignite_zero._comm.transport import Job, Transport
from ignite_zero._config import ZeroConfig
from ignite_zero._cpu.region import Region, blank, can_open_more
from ignite_zero._cpu.shared_memory import SharedMemory
from ignite_zero._memory.pool import Lease, MemoryPool
from ignite_zero._memory.tiers import DEVICE, HOST, Allocation, host_tensor
from ignite_zero._memory.weights import WeightShard

_SMALLEST_BYTES = 2 << 20  # of a chunk; a smaller one is copied as quickly
_PAUSE = 32  # gathers before a shard that had to leave its region joins another, which costs several copies


def mapped_shard(
    transport: Transport, config: ZeroConfig, pool: MemoryPool, numel: int, dtype: torch.dtype
) -> MappedShard | None:
    """A shard to be mapped, if that is faster than a copy. All ranks get the same answer."""
    large = transport.size * numel * dtype.itemsize >= _SMALLEST_BYTES
    if isinstance(transport, SharedMemory) and large and not config.offload_params:
        return MappedShard(pool, numel, dtype, transport)
    return None


class _Mapping(Lease):
    """A full buffer that is mere addresses until it is mapped or written to."""


class _Status(enum.IntFlag):
    """What a rank tells the others at a gather."""

    WILLING = 1
    INSIDE = 2
    TAKES = 4


class MappedShard(WeightShard):
    """It starts in private memory, and moves into a region at a gather, on all ranks together.

    A rank that has to write while the region is mapped moves its shard out again, which takes no other rank's help.
    See Note [A mapping is a snapshot]. Gathers then copy, until the ranks make a new region.
    """

    def __init__(self, pool: MemoryPool, numel: int, dtype: torch.dtype, transport: SharedMemory) -> None:
        super().__init__(pool, "weights", numel, dtype, None)
        self._transport = transport
        self._region: Region | None = None
        self._pause = 1  # a model that is only being built, or is called once, would gain nothing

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
        """Addresses for a mapping, unless the gather is sure to copy. They count as memory, as an edit needs it."""
        pool = self.pool
        if self._willing() and (self._region or can_open_more()) and pool.used(HOST) + nbytes <= pool.limit(HOST):
            return _Mapping(pool, self._allocation(blank(nbytes)), "gathered", cached=False)
        return super().lease_full(nbytes, horizon)

    def gather(
        self, transport: Transport, target: Lease | None, full: Tensor | None, job: Job, in_call: bool
    ) -> Transfer:
        return Transfer() if self._map(target, job, in_call) else super().gather(transport, target, full, job, in_call)

    def _map(self, target: Lease | None, job: Job, in_call: bool) -> bool:
        """Called on all ranks at once, each with the buffer to fill or none. If it says no, the shards must be sent."""
        willing = self._willing() and (target is None or isinstance(target, _Mapping))
        self._pause -= in_call and self._pause > 0
        status = _Status.WILLING * willing | _Status.INSIDE * bool(self._region) | _Status.TAKES * bool(target)
        statuses = self._transport.exchange(job, status)
        whole = all(each & _Status.INSIDE for each in statuses)
        if not all(each & _Status.WILLING for each in statuses):
            if self._region and not (whole or self._pins):  # it would keep the others' old shards in memory
                self._leave()
            return False
        if not (whole or self._join(job)):
            return False
        assert self._region is not None
        self._region.taken += sum(bool(each & _Status.TAKES) for each in statuses)
        if target:
            self._region.map_over(target.allocation.raw)
        return True

    def _willing(self) -> bool:
        """Not under a budget: leaving takes room for a second shard, at a time that depends on the other ranks."""
        return not (self._pause or self._pins or self.pool.budgeted)

    def _join(self, job: Job) -> bool:
        self.pool.drop_cache()  # the buffers that gathers have used so far
        region = self._transport.open_region(self.nbytes, job)
        if region is None:
            self._pause = _PAUSE
            return False
        self._move(region.shard)
        self._region = region
        self._transport.exchange(job, 0)  # every shard is in place
        return True

    def _make_writable(self) -> None:
        if self._region and self._region.mapped:
            self._leave()

    def _leave(self) -> None:
        with _torch.internal_ops():
            self._move(host_tensor(self.nbytes, torch.uint8))
        self._region, self._pause = None, _PAUSE

    def _move(self, raw: Tensor) -> None:
        raw.copy_(self.leases[DEVICE].allocation.raw)
        self.derived.clear()
        del self.leases[DEVICE]
        self.leases[DEVICE] = Lease(self.pool, self._allocation(raw), self.kind, cached=False)

    def _allocation(self, raw: Tensor) -> Allocation:
        return Allocation(DEVICE, raw.nbytes, self.pool.device, raw)
