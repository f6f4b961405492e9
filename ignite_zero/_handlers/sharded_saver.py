"""The save handler with which every rank writes its own part."""

from __future__ import annotations

import contextlib
import logging
import os
import threading
import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from ignite.handlers.checkpoint import BaseSaveHandler
from torch import Tensor

from ignite_zero._checkpoint import files, fsdp, staging, writer
from ignite_zero._checkpoint.ranks import Ranks
from ignite_zero._comm.missing import name_ranks

_WRITE = "the writing of a checkpoint"


class ShardedSaver(BaseSaveHandler):
    """Saves a checkpoint as a folder in the format of ``torch.distributed.checkpoint``. Nothing is gathered.

    Args:
        dirname: where the checkpoints go. All ranks must see the same folder there. It may hold earlier checkpoints.
        asynchronous: copy this rank's part in host memory and write it while training goes on. A failure is raised on
            all ranks at the next save or at the end of the run, and the process does not exit before the write ends.
            If the copy does not fit ``host_memory``, saves are synchronous, with a warning.

    Examples:
        .. code-block:: python

            checkpoint = Checkpoint(to_save, ShardedSaver("runs/a", asynchronous=True), n_saved=2)
            trainer.add_event_handler(Events.ITERATION_COMPLETED(every=1000), checkpoint)
    """

    def __init__(self, dirname: str | os.PathLike[str], asynchronous: bool = False) -> None:
        if not isinstance(dirname, str | os.PathLike) or not os.fspath(dirname) or "://" in os.fspath(dirname):
            raise ValueError(f"dirname={dirname!r} is not allowed. Give the path of a local or mounted folder.")
        if not isinstance(asynchronous, bool):
            raise ValueError(f"asynchronous={asynchronous!r} is not allowed. Give True or False.")
        self.dirname = Path(dirname).expanduser()
        if self.dirname.exists() and not self.dirname.is_dir():
            raise ValueError(f"dirname='{self.dirname}' is a file. Give the path of a folder.")
        self.dirname.mkdir(parents=True, exist_ok=True)  # A folder that cannot be made should fail before training.
        self.asynchronous = asynchronous
        self._doomed: list[str] = []
        self._pending: tuple[_Write, Callable[[], None] | None] | None = None
        self._buffer: Tensor | None = None
        self._warned = False

    def __call__(self, checkpoint: Mapping[str, Any], filename: str, metadata: Mapping[str, Any] | None = None) -> None:
        """Called on every rank, as Ignite's own ``Checkpoint`` does. Plain values are taken from rank 0."""
        self._save(Ranks.of({}), 0, fsdp.as_parts(checkpoint), filename, ())

    def remove(self, filename: str) -> None:
        """Delete a checkpoint once the next one is safe. Ignite's own ``Checkpoint`` asks for this before it saves."""
        self._doomed.append(filename)

    def wait(self) -> None:
        """Called on every rank. Returns when the last asynchronous save is safe, or raises its error."""
        try:
            self._settle()
        finally:
            self._buffer = None

    def _settle(self) -> None:
        """The same, but the memory for the copy is kept, since filling fresh memory takes several times as long."""
        if self._pending is None:
            return
        (write, undo), self._pending = self._pending, None
        try:
            write.conclude(write.join)
        except Exception:
            if undo:
                undo()
            raise

    def _save(
        self,
        ranks: Ranks,
        saving: int,
        checkpoint: Mapping[str, Any],
        filename: str,
        obsolete: Sequence[str],
        undo: Callable[[], None] | None = None,
    ) -> None:
        """``undo`` is called if an asynchronous write turns out to have failed."""
        self._settle()
        leading, path = ranks.group.rank == saving, self.dirname.absolute() / filename
        doomed = [self.dirname.absolute() / name for name in {*obsolete, *self._doomed} - {filename}]
        write = _Write(ranks, leading, _make_folder(ranks, saving, path), path, doomed)
        with write.discarded_on_error():
            staged = self._stage(ranks, checkpoint, leading, write.folder)
        if staged is None:
            write.conclude(lambda: writer.write(checkpoint, write.folder, ranks.group.rank, leading))
        else:
            write.start(staged)
            self._pending = write, undo
        # If an asynchronous write fails, what it was to delete is left to the next.
        self._doomed = [name for name in self._doomed if name != filename and (self.dirname / name).exists()]

    def _stage(self, ranks: Ranks, checkpoint: Any, leading: bool, folder: Path) -> Mapping[str, Any] | None:
        """Check that all ranks see the folder, and copy the state if the write is to be asynchronous."""
        bulk = staging.bulk_of(checkpoint, leading) if self.asynchronous else {}
        size, obstacle = staging.size_of(bulk), None
        if self._buffer is not None and self._buffer.numel() < size:
            self._buffer = None
        if self.asynchronous and self._buffer is None:
            obstacle = staging.obstacle(size, ranks.pools)
        reports = ranks.group.share(_WRITE, (folder.is_dir(), self.asynchronous, obstacle))
        blind = [rank for rank, (sees, _, _) in zip(ranks.group.ranks, reports) if not sees]
        if blind:
            raise RuntimeError(
                f"The ranks do not share the folder {self.dirname}: {name_ranks(blind)} cannot see what was made in "
                "it. Give ShardedSaver the same folder on a shared file system, or save with DiskSaver."
            )
        if len({asynchronous for _, asynchronous, _ in reports}) > 1:
            raise ValueError("ShardedSaver's asynchronous differs between the ranks. Give them all the same.")
        obstacle = next((each for _, _, each in reports if each), None)
        if obstacle and not self._warned:
            self._warned = True
            warnings.warn(f"ShardedSaver saves synchronously, because {obstacle}. Raise host_memory.", stacklevel=2)
        if obstacle or not self.asynchronous:
            return None

        def copy() -> Mapping[str, Any]:
            if self._buffer is None:
                self._buffer = staging.allocate(size, ranks.pools)
            return staging.stage(checkpoint, leading, bulk, self._buffer)

        return ranks.group.run_collective(_WRITE, copy)


