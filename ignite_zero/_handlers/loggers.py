"""Sending named numbers to any of Ignite's loggers. Each has its own calls, but all can log an engine's metrics."""

from collections.abc import Callable, Mapping

from ignite.engine import Engine, Events
from ignite.handlers import FBResearchLogger, ProgressBar, TensorboardLogger
from ignite.handlers.base_logger import BaseLogger

Logger = BaseLogger | FBResearchLogger


class Outlet:
    """One logger, with the numbers as the metrics of an engine that never runs.

    Attributes:
        writer: TensorBoard's, which also takes pictures and histograms; ``None`` for any other logger.
    """

    def __init__(self, logger: Logger, tag: str) -> None:
        if not isinstance(logger, Logger):
            raise TypeError(
                "ZeroStatsHandler works only with TensorboardLogger and Ignite's other loggers, not "
                f"{type(logger).__name__}. Derive a logger of your own from Ignite's BaseLogger."
            )
        self.writer = logger.writer if isinstance(logger, TensorboardLogger) else None
        self._logger = logger
        self._tag = tag
        self._engine = Engine(lambda *_: None)
        self._print: Callable[[str], None] | None = None
        if isinstance(logger, FBResearchLogger | ProgressBar):
            self._print = logger.log_message if isinstance(logger, ProgressBar) else logger.logger.info
        else:
            options = {"metric_names": "all", "global_step_transform": lambda engine, _: engine.state.iteration}
            logger.attach_output_handler(self._engine, Events.COMPLETED, tag=tag, **options)

    def log(self, numbers: Mapping[str, float], step: int) -> None:
        """What comes before the first slash of a name is its group, for the loggers that have groups."""
        if numbers and self._print:
            self._print(f"{self._tag} [{step}] " + "  ".join(f"{name}: {it:.4g}" for name, it in numbers.items()))
        elif numbers:
            state = self._engine.state
            state.metrics, state.iteration = {}, int(step)
            for name, value in numbers.items():
                group, _, rest = name.partition("/")
                if rest:
                    state.metrics.setdefault(group, {})[rest] = value
                else:
                    state.metrics[group] = value
            self._engine.fire_event(Events.COMPLETED)
