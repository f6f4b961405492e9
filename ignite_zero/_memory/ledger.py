"""The bytes that one model holds in each tier, and the limits that it shares with the rank's other models."""

from __future__ import annotations

import functools
import itertools
import math
import weakref
from collections import Counter
from typing import TypeVar

import torch

from ignite_zero._comm.host import Neighbours, host_capacity
from ignite_zero._config import ZeroConfig
from ignite_zero._memory.headroom import Headroom
from ignite_zero._memory.tiers import DEVICE, DISK, HOST, Allocation
from ignite_zero._sizes import format_bytes

Self = TypeVar("Self", bound="Ledger")

_HOST_MARGIN = 0.1  # the part of a rank's share of the host that is left to everything but the library
_CURES = {
    DEVICE: "set offload_optimizer and offload_params, lower chunk_size, or use more ranks",
    HOST: "offload to 'disk' or 'auto' with an offload_dir, lower chunk_size, or use more ranks",
}

# A budget is for a whole rank, so it counts the ledgers of all models. They are kept in the order of their making.
_ledgers: weakref.WeakValueDictionary[int, Ledger] = weakref.WeakValueDictionary()
_numbers = itertools.count()


@functools.cache  # cleared when a ledger comes or goes
def _shared_budget(device: torch.device, tier: str) -> tuple[list[weakref.ref[Ledger]], int | None]:
    """Return the ledgers of this process that share one limit in ``tier``, and the least budget that any was given.

    Models share a device's limit if they are on that device. All share the host's, except those on the meta device.
    """
    if tier == DEVICE or device.type == "meta":
        ledgers = [ledger for ledger in _ledgers.values() if ledger.device == device]
    else:
        ledgers = [ledger for ledger in _ledgers.values() if ledger.device.type != "meta"]
    budgets = [ledger.given[tier] for ledger in ledgers if ledger.given[tier]]
    return list(map(weakref.ref, ledgers)), min(budgets, default=None)


class Ledger:
    """The bookkeeping of a ``MemoryPool``. It allocates and frees nothing.

    A *budget* is the user's ``device_memory`` or ``host_memory``. A *limit* is the budget, or else what the machine
    allows. On a CPU rank the device tier is host memory too, so the host's limit bounds the two tiers together.

    Attributes:
        headroom: the profile of the device's other memory, if an automatic setting needs one.
        in_host_memory: whether the device tier is host memory, as on a CPU rank.
        held: the bytes that the model holds, by tier and kind. The kind ``"total"`` is the sum of a tier.
        peak: the largest that each entry of ``held`` has been.
        given: by tier, the budget in this model's own settings, or 0.
        idle: by tier, the cache of allocations that are not leased. They count as ``"buffers"``.
    """

    def __init__(
        self, config: ZeroConfig, device: torch.device, neighbours: Neighbours, headroom: Headroom | None
    ) -> None:
        self.device = device
        self.headroom = headroom
        self.in_host_memory = device.type in ("cpu", "meta")
        self.held: Counter[tuple[str, str]] = Counter()
        self.peak: Counter[tuple[str, str]] = Counter()
        self.given = {DEVICE: int(config.device_memory or 0), HOST: int(config.host_memory or 0), DISK: 0}
        self.idle: dict[str, list[Allocation]] = {DEVICE: [], HOST: []}
        host_share = math.inf if device.type == "meta" else (1 - _HOST_MARGIN) * host_capacity(neighbours)
        self._default_limits = {DEVICE: math.inf, HOST: host_share, DISK: math.inf}
        self._number = next(_numbers)
        _ledgers[self._number] = self
        _shared_budget.cache_clear()
        weakref.finalize(self, _shared_budget.cache_clear)

    def close(self) -> None:
        """Stop counting against the rank's budgets."""
        _ledgers.pop(self._number, None)
        _shared_budget.cache_clear()

    def count(self, tier: str, kind: str, nbytes: int) -> None:
        """Add ``nbytes`` that have just been allocated. A negative number is for bytes that are about to be freed."""
        if self.headroom is not None:
            self._sample(tier, max(nbytes, 0))
        for key in ((tier, kind), (tier, "total")):
            held = self.held[key] + nbytes
            self.held[key] = held
            if held > self.peak[key]:
                self.peak[key] = held

    def _sample(self, tier: str, uncounted: int) -> None:
        """Give ``headroom`` a sample. With one at each change of the library's bytes, any peak between is the user's.

        Args:
            uncounted: bytes that the library has allocated and not yet counted.
        """
        if self.headroom and self.headroom.measuring and tier == DEVICE:
            self.headroom.sample(self.used(DEVICE) + uncounted)

    def counted_in(self, tier: str) -> tuple[str, ...]:
        """Return the tiers of this model whose bytes count against the limit of ``tier``."""
        return (HOST, DEVICE) if tier == HOST and self.in_host_memory else (tier,)

    def _bounded_by(self, tier: str) -> tuple[str, ...]:
        """Return the tiers against whose limits this model's bytes in ``tier`` count."""
        return (DEVICE, HOST) if tier == DEVICE and self.in_host_memory else (tier,)

    def sharing(self: Self, tier: str) -> list[Self]:
        """Return the ledgers of all models that share the limit of ``tier`` with this one, which is among them."""
        references, _ = _shared_budget(self.device, tier)
        ledgers = []
        for reference in references:
            ledger = reference()
            if ledger is not None:
                ledgers.append(ledger)
        return ledgers  # type: ignore[return-value]

    def _budget(self, tier: str) -> int | None:
        _, budget = _shared_budget(self.device, tier)
        return budget

    @property
    def budgeted(self) -> bool:
        """Whether the user has set a budget for this rank, on any of its models."""
        return bool(self._budget(DEVICE) or self._budget(HOST))

    def limit(self, tier: str) -> float:
        """Return the most bytes that the rank's models may hold in ``tier``, which may be infinite."""
        return self._budget(tier) or self._default_limits[tier]

    def used(self, tier: str) -> int:
        """Return the bytes of all models that count against the limit of ``tier``."""
        total = 0
        for ledger in self.sharing(tier):
            for counted_tier in ledger.counted_in(tier):
                total += ledger.held[counted_tier, "total"]
        return total

    def free(self, tier: str) -> float:
        """Return the bytes that could be had in ``tier`` without evicting anything but idle allocations."""
        idle_bytes = 0
        for ledger in self.sharing(tier):
            for allocation in ledger.idle.get(tier, ()):
                idle_bytes += allocation.nbytes
        return self.limit(tier) - self.used(tier) + idle_bytes

    def refusal(self, tier: str, needed: float, what: str) -> MemoryError:
        """Return the error for when ``what`` needs more bytes than the limit of ``tier``."""
        name = f"{tier}_memory={format_bytes(self.limit(tier))}"
        if not self._budget(tier):
            name = f"This rank's share of the {tier} ({name})"
        return MemoryError(
            f"{name} is too small: {what} needs {format_bytes(needed)} ({int(needed):,} bytes). "
            f"Raise it, or {_CURES[tier]}."
        )
