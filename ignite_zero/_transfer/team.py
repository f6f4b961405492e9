"""The meeting: ranks agree on every transfer before any of them starts it.

Note [Ranks meet before they transfer]: each rank names what it needs next. The earliest request in step order is
carried out by all, and ranks that asked for something else ask again. So ranks that run different layers fall back
into step, and every rank launches the same transfers in the same order. There are three kinds of request:

- A *service*, such as a gather, which any rank may ask of the others.
- A *fence*, where a rank stays and serves until nobody needs anything earlier.
- A *rendezvous*, such as ``step()``, which every rank must reach. Ranks at different ones get an error.
"""

from __future__ import annotations

import contextlib
import functools
import pickle
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from typing import Any, Protocol, TypeVar

import torch.distributed as dist

from ignite_zero import _torch
from ignite_zero._transfer.ballot import Ballot, Differs, Phase, digest
from ignite_zero._transfer.link import Absent, Link
from ignite_zero._transfer.rollcall import by_value, call_roll, name_ranks
from ignite_zero._transfer.segment import Segment, host_identity

T = TypeVar("T")
_teams: weakref.WeakKeyDictionary[dist.ProcessGroup, Team] = weakref.WeakKeyDictionary()
_NO_STORE = (
    " The process group's store does not answer either, so the cause may lie elsewhere: with the network, or with "
    "the rank that hosts the store, usually rank 0."
)
_label_digest = functools.lru_cache(maxsize=256)(digest)


class Service(Protocol):
    """Something that exists on every rank under one number, and acts when any rank asks."""

    def stamp(self, request: Ballot) -> int:
        """A digest of the state that must be equal on all ranks for the request to give a true result."""

    def conflict(self, request: Ballot) -> str:
        """The error for when it is not."""

    def serve(self, verdict: Ballot, mine: bool) -> Any:
        """Carry out the request. It runs on all ranks at once, so it may communicate."""


