"""An engine's place in its run, which its own ``state_dict`` gives only roughly.

Ignite resumes an epoch with the first batches of the data instead of the remaining ones, and starts a finished run
over. A ``Tracker`` watches the engine from the time that a ``Checkpoint`` is built, and puts it back as it stood.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from ignite.engine import DeterministicEngine, Engine, Events
from torch.optim import Optimizer

from ignite_zero._checkpoint.collect import portable
from ignite_zero._handlers.checkpoint_data import Pass, capture_order, is_stateful, new_record, replay, restore_order
from ignite_zero._handlers.repeated_events import complete_epoch, results_of, undoer


def add_first(engine: Engine, event: Any, handler: Callable[[Engine], None]) -> None:
    """The list is replaced, not changed, since the engine may be going through it."""
    engine._event_handlers[event] = [(handler, (weakref.ref(engine),), {}), *engine._event_handlers[event]]


def tracker_of(engine: Engine) -> Tracker:
    if "zero_tracker" not in vars(engine):
        vars(engine)["zero_tracker"] = Tracker(engine)
    return vars(engine)["zero_tracker"]


class Tracker:
    def __init__(self, engine: Engine) -> None:
        self._epoch_began_at: int | None = None
        self._epoch_closed = False
        self._record: dict[str, Any] | None = None
        self._pending: Mapping[str, Any] | None = None
        self._loaded: list[Any] = []  # the objects that were resumed with the engine
        self._undo: Callable[[Engine], None] | None = None
        self._hooked: set[Any] = set()
        add_first(engine, Events.STARTED, self._on_start)
        add_first(engine, Events.EPOCH_STARTED, self._on_epoch_start)
        add_first(engine, Events.EPOCH_COMPLETED, self._on_epoch_end)
        # No event comes right before an iterator is made, so the two methods that make one are wrapped.
        reference: Any = weakref.ref(engine)
        vars(engine)["set_data"] = lambda data: self._begin_pass(reference(), data, "set_data", data)
        vars(engine)["_setup_dataloader_iter"] = lambda: self._begin_pass(
            reference(), reference().state.dataloader, "_setup_dataloader_iter"
        )
        if isinstance(engine, DeterministicEngine):
            vars(engine)["_from_iteration"] = lambda iteration: _begin_seeded_pass(reference(), iteration)

    def _begin_pass(self, engine: Engine, data: Any, method: str, *arguments: Any) -> None:
        continues = isinstance(data, Iterator) and data is engine.state.dataloader and self._record is not None
        record = self._record if continues and self._record else new_record(data, self._record)
        getattr(type(engine), method)(engine, *arguments)
        if data is not None and engine._dataloader_iter is not None:
            self._record = record
            engine._dataloader_iter = Pass(data, engine._dataloader_iter, record)

    def _on_epoch_start(self, engine: Engine) -> None:
        state, done = engine.state, engine._init_iter
        if done is None and engine._dataloader_iter is None:
            done = state.iteration % state.epoch_length if state.epoch_length else state.iteration
        self._epoch_began_at, self._epoch_closed = state.iteration - (done or 0), False
        self._undo = undoer(engine, self._loaded) if self._pending is not None else None

    def _on_epoch_end(self, engine: Engine) -> None:
        self._epoch_closed = True

    def place(self, engine: Engine) -> dict[str, Any]:
        """Where the engine stands now."""
        if self._pending is not None and self._pending["iteration"] == engine.state.iteration:
            return dict(self._pending)  # It was resumed, and has not moved since.
        state, data = engine.state, engine.state.dataloader
        place = rough_place(engine)
        if self._epoch_began_at is not None:
            place |= {
                "epoch": state.epoch,
                "done": state.iteration - self._epoch_began_at,
                "closed": self._epoch_closed,
            }
        if _at_epoch_end(engine, place) and not place["closed"]:
            place["results"] = results_of(engine)
        if self._record is not None and data is not None:
            current, length = engine._dataloader_iter, engine._get_data_length(data)
            place["pass"] = self._record | {
                "dropped": current is not None and getattr(current, "record", None) is not self._record,
                "used_up": length is not None and self._record["count"] >= length and not isinstance(data, Iterator),
                "loader": portable(data.state_dict()) if is_stateful(data) else None,  # type: ignore[attr-defined]
            }
        return place | {"order": capture_order(data), "seed": getattr(state, "seed", None)}

    def go_to(self, engine: Engine, place: Mapping[str, Any], loaded: list[Any]) -> None:
        """The engine's own state has been loaded. The rest has to wait until the run starts and the data is known."""
        running = getattr(engine._internal_run_generator, "gi_running", False)
        if running and engine.last_event_name != Events.STARTED:
            return
        self._pending, self._loaded = place, [each for each in loaded if not isinstance(each, Engine)]
        engine.state.epoch = place["epoch"] - (not _at_epoch_end(engine, place))
        if running:
            self._on_start(engine)
        elif engine.interrupt_resume_enabled:
            # run() takes a finished engine for a request to start over, unless it finds a run in progress.
            finished = Engine._is_done(engine.state)
            engine._internal_run_generator = engine._internal_run_as_gen() if finished else None

    def _on_start(self, engine: Engine) -> None:
        self._record, self._epoch_began_at = getattr(engine._dataloader_iter, "record", None), None
        if self._pending is not None and self._pending["iteration"] != engine.state.iteration:
            self._pending = None  # The user has reset the engine.
        if self._pending is not None:
            # Handlers of STARTED reset running metrics. One that sets the learning rate means to.
            self._undo = undoer(engine, [each for each in self._loaded if not isinstance(each, Optimizer)])
            self._add_last(engine, Events.STARTED, self._after_start)

    def _add_last(self, engine: Engine, event: Any, handler: Callable[[Engine], None]) -> None:
        if event not in self._hooked:
            self._hooked.add(event)
            engine.add_event_handler(event, handler)

    def _after_start(self, engine: Engine) -> None:
        place = self._pending
        if place is None:
            return
        self._take_back(engine)
        if not _at_epoch_end(engine, place):
            # EPOCH_STARTED fires again for this epoch, and its handlers may draw random numbers or change the data.
            engine._init_iter = place["done"] if not Engine._is_done(engine.state) else None
            self._add_last(engine, Events.EPOCH_STARTED, self._arrive)
            return
        self._arrive(engine)
        self._epoch_began_at, self._epoch_closed = place["iteration"] - place["done"], place["closed"]
        engine._init_iter = 0 if not Engine._is_done(engine.state) else None
        if not place["closed"]:
            complete_epoch(engine, place["done"], place.get("results", {}))

    def _take_back(self, engine: Engine) -> None:
        undo, self._undo = self._undo, None
        if undo:
            undo(engine)

    def _arrive(self, engine: Engine) -> None:
        place, self._pending, self._loaded = self._pending, None, []
        if place is None:
            return
        self._take_back(engine)
        data, untouched = engine.state.dataloader, capture_order(engine.state.dataloader)
        replays = place["pass"] is not None and data is not None
        if isinstance(engine, DeterministicEngine):
            replays &= place["seed"] is not None  # With a checkpoint from elsewhere, it finds its own way.
            if replays:
                engine.state.seed, engine._dataloader_len = place["seed"], engine._get_data_length(data)  # type: ignore[arg-type]
        if replays:
            finished = _at_epoch_end(engine, place) and Engine._is_done(engine.state)
            batches = replay(data, {**place["pass"], "dropped": place["pass"]["dropped"] or finished})
            engine._dataloader_iter, self._record = batches, batches.record
        restore_order(untouched, data)
        restore_order(place["order"], data)


