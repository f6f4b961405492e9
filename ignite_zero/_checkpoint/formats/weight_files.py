"""Plain weight files, written a piece at a time."""

import io
import json
import struct
import tempfile
import zipfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TypeGuard, TypeVar

import torch
from torch import Tensor

from ignite_zero._checkpoint.formats import archive
from ignite_zero._sharding.lazy import FileTensor
from ignite_zero._sizes import format_bytes
from ignite_zero._storage import storage_at
from ignite_zero._storage.url import Location
from ignite_zero._tree import Keys, StateDict, find, rebuild

T = TypeVar("T")
Progress = Callable[[int], object]

_FREE_BYTES = 64 << 20
_MOST_GROWTH = 20
_MOST_TIES = 200
_SAFETENSORS_TYPES = {
    **{torch.float64: "F64", torch.float32: "F32", torch.float16: "F16", torch.bfloat16: "BF16"},
    **{torch.float8_e4m3fn: "F8_E4M3", torch.float8_e5m2: "F8_E5M2", torch.complex64: "C64"},
    **{torch.int64: "I64", torch.int32: "I32", torch.int16: "I16", torch.int8: "I8", torch.bool: "BOOL"},
    **{torch.uint64: "U64", torch.uint32: "U32", torch.uint16: "U16", torch.uint8: "U8"},
}


def _is_plain(value: object) -> TypeGuard[Tensor]:
    return isinstance(value, Tensor) and value.layout == torch.strided and not value.is_quantized


def _dtype(tensor: Tensor, wanted: torch.dtype | None) -> torch.dtype:
    return wanted if wanted is not None and tensor.dtype.is_floating_point else tensor.dtype


def _values(tensor: Tensor, wanted: torch.dtype | None) -> Tensor:
    whole = tensor.whole() if isinstance(tensor, FileTensor) else tensor.detach()
    return whole.to(_dtype(tensor, wanted)).resolve_conj().resolve_neg().contiguous()


def check_values(state: StateDict, source: Location, stored: int) -> None:
    """Refuse weights that a checkpoint of ``stored`` bytes does not really hold."""
    tensors = find(state, Tensor)
    for name, tensor in tensors.items():
        if tensor.is_meta:
            raise ValueError(f"{source} has no values for {name!r}, which was on the meta device. Save a loaded model.")
    sizes = [tensor.numel() * tensor.itemsize for tensor in tensors.values()]
    if max(sizes, default=0) > _FREE_BYTES + _MOST_GROWTH * stored or sum(sizes) > _FREE_BYTES + _MOST_TIES * stored:
        raise ValueError(
            f"{source} is refused: its {format_bytes(stored)} repeat values so often that the export would take "
            f"{format_bytes(sum(sizes))}. Save tensors that are not expanded, with fewer names for each."
        )


def write_safetensors(state: StateDict, path: Location, dtype: torch.dtype | None, progress: Progress) -> None:
    """Write the format directly, as the safetensors library wants all tensors at once. Tied names each get a copy."""
    for name, value in state.items():
        if not isinstance(name, str) or name == "__metadata__":
            raise ValueError(f"safetensors cannot hold a tensor named {name!r}. Export to a .pt file.")
        if not _is_plain(value) or _dtype(value, dtype) not in _SAFETENSORS_TYPES:
            raise ValueError(f"safetensors cannot hold {name!r}, which is no plain tensor. Export to a .pt file.")
    # The widest come first, which aligns every tensor without the gaps that the format forbids.
    names = sorted(state, key=lambda name: -_dtype(state[name], dtype).itemsize)
    header: dict[str, dict[str, str | Sequence[int]]] = {"__metadata__": {"format": "pt"}}
    start = 0
    for name in names:
        kind = _dtype(state[name], dtype)
        stop = start + state[name].numel() * kind.itemsize
        header[name] = {"dtype": _SAFETENSORS_TYPES[kind], "shape": state[name].shape, "data_offsets": (start, stop)}
        start = stop
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with storage_at(path).create() as sink:
        sink.write(struct.pack("<Q", len(text)) + text)
        for name in names:
            values = _values(state[name], dtype)
            sink.write(archive.bytes_of(values))
            del values
            progress(state[name].numel())


def write_pt(state: StateDict, path: Location, dtype: torch.dtype | None, progress: Progress) -> None:
    """Have torch write the file without the tensors' values, and then fill in the values and their checksums."""
    sources: dict[int, tuple[Tensor, Tensor]] = {}

    def placeholder(keys: Keys, leaf: T) -> T | Tensor:
        if not _is_plain(leaf):
            return leaf
        if id(leaf) in sources:
            progress(leaf.numel())
        else:
            sources[id(leaf)] = leaf, torch.empty(leaf.shape, dtype=_dtype(leaf, dtype), device="cpu")
        return sources[id(leaf)][1]

    skeleton = rebuild(state, placeholder)
    # The outline has holes in place of the values, so it takes no room.
    with tempfile.TemporaryFile(dir=path.parent if isinstance(path, Path) else None) as outline:
        with archive.with_crcs(), torch.serialization.skip_data():
            torch.save(skeleton, outline)
        records = list(_records(outline))
        position = 0
        if len(records) != len(sources):
            raise ValueError("The state holds sparse or quantized tensors, which cannot be exported piecewise.")
        with storage_at(path).create() as sink:
            for (start, checksum_offsets), (source, _) in zip(records, sources.values()):
                values = _values(source, dtype)
                checksum = struct.pack("<I", zlib.crc32(archive.bytes_of(values)))
                for offset in checksum_offsets:
                    outline.seek(offset)
                    outline.write(checksum)
                outline.seek(position)
                sink.write(outline.read(start - position))
                position = start + sink.write(archive.bytes_of(values))
                del values
                progress(source.numel())
            outline.seek(position)
            sink.write(outline.read())


def _records(file: io.BufferedRandom) -> Iterator[tuple[int, list[int]]]:
    """For each tensor in turn, where its values start and where its checksum is kept."""
    with zipfile.ZipFile(file) as zipped:
        entry = zipped.start_dir
        for info in zipped.infolist():
            if archive.holds_tensor(info):
                start = archive.data_start(file, info)
                in_header = info.header_offset + 14
                in_trailer = start + info.file_size + 4
                yield start, [entry + 16, in_trailer if info.flag_bits & 8 else in_header]
            file.seek(entry + 28)
            entry += 46 + sum(struct.unpack("<HHH", file.read(6)))
