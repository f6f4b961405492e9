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

_LEGACY_MAGIC = torch.serialization.MAGIC_NUMBER.to_bytes(10, "little")
_ZIP_ERRORS = (zipfile.BadZipFile, zlib.error, struct.error, ValueError, RuntimeError, EOFError, OverflowError)
_BUILT_IN = (type(None), bool, int, float, complex, str, bytes, bytearray)
_PLAIN = (*_BUILT_IN, torch.dtype, torch.device, numpy.ndarray, numpy.generic)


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
        self._position = max(0, (0, self._position, self._length)[whence] + offset)
        return self._position

    def readinto(self, buffer: "WriteableBuffer") -> int:
        if self._position >= self._length:
            return 0
        self._file.seek(self._start + self._position)
        count = self._file.readinto(memoryview(buffer).cast("B")[: self._length - self._position])
        self._position += count or 0
        return count or 0


class _Place(NamedTuple):
    """Where a tensor's elements lie in a file."""

    file: Location
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...] | None
    dtype: torch.dtype

    def fill(self, offset: int, target: memoryview) -> None:
        read_into(self.file, self.offset + offset, target)


def read_into(path: Location, offset: int, target: memoryview) -> None:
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
        span = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides))
        whole = fetch(0, span).as_strided(shape, strides)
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
    """The memory of a contiguous CPU tensor, which must outlive the view. ``numpy()`` would lock its size."""
    if not tensor.nbytes:
        return memoryview(bytearray())
    return memoryview((ctypes.c_char * tensor.nbytes).from_address(tensor.data_ptr())).cast("B")


def open_file(path: Location) -> OpenCheckpoint:
    with storage_at(path).read() as file:
        if _LEGACY_MAGIC in file.read(32):
            return OpenCheckpoint(*split_extras(_load_whole(path, file), path), [], has_checksums=False)
    opened = open_range(path, 0, storage_at(path).size())
    return OpenCheckpoint(*split_extras(opened.state, path), opened.checksums, opened.has_checksums)


def open_range(path: Location, start: int, length: int) -> OpenCheckpoint:
    """Open one archive, which may be a range of a file. All of it but the tensors' values is verified here."""
    with storage_at(path).read() as file:
        source = _FileRange(file, start, length)
        try:
            records, has_checksums, direct = _index(path, source, start, length)
        except limits.TooLarge:
            raise
        except _ZIP_ERRORS as error:
            raise damaged(path, f"it is cut short or altered, or torch.save did not write it ({error})") from None
        state = _load_lazily(path, source, start, records) if direct else None
        if state is None:
            if has_checksums:
                for record in records:
                    record.verify()
            state = _load_whole(path, source)
            records = []
    return OpenCheckpoint(state, {}, records if has_checksums else [], has_checksums)


def data_start(file: io.RawIOBase | io.BufferedIOBase, info: zipfile.ZipInfo) -> int:
    file.seek(info.header_offset + 26)
    return info.header_offset + 30 + sum(struct.unpack("<HH", file.read(4)))


def holds_tensor(info: zipfile.ZipInfo) -> bool:
    return info.filename.split("/")[1:-1] == ["data"] and not info.is_dir()


def _index(path: Location, source: _FileRange, start: int, length: int) -> tuple[list[Checksum], bool, bool]:
    """The records that hold tensors, whether there are checksums, and whether the bytes need no decoding."""
    records = []
    direct = True
    with zipfile.ZipFile(source) as archive:
        infos = archive.infolist()
        limits.check_unpacked(path, length, sum(info.file_size for info in infos))
        has_checksums = any(info.CRC for info in infos)
        for info in infos:
            with archive.open(info) as member:  # This compares the record's own header with the directory.
                if holds_tensor(info) and info.compress_type == zipfile.ZIP_STORED:
                    offset = start + data_start(source, info)
                    records.append(Checksum(path, offset, info.file_size, info.CRC, f"the record {info.filename!r}"))
                elif has_checksums:
                    head = member.read(1 << 20)
                    while member.read(1 << 20):
                        pass
                    direct &= not info.filename.endswith("/byteorder") or head == sys.byteorder.encode()
            direct &= not holds_tensor(info) or info.compress_type == zipfile.ZIP_STORED
    return records, has_checksums, direct


def _load_lazily(path: Location, source: _FileRange, start: int, records: list[Checksum]) -> Any:
    """The content with ``FileTensor`` tensors, or ``None`` if it has to be read whole, as sparse tensors must."""
    lengths = {record.start: record.length for record in records}
    made: dict[_Place, Tensor] = {}

    def in_file(_: _tree.Keys, leaf: Any) -> Any:
        if isinstance(leaf, _PLAIN):
            return leaf
        if type(leaf) not in (Tensor, torch.nn.Parameter) or leaf.is_quantized or leaf.is_conj() or leaf.is_neg():
            raise ValueError("not an ordinary tensor")
        offset = _torch.offset_in_file(leaf)
        if offset is None or (leaf.numel() and lengths.get(start + offset) != leaf.untyped_storage().nbytes()):
            raise ValueError("its storage is not one record of the file")
        offset += start + int(leaf.storage_offset()) * leaf.itemsize
        at = _Place(path, offset, tuple(leaf.shape), None if leaf.is_contiguous() else leaf.stride(), leaf.dtype)
        return made.setdefault(at, lazy_tensor(at.shape, at.strides, at.dtype, at.fill))

    try:
        state = _tree.rebuild(unpickling.load(source, "meta", path), in_file)
        if getattr(state, "_metadata", None):
            state._metadata = _tree.rebuild(state._metadata, in_file)
        return state
    except (limits.TooLarge, MemoryError):
        raise
    except Exception:  # Whatever it was, the ordinary load either copes or reports it.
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