def _begin_seeded_pass(engine: DeterministicEngine, iteration: int) -> Any:
    """That engine makes its first iterator in a way of its own. At the start of a run it comes to the same as this."""
    if iteration:
        return type(engine)._from_iteration(engine, iteration)
    engine._setup_seed(iteration=0)
    engine._setup_dataloader_iter()
    return engine._dataloader_iter


def _at_epoch_end(engine: Engine, place: Mapping[str, Any]) -> bool:
    return bool(place["closed"] or place["done"] == engine.state.epoch_length)


def rough_place(engine: Engine) -> dict[str, Any]:
    """What the counters alone say, for a checkpoint that says no more."""
    state = engine.state
    epochs, done = divmod(state.iteration, state.epoch_length) if state.epoch_length else (0, state.iteration)
    record = {"at_iter": None, "at_first": None, "count": done, "later": False}
    record |= dict.fromkeys(("ended", "dropped", "used_up"), False)
    place = {"iteration": state.iteration, "epoch": epochs + bool(done), "done": done, "closed": not done}
    return place | {"pass": record if done else None, "order": None, "seed": None}


def for_another_size(place: Mapping[str, Any]) -> dict[str, Any]:
    """Only the counts and the samplers' epochs mean anything on another number of ranks."""

    def epochs(order: Any) -> Any:
        return order and {"epochs": order["epochs"]}

    record = place["pass"]
    if record is not None:
        record = {
            **record,
            "at_iter": epochs(record["at_iter"]),
            "at_first": epochs(record["at_first"]),
            "loader": None,
        }
    return {**place, "pass": record, "order": epochs(place["order"]), "seed": None}
