"""A rank holds a flat range of a tensor, and ``torch.distributed.checkpoint`` stores boxes. This converts."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ignite_zero._memory.tiers import host_tensor
from ignite_zero._sharding.lazy import FileTensor, LocalShard


class Box(NamedTuple):
    offsets: tuple[int, ...]
    sizes: tuple[int, ...]


def _boxes(shape: Sequence[int], start: int, stop: int) -> Iterator[Box]:
    """The range in order: the end of one row, whole rows, and the beginning of another."""
    if start >= stop:
        return
    if not shape:
        yield Box((), ())
        return
    row = math.prod(shape[1:])
    first_whole = -(-start // row)
    last_whole = stop // row
    head_stop = min(stop, first_whole * row)
    yield from _within_row(shape, start // row, start, head_stop)
    if first_whole < last_whole:
        yield Box((first_whole, *[0] * len(shape[1:])), (last_whole - first_whole, *shape[1:]))
    yield from _within_row(shape, last_whole, max(head_stop, last_whole * row), stop)


def _within_row(shape: Sequence[int], index: int, start: int, stop: int) -> Iterator[Box]:
    base = index * math.prod(shape[1:])
    for box in _boxes(shape[1:], start - base, stop - base):
        yield Box((index, *box.offsets), (1, *box.sizes))


def _ranges(shape: Sequence[int], start: int, stop: int, most: int) -> Iterator[tuple[int, int]]:
    """The range in steps of at most ``most`` elements, which end with a row where one fits."""
    row = next(size for index in range(len(shape) + 1) if (size := math.prod(shape[index:])) <= most)
    step = most // row * row
    return ((max(start, low), min(stop, low + step)) for low in range(start // step * step, stop, step))


def cut(shard: LocalShard, most_bytes: int | None = None) -> Iterator[tuple[Box, Tensor]]:
    """The shard as boxes, with their values. Nothing is copied."""
    if shard.start >= shard.stop:
        return
    flat = shard.read().detach().contiguous()
    position = 0
    back = [shard.order.index(dimension) for dimension in range(len(shard.shape))]
    shape = [shard.shape[dimension] for dimension in shard.order]
    most = most_bytes // shard.dtype.itemsize if most_bytes else math.prod(shape)
    steps = _ranges(shape, shard.start, shard.stop, most)
    for box in (box for start, stop in steps for box in _boxes(shape, start, stop)):
        count = math.prod(box.sizes)
        values = own_storage(flat[position : position + count]).view(box.sizes).permute(back)
        yield Box(tuple(box.offsets[dimension] for dimension in back), tuple(values.shape)), values
        position += count


def own_storage(view: Tensor) -> Tensor:
    """The same memory as a storage of its own, since ``torch.save`` writes all of a view's storage."""
    start = int(view.storage_offset()) * view.itemsize
    storage = view.untyped_storage()[start : start + view.nbytes]
    return torch.empty(0, dtype=view.dtype, device="cpu").set_(storage, 0, view.shape, (1,))


def touches(box: Box, shape: Sequence[int], elements: range) -> bool:
    """Return whether any of these flattened elements lies between the box's first element and its last."""
    first = last = 0
    for offset, size, length in zip(box.offsets, box.sizes, shape):
        first = first * length + offset
        last = last * length + offset + size - 1
    return all(box.sizes) and max(first, elements.start) < min(last + 1, elements.stop)


def join(shape: tuple[int, ...], dtype: torch.dtype, boxes: list[tuple[Box, Callable[[], Tensor]]]) -> FileTensor:
    """One tensor from boxes, each of which is opened only when a read touches it."""
    row = math.prod(shape[1:])

    def read(start: int, stop: int) -> Tensor:
        if start >= stop:
            return torch.empty(0, dtype=dtype, device="cpu")
        if not shape:
            return _flat(boxes[0][1](), 0, 1)
        rows = range(start // row, -(-stop // row))
        touched = [(box, opened) for box, opened in boxes if touches(box, shape, range(start, stop))]
        if len(touched) == 1 and touched[0][0].sizes[1:] == shape[1:]:
            box, opened = touched[0]
            origin = box.offsets[0] * row
            return _flat(opened(), start - origin, stop - origin)
        slab = host_tensor(len(rows) * row, dtype).view(len(rows), *shape[1:])
        for box, opened in touched:
            top = box.offsets[0]
            width = math.prod(box.sizes[1:])
            first = max(rows.start, top)
            last = min(rows.stop, top + box.sizes[0])
            values = _flat(opened(), (first - top) * width, (last - top) * width)
            down = slice(first - rows.start, last - rows.start)
            across = [slice(offset, offset + size) for offset, size in zip(box.offsets[1:], box.sizes[1:])]
            slab[(down, *across)] = values.view(last - first, *box.sizes[1:])
        return slab.view(-1)[start - rows.start * row : stop - rows.start * row]

    return FileTensor(shape, dtype, read)


def _flat(tensor: Tensor, start: int, stop: int) -> Tensor:
    return tensor.read(start, stop) if isinstance(tensor, FileTensor) else tensor.contiguous().view(-1)[start:stop]
