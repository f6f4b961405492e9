"""The meeting: ranks agree on every transfer before any of them starts it.

Note [Ranks meet before they transfer]: each rank sends a request for what it needs next. The earliest in step order is
the decision, which all carry out, and ranks that asked for something else ask again. So ranks that run different layers
fall back into step, and every rank launches the same transfers in the same order. There are four kinds of request:

- One for a *service*, such as a gather, which any rank may ask of the others.
- A *fence*, where a rank stays and serves until nobody needs anything earlier.
- A *rendezvous*, such as ``step()``, which every rank must reach. Ranks at different ones get an error.
- One that a rank makes before it leaves the library's reach: for a collective of the user's, or at the script's end.

A pass that repeats an earlier one leaves out most of its meetings: see ``replay.py``.
"""

import collections
import itertools
import threading
import weakref
from collections.abc import Callable
from typing import Any, Protocol

from ignite_zero import _torch
from ignite_zero._comm.connection import Connection
from ignite_zero._comm.missing import by_value
from ignite_zero._comm.replay import Replay, Replayable, covers
from ignite_zero._comm.request import BITS, Differs, Note, Phase, Request, name_digest
from ignite_zero._comm.waits import WaitMonitor

_MICROSECOND = 1e-6
_LONGEST_WAIT = 1 << 38  # microseconds, so that they fit a request's field beside a rank
_MOST_RANKS = 1 << 24
_MOST_AGREED = 4  # gathers that are remembered
_NO_MODEL = (
    "A rank needs a sharded model that another rank does not have. Build, copy and drop sharded models on every rank."
)


class RendezvousListener(Protocol):
    def note_rendezvous(self) -> None:
        """Note that all ranks are at one place, so that this rank has served all that the others did before."""


class Service(Protocol):
    """Something that exists on every rank under one number, and acts when any rank asks."""

    def state_digest(self, request: Request) -> int:
        """Return a digest of the state that must be equal on all ranks for the request to give a true result."""

    def conflict(self, request: Request) -> str:
        """Return the error's message for when the ranks' digests differ."""

    def serve(self, decision: Request, mine: bool) -> object:
        """Carry out a decision, which is ``mine`` if this rank asked for it. All ranks do so at once."""


class _Activity:
    """A count of all that happens between one coordinator's decisions and that a plan must keep a meeting before.

    That is an edit of a shard, a collective of the user's that has no meeting, or a decision of another coordinator.
    """

    decisions_of_all = 0  # of all coordinators in this process

    def __init__(self) -> None:
        self.events = 0  # edits of shards, and collectives of the user's that have no meeting
        self.decisions = 0

    def note_decision(self) -> None:
        self.decisions += 1
        _Activity.decisions_of_all += 1

    def __call__(self) -> int:
        return self.events + self.decisions_of_all - self.decisions


class Alarm:
    """A flag that one rank sets for all, as on SIGTERM.

    Once it is ``raised`` on any rank, it is ``heard`` on every rank after the next rendezvous.
    """

    BIT = 1 << (BITS - 1)
    raised = False
    heard = False


