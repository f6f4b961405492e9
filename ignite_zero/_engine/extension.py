"""What this package adds to an engine where ordinary handlers cannot reach. No other file changes an engine's methods.

Handlers run in the order in which they were added, and ``run([])`` raises before any event. But ``ZeroUpdate`` has to
act before the first handler of an event and ``ZeroJoin`` after the last, whatever is added later. ``Checkpoint`` has to
see each iterator that the engine makes over its data, and the whole of ``run``.

So ``extend`` gives the engine a new class with the bases ``(_Outer, the user's class, _Inner)``. The methods of
``_Outer`` run around those of the user's class, such as MONAI's ``SupervisedTrainer``. The methods of ``_Inner`` run
between the user's class and Ignite's ``Engine``. Both keep their state in the engine's ``Extension``.
"""

import contextlib
import copy
import dataclasses
import functools
import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterator
from typing import Any, Protocol

from ignite.engine import Engine, Events, State

from ignite_zero import _ignite
from ignite_zero._engine.sync import EngineSync
from ignite_zero._tree import StateDict

STATE_KEY = "ignite_zero"  # the key of this package's entries in an engine's state dict
_ATTRIBUTE = "_zero"  # the engine's attribute that holds its Extension


class Windows(Protocol):
    """The accumulation windows that ``ZeroUpdate`` keeps on a trainer. See ``AccumulationWindows``."""

    @property
    def is_open(self) -> bool: ...
    def before_handlers(self, engine: Engine, event: Events, sync: EngineSync) -> None: ...
    def abandon(self) -> None: ...
    def counts(self) -> StateDict: ...
    def reopen(self, counts: StateDict) -> None: ...
    def state_dict(self, state: State) -> dict[str, Any]: ...
    def load_state_dict(self, state: State, saved: StateDict) -> None: ...


class Tracker(Protocol):
    """The follower of an engine's position that ``Checkpoint`` keeps on the engine. See ``PositionTracker``."""

    resized: bool
    given_epoch_length: int | None

    def begin_traversal(self, engine: Engine, data: _ignite.Data | None, make_iterator: Callable[[], None]) -> None: ...


class Watch(Protocol):
    """The watch for signals that ``Checkpoint.attach`` keeps on a trainer. See ``SignalWatch``."""

    def around_run(self, trainer: Engine) -> contextlib.AbstractContextManager[None]: ...
    def after_event(self, trainer: Engine, event: Events) -> None: ...


@dataclasses.dataclass
class Extension:
    """All that this package keeps on one engine.

    Attributes:
        event: the last of Ignite's own events to have begun. Custom events, such as ``ZeroEvents``, do not count.
        in_handlers: whether the handlers of ``event`` are running.
        after_handlers: functions to call when all handlers of an event have run, before the ranks vote.
    """

    sync: EngineSync | None = None
    windows: Windows | None = None
    tracker: Tracker | None = None
    watch: Watch | None = None
    event: Events | None = None
    in_handlers: bool = False
    after_handlers: list[Callable[[Engine, Events], None]] = dataclasses.field(default_factory=list)

    def fire(self, engine: Engine, event: Events, run_handlers: Callable[[], None]) -> None:
        """Run the handlers of one of Ignite's own events, with this package's work before and after them."""
        sync = self.sync
        if sync is None:
            self._run_handlers(engine, event, run_handlers)
        elif sync.before_handlers(engine, event):
            if self.windows:
                self.windows.before_handlers(engine, event, sync)
            with sync.around_handlers(engine, event):
                self._run_handlers(engine, event, run_handlers)
            sync.after_handlers(engine, event)
        if self.watch:
            self.watch.after_event(engine, event)

    def _run_handlers(self, engine: Engine, event: Events, run_handlers: Callable[[], None]) -> None:
        self.event = event
        self.in_handlers = True
        try:
            run_handlers()
        finally:
            self.in_handlers = False
        for hook in list(self.after_handlers):
            hook(engine, event)


def extension_of(engine: Engine) -> Extension:
    """Return the engine's ``Extension``. It stays empty, and sees no event, until ``extend`` has been called."""
    attributes = vars(engine)
    if _ATTRIBUTE not in attributes:
        attributes[_ATTRIBUTE] = Extension()
    return attributes[_ATTRIBUTE]


def extend(engine: Engine) -> Extension:
    """Give the engine its extended class, if it has not got that yet, and return its ``Extension``."""
    if not isinstance(engine, Engine):
        raise TypeError(f"attach needs an ignite.engine.Engine, not {type(engine).__name__}.")
    if not isinstance(engine, _Outer):
        engine.__class__ = _extended_class(type(engine))  # type: ignore[arg-type]
    return extension_of(engine)


def sync_of(engine: Engine) -> EngineSync:
    """Return the engine's ``EngineSync``. From the first call on, the engine votes with the other ranks."""
    extension = extend(engine)
    if extension.sync is None:
        extension.sync = EngineSync(trains=is_stock_trainer(engine))
    return extension.sync


