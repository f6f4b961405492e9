"""Keeping saved activations on the host between forward and backward."""

import collections
import weakref
from collections.abc import Callable

import torch
from torch import Tensor

from ignite_zero import _torch
from ignite_zero._comm.streams import Transfer
from ignite_zero._memory.pool import MemoryPool
from ignite_zero._memory.tiers import HOST
from ignite_zero._sharding.member import memory_order

_SMALLEST = 1024  # bytes; below this a copy costs more than it frees
_IN_FLIGHT = 2
_Ref = Callable[[], "_Offloaded | None"]  # a weak reference


class ActivationOffload:
    """One forward's activations. Backward takes them in the opposite order, so each fetches the one before it."""

    def __init__(self, pool: MemoryPool) -> None:
        self._pool = pool
        self._leaving: collections.deque[tuple[Tensor, Transfer]] = collections.deque()
        self._newest: _Ref = lambda: None
        # By a tensor's id: the tensor, its version and its copy. A tensor that is saved twice is copied once.
        self._known: dict[int, tuple[weakref.ref[Tensor], int, _Ref]] = {}

    def offload(self, tensor: Tensor) -> Callable[[], Tensor] | None:
        """Start a copy to the host, and return what fetches it. ``None`` if the tensor is better left in place."""
        plain = type(tensor) is Tensor and tensor.layout == torch.strided and not tensor.is_conj()
        if not plain or tensor.device != self._pool.device or tensor.nbytes < _SMALLEST:
            return None
        if id(tensor) in self._known:
            known, version, offloaded = self._known[id(tensor)]
            earlier = offloaded()
            if earlier is not None and known() is tensor and version == _torch.version(tensor):
                return earlier
        with _torch.internal_ops():
            order = memory_order(tensor.shape, tensor.stride())
            permuted = tensor.detach().permute(order)
            if _may_overlap(permuted):  # as after expand() or unfold(), where the copy would be the larger
                return None
            dense = permuted.contiguous()
            new = _Offloaded(self._pool, tensor, dense, order, self._newest)
            self._leaving.append((dense, new.download))
            self.finish(leave=_IN_FLIGHT)
        self._newest = weakref.ref(new)
        self._known[id(tensor)] = weakref.ref(tensor), _torch.version(tensor), self._newest
        return new

    def finish(self, leave: int = 0) -> None:
        """Wait for all but ``leave`` copies. A source is held until then, or the next operator would get its memory."""
        while len(self._leaving) > leave:
            self._leaving[0][1].wait()
            self._leaving.popleft()


def _may_overlap(tensor: Tensor) -> bool:
    """Return whether two elements may lie at one address. The dimensions must be in their order in memory."""
    extent = 1  # of the dimensions inside the current one
    for size, stride in reversed(list(zip(tensor.shape, tensor.stride()))):
        if size > 1 and stride < extent:
            return True
        extent += (size - 1) * stride
    return False


class _Offloaded:
    """An activation on the host, copied from ``dense``, which is ``tensor`` permuted by ``order`` and without gaps.

    A call returns it with the strides that it was saved with. Compiled and Triton kernels are built for those.
    """

    def __init__(self, pool: MemoryPool, tensor: Tensor, dense: Tensor, order: tuple[int, ...], before: _Ref) -> None:
        self._pool = pool
        self._before = before
        self._shape = dense.shape
        self._dtype = dense.dtype
        self._strides = tensor.stride()
        self._has_gaps = not tensor.permute(order).is_contiguous()
        self._back = [order.index(dim) for dim in range(len(order))]
        self._buffer = pool.lease(HOST, "activations", dense.nbytes)
        self._coming: tuple[Tensor, Transfer] | None = None
        self.download = pool.streams.copy(self._on_host(), dense)
        self._buffer.allocation.writers.append(self.download)
        pool.moved["device_to_host"] += dense.nbytes
        self._watch = _torch.version_watch(tensor)
        self._version = _torch.version(tensor)

    def _on_host(self) -> Tensor:
        return self._buffer.view(self._dtype, self._shape.numel()).view(self._shape)

    def _fetch(self) -> tuple[Tensor, Transfer]:
        """Start the upload unless it is under way, and return its target and its transfer."""
        if self._coming is None:
            self.download.wait()  # the upload starts after the compute stream, and so after the download
            target = torch.empty(self._shape, dtype=self._dtype, device=self._pool.device)
            self._coming = target, self._pool.streams.copy(target, self._on_host())
            self._buffer.allocation.add_reader(self._coming[1])
            self._pool.moved["host_to_device"] += target.nbytes
        return self._coming

    def __call__(self) -> Tensor:
        if _torch.version(self._watch) != self._version:
            raise RuntimeError(
                "one of the variables needed for gradient computation has been modified by an inplace operation: "
                f"a tensor of shape {tuple(self._shape)}. Use the operator without the underscore."
            )
        with _torch.internal_ops():
            tensor, upload = self._fetch()
            self._coming = None
            before = self._before()
            if before is not None:  # backward needs that activation next
                before._fetch()
            upload.wait()
            dense = tensor.permute(self._back)
            if self._has_gaps:  # a slice, such as the queries of a projection that also makes keys and values
                return dense.new_empty_strided(dense.shape, self._strides).copy_(dense)
            return dense.as_strided(dense.shape, self._strides)

    def __del__(self) -> None:
        if getattr(self, "_coming", None):  # fetched ahead and never used: the copy must end before its target does
            self._coming[1].wait()  # type: ignore[index]
