"""What both formats have in common: the version, the reserved key, and how a checkpoint looks once it is open."""

import zlib
from collections import OrderedDict
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol, TypedDict

from torch import Tensor

from ignite_zero._storage import storage_at, uploads
from ignite_zero._storage.url import Location
from ignite_zero._tree import StateDict

VERSION = 2  # the newest format. It is written only for a checkpoint that an older release would load wrongly.
FIRST_VERSION = 1
KEY = "__ignite_zero__"
MANIFEST = uploads.MANIFEST
STRUCTURE = "structure.pt"
METADATA = ".metadata"


class RankState(TypedDict, total=False):
    """What is saved for each rank. ``places`` has each engine's position."""

    places: StateDict
    random: StateDict
    objects: StateDict  # Only checkpoints of earlier releases have anything in ``objects`` and ``buffers``.
    buffers: StateDict


class Adapters(TypedDict):
    """A peft model's adapters: each one's configuration as JSON, and the names of all trainable parameters."""

    configs: dict[str, str]
    trained: list[str]


class Extras(TypedDict, total=False):
    """What is saved under the reserved key. docs/checkpoint-format.md explains each field."""

    version: int
    lone: str | None
    serial: int
    kept: list[tuple[float, str]]
    obsolete: list[str]
    saved_by: int
    ranks: list[RankState]
    scalers: dict[str, dict[str, dict[str, float]]]
    configs: dict[str, str]
    adapters: dict[str, Adapters]
    priority: float
    scored: bool
    own: dict[int, Tensor]
    differing: dict[str, list[str]]
    nonfinite: list[str]
    spared: str | None
    group: list[int]
    world_size: int
    frozen: dict[str, dict[str, list[tuple[str, tuple[int, ...], int]]]]


class DamagedCheckpoint(ValueError):
    """The files are not as they were written. ``resume`` skips such a checkpoint, but raises any other error."""


def damaged(path: Location, reason: str) -> DamagedCheckpoint:
    """Return the error for a file or folder that is not as it was written."""
    return DamagedCheckpoint(f"{path} is damaged: {reason}. Use an earlier checkpoint, or copy this one again.")


class Checksum(NamedTuple):
    """The CRC-32 that a range of a file must have. ``content`` names that range in the error."""

    file: Location
    start: int
    length: int
    crc: int
    content: str

    def verify(self) -> None:
        """Read the range, and raise ``DamagedCheckpoint`` if it has another checksum."""
        storage = storage_at(self.file)
        buffer = memoryview(bytearray(min(storage.read_size, self.length)))
        crc = 0
        remaining = self.length
        with storage.read() as file:
            file.seek(self.start)
            while remaining:
                count = file.readinto(buffer[:remaining])
                if not count:
                    break
                crc = zlib.crc32(buffer[:count], crc)
                remaining -= count
        self.compare(None if remaining else crc)

    def compare(self, found: int | None) -> None:
        """Raise ``DamagedCheckpoint`` unless ``found`` is the right checksum. It is ``None`` for a file cut short."""
        if found != self.crc:
            raise damaged(self.file, f"the checksum of {self.content} is wrong")


Need = tuple[Tensor, range]  # a tensor of the checkpoint, and those of its flattened elements that will be read


class Files(Protocol):
    """The data files of a sharded checkpoint. ``folder.DataFiles`` explains the methods."""

    is_on_store: bool

    def own_archives(self) -> dict[int, Tensor]: ...

    def reading_ahead(
        self, needs: Iterable[Need], rank: int, size: int, window: int
    ) -> AbstractContextManager[None]: ...

    def verify(self, rank: int, size: int) -> None: ...


class OpenCheckpoint(NamedTuple):
    """A checkpoint whose structure has been read and checked. Its large tensors are ``FileTensor``.

    Args:
        extras: what was under the reserved key; empty if something else wrote the checkpoint.
        checksums: those still to verify before the tensors can be trusted.
        has_checksums: whether the checkpoint carries any.
        box_openers: for each archive that is opened only when a tensor is read, a function that opens it.
        files: the data files, if this library wrote the checkpoint as a folder.
    """

    state: Any
    extras: Extras
    checksums: list[Checksum]
    has_checksums: bool = True
    box_openers: Sequence[Callable[[], object]] = ()
    files: Files | None = None

    def verify(self, rank: int = 0, size: int = 1) -> None:
        """Verify one rank's share of the checksums; by default all."""
        if self.files:
            self.files.verify(rank, size)
            return
        by_length = sorted(self.checksums, key=lambda checksum: checksum.length)  # so that the shares are about equal
        for checksum in by_length[rank::size]:
            checksum.verify()


def with_extras(state: StateDict, extras: Extras, hidden: bool = False) -> dict[str, Any]:
    """Return the state with its extras.

    They go into ``_metadata`` for a lone object, or if they are to be ``hidden``, so that the state loads strictly.
    """
    if extras.get("lone") is None and not hidden:
        return {**state, KEY: extras}
    marked: Any = OrderedDict(state)
    marked._metadata = OrderedDict(getattr(state, "_metadata", None) or {}, **{KEY: extras})
    return marked


def split_extras(state: Any, source: object) -> tuple[Any, Extras]:
    """Return the state and the extras that ``with_extras`` has put together. Raise for a newer format."""
    metadata = getattr(state, "_metadata", None) or {}
    if isinstance(state, Mapping) and KEY in state:
        extras = state[KEY]
        state = {key: value for key, value in state.items() if key != KEY}
    elif KEY in metadata:
        extras = metadata[KEY]
        state = OrderedDict(state)
        state._metadata = OrderedDict((key, value) for key, value in metadata.items() if key != KEY)
    else:
        return state, {}
    check_version(extras.get("version") if isinstance(extras, Mapping) else None, source)
    return state, extras


def check_version(version: object, source: object) -> None:
    if type(version) is not int or not FIRST_VERSION <= version <= VERSION:
        raise ValueError(
            f"{source} has format version {version!r}, and this release of ignite_zero reads up to version {VERSION}. "
            "Load it with a newer release."
        )
