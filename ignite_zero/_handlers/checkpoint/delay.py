"""When a save takes place. A run can go on only from between two accumulation windows, and between two events."""

import functools
import warnings
import weakref
from collections.abc import Callable

from ignite.engine import Engine, Events
from ignite.handlers import Checkpoint

from ignite_zero._checkpoint.capture import SAVING
from ignite_zero._checkpoint.objects import group_for
from ignite_zero._engine.extension import extension_of, follow_events, is_running
from ignite_zero._engine.profilers import profiled
from ignite_zero._ignite import Event
from ignite_zero._optim.optimizer import ZeroOptimizer
from ignite_zero._resume.position import tracker_of
from ignite_zero._resume.repeated_events import fingerprints, random_fingerprint
from ignite_zero._tree import find

Save = Callable[[Engine, Event], None]
_RANDOM = "random state"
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
        for trainer in self._trainers:
            windows = extension_of(trainer).windows
            if windows and windows.done:
                return True
        return any(optimizer._core.in_window for optimizer in find(self._handler.to_save, ZeroOptimizer).values())

    @property
    def _must_wait(self) -> bool:
        """Whether a window is open, a batch is under way, or a resumed run is firing its first events again."""
        for trainer in filter(is_running, self._trainers):
            if extension_of(trainer).event in _IN_ITERATION or tracker_of(trainer).is_resuming:
                return True
        return self.in_window

    def request(self, engine: Engine, save: Save) -> None:
        """Call ``save`` now or later.

        Waiting would lose the save of a run that has stopped, and would pair an evaluator's score with other weights.
        """
        engines = [engine, *self._trainers]
        event = engine.last_event_name
        extensions = [extension_of(involved) for involved in engines]
        stopped = any(involved.last_event_name in _BREAKS for involved in engines)
        trains = extension_of(engine).windows or engine in self._trainers
        chance_follows = any(extension.in_handlers and extension.event in _CHANCES for extension in extensions)
        if stopped or (self._handler.score_function and not trains):
            save(engine, event)
        elif self._must_wait or (engine in self.goes_last and chance_follows):
            self._postpone(engines, functools.partial(save, engine, event))
        elif self._handler.score_function or not any(map(self._is_between, self._trainers)):
            save(engine, event)
        else:
            before = fingerprints(self._handler.to_save)
            save(engine, event)
            before[_RANDOM] = random_fingerprint(self._trainers)  # A save handler may draw numbers of its own.
            self._postpone(engines, functools.partial(self._save_if_changed, before, save, engine, event))

    @staticmethod
    def _is_between(trainer: Engine) -> bool:
        return extension_of(trainer).in_handlers and extension_of(trainer).event in _BETWEEN

    def _save_if_changed(self, before: dict[str, int], save: Save, engine: Engine, event: Event) -> None:
        """Save again if later handlers of the event have changed anything. A resumed run does not call them."""
        now = fingerprints(self._handler.to_save) | {_RANDOM: random_fingerprint(self._trainers)}
        mine = [name for name, value in now.items() if before.get(name) != value]
        everyone = group_for(self._handler.to_save).share(SAVING, mine)
        if changed := next((names[0] for names in everyone if names), None):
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
        for engine in engines:
            hooks = follow_events(engine).after_handlers
            if self._run_if_due not in hooks:
                hooks.append(self._run_if_due)

    def _run_if_due(self, engine: Engine, event: Events) -> None:
        if self._postponed is None or event not in _CHANCES:
            return
        # With no trainer among the objects, the end of the run that asked is the last chance.
        last_chance = event is Events.INTERRUPT or (event is Events.COMPLETED and not self._trainers)
        in_handlers = any(extension_of(trainer).in_handlers for trainer in self._trainers)
        if last_chance or not (self._must_wait or in_handlers):
            work = self._postponed
            self._postponed = None
            with profiled(engine, event):
                work()
