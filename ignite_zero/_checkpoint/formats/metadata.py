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
# By module, the names that torch's own writer puts into the file.
_KNOWN = {
    f"{_PACKAGE}.metadata": (
        "BytesStorageMetadata",
        "ChunkStorageMetadata",
        "Metadata",
        "MetadataIndex",
        "StorageMeta",
        "TensorProperties",
        "TensorStorageMetadata",
        "_MEM_FORMAT_ENCODING",
    ),
    f"{_PACKAGE}.filesystem": ("_StorageInfo",),
    "torch": ("Size",),
    "torch.serialization": ("_get_layout",),
    "pathlib": ("Path", "PosixPath", "WindowsPath"),
    "pathlib._local": ("Path", "PosixPath", "WindowsPath"),
}


class ArchiveSpan(NamedTuple):
    """Where one ``torch.save`` archive lies in the checkpoint's folder."""

    file: str
    offset: int
    length: int


class IndexEntry(NamedTuple):
    """One saved value. A tensor has an archive for each box. Any other value has one archive, no box and no dtype."""

    keys: Keys
    dtype: torch.dtype | None
    shape: tuple[int, ...]
    spans: list[tuple[Box | None, ArchiveSpan]]

    def boxes(self) -> list[tuple[Box, ArchiveSpan]]:
        return [(box, span) for box, span in self.spans if box is not None]

    def is_complete(self) -> bool:
        """Return whether the boxes start at different places, and have as many elements together as the tensor."""
        if self.dtype is None:
            return len(self.spans) == 1
        numels = {box.offsets: math.prod(box.sizes) for box, _ in self.boxes()}
        return len(numels) == len(self.spans) and sum(numels.values()) == math.prod(self.shape)

    def can_hold(self, box: Box, span: ArchiveSpan) -> bool:
        """Return whether a box lies inside the tensor, and its archive has at least a byte for each element."""
        if not len(box.offsets) == len(box.sizes) == len(self.shape):
            return False
        dimensions = zip(box.offsets, box.sizes, self.shape)
        is_inside = all(0 <= offset < offset + size <= length for offset, size, length in dimensions)
        return is_inside and span.offset >= 0 and math.prod(box.sizes) <= span.length


def dumps(entries: dict[str, IndexEntry]) -> bytes:
    """Return the content of the file for these entries, which are given by their dotted names."""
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


class _Inert:
    """Takes the place of each of torch's classes, and only keeps what it is given."""

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments

    def __setstate__(self, state: Any) -> None:
        self.state = state


class _Unpickler(pickle.Unpickler):
    """An unpickler that imports nothing, and calls nothing of the file's choice."""

    def find_class(self, module: str, name: str) -> type[_Inert] | torch.dtype:
        if module == "torch" and isinstance(vars(torch).get(name), torch.dtype):
            return vars(torch)[name]
        if name not in _KNOWN.get(module, ()):
            raise _Refused(f"it refers to {module}.{name}, and loading that could run code")
        return type(name, (_Inert,), {})  # A pickle can set a class's attributes, so it never gets a shared one.


def load(path: Location) -> dict[str, IndexEntry]:
    """Return the file's entries by their dotted names."""
    with storage_at(path).read() as file:
        try:
            metadata = _Unpickler(io.BufferedReader(file, 1 << 20)).load()  # type: ignore[type-var]
            entries = _entries(metadata.state)
        except MemoryError:
            raise
        except _Refused as error:
            raise ValueError(f"{path} is refused: {error}. Save with torch's default planner and writer.") from None
        except Exception as error:
            raise damaged(path, f"it cannot be read ({error!r})") from None
    for name, entry in entries.items():
        if not entry.is_complete():
            raise damaged(path, f"parts of {name!r} are missing")
        if not all(entry.can_hold(box, span) for box, span in entry.boxes()):
            raise damaged(path, f"a part of {name!r} lies outside the tensor, or is larger than its place in a file")
    return entries


def _entries(metadata: StateDict) -> dict[str, IndexEntry]:
    """Return the entries in the attributes of torch's ``Metadata``."""
    spans_by_start = {}  # by the value's name and the offsets of the box
    for index, info in metadata["storage_data"].items():
        offset = index.state.get("offset")
        box_offsets = None if offset is None else _as_tuple(offset)
        spans_by_start[index.state["fqn"], box_offsets] = _span(info.state)

    keys_by_name = metadata.get("planner_data") or {}
    entries = {}
    for name, description in metadata["state_dict_metadata"].items():
        keys = tuple(keys_by_name.get(name, (name,)))
        tensor_fields = getattr(description, "state", None)  # A value that is no tensor has no fields.
        if not tensor_fields:
            entries[name] = IndexEntry(keys, None, (), [(None, spans_by_start[name, None])])
            continue
        dtype = tensor_fields["properties"].state[0]
        entry = IndexEntry(keys, dtype, _as_tuple(tensor_fields["size"]), [])
        for chunk in tensor_fields["chunks"]:
            box = Box(_as_tuple(chunk.state["offsets"]), _as_tuple(chunk.state["sizes"]))
            if math.prod(box.sizes):
                entry.spans.append((box, spans_by_start[name, box.offsets]))
        entries[name] = entry
    return entries


def _as_tuple(size: _Inert) -> tuple[int, ...]:
    """Return the numbers of a pickled ``torch.Size``."""
    return tuple(int(length) for length in size.arguments[0])


def _span(info: StateDict) -> ArchiveSpan:
    if info.get("transform_descriptors"):
        raise _Refused(f"its data went through {info['transform_descriptors']}, which cannot be undone here")
    file = Path(info["relative_path"])
    if file.is_absolute() or ".." in file.parts:
        raise _Refused(f"it points at {file}, outside its own folder")
    return ArchiveSpan(str(file), int(info["offset"]), int(info["length"]))
