"""What to expect next, and so what to evict. All of it is a hint: a wrong guess costs time, never correctness."""

import bisect
import math
from collections.abc import Iterable
from typing import Protocol, TypeVar

import torch

from ignite_zero._memory.tiers import memory_runtime

_LONGEST_TRACE = 100_000
_MARGIN = 0.1  # of the device, for fragmentation and for spikes between two moments


class Evictable(Protocol):
    """Something that holds memory and may be able to give it up."""

    @property
    def uncached_bytes(self) -> int:
        """What it would add to the device by staying cached there."""

    def next_use(self) -> float:
        """Moments until it is needed again."""

    def can_evict(self, tier: str) -> bool: ...

    def evict(self, tier: str) -> None: ...


T = TypeVar("T", bound=Evictable)


def choose_victim(candidates: Iterable[T], horizon: float = -1) -> T | None:
    """The eviction policy: the one that is needed last, provided that is later than ``horizon``."""
    victim = max(candidates, key=lambda candidate: candidate.next_use(), default=None)
    return victim if victim is not None and victim.next_use() > horizon else None


class Trace:
    """The order in which the last step used chunks, and how far this step has come. Each use is a *moment*."""

    def __init__(self) -> None:
        self.cursor = 0  # the moment that is expected next
        self.known = False
        self._expected: list[tuple[int, bool]] = []
        self._positions: dict[int, list[int]] = {}
        self._seen: list[tuple[int, bool]] = []
        self._last_seen: dict[int, int] = {}
        self._clock = 0

    def visit(self, chunk: int, backward: bool) -> None:
        self._clock += 1
        self._last_seen[chunk] = self._clock
        if len(self._seen) < _LONGEST_TRACE:
            self._seen.append((chunk, backward))
        positions = self._positions.get(chunk, [])
        first = bisect.bisect_left(positions, self.cursor)
        for index in range(first, first + len(positions)):
            position = positions[index % len(positions)]
            if self._expected[position][1] == backward:
                self.cursor = position + 1
                return

    def upcoming(self, count: int) -> list[int]:
        return [chunk for chunk, _ in self._expected[self.cursor : self.cursor + count]]

    def until_end(self) -> float:
        return len(self._expected) - self.cursor + 0.5

    def next_use(self, chunk: int) -> float:
        positions = self._positions.get(chunk)
        if not positions:  # with nothing to go by, the least recently used goes first
            return 2 * _LONGEST_TRACE + self._clock - self._last_seen.get(chunk, 0)
        index = bisect.bisect_left(positions, self.cursor)
        return positions[index] - self.cursor if index < len(positions) else self.until_end() + 1 + positions[0]

    def restart(self) -> None:
        """A step has ended: expect the next to be like it."""
        if self._seen and self._seen != self._expected:
            self._expected, self._positions = self._seen, {}
            for position, (chunk, _) in enumerate(self._expected):
                self._positions.setdefault(chunk, []).append(position)
        self._seen, self.cursor, self.known = [], 0, True


class Headroom:
    """How much of the device is left to the library at each moment, once activations and the rest have their share."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._runtime = device, memory_runtime(device)
        self._capacity = math.inf
        self._profile: dict[int, int] = {}  # the most that others have held around each moment
        self._growth = 1.0  # how much larger this step's activations are turning out
        self._peak = self._runtime.max_memory_allocated(device) if self._runtime else 0
        self._ours = 0

    def observe(self, moment: int, ours: int, measured: bool) -> None:
        if self._runtime is None:
            return
        # The peak counter is the user's too, so it is not reset. When it has risen, it tells of a spike.
        others, peak = (
            self._runtime.memory_allocated(self._device) - ours,
            self._runtime.max_memory_allocated(self._device),
        )
        spike = peak - max(ours, self._ours) if peak > self._peak else 0
        self._peak, self._ours = peak, ours
        expected, base = self._profile.get(moment, 0), min(self._profile.values(), default=0)
        if measured and others > expected > base:
            self._growth = max(self._growth, min((others - base) / (expected - base), 4.0))
        self._profile[moment] = max(expected, others, spike)

    def restart(self) -> None:
        self._growth = 1.0
        if self._runtime:
            free = self._runtime.mem_get_info(self._device)[0]
            self._capacity = (1 - _MARGIN) * (free + self._runtime.memory_reserved(self._device))

    def at(self, moment: int) -> float:
        """The room from ``moment`` until the next one."""
        return self._capacity - self._growth * max(self._profile.get(moment + ahead, 0) for ahead in (0, 1, 2))

    def least(self) -> float:
        return self._capacity - max(self._profile.values(), default=0)
