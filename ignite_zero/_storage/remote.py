"""Checkpoints on an object store. ``uploads.py`` has the rules by which they are written and deleted."""

import contextlib
import io
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import TypeVar

from ignite_zero._storage import uploads
from ignite_zero._storage.base import RECEIPT, REMOVED, DataFile, Facts, FileReader, Storage, facts_of
from ignite_zero._storage.downloads import Download
from ignite_zero._storage.url import Location, Url

T = TypeVar("T")
R = TypeVar("R")
USUAL_PART_BYTES = 8 << 20
_ALIGNMENT = 16  # of each item in an object, so that a reader can use the downloaded values where they lie


class RemoteStorage(Storage):
    """A place on an object store."""

    path: Url
    read_size = 8 << 20

    def __init__(self, path: Url) -> None:
        self.path = path

    def _at(self, path: Location) -> Storage:
        assert isinstance(path, Url)
        return RemoteStorage(path)

    def read(self) -> FileReader:
        return FileReader(self.path, Download(self.path))

    def size(self) -> int:
        return self.path.size()

    def modified(self) -> int:
        folder = uploads.content(self.path)
        file = self.path if folder is None else folder / uploads.MANIFEST
        return file.stat().st_mtime_ns if file.exists() else 0

    def identity(self) -> None:
        """Return nothing: a checkpoint that replaces another gets other keys."""

    def entries(self) -> list[str]:
        return list(self.path.entries())

    def sizes(self) -> dict[str, int]:
        return {name: size for name, size in self.path.listing().items() if size}

    def names(self, wanted: Callable[[str], object] = bool) -> list[str]:
        sizes = {name: size for name, size in self.path.listing().items() if wanted(name)}
        folders = [name for name, size in sizes.items() if size is None]
        contents = self.at_once(lambda name: uploads.content(self.path / name), folders)
        unfinished = {name for name, found in zip(folders, contents) if found is None}
        return sorted(sizes.keys() - unfinished)

    def locate(self) -> Url:
        return self.path

    def at_once(self, work: Callable[[T], R], items: Iterable[T]) -> list[R]:
        return self.path.store.at_once(work, items)

    def make_folder(self) -> None:
        if not self.path.entries():
            with contextlib.suppress(PermissionError):  # Many credentials may not make a bucket, and need not.
                self.path.call("makedirs", exist_ok=True)

    def create(self) -> uploads.StreamedUpload:
        return uploads.StreamedUpload(self.path)

    def begin(self) -> str:
        return uploads.begin(self.path).relative_to(self.path).as_posix()

    def draft(self, ticket: str) -> "_RemoteDraft":
        return _RemoteDraft(self.path, self.path / ticket)

    def delete(self) -> None:
        uploads.delete(self.path)

    def recover(self) -> None:
        """Do nothing: a store holds the old checkpoint until the new one is whole."""

    def sweep(self, ours: Callable[[Location], object]) -> None:
        for name in self.entries():
            if ours(self.path / name):
                uploads.sweep(self.path / name)


class _RemoteDraft:
    """A ``Draft`` in the folder that holds ``marker``. See Note [Upload].

    Nothing can be claimed on a store, so two ranks may both finish the checkpoint. They write the same bytes.
    """

    def __init__(self, path: Url, marker: Url) -> None:
        self._path = path
        self._marker = marker
        self.folder = marker.parent

    def is_visible(self) -> bool:
        return self._marker.exists()

    def write(self, name: str, content: bytes) -> None:
        (self.folder / name).write_bytes(content)

    @contextlib.contextmanager
    def writing_data(self, name_of: Callable[[int], str], part_size: int | None) -> Iterator["_ManyObjects"]:
        with uploads.uploading(self.folder) as upload:
            writer = _ManyObjects(upload, name_of, part_size or USUAL_PART_BYTES)
            yield writer
            writer.send()

    def _receipt(self, rank: int) -> str:
        return f"{self._marker.name}.{rank}{RECEIPT}"  # It is removed with the marker.

    def hand_in(self, rank: int, receipt: bytes) -> None:
        self.write(self._receipt(rank), receipt)

    def collect(self, size: int) -> list[bytes] | None:
        names = [self._receipt(rank) for rank in range(size)]
        with contextlib.suppress(FileNotFoundError):
            if {self._marker.name, *names} <= set(self.folder.entries()):
                return self.folder.store.at_once(Url.read_bytes, [self.folder / name for name in names])
        return None

    def commit(self, sizes: Mapping[str, int]) -> None:
        if not uploads.commit(self._path, self._marker, sizes):
            raise RuntimeError(f"{self._path} was not saved: {REMOVED}")

    def discard(self) -> None:
        with contextlib.suppress(OSError):
            uploads.discard(self._marker)


class _ManyObjects:
    """A ``DataWriter`` that sends each object in one request, while the next is filled.

    So memory stays small, and a killed rank leaves no multipart upload open.
    """

    def __init__(self, upload: Callable[[str, bytes], None], name_of: Callable[[int], str], part_size: int) -> None:
        self.facts: Facts = {}
        self._upload = upload
        self._name_of = name_of
        self._part_size = part_size
        self._buffer = io.BytesIO()

    def file_for(self, nbytes: int) -> tuple[str, DataFile]:
        if self._buffer.tell() + nbytes > self._part_size:
            self.send()
        padding = -self._buffer.tell() % _ALIGNMENT
        self._buffer.write(bytes(padding))
        return self._current_name(), self._buffer

    def send(self) -> None:
        """Start the upload of the object that is being filled, unless it is empty."""
        content = self._buffer.getvalue()
        self._buffer = io.BytesIO()
        if content:
            name = self._current_name()
            self.facts[name] = facts_of(content)
            self._upload(name, content)

    def _current_name(self) -> str:
        return self._name_of(len(self.facts))
