"""Where the time of a model's steps goes, by the host's clock. Only ``explain`` reads it, and no decision does."""

import time
from collections import Counter

from ignite_zero._comm.coordinator import Coordinator
from ignite_zero._memory.pool import MemoryPool

_WARM_UP_STEPS = 2  # these measure memory and record the order of transfers, so they are no guide to the others


class StepClock:
    """Adds up the steps after the first few.

    Attributes:
        steps: how many steps have been added up.
        seconds: by phase, and under ``"step"`` from the end of one step to the end of the next. ``"waiting"`` is a part
            of the phases.
        waited_for: by rank, the seconds that the rank has held this one up, in the steps where it was the slowest.
        moved: by route, the bytes of the latest step.
    """

    def __init__(self, pool: MemoryPool, coordinator: Coordinator) -> None:
        self._pool = pool
        self._coordinator = coordinator
        self.steps = 0
        self.seconds: Counter[str] = Counter()
        self.waited_for: Counter[int] = Counter()
        self.moved: Counter[str] = Counter()
        self._steps_seen = 0
        self._starts: dict[str, float] = {}
        self._this_step: Counter[str] = Counter()
        self._moved_before: Counter[str] = Counter()
        self._waited_before = 0.0

    def start(self, phase: str) -> None:
        """Note that a phase begins, unless it is running. A reentrant checkpoint begins many backwards in one."""
        self._starts.setdefault(phase, time.perf_counter())

    def stop(self, phase: str) -> None:
        start = self._starts.pop(phase, None)
        if start is not None:
            self._this_step[phase] += time.perf_counter() - start  # type: ignore[assignment]

    def report_waiting(self) -> None:
        """Have the next rendezvous tell the other ranks how long this one has waited since it last did so."""
        waited = self._pool.waiting.seconds
        self._this_step["waiting"] += waited - self._waited_before  # type: ignore[assignment]
        self._coordinator.waited = waited - self._waited_before
        self._waited_before = waited

    def end_step(self) -> None:
        self.stop("step")
        self._starts.clear()  # a phase that has failed was never stopped
        self.start("step")
        self.moved = self._pool.moved - self._moved_before
        self._moved_before = self._pool.moved.copy()
        self._steps_seen += 1
        if self._steps_seen > _WARM_UP_STEPS:
            self.steps += 1
            self.seconds.update(self._this_step)
            rank, least_wait = self._coordinator.least_waiting
            self.waited_for[rank] += max(self._this_step["waiting"] - least_wait, 0)  # type: ignore[assignment]
        self._this_step.clear()
