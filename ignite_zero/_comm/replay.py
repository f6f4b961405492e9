"""Replay: a pass that repeats an earlier one takes its decisions from a record, without meetings.

Note [A plan binds every rank]: a launch on NCCL cannot be taken back, so ranks never guess. A *pass* is a run of
gathers and reduces, such as a forward. At its first meeting the ranks agree on a *plan*, which is the record of an
earlier pass. From then until the plan's next meeting every rank carries out exactly the plan's decisions, in order,
whatever it needs itself. A rank that skips layers serves the decisions in between. One that needs something else
serves all of them, and asks at that meeting, which ends the plan. The ranks then check what meetings would have.

Besides the first and the last, a meeting stays before anything that may wait for other ranks or that changes a shard:
a collective of the user's, a meeting of another process group, an edit. Otherwise a rank that has left the plan could
wait at a meeting while another waits in that collective.

Note [Collectives without a meeting]: while no weight is sharded, a rank in backward needs the others only for reduces,
and those can wait. So a plan then holds the user's collectives, such as SyncBatchNorm's, as decisions without a
meeting. A rank whose reduce would come before such a collective, and is not in the plan there, puts the reduce off.
"""

import abc
import dataclasses
from collections.abc import Callable, Mapping, Sequence

from ignite_zero._comm.request import Collective, Differs, Note, Phase, Request

_MOST_PLANS, _LONGEST_PLAN = 64, 100_000
Masks = dict[int, int]  # by chunk, a set of its members


class Replayable(abc.ABC):
    """What a service adds for its requests to be replayed."""

    @property
    @abc.abstractmethod
    def alive(self) -> bool:
        """Whether it can still serve."""

    @abc.abstractmethod
    def replay(self, decision: Request, mine: bool) -> int:
        """Carry out a decision of a plan, and return the digest of the state that a meeting would have compared."""

    @abc.abstractmethod
    def layout(self) -> int:
        """A digest of what it can serve."""

    @abc.abstractmethod
    def hold(self) -> tuple[object, int]:
        """All that it must keep alive in order to serve, and a digest of all that must be equal on all ranks."""

    @abc.abstractmethod
    def contributed(self) -> Masks:
        """The gradients that this rank has added to replayed reduces."""

    @abc.abstractmethod
    def confirm(self, everyone: Sequence[Masks] | None) -> None:
        """Take back the gradients that no rank has added to. ``None`` says that there are none."""

    @abc.abstractmethod
    def discard(self) -> None:
        """Drop what has been gathered, because the shards did not belong together."""


@dataclasses.dataclass
class _Plan:
    """The decisions of one pass, up to the fence or rendezvous after it.

    Args:
        meetings: the positions of the decisions that take a meeting.
        layouts: by service, its layout when the pass was recorded.
        trusted: whether to offer it. A plan that has not held must be recorded twice in a row to be offered again.
    """

    decisions: list[Request] = dataclasses.field(default_factory=list)
    meetings: set[int] = dataclasses.field(default_factory=set)
    layouts: dict[int, int] = dataclasses.field(default_factory=dict)
    digest: int = 0
    trusted: bool = True


def _essentials(request: Request) -> Request:
    """A request or decision without what may differ from step to step."""
    if not request.is_in_a_pass:
        return Request(*request.key)
    ahead, wants = (0, 0) if request.differs & Differs.AHEAD else (request.ahead, request.wants)
    return Request(*request.key, ahead=ahead, wants=wants, needs=request.needs, bits=request.bits)


def covers(decision: Request, request: Request) -> bool:
    """Whether a recorded decision does all that a request needs."""
    if decision.phase == Phase.COLLECTIVE:
        return request.phase == Phase.COLLECTIVE
    return decision[:5] == request[:5] and not (request.needs & ~decision.needs or request.bits & ~decision.bits)


