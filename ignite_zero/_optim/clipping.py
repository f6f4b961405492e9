"""The global norm of one optimizer's gradients, and edits to all of them."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ignite_zero import _torch
from ignite_zero._chunks.owner import Owner
from ignite_zero._optim.bucket import Bucket


def total_norm(owners: Sequence[Owner], buckets: Sequence[Bucket], order: float) -> Tensor:
    """The same on all ranks, to the bit. It is on the device, and nothing waits for it."""
    with _torch.plumbing():
        norms = {owner: owner.reducer.norms(owner, order) for owner in owners}
        columns = [torch.zeros(1, device=owners[0].device)]
        for bucket in buckets:
            column = norms[bucket.chunk.owner].get(bucket.chunk.index)
            if column is not None:
                entire = len(bucket.entries) == len(column)
                columns += [column] if entire else [column[entry.index, None] for entry in bucket.entries]
        return torch.linalg.vector_norm(torch.cat(columns), order)


def clip(buckets: Sequence[Bucket], norm: Tensor, max_norm: float) -> None:
    with _torch.plumbing():
        factor = (max_norm / (norm + 1e-6)).clamp(max=1.0)
        factors = {factor.device: factor}
        offloaded = any(bucket.chunk.owner.config.offload_optimizer for bucket in buckets)
        if (factor.is_cpu or offloaded) and not factor.is_meta and factor.item() == 1:
            return  # a pass over the gradients is saved, where looking costs no wait of its own

        def scale(piece: Tensor) -> None:
            if piece.device not in factors:
                factors[piece.device] = factor.to(piece.device)
            piece.mul_(factors[piece.device])

        edit_gradients(buckets, hash(max_norm), scale)


def edit_gradients(buckets: Sequence[Bucket], mark: int, edit: Callable[[Tensor], object]) -> None:
    for owner in dict.fromkeys(bucket.chunk.owner for bucket in buckets):
        owner.reducer.settle(owner)
        owner.reducer.changed()
    for bucket in buckets:
        gradients = bucket.chunk.gradients
        with gradients.pieces(bucket.members, write=True) as pieces:
            for piece in pieces.values():
                edit(piece)
        if gradients.reduced & bucket.members:
            gradients.note_edit(-1, mark)
