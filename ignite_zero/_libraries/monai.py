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


def metrics_with_rows(metrics: list[Metric]) -> list[Metric]:
    """Return those of the metrics that are handlers around one of MONAI's own metrics, which collects rows."""
    return [metric for metric in metrics if is_from(metric, "monai", "IgniteMetricHandler")]


def rows_of(metric: Metric) -> list[Tensor]:
    """Return what one of ``metrics_with_rows`` has collected in this epoch: one tensor for each of its buffers."""
    buffers = getattr(_cumulative_in(metric), "_buffers", None) or []
    return [_stacked(buffer) for buffer in buffers if buffer]


def restore_rows(metric: Metric, rows: list[Tensor], device: torch.device | None) -> None:
    """Put back the result of ``rows_of``."""
    cumulative = _cumulative_in(metric)
    cumulative.reset()
    if rows:
        cumulative.extend(*(tensor.to(device) for tensor in rows))


def only_reports(obj: object) -> bool:
    """Return whether ``obj`` is one of MONAI's loggers, or the function with which a trainer notes its best score."""
    is_logger = any(is_from(obj, "monai", name) for name in _LOGGERS)
    return is_logger or getattr(obj, "__qualname__", "") == "Workflow._register_metrics.<locals>._compare_metrics"


def _cumulative_in(metric: Metric) -> Any:
    return vars(metric)["metric_fn"]


def _stacked(rows: list[Tensor]) -> Tensor:
    return torch.stack([row.as_subclass(Tensor) for row in rows])  # A MetaTensor would not load without code.
