"""A flat tensor that has a home in one tier and visits the others."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Iterator, MutableMapping
from typing import Any

import torch
from torch import Tensor

from ignite_zero._memory.account import Account, Buffer
from ignite_zero._memory.disk import Extent
from ignite_zero._memory.tiers import DEVICE, DISK, HOST, host_tensor
from ignite_zero._transfer.streams import Transfer

_HOMES = {None: DEVICE, "cpu": HOST, "disk": DISK}


class Store:
    """The home is always allocated, so a visit can always end. Under ``"auto"`` the home may change.

    Args:
        placement: the value of an ``offload_`` setting.
        chunk: for weights, the chunk whose uses are theirs. Anything else is next needed at the end of the step.
        within: a buffer and the element in it from which on the store lives there, instead of in one of its own.
    """

    def __init__(
        self,
        account: Account,
        kind: str,
        numel: int,
        dtype: torch.dtype,
        placement: str | None,
        chunk: int | None = None,
        within: tuple[Buffer, int] | None = None,
    ) -> None:
        self.account, self.kind, self.numel, self.dtype, self._chunk = account, kind, numel, dtype, chunk
        self.nbytes = numel * dtype.itemsize
        self.flexible = placement == "auto"
        self._lingers = self.flexible and chunk is not None and not account.in_host_memory
        self._pins = 0
        self._valid: set[str] = set()  # empty until something has been written
        self._extent: Extent | None = None
        self.buffers: dict[str, Buffer] = {}
        self.derived: MutableMapping[Any, Any] = weakref.WeakKeyDictionary()  # others' views, dropped if it moves
        self._start = 0
        self.home = self._first_home() if self.flexible else _HOMES[placement]
        if within:
            self.buffers[DEVICE], self._start = within
        else:
            self._allocate_home(self.home)
        if placement is not None:
            account.admit(self)

    # Whole visits

    def open(self, tier: str, read: bool = True, write: bool = False) -> Tensor:
        """The tensor in ``tier``, where it stays until ``close``."""
        tier = self.near(tier)
        with self._pinned():
            self._bring(tier, read)
        self._pins += 1
        self.buffers[tier].wait(write)
        return self._view(tier)

    def close(self, tier: str, wrote: bool = False, reader: Transfer | None = None) -> None:
        """End a visit and start writing behind. A ``reader`` may still be using the tensor."""
        tier = self.near(tier)
        if wrote:
            self._valid = {tier}
        if reader:
            self.buffers[tier].block.read_by(reader)
        self._pins -= 1
        self.settle()

    @contextlib.contextmanager
    def visit(self, tier: str, read: bool = True, write: bool = False) -> Iterator[Tensor]:
        tensor = self.open(tier, read, write)
        try:
            yield tensor
        finally:
            self.close(tier, write)

    def prefetch(self, tier: str, horizon: float = 0) -> None:
        """Start one leg of the way to ``tier`` if there is room, without waiting for anything."""
        tier = self.near(tier)
        if tier in self._valid or not self._valid:
            return
        leg = HOST if HOST not in self._valid else tier
        with self._pinned():
            if leg not in self.buffers:
                buffer = self.account.try_lease(leg, self._kind_in(leg), self.nbytes, horizon)
                if buffer is None:
                    return
                self.buffers[leg] = buffer
            self._bring(leg, read=True)

    def settle(self, keep_lingering: bool = True) -> None:
        """Go home and give back the buffers elsewhere, unless in use."""
        if self._pins or (len(self.buffers) == 1 and self.home in self.buffers):
            return
        stay = {self.home, DEVICE} if self._lingers and keep_lingering and DEVICE in self._valid else {self.home}
        if self._valid and not self._valid & stay:
            with self._pinned():
                self._bring(self.home, read=True)
        self._valid &= stay
        self.buffers = {tier: buffer for tier, buffer in self.buffers.items() if tier in stay}

    def free(self) -> None:
        for buffer in self.buffers.values():
            buffer.cached = False
        self.buffers, self._valid, self._extent = {}, set(), None
        self.derived.clear()

    def near(self, tier: str) -> str:
        """On a CPU rank device and host are the same memory, so nothing moves between them."""
        if self.account.in_host_memory:
            return DEVICE if self.home == DEVICE else HOST
        return tier

    # Ranges, which do not move the rest

    def read(self, start: int, stop: int) -> Tensor:
        """Elements from wherever they are. The result may be the store's own memory."""
        tier = self._nearest()
        if tier == DISK:
            assert self._extent is not None
            values = host_tensor(stop - start, self.dtype)
            if stop > start:
                self._extent.read(values, start * self.dtype.itemsize).wait()
                self.account.moved["disk_to_host"] += values.nbytes
            return values
        self.buffers[tier].wait(to_write=False)
        return self._view(tier)[start:stop]

    @contextlib.contextmanager
    def edit(self, start: int, stop: int, read: bool = True) -> Iterator[Tensor]:
        """Elements to change in place, wherever they are."""
        tier = self._nearest()
        if tier == DISK:
            assert self._extent is not None
            values = self.read(start, stop) if read else host_tensor(stop - start, self.dtype)
            yield values
            if stop > start:
                self._extent.write(values, start * self.dtype.itemsize).wait()
                self.account.moved["host_to_disk"] += values.nbytes
        else:
            self.buffers[tier].wait(to_write=True)
            with self._pinned():
                yield self._view(tier)[start:stop]
        self._valid = {tier}
        self.settle()

    # As a tenant

    @property
    def absent_bytes(self) -> int:
        """What it would add to the device by lingering there."""
        return self.nbytes if self._lingers and DEVICE not in self.buffers else 0

    def next_use(self) -> float:
        trace = self.account.trace
        return trace.until_end() if self._chunk is None else trace.next_use(self._chunk)

    def can_leave(self, tier: str) -> bool:
        if self._pins or tier not in self.buffers:
            return False
        return tier != self.home or (self.flexible and self._next_home() is not None)

    def leave(self, tier: str) -> None:
        if tier == self.home:
            self.move_home(self._next_home() or tier)
        else:
            self.settle(keep_lingering=False)

    def move_home(self, tier: str) -> None:
        with self._pinned():
            self._allocate_home(tier)
            self._bring(tier, read=True)
        if self.home in self.buffers:
            self.buffers[self.home].cached = False
        self.home = tier
        self.settle(keep_lingering=False)
        if tier != DISK:
            self._extent = None

    def _first_home(self) -> str:
        """The host, because the device's activations are not known yet; then the device, then the disk."""
        account = self.account
        measured = account.given[DEVICE] or not account.folder
        tiers = [HOST, DEVICE] if measured and not account.in_host_memory else [HOST]
        for tier in tiers:
            if account.free(tier) - account.reserve[tier] >= self.nbytes:
                return tier
        return DISK if account.folder else max(tiers, key=lambda tier: account.free(tier) - account.reserve[tier])

    def _next_home(self) -> str | None:
        account = self.account
        if self.home == DEVICE and (HOST in self.buffers or account.free(HOST) - account.reserve[HOST] >= self.nbytes):
            return HOST
        if self.home == HOST and DEVICE in self.buffers and not account.folder:
            return DEVICE
        return DISK if account.folder else None

    # Mechanics

    @contextlib.contextmanager
    def _pinned(self) -> Iterator[None]:
        self._pins += 1
        try:
            yield
        finally:
            self._pins -= 1

    def _nearest(self) -> str:
        if self.home != DISK and self.home in self._valid:
            return self.home
        return next((tier for tier in (HOST, DEVICE) if tier in self._valid), self.home)

    def _view(self, tier: str) -> Tensor:
        start = self._start if tier == DEVICE else 0
        return self.buffers[tier].view(self.dtype, start + self.numel)[start:]

    def _kind_in(self, tier: str) -> str:
        return self.kind if self._lingers and tier == DEVICE else "buffers"

    def _allocate_home(self, tier: str) -> None:
        if tier == DISK:
            self._extent = self._extent or self.account.extent(self.kind, max(self.nbytes, 1))
        elif tier not in self.buffers:
            self.buffers[tier] = self.account.lease(tier, self.kind, self.nbytes, lasting=True)
        else:
            visitor = self.buffers[tier]
            visitor.cached, block = False, visitor.block
            del visitor, self.buffers[tier]
            self.buffers[tier] = Buffer(self.account, block, self.kind, cached=False)

    def _bring(self, tier: str, read: bool) -> None:
        if tier != DISK and tier not in self.buffers:
            self.buffers[tier] = self.account.lease(tier, self._kind_in(tier), self.nbytes)
        if tier in self._valid or not (read and self._valid):
            return
        if tier != HOST:
            self._bring(HOST, read)  # the way between device and disk leads through the host
        source = HOST if tier != HOST else DEVICE if DEVICE in self._valid else DISK
        if DISK in (source, tier):
            assert self._extent is not None
            self.buffers[HOST].wait(to_write=tier == HOST)
            transfer = (self._extent.write if tier == DISK else self._extent.read)(self._view(HOST))
        else:
            start, end = self.buffers[source].block, self.buffers[tier].block
            with self.account.waiting():
                after = (*start.filling, *end.filling, *end.draining)
                transfer = self.account.copier.copy(self._view(tier), self._view(source), after)
            end.filling, end.draining = [], []  # whoever waits for this copy has waited for those
        if source != DISK:
            self.buffers[source].block.read_by(transfer)
        if tier != DISK:
            self.buffers[tier].block.filling.append(transfer)
        self.account.moved[f"{source}_to_{tier}"] += self.nbytes
        self._valid.add(tier)
