"""One model's memory: what it holds, its cache of buffers, and the one place where room is made.

Note [No reuse under a tensor]: a buffer is reused only once no tensor points into it. Until then it is left to that
tensor. So a view that is kept costs memory, and never shows another chunk's bytes.
"""

from __future__ import annotations

import functools
import gc
import itertools
import math
import time
import weakref
from collections import Counter
from collections.abc import MutableSequence
from typing import NamedTuple

import torch
from torch import Tensor

from ignite_zero import _torch
from ignite_zero._comm.host import Neighbours, host_capacity
from ignite_zero._comm.streams import Streams
from ignite_zero._config import ZeroConfig
from ignite_zero._memory.advice import Advice
from ignite_zero._memory.disk import Extent, SwapFile
from ignite_zero._memory.headroom import Headroom
from ignite_zero._memory.policy import Evictable, Reluctance, Trace, choose_victim
from ignite_zero._memory.tiers import DEVICE, DISK, HOST, TIERS, Allocation, memory_runtime
from ignite_zero._sizes import format_bytes

# Budgets are for a whole rank, so they count every pool.
_pools: weakref.WeakValueDictionary[int, MemoryPool] = weakref.WeakValueDictionary()
_serial = itertools.count()
_HOST_MARGIN = 0.1
# How many cached buffers of a size may still be in a transfer before a new use waits for one, and in host memory how
# many bytes in all. On a device that wait would hold up the compute.
_IN_FLIGHT, _BYTES_IN_FLIGHT = 3, 128 << 20
# From this size, a buffer on an accelerator goes back to torch's allocator, where activations can use it. It is cached
# only while a transfer reads it, and only that many are.
_LARGE_BYTES, _LARGE_IN_FLIGHT = 1 << 20, 4


class Moment(NamedTuple):
    label: str
    held: dict[tuple[str, str], int]
    device_limit: int | None


class Lease:
    """The use of an allocation. When this is dropped, that goes back to the cache or to the system."""

    def __init__(self, pool: MemoryPool, allocation: Allocation, kind: str, cached: bool) -> None:
        self.pool, self.allocation, self.kind, self.cached = pool, allocation, kind, cached
        pool.count(allocation.tier, kind, allocation.nbytes)

    def view(self, dtype: torch.dtype, numel: int) -> Tensor:
        raw, nbytes = self.allocation.raw, numel * dtype.itemsize
        return (raw if nbytes == self.allocation.nbytes else raw[:nbytes]).view(dtype)

    def wait(self, to_write: bool) -> None:
        if self.allocation.writers or (to_write and self.allocation.readers):
            with self.pool.waiting, _torch.profiled("ignite_zero::wait", "for a transfer"):
                self.allocation.wait(to_write)

    def __del__(self) -> None:
        pool, allocation = self.pool, self.allocation
        pool.count(allocation.tier, self.kind, -allocation.nbytes)
        is_busy = allocation.writers or allocation.readers
        if self.cached and (is_busy or allocation.nbytes < pool.large_bytes[allocation.tier]):
            pool.idle[allocation.tier].append(allocation)
            pool.count(allocation.tier, "buffers", allocation.nbytes)


class Stopwatch:
    """A context that adds up the time spent in it. Nested uses count once."""

    def __init__(self) -> None:
        self.seconds, self._depth, self._start = 0.0, 0, 0.0

    def __enter__(self) -> None:
        self._depth += 1
        if self._depth == 1:
            self._start = time.perf_counter()

    def __exit__(self, *_: object) -> None:
        self._depth -= 1
        if not self._depth:
            self.seconds += time.perf_counter() - self._start


@functools.cache  # cleared when a pool comes or goes
def _sharing(device: torch.device, tier: str) -> tuple[list[weakref.ref[MemoryPool]], int | None]:
    """The pools of this process that share one limit, with their least budget.

    They are those of the device, or for the host all that are real.
    """
    alone = tier == DEVICE or device.type == "meta"
    pools = [pool for pool in _pools.values() if (pool.device == device if alone else pool.device.type != "meta")]
    return list(map(weakref.ref, pools)), min((pool.given[tier] for pool in pools if pool.given[tier]), default=None)


