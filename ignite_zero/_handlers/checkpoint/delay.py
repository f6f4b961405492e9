"""Postponing a save until the accumulation window ends, since a checkpoint holds no gradients."""

import functools
import weakref
from collections.abc import Callable

from ignite.engine import Engine, Events

from ignite_zero._handlers.engine import extension_of
from ignite_zero._ignite import Event
from ignite_zero._optim.optimizer import ZeroOptimizer
from ignite_zero._tree import StateDict, find

_BREAKS = (Events.INTERRUPT, Events.EXCEPTION_RAISED)
_CHANCES = (Events.ITERATION_COMPLETED, Events.EPOCH_COMPLETED, Events.INTERRUPT, Events.TERMINATE, Events.COMPLETED)


class SaveDelay:
    """Postpones a save until the accumulation window of the trainers and optimizers in ``to_save`` ends."""

    def __init__(self, to_save: StateDict) -> None:
        self._to_save = to_save
        self._postponed: Callable[[], None] | None = None
        self._watched: weakref.WeakSet[Engine] = weakref.WeakSet()

    @property
    def in_window(self) -> bool:
        windows = (extension_of(trainer).windows for trainer in find(self._to_save, Engine).values())
        optimizers = find(self._to_save, ZeroOptimizer).values()
        return any(each and each.done for each in windows) or any(each._core.in_window for each in optimizers)

    def postpones(self, engine: Engine, save: Callable[[Engine, Event], None], scored: bool) -> bool:
        """Whether ``save`` will be called later. Waiting would lose the save of a run that has stopped, and would pair
        an evaluator's score with other weights."""
        engines = {engine, *find(self._to_save, Engine).values()}
        stopped = any(each.last_event_name in _BREAKS for each in engines)
        if stopped or (scored and not extension_of(engine).windows) or not self.in_window:
            return False
        self._postponed = functools.partial(save, engine, engine.last_event_name)
        for each in engines - set(self._watched):
            self._watched.add(each)
            for event in _CHANCES:
                each.add_event_handler(event, self._save_if_due, event)
        return True

    def cancel(self) -> None:
        self._postponed = None

    def _save_if_due(self, engine: Engine, event: Event) -> None:
        # With no trainer among the objects, the end of the run that asked is the last chance.
        last_chance = event is Events.INTERRUPT or (event is Events.COMPLETED and not find(self._to_save, Engine))
        if self._postponed and (last_chance or not self.in_window):
            self._postponed()
