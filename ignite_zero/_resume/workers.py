"""A loader's worker processes while a run watches for signals.

Launchers and schedulers signal a rank together with its workers, but an open accumulation window or a validation still
needs their batches. So workers ignore the signals for as long as the rank watches for them. They use a handler:
a blocked or ignored signal would stay so in the programs that a dataset starts, which could then not be terminated.

A worker can die all the same, as when the signal comes while it starts. ``batches.py`` then starts its loader again.
"""

import contextlib
import ctypes
import functools
import multiprocessing
import os
import signal
import threading
import weakref
from collections.abc import Callable, Iterator
from multiprocessing.process import BaseProcess
from types import FrameType

from torch.utils.data import DataLoader

from ignite_zero import _torch
from ignite_zero._resume.signal_handlers import Handler, set_handler

_guards: list["WorkerGuard"] = []  # those of the runs in progress
_protected: weakref.WeakSet[object] = weakref.WeakSet()  # the loaders' iterators whose workers ignore the signals
os.register_at_fork(after_in_child=_guards.clear)


class WorkerGuard:
    """Keeps the death of a worker by one of the signals from raising in the rank, during one run.

    Attributes:
        signalled: whether this rank or one of its workers has had one of the signals.
    """

    def __init__(self, signals: set[signal.Signals]) -> None:
        self.signals = signals
        self.signalled = False
        self._torch_handler: Handler | None = None

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        """Surround the run."""
        watching = _watching_runs(os.getpid())
        watching.value += 1
        _guards.append(self)
        self.intercept_deaths()
        try:
            yield
        finally:
            watching.value -= 1
            _guards.remove(self)
            if self._torch_handler and signal.getsignal(signal.SIGCHLD) == self._on_child_exit:
                signal.signal(signal.SIGCHLD, self._torch_handler)

    def intercept_deaths(self) -> None:
        """Wrap the handler with which torch raises when a worker dies. torch sets it as the first worker starts."""
        handler = signal.getsignal(signal.SIGCHLD)
        if callable(handler) and self._torch_handler is None and threading.current_thread() is threading.main_thread():
            self._torch_handler = handler
            signal.signal(signal.SIGCHLD, self._on_child_exit)

    def _on_child_exit(self, number: int, frame: FrameType | None) -> None:
        assert self._torch_handler is not None
        try:
            self._torch_handler(number, frame)
        except RuntimeError as error:
            # The workers may get the signal before their rank does.
            if any(f"signal: {signal.strsignal(watched)}" in str(error) for watched in self.signals):
                self.signalled = True
            if not self.signalled:
                raise
            if "DataLoader worker" in str(error):  # torch reports one loader at a call, and each loader once.
                self._on_child_exit(number, frame)


def may_have_died() -> bool:
    """Return whether a watched signal has come, which may have killed workers."""
    return any(guard.signalled for guard in _guards)


def are_unprotected(loader: object) -> bool:
    """Return whether a run watches for signals, which would kill the loader's persistent workers."""
    return bool(_guards) and _torch.kept_iterator(loader) not in _protected


@contextlib.contextmanager
def protecting(loader: DataLoader) -> Iterator[None]:
    """Have the workers that ``loader`` starts in this block ignore the watched signals."""
    if not _guards:
        yield
        return
    signals = set().union(*(guard.signals for guard in _guards))
    earlier_children = set(multiprocessing.active_children())
    earlier_iterator = _torch.kept_iterator(loader)
    try:
        with calling_in_workers(loader, functools.partial(_ignore_signals, signals, _watching_runs(os.getpid()))):
            yield
    finally:
        _guards[-1].intercept_deaths()
    for worker in set(multiprocessing.active_children()) - earlier_children:
        # torch terminates a worker that does not end when it is asked to, and this one would ignore that.
        vars(worker)["terminate"] = functools.partial(_kill, weakref.ref(worker))
    if _torch.kept_iterator(loader) is not earlier_iterator:
        _protected.add(_torch.kept_iterator(loader))


@contextlib.contextmanager
def calling_in_workers(loader: DataLoader, function: Callable[[], None]) -> Iterator[None]:
    """Have each worker process that ``loader`` starts in this block call ``function`` before its ``worker_init_fn``."""
    original = loader.worker_init_fn
    loader.worker_init_fn = functools.partial(_start_worker, function, os.getpid(), original)
    try:
        yield
    finally:
        loader.worker_init_fn = original


def _start_worker(function: Callable[[], None], rank: int, original: Callable[[int], None] | None, index: int) -> None:
    if os.getpid() != rank:  # MONAI's workers can be threads.
        function()
    if original:
        original(index)


@functools.cache
def _watching_runs(process: int) -> ctypes.c_int:
    """Return the number of runs in which a process watches for signals, in memory that its workers can read."""
    return multiprocessing.RawValue(ctypes.c_int, 0)


def _kill(reference: weakref.ref[BaseProcess]) -> None:
    if worker := reference():
        worker.kill()


def _ignore_signals(signals: set[signal.Signals], watching: ctypes.c_int) -> None:
    """Run in a worker. Once the run has ended, a signal ends the worker, which is how the rank's exit stops it."""

    def end_unless_watching(*_: object) -> None:
        if not watching.value:
            os._exit(0)

    def listen() -> None:
        """Stand in for the handler, which Python does not call while the worker is stuck in native code."""
        while True:
            if os.read(reader, 1)[0] in signals:
                end_unless_watching()

    reader, writer = os.pipe()
    os.set_blocking(writer, False)
    signal.set_wakeup_fd(writer)
    for number in signals:
        set_handler(number, end_unless_watching)
    threading.Thread(target=listen, daemon=True).start()
