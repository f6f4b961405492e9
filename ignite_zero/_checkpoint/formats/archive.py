"""Reading what ``torch.save`` wrote, without running its code and without holding its tensors.

A mapped file would count as resident memory as it is read, so tensors are fetched with positioned reads.
"""

import contextlib
import ctypes
import io
import os
import pickle
import struct
import sys
import zipfile
import zlib
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy
import torch
from torch import Tensor

from ignite_zero import _torch, _tree
from ignite_zero._checkpoint.formats import limits, unpickling
from ignite_zero._checkpoint.formats.common import Checksum, OpenCheckpoint, damaged, split_extras
from ignite_zero._memory.tiers import host_tensor
from ignite_zero._sharding.lazy import FileTensor
from ignite_zero._storage import storage_at
from ignite_zero._storage.url import Location

if TYPE_CHECKING:
    from _typeshed import WriteableBuffer

_LEGACY_MAGIC = torch.serialization.MAGIC_NUMBER.to_bytes(10, "little")  # near the start of torch's format before zip
_ZIP_ERRORS = (zipfile.BadZipFile, zlib.error, struct.error, ValueError, RuntimeError, EOFError, OverflowError)
_BUILT_IN = (type(None), bool, int, float, complex, str, bytes, bytearray)
_PLAIN = (*_BUILT_IN, torch.dtype, torch.device, numpy.ndarray, numpy.generic)
_READ_BYTES = 1 << 20
# A record's header in a zip file has a fixed part, which ends with the lengths of the two fields that follow it.
_HEADER_BYTES = 30
_FIELD_LENGTHS = struct.Struct("<HH")


class _FileRange(io.RawIOBase):
    """A range of an open file, as a file of its own."""

    def __init__(self, file: io.BufferedIOBase | io.RawIOBase, start: int, length: int) -> None:
        self._file = file
        self._start = start
        self._length = length
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        origins = {os.SEEK_SET: 0, os.SEEK_CUR: self._position, os.SEEK_END: self._length}
        self._position = max(0, origins[whence] + offset)
        return self._position

    def readinto(self, buffer: "WriteableBuffer") -> int:
        if self._position >= self._length:
            return 0
        self._file.seek(self._start + self._position)
        remaining = self._length - self._position
        count = self._file.readinto(memoryview(buffer).cast("B")[:remaining]) or 0
        self._position += count
        return count


class _Directory(NamedTuple):
    """What the directory of a zip archive says.

    Attributes:
        tensor_records: where each uncompressed storage lies in the file, with its checksum.
        is_readable_in_place: whether all storages are uncompressed, and in this host's byte order.
    """

    tensor_records: list[Checksum]
    has_checksums: bool
    is_readable_in_place: bool


class _TensorPlace(NamedTuple):
    """Where a tensor's elements lie in a file."""

    file: Location
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...] | None
    dtype: torch.dtype

    def fill(self, offset: int, target: memoryview) -> None:
        read_into(self.file, self.offset + offset, target)


def read_into(path: Location, offset: int, target: memoryview) -> None:
    """Fill ``target`` with the bytes of a file from ``offset`` on."""
    with storage_at(path).read() as file:
        file.seek(offset)
        if file.readinto(target) != len(target):
            raise damaged(path, "it was cut short while it was being read")


def lazy_tensor(
    shape: tuple[int, ...], strides: tuple[int, ...] | None, dtype: torch.dtype, fill: Callable[[int, memoryview], None]
) -> FileTensor:
    """Return a tensor whose bytes ``fill(offset, target)`` supplies. ``strides`` is ``None`` if it is contiguous."""

    def fetch(start: int, stop: int) -> Tensor:
        result = host_tensor(stop - start, dtype)
        fill(start * dtype.itemsize, bytes_of(result))
        return result

    def read(start: int, stop: int) -> Tensor:
        if strides is None or start == stop:
            return fetch(start, stop)
        storage_numel = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides))
        whole = fetch(0, storage_numel).as_strided(shape, strides)
        return whole.contiguous().view(-1)[start:stop]

    return FileTensor(shape, dtype, read)


@contextlib.contextmanager
def with_crcs() -> Iterator[None]:
    """Have ``torch.save`` write checksums, even where the user has turned them off."""
    before = torch.serialization.get_crc32_options()
    torch.serialization.set_crc32_options(True)
    try:
        yield
    finally:
        torch.serialization.set_crc32_options(before)


def bytes_of(tensor: Tensor) -> memoryview:
    """Return the memory of a contiguous CPU tensor, which must outlive the view. ``numpy()`` would lock its size."""
    if not tensor.nbytes:
        return memoryview(bytearray())
    return memoryview((ctypes.c_char * tensor.nbytes).from_address(tensor.data_ptr())).cast("B")


def open_file(path: Location) -> OpenCheckpoint:
    """Open a whole file that ``torch.save`` wrote, and take this library's extras out of its state."""
    with storage_at(path).read() as file:
        if _LEGACY_MAGIC in file.read(32):
            state, extras = split_extras(_load_whole(path, file), path)
            return OpenCheckpoint(state, extras, [], has_checksums=False)
    opened = open_range(path, 0, storage_at(path).size())
    state, extras = split_extras(opened.state, path)
    return opened._replace(state=state, extras=extras)


