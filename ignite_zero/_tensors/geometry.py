"""Where a view lies in a weight, apart from the memory that the weight has at the moment."""

from collections.abc import Sequence

import torch
from torch import Tensor

Geometry = tuple[Sequence[int], Sequence[int], int | torch.SymInt]  # a view's shape, strides and offset


def geometry_of(tensor: Tensor) -> Geometry:
    return tensor.shape, tensor.stride(), tensor.storage_offset()


def view_in(flat: Tensor, geometry: Geometry, dtype: torch.dtype, start: int = 0) -> Tensor:
    """Return the view with ``geometry`` and ``dtype`` of the values that ``flat`` has from index ``start`` on."""
    if flat.dtype != dtype:
        flat = flat[start:].view(dtype)
        start = 0
    shape, strides, offset = geometry
    return flat.as_strided(shape, strides, flat.storage_offset() + start + offset)
