"""One model's memory: its cache of buffers, and the one place where room is made. ``ledger.py`` keeps the counts.

Note [No reuse under a tensor]: a buffer is reused only once no tensor points into it. Until then it is left to that
tensor. So a view that is kept costs memory, and never shows another chunk's bytes.
"""

from __future__ import annotations

import gc
import itertools
import math
import weakref
from collections import Counter
from collections.abc import MutableSequence
from typing import NamedTuple

import torch
from torch import Tensor

from ignite_zero import _torch
from ignite_zero._comm.host import Neighbours
from ignite_zero._comm.streams import Streams
from ignite_zero._config import ZeroConfig
from ignite_zero._memory.advice import Advice
from ignite_zero._memory.disk import Extent, SwapFile
from ignite_zero._memory.headroom import Headroom
from ignite_zero._memory.ledger import Ledger
from ignite_zero._memory.policy import Evictable, Reluctance, Trace, choose_victim
from ignite_zero._memory.stopwatch import Stopwatch
from ignite_zero._memory.tiers import DEVICE, DISK, HOST, TIERS, Allocation, memory_runtime

# While transfers still use all cached buffers of the right size, a lease allocates another, since on a device a wait
# would hold up the compute. It waits instead once this many of them are in flight, or this many bytes on the host.
_MOST_IN_FLIGHT = 3
_MOST_BYTES_IN_FLIGHT = 128 << 20
# From this size, a buffer on an accelerator goes back to torch's allocator, where activations can use the memory.
_LARGE_BYTES = 1 << 20
_MOST_LARGE_IN_FLIGHT = 4  # large buffers that are cached because a transfer still uses them
# How many times too large a cached buffer may be for a lease. Where memory is scarce, the waste would evict others.
_SLACK = 4
_SLACK_IF_SCARCE = 1.125
_NEEDED_NOW = -1  # as a horizon: the lease is no prefetch, so it may evict whatever is not in use

_evictable_numbers = itertools.count()


class Moment(NamedTuple):
    """An entry of a pool's timeline: the bytes by tier and kind, and what the device's had to stay under."""

    label: str
    held: dict[tuple[str, str], int]
    device_limit: int | None


class Lease:
    """The use of an allocation, which ends when the lease is dropped.

    Args:
        kind: what the bytes count as, such as ``"gathered"``.
        cached: whether the allocation may then go to the pool's cache. Otherwise it is freed.
    """

    def __init__(self, pool: MemoryPool, allocation: Allocation, kind: str, cached: bool) -> None:
        self.pool = pool
        self.allocation = allocation
        self.kind = kind
        self.cached = cached
        pool.count(allocation.tier, kind, allocation.nbytes)

    def view(self, dtype: torch.dtype, numel: int) -> Tensor:
        """Return the first ``numel`` elements as a flat tensor."""
        nbytes = numel * dtype.itemsize
        if nbytes == self.allocation.nbytes:
            return self.allocation.raw.view(dtype)
        return self.allocation.raw[:nbytes].view(dtype)

    def wait(self, to_write: bool) -> None:
        """Wait for the transfers that write to the memory, and if ``to_write`` also for those that read it."""
        if self.allocation.writers or (to_write and self.allocation.readers):
            with self.pool.waiting, _torch.profiled("ignite_zero::wait", "for a transfer"):
                self.allocation.wait(to_write)

    def __del__(self) -> None:
        pool = self.pool
        allocation = self.allocation
        pool.count(allocation.tier, self.kind, -allocation.nbytes)
        is_busy = allocation.writers or allocation.readers
        if self.cached and (is_busy or allocation.nbytes < pool.large_bytes[allocation.tier]):
            pool.idle[allocation.tier].append(allocation)
            pool.count(allocation.tier, "buffers", allocation.nbytes)


def _headroom_for(config: ZeroConfig, device: torch.device, is_automatic: bool) -> Headroom | None:
    """Return a profile of the device's memory, if an automatic setting needs one and the device can be measured."""
    cap = config.max_live_parameters if config.stage == 3 else None
    if not (is_automatic or "auto" in (config.offload_params, config.offload_optimizer, config.recompute, cap)):
        return None
    runtime = memory_runtime(device)
    return Headroom(device, runtime) if runtime else None


