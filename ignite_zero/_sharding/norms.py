"""The norms of whole gradients, from the ranks' pieces."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ignite_zero import _torch
from ignite_zero._comm.transport import Job, Transport

Norms = dict[int, Tensor]
"""By chunk, the norm of each member's gradient."""

_LONGEST_SUM, _ROW = 1 << 18, 1 << 12  # elements


def _shortened(flat: Tensor, order: float) -> Tensor:
    """A tensor with the same norm that is short enough for the CPU, whose long sums in fp32 come out too low."""
    while flat.is_cpu and len(flat) > _LONGEST_SUM:
        rows = len(flat) // _ROW
        dtype = None if flat.is_complex() else torch.promote_types(flat.dtype, torch.float32)
        norms = torch.linalg.vector_norm(flat[: rows * _ROW].view(rows, _ROW), order, dim=1, dtype=dtype)
        flat = torch.cat([norms, flat[rows * _ROW :].abs()]) if len(flat) % _ROW else norms
    return flat


def piece_norms(chunks: Sequence[Sequence[Tensor | None]], order: float, like: Tensor) -> Sequence[Tensor]:
    """For each chunk, the norms of its pieces, with 0 for those that are missing. They have one dtype and device."""
    dtype, pieces = torch.promote_types(like.dtype.to_real(), torch.float32), [each for row in chunks for each in row]
    tensors = [_shortened(piece, order) for piece in pieces if piece is not None]
    found = iter(_torch.foreach_norm(tensors, order, dtype=None if like.is_complex() else dtype) if tensors else ())
    zero = like.new_zeros((), dtype=dtype)
    return torch.stack([zero if piece is None else next(found) for piece in pieces]).split(list(map(len, chunks)))


def whole_norms(mine: Norms, order: float, device: torch.device, transport: Transport, job: Job) -> Norms:
    """Called on all ranks at once, with the norms of their pieces. Nothing waits for the result on the device."""
    own = torch.cat([column.to(device) for column in mine.values()])
    rows = own.new_empty(transport.size, len(own))
    transport.gather(own, rows.view(-1), job).wait()
    return dict(zip(mine, torch.linalg.vector_norm(rows, order, dim=0).split(list(map(len, mine.values())))))
