"""What the Ignite metrics on an engine have added up so far on this rank, so that they need not be in ``to_save``.

A metric's own ``state_dict`` takes every rank, and a metric may be attached on one rank alone.
"""

import warnings

import numpy
from ignite.engine import Engine
from ignite.metrics import Metric, RunningAverage
from torch import Tensor

from ignite_zero import _ignite
from ignite_zero._checkpoint.capture import portable
from ignite_zero._engine.metrics import attached_metrics
from ignite_zero._tree import StateDict, Stateful, find, leaves, rebuild

MOST_BYTES = 16 << 20  # of one metric
_PLAIN = (type(None), bool, int, float, str, Tensor)


def capture(engine: Engine, in_epoch: bool) -> list[tuple[str, StateDict | None]]:
    """Return each metric's class and sums. Sums that are too large, or that only code could load, are ``None``."""
    # Between epochs, only a running average has anything to carry over.
    return [
        (type(metric).__name__, _sums_of(metric) if in_epoch or isinstance(metric, RunningAverage) else {})
        for metric in attached_metrics(engine)
    ]


def restore(engine: Engine, saved: list[tuple[str, StateDict | None]], loaded: list[Stateful]) -> None:
    """Put the sums back, if the engine has the same metrics. Those among ``loaded`` have had their state already."""
    metrics = attached_metrics(engine)
    if [type(metric).__name__ for metric in metrics] != [name for name, _ in saved]:
        return
    for metric, (name, sums) in zip(metrics, saved):
        if any(metric is obj for obj in loaded):
            continue
        if sums is None:
            warnings.warn(
                f"The {name} on this engine starts again in mid-epoch, because its state was too large or too unusual "
                "to be saved unasked. Put the metric in to_save.",
                stacklevel=2,
            )
        else:
            vars(metric).update(_on_device_of(metric, sums))


def _sums_of(metric: Metric) -> StateDict | None:
    attributes = vars(metric)
    names = [*_ignite.metric_state_keys.get(metric), *_ignite.LEARNED_FROM_DATA]
    # The metrics inside this one are among the engine's too.
    sums = {name: attributes[name] for name in names if name in attributes and not _holds_metrics(attributes[name])}
    is_plain = all(type(leaf) in _PLAIN or isinstance(leaf, numpy.number) for _, leaf in leaves(sums))
    if not is_plain or sum(tensor.nbytes for tensor in find(sums, Tensor).values()) > MOST_BYTES:
        return None
    return portable(sums)


def _holds_metrics(value: object) -> bool:
    return any(isinstance(leaf, Metric) for _, leaf in leaves(value))


def _on_device_of(metric: Metric, sums: StateDict) -> StateDict:
    device = _ignite.metric_device.get(metric)
    return rebuild(sums, lambda _, leaf: leaf.to(device, copy=True) if isinstance(leaf, Tensor) else leaf)
