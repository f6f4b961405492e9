"""A flat tensor that is stored in one tier, its home, and is copied to another while it is used there."""

import contextlib
import weakref
from collections.abc import Iterator, MutableMapping
from typing import Any

import torch
from torch import Tensor

from ignite_zero._comm.streams import Transfer
from ignite_zero._memory.disk import Extent
from ignite_zero._memory.policy import Reluctance
from ignite_zero._memory.pool import Lease, MemoryPool
from ignite_zero._memory.tiers import DEVICE, DISK, HOST, host_tensor

_HOMES = {None: DEVICE, "cpu": HOST, "disk": DISK}


class TieredBuffer:
    """The home is always allocated, so a copy elsewhere can always be given up. Under ``"auto"`` the home may change.

    Args:
        placement: the value of an ``offload_`` setting.
        chunk: for weights, the chunk whose uses are theirs. Anything else is next needed at the end of the step.
        within: a buffer and the element in it from which on the tensor lives there, instead of in one of its own.
    """

    def __init__(
        self,
        pool: MemoryPool,
        kind: str,
        numel: int,
        dtype: torch.dtype,
        placement: str | None,
        chunk: int | None = None,
        within: tuple[Lease, int] | None = None,
    ) -> None:
        self.pool, self.kind, self.numel, self.dtype, self._chunk = pool, kind, numel, dtype, chunk
        self.nbytes = numel * dtype.itemsize
        # Under stage="auto", state that no setting offloads begins on the device and *spills* if a step needs its room.
        self._spills = pool.spills and placement is None and within is None
        self.flexible = placement == "auto" or self._spills
        self.reluctance = Reluctance.COPIES
        if self._spills:
            is_state = kind == "optimizer" and chunk is None
            self.reluctance = Reluctance.OPTIMIZER_STATE if is_state else Reluctance.SHARDS
        self._cached_on_device = self.flexible and chunk is not None and not pool.in_host_memory
        self._pins = 0
        self._valid: set[str] = set()  # empty until something has been written
        self._extent: Extent | None = None
        self.leases: dict[str, Lease] = {}
        self.derived: MutableMapping[object, Any] = weakref.WeakKeyDictionary()  # others' views, dropped if it moves
        self._start = 0
        self.home = self._first_home() if placement == "auto" else _HOMES[placement]
        if within:
            self.leases[DEVICE], self._start = within
        else:
            self._allocate_home(self.home)
        if placement is not None or self._spills:
            pool.add_evictable(self)

    # All of it

    def open(self, tier: str, read: bool = True, write: bool = False) -> Tensor:
        """The tensor in ``tier``, where it stays until ``close``."""
        tier = self.near(tier)
        if tier not in self._valid:
            with self._pinned():
                self._load(tier, read)
        self._pins += 1
        self.leases[tier].wait(write)
        return self._view(tier)

    def hold(self, tier: str, read: bool) -> None:
        """The first half of ``open``, which allocates and starts a copy, and does not wait."""
        if (tier := self.near(tier)) not in self._valid:
            with self._pinned():
                self._load(tier, read)
        self._pins += 1

    def held(self, tier: str, write: bool) -> Tensor:
        """The second half, which makes the current stream wait."""
        tier = self.near(tier)
        self.leases[tier].wait(write)
        return self._view(tier)

    def written_by(self, writer: Transfer) -> None:
        """Note that a side stream changes it on the device, where it is held, and start the copy towards home."""
        self._valid = {DEVICE}
        self.leases[DEVICE].allocation.writers.append(writer)
        if self.home != DEVICE:
            self.prefetch(HOST)

    def close(self, tier: str, wrote: bool = False, reader: Transfer | None = None) -> None:
        """End a use, and start to write any change back home. A ``reader`` may still be using the tensor."""
        tier = self.near(tier)
        if wrote:
            self._valid = {tier}
        if reader:
            self.leases[tier].allocation.add_reader(reader)
        self._pins -= 1
        self.return_home()

    @contextlib.contextmanager
    def opened(self, tier: str, read: bool = True, write: bool = False) -> Iterator[Tensor]:
        tensor = self.open(tier, read, write)
        try:
            yield tensor
        finally:
            self.close(tier, write)

    def prefetch(self, tier: str, horizon: float = 0) -> None:
        """Start one copy on the way to ``tier`` if there is room, without waiting for anything."""
        tier = self.near(tier)
        if tier in self._valid or not self._valid:
            return
        leg = HOST if HOST not in self._valid else tier
        with self._pinned():
            if leg not in self.leases:
                lease = self.pool.try_lease(leg, self._kind_in(leg), self.nbytes, horizon)
                if lease is None:
                    return
                self.leases[leg] = lease
            self._load(leg, read=True)

    def return_home(self, keep_cached: bool = True) -> None:
        """Write back, and give up the copies in other tiers, unless it is in use."""
        if self._pins or (len(self.leases) == 1 and self.home in self.leases):
            return
        stay = {self.home, DEVICE} if self._cached_on_device and keep_cached and DEVICE in self._valid else {self.home}
        if self._valid and not self._valid & stay:
            with self._pinned():
                self._load(self.home, read=True)
        self._valid &= stay
        self.leases = {tier: lease for tier, lease in self.leases.items() if tier in stay}

    def free(self) -> None:
        for lease in self.leases.values():
            lease.cached = False
        self.leases, self._valid, self._extent = {}, set(), None
        self.derived.clear()

    @property
    def work_tier(self) -> str:
        """Where it is worked on: at home, or on the host if its home is the disk."""
        return DEVICE if self.home == DEVICE else HOST

    def near(self, tier: str) -> str:
        """On a CPU rank device and host are the same memory, so nothing moves between them."""
        if self.pool.in_host_memory:
            return DEVICE if self.home == DEVICE else HOST
        return tier

    # Ranges, which do not move the rest

    def read(self, start: int, stop: int) -> Tensor:
        """Elements from wherever they are. The result may be the buffer's own memory."""
        tier = self._nearest()
        if tier == DISK:
            assert self._extent is not None
            values = host_tensor(stop - start, self.dtype)
            if stop > start:
                self._extent.read(values, start * self.dtype.itemsize).wait()
                self.pool.moved["disk_to_host"] += values.nbytes
            return values
        self.leases[tier].wait(to_write=False)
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
                self.pool.moved["host_to_disk"] += values.nbytes
        else:
            self.leases[tier].wait(to_write=True)
            with self._pinned():
                yield self._view(tier)[start:stop]
        self._valid = {tier}
        self.return_home()

    # As an ``Evictable``

    @property
    def uncached_bytes(self) -> int:
        return self.nbytes if self._cached_on_device and DEVICE not in self.leases else 0

    def next_use(self) -> float:
        trace = self.pool.trace
        return trace.until_end() if self._chunk is None else trace.next_use(self._chunk)

    def can_evict(self, tier: str) -> bool:
        if self._pins or tier not in self.leases:
            return False
        return tier != self.home or (self.flexible and self._next_home() is not None)

    def evict(self, tier: str) -> None:
        if tier == self.home:
            if self._spills:
                self.pool.note_spill(self)
            self.set_home(self._next_home() or tier)
        else:
            self.return_home(keep_cached=False)

    def set_home(self, tier: str) -> None:
        with self._pinned():
            self._allocate_home(tier)
            self._load(tier, read=True)
        if self.home in self.leases:
            self.leases[self.home].cached = False
        self.home = tier
        self.return_home(keep_cached=False)
        if tier != DISK:
            self._extent = None
        if tier == DEVICE:
            self.pool.spilled.discard(self)

    def _first_home(self) -> str:
        """The host, because the device's activations are not known yet; then the device, then the disk."""
        pool = self.pool
        measured = pool.given[DEVICE] or not pool.folder
        tiers = [HOST, DEVICE] if measured and not pool.in_host_memory else [HOST]
        for tier in tiers:
            if pool.free(tier) - pool.reserve[tier] >= self.nbytes:
                return tier
        return DISK if pool.folder else max(tiers, key=lambda tier: pool.free(tier) - pool.reserve[tier])

    def _next_home(self) -> str | None:
        pool = self.pool
        if self.home == DEVICE and (HOST in self.leases or pool.free(HOST) - pool.reserve[HOST] >= self.nbytes):
            return HOST
        if self.home == HOST and DEVICE in self.leases and not pool.folder:
            return DEVICE
        return DISK if pool.folder else None

    # Allocating and copying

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
        view = self.leases[tier].view(self.dtype, start + self.numel)
        return view[start:] if start else view

    def _kind_in(self, tier: str) -> str:
        return self.kind if self._cached_on_device and tier == DEVICE else "buffers"

    def _allocate_home(self, tier: str) -> None:
        if tier == DISK:
            self._extent = self._extent or self.pool.extent(self.kind, max(self.nbytes, 1))
        elif tier not in self.leases:
            self.leases[tier] = self.pool.lease(tier, self.kind, self.nbytes, lasting=True)
        else:
            lease = self.leases[tier]
            lease.cached, allocation = False, lease.allocation
            del lease, self.leases[tier]
            self.leases[tier] = Lease(self.pool, allocation, self.kind, cached=False)

    def _load(self, tier: str, read: bool) -> None:
        if tier != DISK and tier not in self.leases:
            self.leases[tier] = self.pool.lease(tier, self._kind_in(tier), self.nbytes)
        if tier in self._valid or not (read and self._valid):
            return
        if tier != HOST:
            self._load(HOST, read)  # the way between device and disk leads through the host
        source = HOST if tier != HOST else DEVICE if DEVICE in self._valid else DISK
        if DISK in (source, tier):
            assert self._extent is not None
            self.leases[HOST].wait(to_write=tier == HOST)
            transfer = (self._extent.write if tier == DISK else self._extent.read)(self._view(HOST))
        else:
            start, end = self.leases[source].allocation, self.leases[tier].allocation
            with self.pool.waiting:
                after = (*start.writers, *end.writers, *end.readers)
                transfer = self.pool.streams.copy(self._view(tier), self._view(source), after)
            end.writers, end.readers = [], []  # whoever waits for this copy has waited for those
        if source != DISK:
            self.leases[source].allocation.add_reader(transfer)
        if tier != DISK:
            self.leases[tier].allocation.writers.append(transfer)
        self.pool.moved[f"{source}_to_{tier}"] += self.nbytes
        self._valid.add(tier)
