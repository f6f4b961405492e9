"""The handler that decides, on all ranks at once, whether to save, what to call it and what to delete."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import math
import numbers
import os
import re
import time
import warnings
import weakref
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import ignite.handlers
from ignite.engine import Engine, Events
from ignite.handlers import DiskSaver
from ignite.handlers.checkpoint import BaseSaveHandler, CheckpointEvents

from ignite_zero import _tree
from ignite_zero._checkpoint import collect, files, randomness
from ignite_zero._checkpoint.format import VERSION, DamagedCheckpoint, Opened, split_extras, with_extras
from ignite_zero._checkpoint.ranks import Ranks, sharded_models_in
from ignite_zero._checkpoint.restore import CHECKPOINTER
from ignite_zero._comm.missing import by_value
from ignite_zero._handlers import checkpoint_files, checkpoint_load
from ignite_zero._handlers.checkpoint_load import engines_in
from ignite_zero._handlers.checkpoint_window import Window
from ignite_zero._handlers.resume import add_first, tracker_of
from ignite_zero._handlers.sharded_saver import ShardedSaver, delete_old

_LABEL = "the saving of a checkpoint"
_RUN_ENDS = (Events.TERMINATE, Events.COMPLETED)


@dataclasses.dataclass(frozen=True)
class _Plan:
    """The saving rank's decision."""

    filename: str
    priority: float
    kept: list[tuple[float, str]]
    obsolete: list[str]


