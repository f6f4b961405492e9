"""Returning the free pages of the C library's heap, where CPU tensors live, to the system."""

import contextlib
import mmap

from ignite_zero._memory.tiers import trim_heap

_LEAST_GROWTH = 8 << 20  # bytes


def _resident_bytes() -> int:
    """Return this process's resident memory, or 0 in a sandbox that does not report it."""
    with contextlib.suppress(OSError), open("/proc/self/statm", "rb", buffering=0) as file:
        resident_pages = int(file.read(100).split()[1])
        return resident_pages * mmap.PAGESIZE
    return 0


class HeapWatch:
    """Trims the heap after a step that has grown the process.

    Gradients move to new places in the heap during the first steps, and the old places stay resident. The growth may
    also be real, so the number of steps before the next trim doubles each time.
    """

    def __init__(self) -> None:
        self._baseline: int | None = None  # the resident bytes one step after the last trim
        self._steps = 0
        self._earliest_trim = 0  # a number of steps

    def after_step(self) -> None:
        self._steps += 1
        if self._baseline is None:
            self._baseline = _resident_bytes()
        elif self._steps >= self._earliest_trim and _resident_bytes() > self._baseline + _LEAST_GROWTH:
            trim_heap()
            self._baseline = None
            self._earliest_trim = 2 * self._steps
