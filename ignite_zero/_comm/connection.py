"""The library's own connection between the ranks of a process group, and what happens when a rank is lost."""

import contextlib
import itertools
import os
import threading
import time
import weakref
from collections import Counter
from collections.abc import Callable, Container
from concurrent import futures
from typing import NamedTuple, Protocol

import torch.distributed as dist

from ignite_zero import _torch
from ignite_zero._comm.forks import keep_in_forks
from ignite_zero._comm.host import Neighbours, machine_identity, memory_limits
from ignite_zero._comm.link import Link, PeerLost
from ignite_zero._comm.missing import by_value, find_present, missing_message
from ignite_zero._comm.request import digest
from ignite_zero._comm.threads import in_background

_ABORT_SECONDS = 5.0
_POLL_SECONDS = 0.005
_DEFAULT_TIMEOUT = 1800.0  # seconds, as in torch.distributed
_serial_numbers = itertools.count()
_NO_STORE = (
    " The process group's store does not answer either, so the cause may lie elsewhere: with the network, or with "
    "the rank that hosts the store, usually rank 0."
)


_connections: weakref.WeakSet["Connection"] = weakref.WeakSet()


def _fail_in_child() -> None:
    """Mark all connections as failed in a forked process, whose messages would pass for the rank's own."""
    for connection in _connections:
        connection._explaining = threading.RLock()
        connection.failure = (
            "This process is a fork of a rank, such as a DataLoader's worker, and cannot fetch sharded weights. Call "
            "the model in the training process, or give the worker an ordinary copy made from state_dict()."
        )


os.register_at_fork(after_in_child=_fail_in_child)


class Channel(Protocol):
    """Something on which other ranks may be waiting for this one."""

    def close(self) -> None: ...


class Wait(NamedTuple):
    """What a rank is waiting for, and since when."""

    label: str
    start: float  # by ``time.monotonic``


def seconds_to_wait(timeout: float) -> float:
    """Return the part of ``timeout`` to spend on waiting. The rest is left for finding out who is missing."""
    return timeout - min(0.3 * timeout, 15.0)


