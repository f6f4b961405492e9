"""What ranks vote on in a run, and how that maps to an engine's own stop flags."""

import enum

from ignite.engine import Engine


class Flag(enum.IntFlag):
    NONE = 0
    TERMINATE = enum.auto()
    SKIP_COMPLETED = enum.auto()
    END_EPOCH = enum.auto()
    SKIP_EPOCH_COMPLETED = enum.auto()
    INTERRUPT = enum.auto()
    ACTIVE = enum.auto()
    DONE = enum.auto()
    FINISHED = enum.auto()
    UNFINISHED = enum.auto()
    TRAINS = enum.auto()
    # Requests for a further vote in the next iteration.
    AT_FETCH = enum.auto()
    AT_BATCH_STARTED = enum.auto()
    AT_BATCH_COMPLETED = enum.auto()
    AT_ITERATION_STARTED = enum.auto()


EPOCH_STOPS = Flag.END_EPOCH | Flag.SKIP_EPOCH_COMPLETED
STOPS = Flag.TERMINATE | Flag.SKIP_COMPLETED | EPOCH_STOPS | Flag.INTERRUPT


def take_stops(engine: Engine) -> Flag:
    """The engine's stop flags, which are cleared."""
    run, epoch, interrupt = engine.should_terminate, engine.should_terminate_single_epoch, engine.should_interrupt
    flags = Flag.NONE
    if run:
        engine.should_terminate = False
        flags |= Flag.TERMINATE | (Flag.SKIP_COMPLETED if run == "skip_completed" else Flag.NONE)
    if epoch:
        engine.should_terminate_single_epoch = False
        flags |= Flag.END_EPOCH | (Flag.SKIP_EPOCH_COMPLETED if epoch == "skip_epoch_completed" else Flag.NONE)
    if interrupt:
        engine.should_interrupt = False
        flags |= Flag.INTERRUPT
    return flags


def set_stops(engine: Engine, flags: Flag) -> None:
    engine.should_terminate = "skip_completed" if flags & Flag.SKIP_COMPLETED else bool(flags & Flag.TERMINATE)
    skips = flags & Flag.SKIP_EPOCH_COMPLETED
    engine.should_terminate_single_epoch = "skip_epoch_completed" if skips else bool(flags & Flag.END_EPOCH)
    engine.should_interrupt = bool(flags & Flag.INTERRUPT)
