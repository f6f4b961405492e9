"""The norms of whole gradients, from the ranks' pieces."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ignite_zero import _torch
from ignite_zero._sharding.chunk import Chunk
from ignite_zero._sharding.context import ChunkContext

Norms = dict[int, Tensor]
"""By chunk, the norm of each member's gradient."""


def gradient_norms(context: ChunkContext, chunks: Sequence[Chunk], order: float) -> Norms:
    """Called on all ranks at once. The result is on the device, and nothing waits for it."""
    chunks = [chunk for chunk in chunks if chunk.gradients.reduced]
    if not chunks:
        return {}
    wide = any(chunk.gradients.dtype in (torch.float64, torch.complex128) for chunk in chunks)
    dtype, columns = torch.float64 if wide else torch.float32, []
    for chunk in reversed(chunks):  # as they arrive on the host, if they are offloaded
        with chunk.gradients.pieces(-1) as pieces:
            columns.append(_norms(pieces, len(chunk.members), order, dtype, context.device))
    mine = torch.cat([column.to(context.device) for column in reversed(columns)])
    rows = mine.new_empty(context.transport.size, len(mine))
    context.transport.gather(mine, rows.view(-1), chunks[0].job("norm")).wait()
    norms = torch.linalg.vector_norm(rows, order, dim=0).split([len(chunk.members) for chunk in chunks])
    return {chunk.index: column for chunk, column in zip(chunks, norms)}


def _norms(pieces: dict[int, Tensor], count: int, order: float, dtype: torch.dtype, device: torch.device) -> Tensor:
    if not pieces:
        return torch.zeros(count, dtype=dtype, device=device)
    tensors = list(pieces.values())
    found = dict(zip(pieces, _torch.foreach_norm(tensors, order, dtype=None if tensors[0].is_complex() else dtype)))
    zero = torch.zeros((), dtype=dtype, device=tensors[0].device)
    return torch.stack([found.get(index, zero) for index in range(count)]).to(dtype)
