"""Holding a save back until the accumulation window ends, since a checkpoint has no place for gradients."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Mapping
from typing import Any

from ignite.engine import Engine, Events

from ignite_zero import _tree
from ignite_zero._handlers.checkpoint_load import engines_in
from ignite_zero._optim.optimizer import ZeroOptimizer

_BREAKS = (Events.INTERRUPT, Events.EXCEPTION_RAISED)
_CHANCES = (Events.ITERATION_COMPLETED, Events.EPOCH_COMPLETED, Events.INTERRUPT, Events.TERMINATE, Events.COMPLETED)


class Window:
    """That of the trainers and optimizers among ``to_save``."""

    def __init__(self, to_save: Mapping[str, Any]) -> None:
        self._to_save = to_save
        self._postponed: Callable[[], None] | None = None
        self._watched: weakref.WeakSet[Engine] = weakref.WeakSet()

    @property
    def optimizers(self) -> list[ZeroOptimizer]:
        return [obj for _, obj in _tree.leaves(self._to_save) if isinstance(obj, ZeroOptimizer)]

    @property
    def is_open(self) -> bool:
        trainers = engines_in(self._to_save).values()
        counting = any(getattr(getattr(trainer, "zero_updates", None), "done", 0) for trainer in trainers)
        return counting or any(optimizer._core.in_window for optimizer in self.optimizers)

    def postpones(self, engine: Engine, save: Callable[[Engine, Any], None], scored: bool) -> bool:
        """Whether ``save`` will be called later. Waiting would lose the save of a run that has stopped, and would pair
        an evaluator's score with other weights."""
        engines = {engine, *engines_in(self._to_save).values()}
        stopped = any(each.last_event_name in _BREAKS for each in engines)
        if stopped or (scored and not getattr(engine, "zero_updates", None)) or not self.is_open:
            return False
        self._postponed = functools.partial(save, engine, engine.last_event_name)
        for each in engines - set(self._watched):
            self._watched.add(each)
            for event in _CHANCES:
                each.add_event_handler(event, self._catch_up, event)
        return True

    def forget(self) -> None:
        self._postponed = None

    def _catch_up(self, engine: Engine, event: Any) -> None:
        # With no trainer among the objects, the end of the run that asked is the last chance.
        last_chance = event is Events.INTERRUPT or (event is Events.COMPLETED and not engines_in(self._to_save))
        if self._postponed and (last_chance or not self.is_open):
            self._postponed()
