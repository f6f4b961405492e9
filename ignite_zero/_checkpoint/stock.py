"""The state of Ignite's own handlers, where their ``state_dict`` would not load, or not without running code."""

import inspect
from collections.abc import Mapping
from typing import Any

import ignite.distributed as idist
import torch
from ignite.engine import Engine
from ignite.handlers import LambdaStateScheduler
from ignite.metrics import Metric
from torch import Tensor

from ignite_zero import _ignite
from ignite_zero._checkpoint import held
from ignite_zero._tree import StateDict, Stateful, copy_containers, rebuild, without

_FUNCTION = "lambda_obj"  # the key of a LambdaStateScheduler's function


def state_of(obj: Stateful) -> StateDict:
    """Return an object's ``state_dict``, in a form that loads without running code."""
    _complete_wrappers(obj)
    if isinstance(obj, Metric):
        _ignite.set_up_distributed()
    state = held.engine_state(obj) if isinstance(obj, Engine) else obj.state_dict()
    # ReduceLROnPlateauScheduler lists a method of its own as state, and with it the whole optimizer.
    state = without(state, inspect.ismethod)
    if isinstance(obj, LambdaStateScheduler) and type(obj.lambda_obj) not in torch.serialization.get_safe_globals():
        # As in torch's LambdaLR, the script supplies the function, and the checkpoint has only its attributes.
        attributes = getattr(obj.lambda_obj, "__dict__", {})
        plain = int | float | str | Tensor
        state[_FUNCTION] = {name: value for name, value in attributes.items() if isinstance(value, plain)}
    return state


def load_state(obj: Stateful, state: StateDict) -> None:
    """Load a state from ``state_of`` into an object."""
    _complete_wrappers(obj)
    if isinstance(obj, LambdaStateScheduler) and isinstance(state.get(_FUNCTION), Mapping):
        for name, value in state[_FUNCTION].items():
            setattr(obj.lambda_obj, name, value)
        state = {**state, _FUNCTION: obj.lambda_obj}
    if isinstance(obj, Metric) and isinstance(state, Mapping) and len(state) == 1:
        _ignite.set_up_distributed()
        device = _ignite.metric_device.get(obj)
        state = rebuild(state, lambda _, leaf: leaf.to(device) if isinstance(leaf, Tensor) else leaf)
        (state_by_rank,) = state.values()
        if isinstance(state_by_rank, list) and len(state_by_rank) == idist.get_world_size():
            _resize_lists(obj, state_by_rank[idist.get_rank()])
    obj.load_state_dict(state)


def _complete_wrappers(scheduler: object) -> None:
    """Give a ``state_dict`` to Ignite's wrapper around ``CosineAnnealingWarmRestarts``, or it would be pickled."""
    attributes = getattr(scheduler, "__dict__", {})
    wrapper = attributes.get("lr_scheduler")
    if isinstance(wrapper, _ignite.WarmRestarts):
        inner = _ignite.wrapped_scheduler.get(wrapper)
        vars(wrapper).update(state_dict=inner.state_dict, load_state_dict=inner.load_state_dict)
    children = attributes.get("schedulers")
    if isinstance(children, list | tuple):
        for child in children:
            _complete_wrappers(child)


def _resize_lists(live: Any, saved: Any) -> None:
    """Give a metric's lists their saved lengths. Ignite loads no other, though a list of rows grows with each batch."""
    if isinstance(live, list) and isinstance(saved, list) and len(live) != len(saved):
        live[:] = copy_containers(saved)
    elif isinstance(live, list | tuple) and isinstance(saved, list | tuple):
        for live_item, saved_item in zip(live, saved):
            _resize_lists(live_item, saved_item)
    elif isinstance(live, Metric | dict) and isinstance(saved, Mapping):
        items = live if isinstance(live, dict) else vars(live)
        for key, value in saved.items():
            _resize_lists(items.get(key), value)
