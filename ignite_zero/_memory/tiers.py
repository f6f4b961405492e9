"""The three tiers, and raw memory on the device and the host."""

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

DEVICE = "device"
HOST = "host"
DISK = "disk"
TIERS = (DEVICE, HOST, DISK)
KINDS = ("weights", "gathered", "gradients", "optimizer", "activations", "buffers")
_MAPPED_BYTES = 256 << 10  # smaller host tensors come from the heap
_MOST_READERS = 8  # of one allocation, that have not been waited for


def host_tensor(numel: int, dtype: torch.dtype, inherited: bool = True) -> Tensor:
    """Return flat host memory that is quick to fill and, unlike the heap's, goes back to the system when dropped.

    Args:
        inherited: whether a forked process may need the memory.
    """
    if numel * dtype.itemsize < _MAPPED_BYTES:
        return torch.empty(numel, dtype=dtype, device="cpu")
    return _map(numel * dtype.itemsize, dtype, inherited)


def _map(nbytes: int, dtype: torch.dtype, inherited: bool = True) -> Tensor:
    memory = mmap.mmap(-1, nbytes, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    with contextlib.suppress(OSError, AttributeError):  # huge pages are optional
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
    code = in_background(register).result()
    if code:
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
    """Raw bytes on the device or the host, and the transfers that still write to or read from them.

    Args:
        raw: memory that exists already, to use in place of new memory.
        pin: whether to pin new host memory for an accelerator.
    """

    _registered_on: tuple[ModuleType, int] | None = None  # the runtime and the index of a GPU

    def __init__(
        self, tier: str, nbytes: int, device: torch.device, raw: Tensor | None = None, pin: bool = True
    ) -> None:
        self.tier = tier
        self.nbytes = nbytes
        self.writers: list[Transfer] = []
        self.readers: list[Transfer] = []
        device_type = device.type
        if raw is not None:
            self.raw = raw
        elif device_type == "cpu":
            self.raw = host_tensor(nbytes, torch.uint8)
        elif tier == DEVICE or device_type == "meta":
            self.raw = torch.empty(nbytes, dtype=torch.uint8, device=device)
        elif pin:
            self.raw = self._pinned(device)
        else:  # a forked DataLoader worker must not share the pages, or each would be copied at its next write
            self.raw = host_tensor(nbytes, torch.uint8, inherited=False)
        self._users = _torch.SOLE_USER if raw is None else _torch.storage_users(raw)

    def _pinned(self, device: torch.device) -> Tensor:
        """Return host memory that is pinned for ``device``, or pageable memory if pinning fails."""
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
        """Return how many tensors besides ``raw`` point into the memory."""
        return _torch.storage_users(self.raw) - self._users

    def add_reader(self, transfer: Transfer) -> None:
        """Have later writes wait for ``transfer``."""
        self.readers.append(transfer)
        if len(self.readers) > _MOST_READERS:  # frozen weights are never written, so their list would grow for ever
            self.readers.pop(0).wait(on_host=self.tier != DEVICE)

    def wait(self, to_write: bool) -> None:
        """Wait for the writers, and if ``to_write`` also for the readers."""
        on_host = self.tier != DEVICE
        while self.writers:
            self.writers.pop(0).wait(on_host=on_host)
        while to_write and self.readers:
            self.readers.pop(0).wait(on_host=on_host)

    def __del__(self) -> None:
        if self.writers or self.readers:
            with contextlib.suppress(Exception):
                self.wait(to_write=True)
        if self._registered_on is not None:
            runtime, index = self._registered_on
            with contextlib.suppress(Exception), runtime.device(index):
                runtime.cudart().cudaHostUnregister(self.raw.data_ptr())


def memory_runtime(device: torch.device) -> ModuleType | None:
    """Return the device's runtime, such as ``torch.cuda``, if it can tell how much memory is in use."""
    runtime = torch.get_device_module(device) if device.type not in ("cpu", "meta") else None
    needed = ("mem_get_info", "memory_allocated", "max_memory_allocated", "memory_reserved", "reset_peak_memory_stats")
    return runtime if all(hasattr(runtime, name) for name in needed) else None
