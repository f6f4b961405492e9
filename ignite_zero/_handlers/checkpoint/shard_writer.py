"""Having each rank write its own shards, at once or in a thread. This is the work behind ``ShardedSaver``."""

import contextlib
import functools
import logging
import threading
import warnings
from collections.abc import Callable, Iterator
from typing import NamedTuple, Protocol

from torch import Tensor

from ignite_zero._checkpoint import staging
from ignite_zero._checkpoint.capture import Capture
from ignite_zero._checkpoint.formats import parts, writer
from ignite_zero._checkpoint.formats.archive import with_crcs
from ignite_zero._comm.missing import name_ranks
from ignite_zero._handlers.checkpoint.writers import WriteOrder, delete_old
from ignite_zero._storage import storage_at
from ignite_zero._storage.base import REMOVED, Draft
from ignite_zero._storage.url import Location, Url
from ignite_zero._tree import StateDict

_LABEL = "the writing of a checkpoint"
_THREAD_NAME = "ShardedSaver"


class _SaverSettings(Protocol):
    """The public attributes of a ``ShardedSaver``."""

    dirname: Location
    asynchronous: bool


class _Readiness(NamedTuple):
    """What a rank tells the others before a write."""

    sees_draft: bool
    asynchronous: bool
    why_no_copy: str | None


class ShardWriter:
    """The ``CheckpointWriter`` of a ``ShardedSaver``."""

    needs_whole_state = False

    def __init__(self, settings: _SaverSettings) -> None:
        self._settings = settings
        self._to_delete: list[str] = []  # once the next checkpoint is safe
        self._pending: tuple[_Write, Callable[[], None]] | None = None  # with the function to call if it has failed
        self._buffer: Tensor | None = None  # for the copy from which a thread writes
        self._has_warned = False

    @property
    def folder(self) -> Location:
        return self._settings.dirname

    @property
    def asynchronous(self) -> bool:
        return self._settings.asynchronous

    def delete_later(self, filename: str) -> None:
        self._to_delete.append(filename)

    def finish_pending(self) -> None:
        """Wait for the thread, or raise its error. The buffer stays, since new memory is much slower to fill."""
        if self._pending is None:
            return
        write, on_failure = self._pending
        self._pending = None
        try:
            write.join_and_commit()
        except Exception:
            on_failure()
            raise

    def wait(self) -> None:
        try:
            self.finish_pending()
        finally:
            self._buffer = None

    def write(self, order: WriteOrder) -> None:
        self.finish_pending()
        filename = order.plan.filename
        root = self.folder.absolute()
        obsolete = {*order.plan.obsolete, *self._to_delete} - {filename}
        write = _Write(order.capture, root / filename, [root / name for name in obsolete])
        with write.discarded_on_error():
            copy = self._prepare(order.capture, order.checkpoint, write.draft)
            write.choose_part_size(order.checkpoint)
        if copy is None:
            write.write_and_commit(order.checkpoint)
        else:
            write.start_thread(copy)
            self._pending = (write, order.on_late_failure)
        # If an asynchronous write fails, what it was to delete is left to the next.
        self._to_delete = [name for name in self._to_delete if name != filename and (self.folder / name).exists()]

    def _prepare(self, capture: Capture, checkpoint: StateDict, draft: Draft) -> StateDict | None:
        """Check that all ranks can write. Return a copy of the state for a thread, or ``None`` to write at once."""
        tensors = staging.large_tensors(checkpoint, capture.is_saving_rank) if self.asynchronous else {}
        size = sum(map(staging.size_of, tensors.values()))
        if self._buffer is not None and self._buffer.numel() < size:
            self._buffer = None
        needs_buffer = self.asynchronous and self._buffer is None
        why_no_copy = staging.why_no_room(size, capture.pools) if needs_buffer else None
        group = capture.group
        everyone = group.run_local(_LABEL, lambda: _Readiness(draft.is_visible(), self.asynchronous, why_no_copy))
        self._check_ranks(dict(zip(group.ranks, everyone)))
        reasons = [readiness.why_no_copy for readiness in everyone if readiness.why_no_copy]
        if reasons and not self._has_warned:
            self._has_warned = True
            warnings.warn(f"ShardedSaver saves synchronously, because {reasons[0]}. Raise host_memory.", stacklevel=2)
        if reasons or not self.asynchronous:
            return None

        def copy() -> StateDict:
            if self._buffer is None:
                self._buffer = staging.allocate(size, capture.pools)
            return staging.stage(checkpoint, capture.is_saving_rank, tensors, self._buffer)

        return group.run_collective(_LABEL, copy)

    def _check_ranks(self, by_rank: dict[int, _Readiness]) -> None:
        blind = [rank for rank, readiness in by_rank.items() if not readiness.sees_draft]
        if blind:
            raise RuntimeError(
                f"The ranks do not share the folder {self.folder}: {name_ranks(blind)} cannot see what was made in "
                "it. Give ShardedSaver the same folder on a shared file system, or save with DiskSaver."
            )
        if len({readiness.asynchronous for readiness in by_rank.values()}) > 1:
            raise ValueError("ShardedSaver's asynchronous differs between the ranks. Give them all the same.")


