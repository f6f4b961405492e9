"""Writing and deleting checkpoints on an object store, where an object appears whole but nothing can be renamed.

Note [Upload]: a checkpoint is written under its final name, and is whole once its manifest is there. A *marker* is put
into its folder first and removed last, so a folder with a marker and no whole manifest is unfinished: it is not
listed, and a later run removes it. If the name is taken, the new checkpoint goes into a subfolder, ``revision-N``. The
highest whole revision counts, and lower ones are deleted only after its manifest has been written.

Note [Other jobs]: nothing tells a killed job's upload from that of a job that is still running. So a writer never uses
a folder in which another has been seen. Whoever removes an unfinished upload first replaces the writer's marker with
its own, and then looks for the manifest again. The writer looks at the markers after it has written the manifest. So
either the checkpoint is left alone, or its writer learns that the save has failed, and keeps its older checkpoints.

In this file, ``url`` is the checkpoint's place, and ``folder`` is that place or one of its revisions.
"""

import collections
import contextlib
import glob
import io
import re
import secrets
import uuid
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import BinaryIO

from ignite_zero._storage.url import Location, Sizes, Url

MANIFEST = "manifest.json"
MARKER = ".partial-"
_REVISION = re.compile(r"revision-(\d{1,18})")
_REVISION_STEP = 10**6  # A revision's number rises by a random step, so that two jobs do not choose the same.
_FEW = 4  # Up to this many objects are deleted one by one, which is quicker than a bulk request and its check.
_WRITE_BYTES = 1 << 20
_swept: set[str] = set()  # the names under which this process has removed an upload. See Note [Other jobs].


def _number_of(revision: str) -> int:
    return int(revision.removeprefix("revision-"))


def revisions(names: Iterable[str]) -> list[str]:
    """Return the revisions among the names in a checkpoint's folder, the newest first."""
    return sorted(filter(_REVISION.fullmatch, names), key=_number_of, reverse=True)


def _is_marked(names: Iterable[str]) -> bool:
    return any(name.startswith(MARKER) for name in names)


def is_whole(folder: Location, names: Collection[str]) -> bool:
    """Return whether a folder that holds ``names`` has a whole manifest."""
    if MANIFEST not in names:
        return False
    # Over SFTP and the like, a kill can leave half a manifest. The writer's marker is then still there.
    return not _is_marked(names) or (folder / MANIFEST).read_bytes().endswith(b"}")


def content(url: Url) -> Url | None:
    """Return the folder with the checkpoint's files, be they whole, damaged or another tool's. ``None`` if none."""
    inside = url.listing()
    for name in revisions(inside):
        if is_whole(url / name, (url / name).listing()):
            return url / name
    has_files = any(size is not None for size in inside.values())
    if is_whole(url, inside) or (has_files and not _is_marked(inside)):
        return url
    return None


def _mark(folder: Url) -> Url:
    """Put a new marker into a folder, and return it."""
    marker = folder / f"{MARKER}{uuid.uuid4().hex[:8]}"
    try:
        marker.write_bytes(b"unfinished\n")
    except FileNotFoundError:  # The store has real folders, as an SFTP server does.
        folder.call("makedirs", exist_ok=True)
        marker.write_bytes(b"unfinished\n")
    return marker


def _markers_of_others(names: Iterable[str], marker: Url | None) -> list[str]:
    """Return the markers among ``names`` but for ``marker`` and its receipts, whose names start with the marker's."""
    markers = [name for name in names if name.startswith(MARKER)]
    return [name for name in markers if marker is None or not name.startswith(marker.name)]


def begin(url: Url) -> Url:
    """Choose the folder to which the ranks are to write, and return the marker in it."""
    names = url.listing()
    is_taken = bool(names) or url.key in _swept or url.is_file()
    if not is_taken:
        marker = _mark(url)
        names = url.listing()
        if list(names) == [marker.name]:
            return marker
        marker.unlink()  # Another job has come to the same name at the same time.
    highest = max(map(_number_of, revisions(names)), default=0)
    return _mark(url / f"revision-{highest + 1 + secrets.randbelow(_REVISION_STEP)}")


def commit(url: Url, marker: Url, sizes: Mapping[str, int]) -> bool:
    """Return whether the manifest's files, of these ``sizes``, are safe. If they are, remove what they replace."""
    folder = marker.parent
    inside = folder.listing()
    if any(inside.get(name) != size for name, size in sizes.items()):
        (folder / MANIFEST).unlink()
        return False
    if marker.name not in inside and _markers_of_others(inside, marker):
        return False  # Another job is removing the upload. See Note [Other jobs].
    with contextlib.suppress(OSError):  # What is left now goes in a later sweep.
        _remove_replaced(url, folder, inside)
    return True


