"""An engine's position in its run, which its own ``state_dict`` gives only roughly.

Ignite resumes an epoch with the first batches of the data instead of the remaining ones, and starts a finished run
over. A ``PositionTracker`` watches the engine from the time that a ``Checkpoint`` is built, and puts it back as it was.
"""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

from ignite.engine import DeterministicEngine, Engine, Events
from torch.optim import Optimizer

from ignite_zero import _ignite
from ignite_zero._checkpoint.capture import portable
from ignite_zero._handlers.checkpoint import passes
from ignite_zero._handlers.checkpoint.repeated_events import complete_epoch, results_of, snapshot
from ignite_zero._handlers.engine import add_first, extension_of, track
from ignite_zero._tree import StateDict


@dataclasses.dataclass
class Position:
    """Where an engine is. A checkpoint holds it under ``places``."""

    iteration: int
    epoch: int
    done: int  # the iterations of this epoch
    closed: bool  # its EPOCH_COMPLETED has fired
    data_pass: passes.DataPass | None = None
    order: StateDict | None = None  # see capture_order
    seed: int | None = None  # a DeterministicEngine's
    results: StateDict | None = None  # for an EPOCH_COMPLETED that is still to fire

    @classmethod
    def from_counters(cls, engine: Engine) -> "Position":
        """What the engine's counters alone say, for a checkpoint that says no more."""
        state = engine.state
        epochs, done = divmod(state.iteration, state.epoch_length) if state.epoch_length else (0, state.iteration)
        record = passes.new_record(None, later=False) | {"count": done, "dropped": False, "used_up": False}
        return cls(state.iteration, epochs + bool(done), done, not done, record if done else None)

    @classmethod
    def from_dict(cls, saved: StateDict) -> "Position":
        return cls(**{"data_pass" if key == "pass" else key: value for key, value in saved.items()})

    def to_dict(self) -> StateDict:
        fields = {"pass" if key == "data_pass" else key: value for key, value in vars(self).items()}
        return {key: value for key, value in fields.items() if key != "results" or value is not None}

    def for_another_size(self) -> "Position":
        """Only the counts and the samplers' epochs, since nothing else applies on another number of ranks."""

        def epochs(order: StateDict | None) -> StateDict | None:
            return order and {"epochs": order["epochs"]}

        if record := self.data_pass:
            record = record | {"at_iter": epochs(record["at_iter"]), "at_first": epochs(record["at_first"])}
            record["loader"] = None
        return dataclasses.replace(self, data_pass=record, order=epochs(self.order), seed=None)

    def at_epoch_end(self, engine: Engine) -> bool:
        return self.closed or self.done == engine.state.epoch_length


