"""One model's memory: what it holds, its cache of buffers, and the one place where room is made.

Note [Memory is never pulled from under a tensor]: a buffer is reused only once no tensor points into it. One that is
still in somebody's hands is left to them. So a view that escapes costs memory, and never shows another chunk's bytes.
"""

from __future__ import annotations

import contextlib
import gc
import itertools
import math
import time
import weakref
from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ignite_zero._config import ZeroConfig, format_bytes
from ignite_zero._memory.disk import Extent, SwapFile
from ignite_zero._memory.heap import HeapWatch
from ignite_zero._memory.policy import Headroom, Tenant, Trace, choose_victim
from ignite_zero._memory.tiers import DEVICE, DISK, HOST, TIERS, Block, host_capacity
from ignite_zero._transfer.streams import Copier

_accounts: weakref.WeakValueDictionary[int, Account] = weakref.WeakValueDictionary()  # budgets are per rank
_serial = itertools.count()
_HOST_MARGIN = 0.1
# Cached buffers that may still be draining before a new use waits for one: so many of a size, and in host memory so
# much in all. On a device that wait would hold up the compute.
_IN_FLIGHT, _BYTES_IN_FLIGHT = 3, 128 << 20


class Moment(NamedTuple):
    label: str
    held: dict[tuple[str, str], int]
    device_limit: int | None


class Buffer:
    """The use of a block. When this is dropped, the block goes back to the cache or to the system."""

    def __init__(self, account: Account, block: Block, kind: str, cached: bool) -> None:
        self.account, self.block, self.kind, self.cached = account, block, kind, cached
        account.count(block.tier, kind, block.nbytes)

    def view(self, dtype: torch.dtype, numel: int) -> Tensor:
        return self.block.raw[: numel * dtype.itemsize].view(dtype)

    def wait(self, to_write: bool) -> None:
        if self.block.busy:
            with self.account.waiting():
                self.block.wait(to_write)

    def __del__(self) -> None:
        account, block = self.account, self.block
        account.count(block.tier, self.kind, -block.nbytes)
        if self.cached:
            account.idle[block.tier].append(block)
            account.count(block.tier, "buffers", block.nbytes)


