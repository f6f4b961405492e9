"""What the lists, dicts and other objects in a block's attributes held before a call.

The objects themselves are never wound back, since other code and other threads may use them. A second call gets an
object itself if it still has the recorded contents, and otherwise a copy that has them.
"""

import collections
import copy
import enum
import functools
import itertools
import operator
import random
import types
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ignite_zero import _torch

NUMPY_GENERATORS = (np.random.Generator, np.random.RandomState)
GENERATORS = (torch.Generator, random.Random, *NUMPY_GENERATORS)
_DEEPEST = 3  # levels of containers and objects. ``self.state.scales[0]`` has two.
_SMALL_ARRAY = 1 << 16  # elements. A larger array is taken for a constant.
_MOST_ITEMS = 4096  # A longer container is taken to hold data, such as samples or a vocabulary.
_WITHOUT_KEYS = (list, tuple, set, collections.deque)
# Other threads act on the objects of these packages. A copy of a ``threading.Event``, for one, would never be set.
_SHARED_WITH_THREADS = {"asyncio", "concurrent", "logging", "multiprocessing", "queue", "threading"}
_CODE = (type, types.ModuleType, types.FunctionType, functools.partial, nn.Module, _torch.CallWrapper)
_values_of = operator.methodcaller("values")


def _is_recorded(cls: type) -> bool:
    """Return whether ``NestedState`` has anything to note of an instance of ``cls``."""
    if cls in (Tensor, np.ndarray) or issubclass(cls, GENERATORS):
        return True
    if issubclass(cls, tuple):
        return cls is tuple or hasattr(cls, "_make")  # other kinds of tuple cannot be built from their items
    if issubclass(cls, (dict, *_WITHOUT_KEYS)):
        return True
    if issubclass(cls, (Tensor, np.ndarray, enum.Enum, *_CODE)):
        return False
    if str(cls.__module__).partition(".")[0] in _SHARED_WITH_THREADS:
        return False
    return cls.__dictoffset__ != 0 and not hasattr(cls, "__del__")  # dropping a copy might close a shared file


# Each call of a block asks this of every attribute.
is_recorded: Callable[[type], bool] = functools.lru_cache(maxsize=1024)(_is_recorded)


class NestedState:
    """The contents of some values at one time. Most never change, so later calls of a block can share the record.

    An object that occurs twice is recorded once, so that modules which share it still do in a second call.

    Attributes:
        tensors: the tensors in the values. They are not copied.
        generators: the generators of random numbers in the values. They are not copied either.
    """

    def __init__(self, values: list[Any]) -> None:
        self.tensors: list[Tensor] = []
        self.generators: list[Any] = []
        self._tables: list[Any] = []  # each container, and the ``__dict__`` of each other object
        self._dicts: list[dict[Any, Any]] = []  # those among the tables
        self._too_long: list[Any] = []  # the tables that are not recorded, for as long as they keep their lengths
        self._arrays: list[np.ndarray] = []
        self._has_graphs = False
        self._by_id: dict[int, object] = {}
        self._records = [self._record(value, _DEEPEST) for value in values]
        self._by_id.clear()
        self._values: list[Any] | None = values  # ``None`` once any of them is known to differ from its record
        self._items, self._summary = self._look()
        if self._has_graphs:
            self._let_go()

    def is_of(self, values: list[Any]) -> bool:
        """Return whether ``values`` are the recorded objects, and no change of them has been found so far."""
        return self._values is not None and _are_identical(values, self._values)

    def describes(self, values: list[Any]) -> bool:
        """Return whether ``values`` are the recorded objects, and have the recorded contents."""
        if not self.is_of(values):
            return False
        items, summary = self._look()
        return _are_identical(items, self._items) and summary == self._summary

    def recorded(self) -> list[Any]:
        """Return the values as they were, with a copy in the place of each object that has changed."""
        if self._values is not None and self.describes(self._values):
            return self._values
        self._let_go()
        return list(map(_as_recorded, self._records))

    def _look(self) -> tuple[list[Any], list[int | bytes]]:
        """Return the tables' keys and items, and their lengths and the arrays' bytes. This runs no Python loop."""
        items = list(itertools.chain(*self._tables, *map(_values_of, self._dicts)))
        lengths = map(len, self._tables + self._too_long)
        return items, [*lengths, *map(np.ndarray.tobytes, self._arrays)]

    def _let_go(self) -> None:
        self._values = None
        self._tables = []
        self._dicts = []
        self._too_long = []
        self._items = []

    def _record(self, value: Any, depth: int) -> Any:
        """Return the ``_Contents`` of a container or an object, a tensor without its graph, or else ``value``."""
        if not is_recorded(type(value)):
            return value
        if id(value) not in self._by_id:
            self._by_id[id(value)] = value  # for an object that contains itself
            self._by_id[id(value)] = self._new_record(value, depth)
        return self._by_id[id(value)]

    def _new_record(self, value: Any, depth: int) -> Any:
        if isinstance(value, Tensor):
            if value.grad_fn is not None:
                # The graph of an earlier call holds that call's record, which would hold the graph before it.
                value = value.detach().requires_grad_()
                self._has_graphs = True
            self.tensors.append(value)
        elif isinstance(value, GENERATORS):
            self.generators.append(value)
        elif isinstance(value, np.ndarray):
            if value.size <= _SMALL_ARRAY:
                self._arrays.append(value)
                return _ArrayValues(value)
        elif depth:
            return self._record_contents(value, depth)
        return value

    def _record_contents(self, holder: Any, depth: int) -> Any:
        table = _table_of(holder)
        if len(table) > _MOST_ITEMS:
            self._too_long.append(table)
            return holder
        self._tables.append(table)
        if isinstance(table, dict):
            self._dicts.append(table)
        keys, items = _keys_and_items(holder)
        if any(map(is_recorded, set(map(type, items)))):
            items = [self._record(item, depth - 1) for item in items]
        return _Contents(holder, keys, items)


