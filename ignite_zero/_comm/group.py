"""``RankGroup``: the ranks that train a model together, and what they can do together."""

from __future__ import annotations

import contextlib
import functools
import pickle
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch.distributed as dist

from ignite_zero._comm.connection import Connection
from ignite_zero._comm.coordinator import Coordinator
from ignite_zero._comm.missing import by_value, name_ranks
from ignite_zero._comm.request import Request, digest

T = TypeVar("T")
_coordinators: weakref.WeakKeyDictionary[dist.ProcessGroup, Coordinator] = weakref.WeakKeyDictionary()


class RankGroup:
    """A process group's coordinator, with one model's timeout. Each ``label`` names the wait in error messages."""

    def __init__(self, coordinator: Coordinator, timeout: float | None) -> None:
        self.coordinator, self.connection = coordinator, coordinator.connection
        self.rank, self.size, self.ranks = self.connection.rank, self.connection.size, self.connection.ranks
        self.timeout, self.neighbours = timeout or self.connection.default_timeout, self.connection.neighbours

    @classmethod
    def of(cls, process_group: dist.ProcessGroup | None = None, timeout: float | None = None) -> RankGroup:
        """The first call for a process group is made on all of its ranks. So is the first after a failure."""
        if not (dist.is_available() and dist.is_initialized()):
            return cls(_single_process(), timeout)
        process_group = process_group or dist.group.WORLD
        assert process_group is not None
        if process_group not in _coordinators or _coordinators[process_group].connection.has_failed():
            _coordinators[process_group] = Coordinator(Connection(process_group, timeout))
        return cls(_coordinators[process_group], timeout)

    def waiting_for(self, label: str) -> contextlib.AbstractContextManager[float]:
        return self.connection.waiting_for(label, self.timeout)

    # These serve the other ranks' requests while they wait. All but ``ask`` are rendezvous.

    def ask(self, request: Request, label: str) -> Any:
        return self.coordinator.ask(request, label, self.timeout)

    def rendezvous(self, label: str, state: Callable[[], int] = int, flags: int = 0) -> Request:
        return self.coordinator.rendezvous(label, flags, state, self.timeout)

    def vote(self, label: str, flags: int = 0) -> int:
        """Return the union of the ranks' flags."""
        return self.rendezvous(label, flags=flags).bits

    def share(self, label: str, mine: T) -> list[T]:
        """Return every rank's object."""
        self.vote(label)
        return self.gather(label, mine)

    def require_equal(self, label: str, facts: dict[str, str], cure: str) -> None:
        """Raise on all ranks if they differ in any of ``facts``, and name the first."""
        state = digest(facts)
        if not self.rendezvous(label, lambda: state).differs:
            return
        everyone = self.gather(label, facts)
        merged = {name: value for each in everyone for name, value in each.items()}
        for name in sorted(merged, key=lambda name: merged[name].startswith("digest")):  # what says least comes last
            values = {rank: each.get(name, "none") for rank, each in zip(self.ranks, everyone)}
            if len(set(values.values())) > 1:
                raise ValueError(f"At {label}, the ranks differ in {name}: {by_value(values, 'with')}. {cure}")

    def run_local(self, label: str, work: Callable[[], T]) -> list[T]:
        """Run work of any length that does not communicate. Every rank gets all results, or the same error."""
        self.vote(label)
        return self.gather(label, self.run_collective(label, self._heartbeat(label)(work)))

    def run_collective(self, label: str, work: Callable[[], T]) -> T:
        """Run work that may communicate. Each rank keeps its result, but an error on one is raised on all."""
        try:
            result = work()
        except Exception as error:
            if not self.connection.failure:
                self.vote(label, 1)
                self.gather(label, _portable(error))
            raise
        if self.vote(label):
            errors = dict(zip(self.ranks, self.gather(label, None)))
            rank = next(rank for rank, error in errors.items() if error is not None)
            raise errors.pop(rank) from RuntimeError(f"{name_ranks([rank])} failed at {label}")  # type: ignore[misc]
        return result

    # These serve nothing, so all ranks must be known to be at the same line.

    def union(self, label: str, flags: int) -> int:
        return self.coordinator.meet(Request(0, bits=flags), label, self.timeout).bits

    def gather(self, label: str, mine: T) -> list[T]:
        with self.waiting_for(label) as seconds:
            return self.connection.link.gather_objects(mine, seconds)

    @contextlib.contextmanager
    def _heartbeat(self, label: str) -> Iterator[None]:
        """Keep meeting from a thread until every rank has left the block, so that none of them times out."""
        done, connection = threading.Event(), self.connection

        def beat() -> None:
            with contextlib.suppress(RuntimeError):  # the connection keeps it as its failure
                while self.union(label, not done.wait(min(self.timeout / 10, 1.0))):
                    pass

        thread = threading.Thread(target=beat, daemon=True)
        self.coordinator.working_locally = True
        thread.start()
        try:
            yield
        except (KeyboardInterrupt, SystemExit):
            connection.failure = f"This rank was interrupted at {label}." if connection.link.real else None
            raise
        finally:
            done.set()
            if not connection.failure:
                thread.join()
            self.coordinator.working_locally = False


def coordinator_of(process_group: dist.ProcessGroup) -> Coordinator | None:
    return _coordinators.get(process_group)


def _portable(error: Exception) -> Exception:
    """The error without its traceback, in a form that another rank can raise."""
    try:
        return pickle.loads(pickle.dumps(error))
    except Exception:
        return RuntimeError(f"{type(error).__name__}: {error}")


@functools.cache
def _single_process() -> Coordinator:
    return Coordinator(Connection(None, None))