def discard(marker: Url) -> None:
    """Remove an upload that has failed, unless it is whole after all or another job has taken over its folder."""
    folder = marker.parent
    inside = folder.listing()
    if not is_whole(folder, inside) and not _markers_of_others(inside, marker):
        _erase_files(folder, inside)


def sweep(url: Url) -> None:
    """Remove all that is not the checkpoint itself: unfinished uploads, replaced revisions and markers."""
    inside = url.listing()
    for name in revisions(inside):
        names = (url / name).listing()
        if is_whole(url / name, names):
            _remove_replaced(url, url / name, names)
            return
        _remove_unfinished(url, url / name, names)
    if is_whole(url, inside):
        _remove_replaced(url, url, inside)
    elif _is_marked(inside):
        _remove_unfinished(url, url, inside)


def _remove_unfinished(url: Url, folder: Url, names: Iterable[str]) -> None:
    """Remove an upload whose writer may still be running. See Note [Other jobs]."""
    _swept.add(url.key)
    marker = None
    with contextlib.suppress(OSError):  # A store that is full must still let go of leftovers.
        marker = _mark(folder)
    if marker:
        _remove(folder, _markers_of_others(names, marker))
    inside = folder.listing()
    if not is_whole(folder, inside):
        _erase_files(folder, inside)
    elif marker:
        marker.unlink()


def _remove_replaced(url: Url, current: Url, names: Iterable[str]) -> None:
    """Remove what the whole checkpoint in ``current`` replaces, and then the markers among its ``names``."""
    if current != url:
        inside = url.listing()
        for name in revisions(inside):
            if _number_of(name) < _number_of(current.name):
                _erase(url / name)
        _remove_files(url, inside)
        if url.is_file():
            url.unlink()
    _remove(current, [name for name in names if name.startswith(MARKER)])


def delete(url: Url) -> None:
    """Delete a checkpoint, so that half of one is never listed."""
    if url.is_file():
        url.unlink()
    if url.listing():
        with contextlib.suppress(OSError):  # A store that is full must still let go of old checkpoints.
            _mark(url)
        _erase(url)


def _erase(folder: Url) -> None:
    """Remove a folder and all that is below it."""
    inside = folder.listing()
    if inside.pop(MANIFEST, None) is not None:
        (folder / MANIFEST).unlink()
    for name, size in inside.items():
        if size is None:
            _erase(folder / name)
    _erase_files(folder, inside)


def _erase_files(folder: Url, inside: Sizes) -> None:
    """Remove a folder's own files, and the folder if that empties it."""
    _abort_multipart_uploads(folder)
    _remove_files(folder, inside)
    with contextlib.suppress(OSError):  # Only some stores have real folders.
        folder.call("rmdir")


def _remove_files(folder: Url, inside: Sizes) -> None:
    """Remove a folder's own files: the manifest first, and the markers last."""
    files = [name for name, size in inside.items() if size is not None]
    _remove(folder, [name for name in files if name == MANIFEST])
    _remove(folder, [name for name in files if name != MANIFEST and not name.startswith(MARKER)])
    _remove(folder, [name for name in files if name.startswith(MARKER)])


def _remove(folder: Url, names: list[str]) -> None:
    keys = [(folder / name).key for name in names]
    if len(keys) > _FEW and not any(map(glob.has_magic, keys)):  # rm would take a name such as "a[1]" for a pattern.
        # S3 deletes 1,000 objects in one request. Not every server can, and s3fs hides which objects were refused.
        with contextlib.suppress(OSError):
            folder.store.call(folder, "rm", keys)
        left = folder.listing()
        names = [name for name in names if name in left]
    folder.store.at_once(Url.unlink, [folder / name for name in names])


def _abort_multipart_uploads(url: Url) -> None:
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
        if len(pending) == folder.store.writers:
            pending.popleft().result()
        pending.append(threads.submit((folder / name).write_bytes, content))

    with ThreadPoolExecutor(folder.store.writers) as threads:
        yield upload
        for started in pending:
            started.result()


class StreamedUpload(io.RawIOBase):
    """One large object, which is uploaded as it is written and appears only if the ``with`` block succeeds."""

    def __init__(self, url: Url) -> None:
        _abort_multipart_uploads(url)
        self._url = url
        self._file: BinaryIO = url.call("open", "wb")

    def write(self, data: bytes | memoryview) -> int:  # type: ignore[override]
        view = memoryview(data).cast("B")
        with self._url.store.errors(self._url):
            for start in range(0, len(view), _WRITE_BYTES):  # in pieces, since the driver copies what it is given
                self._file.write(view[start : start + _WRITE_BYTES])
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
