"""The data files of a sharded checkpoint, as one rank reads and verifies them."""

import contextlib
import ctypes
import functools
import io
import re
import sys
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy
import torch
from torch import Tensor

from ignite_zero import _torch
from ignite_zero._checkpoint.formats import archive, boxes, unpickling
from ignite_zero._checkpoint.formats.common import METADATA, Checksum, Need, damaged
from ignite_zero._checkpoint.formats.metadata import ArchiveSpan, IndexEntry
from ignite_zero._memory.tiers import host_tensor
from ignite_zero._sharding.lazy import FileTensor
from ignite_zero._storage.read_ahead import Range, ReadAhead
from ignite_zero._storage.url import Location, Url
from ignite_zero._tree import dotted

_DATA_FILE = re.compile(r"__(?P<writer>\d{1,9})_(?:(?P<number>\d{1,9})\.distcp|own\.pt)")


def data_file(rank: int, number: int) -> str:
    """Return the name of one of the files with a rank's shards."""
    return f"__{rank}_{number}.distcp"


def own_file(rank: int) -> str:
    """Return the name of the file with the state in which a rank differs from the saving rank."""
    return f"__{rank}_own.pt"


def share_of(names: Iterable[str], rank: int, size: int) -> list[str]:
    """Return the files that a rank verifies, in the order of writing: as far as possible, those that it loads from."""
    origins: dict[str, tuple[int, int]] = {}  # the rank that wrote each file, and the file's number
    for name in names:
        match = _DATA_FILE.fullmatch(name)
        origins[name] = (int(match["writer"]), int(match["number"] or 0)) if match else (0, 0)
    saved_size = 1 + max((writer for writer, _ in origins.values()), default=0)
    share = []
    for name, (writer, number) in origins.items():
        # Shards are in rank order, so these readers now hold what the writer held. They take its files in turn.
        first_reader = writer * size // saved_size
        stop_reader = -(-(writer + 1) * size // saved_size)
        readers = range(first_reader, stop_reader)
        if readers[number % len(readers)] == rank:
            share.append(name)
    return sorted(share, key=lambda name: origins[name])


class _Layout(NamedTuple):
    """How an archive holds its one tensor. ``head`` is all that comes before the values."""

    head: bytes
    strides: tuple[int, ...]


class _Downloaded(FileTensor):
    """A tensor on a store. ``read`` may return a view of read-only bytes, so ``whole`` makes a copy to keep."""

    def whole(self) -> Tensor:
        values = super().whole()
        return host_tensor(values.numel(), values.dtype).view(values.shape).copy_(values)


class DataFiles:
    """Makes the tensors that lie in a folder's data files. Their values are read when they are used.

    Attributes:
        is_on_store: whether the folder is on an object store, so that ``reading_ahead`` can be used.
    """

    def __init__(self, folder: Location, checksums: Sequence[Checksum] = ()) -> None:
        self.is_on_store = isinstance(folder, Url)
        self._folder = folder
        self._checksums = checksums
        self._tensors: dict[Hashable, Tensor] = {}  # by shape, dtype and place in the files
        self._entries: dict[int, IndexEntry] = {}  # by the id of a tensor
        self._layouts: dict[Hashable, _Layout] = {}  # by the shape, dtype and length of an archive
        self._ahead: ReadAhead | None = None

    def tensor(self, entry: IndexEntry) -> Tensor:
        """Return an entry's tensor. Entries over the same bytes, as those of tied weights are, get the same one."""
        assert entry.dtype is not None
        key = (entry.shape, entry.dtype, *entry.spans)
        if key not in self._tensors:
            openers = [(box, functools.partial(self.open_box, entry, box, span)) for box, span in entry.boxes()]
            tensor = boxes.join(entry.shape, entry.dtype, openers)
            if self.is_on_store:
                tensor = _Downloaded(entry.shape, entry.dtype, tensor.read)
            self._tensors[key] = tensor
            self._entries[id(tensor)] = entry
        return self._tensors[key]

    def open_box(self, entry: IndexEntry, box: boxes.Box, span: ArchiveSpan) -> Tensor:
        """Return the tensor in one archive."""
        if self._ahead is None:
            found = archive.open_range(self._folder / span.file, span.offset, span.length).state
            self._check(found, entry, box, span)
            return found
        assert entry.dtype is not None
        content = self._ahead.read(_range_of(span))
        # torch.load takes far longer than the copy of a small tensor, and a model repeats a few shapes many times.
        # So an archive that starts with the same bytes as an earlier one is taken to have the same layout.
        key = (box.sizes, entry.dtype, span.length)
        layout = self._layouts.get(key)
        if layout is None or content[: len(layout.head)] != layout.head:
            layout = self._layout_of(content, entry, box, span)
            self._layouts[key] = layout
        values = _tensor_over(content[len(layout.head) :], entry.dtype)
        return values.as_strided(box.sizes, layout.strides)

    def _layout_of(self, content: memoryview, entry: IndexEntry, box: boxes.Box, span: ArchiveSpan) -> _Layout:
        file = self._folder / span.file
        try:
            tensor = unpickling.load(io.BytesIO(content), "meta", file)
        except MemoryError:
            raise
        except Exception as error:
            raise damaged(file, f"torch cannot read its part of {dotted(entry.keys)!r} ({error})") from None
        self._check(tensor, entry, box, span)
        start = _torch.offset_in_file(tensor)
        # torch records the writer's byte order, as a word, before the values.
        if start is None or sys.byteorder.encode() not in bytes(content[:start]):
            raise ValueError(f"{file} cannot be read in place on this host. Copy the checkpoint to a disk first.")
        head = bytes(content[: start + int(tensor.storage_offset()) * tensor.itemsize])
        return _Layout(head, tensor.stride())

    def _check(self, found: object, entry: IndexEntry, box: boxes.Box, span: ArchiveSpan) -> None:
        if not isinstance(found, Tensor) or (found.shape, found.dtype) != (box.sizes, entry.dtype):
            raise damaged(self._folder / span.file, f"its part of {dotted(entry.keys)!r} is not what {METADATA} says")

    def own_archives(self) -> dict[int, Tensor]:
        """Return the bytes of each ``own_file``, by rank."""
        archives: dict[int, Tensor] = {}
        for checksum in self._checksums:
            match = _DATA_FILE.fullmatch(checksum.file.name)
            if match and match["number"] is None:
                fill = functools.partial(self._fill, checksum.file.name)
                archives[int(match["writer"])] = archive.lazy_tensor((checksum.length,), None, torch.uint8, fill)
        return archives

    def _fill(self, name: str, offset: int, target: memoryview) -> None:
        if self._ahead is None:
            archive.read_into(self._folder / name, offset, target)
        else:
            target[:] = self._ahead.read(Range(name, offset, offset + len(target)))

    def _share_of(self, rank: int, size: int) -> list[Checksum]:
        checksums = {checksum.file.name: checksum for checksum in self._checksums}
        return [checksums[name] for name in share_of(checksums, rank, size)]

    @contextlib.contextmanager
    def reading_ahead(self, needs: Iterable[Need], rank: int, size: int, window: int) -> Iterator[None]:
        """Download ``needs`` and the rank's share to verify in the background, ``window`` bytes at a time."""
        assert isinstance(self._folder, Url)
        reads = []
        for tensor, elements in needs:
            entry = self._entries.get(id(tensor))
            if entry is None:
                continue
            for box, span in entry.boxes():
                if boxes.touches(box, entry.shape, elements):
                    reads.append(_range_of(span))
        verified = {checksum.file.name: checksum.length for checksum in self._share_of(rank, size)}
        self._ahead = ReadAhead(self._folder, reads, verified, window)
        try:
            yield
        finally:
            self._ahead.close()
            self._ahead = None

    def verify(self, rank: int, size: int) -> None:
        """Verify a rank's share of the files."""
        if self._ahead is None:
            for checksum in self._share_of(rank, size):
                checksum.verify()
            return
        found = self._ahead.checksums()
        for checksum in self._share_of(rank, size):
            checksum.compare(found[checksum.file.name])


def _tensor_over(content: memoryview, dtype: torch.dtype) -> Tensor:
    """Return a flat tensor over read-only bytes, or over a copy if they are not aligned."""
    count = len(content) // dtype.itemsize
    address = numpy.frombuffer(content, numpy.uint8).ctypes.data
    if address % dtype.itemsize:
        return torch.frombuffer(bytearray(content), dtype=dtype, count=count)
    # By its address, because torch.frombuffer warns of a read-only buffer.
    memory = (ctypes.c_char * len(content)).from_address(address)
    memory.owner = content  # type: ignore[attr-defined]  # The tensor holds ``memory``, and so keeps the bytes alive.
    return torch.frombuffer(memory, dtype=dtype, count=count)


def _range_of(span: ArchiveSpan) -> Range:
    return Range(span.file, span.offset, span.offset + span.length)