def open_range(path: Location, start: int, length: int) -> OpenCheckpoint:
    """Open one archive, which may be a range of a file. All of it but the tensors' values is verified here."""
    with storage_at(path).read() as file:
        source = _FileRange(file, start, length)
        try:
            directory = _read_directory(path, source, start, length)
        except limits.TooLarge:
            raise
        except _ZIP_ERRORS as error:
            raise damaged(path, f"it is cut short or altered, or torch.save did not write it ({error})") from None
        checksums = directory.tensor_records if directory.has_checksums else []

        if directory.is_readable_in_place:
            state = _load_lazily(path, source, start, directory.tensor_records)
            if state is not None:
                return OpenCheckpoint(state, {}, checksums, directory.has_checksums)
        for checksum in checksums:
            checksum.verify()
        return OpenCheckpoint(_load_whole(path, source), {}, [], directory.has_checksums)


def data_start(file: io.RawIOBase | io.BufferedIOBase, info: zipfile.ZipInfo) -> int:
    """Return where a record's content starts in a zip archive."""
    file.seek(info.header_offset + _HEADER_BYTES - _FIELD_LENGTHS.size)
    name_length, extra_length = _FIELD_LENGTHS.unpack(file.read(_FIELD_LENGTHS.size))
    return info.header_offset + _HEADER_BYTES + name_length + extra_length


def holds_tensor(info: zipfile.ZipInfo) -> bool:
    """Return whether a record is a storage, which torch names like ``archive/data/0``."""
    return info.filename.split("/")[1:-1] == ["data"] and not info.is_dir()


def _read_directory(path: Location, source: _FileRange, start: int, length: int) -> _Directory:
    """List an archive's storages, and verify all of its other records."""
    tensor_records = []
    is_readable_in_place = True
    with zipfile.ZipFile(source) as archive:
        infos = archive.infolist()
        limits.check_unpacked(path, length, sum(info.file_size for info in infos))
        has_checksums = any(info.CRC for info in infos)
        for info in infos:
            is_compressed = info.compress_type != zipfile.ZIP_STORED
            if holds_tensor(info) and is_compressed:
                is_readable_in_place = False
            with archive.open(info) as record:  # This compares the record's own header with the directory.
                if holds_tensor(info) and not is_compressed:
                    offset = start + data_start(source, info)
                    name = f"the record {info.filename!r}"
                    tensor_records.append(Checksum(path, offset, info.file_size, info.CRC, name))
                elif has_checksums:
                    head = record.read(_READ_BYTES)
                    while record.read(_READ_BYTES):  # zipfile verifies a record's checksum at its end.
                        pass
                    if info.filename.endswith("/byteorder") and head != sys.byteorder.encode():
                        is_readable_in_place = False
    return _Directory(tensor_records, has_checksums, is_readable_in_place)


def _load_lazily(path: Location, source: _FileRange, start: int, records: list[Checksum]) -> Any:
    """Return the state with ``FileTensor`` tensors, or ``None`` if it must be read whole, as sparse tensors must."""
    record_lengths = {record.start: record.length for record in records}
    tensors: dict[_TensorPlace, Tensor] = {}  # so that tied weights get one tensor

    def as_file_tensor(_: _tree.Keys, leaf: Any) -> Any:
        if isinstance(leaf, _PLAIN):
            return leaf
        if type(leaf) not in (Tensor, torch.nn.Parameter) or leaf.is_quantized or leaf.is_conj() or leaf.is_neg():
            raise ValueError("not an ordinary tensor")
        offset = _torch.offset_in_file(leaf)
        if offset is None or (leaf.numel() and record_lengths.get(start + offset) != leaf.untyped_storage().nbytes()):
            raise ValueError("its storage is not one record of the file")
        offset += start + int(leaf.storage_offset()) * leaf.itemsize
        strides = None if leaf.is_contiguous() else leaf.stride()
        place = _TensorPlace(path, offset, tuple(leaf.shape), strides, leaf.dtype)
        if place not in tensors:
            tensors[place] = lazy_tensor(place.shape, place.strides, place.dtype, place.fill)
        return tensors[place]

    try:
        state = _tree.rebuild(unpickling.load(source, "meta", path), as_file_tensor)
        if getattr(state, "_metadata", None):
            state._metadata = _tree.rebuild(state._metadata, as_file_tensor)
        return state
    except (limits.TooLarge, MemoryError):
        raise
    except Exception:  # Whatever has failed, ``_load_whole`` either copes with it or reports it.
        return None


def _load_whole(path: Location, file: io.IOBase) -> Any:
    try:
        return unpickling.load(file, "cpu", path)
    except pickle.UnpicklingError as error:
        reason = unpickling.why_unsafe(error)
        raise ValueError(f"{path} cannot be loaded without running code from it. {reason}") from None
    except (limits.TooLarge, OSError, MemoryError):
        raise
    except Exception as error:
        if "allocate memory" in str(error):  # torch's allocator raises a RuntimeError.
            raise MemoryError(f"{path} has to be read whole, and does not fit into memory.") from None
        if "TorchScript" in str(error):
            raise ValueError(f"{path} is a TorchScript program. Save its state_dict() and load that.") from None
        raise damaged(path, f"torch cannot read it ({error})") from None
