"""Giving a whole checkpoint to one of Ignite's save handlers, on the saving rank.

Ignite deletes the old checkpoint before it writes the new one, which a crash in between turns into the loss of both.
Here the order is the reverse, except where that would harm a handler with *one slot*. Such a handler writes each
checkpoint to the same place whatever the name, and its ``remove`` deletes whatever it wrote last.
"""

import contextlib
import inspect
import math
import os
from collections.abc import Callable, Iterator
from pathlib import Path

from ignite.handlers.checkpoint import BaseSaveHandler, DiskSaver

from ignite_zero import _ignite
from ignite_zero._checkpoint.capture import SAVING
from ignite_zero._checkpoint.formats.archive import with_crcs
from ignite_zero._checkpoint.formats.reader import read_extras
from ignite_zero._handlers.checkpoint.retention import Plan
from ignite_zero._handlers.checkpoint.writers import WriteOrder, warn_not_deleted
from ignite_zero._storage import storage_at
from ignite_zero._storage.local import flush
from ignite_zero._tree import StateDict


class WholeWriter:
    """The ``CheckpointWriter`` for a ``DiskSaver``, any other of Ignite's save handlers, or a function.

    Args:
        keeps_better: a file that the handler names by itself is not to be replaced by one with a lower score.
    """

    needs_whole_state = True
    asynchronous = False

    def __init__(self, save_handler: _ignite.Handler, keeps_better: bool) -> None:
        self._save_handler = save_handler
        self._keeps_better = keeps_better
        self.folder: Path | None = save_handler.dirname if isinstance(save_handler, DiskSaver) else None

    def finish_pending(self) -> None:
        """Return at once, since nothing is written in the background."""

    def wait(self) -> None:
        """Return at once, since nothing is written in the background."""

    def write(self, order: WriteOrder) -> None:
        def write_if_saving_rank() -> None:
            if order.capture.is_saving_rank:
                self._write_and_delete(order)

        order.capture.group.run_local(SAVING, write_if_saving_rank)

    def _write_and_delete(self, order: WriteOrder) -> None:
        """Call the save handler once, and have it delete. A ``DiskSaver``'s file is on the disk when this returns."""
        save_handler = self._save_handler
        plan = order.plan
        obsolete = plan.obsolete if isinstance(save_handler, BaseSaveHandler) else []
        folder = _folder_of(save_handler)
        if folder is None:
            # A handler whose files cannot be seen may have one slot, so it gets Ignite's order.
            unseen = [name for name in obsolete if not _has_file(save_handler, name)]
            self._remove(unseen)
            obsolete = [name for name in obsolete if name not in unseen]
        entries_before = _entries(folder)
        with with_crcs(), _flushing(save_handler, lambda path: self._holds_better(path, plan)) as file_existed:
            _call(save_handler, order.checkpoint, plan.filename, order.metadata)
        if self.folder and (self.folder / plan.filename).exists():
            flush(self.folder / plan.filename)  # A subclass of DiskSaver may have written it in its own way.
            flush(self.folder)
        elif folder and entries_before:
            has_overwritten = any(file_existed) if file_existed else entries_before == _entries(folder)
            if has_overwritten:  # The handler has one slot, and would delete the new file in place of an old one.
                obsolete = [name for name in obsolete if (folder / name).exists()]
        self._remove(obsolete)

    def _holds_better(self, path: Path, plan: Plan) -> bool:
        """Return whether ``path`` is a name of the handler's own, and holds a checkpoint with a higher score."""
        if not (self._keeps_better and self.folder and path != self.folder / plan.filename):
            return False
        try:
            return read_extras(path).get("priority", -math.inf) > plan.priority
        except (ValueError, FileNotFoundError):
            return False

    def _remove(self, names: list[str]) -> None:
        for name in names:
            path = self.folder / name if self.folder else None
            try:
                if path and path.is_dir():  # An earlier run saved it with ShardedSaver.
                    storage_at(path).delete()
                else:
                    self._save_handler.remove(name)  # type: ignore[attr-defined]
            except OSError as error:  # Training need not stop for this.
                if path is None or path.exists():
                    warn_not_deleted(name, error)


def _folder_of(save_handler: object) -> Path | None:
    dirname = getattr(save_handler, "dirname", None)
    return Path(dirname) if isinstance(dirname, str | Path) else None


def _entries(folder: Path | None) -> set[Path]:
    return set(folder.glob("*")) if folder else set()


def _has_file(save_handler: object, name: str) -> bool:
    """Return whether a checkpoint lies under its own name in a folder that is one of the handler's attributes."""
    folders = [value for value in getattr(save_handler, "__dict__", {}).values() if isinstance(value, str | Path)]
    return any(os.path.exists(os.path.join(folder, name)) for folder in folders)


def _call(save_handler: _ignite.Handler, checkpoint: StateDict, filename: str, metadata: StateDict) -> None:
    if _takes_metadata(save_handler):
        save_handler(checkpoint, filename, metadata)
    else:
        save_handler(checkpoint, filename)


def _takes_metadata(save_handler: _ignite.Handler) -> bool:
    try:
        signature = inspect.signature(save_handler)
    except ValueError:  # Some built-in callables have no signature.
        return True
    try:
        signature.bind("checkpoint", "filename", "metadata")
    except TypeError:
        return False
    return True


@contextlib.contextmanager
def _flushing(save_handler: _ignite.Handler, must_stay: Callable[[Path], bool]) -> Iterator[list[bool]]:
    """Have a ``DiskSaver`` flush its file before it renames it, unless it writes files in a way of its own.

    The list that this yields gets an item for each such file: whether a file of that name was there already.

    Args:
        must_stay: takes a path, and returns whether the file there is to be kept in place of the new one.
    """
    file_existed: list[bool] = []
    if not (isinstance(save_handler, DiskSaver) and _writes_files_as_ignite(save_handler)):
        yield file_existed
        return

    def write_file(checkpoint: StateDict, path: Path, serialize: Callable[..., None]) -> None:
        file_existed.append(path.exists())
        if must_stay(path):
            return
        storage_at(path.parent).make_folder()
        with storage_at(path).create() as sink:
            serialize(checkpoint, sink, **save_handler.kwargs)

    setattr(save_handler, _ignite.WRITE_FILE, write_file)
    try:
        yield file_existed
    finally:
        delattr(save_handler, _ignite.WRITE_FILE)
    if not file_existed and type(save_handler) is DiskSaver:
        raise RuntimeError(
            "DiskSaver wrote nothing, because ignite.distributed does not take this process for its save_on_rank. "
            "Build the DiskSaver after the process group, or call ignite.distributed.sync()."
        )


def _writes_files_as_ignite(saver: DiskSaver) -> bool:
    method = getattr(saver, _ignite.WRITE_FILE)
    return getattr(method, "__func__", None) is getattr(DiskSaver, _ignite.WRITE_FILE)
