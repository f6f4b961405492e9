"""One save, in four phases. All ranks go through them together.

1. **Decide.** The saving rank computes the step and the score, and says whether they earn a checkpoint.
2. **Capture.** Each rank takes its objects' state, and reports on it. NaN or infinity may end the save here.
3. **Write.** The saving rank names the checkpoint and says which old ones it replaces. A writer stores it.
4. **Commit.** The writer makes the checkpoint visible under its name, and only then deletes the old ones.

In each phase a rank does its own work, and the ranks then exchange one record each, or else one rank's error.
"""

import contextlib
import math
import numbers
import warnings
from collections.abc import Callable, Mapping
from typing import NamedTuple, TypeVar

from ignite.engine import Engine
from ignite.handlers import DiskSaver

from ignite_zero import _ignite, _tree
from ignite_zero._checkpoint import finite, own_state
from ignite_zero._checkpoint.capture import SAVING, Baseline, Capture, warn_if_not_loadable
from ignite_zero._checkpoint.formats import common
from ignite_zero._checkpoint.restore import CHECKPOINTER
from ignite_zero._comm.group import RankGroup
from ignite_zero._handlers.checkpoint import groups, saving_rank
from ignite_zero._handlers.checkpoint.history import History
from ignite_zero._handlers.checkpoint.retention import Plan, Ranking
from ignite_zero._handlers.checkpoint.writers import CheckpointWriter, WriteOrder
from ignite_zero._resume import open_window
from ignite_zero._resume.position import tracker_of
from ignite_zero._tree import StateDict

T = TypeVar("T")


class _Decision(NamedTuple):
    """What a rank tells the others in the first phase."""

    save_on_rank: int
    ranking: Ranking | None  # only from the saving rank, and only if there is to be a checkpoint
    optimizers_before_a_step: list[str]


class _Report(NamedTuple):
    """What a rank tells the others about the state that it has captured."""

    nonfinite: list[finite.Finding]
    rank_state: common.RankState
    digests: own_state.Digests


class _Naming(NamedTuple):
    """What the saving rank tells the others before the write."""

    plan: Plan
    basename: str  # the name without its step, its score and its extension, for the metadata of Ignite's save handlers


