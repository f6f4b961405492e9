"""A pass over an engine's data: remembering how it began, and getting back to the same batch in a new process.

There are two ways back. A *jump* loads the state of the loader or the stream, and reads nothing again. Where that would
not be exact, a *replay* puts everything as it was when the pass began, and drops the batches that were used.
"""

import collections
import itertools
import warnings
from collections.abc import Iterable, Iterator
from typing import Generic, NoReturn, TypedDict, TypeVar

from torch.utils.data import DataLoader, IterableDataset

from ignite_zero import _ignite, _torch
from ignite_zero._checkpoint.capture import portable, why_not_loadable
from ignite_zero._checkpoint.rank_state import fingerprint
from ignite_zero._handlers.checkpoint.pipeline import ROOT, Order, Pipeline
from ignite_zero._tree import StateDict

T = TypeVar("T")


class DataPass(TypedDict, total=False):
    """The record of a pass. The fields from ``dropped`` on are added at a save.

    Samplers shuffle either in ``iter(data)`` or at the first batch, so the order is captured before both.
    """

    at_iter: Order | None
    at_first: Order | None
    after_first: dict[str, int]  # the fingerprints of the parts' states after the first batch
    count: int  # the batches taken
    ended: bool  # the data has run out
    later: bool  # it is not the run's first pass
    length: int | None  # the batches of the last pass that ran out
    dropped: bool  # the engine has replaced the iterator
    used_up: bool  # all batches are taken, but the iterator may not have ended
    stream: bool  # see Pipeline.is_stream
    loader: StateDict | None  # the state to jump to
    source: str  # the part that has this state
    behind: int  # the batches taken since that state


def new_record(order: Order | None, last: DataPass | None = None) -> DataPass:
    length = None if last is None else last["count"] if last["ended"] else last.get("length")
    return DataPass(at_iter=order, at_first=None, count=0, ended=False, later=bool(last), length=length or None)


def is_inside_stream(saved: DataPass | None) -> bool:
    return bool(saved and saved.get("stream") and saved["count"] and not _is_over(saved))


def _is_over(saved: DataPass) -> bool:
    return saved["ended"] or saved["dropped"] or saved["used_up"] or saved["count"] == saved.get("length")


def for_another_size(saved: DataPass) -> DataPass:
    """Only the counts and the epochs, since nothing else applies on another number of ranks."""
    record = saved | DataPass(at_iter=epochs_of(saved["at_iter"]), at_first=epochs_of(saved["at_first"]))
    ended = saved["ended"] or (saved.get("stream", False) and _is_over(saved))
    return record | DataPass(loader=None, after_first={}, ended=ended, dropped=False if ended else saved["dropped"])


def epochs_of(order: Order | None) -> Order | None:
    return order and Order(epochs=order["epochs"])


def loadable(order: Order) -> Order:
    """Without the states that would keep a checkpoint from loading. Nobody has asked for them."""
    states = {name: state for name, state in order.get("states", {}).items() if not why_not_loadable({name: state})}
    return order | Order(states=states)


