"""What this package adds to an engine where ordinary handlers cannot reach. No other file changes an engine's methods.

Handlers run in the order in which they were added, and ``run([])`` raises before any event. ``ZeroJoin`` has to act
after the last handler of an event and ``ZeroUpdate`` before the first, whatever is added later. So an engine that
takes either becomes an instance of a subclass of its own class, whose methods run inside those of the user's class.

``Checkpoint`` has to see each iterator that the engine ends up with, and the whole of ``run``. So it patches the
instance, and its patches run outside the user's methods.
"""

import copy
import dataclasses
import functools
import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any, Protocol

from ignite.engine import DeterministicEngine, Engine, Events, State

from ignite_zero import _ignite
from ignite_zero._engine.sync import EngineSync
from ignite_zero._tree import StateDict

STATE_KEY = "ignite_zero"


class Windows(Protocol):
    """What ``ZeroUpdate`` keeps on a trainer. ``done`` counts the backwards of the open accumulation window."""

    done: int

    def before(self, engine: Engine, event: _ignite.Event, sync: EngineSync) -> None: ...
    def abandon(self) -> None: ...
    def state_dict(self, state: State) -> dict[str, int]: ...
    def load_state_dict(self, state: State, saved: StateDict) -> None: ...


class Tracker(Protocol):
    """What ``Checkpoint`` keeps on an engine."""

    resized: bool
    given_epoch_length: int | None

    def new_pass(self, engine: Engine, data: _ignite.Data | None, make_iterator: Callable[[], None]) -> None: ...


@dataclasses.dataclass
class Extension:
    """All that is kept on an engine: by ``ZeroJoin``, by ``ZeroUpdate`` and by ``Checkpoint``.

    Attributes:
        event: the last of Ignite's own events to have begun.
        in_handlers: whether the handlers of that event are running.
        after_handlers: called when they have all run, before the ranks vote.
        after_vote: called after that, just before the engine looks at its stop flags.
    """

    sync: EngineSync | None = None
    windows: Windows | None = None
    tracker: Tracker | None = None
    event: Events | None = None
    in_handlers: bool = False
    after_handlers: list[Callable[[Engine, Events], None]] = dataclasses.field(default_factory=list)
    after_vote: list[Callable[[Engine, Events], None]] = dataclasses.field(default_factory=list)

    def fire(self, engine: Engine, event: _ignite.Event, run_handlers: Callable[[], None]) -> None:
        if not isinstance(event, Events):
            run_handlers()
            return
        self.event = event
        self.in_handlers = True
        try:
            run_handlers()
        finally:
            self.in_handlers = False
        for hook in list(self.after_handlers):
            hook(engine, event)


def extension_of(engine: Engine) -> Extension:
    return vars(engine).get("_zero") or vars(engine).setdefault("_zero", Extension())


class JoinedEngine(_ignite.HookedEngine):
    def run(  # type: ignore[override]
        self,
        data: _ignite.Data | None = None,
        max_epochs: int | None = None,
        max_iters: int | None = None,
        epoch_length: int | None = None,
    ) -> State:
        epoch_length = sync_of(self).note_arguments(data, epoch_length)
        try:
            with sync_of(self).running():
                return super().run(data, max_epochs, max_iters, epoch_length)
        except BaseException:
            if getattr(_ignite.run_loop.get(self), "gi_frame", None) is None:
                _ignite.run_loop.set(self, None)  # Ignite would go back into the finished loop, and run nothing.
                if windows := extension_of(self).windows:
                    windows.abandon()
            raise

    def zero_fire(self, event: _ignite.Event, run_handlers: Callable[[], None]) -> None:
        sync = sync_of(self)
        if not sync.before(self, event):
            return
        if windows := extension_of(self).windows:
            windows.before(self, event, sync)
        with sync.around(self, event):
            extension_of(self).fire(self, event, run_handlers)
        sync.after(self, event)

    def state_dict(self) -> OrderedDict[str, Any]:
        state = super().state_dict()
        windows = extension_of(self).windows
        extra = windows.state_dict(self.state) if windows else {}
        if sync_of(self).uneven:
            extra["uneven"] = True
        if extra:
            state[STATE_KEY] = extra
        return state

    def load_state_dict(self, state_dict: StateDict) -> None:
        super().load_state_dict(state_dict)
        extra = state_dict.get(STATE_KEY, {})
        sync_of(self).uneven = extra.get("uneven", False)
        if windows := extension_of(self).windows:
            windows.load_state_dict(self.state, extra)


