"""The votes of one run of an engine, by which all ranks stop at the same event.

Note [Stops are agreed]: a rank never acts alone on ``terminate``, ``terminate_epoch`` or ``interrupt``. The stop goes
into the next vote, and all ranks act on the result. There is a vote after each iteration. After the events before an
iteration there is one only while some rank has a handler on them, so that a plain loop costs one vote per iteration.
"""

from collections.abc import Callable
from typing import TypeVar

from ignite.engine import Engine

from ignite_zero._comm.group import RankGroup
from ignite_zero._engine.flags import EPOCH_STOPS, STOPS, Flag, set_stops, take_stops

T = TypeVar("T")


class Votes:
    """Holds the votes of one run, and keeps this rank's stops from the engine until all ranks have heard of them.

    Attributes:
        agreed_stops: the stops on which all ranks act.
        extra_votes: the ``AT_...`` flags of the votes that some rank wants in the next iteration.
    """

    def __init__(self, group: RankGroup) -> None:
        self.group = group
        self.agreed_stops = Flag.NONE
        self.extra_votes = Flag.NONE
        self._held_stops = Flag.NONE  # this rank's own stops, which wait for the next vote
        self._deferred: list[Callable[[], None]] = []

    def defer(self, work: Callable[[], None]) -> None:
        """Run ``work`` once, just before the next vote. The other ranks are then sure to come and serve its reads."""
        self._deferred.append(work)

    def _run_deferred(self) -> None:
        while self._deferred:
            work = self._deferred.pop(0)
            work()

    def share(self, label: str, mine: T) -> list[T]:
        """Return every rank's object."""
        self._run_deferred()
        return self.group.share(label, mine)

    def vote(self, label: str, flags: Flag) -> Flag:
        """Return the union of the ranks' flags. The engine's stops are neither sent nor applied."""
        self._run_deferred()
        return Flag(self.group.vote(label, int(flags)))

    def agree(self, engine: Engine, label: str, flags: Flag) -> Flag:
        """Vote with ``flags`` and this rank's stops, apply the stops that any rank asks for, and return the result."""
        self._run_deferred()
        own_stops = self._held_stops | take_stops(engine)
        self._held_stops = Flag.NONE
        result = self.vote(label, flags | own_stops)
        self._held_stops = take_stops(engine)  # A signal handler may have asked for a stop during the vote.
        self.extra_votes = result
        self.apply_stops(engine, result)
        return result

    def hold_stops(self, engine: Engine) -> None:
        """Take this rank's new stops from the engine, and keep them for the next vote."""
        if self.group.size > 1:
            self._held_stops |= take_stops(engine) & ~self.agreed_stops
            self.apply_stops(engine, self.agreed_stops)

    def apply_stops(self, engine: Engine, flags: Flag) -> None:
        """Have the engine act on the stops among ``flags``, which all ranks must have."""
        self.agreed_stops = flags & STOPS
        set_stops(engine, flags)

    def forget_last_epoch(self) -> None:
        """Drop the stops that applied to the epoch that has ended."""
        self.agreed_stops = Flag.NONE
        self._held_stops &= ~EPOCH_STOPS
