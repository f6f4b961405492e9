"""Ignite's metrics on uneven data. Their reductions take the ranks' state to have one shape, and gloo aborts if not."""

import contextlib
import inspect
from collections.abc import Iterator
from typing import Protocol, TypeVar

import numpy
import torch
from ignite.engine import Engine, Events
from ignite.metrics import EpochMetric, Metric
from torch import Tensor

from ignite_zero import _ignite
from ignite_zero._tree import StateDict

T = TypeVar("T")
_NUMBERS = (int, numpy.int64, float, numpy.float32, numpy.float64)  # from the narrowest to the widest


class Share(Protocol):
    """An all-gather."""

    def __call__(self, value: T, /) -> list[T]: ...


@contextlib.contextmanager
def aligned_metrics(engine: Engine, share: Share) -> Iterator[None]:
    """Give the metrics' state one shape on all ranks during ``EPOCH_COMPLETED``."""
    metrics = attached_metrics(engine)
    everyone = share([(type(metric).__name__, _outline(metric)) for metric in metrics])
    with contextlib.ExitStack() as stack:
        if len({tuple(name for name, _ in of_rank) for of_rank in everyone}) == 1:
            for index, metric in enumerate(metrics):
                outlines = [of_rank[index][1] for of_rank in everyone]
                if not _keeps_rows(metric):
                    _widen(metric, outlines)
                elif any(outline != outlines[0] for outline in outlines):
                    stack.enter_context(_on_all_rows(metric, share))
        yield


def attached_metrics(engine: Engine) -> list[Metric]:
    """Return the metrics that the engine updates, and those inside them."""
    listed = _ignite.handlers.get(engine)[Events.ITERATION_COMPLETED]
    handlers = (inspect.unwrap(handler, stop=inspect.ismethod) for handler, _, _ in listed)
    waiting = [getattr(handler, "__self__", None) for handler in handlers]
    found: dict[int, Metric] = {}
    while waiting:
        metric = waiting.pop()
        if isinstance(metric, Metric) and id(metric) not in found:
            found[id(metric)] = metric
            for value in vars(metric).values():
                waiting += value.values() if isinstance(value, dict) else [value]
    return list(found.values())


def _keeps_rows(metric: Metric) -> bool:
    stock = type(metric).__module__.startswith("ignite.")
    return isinstance(metric, EpochMetric) or (stock and isinstance(vars(metric).get(_ignite.predictions.name), list))


def _outline(metric: Metric) -> StateDict:
    state = vars(metric)
    if _keeps_rows(metric):
        return {"rows": sum(map(len, _ignite.predictions.get(metric)))}
    numbers = {name: type(value) for name, value in state.items() if type(value) in _NUMBERS}
    tensors = {name: (value.shape, value.dtype) for name, value in state.items() if isinstance(value, Tensor)}
    return numbers | tensors | {name: state[name] for name in _ignite.LEARNED_FROM_DATA if state.get(name)}


def _widen(metric: Metric, outlines: list[StateDict]) -> None:
    """Give each sum the shape and type that it got on other ranks from a first batch, which this one may lack."""
    for name, like in (item for outline in outlines for item in outline.items()):
        mine = vars(metric).get(name)
        if name in _ignite.LEARNED_FROM_DATA:
            setattr(metric, name, mine or like)
        elif like in _NUMBERS:
            if type(mine) in _NUMBERS[: _NUMBERS.index(like)]:
                setattr(metric, name, like(mine))
        elif type(mine) in _NUMBERS or (isinstance(mine, Tensor) and _is_narrower(mine, *like)):
            device = _ignite.metric_device.get(metric)
            setattr(metric, name, torch.full(like[0], torch.as_tensor(mine).item(), dtype=like[1], device=device))


def _is_narrower(mine: Tensor, shape: torch.Size, dtype: torch.dtype) -> bool:
    return not mine.dim() and (bool(shape) or mine.dtype != dtype == torch.promote_types(mine.dtype, dtype))


@contextlib.contextmanager
def _on_all_rows(metric: Metric, share: Share) -> Iterator[None]:
    """The metric's own gather gets one row from each rank, and its function is handed all of the rows instead."""
    if not isinstance(metric, EpochMetric):
        kind = type(metric).__name__
        raise ValueError(f"{kind} needs the same number of samples on every rank. Split the data evenly.")
    mine = {name: getattr(metric, name) for name in (_ignite.predictions.name, _ignite.targets.name)}
    everyone = share([torch.cat(rows).cpu() for rows in mine.values() if rows])
    wholes = [torch.cat(rows).to(_ignite.metric_device.get(metric)) for rows in zip(*filter(None, everyone))]
    function = metric.compute_fn
    vars(metric).update({name: [rows[:1]] for name, rows in zip(mine, wholes)}, compute_fn=lambda *_: function(*wholes))
    try:
        yield
    finally:
        vars(metric).update(mine, compute_fn=function)
