"""Places on an object store, reached through fsspec. A ``Url`` has the methods of a ``Path`` that readers use.

fsspec's own ``exists``, ``isdir`` and ``find`` take any error for "not there". A run would then start afresh because
its store was out of reach, so they are not used.
"""

from __future__ import annotations

import asyncio
import contextlib
import inspect
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from ignite_zero._storage.credentials import secrets_of, without_credentials

if TYPE_CHECKING:
    from fsspec import AbstractFileSystem

T = TypeVar("T")
R = TypeVar("R")
_WRITERS = 4  # Each holds a part in memory.
_READERS = 10  # s3fs opens no more connections than this.
_TIMEOUT = 300.0
_TIME_FIELDS = ("LastModified", "last_modified", "mtime")  # in the listings of s3fs, adlfs and gcsfs
_FLATTENED = re.compile(r"[a-z][a-z0-9+.-]+:/")  # what pathlib makes of a URL


def is_url(value: object) -> bool:
    return isinstance(value, str) and "://" in value


def location(given: str | os.PathLike[str], options: Mapping[str, object] | None = None) -> Location:
    """Return a ``Url`` for a place on a store, and a ``Path`` for a local one. ``options`` go to the store's driver."""
    if options is not None and not isinstance(options, Mapping):
        raise ValueError(f"storage_options is a {type(options).__name__}. Give a dict of the driver's arguments.")
    if isinstance(given, Url) and not options:
        return given
    text = os.fspath(given)
    if is_url(text) and not text.startswith(("file://", "local://")):
        store = Store(text, options or {})
        return Url(without_credentials(text).rstrip("/"), store, store.root)
    if options:
        raise ValueError(f"storage_options are for an object store, and {text} is a local path. Leave them out.")
    if is_url(text):  # a local one
        return Path(text.partition("://")[2]).expanduser()
    if flattened := _FLATTENED.match(text):
        raise ValueError(
            f"A path that starts with {flattened[0]} is a URL that pathlib has changed. Give the URL as a str, to "
            "ShardedSaver or in place of a save handler."
        )
    return Path(text).expanduser()


class Store:
    """A driver with its credentials. Every call goes through ``errors``, so that no message repeats them."""

    def __init__(self, url: str, options: Mapping[str, object]) -> None:
        self._url = url
        self._options = dict(options)
        self.timeout = _TIMEOUT  # for one request, with the driver's own retries
        self._connect()

    def _connect(self) -> None:
        import fsspec  # Slow to import, and only URLs need it.

        try:
            self._driver, root = fsspec.url_to_fs(self._url, **self._options)
        except Exception as error:
            cure = "Check its protocol and storage_options."
            if isinstance(error, ImportError):
                package = getattr(error.__cause__, "name", None) or error.name or "its driver"
                cure = f"Run `pip install {package.partition('.')[0]}`."
            raise ValueError(
                f"{without_credentials(self._url)} cannot be opened: {self._describe(error)}. {cure}"
            ) from None
        self.root = root.rstrip("/")
        self._connected_pid = os.getpid()

    @property
    def driver(self) -> AbstractFileSystem:
        if self._connected_pid != os.getpid():  # Connections do not survive a fork.
            self._connect()
        return self._driver

    # Only a driver that is built on an event loop may be called from several threads at once.

    @property
    def writers(self) -> int:
        return _WRITERS if self.driver.async_impl else 1

    @property
    def readers(self) -> int:
        return _READERS if self.driver.async_impl else 1

    def at_once(self, work: Callable[[T], R], items: Iterable[T]) -> list[R]:
        """Return ``work(item)`` for each item, with as many requests under way as the driver takes."""
        with ThreadPoolExecutor(self.readers) as threads:
            return list(threads.map(work, items))

    def call(self, place: Url, method: str, *arguments: object, **options: object) -> Any:
        """Call one of the driver's methods. Other ranks change the store, so the driver's listings are not reused."""
        with self.errors(place):
            self.driver.invalidate_cache()
            function = getattr(self.driver, method)
            if inspect.iscoroutinefunction(inspect.unwrap(function)):
                options["timeout"] = self.timeout  # Drivers wait forever for a server that stalls in an upload.
            return function(*arguments, **options)

    def _describe(self, error: Exception) -> str:
        """Return a driver's error on one line, without credentials."""
        text = " ".join(f"{type(error).__name__}: {error}".split()).rstrip(".")
        return without_credentials(text, secrets_of(self._url, self._options))

    @contextlib.contextmanager
    def errors(self, url: Url) -> Iterator[None]:
        """Turn whatever the driver raises into an ``OSError`` that names the place."""
        try:
            yield
        except FileNotFoundError as error:
            raise FileNotFoundError(f"{url} is not there ({self._describe(error)}).") from None
        except (TimeoutError, asyncio.TimeoutError):
            raise TimeoutError(f"The store failed at {url}: it did not answer in time. Check the network.") from None
        except Exception as error:
            kind = PermissionError if isinstance(error, PermissionError) else OSError
            cure = "Check the store's address, its free space and the credentials."
            raise kind(f"The store failed at {url}: {self._describe(error)}. {cure}") from None


