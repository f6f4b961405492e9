"""One parameter's optimizer state as plain containers, with its large tensors taken out.

The *outline* of Adam's state is ``{"step": tensor(3.), "exp_avg": Slot(0), "exp_avg_sq": Slot(1)}``. A deque, or a
tensor subclass such as torchao's 8-bit state, becomes a dict that is marked with the name of its class. Sharded
checkpoints store those dicts, so their keys must not change.
"""

import collections
import copy
import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ignite_zero._sharding.stored import is_wrapper_class, own_parts

State = Any  # as the optimizer keeps it: usually a dict of tensors and numbers
Outline = Any  # the same in plain containers, and usually with a ``Slot`` for each large tensor
Change = Callable[[Any], object]  # gives what takes the place of one value
IsLarge = Callable[[object, Tensor], bool]  # tells from a key and its tensor whether that gets a slot

SCALAR_STATE = ("step", "mu_product", "eta", "mu")  # all other state of torch's optimizers has the parameter's shape
_MARK = "__ignite_zero_type__"
_DEQUE = "collections.deque"


@dataclasses.dataclass(frozen=True)
class Slot:
    """The place of a large tensor in an outline."""

    index: int


_slot = functools.cache(Slot)


class SplitState(NamedTuple):
    """An outline, and the tensors that its slots stand for."""

    outline: Outline
    tensors: list[Tensor]


def is_empty(state: State) -> bool:
    return isinstance(state, dict) and not state


def has_dimensions(_: object, value: Tensor) -> bool:
    return value.dim() > 0


def is_scalar_state(key: object, parameter_numel: int) -> bool:
    """Return whether state that has its parameter's shape is a number like ``step`` all the same.

    The shape cannot tell them apart if the parameter has one element.
    """
    return parameter_numel == 1 and key in SCALAR_STATE


def unchanged(value: object) -> object:
    return value


def taken_apart(state: State, change: Callable[[object, Any], object], key: object = None) -> Outline:
    """Return a copy in plain containers, with ``change(key, value)`` in place of each value."""
    if isinstance(state, collections.deque):
        state = {_MARK: _DEQUE, "parts": list(state), "context": state.maxlen}
    elif isinstance(state, Tensor) and is_wrapper_class(type(state)):
        parts = own_parts(state)
        _, context = state.__tensor_flatten__()  # type: ignore[attr-defined]
        state = {_MARK: _name(type(state)), "parts": parts, "context": context, "shape": list(state.shape)}
    if isinstance(state, dict):
        return _like(state, {name: taken_apart(value, change, name) for name, value in state.items()})
    if isinstance(state, list | tuple) and type(state) is not torch.Size:
        return _like(state, [taken_apart(value, change, key) for value in state])
    return change(key, state)


def put_together(outline: Outline, change: Change = unchanged, trusted: bool = True) -> State:
    """Undo ``taken_apart``. An outline that is not ``trusted`` may name only classes that ``torch.load`` builds."""
    if isinstance(outline, list | tuple):
        return _like(outline, [put_together(value, change, trusted) for value in outline])
    if not isinstance(outline, dict):
        return change(outline)
    items = {name: put_together(value, change, trusted) for name, value in outline.items()}
    if _MARK not in items:
        return _like(outline, items)
    if items[_MARK] == _DEQUE:
        return collections.deque(items["parts"], items["context"])
    return _tensor_subclass_from(items, trusted)


def _tensor_subclass_from(items: dict[str, Any], trusted: bool) -> Tensor:
    cls = _subclass(items[_MARK])
    if cls is None or not (trusted or cls in torch.serialization.get_safe_globals()):
        raise ValueError(
            f"The optimizer's state holds a {items[_MARK]}. Import the library that it comes from, and if that is not "
            "enough and you trust it, allow that class with torch.serialization.add_safe_globals."
        )
    like = torch.empty(items["shape"], device="meta")
    return cls.__tensor_unflatten__(items["parts"], items["context"], like.shape, like.stride())  # type: ignore[attr-defined]


def from_file(saved: Outline) -> State:
    """Return a loaded state dict, in which the marked dicts of a sharded checkpoint have become objects again."""
    return put_together(saved, trusted=False)


def mapped(state: State, change: Change) -> State:
    """Return a copy of the containers, with ``change(value)`` in place of each value."""
    return put_together(taken_apart(state, lambda _, value: value), change)


def values_in(state: State) -> list[Any]:
    """Return everything in a state that is not a container."""
    found: list[Any] = []
    taken_apart(state, lambda _, value: found.append(value))
    return found


def split(state: State, is_large: IsLarge) -> SplitState:
    """Return the outline of a state, and its large tensors."""
    tensors: list[Tensor] = []

    def take(key: object, value: object) -> object:
        if not (isinstance(value, Tensor) and is_large(key, value)):
            return value
        tensors.append(value)
        return _slot(len(tensors) - 1)

    return SplitState(taken_apart(state, take), tensors)


def filled(outline: Outline, tensors: Sequence[object]) -> State:
    """Return the state that ``split`` has made this outline and these tensors from."""
    return put_together(outline, lambda value: tensors[value.index] if type(value) is Slot else value)


def copied(value: object) -> object:
    """Return a copy of one value that shares nothing with it."""
    if isinstance(value, Tensor):
        return value.detach().clone()
    return value if isinstance(value, int | float | str | None) else copy.deepcopy(value)


def _like(original: Any, items: Any) -> Any:
    """Return a dict or a list of ``items`` as a container of the same class as ``original``."""
    if type(original) is type(items):
        return items
    if isinstance(original, dict):
        result = copy.copy(original)
        result.update(items)
        return result
    return type(original)(*items) if hasattr(original, "_fields") else type(original)(items)


def _name(cls: type) -> str:
    return f"{cls.__module__}.{cls.__qualname__}"


_subclasses: dict[str, type[Tensor]] = {}


def _subclass(name: str) -> type[Tensor] | None:
    """Return the subclass of Tensor with that name, if it has been imported."""
    if name not in _subclasses:
        waiting = collections.deque([Tensor])
        while waiting:
            cls = waiting.popleft()
            waiting.extend(cls.__subclasses__())
            if _name(cls) == name:
                _subclasses[name] = cls
    return _subclasses.get(name)
