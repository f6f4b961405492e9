"""The ``EPOCH_COMPLETED`` that a resumed run fires for an epoch whose iterations all ran in another process.

That happens if the checkpoint was saved between an epoch's last iteration and the event. The event cannot be left out,
since schedulers step there and validations run there. But a handler may look for results that no checkpoint holds, such
as a list of the epoch's losses. If such a handler only reports, it is skipped. The failure of any other ends the run.
"""

import inspect
import warnings
from typing import Any

from ignite.engine import Engine, Events
from ignite.exceptions import NotComputableError
from ignite.handlers import FBResearchLogger
from ignite.handlers.base_logger import BaseHandler
from ignite.metrics import Metric

from ignite_zero import _ignite
from ignite_zero._engine.extension import extension_of
from ignite_zero._libraries import monai

# What handlers raise when they look for results that were not kept.
_MISSING_RESULTS = (NotComputableError, LookupError, ArithmeticError, TypeError, ValueError, AttributeError)


def complete_epoch(engine: Engine, iterations: int, last_output: Any) -> None:
    """Fire ``EPOCH_COMPLETED`` for an epoch of so many iterations."""
    sync = extension_of(engine).sync
    if sync:
        sync.iterations = iterations
    engine.state.output = last_output
    table = _ignite.handlers.get(engine)
    event = Events.EPOCH_COMPLETED
    epoch = engine.state.epoch
    table[event] = [(_GuardedHandler(handler, epoch), args, kwargs) for handler, args, kwargs in table[event]]
    try:
        engine.fire_event(event)
    finally:
        table[event] = [(_unguarded(handler), args, kwargs) for handler, args, kwargs in table[event]]


class _GuardedHandler:
    """Stands for a handler during the event, and explains its failure."""

    def __init__(self, handler: _ignite.Handler, epoch: int) -> None:
        self.handler = handler
        self._epoch = epoch
        # With this attribute, remove_event_handler still finds the user's handler.
        setattr(self, _ignite.WRAPPED_HANDLER, getattr(handler, _ignite.WRAPPED_HANDLER, lambda: handler))

    def __call__(self, *args: Any, **kwargs: Any) -> None:
        try:
            self.handler(*args, **kwargs)
        except _MISSING_RESULTS as error:
            found = (
                f"The checkpoint was saved just before the end of epoch {self._epoch}, so resuming fired its "
                f"EPOCH_COMPLETED. A handler raised {error!r}"
            )
            if not _only_reports(self.handler):
                raise RuntimeError(
                    f"{found}. Let the handler cope with an epoch of which it saw no iteration, and resume again. To "
                    "have later checkpoints restore what it reads, keep that in an Ignite metric or in to_save."
                ) from error
            warnings.warn(
                f"{found}, and was passed over. To avoid this, save at EPOCH_COMPLETED too, or let the handler cope "
                "with an epoch of which it saw no iteration.",
                stacklevel=2,
            )


def _unguarded(handler: _ignite.Handler) -> _ignite.Handler:
    return handler.handler if isinstance(handler, _GuardedHandler) else handler


def _only_reports(handler: _ignite.Handler) -> bool:
    """Return whether a handler is known to change nothing in training: that of a metric or of a logger."""
    owner = _ignite.owner_of(handler)
    if owner is None:
        owner = inspect.unwrap(handler)
    return isinstance(owner, Metric | BaseHandler | FBResearchLogger) or monai.only_reports(owner)
