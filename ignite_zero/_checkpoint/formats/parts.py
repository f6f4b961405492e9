"""The data files of one rank: one on a disk, and on an object store as many as keep the upload's memory small."""

import contextlib
import io
import math
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import Protocol

from ignite_zero._checkpoint.formats.manifest import Facts
from ignite_zero._memory.pool import MemoryPool
from ignite_zero._memory.tiers import DISK, HOST
from ignite_zero._storage import uploads
from ignite_zero._storage.local import Sink
from ignite_zero._storage.url import Location, Url

_SMALLEST = 256 << 10  # bytes in a part
_USUAL = 8 << 20
_MOST_PARTS = 30_000  # They are at least half full, so the manifest stays within its limit.
_PARTS = 18  # for a rank whose share is small
_PARTS_FROM_DISK = 48
_ALIGNMENT = 16  # of each item in an object, so that a reader can use the downloaded values where they lie
_SPARE = 3  # A part on its way is held twice, by us and by the driver. These are for the one being filled.


class Writable(Protocol):
    def write(self, data: bytes, /) -> int: ...

    def tell(self) -> int: ...


class Parts(Protocol):
    """``facts`` has each file's size and checksum once the ``with`` block has ended."""

    facts: Facts

    def with_room(self, nbytes: int) -> tuple[str, Writable]:
        """The file in which an item of about this size is to be written, and its name."""


def part_size(folder: Url, total: int, ranks: int, pools: Sequence[MemoryPool]) -> int:
    """The bytes in one object of a checkpoint of ``total`` bytes, within what ``host_memory`` leaves."""
    held = 2 * folder.store.writers + _SPARE
    least = max(_SMALLEST, total // _MOST_PARTS)
    needed = min(held * least, total // ranks)
    if pools and pools[0].free(HOST) < needed:
        pools[0].lease(HOST, "buffers", needed, lasting=True)  # This makes room, or refuses with the size.
    room = pools[0].limit(HOST) - pools[0].used(HOST) if pools else math.inf
    # Each request has a cost, so parts are few. State that is on disk for lack of memory gets smaller ones.
    count = _PARTS_FROM_DISK if any(pool.held[DISK, "total"] for pool in pools) else _PARTS
    return max(least, int(min(_USUAL, total / ranks / count, room / held)))


@contextlib.contextmanager
def writing(folder: Location, rank: int, size: int | None) -> Iterator[Parts]:
    if isinstance(folder, Url):
        with uploads.uploading(folder) as upload:
            objects = _Objects(upload, rank, size or _USUAL)
            yield objects
            objects.send()
        return
    name = f"__{rank}_0.distcp"
    with Sink(folder / name, checksum=True) as sink:
        file = _OneFile(name, sink)
        yield file
    file.facts[name] = {"bytes": sink.size, "crc32": sink.crc}


class _OneFile:
    def __init__(self, name: str, sink: Sink) -> None:
        self.facts: Facts = {}
        self._name = name
        self._sink = sink

    def with_room(self, nbytes: int) -> tuple[str, Writable]:
        return self._name, self._sink


class _Objects:
    """Each is sent in one request, while the next is filled. A killed rank then leaves no multipart upload open."""

    def __init__(self, upload: Callable[[str, bytes], None], rank: int, size: int) -> None:
        self.facts: Facts = {}
        self._upload = upload
        self._rank = rank
        self._size = size
        self._buffer = io.BytesIO()

    @property
    def _name(self) -> str:
        return f"__{self._rank}_{len(self.facts)}.distcp"

    def with_room(self, nbytes: int) -> tuple[str, Writable]:
        if self._buffer.tell() + nbytes > self._size:
            self.send()
        self._buffer.write(bytes(-self._buffer.tell() % _ALIGNMENT))
        return self._name, self._buffer

    def send(self) -> None:
        name = self._name
        content = self._buffer.getvalue()
        self._buffer = io.BytesIO()
        if content:
            self.facts[name] = {"bytes": len(content), "crc32": zlib.crc32(content)}
            self._upload(name, content)
