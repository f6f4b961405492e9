"""When a save takes place. A run is best resumed from between two accumulation windows, and between two events."""

import contextlib
import functools
import warnings
import weakref
from collections.abc import Callable, Iterator
from typing import NamedTuple

from ignite.engine import Engine, Events
from ignite.handlers import Checkpoint

from ignite_zero._checkpoint.capture import SAVING
from ignite_zero._checkpoint.held import with_held_objects
from ignite_zero._checkpoint.objects import group_for
from ignite_zero._engine.extension import extend, extension_of, is_running
from ignite_zero._engine.profilers import profiled
from ignite_zero._handlers.checkpoint.retention import name_for
from ignite_zero._ignite import Event
from ignite_zero._optim.optimizer import ZeroOptimizer
from ignite_zero._resume.position import tracker_of
from ignite_zero._resume.small_state import fingerprints, random_fingerprint
from ignite_zero._tree import StateDict, find

SaveFunction = Callable[[Engine, Event], None]
_RANDOM_STATE = "random state"  # its name beside those of the objects
_RUN_HAS_STOPPED = (Events.INTERRUPT, Events.EXCEPTION_RAISED)
_INSIDE_ITERATION = (Events.GET_BATCH_COMPLETED, Events.ITERATION_STARTED)
_BETWEEN_ITERATIONS = (Events.STARTED, Events.EPOCH_STARTED, Events.ITERATION_COMPLETED, Events.EPOCH_COMPLETED)
# The events after whose handlers a postponed save may take place.
_CHANCES = (*_BETWEEN_ITERATIONS, Events.INTERRUPT, Events.TERMINATE, Events.COMPLETED)


class _Postponed(NamedTuple):
    """A save that waits, with the objects that it was asked for."""

    objects: StateDict
    work: Callable[[], None]