def _make_folder(ranks: Ranks, saving: int, path: Path) -> Path:
    """Its name is new each time, so a rank that sees it really shares the file system."""

    def make() -> str:
        if ranks.group.rank != saving:
            return ""
        files.sweep(path.parent, lambda name: name == path.name)
        folder = files.partial_path(path)
        folder.mkdir(parents=True)
        return folder.name

    return path.with_name(ranks.group.run_local(_WRITE, make)[saving])


def delete_old(paths: Sequence[Path]) -> None:
    """The new checkpoint is safe by now, so training need not stop for this."""
    for path in paths:
        try:
            files.delete(path)
        except OSError as error:
            warnings.warn(f"The old checkpoint {path} could not be deleted: {error}", stacklevel=2)


class _Write:
    """One rank's side of one save, from the hidden folder to the commit."""

    def __init__(self, ranks: Ranks, leading: bool, folder: Path, path: Path, doomed: list[Path]) -> None:
        self.ranks, self.leading, self.folder, self.path, self.doomed = ranks, leading, folder, path, doomed
        self._errors: list[Exception] = []
        self._committed = False

    def start(self, checkpoint: Mapping[str, Any]) -> None:
        """Python waits for a thread that is no daemon before it exits. The last rank to finish commits."""
        self._thread = threading.Thread(
            target=self._in_background, args=(checkpoint,), name="ShardedSaver", daemon=False
        )
        self._thread.start()

    def _in_background(self, checkpoint: Mapping[str, Any]) -> None:
        try:
            with files.with_crcs():
                writer.write(checkpoint, self.folder, self.ranks.group.rank, self.leading)
            self._commit()
        except Exception as error:
            # The process may be on its way out, with no later save at which to raise.
            logging.getLogger("ignite_zero").error("%s was not saved: %s", self.path, str(error))
            self._errors.append(error.with_traceback(None))

    def join(self) -> bool:
        self._thread.join()
        if self._errors:
            raise self._errors.pop()
        return self._committed

    def conclude(self, write: Callable[[], bool | None]) -> None:
        """Collective. On a network file system no thread may have seen all receipts, so the commit is made sure of."""
        with self.discarded_on_error(), files.with_crcs():
            if not any(self.ranks.group.run_local(_WRITE, write)):
                self.ranks.group.run_local(_WRITE, self._commit_if_leading)

    def _commit_if_leading(self) -> None:
        if self.leading and not self._commit():
            raise RuntimeError(f"{self.path} was not saved: some ranks' files did not appear in {self.folder}.")

    def _commit(self) -> bool:
        if writer.claim(self.folder, self.ranks.group.size):
            writer.finish(self.folder, self.ranks.group.size)
            files.commit(self.folder, self.path)
            self._committed = True
            delete_old(self.doomed)
        return self._committed

    @contextlib.contextmanager
    def discarded_on_error(self) -> Any:
        try:
            yield
        except Exception:
            # Once a rank is lost nobody knows whether another is still committing, so the next run clears up.
            if self.leading and not self.ranks.group.connection.failure:
                files.discard(self.folder)
            raise
