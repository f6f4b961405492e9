"""All access to checkpoint files. A crash at any moment of a write or a deletion leaves the old content or the new.

Note [Commit]: new content is written under a hidden name and flushed; then it is renamed, and the folder that holds it
is flushed. Only after that is anything deleted. A folder cannot be renamed over another, so the old one is first given
a second hidden name, where ``locate`` still finds it.
"""

import contextlib
import errno
import os
import re
import shutil
import uuid
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path

import torch

_STRIDE = 8 << 20
_HIDDEN = re.compile(r"\.(?P<name>.+)\.(?P<kind>previous|partial-[0-9a-f]{8})", re.DOTALL)

exists, is_file, is_folder, read_bytes = Path.exists, Path.is_file, Path.is_dir, Path.read_bytes
open_file, stat, rename, remove_file, make_folder = open, os.stat, os.replace, os.unlink, os.makedirs


class Sink:
    """A new file. The disk starts on each piece while the next is written, so the final flush has little left to do."""

    def __init__(self, path: Path, checksum: bool = False) -> None:
        self.size = self.crc = 0
        self._path, self._checksum, self._advised = path, checksum, 0
        self._error: OSError | None = None
        self._file = open(path, "wb")  # noqa: SIM115

    def write(self, data: bytes | memoryview) -> int:
        view = memoryview(data).cast("B")
        try:
            for start in range(0, len(view), _STRIDE):
                self._write(view[start : start + _STRIDE])
        except OSError as error:
            self._error = self._error or error
            raise
        return len(view)

    def _write(self, piece: memoryview) -> None:
        self._file.write(piece)
        self.size += len(piece)
        if self._checksum:
            self.crc = zlib.crc32(piece, self.crc)
        if self.size - self._advised >= _STRIDE and hasattr(os, "posix_fadvise"):
            # This starts the write of dirty pages without waiting, and frees those that are done.
            self._advised = self.size
            with contextlib.suppress(OSError):
                os.posix_fadvise(self._file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)

    def flush(self) -> None:
        """``torch.save`` asks for this after every object; leaving the ``with`` block is soon enough."""

    def fileno(self) -> int:
        """Refused, since torch's old serialization format would write to the descriptor and bypass ``write``."""
        raise AttributeError("fileno")

    def __enter__(self) -> "Sink":
        return self

    def __exit__(self, kind: type[BaseException] | None, error: BaseException | None, *_: object) -> None:
        try:
            with self._file:
                if error is None:
                    self._file.flush()
                    os.fsync(self._file.fileno())
        except OSError as late:
            self._error = self._error or late
        # torch.save reports a full disk as a wrong position in the file, so the first error is raised instead.
        failure, self._error = self._error, None
        if failure is not None:
            raise OSError(failure.errno, failure.strerror or str(failure), str(self._path)) from None


@contextlib.contextmanager
def with_crcs() -> Iterator[None]:
    """Have ``torch.save`` write checksums, even where the user has turned them off."""
    before = torch.serialization.get_crc32_options()
    torch.serialization.set_crc32_options(True)
    try:
        yield
    finally:
        torch.serialization.set_crc32_options(before)


def partial_path(path: Path) -> Path:
    return path.with_name(f".{path.name}.partial-{uuid.uuid4().hex[:8]}")


def _previous_path(path: Path) -> Path:
    return path.with_name(f".{path.name}.previous")


def locate(path: Path) -> Path:
    """Where the content of ``path`` is, even after a crash in the middle of replacing it."""
    return _previous_path(path) if not path.exists() and _previous_path(path).exists() else path


def list_folder(folder: Path) -> list[str]:
    return os.listdir(folder) if folder.is_dir() else []


def folders_at(root: Path, depth: int) -> list[Path]:
    """The folders that lie ``depth`` levels below ``root``."""
    return [path for path in root.glob("/".join("*" * depth)) if path.is_dir()] if depth else [root]


def names_in(folder: Path) -> list[str]:
    """The names that ``locate`` finds in a folder."""
    found = {name: _HIDDEN.fullmatch(name) for name in list_folder(folder)}
    replaced = {match["name"] for match in found.values() if match and match["kind"] == "previous"}
    return sorted(replaced.union(name for name, match in found.items() if not match))


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a hidden path to write and flush, which then becomes ``path``."""
    partial = partial_path(path)
    try:
        yield partial
        commit(partial, path)
    finally:
        discard(partial)


def commit(partial: Path, path: Path) -> None:
    """Give ``partial``, whose files have been flushed, the name ``path``. See Note [Commit]."""
    previous = _previous_path(path)
    if partial.is_dir():
        sync(partial)
    if path.is_dir() or (path.exists() and partial.is_dir()):
        _erase(previous)
        os.replace(path, previous)
    try:
        os.replace(partial, path)
    except OSError:
        recover(path)
        raise
    sync(path.parent)
    discard(previous)


def recover(path: Path) -> None:
    """Undo a replacement that was cut short."""
    if locate(path) != path:
        os.replace(locate(path), path)


def delete(path: Path) -> None:
    """Delete a checkpoint. A folder is hidden first, so that half of one is never seen."""
    _erase(_previous_path(path))
    if path.is_dir() and not path.is_symlink():
        hidden = partial_path(path)
        os.replace(path, hidden)
        path = hidden
    _erase(path)


def sweep(folder: Path, ours: Callable[[Path], object]) -> None:
    """Remove what killed writers have left of the paths for which ``ours`` holds."""
    for name in list_folder(folder):
        hidden = _HIDDEN.fullmatch(name)
        if hidden and ours(folder / hidden["name"]) and locate(folder / hidden["name"]) != folder / name:
            discard(folder / name)


def discard(path: Path) -> None:
    """Remove a hidden file or folder. If that fails, a later ``sweep`` removes it."""
    with contextlib.suppress(OSError):
        _erase(path)


def _erase(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    elif os.path.lexists(path):
        path.unlink(missing_ok=True)


def sync(path: Path) -> None:
    """Flush a file or a folder."""
    if os.name == "nt":
        return
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # Some network file systems cannot flush a folder.
            raise
    finally:
        os.close(descriptor)
