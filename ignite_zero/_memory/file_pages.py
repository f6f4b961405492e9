"""Letting go of the pages of weight files that a loader has mapped and read.

They would count as this process's memory until the loader closes the files, which is after the last weight.
"""

import ctypes
import mmap
import os
import re
from collections.abc import Iterator
from pathlib import Path

_LEAST_GROWTH = 8 << 20  # bytes
# A private mapping of a file in /proc/self/smaps, with the kilobytes of it that this process has written to.
_MAPPING = re.compile(
    rb"^([0-9a-f]+)-([0-9a-f]+) "  # its addresses
    rb"r.-p \S+ \S+ \d+ +"  # readable, not executable and private; then its offset, device and inode
    rb"(/.*)\n"  # the file's path
    rb"(?:[A-Z].*\n)*?"  # other fields
    rb"Anonymous: +(\d+) kB\n"  # written pages that are in memory
    rb"(?:(?:[A-Z].*\n)*?Swap: +(\d+) kB)?",  # and those that are not
    re.MULTILINE,
)


class FilePages:
    """Drops the pages of mapped data files. No value changes, since the system reads a page again when it is used."""

    def __init__(self) -> None:
        self._baseline = _resident_bytes("RssFile")

    def trim(self) -> None:
        """Drop the pages, if enough have been added since the last time."""
        # Listing the mappings takes time in proportion to all of the process's memory.
        worthwhile_growth = max(_LEAST_GROWTH, _resident_bytes("RssAnon") // 64)
        if _resident_bytes("RssFile") - self._baseline < worthwhile_growth:
            return
        libc = ctypes.CDLL(None)
        for addresses in _unwritten_mappings():
            libc.madvise(ctypes.c_void_p(addresses.start), ctypes.c_size_t(len(addresses)), mmap.MADV_DONTNEED)
        self._baseline = _resident_bytes("RssFile")


def _resident_bytes(field: str) -> int:
    """Return a field of the process's status, or 0 in a sandbox that does not report it."""
    found = re.search(rf"^{field}:\s+(\d+) kB".encode(), Path("/proc/self/status").read_bytes(), re.M)
    return int(found[1]) << 10 if found else 0


def _unwritten_mappings() -> Iterator[range]:
    """Yield the addresses of each private mapping of a data file that still equals the file."""
    for start, stop, path, written, swapped in _MAPPING.findall(Path("/proc/self/smaps").read_bytes()):
        is_library = re.search(rb"\.so($|\.)", path)
        is_written = int(written) or int(swapped or 0)
        if not is_written and not is_library and os.path.isfile(path):
            yield range(int(start, 16), int(stop, 16))
