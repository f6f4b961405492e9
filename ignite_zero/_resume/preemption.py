"""Saving and stopping on all ranks when a signal reaches any of them.

The signal's handler only raises the group's alarm, which travels with the next rendezvous: that of the optimizer's
step, or ``ZeroJoin``'s vote. All ranks hear it there, so they agree without a meeting of their own.
"""

import contextlib
import multiprocessing
import os
import signal
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from types import FrameType

from ignite.engine import Engine, Events
from torch.optim import Optimizer

from ignite_zero._checkpoint.objects import group_for, sharded_models_in
from ignite_zero._engine.extension import extension_of, follow_events, surround_runs
from ignite_zero._engine.profilers import profiled
from ignite_zero._optim.optimizer import ZeroOptimizer
from ignite_zero._resume.batches import following_all_loaders
from ignite_zero._resume.position import tracker_of
from ignite_zero._resume.signal_handlers import Handler, handled
from ignite_zero._resume.workers import WorkerGuard
from ignite_zero._tree import StateDict, find

Signals = int | Iterable[int]
_LABEL = "the check for a signal"
_ORPHAN_SECONDS = 0.5


def checked_signals(given: Signals) -> set[signal.Signals]:
    allowed = set(signal.Signals) - {getattr(signal, name, None) for name in ("SIGKILL", "SIGSTOP", "SIGCHLD")}
    numbers = list(given) if isinstance(given, Iterable) else [given]
    if not numbers or not all(
        isinstance(number, int) and not isinstance(number, bool) and number in allowed for number in numbers
    ):
        raise ValueError(
            f"on_signal={given!r} is not allowed. Give a signal that a process can catch, such as signal.SIGTERM, or a "
            "list of them. SIGCHLD is torch's."
        )
    return set(map(signal.Signals, numbers))


class SignalWatch:
    """Watches for signals during one trainer's runs, for all the checkpoints that ask for it.

    Attributes:
        interrupted: whether the last run was ended by one.
    """

    def __init__(self, trainer: Engine) -> None:
        self.interrupted = False
        self._signals: set[signal.Signals] = set()
        self._saves: list[Callable[[Engine], None]] = []
        self._objects: dict[str, StateDict] = {}
        self._stepped = False
        self._is_watching = False
        follow_events(trainer).after_vote.append(self._after_event)
        surround_runs(trainer, self._watching)

    @classmethod
    def of(cls, trainer: Engine) -> "SignalWatch":
        owners = (getattr(hook, "__self__", None) for hook in extension_of(trainer).after_vote)
        return next((owner for owner in owners if isinstance(owner, cls)), None) or cls(trainer)

    def add(self, signals: set[signal.Signals], objects: StateDict, save: Callable[[Engine], None]) -> None:
        self._signals |= signals
        self._objects[str(len(self._saves))] = objects
        self._saves.append(save)

    @contextlib.contextmanager
    def _watching(self, trainer: Engine) -> Iterator[None]:
        if threading.current_thread() is not threading.main_thread():
            raise RuntimeError("on_signal needs run() in the main thread, which alone gets signals. Run it there.")
        self._group = group_for(self._objects)
        self._alarm = self._group.coordinator.alarm
        self._guard = WorkerGuard(self._signals)
        self.interrupted = False
        tracker_of(trainer).unpause(trainer)
        with contextlib.ExitStack() as stack:
            self._is_watching = True
            stack.callback(self._leave)
            stack.enter_context(self._guard.active())
            stack.enter_context(following_all_loaders())
            for number in self._signals:
                stack.enter_context(handled(number, self._on_signal))
            if multiprocessing.parent_process() and signal.SIGINT not in self._signals:
                stack.enter_context(handled(signal.SIGINT, self._on_interrupt(signal.getsignal(signal.SIGINT))))
            for optimizer in find(self._objects, Optimizer).values():
                stack.enter_context(optimizer.register_step_post_hook(self._on_step))
            yield

    def _leave(self) -> None:
        self._is_watching = False
        self._alarm.raised = self._alarm.heard = False

    def _on_signal(self, *_: object) -> None:
        self._alarm.raised = True
        self._guard.signalled = True

    def _on_interrupt(self, earlier: Handler | int | None) -> Handler:
        """Return a handler of SIGINT that takes the launcher's death for the watched signal.

        The launcher of ``idist.Parallel`` passes no signal on. It dies, and its ranks then get SIGINT.
        """
        launcher = os.getppid()

        def handler(number: int, frame: FrameType | None) -> None:
            deadline = time.monotonic() + _ORPHAN_SECONDS  # The signal comes as the first of its threads ends.
            while os.getppid() == launcher and time.monotonic() < deadline:
                time.sleep(0.01)
            if os.getppid() != launcher:
                self._on_signal()
            elif earlier != signal.SIG_IGN:
                (earlier if callable(earlier) else signal.default_int_handler)(number, frame)

        return handler

    def _on_step(self, *_: object) -> None:
        self._stepped = True

    def _after_event(self, trainer: Engine, event: Events) -> None:
        if event is Events.ITERATION_STARTED:
            self._stepped = False
        if event not in (Events.ITERATION_COMPLETED, Events.EPOCH_COMPLETED) or not self._is_watching:
            return
        meets = extension_of(trainer).sync or any(model.optimizers for model in sharded_models_in(self._objects))
        if not meets or self._group.size == 1:  # Nothing else would carry the alarm.
            self._group.vote(_LABEL)
        if self._alarm.heard and not self._group.vote(_LABEL, self._in_window(trainer)):
            with profiled(trainer, event):
                for save in self._saves:
                    save(trainer)
            self.interrupted = True
            tracker_of(trainer).pause(trainer, self._objects)
            trainer.terminate(skip_completed=True)

    def _in_window(self, trainer: Engine) -> bool:
        """Return whether this rank has gradients that are still to go into a step."""
        if windows := extension_of(trainer).windows:
            return windows.done > 0
        return not self._stepped and any(map(_has_gradients, find(self._objects, Optimizer).values()))


def _has_gradients(optimizer: Optimizer) -> bool:
    if isinstance(optimizer, ZeroOptimizer):
        return optimizer._core.has_unused_gradients()
    return any(parameter.grad is not None for group in optimizer.param_groups for parameter in group["params"])
