"""A sharded checkpoint while the ranks write it: on a disk by Note [Commit], and on a store by Note [Upload]."""

import contextlib
import os
from pathlib import Path

from ignite_zero._checkpoint import storage, uploads
from ignite_zero._checkpoint.urls import Location, Url

_RECEIPT = ".receipt"
_CLAIM = "finishing"


def begin(path: Location) -> str:
    """On one rank: start a draft, and return its *ticket*, which is new each time, for all ranks to ``join``."""
    if isinstance(path, Url):
        return uploads.begin(path).relative_to(path).as_posix()
    folder = storage.partial_path(path)
    storage.sweep(folder.parent, lambda each: each == path)
    storage.make_folder(folder, exist_ok=False)
    return folder.name


def join(path: Location, ticket: str) -> "Draft":
    return _OnStore(path, path / ticket) if isinstance(path, Url) else _OnDisk(path, path.with_name(ticket))


class _OnDisk:
    def __init__(self, path: Path, folder: Path) -> None:
        self._path, self.folder = path, folder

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

    def commit(self) -> None:
        storage.commit(self.folder, self._path)

    def discard(self) -> None:
        storage.discard(self.folder)


class _OnStore:
    """Nothing can be claimed here, so two ranks may both finish the checkpoint. They write the same bytes."""

    def __init__(self, path: Url, marker: Url) -> None:
        self._path, self._marker, self.folder = path, marker, marker.parent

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
            if set(names) <= set(self.folder.listing()):
                return self.folder.store.each(Url.read_bytes, [self.folder / name for name in names])
        return None

    def commit(self) -> None:
        """The manifest has made it whole. What cannot be tidied now is left to a later sweep."""
        with contextlib.suppress(OSError):
            uploads.tidy(self._path)

    discard = commit


Draft = _OnDisk | _OnStore
