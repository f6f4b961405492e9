"""Places on an object store, reached through fsspec. A ``Url`` has the methods of a ``Path`` that readers use.

fsspec's own ``exists``, ``isdir`` and ``find`` take any error for "not there". A run would then start afresh because
its store was out of reach, so they are not used.
"""

from __future__ import annotations

import asyncio
import contextlib
import inspect
import io
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from ignite_zero._checkpoint.credentials import secrets_of, without_credentials

if TYPE_CHECKING:
    from _typeshed import WriteableBuffer
    from fsspec import AbstractFileSystem

T = TypeVar("T")
R = TypeVar("R")
_CONCURRENT, _TIMEOUT = 4, 300.0
_SMALL_READ, _LARGE_READ = 32 << 10, 2 << 20
_FLATTENED = re.compile(r"[a-z][a-z0-9+.-]+:/")  # what pathlib makes of a URL


def is_url(value: object) -> bool:
    return isinstance(value, str) and "://" in value


def location(given: str | os.PathLike[str], options: Mapping[str, object] | None = None) -> Location:
    """A ``Url`` for a place on a store, and a ``Path`` for a local one. ``options`` go to the store's driver."""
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
    if not is_url(text) and (flattened := _FLATTENED.match(text)):
        raise ValueError(
            f"A path that starts with {flattened[0]} is a URL that pathlib has changed. Give the URL as a str, to "
            "ShardedSaver or in place of a save handler."
        )
    return Path(text.partition("://")[2] if is_url(text) else text).expanduser()


class Store:
    """A driver with its credentials. Every call goes through ``errors``, so that no message repeats them."""

    def __init__(self, url: str, options: Mapping[str, object]) -> None:
        self._url, self._options = url, dict(options)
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
                f"{without_credentials(self._url)} cannot be opened: {self._tell(error)}. {cure}"
            ) from None
        self.root, self._process = root.rstrip("/"), os.getpid()

    @property
    def driver(self) -> AbstractFileSystem:
        if self._process != os.getpid():  # Connections do not survive a fork.
            self._connect()
        return self._driver

    @property
    def concurrency(self) -> int:
        """How many threads may call the driver at once. Only those built on an event loop are safe for several."""
        return _CONCURRENT if self.driver.async_impl else 1

    def each(self, work: Callable[[T], R], items: Iterable[T]) -> list[R]:
        with ThreadPoolExecutor(self.concurrency) as threads:
            return list(threads.map(work, items))

    def _tell(self, error: Exception) -> str:
        text = " ".join(f"{type(error).__name__}: {error}".split()).rstrip(".")
        return without_credentials(text, secrets_of(self._url, self._options))

    @contextlib.contextmanager
    def errors(self, url: Url) -> Iterator[None]:
        """Turn whatever the driver raises into an ``OSError`` that names the place."""
        try:
            yield
        except FileNotFoundError as error:
            raise FileNotFoundError(f"{url} is not there ({self._tell(error)}).") from None
        except (TimeoutError, asyncio.TimeoutError):
            raise TimeoutError(f"The store failed at {url}: it did not answer in time. Check the network.") from None
        except Exception as error:
            kind = PermissionError if isinstance(error, PermissionError) else OSError
            cure = "Check the store's address, its free space and the credentials."
            raise kind(f"The store failed at {url}: {self._tell(error)}. {cure}") from None


class Status(NamedTuple):
    st_size: int
    st_mtime_ns: int


