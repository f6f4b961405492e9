"""The state that a handler is likely to change: schedulers, metrics, learning rates and an engine's own keys.

It is small enough to be copied or fingerprinted around an event's handlers. No weights are read here.
"""

import copy
from collections.abc import Iterable
from typing import Any

import torch
from ignite.engine import Engine
from ignite.handlers import Checkpoint, EarlyStopping, StateParamScheduler
from ignite.metrics import Metric
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import Sampler

from ignite_zero import _torch, _tree
from ignite_zero._checkpoint import stock
from ignite_zero._checkpoint.capture import portable
from ignite_zero._checkpoint.fingerprint import fingerprint
from ignite_zero._resume.data_objects import Pipeline
from ignite_zero._tensors.handles import sharded_models_of
from ignite_zero._tree import StateDict, Stateful

_SMALL_BYTES = 64 << 10
MOST_ITEMS = 1024  # in a list that counts as small


def _is_small(value: object) -> bool:
    """Return whether the tensors in ``value`` are ordinary dense ones, and have few bytes together."""
    tensors = _tree.find(value, Tensor).values()
    are_dense = all(type(tensor) is Tensor and tensor.layout == torch.strided for tensor in tensors)
    return are_dense and sum(tensor.nbytes for tensor in tensors) <= _SMALL_BYTES


def is_small_and_plain(value: Any) -> bool:
    """Return whether ``value`` is made of numbers, texts and small tensors, so that it loads without running code."""
    if type(value) is dict:
        return is_small_and_plain([*value.keys(), *value.values()])
    if type(value) in (list, tuple):
        return len(value) <= MOST_ITEMS and all(map(is_small_and_plain, value))
    return type(value) in (type(None), bool, int, float, str, Tensor) and _is_small(value)


def _settings_of(optimizer: Optimizer) -> list[dict[str, Any]]:
    """Return the optimizer's ``param_groups`` without the parameters."""
    settings = [dict(group) for group in optimizer.param_groups]
    for group in settings:
        del group["params"]
    return settings


def _user_values_of(engine: Engine) -> StateDict:
    """Return the small and plain values under the engine's ``state_dict_user_keys``."""
    values = {key: getattr(engine.state, key) for key in engine.state_dict_user_keys if hasattr(engine.state, key)}
    return {key: value for key, value in values.items() if is_small_and_plain(value)}


# Noticing a change


def fingerprints(objects: StateDict) -> dict[str, int]:
    """Return, by each object's name, a number that changes when a handler changes the object."""
    found = {}
    for keys, obj in _tree.leaves(objects):
        name = _tree.dotted(keys)
        if isinstance(obj, Engine):
            found[name] = fingerprint(_user_values_of(obj))
        elif isinstance(obj, Optimizer):
            found[name] = fingerprint(_settings_of(obj))
        elif isinstance(obj, nn.Module):
            edits = [sharded.chunks.state_digest() for sharded in sharded_models_of(obj)]
            found[name] = fingerprint(edits or _versions(list(obj.parameters())))
        elif isinstance(obj, Metric):
            found[name] = fingerprint(stock.state_of(obj))
        elif not isinstance(obj, Checkpoint | Iterable):
            state = stock.state_of(obj)
            found[name] = fingerprint(state if _is_small(state) else _versions(state))
    return found


def _versions(state: object) -> list[int]:
    """Return autograd's count of in-place edits for each tensor."""
    return [_torch.version(tensor) for tensor in _tree.find(state, Tensor).values() if not tensor.is_inference()]


def random_fingerprint(trainers: list[Engine]) -> int:
    """Return a number for the generators and the samplers' epochs, which decide what the trainers do next."""
    return fingerprint([Pipeline(trainer.state.dataloader).capture() for trainer in trainers])


# Taking a change back


class SmallStateCopy:
    """A copy of the small state of an engine and of the objects that were loaded with it.

    Args:
        keep_new_rates: ``restore`` is to leave the optimizers' settings as they are, unless a scheduler has stepped.
    """

    def __init__(self, engine: Engine, objects: list[Stateful], keep_new_rates: bool = False) -> None:
        self._objects = objects
        self._keep_new_rates = keep_new_rates
        self._user_values = copy.deepcopy(_user_values_of(engine))
        self._settings = [(obj, copy.deepcopy(_settings_of(obj))) for obj in objects if isinstance(obj, Optimizer)]
        self._states = _small_states(objects)

    def restore(self, engine: Engine) -> None:
        """Take back what has changed since the copy was made."""
        vars(engine.state).update(self._user_values)
        changed = [(obj, state) for obj, state in self._states if _has_changed(obj, state)]
        scheduler_has_stepped = any("optimizer" in getattr(obj, "__dict__", ()) for obj, _ in changed)
        if scheduler_has_stepped or not self._keep_new_rates:
            for optimizer, saved_groups in self._settings:
                for group, saved_group in zip(optimizer.param_groups, saved_groups):
                    group.update(saved_group)
        was_stopping = has_stopped_early(engine, self._objects)
        for obj, state in changed:
            stock.load_state(obj, portable(state))
        if was_stopping and not has_stopped_early(engine, self._objects):
            engine.should_terminate = False
        set_scheduled_values(engine, self._objects)


def _small_states(objects: list[Stateful]) -> list[tuple[Stateful, StateDict]]:
    """Return schedulers, metrics and the like, each with a copy of its state. Data is restored with its traversal."""
    found = []
    for obj in objects:
        if isinstance(obj, Sampler) or not isinstance(obj, nn.Module | Optimizer | Checkpoint | Iterable):
            state = stock.state_of(obj)
            if isinstance(obj, Metric) or _is_small(state):
                found.append((obj, portable(state)))
    return found


def _has_changed(obj: Stateful, earlier_state: StateDict) -> bool:
    return fingerprint(portable(stock.state_of(obj))) != fingerprint(earlier_state)


def has_stopped_early(engine: Engine, objects: list[Stateful]) -> bool:
    """Return whether an ``EarlyStopping`` among the objects has run out of patience with this engine."""
    stoppers = [obj for obj in objects if isinstance(obj, EarlyStopping) and obj.trainer is engine]
    return any(stopper.counter >= stopper.patience for stopper in stoppers)


def set_scheduled_values(engine: Engine, objects: list[Stateful]) -> None:
    """Give the engine's state the last value of each ``StateParamScheduler``, which saves only its count."""
    for obj in objects:
        if isinstance(obj, StateParamScheduler) and obj.event_index and hasattr(engine.state, obj.param_name):
            setattr(engine.state, obj.param_name, obj.get_param())
