"""``ShardedSaver``: the save handler with which each rank writes its own shards."""

import os
from collections.abc import Mapping
from typing import Any

from ignite.handlers.checkpoint import BaseSaveHandler

from ignite_zero._checkpoint import fsdp
from ignite_zero._checkpoint.capture import Capture
from ignite_zero._comm.group import RankGroup
from ignite_zero._handlers.checkpoint.retention import Plan
from ignite_zero._handlers.checkpoint.shard_writer import ShardWriter
from ignite_zero._handlers.checkpoint.writers import WriteOrder
from ignite_zero._storage import storage_at
from ignite_zero._storage.url import location
from ignite_zero._tree import StateDict


class ShardedSaver(BaseSaveHandler):
    """Saves a checkpoint as a folder in the format of ``torch.distributed.checkpoint``. Nothing is gathered.

    Args:
        dirname: where the checkpoints go: a folder that all ranks see, or an fsspec URL such as ``"s3://bucket/run"``.
            It may hold earlier checkpoints.
        asynchronous: copy this rank's shards to host memory, and write the copy while training goes on. A failure is
            raised on all ranks at the next save or at the end of the run, and the process does not exit before the
            write ends. If the copy does not fit ``host_memory``, saves are synchronous, with a warning.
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
        self._given_dirname = dirname
        self._storage_options = storage_options
        if self.dirname.exists() and not self.dirname.is_dir():
            raise ValueError(f"dirname='{self.dirname}' is a file. Give the path of a folder.")
        storage_at(self.dirname).make_folder()  # A folder that cannot be made should fail before training.
        self.asynchronous = asynchronous
        self._writer = ShardWriter(self)

    def __setstate__(self, state: StateDict) -> None:
        """Connect again after the saver was sent to a new process. A ``Url`` is pickled as plain text."""
        vars(self).update(state)
        if isinstance(self.dirname, str):
            self.dirname = location(self._given_dirname, self._storage_options)

    def __call__(self, checkpoint: StateDict, filename: str, metadata: StateDict | None = None) -> None:
        """Save a state. Call it on every rank, as Ignite's own ``Checkpoint`` does. Plain values are rank 0's."""
        order = WriteOrder(
            capture=Capture({}, RankGroup.of(), 0),
            checkpoint=fsdp.as_shards(checkpoint),
            plan=Plan(filename, priority=0, kept=[], obsolete=[]),
            metadata=metadata or {},
            on_late_failure=lambda: None,
        )
        self._writer.write(order)

    def remove(self, filename: str) -> None:
        """Delete a checkpoint once the next one is safe. Ignite's own ``Checkpoint`` asks for this before it saves."""
        self._writer.delete_later(filename)

    def wait(self) -> None:
        """Return when the last asynchronous save is safe, or raise its error. Call it on every rank."""
        self._writer.wait()


def shard_writer_of(save_handler: object) -> ShardWriter | None:
    """Return the writer of a ``ShardedSaver``, or ``None`` for any other save handler."""
    return save_handler._writer if isinstance(save_handler, ShardedSaver) else None
