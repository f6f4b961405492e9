"""A sharded checkpoint while the ranks write it: on a disk by Note [Commit], and on a store by Note [Upload]."""

import contextlib
import os
from collections.abc import Mapping
from pathlib import Path

from ignite_zero._checkpoint import storage, uploads
from ignite_zero._checkpoint.urls import Location, Url

_RECEIPT = ".receipt"
_CLAIM = "finishing"
REMOVED = "its files were removed, as by another job that saves under the same names. Give each job its own folder."


def begin(path: Location) -> str:
    """On one rank: start a draft, and return its *ticket*, which is new each time, for all ranks to ``join``."""
    if isinstance(path, Url):
        return uploads.begin(path).relative_to(path).as_posix()
    folder = storage.partial_path(path)
    storage.sweep(folder.parent, lambda found: found == path)
    storage.make_folder(folder, exist_ok=False)
    return folder.name


def join(path: Location, ticket: str) -> "Draft":
    return _OnStore(path, path / ticket) if isinstance(path, Url) else _OnDisk(path, path.with_name(ticket))


class _OnDisk:
    def __init__(self, path: Path, folder: Path) -> None:
        self._path = path
        self.folder = folder

    def is_visible(self) -> bool:
        """Whether this rank shares the storage of the one that began."""
        return self.folder.is_dir()

    def write(self, name: str, content: bytes) -> None:
        with storage.Sink(self.folder / name) as sink:
            sink.write(content)

    def hand_in(self, rank: int, receipt: bytes) -> None:
        (unfinished := self.folder / f"{rank}.unfinished").write_bytes(receipt)
        os.replace(unfinished, self.folder / f"{rank}{_RECEIPT}")

    def collect(self, size: int) -> list[bytes] | None:
        """The receipts of all ``size`` ranks, once they are there and unless another rank has taken them."""
        try:
            if sum(name.endswith(_RECEIPT) for name in storage.list_folder(self.folder)) < size:
                return None
            # Moving a receipt succeeds only once, and stays impossible after the folder has been committed.
            os.replace(self.folder / f"0{_RECEIPT}", self.folder / _CLAIM)
        except FileNotFoundError:
            return None
        paths = [self.folder / _CLAIM, *(self.folder / f"{rank}{_RECEIPT}" for rank in range(1, size))]
        receipts = [path.read_bytes() for path in paths]
        for path in paths:
            path.unlink()
        return receipts

    def commit(self, sizes: Mapping[str, int]) -> None:
        storage.commit(self.folder, self._path)  # Another job removes a draft only by renaming all of it.

    def discard(self) -> None:
        storage.discard(self.folder)


class _OnStore:
    """Nothing can be claimed here, so two ranks may both finish the checkpoint. They write the same bytes."""

    def __init__(self, path: Url, marker: Url) -> None:
        self._path = path
        self._marker = marker
        self.folder = marker.parent

    def is_visible(self) -> bool:
        return self._marker.exists()

    def write(self, name: str, content: bytes) -> None:
        (self.folder / name).write_bytes(content)

    def _receipt(self, rank: int) -> str:
        return f"{self._marker.name}.{rank}{_RECEIPT}"  # It is removed with the marker.

    def hand_in(self, rank: int, receipt: bytes) -> None:
        self.write(self._receipt(rank), receipt)

    def collect(self, size: int) -> list[bytes] | None:
        names = [self._receipt(rank) for rank in range(size)]
        with contextlib.suppress(FileNotFoundError):
            if {self._marker.name, *names} <= set(self.folder.listing()):
                return self.folder.store.each(Url.read_bytes, [self.folder / name for name in names])
        return None

    def commit(self, sizes: Mapping[str, int]) -> None:
        """Confirm the checkpoint, whose manifest has been written and lists files of these ``sizes``."""
        if not uploads.commit(self._path, self._marker, sizes):
            raise RuntimeError(f"{self._path} was not saved: {REMOVED}")

    def discard(self) -> None:
        with contextlib.suppress(OSError):  # What cannot be removed now is left to a later sweep.
            uploads.discard(self._marker)


Draft = _OnDisk | _OnStore
