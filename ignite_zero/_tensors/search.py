"""Finding the tensors and autograd nodes that user code has left behind."""

import dataclasses
import gc
import inspect
import itertools
import sys
import types
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
from torch import Tensor, nn
from torch.autograd.graph import Node
from torch.utils.weak import WeakIdKeyDictionary

from ignite_zero import _torch
from ignite_zero._sharding.stored import parts_of

_memory_of = WeakIdKeyDictionary()  # by tensor, the memory that ``keep_for_numpy`` keeps alive
_FROZEN_BY_PYTHON = 1000  # Python 3.12 starts with a few hundred frozen objects of its own
_WITHOUT_TENSORS = (int, float, str, types.NoneType, nn.Module, type)  # a module's own are searched separately


def tensors_in(value: object, depth: int = 4) -> Iterator[Tensor]:
    """Yield the tensors in nested containers and attributes, down to ``depth`` levels."""
    if isinstance(value, Tensor):
        yield value
        yield from parts_of(value).values()
        return
    if not depth or isinstance(value, _WITHOUT_TENSORS) or (type(value) is dict and not value):
        return
    if isinstance(value, Mapping):
        items = list(value.values())
    elif isinstance(value, list | tuple):
        items = list(value)
    elif dataclasses.is_dataclass(value):
        items = [getattr(value, field.name, None) for field in dataclasses.fields(value)]
    else:
        items = list(getattr(value, "__dict__", {}).values())
    for item in items:
        yield from tensors_in(item, depth - 1)


def tensors_over(storages: Collection[int]) -> list[Tensor]:
    """Return every tensor object that uses a storage with one of these ids. This is slow: it scans the whole heap."""
    tensors = _among(gc.get_objects(), storages)
    if gc.get_freeze_count() > _FROZEN_BY_PYTHON and not _are_all_users(tensors, storages):
        tensors = _among(_with_frozen(gc.get_objects()), storages)
    own = set(map(id, _memory_of.values()))
    return [tensor for tensor in tensors if id(tensor) not in own]


def _among(objects: list[object], storages: Collection[int]) -> list[Tensor]:
    tensors: list[Any] = [found for found in objects if issubclass(type(found), Tensor)]
    return [tensor for tensor in tensors if _torch.storage_id(tensor) in storages]


def _are_all_users(tensors: list[Tensor], storages: Collection[int]) -> bool:
    """Return whether ``tensors`` account for every user of the ``storages``, so that none has been missed."""
    counts = Counter(map(_torch.storage_id, tensors))
    unseen = (
        _torch.storage_users(tensor) >= _torch.SOLE_USER + counts[_torch.storage_id(tensor)] for tensor in tensors
    )
    return len(counts) == len(storages) and not any(unseen)


def _with_frozen(objects: list[object]) -> list[object]:
    """Return ``objects`` and those that ``gc.freeze()`` hides from ``gc.get_objects()``.

    They are found by following references, because ``gc.unfreeze()`` would undo the user's freeze.
    """
    found = dict(zip(map(id, objects), objects))
    newest = [*gc.get_referents(*objects), sys.modules, *_local_variables()]
    while newest:
        tracked = list(filter(gc.is_tracked, newest))
        by_id = dict(zip(map(id, tracked), tracked))
        unseen = {key: value for key, value in by_id.items() if key not in found}
        found.update(unseen)
        newest = gc.get_referents(*unseen.values())
    return list(found.values())


def _local_variables() -> list[object]:
    """Return the variables of every thread's running functions, to which no object refers."""
    values: list[object] = []
    frames: list[types.FrameType | None] = list(sys._current_frames().values())
    for frame in frames:
        while frame is not None:
            if frame.f_globals is not globals():
                variables = frame.f_locals
                values += list(variables.values())
                # Before Python 3.13, a function's ``f_locals`` is a copy, which would keep the values alive. It is also
                # what ``locals()`` returns, so the function may be holding it.
                is_copy = frame.f_code.co_flags & inspect.CO_OPTIMIZED and type(variables) is dict
                if is_copy and sys.getrefcount(variables) <= 3:  # the frame, ``variables`` and the argument
                    variables.clear()
            frame = frame.f_back
    frames.clear()  # this function's own frame is among them
    return values


def arrays_over(tensors: Iterable[Tensor]) -> list[tuple[np.ndarray, Tensor]]:
    """Return each NumPy array that was made from one of ``tensors``, with that tensor. This may scan the whole heap."""
    by_id = {id(tensor): tensor for tensor in tensors if _may_have_arrays(tensor)}
    if not by_id:
        return []
    objects = gc.get_objects()
    if gc.get_freeze_count() > _FROZEN_BY_PYTHON:
        objects = _with_frozen(objects)
    found = []
    # The collector tracks neither arrays, nor dicts and tuples that hold nothing else.
    untracked = list(itertools.filterfalse(gc.is_tracked, gc.get_referents(*objects) + _local_variables()))
    while untracked:
        for array in [value for value in untracked if issubclass(type(value), np.ndarray)]:
            base = array.base
            while isinstance(base, np.ndarray):
                base = base.base
            if id(base) in by_id:
                found.append((array, by_id[id(base)]))
        untracked = gc.get_referents(*[value for value in untracked if type(value) in (dict, tuple)])
    return found


def _may_have_arrays(tensor: Tensor) -> bool:
    return tensor.is_cpu and not tensor.untyped_storage().resizable()  # as after ``numpy()``


def keep_for_numpy(tensor: Tensor) -> Tensor:
    """Keep the memory of a tensor that is about to get other memory, if a NumPy array may use it. Return the tensor."""
    if _may_have_arrays(tensor):
        _memory_of[tensor] = tensor.data
    return tensor


def nodes_behind(output: object, first: int) -> set[Node]:
    """Return the nodes of the graph of ``output`` that were made since ``_torch.next_node_number()`` was ``first``."""
    found: set[Node] = set()
    numbers = range(first, _torch.next_node_number())  # each thread counts its own
    waiting = [tensor.grad_fn for tensor in tensors_in(output)]
    while waiting:
        node = waiting.pop()
        if node is not None and node not in found and _torch.node_number(node) in numbers:
            found.add(node)
            waiting += (earlier for earlier, _ in node.next_functions)
    return found
