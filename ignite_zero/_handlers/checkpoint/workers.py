"""A loader's worker processes while a run watches for signals. The open window still needs batches from them.

Launchers and schedulers signal a rank together with its workers. So workers ignore the signals unless the rank itself
sends them. If one of the trainer's dies of a signal all the same, its loader is started again at the same batch.
"""

import contextlib
import functools
import os
import signal
import threading
from collections.abc import Callable, Iterator
from types import FrameType
from typing import TypeVar

from torch.utils.data import DataLoader

from ignite_zero._handlers.checkpoint.pipeline import Pipeline
from ignite_zero._ignite import Data

T = TypeVar("T")


class WorkerGuard:
    """Protects the workers that start in one run.

    Attributes:
        signalled: whether this rank or one of its workers has had one of the signals.
    """

    def __init__(self, signals: set[signal.Signals]) -> None:
        self.signals, self.signalled = signals, False
        self._torch_handler: Callable[[int, FrameType | None], object] | None = None

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        """Surrounds the run. Any loader may be at work when the signal comes, such as that of a validation."""
        original = DataLoader.__iter__

        def start(loader: DataLoader[T]) -> Iterator[T]:
            with self.starting(loader) if loader.num_workers else contextlib.nullcontext():
                return original(loader)

        DataLoader.__iter__ = start  # type: ignore[assignment, method-assign]
        try:
            yield
        finally:
            DataLoader.__iter__ = original  # type: ignore[method-assign]
            if self._torch_handler and signal.getsignal(signal.SIGCHLD) == self._on_child_exit:
                signal.signal(signal.SIGCHLD, self._torch_handler)

    @contextlib.contextmanager
    def starting(self, data: Data | None) -> Iterator[None]:
        """Surrounds ``iter(data)``."""
        loaders = [each for each in Pipeline(data) if isinstance(each, DataLoader) and each.num_workers]
        loaders = [each for each in loaders if getattr(each.worker_init_fn, "func", None) is not _start_worker]
        originals = [each.worker_init_fn for each in loaders]
        for loader, original in zip(loaders, originals):
            loader.worker_init_fn = functools.partial(_start_worker, self.signals, os.getpid(), original)
        try:
            yield
        finally:
            for loader, original in zip(loaders, originals):
                loader.worker_init_fn = original
            self._intercept_deaths()

    def _intercept_deaths(self) -> None:
        """torch raises at any line of the rank when a worker dies. It sets that up as the first worker starts."""
        handler = signal.getsignal(signal.SIGCHLD) if hasattr(signal, "SIGCHLD") else None
        if callable(handler) and self._torch_handler is None and threading.current_thread() is threading.main_thread():
            self._torch_handler = handler
            signal.signal(signal.SIGCHLD, self._on_child_exit)

    def _on_child_exit(self, number: int, frame: FrameType | None) -> None:
        assert self._torch_handler is not None
        try:
            self._torch_handler(number, frame)
        except RuntimeError as error:  # The workers may get the signal before their rank does.
            self.signalled |= any(f"signal: {signal.strsignal(each)}" in str(error) for each in self.signals)
            if not self.signalled:
                raise


def _start_worker(signals: set[signal.Signals], rank: int, original: Callable[[int], None] | None, index: int) -> None:
    def wait_for_rank() -> None:
        while (received := signal.sigwaitinfo(signals)).si_pid != rank or received.si_signo != signal.SIGTERM:
            pass
        os._exit(0)  # This is how torch and multiprocessing stop a worker that does not end by itself.

    if hasattr(signal, "sigwaitinfo"):
        signal.pthread_sigmask(signal.SIG_BLOCK, signals)
        threading.Thread(target=wait_for_rank, daemon=True).start()
    if original:
        original(index)
