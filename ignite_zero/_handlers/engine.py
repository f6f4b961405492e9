"""The places in an Engine that ordinary handlers cannot reach.

Handlers run in the order in which they were added, and ``run([])`` raises before any event. ``ZeroJoin`` has to act
after the last handler of an event and ``ZeroUpdate`` before the first, whatever is added later. So an engine that
takes either becomes an instance of a subclass of its own class. No other engine is touched.
"""

from __future__ import annotations

import functools
from collections import OrderedDict
from collections.abc import Iterable, Mapping
from typing import Any, Protocol

from ignite.engine import Engine, State

from ignite_zero._handlers.pace import Pace, length_of

STATE_KEY = "ignite_zero"


class Updates(Protocol):
    """What ``ZeroUpdate`` keeps on a trainer."""

    def before(self, engine: Engine, event: Any, pace: Pace) -> None: ...
    def abandon(self) -> None: ...
    def state_dict(self, state: State) -> dict[str, Any]: ...
    def load_state_dict(self, state: State, saved: Mapping[str, Any]) -> None: ...


class JoinedEngine(Engine):
    zero_pace: Pace
    zero_updates: Updates | None = None

    def run(  # type: ignore[override]
        self,
        data: Iterable[Any] | None = None,
        max_epochs: int | None = None,
        max_iters: int | None = None,
        epoch_length: int | None = None,
    ) -> State:
        epoch_length = self.zero_pace.note_arguments(self.state, data, epoch_length)
        try:
            with self.zero_pace.running():
                return super().run(data, max_epochs, max_iters, epoch_length)
        except BaseException:
            loop: Any = self._internal_run_generator
            if loop is None or loop.gi_frame is None:
                self._internal_run_generator = None  # Ignite would go back into the dead loop, and run nothing.
                if self.zero_updates:
                    self.zero_updates.abandon()
            raise

    def _get_data_length(self, data: Iterable[Any]) -> int | None:
        # Ignite refuses a length of 0, and finds an unknown one by running out, which takes this rank to the others.
        return length_of(data) or None

    def _fire_event(self, event_name: Any, *event_args: Any, **event_kwargs: Any) -> None:
        if not self.zero_pace.before(self, event_name):
            return
        if self.zero_updates:
            self.zero_updates.before(self, event_name, self.zero_pace)
        with self.zero_pace.around(self, event_name):
            super()._fire_event(event_name, *event_args, **event_kwargs)
        self.zero_pace.after(self, event_name)

    def state_dict(self) -> OrderedDict[str, Any]:
        state = super().state_dict()
        extra = self.zero_updates.state_dict(self.state) if self.zero_updates else {}
        if self.zero_pace.uneven:
            extra["uneven"] = True
        if extra:
            state[STATE_KEY] = extra
        return state

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        super().load_state_dict(state_dict)
        extra = state_dict.get(STATE_KEY, {})
        self.zero_pace.uneven = extra.get("uneven", False)
        if self.zero_updates:
            self.zero_updates.load_state_dict(self.state, extra)


def joined(engine: Engine) -> JoinedEngine:
    """The same object, from now on in step with the other ranks."""
    if not isinstance(engine, Engine):
        raise TypeError(f"attach needs an ignite.engine.Engine, not {type(engine).__name__}.")
    if not isinstance(engine, JoinedEngine):
        engine.__class__ = _subclass(type(engine))  # type: ignore[arg-type]
        assert isinstance(engine, JoinedEngine)
        engine.zero_pace = Pace(trains=is_stock_trainer(engine))
    return engine


@functools.cache
def _subclass(cls: type) -> type:
    # The user's class comes first, so that its own run() keeps its signature and reaches ours through super().
    return type(cls.__name__, (JoinedEngine,) if cls is Engine else (cls, JoinedEngine), {"__module__": cls.__module__})


def is_stock_trainer(engine: Engine) -> bool:
    return getattr(engine._process_function, "__qualname__", "").startswith("supervised_training_step")
