"""Following an engine's position, and putting a saved one back.

Ignite resumes an epoch with the first batches of the data instead of the remaining ones, and starts a finished run
over. A ``PositionTracker`` watches the engine from the time that a ``Checkpoint`` is built, and puts it back as it was.

A loaded position is *pending* until the run has started, because only then is the data known:

1. Before the handlers of ``STARTED``, the data is compared with that of the saved run.
2. The handlers of ``STARTED`` run, and in mid-epoch those of ``EPOCH_STARTED``, since they may set things up.
3. What those handlers have changed in the loaded objects is taken back, and the data is put at the saved batch.
"""

import logging
import sys
from collections.abc import Callable, Iterator

import torch.distributed as dist
from ignite.engine import DeterministicEngine, Engine, Events

from ignite_zero import _ignite, _torch
from ignite_zero._engine.extension import add_first, extend, extension_of, is_running
from ignite_zero._resume import changed_data, results
from ignite_zero._resume.batches import Batches, open_traversal, resume_traversal
from ignite_zero._resume.data_identity import DataSize, digest_of, size_of
from ignite_zero._resume.data_objects import Order, Pipeline
from ignite_zero._resume.loader_start import Starter
from ignite_zero._resume.repeated_events import complete_epoch
from ignite_zero._resume.saved_position import Position
from ignite_zero._resume.small_state import SmallStateCopy, has_stopped_early, set_scheduled_values
from ignite_zero._resume.traversal import Traversal
from ignite_zero._tree import StateDict, Stateful, leaves


