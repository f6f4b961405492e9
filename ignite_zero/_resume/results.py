"""What an engine has computed so far that its handlers are likely to read: its metrics and its last output."""

from typing import Any

import numpy
from ignite.engine import Engine

from ignite_zero._checkpoint.capture import portable
from ignite_zero._engine.metrics import attached_metrics
from ignite_zero._libraries import monai
from ignite_zero._resume import metric_sums
from ignite_zero._resume.metric_names import MetricLabel, labels_of, paired
from ignite_zero._resume.small_state import MOST_ITEMS, is_small_and_plain
from ignite_zero._tree import StateDict, Stateful


def capture(engine: Engine, in_epoch: bool) -> StateDict:
    """Return the engine's results, as far as they load without running code.

    The keys are ``"metrics"``, ``"output"``, ``"sums"``, and ``"names"`` for the metrics of those sums. With MONAI
    there are also ``"best"``, ``"rows"`` and ``"row_labels"``.
    """
    results: dict[str, object] = {
        "metrics": _plain_metrics(engine),
        "output": _plain_parts(engine.state.output) if in_epoch else None,
    }
    best_score = monai.best_score_of(engine)
    if best_score is not None:
        results["best"] = best_score
    metrics = attached_metrics(engine)
    results["names"] = [label.names for label in labels_of(engine, metrics)]
    with_rows = monai.metrics_with_rows(metrics)
    if with_rows and in_epoch:
        results["rows"] = [monai.rows_of(metric) for metric in with_rows]
        results["row_labels"] = [tuple(label) for label in labels_of(engine, with_rows)]
    return {**portable(results), "sums": metric_sums.capture(engine, in_epoch)}


def restore(engine: Engine, results: StateDict) -> None:
    """Put back the metrics' values, and what MONAI keeps. The sums and the output are put back where they are due."""
    engine.state.metrics.update(results.get("metrics", {}))
    vars(engine.state).update(results.get("best", {}))
    if "rows" in results:
        _restore_rows(engine, results)


def _restore_rows(engine: Engine, results: StateDict) -> None:
    metrics = monai.metrics_with_rows(attached_metrics(engine))
    labels = labels_of(engine, metrics)
    rows = results["rows"]
    if "row_labels" in results:
        pairs = paired(labels, [MetricLabel(*label) for label in results["row_labels"]])
    else:  # The checkpoint has only the order.
        pairs = {index: index for index in range(len(rows))} if len(rows) == len(metrics) else {}
    for index, saved_index in pairs.items():
        monai.restore_rows(metrics[index], rows[saved_index], getattr(engine.state, "device", None))


def restore_sums(engine: Engine, results: StateDict, loaded: list[Stateful]) -> None:
    """Put back the sums of the engine's metrics. Those among ``loaded`` have had their state already."""
    sums = results.get("sums", [])
    names = results.get("names") or [[] for _ in sums]
    labels = [MetricLabel(class_name, own_names) for (class_name, _), own_names in zip(sums, names)]
    metric_sums.restore(engine, sums, labels, loaded)


def _plain_metrics(engine: Engine) -> StateDict:
    metrics = {}
    for name, result in engine.state.metrics.items():
        value = result.item() if isinstance(result, numpy.generic) else result
        if is_small_and_plain((name, value)):
            metrics[name] = value
    return metrics


def _plain_parts(output: Any) -> Any:
    """Return the output with ``None`` for each item that is large or not plain, such as the logits beside a loss."""
    if type(output) is dict and is_small_and_plain(list(output)):
        return {key: _plain_parts(value) for key, value in output.items()}
    if type(output) in (list, tuple) and len(output) <= MOST_ITEMS:
        return type(output)(_plain_parts(item) for item in output)
    return output if is_small_and_plain(output) else None
