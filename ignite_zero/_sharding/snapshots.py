"""Copies of weights that would be views in plain PyTorch, so that an edit of one counts.

They are the entries of ``state_dict()``, and the memory under NumPy arrays from before the model was sharded.

Note [A state dict writes back]: an edit of a copy is carried into its weight before that weight is next used. Once the
weight has changed in another way, the copy is out of date, and an edit of it raises unless the copy is loaded.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable

from torch import Tensor

from ignite_zero import _torch
from ignite_zero._sharding.chunk import Chunk
from ignite_zero._sharding.edits import checksum
from ignite_zero._sharding.kept_entry import report_averages
from ignite_zero._sharding.member import Member


class _Snapshot:
    """Follows one copy. It keeps the memory only while the user does, or while an edit waits to be written back.

    An edit through ``.data`` or NumPy raises no version, so the values are compared too. That is skipped while torch
    has given nobody write access to the memory, so a state dict that is only kept costs no pass over its values.
    """

    def __init__(self, name: str, copy: Tensor, chunk: Chunk, member: Member) -> None:
        self.name = name
        self.chunk = weakref.ref(chunk)  # see Note [Who owns what]
        self.member = member
        self.copy = weakref.ref(copy, functools.partial(_Snapshot._on_drop, weakref.ref(self)))
        self.values: Tensor | None = copy.data
        self._watch = _torch.version_watch(copy)
        self._averaged_at: int | None = None  # the chunk's ``updates`` when the out-of-date copy was first averaged
        self.note_equal(chunk)

    def note_equal(self, chunk: Chunk) -> None:
        """Record that the copy and the weight have the same values now."""
        assert self.values is not None
        self._changes = (chunk.updates, self.member.changes)
        self._version = _torch.version(self._watch)
        self._checksum = checksum(self.values)
        self.watch_memory()

    def watch_memory(self) -> None:
        """Have torch note the next write access to the unedited copy, unless a NumPy array has that access already."""
        if self.values is None:
            return
        known_users = _torch.SOLE_USER + (self.copy() is not None)
        if self.values.untyped_storage().resizable() or _torch.storage_users(self.values) <= known_users:
            _torch.mark_unwritten(self.values)

    def is_current(self, chunk: Chunk) -> bool:
        return self._changes == (chunk.updates, self.member.changes)

    def is_edited(self) -> bool:
        if _torch.version(self._watch) != self._version:
            return True
        if self.values is None or _torch.is_unwritten(self.values):
            return False
        with _torch.internal_ops():
            return checksum(self.values) != self._checksum

    def is_held(self) -> bool:
        """Return whether the user has the copy, or another tensor over its memory."""
        return self.copy() is not None or (self.values is not None and not _torch.is_sole_user(self.values))

    def expect_steps(self) -> None:
        """Prepare for steps that will leave the copy out of date. See Note [A kept state dict is a copy]."""
        copy = self.copy()
        if copy is not None and copy is not self.member.consolidated:
            report_averages(copy, self._note_average)

    def _note_average(self) -> None:
        chunk = self.chunk()
        if chunk is None or self.is_current(chunk):
            return
        if self._averaged_at not in (None, chunk.updates):
            raise RuntimeError(
                f"{self.name!r} from one state_dict() is added or scaled after several steps, as in a moving average. "
                "For a sharded model that is a copy, which still has the old values. Call state_dict() again after "
                "each step, or deepcopy() the dict if it is meant to keep the old values."
            )
        self._averaged_at = chunk.updates

    def lost_edit(self) -> RuntimeError:
        """Return the error for an edit of the copy while it is out of date."""
        return RuntimeError(
            f"{self.name!r} was changed in place in a state_dict() from before that weight last changed. For a "
            "sharded model that is a copy, so the model has not changed. Call state_dict() again before each edit, "
            "or deepcopy() the dict if it is meant to be a copy."
        )

    @staticmethod
    def _on_drop(reference: weakref.ref[_Snapshot], _: object) -> None:
        snapshot = reference()
        if snapshot is None or snapshot.values is None:
            return
        has_no_views = _torch.storage_users(snapshot.values) <= _torch.SOLE_USER + 1  # the copy itself still counts
        if has_no_views and not snapshot.is_edited():
            snapshot.values = None


class _ArrayMemory(_Snapshot):
    """The memory that a weight had before sharding, while a NumPy array uses it. It also gets the weight's changes."""

    def watch_memory(self) -> None:
        """Do nothing, since the array writes past torch."""

    def expect_steps(self) -> None:
        """Do nothing, since the memory is refreshed after each step."""

    def is_held(self) -> bool:
        return self.copy() is not None

    def lost_edit(self) -> RuntimeError:
        return RuntimeError(
            f"{self.name!r} was changed both in the model and through a NumPy array from before sharding, and the "
            "array's edit has not reached the model. Edit only the parameter, or copy() the array when you take it."
        )

    def refresh(self, chunk: Chunk) -> None:
        """Copy the weight's present values into the memory. The other ranks serve those that are not whole here."""
        assert self.values is not None
        if chunk.has_whole_masters:
            chunk.wait()
            whole = chunk.view_of(self.member)
        else:
            whole = chunk.context.owner().schedule.read_master(chunk, chunk.members.index(self.member))
        with _torch.internal_ops():
            self.values.copy_(whole)
            self.note_equal(chunk)


