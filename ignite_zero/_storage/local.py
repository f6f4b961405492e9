"""Checkpoints on a disk.

Note [Commit]: new content is written under a hidden name and flushed; then it is renamed, and the folder that holds it
is flushed. Only after that is anything deleted. A folder cannot be renamed over another, so the old one is first given
a second hidden name, where ``locate`` still finds it. An object store cannot rename: see Note [Upload].
"""

import contextlib
import errno
import os
import re
import shutil
import stat
import uuid
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import TypeVar

from ignite_zero._storage.base import RECEIPT, DataFile, Facts, FileReader, Storage
from ignite_zero._storage.url import Location

T = TypeVar("T")
R = TypeVar("R")
_WRITE_BYTES = 8 << 20  # The disk is told to start on a file's pages after each this many bytes.
_HIDDEN = re.compile(r"\.(?P<name>.+)\.(?P<kind>previous|partial-[0-9a-f]{8})", re.DOTALL)
_CLAIM = "finishing"  # The rank that finishes a draft gives this name to rank 0's receipt.


class LocalStorage(Storage):
    """A place on a disk, or on a network file system."""

    path: Path
    read_size = 1 << 20

    def __init__(self, path: Path) -> None:
        self.path = path

    def _at(self, path: Location) -> Storage:
        return LocalStorage(Path(path))

    def read(self) -> FileReader:
        if not stat.S_ISREG(self.path.stat().st_mode):  # A pipe or a device could be read forever.
            raise ValueError(f"{self.path} is no ordinary file. Copy the checkpoint to a disk first.")
        return FileReader(self.path, open(self.path, "rb"))  # noqa: SIM115

    def size(self) -> int:
        return self.path.stat().st_size

    def _status(self) -> os.stat_result | None:
        try:
            return self.locate().stat()
        except (FileNotFoundError, NotADirectoryError):
            return None

    def modified(self) -> int:
        status = self._status()
        return status.st_mtime_ns if status else 0

    def identity(self) -> int | None:
        status = self._status()
        return status.st_ino if status else None

    def entries(self) -> list[str]:
        try:
            return os.listdir(self.path)
        except (FileNotFoundError, NotADirectoryError):
            return []

    def sizes(self) -> dict[str, int]:
        return {entry.name: entry.stat().st_size for entry in os.scandir(self.path) if entry.is_file()}

    def names(self, wanted: Callable[[str], object] = bool) -> list[str]:
        names = set()
        for name in self.entries():
            hidden = _HIDDEN.fullmatch(name)
            if not hidden:
                names.add(name)
            elif hidden["kind"] == "previous":
                names.add(hidden["name"])
        return sorted(filter(wanted, names))

    def locate(self) -> Path:
        if self.path.exists():
            return self.path
        previous = _previous_path(self.path)
        return previous if previous.exists() else self.path

    def at_once(self, work: Callable[[T], R], items: Iterable[T]) -> list[R]:
        return [work(item) for item in items]

    def make_folder(self) -> None:
        os.makedirs(self.path, exist_ok=True)

    @contextlib.contextmanager
    def create(self) -> Iterator["Sink"]:
        partial = _partial_path(self.path)
        try:
            with Sink(partial) as sink:
                yield sink
            _commit(partial, self.path)
        finally:
            _discard(partial)

    def begin(self) -> str:
        folder = _partial_path(self.path)
        LocalStorage(self.path.parent).sweep(lambda found: found == self.path)
        os.makedirs(folder)
        return folder.name

    def draft(self, ticket: str) -> "_LocalDraft":
        return _LocalDraft(self.path, self.path.with_name(ticket))

    def delete(self) -> None:
        _erase(_previous_path(self.path))
        _erase(self.path)

    def recover(self) -> None:
        found = self.locate()
        if found != self.path:
            os.replace(found, self.path)

    def sweep(self, ours: Callable[[Location], object]) -> None:
        for name in self.entries():
            hidden = _HIDDEN.fullmatch(name)
            if not hidden:
                continue
            checkpoint = self.path / hidden["name"]
            if not ours(checkpoint):
                continue
            is_the_only_copy = LocalStorage(checkpoint).locate() == self.path / name
            if not is_the_only_copy:
                _discard(self.path / name)


class _LocalDraft:
    """A ``Draft`` in a hidden folder, which the commit renames."""

    def __init__(self, path: Path, folder: Path) -> None:
        self._path = path
        self.folder = folder

    def is_visible(self) -> bool:
        return self.folder.is_dir()

    def write(self, name: str, content: bytes) -> None:
        with Sink(self.folder / name) as sink:
            sink.write(content)

    @contextlib.contextmanager
    def writing_data(self, name_of: Callable[[int], str], part_size: int | None) -> Iterator["_OneFile"]:
        name = name_of(0)
        with Sink(self.folder / name, checksum=True) as sink:
            writer = _OneFile(name, sink)
            yield writer
        writer.facts[name] = {"bytes": sink.size, "crc32": sink.crc}

    def hand_in(self, rank: int, receipt: bytes) -> None:
        unfinished = self.folder / f"{rank}.unfinished"
        unfinished.write_bytes(receipt)
        os.replace(unfinished, self.folder / f"{rank}{RECEIPT}")

    def collect(self, size: int) -> list[bytes] | None:
        try:
            if sum(name.endswith(RECEIPT) for name in os.listdir(self.folder)) < size:
                return None
            # Moving a receipt succeeds only once, and stays impossible after the folder has been committed.
            os.replace(self.folder / f"0{RECEIPT}", self.folder / _CLAIM)
        except FileNotFoundError:
            return None
        paths = [self.folder / _CLAIM, *(self.folder / f"{rank}{RECEIPT}" for rank in range(1, size))]
        receipts = [path.read_bytes() for path in paths]
        for path in paths:
            path.unlink()
        return receipts

    def commit(self, sizes: Mapping[str, int]) -> None:
        _commit(self.folder, self._path)  # No file can be missing: ``_erase`` takes a draft away as a whole.

    def discard(self) -> None:
        _discard(self.folder)


