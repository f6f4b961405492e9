"""A copy of the arguments of a call, from which the call can be made again."""

import contextlib
import copy
import enum
import types
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ignite_zero import _torch
from ignite_zero._model.recompute.contents import NUMPY_GENERATORS
from ignite_zero._torch import Args, Kwargs

_DEEPEST = 8  # levels of containers and objects. The tensors of transformers' key-value cache are on the sixth.
_IMMUTABLE = {int, float, bool, str, bytes, types.NoneType, torch.dtype, torch.device, torch.Size}


class Arguments:
    """Containers and objects are copied as they were before the call, and tensors are shared.

    So a key-value cache that the call has extended is seen again without the new entries, and is extended only once.

    Args:
        hooks: the saved-tensor hooks around the call, which store its tensors, for example on the host.

    Attributes:
        storages: the storages of the tensors.
    """

    def __init__(self, args: Args, kwargs: Kwargs, hooks: _torch.SavedHooks | None) -> None:
        self._tensors: list[_StoredTensor] = []
        self.storages: set[int] = set()

        def store(tensor: Tensor) -> _StoredTensor:
            self._tensors.append(_StoredTensor(tensor, hooks))
            self.storages.add(_torch.storage_id(tensor))
            return self._tensors[-1]

        self._stored = _Copier(Tensor, store).copy((args, kwargs))

    def have_changed(self) -> bool:
        """Return whether one of the tensors has been changed in place since the call began."""
        return any(map(_StoredTensor.has_changed, self._tensors))

    def load(self) -> tuple[Args, Kwargs]:
        """Return new arguments, whose tensors are cut off from the graph."""
        return _Copier(_StoredTensor, _StoredTensor.load).copy(self._stored)


class _StoredTensor:
    def __init__(self, tensor: Tensor, hooks: _torch.SavedHooks | None) -> None:
        self._requires_grad = tensor.requires_grad
        self._hooks = hooks
        self._packed = hooks[0](tensor) if hooks else tensor.detach()
        self._watch = _torch.version_watch(tensor) if hooks else self._packed
        self._version = _torch.version(tensor)

    def has_changed(self) -> bool:
        return _torch.version(self._watch) != self._version

    def load(self) -> Tensor:
        tensor = self._hooks[1](self._packed) if self._hooks else self._packed
        return tensor.detach().requires_grad_(self._requires_grad)


class _Copier:
    """Copies a nested structure, and replaces the instances of ``leaf_class`` in it with what ``change`` returns.

    An object that occurs twice is copied once. ``nn.MultiheadAttention``, for one, tests ``query is key``.
    """

    def __init__(self, leaf_class: type, change: Callable[[Any], object]) -> None:
        self._leaf_class = leaf_class
        self._change = change
        self._copies: dict[int, object] = {}

    def copy(self, value: Any, depth: int = _DEEPEST) -> Any:
        if type(value) in _IMMUTABLE:
            return value
        if id(value) not in self._copies:
            self._copies[id(value)] = value  # for an object that contains itself
            self._copies[id(value)] = self._new_copy(value, depth)
        return self._copies[id(value)]

    def _new_copy(self, value: Any, depth: int) -> Any:
        if isinstance(value, self._leaf_class):
            return self._change(value)
        if isinstance(value, torch.Generator):
            return value.clone_state()
        if isinstance(value, NUMPY_GENERATORS):
            return copy.deepcopy(value)
        if depth == 0:
            return value
        if isinstance(value, tuple):
            items = [self.copy(item, depth - 1) for item in value]
            is_named = hasattr(value, "_fields")
            return type(value)(*items) if is_named else type(value)(items)

        twin = _shallow_copy(value)
        if twin is value:
            return value
        if isinstance(value, list):
            twin[:] = [self.copy(item, depth - 1) for item in value]
        elif isinstance(value, dict):
            for key, item in value.items():
                twin[key] = self.copy(item, depth - 1)
        else:
            vars(twin).update({name: self.copy(item, depth - 1) for name, item in vars(value).items()})
        return twin


def _shallow_copy(value: Any) -> Any:
    """Return a copy of a container or of an object that holds data. Anything else is returned as it is."""
    if isinstance(value, list | dict):
        return copy.copy(value)
    if hasattr(value, "__dict__") and not (callable(value) or isinstance(value, enum.Enum | types.ModuleType)):
        with contextlib.suppress(TypeError):  # a lock or a process group cannot be copied
            return copy.copy(value)
    return value
