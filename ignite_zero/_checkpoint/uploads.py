"""Writing and deleting checkpoints on an object store, where an object appears whole but nothing can be renamed.

Note [Upload]: a checkpoint is written under its final name, and is whole once its manifest is there. A *marker* is put
into its folder first and removed last, so a folder with a marker and no whole manifest is unfinished: it is not
listed, and a later run removes it. If the name is taken, the new checkpoint goes into a subfolder, ``revision-N``. The
highest whole revision counts, and the others are deleted only after its manifest has been written.
"""

import collections
import contextlib
import io
import re
import uuid
from collections.abc import Callable, Collection, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import BinaryIO

from ignite_zero._checkpoint.urls import Location, Url

MANIFEST = "manifest.json"
MARKER = ".partial-"
_REVISION = re.compile(r"revision-(\d{1,18})")


def revisions(names: Iterable[str]) -> list[str]:
    """The revisions among the names in a checkpoint's folder, the newest first."""
    numbers = {name: int(match[1]) for name in names if (match := _REVISION.fullmatch(name))}
    return sorted(numbers, key=numbers.__getitem__, reverse=True)


def _is_marked(names: Iterable[str]) -> bool:
    return any(name.startswith(MARKER) for name in names)


def is_whole(folder: Location, names: Collection[str]) -> bool:
    """``names`` are those in the folder. Over SFTP and the like, a kill can also leave half a manifest."""
    return MANIFEST in names and (not _is_marked(names) or (folder / MANIFEST).read_bytes().endswith(b"}"))


def content(url: Url) -> Url | None:
    """The folder with the checkpoint's files, be they whole, damaged or foreign. ``None`` if there is none."""
    return _content(url, url.listing())


def _content(url: Url, inside: dict[str, int | None]) -> Url | None:
    for name in revisions(inside):
        if is_whole(url / name, (url / name).listing()):
            return url / name
    has_files = any(size is not None for size in inside.values())
    return url if is_whole(url, inside) or (has_files and not _is_marked(inside)) else None


def names_in(folder: Url) -> list[str]:
    return sorted(name for name, size in folder.listing().items() if size is not None or content(folder / name))


def make_folder(folder: Url) -> None:
    """Most stores need no folder made, and many credentials may not make a bucket."""
    if not folder.listing():
        with contextlib.suppress(PermissionError):
            folder.call("makedirs", exist_ok=True)


def _mark(folder: Url) -> Url:
    marker = folder / f"{MARKER}{uuid.uuid4().hex[:8]}"
    marker.write_bytes(b"unfinished\n")
    return marker


def begin(url: Url) -> Url:
    """Return the marker in the folder to which the ranks are to write."""
    current = None
    if url.listing():
        tidy(url)
        current = content(url)
    if current is not None or url.is_file():
        number = _REVISION.fullmatch(current.name) if current and current != url else None
        url /= f"revision-{int(number[1]) + 1 if number else 1}"
    with contextlib.suppress(PermissionError):
        url.call("makedirs", exist_ok=True)
    return _mark(url)


def tidy(url: Url) -> None:
    """Remove all that is not the checkpoint itself: unfinished uploads, replaced revisions and markers."""
    inside = url.listing()
    current = _content(url, inside)
    if current is None:
        if _is_marked(inside) or revisions(inside):
            _erase(url)
        return
    for name in revisions(inside):
        if url / name != current:
            _erase(url / name)
    if current != url:
        _remove_files(url, inside)
        if url.is_file():
            url.unlink()
    kept = inside if current == url else current.listing()
    if MANIFEST in kept:
        _remove_files(current, {name: size for name, size in kept.items() if name.startswith(MARKER)})


def delete(url: Url) -> None:
    """Delete a checkpoint, so that half of one is never listed."""
    if url.is_file():
        url.unlink()
    if url.listing():
        with contextlib.suppress(OSError):  # A store that is full must still let go of old checkpoints.
            _mark(url)
        _erase(url)


def _erase(folder: Url) -> None:
    inside = folder.listing()
    if MANIFEST in inside:
        (folder / MANIFEST).unlink()
    for name in [name for name, size in inside.items() if size is None]:
        _erase(folder / name)
    abort(folder)
    _remove_files(folder, inside)
    with contextlib.suppress(OSError):  # Only some stores have real folders.
        folder.call("rmdir")


def _remove_files(folder: Url, inside: dict[str, int | None]) -> None:
    """The manifest goes first and the markers last."""
    files = [name for name, size in inside.items() if size is not None]
    for stage in range(3):
        names = [name for name in files if stage == (name != MANIFEST) + name.startswith(MARKER)]
        folder.store.each(Url.unlink, [folder / name for name in names])


def abort(url: Url) -> None:
    """End S3's multipart uploads at or below a place, which a killed writer leaves and which no listing shows."""
    driver = url.store.driver
    if not hasattr(driver, "list_multipart_uploads"):
        return
    bucket, _, key = url.key.partition("/")
    with contextlib.suppress(OSError), url.store.errors(url):  # It takes permissions that saving does not.
        for upload in driver.list_multipart_uploads(bucket, timeout=url.store.timeout):
            if f"{upload['Key']}/".startswith(f"{key}/"):
                driver.abort_mpu(bucket, upload["Key"], upload["UploadId"])


@contextlib.contextmanager
def uploading(folder: Url) -> Iterator[Callable[[str, bytes], None]]:
    """Yield a function that starts an object's upload, and first waits if the store has enough to do."""
    pending: collections.deque[Future[None]] = collections.deque()

    def upload(name: str, content: bytes) -> None:
        if len(pending) == folder.store.concurrency:
            pending.popleft().result()
        pending.append(threads.submit((folder / name).write_bytes, content))

    with ThreadPoolExecutor(folder.store.concurrency) as threads:
        yield upload
        for each in pending:
            each.result()


class Stream(io.RawIOBase):
    """One large object, which is uploaded as it is written and appears only if the ``with`` block succeeds."""

    def __init__(self, url: Url) -> None:
        abort(url)
        self._url = url
        self._file: BinaryIO = url.call("open", "wb")

    def write(self, data: bytes | memoryview) -> int:  # type: ignore[override]
        view = memoryview(data).cast("B")
        with self._url.store.errors(self._url):
            for start in range(0, len(view), 1 << 20):
                self._file.write(view[start : start + (1 << 20)])
        return len(view)

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        from fsspec.spec import AbstractBufferedFile

        with self._url.store.errors(self._url):
            if kind is not None and isinstance(self._file, AbstractBufferedFile):
                self._file.closed = True  # Closing it, as the garbage collector would, publishes what it has.
                self._file.discard()
                return
            self._file.close()
        if kind is not None:
            self._url.unlink()