class _OneFile:
    """A ``DataWriter`` that puts all items into one file."""

    def __init__(self, name: str, sink: "Sink") -> None:
        self.facts: Facts = {}
        self._name = name
        self._sink = sink

    def file_for(self, nbytes: int) -> tuple[str, DataFile]:
        return self._name, self._sink


class Sink:
    """A new file, which is on the disk when its ``with`` block ends.

    The disk starts on each piece while the next is written, so the final flush has little left to do.

    Attributes:
        size: the bytes written so far.
        crc: their CRC-32, if ``checksum`` is true.
    """

    def __init__(self, path: Path, checksum: bool = False) -> None:
        self.size = 0
        self.crc = 0
        self._path = path
        self._checksum = checksum
        self._size_at_last_advice = 0
        self._error: OSError | None = None  # the first one
        self._file = open(path, "wb")  # noqa: SIM115

    def write(self, data: bytes | memoryview) -> int:
        view = memoryview(data).cast("B")
        try:
            for start in range(0, len(view), _WRITE_BYTES):
                self._write(view[start : start + _WRITE_BYTES])
        except OSError as error:
            self._error = self._error or error
            raise
        return len(view)

    def _write(self, piece: memoryview) -> None:
        self._file.write(piece)
        self.size += len(piece)
        if self._checksum:
            self.crc = zlib.crc32(piece, self.crc)
        if self.size - self._size_at_last_advice >= _WRITE_BYTES:
            # The advice starts the write of dirty pages without waiting, and frees those that are done.
            self._size_at_last_advice = self.size
            with contextlib.suppress(OSError):
                os.posix_fadvise(self._file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)

    def tell(self) -> int:
        return self.size

    def flush(self) -> None:
        """Do nothing. ``torch.save`` asks for this after every object, and the end of the block is soon enough."""

    def fileno(self) -> int:
        """Refuse, since torch's old serialization format would write to the descriptor and bypass ``write``."""
        raise AttributeError("fileno")

    def __enter__(self) -> "Sink":
        return self

    def __exit__(self, kind: type[BaseException] | None, error: BaseException | None, *_: object) -> None:
        try:
            with self._file:
                if error is None:
                    self._file.flush()
                    os.fsync(self._file.fileno())
        except OSError as flush_error:
            self._error = self._error or flush_error
        # torch.save reports a full disk as a wrong position in the file, so the first error is raised instead.
        failure = self._error
        self._error = None
        if failure is not None:
            raise OSError(failure.errno, failure.strerror or str(failure), str(self._path)) from None


def flush(path: Path) -> None:
    """Wait until a file or a folder is on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # Some network file systems cannot flush a folder.
            raise
    finally:
        os.close(descriptor)


def _partial_path(path: Path) -> Path:
    return path.with_name(f".{path.name}.partial-{uuid.uuid4().hex[:8]}")


def _previous_path(path: Path) -> Path:
    return path.with_name(f".{path.name}.previous")


def _commit(partial: Path, path: Path) -> None:
    """Give ``partial``, whose files have been flushed, the name ``path``. See Note [Commit]."""
    previous = _previous_path(path)
    if partial.is_dir():
        flush(partial)
    # One file can be renamed over another in one step, but a folder cannot be on either side.
    if path.is_dir() or (path.exists() and partial.is_dir()):
        _erase(previous)
        os.replace(path, previous)
    try:
        os.replace(partial, path)
    except OSError:
        LocalStorage(path).recover()
        raise
    flush(path.parent)
    _discard(previous)


def _discard(path: Path) -> None:
    """Remove a hidden file or folder. If that fails, a later ``sweep`` removes it."""
    with contextlib.suppress(OSError):
        _erase(path)


def _erase(path: Path) -> None:
    """Remove a file or a folder, if there is one."""
    if path.is_dir() and not path.is_symlink():
        # The folder first gets a new hidden name, so that nobody reads half of it, and no other job commits that half.
        hidden = _HIDDEN.fullmatch(path.name)
        visible_path = path.with_name(hidden["name"]) if hidden else path
        doomed = _partial_path(visible_path)
        os.replace(path, doomed)
        shutil.rmtree(doomed)
    elif os.path.lexists(path):
        path.unlink(missing_ok=True)
