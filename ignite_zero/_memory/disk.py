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


def unwritable(folder: str, error: OSError) -> OSError:
    message = f"offload_dir={folder!r} cannot be written to: {error.strerror}. Choose another folder."
    return OSError(error.errno, message)


class _Operation(Transfer):
    def __init__(self, future: Future[None]) -> None:
        self._future = future

    def wait(self, on_host: bool = False) -> None:
        self._future.result()


class SwapFile:
    """One file, cut into extents. It closes with the last of them."""

    def __init__(self, folder: str) -> None:
        self.folder = folder
        try:
            os.makedirs(folder, exist_ok=True)
            with tempfile.TemporaryFile(dir=folder, prefix="ignite-zero-") as file:
                self.descriptor = os.dup(file.fileno())
        except OSError as error:
            raise unwritable(folder, error) from error
        weakref.finalize(self, os.close, self.descriptor)
        self.worker = ThreadPoolExecutor(1, "ignite-zero-disk")  # one, so that operations keep their order
        self.process = os.getpid()
        self.unused: dict[int, list[int]] = {}
        self._end = 0

    def reserve(self, nbytes: int) -> int:
        """Allocate the space now: a disk found full while writing in the background would lose state."""
        if self.unused.get(nbytes):
            return self.unused[nbytes].pop()
        try:
            if hasattr(os, "posix_fallocate"):
                os.posix_fallocate(self.descriptor, self._end, nbytes)
        except OSError as error:
            raise OSError(
                error.errno,
                f"offload_dir={self.folder!r} has no room for {format_bytes(nbytes)} more: {error.strerror}. "
                "Free some space, or choose a folder on a larger disk.",
            ) from error
        offset, self._end = self._end, self._end + round_up(nbytes, 4096)
        return offset


class Extent:
    """A range of a swap file. Reads and writes run in the background, in the order in which they were asked for."""

    def __init__(self, file: SwapFile, nbytes: int, on_free: Callable[[], None]) -> None:
        self._file, self._offset = file, file.reserve(nbytes)
        self._errors: list[OSError] = []  # once a write has failed, what the extent holds is not to be trusted
        weakref.finalize(self, file.unused.setdefault(nbytes, []).append, self._offset).atexit = False
        weakref.finalize(self, on_free).atexit = False

    def read(self, target: Tensor, start: int = 0) -> Transfer:
        return self._submit(os.preadv, target, start)

    def write(self, source: Tensor, start: int = 0) -> Transfer:
        return self._submit(os.pwritev, source, start)

    def _submit(self, call: Callable[..., int], tensor: Tensor, start: int) -> Transfer:
        file, errors, holder, offset = self._file, self._errors, [as_bytes(tensor)], self._offset + start

        if file.process != os.getpid():
            raise RuntimeError(
                "This process is a fork of a rank, such as a DataLoader's worker, and cannot use its state on disk. "
                "Call the model in the training process, or give the worker an ordinary copy made from state_dict()."
            )

        def move() -> None:
            data, done = holder.pop().numpy().data, 0  # popped, so that no view outlives the wait
            try:
                while done < len(data) and not errors:
                    count = call(file.descriptor, [data[done:]], offset + done)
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

        return _Operation(file.worker.submit(move))
