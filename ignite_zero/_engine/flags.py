"""What ranks vote on in a run, and how that maps to an engine's own stop attributes."""

import enum
from typing import NamedTuple

from ignite.engine import Engine


class Flag(enum.IntFlag):
    """What a rank says in a vote. The result of a vote is the union of all ranks' flags."""

    NONE = 0
    # Stops, as asked for by terminate(skip_completed), terminate_epoch(skip_epoch_completed) and interrupt().
    TERMINATE = enum.auto()
    SKIP_COMPLETED = enum.auto()
    END_EPOCH = enum.auto()
    SKIP_EPOCH_COMPLETED = enum.auto()
    INTERRUPT = enum.auto()
    # Inside an epoch: the rank still has batches, or has run out.
    ACTIVE = enum.auto()
    DONE = enum.auto()
    # After an epoch: the rank has reached max_epochs or max_iters, or has not.
    FINISHED = enum.auto()
    UNFINISHED = enum.auto()
    # The rank's last iteration has produced gradients or stepped an optimizer.
    TRAINS = enum.auto()
    # Requests for a further vote in the next iteration: as soon as the batch is fetched, or after an event's handlers.
    AT_FETCH = enum.auto()
    AT_BATCH_STARTED = enum.auto()
    AT_BATCH_COMPLETED = enum.auto()
    AT_ITERATION_STARTED = enum.auto()


EPOCH_STOPS = Flag.END_EPOCH | Flag.SKIP_EPOCH_COMPLETED
STOPS = Flag.TERMINATE | Flag.SKIP_COMPLETED | EPOCH_STOPS | Flag.INTERRUPT


class _StopAttribute(NamedTuple):
    """An attribute of an engine that asks for a stop. It is ``True``, or ``skip_value`` to skip an event as well."""

    name: str
    flag: Flag
    skip_value: str | None
    skip_flag: Flag


_STOP_ATTRIBUTES = (
    _StopAttribute("should_terminate", Flag.TERMINATE, "skip_completed", Flag.SKIP_COMPLETED),
    _StopAttribute("should_terminate_single_epoch", Flag.END_EPOCH, "skip_epoch_completed", Flag.SKIP_EPOCH_COMPLETED),
    _StopAttribute("should_interrupt", Flag.INTERRUPT, None, Flag.NONE),
)


def take_stops(engine: Engine) -> Flag:
    """Return the stops that the engine has been asked for, and clear its attributes."""
    flags = Flag.NONE
    for attribute in _STOP_ATTRIBUTES:
        value = getattr(engine, attribute.name)
        if value:
            setattr(engine, attribute.name, False)
            flags |= attribute.flag
            if value == attribute.skip_value:
                flags |= attribute.skip_flag
    return flags


def set_stops(engine: Engine, flags: Flag) -> None:
    """Set the engine's stop attributes to exactly the stops among ``flags``."""
    for attribute in _STOP_ATTRIBUTES:
        if flags & attribute.skip_flag:
            setattr(engine, attribute.name, attribute.skip_value)
        else:
            setattr(engine, attribute.name, bool(flags & attribute.flag))
