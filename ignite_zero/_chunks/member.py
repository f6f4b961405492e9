"""One parameter's place in a flat buffer, and the piece of it that this rank holds."""

from __future__ import annotations

import weakref
import zlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ignite_zero._chunks.parts import Part, Stored

_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32}
_ROW = 1021  # odd, so that the wrapping sum of a constant row still tells the constant


class Member:
    """A parameter is laid flat in its memory order, so that ``channels_last`` survives.

    Args:
        offset: where it starts in the full buffer.
        shard: the elements of the full buffer that this rank holds.
    """

    def __init__(self, name: str, like: Tensor, offset: int, shard: range) -> None:
        self.name, self.shape, self.numel, self.offset = name, like.shape, like.numel(), offset
        self.strides = torch.empty_like(_shadow(like)).stride()
        self.order = memory_order(self.shape, self.strides)
        self._contiguous = list(self.order) == sorted(self.order)
        self.original_dtype = like.dtype
        self.shard_length = len(shard)
        self.span = self.span_in(shard)  # this rank's elements, counted in the parameter
        self.low = min(max(offset - shard.start, 0), len(shard))  # and the same, counted in the shard
        self.high = self.low + len(self.span)

        self.parameter: Callable[[], Tensor | None] = weakref.ref(like)
        self.optimizer: Callable[[], Any] = lambda: None
        self.mark = 0  # a digest of the user's edits, which must be the same on all ranks
        self.seen = 0  # the version up to which edits of a whole parameter have been noticed
        self.earlier_versions = 0  # those that the parameter had counted when it last changed its class
        self.watch: Tensor | None = None  # what ``.data`` hands out, so that edits through it are counted too
        self.handed_out: list[Callable[[], Tensor | None]] = []  # what ``.data`` has returned
        self.cleared = 0  # how often the gradient has been dropped
        self.consolidated: Tensor | None = None
        self.last_saved: tuple[str, Callable[[], Tensor | None]] | None = None

    def hand_out(self, data: Tensor) -> Tensor:
        self.handed_out = [each for each in self.handed_out if each() is not None] + [weakref.ref(data)]
        return data

    def span_in(self, shard: range) -> range:
        return range(*(min(max(edge - self.offset, 0), self.numel) for edge in (shard.start, shard.stop)))

    def cut_like(self, other: Member) -> bool:
        """Whether the two have the same pieces on every rank."""
        mine = (self.shape, self.order, self.offset, self.shard_length)
        return mine == (other.shape, other.order, other.offset, other.shard_length)

    def shaped(self, flat: Tensor, offset: int = 0) -> Tensor:
        """The parameter that starts at ``offset`` in ``flat``. To autograd it is no view."""
        return flat.as_strided(self.shape, self.strides, flat.storage_offset() + offset).data

    def flatten(self, whole: Tensor) -> Tensor:
        return (whole if self._contiguous else whole.permute(self.order)).flatten()

    def piece_of(self, whole: Tensor) -> Tensor:
        """This rank's elements of a tensor that has, or broadcasts to, the parameter's shape."""
        if isinstance(whole, Stored):
            if whole.shape == self.shape and self._contiguous:
                return whole.read(self.span.start, self.span.stop) if self.span else torch.empty(0, dtype=whole.dtype)
            whole = whole.whole()
        return self.flatten(whole.expand(self.shape))[self.span.start : self.span.stop]

    def part(self, dtype: torch.dtype, read: Callable[[], Tensor], counts: bool = True) -> Part:
        """Of ranks that hold the same piece, only one ``counts``."""
        span = self.span if counts else range(0)
        empty = torch.empty(0, dtype=dtype, device="cpu")
        return Part(self.shape, dtype, self.order, span.start, span.stop, lambda: read().cpu() if span else empty)


def _shadow(tensor: Tensor) -> Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), device="meta")


def memory_order(shape: torch.Size, strides: tuple[int, ...]) -> tuple[int, ...]:
    if torch.empty_strided(shape, strides, device="meta").is_contiguous():
        return tuple(range(len(shape)))
    return tuple(sorted(range(len(shape)), key=lambda dim: -strides[dim]))


def checksum(tensor: Tensor) -> int:
    """A cheap digest of the values, by which ranks notice that they have written different things. It is never 0."""
    if isinstance(tensor, Stored) or tensor.is_meta or not tensor.numel():
        return 1
    bits = tensor.contiguous().view(-1).view(_INTEGERS[min(tensor.element_size(), 4)])
    rows = len(bits) // _ROW
    sums = bits[: rows * _ROW].view(rows, _ROW).sum(1, dtype=bits.dtype)
    return 1 + zlib.crc32(torch.cat([sums, bits[rows * _ROW :]]).cpu().numpy().tobytes())