def sync_of(engine: Engine) -> EngineSync:
    """Return the engine's ``EngineSync``. The first call makes the engine a ``JoinedEngine``."""
    if not isinstance(engine, Engine):
        raise TypeError(f"attach needs an ignite.engine.Engine, not {type(engine).__name__}.")
    extension = extension_of(engine)
    if extension.sync is None:
        extension.sync = EngineSync(trains=is_stock_trainer(engine))
        if not isinstance(engine, JoinedEngine):
            engine.__class__ = _subclass(type(engine))  # type: ignore[arg-type]
    return extension.sync


@functools.cache
def _subclass(cls: type) -> type:
    # The user's class comes first, so that its own run() keeps its signature and reaches ours through super().
    return type(cls.__name__, (JoinedEngine,) if cls is Engine else (cls, JoinedEngine), {"__module__": cls.__module__})


def is_stock_trainer(engine: Engine) -> bool:
    return getattr(_ignite.process_function.get(engine), "__qualname__", "").startswith("supervised_training_step")


def add_first(engine: Engine, event: _ignite.Event, handler: Callable[[Engine], None]) -> None:
    """Add a handler before all others. The list is replaced, not changed, since the engine may be going through it."""
    table = _ignite.handlers.get(engine)
    table[event] = [(handler, (weakref.ref(engine),), {}), *table[event]]


def is_running(engine: Engine) -> bool:
    return getattr(_ignite.run_loop.get(engine), "gi_running", False)


def _patch(engine: Engine, name: str, method: _ignite.Handler) -> None:
    reference = weakref.ref(engine)
    vars(engine)[name] = lambda *args, **kwargs: method(reference(), *args, **kwargs)


def follow_events(engine: Engine) -> Extension:
    """Return the engine's extension, whose ``event``, ``after_handlers`` and ``after_vote`` work from now on."""

    def fire(engine: Engine, event: _ignite.Event, *args: Any, **kwargs: Any) -> None:
        extension = extension_of(engine)
        run = functools.partial(getattr(type(engine), _ignite.FIRE_EVENT), engine, event, *args, **kwargs)
        if extension.sync:
            run()
        else:
            extension.fire(engine, event, run)
        if isinstance(event, Events):
            for hook in extension.after_vote:
                hook(engine, event)

    _patch(engine, _ignite.FIRE_EVENT, fire)
    return extension_of(engine)


def surround_runs(engine: Engine, context: Callable[[Engine], AbstractContextManager[object]]) -> None:
    """Enter ``context`` in each call of ``run``. No event is sure to fire as a run returns or fails."""
    earlier = vars(engine).get("run")

    def run(engine: Engine, *args: Any, **kwargs: Any) -> State:
        with context(engine):
            return earlier(*args, **kwargs) if earlier else type(engine).run(engine, *args, **kwargs)

    _patch(engine, "run", run)


def track(engine: Engine, tracker: Tracker) -> None:
    """Show the tracker what no event does: the arguments of ``run``, and each making of an iterator over the data."""
    follow_events(engine).tracker = tracker
    earlier_run = vars(engine).get("run")

    def run(engine: Engine, *args: Any, **kwargs: Any) -> State:
        tracker.given_epoch_length = args[3] if len(args) > 3 else kwargs.get("epoch_length")
        return earlier_run(*args, **kwargs) if earlier_run else type(engine).run(engine, *args, **kwargs)

    def is_done(engine: Engine, state: State) -> bool:
        if tracker.resized:  # Ignite would end the run after max_epochs * epoch_length iterations.
            state = copy.copy(state)
            state.epoch_length = None
        return getattr(type(engine), _ignite.IS_DONE)(state)

    def set_data(engine: Engine, data: _ignite.Data) -> None:
        tracker.new_pass(engine, data, lambda: type(engine).set_data(engine, data))

    def make_iterator(engine: Engine) -> None:
        tracker.new_pass(engine, engine.state.dataloader, lambda: getattr(type(engine), _ignite.MAKE_ITERATOR)(engine))

    def iterator_from(engine: Engine, iteration: int) -> Iterator | None:
        if iteration:
            return getattr(type(engine), _ignite.ITERATOR_FROM)(engine, iteration)
        # DeterministicEngine makes its first iterator in a way of its own, which comes to the same as this.
        _ignite.set_seed(engine, iteration=0)
        make_iterator(engine)
        return _ignite.data_iterator.get(engine)

    _patch(engine, "run", run)
    _patch(engine, _ignite.IS_DONE, is_done)
    _patch(engine, "set_data", set_data)
    _patch(engine, _ignite.MAKE_ITERATOR, make_iterator)
    if isinstance(engine, DeterministicEngine):
        _patch(engine, _ignite.ITERATOR_FROM, iterator_from)
