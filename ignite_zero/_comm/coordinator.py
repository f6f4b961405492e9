"""The meeting: ranks agree on every transfer before any of them starts it.

Note [Ranks meet before they transfer]: each rank sends a request for what it needs next. The earliest in step order is
the decision, which all carry out, and ranks that asked for something else ask again. So ranks that run different layers
fall back into step, and every rank launches the same transfers in the same order. There are three kinds of request:

- One for a *service*, such as a gather, which any rank may ask of the others.
- A *fence*, where a rank stays and serves until nobody needs anything earlier.
- A *rendezvous*, such as ``step()``, which every rank must reach. Ranks at different ones get an error.
"""

import functools
import itertools
import weakref
from collections.abc import Callable
from typing import Any, Protocol

from ignite_zero import _torch
from ignite_zero._comm.connection import Connection
from ignite_zero._comm.missing import by_value
from ignite_zero._comm.request import Differs, Phase, Request, digest

_label_digest = functools.lru_cache(maxsize=256)(digest)


class Service(Protocol):
    """Something that exists on every rank under one number, and acts when any rank asks."""

    def state_digest(self, request: Request) -> int:
        """A digest of the state that must be equal on all ranks for the request to give a true result."""

    def conflict(self, request: Request) -> str:
        """The error for when it is not."""

    def serve(self, decision: Request, mine: bool) -> object:
        """Carry out the request. It runs on all ranks at once, so it may communicate."""


class Coordinator:
    """Holds the meetings of one process group. All models on the group share it.

    Attributes:
        services: by number. ``numbers`` hands those out, so all ranks must take them in the same order.
        refusals: the count of requests that ended in an error on all ranks.
        agreed: the service, chunk and phase of the last meeting, if that was a gather which all ranks asked for.
        fast_exchange: gives bytes to all ranks and returns the others', in place of the connection's link.
    """

    def __init__(self, connection: Connection) -> None:
        self.connection = connection
        self.services: weakref.WeakValueDictionary[int, Service] = weakref.WeakValueDictionary()
        self.numbers = itertools.count(1)
        self.meetings = self.refusals = 0
        self.agreed: tuple[int, ...] | None = None
        self.fast_exchange: Callable[[bytes, float], list[bytes]] | None = None

    def ask(self, request: Request, label: str, timeout: float) -> Any:
        """Have a service carried out, or pass a fence. Until its turn comes, this rank serves the others' requests."""
        service = self.services[request.service] if request.service else None
        while True:
            if service:
                request = request._replace(state=service.state_digest(request))
            decision = self.meet(request, label, timeout)
            mine = decision.key == request.key
            result = self._carry_out(decision, mine, label, timeout)
            if mine:
                return result

    def rendezvous(self, label: str, flags: int, state: Callable[[], int], timeout: float) -> Request:
        """Serve until every rank has reached ``label``. ``state`` is called anew each time, as serving changes it."""
        while True:
            request = Request(Phase.RENDEZVOUS, argument=_label_digest(label), state=state(), bits=flags)
            decision = self.meet(request, label, timeout)
            if decision.phase == Phase.RENDEZVOUS:
                break
            self._carry_out(decision, False, label, timeout)
        self.agreed = None
        if not decision.unanimous:
            raise RuntimeError(
                f"The ranks are out of step: {self._all_labels(label, timeout)}. Each of these must be reached on "
                "every rank, so do not call or attach them on some ranks only. For uneven data, use ZeroJoin."
            )
        return decision

    def meet(self, request: Request, label: str, timeout: float) -> Request:
        """Send a request to all ranks, and return the merge of all of theirs."""
        link = self.connection.link
        if link.size == 1:
            return request
        self.meetings += 1
        with self.connection.waiting_for(label, timeout) as seconds:
            if self.fast_exchange:
                data = request.pack()
                others = (other for other in self.fast_exchange(data, seconds) if other != data)
                return functools.reduce(Request.merge, map(Request.unpack, others), request)
            for distance in link.distances():
                request = request.merge(Request.unpack(link.pass_on(request.pack(), distance, seconds)))
            return request

    def _carry_out(self, decision: Request, mine: bool, label: str, timeout: float) -> object:
        if not (decision.service and decision.unanimous):
            self.agreed = None
        if not decision.service:
            return None
        service = self.services.get(decision.service)
        differs = decision.differs
        if not decision.unanimous:  # the ranks that only serve have yet to send their digests
            check = Request(0, state=service.state_digest(decision) if service else 0, bits=service is None)
            check = self.meet(check, label, timeout)
            differs = check.differs
            if check.bits:
                self.refusals += 1
                raise RuntimeError(
                    f"A rank needs a sharded model that another rank does not have: {self._all_labels(label, timeout)}"
                    ". Build, copy and drop sharded models on every rank."
                )
        assert service is not None
        if differs & Differs.STATE:
            labels = "" if decision.unanimous else f" ({self._all_labels(label, timeout)}.)"
            if mine or decision.phase not in (Phase.READ, Phase.GRADIENT_READ):
                self.refusals += 1
                raise RuntimeError(service.conflict(decision) + labels)
            return None
        with _torch.internal_ops(), self.connection.transferring():
            return service.serve(decision, mine)

    def _all_labels(self, label: str, timeout: float) -> str:
        with self.connection.waiting_for(label, timeout) as seconds:
            labels = self.connection.link.gather_objects(label, seconds)
        return by_value(dict(zip(self.connection.ranks, labels)), "at")
