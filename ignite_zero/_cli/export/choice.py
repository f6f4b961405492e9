"""Choosing the model to export among the objects of a checkpoint."""

from collections.abc import Mapping
from typing import TypeGuard

from torch import Tensor

from ignite_zero._checkpoint.formats.common import OpenCheckpoint
from ignite_zero._checkpoint.formats.weight_files import check_values
from ignite_zero._checkpoint.restore import CHECKPOINTER
from ignite_zero._storage import storage_at
from ignite_zero._storage.url import Location
from ignite_zero._tree import Keys, StateDict, copy_containers, dotted


def choose_model(opened: OpenCheckpoint, key: str | None, source: Location) -> tuple[str, StateDict]:
    """Return the name and the state of the model ``key``. By default that is "model", or else the only one."""
    models = _models_of(opened)
    if not models:
        raise ValueError(f"{source} holds no model's weights. `ignite-zero inspect` lists what it does hold.")
    if key is None and "model" in models:
        key = "model"
    elif key is None and len(models) == 1:
        (key,) = models
    if key not in models:
        problem = "holds several models" if key is None else f"has no model under {key!r}"
        raise ValueError(f"{source} {problem}. Choose one with --key: {', '.join(map(repr, models))}.")
    check_values(models[key], source, storage_at(source).total_size())
    return key, models[key]


def _models_of(opened: OpenCheckpoint) -> dict[str, StateDict]:
    """Return the state of each object that looks like a model, by its name."""
    lone_name = opened.extras.get("lone")  # the name of the only object, if it was saved without its key
    models = _models_below(opened.state, ())
    is_one_state_dict = _is_weights(opened.state) and not models
    if not lone_name and not is_one_state_dict:
        return models
    state = copy_containers(opened.state)
    state.pop(CHECKPOINTER, None)
    return {lone_name or "model": state} if _is_weights(state) else {}


def _models_below(state: object, keys: Keys) -> dict[str, StateDict]:
    if keys and _is_weights(state):
        return {dotted(keys): state}
    is_optimizer = isinstance(state, Mapping) and "param_groups" in state
    if is_optimizer or not isinstance(state, Mapping | list | tuple):
        return {}
    items = state.items() if isinstance(state, Mapping) else enumerate(state)
    models: dict[str, StateDict] = {}
    for key, item in items:
        models |= _models_below(item, (*keys, key))
    return models


def _is_weights(state: object) -> TypeGuard[StateDict]:
    return isinstance(state, Mapping) and any(isinstance(value, Tensor) for value in state.values())
