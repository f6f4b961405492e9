"""``ShardedSaver``: each rank writes its own shards."""

import contextlib
import functools
import logging
import os
import threading
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from ignite.handlers.checkpoint import BaseSaveHandler
from torch import Tensor

from ignite_zero._checkpoint import fsdp, staging
from ignite_zero._checkpoint.capture import Capture
from ignite_zero._checkpoint.formats import parts, writer
from ignite_zero._checkpoint.formats.archive import with_crcs
from ignite_zero._comm.group import RankGroup
from ignite_zero._comm.missing import name_ranks
from ignite_zero._handlers.checkpoint.retention import Plan
from ignite_zero._handlers.checkpoint.savers import Undo, delete_old
from ignite_zero._memory.pool import MemoryPool
from ignite_zero._storage import storage_at
from ignite_zero._storage.base import REMOVED, Draft
from ignite_zero._storage.url import Location, Url, location
from ignite_zero._tree import StateDict

_WRITE = "the writing of a checkpoint"
_THREAD = "ShardedSaver"


class ShardedSaver(BaseSaveHandler):
    """Saves a checkpoint as a folder in the format of ``torch.distributed.checkpoint``. Nothing is gathered.

    Args:
        dirname: where the checkpoints go: a folder that all ranks see, or an fsspec URL such as ``"s3://bucket/run"``.
            It may hold earlier checkpoints.
        asynchronous: copy this rank's shards in host memory and write it while training goes on. A failure is raised on
            all ranks at the next save or at the end of the run, and the process does not exit before the write ends.
            If the copy does not fit ``host_memory``, saves are synchronous, with a warning.
        storage_options: for a URL, the arguments of its fsspec driver, such as credentials.

    Examples:
        .. code-block:: python

            checkpoint = Checkpoint(to_save, ShardedSaver("runs/a", asynchronous=True), n_saved=2)
            trainer.add_event_handler(Events.ITERATION_COMPLETED(every=1000), checkpoint)
    """

    def __init__(
        self,
        dirname: str | os.PathLike[str],
        asynchronous: bool = False,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        if not isinstance(dirname, str | os.PathLike) or not os.fspath(dirname):
            raise ValueError(f"dirname={dirname!r} is not allowed. Give the path of a folder, or a URL.")
        if not isinstance(asynchronous, bool):  # Its value is not shown, since it may be credentials.
            raise ValueError(
                f"asynchronous is a {type(asynchronous).__name__}. Give True or False, and storage_options by name."
            )
        self.dirname = location(dirname, storage_options)
        self._given = (dirname, storage_options)
        if self.dirname.exists() and not self.dirname.is_dir():
            raise ValueError(f"dirname='{self.dirname}' is a file. Give the path of a folder.")
        storage_at(self.dirname).make_folder()  # A folder that cannot be made should fail before training.
        self.asynchronous = asynchronous
        self._removed: list[str] = []
        self._pending: tuple[_Write, Undo] | None = None
        self._buffer: Tensor | None = None
        self._warned = False

    def __setstate__(self, state: StateDict) -> None:
        """A ``Url`` is pickled as plain text, so a saver that is sent to a new process connects again."""
        vars(self).update(state)
        if isinstance(self.dirname, str):
            self.dirname = location(*self._given)

    def __call__(self, checkpoint: StateDict, filename: str, metadata: StateDict | None = None) -> None:
        """Called on every rank, as Ignite's own ``Checkpoint`` does. Plain values are taken from rank 0."""
        self._write(Capture({}, RankGroup.of(), 0), fsdp.as_shards(checkpoint), filename, [], lambda: None)

    def remove(self, filename: str) -> None:
        """Delete a checkpoint once the next one is safe. Ignite's own ``Checkpoint`` asks for this before it saves."""
        self._removed.append(filename)

    def wait(self) -> None:
        """Called on every rank. Returns when the last asynchronous save is safe, or raises its error."""
        try:
            self._join_write()
        finally:
            self._buffer = None

    def _join_write(self) -> None:
        """Like ``wait``, but it keeps the copy's memory, since filling fresh memory takes several times as long."""
        if self._pending is None:
            return
        write, undo = self._pending
        self._pending = None
        try:
            write.conclude(write.join)
        except Exception:
            undo()
            raise

    def _save(self, capture: Capture, checkpoint: StateDict, plan: Plan, metadata: StateDict, undo: Undo) -> None:
        self._write(capture, checkpoint, plan.filename, plan.obsolete, undo)

    def _write(self, capture: Capture, checkpoint: StateDict, filename: str, obsolete: list[str], undo: Undo) -> None:
        self._join_write()
        root = self.dirname.absolute()
        write = _Write(capture, root / filename, [root / name for name in {*obsolete, *self._removed} - {filename}])
        with write.discarded_on_error():
            staged = self._stage(capture, checkpoint, write.draft)
            write.choose_part_size(checkpoint, capture.pools)
        if staged is None:
            write.conclude(lambda: write.write(checkpoint))
        else:
            write.start(staged)
            self._pending = write, undo
        # If an asynchronous write fails, what it was to delete is left to the next.
        self._removed = [name for name in self._removed if name != filename and (self.dirname / name).exists()]

    def _stage(self, capture: Capture, checkpoint: StateDict, draft: Draft) -> StateDict | None:
        """Check that all ranks see the folder, and copy the state if the write is to be asynchronous."""
        tensors = staging.large_tensors(checkpoint, capture.is_saving_rank) if self.asynchronous else {}
        size = sum(map(staging.size_of, tensors.values()))
        no_room = None
        if self._buffer is not None and self._buffer.numel() < size:
            self._buffer = None
        if self.asynchronous and self._buffer is None:
            no_room = staging.why_no_room(size, capture.pools)
        reports = capture.group.run_local(_WRITE, lambda: (draft.is_visible(), self.asynchronous, no_room))
        missing = [rank for rank, (sees, _, _) in zip(capture.group.ranks, reports) if not sees]
        if missing:
            raise RuntimeError(
                f"The ranks do not share the folder {self.dirname}: {name_ranks(missing)} cannot see what was made in "
                "it. Give ShardedSaver the same folder on a shared file system, or save with DiskSaver."
            )
        if len({asynchronous for _, asynchronous, _ in reports}) > 1:
            raise ValueError("ShardedSaver's asynchronous differs between the ranks. Give them all the same.")
        no_room = next((reason for _, _, reason in reports if reason), None)
        if no_room and not self._warned:
            self._warned = True
            warnings.warn(f"ShardedSaver saves synchronously, because {no_room}. Raise host_memory.", stacklevel=2)
        if no_room or not self.asynchronous:
            return None

        def copy() -> StateDict:
            if self._buffer is None:
                self._buffer = staging.allocate(size, capture.pools)
            return staging.stage(checkpoint, capture.is_saving_rank, tensors, self._buffer)

        return capture.group.run_collective(_WRITE, copy)


@functools.cache
def _finish_writes_before_thread_pools_close() -> None:
    """At exit Python closes thread pools before it waits for threads, and a store's driver needs them to the end."""

    def finish() -> None:
        for thread in threading.enumerate():
            if thread.name == _THREAD:
                thread.join()

    threading._register_atexit(finish)  # type: ignore[attr-defined]  # The public atexit comes too late.


class _Write:
    """One rank's side of one save, from the draft to the commit."""

    def __init__(self, capture: Capture, path: Location, obsolete: list[Location]) -> None:
        self.group = capture.group
        self.is_saving_rank = capture.is_saving_rank
        self.path = path
        self.obsolete = obsolete
        self._committed = False
        self._errors: list[Exception] = []
        self._part_size: int | None = None
        if isinstance(path, Url):
            path.store.timeout = self.group.timeout
        tickets = self.group.run_local(_WRITE, lambda: storage_at(path).begin() if self.is_saving_rank else "")
        self.draft = storage_at(path).draft(tickets[capture.saving])

    def choose_part_size(self, checkpoint: StateDict, pools: list[MemoryPool]) -> None:
        if isinstance(self.path, Url):
            facts = self.path, writer.stored_bytes(checkpoint), self.group.size, pools
            self._part_size = self.group.run_collective(_WRITE, lambda: parts.part_size(*facts))

    def write(self, checkpoint: StateDict) -> None:
        writer.write(checkpoint, self.draft, self.group.rank, self.is_saving_rank, self._part_size)

    def start(self, checkpoint: StateDict) -> None:
        """Write in a thread, for which Python waits before it exits. The last rank to finish commits."""
        _finish_writes_before_thread_pools_close()
        self._thread = threading.Thread(target=self._run, args=(checkpoint,), name=_THREAD, daemon=False)
        self._thread.start()

    def _run(self, checkpoint: StateDict) -> None:
        try:
            with with_crcs():
                self.write(checkpoint)
            self._commit()
        except Exception as error:
            # The process may be exiting, with no later save at which to raise.
            logging.getLogger("ignite_zero").error("%s was not saved: %s", self.path, str(error))
            self._errors.append(error.with_traceback(None))

    def join(self) -> bool:
        self._thread.join()
        if self._errors:
            raise self._errors.pop()
        return self._committed

    def conclude(self, write: Callable[[], bool | None]) -> None:
        """On every rank: run ``write``, then commit unless a thread has. Over a network none may see all receipts."""
        with self.discarded_on_error(), with_crcs():
            if not any(self.group.run_local(_WRITE, write)):
                self.group.run_local(_WRITE, self._commit_on_saving_rank)

    def _commit_on_saving_rank(self) -> None:
        if self.is_saving_rank and not self._commit():
            raise RuntimeError(
                f"{self.path} was not saved: some ranks' files did not appear in {self.draft.folder}, or {REMOVED}"
            )

    def _commit(self) -> bool:
        if writer.finish(self.draft, self.group.size):
            self._committed = True
            delete_old(self.obsolete)
        return self._committed

    @contextlib.contextmanager
    def discarded_on_error(self) -> Iterator[None]:
        try:
            yield
        except Exception:
            # Once a rank is lost nobody knows whether another is still committing, so the next run clears up.
            if self.is_saving_rank and not self.group.connection.failure:
                self.draft.discard()
            raise
