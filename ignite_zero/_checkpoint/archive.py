"""Reading what ``torch.save`` wrote, without running its code and without holding its tensors.

A mapped file would count as resident memory as it is read, so tensors are fetched with positioned reads.
"""

from __future__ import annotations

import ctypes
import dataclasses
import io
import os
import pickle
import struct
import sys
import zipfile
import zlib
from pathlib import Path
from typing import IO, Any

import numpy
import torch
from torch import Tensor

from ignite_zero import _torch, _tree
from ignite_zero._checkpoint import unpickling
from ignite_zero._checkpoint.format import Checksum, Opened, damaged, split_extras
from ignite_zero._memory.tiers import host_tensor
from ignite_zero._sharding.shards import FileTensor

_LEGACY_MAGIC = (0x1950A86A20F9469CFC6C).to_bytes(10, "little")
_ZIP_ERRORS = (zipfile.BadZipFile, zlib.error, struct.error, ValueError, RuntimeError, EOFError, OverflowError)
_PLAIN = (
    type(None),
    bool,
    int,
    float,
    complex,
    str,
    bytes,
    bytearray,
    torch.dtype,
    torch.device,
    numpy.ndarray,
    numpy.generic,
)


class _Window(io.RawIOBase):
    """A range of an open file, as a file of its own."""

    def __init__(self, file: IO[bytes], start: int, length: int) -> None:
        self._file, self._start, self._length, self._position = file, start, length, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = max(0, (0, self._position, self._length)[whence] + offset)
        return self._position

    def readinto(self, buffer: Any) -> int:
        if self._position >= self._length:
            return 0
        self._file.seek(self._start + self._position)
        count = self._file.readinto(memoryview(buffer).cast("B")[: self._length - self._position])  # type: ignore[attr-defined]
        self._position += count
        return count


@dataclasses.dataclass(frozen=True)
class _Place:
    """Where a tensor's elements lie in a file."""

    file: Path
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...] | None
    dtype: torch.dtype

    def read(self, start: int, stop: int) -> Tensor:
        if self.strides is None or start == stop:
            return self._fetch(start, stop)
        span = 1 + sum((size - 1) * stride for size, stride in zip(self.shape, self.strides))
        whole = self._fetch(0, span).as_strided(self.shape, self.strides)
        return whole.contiguous().view(-1)[start:stop]

    def _fetch(self, start: int, stop: int) -> Tensor:
        result = host_tensor(stop - start, self.dtype)
        with open(self.file, "rb") as file:
            file.seek(self.offset + start * self.dtype.itemsize)
            if file.readinto(bytes_of(result)) != result.nbytes:
                raise damaged(self.file, "it was cut short while it was being read")
        return result


def bytes_of(tensor: Tensor) -> memoryview:
    """The memory of a contiguous CPU tensor, which must outlive the view. ``numpy()`` would lock its size."""
    if not tensor.nbytes:
        return memoryview(bytearray())
    return memoryview((ctypes.c_char * tensor.nbytes).from_address(tensor.data_ptr())).cast("B")


def open_file(path: Path) -> Opened:
    with open(path, "rb") as file:
        legacy = _LEGACY_MAGIC in file.read(32)
        if legacy:
            file.seek(0)
            return Opened(*split_extras(_unpickle(path, file, "cpu"), path), [], has_checksums=False)
    opened = open_range(path, 0, path.stat().st_size)
    state, extras = split_extras(opened.state, path)
    return dataclasses.replace(opened, state=state, extras=extras)


def open_range(path: Path, start: int, length: int) -> Opened:
    """One archive, which may be a part of a file. All of it but the tensors' values is verified here."""
    with open(path, "rb") as file:
        window = _Window(file, start, length)
        try:
            records, has_checksums, direct = _index(path, window, start)
        except _ZIP_ERRORS as error:
            raise damaged(path, f"it is cut short or altered, or torch.save did not write it ({error})") from None
        state = _lazily(path, window, start, records) if direct else None
        if state is None:
            for record in records if has_checksums else ():
                record.verify()
            window.seek(0)
            state, records = _unpickle(path, window, "cpu"), []
    return Opened(state, {}, records if has_checksums else [], has_checksums)


def data_start(file: Any, info: zipfile.ZipInfo) -> int:
    file.seek(info.header_offset + 26)
    return info.header_offset + 30 + sum(struct.unpack("<HH", file.read(4)))


def holds_tensor(info: zipfile.ZipInfo) -> bool:
    return info.filename.split("/")[1:-1] == ["data"] and not info.is_dir()


def _index(path: Path, window: _Window, start: int) -> tuple[list[Checksum], bool, bool]:
    """The records that hold tensors, whether there are checksums, and whether the bytes can be used as they lie."""
    records, direct = [], True
    with zipfile.ZipFile(window) as archive:
        infos = archive.infolist()
        has_checksums = any(info.CRC for info in infos)
        for info in infos:
            with archive.open(info) as member:  # This compares the record's own header with the directory.
                if holds_tensor(info) and info.compress_type == zipfile.ZIP_STORED:
                    offset = start + data_start(window, info)
                    records.append(Checksum(path, offset, info.file_size, info.CRC, f"the record {info.filename!r}"))
                elif has_checksums:
                    head = member.read(1 << 20)
                    while member.read(1 << 20):
                        pass
                    direct &= not info.filename.endswith("/byteorder") or head == sys.byteorder.encode()
            direct &= not holds_tensor(info) or info.compress_type == zipfile.ZIP_STORED
    return records, has_checksums, direct


def _lazily(path: Path, window: _Window, start: int, records: list[Checksum]) -> Any:
    """The content with ``FileTensor`` tensors, or ``None`` if it has to be read whole, as sparse tensors must."""
    lengths = {record.start: record.length for record in records}
    made: dict[_Place, Tensor] = {}

    def stored(_: _tree.Keys, leaf: Any) -> Any:
        if isinstance(leaf, _PLAIN):
            return leaf
        if type(leaf) not in (Tensor, torch.nn.Parameter) or leaf.is_quantized or leaf.is_conj() or leaf.is_neg():
            raise ValueError("not an ordinary tensor")
        offset = _torch.offset_in_file(leaf)
        if offset is None or (leaf.numel() and lengths.get(start + offset) != leaf.untyped_storage().nbytes()):
            raise ValueError("its storage is not one record of the file")
        offset += start + int(leaf.storage_offset()) * leaf.itemsize
        place = _Place(path, offset, tuple(leaf.shape), None if leaf.is_contiguous() else leaf.stride(), leaf.dtype)
        if place not in made:
            made[place] = FileTensor(place.shape, place.dtype, place.read)
        return made[place]

    try:
        window.seek(0)
        state = _tree.rebuild(unpickling.load(window, "meta"), stored)
        if getattr(state, "_metadata", None):
            state._metadata = _tree.rebuild(state._metadata, stored)
        return state
    except Exception:  # Whatever it was, the ordinary load either copes or reports it.
        return None


def _unpickle(path: Path, file: Any, device: str) -> Any:
    try:
        return unpickling.load(file, device)
    except pickle.UnpicklingError as error:
        reason = unpickling.why_unsafe(error)
        raise ValueError(f"{path} cannot be loaded without running code from it. {reason}") from None
    except (RuntimeError, EOFError, struct.error, IndexError, KeyError, UnicodeError) as error:
        if "TorchScript" in str(error):
            raise ValueError(f"{path} is a TorchScript program. Save its state_dict() and load that.") from None
        raise damaged(path, f"torch cannot read it ({error})") from None
