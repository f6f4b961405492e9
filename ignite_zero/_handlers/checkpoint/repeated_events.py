"""The events that a resumed run fires for iterations that ran in another process."""

import copy
import warnings
from collections.abc import Callable
from typing import Any

import torch
from ignite.engine import Engine, Events
from ignite.exceptions import NotComputableError
from ignite.handlers import Checkpoint, StateParamScheduler
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from ignite_zero import _ignite, _tree
from ignite_zero._checkpoint.capture import portable
from ignite_zero._handlers.engine import extension_of
from ignite_zero._tree import StateDict

_SMALL_BYTES = 64 << 10
# What handlers raise when they look for results that were not kept.
_NOTHING_TO_REPORT = (NotComputableError, LookupError, ArithmeticError, TypeError, AttributeError)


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


def snapshot(engine: Engine, objects: list[Any]) -> Callable[[Engine], None]:
    """Return a function that restores the engine's own keys, learning rates, schedulers, metrics and the like.

    ``STARTED`` and ``EPOCH_STARTED`` fire again for the handlers that set things up, and must not change loaded state.
    """
    keys = {key: getattr(engine.state, key) for key in engine.state_dict_user_keys if hasattr(engine.state, key)}
    keys = {key: copy.deepcopy(value) for key, value in keys.items() if _is_plain(value)}
    groups = [group for each in objects if isinstance(each, Optimizer) for group in each.param_groups]
    settings = [copy.deepcopy({name: value for name, value in group.items() if name != "params"}) for group in groups]
    others = (each for each in objects if not isinstance(each, nn.Module | Optimizer | DataLoader | Checkpoint))
    states = [(each, portable(state)) for each in others if _is_small(state := each.state_dict())]

    def undo(engine: Engine) -> None:
        vars(engine.state).update(keys)
        for group, saved in zip(groups, settings):
            group.update(saved)
        for each, state in states:
            stepped = isinstance(each, StateParamScheduler) and each.event_index != state["event_index"]
            each.load_state_dict(state)
            if stepped:
                setattr(engine.state, each.param_name, each.get_param())

    return undo


def results_of(engine: Engine) -> StateDict:
    """What the handlers of ``EPOCH_COMPLETED`` are likely to report, as far as it is small and loads without code."""
    metrics = {name: value for name, value in engine.state.metrics.items() if _is_plain((name, value))}
    return portable({"metrics": metrics, "output": engine.state.output if _is_plain(engine.state.output) else None})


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
    engine.state.metrics.update(results.get("metrics", {}))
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
