"""The events that ``ZeroUpdate`` adds to a trainer."""

from ignite.engine import EventEnum


class ZeroEvents(EventEnum):
    """Events that ``ZeroUpdate`` fires on every rank, before the iteration's ``ITERATION_COMPLETED`` handlers.

    A filter such as ``every=`` counts the event itself: ``STEP_COMPLETED(every=10)`` is every tenth step.

    Examples:
        .. code-block:: python

            trainer.add_event_handler(ZeroEvents.STEP_COMPLETED, lambda: scheduler.step())
    """

    BACKWARD_COMPLETED = "zero_backward_completed"
    """After each micro-batch's backward. Counted by ``state.iteration``."""
    STEP_COMPLETED = "zero_step_completed"
    """After the weights were updated. Counted by ``state.zero_steps``."""
    STEP_SKIPPED = "zero_step_skipped"
    """Instead of ``STEP_COMPLETED`` when fp16 gradients overflowed, when ``skip_nonfinite`` applied, or when the
    window had no loss or a ``loss_weight`` of 0. Counted by ``state.zero_skipped_steps``."""


# For each event, the attribute of the engine's state that counts it.
COUNTERS = {
    ZeroEvents.BACKWARD_COMPLETED: "iteration",
    ZeroEvents.STEP_COMPLETED: "zero_steps",
    ZeroEvents.STEP_SKIPPED: "zero_skipped_steps",
}
