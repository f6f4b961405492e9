"""``Checkpoint``: the public handler that saves, resumes and loads."""

import functools
import os
import weakref
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import ignite.distributed as idist
from ignite.engine import Engine, Events, EventsList
from ignite.handlers.checkpoint import BaseSaveHandler, CheckpointEvents, DiskSaver

from ignite_zero import _ignite, _tree
from ignite_zero._checkpoint.capture import Baseline
from ignite_zero._checkpoint.held import with_held_objects
from ignite_zero._checkpoint.objects import group_for, sharded_models_in
from ignite_zero._checkpoint.verified import LOADING
from ignite_zero._engine.extension import add_first, extend, extension_of
from ignite_zero._handlers.checkpoint import saving_rank
from ignite_zero._handlers.checkpoint.delay import SaveDelay
from ignite_zero._handlers.checkpoint.history import History
from ignite_zero._handlers.checkpoint.save import Save
from ignite_zero._handlers.checkpoint.sharded_saver import ShardedSaver, shard_writer_of
from ignite_zero._handlers.checkpoint.whole_writer import WholeWriter
from ignite_zero._handlers.checkpoint.writers import CheckpointWriter
from ignite_zero._resume.load import continues_a_run, load_given, load_newest, log_resume, restore_run
from ignite_zero._resume.plain_gradients import watch_steps
from ignite_zero._resume.position import tracker_of
from ignite_zero._resume.preemption import Signals, SignalWatch, checked_signals, watch_of
from ignite_zero._storage import storage_at
from ignite_zero._storage.url import Location, Url, location
from ignite_zero._tree import StateDict

