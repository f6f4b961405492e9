"""A chunk's gradient: this rank's own contributions until they are reduced, and its shard of the mean after.

Note [A reduce always adds]: there is no count of micro-steps. A reduce may run at any time and any number of times,
with zeros from ranks that have nothing, and the shard keeps adding up until the user clears it.
"""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from ignite_zero import _torch
from ignite_zero._chunks.member import Member
from ignite_zero._chunks.parts import Part
from ignite_zero._memory.account import Buffer
from ignite_zero._memory.store import Store
from ignite_zero._memory.tiers import DEVICE, HOST
from ignite_zero._transfer.contribution import Contribution
from ignite_zero._transfer.streams import Transfer

if TYPE_CHECKING:
    from ignite_zero._chunks.owner import Owner

_LARGE = 1 << 18  # elements, from which a message of their own costs less than a copy


class Gradients:
    """Sets of members are bit masks."""

    def __init__(
        self, owner: Owner, index: int, members: list[Member], dtype: torch.dtype, name: str, resident: bool
    ) -> None:
        self.owner, self.index, self.members, self.dtype, self.name = owner, index, members, dtype, name
        self.length = members[0].shard_length
        self.store: Store | None = None  # made by the first reduce, so frozen chunks have none
        self.reduced = 0  # members whose gradient is in the store; the same on all ranks
        self.mark = 0  # a digest of the user's edits since the store was last empty
        self.arrived = 0  # members with a contribution since the last reduce or deferral
        self.deferred = 0  # members with one that no_sync has held back
        self._wire = torch.promote_types(dtype, torch.float32) if dtype.is_floating_point else dtype
        self.offsets = [member.offset for member in members]
        self._large = [range(each.offset, each.offset + each.numel) for each in members if each.numel >= _LARGE]
        self._resident = resident
        self._pending: dict[int, Tensor] = {}  # autograd's own tensors, flat
        self._scale = 1.0  # of the loss that they come from
        self._sums: Buffer | None = None

    @property
    def unreduced(self) -> int:
        return self.arrived | self.deferred

    def exists(self, index: int) -> bool:
        return bool((self.reduced | self.arrived | self.deferred) >> index & 1)

    def stamp(self) -> int:
        return hash((self.reduced, self.mark)) >> 1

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

    def fold(self) -> bool:
        """Sum autograd's tensors into a buffer of the chunk's size and let go of them, if there is room for one."""
        size = self.owner.transport.size * self.length
        if self._sums is None:
            self._sums = self.owner.account.try_lease(DEVICE, "gradients", size * self._wire.itemsize, horizon=0)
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
        if not self.fold():
            return False
        self.deferred, self.arrived = self.unreduced, 0
        return True

    def _contribution(self, given: bool) -> Contribution:
        """This rank's share of the mean, with the loss scale taken out."""
        zeros = Contribution(self.offsets, {}, self._large, weight=1 / self.owner.team.size)
        if not given:
            return zeros
        sums = None if self._sums is None else self._sums.view(self._wire, self.owner.transport.size * self.length)
        # No budget counts a kept gradient, and another holder may write to it. For a leaf, autograd copies those.
        budgeted = self.owner.account.budgeted

        def may_keep(gradient: Tensor) -> bool:
            return not budgeted and (self._resident or _torch.is_sole_user(gradient))

        return dataclasses.replace(zeros, tensors=self._pending, scale=self._scale, earlier=sums, may_keep=may_keep)

    # The reduce

    def reduce(self, members: int, contribute: bool) -> Iterator[None]:
        """Called on all ranks at once. It returns the landing, which launches nothing and is run a leg at a time."""
        owner, store = self.owner, self._allocated()
        fresh = members & ~self.reduced
        overwrite = not self.reduced and self._wire == self.dtype
        lease = None if overwrite else owner.account.lease(DEVICE, "buffers", self.length * self._wire.itemsize)
        out = store.open(DEVICE, read=False, write=True) if lease is None else lease.view(self._wire, self.length)
        with _torch.profiled("ignite_zero::reduce"):
            transfer = owner.transport.reduce(self._contribution(contribute), out, owner.job("reduce", self))
        owner.account.moved["reduced"] += (owner.transport.size - 1) * out.nbytes
        if contribute:
            self._drop_contributions()
        self.reduced |= members
        new = [member for index, member in enumerate(self.members) if fresh >> index & 1]
        return _land(store, transfer, lease, self._wire, new)

    def forget(self) -> None:
        """Drop every gradient and the memory for them, without waiting for anything."""
        for member in self.members:
            member.cleared += 1
        self._drop_contributions()
        self.store, self.reduced, self.mark = None, 0, 0

    def _drop_contributions(self) -> None:
        self._pending, self._sums, self.arrived, self.deferred = {}, None, 0, 0

    def _allocated(self) -> Store:
        if self.store is None:
            placement = self.owner.config.offload_optimizer
            self.store = Store(self.owner.account, "gradients", self.length, self.dtype, placement)
        return self.store

    # After it

    def clear(self, members: int) -> None:
        members &= self.reduced | self.unreduced
        if not members:
            return
        self.owner.reducer.changed()
        for index, member in enumerate(self.members):
            if members >> index & 1:
                member.cleared += 1
                self._pending.pop(index, None)
                if self._sums is not None:
                    self._sums.view(self._wire, member.offset + member.numel)[member.offset :].zero_()
        self.reduced, self.arrived, self.deferred = (
            mask & ~members for mask in (self.reduced, self.arrived, self.deferred)
        )
        if not self.unreduced:
            self._drop_contributions()
        if not self.reduced:
            self.mark = 0

    @contextlib.contextmanager
    def edit(self, index: int, mark: int, read: bool = True) -> Iterator[Tensor]:
        """This rank's piece of one gradient, to change in place."""
        self.owner.reducer.changed()
        member = self.members[index]
        with self._allocated().edit(member.low, member.high, read) as piece:
            yield piece
        self.reduced |= 1 << index
        self.note_edit(index, mark)

    def note_edit(self, index: int, mark: int) -> None:
        self.mark = (self.mark + hash((index, mark))) % (1 << 56)

    @contextlib.contextmanager
    def pieces(self, members: int, write: bool = False) -> Iterator[dict[int, Tensor]]:
        """This rank's pieces of those of ``members`` that have a gradient, wherever they live. None is empty."""
        members &= self.reduced
        wanted = [(index, each) for index, each in enumerate(self.members) if members >> index & 1 and each.span]
        if self.store is None or not wanted:
            yield {}
            return
        with self.store.visit(DEVICE if self.store.home == DEVICE else HOST, write=write) as shard:
            yield {index: shard[member.low : member.high] for index, member in wanted}

    def part(self, index: int) -> Part:
        member, store = self.members[index], self._allocated()
        return member.part(self.dtype, lambda: store.read(member.low, member.high), self.owner.primary)


def _land(
    store: Store, transfer: Transfer, lease: Buffer | None, wire: torch.dtype, new: list[Member]
) -> Iterator[None]:
    """Add what was reduced to the store, where that lives. Without a ``lease`` it went straight into it."""
    account, site = store.account, DEVICE
    with account.waiting():
        transfer.wait()
    if lease is None:
        store.close(DEVICE, wrote=True)
        return
    if store.home != DEVICE and not account.in_host_memory:
        site, source = HOST, lease
        lease = account.lease(HOST, "buffers", store.numel * wire.itemsize)
        download = account.copier.copy(lease.view(wire, store.numel), source.view(wire, store.numel))
        account.moved["device_to_host"] += store.numel * wire.itemsize
        source.block.read_by(download)
        lease.block.filling.append(download)
        del source
        store.prefetch(HOST)
        yield
        lease.wait(to_write=False)
    with store.visit(site, write=True) as total:
        for member in new:
            total[member.low : member.high].zero_()
        total.add_(lease.view(wire, store.numel))