class Coordinator:
    """Holds the meetings of one process group. All models on the group share it.

    Attributes:
        services: the objects that carry out requests, by number.
        numbers: hands out the numbers of services. All ranks must take them in the same order.
        meetings: the count of meetings so far.
        refusals: the count of requests that ended in an error on all ranks.
        agreed: the service, chunk and phase of the latest gathers that all ranks asked for. A repeat of such a use
            needs no meeting. Each transfer empties the list, since its buffers may evict a chunk on some rank.
        lock: held by the thread that uses a model. Autograd has a thread for each device.
        fast_exchange: gives bytes to all ranks and returns the others', in place of the connection's link.
        dropped: by service, what this rank keeps only for the others, until all of them are at one place again.
        rendezvous_listeners: told after each rendezvous.
        working_locally: whether ``RankGroup.run_local`` is running. Its heartbeat thread then goes to the meetings, so
            no other thread may.
        waited: the seconds that this rank has waited in its latest step. Each rendezvous tells the others.
        least_waiting: the rank that has waited least, and so was the slowest, with its seconds.
    """

    def __init__(self, connection: Connection) -> None:
        self.connection = connection
        self.services: weakref.WeakValueDictionary[int, Service] = weakref.WeakValueDictionary()
        self.numbers = itertools.count(1)
        self.holders = itertools.count()  # hands out the numbers of ``Holder`` objects
        self.meetings = 0
        self.refusals = 0
        self.agreed: list[tuple[int, ...]] = []
        self.lock = threading.RLock()
        self.alarm = Alarm()
        self.fast_exchange: Callable[[bytes, float], list[bytes]] | None = None
        self.dropped: dict[int, list[object]] = {}
        self.working_locally = False
        self.rendezvous_listeners: weakref.WeakSet[RendezvousListener] = weakref.WeakSet()
        self.waited = 0.0
        self.least_waiting = (connection.rank, 0.0)
        self.monitor = WaitMonitor(connection)
        # By process group, the asynchronous collectives that have started elsewhere and not yet on this rank.
        self._early_starts: collections.Counter[int] = collections.Counter()
        self._has_bystanders = False  # whether any rank came to the last meeting through ``stand_by``
        self._activity = _Activity()
        self._replay = Replay(self.services, self._activity)

    def note_edit(self) -> None:
        """Note that the user has changed a shard."""
        self._activity.events += 1

    def note_other_collective(self) -> None:
        """Note that the user has started a collective that not all of these ranks take part in."""
        self._activity.events += 1

    def note_agreed(self, service: int, chunk: int, phase: int) -> None:
        """Note a gather that all ranks have asked for. The same use of the chunk then needs no further meeting."""
        self.agreed = [*self.agreed, (service, chunk, phase)][-_MOST_AGREED:]

    def forget_agreed(self) -> None:
        """Have the next use of any chunk take a meeting, since some rank may no longer hold the chunk."""
        self.agreed = []

    @property
    def in_a_pass(self) -> bool:
        return self._replay.in_a_pass

    def must_put_off(self, request: Request) -> bool:
        """Return whether a reduce must wait. See Note [Collectives without a meeting]."""
        return self._replay.has_collective_before(request)

    def ask(self, request: Request, label: str, timeout: float) -> Any:
        """Have a request carried out, or pass a fence. Until the request's turn comes, serve the others' requests.

        Return what the service returns, or ``None`` for a fence or a replayed decision.
        """
        service = self.services[request.service] if request.service else None
        with self.lock:
            if self._follow_plan(request):
                return None
            while True:
                if service:
                    request = request._replace(state=service.state_digest(request))
                decision = self._decide(request, label, timeout)
                mine = decision.key == request.key
                result = self._carry_out(decision, mine, label, timeout)
                if mine:
                    return result

    def rendezvous(self, label: str, flags: int, state: Callable[[], int], timeout: float) -> Request:
        """Serve until every rank has reached ``label``. Return the decision, whose ``bits`` unite all ranks' flags.

        Args:
            state: returns a digest for the ranks to compare. Serving changes the state, so each meeting calls it anew.
        """
        if self.alarm.raised:
            flags |= Alarm.BIT
        own_microseconds = min(int(self.waited / _MICROSECOND), _LONGEST_WAIT)
        waited = own_microseconds * _MOST_RANKS + self.connection.rank
        request = Request(Phase.RENDEZVOUS, argument=name_digest(label), waited=waited, bits=flags)
        with self.lock:
            decision = self._wait_for_all(lambda: request._replace(state=state()), label, timeout)
            self.agreed = []
            for listener in list(self.rendezvous_listeners):
                listener.note_rendezvous()
        microseconds, rank = divmod(decision.waited, _MOST_RANKS)
        self.least_waiting = (rank, microseconds * _MICROSECOND)
        if decision.bits & Alarm.BIT:
            self.alarm.heard = True
            decision = decision._replace(bits=decision.bits ^ Alarm.BIT)
        return decision

    def before_collective(self, request: Request, label: str, timeout: float) -> Request | None:
        """Serve until every rank is about to enter a collective. Return the decision, if it took a meeting."""
        with self.lock:
            if self._takes_early_start(request) or self._follow_plan(request):
                return None
            return self._wait_for_all(lambda: request, label, timeout)

    def stand_by(self, label: str, timeout: float) -> bool:
        """Come to a meeting at which another rank waits. Return whether that rank was waiting to be served."""
        request = Request(Phase.STANDBY, notes=Note.STANDING_BY)
        with self.lock:
            self._follow_plan(request)
            decision = self._decide(request, label, timeout)
            self._carry_out(decision, False, label, timeout)
        return decision.phase < Phase.COLLECTIVE

    def serve_to_the_end(self, label: str, timeout: float) -> None:
        """Serve until the script has ended on every rank."""
        with self.lock:
            self._wait_for_all(lambda: Request(Phase.END), label, timeout)

    def _wait_for_all(self, make_request: Callable[[], Request], label: str, timeout: float) -> Request:
        """Serve until all ranks make the same request. Raise on all if they are at places that wait for each other."""
        self._follow_plan(make_request())
        while True:
            request = make_request()
            decision = self._decide(request, label, timeout)
            if decision.phase < Phase.COLLECTIVE:
                self._carry_out(decision, False, label, timeout)
            elif decision.unanimous:
                self.dropped.clear()
                return decision
            elif decision.is_asynchronous_collective:
                if self._takes_early_start(request):
                    return decision
            elif not decision.notes & Note.STANDING_BY:
                raise RuntimeError(
                    f"The ranks are out of step: {self._all_labels(label, timeout)}. Each of these must be reached on "
                    "every rank and in the same order, so do not call or attach them on some ranks only. For uneven "
                    "training data, use ZeroJoin."
                )

    def _takes_early_start(self, request: Request) -> bool:
        """Return whether a meeting has let this collective start already, and if so use up that permission.

        A rank may start an asynchronous collective without waiting for the others. They start it later, with no
        further meeting.
        """
        if request.phase != Phase.COLLECTIVE or not self._early_starts[request.argument]:
            return False
        self._early_starts[request.argument] -= 1
        return True

    def meet(self, request: Request, label: str, timeout: float) -> Request:
        """Send a request to all ranks, and return the merge of all of theirs."""
        link = self.connection.link
        if link.size == 1:
            return request
        self.meetings += 1
        self.monitor.meeting = self.meetings
        with (
            self.connection.waiting_for(label, timeout) as seconds,
            _torch.profiled("ignite_zero::wait", f"at {label}"),
        ):
            if self._has_bystanders:
                self.monitor.publish(label)
            if self.fast_exchange:
                data = request.pack()
                for received in self.fast_exchange(data, seconds):
                    if received != data:
                        request = request.merge(Request.unpack(received))
                return request
            for distance in link.distances():
                received = link.pass_on(request.pack(), distance, seconds)
                request = request.merge(Request.unpack(received))
            return request

    def _follow_plan(self, request: Request) -> bool:
        """Carry out the plan's decisions up to one that covers ``request``. Return false if a meeting comes first."""
        while True:
            decision = self._replay.next_decision(request)
            if decision is None:
                return False
            self.connection.raise_if_failed()
            self._activity.note_decision()
            mine = covers(decision, request)
            service = self.services.get(decision.service)
            if isinstance(service, Replayable) and service.alive:
                with _torch.internal_ops(), self.connection.transferring():
                    self._replay.log.append((decision, service.replay(decision, mine)))
            else:  # a collective, or a model that is gone. If other ranks still serve that, the logs will differ.
                self._replay.log.append((decision, 0))
            if mine:
                return True

    def _decide(self, request: Request, label: str, timeout: float) -> Request:
        """Meet, check what has been replayed since the last meeting, and return the decision."""
        if self.connection.size == 1:
            return request
        decision = self.meet(self._replay.before_meeting(request), label, timeout)
        if decision.is_asynchronous_collective and not decision.unanimous:
            self._early_starts[decision.argument] += 1
        self._has_bystanders = bool(decision.notes & Note.STANDING_BY)
        self._activity.note_decision()
        conflict = self._check_replay(decision.notes, label, timeout) if self._replay.log else None
        self._replay.after_meeting(decision)
        if conflict:
            self.refusals += 1
            raise RuntimeError(conflict)
        return decision._replace(replay=0)

    def _check_replay(self, notes: int, label: str, timeout: float) -> str | None:
        """Agree on which gradients exist. Return the error, if a decision was replayed on shards that did not agree."""
        log = self._replay.log
        services = self._replay.services()
        reports = []  # from each rank: its digest at each decision in the log, and by service what it has contributed
        if notes & Note.SERVED:
            self.agreed = []
        if notes & Note.REPLAY_DIFFERS or not notes & Note.EXACT:
            own_states = [state for _, state in log]
            contributed = {number: service.contributed() for number, service in services.items()}
            with self.connection.waiting_for(label, timeout) as seconds:
                reports = self.connection.link.gather_objects((own_states, contributed), seconds)
        for number, service in services.items():
            service.confirm([masks.get(number, {}) for _, masks in reports] or None)
        if not reports:
            return None
        states_by_decision = zip(*[states_of_rank for states_of_rank, _ in reports])
        for (decision, _), states in zip(log, states_by_decision):
            if len(set(states)) > 1:
                for service in services.values():
                    service.discard()
                return _NO_MODEL if 0 in states else self.services[decision.service].conflict(decision)
        return None

    def _carry_out(self, decision: Request, mine: bool, label: str, timeout: float) -> object:
        """Have the decision's service act, once the ranks' digests are known to agree, and return its result."""
        if not (decision.service and decision.unanimous):
            self.agreed = []
        if not decision.service:
            return None
        service = self.services.get(decision.service)
        differs = decision.differs
        if not decision.unanimous:  # the ranks that only serve have yet to send their digests
            state = service.state_digest(decision) if service else 0
            check = self.meet(Request(0, state=state, bits=service is None), label, timeout)
            differs = check.differs
            if check.bits:  # some rank lacks the service
                self.refusals += 1
                raise RuntimeError(_NO_MODEL.replace(".", f": {self._all_labels(label, timeout)}.", 1))
        assert service is not None
        if differs & Differs.STATE:
            labels = "" if decision.unanimous else f" ({self._all_labels(label, timeout)}.)"
            # A read that cannot be answered fails only on the ranks that asked for it.
            if mine or decision.phase not in (Phase.READ, Phase.GRADIENT_READ):
                self.refusals += 1
                raise RuntimeError(service.conflict(decision) + labels)
            return None
        with _torch.internal_ops(), self.connection.transferring():
            return service.serve(decision, mine)

    def _all_labels(self, label: str, timeout: float) -> str:
        """Return a text that says where each rank is, for an error. All ranks must call this at once."""
        with self.connection.waiting_for(label, timeout) as seconds:
            labels = self.connection.link.gather_objects(label, seconds)
        return by_value(dict(zip(self.connection.ranks, labels)), "at")