class Save:
    """One save of a handler's objects. Call ``decide``, ``capture`` and ``write`` in turn, while they return true."""

    # Set by ``decide``.
    _saving: int  # the saving rank's index in the group
    _ranking: Ranking
    _optimizers_before_a_step: set[str]  # on any rank
    # Set by ``capture``.
    _capture: Capture
    _reports: list[_Report]
    _findings: list[finite.Finding]

    def __init__(
        self, handler: _ignite.HookedCheckpoint, history: History, writer: CheckpointWriter, group: RankGroup
    ) -> None:
        self._handler = handler
        self._objects = handler.to_save
        self._history = history
        self._writer = writer
        self._group = group

    def _exchange(self, work: Callable[[], T]) -> list[T]:
        """Run work that may communicate. Return every rank's result, or raise one rank's error on all."""
        mine = self._group.run_collective(SAVING, work)
        return self._group.gather(SAVING, mine)

    # Decide

    def decide(self, engine: Engine, event: _ignite.Event, always: bool) -> bool:
        """Return whether the state earns a checkpoint. With ``always``, it need not outrank the kept ones."""
        decisions = self._exchange(lambda: self._own_decision(engine, event, always))
        self._saving = saving_rank.checked_index(self._group, [decision.save_on_rank for decision in decisions])
        self._optimizers_before_a_step = {name for decision in decisions for name in decision.optimizers_before_a_step}
        ranking = decisions[self._saving].ranking
        if ranking is None:
            return False
        if math.isnan(ranking.priority):
            message = "No checkpoint was saved, because the score is NaN. The earlier checkpoints are kept."
            warnings.warn(message, stacklevel=3)
            return False
        self._ranking = ranking
        return True

    def _own_decision(self, engine: Engine, event: _ignite.Event, always: bool) -> _Decision:
        save_on_rank = self._handler.save_on_rank
        ranking = None
        if self._group.ranks[self._group.rank] == save_on_rank:
            ranking = self._ranking_from(engine, event)
            if not (always or math.isnan(ranking.priority) or self._history.retention().admits(ranking)):
                ranking = None
        else:
            # The result is not used. The user's function is called because it may run a collective, and its error is
            # ignored because its metric may exist on the saving rank only.
            with contextlib.suppress(Exception):
                self._ranking_from(engine, event)
        return _Decision(save_on_rank, ranking, open_window.optimizers_before_a_step(self._objects))

    def _ranking_from(self, engine: Engine, event: _ignite.Event) -> Ranking:
        """Return the checkpoint's step and priority, from the user's functions."""
        handler = self._handler
        step = handler.global_step_transform(engine, event) if handler.global_step_transform else None
        if handler.score_function is None:
            step = engine.state.iteration if step is None else step
            priority = step
        else:
            priority = handler.score_function(engine)
            if not isinstance(priority, numbers.Real):
                raise ValueError(f"Output of score_function should be a number, not {type(priority).__name__}.")
        return Ranking(step, int(priority) if isinstance(priority, numbers.Integral) else float(priority))

    # Capture

    def capture(self, baseline: Baseline, in_window: bool) -> bool:
        """Take the objects' state, and return whether it is fit to be saved.

        Args:
            in_window: whether ``ZeroUpdate`` has an accumulation window open.
        """
        window = open_window.OpenWindow(self._objects, self._optimizers_before_a_step)
        saves_gradients = window.can_be_saved(self._group)

        def capture_objects() -> Capture:
            window_objects = {open_window.KEY: window.as_objects()} if saves_gradients else {}
            return Capture({**self._objects, **window_objects}, self._group, self._saving)

        self._capture = self._group.run_collective(SAVING, capture_objects)
        self._capture.leave_out_frozen(baseline)
        self._reports = self._exchange(lambda: self._own_report(baseline))
        self._findings = [finding for report in self._reports for finding in report.nonfinite]
        filename = self._history.retention().filename_of(self._ranking)
        if not self._is_finite_enough(filename):
            return False
        if (in_window or self._optimizers_before_a_step) and not saves_gradients:
            warnings.warn(
                f"{filename} is saved between a backward and its step, and those gradients are not in it. "
                "Save right after a step. On a running trainer's own events, ZeroUpdate makes a save wait for one.",
                stacklevel=2,
            )
        return True

    def _own_report(self, baseline: Baseline) -> _Report:
        engines = _tree.find(self._objects, Engine)
        positions = {name: tracker_of(engine).position(engine).to_dict() for name, engine in engines.items()}
        rank_state = self._capture.rank_state(positions)
        return _Report(self._capture.nonfinite(baseline), rank_state, self._capture.digests())

    def _is_finite_enough(self, filename: str) -> bool:
        """Return whether the state may be saved in spite of any NaN or infinity in it, and warn if not."""
        overwrites = any(name == filename for _, name in self._history.retention().kept())
        culprit = self._history.last_good.refusal(self._findings, overwrites)
        if culprit:
            warnings.warn(
                f"{filename} was not saved, because {culprit} holds NaN or infinity. The earlier checkpoints are kept.",
                stacklevel=2,
            )
        return not culprit

    # Write and commit

    def write(self) -> None:
        """Name the captured state, and have the writer write and commit it."""
        capture = self._capture
        needs_whole_state = self._writer.needs_whole_state
        extras = capture.extras([report.rank_state for report in self._reports])
        extras |= groups.extras_of(self._group)
        extras |= capture.own_states([report.digests for report in self._reports], collected=needs_whole_state)
        extras["version"] = common.VERSION if "own" in extras else common.FIRST_VERSION
        with capture.whole() if needs_whole_state else contextlib.nullcontext(capture.sharded()) as captured:
            state, own_naming = self._group.run_collective(SAVING, lambda: self._edit_and_name(captured))
            naming = self._group.gather(SAVING, own_naming)[self._saving]
            assert naming is not None
            self._hand_to_writer(state, extras, naming)

    def _edit_and_name(self, captured: StateDict) -> tuple[StateDict, _Naming | None]:
        """Return the state as a subclass of ``Checkpoint`` wants it, and on the saving rank its name and plan."""
        state = dict(captured)
        window = state.pop(open_window.KEY, None)  # It is none of the user's objects, so no subclass sees it.
        state = dict(self._edited(state))
        naming = None
        if self._capture.is_saving_rank:
            retention = self._history.retention(keys=list(state))
            naming = _Naming(retention.plan(self._ranking, self._history.to_delete), retention.basename)
        if window is not None and len(state) > 1:  # A lone object is stored as it is, with nothing beside it.
            state[open_window.KEY] = window
        return state, naming

    def _edited(self, state: StateDict) -> StateDict:
        if self._capture.is_saving_rank or not self._writer.needs_whole_state:
            return self._handler.zero_edit(state)
        # The result is not used. The subclass's method is called because it may run a collective, and its error is
        # ignored because this rank lacks the whole state.
        with contextlib.suppress(Exception):
            self._handler.zero_edit(state)
        return {}

    def _hand_to_writer(self, state: StateDict, extras: common.Extras, naming: _Naming) -> None:
        history = self._history
        plan = history.last_good.protect(naming.plan, self._findings, history.last_name)
        metadata = {"basename": naming.basename, "score_name": self._handler.score_name, "priority": plan.priority}
        history.sweep_once(self._writer.folder, self._capture.is_saving_rank)
        undo = history.record(plan, self._writer.folder)
        try:
            checkpoint = self._group.run_collective(SAVING, lambda: self._packed(state, extras | history.extras(plan)))
            self._writer.write(WriteOrder(self._capture, checkpoint, plan, metadata, on_late_failure=undo))
        except BaseException:
            undo()
            raise

    def _packed(self, state: StateDict, extras: common.Extras) -> StateDict:
        """Return the checkpoint as it is written. As in Ignite, a lone object is stored without its key."""
        extras["lone"] = _lone_key(state)
        if extras["lone"] is not None:
            state = state[extras["lone"]]
        # A save handler of the user's own gets Ignite's keys and no more, unless a later load depends on the extras.
        is_users_handler = self._writer.needs_whole_state and not isinstance(self._handler.save_handler, DiskSaver)
        load_needs_extras = "frozen" in extras or bool(_tree.find(self._objects, Engine))
        checkpoint = common.with_extras(state, extras, is_users_handler and not load_needs_extras)
        if self._handler.include_self:
            checkpoint[CHECKPOINTER] = self._handler.state_dict()
        if self._capture.is_saving_rank:
            warn_if_not_loadable(checkpoint)
        return checkpoint


def _lone_key(state: StateDict) -> str | None:
    """Return the key of the state's only object, if it has only one and that object's state is a dict."""
    if len(state) != 1:
        return None
    ((key, value),) = state.items()
    return key if isinstance(value, Mapping) else None
