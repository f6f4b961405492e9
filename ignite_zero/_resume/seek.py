"""Getting back to the batch at which a traversal was saved.

There are two ways. A *jump* loads the state of the loader or the stream, and reads nothing again. Where that would not
be exact, a *reread* puts everything as it was when the traversal began, and drops the batches that were used.
"""

import collections
import itertools
import warnings
from collections.abc import Iterator
from typing import Generic, NoReturn, TypeVar

from torch.utils.data import DataLoader

from ignite_zero._checkpoint.capture import portable
from ignite_zero._libraries import torchdata
from ignite_zero._resume.data_objects import (
    ROOT,
    Order,
    Pipeline,
    fingerprints_of,
    has_persistent_workers,
    is_indexed,
)
from ignite_zero._resume.loader_start import Starter
from ignite_zero._resume.traversal_record import TraversalRecord, is_over

T = TypeVar("T")


class Seek(Generic[T]):
    """One return to the place that ``record`` describes.

    Attributes:
        workers_began_at: the batch of the traversal with which the workers that were started here began.
        epochs_for_next_batch: the epochs that must be set while the next batch is read, if any.
    """

    def __init__(self, starter: Starter[T], record: TraversalRecord) -> None:
        self.workers_began_at = 0
        self.epochs_for_next_batch: dict[str, int] | None = None
        self._starter = starter
        self._data = starter.data
        self._record = record
        self._pipeline = Pipeline(starter.data)

    def remaining_batches(self, saved_order: Order, run_is_finished: bool) -> Iterator[T]:
        """Return the batches that the traversal had left at the save, and restore the order of that save."""
        pipeline = self._pipeline
        order = pipeline.capture() | saved_order  # What the checkpoint lacks is to be left as it is now.
        pipeline.forget_loaded_states()
        jumps = self._can_jump()
        if jumps:
            self._warn_of_unsaved_generators()
        batches = None
        if run_is_finished:
            pipeline.load_states(order)
        elif jumps:
            batches = self._jump(order)
        else:
            batches = self._reread(order)
        pipeline.restore(order, covered=False)
        if batches is None or self._record["dropped"]:
            return iter(())
        return batches

    def _was_cut_short(self) -> bool:
        """Return whether the engine dropped the traversal while some stateful part was in the middle of it.

        That part's state might make the next traversal start there, or might not. Only a reread is sure.
        """
        record = self._record
        return record["dropped"] and bool(self._pipeline.stateful) and not (record["ended"] or record["used_up"])

    def _can_jump(self) -> bool:
        has_same_source = self._pipeline.source == self._record.get("source", ROOT)
        return self._record.get("loader") is not None and has_same_source and not self._was_cut_short()

    def _warn_of_unsaved_generators(self) -> None:
        if self._pipeline.draws_in_workers and not (self._record.get("workers_now") or is_over(self._record)):
            warnings.warn(
                "The dataset has random generators of its own, and their state in the loader's workers is not in the "
                "checkpoint. So the samples are the right ones, but their random transforms differ from those of an "
                "unbroken run. Put the generators' states into the dataset's state_dict.",
                stacklevel=2,
            )

    def _jump(self, order: Order) -> Iterator[T] | None:
        """Load the source's state. Return the remaining batches, or ``None`` if the traversal had ended."""
        pipeline = self._pipeline
        record = self._record
        source = pipeline.parts[record.get("source", ROOT)]
        worker_states = record.get("workers_now") or record.get("workers_at_iter")
        # A stream may find its place by reading from the start, and then needs the random numbers that it had there.
        pipeline.restore(record["at_iter"], covered=False)
        pipeline.restore_covered_generators(order)
        pipeline.load_states(order)
        source.load_state_dict(portable(record["loader"] or {}))
        if record["ended"]:
            with self._starter.starting(worker_states):
                source.state_dict()  # This has a loader apply the loaded state. iter() would begin the next traversal.
            return None
        with pipeline.continuing():
            batches = self._starter.start(worker_states)
        behind = record.get("behind", 0)
        if isinstance(self._data, DataLoader):
            self.workers_began_at = torchdata.last_snapshot(self._data, record["count"] - behind)
        first_epochs = (record["at_first"] or Order()).get("epochs", {})
        if behind:
            pipeline.set_epochs(first_epochs)
            _drop(batches, behind)
        elif not pipeline.workers:
            self.epochs_for_next_batch = first_epochs
        return batches

    def _reread(self, order: Order) -> Iterator[T] | None:
        """Go through the traversal again, as far as is needed. Return its remaining batches, or ``None``."""
        pipeline = self._pipeline
        record = self._record
        is_open = not (record["ended"] or record["dropped"])
        # What a stream with a state does as it runs out is still to come, even if it has no batches left.
        acts_at_its_end = bool(pipeline.stateful) and not is_indexed(self._data)
        if self._was_cut_short() or (is_open and (acts_at_its_end or not record["used_up"])):
            remaining = self._drop_used_batches()
            pipeline.adopt_states(order)  # A handler may have changed a state during the traversal.
            return remaining
        self._rewind(load_states=True)
        batches: Iterator[T] | None = None
        if has_persistent_workers(self._data):
            self._starter.start_persistent_workers(record.get("workers_now"))
        elif is_open and record["at_first"] and is_indexed(self._data) and not pipeline.workers:
            batches = self._end_of_sampler()
        pipeline.restore_covered_generators(order)
        pipeline.load_states(order)
        return batches

    def _end_of_sampler(self) -> Iterator[NoReturn]:
        """Return an iterator without batches, which runs the loader's sampler out when it is first read.

        All batches were used, so none needs loading. But torch's ``RandomSampler`` draws once more as it runs out.
        """
        loader = self._data
        assert isinstance(loader, DataLoader)
        indices = iter(loader.sampler if loader.batch_sampler is None else loader.batch_sampler)
        self._pipeline.restore(self._record["at_first"])
        _drop(indices, self._record["count"])
        return _exhaust_when_read(indices)

    def _rewind(self, load_states: bool) -> None:
        """Put the data as it was before ``iter`` began the traversal."""
        at_iter = self._record["at_iter"] or Order()
        self._pipeline.set_epochs(at_iter.get("epochs", {}), even_if_equal=True)
        self._pipeline.restore(at_iter)
        if load_states:
            self._pipeline.load_states(at_iter)
        self._pipeline.forget_loaded_states()

    def _drop_used_batches(self) -> Iterator[T]:
        """Begin the traversal again, and return its iterator after the batches that were used.

        Some parts of the data need the state that they had before the traversal. Others would take that state, which is
        the last traversal's end, for a place to go on from. Both ways are tried, and the states after one batch decide.
        If neither gives the saved states, the first way is taken.
        """
        trial_batches = min(self._record["count"], 1)
        for load_states in (True, False, True):
            batches = self._begin_again(load_states)
            taken = len(list(itertools.islice(batches, trial_batches)))
            if taken == trial_batches and self._has_states_of_first_batch():
                break
        _drop(batches, self._record["count"] - trial_batches)
        return batches

    def _begin_again(self, load_states: bool) -> Iterator[T]:
        record = self._record
        self._rewind(load_states)
        if has_persistent_workers(self._data):
            order = self._pipeline.capture(with_states=True)
            self._starter.replace_workers(record.get("workers_at_iter"), order, were_running=record["later"])
        if not record["count"]:
            self._pipeline.adopt_states(record["at_iter"] or Order())
        batches = self._starter.start()
        self._pipeline.restore(record["at_first"])
        return batches

    def _has_states_of_first_batch(self) -> bool:
        present = fingerprints_of(self._pipeline.states())
        return all(present.get(name) == saved for name, saved in self._record.get("after_first", {}).items())


def _exhaust_when_read(items: Iterator[object]) -> Iterator[NoReturn]:
    """Yield nothing, and run ``items`` out when the first item is asked for."""
    collections.deque(items, maxlen=0)
    yield from ()


def _drop(items: Iterator[object], count: int) -> None:
    collections.deque(itertools.islice(items, count), maxlen=0)
