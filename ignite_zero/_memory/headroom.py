"""How much of the device is left to the library at each moment of a step, once activations have their share.

Note [Free memory may be in pieces]: torch's allocator cuts its cached blocks up, and can return a block to the device
only when all of it is free. A weight that is kept in what was the block of the logits leaves a *hole* beside it, which
the next logits do not fit. So holes count as taken, and the library gives memory back until enough is really free.
"""

from __future__ import annotations

import bisect
import math
import weakref
from types import ModuleType
from typing import NamedTuple

import torch

_MARGIN = 0.1  # the share of the device that is left for holes, and for what no step has shown yet
_MARGIN_BESIDE_HOLES = 0.05  # the share that is left however large the holes are
_MEASURED_STEPS = 2  # the second has the optimizer's state, which the first lacks
_NOISE = 1.05  # growth below this is not worth measuring
_LEAST_SAMPLE = 1 / 256  # activations of less than this share of the device say nothing about the rest of the step
_headrooms: weakref.WeakSet[Headroom] = weakref.WeakSet()


def device_capacity(device: torch.device, runtime: ModuleType) -> float:
    """Return the bytes that torch's allocator can get of the device, including those that it has."""
    free, total = runtime.mem_get_info(device)
    capacity = free + runtime.memory_reserved(device)
    if hasattr(runtime, "get_per_process_memory_fraction"):
        return min(capacity, total * runtime.get_per_process_memory_fraction(device))
    return capacity


class _Usage(NamedTuple):
    """What the device's allocator reports, in bytes."""

    current: int
    peak: int
    holes: int


class _Profile:
    """The most bytes that others have held, by moment.

    Attributes:
        held: at the moment itself.
        most: at any time since the moment before.
    """

    def __init__(self) -> None:
        self.held: dict[int, int] = {}
        self.most: dict[int, int] = {}

    def add(self, moment: int, held: int, spike: int) -> None:
        self.held[moment] = max(self.held.get(moment, held), held)
        self.most[moment] = max(self.most.get(moment, 0), held, spike)

    def shift(self, nbytes: int) -> None:
        """Add ``nbytes`` at every moment."""
        for moment in self.held:
            self.held[moment] += nbytes
            self.most[moment] += nbytes

    def take_back(self, nbytes: int, measured: _Profile) -> None:
        """Undo a ``shift`` at the moments of ``measured``, but go no lower than what was measured there."""
        for moment in measured.held:
            self.held[moment] = max(self.held[moment] - nbytes, measured.held[moment], 0)
            self.most[moment] = max(self.most[moment] - nbytes, measured.most[moment])


