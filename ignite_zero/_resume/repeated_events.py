"""The events that a resumed run fires for iterations that ran in another process."""

import copy
import warnings
from collections.abc import Callable, Iterable
from typing import Any

import numpy
import torch
from ignite.engine import Engine, Events
from ignite.exceptions import NotComputableError
from ignite.handlers import Checkpoint, EarlyStopping, StateParamScheduler
from ignite.metrics import Metric
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import Sampler

from ignite_zero import _ignite, _torch, _tree
from ignite_zero._checkpoint import stock
from ignite_zero._checkpoint.capture import portable
from ignite_zero._checkpoint.rank_state import fingerprint
from ignite_zero._engine.extension import extension_of
from ignite_zero._resume import metric_sums, monai
from ignite_zero._resume.data_objects import Pipeline
from ignite_zero._tensors.handles import sharded_models_of
from ignite_zero._tree import StateDict, Stateful

_SMALL_BYTES = 64 << 10
# What handlers raise when they look for results that were not kept.
_NOTHING_TO_REPORT = (NotComputableError, LookupError, ArithmeticError, TypeError, ValueError, AttributeError)


def _is_small(value: object) -> bool:
    leaves = _tree.find(value, Tensor).values()
    dense = all(type(leaf) is Tensor and leaf.layout == torch.strided for leaf in leaves)
    return dense and sum(leaf.nbytes for leaf in leaves) <= _SMALL_BYTES


def _is_plain(value: Any) -> bool:
    if type(value) is dict:
        return _is_plain([*value, *value.values()])
    if type(value) in (list, tuple):
        return len(value) <= 1024 and all(map(_is_plain, value))
    return type(value) in (type(None), bool, int, float, str, Tensor) and _is_small(value)


def _small_states(objects: list[Stateful]) -> list[tuple[Stateful, StateDict]]:
    """Return schedulers, metrics and the like, each with a copy of its state. Data is restored with its pass."""
    found = []
    for obj in objects:
        if isinstance(obj, Sampler) or not isinstance(obj, nn.Module | Optimizer | Checkpoint | Iterable):
            state = stock.state_of(obj)
            if isinstance(obj, Metric) or _is_small(state):
                found.append((obj, portable(state)))
    return found


def _settings(optimizer: Optimizer) -> list[StateDict]:
    return [{name: value for name, value in group.items() if name != "params"} for group in optimizer.param_groups]


def _user_keys(engine: Engine) -> StateDict:
    values = {key: getattr(engine.state, key) for key in engine.state_dict_user_keys if hasattr(engine.state, key)}
    return {key: value for key, value in values.items() if _is_plain(value)}


def fingerprints(objects: StateDict) -> dict[str, int]:
    """Return, for each object, a number for what a handler is likely to change in it. No weights are read."""
    found = {}
    for keys, obj in _tree.leaves(objects):
        if isinstance(obj, Engine):
            found[_tree.dotted(keys)] = fingerprint(_user_keys(obj))
        elif isinstance(obj, Optimizer):
            found[_tree.dotted(keys)] = fingerprint(_settings(obj))
        elif isinstance(obj, nn.Module):
            found[_tree.dotted(keys)] = _fingerprint_of_module(obj)
        elif not isinstance(obj, Checkpoint | Iterable) or isinstance(obj, Metric):
            state = stock.state_of(obj)
            is_readable = isinstance(obj, Metric) or _is_small(state)
            found[_tree.dotted(keys)] = fingerprint(state if is_readable else _versions(state))
    return found


def _fingerprint_of_module(module: nn.Module) -> int:
    edits = [sharded.chunks.state_digest() for sharded in sharded_models_of(module)]
    return fingerprint(edits or _versions(list(module.parameters())))


def _versions(state: object) -> list[int]:
    return [_torch.version(tensor) for tensor in _tree.find(state, Tensor).values() if not tensor.is_inference()]


def random_fingerprint(trainers: list[Engine]) -> int:
    """Return a number for the generators and the samplers' epochs, which decide what the trainers do next."""
    return fingerprint([Pipeline(trainer.state.dataloader).capture() for trainer in trainers])


