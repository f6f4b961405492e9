"""What autograd saves during a call.

Note [Weights are saved by address]: in place of a tensor that points into a full buffer, autograd keeps its geometry.
Backward gathers the chunk when a node unpacks it. So a graph holds no weights, a dropped graph leaves nothing to undo,
and every path into a block is covered, whether or not it leads through the block's outputs.
"""

import bisect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ignite_zero import _torch
from ignite_zero._model.activations import ActivationOffload
from ignite_zero._sharding.chunk import ShardedChunk, gathered_chunks
from ignite_zero._sharding.model import ShardedModel
from ignite_zero._sharding.stored import assembler, is_wrapper_class, own_parts, parts_of
from ignite_zero._tensors.handles import ComputeHandle, ParamHandle, resident_parameters
from ignite_zero._tensors.proxy import Geometry, ProxyTensor, view_in

_Saved = tuple[Any, ...]  # a function that returns the tensor, and its arguments


def locate(tensor: Tensor) -> tuple[ParamHandle, Geometry] | None:
    """If ``tensor`` is gathered weights: whose, and where within them."""
    chunk = reference() if (reference := gathered_chunks.get(_torch.storage_id(tensor))) else None
    if chunk is None or not tensor.numel() or tensor.is_conj():
        return None
    start = int(tensor.storage_offset()) * tensor.element_size()
    index = bisect.bisect_right(chunk.gradients.offsets, start // chunk.dtype.itemsize) - 1
    offset = (start - chunk.members[index].offset * chunk.dtype.itemsize) // tensor.element_size()
    kind = ComputeHandle if chunk.members[index].recast else ParamHandle
    return kind(ShardedModel.of(chunk), chunk, index), (tensor.shape, tensor.stride(), offset)


def innermost_foreign_hooks() -> _torch.SavedHooks | None:
    """Return the innermost saved-tensor hooks that are no ``SavedTensorHooks``, such as those of a checkpoint."""
    hooks = _torch.top_saved_hooks()
    while hooks is not None and hooks[1] is _unpack:
        hooks = hooks[0].__self__._outer  # type: ignore[attr-defined]
    return hooks


class SavedTensorHooks:
    """Saved-tensor hooks. They pass all but weights on to the hooks they cover, such as a checkpoint's."""

    def __init__(self, outer: _torch.SavedHooks | None, offload: ActivationOffload | None) -> None:
        self._outer, self._offload = outer, offload

    @staticmethod
    def is_active() -> bool:
        """Whether these hooks are the innermost, or none are needed."""
        if not (torch.is_grad_enabled() and _torch.saved_hooks_allowed()):
            return True
        top = _torch.top_saved_hooks()
        return top is not None and top[1] is _unpack

    @classmethod
    def push(cls, offload: ActivationOffload | None) -> bool:
        """Say whether hooks were pushed, and must be popped."""
        if cls.is_active():
            return False
        _torch.push_saved_hooks(cls(_torch.top_saved_hooks(), offload).pack, _unpack)
        return True

    @_torch.never_compiled
    def pack(self, tensor: Tensor) -> _Saved:
        if not isinstance(tensor, ProxyTensor):
            storage = _torch.storage_id(tensor)
            if storage in gathered_chunks and (found := locate(tensor)):
                return _weights, *found, tensor.dtype, found[0].member.version()
            if is_wrapper_class(type(tensor)) and any(map(locate, parts_of(tensor).values())):
                return _wrapper, assembler(tensor), {name: self.pack(each) for name, each in own_parts(tensor).items()}
            if self._outer:
                return self._outer[1], self._outer[0](tensor)
            if self._offload and storage not in resident_parameters and (offloaded := self._offload.offload(tensor)):
                return (offloaded,)
        return _kept, tensor.detach(), _torch.version(tensor)  # detached, or a saved output would hold its own graph


@_torch.never_compiled
def _unpack(saved: _Saved) -> Tensor:
    return saved[0](*saved[1:])


def _wrapper(assemble: Callable[[dict[str, Tensor]], Tensor], parts: dict[str, _Saved]) -> Tensor:
    return assemble({name: _unpack(saved) for name, saved in parts.items()})


def _kept(tensor: Tensor, version: int) -> Tensor:
    if _torch.version(tensor) != version:  # any hooks turn autograd's own check off
        raise _modified(f"a tensor of shape {tuple(tensor.shape)}")
    return tensor


def _weights(handle: ParamHandle, geometry: Geometry, dtype: torch.dtype, version: int) -> Tensor:
    if handle.member.version() != version:
        raise _modified(f"{handle.member.name!r}, by a step or an edit since the forward")
    chunk, schedule, in_graph = handle.chunk, handle.sharded.schedule, torch.is_grad_enabled()
    with _torch.internal_ops():
        schedule.before_use(chunk)
        try:
            assert isinstance(chunk, ShardedChunk) and chunk.flat is not None
            chunk.viewed, chunk.in_graph = True, chunk.in_graph or in_graph
            return view_in(chunk.flat, geometry, dtype, handle.member.offset)
        finally:
            schedule.after_use(chunk)


def _modified(what: str) -> RuntimeError:
    return RuntimeError(
        f"one of the variables needed for gradient computation has been modified by an inplace operation: {what}. "
        "Run backward before the change, or run the forward again."
    )
