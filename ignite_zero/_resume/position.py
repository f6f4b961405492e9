"""Following an engine's position, and putting a saved one back.

Ignite resumes an epoch with the first batches of the data instead of the remaining ones, and starts a finished run
over. A ``PositionTracker`` watches the engine from the time that a ``Checkpoint`` is built, and puts it back as it was.
"""

import logging
import sys
from collections.abc import Callable, Iterator

import torch.distributed as dist
from ignite.engine import DeterministicEngine, Engine, Events

from ignite_zero import _ignite, _torch
from ignite_zero._engine.extension import add_first, extension_of, is_running, track
from ignite_zero._resume import changed_data, metric_sums, repeated_events
from ignite_zero._resume.batches import Batches, open_pass, resume_pass
from ignite_zero._resume.data_identity import DataSize, digest_of, size_of
from ignite_zero._resume.data_objects import Pipeline
from ignite_zero._resume.data_pass import Pass
from ignite_zero._resume.saved_position import Position
from ignite_zero._tree import StateDict, Stateful, leaves


class PositionTracker:
    """Follows one engine's position, and restores a saved one when the run starts.

    Attributes:
        resized: see ``Position``.
        given_epoch_length: the argument of the latest call of ``run``.
    """

    def __init__(self, engine: Engine) -> None:
        self.resized = False
        self.given_epoch_length: int | None = None
        self._built_with_length: int | None = None  # MONAI's engines get their epoch_length when they are built.
        self._data_at_start: tuple[DataSize, int] | None = None  # the size and the digest
        self._epoch_began_at: int | None = None
        self._epoch_closed = False
        self._pass: Pass | None = None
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

    def new_pass(self, engine: Engine, data: _ignite.Data | None, make_iterator: Callable[[], None]) -> None:
        """Have the engine make its iterator, and have that iterator record the pass."""
        if data is None:
            make_iterator()
            return

        def engines_iterator() -> Iterator:
            make_iterator()
            return _ignite.data_iterator.get(engine)  # type: ignore[return-value]

        goes_on = isinstance(data, Iterator) and data is engine.state.dataloader
        current = self._pass if self._pass and goes_on else Pass.begin(data, self._pass)
        if (iterator := open_pass(current, engines_iterator)) is not None:
            self._follow(engine, current, iterator)

    def _follow(self, engine: Engine, current: Pass, iterator: Iterator) -> None:
        self._pass = current
        _ignite.data_iterator.set(engine, Batches(current, iterator))

    def _on_epoch_start(self, engine: Engine) -> None:
        state = engine.state
        done = _ignite.first_iteration.get(engine)
        if done is None and _ignite.data_iterator.get(engine) is None:
            done = state.iteration % state.epoch_length if state.epoch_length else state.iteration
        self._epoch_began_at = state.iteration - (done or 0)
        self._epoch_closed = False
        self._undo = repeated_events.snapshot(engine, self._loaded) if self._pending else None

    def _on_epoch_end(self, engine: Engine) -> None:
        self._epoch_closed = True

    def position(self, engine: Engine) -> Position:
        """Return where the engine is now."""
        state = engine.state
        if self._pending and self._pending.iteration == state.iteration:
            return self._pending  # The engine was resumed, and has not moved since.
        now = Position.from_counters(engine)
        if self._epoch_began_at is not None:
            now.epoch = state.epoch
            now.done = state.iteration - self._epoch_began_at
            now.closed = self._epoch_closed
        now.results = repeated_events.results_of(engine, in_epoch=not now.closed)
        now.seed = getattr(state, "seed", None)
        now.resized = self.resized
        data = state.dataloader
        if data is None:
            now.data_pass = None
        elif self._data_at_start:
            size, digest = self._data_at_start
            now.sizes = [size, size_of(data)]
            now.digests = [digest, digest_of(data)]
        if self._pass and data is not None:
            iterator = _ignite.data_iterator.get(engine)
            dropped = iterator is not None and _pass_of(iterator) is not self._pass
            now.data_pass, now.order = self._pass.save(_ignite.data_length(engine, data), dropped)
        else:
            now.order = Pipeline(data).capture()
        return now

    def pause(self, engine: Engine, objects: StateDict) -> None:
        """Have the next call of ``run`` go on from here, as a resumed one would. This run is about to be ended."""
        self._paused = (self.position(engine), [obj for _, obj in leaves(objects)])

    def unpause(self, engine: Engine) -> None:
        if self._paused is None:
            return
        position, objects = self._paused
        self._paused = None
        if position.iteration == engine.state.iteration:
            _torch.forget_workers(engine.state.dataloader)
            self.go_to(engine, position, objects)

    def load_state(self, engine: Engine, saved: StateDict) -> None:
        """Load the engine's state, also where Ignite cannot tell the epoch from the iteration and the epoch's length.

        An engine that has a limit before it has run, as MONAI's have, keeps it: the script may now ask for more.
        """
        state = dict(saved)
        iteration = state.get("iteration", 0)
        length = state.get("epoch_length")
        epochs_begun = state.get("epoch") or -(-iteration // (length or sys.maxsize))
        if not engine.state.iteration:
            self._built_with_length = engine.state.epoch_length
            for limit, reached in (("max_epochs", epochs_begun), ("max_iters", iteration)):
                if state.get(limit) and getattr(engine.state, limit):
                    state[limit] = max(getattr(engine.state, limit), min(reached, state[limit]))
        if iteration and (length is None or iteration // length > (state.get("max_epochs") or sys.maxsize)):
            engine.load_state_dict(state | {"epoch_length": iteration + 1})
            engine.state.epoch_length = length
        else:
            engine.load_state_dict(state)

    def go_to(self, engine: Engine, position: Position, loaded: list[Stateful]) -> None:
        """Restore a position, after the engine's own state. Most of it waits for the run, when the data is known."""
        self._paused = None
        running = is_running(engine)
        if running and engine.last_event_name != Events.STARTED:
            return
        self._loaded = [obj for obj in loaded if not isinstance(obj, Engine)]
        self._expect(engine, position)
        repeated_events.set_scheduled_values(engine, self._loaded)
        repeated_events.restore_results(engine, position.results or {})
        if running:
            self._on_start(engine)
        elif engine.interrupt_resume_enabled:
            # run() takes a finished engine for a request to start over, unless it finds a run in progress.
            _ignite.run_loop.set(engine, _ignite.new_run_loop(engine) if _ignite.is_done(engine) else None)

    def _expect(self, engine: Engine, position: Position) -> None:
        self._pending = position
        self.resized = position.resized
        # The engine adds one as it begins an epoch, also the rest of this one.
        engine.state.epoch = position.epoch if position.at_epoch_end(engine) else position.epoch - 1

    def _on_start(self, engine: Engine) -> None:
        current = _pass_of(_ignite.data_iterator.get(engine))
        if self._pass and self._pass.resumed and current is None:
            Pipeline(self._pass.data).end_resumed_pass()
        self._pass = current
        self._epoch_began_at = None
        if self._pending and self._pending.iteration != engine.state.iteration:
            self._pending = None  # The user has reset the engine.
        if not engine.state.iteration:
            self.resized = False
        data = engine.state.dataloader
        self._data_at_start = None if data is None else (size_of(data), digest_of(data))
        if self._pending:
            if data is not None:
                self._meet_data(engine, self._pending)
            # Handlers of STARTED reset running metrics. One that sets the learning rate means to.
            self._undo = repeated_events.snapshot(engine, self._loaded, keep_new_rates=True)

    def _meet_data(self, engine: Engine, position: Position) -> None:
        """Compare the data with that of the saved run."""
        state = engine.state
        usual_lengths = (None, _ignite.length_of(state.dataloader))
        length_is_given = self.given_epoch_length is not None or self._built_with_length not in usual_lengths
        if _ignite.is_done(engine) or repeated_events.has_stopped_early(engine, self._loaded):
            changed_data.check_finished_run(engine, position, length_is_given)
            return
        saved_length = state.epoch_length
        self._expect(engine, changed_data.moved_to_data(engine, position, length_is_given))
        if state.epoch_length != saved_length and not (dist.is_initialized() and dist.get_rank()):
            logging.getLogger("ignite_zero").warning(
                "An epoch now has %s iterations. It had %s when the checkpoint was saved.",
                state.epoch_length,
                saved_length,
            )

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
            _ignite.first_iteration.set(engine, None if _ignite.is_done(engine) else position.done)
            return
        self._restore_data(engine, position, stopped)
        self._epoch_began_at = position.iteration - position.done
        self._epoch_closed = position.closed
        _ignite.first_iteration.set(engine, None if stopped or _ignite.is_done(engine) else 0)
        if not (position.closed or stopped):
            repeated_events.complete_epoch(engine, position.done, position.results or {})

    def _undo_handlers(self, engine: Engine) -> None:
        if undo := self._undo:
            self._undo = None
            undo(engine)

    def _restore_data(self, engine: Engine, position: Position, stopped: bool = False) -> None:
        self._pending = None
        self._undo_handlers(engine)
        results = position.results or {}
        repeated_events.restore_results(engine, results)
        metric_sums.restore(engine, results.get("sums", []), self._loaded)
        self._loaded = []
        data = engine.state.dataloader
        seeded = isinstance(engine, DeterministicEngine)
        # With a checkpoint from elsewhere, a DeterministicEngine skips batches by itself.
        if not position.data_pass or data is None or (seeded and position.seed is None):
            Pipeline(data).restore(position.order)
            return
        if seeded:
            engine.state.seed = position.seed
            _ignite.known_data_length.set(engine, _ignite.data_length(engine, data))
        finished = stopped or (position.at_epoch_end(engine) and _ignite.is_done(engine))
        current = Pass(data, position.data_pass.copy())
        self._follow(engine, current, resume_pass(current, position.order, finished))


def _pass_of(iterator: Iterator | None) -> Pass | None:
    return iterator.current if type(iterator) is Batches else None


def tracker_of(engine: Engine) -> PositionTracker:
    tracker = extension_of(engine).tracker
    return tracker if isinstance(tracker, PositionTracker) else PositionTracker(engine)
