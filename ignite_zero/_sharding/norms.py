"""The norms of whole gradients, from the ranks' pieces."""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor

from ignite_zero import _torch
from ignite_zero._comm.transport import Job, Transport

Norms = dict[int, Tensor]
"""By chunk, the norm of each member's gradient."""

_LONGEST_SUM = 1 << 18  # elements. On the CPU, longer sums in fp32 come out too low.
_ROW = 1 << 12  # elements that are replaced by their norm


def _shortened(flat: Tensor, order: float) -> Tensor:
    """Return a tensor with the same norm as ``flat``, which is short enough for the CPU to sum accurately."""
    while flat.is_cpu and len(flat) > _LONGEST_SUM:
        rows = len(flat) // _ROW
        dtype = None if flat.is_complex() else torch.promote_types(flat.dtype, torch.float32)
        norms = torch.linalg.vector_norm(flat[: rows * _ROW].view(rows, _ROW), order, dim=1, dtype=dtype)
        flat = torch.cat([norms, flat[rows * _ROW :].abs()]) if len(flat) % _ROW else norms
    return flat


def piece_norms(chunks: Sequence[Sequence[Tensor | None]], order: float, like: Tensor) -> Sequence[Tensor]:
    """Return for each chunk the norms of its pieces, with 0 for ``None``. ``like`` has the pieces' dtype and device."""
    dtype = torch.promote_types(like.dtype.to_real(), torch.float32)
    pieces = list(itertools.chain.from_iterable(chunks))
    tensors = [_shortened(piece, order) for piece in pieces if piece is not None]
    norms = _torch.foreach_norm(tensors, order, dtype=None if like.is_complex() else dtype) if tensors else []
    remaining = iter(norms)
    zero = like.new_zeros((), dtype=dtype)
    stacked = torch.stack([zero if piece is None else next(remaining) for piece in pieces])
    return stacked.split(list(map(len, chunks)))


def whole_norms(mine: Norms, order: float, device: torch.device, transport: Transport, job: Job) -> Norms:
    """Return the norms of the whole gradients, from those of this rank's pieces. All ranks call this at once.

    The host does not wait for the device to compute the result.
    """
    own = torch.cat([norms.to(device) for norms in mine.values()])
    rows = own.new_empty(transport.size, len(own))
    transport.gather(own, rows.view(-1), job).wait()
    whole = torch.linalg.vector_norm(rows, order, dim=0)
    member_counts = list(map(len, mine.values()))
    return dict(zip(mine, whole.split(member_counts)))
