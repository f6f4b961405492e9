"""Sending named numbers to any of Ignite's loggers. Each has its own calls, but all can log an engine's metrics."""

from collections.abc import Callable, Mapping
from typing import Any

from ignite.engine import Engine, Events
from ignite.handlers import FBResearchLogger, ProgressBar, TensorboardLogger
from ignite.handlers.base_logger import BaseLogger

Logger = BaseLogger | FBResearchLogger


class Outlet:
    """The way to one logger. The numbers become the metrics of an engine that never runs, and only fires an event.

    Attributes:
        writer: TensorBoard's writer, which also takes pictures and histograms; ``None`` for any other logger.
    """

    def __init__(self, logger: Logger, tag: str) -> None:
        if not isinstance(logger, Logger):
            raise TypeError(
                "ZeroStatsHandler works only with TensorboardLogger and Ignite's other loggers, not "
                f"{type(logger).__name__}. Derive a logger of your own from Ignite's BaseLogger."
            )
        self.writer = logger.writer if isinstance(logger, TensorboardLogger) else None
        self._logger = logger  # Outlets are looked up by the logger's id, which must not be used again.
        self._tag = tag
        self._engine = Engine(lambda engine, batch: None)
        self._print: Callable[[str], None] | None = None  # for the loggers that write lines of text
        if isinstance(logger, ProgressBar):
            self._print = logger.log_message
        elif isinstance(logger, FBResearchLogger):
            self._print = logger.logger.info
        else:
            logger.attach_output_handler(
                self._engine,
                Events.COMPLETED,
                tag=tag,
                metric_names="all",
                global_step_transform=lambda engine, event: engine.state.iteration,
            )

    def log(self, numbers: Mapping[str, float], step: int) -> None:
        """Log the numbers at a step."""
        if not numbers:
            return
        if self._print:
            text = "  ".join(f"{name}: {value:.4g}" for name, value in numbers.items())
            self._print(f"{self._tag} [{step}] {text}")
        else:
            self._engine.state.metrics = _grouped(numbers)
            self._engine.state.iteration = int(step)
            self._engine.fire_event(Events.COMPLETED)


def _grouped(numbers: Mapping[str, float]) -> dict[str, Any]:
    """Return the numbers as metrics. What comes before a name's first slash becomes its group in the logger."""
    metrics: dict[str, Any] = {}
    for name, value in numbers.items():
        group, _, name_in_group = name.partition("/")
        if name_in_group:
            metrics.setdefault(group, {})[name_in_group] = value
        else:
            metrics[name] = value
    return metrics
