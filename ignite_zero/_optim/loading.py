"""Loading state dicts. The optimizer's own ``load_state_dict`` unpacks them, and each rank then keeps its share."""

import copy
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ignite_zero import _torch
from ignite_zero._comm.request import digest
from ignite_zero._optim.counters import Counters
from ignite_zero._optim.operator_kinds import reads_no_values
from ignite_zero._optim.outline import State, copied, from_file, put_together, values_in
from ignite_zero._optim.param_groups import ParamGroup, settings_of
from ignite_zero._optim.runner import Runner
from ignite_zero._optim.sharded_state import ShardedState, States
from ignite_zero._optim.standin import NeedsValues, StandIn, as_leaf
from ignite_zero._optim.state_dict import pack
from ignite_zero._optim.unread import as_unread
from ignite_zero._optim.wrapped import Call, Unsupported, Wrapped, standing_in
from ignite_zero._sharding.edits import checksum
from ignite_zero._sharding.lazy import read_whole
from ignite_zero._torch import Args, Kwargs
from ignite_zero._tree import StateDict

_CPU = torch.device("cpu")


def load(runner: Runner, state: ShardedState, saved: StateDict) -> bool:
    """Load a whole state dict, or else change nothing. Return whether any parameter has state."""
    wrapped = runner.wrapped
    optimizer = wrapped.optimizer
    group_list = optimizer.param_groups
    groups = list(group_list)
    parameters = _parameters_by_key(saved["param_groups"], groups)
    saved = _ready_to_load(saved, parameters)
    counters = Counters(wrapped)
    try:
        loaded = _call_own_load(wrapped, state, saved)
        if type(optimizer).load_state_dict is torch.optim.Optimizer.load_state_dict:
            kept_dtypes = set() if runner.is_torchs else wrapped.chosen_dtypes() | {torch.float32}
            for key in saved["state"].keys() & parameters.keys():
                _undo_casts(loaded.get(parameters[key]), saved["state"][key], kept_dtypes)
        replace_states(runner, state, loaded)
    except BaseException:
        counters.reset()
        raise
    finally:  # the load has made new groups, and schedulers hold the old ones
        loaded_groups = list(optimizer.param_groups)
        optimizer.param_groups = group_list
        group_list[:] = groups
    for group, loaded_group in zip(groups, loaded_groups):
        _take_settings(group, settings_of(loaded_group), optimizer.defaults)
    return bool(loaded)


def replace_states(runner: Runner, state: ShardedState, states: States) -> None:
    """Replace all state by whole ``states``. The next step checks that every rank was given the same."""
    state.load(states)
    descriptions = []
    with _torch.internal_ops():
        for whole in states.values():
            descriptions.append([_describe(value) for value in values_in(whole)])
    state.edits = digest(descriptions)
    runner.note_loaded()


def _describe(value: object) -> object:
    """Return as much of one value as the ranks can compare without reading a file or waiting for a device."""
    if isinstance(value, Tensor):
        is_at_hand = type(value) is Tensor and value.is_cpu
        return tuple(value.shape), checksum(value) if is_at_hand else 1
    return value if isinstance(value, int | float | str) else None


def _parameters_by_key(saved_groups: Sequence[ParamGroup], groups: Sequence[ParamGroup]) -> dict[object, Tensor]:
    """Return each parameter by its key in the saved state. Raise if the groups have other sizes."""
    found = [len(group["params"]) for group in saved_groups]
    expected = [len(group["params"]) for group in groups]
    if found != expected:
        raise ValueError(
            f"The loaded state has parameter groups of sizes {found}, and this optimizer has {expected}. "
            "Build it with the same groups as the one that was saved."
        )
    parameters: dict[object, Tensor] = {}
    for saved_group, group in zip(saved_groups, groups):
        parameters.update(zip(saved_group["params"], group["params"]))
    return parameters


def _ready_to_load(saved: StateDict, parameters: Mapping[object, Tensor]) -> StateDict:
    """Return the state dict with everything read from its file, except the large tensors of the parameters' state."""

    def own_copy(value: object) -> object:
        return copied(read_whole(value))

    states = {}
    for key, outline in saved["state"].items():
        states[key] = put_together(outline, as_unread if key in parameters else own_copy, trusted=False)
    rest = from_file(read_whole({**saved, "state": None}))
    return {**rest, "state": states}


def _call_own_load(wrapped: Wrapped, state: ShardedState, saved: StateDict) -> dict[Tensor, State]:
    """Return the parameters' state as the optimizer's ``load_state_dict`` leaves it.

    If that misses an entry which its ``state_dict`` adds, it is called again with the entry's present value.
    """
    missing = {key: value for key, value in pack(wrapped, {}).items() if key not in saved}
    try:
        return _load_on_stand_ins(wrapped, state, saved)
    except KeyError as error:
        if not (error.args and error.args[0] in missing):
            raise
    warnings.warn(f"The loaded state of {wrapped.name} lacks {list(missing)}, which stay as they are.", stacklevel=4)
    return _load_on_stand_ins(wrapped, state, {**missing, **saved})


def _load_on_stand_ins(wrapped: Wrapped, state: ShardedState, saved: StateDict) -> dict[Tensor, State]:
    """Call ``load_state_dict`` while each parameter has its true shape and its master's dtype, and is on the CPU."""
    stand_ins = {}
    for bucket, entry in state.entries:
        stand_in = StandIn.of(None, _allow_only_shapes, entry.member.shape, bucket.chunk.master_dtype, _CPU)
        stand_ins[entry.parameter] = as_leaf(stand_in, entry.parameter)
    states: dict[Tensor, State] = {}
    try:
        with standing_in(stand_ins):
            Call(wrapped, "load_state_dict", (dict(saved),))(states)
    except NeedsValues:
        raise Unsupported(
            f"{wrapped.name}.load_state_dict() uses the values of the weights, which are sharded. Load the state "
            "before you pass the optimizer to ZeroOptimizer."
        ) from None
    return states


def _allow_only_shapes(func: _torch.Operator, args: Args, kwargs: Kwargs) -> Tensor:
    if not reads_no_values(func):
        raise NeedsValues
    return func(torch.empty(args[0].shape, dtype=args[0].dtype, device=_CPU), *args[1:], **kwargs)


def _undo_casts(loaded: State, saved: State, kept_dtypes: set[torch.dtype]) -> None:
    """Put back what torch has cast to the parameter's dtype: masks, counts, and state in one of ``kept_dtypes``."""
    if not (isinstance(saved, dict) and isinstance(loaded, dict)):
        return
    for key in (saved.keys() & loaded.keys()) - {"step"}:
        tensors = [value for value in values_in(saved[key]) if isinstance(value, Tensor)]
        if all(not tensor.is_floating_point() or tensor.dtype in kept_dtypes for tensor in tensors):
            loaded[key] = saved[key]


def _take_settings(group: dict[str, Any], settings: Mapping[str, object], defaults: Mapping[str, object]) -> None:
    """Give a live group the loaded settings. What steps have added to it since the save, such as a count, goes."""
    for name in group.keys() - {"params", "param_names", *defaults, *settings}:
        del group[name]
    group.update(copy.deepcopy(settings))
