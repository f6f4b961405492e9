"""The handler that decides, on all ranks at once, whether to save, what to call it and what to delete."""

import contextlib
import functools
import os
import time
import warnings
import weakref
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import ignite.distributed as idist
from ignite.engine import Engine, Events, EventsList
from ignite.handlers.checkpoint import BaseSaveHandler, CheckpointEvents, DiskSaver

from ignite_zero import _ignite, _tree
from ignite_zero._checkpoint import finite, own_state, verified
from ignite_zero._checkpoint.capture import SAVING, Baseline, Capture, warn_if_not_loadable
from ignite_zero._checkpoint.formats import common
from ignite_zero._checkpoint.held import with_held_objects
from ignite_zero._checkpoint.objects import group_for, pools_of, sharded_models_in
from ignite_zero._checkpoint.restore import CHECKPOINTER
from ignite_zero._checkpoint.verified import LOADING
from ignite_zero._comm.group import RankGroup
from ignite_zero._engine.extension import add_first, extension_of, follow_events
from ignite_zero._handlers.checkpoint import groups, saving_rank
from ignite_zero._handlers.checkpoint.delay import SaveDelay
from ignite_zero._handlers.checkpoint.last_good import LastGood
from ignite_zero._handlers.checkpoint.retention import Plan, Retention
from ignite_zero._handlers.checkpoint.savers import WholeSaver, delete_old
from ignite_zero._handlers.checkpoint.sharded_saver import ShardedSaver
from ignite_zero._optim.optimizer import ZeroOptimizer
from ignite_zero._resume.load import continues_a_run, load, load_newest, log_resume, restore_run
from ignite_zero._resume.position import tracker_of
from ignite_zero._resume.preemption import Signals, SignalWatch, checked_signals
from ignite_zero._storage import storage_at
from ignite_zero._storage.url import Location, Url, location
from ignite_zero._tree import StateDict

_RUN_ENDS = (Events.TERMINATE, Events.COMPLETED)


class _Report(NamedTuple):
    """What a rank tells the others before a save."""

    nonfinite: list[finite.Finding]
    has_unused_gradients: bool
    state: common.RankState
    digests: own_state.Digests