class PositionTracker:
    """Follows one engine's position, and restores a saved one when the run starts."""

    def __init__(self, engine: Engine) -> None:
        self._epoch_began_at: int | None = None
        self._epoch_closed = False
        self._record: passes.DataPass | None = None
        self._pending: Position | None = None
        self._loaded: list[Any] = []  # the objects that were resumed with the engine
        self._undo: Callable[[Engine], None] | None = None
        add_first(engine, Events.STARTED, self._on_start)
        add_first(engine, Events.EPOCH_STARTED, self._on_epoch_start)
        add_first(engine, Events.EPOCH_COMPLETED, self._on_epoch_end)
        track(engine, self)

    @contextlib.contextmanager
    def new_pass(self, engine: Engine, data: _ignite.Data | None) -> Iterator[None]:
        """Surrounds the making of the engine's iterator, and has that record the pass."""
        record = self._record
        if not (record and isinstance(data, Iterator) and data is engine.state.dataloader):
            record = passes.new_record(passes.capture_order(data), later=bool(record))
        yield
        if data is not None and (batches := _ignite.data_iterator.get(engine)) is not None:
            self._record_pass(engine, data, batches, record)

    def _record_pass(self, engine: Engine, data: _ignite.Data, batches: Iterator[Any], record: passes.DataPass) -> None:
        self._record = record
        _ignite.data_iterator.set(engine, passes.RecordingIterator(data, batches, record))

    def _on_epoch_start(self, engine: Engine) -> None:
        state, done = engine.state, _ignite.first_iteration.get(engine)
        if done is None and _ignite.data_iterator.get(engine) is None:
            done = state.iteration % state.epoch_length if state.epoch_length else state.iteration
        self._epoch_began_at, self._epoch_closed = state.iteration - (done or 0), False
        self._undo = snapshot(engine, self._loaded) if self._pending else None

    def _on_epoch_end(self, engine: Engine) -> None:
        self._epoch_closed = True

    def position(self, engine: Engine) -> Position:
        """Where the engine is now."""
        if self._pending and self._pending.iteration == engine.state.iteration:
            return self._pending  # It was resumed, and has not moved since.
        state, data, now = engine.state, engine.state.dataloader, Position.from_counters(engine)
        if self._epoch_began_at is not None:
            now.epoch, now.done, now.closed = state.epoch, state.iteration - self._epoch_began_at, self._epoch_closed
        if now.at_epoch_end(engine) and not now.closed:
            now.results = results_of(engine)
        if self._record and data is not None:
            current, length = _ignite.data_iterator.get(engine), _ignite.data_length(engine, data)
            now.data_pass = record = self._record.copy()
            record["dropped"] = current is not None and getattr(current, "record", None) is not self._record
            record["used_up"] = length is not None and record["count"] >= length and not isinstance(data, Iterator)
            record["loader"] = portable(data.state_dict()) if passes.is_stateful(data) else None  # type: ignore[attr-defined]
        now.order, now.seed = passes.capture_order(data), getattr(state, "seed", None)
        return now

    def go_to(self, engine: Engine, position: Position, loaded: list[Any]) -> None:
        """Restore a position, after the engine's own state. Most of it waits for the run, when the data is known."""
        running = getattr(_ignite.run_loop.get(engine), "gi_running", False)
        if running and engine.last_event_name != Events.STARTED:
            return
        self._pending, self._loaded = position, [each for each in loaded if not isinstance(each, Engine)]
        engine.state.epoch = position.epoch - (not position.at_epoch_end(engine))
        if running:
            self._on_start(engine)
        elif engine.interrupt_resume_enabled:
            # run() takes a finished engine for a request to start over, unless it finds a run in progress.
            _ignite.run_loop.set(engine, _ignite.new_run_loop(engine) if _ignite.is_done(engine.state) else None)

    def _on_start(self, engine: Engine) -> None:
        self._record, self._epoch_began_at = getattr(_ignite.data_iterator.get(engine), "record", None), None
        if self._pending and self._pending.iteration != engine.state.iteration:
            self._pending = None  # The user has reset the engine.
        if self._pending:
            # Handlers of STARTED reset running metrics. One that sets the learning rate means to.
            self._undo = snapshot(engine, [each for each in self._loaded if not isinstance(each, Optimizer)])
            _add_once(engine, Events.STARTED, self._after_start)

    def _after_start(self, engine: Engine) -> None:
        if (position := self._pending) is None:
            return
        self._undo_handlers(engine)
        if not position.at_epoch_end(engine):
            # EPOCH_STARTED fires again for this epoch, and its handlers may draw random numbers or change the data.
            _ignite.first_iteration.set(engine, None if _ignite.is_done(engine.state) else position.done)
            _add_once(engine, Events.EPOCH_STARTED, self._restore_data)
            return
        self._restore_data(engine)
        self._epoch_began_at, self._epoch_closed = position.iteration - position.done, position.closed
        _ignite.first_iteration.set(engine, None if _ignite.is_done(engine.state) else 0)
        if not position.closed:
            complete_epoch(engine, position.done, position.results or {})

    def _undo_handlers(self, engine: Engine) -> None:
        undo, self._undo = self._undo, None
        if undo:
            undo(engine)

    def _restore_data(self, engine: Engine) -> None:
        position, self._pending, self._loaded = self._pending, None, []
        if position is None:
            return
        self._undo_handlers(engine)
        data, record = engine.state.dataloader, position.data_pass
        untouched, seeded = passes.capture_order(data), isinstance(engine, DeterministicEngine)
        # With a checkpoint from elsewhere, a DeterministicEngine skips batches by itself.
        if record and data is not None and not (seeded and position.seed is None):
            if seeded:
                engine.state.seed = position.seed
                _ignite.known_data_length.set(engine, _ignite.data_length(engine, data))
            finished = position.at_epoch_end(engine) and _ignite.is_done(engine.state)
            batches = passes.replay(data, record | {"dropped": record["dropped"] or finished})
            self._record_pass(engine, data, batches, record | {"loader": None})
        passes.restore_order(untouched, data)
        passes.restore_order(position.order, data)


def tracker_of(engine: Engine) -> PositionTracker:
    tracker = extension_of(engine).tracker
    return tracker if isinstance(tracker, PositionTracker) else PositionTracker(engine)


def _add_once(engine: Engine, event: Events, handler: Callable[[Engine], None]) -> None:
    if not engine.has_event_handler(handler, event):
        engine.add_event_handler(event, handler)
