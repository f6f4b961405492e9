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
    """A flat tensor with a home in one tier, and at times copies in others.

    The home is always allocated, so a copy elsewhere can always be given up. Under ``"auto"`` the home may change.

    Args:
        kind: what the bytes count as, such as ``"optimizer"``.
        placement: the value of ``offload_optimizer`` or ``offload_params``.
        chunk: for weights, the index of their chunk in the trace. Anything else is next needed at the end of the step.
        within: a lease on the device and an offset in elements, if the tensor is a slice of that lease's memory.

    Attributes:
        flexible: whether the home may change to make room.
        leases: the memory that the tensor has on the device and on the host.
        derived: views of the tensor that others keep between steps, by their owner. They are dropped if it moves.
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
        self.pool = pool
        self.kind = kind
        self.numel = numel
        self.dtype = dtype
        self._chunk = chunk
        self.nbytes = numel * dtype.itemsize
        # Under stage="auto", state that no setting offloads begins on the device and *spills* if a step needs its room.
        self._spills = pool.spills and placement is None and within is None
        self.flexible = placement == "auto" or self._spills
        self._cached_on_device = self.flexible and chunk is not None and not pool.in_host_memory
        self._pins = 0  # the uses that are open. While there is one, nothing is evicted or given up.
        self._valid: set[str] = set()  # the tiers that have the latest values; none until something has been written
        self._extent: Extent | None = None
        self.leases: dict[str, Lease] = {}
        self.derived: MutableMapping[object, Any] = weakref.WeakKeyDictionary()
        self._start = 0
        self.home = self._first_home() if placement == "auto" else _HOMES[placement]
        if within:
            self.leases[DEVICE], self._start = within
        else:
            self._allocate_home(self.home)
        # A slice never spills, but ``note_spill`` must find it: its ``derived`` has views of the optimizer's state too.
        if placement is not None or pool.spills:
            pool.add_evictable(self)

    # The whole tensor

    def open(self, tier: str, read: bool = True, write: bool = False) -> Tensor:
        """Return the tensor in ``tier``, where it stays until ``close``. Without ``read``, its values are undefined."""
        tier = self.near(tier)
        if tier not in self._valid:
            with self._pinned():
                self._load(tier, read)
        self._pins += 1
        self.leases[tier].wait(write)
        return self._view(tier)

    def hold(self, tier: str, read: bool) -> None:
        """Do the first half of ``open``: allocate and start a copy, without waiting for the copy."""
        tier = self.near(tier)
        if tier not in self._valid:
            with self._pinned():
                self._load(tier, read)
        self._pins += 1

    def held(self, tier: str, write: bool) -> Tensor:
        """Do the second half of ``open``, after ``hold``: make the current stream wait, and return the tensor."""
        tier = self.near(tier)
        self.leases[tier].wait(write)
        return self._view(tier)

    def written_by(self, writer: Transfer) -> None:
        """Note that a side stream changes the tensor, which is held on the device, and start the copy towards home."""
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
        """Return a context between ``open`` and ``close``."""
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
        next_tier = tier if HOST in self._valid else HOST
        with self._pinned():
            if next_tier not in self.leases:
                lease = self.pool.try_lease(next_tier, self._kind_in(next_tier), self.nbytes, horizon)
                if lease is None:
                    return
                self.leases[next_tier] = lease
            self._load(next_tier, read=True)

    def return_home(self, keep_cached: bool = True) -> None:
        """Write any change back, and give up the copies in other tiers. Do nothing while the tensor is in use.

        Args:
            keep_cached: whether weights under automatic placement may keep their copy on the device.
        """
        if self._pins or (len(self.leases) == 1 and self.home in self.leases):
            return
        kept_tiers = {self.home}
        if self._cached_on_device and keep_cached and DEVICE in self._valid:
            kept_tiers.add(DEVICE)
        if self._valid and self._valid.isdisjoint(kept_tiers):
            with self._pinned():
                self._load(self.home, read=True)
        self._valid &= kept_tiers
        self.leases = {tier: lease for tier, lease in self.leases.items() if tier in kept_tiers}

    def free(self) -> None:
        """Free the memory in all tiers, without leaving any in the pool's cache."""
        for lease in self.leases.values():
            lease.cached = False
        self.leases = {}
        self._valid = set()
        self._extent = None
        self.derived.clear()

    @property
    def work_tier(self) -> str:
        """The tier in which to work on the tensor: its home, or the host if its home is the disk."""
        return DEVICE if self.home == DEVICE else HOST

    def near(self, tier: str) -> str:
        """Return ``tier``, or on a CPU rank the ``work_tier``: there device and host are one, so no copy is needed."""
        if self.pool.in_host_memory:
            return DEVICE if self.home == DEVICE else HOST
        return tier

    # Ranges, which do not move the rest

    def read(self, start: int, stop: int) -> Tensor:
        """Return a range of elements from wherever they are. The result may be the buffer's own memory."""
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
        """Return a context that gives a range of elements to change in place, wherever they are."""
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
    def reluctance(self) -> Reluctance:
        if not self._spills or self.home != DEVICE:
            return Reluctance.COPIES
        is_state = self.kind == "optimizer" and self._chunk is None
        return Reluctance.OPTIMIZER_STATE if is_state else Reluctance.SHARDS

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
        """Move the tensor to a new home, and free the old one."""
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
        """Return the first tier with room: the host, since activations are not measured yet, the device or the disk."""
        pool = self.pool
        tiers = [HOST]
        # Without a budget the device's room is unknown, so the disk is the safer choice if there is one.
        if not pool.in_host_memory and (pool.given[DEVICE] or not pool.folder):
            tiers.append(DEVICE)
        for tier in tiers:
            if self._room_in(tier) >= self.nbytes:
                return tier
        return DISK if pool.folder else max(tiers, key=self._room_in)

    def _room_in(self, tier: str) -> float:
        return self.pool.free(tier) - self.pool.reserve[tier]

    def _next_home(self) -> str | None:
        """Return the tier to move to if the home is evicted, or ``None`` if there is none."""
        pool = self.pool
        if self.home == DEVICE and (HOST in self.leases or self._room_in(HOST) >= self.nbytes):
            return HOST
        if self.home == HOST and DEVICE in self.leases and not pool.folder:
            return DEVICE
        return DISK if pool.folder else None

    # Allocating and copying

    @contextlib.contextmanager
    def _pinned(self) -> Iterator[None]:
        """Return a context in which this buffer is not evicted, not even to make room for its own copy."""
        self._pins += 1
        try:
            yield
        finally:
            self._pins -= 1

    def _nearest(self) -> str:
        """Return a tier that has the latest values: the home if it can, but the disk only if it must."""
        if self.home != DISK and self.home in self._valid:
            return self.home
        for tier in (HOST, DEVICE):
            if tier in self._valid:
                return tier
        return self.home

    def _view(self, tier: str) -> Tensor:
        start = self._start if tier == DEVICE else 0
        view = self.leases[tier].view(self.dtype, start + self.numel)
        return view[start:] if start else view

    def _kind_in(self, tier: str) -> str:
        """Return the kind that a copy in ``tier`` counts as."""
        return self.kind if self._cached_on_device and tier == DEVICE else "buffers"

    def _allocate_home(self, tier: str) -> None:
        if tier == DISK:
            self._extent = self._extent or self.pool.extent(self.kind, max(self.nbytes, 1))
        elif tier not in self.leases:
            self.leases[tier] = self.pool.lease(tier, self.kind, self.nbytes, lasting=True)
        else:  # The copy there becomes the home. Its old lease ends first, so that the bytes are not counted twice.
            allocation = self.leases[tier].allocation
            self.leases[tier].cached = False
            del self.leases[tier]
            self.leases[tier] = Lease(self.pool, allocation, self.kind, cached=False)

    def _load(self, tier: str, read: bool) -> None:
        """Give the tensor memory in ``tier``, and if ``read``, start to copy the latest values there."""
        if tier != DISK and tier not in self.leases:
            self.leases[tier] = self.pool.lease(tier, self._kind_in(tier), self.nbytes)
        if tier in self._valid or not (read and self._valid):
            return
        if tier != HOST:
            self._load(HOST, read)  # the way between device and disk leads through the host
            source = HOST
        else:
            source = DEVICE if DEVICE in self._valid else DISK
        if DISK in (source, tier):
            assert self._extent is not None
            self.leases[HOST].wait(to_write=tier == HOST)
            read_or_write = self._extent.write if tier == DISK else self._extent.read
            transfer = read_or_write(self._view(HOST))
        else:
            origin = self.leases[source].allocation
            target = self.leases[tier].allocation
            with self.pool.waiting:
                after = (*origin.writers, *target.writers, *target.readers)
                transfer = self.pool.streams.copy(self._view(tier), self._view(source), after)
            # Whoever waits for this copy has then waited for the target's earlier transfers too.
            target.writers = []
            target.readers = []
        if source != DISK:
            self.leases[source].allocation.add_reader(transfer)
        if tier != DISK:
            self.leases[tier].allocation.writers.append(transfer)
        self.pool.moved[f"{source}_to_{tier}"] += self.nbytes
        self._valid.add(tier)