class SaveDelay:
    """Postpones a handler's save until the trainers and optimizers in its ``to_save`` can go on from it.

    A ``ModelCheckpoint`` may have another ``to_save`` at each call. So one save waits for each name that the handler's
    files get, such as "model" or "checkpoint", and each keeps its objects.

    Attributes:
        goes_last_on: the engines on which a save also waits for the other handlers of its event.
    """

    def __init__(self, handler: Checkpoint) -> None:
        self.goes_last_on: weakref.WeakSet[Engine] = weakref.WeakSet()
        self._handler = handler
        self._postponed: dict[str, _Postponed] = {}

    @property
    def _name(self) -> str:
        return name_for(with_held_objects(self._handler.to_save))

    @contextlib.contextmanager
    def _saving(self, objects: StateDict) -> Iterator[None]:
        """Make ``objects`` the handler's ``to_save`` for the block."""
        own_objects = self._handler.to_save
        self._handler.to_save = objects
        try:
            yield
        finally:
            self._handler.to_save = own_objects

    @property
    def _trainers(self) -> list[Engine]:
        return list(find(self._handler.to_save, Engine).values())

    @property
    def in_window(self) -> bool:
        """Whether ``ZeroUpdate`` has a window open on a trainer or an optimizer that is to be saved."""
        for trainer in self._trainers:
            windows = extension_of(trainer).windows
            if windows and windows.is_open:
                return True
        optimizers = find(self._handler.to_save, ZeroOptimizer).values()
        return any(optimizer._core.in_window for optimizer in optimizers)

    @property
    def _must_wait(self) -> bool:
        """Whether a window is open, a batch is under way, or a resumed run is firing its first events again."""
        for trainer in filter(is_running, self._trainers):
            if extension_of(trainer).event in _INSIDE_ITERATION or tracker_of(trainer).is_resuming:
                return True
        return self.in_window

    def request(self, engine: Engine, save: SaveFunction) -> None:
        """Call ``save`` now or later, with the engine that asks for it and that engine's present event."""
        objects = self._handler.to_save
        waiting = self._postponed.get(self._name)
        if waiting:  # The two saves may end at one step, and so in one file. That file must hold the objects of both.
            objects = {**waiting.objects, **objects}
        with self._saving(objects):
            self._save_or_postpone(engine, save)

    def _save_or_postpone(self, engine: Engine, save: SaveFunction) -> None:
        engines = [engine, *self._trainers]
        save_now = functools.partial(save, engine, engine.last_event_name)
        has_score = bool(self._handler.score_function)
        run_has_stopped = any(involved.last_event_name in _RUN_HAS_STOPPED for involved in engines)
        is_evaluator = not extension_of(engine).windows and engine not in self._trainers
        chance_follows = any(_is_in_handlers_of(involved, _CHANCES) for involved in engines)
        later_handlers_may_run = any(_is_in_handlers_of(trainer, _BETWEEN_ITERATIONS) for trainer in self._trainers)
        if run_has_stopped or has_score and is_evaluator:  # No later chance is sure to come.
            save_now()
        elif self._must_wait or (engine in self.goes_last_on and chance_follows):
            self._postpone(engines, save_now)
        elif later_handlers_may_run and not has_score:
            self._save_now_and_again_if_changed(engines, save_now)
        else:
            save_now()

    def _save_now_and_again_if_changed(self, engines: list[Engine], save: Callable[[], None]) -> None:
        """Save now, and again if the event's later handlers change anything. A resumed run does not call them."""
        before = fingerprints(self._handler.to_save)
        save()
        before[_RANDOM_STATE] = random_fingerprint(self._trainers)  # A save handler may draw numbers of its own.
        self._postpone(engines, functools.partial(self._save_if_changed, before, save))

    def _save_if_changed(self, before: dict[str, int], save: Callable[[], None]) -> None:
        now = fingerprints(self._handler.to_save)
        now[_RANDOM_STATE] = random_fingerprint(self._trainers)
        changed_here = [name for name, fingerprint in now.items() if before.get(name) != fingerprint]
        changed_by_rank = group_for(self._handler.to_save).share(SAVING, changed_here)
        changed = [name for names in changed_by_rank for name in names]
        if changed:
            warnings.warn(
                f"A handler after the checkpoint has changed {changed[0]!r}, so the checkpoint is written again. To "
                "write it once, use checkpoint.attach(trainer, event), or add it after the other handlers of its "
                "event.",
                stacklevel=2,
            )
            save()

    def cancel(self) -> None:
        """Drop the postponed save of the handler's present objects, if there is one."""
        self._postponed.pop(self._name, None)

    def _postpone(self, engines: list[Engine], work: Callable[[], None]) -> None:
        self._postponed[self._name] = _Postponed(self._handler.to_save, work)
        for engine in engines:
            hooks = extend(engine).after_handlers
            if self._run_if_due not in hooks:
                hooks.append(self._run_if_due)

    def _run_if_due(self, engine: Engine, event: Events) -> None:
        if event not in _CHANCES:
            return
        for name in list(self._postponed):
            postponed = self._postponed.get(name)  # A handler of SAVED_CHECKPOINT may have made this save by now.
            if postponed is None:
                continue
            with self._saving(postponed.objects):
                if self._is_due(event):
                    del self._postponed[name]
                    with profiled(engine, event):
                        postponed.work()

    def _is_due(self, event: Events) -> bool:
        """Return whether the handler's present objects are to be saved after the handlers of ``event``."""
        # With no trainer among the objects, the end of the run that asked is the last chance.
        is_last_chance = event is Events.INTERRUPT or (event is Events.COMPLETED and not self._trainers)
        # An evaluator's events come while the trainer is in the handler that runs the evaluator.
        trainer_is_in_handlers = any(extension_of(trainer).in_handlers for trainer in self._trainers)
        return is_last_chance or not (self._must_wait or trainer_is_in_handlers)


def _is_in_handlers_of(engine: Engine, events: tuple[Events, ...]) -> bool:
    extension = extension_of(engine)
    return extension.in_handlers and extension.event in events
