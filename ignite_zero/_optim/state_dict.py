"""Making state dicts. The optimizer's own ``state_dict`` packs them, so that they are in its own format."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ignite_zero import _torch
from ignite_zero._optim.operator_kinds import ALIASES, COPIES
from ignite_zero._optim.outline import Change, Outline, copied, mapped, put_together, taken_apart, unchanged
from ignite_zero._optim.sharded_state import ShardedState
from ignite_zero._optim.standin import NeedsValues, StandIn
from ignite_zero._optim.wrapped import Call, Wrapped
from ignite_zero._sharding.lazy import LocalShard
from ignite_zero._torch import Args, Kwargs

OptimizerState = dict[str, Any]  # as ``Optimizer.state_dict`` returns it


def pack(wrapped: Wrapped, outlines: Mapping[int, Outline], change: Change = unchanged) -> OptimizerState:
    """Return a state dict that shares nothing with the live optimizer.

    Args:
        outlines: the state of each parameter, by its number in a state dict.
        change: gives what takes the place of each value in that state.
    """
    parameters = wrapped.parameters()
    states = {parameters[number]: put_together(outline, change) for number, outline in outlines.items()}
    live = dict(wrapped.loose)
    wrapped.loose.update(mapped(live, copied))
    try:
        packed = Call(wrapped, "state_dict")(states)
    finally:
        wrapped.loose.update(live)
    if "param_groups" not in packed:
        return packed
    return {**packed, "param_groups": [mapped(group, copied) for group in packed["param_groups"]]}


def pack_shards(wrapped: Wrapped, state: ShardedState, shards: Mapping[int, Outline]) -> OptimizerState:
    """Called on all ranks at once: return the state dict in plain containers, with this rank's shard of each tensor."""
    try:
        packed = pack(wrapped, shards, _stand_in_for_shard)
    except NeedsValues:  # the optimizer's state_dict() computes with the values
        packed = pack(wrapped, state.whole())
    return taken_apart(packed, lambda _, value: value.subject if isinstance(value, StandIn) else value)


def _stand_in_for_shard(value: object) -> object:
    if not isinstance(value, LocalShard):
        return value
    return StandIn.of(value, _allow_only_copies, value.shape, value.dtype, torch.device("cpu"))


def _allow_only_copies(func: _torch.Operator, args: Args, kwargs: Kwargs) -> Tensor:
    if func not in COPIES + ALIASES or kwargs.get("dtype", args[0].dtype) != args[0].dtype:
        raise NeedsValues
    return args[0].alias()