class Checkpoint(_ignite.HookedCheckpoint):
    """Ignite's ``Checkpoint`` for sharded state. Attach it on every rank.

    It saves this library's models and optimizers, FSDP2's, torch's ``ZeroRedundancyOptimizer`` and anything else with
    a ``state_dict``. An old checkpoint is deleted only once the new one is on the disk, and state that holds NaN is
    not saved. Under ``ZeroUpdate`` a save waits for the end of the accumulation window.

    Args:
        to_save: the objects, by name. With the trainer among them, ``resume`` also restores its position in the data.
        save_handler: a ``ShardedSaver``; or a ``DiskSaver``, a folder or any other of Ignite's save handlers, which
            gets the whole state on the saving rank and is not called on the others.
        save_on_rank: the rank whose score counts, and which writes what is not sharded. By default the save
            handler's, or else the first.
        trainable_only: leave out the frozen weights, and keep a digest of them. Loading onto another base raises. A
            frozen weight that changes after the handler is built is saved, so load the base first.

    The other arguments are Ignite's.

    Examples:
        .. code-block:: python

            to_save = {"model": model, "optimizer": optimizer, "trainer": trainer}
            checkpoint = Checkpoint(to_save, DiskSaver("runs/a", require_empty=False))
            checkpoint.attach(trainer, Events.EPOCH_COMPLETED, on_signal=signal.SIGTERM)
            checkpoint.resume()
            trainer.run(loader, max_epochs=3)
    """

    def __init__(
        self,
        to_save: StateDict,
        save_handler: str | Path | _ignite.Handler | BaseSaveHandler,
        filename_prefix: str = "",
        score_function: Callable[[Engine], int | float] | None = None,
        score_name: str | None = None,
        n_saved: int | None = 1,
        global_step_transform: _ignite.Handler | None = None,
        filename_pattern: str | None = None,
        include_self: bool = False,
        greater_or_equal: bool = False,
        save_on_rank: int | None = None,
        trainable_only: bool = False,
    ) -> None:
        if not isinstance(trainable_only, bool):
            raise ValueError(f"trainable_only={trainable_only!r} is not allowed. Give True or False.")
        to_save = with_held_objects(to_save)
        rank = saving_rank.choose(to_save, save_handler, save_on_rank)
        if isinstance(save_handler, str | Path):  # Ignite would insist on an empty folder, where nothing can resume.
            save_handler = _saver_at(location(save_handler), rank)
        elif type(save_handler) is DiskSaver:
            location(save_handler.dirname)  # This refuses a URL, of which DiskSaver makes a local path.
        scoring = (score_function, score_name, n_saved, global_step_transform)
        super().__init__(
            to_save, save_handler, filename_prefix, *scoring, filename_pattern, include_self, greater_or_equal, rank
        )
        self._tag: str | None = None  # in front of its names; ``None`` until it is known whether it needs one
        self._last_good = LastGood()
        self._retention.matcher()  # A bad pattern should fail now, not at the first save.
        self._serial = 0
        self._swept = False
        self._delay = SaveDelay(self)
        self._failed: list[str] = []
        self._baseline = Baseline(to_save, trainable_only) if to_save else None
        self._signal_watch: SignalWatch | None = None
        self._knows_folder = False  # whether it has saved, was reset, or has read what an earlier run kept
        self._saved_last_at: tuple[int, Events | None] | None = None
        self._watched: weakref.WeakSet[Engine] = weakref.WeakSet()
        for engine in _tree.find(to_save, Engine).values():
            tracker_of(engine)

    @property
    def _retention(self) -> Retention:
        return Retention(self, self._tag or "")

    def _choose_tag(self, group: RankGroup, saving: int) -> None:
        """Find out, once, whether another process group uses this handler's names in its folder."""
        folder = self._saver.dirname
        if self._tag is None and folder is not None and groups.is_partial(group):

            def choose() -> str:
                return groups.choose_tag(self._retention, folder, group) if group.rank == saving else ""

            self._tag = group.run_local("the choice of a checkpoint's name", choose)[saving]

    @property
    def _saver(self) -> ShardedSaver | WholeSaver:
        keeps_better = bool(self.score_function and (_ignite.saved.get(self) or continues_a_run(self.to_save)))
        return (
            self.save_handler
            if isinstance(self.save_handler, ShardedSaver)
            else WholeSaver(self.save_handler, keeps_better)
        )

    @property
    def last_checkpoint(self) -> str | Path | None:
        saved = _ignite.saved.get(self)
        folder = self._saver.dirname
        return folder / saved[-1].filename if saved and folder else super().last_checkpoint

    @property
    def interrupted(self) -> bool:
        """Whether the trainer's last run was ended by a signal that ``attach`` was given."""
        return bool(self._signal_watch and self._signal_watch.interrupted)

    def attach(
        self,
        trainer: Engine,
        event: _ignite.Event | EventsList = Events.EPOCH_COMPLETED,
        on_signal: Signals | None = None,
    ) -> None:
        """Save at ``event``, after the event's other handlers. Call it on every rank.

        Args:
            on_signal: a signal or several. When one reaches any rank, all ranks save at the end of the accumulation
                window, and ``run`` returns with ``interrupted`` true. ``COMPLETED`` does not fire. The signal's earlier
                handler is put back when the run ends.
        """
        if not isinstance(trainer, Engine):
            raise TypeError(f"attach needs an ignite.engine.Engine, not {type(trainer).__name__}.")
        if not self.to_save:
            raise ValueError("attach needs a handler that has objects to save. Build a Checkpoint with to_save.")
        if on_signal is not None and self.score_function:
            raise ValueError(
                "on_signal saves whatever the score is, and this handler keeps only the best scores. Give on_signal to "
                "a second Checkpoint, which has no score."
            )
        signals = None if on_signal is None else checked_signals(on_signal)
        trainer.add_event_handler(event, self)
        trainer.register_events(*(name for name in CheckpointEvents if not trainer.has_registered_events(name)))
        follow_events(trainer)
        self._delay.goes_last.add(trainer)
        if signals:
            # The name and the rank among the kept ones must be those of the regular saves.
            named_as = event[0] if isinstance(event, EventsList) else event
            self._signal_watch = SignalWatch.of(trainer)
            self._signal_watch.add(signals, self.to_save, functools.partial(self._save_for_signal, named_as))

    def __call__(self, engine: Engine, *args: Any, **kwargs: Any) -> None:
        if not engine.has_registered_events(CheckpointEvents.SAVED_CHECKPOINT):
            engine.register_events(*CheckpointEvents)
        self._delay.request(engine, self._save)

    def reset(self) -> None:
        """Forget the kept checkpoints, so that a new run neither competes with them nor deletes them."""
        super().reset()
        self._last_good = LastGood()
        self._knows_folder = True

    def _save_for_signal(self, event: _ignite.Event, trainer: Engine) -> None:
        if self._saved_last_at != _moment(trainer):
            self._save(trainer, event, always=True)
        self._saver.wait()

    def _save(self, engine: Engine, event: _ignite.Event, always: bool = False) -> None:
        self._delay.cancel()
        self.to_save = with_held_objects(self.to_save)
        group = group_for(self.to_save)
        if isinstance(self.save_handler, DiskSaver) and group.size > 1:
            _ignite.set_up_distributed()  # The saver would do so on the saving rank alone, and wait for the others.
        saving = saving_rank.index_in(group, self.save_on_rank)
        self._saver._join_write()
        self._choose_tag(group, saving)
        if self.score_function and not self._knows_folder and continues_a_run(self.to_save):
            self._resume_scores(group)
        admits = (lambda step, priority: True) if always else self._retention.admits
        ranking = saving_rank.decide(self, engine, event, admits, group, saving)
        if ranking is None:
            return
        baseline = self._baseline = self._baseline or Baseline(self.to_save, trainable_only=False)
        capture = group.run_collective(SAVING, lambda: Capture(self.to_save, group, saving))
        capture.leave_out_frozen(baseline)
        reports = self._reports(capture, baseline)
        findings = [finding for report in reports for finding in report.nonfinite]
        if not self._is_worth_saving(self._retention.plan(*ranking, []).filename, findings, reports):
            return
        saver = self._saver
        is_whole = isinstance(saver, WholeSaver)
        extras = capture.extras([report.state for report in reports]) | groups.extras_of(group)
        extras |= capture.own_states([report.digests for report in reports], collected=is_whole)
        with capture.whole() if is_whole else contextlib.nullcontext(capture.sharded()) as state:
            state = group.run_collective(SAVING, lambda: self._edited(state, capture))
            retention = Retention(self, self._tag or "", group.share(SAVING, list(state))[saving])
            plan = group.share(SAVING, retention.plan(*ranking, self._failed))[saving]
            kept = _ignite.saved.get(self)
            plan = self._last_good.protect(plan, findings, kept[-1].filename if kept else None)
            self._write(saver, retention, plan, capture, state, extras | self._last_good.extras())
        self._saved_last_at = None if extension_of(engine).in_handlers else _moment(engine)
        self._wait_at_run_end(engine)
        engine.fire_event(CheckpointEvents.SAVED_CHECKPOINT)

    def _reports(self, capture: Capture, baseline: Baseline) -> list[_Report]:
        engines = _tree.find(self.to_save, Engine)
        optimizers = _tree.find(self.to_save, ZeroOptimizer).values()

        def report() -> _Report:
            positions = {name: tracker_of(engine).position(engine).to_dict() for name, engine in engines.items()}
            state = capture.rank_state(positions)
            has_unused_gradients = any(optimizer._core.has_unused_gradients() for optimizer in optimizers)
            return _Report(capture.nonfinite(baseline), has_unused_gradients, state, capture.digests())

        return capture.group.share(SAVING, capture.group.run_collective(SAVING, report))

    def _is_worth_saving(self, filename: str, findings: list[finite.Finding], reports: list[_Report]) -> bool:
        """Return whether the save goes ahead, and warn of what is wrong with the state."""
        overwrites = any(item.filename == filename for item in _ignite.saved.get(self))
        if name := self._last_good.refusal(findings, overwrites):
            message = f"{filename} was not saved, because {name} holds NaN or infinity."
            warnings.warn(f"{message} The earlier checkpoints are kept.", stacklevel=2)
            return False
        if self._delay.in_window or any(report.has_unused_gradients for report in reports):
            warnings.warn(
                f"{filename} is saved between a backward and its step, and those gradients are not in it. "
                "Save right after a step. On a running trainer's own events, ZeroUpdate makes a save wait for one.",
                stacklevel=2,
            )
        return True

    def _edited(self, state: StateDict, capture: Capture) -> StateDict:
        """The state as a subclass wants it. Its hook may need every rank, or may need the whole state."""
        if capture.is_saving_rank or isinstance(self._saver, ShardedSaver):
            return self.zero_edit(state)
        with contextlib.suppress(Exception):
            self.zero_edit(state)
        return {}

    def _write(
        self,
        saver: ShardedSaver | WholeSaver,
        retention: Retention,
        plan: Plan,
        capture: Capture,
        state: StateDict,
        extras: common.Extras,
    ) -> None:
        before = _ignite.saved.get(self)

        def undo() -> None:
            _ignite.saved.set(self, before)
            if saver.dirname:  # A save may fail after its commit, so the next one deletes this name too.
                self._failed = [*plan.obsolete, plan.filename]

        if not self._swept and capture.is_saving_rank and saver.dirname:
            with contextlib.suppress(OSError):
                retention.sweep(saver.dirname)
        self._swept = True
        self._knows_folder = True
        self._failed = []
        self._serial = max(self._serial + 1, time.time_ns())
        version = common.VERSION if "own" in extras else common.FIRST_VERSION
        extras |= common.Extras(version=version, serial=self._serial, priority=plan.priority)
        extras |= common.Extras(kept=plan.kept, obsolete=plan.obsolete, scored=bool(self.score_function))
        retention.keep(plan.kept)
        basename = "_".join(map(str, filter(None, (self.filename_prefix, retention.name))))
        metadata = {"basename": basename, "score_name": self.score_name, "priority": plan.priority}
        try:
            checkpoint = capture.group.run_collective(SAVING, lambda: self._pack(state, extras, capture.is_saving_rank))
            saver._save(capture, checkpoint, plan, metadata, undo)
        except BaseException:
            undo()
            raise

    def _pack(self, state: StateDict, extras: common.Extras, check: bool) -> StateDict:
        """The checkpoint as it is written. As in Ignite, a lone object is stored without its key."""
        lone = next(iter(state)) if len(state) == 1 and isinstance(next(iter(state.values())), Mapping) else None
        # A save handler of the user's own gets Ignite's keys and no more, unless a resume depends on the extras.
        own = isinstance(self.save_handler, DiskSaver | ShardedSaver)
        hidden = not (own or "frozen" in extras or _tree.find(self.to_save, Engine))
        checkpoint = common.with_extras(state if lone is None else state[lone], extras | {"lone": lone}, hidden)
        if self.include_self:
            checkpoint[CHECKPOINTER] = self.state_dict()
        if check:
            warn_if_not_loadable(checkpoint)
        return checkpoint

    def _wait_at_run_end(self, engine: Engine) -> None:
        """Wait for an asynchronous save before the handlers of the run's end start, and again when they are done."""
        saver = self._saver
        if saver.asynchronous and engine not in self._watched:
            self._watched.add(engine)
            for event in _RUN_ENDS:
                engine.add_event_handler(event, saver.wait)
                add_first(engine, event, lambda _: saver.wait())
        if saver.asynchronous and engine.last_event_name in _RUN_ENDS:
            saver.wait()

    def resume(self) -> Location | None:
        """Called on every rank before ``run``. Load the newest whole checkpoint and return its path, or ``None``.

        Beyond the objects it restores each rank's random state, the position in the epoch, and which files this handler
        keeps. A damaged checkpoint is passed over with a warning.
        """
        if not self.to_save:
            raise ValueError(
                "resume has no objects to load into. Build a Checkpoint with to_save, or call load_objects."
            )
        self.to_save = with_held_objects(self.to_save)
        folder = self._folder("resume")
        self._retention.check_findable()
        group = group_for(self.to_save)
        saving = saving_rank.index_in(group, self.save_on_rank)
        self._choose_tag(group, saving)
        resumed = load_newest(self.to_save, folder, self._retention.newest_first, group, saving)
        if resumed is None:
            return None
        name, opened, names = resumed
        path = folder / name
        group.run_local(LOADING, lambda: self._resume_files(opened, name, names, group.rank == saving))
        for other in _tree.find(self.to_save, Checkpoint).values():
            if other.score_function and other.to_save:
                other._resume_scores(group)
        restore_run(self.to_save, opened.extras, str(path), group)
        log_resume(self.to_save, path, group.rank == saving)
        return path

    def _resume_scores(self, group: RankGroup) -> None:
        """Read the kept scores from the files: a better model may have been saved since this handler's state was."""
        folder = self._saver.dirname
        saving = saving_rank.index_in(group, self.save_on_rank)
        self._choose_tag(group, saving)
        retention = self._retention
        self._knows_folder = True
        found = group.run_local(LOADING, lambda: retention.last_kept(folder) if folder and group.rank == saving else [])
        if found[saving]:
            retention.keep(found[saving])

    def _resume_files(self, opened: common.OpenCheckpoint, name: str, present: list[str], is_saving_rank: bool) -> None:
        """Take over the files of the run that was cut off, and finish its last commit and deletions."""
        own_state = opened.state.get(CHECKPOINTER, {}) if isinstance(opened.state, Mapping) else {}
        kept = opened.extras.get("kept", own_state.get(_ignite.saved.name, ()))
        self._retention.keep([(priority, filename) for priority, filename in kept if filename in present])
        self._serial = opened.extras.get("serial", 0)
        self._knows_folder = True
        self._last_good.continue_from(opened.extras, present)
        self._delay.cancel()
        if is_saving_rank:
            folder = self._folder("resume")
            older = present[present.index(name) + 1 :]
            with contextlib.suppress(OSError):
                storage_at(folder / name).recover()
            delete_old(folder / obsolete for obsolete in opened.extras.get("obsolete", ()) if obsolete in older)

    def _folder(self, method: str) -> Location:
        """The saver's folder, once no write to it is pending."""
        if (folder := self._saver.dirname) is None:
            raise TypeError(
                f"{method} looks in the folder of a DiskSaver or ShardedSaver, and the save handler is a "
                f"{type(self.save_handler).__name__}. Fetch the checkpoint yourself and call load_objects."
            )
        self._saver.wait()
        return folder

    @staticmethod
    def load_objects(to_load: StateDict, checkpoint: str | StateDict | os.PathLike[str], **kwargs: Any) -> None:
        """Load from a file, a sharded folder or a dict. If any object is sharded, call it on every rank.

        The checksums are verified before anything is changed. ``kwargs``, such as ``strict=False``, go to each
        module's ``load_state_dict``. An engine brings the random state and its position in the data, as in ``resume``.
        For a URL, ``storage_options`` among them goes to its fsspec driver.
        """
        if not isinstance(checkpoint, Mapping | str | os.PathLike):
            raise TypeError(f"checkpoint must be a path or a dictionary, not {type(checkpoint).__name__}.")
        if not isinstance(to_load, Mapping):
            raise TypeError(f"to_load must be a dictionary, such as {{'model': model}}, not {type(to_load).__name__}.")
        _ignite.check_objects(to_load, "load_state_dict")
        to_load = with_held_objects(to_load)
        group = group_for(to_load) if sharded_models_in(to_load) else None
        if isinstance(checkpoint, Mapping):
            source = "The checkpoint"
            opened = common.OpenCheckpoint(*common.split_extras(checkpoint, source), [])
            load(to_load, opened, source, group, kwargs)
        else:
            path = location(checkpoint, kwargs.pop("storage_options", None))
            source = str(path)
            with verified.opening(path, group, pools_of(to_load)) as opened:
                load(to_load, opened, source, group, kwargs)
        if _tree.find(to_load, Engine) and "ranks" in opened.extras:
            restore_run(to_load, opened.extras, source, group)

    def reload_objects(
        self, to_load: StateDict, load_kwargs: StateDict | None = None, **filename_components: Any
    ) -> None:
        """``load_objects`` from the checkpoint with the given ``global_step``, ``score`` and ``name``."""
        if self._saver.dirname is None:
            raise AttributeError(
                "Checkpoint's `save_handler` should be of type `DiskSaver` or `ShardedSaver`, and is "
                f"a {type(self.save_handler).__name__}. Fetch the checkpoint yourself and call load_objects."
            )
        if sharded_models_in(to_load) and groups.is_partial(group := group_for(to_load)):
            self._choose_tag(group, saving_rank.index_in(group, self.save_on_rank))
        path = self._folder("reload_objects") / self._retention.filename(filename_components)
        self.load_objects(to_load, path, **(load_kwargs or {}))


def _saver_at(folder: Location, rank: int) -> BaseSaveHandler:
    if isinstance(folder, Url):
        return ShardedSaver(folder)
    _ignite.set_up_distributed()
    if idist.get_rank() == rank:  # DiskSaver fails if another group or job makes the folder at the same moment.
        storage_at(folder).make_folder()
    return DiskSaver(folder, require_empty=False, save_on_rank=rank)


def _moment(engine: Engine) -> tuple[int, Events | None]:
    return engine.state.iteration, extension_of(engine).event