class Pass(Generic[T]):
    """One pass over some data. It does not hold the iterator, whose workers are to stop when the engine drops it."""

    def __init__(self, data: Iterable[T], record: DataPass) -> None:
        self.data, self.record = data, record
        self.resumed = self._may_start_empty = False
        self._loaded: DataPass | None = None  # what this pass was resumed from
        self._epochs: dict[str, int] | None = None  # those to set while the next batch is read

    @classmethod
    def begin(cls, data: Iterable[T], last: "Pass[T] | None") -> "Pass[T]":
        """Called right before ``iter(data)``."""
        if last and last.resumed:
            Pipeline(last.data).end_resumed_pass()
        made = cls(data, new_record(Pipeline(data).capture(states=True), last.record if last else None))
        made._may_start_empty = bool(last and last.resumed and last.data is data and not isinstance(data, Iterator))
        return made

    def next(self, batches: Iterator[T]) -> T:
        """The next batch. It keeps the record up to date."""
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
        """A generator reads its epoch at the first batch, and this pass may have begun in an earlier epoch."""
        epochs, self._epochs, now = self._epochs or {}, None, pipeline.epochs()
        now = {name: epoch for name, epoch in now.items() if epochs.get(name, epoch) != epoch}
        pipeline.set_epochs({name: epochs[name] for name in now})
        try:
            return next(batches)
        finally:
            pipeline.set_epochs(now)

    def begin_again(self) -> Iterator[T] | None:
        """Called when the data has run out. What was loaded with its state at the end may answer with an empty pass."""
        again, self._may_start_empty = self._may_start_empty and not self.record["count"], False
        if not again:
            return None
        Pipeline(self.data).restore(self.record["at_iter"])
        self.record["ended"] = False
        return iter(self.data)

    def save(self, length: int | None, dropped: bool) -> tuple[DataPass, Order]:
        """The record as a checkpoint holds it, and the present order."""
        pipeline, record, loaded = Pipeline(self.data), self.record.copy(), self._loaded
        order = loadable(pipeline.capture(states=True))
        record["at_iter"] = record["at_iter"] and loadable(record["at_iter"])
        record["used_up"] = length is not None and record["count"] >= length and not isinstance(self.data, Iterator)
        dropped |= record.get("dropped", False)
        record |= DataPass(dropped=dropped, stream=pipeline.is_stream, loader=None, behind=0)
        since = record["count"] - loaded["count"] if loaded else 0
        if loaded and loaded.get("loader") is not None and since < 2 * pipeline.workers + 1 and not record["ended"]:
            # A stream may apply a loaded state only when it is next read, and report its old one until then.
            record |= DataPass(loader=loaded["loader"], behind=loaded.get("behind", 0) + since)
        elif pipeline.source and self._can_jump(pipeline, order):
            record |= DataPass(loader=portable(pipeline[pipeline.source].state_dict()), source=pipeline.source)
        return record, order

    def _can_jump(self, pipeline: Pipeline, order: Order) -> bool:
        """A state that changed as the pass began, and not since, counts passes and says nothing of the position."""
        start = _fingerprints((self.record["at_iter"] or Order()).get("states", {}))
        first, now = self.record.get("after_first", {}), _fingerprints(order["states"])
        stands = {name for name in now if now[name] == first.get(name, now[name])}
        counts_passes = any(start.get(name) != now[name] for name in stands)
        unknown = pipeline.source in stands or (
            pipeline.source != ROOT and pipeline.source in pipeline.stateful.keys() - now
        )
        begun = self.record["count"] >= max(pipeline.workers, 1)  # Until it is read, a stream reports the last pass.
        return begun and not (pipeline.loses_samples or counts_passes or unknown)

    def resume(self, order: Order | None, finished: bool = False) -> Iterator[T]:
        """The batches that this pass had left at the save. ``order``, which is that of the save, is restored too."""
        pipeline, saved = Pipeline(self.data), self.record
        self.resumed, self._loaded = True, saved.copy()
        # A loader that is asked for its state may begin a pass, and ignore what it is given afterwards.
        order, batches = pipeline.capture(states="states" not in (order or ())) | (order or Order()), None
        pipeline.forget_loaded()
        # The state of an unfinished pass might make the next one start there, or might not. Only a replay is sure.
        cut_short = saved["dropped"] and bool(pipeline.stateful) and not (saved["ended"] or saved["used_up"])
        jumps = saved.get("loader") is not None and pipeline.source == saved.get("source", ROOT) and not cut_short
        if pipeline.draws_in_workers and (jumps or (_is_persistent(self.data) and saved["later"])):
            warnings.warn(
                "The dataset has random generators of its own, and their state in the loader's workers is not in the "
                "checkpoint. So the samples are the right ones, but their random transforms differ from those of an "
                "unbroken run. A plain DataLoader without persistent_workers repeats them.",
                stacklevel=2,
            )
        if finished:
            pipeline.load_states(order)
        elif jumps:
            batches = self._jump(pipeline, order)
        else:
            batches = self._replay(pipeline, order, cut_short)
        pipeline.restore(order, inside=False)
        return iter(()) if batches is None or saved["dropped"] else batches

    def open_again(self) -> Iterator[T]:
        """The iterator that ``iter`` would have given if the persistent workers of the last pass had not died."""
        _torch.forget_workers(self.data)
        if _is_persistent(self.data) and self.record["later"]:
            iter(self.data)
        self._rewind(Pipeline(self.data), states=False)
        return iter(self.data)

    def reopen(self) -> Iterator[T]:
        """A new iterator at the same batch, in place of one whose workers have died."""
        record, order = self.save(None, dropped=False)
        _torch.forget_workers(self.data)
        twin = Pass(self.data, record)
        batches = twin.resume(order)
        self.resumed, self._loaded = True, record
        return batches

    def _jump(self, pipeline: Pipeline, order: Order) -> Iterator[T] | None:
        saved, source = self.record, pipeline[self.record.get("source", ROOT)]
        pipeline.restore(saved["at_iter"], inside=False)
        pipeline.restore_generators(order, inside=True)
        pipeline.load_states(order)
        source.load_state_dict(portable(saved["loader"] or {}))
        if saved["ended"]:
            source.state_dict()  # A loader would answer iter() with the next pass. This only has it apply the load.
            return None
        with pipeline.continuing():
            batches = iter(self.data)
        epochs = (saved["at_first"] or Order()).get("epochs", {})
        if behind := saved.get("behind", 0):
            pipeline.set_epochs(epochs)
            _drop(batches, behind)
        elif not pipeline.workers:
            self._epochs = epochs
        return batches

    def _replay(self, pipeline: Pipeline, order: Order, cut_short: bool) -> Iterator[T] | None:
        data, saved = self.data, self.record
        if _is_persistent(data) and saved["later"]:
            iter(data)  # Only the start of the workers draws a seed, and this pass did not start them.
        running = not (saved["ended"] or saved["dropped"])
        # What a stream with a state does as it runs out is still to come, even if it has no batches left.
        if cut_short or (running and (not saved["used_up"] or (pipeline.stateful and not _is_indexed(data)))):
            repeated = self._repeat(pipeline)
            pipeline.adopt_states(order)  # A handler may have changed one during the pass.
            return repeated
        self._rewind(pipeline, states=True)
        batches: Iterator[T] | None = None
        if _is_persistent(data):
            iter(data)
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
        """Some objects need the state that they had before the pass. Others would take it for a place to go on from,
        as it is that of the last pass's end. Their state after one batch tells which."""
        saved, first = self.record, min(self.record["count"], 1)
        for states in (True, False, True):
            self._rewind(pipeline, states)
            if not first:
                pipeline.adopt_states(saved["at_iter"] or Order())
            batches = iter(self.data)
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
    """No items. When it is first asked for one, it runs ``items`` out."""
    collections.deque(items, maxlen=0)
    yield from ()


def _drop(items: Iterator[T], count: int) -> Iterator[T]:
    collections.deque(itertools.islice(items, count), maxlen=0)
    return items
