"""The copies of weights that ``state_dict()`` hands out. In plain PyTorch they are views, so an edit of one counts.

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
from ignite_zero._sharding.member import Member


class _Snapshot:
    """Follows one copy. It keeps the memory only while the user does, or while an edit waits to be written back.

    An edit through ``.data`` or NumPy raises no version. So the values are compared too, until the model has run
    without such an edit.
    """

    def __init__(self, name: str, copy: Tensor, chunk: Chunk, member: Member) -> None:
        self.name = name
        self.chunk = weakref.ref(chunk)  # see Note [Who owns what]
        self.copy = weakref.ref(copy, functools.partial(_Snapshot._on_drop, weakref.ref(self)))
        self.values: Tensor | None = copy.data
        self.was_edited = False
        self._watch = _torch.version_watch(copy)
        self.note_equal(chunk, member)

    def note_equal(self, chunk: Chunk, member: Member) -> None:
        """Record that the copy and the weight have the same values now."""
        self._changes = (chunk.updates, member.changes)
        self._version = _torch.version(self._watch)
        self._checksum = None if self.values is None else checksum(self.values)

    def is_current(self, chunk: Chunk, member: Member) -> bool:
        return self._changes == (chunk.updates, member.changes)

    def is_edited(self) -> bool:
        if _torch.version(self._watch) != self._version:
            return True
        if self.values is None or self._checksum is None:
            return False
        with _torch.internal_ops():
            return checksum(self.values) != self._checksum

    def stop_comparing(self) -> None:
        """Go by the version alone, so that a state dict that is only kept costs a step no pass over its values."""
        self._checksum = None

    def is_held(self) -> bool:
        """Return whether the user has the copy, or another tensor over its memory."""
        return self.copy() is not None or (self.values is not None and not _torch.is_sole_user(self.values))

    @staticmethod
    def _on_drop(reference: weakref.ref[_Snapshot], _: object) -> None:
        snapshot = reference()
        if snapshot is None or snapshot.values is None:
            return
        has_no_views = _torch.storage_users(snapshot.values) <= _torch.SOLE_USER + 1  # the copy itself still counts
        if has_no_views and not snapshot.is_edited():
            snapshot.values = None


class Snapshots:
    """One model's copies, by member."""

    def __init__(self) -> None:
        self.by_member: dict[Member, list[_Snapshot]] = {}

    def add(self, name: str, copy: Tensor, chunk: Chunk, member: Member) -> None:
        snapshots = self.by_member.setdefault(member, [])
        if not any(snapshot.copy() is copy for snapshot in snapshots):
            with _torch.internal_ops():
                snapshots.append(_Snapshot(name, copy, chunk, member))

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
                if snapshot.values is None or not snapshot.is_current(chunk, member):
                    refused = snapshot.name
                    continue
                before_change()
                _write(snapshot, chunk, member)
            elif runs and not snapshot.was_edited:
                snapshot.stop_comparing()
            if snapshot.is_held():
                kept.append(snapshot)
        if kept:
            self.by_member[member] = kept
        if refused is not None and not loads:
            raise RuntimeError(
                f"{refused!r} was changed in place in a state_dict() from before that weight last changed. For a "
                "sharded model that is a copy, so the model has not changed. Call state_dict() again before each edit, "
                "or deepcopy() the dict if it is meant to be a copy."
            )


def _write(snapshot: _Snapshot, chunk: Chunk, member: Member) -> None:
    assert snapshot.values is not None
    has_master = chunk.master.dtype == chunk.master_dtype
    with _torch.internal_ops():
        chunk.write(member, snapshot.values if has_master else snapshot.values.to(member.original_dtype))
        snapshot.note_equal(chunk, member)
    snapshot.was_edited = True