class Connection:
    """The store and the links of one process group. All ranks make it at once. Once it has failed, it stays so.

    Attributes:
        ranks: the members' ranks in the world. ``rank`` is this process's index in that list.
        name: the same on all of its ranks, and not that of any other connection.
        backends: the name of the process group's backend for each type of device.
        link: carries small messages and state.
        failure: why the ranks can no longer communicate, or ``None``.
        channels: the links and segments to close on a failure.
        aborts: functions that end the transfers in flight. They are called after the channels are closed.
        machines: each rank's ``machine_identity``.
        neighbours: how many ranks divide each limit on this rank's host memory.
        wait: what this rank is waiting for on the host.
        slow_transfer: a transfer on the device that has not ended for a while.
    """

    def __init__(self, process_group: dist.ProcessGroup | None, timeout: float | None) -> None:
        self.rank = 0
        self.size = 1
        self.ranks = [0]
        self.backend = "gloo"
        self.backends: dict[str, str] = {}
        self.default_timeout = _DEFAULT_TIMEOUT
        if process_group is not None:
            self.rank = process_group.rank()
            self.size = process_group.size()
            self.ranks = dist.get_process_group_ranks(process_group)
            self.backend = str(dist.get_backend(process_group))
            for pair in dist.get_backend_config(process_group).split(","):  # such as "cpu:gloo,cuda:nccl"
                device_type, _, backend = pair.partition(":")
                self.backends[device_type] = backend
            # A little shorter than the group's, so that the error which names the missing ranks comes first.
            self.default_timeout = 0.95 * _torch.group_timeout(process_group)
        self.failure: str | None = None
        self.channels: weakref.WeakSet[Channel] = weakref.WeakSet()
        self.aborts: list[Callable[[], None]] = []
        self.name = f"ignite_zero/{next(_serial_numbers)}"
        self.wait: Wait | None = None
        self.slow_transfer: Wait | None = None
        self._explaining = threading.RLock()  # held while a thread finds out who is missing
        self._data_link: Link | None = None
        timeout = timeout or self.default_timeout
        self.store = self._open_store(timeout) if self.size > 1 and self.backend != "fake" else None
        self.link = self._open_link("host", timeout)
        if self.link.real:
            _connections.add(self)
            keep_in_forks(self)  # Its aborts hold the backends of the communicators.
        with self.waiting_for("set-up", timeout) as seconds:
            everyone = self.link.gather_objects((machine_identity(), list(memory_limits())), seconds)
        self.machines = [machine for machine, _ in everyone]
        self.neighbours: Neighbours = Counter()
        if self.link.real:
            self.neighbours = Counter(limit for _, limits in everyone for limit in limits)

    def data_link(self, timeout: float) -> Link:
        """Return a second link, for the training step's transfers. All ranks make the first call at once."""
        if self._data_link is None:
            with self.waiting_for("set-up", timeout) as seconds:
                self.link.gather_objects(None, seconds)  # gloo would wait for a missing rank without naming it
                try:
                    self._data_link = self._open_link("data", seconds)
                except RuntimeError as error:
                    raise PeerLost(rank for rank in range(self.size) if rank != self.rank) from error
        return self._data_link

    def indices_of(self, world_ranks: Container[int]) -> list[int]:
        """Return the indices in ``ranks`` of the members that are among ``world_ranks``."""
        return [index for index, rank in enumerate(self.ranks) if rank in world_ranks]

    def has_failed(self) -> bool:
        """Return whether any rank has given up. This asks the store, since a rank that was late has had no error."""
        return bool(self.failure or (self.store and self.store.check(["absent/anyone"])))

    def raise_if_failed(self) -> None:
        if self.failure:
            with self._explaining:  # another thread may be finding out who is missing
                raise RuntimeError(f"The ranks can no longer communicate, because of an earlier error. {self.failure}")

    def fail(self, reason: str) -> None:
        """Give up for good, and close every channel so that nobody waits for this rank."""
        if self.link.real:
            self._close(reason)
            self.abort()

    def give_up(self, lost: PeerLost, label: str, timeout: float) -> str:
        """Fail with a message that names the missing ranks, and return it. The caller must then ``abort``."""
        with self._explaining:
            if not self.failure:
                self._close(f"Another rank was lost at {label}.")
                seconds_for_roll_call = min(timeout / 5, 10.0, 2.0 + self.size / 100)
                self.failure = self._explain(lost, label, timeout, seconds_for_roll_call)
            return self.failure

    def abort(self) -> None:
        """End the transfers in flight. See Note [Fail, then abort]."""
        # All at once, since NCCL's abort of one communicator may wait for the kernels of another.
        with self._explaining:
            aborts = self.aborts
            self.aborts = []
            futures.wait([in_background(abort) for abort in aborts], _ABORT_SECONDS)

    def waiting_for(self, label: str, timeout: float) -> contextlib.AbstractContextManager[float]:
        """Surround a wait for another rank. It yields the seconds to wait, which leave time to find who is missing."""
        return _Waiting(self, label, timeout)

    def transferring(self) -> contextlib.AbstractContextManager[None]:
        """Surround transfers that the ranks have agreed on. A rank that leaves early could never match them again."""
        return _Transferring(self)

    def _close(self, reason: str) -> None:
        self.failure = reason
        for channel in list(self.channels):
            channel.close()

    def _open_store(self, timeout: float) -> dist.Store:
        """Wait for every rank, and return a part of the default store that no earlier connection has used.

        gloo would wait for a missing rank without naming it. The store may hold the keys of ranks that have died, since
        torchrun keeps it over restarts. So each rank adds one to a count of arrivals, and signs in under the latest
        count until all ranks have signed in under the same. That count includes this rank's own arrival, so no key
        under it can be an old one.
        """
        world = _torch.default_store()
        prefix = f"ignite_zero/{digest(self.ranks)}"
        count = world.add(f"{prefix}/arrivals", 1)
        deadline = time.monotonic() + 0.9 * timeout
        while True:
            self.name = f"{prefix}/{count}"
            store = dist.PrefixStore(self.name, world)
            store.set(f"here/{self.rank}", "")
            signed_under = count
            while count == signed_under:
                if store.check([f"here/{rank}" for rank in range(self.size)]):
                    return store
                if time.monotonic() > deadline:
                    missing = [self.ranks[rank] for rank in range(self.size) if not store.check([f"here/{rank}"])]
                    if missing:
                        raise RuntimeError(missing_message(missing, "set-up", timeout))
                time.sleep(_POLL_SECONDS)
                count = int(world.get(f"{prefix}/arrivals"))
            store.delete_key(f"here/{self.rank}")

    def _open_link(self, name: str, timeout: float) -> Link:
        link = Link(self.store and dist.PrefixStore(name, self.store), self.rank, self.size, timeout)
        self.channels.add(link)
        return link

    def _explain(self, lost: PeerLost, label: str, timeout: float, seconds: float) -> str:
        """Wait up to ``seconds`` for the other ranks to sign in, and return the message that names the missing ones."""
        present: dict[int, str] = {}
        if self.store:  # a rank that knows who is missing still signs in, or the others would name it too
            roll_call = dist.PrefixStore("absent", self.store)
            present = find_present(roll_call, self.rank, self.size, label, 0.0 if lost.certain else seconds)
        missing = lost.peers
        if present and not lost.certain:
            missing = [rank for rank in range(self.size) if rank not in present]
        if missing:
            guess = "" if present or lost.certain else _NO_STORE
            return missing_message([self.ranks[rank] for rank in missing], label, timeout) + guess
        if lost.otherwise:
            return lost.otherwise
        labels = by_value({self.ranks[rank]: present[rank] for rank in range(self.size)}, "at")
        return (
            f"The ranks did not meet within timeout={timeout:g} s: {labels}. Either some came after the others had "
            "given up, or they ran different layers under lockstep=True. Raise timeout, or leave lockstep off."
        )


# Every transfer enters these two contexts, and a generator would take twice as long.


class _Waiting:
    def __init__(self, connection: Connection, label: str, timeout: float) -> None:
        self._connection = connection
        self._label = label
        self._timeout = timeout
        self._outer_wait = connection.wait

    def __enter__(self) -> float:
        connection = self._connection
        if connection.failure:
            connection.raise_if_failed()
        connection.wait = Wait(self._label, time.monotonic())
        return seconds_to_wait(self._timeout)

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        connection = self._connection
        try:
            if isinstance(error, PeerLost):
                message = connection.give_up(error, self._label, self._timeout)
                connection.abort()
                raise RuntimeError(message) from error.__cause__
            if isinstance(error, KeyboardInterrupt):
                connection.fail(f"This rank was interrupted at {self._label}.")
        finally:
            connection.wait = self._outer_wait


class _Transferring:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        if error is not None and not self._connection.failure:
            self._connection.fail(f"This rank broke off a transfer with {type(error).__name__}: {error}")
