"""Signal handlers that stay in the process that has set them. A fork must still end when it is terminated."""

import contextlib
import os
import signal
import threading
from collections.abc import Callable, Iterator
from types import FrameType

Handler = Callable[[int, FrameType | None], object]
_originals: dict[int, Handler | int] = {}  # for each signal that is handled here, what a fork gets
_forking = threading.local()


def set_handler(number: int, handler: Handler) -> Handler | int:
    """Handle a signal in this process, and return the earlier handler."""
    earlier = signal.getsignal(number)
    if earlier is None:  # It was set outside Python.
        earlier = signal.SIG_DFL
    _originals.setdefault(number, earlier)
    signal.signal(number, handler)
    return earlier


@contextlib.contextmanager
def handled(number: int, handler: Handler) -> Iterator[None]:
    """Handle a signal in this process until the block ends."""
    outermost = number not in _originals
    earlier = set_handler(number, handler)
    try:
        yield
    finally:
        signal.signal(number, earlier)
        if outermost:
            _originals.pop(number, None)


def _hold_signals() -> None:
    """Hold the signals back during a fork. Python drops any that reach a handler before the fork has begun to run."""
    _forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, _originals)


def _release_signals() -> None:
    signal.pthread_sigmask(signal.SIG_SETMASK, _forking.mask)


def _reset_in_fork() -> None:
    while _originals:
        signal.signal(*_originals.popitem())
    _release_signals()


os.register_at_fork(before=_hold_signals, after_in_parent=_release_signals, after_in_child=_reset_in_fork)
