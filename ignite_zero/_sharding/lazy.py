"""The two forms in which state is saved and loaded without being gathered: ``LocalShard`` and ``FileTensor``."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Iterable, Mapping
from typing import TypeVar

import torch
from torch import Tensor

from ignite_zero import _torch, _tree
from ignite_zero._torch import Args, Kwargs, Result

T = TypeVar("T")


@dataclasses.dataclass(frozen=True, eq=False)
class LocalShard:
    """This rank's share of a tensor: elements ``start:stop`` of ``tensor.permute(order).flatten()``.

    Over all ranks the shares cover the tensor exactly once. Many are empty.

    Args:
        order: the dimensions from outermost to innermost in memory; ascending for a contiguous tensor.
        read: returns the share, flat and on the CPU. It may be live memory that the next step changes.
    """

    shape: torch.Size
    dtype: torch.dtype
    order: tuple[int, ...]
    start: int
    stop: int
    read: Callable[[], Tensor]


class FileTensor(Tensor):
    """A CPU tensor whose values are still in a file. Sharded objects read their own range of it and no more.

    Args:
        read: returns elements ``start:stop`` of the tensor, flattened in the ordinary order.
    """

    __torch_function__ = _torch.NO_TORCH_FUNCTION  # type: ignore[assignment]
    read: Callable[[int, int], Tensor]

    def __new__(cls, shape: tuple[int, ...], dtype: torch.dtype, read: Callable[[int, int], Tensor]) -> FileTensor:
        stored = _torch.without_storage(cls, shape, None, 0, dtype, torch.device("cpu"))
        stored.read = read
        return stored

    def whole(self) -> Tensor:
        return self.read(0, math.prod(self.shape)).view(self.shape)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"FileTensor(shape={tuple(self.shape)}, dtype={self.dtype})"

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: _torch.Operator, types: object, args: Args = (), kwargs: Kwargs | None = None
    ) -> Result:
        args, kwargs = _torch.tree_map_only(FileTensor, FileTensor.whole, (args, kwargs or {}))
        return func(*args, **kwargs)


def read_whole(tree: T) -> T:
    """Return the tree with real tensors in place of the tensors that are still in a file."""
    return _tree.rebuild(tree, lambda _, leaf: leaf.whole() if isinstance(leaf, FileTensor) else leaf)


def shards_in(tree: object) -> list[LocalShard]:
    """Return the shards in a tree, each once and in order."""
    return list(dict.fromkeys(leaf for _, leaf in _tree.leaves(tree) if isinstance(leaf, LocalShard)))


def with_wholes(tree: T, wholes: Mapping[LocalShard, Tensor]) -> T:
    """Return the tree with whole tensors in place of its shards."""
    return _tree.rebuild(tree, lambda _, leaf: wholes[leaf] if isinstance(leaf, LocalShard) else leaf)


def whole_bytes(shards: Iterable[LocalShard]) -> int:
    return sum(math.prod(shard.shape) * shard.dtype.itemsize for shard in shards)
