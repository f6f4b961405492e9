"""Replay: a pass that repeats an earlier one takes its decisions from a record, without meetings.

Note [A plan binds every rank]: a launch on NCCL cannot be taken back, so ranks never guess. A *pass* is a run of
gathers and reduces, such as a forward. At its first meeting the ranks agree on a *plan*, which is the record of an
earlier pass. From then until the plan's next meeting every rank carries out exactly the plan's decisions, in order,
whatever it needs itself. A rank that skips layers serves the decisions in between. One that needs something else
serves all of them, and asks at that meeting, which ends the plan. At each of its meetings the ranks also compare the
digests that the skipped meetings would have compared.

A plan keeps its first and its last meeting. It also keeps the meeting before each *activity*, which is anything that
may wait for other ranks or that changes a shard: a collective of the user's, a meeting of another process group, an
edit. Otherwise a rank that has left the plan could wait at a meeting while another waits in that collective.

Note [Collectives without a meeting]: while no weight is sharded, a rank in backward needs the others only for reduces,
and those can wait. So a plan then holds the user's collectives, such as SyncBatchNorm's, as decisions without a
meeting. A rank whose reduce would come before such a collective, and is not in the plan there, puts the reduce off.
"""

import abc
import dataclasses
from collections.abc import Callable, Mapping, Sequence

from ignite_zero._comm.request import Collective, Differs, Note, Phase, Request

_MOST_PLANS = 64
_LONGEST_PLAN = 100_000  # decisions
Masks = dict[int, int]  # by chunk, a bit mask of its members


class Replayable(abc.ABC):
    """The further methods that a service needs so that its requests can be replayed."""

    @property
    @abc.abstractmethod
    def alive(self) -> bool:
        """Whether the service can still serve."""

    @abc.abstractmethod
    def replay(self, decision: Request, mine: bool) -> int:
        """Carry out a decision of a plan, and return the digest of the state that a meeting would have compared."""

    @abc.abstractmethod
    def layout(self) -> int:
        """Return a digest of what the service can serve. A plan is valid only while this stays the same."""

    @abc.abstractmethod
    def hold(self) -> tuple[object, int]:
        """Return what must stay alive during a plan, and a digest of all that must be equal on all ranks."""

    @abc.abstractmethod
    def contributed(self) -> Masks:
        """Return the gradients that this rank has added to replayed reduces."""

    @abc.abstractmethod
    def confirm(self, everyone: Sequence[Masks] | None) -> None:
        """Drop the gradients that replayed reduces have named and no rank has added to, so that ``.grad`` is ``None``.

        Args:
            everyone: each rank's ``contributed()``, or ``None`` if every named gradient is known to exist.
        """

    @abc.abstractmethod
    def discard(self) -> None:
        """Drop what has been gathered, because the shards did not belong together."""


@dataclasses.dataclass
class _Plan:
    """The decisions of one pass, up to the fence or rendezvous after it.

    Args:
        meetings: the positions of the decisions that take a meeting.
        layouts: by service, its layout when the pass was recorded.
        digest: stands for the decisions and meetings, so that ranks can tell that they have the same plan.
        trusted: whether to offer the plan. One that has not held must be recorded twice in a row to be offered again.
    """

    decisions: list[Request] = dataclasses.field(default_factory=list)
    meetings: set[int] = dataclasses.field(default_factory=set)
    layouts: dict[int, int] = dataclasses.field(default_factory=dict)
    digest: int = 0
    trusted: bool = True


def _essentials(request: Request) -> Request:
    """Return a request or decision without the fields that may differ from step to step."""
    if not request.is_in_a_pass:
        return Request(*request.key)
    if request.differs & Differs.AHEAD:  # the ranks named different chunks, so none was prefetched
        return Request(*request.key, needs=request.needs, bits=request.bits)
    return Request(*request.key, ahead=request.ahead, wants=request.wants, needs=request.needs, bits=request.bits)


def covers(decision: Request, request: Request) -> bool:
    """Return whether a recorded decision does all that a request needs."""
    if decision.phase == Phase.COLLECTIVE:
        return request.phase == Phase.COLLECTIVE
    has_same_key = decision[:5] == request[:5]  # ``key`` would cost two calls
    return has_same_key and not (request.needs & ~decision.needs or request.bits & ~decision.bits)


