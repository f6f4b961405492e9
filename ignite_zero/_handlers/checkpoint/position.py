"""An engine's position in its run, which its own ``state_dict`` gives only roughly.

Ignite resumes an epoch with the first batches of the data instead of the remaining ones, and starts a finished run
over. A ``PositionTracker`` watches the engine from the time that a ``Checkpoint`` is built, and puts it back as it was.
"""

import contextlib
import dataclasses
import sys
from collections.abc import Callable, Iterator
from typing import TypeVar

from ignite.engine import DeterministicEngine, Engine, Events

from ignite_zero import _ignite, _torch
from ignite_zero._handlers.checkpoint import passes, repeated_events
from ignite_zero._handlers.checkpoint.pipeline import Order, Pipeline
from ignite_zero._handlers.checkpoint.workers import WorkerGuard
from ignite_zero._handlers.engine import add_first, extension_of, is_running, track
from ignite_zero._tree import StateDict, Stateful, leaves

T = TypeVar("T")


@dataclasses.dataclass
class Position:
    """Where an engine is. A checkpoint holds it under ``places``."""

    iteration: int
    epoch: int
    done: int  # the iterations of this epoch
    closed: bool  # its EPOCH_COMPLETED has fired
    data_pass: passes.DataPass | None = None
    order: Order | None = None
    seed: int | None = None  # a DeterministicEngine's
    results: StateDict | None = None  # see results_of

    @classmethod
    def from_counters(cls, engine: Engine) -> "Position":
        """What the engine's counters alone say, for a checkpoint that says no more."""
        state = engine.state
        epochs, done = divmod(state.iteration, state.epoch_length) if state.epoch_length else (0, state.iteration)
        record = passes.new_record(None) | {"count": done, "dropped": False, "used_up": False}
        return cls(state.iteration, epochs + bool(done), done, not done, record if done else None)

    @classmethod
    def from_dict(cls, saved: StateDict) -> "Position":
        return cls(**{"data_pass" if key == "pass" else key: value for key, value in saved.items()})

    def to_dict(self) -> StateDict:
        fields = {"pass" if key == "data_pass" else key: value for key, value in vars(self).items()}
        return {key: value for key, value in fields.items() if key != "results" or value is not None}

    def for_another_size(self) -> "Position":
        """Only the counts and the samplers' epochs, since nothing else applies on another number of ranks."""
        record = self.data_pass and passes.for_another_size(self.data_pass)
        results = self.results and {key: value for key, value in self.results.items() if key != "rows"}
        return dataclasses.replace(
            self, data_pass=record, order=passes.epochs_of(self.order), seed=None, results=results
        )

    def at_epoch_end(self, engine: Engine) -> bool:
        return self.closed or self.done == engine.state.epoch_length


class _Batches(Iterator[T]):
    """The engine's iterator, which keeps the record of its pass up to date."""

    def __init__(self, current: passes.Pass[T], batches: Iterator[T], tracker: "PositionTracker") -> None:
        self.current, self._batches, self._tracker = current, batches, tracker

    def __next__(self) -> T:
        try:
            return self.current.next(self._batches)
        except StopIteration:
            with self._tracker.starting_workers(self.current.data):
                again = self.current.begin_again()
            if again is None:
                raise
        except Exception:
            if not self._tracker.may_have_lost_workers(self.current.data):
                raise
            with self._tracker.starting_workers(self.current.data):
                again = self.current.reopen()
        self._batches = again
        return self.current.next(again)