def snapshot(engine: Engine, objects: list[Stateful], keep_new_rates: bool = False) -> Callable[[Engine], None]:
    """Return a function that restores the engine's own keys, learning rates, schedulers, metrics and the like.

    ``STARTED`` and ``EPOCH_STARTED`` fire again for the handlers that set things up, and must not change loaded state.

    Args:
        keep_new_rates: leave the optimizers' settings as the handlers have made them, unless a scheduler has stepped.
    """
    keys = copy.deepcopy(_user_keys(engine))
    settings = [(obj, copy.deepcopy(_settings(obj))) for obj in objects if isinstance(obj, Optimizer)]
    states = _small_states(objects)

    def undo(engine: Engine) -> None:
        vars(engine.state).update(keys)
        changed = [
            (obj, state) for obj, state in states if fingerprint(portable(stock.state_of(obj))) != fingerprint(state)
        ]
        stepped = any("optimizer" in getattr(obj, "__dict__", ()) for obj, _ in changed)
        if stepped or not keep_new_rates:
            for optimizer, saved in settings:
                for group, values in zip(optimizer.param_groups, saved):
                    group.update(values)
        was_stopping = has_stopped_early(engine, objects)
        for obj, state in changed:
            stock.load_state(obj, portable(state))
        if was_stopping and not has_stopped_early(engine, objects):
            engine.should_terminate = False
        set_scheduled_values(engine, objects)

    return undo


def has_stopped_early(engine: Engine, objects: list[Stateful]) -> bool:
    stoppers = [obj for obj in objects if isinstance(obj, EarlyStopping) and obj.trainer is engine]
    return any(stopper.counter >= stopper.patience for stopper in stoppers)


def set_scheduled_values(engine: Engine, objects: list[Stateful]) -> None:
    """A ``StateParamScheduler`` saves its count, but not the value that it last gave the engine's state."""
    for obj in objects:
        if isinstance(obj, StateParamScheduler) and obj.event_index and hasattr(engine.state, obj.param_name):
            setattr(engine.state, obj.param_name, obj.get_param())


def results_of(engine: Engine, in_epoch: bool) -> StateDict:
    """Return what the engine's handlers are likely to read, as far as it is small and loads without code."""
    metrics = {}
    for name, result in engine.state.metrics.items():
        value = result.item() if isinstance(result, numpy.generic) else result
        if _is_plain((name, value)):
            metrics[name] = value
    output = engine.state.output if in_epoch and _is_plain(engine.state.output) else None
    results = portable({"metrics": metrics, "output": output, **monai.capture(engine, in_epoch)})
    return {**results, "sums": metric_sums.capture(engine, in_epoch)}


def restore_results(engine: Engine, results: StateDict) -> None:
    engine.state.metrics.update(results.get("metrics", {}))
    monai.restore(engine, results)


class _Guarded:
    """A handler whose failure does not keep those after it from running."""

    def __init__(self, handler: _ignite.Handler, errors: list[str]) -> None:
        self.handler = handler
        self._errors = errors
        setattr(self, _ignite.WRAPPED_HANDLER, getattr(handler, _ignite.WRAPPED_HANDLER, lambda: handler))

    def __call__(self, *args: Any, **kwargs: Any) -> None:
        try:
            self.handler(*args, **kwargs)
        except _NOTHING_TO_REPORT as error:
            self._errors.append(repr(error))


def complete_epoch(engine: Engine, length: int, results: StateDict) -> None:
    """Fire the ``EPOCH_COMPLETED`` that was still to come at the save, since schedulers may step there."""
    if sync := extension_of(engine).sync:
        sync.iterations = length
    engine.state.output = results.get("output")
    table = _ignite.handlers.get(engine)
    event = Events.EPOCH_COMPLETED
    errors: list[str] = []
    table[event] = [(_Guarded(handler, errors), args, kwargs) for handler, args, kwargs in table[event]]
    try:
        engine.fire_event(event)
    finally:
        table[event] = [
            (handler.handler if isinstance(handler, _Guarded) else handler, args, kwargs)
            for handler, args, kwargs in table[event]
        ]
    if errors:
        warnings.warn(
            f"The checkpoint was saved just before the end of epoch {engine.state.epoch}, so resuming fired its "
            f"EPOCH_COMPLETED. A handler raised {errors[0]}, and was passed over. To avoid this, save at "
            "EPOCH_COMPLETED too, or let the handler cope with an epoch of which it saw no iteration.",
            stacklevel=2,
        )
