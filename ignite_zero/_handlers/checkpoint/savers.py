"""Writing a whole checkpoint from one rank. ``ShardedSaver`` has the same interface."""

import contextlib
import inspect
import math
import os
import warnings
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from ignite.handlers.checkpoint import BaseSaveHandler, DiskSaver

from ignite_zero import _ignite
from ignite_zero._checkpoint.capture import SAVING, Capture
from ignite_zero._checkpoint.formats.archive import with_crcs
from ignite_zero._checkpoint.formats.reader import read_extras
from ignite_zero._handlers.checkpoint.retention import Plan
from ignite_zero._storage import storage_at
from ignite_zero._storage.local import flush
from ignite_zero._storage.url import Location
from ignite_zero._tree import StateDict

Undo = Callable[[], None]  # called if an asynchronous write turns out to have failed


class WholeSaver:
    """Gives the whole state to one of Ignite's save handlers, on the saving rank."""

    asynchronous = False

    def __init__(self, handler: _ignite.Handler, keeps_better: bool = False) -> None:
        """With ``keeps_better``, a file that a handler names by itself is not replaced by one with a lower score."""
        self._handler = handler
        self._keeps_better = keeps_better
        self.dirname = handler.dirname if isinstance(handler, DiskSaver) else None

    def wait(self) -> None:
        """Nothing is written in the background."""

    _join_write = wait

    def _save(self, capture: Capture, checkpoint: StateDict, plan: Plan, metadata: StateDict, undo: Undo) -> None:
        writes = capture.is_saving_rank
        capture.group.run_local(SAVING, lambda: self._write(checkpoint, plan, metadata) if writes else None)

    def _write(self, checkpoint: StateDict, plan: Plan, metadata: StateDict) -> None:
        """Call the handler once, and have it delete. When a ``DiskSaver`` returns, its file is on the disk."""
        handler = self._handler
        obsolete = plan.obsolete if isinstance(handler, BaseSaveHandler) else []
        dirname = getattr(handler, "dirname", None)
        folder = Path(dirname) if isinstance(dirname, str | Path) else None
        if folder is None:
            # A handler with one slot deletes whatever it wrote last. It relies on Ignite's order: delete, then write.
            first = [name for name in obsolete if not _has_file(handler, name)]
            self._remove(first)
            obsolete = [name for name in obsolete if name not in first]
        before = _entries(folder)
        with with_crcs(), _flushing(handler, lambda path: self._holds_better(path, plan)) as replaced:
            handler(*_arguments_for(handler, checkpoint, plan.filename, metadata))
        if self.dirname and (self.dirname / plan.filename).exists():
            for path in (self.dirname / plan.filename, self.dirname):  # A subclass may have written it in its own way.
                flush(path)
        elif folder and before and (any(replaced) if replaced else before == _entries(folder)):
            # It has written over a file under a name of its own, and would delete that file for an old checkpoint.
            obsolete = [name for name in obsolete if (folder / name).exists()]
        self._remove(obsolete)

    def _holds_better(self, path: Path, plan: Plan) -> bool:
        if not (self._keeps_better and self.dirname and path != self.dirname / plan.filename):
            return False
        try:
            return read_extras(path).get("priority", -math.inf) > plan.priority
        except (ValueError, FileNotFoundError):
            return False

    def _remove(self, names: list[str]) -> None:
        for name in names:
            path = self.dirname / name if self.dirname else None
            try:
                if path and path.is_dir():  # An earlier run saved it with ShardedSaver.
                    storage_at(path).delete()
                else:
                    self._handler.remove(name)  # type: ignore[attr-defined]
            except OSError as error:  # Training need not stop for this.
                if path is None or path.exists():
                    warnings.warn(f"The old checkpoint {name} could not be deleted: {error}", stacklevel=2)


def _entries(folder: Path | None) -> set[Path]:
    return set(folder.glob("*")) if folder else set()


def _has_file(handler: object, name: str) -> bool:
    """Return whether a checkpoint lies under its own name in a folder that is one of the handler's attributes."""
    folders = [value for value in getattr(handler, "__dict__", {}).values() if isinstance(value, str | Path)]
    return any(os.path.exists(os.path.join(folder, name)) for folder in folders)


def _arguments_for(handler: _ignite.Handler, *arguments: object) -> tuple[object, ...]:
    """Return the arguments, without the last if the handler takes no ``metadata``."""
    try:
        signature = inspect.signature(handler)
    except ValueError:  # Some built-in callables have none.
        return arguments
    try:
        signature.bind(*arguments)
    except TypeError:
        return arguments[:-1]
    return arguments


@contextlib.contextmanager
def _flushing(handler: _ignite.Handler, is_kept: Callable[[Path], bool]) -> Iterator[list[bool]]:
    """Have a ``DiskSaver`` flush its file before it renames it, unless it writes files in a way of its own.

    The list that it yields says, for each file to be written, whether one of that name was there already.
    """
    name = _ignite.WRITE_FILE
    stock = getattr(DiskSaver, _ignite.WRITE_FILE)
    if not isinstance(handler, DiskSaver) or getattr(getattr(handler, name), "__func__", None) is not stock:
        yield []
        return

    def save(checkpoint: StateDict, path: Path, func: Callable[..., None]) -> None:
        replaced.append(path.exists())
        if is_kept(path):
            return
        storage_at(path.parent).make_folder()
        with storage_at(path).create() as sink:
            func(checkpoint, sink, **handler.kwargs)

    replaced: list[bool] = []
    vars(handler)[name] = save
    try:
        yield replaced
    finally:
        del vars(handler)[name]
    if not replaced and type(handler) is DiskSaver:
        raise RuntimeError(
            "DiskSaver wrote nothing, because ignite.distributed does not take this process for its save_on_rank. "
            "Build the DiskSaver after the process group, or call ignite.distributed.sync()."
        )


def delete_old(paths: Iterable[Location]) -> None:
    """Delete checkpoints. A failure is only a warning, as the new checkpoint is safe by now."""
    for path in paths:
        try:
            storage_at(path).delete()
        except OSError as error:
            warnings.warn(f"The old checkpoint {path} could not be deleted: {error}", stacklevel=2)