@functools.cache
def _extended_class(users_class: type[Engine]) -> type[Engine]:
    @functools.wraps(users_class.run)  # Ignite reads the signature if ``run`` is itself added as a handler.
    def run(engine: _Outer, *args: Any, **kwargs: Any) -> State:
        return _Outer.run(engine, *args, **kwargs)

    bases = (_Outer, _Inner) if users_class is Engine else (_Outer, users_class, _Inner)
    return type(users_class.__name__, bases, {"__module__": users_class.__module__, "run": run})


class _Outer(_ignite.HookedEngine):
    """The methods that run around those of the user's class, so that no override can hide anything from them."""

    def run(self, *args: Any, **kwargs: Any) -> State:  # type: ignore[override]
        watch = extension_of(self).watch
        # No event could end the watch, because none is sure to fire when a run returns or fails.
        with watch.around_run(self) if watch else contextlib.nullcontext():
            return super().run(*args, **kwargs)

    def set_data(self, data: _ignite.Data) -> None:
        self.zero_make_iterator(data, functools.partial(super().set_data, data))

    def zero_fire(self, event: _ignite.Event, run_handlers: Callable[[], None]) -> None:
        if isinstance(event, Events):
            extension_of(self).fire(self, event, run_handlers)
        else:
            run_handlers()

    def zero_make_iterator(self, data: _ignite.Data | None, make_iterator: Callable[[], None]) -> None:
        tracker = extension_of(self).tracker
        if tracker:
            tracker.begin_traversal(self, data, make_iterator)
        else:
            make_iterator()

    def zero_iterator_from(self, iteration: int, make_iterator: Callable[[], Iterator[Any]]) -> Iterator[Any] | None:
        if iteration or not extension_of(self).tracker:
            return make_iterator()
        # DeterministicEngine's own way to its first iterator would bypass the tracker. This way gives the same one.
        _ignite.set_seed(self, iteration=0)
        _ignite.make_iterator(self)
        return _ignite.data_iterator.get(self)

    def zero_data_length(self, length: int | None) -> int | None:
        # Ignite refuses a length of 0. It finds an unknown length by running out of data, and a rank that runs out
        # goes on to serve the others.
        if length == 0 and extension_of(self).sync:
            return None
        return length

    def zero_state_for_limits(self, state: State) -> State:
        tracker = extension_of(self).tracker
        if tracker and tracker.resized:  # Ignite would end the run after max_epochs * epoch_length iterations.
            state = copy.copy(state)
            state.epoch_length = None
        return state


class _Inner(Engine):
    """The methods that the user's class reaches through ``super()``. They get the arguments that Ignite would get."""

    def run(  # type: ignore[override]
        self,
        data: _ignite.Data | None = None,
        max_epochs: int | None = None,
        max_iters: int | None = None,
        epoch_length: int | None = None,
    ) -> State:
        extension = extension_of(self)
        if extension.tracker:
            extension.tracker.given_epoch_length = epoch_length
        if extension.sync is None:
            return super().run(data, max_epochs, max_iters, epoch_length)
        epoch_length = extension.sync.lengths.note_arguments(data, epoch_length)
        try:
            with extension.sync.around_run():
                return super().run(data, max_epochs, max_iters, epoch_length)
        except BaseException:
            _forget_failed_run(self)
            raise

    def state_dict(self) -> OrderedDict[str, Any]:
        state = super().state_dict()
        extension = extension_of(self)
        entries = extension.windows.state_dict(self.state) if extension.windows else {}
        if extension.sync and extension.sync.lengths.uneven:
            entries["uneven"] = True
        if entries:
            state[STATE_KEY] = entries
        return state

    def load_state_dict(self, state_dict: StateDict) -> None:
        super().load_state_dict(state_dict)
        extension = extension_of(self)
        entries = state_dict.get(STATE_KEY, {})
        if extension.sync:
            extension.sync.lengths.uneven = entries.get("uneven", False)
        if extension.windows:
            extension.windows.load_state_dict(self.state, entries)


def _forget_failed_run(engine: Engine) -> None:
    """Drop the loop and the open window of a run that has raised. Ignite would reenter the loop, and run nothing."""
    can_go_on = getattr(_ignite.run_loop.get(engine), "gi_frame", None) is not None
    if can_go_on:  # as when run() has refused its arguments after an interrupt()
        return
    _ignite.run_loop.set(engine, None)
    windows = extension_of(engine).windows
    if windows:
        windows.abandon()


def is_stock_trainer(engine: Engine) -> bool:
    """Return whether the engine was made by ``create_supervised_trainer``."""
    name = getattr(_ignite.process_function.get(engine), "__qualname__", "")
    return name.startswith("supervised_training_step")


def is_running(engine: Engine) -> bool:
    """Return whether the caller is inside the engine's ``run``."""
    return getattr(_ignite.run_loop.get(engine), "gi_running", False)


def add_first(engine: Engine, event: _ignite.Event, handler: Callable[[Engine], None]) -> None:
    """Add a handler before all others of the event."""
    table = _ignite.handlers.get(engine)
    entry: tuple[_ignite.Handler, tuple, dict] = (handler, (weakref.ref(engine),), {})
    table[event] = [entry, *table[event]]  # a new list, since the engine may be going through the old one
