"""Calling ``iter`` on an engine's data, so that any workers are guarded from signals and record their generators."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Generic, TypeVar

from torch.utils.data import DataLoader

from ignite_zero import _torch
from ignite_zero._resume import worker_generators, workers
from ignite_zero._resume.data_objects import Order, Pipeline, has_persistent_workers, has_state
from ignite_zero._resume.worker_generators import WorkerStates

T = TypeVar("T")
_being_started: list[DataLoader] = []


def is_being_started(loader: DataLoader) -> bool:
    """Return whether a ``Starter`` is making this loader's iterator."""
    return any(loader is other for other in _being_started)


class Starter(Generic[T]):
    """Starts traversals of some data.

    Args:
        iterate: ``iter``, or a function that is to be called in its place.
    """

    def __init__(self, data: Iterable[T], iterate: Callable[[Any], Iterator[T]] = iter) -> None:
        self.data = data
        self._iterate = iterate

    @contextlib.contextmanager
    def starting(self, saved: WorkerStates | None = None, for_next_traversal: bool = False) -> Iterator[None]:
        """Surround whatever may start the data's workers. The arguments go to ``worker_generators.recording``."""
        with contextlib.ExitStack() as stack:
            if isinstance(self.data, DataLoader) and self.data.num_workers:
                _being_started.append(self.data)
                stack.callback(_being_started.remove, self.data)
                stack.enter_context(workers.protecting(self.data))
                stack.enter_context(worker_generators.recording(self.data, saved, for_next_traversal))
            yield

    def start(self, saved: WorkerStates | None = None) -> Iterator[T]:
        """Return a new iterator over the data. Any workers that it starts go on from the ``saved`` generators."""
        with self.starting(saved):
            return self._iterate(self.data)

    def start_persistent_workers(self, saved: WorkerStates | None) -> None:
        """Start new persistent workers, with a traversal that is thrown away.

        The start of workers draws a seed, which a traversal by workers that are running already does not.
        """
        assert isinstance(self.data, DataLoader)
        _torch.forget_workers(self.data)
        with self.starting(saved, for_next_traversal=True):
            if has_state(self.data):  # torchdata's loader has workers of its own kind.
                iter(self.data)
            else:  # A subclass may put off the start, as MONAI's ThreadDataLoader does.
                DataLoader.__iter__(self.data)

    def replace_workers(self, saved: WorkerStates | None, order: Order, were_running: bool) -> None:
        """Stop any persistent workers, and leave the data in the given order.

        Args:
            were_running: whether the traversal to come originally found persistent workers running. New ones are then
                started, with the ``saved`` generators.
        """
        _torch.forget_workers(self.data)
        if were_running and has_persistent_workers(self.data):
            self.start_persistent_workers(saved)
        pipeline = Pipeline(self.data)
        pipeline.restore(order)
        pipeline.adopt_states(order)
