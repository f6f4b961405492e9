"""A chunk's gradient: this rank's own contributions until they are reduced, and its shard of the mean after.

Note [A reduce always adds]: there is no count of micro-steps. A reduce may run at any time and any number of times,
with zeros from ranks that have nothing, and the shard keeps adding up until the user clears it.
"""

import contextlib
import dataclasses
from collections.abc import Iterator

import torch
from torch import Tensor

from ignite_zero import _torch
from ignite_zero._comm.contribution import Contribution
from ignite_zero._comm.streams import Transfer
from ignite_zero._comm.transport import Job
from ignite_zero._memory.pool import Lease
from ignite_zero._memory.tiered import TieredBuffer
from ignite_zero._memory.tiers import DEVICE, HOST
from ignite_zero._sharding.context import ChunkContext
from ignite_zero._sharding.member import Member
from ignite_zero._sharding.shards import LocalShard

_LARGE = 1 << 18  # elements, from which a message of their own costs less than a copy


class Gradients:
    """Sets of members are bit masks."""

    def __init__(self, context: ChunkContext, members: list[Member], dtype: torch.dtype, job: Job, resident: bool):
        self.context, self.members, self.dtype, self._job = context, members, dtype, job
        self.length = members[0].shard_length
        self.shard: TieredBuffer | None = None  # made by the first reduce, so frozen chunks have none
        self.reduced = 0  # members whose gradient is in the shard; the same on all ranks
        self.edit_digest = 0  # a digest of the user's edits since the shard was last empty
        self.arrived = 0  # members with a contribution since the last reduce or deferral
        self.deferred = 0  # members with one that no_sync has held back
        self._wire = torch.promote_types(dtype, torch.float32) if dtype.is_floating_point else dtype
        self.offsets = [member.offset for member in members]
        self._large = [range(each.offset, each.offset + each.numel) for each in members if each.numel >= _LARGE]
        self._resident = resident
        self._pending: dict[int, Tensor] = {}  # autograd's own tensors, flat
        self._scale = 1.0  # of the loss that they come from
        self._sums: Lease | None = None

    @property
    def unreduced(self) -> int:
        return self.arrived | self.deferred

    def exists(self, index: int) -> bool:
        return bool((self.reduced | self.arrived | self.deferred) >> index & 1)

    def state_digest(self) -> int:
        return hash((self.reduced, self.edit_digest)) >> 1

    def trainable(self) -> int:
        parameters = (member.parameter() for member in self.members)
        return sum(1 << index for index, each in enumerate(parameters) if each is not None and each.requires_grad)

    # Before the reduce

    def add(self, index: int, gradient: Tensor, scale: float) -> None:
        flat = self.members[index].flatten(gradient).detach()  # also from its base, which would count as a user
        if self._pending:
            if scale != self._scale:  # left by a backward that failed
                self._pending = {key: each * (scale / self._scale) for key, each in self._pending.items()}
            if index in self._pending:
                flat = flat.add(self._pending[index].to(self._wire))
        self._pending[index], self._scale = flat, scale
        self.arrived |= 1 << index

    def sum_locally(self) -> bool:
        """Sum autograd's tensors into a buffer of the chunk's size and let go of them, if there is room for one."""
        size = self.context.transport.size * self.length
        if self._sums is None:
            self._sums = self.context.pool.try_lease(DEVICE, "gradients", size * self._wire.itemsize, horizon=0)
            if self._sums is None:
                return False
            self._sums.view(self._wire, size).zero_()
        sums = self._sums.view(self._wire, size)
        while self._pending:
            index, flat = self._pending.popitem()
            sums.narrow(0, self.offsets[index], len(flat)).add_(flat, alpha=1 / self._scale)
        return True

    def defer(self) -> bool:
        """Hold the contributions back, as ``no_sync`` asks. Without the room for that, say no."""
        if not self.sum_locally():
            return False
        self.deferred, self.arrived = self.unreduced, 0
        return True

    def _contribution(self, given: bool) -> Contribution:
        """This rank's share of the mean, with the loss scale taken out."""
        zeros = Contribution(self.offsets, {}, self._large, weight=1 / self.context.group.size)
        if not given:
            return zeros
        sums = None if self._sums is None else self._sums.view(self._wire, self.context.transport.size * self.length)
        # No budget counts a kept gradient, and another holder may write to it. For a leaf, autograd copies those.
        budgeted = self.context.pool.budgeted

        def may_keep(gradient: Tensor) -> bool:
            return not budgeted and (self._resident or _torch.is_sole_user(gradient))

        return dataclasses.replace(zeros, tensors=self._pending, scale=self._scale, earlier=sums, may_keep=may_keep)

    # The reduce

    def reduce(self, members: int, contribute: bool) -> Iterator[None]:
        """Called on all ranks at once. It returns the rest of the work, which launches nothing and runs in stages."""
        context, shard = self.context, self._allocated()
        fresh = members & ~self.reduced
        overwrite = not self.reduced and self._wire == self.dtype
        lease = None if overwrite else context.pool.lease(DEVICE, "buffers", self.length * self._wire.itemsize)
        out = shard.open(DEVICE, read=False, write=True) if lease is None else lease.view(self._wire, self.length)
        with _torch.profiled("ignite_zero::reduce"):
            transfer = context.transport.reduce(self._contribution(contribute), out, self._job)
        context.pool.moved["reduced"] += (context.transport.size - 1) * out.nbytes
        if contribute:
            self._drop_contributions()
        self.reduced |= members
        new = [member for index, member in enumerate(self.members) if fresh >> index & 1]
        return _add_to_shard(shard, transfer, lease, self._wire, new)

    def forget(self) -> None:
        """Drop every gradient and the memory for them, without waiting for anything."""
        for member in self.members:
            member.cleared += 1
        self._drop_contributions()
        self.shard, self.reduced, self.edit_digest = None, 0, 0

    def _drop_contributions(self) -> None:
        self._pending, self._sums, self.arrived, self.deferred = {}, None, 0, 0

    def _allocated(self) -> TieredBuffer:
        if self.shard is None:
            placement = self.context.config.offload_optimizer
            self.shard = TieredBuffer(self.context.pool, "gradients", self.length, self.dtype, placement)
        return self.shard

    # After it

    def clear(self, members: int) -> None:
        for index, member in enumerate(self.members):
            if members >> index & 1:
                member.cleared += 1
                self._pending.pop(index, None)
                if self._sums is not None:
                    self._sums.view(self._wire, member.offset + member.numel)[member.offset :].zero_()
        kept = ~members
        self.reduced, self.arrived, self.deferred = self.reduced & kept, self.arrived & kept, self.deferred & kept
        if not self.unreduced:
            self._drop_contributions()
        if not self.reduced:
            self.edit_digest = 0

    @contextlib.contextmanager
    def edit(self, index: int, edit_digest: int, read: bool = True) -> Iterator[Tensor]:
        """This rank's piece of one gradient, to change in place."""
        member = self.members[index]
        with self._allocated().edit(member.low, member.high, read) as piece:
            yield piece
        self.reduced |= 1 << index
        self.note_edit(index, edit_digest)

    def note_edit(self, index: int, edit_digest: int) -> None:
        self.edit_digest = (self.edit_digest + hash((index, edit_digest))) % (1 << 56)

    @contextlib.contextmanager
    def pieces(self, members: int, write: bool = False) -> Iterator[dict[int, Tensor]]:
        """This rank's pieces of those of ``members`` that have a gradient, wherever they live. None is empty."""
        members &= self.reduced
        wanted = [(index, each) for index, each in enumerate(self.members) if members >> index & 1 and each.span]
        if self.shard is None or not wanted:
            yield {}
            return
        with self.shard.opened(self.shard.work_tier, write=write) as shard:
            yield {index: shard[member.low : member.high] for index, member in wanted}

    def local_shard(self, index: int) -> LocalShard:
        member, shard = self.members[index], self._allocated()
        return member.local_shard(self.dtype, lambda: shard.read(member.low, member.high), self.context.primary)


def _add_to_shard(
    shard: TieredBuffer, transfer: Transfer, lease: Lease | None, wire: torch.dtype, new: list[Member]
) -> Iterator[None]:
    """Add what was reduced to the shard, where that lives. Without a ``lease`` it went straight into it."""
    pool, tier = shard.pool, DEVICE
    with pool.waiting():
        transfer.wait()
    if lease is None:
        shard.close(DEVICE, wrote=True)
        return
    if shard.home != DEVICE and not pool.in_host_memory:
        tier, source = HOST, lease
        lease = pool.lease(HOST, "buffers", shard.numel * wire.itemsize)
        download = pool.copier.copy(lease.view(wire, shard.numel), source.view(wire, shard.numel))
        pool.moved["device_to_host"] += shard.numel * wire.itemsize
        source.allocation.add_reader(download)
        lease.allocation.writers.append(download)
        del source
        shard.prefetch(HOST)
        yield
        lease.wait(to_write=False)
    with shard.opened(tier, write=True) as total:
        for member in new:
            total[member.low : member.high].zero_()
        total.add_(lease.view(wire, shard.numel))
