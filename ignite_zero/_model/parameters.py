"""What a user's Parameter objects become. They keep their identity, attributes and hooks; their class changes."""

from __future__ import annotations

import copy
import functools
import weakref
from typing import Any

import torch
from torch import Tensor, nn

from ignite_zero import _torch
from ignite_zero._chunks.member import checksum
from ignite_zero._chunks.parts import Stored
from ignite_zero._model.remote import Remote, assign
from ignite_zero._model.slots import GradientSlot, Slot, resident_parameters, slot_of

_OURS = ("_zero", "_zero_grad")


class Managed(nn.Parameter):
    """``.grad`` stands for the sharded gradient. Autograd's own field is emptied as soon as it is filled."""

    _zero: Any
    original_class: type[nn.Parameter] = nn.Parameter

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        return cls.original_class(*args, **kwargs)  # as in ``type(p)(data)``, which means an ordinary parameter

    @property  # type: ignore[override]
    def grad(self) -> Tensor | None:
        slot = slot_of(self)
        if slot is None:
            return None
        if self.is_leaf:
            take_gradient(self)
        if not slot.chunk.gradients.exists(slot.index):
            return None
        gradient = vars(self).get("_zero_grad")
        if gradient is None or gradient._zero.cleared != slot.member.cleared:
            source = GradientSlot(slot.chunk, slot.index, slot.member.cleared)
            with _torch.plumbing():
                gradient = vars(self)["_zero_grad"] = Remote.over(source, slot.chunk.gradients.dtype, self.device)
        return gradient

    @grad.setter
    def grad(self, value: Tensor | None) -> None:
        slot = slot_of(self)
        if slot is None or (value is not None and value is self.grad):
            return
        gradients = slot.chunk.gradients
        with _torch.plumbing():
            if value is None:
                gradients.clear(1 << slot.index)
                return
            if value.shape != self.shape:
                raise RuntimeError(
                    f"The gradient of {slot.member.name!r} has shape {tuple(self.shape)}, not {tuple(value.shape)}."
                )
            value = value.clone() if isinstance(value, Remote) else value
            gradients.clear(1 << slot.index)
            with gradients.edit(slot.index, checksum(value), read=False) as piece:
                piece.copy_(slot.member.piece_of(value))

    @grad.deleter
    def grad(self) -> None:
        self.grad = None

    _grad = grad  # type: ignore[assignment]

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        slot = slot_of(self)
        if slot is None or (slot.chunk.resident and slot.chunk.master is slot.chunk.weights):
            twin = self.original_class(self.detach().clone(), self.requires_grad)
            if slot is None:  # inside Init
                self._zero.park_copy(twin)
            return twin
        twin = self.original_class(torch.empty(0), self.requires_grad and self.is_leaf)
        bind(twin, Slot(copy.deepcopy(slot.chunk, memo), slot.index))
        return twin

    def __reduce_ex__(self, protocol: Any) -> Any:
        slot = slot_of(self)
        sharded = slot and not (slot.chunk.resident and slot.chunk.master is slot.chunk.weights)
        plain = self.original_class(slot.master() if slot and sharded else self.detach().clone(), self.requires_grad)
        vars(plain).update((name, value) for name, value in vars(self).items() if name not in _OURS)
        return plain.__reduce_ex__(protocol)


class Sharded(Managed, Remote):  # type: ignore[misc]
    """A parameter without memory: see Note [No placeholder]."""

    __repr__ = Remote.__repr__
    data = property(vars(Remote)["data"].fget, lambda self, value: _set_data(self, value))  # type: ignore[assignment]

    def detach(self) -> Tensor:
        detached = super().detach()
        if slot_of(self) is None:  # inside Init, where ``nn.Parameter(weight)`` insists on getting the same class
            detached.__class__ = type(self)
        return detached


