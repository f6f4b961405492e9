"""Showing Ignite's time profilers a save that runs after an event's handlers, where they do not look."""

import contextlib
import inspect
import time
from collections.abc import Iterator

from ignite.engine import Engine, Events
from ignite.handlers import BasicTimeProfiler, HandlersTimeProfiler

from ignite_zero import _ignite

_ROW = "Checkpoint, after the handlers"


@contextlib.contextmanager
def profiled(engine: Engine, event: Events) -> Iterator[None]:
    """Count the time of the block with the handlers of ``event``, in each profiler that is attached to the engine."""
    start = time.perf_counter()
    yield
    seconds = time.perf_counter() - start
    for profiler in _owners_of_handlers(engine):
        if isinstance(profiler, HandlersTimeProfiler) and event in profiler.event_handlers_times:
            profiler.event_handlers_times[event].setdefault(_ROW, []).append(seconds)
        elif isinstance(profiler, BasicTimeProfiler) and event in profiler.event_handlers_times:
            times = profiler.event_handlers_times[event]
            count = 1 if event in (Events.STARTED, Events.COMPLETED) else engine.state.get_event_attrib_value(event)
            times[count - 1 : count] += seconds


def _owners_of_handlers(engine: Engine) -> list[object]:
    """Return the objects whose methods handle ``STARTED``, each once."""
    entries = _ignite.handlers.get(engine)[Events.STARTED]
    owners = [getattr(inspect.unwrap(handler, stop=inspect.ismethod), "__self__", None) for handler, _, _ in entries]
    return list({id(owner): owner for owner in owners}.values())
