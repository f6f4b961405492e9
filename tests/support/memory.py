"""Measuring a process's memory as Linux counts it."""

import contextlib
import ctypes
import gc
from pathlib import Path


def resident(field="VmRSS"):
    """Return the bytes of resident memory, or with ``"VmHWM"`` their peak."""
    lines = Path("/proc/self/status").read_text().splitlines()
    line = next(line for line in lines if line.startswith(field))
    return int(line.split()[1]) * 1024


def peak_growth(action):
    """Return how many bytes resident memory rises above its present level during ``action()``."""
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)  # Memory that is free but resident would hide the growth.
    Path("/proc/self/clear_refs").write_text("5")  # This resets the peak.
    before = resident()
    action()
    return resident("VmHWM") - before


@contextlib.contextmanager
def collector_off():
    """Turn the garbage collector off, so that a reference cycle shows as a leak."""
    gc.collect()
    gc.disable()
    try:
        yield
    finally:
        gc.enable()
