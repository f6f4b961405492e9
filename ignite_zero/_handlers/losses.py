"""Finding the loss in a trainer's output, and the weight of that loss among the ranks."""

import copy
import dataclasses
import math
import numbers
from collections.abc import Mapping, MutableMapping
from typing import Any

from torch import Tensor

from ignite_zero import _torch
from ignite_zero._comm.group import RankGroup


def find_loss(output: Any) -> Any:
    """Return the output's ``"loss"`` key or attribute, or its first item, or else the output itself."""
    if isinstance(output, Mapping):
        return output.get("loss", output)
    if isinstance(output, list | tuple) and output and not hasattr(output, "loss"):
        return output[0]
    return getattr(output, "loss", output)


def check_loss(loss: object) -> None:
    """Raise unless ``loss`` is one number that can be backpropagated."""
    if not isinstance(loss, Tensor):
        raise TypeError(
            f"ZeroUpdate needs the loss as a tensor, and found {type(loss).__name__}. Return it from the process "
            "function without .item(): alone, as the first item or under the key 'loss'. Or pass output_transform."
        )
    if loss.numel() != 1:
        raise ValueError(
            f"ZeroUpdate needs one number as the loss, and found a tensor of shape {tuple(loss.shape)}. "
            "Reduce it, as with .mean(), or pass an output_transform that picks the loss."
        )
    if not loss.requires_grad:
        raise ValueError(
            "ZeroUpdate found a loss that needs no gradient. Return it without .detach(), compute it outside "
            "torch.no_grad(), and leave some parameter unfrozen."
        )


def share_weights(group: RankGroup, weight: object, iteration: int) -> list[float]:
    """Return every rank's result of ``loss_weight``, or raise on all ranks if one is no weight. Call it on each."""
    is_number = isinstance(weight, numbers.Real) or (isinstance(weight, Tensor) and weight.numel() == 1)
    mine: float | str = float(weight) if is_number else repr(weight)  # type: ignore[arg-type]
    weights = []
    for rank, shared in zip(group.ranks, group.share("loss_weight", mine)):
        if isinstance(shared, str) or not 0 <= shared < math.inf:
            raise ValueError(
                f"loss_weight returned {shared} on rank {rank}, at iteration {iteration}. Return one "
                "finite number of at least 0, such as the batch's number of counted tokens."
            )
        weights.append(shared)
    return weights


def detached(output: Any) -> Any:
    """Return the output without its graph. Containers are copied, since the user may still hold them."""
    return _torch.tree_map(_detached_leaf, output)


def _detached_leaf(value: Any) -> Any:
    """Return a tensor without its graph, or a copy of a container that torch's ``tree_map`` does not enter."""
    if isinstance(value, Tensor):
        return value.detach() if value.requires_grad else value
    if isinstance(value, MutableMapping):
        mapping = copy.copy(value)
        for key, item in value.items():
            mapping[key] = detached(item)
        return mapping
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        record = copy.copy(value)
        for field in dataclasses.fields(value):
            object.__setattr__(record, field.name, detached(getattr(value, field.name, None)))  # It may be frozen.
        return record
    return value