class Status(NamedTuple):
    """The two fields of ``os.stat_result`` that a store can tell."""

    st_size: int
    st_mtime_ns: int  # 0 if it is not known


Listing = dict[str, Status | None]  # what is in a folder, by name; ``None`` stands for a folder
Sizes = dict[str, int | None]  # the same, with only the size of each file


class Url(str):
    """A place on a store. Its text has no credentials, and neither has its pickle, which is a plain ``str``."""

    store: Store
    key: str  # the driver's name for it

    def __new__(cls, text: str, store: Store, key: str) -> Url:
        url = super().__new__(cls, text)
        url.store = store
        url.key = key
        return url

    def __reduce__(self) -> tuple[type[str], tuple[str]]:
        return str, (str(self),)

    def __deepcopy__(self, _: object) -> Url:
        return self

    def __truediv__(self, name: str) -> Url:
        return self._at(f"{self}/{name}", f"{self.key}/{name}")

    def _at(self, text: str, key: str) -> Url:
        return Url(text, self.store, key)

    @property
    def name(self) -> str:
        return self.rpartition("/")[2]

    @property
    def suffix(self) -> str:
        return PurePosixPath(self.name).suffix

    @property
    def parent(self) -> Url:
        return self._at(self.rpartition("/")[0], self.key.rpartition("/")[0])

    def absolute(self) -> Url:
        return self

    def expanduser(self) -> Url:
        return self

    def resolve(self) -> Url:
        return self

    def with_name(self, name: str) -> Url:
        return self.parent / name

    def relative_to(self, other: object) -> PurePosixPath:
        return PurePosixPath(self).relative_to(str(other))

    def call(self, method: str, *arguments: object, **options: object) -> Any:
        """Call one of the driver's methods for this place."""
        return self.store.call(self, method, self.key, *arguments, **options)

    def _kind(self) -> str | None:
        """Return "file" or "directory", or ``None`` if nothing is there."""
        try:
            return self.call("info")["type"]
        except FileNotFoundError:
            return None
        except PermissionError:
            return self._kind_from_listings()

    def _kind_from_listings(self) -> str | None:
        """Return the kind without asking for it.

        Credentials for ``run/*`` may list ``run/``, but S3 refuses to say whether ``run`` or a missing key exists.
        """
        if self.entries():
            return "directory"
        with contextlib.suppress(PermissionError):
            if self.parent.entries().get(self.name):
                return "file"
        return None

    def exists(self) -> bool:
        return self._kind() is not None

    def is_file(self) -> bool:
        return self._kind() == "file"

    def is_dir(self) -> bool:
        return self._kind() == "directory"

    def size(self) -> int:
        return self.call("info")["size"] or 0

    def stat(self) -> Status:
        time = 0
        with contextlib.suppress(OSError):  # Some stores keep no times.
            time = int(self.call("modified").timestamp() * 1e9)
        return Status(self.size(), time)

    def entries(self) -> Listing:
        """Return what is in this folder. For a file or a missing place, that is nothing."""
        try:
            found = self.call("ls", detail=True)
        except FileNotFoundError:
            return {}
        listing = {}
        for details in found:
            if details["name"].strip("/") != self.key.strip("/"):  # A driver may list the place itself too.
                name = details["name"].rstrip("/").rpartition("/")[2]
                listing[name] = _status_in(details)
        return listing

    def listing(self) -> Sizes:
        """Return the size of each file in this folder, and ``None`` for each folder."""
        return {name: status.st_size if status else None for name, status in self.entries().items()}

    def read_bytes(self) -> bytes:
        return self.call("cat_file")

    def read_range(self, start: int, stop: int) -> bytes:
        return self.call("cat_file", start=start, end=stop)

    def write_bytes(self, content: bytes) -> None:
        self.call("pipe_file", content)

    def unlink(self) -> None:
        with contextlib.suppress(FileNotFoundError):
            self.call("rm_file")


Location = Path | Url


def _status_in(details: Mapping[str, Any]) -> Status | None:
    """Return the status in one item of a driver's listing, or ``None`` for a folder."""
    if details["type"] != "file":
        return None
    times = [details[field] for field in _TIME_FIELDS if isinstance(details.get(field), datetime)]
    nanoseconds = int(times[0].timestamp() * 1e9) if times else 0
    return Status(details["size"] or 0, nanoseconds)
