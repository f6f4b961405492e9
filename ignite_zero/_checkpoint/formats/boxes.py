"""Converting between a flat range of a tensor, which a rank holds, and *boxes*, which a sharded checkpoint stores.

A box is a rectangular block. Elements 2 to 9 of a 3 x 4 matrix make three: the end of row 0, row 1, the start of row 2.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ignite_zero._memory.tiers import host_tensor
from ignite_zero._sharding.lazy import FileTensor, LocalShard


class Box(NamedTuple):
    """Where a block starts in each dimension of a tensor, and how far it reaches."""

    offsets: tuple[int, ...]
    sizes: tuple[int, ...]


def _boxes(shape: Sequence[int], start: int, stop: int) -> Iterator[Box]:
    """Yield the boxes of a flat range in order: the end of one row, whole rows, and the beginning of another."""
    if start >= stop:
        return
    if not shape:
        yield Box((), ())
        return
    row_numel = math.prod(shape[1:])
    whole_rows = range(-(-start // row_numel), stop // row_numel)
    head_stop = min(stop, whole_rows.start * row_numel)
    tail_start = max(head_stop, whole_rows.stop * row_numel)
    yield from _boxes_in_row(shape, start // row_numel, start, head_stop)
    if whole_rows:
        zeros = [0] * len(shape[1:])
        yield Box((whole_rows.start, *zeros), (len(whole_rows), *shape[1:]))
    yield from _boxes_in_row(shape, whole_rows.stop, tail_start, stop)


def _boxes_in_row(shape: Sequence[int], row: int, start: int, stop: int) -> Iterator[Box]:
    row_start = row * math.prod(shape[1:])
    for box in _boxes(shape[1:], start - row_start, stop - row_start):
        yield Box((row, *box.offsets), (1, *box.sizes))


def _bounded_boxes(shape: Sequence[int], start: int, stop: int, most_numel: int) -> Iterator[Box]:
    """Yield the boxes of a flat range, none of which has more than ``most_numel`` elements."""
    # The cuts fall at the ends of the largest slices that fit: whole rows if possible, and at worst single elements.
    slice_numels = [math.prod(shape[dimension:]) for dimension in range(len(shape) + 1)]
    slice_numel = next(numel for numel in slice_numels if numel <= most_numel)
    step = most_numel - most_numel % slice_numel
    for step_start in range(start - start % step, stop, step):
        yield from _boxes(shape, max(start, step_start), min(stop, step_start + step))


def cut(shard: LocalShard, most_bytes: int | None = None) -> Iterator[tuple[Box, Tensor]]:
    """Yield a shard's boxes, each with its values. Nothing is copied."""
    if shard.start >= shard.stop:
        return
    flat = shard.read().detach().contiguous()
    # A shard is a range in memory order, which for a channels_last weight is not the order of the dimensions.
    shape_in_memory = [shard.shape[dimension] for dimension in shard.order]
    inverse_order = [shard.order.index(dimension) for dimension in range(len(shard.shape))]
    most_numel = most_bytes // shard.dtype.itemsize if most_bytes else math.prod(shard.shape)
    position = 0
    for box in _bounded_boxes(shape_in_memory, shard.start, shard.stop, most_numel):
        numel = math.prod(box.sizes)
        values = own_storage(flat[position : position + numel]).view(box.sizes).permute(inverse_order)
        offsets = tuple(box.offsets[dimension] for dimension in inverse_order)
        yield Box(offsets, tuple(values.shape)), values
        position += numel


def own_storage(view: Tensor) -> Tensor:
    """Return a flat view's memory as a storage of its own, since ``torch.save`` writes all of a view's storage."""
    start = int(view.storage_offset()) * view.itemsize
    storage = view.untyped_storage()[start : start + view.nbytes]
    return torch.empty(0, dtype=view.dtype, device="cpu").set_(storage, 0, view.shape, (1,))


def touches(box: Box, shape: Sequence[int], elements: range) -> bool:
    """Return whether any of these flattened elements lies between the box's first element and its last."""
    first = 0
    last = 0
    for offset, size, length in zip(box.offsets, box.sizes, shape):
        first = first * length + offset
        last = last * length + offset + size - 1
    return all(box.sizes) and max(first, elements.start) < min(last + 1, elements.stop)


def join(shape: tuple[int, ...], dtype: torch.dtype, boxes: Sequence[tuple[Box, Callable[[], Tensor]]]) -> FileTensor:
    """Return one tensor made of boxes. Each comes with a function that opens it, called when a read touches it."""
    row_numel = math.prod(shape[1:])

    def read(start: int, stop: int) -> Tensor:
        if start >= stop:
            return torch.empty(0, dtype=dtype, device="cpu")
        if not shape:
            _, open_box = boxes[0]
            return _read_flat(open_box(), 0, 1)
        touched = [(box, open_box) for box, open_box in boxes if touches(box, shape, range(start, stop))]
        if len(touched) == 1:
            box, open_box = touched[0]
            if box.sizes[1:] == shape[1:]:  # A box of whole rows is a flat range itself.
                box_start = box.offsets[0] * row_numel
                return _read_flat(open_box(), start - box_start, stop - box_start)

        # Put together all rows that the range reaches into, and cut the range out of them.
        rows = range(start // row_numel, -(-stop // row_numel))
        assembled = host_tensor(len(rows) * row_numel, dtype).view(len(rows), *shape[1:])
        for box, open_box in touched:
            _copy_rows(box, open_box(), rows, assembled)
        assembled_start = rows.start * row_numel
        return assembled.view(-1)[start - assembled_start : stop - assembled_start]

    return FileTensor(shape, dtype, read)


def _copy_rows(box: Box, values: Tensor, rows: range, target: Tensor) -> None:
    """Copy what a box has of ``rows`` into ``target``, which holds just those rows of the whole tensor."""
    box_first_row = box.offsets[0]
    box_row_numel = math.prod(box.sizes[1:])
    first_row = max(rows.start, box_first_row)
    stop_row = min(rows.stop, box_first_row + box.sizes[0])
    flat = _read_flat(values, (first_row - box_first_row) * box_row_numel, (stop_row - box_first_row) * box_row_numel)
    row_slice = slice(first_row - rows.start, stop_row - rows.start)
    other_slices = [slice(offset, offset + size) for offset, size in zip(box.offsets[1:], box.sizes[1:])]
    target[(row_slice, *other_slices)] = flat.view(stop_row - first_row, *box.sizes[1:])


def _read_flat(tensor: Tensor, start: int, stop: int) -> Tensor:
    if isinstance(tensor, FileTensor):
        return tensor.read(start, stop)
    return tensor.contiguous().view(-1)[start:stop]
