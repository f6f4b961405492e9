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

from ignite_zero._checkpoint.formats import archive, limits
from ignite_zero._sharding.lazy import FileTensor
from ignite_zero._sizes import format_bytes
from ignite_zero._storage import storage_at
from ignite_zero._storage.url import Location
from ignite_zero._tree import Keys, StateDict, find, rebuild

T = TypeVar("T")
Progress = Callable[[int], object]  # called with the number of elements that have just been written

_MOST_TIES = 200
_SAFETENSORS_TYPES = {
    torch.float64: "F64",
    torch.float32: "F32",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.float8_e4m3fn: "F8_E4M3",
    torch.float8_e5m2: "F8_E5M2",
    torch.complex64: "C64",
    torch.int64: "I64",
    torch.int32: "I32",
    torch.int16: "I16",
    torch.int8: "I8",
    torch.uint64: "U64",
    torch.uint32: "U32",
    torch.uint16: "U16",
    torch.uint8: "U8",
    torch.bool: "BOOL",
}

# Offsets in the zip format. A record's checksum is in the archive's directory, and in the record's header or trailer.
_CRC_IN_HEADER = 14
_CRC_IN_TRAILER = 4
_CRC_IN_DIRECTORY = 16
_LENGTHS_IN_DIRECTORY = 28  # of the three fields that follow the fixed part of a directory entry
_DIRECTORY_ENTRY_BYTES = 46  # that fixed part
_HAS_TRAILER = 8  # a bit in a record's flags


def _is_plain(value: object) -> TypeGuard[Tensor]:
    return isinstance(value, Tensor) and value.layout == torch.strided and not value.is_quantized


def written_dtype(tensor: Tensor, wanted: torch.dtype | None) -> torch.dtype:
    """Return the dtype that a tensor is exported in. Only floating-point tensors are converted."""
    return wanted if wanted is not None and tensor.dtype.is_floating_point else tensor.dtype


def _values(tensor: Tensor, wanted: torch.dtype | None) -> Tensor:
    """Return the tensor in memory, with exactly the bytes that are to be written."""
    whole = tensor.whole() if isinstance(tensor, FileTensor) else tensor.detach()
    return whole.to(written_dtype(tensor, wanted)).resolve_conj().resolve_neg().contiguous()


def check_values(state: StateDict, source: Location, stored: int) -> None:
    """Refuse weights that a checkpoint of ``stored`` bytes does not really hold."""
    tensors = find(state, Tensor)
    for name, tensor in tensors.items():
        if tensor.is_meta:
            raise ValueError(f"{source} has no values for {name!r}, which was on the meta device. Save a loaded model.")
    sizes = [tensor.numel() * tensor.itemsize for tensor in tensors.values()]
    is_expanded = max(sizes, default=0) > limits.FREE_BYTES + limits.MOST_GROWTH * stored
    has_too_many_ties = sum(sizes) > limits.FREE_BYTES + _MOST_TIES * stored
    if is_expanded or has_too_many_ties:
        raise ValueError(
            f"{source} is refused: its {format_bytes(stored)} repeat values so often that the export would take "
            f"{format_bytes(sum(sizes))}. Save tensors that are not expanded, with fewer names for each."
        )


def write_safetensors(state: StateDict, path: Location, dtype: torch.dtype | None, progress: Progress) -> None:
    """Write the format directly, as the safetensors library wants all tensors at once. Tied names each get a copy."""
    for name, value in state.items():
        if not isinstance(name, str) or name == "__metadata__":
            raise ValueError(f"safetensors cannot hold a tensor named {name!r}. Export to a .pt file.")
        if not _is_plain(value) or written_dtype(value, dtype) not in _SAFETENSORS_TYPES:
            raise ValueError(f"safetensors cannot hold {name!r}, which is no plain tensor. Export to a .pt file.")
    # The widest come first, which aligns every tensor without the gaps that the format forbids.
    names = sorted(state, key=lambda name: -written_dtype(state[name], dtype).itemsize)
    header: dict[str, dict[str, str | Sequence[int]]] = {"__metadata__": {"format": "pt"}}
    start = 0
    for name in names:
        kind = written_dtype(state[name], dtype)
        stop = start + state[name].numel() * kind.itemsize
        header[name] = {"dtype": _SAFETENSORS_TYPES[kind], "shape": state[name].shape, "data_offsets": (start, stop)}
        start = stop
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)  # so that the values start at a multiple of 8 bytes
    with storage_at(path).create() as sink:
        sink.write(struct.pack("<Q", len(text)) + text)
        for name in names:
            values = _values(state[name], dtype)
            sink.write(archive.bytes_of(values))
            del values
            progress(state[name].numel())


def write_pt(state: StateDict, path: Location, dtype: torch.dtype | None, progress: Progress) -> None:
    """Have torch write the file without the tensors' values, and then fill in the values and their checksums."""
    sources: list[Tensor] = []  # in the order of their records, with a tied tensor only once
    placeholders: dict[int, Tensor] = {}  # by the id of a source. They are never written to, so they take no memory.

    def placeholder(keys: Keys, leaf: T) -> T | Tensor:
        if not _is_plain(leaf):
            return leaf
        if id(leaf) in placeholders:
            progress(leaf.numel())
        else:
            sources.append(leaf)
            placeholders[id(leaf)] = torch.empty(leaf.shape, dtype=written_dtype(leaf, dtype), device="cpu")
        return placeholders[id(leaf)]

    skeleton = rebuild(state, placeholder)
    # The outline is a sparse file with holes in place of the values, so it takes no room.
    with tempfile.TemporaryFile(dir=path.parent if isinstance(path, Path) else None) as outline:
        with archive.with_crcs(), torch.serialization.skip_data():
            torch.save(skeleton, outline)
        records = list(_tensor_records(outline))
        if len(records) != len(sources):
            raise ValueError("The state holds sparse or quantized tensors, which cannot be exported piecewise.")
        with storage_at(path).create() as sink:
            position = 0  # up to where the outline has been copied
            for (values_start, checksum_offsets), source in zip(records, sources):
                values = _values(source, dtype)
                checksum = struct.pack("<I", zlib.crc32(archive.bytes_of(values)))
                for offset in checksum_offsets:
                    outline.seek(offset)
                    outline.write(checksum)
                outline.seek(position)
                sink.write(outline.read(values_start - position))
                sink.write(archive.bytes_of(values))
                position = values_start + values.nbytes
                del values  # before the next tensor is read
                progress(source.numel())
            outline.seek(position)
            sink.write(outline.read())


def _tensor_records(file: io.BufferedRandom) -> Iterator[tuple[int, list[int]]]:
    """Yield for each tensor in an archive where its values start, and the offsets at which its checksum is kept."""
    with zipfile.ZipFile(file) as zipped:
        directory_entry = zipped.start_dir
        for info in zipped.infolist():
            if archive.holds_tensor(info):
                values_start = archive.data_start(file, info)
                if info.flag_bits & _HAS_TRAILER:
                    crc_in_record = values_start + info.file_size + _CRC_IN_TRAILER
                else:
                    crc_in_record = info.header_offset + _CRC_IN_HEADER
                yield values_start, [directory_entry + _CRC_IN_DIRECTORY, crc_in_record]
            file.seek(directory_entry + _LENGTHS_IN_DIRECTORY)
            field_lengths = struct.unpack("<HHH", file.read(6))
            directory_entry += _DIRECTORY_ENTRY_BYTES + sum(field_lengths)
