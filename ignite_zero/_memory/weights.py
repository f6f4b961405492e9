"""A rank's shard of one chunk's weights, and how a gather reads it."""

from torch import Tensor

from ignite_zero._comm.streams import Transfer
from ignite_zero._comm.transport import Job, Transport
from ignite_zero._memory.pool import Lease
from ignite_zero._memory.tiered import TieredBuffer
from ignite_zero._memory.tiers import DEVICE


class WeightShard(TieredBuffer):
    def lease_full(self, nbytes: int, horizon: float | None) -> Lease | None:
        """Memory to gather into. With a ``horizon``, none is given that would evict something needed before then."""
        if horizon is None:
            return self.pool.lease(DEVICE, "gathered", nbytes)
        return self.pool.try_lease(DEVICE, "gathered", nbytes, horizon)

    def gather(
        self, transport: Transport, target: Lease | None, full: Tensor | None, job: Job, in_call: bool
    ) -> Transfer:
        """Called on all ranks at once: fill ``full``, which is in ``target``. A rank without one only sends."""
        transfer = transport.gather(self.open(DEVICE), full, job)
        self.close(DEVICE, reader=transfer)
        return transfer
