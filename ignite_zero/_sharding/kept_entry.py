"""Entries of a state dict that the user keeps while the model trains.

Note [A kept state dict is a copy]: in plain PyTorch an entry goes on showing its weight. A sharded model's entry is a
copy, and programs rely on that when they keep the best weights, to load, save or compare them later. A moving average
that reads one state dict after every step relies on the opposite, and would get the same old values each time. So it
raises to add or scale an out-of-date entry after more than one step. Every other use gets the copy.
"""

from __future__ import annotations

import copy
import weakref
from collections.abc import Callable, Collection
from typing import Any, SupportsIndex, TypeVar

import torch
from torch import Tensor, nn

from ignite_zero import _torch
from ignite_zero._torch import Args, Kwargs

T = TypeVar("T")
_CALLBACK = "_zero_on_average"  # the attribute of a ``KeptEntry`` that holds a ``WeakMethod``

# The names of torch's functions. A moving average is made of the first two kinds.
_AVERAGING = {"add", "mul", "lerp", "__add__", "__radd__", "__mul__", "__rmul__"}
_AVERAGING_IN_PLACE = {"add_", "sub_", "lerp_", "__iadd__", "__isub__"}
# The result of these stands for the entry, as in ``mean.lerp_(entry.to(device), 0.1)`` or ``0.1 * (entry - mean)``.
_PASSING_ON = {"data", "detach", "to", "cuda", "sub", "__sub__", "__rsub__"}


class KeptEntry(Tensor):
    """An ordinary tensor that reports when it goes into an average. Its copies and pickles are plain tensors."""

    @classmethod
    @torch.compiler.disable
    def __torch_function__(  # type: ignore[override]
        cls, func: _torch.Hook, types: Collection[type], args: Args = (), kwargs: Kwargs | None = None
    ) -> Any:
        kwargs = kwargs or {}
        name = _name_of(func)
        if name in _AVERAGING or name in _AVERAGING_IN_PLACE:
            for entry in _entries_in(args if name in _AVERAGING else args[1:], kwargs):
                on_average = vars(entry)[_CALLBACK]()
                if on_average is not None:
                    on_average()
        if not set(types) <= {KeptEntry, Tensor}:  # another subclass must see the call too
            args, kwargs = _torch.tree_map_only(KeptEntry, as_plain, (args, kwargs))
            return func(*args, **kwargs)
        with _torch.without_subclass_functions():
            result = func(*args, **kwargs)
            only_lends_dtype = name == "to" and not isinstance(args[0], KeptEntry)  # as in ``other.to(entry)``
            if name in _PASSING_ON and not only_lends_dtype and type(result) is Tensor and not result.requires_grad:
                entry = _entries_in(args, kwargs)[0]
                if result.dtype == entry.dtype:  # a cast is a copy in plain PyTorch too
                    vars(result)[_CALLBACK] = vars(entry)[_CALLBACK]
                    result.__class__ = KeptEntry
        return result

    def __setattr__(self, name: str, value: Any) -> None:
        if name == _torch.PARAMETER_FLAG:  # ``nn.Parameter(entry)`` is about to return this tensor
            del vars(self)[_CALLBACK]
            self.__class__ = nn.Parameter  # type: ignore[assignment]
        else:
            super().__setattr__(name, value)

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(as_plain(self))

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return copy.deepcopy(as_plain(self), memo)

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        return as_plain(self).__reduce_ex__(protocol)


def report_averages(entry: Tensor, on_average: Callable[[], None]) -> None:
    """Have the method ``on_average`` called before ``entry`` is added or scaled, for as long as its object lives."""
    if type(entry) is Tensor:
        vars(entry)[_CALLBACK] = weakref.WeakMethod(on_average)
        entry.__class__ = KeptEntry


def as_plain(value: T) -> T | Tensor:
    """Return a plain tensor over the memory of a ``KeptEntry``. Any other value is returned as it is."""
    if not isinstance(value, KeptEntry):
        return value
    with _torch.without_subclass_functions():
        return value.detach().requires_grad_(value.requires_grad)


def _name_of(func: Any) -> str:
    """Return the name of a function, of its form for one tensor if it takes lists, or of the property that it gets."""
    name = getattr(func, "__name__", "")
    if name == "__get__":
        return getattr(func.__self__, "__name__", "")
    return name.removeprefix("_foreach_")


def _entries_in(args: Args, kwargs: Kwargs) -> list[KeptEntry]:
    return [leaf for leaf in _torch.tree_leaves((args, kwargs)) if isinstance(leaf, KeptEntry)]
