"""Following one traversal of an engine's data, so that a checkpoint can say how it began and how far it has got."""

from collections.abc import Callable, Iterator
from typing import Generic, TypeVar

from torch.utils.data import DataLoader

from ignite_zero import _torch
from ignite_zero._checkpoint.capture import portable, why_not_loadable
from ignite_zero._libraries import torchdata
from ignite_zero._resume import workers
from ignite_zero._resume.data_objects import (
    ROOT,
    Order,
    Pipeline,
    fingerprints_of,
    has_persistent_workers,
    is_indexed,
)
from ignite_zero._resume.loader_start import Starter
from ignite_zero._resume.seek import Seek
from ignite_zero._resume.traversal_record import TraversalRecord, is_over, new_record
from ignite_zero._resume.worker_generators import WorkerLogReader, log_reader_of

T = TypeVar("T")


class Traversal(Generic[T]):
    """One traversal of some data. It does not hold the iterator, whose workers are to stop when the engine drops it."""

    def __init__(self, starter: Starter[T], record: TraversalRecord) -> None:
        self.data = starter.data
        self.record = record
        self._starter = starter
        self._resumed_from: TraversalRecord | None = None
        self._may_start_empty = False  # because the last traversal was resumed, and may have left a state at the end
        self._workers_began_at = 0  # the batch of this traversal with which the present workers began
        self._place_to_reopen: tuple[TraversalRecord, Order] | None = None
        self._epochs_for_next_batch: dict[str, int] | None = None

    @classmethod
    def begin(cls, starter: Starter[T], last: "Traversal[T] | None") -> "Traversal[T]":
        """Return the traversal that is about to begin, after the engine's ``last`` one."""
        data = starter.data
        if last and last.is_resumed:
            Pipeline(last.data).end_resumed_traversal()
        record = new_record(Pipeline(data).capture(with_states=True), last.record if last else None)
        record["later"] = bool(last and last.data is data) or _torch.reuses_workers(data)
        traversal = cls(starter, record)
        if last and last.is_resumed and last.data is data:
            traversal._may_start_empty = not isinstance(data, Iterator)
        return traversal

    @property
    def is_resumed(self) -> bool:
        return self._resumed_from is not None

    # Making the iterator

    def open(self, make_iterator: Callable[[], Iterator[T]]) -> Iterator[T]:
        """Return ``make_iterator()``, with which the traversal begins.

        Persistent workers are first replaced if a signal would kill them, or if they do not record their generators.
        """
        if _torch.reuses_workers(self.data) and (workers.are_unprotected(self.data) or not log_reader_of(self.data)):
            self._replace_workers()
        with self._starter.starting():
            return make_iterator()

    def open_with_new_workers(self) -> Iterator[T]:
        """Return the iterator that ``open`` would have given if its workers had not died."""
        self._replace_workers()
        return self._starter.start()

    def _replace_workers(self) -> None:
        """Have the traversal begin with new workers, and with the samples and random numbers that it would have had."""
        log_reader = log_reader_of(self.data)
        worker_states = log_reader.latest() if log_reader else None
        order = self.record["at_iter"] or Order()
        self._starter.replace_workers(worker_states, order, were_running=self.record["later"])

    def resume(self, order: Order, run_is_finished: bool) -> Iterator[T]:
        """Return the batches that this traversal had left when it was saved, and restore the ``order`` of that save."""
        self._resumed_from = self.record.copy()
        seek = Seek(self._starter, self.record)
        batches = seek.remaining_batches(order, run_is_finished)
        self._workers_began_at = seek.workers_began_at
        self._epochs_for_next_batch = seek.epochs_for_next_batch
        return batches

    def reopen(self) -> Iterator[T]:
        """Return a new iterator at the same batch, in place of one whose workers have died."""
        if self._place_to_reopen is None:  # After a failed attempt, the loader no longer has its state.
            self._place_to_reopen = self.save(length=None, dropped=False)
        record, order = self._place_to_reopen
        _torch.forget_workers(self.data)
        seek = Seek(self._starter, record)
        batches = seek.remaining_batches(order, run_is_finished=False)
        self._place_to_reopen = None
        self._resumed_from = record
        self._workers_began_at = seek.workers_began_at
        self.record["workers_at_iter"] = record.get("workers_at_iter")
        return batches

    def restart_if_empty(self) -> Iterator[T] | None:
        """Return a new iterator if this traversal came out empty because the data was loaded at its end."""
        restarts = self._may_start_empty and not self.record["count"]
        self._may_start_empty = False
        if not restarts:
            return None
        Pipeline(self.data).restore(self.record["at_iter"])
        self.record["ended"] = False
        return self._starter.start()

    # Reading batches

    def next(self, batches: Iterator[T]) -> T:
        """Return the next batch, and bring the record up to date."""
        if self.record["count"]:
            return self._next_and_count(batches)
        pipeline = Pipeline(self.data)
        self.record["at_first"] = pipeline.capture()
        batch = self._next_and_count(batches)
        self.record["after_first"] = fingerprints_of(pipeline.states())
        return batch

    def _next_and_count(self, batches: Iterator[T]) -> T:
        try:
            batch = self._next_in_first_epochs(batches) if self._epochs_for_next_batch else next(batches)
        except StopIteration:
            self.record["ended"] = True
            raise
        self.record["count"] += 1
        self.record["ended"] = _torch.has_ended_its_dataset(batches)  # A short last batch takes a stream to its end.
        return batch

    def _next_in_first_epochs(self, batches: Iterator[T]) -> T:
        """Return the first batch after a jump, read under the epochs with which the traversal began.

        An ``__iter__`` that is a generator function looks at its epoch only when its first sample is asked for.
        """
        first_epochs = self._epochs_for_next_batch or {}
        self._epochs_for_next_batch = None
        pipeline = Pipeline(self.data)
        later_epochs = {
            name: epoch for name, epoch in pipeline.epochs().items() if first_epochs.get(name, epoch) != epoch
        }
        pipeline.set_epochs({name: first_epochs[name] for name in later_epochs})
        try:
            return next(batches)
        finally:
            pipeline.set_epochs(later_epochs)

    # Saving

    def save(self, length: int | None, dropped: bool) -> tuple[TraversalRecord, Order]:
        """Return the record as a checkpoint holds it, and the present order.

        Args:
            length: the data's, if it has one.
            dropped: whether the engine has replaced this traversal's iterator.
        """
        pipeline = Pipeline(self.data)
        order = _loadable(pipeline.capture(with_states=True))
        record = self.record.copy()
        if record["at_iter"]:
            record["at_iter"] = _loadable(record["at_iter"])
        record["used_up"] = length is not None and record["count"] >= length and not isinstance(self.data, Iterator)
        record["dropped"] = dropped or record.get("dropped", False)
        record["stream"] = pipeline.is_stream
        record["loader"] = None
        record["behind"] = 0
        state_just_loaded = self._state_just_loaded(pipeline.workers)
        if state_just_loaded:
            return record | state_just_loaded, order
        if pipeline.source and self._state_gives_place(pipeline, order):
            record["loader"] = portable(pipeline.parts[pipeline.source].state_dict())
            record["source"] = pipeline.source
        log_reader = log_reader_of(self.data)
        if log_reader:
            self._add_worker_states(record, log_reader, length)
        return record, order

    def _state_just_loaded(self, worker_count: int) -> TraversalRecord | None:
        """Return the state that this traversal has jumped to, if that was only a few batches ago.

        A stream may apply a loaded state only when it is next read, and report its old state until then.
        """
        loaded = self._resumed_from
        if not loaded or loaded.get("loader") is None or self.record["ended"]:
            return None
        batches_since = self.record["count"] - loaded["count"]
        if batches_since > 2 * worker_count:
            return None
        return TraversalRecord(loader=loaded["loader"], behind=loaded.get("behind", 0) + batches_since)

    def _state_gives_place(self, pipeline: Pipeline, order: Order) -> bool:
        """Return whether loading the source's present state would restore the place in the data."""
        # Until each worker has been read, a stream reports the state of the last traversal.
        if self.record["count"] < max(pipeline.workers, 1) or pipeline.loses_samples:
            return False
        at_iter = fingerprints_of((self.record["at_iter"] or Order()).get("states", {}))
        after_first = self.record.get("after_first", {})
        now = fingerprints_of(order["states"])
        unmoved = {name for name in now if after_first.get(name, now[name]) == now[name]}
        # A state that changed as the traversal began, and never since, only counts traversals.
        if pipeline.source in unmoved or any(at_iter.get(name) != now[name] for name in unmoved):
            return False
        dataset_state_is_missing = pipeline.source in pipeline.stateful and pipeline.source not in now
        return pipeline.source == ROOT or not dataset_state_is_missing

    def _add_worker_states(self, record: TraversalRecord, log_reader: WorkerLogReader, length: int | None) -> None:
        """Add the generators in the loader's workers to a record that is being saved."""
        loader = self.data
        assert isinstance(loader, DataLoader)
        is_persistent = has_persistent_workers(loader)
        record.setdefault("workers_at_iter", None)
        record["workers_now"] = None
        if is_persistent and record["later"] and not self.is_resumed:
            record["workers_at_iter"] = log_reader.at_traversal_start()
        if is_persistent and is_over(record):
            batches_to_finish = 0
            if record["dropped"] and not self.is_resumed and is_indexed(loader):
                # The workers of a dropped traversal still make the batches that they were asked for in advance.
                prefetched = loader.num_workers * (loader.prefetch_factor or 0)
                batches_to_finish = min(record["count"] + prefetched, length or 0)
            record["workers_now"] = log_reader.latest(batches_to_finish)
        elif record["loader"] is not None and is_indexed(loader):
            batches = torchdata.last_snapshot(loader, record["count"]) - self._workers_began_at
            record["workers_now"] = log_reader.after(batches, first_worker=self._workers_began_at)


def _loadable(order: Order) -> Order:
    """Return the order without the states that would keep a checkpoint from loading. The user has not listed them."""
    states = {name: state for name, state in order.get("states", {}).items() if not why_not_loadable({name: state})}
    return order | Order(states=states)
