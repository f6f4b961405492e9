"""Nested state. Unlike torch's pytree, a copy keeps the ``_metadata`` that a module's state dict carries."""

import copy
import functools
from collections import OrderedDict
from collections.abc import Callable, Hashable, Mapping
from typing import Any, Protocol, TypeVar

T = TypeVar("T")
Keys = tuple[Hashable, ...]
StateDict = Mapping[str, Any]


class Stateful(Protocol):
    """What a checkpoint can hold."""

    def state_dict(self) -> StateDict: ...

    def load_state_dict(self, state: Any, /) -> object: ...


@functools.lru_cache(maxsize=128)
def _nests(kind: type) -> bool:
    return issubclass(kind, list | tuple | Mapping)


def leaves(tree: Any, keys: Keys = ()) -> list[tuple[Keys, Any]]:
    """Everything that is not a container, with the keys that lead to it."""
    if not _nests(type(tree)):  # type: ignore[arg-type]
        return [(keys, tree)]
    items = enumerate(tree) if isinstance(tree, (list, tuple)) else tree.items()
    return [found for key, value in items for found in leaves(value, (*keys, key))]


def find(tree: object, kind: type[T]) -> dict[str, T]:
    """The leaves of one type, by dotted name."""
    return {dotted(keys): leaf for keys, leaf in leaves(tree) if isinstance(leaf, kind)}


def without(tree: Any, unwanted: Callable[[object], bool]) -> Any:
    """Nested dicts without their unwanted values. What has none is returned as it is."""
    if type(tree) not in (dict, OrderedDict) or not any(unwanted(leaf) for _, leaf in leaves(tree)):
        return tree
    return type(tree)((key, without(value, unwanted)) for key, value in tree.items() if not unwanted(value))


def rebuild(tree: Any, change: Callable[[Keys, Any], Any], keys: Keys = ()) -> Any:
    """A copy of the containers, with ``change(keys, leaf)`` in place of each leaf."""
    if not _nests(type(tree)):  # type: ignore[arg-type]
        return change(keys, tree)
    if isinstance(tree, (list, tuple)):
        items = [rebuild(value, change, (*keys, index)) for index, value in enumerate(tree)]
        return type(tree)(*items) if hasattr(tree, "_fields") else type(tree)(items)
    result = copy.copy(tree) if isinstance(tree, dict) else {}
    for key, value in tree.items():
        result[key] = rebuild(value, change, (*keys, key))
    return result


def dotted(keys: Keys) -> str:
    return ".".join(map(str, keys))
