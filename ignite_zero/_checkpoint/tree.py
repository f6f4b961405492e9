"""Nested state. Unlike torch's pytree, a copy keeps the ``_metadata`` that a module's state dict carries."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from ignite_zero._model.parts import Stored

Keys = tuple[Any, ...]


def leaves(tree: Any, keys: Keys = ()) -> Iterator[tuple[Keys, Any]]:
    """Everything that is not a container, with the keys that lead to it."""
    if isinstance(tree, Mapping | list | tuple):
        for key, value in tree.items() if isinstance(tree, Mapping) else enumerate(tree):
            yield from leaves(value, (*keys, key))
    else:
        yield keys, tree


def rebuild(tree: Any, change: Callable[[Keys, Any], Any], keys: Keys = ()) -> Any:
    """A copy of the containers, with ``change(keys, leaf)`` in place of each leaf."""
    if isinstance(tree, Mapping):
        result = copy.copy(tree) if isinstance(tree, dict) else {}
        for key, value in tree.items():
            result[key] = rebuild(value, change, (*keys, key))
        return result
    if isinstance(tree, list | tuple):
        items = [rebuild(value, change, (*keys, index)) for index, value in enumerate(tree)]
        return type(tree)(*items) if hasattr(tree, "_fields") else type(tree)(items)
    return change(keys, tree)


def read_whole(tree: Any) -> Any:
    """The tree with real tensors in place of those that are still in a file."""
    return rebuild(tree, lambda _, leaf: leaf.whole() if isinstance(leaf, Stored) else leaf)


def dotted(keys: Keys) -> str:
    return ".".join(map(str, keys))
