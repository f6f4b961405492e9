"""Walking nested dicts, lists and tuples. Unlike in torch's pytree, a copy keeps a state dict's ``_metadata``."""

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
def _is_container(kind: type) -> bool:
    return issubclass(kind, list | tuple | Mapping)


def leaves(tree: Any, keys: Keys = ()) -> list[tuple[Keys, Any]]:
    """Return everything in ``tree`` that is not a container, each with the keys that lead to it."""
    if not _is_container(type(tree)):  # type: ignore[arg-type]
        return [(keys, tree)]
    items = enumerate(tree) if isinstance(tree, (list, tuple)) else tree.items()
    found = []
    for key, value in items:
        found += leaves(value, (*keys, key))
    return found


def find(tree: object, kind: type[T]) -> dict[str, T]:
    """Return the leaves of one type, by their dotted names."""
    return {dotted(keys): leaf for keys, leaf in leaves(tree) if isinstance(leaf, kind)}


def without(tree: Any, unwanted: Callable[[object], bool]) -> Any:
    """Return nested dicts without their unwanted values. A dict that has none is returned itself, not a copy."""
    if type(tree) not in (dict, OrderedDict) or not any(unwanted(leaf) for _, leaf in leaves(tree)):
        return tree
    return type(tree)((key, without(value, unwanted)) for key, value in tree.items() if not unwanted(value))


def rebuild(tree: Any, change: Callable[[Keys, Any], Any], keys: Keys = ()) -> Any:
    """Return a copy of the containers, with ``change(keys, leaf)`` in place of each leaf."""
    if not _is_container(type(tree)):  # type: ignore[arg-type]
        return change(keys, tree)
    if isinstance(tree, (list, tuple)):
        items = [rebuild(value, change, (*keys, index)) for index, value in enumerate(tree)]
        is_named_tuple = hasattr(tree, "_fields")
        return type(tree)(*items) if is_named_tuple else type(tree)(items)
    result = copy.copy(tree) if isinstance(tree, dict) else {}
    for key, value in tree.items():
        result[key] = rebuild(value, change, (*keys, key))
    return result


def copy_containers(tree: Any) -> Any:
    """Return a copy of the containers, with the same leaves."""
    return rebuild(tree, lambda _, leaf: leaf)


def dotted(keys: Keys) -> str:
    """Return the name of a leaf, such as ``optimizer.state.0.exp_avg``."""
    return ".".join(map(str, keys))