class _Write:
    """One rank's side of one write, from the draft to the commit. It is made on every rank.

    Each rank writes its files into the draft, and then a receipt. A rank that finds all receipts can commit.
    """

    def __init__(self, capture: Capture, path: Location, obsolete: list[Location]) -> None:
        self._group = capture.group
        self._pools = capture.pools
        self._is_saving_rank = capture.is_saving_rank
        self._path = path
        self._obsolete = obsolete
        self._part_size: int | None = None
        self._thread: threading.Thread | None = None
        self._thread_error: Exception | None = None
        self._has_committed = False
        if isinstance(path, Url):
            path.store.timeout = self._group.timeout
        tickets = self._group.run_local(_LABEL, lambda: storage_at(path).begin() if self._is_saving_rank else "")
        self.draft = storage_at(path).draft(tickets[capture.saving])

    def choose_part_size(self, checkpoint: StateDict) -> None:
        """Choose the size of the objects into which this rank's files are cut, if they go to an object store."""
        if isinstance(self._path, Url):
            total_bytes = writer.stored_bytes(checkpoint)
            choose = functools.partial(parts.part_size, self._path, total_bytes, self._group.size, self._pools)
            self._part_size = self._group.run_collective(_LABEL, choose)

    def write_and_commit(self, checkpoint: StateDict) -> None:
        """Write and commit without a thread. Call it on every rank."""
        with self.discarded_on_error(), with_crcs():
            self._group.run_local(_LABEL, lambda: self._write_files(checkpoint))
            self._group.run_local(_LABEL, self._commit_on_saving_rank)

    def start_thread(self, checkpoint: StateDict) -> None:
        """Write in a thread, for which Python waits before it exits. The last rank to finish commits."""
        _finish_writes_before_thread_pools_close()
        self._thread = threading.Thread(target=self._run_thread, args=(checkpoint,), name=_THREAD_NAME, daemon=False)
        self._thread.start()

    def join_and_commit(self) -> None:
        """Wait for all ranks' threads, and commit if none of them has. Call it on every rank."""
        with self.discarded_on_error(), with_crcs():
            has_committed_by_rank = self._group.run_local(_LABEL, self._join_thread)
            if not any(has_committed_by_rank):  # On a network file system, no thread may have seen all receipts.
                self._group.run_local(_LABEL, self._commit_on_saving_rank)

    @contextlib.contextmanager
    def discarded_on_error(self) -> Iterator[None]:
        """Delete the draft if the block raises."""
        try:
            yield
        except Exception:
            # Once a rank is lost nobody knows whether another is still committing, so the next run clears up.
            if self._is_saving_rank and not self._group.connection.failure:
                self.draft.discard()
            raise

    def _write_files(self, checkpoint: StateDict) -> None:
        writer.write(checkpoint, self.draft, self._group.rank, self._is_saving_rank, self._part_size)

    def _run_thread(self, checkpoint: StateDict) -> None:
        try:
            with with_crcs():
                self._write_files(checkpoint)
            self._commit_if_complete()
        except Exception as error:
            # The process may be exiting, with no later save at which to raise.
            logging.getLogger("ignite_zero").error("%s was not saved: %s", self._path, str(error))
            self._thread_error = error.with_traceback(None)  # The traceback would keep the copy of the state alive.

    def _join_thread(self) -> bool:
        """Wait for this rank's thread, and return whether it has committed."""
        assert self._thread is not None
        self._thread.join()
        if self._thread_error is None:
            return self._has_committed
        try:
            raise self._thread_error
        finally:
            self._thread_error = None  # The error's new traceback refers to this object.

    def _commit_on_saving_rank(self) -> None:
        if not self._is_saving_rank:
            return
        self._commit_if_complete()
        if not self._has_committed:
            raise RuntimeError(
                f"{self._path} was not saved: some ranks' files did not appear in {self.draft.folder}, or {REMOVED}"
            )

    def _commit_if_complete(self) -> None:
        if writer.finish(self.draft, self._group.size):
            self._has_committed = True
            delete_old(self._obsolete)


@functools.cache
def _finish_writes_before_thread_pools_close() -> None:
    """Have the process wait for the writing threads at exit, while a store's driver still has its thread pool.

    Python closes thread pools before it waits for other threads, and runs the public ``atexit`` later still.
    """

    def join_writing_threads() -> None:
        for thread in threading.enumerate():
            if thread.name == _THREAD_NAME:
                thread.join()

    threading._register_atexit(join_writing_threads)  # type: ignore[attr-defined]
