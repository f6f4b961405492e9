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
_FAILED = 1  # a flag in a vote


class RankGroup:
    """A process group's coordinator, with one model's timeout. Each ``label`` names the wait in error messages.

    ``rank``, ``size``, ``ranks`` and ``neighbours`` are those of the ``Connection``.
    """

    def __init__(self, coordinator: Coordinator, timeout: float | None) -> None:
        connection = coordinator.connection
        self.coordinator = coordinator
        self.connection = connection
        self.rank = connection.rank
        self.size = connection.size
        self.ranks = connection.ranks
        self.neighbours = connection.neighbours
        self.timeout = timeout or connection.default_timeout

    @classmethod
    def of(cls, process_group: dist.ProcessGroup | None = None, timeout: float | None = None) -> RankGroup:
        """Return the group for a process group, by default the world.

        The first call for a process group connects, so all of its ranks must make it. So does the first call after a
        failure.
        """
        if not (dist.is_available() and dist.is_initialized()):
            return cls(_single_process(), timeout)
        process_group = process_group or dist.group.WORLD
        assert process_group is not None
        if process_group not in _coordinators or _coordinators[process_group].connection.has_failed():
            _coordinators[process_group] = Coordinator(Connection(process_group, timeout))
        return cls(_coordinators[process_group], timeout)

    def waiting_for(self, label: str) -> contextlib.AbstractContextManager[float]:
        return self.connection.waiting_for(label, self.timeout)

    # The methods below serve the other ranks' requests while they wait. Every rank must call them, except for ``ask``.

    def ask(self, request: Request, label: str) -> Any:
        return self.coordinator.ask(request, label, self.timeout)

    def rendezvous(self, label: str, state: Callable[[], int] = int, flags: int = 0) -> Request:
        """Wait for every rank, and return the merge of their requests. ``state`` returns a digest to compare."""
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
        merged: dict[str, str] = {}
        for rank_facts in everyone:
            merged.update(rank_facts)
        # A fact that is only a digest tells the user least, so it is named last.
        for name in sorted(merged, key=lambda name: merged[name].startswith("digest")):
            values = {rank: rank_facts.get(name, "none") for rank, rank_facts in zip(self.ranks, everyone)}
            if len(set(values.values())) > 1:
                raise ValueError(f"At {label}, the ranks differ in {name}: {by_value(values, 'with')}. {cure}")

    def run_local(self, label: str, work: Callable[[], T]) -> list[T]:
        """Run work of any length that does not communicate. Every rank gets all results, or the same error."""
        self.vote(label)

        def work_with_heartbeat() -> T:
            with self._heartbeat(label):
                return work()

        return self.gather(label, self.run_collective(label, work_with_heartbeat))

    def run_collective(self, label: str, work: Callable[[], T]) -> T:
        """Run work that may communicate. Each rank keeps its result, but an error on one is raised on all."""
        try:
            result = work()
        except Exception as error:
            if not self.connection.failure:
                self.vote(label, _FAILED)
                self.gather(label, _portable(error))
            raise
        if self.vote(label) & _FAILED:
            errors = dict(zip(self.ranks, self.gather(label, None)))
            rank = next(rank for rank, error in errors.items() if error is not None)
            # Popped, because an error that its own traceback's frame refers to is freed only by the collector.
            raise errors.pop(rank) from RuntimeError(f"{name_ranks([rank])} failed at {label}")  # type: ignore[misc]
        return result

    # The methods below serve nothing, so all ranks must be known to be at the same line.

    def union(self, label: str, flags: int) -> int:
        """Return the union of the ranks' flags."""
        return self.coordinator.meet(Request(0, bits=flags), label, self.timeout).bits

    def gather(self, label: str, mine: T) -> list[T]:
        """Return every rank's object."""
        with self.waiting_for(label) as seconds:
            return self.connection.link.gather_objects(mine, seconds)

    @contextlib.contextmanager
    def _heartbeat(self, label: str) -> Iterator[None]:
        """Keep meeting from a thread until every rank has left the block, so that none of them times out."""
        done = threading.Event()
        connection = self.connection
        period = min(self.timeout / 10, 1.0)

        def beat() -> None:
            with contextlib.suppress(RuntimeError):  # the connection keeps the error as its failure
                any_rank_is_working = True
                while any_rank_is_working:
                    is_working = not done.wait(period)
                    any_rank_is_working = bool(self.union(label, is_working))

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
    """Return the coordinator of a process group, or ``None`` if the library has not used that group."""
    return _coordinators.get(process_group)


def _portable(error: Exception) -> Exception:
    """Return the error without its traceback, in a form that another rank can raise."""
    try:
        return pickle.loads(pickle.dumps(error))
    except Exception:
        return RuntimeError(f"{type(error).__name__}: {error}")


@functools.cache
def _single_process() -> Coordinator:
    return Coordinator(Connection(None, None))
