"""The user's own collectives, and the end of the script, as places where a rank serves the others.

Note [A collective is a place to serve]: under DDP, rank 0 may save or evaluate while the others wait in a barrier. Here
it needs their shards for that, and a rank inside a collective hands out none. So while a sharded model exists, a rank
first serves until the others have come to the collective too. How it waits depends on who takes part:

- All of the model's ranks: it goes to a meeting, ``Coordinator.before_collective``.
- Some of them: it waits for just those, through ``Arrivals``.
- Only processes that do not train the model, such as an inference engine: it does not wait.

Each process group has meetings of its own. With models on several, a rank first waits through ``Arrivals`` too.

All ranks must agree on whether a collective has a meeting. So they begin to serve at the set-up of a model, and stop at
a meeting, and not when a rank's garbage collector happens to free the last model.
"""

from __future__ import annotations

import atexit
import contextlib
import logging
import multiprocessing.util
import sys
import threading
import time
import weakref
from collections.abc import Callable

import torch.distributed as dist

from ignite_zero import _torch
from ignite_zero._comm.arrivals import Arrivals
from ignite_zero._comm.coordinator import Coordinator
from ignite_zero._comm.group import coordinator_of
from ignite_zero._comm.request import Collective, Request, name_digest
from ignite_zero._sharding.schedule import Schedule, this_thread
from ignite_zero._sharding.server import Server
from ignite_zero._torch.collectives import (
    ANY_SOURCE,
    UserCollective,
    intercept_collectives,
    is_librarys,
    outermost_module_call,
)

_END = "the end of the script"
_LIBRARYS_SHARE = 0.95  # of a timeout, so that the error which names the missing ranks comes before the backend's


class _Attendant:
    """The object that makes one coordinator's ranks serve each other before the user's collectives.

    Attributes:
        schedules: the schedules of the coordinator's models, by the models' numbers.
        thread: the thread that trains, which is the one that set up the latest model.
    """

    def __init__(self, coordinator: Coordinator) -> None:
        self.coordinator = coordinator
        self.schedules: weakref.WeakValueDictionary[int, Schedule] = weakref.WeakValueDictionary()
        self.thread = threading.get_ident()
        self._arrivals = Arrivals(coordinator)
        self._members: weakref.WeakKeyDictionary[dist.ProcessGroup, list[int]] = weakref.WeakKeyDictionary()
        self._agreed_call: object = None  # a call of a module inside which collectives need no further meeting

    def before(self, call: UserCollective) -> None:
        """Serve the others for as long as ``call`` would wait for them."""
        coordinator = self.coordinator
        connection = coordinator.connection
        in_backward = _torch.backward_id() != -1
        # Collectives of other threads come in no fixed order with those of the thread that trains.
        may_serve = (in_backward or threading.get_ident() == self.thread) and not coordinator.working_locally
        members = self._members_of(call.group)
        started = time.monotonic()
        try:
            if len(members) < connection.size or call.peer is not None:
                coordinator.note_other_collective()
                self._before_call_of_some(call, members, may_serve)
            elif may_serve:
                self._before_call_of_all(call, in_backward)
        except RuntimeError as error:
            if not connection.failure or time.monotonic() - started > _timeout(call) / 2:
                raise
            # Another rank has died or given up. The collective may be the script's own handling of that failure, so
            # it goes ahead.
            logging.getLogger("ignite_zero").warning("Rank %d: %s", connection.ranks[connection.rank], error)

    def _before_call_of_all(self, call: UserCollective, in_backward: bool) -> None:
        """Go to a meeting before a collective that all of the model's ranks take part in, unless none can need it."""
        coordinator = self.coordinator
        module_call = None if in_backward else outermost_module_call()
        if module_call is not None and module_call is self._agreed_call:
            return
        servers = [server for server in coordinator.services.values() if isinstance(server, Server) and server.alive]
        if (in_backward or module_call) and servers and all(server.in_lockstep for server in servers):
            return
        if not (in_backward or module_call):
            self._wait_for_ranks_of_later_groups(_label(call), _timeout(call))

        flags = 0
        if not servers:
            flags |= Collective.NO_MODEL
        if any(server.may_gather for server in servers):
            flags |= Collective.MAY_GATHER
        schedule = next(iter(self.schedules.values()), None)
        if in_backward and schedule is not None:
            schedule.join_backward()  # its fence ends the pass
        elif not (this_thread.open_calls and coordinator.in_a_pass):
            flags |= Collective.OUTSIDE

        state = name_digest(module_call.name) if module_call else 0
        request = Request.for_collective(call.group.group_name, call.blocks, int(flags), state)
        decision = coordinator.before_collective(request, _label(call), _timeout(call))
        if decision is None or not decision.unanimous:
            return
        if decision.bits & Collective.NO_MODEL:
            _stop_serving(self)
        elif not (decision.differs or decision.bits & Collective.MAY_GATHER):
            # All ranks are in a call of the same module, and have all weights. Until that call returns, none needs the
            # others, so a stack of SyncBatchNorms takes one meeting.
            self._agreed_call = module_call

    def _before_call_of_some(self, call: UserCollective, members: list[int], may_serve: bool) -> None:
        """Serve until the other ``members`` have come to a collective, or the peer to a ``send`` or ``recv``."""
        connection = self.coordinator.connection
        # Collectives inside a forward or a backward are too frequent to count in the store, so nobody waits at them.
        counted = may_serve and _torch.backward_id() == -1 and outermost_module_call() is None
        channel: str = call.group.group_name
        peers = [member for member in members if member != connection.rank]
        if call.peer == ANY_SOURCE:
            for peer in peers:
                self._arrivals.arrive(f"{channel}/{peer}-{connection.rank}", counted=False)
            return
        if call.peer is not None:
            peers = [peer for peer in peers if connection.ranks[peer] == dist.get_global_rank(call.group, call.peer)]
        if not peers:
            return
        if call.peer is not None:
            sender = connection.rank if call.name == "send" else peers[0]
            receiver = peers[0] if call.name == "send" else connection.rank
            channel += f"/{sender}-{receiver}"
        self._arrivals.arrive(channel, counted)
        if call.blocks:
            self._arrivals.wait(channel, peers, _label(call), _timeout(call), _coordinators())

    def _wait_for_ranks_of_later_groups(self, label: str, timeout: float) -> None:
        """Serve all process groups until the ranks have come that also have a model on a later attendant's group.

        A rank at this coordinator's meeting could not hand those ranks the shards of that other model.
        """
        connection = self.coordinator.connection
        peers_by_channel = {}
        for later in _attendants[_attendants.index(self) + 1 :]:
            other = later.coordinator.connection
            in_both = connection.indices_of(set(other.ranks))
            peers_by_channel[other.name] = [peer for peer in in_both if peer != connection.rank]
            self._arrivals.arrive(other.name, counted=True)
        for channel, peers in peers_by_channel.items():
            self._arrivals.wait(channel, peers, label, timeout, _coordinators())

    def _members_of(self, group: dist.ProcessGroup) -> list[int]:
        """Return those of the coordinator's ranks that are in ``group``."""
        if group not in self._members:
            self._members[group] = self.coordinator.connection.indices_of(set(dist.get_process_group_ranks(group)))
        return self._members[group]

    def serve_to_the_end(self) -> None:
        coordinator = self.coordinator
        with contextlib.suppress(RuntimeError):  # a rank that still needs this one gets an error of its own
            self._wait_for_ranks_of_later_groups(_END, coordinator.connection.default_timeout)
            coordinator.serve_to_the_end(_END, coordinator.connection.default_timeout)
        coordinator.monitor.stop()