_RUN_ENDS = (Events.TERMINATE, Events.COMPLETED)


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
            location(save_handler.dirname)  # This raises for a URL, of which DiskSaver has made a local path.
        super().__init__(
            to_save,
            save_handler,
            filename_prefix=filename_prefix,
            score_function=score_function,
            score_name=score_name,
            n_saved=n_saved,
            global_step_transform=global_step_transform,
            filename_pattern=filename_pattern,
            include_self=include_self,
            greater_or_equal=greater_or_equal,
            save_on_rank=rank,
        )
        self._history = History(self)
        self._history.retention().matcher()  # A bad pattern should fail now, not at the first save.
        self._delay = SaveDelay(self)
        self._baseline = Baseline(to_save, trainable_only)
        self._gets_objects_later = not to_save  # as a ModelCheckpoint does
        self._signal_watch: SignalWatch | None = None
        self._moment_of_last_save: tuple[int, Events | None] | None = None
        self._engines_that_wait: weakref.WeakSet[Engine] = weakref.WeakSet()  # for an asynchronous save, at their end
        follow_run(to_save)

    @property
    def _writer(self) -> CheckpointWriter:
        shard_writer = shard_writer_of(self.save_handler)
        if shard_writer:
            return shard_writer
        has_earlier_scores = bool(self.score_function and (_ignite.saved.get(self) or continues_a_run(self.to_save)))
        return WholeWriter(self.save_handler, keeps_better=has_earlier_scores)

    @property
    def last_checkpoint(self) -> str | Path | None:
        """The path of the newest checkpoint, or with a score of the best."""
        name = self._history.last_name
        folder = self._writer.folder
        return folder / name if name and folder else super().last_checkpoint

    @property
    def interrupted(self) -> bool:
        """Whether the trainer's last run was ended by a signal that ``attach`` was given."""
        return bool(self._signal_watch and self._signal_watch.interrupted)

    # Saving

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
        _register_events(trainer)
        extend(trainer)
        self._delay.goes_last_on.add(trainer)
        if signals:
            # A save for a signal must be named and ranked as the regular saves are, by the count of their event.
            regular_event = event[0] if isinstance(event, EventsList) else event
            self._signal_watch = watch_of(trainer)
            self._signal_watch.add(signals, self.to_save, functools.partial(self._save_for_signal, regular_event))

    def __call__(self, engine: Engine, *args: Any, **kwargs: Any) -> None:
        _register_events(engine)
        self._delay.request(engine, self._save)

    def reset(self) -> None:
        """Forget the kept checkpoints, so that a new run neither competes with them nor deletes them."""
        super().reset()
        self._history.start_new_run()

    def _save_for_signal(self, event: _ignite.Event, trainer: Engine) -> None:
        if self._moment_of_last_save != _moment_of(trainer):
            self._save(trainer, event, always=True)
        self._writer.wait()

    def _save(self, engine: Engine, event: _ignite.Event, always: bool = False) -> None:
        """Save now, unless the score is too low. With ``always``, the state need not outrank the kept ones."""
        self._delay.cancel()
        self.to_save = with_held_objects(self.to_save)
        follow_run(self.to_save)
        group = group_for(self.to_save)
        if isinstance(self.save_handler, DiskSaver) and group.size > 1:
            _ignite.set_up_distributed()  # The saver would do so on the saving rank alone, and wait for the others.
        self._writer.finish_pending()
        self._history.prepare_to_save(self._writer.folder, group)
        save = Save(self, self._history, self._writer, group)
        if not save.decide(engine, event, always):
            return
        if self._gets_objects_later:
            self._baseline.note_nonfinite(self.to_save)
        if not save.capture(self._baseline, in_window=self._delay.in_window):
            return
        save.write()
        # A signal at this moment needs no second save, unless later handlers of the event may still change the state.
        self._moment_of_last_save = None if extension_of(engine).in_handlers else _moment_of(engine)
        self._wait_at_end_of_run(engine)
        engine.fire_event(CheckpointEvents.SAVED_CHECKPOINT)

    def _wait_at_end_of_run(self, engine: Engine) -> None:
        """Wait for an asynchronous save before the handlers of the run's end start, and again when they are done."""
        writer = self._writer
        if not writer.asynchronous:
            return
        if engine not in self._engines_that_wait:
            self._engines_that_wait.add(engine)
            for event in _RUN_ENDS:
                add_first(engine, event, lambda _: writer.wait())
                engine.add_event_handler(event, writer.wait)
        if engine.last_event_name in _RUN_ENDS:
            writer.wait()

    # Loading

    def resume(self) -> Location | None:
        """Load the newest whole checkpoint and return its path, or ``None``. Call it on every rank, before ``run``.

        Beyond the objects it restores each rank's random state, the position in the epoch, and which files this handler
        keeps. A damaged checkpoint is passed over with a warning.
        """
        if not self.to_save:
            raise ValueError(
                "resume has no objects to load into. Build a Checkpoint with to_save, or call load_objects."
            )
        self.to_save = with_held_objects(self.to_save)
        folder = self._writer.folder
        if folder is None:
            raise TypeError(
                "resume looks in the folder of a DiskSaver or ShardedSaver, and the save handler is a "
                f"{type(self.save_handler).__name__}. Fetch the checkpoint yourself and call load_objects."
            )
        self._writer.wait()
        self._history.retention().check_findable()
        group = group_for(self.to_save)
        saving = saving_rank.agree_on_index(group, self.save_on_rank)
        is_saving_rank = group.rank == saving
        self._history.choose_tag(folder, group)
        resumed = load_newest(self.to_save, folder, self._history.retention().newest_first, group, saving)
        if resumed is None:
            return None
        self._delay.cancel()
        group.run_local(LOADING, lambda: self._history.take_over(resumed, folder, is_saving_rank))
        for other in _tree.find(self.to_save, Checkpoint).values():
            if other.score_function and other.to_save:
                other._history.read_kept_scores(other._writer.folder, group)
        path = folder / resumed.name
        restore_run(self.to_save, resumed.opened.extras, str(path), group)
        log_resume(self.to_save, path, is_saving_rank)
        return path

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
        load_given(with_held_objects(to_load), checkpoint, kwargs)

    def reload_objects(
        self, to_load: StateDict, load_kwargs: StateDict | None = None, **filename_components: Any
    ) -> None:
        """Call ``load_objects`` with the checkpoint that has the given ``global_step``, ``score`` and ``name``."""
        folder = self._writer.folder
        if folder is None:
            raise AttributeError(
                "Checkpoint's `save_handler` should be of type `DiskSaver` or `ShardedSaver`, and is "
                f"a {type(self.save_handler).__name__}. Fetch the checkpoint yourself and call load_objects."
            )
        if sharded_models_in(to_load):
            self._history.choose_tag(folder, group_for(to_load))
        self._writer.wait()
        path = folder / self._history.retention().filename(filename_components)
        self.load_objects(to_load, path, **(load_kwargs or {}))


def follow_run(objects: StateDict) -> None:
    """Follow from now on what a checkpoint of ``objects`` must say: the engines' positions, and who has stepped."""
    for engine in _tree.find(objects, Engine).values():
        tracker_of(engine)
    watch_steps(objects)


def _saver_at(folder: Location, rank: int) -> BaseSaveHandler:
    """Return the save handler for a folder that was given in its place. ``rank`` is the saving rank."""
    if isinstance(folder, Url):
        return ShardedSaver(folder)
    _ignite.set_up_distributed()
    if idist.get_rank() == rank:  # DiskSaver fails if another group or job makes the folder at the same moment.
        storage_at(folder).make_folder()
    return DiskSaver(folder, require_empty=False, save_on_rank=rank)


def _register_events(engine: Engine) -> None:
    """Let the engine fire ``SAVED_CHECKPOINT``."""
    missing = [event for event in CheckpointEvents if not engine.has_registered_events(event)]
    if missing:
        engine.register_events(*missing)


def _moment_of(engine: Engine) -> tuple[int, Events | None]:
    return engine.state.iteration, extension_of(engine).event