class Snapshots:
    """One model's copies, by member.

    Attributes:
        arrays: the members whose memory from before sharding is among the copies.
    """

    def __init__(self) -> None:
        self.by_member: dict[Member, list[_Snapshot]] = {}
        self.arrays: list[Member] = []

    def add(self, name: str, copy: Tensor, chunk: Chunk, member: Member) -> None:
        snapshots = self.by_member.setdefault(member, [])
        if not any(snapshot.copy() is copy for snapshot in snapshots):
            with _torch.internal_ops():
                snapshots.append(_Snapshot(name, copy, chunk, member))

    def add_array_memory(self, memory: Tensor, chunk: Chunk, member: Member) -> None:
        """Keep ``memory`` and a weight equal from now on, starting from the weight's values, which are rank 0's."""
        with _torch.internal_ops():
            snapshot = _ArrayMemory(member.name, memory, chunk, member)
        snapshot.refresh(chunk)
        self.by_member.setdefault(member, []).append(snapshot)
        self.arrays.append(member)

    def refresh_arrays(self) -> None:
        """Give the NumPy arrays the values of the weights that have changed. Their edits must be written back first."""
        for member in list(self.arrays):
            found = [snapshot for snapshot in self.by_member.get(member, []) if isinstance(snapshot, _ArrayMemory)]
            chunk = found[0].chunk() if found and found[0].is_held() else None
            if chunk is None or member.moved:
                self.arrays.remove(member)
                continue
            chunk.notice_edits()
            if not found[0].is_current(chunk):
                found[0].refresh(chunk)

    def write_back(
        self, member: Member, before_change: Callable[[], None], runs: bool = False, loads: bool = False
    ) -> None:
        """Carry the edits of a member's copies into its weight.

        Args:
            runs: whether the model is about to run or step.
            loads: whether the weight is about to be loaded. An out-of-date copy is then no lost edit.
        """
        kept = []
        refused = None
        for snapshot in self.by_member.pop(member, []):
            chunk = snapshot.chunk()
            if chunk is None or member.moved or not chunk.context.alive:
                continue
            if snapshot.is_edited():
                chunk.notice_edits()
                if snapshot.values is None or not snapshot.is_current(chunk):
                    refused = snapshot
                    continue
                before_change()
                _write(snapshot, chunk)
            else:
                snapshot.watch_memory()
            if runs and member.optimizer() is not None:
                snapshot.expect_steps()
            if snapshot.is_held():
                kept.append(snapshot)
        if kept:
            self.by_member[member] = kept
        if refused is not None and not loads:
            raise refused.lost_edit()


def _write(snapshot: _Snapshot, chunk: Chunk) -> None:
    assert snapshot.values is not None
    member = snapshot.member
    has_master = chunk.master.dtype == chunk.master_dtype
    with _torch.internal_ops():
        chunk.write(member, snapshot.values if has_master else snapshot.values.to(member.original_dtype))
        snapshot.note_equal(chunk)