class Replay:
    """One coordinator's plans. Whether a pass is open, and where it stands in its plan, is the same on all ranks.

    Args:
        services: the coordinator's services, by number.
        activity: returns a count that rises with everything before which a meeting must stay, such as an edit.

    Attributes:
        log: the decisions that have been replayed since the last meeting, each with this rank's state digest then.
    """

    def __init__(self, services: Mapping[int, object], activity: Callable[[], int]) -> None:
        self._services = services
        self._activity = activity
        self._plans: dict[tuple[object, ...], _Plan] = {}
        self.log: list[tuple[Request, int]] = []
        self._key: tuple[object, ...] = ()  # the open pass's key in ``_plans``: ``_before``, and its first request
        # The key and needs of the latest pass's first decision, and then ``True`` if a rendezvous has followed.
        self._before: tuple[object, ...] = ()
        self._open = False  # whether a pass has begun and not ended
        self._plan: _Plan | None = None  # the plan that is being replayed, or has been offered
        self._recording: _Plan | None = None
        self._cursor = 0  # the position of the plan's next decision
        self._held: list[object] = []  # what the plan's services need to have kept alive
        self._exact = True  # whether this rank has asked for just the decisions in the log
        self._served = False  # whether this rank has carried out a decision in the log that it had not asked for
        self._seen: int | None = None  # the activity at the first request after a meeting, or at that meeting

    def services(self) -> dict[int, Replayable]:
        """Return, by number, the services that the log names and that can still serve."""
        found = {}
        for number in sorted({decision.service for decision, _ in self.log}):
            service = self._services.get(number)
            if isinstance(service, Replayable) and service.alive:
                found[number] = service
        return found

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
        """Return what this rank must carry out next, whatever it asks for, or ``None`` if a meeting comes next."""
        plan = self._plan
        if plan is None or self._cursor in plan.meetings:
            return None
        # Activity between a meeting and the next request is safe, as it follows a meeting. Count only from here on.
        if not self.log:
            self._seen = self._activity()
        decision = plan.decisions[self._cursor]
        self._cursor += 1
        self._exact &= decision == request
        self._served |= not covers(decision, request)
        return decision

    def before_meeting(self, request: Request) -> Request:
        """Return the request, with an offer of a plan or a report on the decisions that were replayed."""
        if not self._open:
            return request._replace(replay=self._offer(request)) if request.is_in_a_pass else request
        if not (self._plan or self._recording):
            return request
        notes = request.notes
        if self._activity() != self._seen:
            notes |= Note.ACTIVITY
        elif self._exact:
            notes |= Note.EXACT
        if self._served:
            notes |= Note.SERVED
        states = [state for _, state in self.log]
        return request._replace(replay=hash(tuple(states)), notes=notes)

    def after_meeting(self, decision: Request) -> None:
        """Open, continue or close a pass."""
        replayed = bool(self.log)
        self.log = []
        self._exact = True
        self._served = False
        clean = decision.unanimous and not decision.differs & Differs.STATE
        if not self._open and decision.is_in_a_pass:
            self._open = True
            self._cursor = 1
            if not clean or decision.notes & Note.REPLAY_DIFFERS:  # not all ranks have offered this plan
                self._plan = None
            self._recording = _Plan([_essentials(decision)], meetings={0}) if clean and not self._plan else None
            self._before = (decision.key, decision.needs)
        elif not self._open:
            if decision.phase == Phase.RENDEZVOUS:
                self._before = (*self._before[:2], True)
        elif self._plan:
            self._follow(self._plan, decision, clean, replayed)
        elif self._recording:
            self._record(self._recording, decision, clean)
        if not decision.is_in_a_pass:
            self._open = False
            self._plan = None
            self._recording = None
        if self._plan or self._recording:
            self._seen = self._activity()
        if not self._plan:
            self._held = []

    def _offer(self, request: Request) -> int:
        """Offer the plan for a pass that starts with ``request``.

        Return a digest of the plan and of the state that it will read, or 0 if there is no plan to offer.
        """
        self._key = (self._before, _essentials(request))
        self._held = []
        plan = self._plans.get(self._key)
        if plan is None or not plan.trusted or not plan.layouts:
            return 0
        digests = []
        for number, layout in plan.layouts.items():
            service = self._services.get(number)
            if not isinstance(service, Replayable) or service.layout() != layout:
                return 0
            held, digest = service.hold()
            self._held += [service, held]
            digests.append(digest)
        self._plan = plan
        return hash((plan.digest, *digests))

    def _follow(self, plan: _Plan, decision: Request, clean: bool, replayed: bool) -> None:
        """Pass one of the plan's meetings, and drop the plan if it no longer holds.

        A plan holds while its meetings come out as recorded, and some rank needs just the decisions between them.
        """
        expected = plan.decisions[self._cursor]
        self._cursor += 1
        as_recorded = clean and _essentials(decision) == expected and not decision.notes & Note.REPLAY_DIFFERS
        if not as_recorded or (replayed and not decision.notes & Note.EXACT):
            plan.trusted = False
            self._plan = None

    def _record(self, plan: _Plan, decision: Request, clean: bool) -> None:
        """Add a decision to the plan that is being recorded, and store the plan if the decision ends the pass."""
        if not clean or len(plan.decisions) == _LONGEST_PLAN:
            self._recording = None
            return
        if decision.notes & Note.ACTIVITY:  # the decision before the activity keeps its meeting
            plan.meetings.add(len(plan.decisions) - 1)
        plan.decisions.append(_essentials(decision))
        may_gather = decision.phase == Phase.COLLECTIVE and decision.bits & Collective.MAY_GATHER
        if may_gather or not decision.is_in_a_pass:
            plan.meetings.add(len(plan.decisions) - 1)
        if not decision.is_in_a_pass:
            self._store(plan)

    def _store(self, plan: _Plan) -> None:
        """Keep a finished plan under the open pass's key, unless one of its services cannot be replayed."""
        for number in sorted({recorded.service for recorded in plan.decisions[:-1] if recorded.service}):
            service = self._services.get(number)
            if not isinstance(service, Replayable):
                return
            plan.layouts[number] = service.layout()
        plan.digest = hash((*plan.decisions, *sorted(plan.meetings)))
        earlier = self._plans.pop(self._key, None)
        plan.trusted = earlier is None or earlier.digest == plan.digest
        self._plans[self._key] = plan
        if len(self._plans) > _MOST_PLANS:
            oldest = next(iter(self._plans))
            del self._plans[oldest]
