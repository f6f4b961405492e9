"""The ``.metadata`` file of ``torch.distributed.checkpoint``: a pickle, which is read here without running its code."""

import io
import math
import pickle
from pathlib import Path
from typing import Any, NamedTuple

import torch

from ignite_zero import _torch
from ignite_zero._checkpoint.formats.boxes import Box
from ignite_zero._checkpoint.formats.common import damaged
from ignite_zero._storage import storage_at
from ignite_zero._storage.url import Location
from ignite_zero._tree import Keys, StateDict

_PACKAGE = "torch.distributed.checkpoint"
_KNOWN = {
    f"{_PACKAGE}.metadata": (
        *("Metadata", "MetadataIndex", "StorageMeta", "TensorProperties", "_MEM_FORMAT_ENCODING"),
        *("TensorStorageMetadata", "ChunkStorageMetadata", "BytesStorageMetadata"),
    ),
    f"{_PACKAGE}.filesystem": ("_StorageInfo",),
    "torch": ("Size",),
    "torch.serialization": ("_get_layout",),
    "pathlib": ("Path", "PosixPath", "WindowsPath"),
    "pathlib._local": ("Path", "PosixPath", "WindowsPath"),
}


class Span(NamedTuple):
    """Where one ``torch.save`` archive lies."""

    file: str
    offset: int
    length: int


class Entry(NamedTuple):
    """A tensor and its boxes, or else (with no dtype and no box) any other value."""

    keys: Keys
    dtype: torch.dtype | None
    shape: tuple[int, ...]
    spans: list[tuple[Box | None, Span]]

    @property
    def complete(self) -> bool:
        if self.dtype is None:
            return len(self.spans) == 1
        sizes = {box.offsets: math.prod(box.sizes) for box, _ in self.spans if box}
        return len(sizes) == len(self.spans) and sum(sizes.values()) == math.prod(self.shape)

    def holds(self, box: Box, span: Span) -> bool:
        ranges = zip(box.offsets, box.sizes, self.shape)
        inside = len(box.offsets) == len(box.sizes) == len(self.shape) and all(
            0 <= a < a + n <= m for a, n, m in ranges
        )
        return inside and span.offset >= 0 and math.prod(box.sizes) <= span.length


def dumps(entries: dict[str, Entry]) -> bytes:
    from torch.distributed.checkpoint import metadata as dcp  # Slow to import, and only writers need it.

    contents: dict[str, dcp.STORAGE_TYPES] = {}
    locations = {}
    for name, entry in entries.items():
        chunks = []
        for index, (box, span) in enumerate(entry.spans):
            locations[dcp.MetadataIndex(name, box.offsets if box else None, index)] = _torch.storage_info(*span)
            if box:
                chunks.append(dcp.ChunkStorageMetadata(torch.Size(box.offsets), torch.Size(box.sizes)))
        if entry.dtype is None:
            contents[name] = dcp.BytesStorageMetadata()
        else:
            properties = dcp.TensorProperties(entry.dtype)
            contents[name] = dcp.TensorStorageMetadata(properties, torch.Size(entry.shape), chunks)
    paths = {name: entry.keys for name, entry in entries.items()}
    return pickle.dumps(dcp.Metadata(contents, paths, locations, dcp.StorageMeta(), "1.0.0"))


class _Refused(Exception):
    """The file asks for something that is unsafe or unsupported."""


class _Record:
    """Stands in for each of torch's classes, and only records what it is given."""

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments

    def __setstate__(self, state: Any) -> None:
        self.state = state


class _Unpickler(pickle.Unpickler):
    """Imports nothing and calls nothing of the file's choice."""

    def find_class(self, module: str, name: str) -> type[_Record] | torch.dtype:
        if module == "torch" and isinstance(vars(torch).get(name), torch.dtype):
            return vars(torch)[name]
        if name not in _KNOWN.get(module, ()):
            raise _Refused(f"it refers to {module}.{name}, and loading that could run code")
        return type(name, (_Record,), {})  # A pickle can set a class's attributes, so it never gets a shared one.


def load(path: Location) -> dict[str, Entry]:
    with storage_at(path).read() as file:
        try:
            entries = _entries(_Unpickler(io.BufferedReader(file, 1 << 20)).load().state)  # type: ignore[type-var]
        except MemoryError:
            raise
        except _Refused as error:
            raise ValueError(f"{path} is refused: {error}. Save with torch's default planner and writer.") from None
        except Exception as error:
            raise damaged(path, f"it cannot be read ({error!r})") from None
    for name, entry in entries.items():
        if not entry.complete:
            raise damaged(path, f"parts of {name!r} are missing")
        if not all(entry.holds(box, span) for box, span in entry.spans if box):
            raise damaged(path, f"a part of {name!r} lies outside the tensor, or is larger than its place in a file")
    return entries


def _entries(metadata: StateDict) -> dict[str, Entry]:
    locations = {}
    for index, info in metadata["storage_data"].items():
        offset = index.state.get("offset")
        locations[index.state["fqn"], offset and _size(offset)] = _span(info.state)
    entries = {}
    for name, record in metadata["state_dict_metadata"].items():
        keys = tuple((metadata.get("planner_data") or {}).get(name, (name,)))
        content = getattr(record, "state", None)
        if not content:
            entries[name] = Entry(keys, None, (), [(None, locations[name, None])])
            continue
        boxes = [Box(_size(chunk.state["offsets"]), _size(chunk.state["sizes"])) for chunk in content["chunks"]]
        spans = [(box, locations[name, box.offsets]) for box in boxes if math.prod(box.sizes)]
        entries[name] = Entry(keys, content["properties"].state[0], _size(content["size"]), [*spans])
    return entries


def _size(record: _Record) -> tuple[int, ...]:
    return tuple(int(length) for length in record.arguments[0])


def _span(info: StateDict) -> Span:
    if info.get("transform_descriptors"):
        raise _Refused(f"its data went through {info['transform_descriptors']}, which cannot be undone here")
    file = Path(info["relative_path"])
    if file.is_absolute() or ".." in file.parts:
        raise _Refused(f"it points at {file}, outside its own folder")
    return Span(str(file), int(info["offset"]), int(info["length"]))