class Team:
    """The ranks of one process group, and their meeting. All models on the group share it."""

    def __init__(self, group: dist.ProcessGroup | None, generation: int, timeout: float | None) -> None:
        self.rank, self.size = (group.rank(), group.size()) if group else (0, 1)
        self.ranks = dist.get_process_group_ranks(group) if group else [0]
        self.backend = str(dist.get_backend(group)) if group else "gloo"
        self.timeout = 0.95 * _torch.group_timeout(group) if group else 1800.0
        self.generation = generation
        self.meetings = 0
        self.refusals = 0  # requests that ended in an error on all ranks
        self.agreed: tuple[int, ...] | None = None  # the chunk and phase for which all ranks last met together
        self.failure: str | None = None
        self.groups: dict[Any, Any] = {}  # communicators for transfers, which outlive the models that use them
        self._services: weakref.WeakValueDictionary[int, Service] = weakref.WeakValueDictionary()
        self._serial = 0
        self._segment: Segment | None = None
        self._store: dist.Store | None = None
        self._closing: weakref.WeakSet[Link | Segment] = weakref.WeakSet()
        if self.size > 1 and self.backend != "fake":
            self._store = dist.PrefixStore(f"ignite_zero/{digest(self.ranks)}/{generation}", _torch.default_store())
            self._await_everyone(timeout or self.timeout)
        self.link, self.data_link = (self._connect(name, timeout or self.timeout) for name in ("host", "data"))
        with self.waiting_for("set-up", timeout) as patience:
            hosts = self.link.gather_objects(host_identity(), patience)
        self.neighbours = hosts.count(host_identity()) if self.link.real else 1  # the ranks on this host

    @classmethod
    def of(cls, process_group: dist.ProcessGroup | None = None, timeout: float | None = None) -> Team:
        """The first call for a group is made on all of its ranks. So is the first after a failure."""
        if not (dist.is_available() and dist.is_initialized()):
            return _lone_team()
        group = process_group or dist.group.WORLD
        assert group is not None
        team = _teams.get(group)
        if team is None or team._has_failed():
            ranks = dist.get_process_group_ranks(group)
            count = f"ignite_zero/{digest(ranks)}/teams/{dist.get_rank()}"
            team = _teams[group] = cls(group, _torch.default_store().add(count, 1), timeout)
        return team

    def register(self, service: Service, number: int | None = None) -> int:
        """Without a ``number``, all ranks must register their services in the same order."""
        if number is None:
            number = self._serial = self._serial + 1
        self._services[number] = service
        return number

    def open_segment(self, members: list[int], slot_bytes: int, timeout: float | None) -> Segment | None:
        """Called on all ranks, each naming the members with which it wants to share memory."""
        if not self.link.real:
            return None
        segment = Segment.open(members, self.rank, slot_bytes, lambda mine: self.gather("set-up", mine, timeout))
        if segment:
            self._closing.add(segment)
        return segment

    def meet_in_shared_memory(self, allowed: bool, timeout: float | None) -> None:
        """Called on all ranks."""
        if not allowed:
            self._segment = None
        elif self._segment is None:
            self._segment = self.open_segment(list(range(self.size)), 256, timeout)

    # Requests. While it waits for its own, a rank serves the others'.

    def ask(self, ballot: Ballot, label: str, timeout: float | None = None) -> Any:
        """Have a service carried out, or pass a fence if the ballot has no target."""
        service = self._services[ballot.target] if ballot.target else None
        while True:
            if service:
                ballot = ballot._replace(stamp=service.stamp(ballot))
            verdict = self.exchange(ballot, label, timeout)
            mine = verdict.request == ballot.request
            result = self._carry_out(verdict, mine, label, timeout)
            if mine:
                return result

    def pulse(self, timeout: float | None = None) -> None:
        """A sign of life: ranks that wait in a rendezvous start their timeout again."""
        self.ask(Ballot(Phase.PULSE), "a sign of life", timeout)

    def rendezvous(self, label: str, flags: int, stamp: Callable[[], int], timeout: float | None) -> Ballot:
        """``stamp`` is asked anew at each meeting, since serving others may change it."""
        while True:
            ballot = Ballot(Phase.RENDEZVOUS, argument=_label_digest(label), stamp=stamp(), bits=flags)
            verdict = self.exchange(ballot, label, timeout)
            if verdict.phase == Phase.RENDEZVOUS:
                break
            self._carry_out(verdict, False, label, timeout)
        self.agreed = None
        if not verdict.unanimous:
            raise RuntimeError(
                f"The ranks are out of step: {self._whereabouts(label, timeout)}. Each of these must be reached on "
                "every rank, so do not call or attach them on some ranks only. For uneven data, use ZeroJoin."
            )
        return verdict

    def vote(self, label: str, flags: int = 0, timeout: float | None = None) -> int:
        """A rendezvous that returns the union of the ranks' flags."""
        return self.rendezvous(label, flags, int, timeout).bits

    def share(self, label: str, mine: T, timeout: float | None = None) -> list[T]:
        """A rendezvous that returns every rank's object."""
        self.vote(label, 0, timeout)
        return self.gather(label, mine, timeout)

    def require_equal(self, label: str, facts: dict[str, str], cure: str, timeout: float | None) -> None:
        """A rendezvous that names the first of ``facts`` on which the ranks differ."""
        stamp = digest(facts)
        if not self.rendezvous(label, 0, lambda: stamp, timeout).differs:
            return
        everyone = self.gather(label, facts, timeout)
        merged = {name: value for each in everyone for name, value in each.items()}
        for name in sorted(merged, key=lambda name: merged[name].startswith("digest")):  # what says least comes last
            values = {rank: each.get(name, "none") for rank, each in zip(self.ranks, everyone)}
            if len(set(values.values())) > 1:
                raise ValueError(f"At {label}, the ranks differ in {name}: {by_value(values, 'with')}. {cure}")

    def run(self, label: str, function: Callable[[], T], timeout: float | None = None) -> list[T]:
        """Run local work of any length on every rank, and return the results. If it fails on one, all raise."""
        self.vote(label, 0, timeout)

        def patiently() -> T:
            with self._heartbeat(label, timeout):
                return function()

        return self.gather(label, self.attempt(label, patiently, timeout), timeout)

    # Plain exchanges, for when all ranks are known to be at the same line.

    def exchange(self, ballot: Ballot, label: str, timeout: float | None) -> Ballot:
        if self.size == 1:
            return ballot
        self.meetings += 1
        with self.waiting_for(label, timeout) as patience:
            if self._segment:
                data = ballot.pack()
                others = (other for other in self._segment.exchange(data, patience) if other != data)
                return functools.reduce(Ballot.merge, map(Ballot.unpack, others), ballot)
            for distance in self.link.distances():
                ballot = ballot.merge(Ballot.unpack(self.link.pass_on(ballot.pack(), distance, patience)))
            return ballot

    def union(self, label: str, flags: int, timeout: float | None) -> int:
        return self.exchange(Ballot(0, bits=flags), label, timeout).bits

    def attempt(self, label: str, function: Callable[[], T], timeout: float | None) -> T:
        """This rank's result, unless ``function`` fails on some rank: then all raise that error."""
        try:
            result = function()
        except Exception as error:
            self.union(label, 1, timeout)
            self.gather(label, _portable(error), timeout)
            raise
        if self.union(label, 0, timeout):
            failures = self.gather(label, None, timeout)
            rank = next(rank for rank, failure in enumerate(failures) if failure is not None)
            raise failures.pop(rank) from RuntimeError(f"{name_ranks([self.ranks[rank]])} failed at {label}")  # type: ignore[misc]
        return result

    def gather(self, label: str, mine: T, timeout: float | None) -> list[T]:
        with self.waiting_for(label, timeout) as patience:
            return self.link.gather_objects(mine, patience)

    @contextlib.contextmanager
    def waiting_for(self, label: str, timeout: float | None) -> Iterator[float]:
        """Surrounds every wait for another rank. It gives the seconds to wait, which leave time for a roll call."""
        if self.failure:
            raise RuntimeError(f"The ranks can no longer communicate, because of an earlier error. {self.failure}")
        timeout = timeout or self.timeout
        grace = min(timeout / 5, 10.0)
        try:
            yield timeout - 1.5 * grace
        except Absent as absent:
            self.fail(f"Another rank was lost at {label}.")
            self.failure = self._explain(absent, label, timeout, min(grace, 2.0 + self.size / 100))
            raise RuntimeError(self.failure) from absent.__cause__
        except KeyboardInterrupt:
            self.fail(f"This rank was interrupted at {label}.")
            raise

    @contextlib.contextmanager
    def in_step(self) -> Iterator[None]:
        """Surrounds transfers that the ranks have agreed on. One that leaves early could never pair them up again."""
        try:
            yield
        except BaseException as error:
            if not self.failure:
                self.fail(f"This rank broke off a transfer with {type(error).__name__}: {error}")
            raise

    def fail(self, reason: str) -> None:
        """Give up for good, and hang up so that nobody waits for this rank."""
        if self.link.real:
            self.failure = reason
            for each in list(self._closing):
                each.close()

    def _carry_out(self, verdict: Ballot, mine: bool, label: str, timeout: float | None) -> Any:
        if not (verdict.target and verdict.unanimous):
            self.agreed = None
        if not verdict.target:
            return None
        service = self._services.get(verdict.target)
        differs = verdict.differs
        if not verdict.unanimous:  # the ranks that only serve have yet to show their stamps
            proof = Ballot(0, stamp=service.stamp(verdict) if service else 0, bits=service is None)
            proof = self.exchange(proof, label, timeout)
            differs = proof.differs
            if proof.bits:
                self.refusals += 1
                raise RuntimeError(
                    f"A rank needs a sharded model that another rank does not have: {self._whereabouts(label, timeout)}"
                    ". Build, copy and drop sharded models on every rank."
                )
        assert service is not None
        if differs & Differs.STAMP:
            whereabouts = "" if verdict.unanimous else f" ({self._whereabouts(label, timeout)}.)"
            if mine or verdict.phase not in (Phase.READ, Phase.GRADIENT_READ):
                self.refusals += 1
                raise RuntimeError(service.conflict(verdict) + whereabouts)
            return None
        with _torch.plumbing(), self.in_step():
            return service.serve(verdict, mine)

    def _whereabouts(self, label: str, timeout: float | None) -> str:
        return by_value(dict(zip(self.ranks, self.gather(label, label, timeout))), "at")

    @contextlib.contextmanager
    def _heartbeat(self, label: str, timeout: float | None) -> Iterator[None]:
        """Keep meeting until every rank has left the block. Only the host link is used from the thread."""
        done = threading.Event()
        pause = min((timeout or self.timeout) / 10, 1.0)

        def beat() -> None:
            with contextlib.suppress(RuntimeError):  # kept in self.failure
                while self.union(label, not done.wait(pause), timeout):
                    pass

        thread = threading.Thread(target=beat, daemon=True)
        thread.start()
        try:
            yield
        except (KeyboardInterrupt, SystemExit):
            self.failure = f"This rank was interrupted at {label}." if self.link.real else None
            raise
        finally:
            done.set()
            if not self.failure:
                thread.join()

    def _connect(self, name: str, timeout: float) -> Link:
        link = Link(self._store and dist.PrefixStore(name, self._store), self.rank, self.size, timeout)
        self._closing.add(link)
        return link

    def _await_everyone(self, timeout: float) -> None:
        """gloo would wait for a missing rank without naming it."""
        assert self._store is not None
        self._store.set(f"here/{self.rank}", "")
        deadline = time.monotonic() + 0.9 * timeout
        while not self._store.check([f"here/{rank}" for rank in range(self.size)]):
            if time.monotonic() > deadline:
                missing = [self.ranks[rank] for rank in range(self.size) if not self._store.check([f"here/{rank}"])]
                self._store.delete_key(f"here/{self.rank}")
                self._store = None
                _torch.default_store().add(f"ignite_zero/{digest(self.ranks)}/teams/{dist.get_rank()}", -1)
                raise RuntimeError(_missing(missing, "set-up", timeout))
            time.sleep(0.005)

    def _has_failed(self) -> bool:
        """Also true on the rank that stayed away, which has seen no error itself."""
        return bool(self.failure or (self._store and self._store.check(["absent/anyone"])))

    def _explain(self, absent: Absent, label: str, timeout: float, seconds: float) -> str:
        present: dict[int, str] = {}
        if self._store and not absent.certain:
            present = call_roll(dist.PrefixStore("absent", self._store), self.rank, self.size, label, seconds)
        missing = [rank for rank in range(self.size) if rank not in present] if present else absent.peers
        if missing:
            guess = "" if present or absent.certain else _NO_STORE
            return _missing([self.ranks[rank] for rank in missing], label, timeout) + guess
        labels = by_value({self.ranks[rank]: present[rank] for rank in range(self.size)}, "at")
        return (
            f"The ranks did not meet within timeout={timeout:g} s: {labels}. Either some came after the others had "
            "given up, or they ran different layers under lockstep=True. Raise timeout, or leave lockstep off."
        )


def _missing(ranks: list[int], label: str, timeout: float) -> str:
    return (
        f"Missing at {label}: {name_ranks(ranks)} died, or did not come within timeout={timeout:g} s. Look in that "
        "log for an error, or for a collective of your own that it is waiting in. Use join, ZeroJoin or gathered "
        "where ranks call the model different numbers of times, and ZeroStatsHandler to log from one rank."
    )


def _portable(error: Exception) -> Exception:
    """The error without its traceback, in a form that another rank can raise."""
    try:
        return pickle.loads(pickle.dumps(error))
    except Exception:
        return RuntimeError(f"{type(error).__name__}: {error}")


@functools.cache
def _lone_team() -> Team:
    return Team(None, 0, None)
