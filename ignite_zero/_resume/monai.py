"""What a MONAI trainer keeps outside any ``state_dict``: its best score so far, and the rows in its metrics."""

from typing import TYPE_CHECKING

import torch
from ignite.engine import Engine
from torch import Tensor

from ignite_zero._checkpoint.objects import is_from
from ignite_zero._engine.metrics import attached_metrics
from ignite_zero._tree import StateDict

if TYPE_CHECKING:
    from monai.metrics import Cumulative

_BEST = ("best_metric", "best_metric_epoch")


def _cumulatives(engine: Engine) -> list["Cumulative"]:
    handlers = [metric for metric in attached_metrics(engine) if is_from(metric, "monai", "IgniteMetricHandler")]
    return [vars(handler)["metric_fn"] for handler in handlers]


def _rows_of(metric: "Cumulative") -> list[Tensor]:
    """Return one tensor for each of the metric's buffers."""
    buffers = getattr(metric, "_buffers", None) or []
    return [torch.stack([row.as_subclass(Tensor) for row in buffer]) for buffer in buffers if buffer]


def capture(engine: Engine, in_epoch: bool) -> StateDict:
    results: dict[str, object] = {}
    if is_from(engine, "monai", "Workflow"):
        results["best"] = {name: getattr(engine.state, name) for name in _BEST}
    if in_epoch and (metrics := _cumulatives(engine)):
        results["rows"] = [_rows_of(metric) for metric in metrics]
    return results


def restore(engine: Engine, results: StateDict) -> None:
    vars(engine.state).update(results.get("best", {}))
    metrics = _cumulatives(engine)
    rows = results.get("rows", ())
    if len(metrics) != len(rows):
        return
    device = getattr(engine.state, "device", None)
    for metric, tensors in zip(metrics, rows):
        metric.reset()
        if tensors:
            metric.extend(*(tensor.to(device) for tensor in tensors))