class _Contents:
    """The recorded items of one container, or the recorded attributes of one object."""

    def __init__(self, holder: Any, keys: list[Any], records: list[Any]) -> None:
        self._holder = holder
        self._keys = keys
        self._records = records

    def recorded(self) -> Any:
        """Return the holder as it was. If it has changed, a copy takes its place, in this record too."""
        items = list(map(_as_recorded, self._records))
        keys_now, items_now = _keys_and_items(self._holder)
        if not (_are_identical(keys_now, self._keys) and _are_identical(items_now, items)):
            self._holder = _copy_with(self._holder, self._keys, items)
        return self._holder


class _ArrayValues:
    """The recorded values of a NumPy array."""

    def __init__(self, array: np.ndarray) -> None:
        self._array = array
        self._values = array.copy()

    def recorded(self) -> np.ndarray:
        if self._array.tobytes() != self._values.tobytes():
            self._array = self._values.copy()
        return self._array


def _as_recorded(record: Any) -> Any:
    return record.recorded() if type(record) in (_Contents, _ArrayValues) else record


def _table_of(holder: Any) -> Any:
    return holder if isinstance(holder, (dict, *_WITHOUT_KEYS)) else vars(holder)


def _keys_and_items(holder: Any) -> tuple[list[Any], list[Any]]:
    """Return the keys and the items of a container, or the names and the values of an object's attributes."""
    if isinstance(holder, _WITHOUT_KEYS):
        return [], list(holder)
    table = dict(_table_of(holder))
    return list(table), list(table.values())


def _are_identical(first: list[Any], second: list[Any]) -> bool:
    return len(first) == len(second) and all(map(operator.is_, first, second))


def _copy_with(holder: Any, keys: list[Any], items: list[Any]) -> Any:
    """Return a copy of ``holder`` with other contents, or ``holder`` itself if it cannot be copied."""
    if isinstance(holder, tuple):
        return getattr(holder, "_make", tuple)(items)
    try:
        twin = copy.copy(holder)
    except Exception:  # a class may refuse to be copied with any error
        return holder
    table = _table_of(twin)
    if table is _table_of(holder):  # a singleton is its own copy
        return holder
    table.clear()
    if isinstance(table, dict):
        for key, item in zip(keys, items):
            table[key] = item
    elif isinstance(table, set):
        table.update(items)
    else:
        table.extend(items)
    return twin
