"""A pass over an engine's data: remembering how it began, and getting back to the same batch in a new process.

There are two ways back. A *jump* loads the state of the loader or the stream, and reads nothing again. Where that would
not be exact, a *replay* puts everything as it was when the pass began, and drops the batches that were used.
"""

import collections
import contextlib
import itertools
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Generic, NoReturn, TypedDict, TypeVar

from torch.utils.data import DataLoader, IterableDataset

from ignite_zero import _ignite, _torch
from ignite_zero._checkpoint.capture import portable, why_not_loadable
from ignite_zero._checkpoint.rank_state import fingerprint
from ignite_zero._resume import worker_generators, workers
from ignite_zero._resume.data_objects import ROOT, Order, Pipeline, has_state
from ignite_zero._resume.worker_generators import Recorder, WorkerStates, recorder_of
from ignite_zero._tree import StateDict

T = TypeVar("T")
_being_started: list[DataLoader] = []


class DataPass(TypedDict, total=False):
    """The record of a pass. The fields from ``dropped`` on are added at a save.

    Samplers shuffle either in ``iter(data)`` or at the first batch, so the order is captured before both.
    """

    at_iter: Order | None
    at_first: Order | None
    after_first: dict[str, int]  # the fingerprints of the parts' states after the first batch
    count: int  # the batches taken
    ended: bool  # the data has run out
    later: bool  # persistent workers, if there are any, were started by an earlier pass
    length: int | None  # the batches of the last pass that ran out
    dropped: bool  # the engine has replaced the iterator
    used_up: bool  # all batches are taken, but the iterator may not have ended
    stream: bool  # see Pipeline.is_stream
    loader: StateDict | None  # the state to jump to
    source: str  # the part that has this state
    behind: int  # the batches taken since that state
    workers_at_iter: WorkerStates | None  # the generators in persistent workers as the pass began
    workers_now: WorkerStates | None  # the generators in the workers at the state to jump to, or after the pass


def new_record(order: Order | None, last: DataPass | None = None) -> DataPass:
    length = None
    if last:
        length = last["count"] if last["ended"] else last.get("length")
    return DataPass(at_iter=order, at_first=None, count=0, ended=False, later=False, length=length or None)


def is_being_started(loader: DataLoader) -> bool:
    """Return whether a ``Pass`` is making this loader's iterator."""
    return any(loader is other for other in _being_started)


def ended(saved: DataPass) -> DataPass:
    """Return a record after which the next pass begins, whatever the data's length is now."""
    return saved | DataPass(ended=True, dropped=False, loader=None, count=0, length=None)


def is_inside_stream(saved: DataPass | None) -> bool:
    return bool(saved and saved.get("stream") and saved["count"] and not is_over(saved))


def is_over(saved: DataPass) -> bool:
    return saved["ended"] or saved["dropped"] or saved["used_up"] or saved["count"] == saved.get("length")


def for_another_size(saved: DataPass) -> DataPass:
    """Return only the counts and the epochs, since nothing else applies on another number of ranks."""
    record = saved | DataPass(at_iter=epochs_of(saved["at_iter"]), at_first=epochs_of(saved["at_first"]))
    record |= DataPass(workers_at_iter=None, workers_now=None)
    has_ended = saved["ended"] or (saved.get("stream", False) and is_over(saved))
    return record | DataPass(loader=None, after_first={}, ended=has_ended, dropped=saved["dropped"] and not has_ended)


def epochs_of(order: Order | None) -> Order | None:
    return order and Order(epochs=order["epochs"])


def loadable(order: Order) -> Order:
    """Return the order without the states that would keep a checkpoint from loading. The user has not listed them."""
    states = {name: state for name, state in order.get("states", {}).items() if not why_not_loadable({name: state})}
    return order | Order(states=states)


