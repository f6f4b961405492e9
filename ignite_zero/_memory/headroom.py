"""How much of the device is left to the library at each moment of a step, once activations have their share."""

from __future__ import annotations

import bisect
import math
import weakref
from types import ModuleType

import torch

_MARGIN = 0.1  # of the device, for fragmentation and for what no step has shown yet
_MEASURED_STEPS = 2  # the second has the optimizer's state, which the first lacks
_NOISE = 1.05  # growth below this is not worth measuring
_headrooms: weakref.WeakSet[Headroom] = weakref.WeakSet()


class Headroom:
    """A profile of the memory that *others* hold, which is all but the library's own.

    What comes and goes between two moments shows only in torch's peak counter, which must be reset each time to show
    it. That counter is the user's too, so it is reset only while ``measuring``: in the first steps, and in one that
    turns out larger than any before.
    """

    def __init__(self, device: torch.device, runtime: ModuleType) -> None:
        self._device, self._runtime = device, runtime
        self.measuring = False
        self._capacity = math.inf
        self._moments: list[int] = []  # those in the profile, in order
        self._held: dict[int, int] = {}  # the most that others have held at each
        self._most: dict[int, int] = {}  # and the most since the moment before it
        self._base = 0  # what they hold all through a step
        self._growth = 1.0  # how much larger this step's activations are turning out
        self._inputs: dict[bool, int] = {}  # the elements of the largest input, with gradients and without
        self._steps = self._spike = self._peak = self._ours = 0
        self._started = False  # whether this step has had a moment
        _headrooms.add(self)

    def expect(self, input_numel: int) -> None:
        """A forward begins. A larger input than any before tells of growth before any of it is allocated."""
        largest = self._inputs.get(training := torch.is_grad_enabled(), 0)
        self._inputs[training] = max(largest, input_numel)
        if largest and self._steps:
            self._growth = max(self._growth, input_numel / largest)

    def sample(self, ours: int) -> int:
        """Return what others hold. While measuring, call it before each change of ``ours``."""
        if hasattr(self._runtime, "memory_stats_as_nested_dict"):  # the two calls below each flatten all statistics
            counts = self._runtime.memory_stats_as_nested_dict(self._device)["allocated_bytes"]["all"]
            allocated, peak = counts["current"], counts["peak"]
        else:
            allocated = self._runtime.memory_allocated(self._device)
            peak = self._runtime.max_memory_allocated(self._device)
        if self.measuring:
            self._runtime.reset_peak_memory_stats(self._device)
            for each in _headrooms:
                if each._device == self._device:
                    each._spike, each._peak = max(each._spike, peak - ours), allocated
        else:
            self._spike = max(self._spike, peak - max(ours, self._ours) if peak > self._peak else 0)
            self._peak = peak
        self._ours = ours
        return allocated - ours

    def observe(self, moment: int, ours: int) -> None:
        others = self.sample(ours)
        spike, self._spike = self._spike if self._steps or self._started else 0, 0
        if moment not in self._held:
            bisect.insort(self._moments, moment)
        expected = self._held.get(moment, others)
        if self._steps and others > expected and not self._started:  # something new stays on the device
            self._base += others - expected
            for profile in (self._held, self._most):
                profile.update({each: nbytes + others - expected for each, nbytes in profile.items()})
        elif self._steps and others > expected > self._base:
            self._growth = max(self._growth, (others - self._base) / (expected - self._base))
        self._started = True
        self._held[moment] = max(expected, others)
        self._most[moment] = max(self._most.get(moment, 0), others, spike)
        if not self.measuring and (self._steps < _MEASURED_STEPS or self._growth > _NOISE):
            self.measuring = True
            self._runtime.reset_peak_memory_stats(self._device)

    def restart(self) -> None:
        """A step has ended."""
        self._steps, self._growth, self._started = self._steps + 1, 1.0, False
        self._base = min(self._held.values(), default=0)
        self.measuring = self.measuring and self._steps < _MEASURED_STEPS
        free = self._runtime.mem_get_info(self._device)[0]
        self._capacity = (1 - _MARGIN) * (free + self._runtime.memory_reserved(self._device))

    def at(self, moment: int) -> float:
        """The room from ``moment`` until the one after next."""
        first = bisect.bisect_right(self._moments, moment)
        coming = [self._most[each] for each in self._moments[first : first + 2] or self._moments[:2]]
        now = self._most.get(moment, 0)  # it has been observed, so it has grown already
        return self._capacity - max(now, self._base + self._growth * (max(coming, default=0) - self._base))

    def least(self) -> float:
        return self._capacity - max(self._most.values(), default=0)
