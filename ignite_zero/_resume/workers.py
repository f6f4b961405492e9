"""The worker processes of loaders and of process pools, while a run watches for signals.

Launchers and schedulers signal a rank together with its workers, but an open accumulation window or a validation still
needs what the workers make. So workers ignore the signals for as long as the rank watches for them. They do so with a
handler: a blocked or ignored signal would stay so in the programs that a dataset starts, which could then not be ended.

A loader's worker can die all the same, as when the signal comes while it starts. ``batches.py`` then starts the loader
again. A pool's workers are protected only if they start during the run.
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
from typing import Any

from torch.utils.data import DataLoader

from ignite_zero import _torch
from ignite_zero._resume.signal_handlers import SignalHandler, set_handler

_guards: list["WorkerGuard"] = []  # those of the runs in progress
_protected: weakref.WeakSet[object] = weakref.WeakSet()  # the loaders' iterators whose workers ignore the signals
# The modules whose functions the workers of multiprocessing.Pool and of ProcessPoolExecutor run.
_POOL_MODULES = ("multiprocessing.pool", "concurrent.futures.process")
os.register_at_fork(after_in_child=_guards.clear)


class WorkerGuard:
    """Keeps the death of a worker by one of the signals from raising in the rank, during one run.

    Attributes:
        signalled: whether this rank or one of its workers has had one of the signals.
    """

    def __init__(self, signals: set[signal.Signals]) -> None:
        self.signals = signals
        self.signalled = False
        self._torch_handler: SignalHandler | None = None

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        """Surround the run."""
        watching = _watching_runs(os.getpid())
        watching.value += 1
        _guards.append(self)
        self.intercept_deaths()
        try:
            with _protecting_pools():
                yield
        finally:
            watching.value -= 1
            _guards.remove(self)
            if self._torch_handler and signal.getsignal(signal.SIGCHLD) == self._on_child_exit:
                signal.signal(signal.SIGCHLD, self._torch_handler)

    def intercept_deaths(self) -> None:
        """Wrap the handler with which torch raises when a worker dies. torch sets it as the first worker starts."""
        handler = signal.getsignal(signal.SIGCHLD)
        can_set_handler = threading.current_thread() is threading.main_thread()
        if callable(handler) and self._torch_handler is None and can_set_handler:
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
            if "DataLoader worker" in str(error):  # Each call reports one loader, and another may have lost workers.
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
    earlier_children = set(multiprocessing.active_children())
    earlier_iterator = _torch.kept_iterator(loader)
    try:
        with calling_in_workers(loader, _protection()):
            yield
    finally:
        _guards[-1].intercept_deaths()
    for worker in set(multiprocessing.active_children()) - earlier_children:
        _terminate_by_killing(worker)
    iterator = _torch.kept_iterator(loader)
    if iterator is not earlier_iterator:
        _protected.add(iterator)


@contextlib.contextmanager
def _protecting_pools() -> Iterator[None]:
    """Have the workers that any process pool starts in this block ignore the watched signals.

    A pool that loses a worker raises, or waits for ever, and the run would end without its save.
    """
    original_start = BaseProcess.start

    @functools.wraps(original_start)
    def start(process: BaseProcess) -> None:
        target: Any = vars(process).get("_target")
        if not (_guards and getattr(target, "__module__", None) in _POOL_MODULES):
            original_start(process)
            return
        vars(process)["_target"] = functools.partial(_run_protected, _protection(), target)
        original_start(process)
        _terminate_by_killing(process)

    BaseProcess.start = start  # type: ignore[method-assign, assignment]
    try:
        yield
    finally:
        BaseProcess.start = original_start  # type: ignore[method-assign]


def _run_protected(protect: Callable[[], None], target: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    protect()
    target(*args, **kwargs)


def _protection() -> Callable[[], None]:
    """Return a function for a new worker to call, which has it ignore the signals of all runs in progress."""
    signals = {number for guard in _guards for number in guard.signals}
    return functools.partial(_ignore_signals, signals, _watching_runs(os.getpid()))


def _terminate_by_killing(worker: BaseProcess) -> None:
    """Have ``worker.terminate()`` kill. Loaders and pools end their workers with it, and these may ignore SIGTERM."""
    vars(worker)["terminate"] = functools.partial(_kill, weakref.ref(worker))


@contextlib.contextmanager
def calling_in_workers(loader: DataLoader, function: Callable[[], None]) -> Iterator[None]:
    """Have each worker process that ``loader`` starts in this block call ``function`` before its ``worker_init_fn``."""
    original = loader.worker_init_fn
    loader.worker_init_fn = functools.partial(_start_worker, function, os.getpid(), original)
    try:
        yield
    finally:
        loader.worker_init_fn = original


def _start_worker(
    function: Callable[[], None], rank_pid: int, worker_init_fn: Callable[[int], None] | None, worker_id: int
) -> None:
    if os.getpid() != rank_pid:  # MONAI's workers can be threads.
        function()
    if worker_init_fn:
        worker_init_fn(worker_id)


@functools.cache
def _watching_runs(pid: int) -> ctypes.c_int:
    """Return the number of runs in which a process watches for signals, in memory that its workers can read."""
    return multiprocessing.RawValue(ctypes.c_int, 0)


def _kill(reference: weakref.ref[BaseProcess]) -> None:
    worker = reference()
    if worker:
        worker.kill()


def _ignore_signals(signals: set[signal.Signals], watching: ctypes.c_int) -> None:
    """Have the worker in which this runs ignore the signals while its rank is ``watching`` for them.

    After the run a signal ends the worker again, because that is how the rank's exit stops it.
    """

    def end_unless_watching(*_: object) -> None:
        if not watching.value:
            os._exit(0)

    def listen() -> None:
        """Stand in for the handler, which Python does not call while the worker is stuck in native code."""
        while True:
            (number,) = os.read(reader, 1)
            if number in signals:
                end_unless_watching()

    reader, writer = os.pipe()
    os.set_blocking(writer, False)
    signal.set_wakeup_fd(writer)
    for number in signals:
        set_handler(number, end_unless_watching)
    threading.Thread(target=listen, daemon=True).start()
