"""The library's background threads, none of which holds up the exit of the process."""

import atexit
import threading
import weakref
from collections.abc import Callable
from concurrent import futures
from typing import TypeVar

T = TypeVar("T")
_started: weakref.WeakSet["PollingThread"] = weakref.WeakSet()


def in_background(call: Callable[[], T]) -> futures.Future[T]:
    """Run a call that may never return in a daemon thread, and return its future."""
    future: futures.Future[T] = futures.Future()

    def run() -> None:
        try:
            future.set_result(call())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


class PollingThread:
    """A daemon thread that looks at something now and then. It is stopped when the interpreter ends.

    Args:
        loop: called in the thread with an event. It must return soon after that event is set.
        seconds_to_stop: how long ``stop`` waits for the loop to return.
    """

    def __init__(self, name: str, loop: Callable[[threading.Event], None], seconds_to_stop: float = 0.1) -> None:
        self._stopped = threading.Event()
        self._seconds_to_stop = seconds_to_stop
        # The target refers to this object, which therefore lives for as long as the thread runs.
        self._thread = threading.Thread(target=self._run, args=(loop,), name=f"ignite_zero {name}", daemon=True)

    def start(self) -> None:
        self._thread.start()
        _started.add(self)

    def stop(self) -> None:
        self._stopped.set()
        if self._thread.is_alive():
            self._thread.join(self._seconds_to_stop)

    def _run(self, loop: Callable[[threading.Event], None]) -> None:
        loop(self._stopped)


@atexit.register
def _stop_all() -> None:
    """Stop the threads: a daemon thread that is inside torch when the interpreter ends can crash the process."""
    for thread in list(_started):
        thread.stop()
