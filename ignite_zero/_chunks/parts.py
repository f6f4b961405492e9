"""Tensors that are not all here: the two forms in which state leaves and enters a rank without being gathered."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ignite_zero import _torch


@dataclasses.dataclass(frozen=True, eq=False)
class Part:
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


class Stored(Tensor):
    """A CPU tensor whose values are still in a file. Sharded objects read their own range of it and no more.

    Args:
        read: returns elements ``start:stop`` of the tensor, flattened in the ordinary order.
    """

    __torch_function__ = _torch.NO_TORCH_FUNCTION  # type: ignore[assignment]
    read: Callable[[int, int], Tensor]

    def __new__(cls, shape: tuple[int, ...], dtype: torch.dtype, read: Callable[[int, int], Tensor]) -> Stored:
        stored = _torch.hollow(cls, shape, None, 0, dtype, torch.device("cpu"))
        stored.read = read
        return stored

    def whole(self) -> Tensor:
        return self.read(0, math.prod(self.shape)).view(self.shape)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Stored(shape={tuple(self.shape)}, dtype={self.dtype})"

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        args, kwargs = _torch.tree_map_only(Stored, Stored.whole, (args, kwargs or {}))
        return func(*args, **kwargs)
