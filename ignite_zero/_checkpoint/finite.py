"""Finding the NaN or infinity that would make a checkpoint useless, before it replaces a good one."""

import math
from collections.abc import Collection, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from ignite_zero._sharding.shards import LocalShard
from ignite_zero._tree import Keys, StateDict, leaves

_STATISTICS = ("running_mean", "running_var")


def in_module(module: nn.Module, state: StateDict, meant: Collection[str]) -> Iterator[Keys]:
    """Trainable weights and running statistics that are not finite, and other buffers with NaN.

    Masks hold infinity, and so do observers that have seen nothing yet. ``meant`` are the buffers that may hold NaN.
    """
    trains = {name: each.requires_grad for name, each in module.named_parameters(remove_duplicate=False)}
    buffers = dict(module.named_buffers(remove_duplicate=False))
    for name, value in state.items():
        if trains.get(name, isinstance(value, LocalShard) or name.endswith(_STATISTICS)):
            bad = not _is_finite(value)
        else:
            bad = name in buffers and name not in meant and _has_nan(value)
        if bad:
            yield (name,)


def nan_buffers(module: nn.Module) -> set[str]:
    return {name for name, each in module.named_buffers(remove_duplicate=False) if _has_nan(each)}


def in_optimizer(states: object) -> Iterator[Keys]:
    """The state of each parameter, by its number. A lone number, such as a lowest loss so far, may be infinite."""
    for keys, leaf in leaves(states):
        if (isinstance(leaf, LocalShard) or (isinstance(leaf, Tensor) and leaf.dim())) and not _is_finite(leaf):
            yield ("state", *keys)


def _floats(value: Any) -> Tensor | None:
    if isinstance(value, LocalShard):
        value = value.read() if value.start < value.stop and value.dtype.is_floating_point else None
    if type(value) not in (Tensor, nn.Parameter) or value.is_meta or value.layout != torch.strided:
        return None
    return value.detach() if value.is_floating_point() and value.itemsize > 1 and value.numel() else None


def _is_finite(value: Any) -> bool:
    # A sum is the quickest pass, but it can also overflow.
    values = _floats(value)
    return values is None or math.isfinite(values.sum()) or all(map(math.isfinite, torch.aminmax(values)))


def _has_nan(value: Any) -> bool:
    return (values := _floats(value)) is not None and math.isnan(values.max())
