"""The interface through which a save reaches either kind of save handler."""

import warnings
from collections.abc import Callable, Iterable
from typing import NamedTuple, Protocol

from ignite_zero._checkpoint.capture import Capture
from ignite_zero._handlers.checkpoint.retention import Plan
from ignite_zero._storage import storage_at
from ignite_zero._storage.url import Location
from ignite_zero._tree import StateDict


class WriteOrder(NamedTuple):
    """One checkpoint to write.

    Attributes:
        checkpoint: this rank's view of it. For a writer that ``needs_whole_state``, only the saving rank's counts.
        metadata: the third argument of Ignite's save handlers.
        on_late_failure: to be called if a write in the background turns out to have failed.
    """

    capture: Capture
    checkpoint: StateDict
    plan: Plan
    metadata: StateDict
    on_late_failure: Callable[[], None]


class CheckpointWriter(Protocol):
    """Writes and commits checkpoints. Its methods are called on every rank, and an error on one is raised on all."""

    needs_whole_state: bool  # whether the state must be collected on the saving rank

    @property
    def folder(self) -> Location | None:
        """Where the checkpoints lie under their names, if that is known."""

    @property
    def asynchronous(self) -> bool:
        """Whether ``write`` may return before the checkpoint is safe."""

    def write(self, order: WriteOrder) -> None:
        """Write the checkpoint, commit it, and only then delete the obsolete ones."""

    def finish_pending(self) -> None:
        """Wait until the last checkpoint is safe, or raise its error. Memory is kept for the next write."""

    def wait(self) -> None:
        """Do as ``finish_pending``, and free that memory."""


def delete_old(paths: Iterable[Location]) -> None:
    """Delete checkpoints. A failure is only a warning, as the new checkpoint is safe by now."""
    for path in paths:
        try:
            storage_at(path).delete()
        except OSError as error:
            warn_not_deleted(path, error)


def warn_not_deleted(checkpoint: Location | str, error: OSError) -> None:
    warnings.warn(f"The old checkpoint {checkpoint} could not be deleted: {error}", stacklevel=3)
