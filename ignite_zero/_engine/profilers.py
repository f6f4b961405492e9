"""Showing Ignite's time profilers a save that runs after an event's handlers, where they do not look."""

import contextlib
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
    for profiler in _ignite.owners_of_handlers(engine, Events.STARTED):
        if isinstance(profiler, HandlersTimeProfiler) and event in profiler.event_handlers_times:
            profiler.event_handlers_times[event].setdefault(_ROW, []).append(seconds)
        elif isinstance(profiler, BasicTimeProfiler) and event in profiler.event_handlers_times:
            times = profiler.event_handlers_times[event]  # a tensor with an element for each firing of the event
            fires_once = event in (Events.STARTED, Events.COMPLETED)
            firings = 1 if fires_once else engine.state.get_event_attrib_value(event)
            times[firings - 1 : firings] += seconds
