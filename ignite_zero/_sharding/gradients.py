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

ALL_MEMBERS = -1  # as a bit mask
_LARGE = 1 << 18  # elements. For a gradient of this size, a message of its own costs less than a copy.


class Gradients:
    """The gradients of one chunk. A set of members is a bit mask, with bit n for the member with index n.

    Attributes:
        shard: this rank's part of the mean. The first reduce makes it, so a frozen chunk has none.
        reduced: the members whose gradient is in the shard. It is the same on all ranks.
        arrived: the members with a contribution since the last reduce or deferral.
        deferred: the members with a contribution that ``no_sync`` has held back on this rank.
        elsewhere: the members with a contribution that ``no_sync`` has held back on any rank.
        unconfirmed: the members that are in ``reduced`` only because a replayed reduce has named them. Perhaps no rank
            has a gradient for them in this step. ``confirm`` settles that at the next meeting.
        contributed: the members for which this rank has added a gradient to a replayed reduce.
        edit_digest: a digest of the user's edits since the shard was last empty.
    """

    def __init__(self, context: ChunkContext, members: list[Member], kind: ChunkKind, job: Job) -> None:
        self.context = context
        self.members = members
        self.dtype = kind.master_dtype
        self.length = members[0].shard_length
        self.offsets = [member.offset for member in members]
        self.shard: TieredBuffer | None = None
        self.reduced = 0
        self.arrived = 0
        self.deferred = 0
        self.elsewhere = 0
        self.unconfirmed = 0
        self.contributed = 0
        self.edit_digest = 0

        self._job = job
        self._resident = kind.resident
        self._block_name = common_module(members) or members[0].name
        # Gradients are summed in ``_sum_dtype``. Where the transport allows, they travel in ``_narrow_dtype``.
        self._sum_dtype = torch.promote_types(self.dtype, torch.float32) if self.dtype.is_floating_point else self.dtype
        self._narrow_dtype = kind.dtype if kind.dtype.itemsize == 2 and context.transport.narrows else None
        self._large_spans = [
            range(member.offset, member.offset + member.numel) for member in members if member.numel >= _LARGE
        ]
        self._pending: dict[int, Tensor] = {}  # by member, autograd's own tensors, flat
        self._scale = 1.0  # of the loss that the pending tensors come from
        self._sums: Lease | None = None  # contributions that ``sum_locally`` has added up, laid out as a full buffer
        self._norms: Tensor | None = None  # the 2-norms of the pieces, if taken before the shard left the device

    @property
    def unreduced(self) -> int:
        """The members with a contribution of this rank's that no reduce has taken yet."""
        return self.arrived | self.deferred

    @property
    def is_wide(self) -> bool:
        """Whether this rank's contribution needs more than 16 bits: a sum of several gradients, or a scaled one."""
        if self._narrow_dtype is None or not (self.arrived or self.deferred):
            return False
        dtypes = {flat.dtype for flat in self._pending.values()}
        return not (dtypes <= {self._narrow_dtype} and self._sums is None and self._scale == 1)

    def exists(self, index: int) -> bool:
        """Return whether a member has a gradient, so that its ``.grad`` is not ``None``."""
        return bool((self.reduced | self.arrived | self.deferred | self.elsewhere) & (1 << index))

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
        """Return whether a step may update the chunk."""
        return bool(self.reduced or self.unreduced or self.trainable())

    # Before the reduce

    def add(self, index: int, gradient: Tensor, scale: float) -> None:
        """Take a member's gradient from autograd. ``scale`` is that of the loss."""
        member = self.members[index]
        if gradient.requires_grad:
            member.had_graph = member.cleared
        flat = gradient.flatten() if member.is_contiguous else member.flatten(gradient)
        flat = flat.data  # drops the graph, and the view's base, which would count as a user of the storage
        if self._pending:
            if scale != self._scale:  # the pending tensors are from a backward that failed
                self._pending = {key: earlier * (scale / self._scale) for key, earlier in self._pending.items()}
            if index in self._pending:
                flat = flat.add(self._pending[index].to(self._sum_dtype))
        self._pending[index] = flat
        self._scale = scale
        self.arrived |= 1 << index

    def sum_locally(self) -> bool:
        """Add autograd's tensors to a buffer of the chunk's size and drop them. Return whether there was room."""
        size = self.context.transport.size * self.length
        self.move_sums(DEVICE)
        if self._sums is None:
            self._sums = self.context.pool.try_lease(DEVICE, "gradients", size * self._sum_dtype.itemsize, horizon=0)
            if self._sums is None:
                return False
            self._sums.view(self._sum_dtype, size).zero_()
        sums = self._sums.view(self._sum_dtype, size)
        while self._pending:
            index, flat = self._pending.popitem()
            sums.narrow(0, self.offsets[index], flat.numel()).add_(flat, alpha=1 / self._scale)
        return True

    def move_sums(self, tier: str) -> None:
        """Move the contributions that are held back. They return to the device when they are next used."""
        pool = self.context.pool
        old = self._sums
        if old is not None and old.allocation.tier != tier and not pool.in_host_memory:
            size = self.context.transport.size * self.length
            self._sums = pool.lease(tier, "gradients", size * self._sum_dtype.itemsize)
            self._sums.view(self._sum_dtype, size).copy_(old.view(self._sum_dtype, size))

    def defer(self) -> bool:
        """Hold the contributions back, as ``no_sync`` asks. Return whether there was room."""
        if not self.sum_locally():
            return False
        self.deferred |= self.arrived
        self.arrived = 0
        return True

    def _contribution(self, contribute: bool, wide: bool) -> Contribution:
        """Return this rank's share of the mean, with the loss scale taken out."""
        weight = 1 / self.context.group.size
        narrow = None if wide else self._narrow_dtype
        if not contribute:
            return Contribution(self.offsets, {}, self._large_spans, weight, narrow=narrow)
        self.move_sums(DEVICE)
        sums = None
        if self._sums is not None:
            sums = self._sums.view(self._sum_dtype, self.context.transport.size * self.length)
        # The transport may send autograd's tensor itself, unless a budget would have to count it or another holder
        # may write to it. A resident parameter is a leaf, for which autograd has copied any shared gradient.
        budgeted = self.context.pool.budgeted

        def may_keep(gradient: Tensor) -> bool:
            return not budgeted and (self._resident or _torch.is_sole_user(gradient))

        return Contribution(self.offsets, self._pending, self._large_spans, weight, self._scale, sums, narrow, may_keep)

    # The reduce

    def reduce(self, members: int, contribute: bool, wide: bool) -> Transfer:
        """Start to add the ranks' mean gradient to the shard, and return the transfer. All ranks call this at once.

        On an accelerator, all work but the packing goes to side streams.

        Args:
            members: those that any rank has a gradient for.
            contribute: whether this rank adds its gradients. Otherwise it adds zeros, and keeps them for later.
            wide: whether any rank's contribution needs more than 16 bits.
        """
        context = self.context
        pool = context.pool
        shard = self._allocated()
        leases = []

        def scratch(nbytes: int) -> Lease:
            leases.append(pool.lease(DEVICE, "buffers", nbytes))
            return leases[-1]

        new_members = members & ~self.reduced
        shard.hold(DEVICE, read=bool(self.reduced))
        # The mean goes straight into an empty shard of its dtype. Otherwise it arrives in ``out`` and is added.
        out = None
        if self.reduced or self._sum_dtype != self.dtype:
            out = scratch(self.length * self._sum_dtype.itemsize).view(self._sum_dtype, self.length)
        mine = self._contribution(contribute, wide)
        with _torch.profiled("ignite_zero::reduce", self._block_name):
            target = shard.held(DEVICE, write=True) if out is None else out
            transfer = context.transport.reduce(mine, target, self._job._replace(scratch=scratch))
        sent_dtype = mine.narrow or self._sum_dtype
        pool.moved["reduced"] += (context.transport.size - 1) * self.length * sent_dtype.itemsize
        if contribute:
            self._drop_contributions()
        self.reduced |= members
        self._norms = None

        def add_up() -> None:
            with pool.waiting:
                transfer.wait()
            total = target if out is None else shard.held(DEVICE, write=True)
            if out is not None:
                for piece in self._pieces_of(total, new_members).values():
                    piece.zero_()
                total.add_(out)
            # Take the norms of an offloaded shard now. On the host they would cost one more pass before the update.
            if pool.streams.real and shard.home != DEVICE:
                self._norms = piece_norms([self._all_pieces_of(total)], 2.0, total)[0]

        added = pool.streams.start(add_up)
        if pool.streams.real:
            shard.written_by(added)
            for lease in leases:  # in case nobody waits, as after a backward that has failed
                lease.allocation.add_reader(added)

        def finish(kept: list[Tensor] = mine.kept) -> None:  # ``kept`` holds the tensors that the transfer reads
            added.wait()
            for lease in leases:
                lease.wait(to_write=True)
            leases.clear()
            shard.close(DEVICE, wrote=not pool.streams.real)

        return Transfer(finish)

    def note_replayed(self, members: int, contribute: bool) -> None:
        """Note that the next reduce names ``members`` only because an earlier step's reduce did."""
        self.unconfirmed |= members & ~self.reduced
        if contribute:
            self.contributed |= self.arrived | self.deferred

    def confirm(self, contributed: int) -> None:
        """Keep, of the members that replayed reduces have named, only those that some rank has added to."""
        unused = self.unconfirmed & ~contributed
        if unused:
            self.reduced &= ~unused
            self._norms = None
        self.unconfirmed = 0
        self.contributed = 0

    def forget(self) -> None:
        """Drop every gradient and the memory for them, without waiting for anything."""
        for member in self.members:
            member.cleared += 1
        self._drop_contributions()
        self.shard = None
        self._norms = None
        self.reduced = 0
        self.elsewhere = 0
        self.unconfirmed = 0
        self.contributed = 0
        self.edit_digest = 0

    def _drop_contributions(self) -> None:
        self._pending = {}
        self._sums = None
        self.arrived = 0
        self.deferred = 0

    def _allocated(self) -> TieredBuffer:
        if self.shard is None:
            placement = self.context.config.offload_optimizer
            self.shard = TieredBuffer(self.context.pool, "gradients", self.length, self.dtype, placement)
        return self.shard

    # After the reduce

    def clear(self, members: int) -> None:
        """Drop the gradients of ``members``, as ``p.grad = None`` does."""
        for index, member in enumerate(self.members):
            if members & (1 << index):
                member.cleared += 1
                self._pending.pop(index, None)
                if self._sums is not None:
                    self._sums.view(self._sum_dtype, member.offset + member.numel)[member.offset :].zero_()
        self.reduced &= ~members
        self.arrived &= ~members
        self.deferred &= ~members
        self.contributed &= ~members
        self.elsewhere &= ~members
        self._norms = None
        self.context.group.coordinator.note_edit()
        if not self.unreduced:
            self._drop_contributions()
        if not self.reduced:
            self.edit_digest = 0
            if not (self.context.pool.in_host_memory or self.context.config.offload_optimizer):
                self.shard = None  # the next forward's activations can use the room

    @contextlib.contextmanager
    def edit(self, index: int, edit_digest: int, read: bool = True) -> Iterator[Tensor]:
        """Yield this rank's piece of one gradient, to change in place."""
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
        """Add an edit to the digest. ``index`` is that of the edited member, or the mask of several.

        The digest is a sum, so the ranks may edit the members in any order.
        """
        self.edit_digest = (self.edit_digest + hash((index, edit_digest))) % (1 << 56)
        self._norms = None
        self.context.group.coordinator.note_edit()

    @contextlib.contextmanager
    def pieces(self, members: int, write: bool = False) -> Iterator[dict[int, Tensor]]:
        """Yield by index this rank's pieces of the gradients of ``members``. Empty pieces are left out."""
        if self.shard is None or not members & self.reduced:
            yield {}
            return
        with self.shard.opened(self.shard.work_tier, write=write) as shard:
            yield self._pieces_of(shard, members & self.reduced)

    def _pieces_of(self, shard: Tensor, members: int) -> dict[int, Tensor]:
        pieces = {}
        for index, member in enumerate(self.members):
            if members & (1 << index) and member.span:
                pieces[index] = shard[member.low : member.high]
        return pieces

    def _all_pieces_of(self, shard: Tensor) -> list[Tensor | None]:
        """Return each member's piece of ``shard``, or ``None`` if the piece is empty or has no gradient."""
        pieces = self._pieces_of(shard, self.reduced)
        return [pieces.get(index) for index in range(len(self.members))]

    @staticmethod
    def norms(chunks: Sequence[Gradients], order: float) -> list[Tensor]:
        """Return for each chunk the norm of this rank's piece of each member. Shards on the device share a kernel."""
        found: dict[Gradients, Tensor] = {}
        on_device: dict[torch.dtype, dict[Gradients, Tensor]] = {}
        for gradients in chunks:
            shard = gradients._allocated()
            if gradients._norms is not None and order == 2:
                found[gradients] = gradients._norms
            elif shard.home == DEVICE:
                on_device.setdefault(gradients.dtype, {})[gradients] = shard.read(0, shard.numel)
            else:
                with shard.opened(shard.work_tier) as flat:
                    found[gradients] = piece_norms([gradients._all_pieces_of(flat)], order, flat)[0]
                del flat  # a buffer that a tensor points into cannot be reused for the next shard
        for flats in on_device.values():
            pieces = [gradients._all_pieces_of(flat) for gradients, flat in flats.items()]
            found.update(zip(flats, piece_norms(pieces, order, like=next(iter(flats.values())))))
        return [found[gradients] for gradients in chunks]

    def local_shard(self, index: int) -> LocalShard:
        """Return this rank's share of one member's gradient."""
        member = self.members[index]
        shard = self._allocated()
        return member.local_shard(self.dtype, lambda: shard.read(member.low, member.high), self.context.primary)