class MemoryPool(Ledger):
    """The source of all of one model's buffers. To make room, it may evict from any model that shares the limit.

    Args:
        is_automatic: whether the user has asked for ``stage="auto"``.

    Attributes:
        moved: the bytes that have been copied, by route, such as ``"host_to_device"``.
        waiting: the time spent waiting for transfers and for other ranks.
        allocations: the count of leases that the cache could not serve.
        timeline: a list to which each moment is added, if a handler wants one.
        large_bytes: by tier, the size from which a buffer is cached only while a transfer uses it.
        reserve: by tier, the bytes that automatic placement leaves free for buffers.
        reserve_beside_weights: the device's reserve, if less will do once all weight shards are on the device.
        spills: whether state that no setting offloads may leave the device all the same.
        spilled: the buffers that have left the device in that way, and have not come back.
    """

    def __init__(
        self, config: ZeroConfig, device: torch.device, neighbours: Neighbours, is_automatic: bool = False
    ) -> None:
        self._evictables: weakref.WeakValueDictionary[int, Evictable] = weakref.WeakValueDictionary()
        super().__init__(config, device, neighbours, _headroom_for(config, device, is_automatic))
        self.folder = config.offload_dir
        self.trace = Trace()
        self.streams = Streams.of(device)
        self.advice = Advice(config, is_automatic, device)
        self.moved: Counter[str] = Counter()
        self.waiting = Stopwatch()
        self.allocations = 0
        self.timeline: MutableSequence[Moment] | None = None
        self.large_bytes = {DEVICE: math.inf if self.in_host_memory else _LARGE_BYTES, HOST: math.inf}
        self.reserve = dict.fromkeys(TIERS, 0)
        self.reserve_beside_weights: int | None = None
        self.spills = is_automatic and not self.in_host_memory
        self.spilled: weakref.WeakSet[Evictable] = weakref.WeakSet()
        # Only what travels is pinned. Masters and optimizer state travel only if the update may run on the device.
        if config.offload_optimizer is None:
            self._pins_optimizer = config.offload_params is not None or self.spills
        else:
            self._pins_optimizer = config.offload_optimizer == "auto"
        self._moment = 0  # the number of the latest moment in this step
        self._files: weakref.WeakValueDictionary[str, SwapFile] = weakref.WeakValueDictionary()  # by kind

    def close(self) -> None:
        """Free the cache, and stop counting against the rank's budgets."""
        self.drop_cache()
        super().close()

    # Handing out memory

    def lease(self, tier: str, kind: str, nbytes: int, lasting: bool = False) -> Lease:
        """Return a buffer, and evict what that takes. A ``lasting`` one has the exact size and bypasses the cache."""
        lease = self.try_lease(tier, kind, nbytes, lasting=lasting)
        if lease is None:
            gc.collect()  # a dropped model may be waiting in a reference cycle
            lease = self.try_lease(tier, kind, nbytes, lasting=lasting)
        if lease is None:
            full_tier = next((bound for bound in self._bounded_by(tier) if self.free(bound) < nbytes), tier)
            raise self.refusal(full_tier, self.used(full_tier) + nbytes, f"this rank, with {kind} to add,")
        return lease

    def try_lease(
        self, tier: str, kind: str, nbytes: int, horizon: float = _NEEDED_NOW, lasting: bool = False
    ) -> Lease | None:
        """Return a buffer like ``lease``, or ``None`` if there is no room.

        Args:
            horizon: for a prefetch, which must not evict anything that is needed within that many moments.
        """
        nbytes = max(nbytes, 1)
        is_prefetch = horizon >= 0
        is_large = nbytes >= self.large_bytes[tier]
        if is_large and len(self.idle[DEVICE]) > _MOST_LARGE_IN_FLIGHT:
            self.drop_large(keep=_MOST_LARGE_IN_FLIGHT)
        while True:  # an eviction may put a buffer of the right size into the cache
            allocation = None if lasting or is_large else self._reuse(tier, nbytes)
            if allocation is not None:
                return Lease(self, allocation, kind, cached=True)
            short_tiers = [bound for bound in self._bounded_by(tier) if self._is_short(bound, nbytes)]
            if not short_tiers:
                break
            dearest = Reluctance.COPIES if is_prefetch else self._may_evict(short_tiers[0], nbytes)
            if not self._make_room(short_tiers[0], horizon, dearest):
                break
        # A buffer that is needed now may exceed a tier's target, but not its limit. A prefetch may exceed neither.
        for bound in short_tiers:
            if is_prefetch or self.used(bound) + nbytes > self.limit(bound):
                return None
        while True:
            self._sample(tier, 0)
            try:
                allocation = Allocation(tier, nbytes, self.device, pin=kind != "optimizer" or self._pins_optimizer)
            except torch.OutOfMemoryError:
                if self._make_room(tier, horizon):
                    continue
                if is_prefetch:
                    return None
                raise
            self.allocations += 1
            return Lease(self, allocation, kind, cached=not lasting)

    def extent(self, kind: str, nbytes: int) -> Extent:
        """Return space on the disk, which is counted until the extent is dropped."""
        file = self._files.get(kind)
        if file is None:
            file = SwapFile(str(self.folder))
            self._files[kind] = file
        extent = Extent(file, nbytes, lambda: self.count(DISK, kind, -nbytes))
        self.count(DISK, kind, nbytes)
        return extent

    def admit_activations(self, activations: Evictable, nbytes: int) -> bool:
        """Return whether a block's activations may be kept, and if so count them. Older ones are dropped for them."""
        self._sample(DEVICE, 0)
        for tier in self._bounded_by(DEVICE):
            target = self._target(tier)
            if self.headroom is None and not self._budget(tier):
                target /= 2  # the step's other memory cannot be measured, so half is left for it
            while self.used(tier) + nbytes > target:
                if not self._make_room(tier, _NEEDED_NOW, Reluctance.ACTIVATIONS):
                    return False
        self.count(DEVICE, "activations", nbytes)
        self.add_evictable(activations)
        if self.headroom is not None:
            self.headroom.note_more_of_ours(self.used(DEVICE))
        return True

    # The cache

    def drop_cache(self) -> None:
        """Free all idle allocations."""
        for idle in self.idle.values():
            while idle:
                self._uncache(idle[0])

    def drop_large(self, keep: int = 0) -> None:
        """Free the large idle allocations but the ``keep`` newest. The compute stream waits for their transfers."""
        large = [allocation for allocation in self.idle[DEVICE] if allocation.nbytes >= self.large_bytes[DEVICE]]
        while len(large) > keep:
            self._uncache(large.pop(0))

    def _reuse(self, tier: str, nbytes: int) -> Allocation | None:
        """Take the best idle allocation out of the cache and return it. Return ``None`` if a new one is better."""
        is_scarce = self.given[tier] or (self.headroom and tier == DEVICE)
        slack = _SLACK_IF_SCARCE if is_scarce else _SLACK
        tiers = (DEVICE, HOST) if self.in_host_memory and not self.given[DEVICE] else (tier,)
        while True:
            # The least entry is the best: one that no transfer uses, then the smallest, then the oldest.
            fitting: list[tuple[bool, int, int, Allocation]] = []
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
                fills_host = (tier == HOST or self.in_host_memory) and bytes_in_flight >= _MOST_BYTES_IN_FLIGHT
                if len(fitting) < _MOST_IN_FLIGHT and not fills_host and not self._is_short(tier, nbytes):
                    return None
            self._uncache(allocation)
            if is_busy:
                with self.waiting:
                    allocation.wait(to_write=True)
            if not allocation.outside_users():  # see Note [No reuse under a tensor]
                allocation.tier = tier
                return allocation
        if smaller is not None:  # once it is cached, the new allocation will serve the smaller leases too
            self._uncache(smaller)
        return None

    def _uncache(self, allocation: Allocation) -> None:
        """Take an allocation out of the cache. That frees it, unless the caller keeps a reference."""
        self.idle[allocation.tier].remove(allocation)
        self.count(allocation.tier, "buffers", -allocation.nbytes)

    # Making room

    def add_evictable(self, candidate: Evictable) -> None:
        """Consider ``candidate`` whenever room is needed, for as long as something else keeps it alive."""
        self._evictables[next(_evictable_numbers)] = candidate

    def note_spill(self, buffer: Evictable) -> None:
        """Note that state is about to leave the device, and drop the views that updates have kept of any buffer."""
        self.spilled.add(buffer)
        for candidate in list(self._evictables.values()):
            getattr(candidate, "derived", {}).clear()  # see ``TieredBuffer.derived``

    def _target(self, tier: str) -> float:
        """Return the bytes that automatic placement tries to stay under. It is 0 until a step has been measured."""
        if tier != DEVICE or self.headroom is None:
            return self.limit(tier)
        return min(self.limit(tier), self.headroom.at(self._moment)) if self.trace.known else 0

    def _is_short(self, tier: str, nbytes: int) -> bool:
        """Return whether ``nbytes`` more would exceed the target of ``tier``."""
        target = self._target(tier)
        return target < math.inf and self.used(tier) + nbytes > target

    def _may_evict(self, tier: str, nbytes: int) -> Reluctance:
        """Return the highest ``Reluctance`` that may be evicted to make room for ``nbytes`` more.

        Optimizer state and shards go only once the tier is really full, and not because the first step's target is 0.
        """
        room = self.limit(tier)
        if tier == DEVICE and self.headroom is not None:
            room = min(room, self.headroom.at(self._moment))
        return Reluctance.SHARDS if self.used(tier) + nbytes > room else Reluctance.COPIES

    def _make_room(self, tier: str, horizon: float, dearest: Reluctance = Reluctance.SHARDS) -> bool:
        """Free one thing whose reluctance is at most ``dearest``, and return whether there was any."""
        freed = self._free_one(tier, horizon, dearest)
        if freed and self.headroom and tier == DEVICE:
            self.headroom.count_holes()
        return freed

    def _free_one(self, tier: str, horizon: float, dearest: Reluctance) -> bool:
        """Free an idle allocation, or else evict the policy's victim. Return whether there was either."""
        pools = self.sharing(tier)
        for pool in pools:
            for source in pool.counted_in(tier):
                if pool.idle[source]:
                    pool._uncache(min(pool.idle[source], key=lambda allocation: allocation.busy))
                    return True
        for source in (HOST, DEVICE):
            candidates = []
            for pool in pools:
                if source in pool.counted_in(tier):
                    candidates += list(pool._evictables.values())
            candidates = [found for found in candidates if found.reluctance <= dearest and found.can_evict(source)]
            victim = choose_victim(candidates, horizon)
            if victim is not None:
                victim.evict(source)
                return True
        return False

    # Moments

    def moment(self, label: str) -> None:
        """Note a use of a chunk, a reduce or an update, and free what the coming activations need."""
        if self.headroom is not None:
            self._moment = self.trace.cursor if self.trace.known else self.trace.visits
            self.headroom.observe(self._moment, self.used(DEVICE))
            while self._may_evict(DEVICE, 0) == Reluctance.SHARDS:  # the device is too full
                if not self._make_room(DEVICE, horizon=0):
                    break
        if self.timeline is not None:
            limit = self._target(DEVICE) or self.limit(DEVICE)
            held = {(tier, kind): nbytes for (tier, kind), nbytes in self.held.items() if kind != "total"}
            self.timeline.append(Moment(label, held, int(limit) if limit < math.inf else None))

    def end_step(self) -> None:
        self.trace.restart()
        self.streams.end_step()
        self._moment = 0
        if self.headroom is not None:
            self.headroom.restart()

    def spare(self) -> float:
        """Return the device's bytes that stay unused all through a step, even with all weight shards cached there."""
        if self.headroom is None:
            return 0
        taken = 0
        for pool in self.sharing(DEVICE):
            taken += pool.reserve_beside_weights or pool.reserve[DEVICE]
            taken += sum(pool.held[DEVICE, kind] for kind in ("weights", "gradients", "optimizer"))
            taken += sum(candidate.uncached_bytes for candidate in list(pool._evictables.values()))
        return min(self.limit(DEVICE), self.headroom.least()) - taken