class Replay:
    """One coordinator's plans. Whether a pass is open, and where it stands in its plan, is the same on all ranks.

    Args:
        services: by number.
        activity: a count that rises with everything before which a meeting must stay.

    Attributes:
        log: the decisions that have been replayed since the last meeting, each with this rank's state digest then.
    """

    def __init__(self, services: Mapping[int, object], activity: Callable[[], int]) -> None:
        self._services, self._activity = services, activity
        self._plans: dict[tuple[object, ...], _Plan] = {}
        self.log: list[tuple[Request, int]] = []
        self._key: tuple[object, ...] = ()  # of the open pass: what came before it, and its first request
        self._before: tuple[object, ...] = ()
        self._open = False
        self._plan: _Plan | None = None  # the one that is being replayed, or has been offered
        self._recording: _Plan | None = None
        self._cursor = 0
        self._held: list[object] = []
        self._exact = True  # whether this rank has asked for just the decisions in the log
        self._served = False  # whether it has carried out one that it had not asked for
        self._seen: int | None = None  # the activity at the first request after a meeting, or at that meeting

    def services(self) -> dict[int, Replayable]:
        """Those that the log names, and that can still serve."""
        found = {number: self._services.get(number) for number in sorted({each.service for each, _ in self.log})}
        return {number: each for number, each in found.items() if isinstance(each, Replayable) and each.alive}

    @property
    def in_a_pass(self) -> bool:
        return self._open

    def has_collective_before(self, request: Request) -> bool:
        """Return whether the plan comes to a collective without a meeting before it can serve ``request``."""
        plan = self._plan
        if plan is None:
            return False
        position = self._cursor
        while position not in plan.meetings and not covers(plan.decisions[position], request):
            if plan.decisions[position].phase == Phase.COLLECTIVE:
                return True
            position += 1
        return False

    def next_decision(self, request: Request) -> Request | None:
        """What this rank must carry out next, whatever it asks for, or ``None`` if a meeting comes next."""
        plan = self._plan
        if plan is None or self._cursor in plan.meetings:
            return None
        # The plan has kept the last meeting for any activity that follows it. Count new activity from here.
        if not self.log:
            self._seen = self._activity()
        decision = plan.decisions[self._cursor]
        self._cursor += 1
        self._exact &= decision == request
        self._served |= not covers(decision, request)
        return decision

    def before_meeting(self, request: Request) -> Request:
        """The request, with an offer of a plan or a report on the decisions that were replayed."""
        if not self._open:
            return request._replace(replay=self._offer(request)) if request.is_in_a_pass else request
        if not (self._plan or self._recording):
            return request
        active = self._activity() != self._seen
        notes = request.notes
        if active:
            notes |= Note.ACTIVITY
        elif self._exact:
            notes |= Note.EXACT
        if self._served:
            notes |= Note.SERVED
        return request._replace(replay=hash(tuple([state for _, state in self.log])), notes=notes)

    def after_meeting(self, decision: Request) -> None:
        """Open, continue or close a pass."""
        replayed, self.log, self._exact, self._served = bool(self.log), [], True, False
        clean = decision.unanimous and not decision.differs & Differs.STATE
        if not self._open and decision.is_in_a_pass:
            self._open, self._cursor = True, 1
            if not clean or decision.notes & Note.REPLAY_DIFFERS:
                self._plan = None
            self._recording = _Plan([_essentials(decision)], {0}) if clean and not self._plan else None
            self._before = (decision.key, decision.needs)
        elif not self._open:
            self._before = (*self._before[:2], True) if decision.phase == Phase.RENDEZVOUS else self._before
        elif self._plan:
            self._follow(self._plan, decision, clean, replayed)
        elif self._recording:
            self._record(self._recording, decision, clean)
        if not decision.is_in_a_pass:
            self._open, self._plan, self._recording = False, None, None
        if self._plan or self._recording:
            self._seen = self._activity()
        if not self._plan:
            self._held = []

    def _offer(self, request: Request) -> int:
        """A digest of the plan for a pass that starts so, and of the state that it will read. 0 stands for none."""
        self._key = (self._before, _essentials(request))
        plan, digests, self._held = self._plans.get(self._key), [], []
        for number, layout in plan.layouts.items() if plan and plan.trusted else ():
            service = self._services.get(number)
            if not isinstance(service, Replayable) or service.layout() != layout:
                return 0
            held, digest = service.hold()
            self._held += service, held
            digests.append(digest)
        if not (plan and digests):
            return 0
        self._plan = plan
        return hash((plan.digest, *digests))

    def _follow(self, plan: _Plan, decision: Request, clean: bool, replayed: bool) -> None:
        """A plan holds while its meetings come out as recorded, and some rank needs just what it says between them."""
        expected, self._cursor = plan.decisions[self._cursor], self._cursor + 1
        as_recorded = clean and _essentials(decision) == expected and not decision.notes & Note.REPLAY_DIFFERS
        if not as_recorded or (replayed and not decision.notes & Note.EXACT):
            plan.trusted, self._plan = False, None

    def _record(self, plan: _Plan, decision: Request, clean: bool) -> None:
        if not clean or len(plan.decisions) == _LONGEST_PLAN:
            self._recording = None
            return
        if decision.notes & Note.ACTIVITY:
            plan.meetings.add(len(plan.decisions) - 1)
        plan.decisions.append(_essentials(decision))
        may_gather = decision.phase == Phase.COLLECTIVE and decision.bits & Collective.MAY_GATHER
        if may_gather or not decision.is_in_a_pass:
            plan.meetings.add(len(plan.decisions) - 1)
        if decision.is_in_a_pass:
            return
        for number in sorted({recorded.service for recorded in plan.decisions[:-1] if recorded.service}):
            if not isinstance(service := self._services.get(number), Replayable):
                return
            plan.layouts[number] = service.layout()
        plan.digest = hash((*plan.decisions, *sorted(plan.meetings)))
        earlier = self._plans.pop(self._key, None)
        plan.trusted = earlier is None or earlier.digest == plan.digest
        self._plans[self._key] = plan
        if len(self._plans) > _MOST_PLANS:
            del self._plans[next(iter(self._plans))]
