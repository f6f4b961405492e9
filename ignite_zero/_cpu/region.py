"""One chunk's shards, side by side in an unnamed file that the ranks of a host map instead of copying them.

Note [A mapping is a snapshot]: a mapping is copy-on-write, so what a rank writes to it stays with that rank. And no
shard is written to while any rank has a mapping. So the code that uses a mapping may take it for a copy.
"""

from __future__ import annotations

import ctypes
import mmap
import os
import weakref

import numpy
import torch
from torch import Tensor

from ignite_zero._sizes import round_up

_HUGE_PAGE = 2 << 20
_COUNTER_BYTES = 8
# Linux's constants, which Python's mmap module lacks.
_MAP_FIXED = 0x10
_MADV_POPULATE_READ = 22
_MADV_COLLAPSE = 25

libc = ctypes.CDLL(None, use_errno=True)
libc.mmap.restype = ctypes.c_void_p
_regions: weakref.WeakSet[Region] = weakref.WeakSet()


def reserve_addresses(nbytes: int) -> Tensor:
    """Return bytes that start at a huge page, and that take no memory until they are written to."""
    memory = mmap.mmap(-1, nbytes + _HUGE_PAGE, flags=mmap.MAP_PRIVATE)
    address = ctypes.addressof(ctypes.c_char.from_buffer(memory))
    to_next_huge_page = -address % _HUGE_PAGE
    return torch.frombuffer(memory, dtype=torch.uint8, offset=to_next_huge_page, count=nbytes)


def can_open_region() -> bool:
    """Return whether one more region may be opened. Each keeps a file open, and most files are left to the user."""
    # Python lacks memfd_create if it was built against an old C library, as some of conda's builds are.
    return hasattr(os, "memfd_create") and len(_regions) < os.sysconf("SC_OPEN_MAX") // 4


class Region:
    """A file that holds all ranks' shards and, after them, each rank's count of the mappings that it has dropped.

    The first rank creates the file, and the others open it by its ``path``. See Note [No name, no leak].

    Attributes:
        shard: this rank's bytes. Writing to them changes the file.
        mappings_made: how many mappings all ranks together have made, or are about to.
    """

    def __init__(self, path: str | None, shard_bytes: int, index: int, size: int) -> None:
        self.file = os.open(path, os.O_RDWR) if path else os.memfd_create("ignite_zero")
        weakref.finalize(self, os.close, self.file)
        _regions.add(self)
        self.mappings_made = 0
        self._index = index

        counters_start = round_up(size * shard_bytes, mmap.PAGESIZE)
        counters_bytes = _COUNTER_BYTES * size
        if not path:
            os.posix_fallocate(self.file, counters_start, counters_bytes)
        counters = self._map_shared(counters_start, counters_start + counters_bytes)
        self._mappings_dropped = counters.view(torch.int64).numpy()

        start = index * shard_bytes
        stop = start + shard_bytes
        self._use_huge_pages(round_up(start, _HUGE_PAGE), min(round_up(stop, _HUGE_PAGE), counters_start))
        os.posix_fallocate(self.file, start, shard_bytes)  # a lack of memory would otherwise end in a bus error
        self.shard = self._map_shared(start, stop)

    @property
    def is_mapped(self) -> bool:
        """Whether any rank may still be reading the region. Only a gather, which takes all ranks, makes this true."""
        return self.mappings_made != self._mappings_dropped.sum()

    def map_over(self, target: Tensor) -> None:
        """Turn a tensor from ``reserve_addresses`` into the whole chunk, until its last view is dropped."""
        self._map_at(target, 0, mmap.MAP_PRIVATE)
        _advise(target, _MADV_POPULATE_READ)
        own_counter = self._mappings_dropped[self._index : self._index + 1]
        weakref.finalize(target.untyped_storage(), _count_dropped_mapping, own_counter, _Forks.count)

    def _map_shared(self, start: int, stop: int) -> Tensor:
        """Return a range of the file as a tensor that writes through.

        Only the pages of the range are mapped, so that no other rank's pages count as this rank's memory.
        """
        huge_page_start = start - start % _HUGE_PAGE
        page_start = start - start % mmap.PAGESIZE
        addresses = reserve_addresses(stop - huge_page_start)
        self._map_at(addresses[page_start - huge_page_start :], page_start, mmap.MAP_SHARED)
        return addresses[start - huge_page_start :]

    def _use_huge_pages(self, start: int, stop: int) -> None:
        """Ask for huge pages in a range of the file. They make a mapping cheap, as the page table gets few entries."""
        page_starts = range(start, stop - _HUGE_PAGE + 1, _HUGE_PAGE)
        for page_start in page_starts:
            os.posix_fallocate(self.file, page_start, 1)  # MADV_COLLAPSE passes over a range that is all empty
        if page_starts:
            _advise(self._map_shared(start, page_starts[-1] + _HUGE_PAGE), _MADV_COLLAPSE)

    def _map_at(self, target: Tensor, offset: int, flags: int) -> None:
        """Map the file, from ``offset`` on, at the addresses of ``target``."""
        access = mmap.PROT_READ | mmap.PROT_WRITE
        address = libc.mmap(*_address_and_size(target), access, flags | _MAP_FIXED, self.file, ctypes.c_long(offset))
        if address != target.data_ptr():
            raise OSError(ctypes.get_errno(), f"Weights could not be mapped: {os.strerror(ctypes.get_errno())}")


class _Forks:
    """Counts how often this process has forked."""

    count = 0

    @classmethod
    def note(cls) -> None:
        cls.count += 1


os.register_at_fork(before=_Forks.note)


def _count_dropped_mapping(counter: numpy.ndarray, forks_when_mapped: int) -> None:
    """Count a mapping as dropped, unless a child has inherited it: nobody can tell when the child drops its own."""
    if forks_when_mapped == _Forks.count:
        counter[0] += 1


def _advise(tensor: Tensor, advice: int) -> None:
    """Call ``madvise``. Errors are ignored, since a system that does not take the advice is only slower."""
    libc.madvise(*_address_and_size(tensor), advice)


def _address_and_size(tensor: Tensor) -> tuple[ctypes.c_void_p, ctypes.c_size_t]:
    return ctypes.c_void_p(tensor.data_ptr()), ctypes.c_size_t(tensor.nbytes)
