"""The iterator of a traversal, which starts a loader again at the same batch if a signal has killed its workers."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from torch.utils.data import DataLoader

from ignite_zero import _ignite
from ignite_zero._libraries import torchdata
from ignite_zero._resume import workers
from ignite_zero._resume.data_objects import Order, worker_count
from ignite_zero._resume.loader_start import Starter, is_being_started
from ignite_zero._resume.traversal import Traversal

T = TypeVar("T")
_RESTARTS = 3  # A scheduler and a launcher each send the signal, so new workers may be killed as they start.


class Batches(Iterator[T]):
    """Stands for the iterator of some data, and keeps the record of its traversal up to date."""

    def __init__(self, traversal: Traversal[T], iterator: Iterator[T]) -> None:
        self.traversal = traversal
        self._iterator = iterator

    def __next__(self) -> T:
        try:
            return _retried_if_workers_die(self.traversal.data, self._next, self._next_from_new_workers)
        except StopIteration:
            restarted = self.traversal.restart_if_empty()
            if restarted is None:
                raise
        self._iterator = restarted
        return self._next()

    def _next(self) -> T:
        return self.traversal.next(self._iterator)

    def _next_from_new_workers(self) -> T:
        self._iterator = self.traversal.reopen()
        return self._next()


class _LoaderBatches(Batches[T]):
    """``Batches`` with the length and the attributes of a loader's iterator, for the user's own loops."""

    def __len__(self) -> int:
        return len(self.traversal.data)  # type: ignore[arg-type]

    def __getattr__(self, name: str) -> Any:
        return getattr(self._iterator, name)


def open_traversal(traversal: Traversal[T], make_iterator: Callable[[], Iterator[T]]) -> Iterator[T]:
    """Return the iterator of a traversal that begins, which ``make_iterator`` takes from its data."""
    open_first = functools.partial(traversal.open, make_iterator)
    return _retried_if_workers_die(traversal.data, open_first, traversal.open_with_new_workers)


def resume_traversal(traversal: Traversal[T], order: Order, run_is_finished: bool) -> Iterator[T]:
    """Return the batches that a saved traversal had left."""
    resume = functools.partial(traversal.resume, order, run_is_finished)
    return _retried_if_workers_die(traversal.data, resume, resume)


def _retried_if_workers_die(data: _ignite.Data, work: Callable[[], T], work_with_new_workers: Callable[[], T]) -> T:
    """Return ``work()``. If that fails after a watched signal, return ``work_with_new_workers()`` instead."""
    for _ in range(_RESTARTS):
        try:
            return work()
        except StopIteration:
            raise
        except Exception:
            if not (workers.may_have_died() and worker_count(data)):
                raise
        work = work_with_new_workers
    return work()


@contextlib.contextmanager
def following_all_loaders() -> Iterator[None]:
    """Treat every loader with workers like the trainer's own. A validation's may be at work when a signal comes."""
    classes: list[Any] = [*torchdata.data_loader_classes(), DataLoader]
    originals = {cls: vars(cls)["__iter__"] for cls in classes if "__iter__" in vars(cls)}
    for cls, original in originals.items():
        cls.__iter__ = _followed(original)
    try:
        yield
    finally:
        for cls, original in originals.items():
            cls.__iter__ = original


def _followed(original: Callable[[Any], Iterator[T]]) -> Callable[[DataLoader], Iterator[T]]:
    """Return a replacement for a loader's ``__iter__`` that follows the traversal."""

    @functools.wraps(original)
    def iterate(loader: DataLoader) -> Iterator[T]:
        if not loader.num_workers or is_being_started(loader):
            return original(loader)
        traversal: Traversal[T] = Traversal.begin(Starter(loader, original), last=None)
        return _LoaderBatches(traversal, open_traversal(traversal, functools.partial(original, loader)))

    return iterate