class PositionTracker:
    """Follows one engine's position, and restores a saved one when the run starts.

    Attributes:
        guard: set while the run watches for signals.
    """

    def __init__(self, engine: Engine) -> None:
        self.guard: WorkerGuard | None = None
        self._epoch_began_at: int | None = None
        self._epoch_closed = False
        self._pass: passes.Pass | None = None
        self._pending: Position | None = None
        self._paused: tuple[Position, list[Stateful]] | None = None
        self._loaded: list[Stateful] = []  # the objects that were resumed with the engine
        self._undo: Callable[[Engine], None] | None = None
        add_first(engine, Events.STARTED, self._on_start)
        add_first(engine, Events.EPOCH_STARTED, self._on_epoch_start)
        add_first(engine, Events.EPOCH_COMPLETED, self._on_epoch_end)
        track(engine, self)
        extension_of(engine).after_handlers.insert(0, self._after_handlers)

    @property
    def is_resuming(self) -> bool:
        return self._pending is not None

    def starting_workers(self, data: _ignite.Data | None) -> contextlib.AbstractContextManager[None]:
        return self.guard.starting(data) if self.guard else contextlib.nullcontext()

    def may_have_lost_workers(self, data: _ignite.Data | None) -> bool:
        return bool(self.guard and self.guard.signalled and Pipeline(data).workers)

    def new_pass(self, engine: Engine, data: _ignite.Data | None, make_iterator: Callable[[], None]) -> None:
        """Has the engine make its iterator, and has that record the pass."""
        if data is None:
            make_iterator()
            return
        with self.starting_workers(data):
            goes_on = isinstance(data, Iterator) and data is engine.state.dataloader
            current = self._pass if self._pass and goes_on else passes.Pass.begin(data, self._pass)
            try:
                make_iterator()
            except Exception:
                if not self.may_have_lost_workers(data):
                    raise
                _ignite.data_iterator.set(engine, current.open_again())
        if (batches := _ignite.data_iterator.get(engine)) is not None:
            self._follow(engine, current, batches)

    def _follow(self, engine: Engine, current: passes.Pass[T], batches: Iterator[T]) -> None:
        self._pass = current
        _ignite.data_iterator.set(engine, _Batches(current, batches, self))

    def _on_epoch_start(self, engine: Engine) -> None:
        state, done = engine.state, _ignite.first_iteration.get(engine)
        if done is None and _ignite.data_iterator.get(engine) is None:
            done = state.iteration % state.epoch_length if state.epoch_length else state.iteration
        self._epoch_began_at, self._epoch_closed = state.iteration - (done or 0), False
        self._undo = repeated_events.snapshot(engine, self._loaded) if self._pending else None

    def _on_epoch_end(self, engine: Engine) -> None:
        self._epoch_closed = True

    def position(self, engine: Engine) -> Position:
        """Where the engine is now."""
        if self._pending and self._pending.iteration == engine.state.iteration:
            return self._pending  # It was resumed, and has not moved since.
        state, data, now = engine.state, engine.state.dataloader, Position.from_counters(engine)
        if self._epoch_began_at is not None:
            now.epoch, now.done, now.closed = state.epoch, state.iteration - self._epoch_began_at, self._epoch_closed
        now.results, now.seed = repeated_events.results_of(engine, not now.closed), getattr(state, "seed", None)
        if self._pass and data is not None:
            batches = _ignite.data_iterator.get(engine)
            dropped = batches is not None and getattr(batches, "current", None) is not self._pass
            now.data_pass, now.order = self._pass.save(_ignite.data_length(engine, data), dropped)
        else:
            now.order = Pipeline(data).capture()
            now.data_pass = None if data is None else now.data_pass
        return now

    def pause(self, engine: Engine, objects: StateDict) -> None:
        """The run is about to be ended. Have another call of ``run`` go on from here, as a resumed one would."""
        self._paused = self.position(engine), [each for _, each in leaves(objects)]

    def unpause(self, engine: Engine) -> None:
        paused, self._paused = self._paused, None
        if paused and paused[0].iteration == engine.state.iteration:
            _torch.forget_workers(engine.state.dataloader)
            self.go_to(engine, *paused)

    def load_state(self, engine: Engine, saved: StateDict) -> None:
        """Load the engine's state, even from the first epoch over data of unknown length, which Ignite refuses.

        An engine that has a limit before it has run, as MONAI's have, keeps it: the script may now ask for more.
        """
        state = dict(saved)
        iteration = state.get("iteration", 0)
        epochs_begun = state.get("epoch") or -(-iteration // (state.get("epoch_length") or sys.maxsize))
        for limit, reached in (("max_epochs", epochs_begun), ("max_iters", iteration)):
            if state.get(limit) and getattr(engine.state, limit) and not engine.state.iteration:
                state[limit] = max(getattr(engine.state, limit), min(reached, state[limit]))
        unknown_length = state.get("epoch_length") is None and iteration
        if unknown_length:
            state["epoch_length"] = iteration + 1
        engine.load_state_dict(state)
        if unknown_length:
            engine.state.epoch_length = None

    def go_to(self, engine: Engine, position: Position, loaded: list[Stateful]) -> None:
        """Restore a position, after the engine's own state. Most of it waits for the run, when the data is known."""
        running, self._paused = is_running(engine), None
        if running and engine.last_event_name != Events.STARTED:
            return
        self._pending, self._loaded = position, [each for each in loaded if not isinstance(each, Engine)]
        engine.state.epoch = position.epoch - (not position.at_epoch_end(engine))
        repeated_events.set_scheduled_values(engine, self._loaded)
        repeated_events.restore_results(engine, position.results or {})
        if running:
            self._on_start(engine)
        elif engine.interrupt_resume_enabled:
            # run() takes a finished engine for a request to start over, unless it finds a run in progress.
            _ignite.run_loop.set(engine, _ignite.new_run_loop(engine) if _ignite.is_done(engine.state) else None)

    def _on_start(self, engine: Engine) -> None:
        if self._pass and self._pass.resumed and not isinstance(_ignite.data_iterator.get(engine), _Batches):
            Pipeline(self._pass.data).end_resumed_pass()
        self._pass, self._epoch_began_at = getattr(_ignite.data_iterator.get(engine), "current", None), None
        if self._pending and self._pending.iteration != engine.state.iteration:
            self._pending = None  # The user has reset the engine.
        if self._pending:
            # Handlers of STARTED reset running metrics. One that sets the learning rate means to.
            self._undo = repeated_events.snapshot(engine, self._loaded, keep_new_rates=True)

    def _after_handlers(self, engine: Engine, event: Events) -> None:
        if self._pending and event is Events.STARTED:
            self._after_start(engine, self._pending)
        elif self._pending and event is Events.EPOCH_STARTED:
            self._restore_data(engine, self._pending)

    def _after_start(self, engine: Engine, position: Position) -> None:
        self._undo_handlers(engine)
        if stopped := repeated_events.has_stopped_early(engine, self._loaded):
            engine.state.epoch = position.epoch
            engine.terminate()
        elif not position.at_epoch_end(engine):
            # EPOCH_STARTED fires again for this epoch, and its handlers may draw random numbers or change the data.
            _ignite.first_iteration.set(engine, None if _ignite.is_done(engine.state) else position.done)
            return
        self._restore_data(engine, position, stopped)
        self._epoch_began_at, self._epoch_closed = position.iteration - position.done, position.closed
        _ignite.first_iteration.set(engine, None if stopped or _ignite.is_done(engine.state) else 0)
        if not (position.closed or stopped):
            repeated_events.complete_epoch(engine, position.done, position.results or {})

    def _undo_handlers(self, engine: Engine) -> None:
        undo, self._undo = self._undo, None
        if undo:
            undo(engine)

    def _restore_data(self, engine: Engine, position: Position, stopped: bool = False) -> None:
        self._pending, self._loaded = None, []
        self._undo_handlers(engine)
        repeated_events.restore_results(engine, position.results or {})
        data, record, seeded = engine.state.dataloader, position.data_pass, isinstance(engine, DeterministicEngine)
        # With a checkpoint from elsewhere, a DeterministicEngine skips batches by itself.
        if not record or data is None or (seeded and position.seed is None):
            Pipeline(data).restore(position.order)
            return
        if seeded:
            engine.state.seed = position.seed
            _ignite.known_data_length.set(engine, _ignite.data_length(engine, data))
        finished = stopped or (position.at_epoch_end(engine) and _ignite.is_done(engine.state))
        current = passes.Pass(data, record.copy())
        with self.starting_workers(data):
            self._follow(engine, current, current.resume(position.order, finished))


def tracker_of(engine: Engine) -> PositionTracker:
    tracker = extension_of(engine).tracker
    return tracker if isinstance(tracker, PositionTracker) else PositionTracker(engine)
