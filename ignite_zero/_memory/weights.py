"""A rank's shard of one chunk's weights, and how a gather reads it."""

import torch
from torch import Tensor

from ignite_zero._comm.streams import Transfer
from ignite_zero._comm.transport import Job, Transport
from ignite_zero._memory.pool import Lease, MemoryPool
from ignite_zero._memory.tiered import TieredBuffer
from ignite_zero._memory.tiers import DEVICE


class WeightShard(TieredBuffer):
    """This rank's shard of a chunk's weights, in the dtype that modules compute with."""

    def lease_full(self, nbytes: int, horizon: float | None) -> Lease | None:
        """Return memory to gather into, or ``None`` if that would evict something needed within ``horizon``."""
        if horizon is None:
            return self.pool.lease(DEVICE, "gathered", nbytes)
        return self.pool.try_lease(DEVICE, "gathered", nbytes, horizon)

    def gather(
        self, transport: Transport, target: Lease | None, full: Tensor | None, job: Job, in_call: bool
    ) -> Transfer:
        """Start to fill ``full``, which lies in ``target``, on all ranks at once. A rank without one only sends."""
        transfer = transport.gather(self.open(DEVICE), full, job)
        self.close(DEVICE, reader=transfer)
        return transfer


class RoundedShard(WeightShard):
    """A master on the device that serves as the weights too. A gather rounds it into its place in the full buffer."""

    def __init__(self, pool: MemoryPool, numel: int, dtype: torch.dtype, rounded: torch.dtype, chunk: int) -> None:
        super().__init__(pool, "optimizer", numel, dtype, None, chunk)
        self._rounded = rounded

    def gather(
        self, transport: Transport, target: Lease | None, full: Tensor | None, job: Job, in_call: bool
    ) -> Transfer:
        numel = transport.size * self.numel
        scratch = None
        if full is None:
            scratch = job.scratch(numel * self._rounded.itemsize)
            full = scratch.view(self._rounded, numel)
        own = full.narrow(0, transport.index * self.numel, self.numel)
        own.copy_(self.open(DEVICE))
        self.close(DEVICE)
        transfer = transport.gather(own, full, job)
        return transfer if scratch is None else transfer.holding(scratch)
