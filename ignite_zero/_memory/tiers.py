"""The three tiers, raw memory in the first two, and how much of each there is."""

import contextlib
import ctypes
import math
import mmap
import os
import sys
from pathlib import Path
from types import ModuleType

import torch
from torch import Tensor

from ignite_zero import _torch
from ignite_zero._comm.streams import Transfer

DEVICE, HOST, DISK = TIERS = ("device", "host", "disk")
KINDS = ("weights", "gathered", "gradients", "optimizer", "activations", "buffers")
_MAPPED_BYTES = 256 << 10
_MOST_READERS = 8
_MADV_PAGEOUT = 21


def host_tensor(numel: int, dtype: torch.dtype) -> Tensor:
    """Flat host memory that is quick to fill and goes back to the system when dropped, which the heap's does not."""
    if numel * dtype.itemsize < _MAPPED_BYTES or sys.platform != "linux":
        return torch.empty(numel, dtype=dtype, device="cpu")
    return _map(numel * dtype.itemsize, dtype)


def _map(nbytes: int, dtype: torch.dtype, inherited: bool = True) -> Tensor:
    memory = mmap.mmap(-1, nbytes, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    with contextlib.suppress(OSError, AttributeError):
        memory.madvise(mmap.MADV_HUGEPAGE)
    if not inherited:
        memory.madvise(mmap.MADV_DONTFORK)
    return torch.frombuffer(memory, dtype=dtype)


def trim_heap() -> None:
    """Return the free pages of the C library's heap to the system. Those that are needed again cost a fault each."""
    with contextlib.suppress(OSError, AttributeError, TypeError):
        ctypes.CDLL(None).malloc_trim(0)


def drop_file_pages(tensor: Tensor) -> None:
    """Weights that a loader has mapped from a file would stay resident until it closes the file. No value changes."""
    if sys.platform == "linux" and tensor.is_cpu and tensor.nbytes and not tensor.untyped_storage().resizable():
        start = tensor.data_ptr() // mmap.PAGESIZE * mmap.PAGESIZE
        length = tensor.data_ptr() + tensor.nbytes - start
        ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(length), _MADV_PAGEOUT)


class Allocation:
    """Raw bytes on the device or the host, and the transfers that still write to or read from them."""

    _registered = False

    def __init__(self, tier: str, nbytes: int, device: torch.device, raw: Tensor | None = None) -> None:
        self.tier, self.nbytes = tier, nbytes
        self.writers: list[Transfer] = []
        self.readers: list[Transfer] = []
        if raw is not None:
            self.raw = raw
        elif device.type == "meta" or (tier == DEVICE and device.type != "cpu"):
            self.raw = torch.empty(nbytes, dtype=torch.uint8, device=device)
        elif device.type == "cpu":
            self.raw = host_tensor(nbytes, torch.uint8)
        else:
            self.raw = self._pinned(device)
        self._users = _torch.storage_users(self.raw)

    def _pinned(self, device: torch.device) -> Tensor:
        if device.type == "cuda" and sys.platform == "linux":
            # torch's pinned allocator rounds up to a power of two and keeps what is freed.
            # A forked DataLoader worker must not share the pages, or our next write would move away from the device's.
            raw = _map(self.nbytes, torch.uint8, inherited=False)
            torch.cuda.init()
            torch.cuda.check_error(torch.cuda.cudart().cudaHostRegister(raw.data_ptr(), self.nbytes, 0))
            self._registered = True
            return raw
        with contextlib.suppress(RuntimeError):
            return torch.empty(self.nbytes, dtype=torch.uint8, device="cpu", pin_memory=True)
        return host_tensor(self.nbytes, torch.uint8)

    @property
    def busy(self) -> bool:
        return bool(self.writers or self.readers)

    def outside_users(self) -> int:
        """How many tensors besides ``raw`` point into it."""
        return _torch.storage_users(self.raw) - self._users

    def add_reader(self, transfer: Transfer) -> None:
        """Have later writes wait for ``transfer``."""
        self.readers.append(transfer)
        if len(self.readers) > _MOST_READERS:  # frozen weights are never written, so their list would grow for ever
            self.readers.pop(0).wait(on_host=self.tier != DEVICE)

    def wait(self, to_write: bool) -> None:
        for transfers in (self.writers, self.readers) if to_write else (self.writers,):
            while transfers:
                transfers.pop(0).wait(on_host=self.tier != DEVICE)

    def __del__(self) -> None:
        with contextlib.suppress(Exception):
            self.wait(to_write=True)
        if self._registered:
            with contextlib.suppress(Exception):
                torch.cuda.cudart().cudaHostUnregister(self.raw.data_ptr())


def host_capacity() -> float:
    """This host's memory, or its cgroup's limit if that is lower."""
    sizes = [math.inf]
    with contextlib.suppress(OSError, ValueError, AttributeError):
        sizes.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    with contextlib.suppress(OSError):
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if controllers in ("", "memory"):
                name = "memory.limit_in_bytes" if controllers else "memory.max"
                for folder in (Path(path), *Path(path).parents):
                    with contextlib.suppress(OSError, ValueError):
                        sizes.append(int(Path(f"/sys/fs/cgroup/{controllers}/{folder}/{name}").read_text()))
    return min(sizes)


def memory_runtime(device: torch.device) -> ModuleType | None:
    """The device's runtime, if it can tell how much memory is in use."""
    runtime = torch.get_device_module(device) if device.type not in ("cpu", "meta") else None
    needed = ("mem_get_info", "memory_allocated", "max_memory_allocated", "memory_reserved")
    return runtime if all(hasattr(runtime, name) for name in needed) else None
