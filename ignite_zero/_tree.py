"""Nested state. Unlike torch's pytree, a copy keeps the ``_metadata`` that a module's state dict carries."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Mapping
from typing import Any

Keys = tuple[Any, ...]


@functools.lru_cache(maxsize=128)
def _nests(kind: type) -> bool:
    return issubclass(kind, list | tuple | Mapping)


def leaves(tree: Any, keys: Keys = ()) -> list[tuple[Keys, Any]]:
    """Everything that is not a container, with the keys that lead to it."""
    if not _nests(type(tree)):  # type: ignore[arg-type]
        return [(keys, tree)]
    items = enumerate(tree) if isinstance(tree, (list, tuple)) else tree.items()
    return [found for key, value in items for found in leaves(value, (*keys, key))]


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
