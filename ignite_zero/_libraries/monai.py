"""What a MONAI trainer keeps outside any ``state_dict``: its best score so far, and the rows in its metrics."""

from typing import Any

import torch
from ignite.engine import Engine
from ignite.metrics import Metric
from torch import Tensor

from ignite_zero._libraries.classes import is_from
from ignite_zero._tree import StateDict

_BEST_SCORE = ("best_metric", "best_metric_epoch")  # attributes of the engine's state
_LOGGERS = ("StatsHandler", "TensorBoardHandler", "MLFlowHandler")


def best_score_of(engine: Engine) -> StateDict | None:
    """Return the attributes of the engine's state that hold the best score, or ``None`` if it is not MONAI's."""
    if not is_from(engine, "monai", "Workflow"):
        return None
    return {name: getattr(engine.state, name) for name in _BEST_SCORE}


def rows_of(metrics: list[Metric]) -> list[list[Tensor]]:
    """Return what each of MONAI's among the metrics has collected in this epoch: one tensor for each of its buffers."""
    found = []
    for cumulative in _cumulatives_in(metrics):
        buffers = [buffer for buffer in getattr(cumulative, "_buffers", None) or [] if buffer]
        found.append([_stacked(buffer) for buffer in buffers])
    return found


def restore_rows(metrics: list[Metric], rows: list[list[Tensor]], device: torch.device | None) -> None:
    """Put back the result of ``rows_of``, unless the number of MONAI's metrics has changed."""
    cumulatives = _cumulatives_in(metrics)
    if len(cumulatives) != len(rows):
        return
    for cumulative, tensors in zip(cumulatives, rows):
        cumulative.reset()
        if tensors:
            cumulative.extend(*(tensor.to(device) for tensor in tensors))


def only_reports(obj: object) -> bool:
    """Return whether ``obj`` is one of MONAI's loggers, or the function with which a trainer notes its best score."""
    is_logger = any(is_from(obj, "monai", name) for name in _LOGGERS)
    return is_logger or getattr(obj, "__qualname__", "") == "Workflow._register_metrics.<locals>._compare_metrics"


def _cumulatives_in(metrics: list[Metric]) -> list[Any]:
    """Return MONAI's own metrics, which collect the rows, from the handlers that make Ignite metrics of them."""
    return [vars(metric)["metric_fn"] for metric in metrics if is_from(metric, "monai", "IgniteMetricHandler")]


def _stacked(rows: list[Tensor]) -> Tensor:
    return torch.stack([row.as_subclass(Tensor) for row in rows])  # A MetaTensor would not load without code.
