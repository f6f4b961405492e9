"""What a handler remembers of its checkpoints from one save to the next, and takes over from an earlier run."""

import contextlib
import time
from collections.abc import Callable, Collection, Mapping

from ignite_zero import _ignite
from ignite_zero._checkpoint.formats.common import Extras
from ignite_zero._checkpoint.restore import CHECKPOINTER
from ignite_zero._checkpoint.verified import LOADING
from ignite_zero._comm.group import RankGroup
from ignite_zero._handlers.checkpoint import groups, saving_rank
from ignite_zero._handlers.checkpoint.last_good import LastGood
from ignite_zero._handlers.checkpoint.retention import Kept, Plan, Retention
from ignite_zero._handlers.checkpoint.writers import delete_old
from ignite_zero._resume.load import Resumed, continues_a_run
from ignite_zero._storage import storage_at
from ignite_zero._storage.url import Location


class History:
    """One handler's checkpoints. The list of the kept ones stays where Ignite has it, on the handler.

    A method that takes a ``group`` is called on every rank. ``folder`` is ``None`` if the save handler has none.

    Attributes:
        to_delete: the names that a failed save may have left behind. The next save deletes them.
    """

    def __init__(self, handler: _ignite.HookedCheckpoint) -> None:
        self.last_good = LastGood()
        self.to_delete: list[str] = []
        self._handler = handler
        self._tag: str | None = None  # the prefix of this process group's names (groups.py), once it is chosen
        self._serial = 0  # of the last checkpoint. It rises with each, also across restarts.
        self._has_swept = False
        self._knows_kept = False  # whether the handler has saved, was reset, or has read what an earlier run kept

    def retention(self, keys: Collection[str] | None = None) -> Retention:
        """Return the rules by which the handler's checkpoints are named and kept. ``keys`` is as in ``Retention``."""
        return Retention(self._handler, self._tag or "", keys)

    @property
    def last_name(self) -> str | None:
        """The name of the kept checkpoint with the highest priority."""
        kept = self.retention().kept()
        return kept[-1][1] if kept else None

    def start_new_run(self) -> None:
        self.last_good = LastGood()
        self._knows_kept = True

    # Reading the folder

    def choose_tag(self, folder: Location | None, group: RankGroup) -> None:
        """Find out, once, whether another process group uses this handler's names in its folder."""
        if self._tag is not None or folder is None or not groups.is_partial(group):
            return
        saving = saving_rank.agree_on_index(group, self._handler.save_on_rank)

        def choose() -> str:
            return groups.choose_tag(self.retention(), folder, group) if group.rank == saving else ""

        self._tag = group.run_local("the choice of a checkpoint's name", choose)[saving]

    def read_kept_scores(self, folder: Location | None, group: RankGroup) -> None:
        """Read the kept scores from the files. A better model may have been saved since this handler's state was."""
        saving = saving_rank.agree_on_index(group, self._handler.save_on_rank)
        self.choose_tag(folder, group)
        self._knows_kept = True

        def read() -> Kept:
            return self.retention().last_kept(folder) if folder and group.rank == saving else []

        kept = group.run_local(LOADING, read)[saving]
        if kept:
            self.retention().keep(kept)

    def take_over(self, resumed: Resumed, folder: Location, is_saving_rank: bool) -> None:
        """Take over the files of the run that was cut off, and finish its last commit and its deletions."""
        state = resumed.opened.state
        extras = resumed.opened.extras
        present = resumed.all_names
        # A checkpoint from Ignite's own handler lists the kept ones only if it had include_self.
        handlers_state = state.get(CHECKPOINTER, {}) if isinstance(state, Mapping) else {}
        kept = extras.get("kept", handlers_state.get(_ignite.saved.name, ()))
        self.retention().keep([(priority, name) for priority, name in kept if name in present])
        self._serial = extras.get("serial", 0)
        self._knows_kept = True
        self.last_good.continue_from(extras, present)
        if is_saving_rank:
            with contextlib.suppress(OSError):
                storage_at(folder / resumed.name).recover()
            older = present[present.index(resumed.name) + 1 :]
            delete_old(folder / name for name in extras.get("obsolete", ()) if name in older)

    # Saving

    def prepare_to_save(self, folder: Location | None, group: RankGroup) -> None:
        """Read from the folder what the handler must know before its first save."""
        self.choose_tag(folder, group)
        if self._handler.score_function and not self._knows_kept and continues_a_run(self._handler.to_save):
            self.read_kept_scores(folder, group)

    def sweep_once(self, folder: Location | None, is_saving_rank: bool) -> None:
        """Before the handler's first write, remove what killed runs have left of their unfinished checkpoints."""
        if folder and is_saving_rank and not self._has_swept:
            with contextlib.suppress(OSError):
                self.retention().sweep(folder)
        self._has_swept = True

    def record(self, plan: Plan, folder: Location | None) -> Callable[[], None]:
        """Count a checkpoint as saved, just before it is written. Return the function to call if the write fails."""
        kept_before = self.retention().kept()

        def undo() -> None:
            self.retention().keep(kept_before)
            if folder:  # A write may fail after its commit, so the next save deletes the new name too.
                self.to_delete = [*plan.obsolete, plan.filename]

        self.retention().keep(plan.kept)
        self.to_delete = []
        self._knows_kept = True
        self._serial = max(self._serial + 1, time.time_ns())
        return undo

    def extras(self, plan: Plan) -> Extras:
        """Return what the checkpoint that has just been recorded must hold, for a later run to take over."""
        scored = bool(self._handler.score_function)
        own = Extras(serial=self._serial, priority=plan.priority, kept=plan.kept, obsolete=plan.obsolete, scored=scored)
        return self.last_good.extras() | own
