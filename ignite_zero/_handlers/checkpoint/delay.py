"""When a save takes place. A run can go on only from between two accumulation windows, and between two events."""

import functools
import warnings
import weakref
from collections.abc import Callable

from ignite.engine import Engine, Events
from ignite.handlers import Checkpoint

from ignite_zero._checkpoint.capture import SAVING
from ignite_zero._checkpoint.objects import group_for
from ignite_zero._handlers.checkpoint.position import tracker_of
from ignite_zero._handlers.checkpoint.repeated_events import fingerprints
from ignite_zero._handlers.engine import extension_of, follow_events, is_running
from ignite_zero._ignite import Event
from ignite_zero._optim.optimizer import ZeroOptimizer
from ignite_zero._tree import find

Save = Callable[[Engine, Event], None]
_BREAKS = (Events.INTERRUPT, Events.EXCEPTION_RAISED)
_IN_ITERATION = (Events.GET_BATCH_COMPLETED, Events.ITERATION_STARTED)
_BETWEEN = (Events.STARTED, Events.EPOCH_STARTED, Events.ITERATION_COMPLETED, Events.EPOCH_COMPLETED)
_CHANCES = (*_BETWEEN, Events.INTERRUPT, Events.TERMINATE, Events.COMPLETED)


class SaveDelay:
    """Postpones a handler's save until the trainers and optimizers in its ``to_save`` can go on from it.

    Attributes:
        goes_last: the engines on which it also waits for the other handlers of its event.
    """

    def __init__(self, handler: Checkpoint) -> None:
        self._handler = handler
        self.goes_last: weakref.WeakSet[Engine] = weakref.WeakSet()
        self._postponed: Callable[[], None] | None = None

    @property
    def _trainers(self) -> list[Engine]:
        return list(find(self._handler.to_save, Engine).values())

    @property
    def in_window(self) -> bool:
        windows = (extension_of(trainer).windows for trainer in self._trainers)
        optimizers = find(self._handler.to_save, ZeroOptimizer).values()
        return any(each and each.done for each in windows) or any(each._core.in_window for each in optimizers)

    @property
    def _must_wait(self) -> bool:
        """Beside a window, a batch may be under way, or a resumed run may be firing its first events again."""
        running = [each for each in self._trainers if is_running(each)]
        busy = (extension_of(each).event in _IN_ITERATION or tracker_of(each).is_resuming for each in running)
        return self.in_window or any(busy)

    def request(self, engine: Engine, save: Save) -> None:
        """Call ``save`` now or later.

        Waiting would lose the save of a run that has stopped, and would pair an evaluator's score with other weights.
        """
        engines, event = [engine, *self._trainers], engine.last_event_name
        stopped = any(each.last_event_name in _BREAKS for each in engines)
        trains = extension_of(engine).windows or engine in self._trainers
        in_handlers = [each for each in engines if extension_of(each).in_handlers]
        if stopped or (self._handler.score_function and not trains):
            save(engine, event)
        elif self._must_wait or (
            engine in self.goes_last and any(extension_of(each).event in _CHANCES for each in in_handlers)
        ):
            self._postpone(engines, functools.partial(save, engine, event))
        elif self._handler.score_function or not any(self._is_between(each) for each in self._trainers):
            save(engine, event)
        else:
            before = fingerprints(self._handler.to_save)
            save(engine, event)
            self._postpone(engines, functools.partial(self._save_if_changed, before, save, engine, event))

    @staticmethod
    def _is_between(trainer: Engine) -> bool:
        return extension_of(trainer).in_handlers and extension_of(trainer).event in _BETWEEN

    def _save_if_changed(self, before: dict[str, int], save: Save, engine: Engine, event: Event) -> None:
        """A resumed run does not call the handlers that came after the checkpoint, so their work has to be in it."""
        mine = [name for name, value in fingerprints(self._handler.to_save).items() if before.get(name) != value]
        if changed := next(
            (name for names in group_for(self._handler.to_save).share(SAVING, mine) for name in names), None
        ):
            warnings.warn(
                f"A handler after the checkpoint has changed {changed!r}, so the checkpoint is written again. To write "
                "it once, use checkpoint.attach(trainer, event), or add it after the other handlers of its event.",
                stacklevel=2,
            )
            save(engine, event)

    def cancel(self) -> None:
        self._postponed = None

    def _postpone(self, engines: list[Engine], work: Callable[[], None]) -> None:
        self._postponed = work
        for hooks in (follow_events(each).after_handlers for each in engines):
            if self._run_if_due not in hooks:
                hooks.append(self._run_if_due)

    def _run_if_due(self, engine: Engine, event: Events) -> None:
        if self._postponed is None or event not in _CHANCES:
            return
        # With no trainer among the objects, the end of the run that asked is the last chance.
        last_chance = event is Events.INTERRUPT or (event is Events.COMPLETED and not self._trainers)
        if last_chance or not (self._must_wait or any(extension_of(each).in_handlers for each in self._trainers)):
            work, self._postponed = self._postponed, None
            work()
