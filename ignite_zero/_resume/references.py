"""Finding what a trainer uses and ``to_save`` need not list, such as a ``GradScaler`` or DDP's wrapper.

References are followed from the trainer. MONAI keeps its scaler in an attribute, Ignite's ``create_supervised_trainer``
in a closure, and a hand-written step often in a global variable.
"""

import collections
import contextlib
import logging
import types
import weakref
from collections.abc import Iterator
from typing import Any, TypeVar

import numpy
from ignite.engine import Engine
from ignite.handlers import Checkpoint
from torch import Tensor
from torch.optim import Optimizer
from torch.utils.data import DataLoader, Dataset

from ignite_zero import _ignite
from ignite_zero._engine.extension import Extension
from ignite_zero._resume.data_objects import children_of
from ignite_zero._tree import StateDict, find

T = TypeVar("T")
_MOST_OBJECTS = 5000
_VALUES = (str, bytes, int, float, type(None), Tensor, numpy.ndarray, type, types.ModuleType)
_NOT_SEARCHED = (*_VALUES, logging.Logger, Optimizer, Dataset, DataLoader, Engine, Extension, Checkpoint)


def used_by_trainers(objects: StateDict, cls: type[T]) -> Iterator[T]:
    """Yield each instance of ``cls`` that the trainers among ``objects`` refer to once, the nearest first."""
    waiting: collections.deque[Any] = collections.deque()
    for trainer in find(objects, Engine).values():
        waiting.extend([_ignite.process_function.get(trainer), *vars(trainer).values()])
    seen: dict[int, object] = {}  # It holds the objects, so that no id is used again.
    while waiting and len(seen) < _MOST_OBJECTS:
        obj = waiting.popleft()
        if id(obj) in seen or issubclass(type(obj), _NOT_SEARCHED):
            continue
        seen[id(obj)] = obj
        if issubclass(type(obj), cls):
            yield obj
        elif type(obj) not in weakref.ProxyTypes:  # A proxy raises if its object has gone.
            waiting.extend(_referents_of(obj))


def _referents_of(obj: object) -> list[object]:
    """Return what an object holds, and what the code of a function or of a callable object names."""
    if isinstance(obj, types.FunctionType):
        return _variables_of(obj)
    if isinstance(obj, types.MethodType):
        return [obj.__self__, obj.__func__]
    referents = list(children_of(obj).values())
    if callable(obj):
        referents.append(type(obj).__call__)
    return referents


def _variables_of(function: types.FunctionType) -> list[object]:
    """Return the values of a function's closure, of its defaults, and of the global variables that it uses."""
    values: list[object] = [function.__defaults__, function.__kwdefaults__]
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # The variable has no value yet.
            values.append(cell.cell_contents)
    return values + [function.__globals__.get(name) for name in _names_in(function.__code__)]


def _names_in(code: types.CodeType) -> Iterator[str]:
    """Yield the names that some code looks up, also in the functions that it defines."""
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names_in(constant)
