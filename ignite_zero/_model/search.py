"""Finding the tensors and autograd nodes that user code has left behind."""

import dataclasses
import gc
import types
from collections.abc import Container, Iterator, Mapping

from torch import Tensor, nn
from torch.autograd.graph import Node
from torch.utils.weak import WeakIdKeyDictionary

from ignite_zero import _torch
from ignite_zero._sharding.stored import parts_of

_memory_of = WeakIdKeyDictionary()
_WITHOUT_TENSORS = (int, float, str, types.NoneType, nn.Module, type)  # a module's own are searched separately


def tensors_in(value: object, depth: int = 4) -> Iterator[Tensor]:
    """Those in nested containers and attributes."""
    if isinstance(value, Tensor):
        yield value
        yield from parts_of(value).values()
    elif depth and not isinstance(value, _WITHOUT_TENSORS) and not (type(value) is dict and not value):
        inside = value.values() if isinstance(value, Mapping) else value if isinstance(value, list | tuple) else None
        if inside is None and dataclasses.is_dataclass(value):
            inside = [getattr(value, field.name, None) for field in dataclasses.fields(value)]
        for each in list(getattr(value, "__dict__", {}).values() if inside is None else inside):
            yield from tensors_in(each, depth - 1)


def tensors_over(storages: Container[int]) -> list[Tensor]:
    """Every tensor object of the process that is over one of those. This takes a tenth of a second."""
    gc.unfreeze()  # After a script's gc.freeze(), the older objects would not be listed.
    own = set(map(id, _memory_of.values()))
    tensors = (each for each in gc.get_objects() if issubclass(type(each), Tensor))
    return [each for each in tensors if _torch.storage_id(each) in storages and id(each) not in own]


def keep_for_numpy(tensor: Tensor) -> Tensor:
    """Before a tensor that was found is pointed elsewhere: it may be all that keeps a NumPy array's memory alive."""
    if tensor.is_cpu and not tensor.untyped_storage().resizable():  # as after ``numpy()``
        _memory_of[tensor] = tensor.data
    return tensor


def nodes_behind(output: object, first: int) -> set[Node]:
    """The nodes of its graph that were made since ``_torch.next_node_number()`` was ``first``."""
    found: set[Node] = set()
    numbers = range(first, _torch.next_node_number())  # each thread counts its own
    waiting = [tensor.grad_fn for tensor in tensors_in(output)]
    while waiting:
        node = waiting.pop()
        if node is not None and node not in found and _torch.node_number(node) in numbers:
            found.add(node)
            waiting += (earlier for earlier, _ in node.next_functions)
    return found
