"""Signal handlers that stay in the process that has set them. A fork must still end when it is terminated."""

import contextlib
import os
import signal
import threading
from collections.abc import Callable, Iterator
from types import FrameType

SignalHandler = Callable[[int, FrameType | None], object]
_originals: dict[int, SignalHandler | int] = {}  # for each signal that is handled here, the handler for a fork
_forking = threading.local()


def set_handler(number: int, handler: SignalHandler) -> SignalHandler | int:
    """Handle a signal in this process, and return the earlier handler."""
    earlier = signal.getsignal(number)
    if earlier is None:  # The earlier handler was set outside Python, and cannot be put back.
        earlier = signal.SIG_DFL
    _originals.setdefault(number, earlier)
    signal.signal(number, handler)
    return earlier


@contextlib.contextmanager
def handled(number: int, handler: SignalHandler) -> Iterator[None]:
    """Handle a signal in this process until the block ends."""
    is_outermost = number not in _originals
    earlier = set_handler(number, handler)
    try:
        yield
    finally:
        signal.signal(number, earlier)
        if is_outermost:
            _originals.pop(number, None)


def _hold_signals() -> None:
    """Hold the signals back during a fork. Python drops any that reach a handler before the fork has begun to run."""
    _forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, _originals)


def _release_signals() -> None:
    signal.pthread_sigmask(signal.SIG_SETMASK, _forking.mask)


def _reset_in_fork() -> None:
    while _originals:
        number, original = _originals.popitem()
        signal.signal(number, original)
    _release_signals()


os.register_at_fork(before=_hold_signals, after_in_parent=_release_signals, after_in_child=_reset_in_fork)