class Checkpoint(ignite.handlers.Checkpoint):
    """Ignite's ``Checkpoint`` for sharded state. Attach it on every rank.

    It saves this library's models and optimizers, FSDP2's, torch's ``ZeroRedundancyOptimizer`` and anything else with
    a ``state_dict``. An old checkpoint is deleted only once the new one is on the disk, and weights that hold NaN are
    not saved. Under ``ZeroUpdate`` a save waits for the end of the accumulation window.

    Args:
        to_save: the objects, by name. With the trainer among them, ``resume`` also restores its place in the data.
        save_handler: a ``ShardedSaver``; or a ``DiskSaver``, a folder or any other of Ignite's save handlers, which
            gets the whole state on the saving rank and is not called on the others.
        save_on_rank: the rank whose score counts, and which writes what is not sharded. By default the save
            handler's, or else the first.

    The other arguments are Ignite's.

    Examples:
        .. code-block:: python

            to_save = {"model": model, "optimizer": optimizer, "trainer": trainer}
            checkpoint = Checkpoint(to_save, DiskSaver("runs/a", require_empty=False))
            trainer.add_event_handler(Events.EPOCH_COMPLETED, checkpoint)
            checkpoint.resume()
            trainer.run(loader, max_epochs=3)
    """

    def __init__(
        self,
        to_save: Mapping[str, Any],
        save_handler: str | Path | Callable[..., Any] | BaseSaveHandler,
        filename_prefix: str = "",
        score_function: Callable[[Engine], int | float] | None = None,
        score_name: str | None = None,
        n_saved: int | None = 1,
        global_step_transform: Callable[..., Any] | None = None,
        filename_pattern: str | None = None,
        include_self: bool = False,
        greater_or_equal: bool = False,
        save_on_rank: int | None = None,
    ) -> None:
        rank = _saving_rank(to_save, save_handler, save_on_rank)
        if isinstance(save_handler, str | Path):  # Ignite would insist on an empty folder, where nothing can resume.
            save_handler = DiskSaver(save_handler, require_empty=False, save_on_rank=rank)
        scoring = (score_function, score_name, n_saved, global_step_transform)
        super().__init__(
            to_save, save_handler, filename_prefix, *scoring, filename_pattern, include_self, greater_or_equal, rank
        )
        self._matcher()  # A bad pattern should fail now, not at the first save.
        self._serial = 0
        self._swept = False
        self._failed: list[str] = []
        self._window = Window(to_save)
        self._watched: weakref.WeakSet[Engine] = weakref.WeakSet()
        for engine in engines_in(to_save).values():
            tracker_of(engine)

    @property
    def last_checkpoint(self) -> str | Path | None:
        if self._saved and isinstance(self.save_handler, ShardedSaver):
            return self.save_handler.dirname / self._saved[-1].filename
        return super().last_checkpoint

    def __call__(self, engine: Engine, *args: Any, **kwargs: Any) -> None:
        if not engine.has_registered_events(CheckpointEvents.SAVED_CHECKPOINT):
            engine.register_events(*CheckpointEvents)
        if self._window.postpones(engine, self._save, scored=self.score_function is not None):
            return
        self._save(engine, engine.last_event_name)

    def _save(self, engine: Engine, event: Any) -> None:
        self._window.forget()
        ranks = Ranks.of(self.to_save)
        saving = self._agree_on_saving_rank(ranks)
        if isinstance(self.save_handler, ShardedSaver):
            self.save_handler._settle()
        plan = self._agree_on_plan(engine, event, ranks, saving)
        if plan is None:
            return
        if not self._matcher().fullmatch(plan.filename):
            warnings.warn(f"resume will not find {plan.filename}. Make the global step a whole number.", stacklevel=2)
        collection = ranks.group.run_collective(_LABEL, lambda: collect.Collection(self.to_save, ranks))
        reports = ranks.group.share(_LABEL, ranks.group.run_collective(_LABEL, lambda: self._report(collection)))
        if unsound := next((name for name, _, _ in reports if name), None):
            message = f"{plan.filename} was not saved, because {unsound} holds NaN or infinity."
            warnings.warn(f"{message} The earlier checkpoints are kept.", stacklevel=2)
            return
        if self._window.is_open or any(unstepped for _, unstepped, _ in reports):
            warnings.warn(
                f"{plan.filename} is saved between a backward and its step, and those gradients are not in it. "
                "Save right after a step. On a running trainer's own events, ZeroUpdate makes a save wait for one.",
                stacklevel=2,
            )
        extras = self._extras(plan, collection, [own for _, _, own in reports], saving)
        self._write(plan, collection, extras, ranks, saving)
        self._finish_with(engine)
        engine.fire_event(CheckpointEvents.SAVED_CHECKPOINT)

    def _agree_on_saving_rank(self, ranks: Ranks) -> int:
        """Its place among the ranks."""
        group = ranks.group
        chosen = group.share(_LABEL, self.save_on_rank)
        if len(set(chosen)) > 1:
            values = by_value(dict(zip(group.ranks, map(str, chosen))), "with")
            raise ValueError(f"save_on_rank differs between the ranks: {values}. Give them all the same.")
        if self.save_on_rank not in group.ranks:
            raise ValueError(
                f"save_on_rank={self.save_on_rank} is not among the ranks {group.ranks}. Choose one of them."
            )
        return group.ranks.index(self.save_on_rank)

    def _agree_on_plan(self, engine: Engine, event: Any, ranks: Ranks, saving: int) -> _Plan | None:
        def plan() -> _Plan | str | None:
            if ranks.group.rank == saving:
                return self._plan(*self._step_and_score(engine, event))
            with contextlib.suppress(Exception):  # The score may need every rank, or may exist on one only.
                self._step_and_score(engine, event)
            return None

        decision = ranks.group.share(_LABEL, ranks.group.run_collective(_LABEL, plan))[saving]
        if isinstance(decision, str):
            warnings.warn(decision, stacklevel=2)
            return None
        return decision

    def _step_and_score(self, engine: Engine, event: Any) -> tuple[Any, Any]:
        step = self.global_step_transform(engine, event) if self.global_step_transform else None
        if self.score_function is None:
            step = engine.state.iteration if step is None else step
            return step, step
        score = self.score_function(engine)
        if not isinstance(score, numbers.Real):
            raise ValueError(f"Output of score_function should be a number, not {type(score).__name__}.")
        return step, score

    def _plan(self, step: Any, priority: Any) -> _Plan | str | None:
        """A plan, or a warning, or ``None`` if the checkpoints that are kept rank higher."""
        priority = int(priority) if isinstance(priority, numbers.Integral) else float(priority)
        if math.isnan(priority):
            return "No checkpoint was saved, because the score is NaN. The earlier checkpoints are kept."
        if not (self._check_lt_n_saved() or self._compare_fn(priority)):
            return None
        score = f"{priority}" if isinstance(priority, int) else f"{priority:.4f}"
        filename = self._filename(global_step=step, score=score if self.score_function else None)
        kept = [(item.priority, item.filename) for item in self._saved if item.filename != filename]
        surplus = max(0, len(kept) + 1 - self.n_saved) if self.n_saved else 0
        names = [name for _, name in kept]
        obsolete = names[:surplus] + [name for name in self._failed if name not in (*names, filename)]
        return _Plan(
            filename, priority, sorted([*kept[surplus:], (priority, filename)], key=lambda it: it[0]), obsolete
        )

    def _fixed_fields(self) -> dict[str, Any]:
        name = next(iter(self.to_save)) if len(self.to_save) == 1 else "checkpoint"
        return {"filename_prefix": self.filename_prefix, "ext": self.ext, "name": name, "score_name": self.score_name}

    def _filename(self, **fields: Any) -> str:
        fields = {"global_step": None, "score": None} | self._fixed_fields() | fields
        return self._get_filename_pattern(fields["global_step"]).format(**fields)

    def _matcher(self) -> re.Pattern[str]:
        varying = {"score": checkpoint_files.NUMBER} if self.score_function else {}
        if self.global_step_transform or not self.score_function:
            varying["global_step"] = checkpoint_files.NUMBER if self.score_function else checkpoint_files.INTEGER
        pattern = self._get_filename_pattern(0 if "global_step" in varying else None)
        fixed = {"global_step": None, "score": None} | self._fixed_fields()
        try:
            return checkpoint_files.name_matcher(pattern, fixed, varying)
        except (KeyError, ValueError, TypeError):
            raise ValueError(f"filename_pattern={pattern!r} is not allowed. Use the fields {list(fixed)}.") from None

    def _report(self, collection: collect.Collection) -> tuple[str | None, bool, dict[str, Any]]:
        """What this rank tells the others: an unsound weight, whether gradients are pending, and its own state."""
        places = {name: tracker_of(engine).place(engine) for name, engine in engines_in(self.to_save).items()}
        own = {"objects": collection.own_states(), "buffers": collection.own_buffers(), "places": places}
        own["random"] = randomness.capture()
        return (
            collection.unsound_weight(),
            any(optimizer._core.has_unused_gradients() for optimizer in self._window.optimizers),
            own,
        )

    def _extras(self, plan: _Plan, collection: collect.Collection, owns: list[Any], saving: int) -> dict[str, Any]:
        self._serial = max(self._serial + 1, time.time_ns())
        facts = {"version": VERSION, "serial": self._serial, "kept": plan.kept, "obsolete": plan.obsolete}
        return facts | {"saved_by": saving, "ranks": collect.without_repeats(owns, saving)} | collection.extras()

    def _write(self, plan: _Plan, collection: collect.Collection, extras: Any, ranks: Ranks, saving: int) -> None:
        saver, leading = self.save_handler, ranks.group.rank == saving
        undo = functools.partial(self._undo, self._saved, plan)
        if not self._swept and leading and isinstance(saver, DiskSaver | ShardedSaver):
            with contextlib.suppress(OSError):
                checkpoint_files.sweep(saver.dirname, self._matcher())
        self._swept = True
        self._saved, self._failed = [self.Item(*item) for item in plan.kept], []
        try:
            if isinstance(saver, ShardedSaver):
                state = collection.in_parts(ranks, saving)
                checkpoint = ranks.group.run_collective(_LABEL, lambda: self._packed(state, extras, leading))
                saver._save(ranks, saving, checkpoint, plan.filename, plan.obsolete, undo)
            else:
                with collection.whole(ranks, saving) as state:
                    ranks.group.run_local(_LABEL, lambda: self._write_whole(state, extras, plan) if leading else None)
        except BaseException:
            undo()
            raise

    def _undo(self, saved: list[Any], plan: _Plan) -> None:
        """A save may fail after its commit, so its name joins those that the next one deletes."""
        self._saved = saved
        if isinstance(self.save_handler, DiskSaver | ShardedSaver):
            self._failed = [*plan.obsolete, plan.filename]

    def _packed(self, state: dict[str, Any], extras: Mapping[str, Any], check: bool) -> Mapping[str, Any]:
        """As in Ignite, a lone object is stored without its key."""
        lone = next(iter(state)) if len(state) == 1 and isinstance(next(iter(state.values())), Mapping) else None
        checkpoint: Any = with_extras(state if lone is None else state[lone], {**extras, "lone": lone})
        if self.include_self:
            checkpoint[CHECKPOINTER] = self.state_dict()
        if check and (reason := collect.why_not_loadable(checkpoint)):
            warnings.warn(f"This checkpoint will not load as it is, since loading runs no code. {reason}", stacklevel=2)
        return checkpoint

    def _write_whole(self, state: dict[str, Any], extras: Mapping[str, Any], plan: _Plan) -> None:
        saver: Any = self.save_handler
        basename = "_".join(filter(None, (self.filename_prefix, str(self._fixed_fields()["name"]))))
        metadata = {"basename": basename, "score_name": self.score_name, "priority": plan.priority}
        checkpoint_files.write_through(saver, self._packed(state, extras, check=True), plan.filename, metadata)
        checkpoint_files.remove_through(saver, plan.obsolete)

    def _finish_with(self, engine: Engine) -> None:
        """An asynchronous save is safe before the handlers of the run's end start, and again when they are done."""
        saver = self.save_handler
        if not (isinstance(saver, ShardedSaver) and saver.asynchronous):
            return
        if engine not in self._watched:
            self._watched.add(engine)
            for event in _RUN_ENDS:
                engine.add_event_handler(event, saver.wait)
                add_first(engine, event, lambda _: saver.wait())
        if engine.last_event_name in _RUN_ENDS:
            saver.wait()

    def resume(self) -> Path | None:
        """Called on every rank before ``run``. Load the newest whole checkpoint and return its path, or ``None``.

        Beyond the objects it restores each rank's random state, the place in the epoch, and which files this handler
        keeps. A damaged checkpoint is passed over with a warning.
        """
        folder, ranks = self._folder("resume"), Ranks.of(self.to_save)
        group, saving = ranks.group, self._agree_on_saving_rank(ranks)

        def candidates() -> list[str]:
            return checkpoint_files.newest_first(folder, self._matcher()) if group.rank == saving else []

        names = ranks.group.run_local(checkpoint_load.LABEL, candidates)[saving]
        for name in names:
            try:
                opened = checkpoint_load.open_verified(folder / name, ranks)
            except DamagedCheckpoint as error:
                warnings.warn(f"resume passes over {name}. {str(error).rsplit('. Use an', 1)[0]}.", stacklevel=2)
                continue
            checkpoint_load.load(self.to_save, opened, folder / name, ranks)
            ranks.group.run_local(
                checkpoint_load.LABEL, functools.partial(self._remember, opened, name, names, group.rank == saving)
            )
            for _, other in _tree.leaves(self.to_save):
                if isinstance(other, Checkpoint) and other.score_function:
                    other._recall_scores(ranks)
            checkpoint_load.restore_run(self.to_save, opened.extras, folder / name, ranks)
            return folder / name
        return None

    def _recall_scores(self, ranks: Ranks) -> None:
        """This handler may have saved a better model since its state went into the other one's checkpoint."""
        saver, saving = self.save_handler, self._agree_on_saving_rank(ranks)

        def kept() -> list[tuple[float, str]]:
            leads = ranks.group.rank == saving and isinstance(saver, DiskSaver | ShardedSaver)
            return checkpoint_files.last_kept(saver.dirname, self._matcher()) if leads else []  # type: ignore[union-attr]

        self._saved = [
            self.Item(*each) for each in ranks.group.run_local(checkpoint_load.LABEL, kept)[saving]
        ] or self._saved

    def _remember(self, opened: Opened, name: str, present: list[str], leading: bool) -> None:
        """Take over the files of the run that was cut off, and finish its housekeeping."""
        own_state = opened.state.get(CHECKPOINTER, {}) if isinstance(opened.state, Mapping) else {}
        kept = opened.extras.get("kept", own_state.get("_saved", ()))
        self._saved = [self.Item(priority, filename) for priority, filename in kept if filename in present]
        self._serial = opened.extras.get("serial", 0)
        self._window.forget()
        if leading:
            folder = self._folder("resume")
            with contextlib.suppress(OSError):
                files.settle(folder / name)
            older = present[present.index(name) + 1 :]
            delete_old([folder / each for each in opened.extras.get("obsolete", ()) if each in older])

    def _folder(self, method: str) -> Path:
        saver = self.save_handler
        if not isinstance(saver, DiskSaver | ShardedSaver):
            raise TypeError(
                f"{method} looks in the folder of a DiskSaver or ShardedSaver, and the save handler is a "
                f"{type(saver).__name__}. Fetch the checkpoint yourself and call load_objects."
            )
        if isinstance(saver, ShardedSaver):
            saver.wait()
        return saver.dirname

    @staticmethod
    def load_objects(
        to_load: Mapping[str, Any], checkpoint: str | Mapping[str, Any] | os.PathLike[str], **kwargs: Any
    ) -> None:
        """Load from a file, a sharded folder or a dict. If any object is sharded, call it on every rank.

        The checksums are verified before anything is changed. ``kwargs``, such as ``strict=False``, go to each
        module's ``load_state_dict``. With an engine come the random state and its place in the data, as in ``resume``.
        """
        if not isinstance(checkpoint, Mapping | str | os.PathLike):
            raise TypeError(f"checkpoint must be a path or a dictionary, not {type(checkpoint).__name__}.")
        if not isinstance(to_load, Mapping):
            raise TypeError(f"to_load must be a dictionary, such as {{'model': model}}, not {type(to_load).__name__}.")
        Checkpoint._check_objects(to_load, "load_state_dict")
        ranks = Ranks.of(to_load) if sharded_models_in(to_load) else None
        if isinstance(checkpoint, Mapping):
            opened, source = Opened(*split_extras(checkpoint, "The checkpoint"), []), "The checkpoint"
        else:
            opened, source = checkpoint_load.open_verified(Path(checkpoint), ranks), os.fspath(checkpoint)
        checkpoint_load.load(to_load, opened, source, ranks, **kwargs)
        if engines_in(to_load) and "ranks" in opened.extras:
            checkpoint_load.restore_run(to_load, opened.extras, source, ranks)

    def reload_objects(
        self, to_load: Mapping[str, Any], load_kwargs: dict[str, Any] | None = None, **filename_components: Any
    ) -> None:
        """``load_objects`` from the checkpoint with the given ``global_step``, ``score`` and ``name``."""
        path = self._folder("reload_objects") / self._filename(**filename_components)
        self.load_objects(to_load, path, **(load_kwargs or {}))


def _saving_rank(to_save: Any, saver: Any, given: int | None) -> int:
    if given is not None and (not isinstance(given, int) or isinstance(given, bool) or given < 0):
        raise ValueError(f"save_on_rank={given!r} is not allowed. Give the number of a rank.")
    savers = getattr(saver, "save_on_rank", given)
    if given is not None and savers != given:
        raise ValueError(
            f"save_on_rank={given} conflicts with the save_on_rank={savers} of the {type(saver).__name__}. "
            "Give it to the save handler alone, or the same to both."
        )
    if savers is not None:
        return savers
    return next((sharded.group.ranks[0] for sharded in sharded_models_in(to_save)), 0)