class MemoryPool:
    """On a CPU rank the device tier is host memory too, so ``host_memory`` bounds the two together.

    Args:
        is_automatic: whether the user has asked for ``stage="auto"``.

    Attributes:
        large_bytes: by tier, the size from which a buffer is cached only while a transfer uses it.
        spills: whether state that no setting offloads may leave the device all the same.
        spilled: the buffers that have done so, and have not come back.
    """

    def __init__(
        self, config: ZeroConfig, device: torch.device, neighbours: Neighbours, is_automatic: bool = False
    ) -> None:
        self.device, self.folder = device, config.offload_dir
        self.in_host_memory = device.type in ("cpu", "meta")
        self.held: Counter[tuple[str, str]] = Counter()
        self.peak: Counter[tuple[str, str]] = Counter()
        self.moved: Counter[str] = Counter()
        self.waiting = Stopwatch()  # for transfers and for other ranks
        self.large_bytes = {DEVICE: math.inf if self.in_host_memory else _LARGE_BYTES, HOST: math.inf}
        self.allocations = 0
        self.timeline: MutableSequence[Moment] | None = None
        self.idle: dict[str, list[Allocation]] = {DEVICE: [], HOST: []}
        self.reserve = dict.fromkeys(TIERS, 0)  # what automatic placement leaves free for buffers
        self.reserve_beside_weights: int | None = None  # on the device, if less will do once all weights are there
        self.trace, self.streams = Trace(), Streams.of(device)
        keeps = config.max_live_parameters if config.stage == 3 else None
        measures = is_automatic or "auto" in (config.offload_params, config.offload_optimizer, config.recompute, keeps)
        runtime = memory_runtime(device) if measures else None
        self.spills = is_automatic and not self.in_host_memory
        self.spilled: weakref.WeakSet[Evictable] = weakref.WeakSet()
        self.advice = Advice(config, is_automatic, device)
        self.headroom = Headroom(device, runtime) if runtime else None
        # Only what travels is pinned. Masters and optimizer state do so only if the update may run on the device.
        state, weights = config.offload_optimizer, config.offload_params
        self._pins_optimizer = state == "auto" or (state is None and (weights is not None or self.spills))
        self.given = {DEVICE: int(config.device_memory or 0), HOST: int(config.host_memory or 0), DISK: 0}
        share = math.inf if device.type == "meta" else (1 - _HOST_MARGIN) * host_capacity(neighbours)
        self._bounds = {DEVICE: math.inf, HOST: share, DISK: math.inf}
        self._moment = 0
        self._evictables: weakref.WeakValueDictionary[int, Evictable] = weakref.WeakValueDictionary()
        self._files: weakref.WeakValueDictionary[str, SwapFile] = weakref.WeakValueDictionary()
        self._number = next(_serial)
        _pools[self._number] = self
        _sharing.cache_clear()
        weakref.finalize(self, _sharing.cache_clear)

    def count(self, tier: str, kind: str, nbytes: int) -> None:
        if self.headroom is not None:
            self._sample(tier, max(nbytes, 0))
        for key in ((tier, kind), (tier, "total")):
            held = self.held[key] = self.held[key] + nbytes
            if held > self.peak[key]:
                self.peak[key] = held

    def add_evictable(self, candidate: Evictable) -> None:
        self._evictables[next(_serial)] = candidate

    def note_spill(self, buffer: Evictable) -> None:
        """Note that state is about to leave the device. Views that an update has kept would hold its memory there."""
        self.spilled.add(buffer)
        for candidate in list(self._evictables.values()):
            getattr(candidate, "derived", {}).clear()

    def close(self) -> None:
        """Stop counting against the rank's budgets."""
        self.drop_cache()
        _pools.pop(self._number, None)
        _sharing.cache_clear()

    def drop_cache(self) -> None:
        for idle in self.idle.values():
            while idle:
                self._take(idle[0])

    def drop_large(self, keep: int = 0) -> None:
        """Free the large buffers that transfers still read, but for the newest. The compute stream waits for those."""
        large = [each for each in self.idle[DEVICE] if each.nbytes >= self.large_bytes[DEVICE]]
        while len(large) > keep:
            self._take(large.pop(0))

    # Budgets

    def counted_in(self, tier: str) -> tuple[str, ...]:
        """The tiers of this pool whose bytes count against the limit of ``tier``."""
        return (HOST, DEVICE) if tier == HOST and self.in_host_memory else (tier,)

    def sharing(self, tier: str) -> list[MemoryPool]:
        return [pool for reference in _sharing(self.device, tier)[0] if (pool := reference())]

    def _budget(self, tier: str) -> int | None:
        return _sharing(self.device, tier)[1]

    @property
    def budgeted(self) -> bool:
        """Whether the user has set a budget for this rank, on any of its models."""
        return bool(self._budget(DEVICE) or self._budget(HOST))

    def limit(self, tier: str) -> float:
        return self._budget(tier) or self._bounds[tier]

    def used(self, tier: str) -> int:
        return sum(pool.held[each, "total"] for pool in self.sharing(tier) for each in pool.counted_in(tier))

    def free(self, tier: str) -> float:
        """What could be had without evicting anything but the cache."""
        cached = sum(allocation.nbytes for pool in self.sharing(tier) for allocation in pool.idle.get(tier, ()))
        return self.limit(tier) - self.used(tier) + cached

    def _target(self, tier: str) -> float:
        """What automatic placement tries to stay under. Until a step has been measured, it keeps nothing."""
        if tier != DEVICE or self.headroom is None:
            return self.limit(tier)
        return min(self.limit(tier), self.headroom.at(self._moment)) if self.trace.known else 0

    def _is_short(self, tier: str, nbytes: int) -> bool:
        target = self._target(tier)
        return target < math.inf and self.used(tier) + nbytes > target

    def _may_evict(self, tier: str, nbytes: int) -> Reluctance:
        """Return the dearest kind that may go for ``nbytes`` more. State goes only once the device is full."""
        room = self.limit(tier)
        if tier == DEVICE and self.headroom is not None:
            room = min(room, self.headroom.at(self._moment))
        return Reluctance.SHARDS if self.used(tier) + nbytes > room else Reluctance.COPIES

    def refusal(self, tier: str, needed: float, what: str) -> MemoryError:
        cures = {
            DEVICE: "set offload_optimizer and offload_params, lower chunk_size, or use more ranks",
            HOST: "offload to 'disk' or 'auto' with an offload_dir, lower chunk_size, or use more ranks",
        }
        name = f"{tier}_memory={format_bytes(self.limit(tier))}"
        if not self._budget(tier):
            name = f"This rank's share of the {tier} ({name})"
        return MemoryError(
            f"{name} is too small: {what} needs {format_bytes(needed)} ({int(needed):,} bytes). "
            f"Raise it, or {cures[tier]}."
        )

    # Memory

    def lease(self, tier: str, kind: str, nbytes: int, lasting: bool = False) -> Lease:
        """A buffer, evicting what it takes. A ``lasting`` one has the exact size and does not come from the cache."""
        lease = self.try_lease(tier, kind, nbytes, lasting=lasting)
        if lease is None:
            gc.collect()  # a dropped model may be waiting in a reference cycle
            lease = self.try_lease(tier, kind, nbytes, lasting=lasting)
        if lease is None:
            tier = next((each for each in self._bounded_by(tier) if self.free(each) < nbytes), tier)
            raise self.refusal(tier, self.used(tier) + nbytes, f"this rank, with {kind} to add,")
        return lease

    def try_lease(self, tier: str, kind: str, nbytes: int, horizon: float = -1, lasting: bool = False) -> Lease | None:
        """The same, or ``None``. Nothing is evicted that is needed within ``horizon`` moments."""
        nbytes = max(nbytes, 1)
        large = nbytes >= self.large_bytes[tier]
        if large:
            self.drop_large(keep=_LARGE_IN_FLIGHT)
        while True:
            allocation = None if lasting or large else self._reuse(tier, nbytes)
            if allocation is not None:
                return Lease(self, allocation, kind, cached=True)
            short = [each for each in self._bounded_by(tier) if self._is_short(each, nbytes)]
            if not short or not self._make_room(short[0], horizon, self._may_evict(short[0], nbytes)):
                break
        # The target may be missed for what is needed now. A limit may not.
        if short and (horizon >= 0 or any(self.used(each) + nbytes > self.limit(each) for each in short)):
            return None
        while True:
            self._sample(tier, 0)
            try:
                allocation = Allocation(tier, nbytes, self.device, pin=kind != "optimizer" or self._pins_optimizer)
            except torch.OutOfMemoryError:
                if self._make_room(tier, horizon):
                    continue
                if horizon >= 0:
                    return None
                raise
            self.allocations += 1
            return Lease(self, allocation, kind, cached=not lasting)

    def admit_activations(self, activations: Evictable, nbytes: int) -> bool:
        """Count a block's activations as the library's if they fit in the place of older ones, and return whether."""
        self._sample(DEVICE, 0)
        for tier in self._bounded_by(DEVICE):
            # Where the rest of a step cannot be measured, half of the memory is left to it.
            is_unmeasured = self.headroom is None and not self._budget(tier)
            target = self._target(tier) / 2 if is_unmeasured else self._target(tier)
            while self.used(tier) + nbytes > target:
                if not self._make_room(tier, -1, Reluctance.ACTIVATIONS):
                    return False
        self.count(DEVICE, "activations", nbytes)
        self.add_evictable(activations)
        return True

    def extent(self, kind: str, nbytes: int) -> Extent:
        file = self._files.get(kind) or self._files.setdefault(kind, SwapFile(str(self.folder)))
        extent = Extent(file, nbytes, lambda: self.count(DISK, kind, -nbytes))
        self.count(DISK, kind, nbytes)
        return extent

    def _bounded_by(self, tier: str) -> tuple[str, ...]:
        return (DEVICE, HOST) if tier == DEVICE and self.in_host_memory else (tier,)

    def _make_room(self, tier: str, horizon: float, dearest: Reluctance = Reluctance.SHARDS) -> bool:
        """Free one thing, and return whether anything could go."""
        freed = self._free_one(tier, horizon, dearest)
        if freed and self.headroom and tier == DEVICE:
            self.headroom.count_holes()
        return freed

    def _free_one(self, tier: str, horizon: float, dearest: Reluctance) -> bool:
        """Free a cached buffer, or else the policy's victim."""
        parts = [(pool, each) for pool in self.sharing(tier) for each in pool.counted_in(tier)]
        for pool, each in parts:
            if pool.idle[each]:
                pool._take(min(pool.idle[each], key=lambda allocation: allocation.busy))
                return True
        for each in (HOST, DEVICE):
            candidates = (found for pool, part in parts if part == each for found in list(pool._evictables.values()))
            allowed = [found for found in candidates if found.reluctance <= dearest and found.can_evict(each)]
            victim = choose_victim(allowed, horizon)
            if victim is not None:
                victim.evict(each)
                return True
        return False

    def _reuse(self, tier: str, nbytes: int) -> Allocation | None:
        """The best cached allocation. Under a budget, one that is much too large would get others evicted."""
        slack = 1.125 if self.given[tier] or (self.headroom and tier == DEVICE) else 4
        tiers = (DEVICE, HOST) if self.in_host_memory and not self.given[DEVICE] else (tier,)
        while True:
            fitting = []  # each with its rank as a choice: one that no transfer uses, and then the smallest
            bytes_in_flight = 0
            smaller = None
            for cached_in in tiers:
                for cached in self.idle[cached_in]:
                    is_busy = bool(cached.writers or cached.readers)
                    if is_busy:
                        bytes_in_flight += cached.nbytes
                    if nbytes <= cached.nbytes <= slack * nbytes:
                        fitting.append((is_busy, cached.nbytes, len(fitting), cached))
                    elif smaller is None and not is_busy and cached.nbytes < nbytes <= slack * cached.nbytes:
                        smaller = cached
            if not fitting:
                break
            is_busy, _, _, allocation = min(fitting)
            if is_busy:
                in_host_memory = tier == HOST or self.in_host_memory
                few = len(fitting) < _IN_FLIGHT and not (in_host_memory and bytes_in_flight >= _BYTES_IN_FLIGHT)
                if few and not self._is_short(tier, nbytes):
                    return None
            self._take(allocation)
            if is_busy:
                with self.waiting:
                    allocation.wait(to_write=True)
            if not allocation.outside_users():  # see Note [No reuse under a tensor]
                allocation.tier = tier
                return allocation
        if smaller is not None:  # the new allocation will serve its users too
            self._take(smaller)
        return None

    def _take(self, allocation: Allocation) -> Allocation:
        self.idle[allocation.tier].remove(allocation)
        self.count(allocation.tier, "buffers", -allocation.nbytes)
        return allocation

    # Moments

    def moment(self, label: str) -> None:
        """Called at each use of a chunk, each reduce and each update."""
        if self.headroom is not None:
            self._moment = self.trace.cursor if self.trace.known else self.trace.visits
            self.headroom.observe(self._moment, self.used(DEVICE))
            while self._may_evict(DEVICE, 0) == Reluctance.SHARDS and self._make_room(DEVICE, 0):
                pass
        if self.timeline is not None:
            limit = self._target(DEVICE) or self.limit(DEVICE)
            held = {key: nbytes for key, nbytes in self.held.items() if key[1] != "total"}
            self.timeline.append(Moment(label, held, int(limit) if limit < math.inf else None))

    def _sample(self, tier: str, uncounted: int) -> None:
        """Called around each change of what the library holds, so that a spike is known to be somebody else's."""
        if self.headroom and self.headroom.measuring and tier == DEVICE:
            self.headroom.sample(self.used(DEVICE) + uncounted)

    def end_step(self) -> None:
        self.trace.restart()
        self.streams.end_step()
        self._moment = 0
        if self.headroom is not None:
            self.headroom.restart()

    def spare(self) -> float:
        """Device memory that stays unused all through a step, even if every shard that may be cached there is."""
        if self.headroom is None:
            return 0
        pools, kinds = self.sharing(DEVICE), ("weights", "gradients", "optimizer")
        taken = sum(pool.reserve_beside_weights or pool.reserve[DEVICE] for pool in pools)
        taken += sum(pool.held[DEVICE, kind] for pool in pools for kind in kinds)
        taken += sum(each.uncached_bytes for pool in pools for each in list(pool._evictables.values()))
        return min(self.limit(DEVICE), self.headroom.least()) - taken
