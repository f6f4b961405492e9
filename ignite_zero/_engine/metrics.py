"""Ignite's metrics on uneven data. Their reductions take the ranks' state to have one shape, and gloo aborts if not.

Most metrics keep *sums*, which get their shape and type from the first batch. A rank without a batch still has the
plain 0 from ``reset``. An ``EpochMetric`` keeps *rows* instead, one for each sample.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import numpy
import torch
from ignite.engine import Engine, Events
from ignite.metrics import EpochMetric, Metric
from torch import Tensor

from ignite_zero import _ignite
from ignite_zero._tree import StateDict

AllGather = Callable[[Any], list[Any]]  # takes this rank's object, and returns every rank's
_NUMBER_TYPES = (int, numpy.int64, float, numpy.float32, numpy.float64)  # from the narrowest to the widest


@contextlib.contextmanager
def aligned_metrics(engine: Engine, all_gather: AllGather) -> Iterator[None]:
    """Give the metrics' state one shape on all ranks during ``EPOCH_COMPLETED``."""
    metrics = attached_metrics(engine)
    class_names = tuple(type(metric).__name__ for metric in metrics)
    everyone = all_gather((class_names, [_form_of(metric) for metric in metrics]))
    ranks_have_same_metrics = all(names == class_names for names, _ in everyone)
    with contextlib.ExitStack() as stack:
        if ranks_have_same_metrics:
            for index, metric in enumerate(metrics):
                forms = [forms_of_rank[index] for _, forms_of_rank in everyone]
                if not _keeps_rows(metric):
                    _widen_sums(metric, forms)
                elif any(form != forms[0] for form in forms):
                    stack.enter_context(_computing_on_all_rows(metric, all_gather))
        yield


def attached_metrics(engine: Engine) -> list[Metric]:
    """Return the metrics that the engine updates, and those inside them. Checkpoints rely on their order."""
    waiting = [_ignite.owner_of(handler) for handler, _, _ in _ignite.handlers.get(engine)[Events.ITERATION_COMPLETED]]
    found: dict[int, Metric] = {}
    while waiting:
        candidate = waiting.pop()
        if not isinstance(candidate, Metric) or id(candidate) in found:
            continue
        found[id(candidate)] = candidate
        for attribute in vars(candidate).values():
            if isinstance(attribute, dict):
                waiting.extend(attribute.values())
            else:
                waiting.append(attribute)
    return list(found.values())


def _keeps_rows(metric: Metric) -> bool:
    if isinstance(metric, EpochMetric):
        return True
    is_from_ignite = type(metric).__module__.startswith("ignite.")
    return is_from_ignite and isinstance(vars(metric).get(_ignite.predictions.name), list)


def _form_of(metric: Metric) -> StateDict:
    """Return the number of a metric's rows, or else for each attribute a number's type or a tensor's shape and dtype.

    What the metric has learned from its data, such as the number of classes, is returned as it is.
    """
    if _keeps_rows(metric):
        return {"rows": sum(len(batch) for batch in _ignite.predictions.get(metric))}
    form: dict[str, object] = {}
    for name, value in vars(metric).items():
        if name in _ignite.LEARNED_FROM_DATA and value:
            form[name] = value
        elif name in _ignite.LEARNED_FROM_DATA:
            continue
        elif type(value) in _NUMBER_TYPES:
            form[name] = type(value)
        elif isinstance(value, Tensor):
            form[name] = (value.shape, value.dtype)
    return form


def _widen_sums(metric: Metric, forms: list[StateDict]) -> None:
    """Give each sum the shape and type that it got on other ranks from a first batch, which this rank may lack."""
    for form in forms:
        for name, theirs in form.items():
            _widen_attribute(metric, name, theirs)


def _widen_attribute(metric: Metric, name: str, theirs: Any) -> None:
    mine = vars(metric).get(name)
    if name in _ignite.LEARNED_FROM_DATA:
        setattr(metric, name, mine or theirs)
    elif theirs in _NUMBER_TYPES:
        narrower_types = _NUMBER_TYPES[: _NUMBER_TYPES.index(theirs)]
        if type(mine) in narrower_types:
            setattr(metric, name, theirs(mine))
    else:
        shape, dtype = theirs
        if type(mine) in _NUMBER_TYPES or (isinstance(mine, Tensor) and _is_narrower(mine, shape, dtype)):
            value = torch.as_tensor(mine).item()
            setattr(metric, name, torch.full(shape, value, dtype=dtype, device=_ignite.metric_device.get(metric)))


def _is_narrower(mine: Tensor, shape: torch.Size, dtype: torch.dtype) -> bool:
    """Return whether ``mine`` is a scalar, and the other rank's sum has dimensions or a wider dtype."""
    if mine.dim():
        return False
    has_wider_dtype = dtype != mine.dtype and dtype == torch.promote_types(mine.dtype, dtype)
    return bool(shape) or has_wider_dtype


@contextlib.contextmanager
def _computing_on_all_rows(metric: Metric, all_gather: AllGather) -> Iterator[None]:
    """Have the metric's function get the rows of all ranks. The metric's own gather is left one row on each rank."""
    if not isinstance(metric, EpochMetric):
        kind = type(metric).__name__
        raise ValueError(f"{kind} needs the same number of samples on every rank. Split the data evenly.")
    own_batches = {name: getattr(metric, name) for name in (_ignite.predictions.name, _ignite.targets.name)}
    everyone = all_gather([torch.cat(batches).cpu() for batches in own_batches.values() if batches])
    ranks_with_rows = [pair for pair in everyone if pair]
    device = _ignite.metric_device.get(metric)
    all_rows = [torch.cat(by_rank).to(device) for by_rank in zip(*ranks_with_rows)]  # predictions, and targets
    compute = metric.compute_fn
    for name, rows in zip(own_batches, all_rows):
        setattr(metric, name, [rows[:1]])
    metric.compute_fn = lambda *gathered: compute(*all_rows)
    try:
        yield
    finally:
        vars(metric).update(own_batches)
        metric.compute_fn = compute
