"""An optimizer's ``state`` that is filled only if a method uses it.

A method such as ``get_lr()`` may be called on one rank alone. One that uses the parameters' state needs all ranks.
"""

import collections
from collections.abc import Callable

from torch import Tensor

_METHODS_WITH_KEY = ("__getitem__", "__setitem__", "__delitem__", "__contains__", "get", "pop", "setdefault")
_METHODS_ON_ALL = ("__iter__", "__len__", "keys", "values", "items", "clear", "copy", "update", "popitem")


class WatchedState(collections.defaultdict):
    """An optimizer's ``state`` that calls ``on_use`` before any use of a parameter's state."""

    def __init__(self, on_use: Callable[[], None]) -> None:
        super().__init__(dict)
        self.on_use = on_use


def _watched(name: str) -> Callable[..., object]:
    """Return a method of ``defaultdict`` that first reports its use, unless it is given a key that is no parameter."""

    def method(self: WatchedState, *args: object, **kwargs: object) -> object:
        if name in _METHODS_ON_ALL or isinstance(args[0], Tensor):
            self.on_use()
        return getattr(collections.defaultdict, name)(self, *args, **kwargs)

    return method


for _name in _METHODS_WITH_KEY + _METHODS_ON_ALL:
    setattr(WatchedState, _name, _watched(_name))
