"""The C library's heap, where CPU tensors live. It keeps the pages of freed ones, whether or not it can reuse them."""

import contextlib
import mmap

from ignite_zero._memory.tiers import trim_heap

_SLACK = 8 << 20


def _resident_bytes() -> int:
    with contextlib.suppress(OSError), open("/proc/self/statm", "rb", buffering=0) as file:
        return int(file.read(100).split()[1]) * mmap.PAGESIZE
    return 0


class HeapWatch:
    """Gradients move to new places in the heap during the first steps, and the old places stay resident. So the heap
    is trimmed after a step that has grown the process, and ever more rarely, since the growth may be real."""

    def __init__(self) -> None:
        self._level: int | None = None  # what was resident one step after the last trim
        self._steps = self._not_before = 0

    def after_step(self) -> None:
        self._steps += 1
        if self._level is None:
            self._level = _resident_bytes()
        elif self._steps >= self._not_before and _resident_bytes() > self._level + _SLACK:
            trim_heap()
            self._level, self._not_before = None, 2 * self._steps
