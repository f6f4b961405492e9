"""The operations on a checkpoint's place, which a disk and an object store both have.

A crash at any moment of a write or a deletion leaves either the old checkpoint or the new one.

Reading a small file, and asking whether a place exists, are not here: a ``Url`` does those as a ``Path`` does.
"""

import abc
import contextlib
import io
import os
import zlib
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Protocol, TypeVar

from ignite_zero._storage import uploads
from ignite_zero._storage.url import Location

if TYPE_CHECKING:
    from _typeshed import WriteableBuffer

T = TypeVar("T")
R = TypeVar("R")
Facts = dict[str, dict[str, int]]  # by file name, its "bytes" and "crc32", as a manifest lists them
RECEIPT = ".receipt"
# The end of the error for a save whose draft has disappeared.
REMOVED = "its files were removed, as by another job that saves under the same names. Give each job its own folder."


class Writable(Protocol):
    def write(self, data: bytes | memoryview, /) -> int: ...


class DataFile(Writable, Protocol):
    def tell(self) -> int: ...


class DataWriter(Protocol):
    """Spreads the items that one rank writes over its data files: one file on a disk, and several on a store.

    Attributes:
        facts: the size and checksum of each file, once the ``with`` block has ended.
    """

    facts: Facts

    def file_for(self, nbytes: int) -> tuple[str, DataFile]:
        """Return the name of the file to which an item of about this size is to be written, and that file."""


def facts_of(content: bytes) -> dict[str, int]:
    return {"bytes": len(content), "crc32": zlib.crc32(content)}


class FileReader(io.RawIOBase):
    """A file that is open for reading, and that does not let a failed read pass for damage.

    zipfile, pickle and torch report a failed read as a broken file, and ``resume`` would take an older checkpoint.
    So after a failure, the end of the ``with`` block raises that error in place of any other.
    """

    def __init__(self, path: Location, file: io.BufferedIOBase | io.RawIOBase) -> None:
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
                return self._file.readinto(buffer) or 0
            except OSError as error:
                self._failure = error
                if error.errno:  # The system's own error does not name the file.
                    self._failure = OSError(error.errno, error.strerror, str(self._path))
        raise self._failure

    def __exit__(self, *_: object) -> None:
        self._file.close()
        if self._failure is not None:
            raise self._failure from None


class Draft(Protocol):
    """A sharded checkpoint while the ranks write it into ``folder``.

    Each rank ends by handing in a *receipt*, which lists what it has written.
    """

    @property
    def folder(self) -> Location: ...

    def is_visible(self) -> bool:
        """Return whether this rank shares the storage of the rank that began the draft."""

    def write(self, name: str, content: bytes) -> None:
        """Write one file, and flush it."""

    def writing_data(
        self, name_of: Callable[[int], str], part_size: int | None
    ) -> contextlib.AbstractContextManager[DataWriter]:
        """Open one rank's data files. ``name_of`` names them by number, and ``part_size`` bounds one on a store."""

    def hand_in(self, rank: int, receipt: bytes) -> None:
        """Tell whoever finishes the checkpoint that this rank is done."""

    def collect(self, size: int) -> list[bytes] | None:
        """Return the receipts of all ``size`` ranks, or ``None`` if one is missing or another rank has taken them."""

    def commit(self, sizes: Mapping[str, int]) -> None:
        """Put the checkpoint in place. Its manifest has been written, and lists files of these ``sizes``."""

    def discard(self) -> None:
        """Remove the draft. What cannot be removed now is left to a later ``sweep``."""


class Storage(abc.ABC):
    """A file, a checkpoint or a folder of checkpoints, at ``path``. It need not exist yet.

    Attributes:
        read_size: how many bytes to ask for at a time, to read a whole file quickly.
    """

    path: Location
    read_size: int

    # Reading

    @abc.abstractmethod
    def read(self) -> FileReader:
        """Open the file."""

    @abc.abstractmethod
    def size(self) -> int:
        """Return the bytes of the file."""

    @abc.abstractmethod
    def modified(self) -> int:
        """Return when the checkpoint was written, in nanoseconds, or 0 if that is not known."""

    @abc.abstractmethod
    def identity(self) -> object:
        """Return a value that changes if other content takes the same file names, or ``None``."""

    @abc.abstractmethod
    def entries(self) -> list[str]:
        """Return all names in the folder, also hidden ones. A file or a missing folder has none."""

    @abc.abstractmethod
    def sizes(self) -> dict[str, int]:
        """Return the sizes of the folder's files, as far as one listing tells them."""

    @abc.abstractmethod
    def names(self, wanted: Callable[[str], object] = bool) -> list[str]:
        """Return the ``wanted`` names in the folder, without those of unfinished checkpoints."""

    @abc.abstractmethod
    def locate(self) -> Location:
        """Return where the checkpoint is, even after a crash in the middle of replacing it."""

    @abc.abstractmethod
    def at_once(self, work: Callable[[T], R], items: Iterable[T]) -> list[R]:
        """Return ``work(item)`` for each item. On a store, their requests are made at once."""

    @abc.abstractmethod
    def _at(self, path: Location) -> "Storage":
        """Return another place on the same disk or store."""

    def content(self) -> Location:
        """Return the checkpoint's file, or the folder with its files. A copy from a store may have revisions too."""
        path = self.locate()
        for name in uploads.revisions(self._at(path).entries()):
            if uploads.is_whole(path / name, self._at(path / name).entries()):
                return path / name
        return path

    def total_size(self) -> int:
        """Return the bytes of the checkpoint's files, or 0 if there is none."""
        content = self._at(self.content())
        if content.path.is_dir():
            return sum(content.sizes().values())
        return content.size() if content.path.exists() else 0

    def folders_at(self, depth: int) -> list[Location]:
        """Return the folders that lie ``depth`` levels below this one."""
        if not depth:
            return [self.path]
        folders = []
        for name in self.entries():
            child = self.path / name
            if child.is_dir():
                folders += self._at(child).folders_at(depth - 1)
        return folders

    # Writing

    @abc.abstractmethod
    def make_folder(self) -> None:
        """Make the folder and its parents, unless it exists."""

    @abc.abstractmethod
    def create(self) -> contextlib.AbstractContextManager[Writable]:
        """Open a file to write from start to end. It takes this place if the ``with`` block succeeds."""

    @abc.abstractmethod
    def begin(self) -> str:
        """Start a sharded checkpoint, and return a *ticket* that names its draft. One rank calls this."""

    @abc.abstractmethod
    def draft(self, ticket: str) -> Draft:
        """Return the draft that some rank has begun. Every rank calls this."""

    @abc.abstractmethod
    def delete(self) -> None:
        """Delete the checkpoint, so that half of it is never seen."""

    @abc.abstractmethod
    def recover(self) -> None:
        """Undo a replacement of the checkpoint that was cut short."""

    @abc.abstractmethod
    def sweep(self, ours: Callable[[Location], object]) -> None:
        """Remove what killed writers have left in the folder, for each checkpoint whose path ``ours`` accepts."""