class Account:
    """On a CPU rank the device tier is host memory too, so ``host_memory`` bounds the two together."""

    def __init__(self, config: ZeroConfig, device: torch.device, neighbours: int) -> None:
        self.device, self.folder = device, config.offload_dir
        self.in_host_memory = device.type in ("cpu", "meta")
        self.held: Counter[tuple[str, str]] = Counter()
        self.peak: Counter[tuple[str, str]] = Counter()
        self.moved: Counter[str] = Counter()
        self.wait_seconds = 0.0
        self.allocations = 0
        self.timeline: list[Moment] | None = None
        self.idle: dict[str, list[Block]] = {DEVICE: [], HOST: []}
        self.reserve = dict.fromkeys(TIERS, 0)  # what automatic placement leaves free for buffers
        self.trace, self.copier = Trace(), Copier(device)
        automatic = "auto" in (config.offload_params, config.offload_optimizer) and not self.in_host_memory
        self.headroom = Headroom(device) if automatic else None
        self.given: dict[str, Any] = {DEVICE: config.device_memory, HOST: config.host_memory}
        share = math.inf if device.type == "meta" else (1 - _HOST_MARGIN) * host_capacity() / neighbours
        self._bounds = {DEVICE: self.given[DEVICE] or math.inf, HOST: self.given[HOST] or share, DISK: math.inf}
        self._moment = 0
        self._heap = HeapWatch() if device.type == "cpu" else None
        self._tenants: weakref.WeakValueDictionary[int, Tenant] = weakref.WeakValueDictionary()
        self._files: weakref.WeakValueDictionary[str, SwapFile] = weakref.WeakValueDictionary()
        _accounts[next(_serial)] = self

    def count(self, tier: str, kind: str, nbytes: int) -> None:
        for key in ((tier, kind), (tier, "total")):
            held = self.held[key] = self.held[key] + nbytes
            if held > self.peak[key]:
                self.peak[key] = held

    def admit(self, tenant: Tenant) -> None:
        self._tenants[next(_serial)] = tenant

    def close(self) -> None:
        """Stop counting against the rank's budgets."""
        self.drop_cache()
        for key in [key for key, account in _accounts.items() if account is self]:
            del _accounts[key]

    def drop_cache(self) -> None:
        for blocks in self.idle.values():
            while blocks:
                self._take(blocks[0])

    # Budgets

    def _sharers(self) -> list[Account]:
        return [account for account in _accounts.values() if account.device == self.device]

    @property
    def budgeted(self) -> bool:
        """Whether the user has set a budget for this rank, on any of its models."""
        return any(any(account.given.values()) for account in self._sharers())

    def limit(self, tier: str) -> float:
        sharers = self._sharers()
        given = [account.given[tier] for account in sharers if account.given.get(tier)]
        return min(given) if given else self._bounds[tier]

    def used(self, tier: str) -> int:
        tiers = (DEVICE, HOST) if tier == HOST and self.in_host_memory else (tier,)
        return sum(account.held[each, "total"] for account in self._sharers() for each in tiers)

    def free(self, tier: str) -> float:
        """What could be had without evicting anything, since the cache gives way."""
        cached = sum(block.nbytes for account in self._sharers() for block in account.idle.get(tier, ()))
        return self.limit(tier) - self.used(tier) + cached

    def _target(self, tier: str) -> float:
        """What automatic placement aims to stay under. Until a step has been measured, it keeps nothing."""
        if tier != DEVICE or self.headroom is None:
            return self.limit(tier)
        return min(self.limit(tier), self.headroom.at(self._moment)) if self.trace.known else 0

    def refusal(self, tier: str, needed: float, what: str) -> MemoryError:
        cures = {
            DEVICE: "set offload_optimizer and offload_params, lower chunk_size, or use more ranks",
            HOST: "offload to 'disk' or 'auto' with an offload_dir, lower chunk_size, or use more ranks",
        }
        name = f"{tier}_memory={format_bytes(self.limit(tier))}"
        if not any(account.given[tier] for account in self._sharers()):
            name = f"This rank's share of the {tier} ({name})"
        return MemoryError(
            f"{name} is too small: {what} needs {format_bytes(needed)} ({int(needed):,} bytes). "
            f"Raise it, or {cures[tier]}."
        )

    # Memory

    def lease(self, tier: str, kind: str, nbytes: int, lasting: bool = False) -> Buffer:
        """A buffer, evicting what it takes. A ``lasting`` one has the exact size and does not come from the cache."""
        buffer = self.try_lease(tier, kind, nbytes, lasting=lasting)
        if buffer is None:
            gc.collect()  # a dropped model may be waiting in a reference cycle
            buffer = self.try_lease(tier, kind, nbytes, lasting=lasting)
        if buffer is None:
            tier = next((each for each in self._bounded_by(tier) if self.free(each) < nbytes), tier)
            raise self.refusal(tier, self.used(tier) + nbytes, f"this rank, with {kind} to add,")
        return buffer

    def try_lease(self, tier: str, kind: str, nbytes: int, horizon: float = -1, lasting: bool = False) -> Buffer | None:
        """The same, or ``None``. Nothing is evicted that is needed within ``horizon`` moments."""
        nbytes = max(nbytes, 1)
        while True:
            block = None if lasting else self._reuse(tier, nbytes)
            if block is not None:
                return Buffer(self, block, kind, cached=True)
            short = [each for each in self._bounded_by(tier) if self.used(each) + nbytes > self._target(each)]
            if not short or not self._make_room(short[0], horizon):
                break
        # The aim may be missed for what is needed now. A limit may not.
        if short and (horizon >= 0 or any(self.used(each) + nbytes > self.limit(each) for each in short)):
            return None
        while True:
            try:
                block = Block(tier, nbytes, self.device)
            except torch.OutOfMemoryError:
                if self._make_room(tier, horizon):
                    continue
                if horizon >= 0:
                    return None
                raise
            self.allocations += 1
            return Buffer(self, block, kind, cached=not lasting)

    def extent(self, kind: str, nbytes: int) -> Extent:
        file = self._files.get(kind) or self._files.setdefault(kind, SwapFile(str(self.folder)))
        extent = Extent(file, nbytes, lambda: self.count(DISK, kind, -nbytes))
        self.count(DISK, kind, nbytes)
        return extent

    def _bounded_by(self, tier: str) -> tuple[str, ...]:
        return (DEVICE, HOST) if tier == DEVICE and self.in_host_memory else (tier,)

    def _make_room(self, tier: str, horizon: float) -> bool:
        """Free one thing, if anything can go: first a cached buffer, then the policy's victim."""
        tiers = (HOST, DEVICE) if tier == HOST and self.in_host_memory else (tier,)
        sharers = self._sharers()
        for account, each in itertools.product(sharers, tiers):
            if account.idle[each]:
                account._take(min(account.idle[each], key=lambda block: block.busy))
                return True
        for each in tiers:
            tenants = (tenant for account in sharers for tenant in list(account._tenants.values()))
            victim = choose_victim((tenant for tenant in tenants if tenant.can_leave(each)), horizon)
            if victim is not None:
                victim.leave(each)
                return True
        return False

    def _reuse(self, tier: str, nbytes: int) -> Block | None:
        """The best cached block. Under a budget, one that is much too large would crowd out what could have stayed."""
        slack = 1.125 if self.given[tier] or (self.headroom and tier == DEVICE) else 4
        tiers = (DEVICE, HOST) if self.in_host_memory and not self.given[DEVICE] else (tier,)
        while True:
            idle = [block for each in tiers for block in self.idle[each]]
            fitting = [block for block in idle if nbytes <= block.nbytes <= slack * nbytes]
            if not fitting:
                break
            block = min(fitting, key=lambda block: (block.busy, block.nbytes))
            draining = sum(each.nbytes for each in idle if each.busy) if tier == HOST or self.in_host_memory else 0
            few = len(fitting) < _IN_FLIGHT and draining < _BYTES_IN_FLIGHT
            if block.busy and few and self.used(tier) + nbytes <= self._target(tier):
                return None
            with self.waiting():
                self._take(block).wait(to_write=True)
            if not block.outside_users():  # see Note [Memory is never pulled from under a tensor]
                block.tier = tier
                return block
        smaller = [block for block in idle if block.nbytes < nbytes <= slack * block.nbytes and not block.busy]
        if smaller:  # the new block will serve its users too
            self._take(smaller[0])
        return None

    def _take(self, block: Block) -> Block:
        self.idle[block.tier].remove(block)
        self.count(block.tier, "buffers", -block.nbytes)
        return block

    # Time

    @contextlib.contextmanager
    def waiting(self) -> Iterator[None]:
        """Count the block as time spent waiting for transfers and for other ranks. Nested ones count once."""
        before, start = self.wait_seconds, time.perf_counter()
        try:
            yield
        finally:
            self.wait_seconds = before + time.perf_counter() - start

    def moment(self, label: str, advance: bool = False) -> None:
        """Called at each use of a chunk, each reduce and each update."""
        if self.headroom is not None:
            self._moment = self.trace.cursor if self.trace.known else self._moment + advance
            self.headroom.observe(self._moment, self.used(DEVICE), self.trace.known)
            while self.used(DEVICE) > self._target(DEVICE) and self.trace.known and self._make_room(DEVICE, 0):
                pass
        if self.timeline is not None:
            limit = self._target(DEVICE) or self.limit(DEVICE)
            held = {key: nbytes for key, nbytes in self.held.items() if key[1] != "total"}
            self.timeline.append(Moment(label, held, int(limit) if limit < math.inf else None))

    def end_step(self) -> None:
        self.trace.restart()
        self._moment = 0
        if self.headroom is not None:
            self.headroom.restart()
        if self._heap is not None:
            self._heap.after_step()

    def spare(self) -> float:
        """Device memory that stays unused all through a step, even if all that likes to linger there does."""
        if self.headroom is None:
            return 0
        claimed = sum(account.claimed() + account.reserve[DEVICE] for account in self._sharers())
        return min(self.limit(DEVICE), self.headroom.least()) - claimed

    def claimed(self) -> int:
        lingering = sum(getattr(tenant, "absent_bytes", 0) for tenant in list(self._tenants.values()))
        return lingering + sum(self.held[DEVICE, kind] for kind in ("weights", "gradients", "optimizer"))
