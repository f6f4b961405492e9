"""Reading from an object store in few requests: each one costs a round trip, which is tens of milliseconds."""

from __future__ import annotations

import contextlib
import io
import os
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TYPE_CHECKING

from ignite_zero._storage.url import Listing, Location, Status, Url

if TYPE_CHECKING:
    from _typeshed import WriteableBuffer

_BLOCK = 256 << 10  # Reads of up to this size share a request.
_MOST_BLOCKS = 16
_LARGE_READ = 2 << 20  # A larger read is made of several requests at once.
Listings = dict[str, Listing]


class Cache:
    """What a store has answered so far, by the driver's name for each place."""

    def __init__(self) -> None:
        self.listings: Listings = {}
        self.kinds: dict[str, str | None] = {}  # "file", "directory", or None for a missing place
        self.contents: dict[str, Future[bytes]] = {}  # of the files that ``prefetch`` has started on
        self.blocks: dict[tuple[str, int], bytes] = {}  # the latest small reads, by file and index of the block


class CachedUrl(Url):
    """A place that is only read, and only for a short while. It and the places below it ask for nothing twice."""

    cache: Cache

    def _at(self, text: str, key: str) -> CachedUrl:
        url = CachedUrl(text, self.store, key)
        url.cache = self.cache
        return url

    def entries(self) -> Listing:
        if self.key not in self.cache.listings:
            self.cache.listings[self.key] = super().entries()
        return self.cache.listings[self.key]

    def _kind(self) -> str | None:
        siblings = self.cache.listings.get(self.parent.key)
        if siblings is not None:
            if self.name not in siblings:
                return None
            return "directory" if siblings[self.name] is None else "file"
        if self.key not in self.cache.kinds:
            self.cache.kinds[self.key] = super()._kind()
        return self.cache.kinds[self.key]

    def _listed(self) -> Status | None:
        """Return what the cached listing of the parent folder says of this file, if there is one."""
        return self.cache.listings.get(self.parent.key, {}).get(self.name)

    def size(self) -> int:
        listed = self._listed()
        return listed.st_size if listed else super().size()

    def stat(self) -> Status:
        listed = self._listed()
        return listed if listed and listed.st_mtime_ns else super().stat()

    def read_bytes(self) -> bytes:
        size = self.size()  # Without a range, s3fs first asks for the size.
        return self.read_range(0, size) if size else b""

    def read_range(self, start: int, stop: int) -> bytes:
        content = self.cache.contents.get(self.key)
        if content is None:
            return super().read_range(start, stop)
        return content.result()[start:stop]


def cached(place: Location) -> Location:
    """Return the same place, with a cache of its own if it is on a store and has none."""
    if not isinstance(place, Url) or isinstance(place, CachedUrl):
        return place
    url = CachedUrl(place, place.store, place.key)
    url.cache = Cache()
    return url


def listings_at(place: Location) -> Listings:
    """Return the cached listings of a place, of the folder that holds it and of those below it, for another rank."""
    if not isinstance(place, CachedUrl):
        return {}
    listings = {}
    for key, listing in place.cache.listings.items():
        if key in (place.parent.key, place.key) or key.startswith(f"{place.key}/"):
            listings[key] = listing
    return listings


def add_listings(place: Location, listings: Listings) -> None:
    """Put another rank's listings into the cache, which saves this rank the requests."""
    if isinstance(place, CachedUrl):
        place.cache.listings.update(listings)


def prefetch(folder: Location, names: Iterable[str], most_bytes: int) -> None:
    """Start downloading a folder's files into its cache, in order. Leave out those that are missing or too large."""
    if not isinstance(folder, CachedUrl):
        return
    sizes = folder.listing()
    threads = ThreadPoolExecutor(folder.store.readers)
    for name in names:
        file = folder / name
        size = sizes.get(name) or 0
        if 0 < size <= most_bytes and file.key not in folder.cache.contents:
            folder.cache.contents[file.key] = threads.submit(Url.read_range, file, 0, size)
    # A driver with one reader takes no call while another is under way, so its downloads are waited for.
    threads.shutdown(wait=folder.store.readers == 1)


class Download(io.RawIOBase):
    """An object on a store, open for reading."""

    def __init__(self, url: Url) -> None:
        self._url = url
        self._position = 0
        self._blocks = url.cache.blocks if isinstance(url, CachedUrl) else {}

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        if whence == os.SEEK_END:
            offset += self._url.size()
        elif whence == os.SEEK_CUR:
            offset += self._position
        self._position = offset
        return offset

    def readinto(self, buffer: WriteableBuffer) -> int:
        target = memoryview(buffer).cast("B")
        count = self._read_large(target) if len(target) > _BLOCK else self._read_small(target)
        self._position += count
        return count

    def _read_large(self, target: memoryview) -> int:
        def fill(offset: int) -> int:
            stop = min(offset + _LARGE_READ, len(target))
            content = self._fetch(self._position + offset, self._position + stop)
            target[offset : offset + len(content)] = content
            return len(content)

        return sum(self._url.store.at_once(fill, range(0, len(target), _LARGE_READ)))

    def _read_small(self, target: memoryview) -> int:
        count = 0
        while count < len(target):
            index, skip = divmod(self._position + count, _BLOCK)
            block = self._block(index)
            content = block[skip : skip + len(target) - count]
            target[count : count + len(content)] = content
            count += len(content)
            if len(block) < _BLOCK:
                break
        return count

    def _block(self, index: int) -> bytes:
        key = (self._url.key, index)
        if key not in self._blocks:
            if len(self._blocks) >= _MOST_BLOCKS:
                oldest = next(iter(self._blocks))
                del self._blocks[oldest]
            self._blocks[key] = self._fetch(index * _BLOCK, (index + 1) * _BLOCK)
        return self._blocks[key]

    def _fetch(self, start: int, stop: int) -> bytes:
        try:
            return self._url.read_range(start, stop)
        except OSError:
            with contextlib.suppress(OSError):
                if start >= self._url.size():  # Stores refuse a range that starts past the end.
                    return b""
            raise
