"""Swap space. The files have no name, so no other run can find them and nothing is left however the process ends."""

import os
import tempfile
import weakref
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

from torch import Tensor

from ignite_zero._comm.link import as_bytes
from ignite_zero._comm.streams import Transfer
from ignite_zero._sizes import format_bytes, round_up

_BLOCK_BYTES = 4096


def unwritable(folder: str, error: OSError) -> OSError:
    """Return the error for an ``offload_dir`` that cannot be written to."""
    message = f"offload_dir={folder!r} cannot be written to: {error.strerror}. Choose another folder."
    return OSError(error.errno, message)


class _DiskTransfer(Transfer):
    def __init__(self, future: Future[None]) -> None:
        self._future = future

    def wait(self, on_host: bool = False) -> None:
        self._future.result()


class SwapFile:
    """An unnamed file that is cut into extents. It closes when its last extent is dropped.

    Attributes:
        worker: the thread that reads and writes. There is only one, so that operations keep their order.
        owner_pid: the process that has this thread. A fork of that process does not.
        free_offsets: for each size, where the dropped extents of that size start.
    """

    def __init__(self, folder: str) -> None:
        self.folder = folder
        try:
            os.makedirs(folder, exist_ok=True)
            with tempfile.TemporaryFile(dir=folder, prefix="ignite-zero-") as file:
                self.descriptor = os.dup(file.fileno())
        except OSError as error:
            raise unwritable(folder, error) from error
        weakref.finalize(self, os.close, self.descriptor)
        self.worker = ThreadPoolExecutor(1, "ignite-zero-disk")
        self.owner_pid = os.getpid()
        self.free_offsets: dict[int, list[int]] = {}
        self._end = 0

    def reserve(self, nbytes: int) -> int:
        """Return the offset of ``nbytes`` of free space.

        The space is allocated now, because a disk found full while writing in the background would lose state.
        """
        if self.free_offsets.get(nbytes):
            return self.free_offsets[nbytes].pop()
        offset = self._end
        try:
            os.posix_fallocate(self.descriptor, offset, nbytes)
        except OSError as error:
            raise OSError(
                error.errno,
                f"offload_dir={self.folder!r} has no room for {format_bytes(nbytes)} more: {error.strerror}. "
                "Free some space, or choose a folder on a larger disk.",
            ) from error
        self._end += round_up(nbytes, _BLOCK_BYTES)
        return offset


class Extent:
    """A range of a swap file. Reads and writes run in the background, in the order in which they were asked for."""

    def __init__(self, file: SwapFile, nbytes: int, on_free: Callable[[], None]) -> None:
        self._file = file
        self._offset = file.reserve(nbytes)
        self._errors: list[OSError] = []  # once a write has failed, what the extent holds is not to be trusted
        free_offsets = file.free_offsets.setdefault(nbytes, [])
        weakref.finalize(self, free_offsets.append, self._offset).atexit = False
        weakref.finalize(self, on_free).atexit = False

    def read(self, target: Tensor, start: int = 0) -> Transfer:
        return self._submit(os.preadv, target, start)

    def write(self, source: Tensor, start: int = 0) -> Transfer:
        return self._submit(os.pwritev, source, start)

    def _submit(self, read_or_write: Callable[..., int], tensor: Tensor, start: int) -> Transfer:
        # ``move`` must not refer to ``self``, or a finished transfer could keep the extent from being freed.
        file = self._file
        errors = self._errors
        offset = self._offset + start
        if file.owner_pid != os.getpid():
            raise RuntimeError(
                "This process is a fork of a rank, such as a DataLoader's worker, and cannot use its state on disk. "
                "Call the model in the training process, or give the worker an ordinary copy made from state_dict()."
            )
        # ``move`` takes the view out of this list, so that no view of the tensor outlives the wait for the transfer.
        pending = [as_bytes(tensor)]

        def move() -> None:
            data = pending.pop().numpy().data
            done = 0
            try:
                while done < len(data) and not errors:
                    count = read_or_write(file.descriptor, [data[done:]], offset + done)
                    if not count:
                        raise OSError(0, "the swap file ends early")
                    done += count
            except OSError as error:
                errors.append(error)
            if errors:
                raise OSError(
                    errors[0].errno,
                    f"Swapping under offload_dir={file.folder!r} failed: {errors[0].strerror}. The state there is "
                    "lost. Check the disk, and resume from the last checkpoint.",
                )

        return _DiskTransfer(file.worker.submit(move))
