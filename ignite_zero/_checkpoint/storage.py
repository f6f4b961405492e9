"""All access to checkpoint files. A crash at any moment of a write or a deletion leaves the old content or the new.

Note [Commit]: new content is written under a hidden name and flushed; then it is renamed, and the folder that holds it
is flushed. Only after that is anything deleted. A folder cannot be renamed over another, so the old one is first given
a second hidden name, where ``locate`` still finds it. An object store cannot rename: see Note [Upload].
"""

import contextlib
import errno
import io
import os
import re
import shutil
import stat as modes
import uuid
import zlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

import torch

from ignite_zero._checkpoint import uploads
from ignite_zero._checkpoint.downloads import Download
from ignite_zero._checkpoint.urls import Location, Status, Url

if TYPE_CHECKING:
    from _typeshed import WriteableBuffer

T = TypeVar("T")
R = TypeVar("R")
_STRIDE = 8 << 20
_HIDDEN = re.compile(r"\.(?P<name>.+)\.(?P<kind>previous|partial-[0-9a-f]{8})", re.DOTALL)


def exists(path: Location) -> bool:
    return path.exists()


def is_file(path: Location) -> bool:
    return path.is_file()


def is_folder(path: Location) -> bool:
    return path.is_dir()


def read_bytes(path: Location) -> bytes:
    return path.read_bytes()


def stat(path: Location) -> os.stat_result | Status:
    """A checkpoint on a store has the time of its manifest."""
    if isinstance(path, Url) and (folder := uploads.content(path)):
        return (folder / uploads.MANIFEST).stat() if (folder / uploads.MANIFEST).exists() else Status(0, 0)
    return path.stat()


class Source(io.RawIOBase):
    """A file that is open for reading, and that does not let a failed read pass for damage.

    zipfile, pickle and torch report a failed read as a broken file, and ``resume`` would take an older checkpoint.
    So after a failure, the end of the ``with`` block raises that error in place of any other.
    """

    def __init__(self, path: Location, file: io.BufferedIOBase | Download) -> None:
        self._path = path
        self._file = file
        self._failure: OSError | None = None

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        return self._file.seek(offset, whence)

    def readinto(self, buffer: "WriteableBuffer") -> int:
        if self._failure is None:
            try:
                return self._file.readinto(buffer)
            except OSError as error:
                self._failure = OSError(error.errno, error.strerror, str(self._path)) if error.errno else error
        raise self._failure

    def __exit__(self, *_: object) -> None:
        self._file.close()
        if self._failure is not None:
            raise self._failure from None


def reading(path: Location) -> Source:
    if isinstance(path, Url):
        return Source(path, Download(path))
    if not modes.S_ISREG(path.stat().st_mode):  # A pipe or a device could be read forever.
        raise ValueError(f"{path} is no ordinary file. Copy the checkpoint to a disk first.")
    return Source(path, open(path, "rb"))  # noqa: SIM115


def each(place: Location, work: Callable[[T], R], items: Iterable[T]) -> list[R]:
    """Return ``work(item)`` for each item. For a place on a store, the items' requests are made at once."""
    return place.store.each(work, items) if isinstance(place, Url) else [work(item) for item in items]


def file_size(path: Location) -> int:
    return path.size() if isinstance(path, Url) else path.stat().st_size


def make_folder(path: Location, exist_ok: bool = True) -> None:
    if isinstance(path, Url):
        uploads.make_folder(path)
    else:
        os.makedirs(path, exist_ok=exist_ok)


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

    def tell(self) -> int:
        return self.size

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


def locate(path: Location) -> Location:
    """Where the content of ``path`` is, even after a crash in the middle of replacing it."""
    if isinstance(path, Url) or path.exists():
        return path
    return _previous_path(path) if _previous_path(path).exists() else path


def newest_revision(path: Location) -> Location:
    """The folder with a checkpoint's files. It may have been replaced on a store, and copied from there since."""
    folders = [path / name for name in uploads.revisions(list_folder(path))]
    return next((each for each in folders if uploads.is_whole(each, list_folder(each))), path)


def list_folder(folder: Location) -> list[str]:
    if isinstance(folder, Url):
        return list(folder.listing())
    return os.listdir(folder) if folder.is_dir() else []


def sizes_in(folder: Location) -> dict[str, int]:
    """The sizes of a folder's files, as far as one listing tells them."""
    if isinstance(folder, Url):
        return {name: size for name, size in folder.listing().items() if size}
    return {entry.name: entry.stat().st_size for entry in os.scandir(folder) if entry.is_file()}


def size_of(path: Location) -> int:
    """The bytes of a file, or of the files in a checkpoint's folder; 0 if there is neither."""
    path = newest_revision(locate(path))
    return sum(sizes_in(path).values()) if path.is_dir() else path.stat().st_size if path.exists() else 0


def folders_at(root: Location, depth: int) -> list[Location]:
    """The folders that lie ``depth`` levels below ``root``."""
    if not depth:
        return [root]
    inside = [root / name for name in list_folder(root) if (root / name).is_dir()]
    return [folder for each in inside for folder in folders_at(each, depth - 1)]


def names_in(folder: Location, wanted: Callable[[str], object] = bool) -> list[str]:
    """Return the ``wanted`` names that ``locate`` finds in a folder."""
    if isinstance(folder, Url):
        return uploads.names_in(folder, wanted)
    found = {name: _HIDDEN.fullmatch(name) for name in list_folder(folder)}
    replaced = {match["name"] for match in found.values() if match and match["kind"] == "previous"}
    visible = {name for name, match in found.items() if not match}
    return sorted(filter(wanted, visible | replaced))


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a hidden path to write and flush, which then becomes ``path``."""
    partial = partial_path(path)
    try:
        yield partial
        commit(partial, path)
    finally:
        discard(partial)


@contextlib.contextmanager
def creating(path: Location) -> Iterator[Sink | uploads.Stream]:
    """Yield a file to write from start to end, which takes the place of ``path`` if the block succeeds."""
    if isinstance(path, Url):
        with uploads.Stream(path) as stream:
            yield stream
    else:
        with replacing(path) as partial, Sink(partial) as sink:
            yield sink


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


def recover(path: Location) -> None:
    """Undo a replacement that was cut short."""
    if locate(path) != path:
        os.replace(locate(path), path)


def delete(path: Location) -> None:
    """Delete a checkpoint, so that half of one is never seen."""
    if isinstance(path, Url):
        uploads.delete(path)
        return
    _erase(_previous_path(path))
    _erase(path)


def sweep(folder: Location, ours: Callable[[Location], object]) -> None:
    """Remove what killed writers have left of the paths for which ``ours`` holds."""
    if isinstance(folder, Url):
        for name in filter(lambda name: ours(folder / name), folder.listing()):
            uploads.sweep(folder / name)
        return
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
        # The folder first gets a new hidden name. Another job could otherwise commit what is left of its own draft.
        hidden = _HIDDEN.fullmatch(path.name)
        doomed = partial_path(path.with_name(hidden["name"]) if hidden else path)
        os.replace(path, doomed)
        shutil.rmtree(doomed)
    elif os.path.lexists(path):
        path.unlink(missing_ok=True)


def sync(path: Location) -> None:
    """Flush a file or a folder."""
    if isinstance(path, Url):
        return
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # Some network file systems cannot flush a folder.
            raise
    finally:
        os.close(descriptor)