class Pass(Generic[T]):
    """One pass over some data. It does not hold the iterator, whose workers are to stop when the engine drops it."""

    def __init__(self, data: Iterable[T], record: DataPass, iterate: Callable[[Any], Iterator[T]] = iter) -> None:
        self.data = data
        self.record = record
        self.resumed = False
        self._iterate = iterate
        self._may_start_empty = False
        self._workers_began_at = 0  # the batch with which the present workers began this pass
        self._loaded: DataPass | None = None  # what this pass was resumed from
        self._to_reopen: tuple[DataPass, Order] | None = None
        self._epochs: dict[str, int] | None = None  # those to set while the next batch is read

    @classmethod
    def begin(
        cls, data: Iterable[T], last: "Pass[T] | None", iterate: Callable[[Any], Iterator[T]] = iter
    ) -> "Pass[T]":
        """Return the pass that ``iterate(data)`` is about to begin."""
        if last and last.resumed:
            Pipeline(last.data).end_resumed_pass()
        made = cls(data, new_record(Pipeline(data).capture(states=True), last.record if last else None), iterate)
        made.record["later"] = bool(last and last.data is data) or _torch.reuses_workers(data)
        made._may_start_empty = bool(last and last.resumed and last.data is data and not isinstance(data, Iterator))
        return made

    def open(self, make_iterator: Callable[[], Iterator[T]]) -> Iterator[T]:
        """Return ``make_iterator()``, with which the pass begins. Workers that nothing watches over are replaced."""
        if _torch.reuses_workers(self.data) and (workers.are_unprotected(self.data) or not recorder_of(self.data)):
            self._replace_workers_unnoticed()
        with self._starting():
            return make_iterator()

    def open_again(self) -> Iterator[T]:
        """Return the iterator that ``open`` would have given if its workers had not died."""
        self._replace_workers_unnoticed()
        return self._start()

    def reopen(self) -> Iterator[T]:
        """Return a new iterator at the same batch, in place of one whose workers have died."""
        if self._to_reopen is None:  # After a failed attempt, the loader no longer has its state.
            self._to_reopen = self.save(None, dropped=False)
        record, order = self._to_reopen
        _torch.forget_workers(self.data)
        twin = Pass(self.data, record, self._iterate)
        batches = twin.resume(order)
        self._to_reopen = None
        self.resumed = True
        self._loaded = record
        self.record["workers_at_iter"] = record.get("workers_at_iter")
        self._workers_began_at = twin._workers_began_at
        return batches

    @contextlib.contextmanager
    def _starting(self, saved: WorkerStates | None = None, for_next_pass: bool = False) -> Iterator[None]:
        """Surround whatever may start the data's workers. The arguments are those of ``recording``."""
        with contextlib.ExitStack() as stack:
            if isinstance(self.data, DataLoader) and self.data.num_workers:
                _being_started.append(self.data)
                stack.callback(_being_started.remove, self.data)
                stack.enter_context(workers.protecting(self.data))
                stack.enter_context(worker_generators.recording(self.data, saved, for_next_pass))
            yield

    def _start(self, saved: WorkerStates | None = None) -> Iterator[T]:
        with self._starting(saved):
            return self._iterate(self.data)

    def _start_persistent_workers(self, saved: WorkerStates | None) -> None:
        """Start new ones with a pass that is thrown away. Their start draws a seed, which a later pass does not."""
        assert isinstance(self.data, DataLoader)
        _torch.forget_workers(self.data)
        with self._starting(saved, for_next_pass=True):
            # A subclass may put off the start, as MONAI's ThreadDataLoader does. torchdata's has workers of its own.
            iter(self.data) if has_state(self.data) else DataLoader.__iter__(self.data)

    def _replace_workers_unnoticed(self) -> None:
        """Have the pass begin with new workers, and with the samples and random numbers that it would have had."""
        recorder = recorder_of(self.data)
        self._prepare_workers(recorder.latest() if recorder else None, self.record["at_iter"] or Order())

    def _prepare_workers(self, saved: WorkerStates | None, order: Order) -> None:
        """Leave the data with the workers that this pass found as it began, if any, and in the given order."""
        _torch.forget_workers(self.data)
        if _is_persistent(self.data) and self.record["later"]:
            self._start_persistent_workers(saved)
        pipeline = Pipeline(self.data)
        pipeline.restore(order)
        pipeline.adopt_states(order)

    def next(self, batches: Iterator[T]) -> T:
        """Return the next batch, and bring the record up to date."""
        record = self.record
        pipeline = Pipeline(self.data) if self._epochs or not record["count"] else None
        if pipeline and not record["count"]:
            record["at_first"] = pipeline.capture()
        try:
            batch = self._next_in_epoch(pipeline, batches) if pipeline and self._epochs else next(batches)
        except StopIteration:
            record["ended"] = True
            raise
        record["count"] += 1
        record["ended"] = _torch.has_ended_its_dataset(batches)  # A short last batch has taken the stream to its end.
        if pipeline and record["count"] == 1:
            record["after_first"] = _fingerprints(pipeline.states())
        return batch

    def _next_in_epoch(self, pipeline: Pipeline, batches: Iterator[T]) -> T:
        """Read the next batch under the epochs with which this pass began. A generator looks at them only now."""
        epochs = self._epochs or {}
        self._epochs = None
        now = {name: epoch for name, epoch in pipeline.epochs().items() if epochs.get(name, epoch) != epoch}
        pipeline.set_epochs({name: epochs[name] for name in now})
        try:
            return next(batches)
        finally:
            pipeline.set_epochs(now)

    def begin_again(self) -> Iterator[T] | None:
        """Return a new iterator if this pass came out empty because the data was loaded with its state at the end."""
        again = self._may_start_empty and not self.record["count"]
        self._may_start_empty = False
        if not again:
            return None
        Pipeline(self.data).restore(self.record["at_iter"])
        self.record["ended"] = False
        return self._start()

    def save(self, length: int | None, dropped: bool) -> tuple[DataPass, Order]:
        """Return the record as a checkpoint holds it, and the present order."""
        pipeline = Pipeline(self.data)
        record = self.record.copy()
        loaded = self._loaded
        order = loadable(pipeline.capture(states=True))
        record["at_iter"] = record["at_iter"] and loadable(record["at_iter"])
        record["used_up"] = length is not None and record["count"] >= length and not isinstance(self.data, Iterator)
        dropped |= record.get("dropped", False)
        record |= DataPass(dropped=dropped, stream=pipeline.is_stream, loader=None, behind=0)
        since = record["count"] - loaded["count"] if loaded else 0
        if loaded and loaded.get("loader") is not None and since < 2 * pipeline.workers + 1 and not record["ended"]:
            # A stream may apply a loaded state only when it is next read, and report its old one until then.
            record |= DataPass(loader=loaded["loader"], behind=loaded.get("behind", 0) + since)
            return record, order
        if pipeline.source and self._can_jump(pipeline, order):
            record |= DataPass(loader=portable(pipeline[pipeline.source].state_dict()), source=pipeline.source)
        if isinstance(self.data, DataLoader) and (recorder := recorder_of(self.data)):
            record |= self._worker_states(self.data, recorder, record, length)
        return record, order

    def _worker_states(self, loader: DataLoader, recorder: Recorder, record: DataPass, length: int | None) -> DataPass:
        states = DataPass(workers_at_iter=record.get("workers_at_iter"), workers_now=None)
        if _is_persistent(loader) and record["later"] and not self.resumed:
            states["workers_at_iter"] = recorder.at_pass_start()
        if _is_persistent(loader) and is_over(record):
            # The workers of a dropped pass still make the batches that they were asked for in advance.
            asked_for = min(record["count"] + loader.num_workers * (loader.prefetch_factor or 0), length or 0)
            is_busy = record["dropped"] and not self.resumed and _is_indexed(loader)
            states["workers_now"] = recorder.latest(asked_for if is_busy else 0)
        elif record["loader"] is not None and _is_indexed(loader):
            batches = worker_generators.snapshot_before(loader, record["count"]) - self._workers_began_at
            states["workers_now"] = recorder.after(batches, first_worker=self._workers_began_at)
        return states

    def _can_jump(self, pipeline: Pipeline, order: Order) -> bool:
        """Return whether loading the source's state would restore the place in the data.

        It would not if some state changed as the pass began and never since, because that state only counts passes.
        """
        start = _fingerprints((self.record["at_iter"] or Order()).get("states", {}))
        first = self.record.get("after_first", {})
        now = _fingerprints(order["states"])
        stands = {name for name in now if now[name] == first.get(name, now[name])}
        counts_passes = any(start.get(name) != now[name] for name in stands)
        unknown = pipeline.source in stands or (
            pipeline.source != ROOT and pipeline.source in pipeline.stateful.keys() - now
        )
        begun = self.record["count"] >= max(pipeline.workers, 1)  # Until it is read, a stream reports the last pass.
        return begun and not (pipeline.loses_samples or counts_passes or unknown)

    def resume(self, order: Order | None, finished: bool = False) -> Iterator[T]:
        """Return the batches that this pass had left at the save, and restore the ``order`` of that save."""
        pipeline = Pipeline(self.data)
        saved = self.record
        self.resumed = True
        self._loaded = saved.copy()
        # A loader that is asked for its state may begin a pass, and ignore what it is given afterwards.
        order = pipeline.capture(states="states" not in (order or ())) | (order or Order())
        pipeline.forget_loaded()
        # The state of an unfinished pass might make the next one start there, or might not. Only a replay is sure.
        cut_short = saved["dropped"] and bool(pipeline.stateful) and not (saved["ended"] or saved["used_up"])
        jumps = saved.get("loader") is not None and pipeline.source == saved.get("source", ROOT) and not cut_short
        if pipeline.draws_in_workers and jumps and not (saved.get("workers_now") or is_over(saved)):
            warnings.warn(
                "The dataset has random generators of its own, and their state in the loader's workers is not in the "
                "checkpoint. So the samples are the right ones, but their random transforms differ from those of an "
                "unbroken run. Put the generators' states into the dataset's state_dict.",
                stacklevel=2,
            )
        batches = None
        if finished:
            pipeline.load_states(order)
        elif jumps:
            batches = self._jump(pipeline, order)
        else:
            batches = self._replay(pipeline, order, cut_short)
        pipeline.restore(order, inside=False)
        return iter(()) if batches is None or saved["dropped"] else batches

    def _jump(self, pipeline: Pipeline, order: Order) -> Iterator[T] | None:
        saved = self.record
        source = pipeline[saved.get("source", ROOT)]
        # A stream may find its place by reading from the start, with the random numbers that it had then.
        in_workers = saved.get("workers_now") or saved.get("workers_at_iter")
        pipeline.restore(saved["at_iter"], inside=False)
        pipeline.restore_generators(order, inside=True)
        pipeline.load_states(order)
        source.load_state_dict(portable(saved["loader"] or {}))
        if saved["ended"]:
            with self._starting(in_workers):
                source.state_dict()  # A loader would answer iter() with the next pass. This only has it apply the load.
            return None
        with pipeline.continuing():
            batches = self._start(in_workers)
        if isinstance(self.data, DataLoader):
            self._workers_began_at = worker_generators.snapshot_before(
                self.data, saved["count"] - saved.get("behind", 0)
            )
        epochs = (saved["at_first"] or Order()).get("epochs", {})
        if behind := saved.get("behind", 0):
            pipeline.set_epochs(epochs)
            _drop(batches, behind)
        elif not pipeline.workers:
            self._epochs = epochs
        return batches

    def _replay(self, pipeline: Pipeline, order: Order, cut_short: bool) -> Iterator[T] | None:
        data = self.data
        saved = self.record
        running = not (saved["ended"] or saved["dropped"])
        # What a stream with a state does as it runs out is still to come, even if it has no batches left.
        if cut_short or (running and (not saved["used_up"] or (pipeline.stateful and not _is_indexed(data)))):
            repeated = self._repeat(pipeline)
            pipeline.adopt_states(order)  # A handler may have changed one during the pass.
            return repeated
        self._rewind(pipeline, states=True)
        batches: Iterator[T] | None = None
        if _is_persistent(data):
            self._start_persistent_workers(saved.get("workers_now"))
        elif (
            running
            and saved["at_first"]
            and isinstance(data, DataLoader)
            and _is_indexed(data)
            and not data.num_workers
        ):
            # No batch needs loading. But the sampler has yet to run out, and torch's draws once more when it does.
            indices = iter(data.sampler if data.batch_sampler is None else data.batch_sampler)
            pipeline.restore(saved["at_first"])
            batches = _exhaust_when_read(_drop(indices, saved["count"]))
        pipeline.restore_generators(order, inside=True)
        pipeline.load_states(order)
        return batches

    def _rewind(self, pipeline: Pipeline, states: bool) -> None:
        at_iter = self.record["at_iter"] or Order()
        pipeline.set_epochs(at_iter.get("epochs", {}), always=True)
        pipeline.restore(at_iter)
        if states:
            pipeline.load_states(at_iter)
        pipeline.forget_loaded()

    def _repeat(self, pipeline: Pipeline) -> Iterator[T]:
        """Begin the pass again, and drop the batches that were used.

        Some parts of the data need the state that they had before the pass. Others would take that state, which is the
        last pass's end, for a place to go on from. Both ways are tried, and the states after one batch decide.
        """
        saved = self.record
        first = min(saved["count"], 1)
        for states in (True, False, True):
            self._rewind(pipeline, states)
            if _is_persistent(self.data):
                self._prepare_workers(saved.get("workers_at_iter"), pipeline.capture(states=True))
            if not first:
                pipeline.adopt_states(saved["at_iter"] or Order())
            batches = self._start()
            pipeline.restore(saved["at_first"])
            taken = len(list(itertools.islice(batches, first)))
            if taken == first and saved.get("after_first", {}).items() <= _fingerprints(pipeline.states()).items():
                break
        return _drop(batches, saved["count"] - first)


def _fingerprints(states: StateDict) -> dict[str, int]:
    return {name: fingerprint(state) for name, state in states.items()}


def _is_persistent(data: _ignite.Data) -> bool:
    return getattr(data, "persistent_workers", False)


def _is_indexed(data: _ignite.Data) -> bool:
    return isinstance(data, DataLoader) and not isinstance(data.dataset, IterableDataset)


def _exhaust_when_read(items: Iterator[object]) -> Iterator[NoReturn]:
    """Yield nothing, and run ``items`` out when the first item is asked for."""
    collections.deque(items, maxlen=0)
    yield from ()


def _drop(items: Iterator[T], count: int) -> Iterator[T]:
    collections.deque(itertools.islice(items, count), maxlen=0)
    return items
