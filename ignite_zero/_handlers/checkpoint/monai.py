"""What a MONAI trainer keeps outside any ``state_dict``: its best score so far, and the rows in its metrics."""

from typing import TYPE_CHECKING

import torch
from ignite.engine import Engine
from torch import Tensor

from ignite_zero._checkpoint.objects import is_from
from ignite_zero._handlers.metrics import attached_metrics
from ignite_zero._tree import StateDict

if TYPE_CHECKING:
    from monai.metrics import Cumulative

_BEST = ("best_metric", "best_metric_epoch")


def _cumulatives(engine: Engine) -> list["Cumulative"]:
    handlers = (each for each in attached_metrics(engine) if is_from(each, "monai", "IgniteMetricHandler"))
    return [vars(each)["metric_fn"] for each in handlers]


def capture(engine: Engine, in_epoch: bool) -> StateDict:
    best = {name: getattr(engine.state, name) for name in _BEST} if is_from(engine, "monai", "Workflow") else {}
    buffers = [getattr(each, "_buffers", None) or [] for each in _cumulatives(engine) if in_epoch]
    rows = [[torch.stack([row.as_subclass(Tensor) for row in it]) for it in each if it] for each in buffers]
    return {key: value for key, value in {"best": best, "rows": rows}.items() if value}


def restore(engine: Engine, results: StateDict) -> None:
    vars(engine.state).update(results.get("best", {}))
    metrics, rows = _cumulatives(engine), results.get("rows", ())
    for metric, tensors in zip(metrics, rows) if len(metrics) == len(rows) else ():
        metric.reset()
        if tensors:
            metric.extend(*(each.to(getattr(engine.state, "device", None)) for each in tensors))
