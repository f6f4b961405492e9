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
from ignite_zero._sharding.chunk_kinds import ShardedChunk, gathered_chunks
from ignite_zero._sharding.member import Member
from ignite_zero._sharding.model import ShardedModel
from ignite_zero._sharding.stored import assembler, is_wrapper_class, own_parts, parts_of
from ignite_zero._tensors.geometry import Geometry, view_in
from ignite_zero._tensors.handles import ComputeHandle, ParamHandle, resident_parameters
from ignite_zero._tensors.proxy import ProxyTensor

# What ``pack`` gives to autograd. It is ``(None, tensor, version)`` for a tensor that is simply kept, as most are.
# Otherwise it is ``(function, *arguments)``, and that call returns the tensor.
_Saved = tuple[Any, ...]


def locate(tensor: Tensor) -> tuple[ParamHandle, Geometry] | None:
    """Return whose gathered weights ``tensor`` is a view of, and where it lies in them. ``None`` for other tensors."""
    reference = gathered_chunks.get(_torch.storage_id(tensor))
    chunk = reference() if reference else None
    place = None if chunk is None else _place_in(chunk, tensor)
    if chunk is None or place is None:
        return None
    index, geometry = place
    handle_class = ComputeHandle if chunk.members[index].recast else ParamHandle
    return handle_class(ShardedModel.of(chunk), chunk, index), geometry


def _place_in(chunk: ShardedChunk, tensor: Tensor) -> tuple[int, Geometry] | None:
    """Return the index of the member that a view of the chunk's full buffer begins in, and its geometry there."""
    if not tensor.numel() or tensor.is_conj():
        return None
    itemsize = chunk.dtype.itemsize
    view_itemsize = tensor.element_size()
    start = int(tensor.storage_offset()) * view_itemsize  # in bytes, since the view may have another dtype
    index = bisect.bisect_right(chunk.gradients.offsets, start // itemsize) - 1
    offset = (start - chunk.members[index].offset * itemsize) // view_itemsize
    return index, (tensor.shape, tensor.stride(), offset)


def innermost_foreign_hooks() -> _torch.SavedHooks | None:
    """Return the innermost saved-tensor hooks other than ``SavedTensorHooks``, such as activation checkpointing's."""
    hooks = _torch.top_saved_hooks()
    while hooks is not None and hooks[1] is _unpack:
        hooks = hooks[0].__self__._outer  # type: ignore[attr-defined]
    return hooks


class SavedTensorHooks:
    """Saved-tensor hooks that take the weights, and pass all else on to the hooks around them, if there are any."""

    def __init__(self, outer: _torch.SavedHooks | None, offload: ActivationOffload | None) -> None:
        self._outer = outer
        self._offload = offload

    @staticmethod
    def is_active() -> bool:
        """Return whether these hooks are the innermost, or none are needed."""
        top = _torch.top_saved_hooks()
        if top is not None and top[1] is _unpack:
            return True
        return not (torch.is_grad_enabled() and _torch.saved_hooks_allowed())

    @classmethod
    def push(cls, offload: ActivationOffload | None) -> bool:
        """Push new hooks unless some are active, and return whether the caller must pop them."""
        if cls.is_active():
            return False
        _torch.push_saved_hooks(cls(_torch.top_saved_hooks(), offload).pack, _unpack)
        return True

    @_torch.never_compiled
    def pack(self, tensor: Tensor) -> _Saved:
        try:
            storage = _torch.id_of_storage(tensor)
        except RuntimeError:  # a sparse tensor has none
            storage = 0
        if storage in gathered_chunks or type(tensor) is not Tensor:
            saved = self._pack_weights(tensor, storage)
            if saved is not None:
                return saved
        if self._outer:
            outer_pack, outer_unpack = self._outer
            return outer_unpack, outer_pack(tensor)
        if self._offload and storage not in resident_parameters:
            fetch = self._offload.offload(tensor)
            if fetch is not None:
                return (fetch,)
        kept = Tensor.detach(tensor)  # or a saved output would hold its own graph
        try:
            return None, kept, _torch.version_of(kept)
        except RuntimeError:  # an inference tensor, as an input of a recomputed block, has no version
            return Tensor.detach, kept

    def _pack_weights(self, tensor: Tensor, storage: int) -> _Saved | None:
        """Return what to save for a tensor that stands for sharded weights, or ``None`` for any other tensor."""
        chunk = gathered_chunks[storage]() if storage in gathered_chunks else None
        place = None if chunk is None else _place_in(chunk, tensor)
        if chunk is not None and place is not None:
            index, geometry = place
            member = chunk.members[index]
            return _weights, chunk.context.owner(), chunk, member, geometry, tensor.dtype, member.version()
        kind = type(tensor)
        if issubclass(kind, ProxyTensor):
            return None, tensor.detach(), _torch.version(tensor)
        if is_wrapper_class(kind) and any(map(locate, parts_of(tensor).values())):
            parts = {name: self.pack(part) for name, part in own_parts(tensor).items()}
            return _wrapper, assembler(tensor), parts
        return None


@_torch.never_compiled
def _unpack(saved: _Saved) -> Tensor:
    if saved[0] is not None:
        return saved[0](*saved[1:])
    _, tensor, version = saved
    if _torch.version_of(tensor) != version:  # any hooks turn autograd's own check off
        raise _modified(f"a tensor of shape {tuple(tensor.shape)}")
    return tensor


def _wrapper(assemble: Callable[[dict[str, Tensor]], Tensor], parts: dict[str, _Saved]) -> Tensor:
    return assemble({name: _unpack(saved) for name, saved in parts.items()})


def _weights(
    sharded: ShardedModel, chunk: ShardedChunk, member: Member, geometry: Geometry, dtype: torch.dtype, version: int
) -> Tensor:
    """Return the view of a weight that was saved by its address, gathering the chunk if need be."""
    if member.version() != version:
        raise _modified(f"{member.name!r}, by a step or an edit since the forward")
    builds_graph = torch.is_grad_enabled()
    flat = chunk.flat
    if flat is not None and not builds_graph and sharded.schedule.is_still_ready(chunk):
        chunk.viewed = True
        return view_in(flat, geometry, dtype, member.offset)
    del flat  # it would count as a use of the buffer
    with _torch.internal_ops():
        sharded.schedule.before_use(chunk)
        try:
            assert chunk.flat is not None
            chunk.viewed = True
            chunk.in_graph = chunk.in_graph or builds_graph
            return view_in(chunk.flat, geometry, dtype, member.offset)
        finally:
            sharded.schedule.after_use(chunk)


def _modified(what: str) -> RuntimeError:
    return RuntimeError(
        f"one of the variables needed for gradient computation has been modified by an inplace operation: {what}. "
        "Run backward before the change, or run the forward again."
    )
