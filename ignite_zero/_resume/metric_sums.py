"""What the Ignite metrics on an engine have added up so far on this rank, so that they need not be in ``to_save``.

A metric's own ``state_dict`` cannot be used for this. It takes every rank, and a metric may be attached on one alone.

Ignite's metrics *declare* which attributes are their sums. A user's metric seldom does. Of such a metric all numbers,
arrays and containers of those are saved, and only the ones that ``reset`` would change are put back. So a setting such
as a threshold stays as the script gives it.
"""

import copy
from typing import Any

import numpy
import torch
from ignite.engine import Engine
from ignite.metrics import Metric, RunningAverage
from torch import Tensor

from ignite_zero import _ignite
from ignite_zero._checkpoint.capture import portable, why_not_loadable
from ignite_zero._engine.metrics import attached_metrics
from ignite_zero._resume.metric_names import MetricLabel, labels_of, paired
from ignite_zero._tree import StateDict, Stateful, leaves, rebuild

SavedSums = tuple[str, StateDict | None]  # a metric's class name and its sums, or None if only code could load them


def capture(engine: Engine, in_epoch: bool) -> list[SavedSums]:
    """Return the sums of each metric on the engine."""
    saved: list[SavedSums] = []
    for metric in attached_metrics(engine):
        carries_over = in_epoch or isinstance(metric, RunningAverage)  # The others start afresh in each epoch.
        saved.append((type(metric).__name__, _sums_of(metric) if carries_over else {}))
    return saved


def restore(engine: Engine, saved: list[SavedSums], labels: list[MetricLabel], loaded: list[Stateful]) -> None:
    """Put back the sums, which are those of the metrics with ``labels``. The metrics among ``loaded`` have theirs."""
    metrics = attached_metrics(engine)
    for index, saved_index in paired(labels_of(engine, metrics), labels).items():
        if not any(metrics[index] is obj for obj in loaded):
            _, sums = saved[saved_index]
            _load_sums(metrics[index], sums)


def _sums_of(metric: Metric) -> StateDict | None:
    """Return a copy of the metric's sums, or ``None`` if only code could load them."""
    attributes = vars(metric)
    if not _declares_sums(metric):
        return _possible_sums(attributes)
    names = [*_ignite.metric_state_keys.get(metric), *_ignite.LEARNED_FROM_DATA]
    # A metric inside this one is among the engine's metrics too, and is saved as such.
    sums = {name: attributes[name] for name in names if name in attributes and not _holds_metrics(attributes[name])}
    sums = dict(portable(sums))
    return sums if _is_loadable(sums) else None


def _declares_sums(metric: Metric) -> bool:
    is_stock = type(metric).__module__.startswith(("ignite.", "monai."))
    return is_stock or bool(_ignite.metric_state_keys.get(metric))


def _possible_sums(attributes: dict[str, Any]) -> StateDict:
    """Return copies of the attributes that hold only numbers. An array becomes a tensor, and a Counter a dict."""
    sums: dict[str, Any] = {}
    for name, value in attributes.items():
        if isinstance(value, numpy.ndarray) and value.dtype.kind in "biuf":
            sums[name] = torch.tensor(value.copy())
        elif isinstance(value, dict) and _holds_only_numbers(dict(value)):
            sums[name] = dict(value)
        elif _holds_only_numbers(value):
            sums[name] = value
    return portable(sums)


def _holds_only_numbers(value: Any) -> bool:
    if type(value) is dict:
        has_plain_keys = all(type(key) in (str, int) for key in value)
        return has_plain_keys and all(map(_holds_only_numbers, value.values()))
    if type(value) in (list, tuple):
        return all(map(_holds_only_numbers, value))
    return type(value) in (bool, int, float, Tensor) or isinstance(value, numpy.number)


def _in_class_of(live: object, saved: Any) -> Any:
    """Return a saved sum as the kind of array or dict that the metric has in its place."""
    if isinstance(live, numpy.ndarray) and isinstance(saved, Tensor):
        return saved.cpu().numpy()
    if isinstance(live, dict) and isinstance(saved, dict):
        restored = copy.copy(live)
        restored.clear()
        for key, value in saved.items():
            restored[key] = value
        return restored
    return saved


def _changed_by_reset(metric: Metric, saved: StateDict) -> StateDict:
    """Return the saved attributes that ``reset`` changes. It is tried on a copy of the metric."""
    twin = object.__new__(type(metric))
    for name, value in vars(metric).items():
        vars(twin)[name] = copy.deepcopy(value) if _holds_metrics(value) else value
    vars(twin).update(copy.deepcopy(saved))
    twin.reset()
    return {name: value for name, value in saved.items() if not _are_equal(vars(twin).get(name), value)}


def _are_equal(first: object, second: object) -> bool:
    first_leaves = dict(leaves(first))
    second_leaves = dict(leaves(second))
    if first_leaves.keys() != second_leaves.keys():
        return False
    return all(_as_plain(leaf) == _as_plain(second_leaves[keys]) for keys, leaf in first_leaves.items())


def _as_plain(leaf: Any) -> object:
    return leaf.tolist() if isinstance(leaf, Tensor | numpy.ndarray) else leaf


def _holds_metrics(value: object) -> bool:
    return any(isinstance(leaf, Metric) for _, leaf in leaves(value))


def _is_loadable(sums: StateDict) -> bool:
    if any(isinstance(leaf, Tensor) and type(leaf) is not Tensor for _, leaf in leaves(sums)):
        return False
    try:
        return why_not_loadable(sums) is None
    except Exception:  # The sums cannot even be pickled. The save must not fail for an object that was not listed.
        return False


def _load_sums(metric: Metric, sums: StateDict | None) -> None:
    if sums is None:
        raise ValueError(
            f"The {type(metric).__name__} on this engine would report only a part of the epoch, because its state "
            "holds objects that cannot be loaded without running code, and so is not in the checkpoint. Resume without "
            "this metric. For later checkpoints, keep its state in tensors and numbers, or save at EPOCH_COMPLETED."
        )
    device = _ignite.metric_device.get(metric)
    on_device = rebuild(sums, lambda _, leaf: leaf.to(device, copy=True) if isinstance(leaf, Tensor) else leaf)
    if not _declares_sums(metric):
        attributes = vars(metric)
        on_device = {name: _in_class_of(attributes.get(name), value) for name, value in on_device.items()}
        on_device = _changed_by_reset(metric, on_device)
    vars(metric).update(on_device)
