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
from ignite.handlers.param_scheduler import BaseParamScheduler, ParamGroupScheduler
from ignite.metrics import Metric
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data import Sampler

from ignite_zero import _ignite, _torch, _tree
from ignite_zero._checkpoint import stock
from ignite_zero._checkpoint.capture import portable
from ignite_zero._checkpoint.rank_state import fingerprint
from ignite_zero._handlers.checkpoint import monai
from ignite_zero._handlers.engine import extension_of
from ignite_zero._model.handles import sharded_models_of
from ignite_zero._tree import StateDict, Stateful

_SMALL_BYTES = 64 << 10
_STEPPED = (BaseParamScheduler, ParamGroupScheduler, LRScheduler, EarlyStopping, Metric)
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
    """Schedulers, metrics and the like, each with a copy of its state. Data is left to the resuming of its pass."""
    others = nn.Module | Optimizer | Checkpoint | Iterable
    states = ((it, stock.state_of(it)) for it in objects if isinstance(it, Sampler) or not isinstance(it, others))
    return [(each, portable(state)) for each, state in states if isinstance(each, Metric) or _is_small(state)]


def _settings(optimizer: Optimizer) -> list[StateDict]:
    return [{name: value for name, value in group.items() if name != "params"} for group in optimizer.param_groups]


def fingerprints(objects: StateDict) -> dict[str, int]:
    """For each object, a number for what a handler is likely to change in it. It reads no weights."""
    handlers = {_tree.dotted(keys): each for keys, each in _tree.leaves(objects) if isinstance(each, _STEPPED)}
    found = {name: fingerprint(stock.state_of(each)) for name, each in handlers.items()}
    found |= {name: fingerprint(_settings(each)) for name, each in _tree.find(objects, Optimizer).items()}
    for name, module in _tree.find(objects, nn.Module).items():
        if not any(each.requires_grad for each in module.parameters()):  # such as a moving average
            edits = [each.chunks.state_digest() for each in sharded_models_of(module)]
            found[name] = fingerprint(
                edits or [_torch.version(it) for it in module.parameters() if not it.is_inference()]
            )
    return found


def snapshot(engine: Engine, objects: list[Stateful], keep_new_rates: bool = False) -> Callable[[Engine], None]:
    """Return a function that restores the engine's own keys, learning rates, schedulers, metrics and the like.

    ``STARTED`` and ``EPOCH_STARTED`` fire again for the handlers that set things up, and must not change loaded state.

    Args:
        keep_new_rates: leave the optimizers' settings as the handlers have made them, unless a scheduler has stepped.
    """
    keys = {key: getattr(engine.state, key) for key in engine.state_dict_user_keys if hasattr(engine.state, key)}
    keys = {key: copy.deepcopy(value) for key, value in keys.items() if _is_plain(value)}
    settings = [(each, copy.deepcopy(_settings(each))) for each in objects if isinstance(each, Optimizer)]
    states = _small_states(objects)

    def undo(engine: Engine) -> None:
        vars(engine.state).update(keys)
        changed = [
            (it, state) for it, state in states if fingerprint(portable(stock.state_of(it))) != fingerprint(state)
        ]
        stepped = any("optimizer" in getattr(each, "__dict__", ()) for each, _ in changed)
        for optimizer, saved in settings if stepped or not keep_new_rates else ():
            for group, values in zip(optimizer.param_groups, saved):
                group.update(values)
        was_stopping = has_stopped_early(engine, objects)
        for each, state in changed:
            stock.load_state(each, portable(state))
        if was_stopping and not has_stopped_early(engine, objects):
            engine.should_terminate = False
        set_scheduled_values(engine, objects)

    return undo


def has_stopped_early(engine: Engine, objects: list[Stateful]) -> bool:
    return any(isinstance(it, EarlyStopping) and it.trainer is engine and it.counter >= it.patience for it in objects)


def set_scheduled_values(engine: Engine, objects: list[Stateful]) -> None:
    """A ``StateParamScheduler`` saves its count, but not the value that it last gave the engine's state."""
    for each in objects:
        if isinstance(each, StateParamScheduler) and each.event_index and hasattr(engine.state, each.param_name):
            setattr(engine.state, each.param_name, each.get_param())


def results_of(engine: Engine, in_epoch: bool) -> StateDict:
    """What the engine's handlers are likely to read, as far as it is small and loads without code."""
    metrics = {name: it.item() if isinstance(it, numpy.generic) else it for name, it in engine.state.metrics.items()}
    metrics = {name: value for name, value in metrics.items() if _is_plain((name, value))}
    output = engine.state.output if in_epoch and _is_plain(engine.state.output) else None
    return portable({"metrics": metrics, "output": output, **monai.capture(engine, in_epoch)})


def restore_results(engine: Engine, results: StateDict) -> None:
    engine.state.metrics.update(results.get("metrics", {}))
    monai.restore(engine, results)


class _Guarded:
    """A handler whose failure does not keep those after it from running."""

    def __init__(self, handler: _ignite.Handler, errors: list[str]) -> None:
        self.handler, self._errors = handler, errors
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
    table, event = _ignite.handlers.get(engine), Events.EPOCH_COMPLETED
    errors: list[str] = []
    table[event] = [(_Guarded(each, errors), args, kwargs) for each, args, kwargs in table[event]]
    try:
        engine.fire_event(event)
    finally:
        table[event] = [(it[0].handler, *it[1:]) if isinstance(it[0], _Guarded) else it for it in table[event]]
    if errors:
        warnings.warn(
            f"The checkpoint was saved just before the end of epoch {engine.state.epoch}, so resuming fired its "
            f"EPOCH_COMPLETED. A handler raised {errors[0]}, and was passed over. To avoid this, save at "
            "EPOCH_COMPLETED too, or let the handler cope with an epoch of which it saw no iteration.",
            stacklevel=2,
        )