class Headroom:
    """A profile of the device memory that *others* hold: activations, and all else that is not the library's own.

    Memory that is allocated and freed between two moments shows only in torch's peak counter, and only if the counter
    is reset at each moment. The user may read that counter too, so it is reset only while ``measuring``: in the first
    steps, and in a step that turns out larger than any before.
    """

    def __init__(self, device: torch.device, runtime: ModuleType) -> None:
        self._device = device
        self._runtime = runtime
        self.measuring = False
        self._capacity = device_capacity(device, runtime)
        self._holes = 0  # see Note [Free memory may be in pieces]
        self._last_input = 0  # the elements of the latest input
        self._was_full = False  # whether the library has had to free memory since that forward began
        self._fewest_holes = math.inf  # at any moment of this step
        self._moments: list[int] = []  # those in the profile, in order
        self._profile = _Profile()  # of all steps so far
        self._base = 0  # what others hold all through a step
        self._growth = 1.0  # how much larger this step's activations are turning out
        self._inputs: dict[bool, int] = {}  # the elements of the largest input, with gradients and without
        self._steps = 0
        self._started = False  # whether this step has had a moment
        self._spike = 0  # the most that others have held since the last moment
        self._last_peak = 0  # the allocator's peak at the last sample
        self._last_ours = 0  # the library's bytes at the last sample
        self._gained_in_first_step = 0  # what others hold at the start of the second step beyond the first's
        self._second_step = _Profile()
        _headrooms.add(self)

    def expect(self, input_numel: int) -> None:
        """Note that a forward begins. A larger input than any before tells of growth before any of it is allocated."""
        training = torch.is_grad_enabled()
        largest = self._inputs.get(training) or self._inputs.get(not training, 0)
        self._inputs[training] = max(self._inputs.get(training, 0), input_numel)
        if largest and self._steps:
            self._growth = max(self._growth, input_numel / largest)
        if self._was_full and input_numel != self._last_input:
            self._release_cached_blocks()
        self._last_input = input_numel
        self._was_full = False

    def _release_cached_blocks(self) -> None:
        """Return the allocator's free blocks to the device, if they are a large part of it.

        They fit the tensors of the last batch. A batch of another size would cut them up, and leave holes that nothing
        can foresee. Releasing them waits for the device, so it is done only on a full one.
        """
        runtime = self._runtime
        cached = runtime.memory_reserved(self._device) - runtime.memory_allocated(self._device) - self._usage().holes
        if cached > _MARGIN_BESIDE_HOLES * self._capacity:
            runtime.empty_cache()

    def sample(self, ours: int) -> int:
        """Return what others hold. While measuring, call it before each change of ``ours``."""
        usage = self._usage()
        self._holes = usage.holes
        if self.measuring:
            self._runtime.reset_peak_memory_stats(self._device)
            for headroom in _headrooms:
                if headroom._device == self._device:
                    headroom._spike = max(headroom._spike, usage.peak - ours)
                    headroom._last_peak = usage.current
        else:
            if usage.peak > self._last_peak:
                self._spike = max(self._spike, usage.peak - max(ours, self._last_ours))
            self._last_peak = usage.peak
        self._last_ours = ours
        return usage.current - ours

    def note_more_of_ours(self, ours: int) -> None:
        """Note the library's bytes between two moments, so that a peak there is not taken for others'."""
        self._last_ours = max(self._last_ours, ours)

    def count_holes(self) -> None:
        """Look at the holes again, after the library has freed memory."""
        self._was_full = True
        self._holes = self._usage().holes

    def observe(self, moment: int, ours: int) -> None:
        """Add a moment to the profile."""
        others = self.sample(ours)
        spike = self._spike if self._steps or self._started else 0  # a spike before the first step is set-up's
        self._spike = 0
        if moment not in self._profile.held:
            bisect.insort(self._moments, moment)
        expected = self._profile.held.get(moment, others)
        if not self._started:
            self._fewest_holes = math.inf
        if self._steps and others > expected:
            self._note_growth(expected, others)
        self._started = True
        self._profile.add(moment, others, spike)
        self._fewest_holes = min(self._fewest_holes, self._holes)
        if self._steps == 1:
            self._second_step.add(moment, others, spike)
        if not self.measuring and (self._steps < _MEASURED_STEPS or self._growth > _NOISE):
            self.measuring = True
            self._runtime.reset_peak_memory_stats(self._device)

    def _note_growth(self, expected: int, found: int) -> None:
        """Raise the forecast, because others hold ``found`` bytes at a moment where earlier steps had ``expected``."""
        excess = found - expected
        if self._started:
            self._growth = max(self._growth, 1 + excess / max(expected - self._base, _LEAST_SAMPLE * self._capacity))
            return
        if self._steps == 1:
            self._gained_in_first_step = excess
        self._base += excess  # it is there before any activation, so it stays all through the step
        self._profile.shift(excess)

    def restart(self) -> None:
        """Note that a step has ended."""
        if self._steps == 1:
            # What the first step allocated for good, such as cuBLAS's workspaces, must count only once. As the second
            # step began, ``_note_growth`` added those bytes to every moment, also to the moments that had them.
            self._profile.take_back(self._gained_in_first_step, self._second_step)
        self._steps += 1
        self._growth = 1.0
        self._started = False
        self._base = min(self._profile.held.values(), default=0)
        self.measuring = self.measuring and self._steps < _MEASURED_STEPS
        self._capacity = device_capacity(self._device, self._runtime)

    def at(self, moment: int) -> float:
        """Return the library's room from ``moment`` until the one after next."""
        first = bisect.bisect_right(self._moments, moment)
        coming = self._moments[first : first + 2] or self._moments[:2]
        recorded = max(map(self._profile.most.__getitem__, coming), default=0)
        expected = self._base + self._growth * (recorded - self._base)
        observed = self._profile.most.get(moment, 0)  # this step is in it, so it has grown already
        return self._usable(self._holes) - max(observed, expected)

    def least(self) -> float:
        """Return the room that the library has all through a step.

        Holes that come and go are where a step's passing tensors lie, so only the others count.
        """
        return self._usable(min(self._fewest_holes, self._holes)) - max(self._profile.most.values(), default=0)

    def _usable(self, holes: float) -> float:
        return min((1 - _MARGIN) * self._capacity, (1 - _MARGIN_BESIDE_HOLES) * self._capacity - holes)

    def _usage(self) -> _Usage:
        runtime = self._runtime
        if not hasattr(runtime, "memory_stats_as_nested_dict"):
            return _Usage(runtime.memory_allocated(self._device), runtime.max_memory_allocated(self._device), 0)
        stats = runtime.memory_stats_as_nested_dict(self._device)
        allocated = stats["allocated_bytes"]["all"]
        # A block may be 1 MiB larger than was asked for, by chance. cudaMallocAsync does not report what was asked for.
        requested = stats["requested_bytes"]["all"] if stats["requested_bytes"]["all"]["current"] else allocated
        rounding = max(allocated["current"] - requested["current"], 0)
        return _Usage(
            requested["current"], requested["peak"], stats["inactive_split_bytes"]["all"]["current"] + rounding
        )