class Whole(Managed):
    """A parameter in a full buffer. Operators run on it at full speed, and edits are found by its version."""

    @property  # type: ignore[override]
    def data(self) -> Tensor:
        member = self._zero.member
        if member.watch is None:
            with _torch.plumbing():
                member.watch = _torch.raw_data.__get__(self)
        return member.hand_out(member.watch.detach())

    @data.setter
    def data(self, value: Tensor) -> None:
        _set_data(self, value)

    def copy_(self, other: Tensor, non_blocking: bool = False) -> Tensor:
        """``load_state_dict`` calls this. The master takes the source before it is rounded."""
        chunk, member = self._zero.chunk, self._zero.member
        source = other.whole() if isinstance(other, Stored) else other
        super().copy_(source, non_blocking)
        if chunk.resident and not chunk.pins and chunk.master is not chunk.weights and isinstance(source, Tensor):
            with _torch.plumbing(), chunk.edit(member, checksum(self), read=False) as piece:
                piece.copy_(member.piece_of(source))
            chunk.edited(member, self)
        return self

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Parameter containing:\n{self.detach().requires_grad_(self.requires_grad)!r}"


class Lent(Whole):
    """What a module finds in a parameter's place for the length of a call."""

    @property
    def grad_fn(self) -> None:  # type: ignore[override]
        return None  # as the parameter's is; a module refuses to be assigned any other


def _set_data(parameter: Managed, value: Tensor) -> None:
    """A parameter that is resized before it has an optimizer is an ordinary one until the model is next sharded."""
    slot = slot_of(parameter)
    if slot and value.shape != parameter.shape and not slot.member.optimizer() and not isinstance(parameter, Lent):
        slot.member.parameter = lambda: None
        unbind(parameter, value.clone() if isinstance(value, Remote) else value)
    else:
        assign(parameter, value)


@functools.cache
def class_for(kind: type[Managed], original: type) -> Any:
    """``kind``, with the methods of the user's own Parameter class behind it."""
    original = getattr(original, "original_class", original)
    if original in (nn.Parameter, Tensor):
        return kind
    return type(original.__name__, (kind, original), {"original_class": original})


def take_gradient(parameter: Tensor) -> None:
    gradient = _torch.raw_grad.__get__(parameter)
    if gradient is not None and type(slot := getattr(parameter, "_zero", None)) is Slot:
        _torch.raw_grad.__set__(parameter, None)
        slot.chunk.owner.reducer.deposit(slot.chunk, slot.index, gradient)


def become(parameter: Tensor, replacement: Tensor) -> None:
    """Turn ``parameter`` into ``replacement``. A graph that holds what it was still reaches the same hooks."""
    torch.clear_autocast_cache()  # it holds weak references that would forbid the swap
    replacement.requires_grad_(parameter.requires_grad)
    _torch.share_gradient_hooks(parameter, replacement)
    vars(replacement).update(vars(parameter))
    _torch.swap(parameter, replacement)


def bind(parameter: Tensor, slot: Slot, whole: bool | None = None) -> None:
    """Make ``parameter`` stand for ``slot``: a tensor in the full buffer if it is ``whole``, otherwise a remote one."""
    chunk, member = slot.chunk, slot.member
    with _torch.plumbing():
        if chunk.resident if whole is None else whole:
            replacement = chunk.window(member)
            replacement.__class__ = class_for(Whole, type(parameter))
        else:
            replacement = class_for(Sharded, type(parameter)).over(slot, chunk.dtype, chunk.owner.device)
        member.earlier_versions += _torch.version(parameter) - _torch.version(replacement)
        become(parameter, replacement)
    if vars(parameter).get("_zero") != slot:
        vars(parameter).pop("_zero_grad", None)
    vars(parameter)["_zero"] = slot
    member.parameter, member.watch, member.seen = weakref.ref(parameter), None, _torch.version(parameter)
    if chunk.resident:
        resident_parameters[_torch.storage_id(parameter)] = parameter
    differentiable = parameter.is_floating_point() or parameter.is_complex()
    if differentiable and take_gradient not in _torch.gradient_hooks(parameter)[1]:
        trainable = parameter.requires_grad  # a frozen one may be thawed later
        parameter.requires_grad_(True).register_post_accumulate_grad_hook(take_gradient)
        parameter.requires_grad_(trainable)


def unbind(parameter: Tensor, values: Tensor) -> None:
    """Make ``parameter`` an ordinary one again."""
    _torch.remove_gradient_hook(parameter, take_gradient)
    for name in _OURS:
        vars(parameter).pop(name, None)
    replacement = values.data
    replacement.__class__ = getattr(type(parameter), "original_class", type(parameter))
    become(parameter, replacement)
