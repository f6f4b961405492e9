"""The iterator over a pass, which starts a loader again at the same batch if a signal has killed its workers."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from torch.utils.data import DataLoader

from ignite_zero import _ignite
from ignite_zero._resume import workers
from ignite_zero._resume.data_objects import Order, worker_count
from ignite_zero._resume.data_pass import Pass, is_being_started

T = TypeVar("T")
_RESTARTS = 3  # A scheduler and a launcher each send the signal, so new workers may be killed as they start.


class Batches(Iterator[T]):
    """Stands for the iterator of some data, and keeps the record of its pass up to date."""

    def __init__(self, current: Pass[T], iterator: Iterator[T]) -> None:
        self.current = current
        self._iterator = iterator

    def __next__(self) -> T:
        try:
            return _surviving(self.current.data, self._next, self._next_from_new_workers)
        except StopIteration:
            again = self.current.begin_again()
            if again is None:
                raise
        self._iterator = again
        return self._next()

    def _next(self) -> T:
        return self.current.next(self._iterator)

    def _next_from_new_workers(self) -> T:
        self._iterator = self.current.reopen()
        return self._next()


class _LoaderBatches(Batches[T]):
    """Has the length and the attributes of a loader's iterator too, since the user's own code gets it."""

    def __len__(self) -> int:
        return len(self.current.data)  # type: ignore[arg-type]

    def __getattr__(self, name: str) -> Any:
        return getattr(self._iterator, name)


def open_pass(current: Pass[T], make_iterator: Callable[[], Iterator[T]]) -> Iterator[T]:
    """Return the iterator of a pass that begins, which ``make_iterator`` takes from its data."""
    return _surviving(current.data, functools.partial(current.open, make_iterator), current.open_again)


def resume_pass(current: Pass[T], order: Order | None, finished: bool) -> Iterator[T]:
    """Return the batches that a saved pass had left."""
    resume = functools.partial(current.resume, order, finished)
    return _surviving(current.data, resume, resume)


def _surviving(data: _ignite.Data, work: Callable[[], T], work_with_new_workers: Callable[[], T]) -> T:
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
    # torchdata's loader is a subclass that does not call the method of its base.
    classes: list[Any] = [cls for cls in DataLoader.__subclasses__() if cls.__module__.startswith("torchdata.")]
    classes.append(DataLoader)
    originals = {cls: vars(cls)["__iter__"] for cls in classes if "__iter__" in vars(cls)}
    for cls, original in originals.items():
        cls.__iter__ = _followed(original)
    try:
        yield
    finally:
        for cls, original in originals.items():
            cls.__iter__ = original


def _followed(original: Callable[[Any], Iterator[T]]) -> Callable[[DataLoader], Iterator[T]]:
    @functools.wraps(original)
    def iterate(loader: DataLoader) -> Iterator[T]:
        if not loader.num_workers or is_being_started(loader):
            return original(loader)
        current: Pass[T] = Pass.begin(loader, None, original)
        return _LoaderBatches(current, open_pass(current, functools.partial(original, loader)))

    return iterate