class Url(str):
    """A place on a store. Its text has no credentials, and neither has its pickle, which is a plain ``str``."""

    store: Store
    key: str  # the driver's name for it

    def __new__(cls, text: str, store: Store, key: str) -> Url:
        url = super().__new__(cls, text)
        url.store, url.key = store, key
        return url

    def __reduce__(self) -> tuple[type[str], tuple[str]]:
        return str, (str(self),)

    def __deepcopy__(self, _: object) -> Url:
        return self

    def __truediv__(self, name: str) -> Url:
        return Url(f"{self}/{name}", self.store, f"{self.key}/{name}")

    @property
    def name(self) -> str:
        return self.rpartition("/")[2]

    @property
    def suffix(self) -> str:
        return PurePosixPath(self.name).suffix

    @property
    def parent(self) -> Url:
        return Url(self.rpartition("/")[0], self.store, self.key.rpartition("/")[0])

    def absolute(self) -> Url:
        return self

    expanduser = resolve = absolute

    def with_name(self, name: str) -> Url:
        return self.parent / name

    def relative_to(self, other: object) -> PurePosixPath:
        return PurePosixPath(self).relative_to(str(other))

    def call(self, method: str, *arguments: object, **options: object) -> Any:
        """Call one of the driver's methods for this place. Other ranks change the store, so no listing is reused."""
        with self.store.errors(self):
            self.store.driver.invalidate_cache()
            function = getattr(self.store.driver, method)
            if inspect.iscoroutinefunction(inspect.unwrap(function)):
                options["timeout"] = self.store.timeout  # Drivers wait forever for a server that stalls in an upload.
            return function(self.key, *arguments, **options)

    def _type(self) -> str | None:
        try:
            return self.call("info")["type"]
        except FileNotFoundError:
            return None

    def exists(self) -> bool:
        return self._type() is not None

    def is_file(self) -> bool:
        return self._type() == "file"

    def is_dir(self) -> bool:
        return self._type() == "directory"

    def stat(self) -> Status:
        """The time is 0 on a store that keeps none."""
        size, time = self.call("info")["size"] or 0, 0
        with contextlib.suppress(OSError):
            time = int(self.call("modified").timestamp() * 1e9)
        return Status(size, time)

    def listing(self) -> dict[str, int | None]:
        """What is in this folder: by name, a file's size or ``None`` for a folder."""
        try:
            found = self.call("ls", detail=True)
        except FileNotFoundError:
            return {}
        inside = [each for each in found if each["name"].strip("/") != self.key.strip("/")]
        return {PurePosixPath(it["name"]).name: it["size"] or 0 if it["type"] == "file" else None for it in inside}

    def read_bytes(self) -> bytes:
        return self.call("cat_file")

    def write_bytes(self, content: bytes) -> None:
        self.call("pipe_file", content)

    def unlink(self) -> None:
        with contextlib.suppress(FileNotFoundError):
            self.call("rm_file")


Location = Path | Url


class Download(io.RawIOBase):
    """An object, open for reading. Small reads share a request, and a large one is made of several at once.

    zipfile and torch report a failed read as a broken file, for which ``resume`` would take an older checkpoint. So
    after the store has failed, every read and the end of the ``with`` block raise the store's error.
    """

    def __init__(self, url: Url) -> None:
        self._url, self._position = url, 0
        self._blocks: dict[int, bytes] = {}
        self._failure: OSError | None = None

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (self._url.stat().st_size if whence == os.SEEK_END else whence * self._position)
        return self._position

    def readinto(self, buffer: WriteableBuffer) -> int:
        target, start, counts = memoryview(buffer).cast("B"), self._position, []

        def fill(offset: int) -> None:
            stop = min(offset + _LARGE_READ, len(target))
            content = self._fetch(start + offset, start + stop)
            target[offset : offset + len(content)] = content
            counts.append(len(content))

        if len(target) > _SMALL_READ:
            self._url.store.each(fill, range(0, len(target), _LARGE_READ))
        elif len(target):
            first, skip = divmod(start, _SMALL_READ)
            content = self._block(first)[skip : skip + len(target)]
            if len(content) < len(target) and skip + len(content) == _SMALL_READ:
                content += self._block(first + 1)[: len(target) - len(content)]
            target[: len(content)] = content
            counts.append(len(content))
        self._position += sum(counts)
        return sum(counts)

    def _block(self, index: int) -> bytes:
        if index not in self._blocks:
            if len(self._blocks) > 16:
                self._blocks.clear()
            self._blocks[index] = self._fetch(index * _SMALL_READ, (index + 1) * _SMALL_READ)
        return self._blocks[index]

    def _fetch(self, start: int, stop: int) -> bytes:
        if self._failure is None:
            try:
                return self._url.call("cat_file", start=start, end=stop)
            except OSError as error:
                with contextlib.suppress(OSError):
                    if start >= self._url.call("info")["size"]:  # Stores refuse a range that starts past the end.
                        return b""
                self._failure = error
        raise self._failure

    def __exit__(self, *_: object) -> None:
        self.close()
        if self._failure is not None:
            raise self._failure from None
