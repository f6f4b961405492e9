"""One chunk's shards, side by side in an unnamed file that the ranks of a host map instead of copying them.

Note [A mapping is a snapshot]: it is copy-on-write, so what a rank writes to it stays with that rank, and no shard is
written to while any rank has a mapping. To its user it is the same as a copy.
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
_MAP_FIXED, _MADV_POPULATE_READ, _MADV_COLLAPSE = 0x10, 22, 25
libc = ctypes.CDLL(None, use_errno=True)
_regions: weakref.WeakSet[Region] = weakref.WeakSet()


def blank(nbytes: int) -> Tensor:
    """Addresses for a mapping, which take no memory until they are written to. They start at a huge page."""
    memory = mmap.mmap(-1, nbytes + _HUGE_PAGE, flags=mmap.MAP_PRIVATE)
    skipped = -ctypes.addressof(ctypes.c_char.from_buffer(memory)) % _HUGE_PAGE
    return torch.frombuffer(memory, dtype=torch.uint8, offset=skipped, count=nbytes)


def can_open_more() -> bool:
    """Each region keeps a file open, and most of a process's allowance is left to the user."""
    return hasattr(os, "memfd_create") and len(_regions) < os.sysconf("SC_OPEN_MAX") // 4


class Region:
    """The first rank creates it, and the others open it by its ``path``. See Note [No name, no leak].

    Attributes:
        shard: this rank's bytes, which are the file's own.
        taken: how many mappings the ranks have made, or are about to.
    """

    def __init__(self, path: str | None, shard_bytes: int, index: int, size: int) -> None:
        self.file = os.open(path, os.O_RDWR) if path else os.memfd_create("ignite_zero")
        weakref.finalize(self, os.close, self.file)
        _regions.add(self)
        self.taken, self._index = 0, index
        counters = round_up(size * shard_bytes, mmap.PAGESIZE)
        if not path:
            os.posix_fallocate(self.file, counters, 8 * size)
        self._dropped = self._share(counters, counters + 8 * size).view(torch.int64).numpy()
        start, stop = index * shard_bytes, (index + 1) * shard_bytes
        self._use_huge_pages(round_up(start, _HUGE_PAGE), min(round_up(stop, _HUGE_PAGE), counters))
        os.posix_fallocate(self.file, start, shard_bytes)  # a lack of memory would otherwise end in a bus error
        self.shard = self._share(start, stop)

    @property
    def mapped(self) -> bool:
        """Whether any rank may still be reading it. Only a gather, which takes all ranks, can make this true."""
        return self.taken != self._dropped.sum()

    def map_over(self, target: Tensor) -> None:
        """Turn a ``blank`` tensor into the whole chunk, until the last view of it is dropped."""
        self._overlay(target, 0, mmap.MAP_PRIVATE)
        _advise(target, _MADV_POPULATE_READ)
        weakref.finalize(target.untyped_storage(), _count_drop, self._dropped[self._index :], _Forks.count)

    def _share(self, start: int, stop: int) -> Tensor:
        """Only the pages of that range are mapped, so that no other rank's count as this one's memory."""
        base, first = (start // page * page for page in (_HUGE_PAGE, mmap.PAGESIZE))
        addresses = blank(stop - base)
        self._overlay(addresses[first - base :], first, mmap.MAP_SHARED)
        return addresses[start - base :]

    def _use_huge_pages(self, start: int, stop: int) -> None:
        """With them a mapping costs next to nothing. Without them each small page must be entered in a table."""
        starts = range(start, stop - _HUGE_PAGE + 1, _HUGE_PAGE)
        for each in starts:
            os.posix_fallocate(self.file, each, 1)  # the system passes over a range that is all empty
        if starts:
            _advise(self._share(start, starts[-1] + _HUGE_PAGE), _MADV_COLLAPSE)

    def _overlay(self, target: Tensor, offset: int, flags: int) -> None:
        access = mmap.PROT_READ | mmap.PROT_WRITE
        address = libc.mmap(*_span(target), access, flags | _MAP_FIXED, self.file, ctypes.c_long(offset))
        if address != target.data_ptr():
            raise OSError(ctypes.get_errno(), f"Weights could not be mapped: {os.strerror(ctypes.get_errno())}")


class _Forks:
    """A child inherits mappings, and nobody can tell when it drops them. So those stay counted as mapped."""

    count = 0

    @classmethod
    def note(cls) -> None:
        cls.count += 1


libc.mmap.restype = ctypes.c_void_p
os.register_at_fork(before=_Forks.note)


def _count_drop(counter: numpy.ndarray, forks: int) -> None:
    if forks == _Forks.count:
        counter[0] += 1


def _advise(tensor: Tensor, advice: int) -> None:
    """A system that does not take the advice is only slower."""
    libc.madvise(*_span(tensor), advice)


def _span(tensor: Tensor) -> tuple[ctypes.c_void_p, ctypes.c_size_t]:
    return ctypes.c_void_p(tensor.data_ptr()), ctypes.c_size_t(tensor.nbytes)