class PositionTracker:
    """Follows one engine's position, and restores a saved one when the run starts. ``tracker_of`` makes it.

    Attributes:
        resized: see ``Position``.
        given_epoch_length: the argument of the latest call of ``run``.
    """

    def __init__(self, engine: Engine) -> None:
        self.resized = False
        self.given_epoch_length: int | None = None
        self._built_with_length: int | None = None  # MONAI's engines get their epoch_length when they are built.
        self._data_at_start: tuple[DataSize, int] | None = None  # the size and the digest
        self._epoch_began_at: int | None = None  # the count of iterations before this epoch
        self._epoch_closed = False
        self._traversal: Traversal | None = None
        self._pending: Position | None = None
        self._loaded: list[Stateful] = []  # the objects that were loaded with the pending position
        self._before_handlers: SmallStateCopy | None = None  # their state before the handlers that fire again
        self._paused: tuple[Position, StateDict] | None = None
        extension = extend(engine)
        extension.tracker = self
        extension.after_handlers.insert(0, self._after_handlers)
        add_first(engine, Events.STARTED, self._on_start)
        add_first(engine, Events.EPOCH_STARTED, self._on_epoch_start)
        add_first(engine, Events.EPOCH_COMPLETED, self._on_epoch_end)

    @property
    def is_resuming(self) -> bool:
        return self._pending is not None

    # Following the engine

    def begin_traversal(self, engine: Engine, data: _ignite.Data | None, make_iterator: Callable[[], None]) -> None:
        """Have the engine make its iterator, and have that iterator record the traversal."""
        if data is None:
            make_iterator()
            return

        def engines_iterator() -> Iterator:
            make_iterator()
            return _ignite.data_iterator.get(engine)  # type: ignore[return-value]

        # iter() of an iterator goes on where that was, so it begins no new traversal.
        goes_on = isinstance(data, Iterator) and data is engine.state.dataloader
        traversal = self._traversal
        if traversal is None or not goes_on:
            traversal = Traversal.begin(Starter(data), last=traversal)
        iterator = open_traversal(traversal, engines_iterator)
        if iterator is not None:
            self._follow(engine, traversal, iterator)

    def _follow(self, engine: Engine, traversal: Traversal, iterator: Iterator) -> None:
        self._traversal = traversal
        _ignite.data_iterator.set(engine, Batches(traversal, iterator))

    def _on_start(self, engine: Engine) -> None:
        traversal = _traversal_of(_ignite.data_iterator.get(engine))
        if self._traversal and self._traversal.is_resumed and traversal is None:
            Pipeline(self._traversal.data).end_resumed_traversal()
        self._traversal = traversal
        self._epoch_began_at = None
        if self._pending and self._pending.iteration != engine.state.iteration:
            self._pending = None  # The user has reset the engine.
        if not engine.state.iteration:
            self.resized = False
        data = engine.state.dataloader
        self._data_at_start = None if data is None else (size_of(data), digest_of(data))
        if self._pending:
            if data is not None:
                self._compare_data(engine, self._pending)
            # Handlers of STARTED reset running metrics. One that sets the learning rate means to.
            self._before_handlers = SmallStateCopy(engine, self._loaded, keep_new_rates=True)

    def _on_epoch_start(self, engine: Engine) -> None:
        done = _ignite.first_iteration.get(engine)
        is_first_epoch_of_run = _ignite.data_iterator.get(engine) is None
        if done is None and is_first_epoch_of_run:
            done = Position.from_counters(engine).done
        self._epoch_began_at = engine.state.iteration - (done or 0)
        self._epoch_closed = False
        self._before_handlers = SmallStateCopy(engine, self._loaded) if self._pending else None

    def _on_epoch_end(self, engine: Engine) -> None:
        self._epoch_closed = True

    def position(self, engine: Engine) -> Position:
        """Return where the engine is now."""
        state = engine.state
        if self._pending and self._pending.iteration == state.iteration:
            return self._pending  # The engine was resumed, and has not moved since.
        position = Position.from_counters(engine)
        if self._epoch_began_at is not None:
            position.epoch = state.epoch
            position.done = state.iteration - self._epoch_began_at
            position.closed = self._epoch_closed
        position.results = results.capture(engine, in_epoch=not position.closed)
        position.seed = getattr(state, "seed", None)
        position.resized = self.resized
        self._add_place_in_data(engine, position)
        return position

    def _add_place_in_data(self, engine: Engine, position: Position) -> None:
        data = engine.state.dataloader
        if data is None:
            position.traversal = None
        elif self._data_at_start:
            size, digest = self._data_at_start
            position.sizes = [size, size_of(data)]
            position.digests = [digest, digest_of(data)]
        if self._traversal and data is not None:
            iterator = _ignite.data_iterator.get(engine)
            dropped = iterator is not None and _traversal_of(iterator) is not self._traversal
            position.traversal, position.order = self._traversal.save(_ignite.data_length(engine, data), dropped)
        else:
            position.order = Pipeline(data).capture()

    # Stopping at a signal, and going on in the same process

    def pause(self, engine: Engine, objects: StateDict) -> None:
        """Have the next call of ``run`` go on from here, as a resumed one would. This run is about to be ended."""
        self._paused = (self.position(engine), objects)

    def unpause(self, engine: Engine) -> None:
        """Make the position of ``pause`` pending, unless the user has moved the engine since."""
        if self._paused is None:
            return
        position, objects = self._paused
        self._paused = None
        if position.iteration == engine.state.iteration:
            _torch.forget_workers(engine.state.dataloader)
            self.go_to(engine, position, objects)

    # Loading a position

    def load_state(self, engine: Engine, saved: StateDict) -> None:
        """Load the engine's own state, also where Ignite cannot tell the epoch from the iteration and the length."""
        state = dict(saved)
        if not engine.state.iteration:
            self._built_with_length = engine.state.epoch_length
            state |= _limits_to_keep(engine, saved)
        iteration = state.get("iteration", 0)
        length = state.get("epoch_length")
        # Ignite refuses an unknown length, and an epoch beyond max_epochs, which a changed length can seem to give.
        is_refused = length is None or iteration // length > (state.get("max_epochs") or sys.maxsize)
        if iteration and is_refused:
            engine.load_state_dict(state | {"epoch_length": iteration + 1})
            engine.state.epoch_length = length
        else:
            engine.load_state_dict(state)

    def go_to(self, engine: Engine, position: Position, loaded: StateDict) -> None:
        """Make a position pending, after the engine's own state and the other ``loaded`` objects have been loaded."""
        self._paused = None
        running = is_running(engine)
        if running and engine.last_event_name != Events.STARTED:
            return
        self._loaded = [obj for _, obj in leaves(loaded) if not isinstance(obj, Engine)]
        self._make_pending(engine, position)
        set_scheduled_values(engine, self._loaded)
        results.restore(engine, position.results)
        if running:  # A handler of STARTED has loaded the checkpoint, as MONAI's CheckpointLoader does.
            self._on_start(engine)
        elif engine.interrupt_resume_enabled:
            # run() takes a finished engine for a request to start over, unless it finds a run in progress.
            _ignite.run_loop.set(engine, _ignite.new_run_loop(engine) if _ignite.is_done(engine) else None)

    def _make_pending(self, engine: Engine, position: Position) -> None:
        self._pending = position
        self.resized = position.resized
        # The engine adds one as it begins an epoch, also the rest of this one.
        engine.state.epoch = position.epoch if position.at_epoch_end(engine) else position.epoch - 1

    # Restoring the pending position as the run starts

    def _compare_data(self, engine: Engine, position: Position) -> None:
        """Move the pending position to the same place in the engine's data, or raise if there is no such place."""
        state = engine.state
        usual_lengths = (None, _ignite.length_of(state.dataloader))
        length_is_given = self.given_epoch_length is not None or self._built_with_length not in usual_lengths
        if _ignite.is_done(engine) or has_stopped_early(engine, self._loaded):
            changed_data.check_finished_run(engine, position, length_is_given)
            return
        saved_length = state.epoch_length
        self._make_pending(engine, changed_data.moved_to_data(engine, position, length_is_given))
        is_rank_0 = not dist.is_initialized() or dist.get_rank() == 0
        if state.epoch_length != saved_length and is_rank_0:
            message = "An epoch now has %s iterations. It had %s when the checkpoint was saved."
            logging.getLogger("ignite_zero").warning(message, state.epoch_length, saved_length)

    def _after_handlers(self, engine: Engine, event: Events) -> None:
        if self._pending and event is Events.STARTED:
            self._after_start(engine, self._pending)
        elif self._pending and event is Events.EPOCH_STARTED:
            self._arrive(engine, self._pending, stopped_early=False)

    def _after_start(self, engine: Engine, position: Position) -> None:
        self._take_back_handlers(engine)
        stopped_early = has_stopped_early(engine, self._loaded)
        if stopped_early:
            engine.state.epoch = position.epoch
            engine.terminate()
        elif not position.at_epoch_end(engine):
            # EPOCH_STARTED fires again for this epoch, and its handlers may draw random numbers or change the data.
            _ignite.first_iteration.set(engine, None if _ignite.is_done(engine) else position.done)
            return
        self._arrive(engine, position, stopped_early)
        self._epoch_began_at = position.iteration - position.done
        self._epoch_closed = position.closed
        _ignite.first_iteration.set(engine, None if stopped_early or _ignite.is_done(engine) else 0)
        if not (position.closed or stopped_early):
            complete_epoch(engine, position.done, position.results.get("output"))

    def _take_back_handlers(self, engine: Engine) -> None:
        before_handlers = self._before_handlers
        self._before_handlers = None
        if before_handlers:
            before_handlers.restore(engine)

    def _arrive(self, engine: Engine, position: Position, stopped_early: bool) -> None:
        """Restore the rest of the pending position, now that no further handler fires again."""
        self._pending = None
        self._take_back_handlers(engine)
        results.restore(engine, position.results)
        loaded = self._loaded
        self._loaded = []
        results.restore_sums(engine, position.results, loaded)
        data = engine.state.dataloader
        is_deterministic = isinstance(engine, DeterministicEngine)
        # Without a seed the checkpoint is from elsewhere, and a DeterministicEngine then skips batches by itself.
        if not position.traversal or data is None or (is_deterministic and position.seed is None):
            Pipeline(data).restore(position.order)
            return
        if is_deterministic:
            engine.state.seed = position.seed
            _ignite.known_data_length.set(engine, _ignite.data_length(engine, data))
        run_is_finished = stopped_early or (position.at_epoch_end(engine) and _ignite.is_done(engine))
        traversal = Traversal(Starter(data), position.traversal.copy())
        order = _with_states(position.order or Order(), data, loaded)
        self._follow(engine, traversal, resume_traversal(traversal, order, run_is_finished))


