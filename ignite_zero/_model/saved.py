"""What autograd saves during a call.

Note [Weights are saved by address]: in place of a tensor that points into a full buffer, autograd keeps its geometry.
Backward gathers the chunk when a node unpacks it. So a graph holds no weights, a dropped graph leaves nothing to undo,
and every path into a block is covered, whether or not it leads through the block's outputs.
"""

from __future__ import annotations

import bisect
import functools
from collections.abc import Callable

import torch
from torch import Tensor

from ignite_zero import _torch
from ignite_zero._chunks.chunk import gathered_chunks
from ignite_zero._model.activations import Parking
from ignite_zero._model.remote import Remote, window
from ignite_zero._model.slots import Slot, resident_parameters

Geometry = tuple[torch.Size, tuple[int, ...], int]


def locate(tensor: Tensor) -> tuple[Slot, Geometry] | None:
    """If ``tensor`` is gathered weights: whose, and where within them."""
    chunk = gathered_chunks.get(_torch.storage_id(tensor))
    if chunk is None or not tensor.numel() or tensor.is_conj():
        return None
    start = int(tensor.storage_offset()) * tensor.element_size()
    index = bisect.bisect_right(chunk.gradients.offsets, start // chunk.dtype.itemsize) - 1
    offset = (start - chunk.members[index].offset * chunk.dtype.itemsize) // tensor.element_size()
    return Slot(chunk, index), (tensor.shape, tensor.stride(), offset)


class Saver:
    """Saved-tensor hooks. They pass all but weights on to the hooks they cover, such as a checkpoint's."""

    def __init__(self, outer: _torch.SavedHooks | None, parking: Parking | None) -> None:
        self._outer, self._parking = outer, parking

    @staticmethod
    def is_active() -> bool:
        """Whether these hooks are the innermost, or none are needed."""
        if not (torch.is_grad_enabled() and _torch.saved_hooks_allowed()):
            return True
        top = _torch.top_saved_hooks()
        return top is not None and top[1] is _unpack

    @classmethod
    def push(cls, parking: Parking | None) -> bool:
        """Say whether hooks were pushed, and must be popped."""
        if cls.is_active():
            return False
        _torch.push_saved_hooks(cls(_torch.top_saved_hooks(), parking).pack, _unpack)
        return True

    @torch.compiler.disable
    def pack(self, tensor: Tensor) -> Callable[[], Tensor]:
        if not isinstance(tensor, Remote):
            if found := locate(tensor):
                return functools.partial(_weights, *found, tensor.dtype, _version(found[0]))
            if self._outer:
                return functools.partial(self._outer[1], self._outer[0](tensor))
            if self._parking and _torch.storage_id(tensor) not in resident_parameters:
                return self._parking.park(tensor) or _keep(tensor)
        return _keep(tensor)


def _unpack(saved: Callable[[], Tensor]) -> Tensor:
    return saved()


def _keep(tensor: Tensor) -> Callable[[], Tensor]:
    # Detached, or a saved output would hold its own graph.
    return functools.partial(_kept, tensor.detach(), _torch.version(tensor))


def _kept(tensor: Tensor, version: int) -> Tensor:
    if _torch.version(tensor) != version:  # any hooks turn autograd's own check off
        raise _modified(f"a tensor of shape {tuple(tensor.shape)}")
    return tensor


def _version(slot: Slot) -> int:
    parameter = slot.member.parameter()
    return 0 if parameter is None else slot.member.earlier_versions + _torch.version(parameter)


@torch.compiler.disable
def _weights(slot: Slot, geometry: Geometry, dtype: torch.dtype, version: int) -> Tensor:
    if _version(slot) != version:
        raise _modified(f"{slot.member.name!r}, by a step or an edit since the forward")
    graphed = torch.is_grad_enabled()
    with slot.whole(write=False) as flat, _torch.plumbing():
        slot.chunk.lent = True
        slot.chunk.graphed |= graphed
        return window(flat, geometry, dtype)


def _modified(what: str) -> RuntimeError:
    return RuntimeError(
        f"one of the variables needed for gradient computation has been modified by an inplace operation: {what}. "
        "Run backward before the change, or run the forward again."
    )
