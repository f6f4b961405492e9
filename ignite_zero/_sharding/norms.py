"""The norms of whole gradients, from the ranks' pieces."""

from __future__ import annotations

from collections.abc import Mapping

import torch
from torch import Tensor

from ignite_zero import _torch
from ignite_zero._comm.transport import Job, Transport

Norms = dict[int, Tensor]
"""By chunk, the norm of each member's gradient."""

_LONGEST_SUM, _ROW = 1 << 18, 1 << 12  # elements


def shortened(flat: Tensor, order: float) -> Tensor:
    """A tensor with the same norm that is short enough to be summed in fp32. The CPU's long sums come out too low."""
    while len(flat) > _LONGEST_SUM:
        rows = len(flat) // _ROW
        dtype = None if flat.is_complex() else torch.promote_types(flat.dtype, torch.float32)
        norms = torch.linalg.vector_norm(flat[: rows * _ROW].view(rows, _ROW), order, dim=1, dtype=dtype)
        flat = torch.cat([norms, flat[rows * _ROW :].abs()]) if len(flat) % _ROW else norms
    return flat


def piece_norms(pieces: Mapping[int, Tensor], count: int, order: float, like: Tensor) -> Tensor:
    """The norms of ``count`` pieces, with 0 for those that are missing. ``like`` has their dtype and device."""
    dtype = torch.promote_types(like.dtype.to_real(), torch.float32)
    if not pieces:
        return like.new_zeros(count, dtype=dtype)
    tensors = [shortened(piece, order) for piece in pieces.values()]
    found = dict(zip(pieces, _torch.foreach_norm(tensors, order, dtype=None if like.is_complex() else dtype)))
    zero = like.new_zeros((), dtype=dtype)
    return torch.stack([found.get(index, zero) for index in range(count)])


def whole_norms(mine: Norms, order: float, device: torch.device, transport: Transport, job: Job) -> Norms:
    """Called on all ranks at once, with the norms of their pieces. Nothing waits for the result on the device."""
    own = torch.cat([column.to(device) for column in mine.values()])
    rows = own.new_empty(transport.size, len(own))
    transport.gather(own, rows.view(-1), job).wait()
    return dict(zip(mine, torch.linalg.vector_norm(rows, order, dim=0).split(list(map(len, mine.values())))))
