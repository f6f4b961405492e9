"""The global norm of one optimizer's gradients, and edits to all of them."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ignite_zero import _torch
from ignite_zero._chunks.owner import Owner
from ignite_zero._memory.tiers import DEVICE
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
        if factor.is_cpu and factor.item() == 1:
            return
        stores = filter(None, (bucket.chunk.gradients.store for bucket in buckets))
        # A pass over the gradients is saved where looking costs no wait of its own, which need not be on all ranks.
        needless = any(store.home != DEVICE for store in stores) and not factor.is_meta and factor.item() == 1

        def scale(piece: Tensor) -> None:
            if piece.device not in factors:
                factors[piece.device] = factor.to(piece.device)
            piece.mul_(factors[piece.device])

        edit_gradients(buckets, hash(max_norm), None if needless else scale)


def edit_gradients(buckets: Sequence[Bucket], mark: int, edit: Callable[[Tensor], object] | None) -> None:
    """Without ``edit`` it is only counted, so that this rank agrees with those that carry it out."""
    for owner in dict.fromkeys(bucket.chunk.owner for bucket in buckets):
        owner.reducer.settle(owner)
        owner.reducer.changed()
    for bucket in buckets:
        gradients = bucket.chunk.gradients
        if edit:
            with gradients.pieces(bucket.members, write=True) as pieces:
                for piece in pieces.values():
                    edit(piece)
        if gradients.reduced & bucket.members:
            gradients.note_edit(-1, mark)