def _label(call: UserCollective) -> str:
    return f"your {call.name}()"


def _timeout(call: UserCollective) -> float:
    """Return how long the call itself would wait. The ``timeout`` setting is for the library's own waits."""
    return _LIBRARYS_SHARE * (call.timeout or _torch.group_timeout(call.group))


_attendants: list[_Attendant] = []  # in the same order on all ranks
_unhook: Callable[[], None] | None = None


def _coordinators() -> list[Coordinator]:
    """Return the coordinators of all process groups that this rank serves."""
    return [attendant.coordinator for attendant in _attendants if not attendant.coordinator.connection.failure]


def serve_at_collectives(schedule: Schedule) -> None:
    """Begin to serve a new model's shards before the user's collectives. Called on all of its ranks at once."""
    global _unhook
    coordinator = schedule.context.group.coordinator
    if not coordinator.connection.link.real:
        return
    attendant = next((known for known in _attendants if known.coordinator is coordinator), None)
    if attendant is None:
        attendant = _Attendant(coordinator)
        _attendants.append(attendant)
    attendant.thread = threading.get_ident()
    attendant.schedules[schedule.context.number] = schedule
    if _unhook is None:
        _unhook = intercept_collectives(_before_collective, _before_shutdown)
        # A process that multiprocessing has forked runs no atexit handlers.
        multiprocessing.util.Finalize(None, _at_exit, exitpriority=0)
        atexit.unregister(_at_exit)
        atexit.register(_at_exit)


def _stop_serving(attendant: _Attendant) -> None:
    global _unhook
    _attendants.remove(attendant)
    if not _attendants and _unhook is not None:
        _unhook()
        _unhook = None


def _before_collective(call: UserCollective) -> None:
    for attendant in list(_attendants):
        if attendant.coordinator.connection.failure:
            _stop_serving(attendant)
    for attendant in list(_attendants):
        attendant.before(call)


def _before_shutdown(group: dist.ProcessGroup) -> None:
    """Serve the other ranks to their end, before ``destroy_process_group`` ends ``group``."""
    # A call that ends all groups begins with those that the library has made.
    ends_all = group is dist.group.WORLD or is_librarys(group)
    _end([attendant for attendant in _attendants if ends_all or attendant.coordinator is coordinator_of(group)])


def _at_exit() -> None:
    _end(list(_attendants))


def _end(attendants: list[_Attendant]) -> None:
    """Serve until the other ranks have ended too, unless this rank is failing, which they should learn at once."""
    error = sys.exc_info()[1] or getattr(sys, "last_value", None)
    is_failing = error is not None and not (isinstance(error, SystemExit) and not error.code)
    for attendant in attendants:
        try:
            if not (is_failing or attendant.coordinator.connection.failure):
                attendant.serve_to_the_end()
        finally:
            _stop_serving(attendant)
