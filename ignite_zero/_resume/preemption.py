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
from ignite_zero._comm.group import RankGroup
from ignite_zero._engine.extension import extend, extension_of
from ignite_zero._engine.profilers import profiled
from ignite_zero._optim.optimizer import ZeroOptimizer
from ignite_zero._resume.batches import following_all_loaders
from ignite_zero._resume.position import tracker_of
from ignite_zero._resume.signal_handlers import SignalHandler, handled
from ignite_zero._resume.workers import WorkerGuard
from ignite_zero._tree import StateDict, find

Signals = int | Iterable[int]
_LABEL = "the check for a signal"
_ALLOWED_SIGNALS = set(signal.Signals) - {signal.SIGKILL, signal.SIGSTOP, signal.SIGCHLD}
_ORPHAN_SECONDS = 0.5  # how long after its SIGINT a rank waits to see whether its launcher has died


def checked_signals(given: Signals) -> set[signal.Signals]:
    """Return the argument ``on_signal`` as a set, or raise."""
    numbers = list(given) if isinstance(given, Iterable) else [given]
    if not numbers or not all(map(_is_allowed_signal, numbers)):
        raise ValueError(
            f"on_signal={given!r} is not allowed. Give a signal that a process can catch, such as signal.SIGTERM, or a "
            "list of them. SIGCHLD is torch's."
        )
    return {signal.Signals(number) for number in numbers}


def _is_allowed_signal(number: object) -> bool:
    return isinstance(number, int) and not isinstance(number, bool) and number in _ALLOWED_SIGNALS


class SignalWatch:
    """Watches for signals during one trainer's runs, for all the checkpoints that ask for it. ``watch_of`` makes it.

    Attributes:
        interrupted: whether the last run was ended by a signal.
    """

    def __init__(self) -> None:
        self.interrupted = False
        self._signals: set[signal.Signals] = set()
        self._saves: list[Callable[[Engine], None]] = []
        self._objects: dict[str, StateDict] = {}  # the ``to_save`` of each checkpoint, under its number
        self._group: RankGroup | None = None  # during a run
        self._has_stepped = False  # whether an optimizer has stepped in this iteration

    def add(self, signals: set[signal.Signals], objects: StateDict, save: Callable[[Engine], None]) -> None:
        """Watch for these signals too, and call ``save``, which saves ``objects``, at any watched signal."""
        self._signals |= signals
        self._objects[str(len(self._saves))] = objects
        self._saves.append(save)

    @contextlib.contextmanager
    def around_run(self, trainer: Engine) -> Iterator[None]:
        """Handle the signals until the trainer's ``run`` ends."""
        if threading.current_thread() is not threading.main_thread():
            raise RuntimeError("on_signal needs run() in the main thread, which alone gets signals. Run it there.")
        group = group_for(self._objects)
        guard = WorkerGuard(self._signals)

        def raise_alarm(*_: object) -> None:
            group.coordinator.alarm.raised = True
            guard.signalled = True

        self.interrupted = False
        tracker_of(trainer).unpause(trainer)
        with contextlib.ExitStack() as stack:
            self._group = group
            stack.callback(self._stop_watching, group)
            stack.enter_context(guard.active())
            stack.enter_context(following_all_loaders())
            for number in self._signals:
                stack.enter_context(handled(number, raise_alarm))
            if multiprocessing.parent_process() and signal.SIGINT not in self._signals:
                stack.enter_context(handled(signal.SIGINT, _noticing_death_of_launcher(raise_alarm)))
            for optimizer in find(self._objects, Optimizer).values():
                stack.enter_context(optimizer.register_step_post_hook(self._on_step))
            yield

    def _stop_watching(self, group: RankGroup) -> None:
        self._group = None
        group.coordinator.alarm.raised = False
        group.coordinator.alarm.heard = False

    def _on_step(self, *_: object) -> None:
        self._has_stepped = True

    def after_event(self, trainer: Engine, event: Events) -> None:
        """Save and end the run if the ranks have heard the alarm, and the run could go on from this event."""
        group = self._group
        if event is Events.ITERATION_STARTED:
            self._has_stepped = False
        if group is None or event not in (Events.ITERATION_COMPLETED, Events.EPOCH_COMPLETED):
            return
        if group.size == 1 or not self._ranks_meet_anyway(trainer):
            group.vote(_LABEL)  # Nothing else would carry the alarm.
        if not group.coordinator.alarm.heard:
            return
        some_rank_is_in_window = group.vote(_LABEL, self._in_window(trainer))
        if not some_rank_is_in_window:
            self._save_and_stop(trainer, event)

    def _ranks_meet_anyway(self, trainer: Engine) -> bool:
        """Return whether the ranks have a rendezvous in each window: a vote, or the step of a ``ZeroOptimizer``."""
        return bool(extension_of(trainer).sync) or any(model.optimizers for model in sharded_models_in(self._objects))

    def _in_window(self, trainer: Engine) -> bool:
        """Return whether this rank has gradients that are still to go into a step."""
        windows = extension_of(trainer).windows
        if windows:
            return windows.is_open
        optimizers = find(self._objects, Optimizer).values()
        return not self._has_stepped and any(map(_has_gradients, optimizers))

    def _save_and_stop(self, trainer: Engine, event: Events) -> None:
        with profiled(trainer, event):
            for save in self._saves:
                save(trainer)
        self.interrupted = True
        tracker_of(trainer).pause(trainer, self._objects)
        trainer.terminate(skip_completed=True)


def watch_of(trainer: Engine) -> SignalWatch:
    """Return the trainer's watch. The first call makes it."""
    extension = extend(trainer)
    if not isinstance(extension.watch, SignalWatch):
        extension.watch = SignalWatch()
    return extension.watch


def _noticing_death_of_launcher(on_death: Callable[[], None]) -> SignalHandler:
    """Return a handler of SIGINT that calls ``on_death`` if the launcher has died, and otherwise the present handler.

    The launcher of ``idist.Parallel`` passes no signal on. It dies, and its ranks then get SIGINT.
    """
    launcher = os.getppid()
    earlier = signal.getsignal(signal.SIGINT)

    def handler(number: int, frame: FrameType | None) -> None:
        deadline = time.monotonic() + _ORPHAN_SECONDS  # The signal comes as the first of the launcher's threads ends.
        while os.getppid() == launcher and time.monotonic() < deadline:
            time.sleep(0.01)
        if os.getppid() != launcher:
            on_death()
        elif callable(earlier):
            earlier(number, frame)
        elif earlier != signal.SIG_IGN:
            signal.default_int_handler(number, frame)

    return handler


def _has_gradients(optimizer: Optimizer) -> bool:
    if isinstance(optimizer, ZeroOptimizer):
        return optimizer._core.has_unused_gradients()
    return any(parameter.grad is not None for group in optimizer.param_groups for parameter in group["params"])
