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
# For each of an engine's stop attributes: its flag, and the value and flag with which it also skips an event.
_ATTRIBUTES = {
    "should_terminate": (Flag.TERMINATE, "skip_completed", Flag.SKIP_COMPLETED),
    "should_terminate_single_epoch": (Flag.END_EPOCH, "skip_epoch_completed", Flag.SKIP_EPOCH_COMPLETED),
    "should_interrupt": (Flag.INTERRUPT, None, Flag.NONE),
}


def take_stops(engine: Engine) -> Flag:
    """Return the engine's stop flags, and clear them."""
    flags = Flag.NONE
    for name, (stop, skipping, skip) in _ATTRIBUTES.items():
        if value := getattr(engine, name):
            setattr(engine, name, False)
            flags |= stop | (skip if value == skipping else Flag.NONE)
    return flags


def set_stops(engine: Engine, flags: Flag) -> None:
    for name, (stop, skipping, skip) in _ATTRIBUTES.items():
        setattr(engine, name, skipping if flags & skip else bool(flags & stop))