def _with_states(order: Order, data: _ignite.Data, loaded: list[Stateful]) -> Order:
    """Return the saved order. If it lacks the states of the data's parts, add those of the parts that were loaded.

    Such an order is from an early release, or from another number of ranks. A part that was not loaded still has the
    state that it was built with, and a stream that got that back after the seek would start over.
    """
    if "states" in order:
        return order
    pipeline = Pipeline(data)
    loaded_ids = {id(obj) for obj in loaded}
    states = {name: state for name, state in pipeline.states().items() if id(pipeline.parts[name]) in loaded_ids}
    return order | Order(states=states)


def _limits_to_keep(engine: Engine, saved: StateDict) -> dict[str, int]:
    """Return the limits that an engine has before it has run, as MONAI's have. The script may now ask for more.

    A limit that is lower than the saved progress is raised to that, since Ignite would refuse it.
    """
    iteration = saved.get("iteration", 0)
    length = saved.get("epoch_length") or sys.maxsize
    epochs_begun = saved.get("epoch") or (iteration + length - 1) // length
    limits = {}
    for name, progress in (("max_epochs", epochs_begun), ("max_iters", iteration)):
        own_limit = getattr(engine.state, name)
        if own_limit and saved.get(name):
            limits[name] = max(own_limit, min(progress, saved[name]))
    return limits


def _traversal_of(iterator: Iterator | None) -> Traversal | None:
    """Return the traversal behind an engine's iterator, if a tracker has made that iterator."""
    return iterator.traversal if type(iterator) is Batches else None


def tracker_of(engine: Engine) -> PositionTracker:
    """Return the engine's tracker. The first call makes it."""
    tracker = extension_of(engine).tracker
    return tracker if isinstance(tracker, PositionTracker) else PositionTracker(engine)
