"""The events that a resumed run fires for iterations that ran in another process."""

from __future__ import annotations

import copy
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import torch
from ignite.engine import Engine, Events
from ignite.exceptions import NotComputableError
from ignite.handlers import Checkpoint, StateParamScheduler
from torch import Tensor, nn
from torch.utils.data import DataLoader

from ignite_zero import _tree
from ignite_zero._checkpoint.collect import portable

_SMALL_BYTES = 64 << 10
# What handlers raise when they look for results that were not kept.
_NOTHING_TO_REPORT = (NotComputableError, LookupError, ArithmeticError, TypeError, AttributeError)


def _is_small(value: Any) -> bool:
    leaves = [leaf for _, leaf in _tree.leaves(value) if isinstance(leaf, Tensor)]
    dense = all(type(leaf) is Tensor and leaf.layout == torch.strided for leaf in leaves)
    return dense and sum(leaf.nbytes for leaf in leaves) <= _SMALL_BYTES


def _is_plain(value: Any) -> bool:
    if type(value) is dict:
        return _is_plain([*value, *value.values()])
    if type(value) in (list, tuple):
        return len(value) <= 1024 and all(map(_is_plain, value))
    return type(value) in (type(None), bool, int, float, str, Tensor) and _is_small(value)


def undoer(engine: Engine, objects: list[Any]) -> Callable[[Engine], None]:
    """``STARTED`` and ``EPOCH_STARTED`` fire again, for the handlers that set things up. The function that this returns
    takes back what they do to saved state: the engine's own keys, learning rates, schedulers, metrics and the like."""
    keys = {key: getattr(engine.state, key) for key in engine.state_dict_user_keys if hasattr(engine.state, key)}
    keys = {key: copy.deepcopy(value) for key, value in keys.items() if _is_plain(value)}
    groups = [group for each in objects if isinstance(each, torch.optim.Optimizer) for group in each.param_groups]
    settings = [copy.deepcopy({name: value for name, value in group.items() if name != "params"}) for group in groups]
    others = (
        each for each in objects if not isinstance(each, nn.Module | torch.optim.Optimizer | DataLoader | Checkpoint)
    )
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


def results_of(engine: Engine) -> dict[str, Any]:
    """What the handlers of ``EPOCH_COMPLETED`` are likely to report, as far as it is small and loads without code."""
    metrics = {name: value for name, value in engine.state.metrics.items() if _is_plain((name, value))}
    return portable({"metrics": metrics, "output": engine.state.output if _is_plain(engine.state.output) else None})


class _Forgiving:
    """A handler whose failure does not keep those after it from running."""

    def __init__(self, handler: Callable[..., Any], errors: list[str]) -> None:
        self.handler, self._errors = handler, errors
        self._parent = getattr(handler, "_parent", lambda: handler)  # by which Ignite finds a wrapped handler

    def __call__(self, *args: Any, **kwargs: Any) -> None:
        try:
            self.handler(*args, **kwargs)
        except _NOTHING_TO_REPORT as error:
            self._errors.append(repr(error))


def complete_epoch(engine: Engine, length: int, results: Mapping[str, Any]) -> None:
    """The save came after an epoch's last iteration and before its ``EPOCH_COMPLETED``, where schedulers may step."""
    if pace := getattr(engine, "zero_pace", None):
        pace.position = length
    engine.state.output = results.get("output")
    engine.state.metrics.update(results.get("metrics", {}))
    table, event = engine._event_handlers, Events.EPOCH_COMPLETED
    errors: list[str] = []
    table[event] = [(_Forgiving(each, errors), *rest) for each, *rest in table[event]]
    try:
        engine.fire_event(event)
    finally:
        table[event] = [(each.handler if isinstance(each, _Forgiving) else each, *rest) for each, *rest in table[event]]
    if errors:
        warnings.warn(
            f"The checkpoint was saved just before the end of epoch {engine.state.epoch}, so resuming fired its "
            f"EPOCH_COMPLETED. A handler raised {errors[0]}, and was passed over. To avoid this, save at "
            "EPOCH_COMPLETED too, or let the handler cope with an epoch of which it saw no iteration.",
            stacklevel=2,
        )
