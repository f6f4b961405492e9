"""The three tiers, raw memory in the first two, and how much of each there is."""

import contextlib
import ctypes
import functools
import mmap
import warnings
from types import ModuleType

import torch
from torch import Tensor

from ignite_zero import _torch
from ignite_zero._comm.streams import Transfer
from ignite_zero._comm.threads import in_background

DEVICE, HOST, DISK = TIERS = ("device", "host", "disk")
KINDS = ("weights", "gathered", "gradients", "optimizer", "activations", "buffers")
_MAPPED_BYTES = 256 << 10
_MOST_READERS = 8


def host_tensor(numel: int, dtype: torch.dtype, inherited: bool = True) -> Tensor:
    """Flat host memory that is quick to fill and goes back to the system when dropped, which the heap's does not."""
    if numel * dtype.itemsize < _MAPPED_BYTES:
        return torch.empty(numel, dtype=dtype, device="cpu")
    return _map(numel * dtype.itemsize, dtype, inherited)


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


def _register(raw: Tensor, runtime: ModuleType, index: int) -> bool:
    """Pin host memory for the GPU of that index, and return whether that worked."""
    address = raw.data_ptr()
    nbytes = raw.nbytes

    def register() -> int:
        runtime.set_device(index)
        return int(runtime.cudart().cudaHostRegister(address, nbytes, 0))

    # An error stays pending in its thread and fails the next kernel there, and torch has no call that clears it.
    if code := in_background(register).result():
        _warn_of_pageable_memory(code)
    return not code


@functools.cache
def _warn_of_pageable_memory(code: int) -> None:
    warnings.warn(
        f"Host memory could not be pinned (cudaHostRegister gave CUDA error {code}), so copies to and from the GPU "
        "will be slower and will not overlap compute. Free host memory, raise the limit on locked memory "
        "(`ulimit -l`), or offload less.",
        stacklevel=2,
    )


class Allocation:
    """Raw bytes on the device or the host, and the transfers that still write to or read from them."""

    _registered_on: tuple[ModuleType, int] | None = None  # the runtime and the index of a GPU

    def __init__(
        self, tier: str, nbytes: int, device: torch.device, raw: Tensor | None = None, pin: bool = True
    ) -> None:
        self.tier, self.nbytes = tier, nbytes
        self.writers: list[Transfer] = []
        self.readers: list[Transfer] = []
        kind = device.type
        if raw is not None:
            self.raw = raw
        elif kind == "meta" or (tier == DEVICE and kind != "cpu"):
            self.raw = torch.empty(nbytes, dtype=torch.uint8, device=device)
        elif kind == "cpu":
            self.raw = host_tensor(nbytes, torch.uint8)
        elif pin:
            self.raw = self._pinned(device)
        else:  # a forked DataLoader worker must not share the pages, or each would be copied at its next write
            self.raw = host_tensor(nbytes, torch.uint8, inherited=False)
        self._users = _torch.SOLE_USER if raw is None else _torch.storage_users(raw)

    def _pinned(self, device: torch.device) -> Tensor:
        runtime = torch.get_device_module(device)
        if hasattr(runtime, "cudart"):
            # torch's pinned allocator rounds up to a power of two and keeps what is freed.
            # A forked DataLoader worker must not share the pages, or our next write would move away from the device's.
            raw = _map(self.nbytes, torch.uint8, inherited=False)
            index = runtime.current_device() if device.index is None else device.index
            if _register(raw, runtime, index):
                self._registered_on = (runtime, index)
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
        if self.writers or self.readers:
            with contextlib.suppress(Exception):
                self.wait(to_write=True)
        if self._registered_on is not None:
            runtime, index = self._registered_on
            with contextlib.suppress(Exception), runtime.device(index):
                runtime.cudart().cudaHostUnregister(self.raw.data_ptr())


def memory_runtime(device: torch.device) -> ModuleType | None:
    """The device's runtime, if it can tell how much memory is in use."""
    runtime = torch.get_device_module(device) if device.type not in ("cpu", "meta") else None
    needed = ("mem_get_info", "memory_allocated", "max_memory_allocated", "memory_reserved", "reset_peak_memory_stats")
    return runtime if all(hasattr(runtime, name) for name in needed) else None
