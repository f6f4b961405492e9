"""The library's own connection between the ranks of a process group, and what happens when a rank is lost."""

import contextlib
import os
import socket
import time
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import Protocol

import torch.distributed as dist

from ignite_zero import _torch
from ignite_zero._comm.link import Link, PeerLost
from ignite_zero._comm.missing import by_value, find_present, missing_message
from ignite_zero._comm.request import digest

_NO_STORE = (
    " The process group's store does not answer either, so the cause may lie elsewhere: with the network, or with "
    "the rank that hosts the store, usually rank 0."
)


class Channel(Protocol):
    """Something on which other ranks may be waiting for this one."""

    def close(self) -> None: ...


def host_identity() -> str:
    """Equal for processes that share a kernel, a network and a process table. Containers count as hosts."""
    with contextlib.suppress(OSError):
        spaces = [os.readlink(f"/proc/self/ns/{space}") for space in ("net", "pid")]
        return " ".join([Path("/proc/sys/kernel/random/boot_id").read_text().strip(), *spaces])
    return socket.gethostname()


class Connection:
    """Made on all ranks of a process group at once. Once it has failed, it stays so.

    Attributes:
        ranks: the members' ranks in the world. ``rank`` is this process's index in that list.
        link: for small messages and for state.
        data_link: for the training step's transfers over sockets.
        channels: all that is closed on a failure.
        neighbours: the number of ranks on this host.
    """

    def __init__(self, process_group: dist.ProcessGroup | None, timeout: float | None) -> None:
        self.rank, self.size = (process_group.rank(), process_group.size()) if process_group else (0, 1)
        self.ranks = dist.get_process_group_ranks(process_group) if process_group else [0]
        self.backend = str(dist.get_backend(process_group)) if process_group else "gloo"
        self.default_timeout = 0.95 * _torch.group_timeout(process_group) if process_group else 1800.0
        self.failure: str | None = None
        self.channels: weakref.WeakSet[Channel] = weakref.WeakSet()
        self.communicators: dict[tuple[int, ...], dist.ProcessGroup] = {}  # they outlive the models that use them
        timeout = timeout or self.default_timeout
        self.store = self._open_store(timeout) if self.size > 1 and self.backend != "fake" else None
        self.link, self.data_link = (self._open_link(name, timeout) for name in ("host", "data"))
        with self.waiting_for("set-up", timeout) as seconds:
            hosts = self.link.gather_objects(host_identity(), seconds)
        self.neighbours = hosts.count(host_identity()) if self.link.real else 1

    def has_failed(self) -> bool:
        """Whether any rank has given up. That includes a rank that was only late, and has seen no error itself."""
        return bool(self.failure or (self.store and self.store.check(["absent/anyone"])))

    def fail(self, reason: str) -> None:
        """Give up for good, and close every channel so that nobody waits for this rank."""
        if self.link.real:
            self.failure = reason
            for channel in list(self.channels):
                channel.close()

    @contextlib.contextmanager
    def waiting_for(self, label: str, timeout: float) -> Iterator[float]:
        """Surround a wait for another rank. It yields the seconds to wait, which leave time to find who is missing."""
        if self.failure:
            raise RuntimeError(f"The ranks can no longer communicate, because of an earlier error. {self.failure}")
        grace = min(timeout / 5, 10.0)
        try:
            yield timeout - 1.5 * grace
        except PeerLost as lost:
            self.fail(f"Another rank was lost at {label}.")
            self.failure = self._explain(lost, label, timeout, min(grace, 2.0 + self.size / 100))
            raise RuntimeError(self.failure) from lost.__cause__
        except KeyboardInterrupt:
            self.fail(f"This rank was interrupted at {label}.")
            raise

    @contextlib.contextmanager
    def transferring(self) -> Iterator[None]:
        """Surround transfers that the ranks have agreed on. A rank that leaves early could never match them again."""
        try:
            yield
        except BaseException as error:
            if not self.failure:
                self.fail(f"This rank broke off a transfer with {type(error).__name__}: {error}")
            raise

    def _open_store(self, timeout: float) -> dist.Store:
        """A part of the default store, once every rank has come. gloo would wait for one without naming it."""
        prefix, world = f"ignite_zero/{digest(self.ranks)}", _torch.default_store()
        counter = f"{prefix}/connections/{dist.get_rank()}"
        store = dist.PrefixStore(f"{prefix}/{world.add(counter, 1)}", world)
        store.set(f"here/{self.rank}", "")
        deadline = time.monotonic() + 0.9 * timeout
        while not store.check([f"here/{rank}" for rank in range(self.size)]):
            if time.monotonic() > deadline:
                missing = [self.ranks[rank] for rank in range(self.size) if not store.check([f"here/{rank}"])]
                store.delete_key(f"here/{self.rank}")
                world.add(counter, -1)
                raise RuntimeError(missing_message(missing, "set-up", timeout))
            time.sleep(0.005)
        return store

    def _open_link(self, name: str, timeout: float) -> Link:
        link = Link(self.store and dist.PrefixStore(name, self.store), self.rank, self.size, timeout)
        self.channels.add(link)
        return link

    def _explain(self, lost: PeerLost, label: str, timeout: float, seconds: float) -> str:
        present: dict[int, str] = {}
        if self.store and not lost.certain:
            present = find_present(dist.PrefixStore("absent", self.store), self.rank, self.size, label, seconds)
        missing = [rank for rank in range(self.size) if rank not in present] if present else lost.peers
        if missing:
            guess = "" if present or lost.certain else _NO_STORE
            return missing_message([self.ranks[rank] for rank in missing], label, timeout) + guess
        labels = by_value({self.ranks[rank]: present[rank] for rank in range(self.size)}, "at")
        return (
            f"The ranks did not meet within timeout={timeout:g} s: {labels}. Either some came after the others had "
            "given up, or they ran different layers under lockstep=True. Raise timeout, or leave lockstep off."
        )
