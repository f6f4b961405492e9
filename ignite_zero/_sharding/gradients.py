"""A chunk's gradient: this rank's own contributions until they are reduced, and its shard of the mean after.

Note [A reduce always adds]: there is no count of micro-steps. A reduce may run at any time and any number of times,
with zeros from ranks that have nothing, and the shard keeps adding up until the user clears it.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from ignite_zero import _torch
from ignite_zero._comm.contribution import Contribution
from ignite_zero._comm.streams import Transfer
from ignite_zero._comm.transport import Job
from ignite_zero._memory.pool import Lease
from ignite_zero._memory.tiered import TieredBuffer
from ignite_zero._memory.tiers import DEVICE
from ignite_zero._sharding.context import ChunkContext
from ignite_zero._sharding.layout import ChunkKind
from ignite_zero._sharding.lazy import LocalShard
from ignite_zero._sharding.member import Member, common_module
from ignite_zero._sharding.norms import piece_norms

_LARGE = 1 << 18  # elements, from which a message of their own costs less than a copy


class Gradients:
    """Sets of members are bit masks."""

    def __init__(self, context: ChunkContext, members: list[Member], kind: ChunkKind, job: Job) -> None:
        self.context, self.members, self._job = context, members, job
        self.dtype = dtype = kind.master_dtype
        self.length = members[0].shard_length
        self.shard: TieredBuffer | None = None  # made by the first reduce, so frozen chunks have none
        self.reduced = 0  # members whose gradient is in the shard; the same on all ranks
        self.edit_digest = 0  # a digest of the user's edits since the shard was last empty
        self.arrived = 0  # members with a contribution since the last reduce or deferral
        self.deferred = 0  # members with one that no_sync has held back
        self.elsewhere = 0  # members with one that it has held back on any rank
        self.unconfirmed = 0  # members that are in ``reduced`` only because a replayed reduce named them
        self.contributed = 0  # members that this rank has added to such a reduce
        self._norms: Tensor | None = None  # the 2-norms of the pieces, if they were taken before the shard left
        self._narrow = kind.dtype if kind.dtype.itemsize == 2 and context.transport.narrows else None
        self._wire = torch.promote_types(dtype, torch.float32) if dtype.is_floating_point else dtype
        self.offsets = [member.offset for member in members]
        self._large = [range(each.offset, each.offset + each.numel) for each in members if each.numel >= _LARGE]
        self._resident = kind.resident
        self._block_name = common_module(members) or members[0].name
        self._pending: dict[int, Tensor] = {}  # autograd's own tensors, flat
        self._scale = 1.0  # of the loss that they come from
        self._sums: Lease | None = None

    @property
    def unreduced(self) -> int:
        return self.arrived | self.deferred

    @property
    def is_wide(self) -> bool:
        """Whether this rank's contribution needs more than 16 bits: a sum of several gradients, or a scaled one."""
        if self._narrow is None or not (self.arrived or self.deferred):
            return False
        dtypes = {flat.dtype for flat in self._pending.values()}
        return not (dtypes <= {self._narrow} and self._sums is None and self._scale == 1)

    def exists(self, index: int) -> bool:
        return bool((self.reduced | self.arrived | self.deferred | self.elsewhere) >> index & 1)

    def state_digest(self) -> int:
        return hash((self.reduced, self.edit_digest)) >> 1

    def trainable(self) -> int:
        """Return the members that require a gradient."""
        members = 0
        for index, member in enumerate(self.members):
            parameter = member.parameter()
            if parameter is not None and parameter.requires_grad:
                members |= 1 << index
        return members

    def is_trained(self) -> bool:
        """Whether a step may update the chunk."""
        return bool(self.reduced or self.unreduced or self.trainable())

    # Before the reduce

    def add(self, index: int, gradient: Tensor, scale: float) -> None:
        member = self.members[index]
        if gradient.requires_grad:
            member.had_graph = member.cleared
        flat = gradient.flatten() if member.is_contiguous else member.flatten(gradient)
        flat = flat.detach()  # also from its base, which would count as a user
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
        self.move_sums(DEVICE)
        if self._sums is None:
            self._sums = self.context.pool.try_lease(DEVICE, "gradients", size * self._wire.itemsize, horizon=0)
            if self._sums is None:
                return False
            self._sums.view(self._wire, size).zero_()
        sums = self._sums.view(self._wire, size)
        while self._pending:
            index, flat = self._pending.popitem()
            sums.narrow(0, self.offsets[index], flat.numel()).add_(flat, alpha=1 / self._scale)
        return True

    def move_sums(self, tier: str) -> None:
        """Move the contributions that are held back. They return to the device when they are next used."""
        pool, old = self.context.pool, self._sums
        if old is not None and old.allocation.tier != tier and not pool.in_host_memory:
            size = self.context.transport.size * self.length
            self._sums = pool.lease(tier, "gradients", size * self._wire.itemsize)
            self._sums.view(self._wire, size).copy_(old.view(self._wire, size))

    def defer(self) -> bool:
        """Hold the contributions back, as ``no_sync`` asks. Without the room for that, say no."""
        if not self.sum_locally():
            return False
        self.deferred, self.arrived = self.unreduced, 0
        return True

    def _contribution(self, given: bool, wide: bool) -> Contribution:
        """This rank's share of the mean, with the loss scale taken out."""
        weight, narrow = 1 / self.context.group.size, None if wide else self._narrow
        if not given:
            return Contribution(self.offsets, {}, self._large, weight, narrow=narrow)
        self.move_sums(DEVICE)
        sums = None if self._sums is None else self._sums.view(self._wire, self.context.transport.size * self.length)
        # No budget counts a kept gradient, and another holder may write to it. For a leaf, autograd copies those.
        budgeted = self.context.pool.budgeted

        def may_keep(gradient: Tensor) -> bool:
            return not budgeted and (self._resident or _torch.is_sole_user(gradient))

        return Contribution(self.offsets, self._pending, self._large, weight, self._scale, sums, narrow, may_keep)

    # The reduce

    def reduce(self, members: int, contribute: bool, wide: bool) -> Transfer:
        """Called on all ranks at once. On an accelerator, all but the packing goes to side streams."""
        context, pool, shard, leases = self.context, self.context.pool, self._allocated(), []

        def scratch(nbytes: int) -> Lease:
            leases.append(pool.lease(DEVICE, "buffers", nbytes))
            return leases[-1]

        new, adds = members & ~self.reduced, bool(self.reduced) or self._wire != self.dtype
        shard.hold(DEVICE, read=bool(self.reduced))
        out = scratch(self.length * self._wire.itemsize).view(self._wire, self.length) if adds else None
        mine = self._contribution(contribute, wide)
        with _torch.profiled("ignite_zero::reduce", self._block_name):
            target = shard.held(DEVICE, write=True) if out is None else out
            transfer = context.transport.reduce(mine, target, self._job._replace(scratch=scratch))
        pool.moved["reduced"] += (context.transport.size - 1) * self.length * (mine.narrow or self._wire).itemsize
        if contribute:
            self._drop_contributions()
        self.reduced, self._norms = self.reduced | members, None

        def add_up() -> None:
            with pool.waiting:
                transfer.wait()
            total = target if out is None else shard.held(DEVICE, write=True)
            if out is not None:
                for piece in self._pieces_of(total, new).values():
                    piece.zero_()
                total.add_(out)
            if pool.streams.real and shard.home != DEVICE:  # on the host, it would be one more pass before the update
                self._norms = piece_norms([self._all_pieces_of(total)], 2.0, total)[0]

        added = pool.streams.start(add_up)
        if pool.streams.real:
            shard.written_by(added)
            for lease in leases:  # in case nobody waits, as after a backward that has failed
                lease.allocation.add_reader(added)

        def finish(kept: list[Tensor] = mine.kept) -> None:
            added.wait()
            for lease in leases:
                lease.wait(to_write=True)
            leases.clear()
            shard.close(DEVICE, wrote=not pool.streams.real)

        return Transfer(finish)

    def note_replayed(self, members: int, contribute: bool) -> None:
        """Before a reduce that names ``members`` because an earlier step's did."""
        self.unconfirmed |= members & ~self.reduced
        self.contributed |= self.unreduced * contribute

    def confirm(self, contributed: int) -> None:
        """Of the members that replayed reduces have named, keep those that some rank has added to."""
        if unused := self.unconfirmed & ~contributed:
            self.reduced, self._norms = self.reduced & ~unused, None
        self.unconfirmed = self.contributed = 0

    def forget(self) -> None:
        """Drop every gradient and the memory for them, without waiting for anything."""
        for member in self.members:
            member.cleared += 1
        self._drop_contributions()
        self.shard = self._norms = None
        self.reduced = self.edit_digest = self.unconfirmed = self.contributed = self.elsewhere = 0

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
        self.contributed, self.elsewhere, self._norms = self.contributed & kept, self.elsewhere & kept, None
        self.context.group.coordinator.note_edit()
        if not self.unreduced:
            self._drop_contributions()
        if not self.reduced:
            self.edit_digest = 0
            if not (self.context.pool.in_host_memory or self.context.config.offload_optimizer):
                self.shard = None  # the next forward's activations can use the room

    @contextlib.contextmanager
    def edit(self, index: int, edit_digest: int, read: bool = True) -> Iterator[Tensor]:
        """This rank's piece of one gradient, to change in place."""
        member = self.members[index]
        with self._allocated().edit(member.low, member.high, read) as piece:
            yield piece
        self.reduced |= 1 << index
        self.unconfirmed &= ~(1 << index)
        self.note_edit(index, edit_digest)

    def multiply(self, members: int, factor: Tensor, edit_digest: int) -> None:
        """Multiply this rank's pieces of the gradients of ``members`` by one number."""
        assert self.shard is not None
        tier = self.shard.work_tier
        flat = self.shard.open(tier, write=True)
        try:
            pieces = list(self._pieces_of(flat, members).values())
            if pieces:
                _torch.foreach_multiply(pieces, factor.to(flat.device))
        finally:
            self.shard.close(tier, wrote=True)
        self.unconfirmed &= ~members
        self.note_edit(members, edit_digest)

    def note_edit(self, index: int, edit_digest: int) -> None:
        self.edit_digest = (self.edit_digest + hash((index, edit_digest))) % (1 << 56)
        self._norms = None
        self.context.group.coordinator.note_edit()

    @contextlib.contextmanager
    def pieces(self, members: int, write: bool = False) -> Iterator[dict[int, Tensor]]:
        """This rank's pieces of those of ``members`` that have a gradient, wherever they live. None is empty."""
        if self.shard is None or not members & self.reduced:
            yield {}
            return
        with self.shard.opened(self.shard.work_tier, write=write) as shard:
            yield self._pieces_of(shard, members & self.reduced)

    def _pieces_of(self, shard: Tensor, members: int) -> dict[int, Tensor]:
        pieces = {}
        for index, member in enumerate(self.members):
            if members >> index & 1 and member.span:
                pieces[index] = shard[member.low : member.high]
        return pieces

    def _all_pieces_of(self, shard: Tensor) -> list[Tensor | None]:
        pieces = self._pieces_of(shard, self.reduced)
        return [pieces.get(index) for index in range(len(self.members))]

    @staticmethod
    def norms(everyone: Sequence[Gradients], order: float) -> list[Tensor]:
        """For each, the norm of this rank's piece of each member. Shards on the device share one kernel."""
        found: dict[Gradients, Tensor] = {}
        on_device: dict[torch.dtype, dict[Gradients, Tensor]] = {}
        for each in everyone:
            shard = each._allocated()
            if each._norms is not None and order == 2:
                found[each] = each._norms
            elif shard.home == DEVICE:
                on_device.setdefault(each.dtype, {})[each] = shard.read(0, shard.numel)
            else:
                with shard.opened(shard.work_tier) as flat:
                    found[each] = piece_norms([each._all_pieces_of(flat)], order, flat)[0]
                del flat
        for flats in on_device.values():
            pieces = [each._all_pieces_of(flat) for each, flat in flats.items()]
            found.update(zip(flats, piece_norms(pieces, order, next(iter(flats.values())))))
        return [found[each] for each in everyone]

    def local_shard(self, index: int) -> LocalShard:
        member, shard = self.members[index], self._allocated()
        return member.local_shard(self.dtype, lambda: shard.read(member.low, member.high), self.context.primary)
