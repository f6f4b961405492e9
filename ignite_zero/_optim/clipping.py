"""The global norm of one optimizer's gradients, and edits to all of them."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ignite_zero import _torch
from ignite_zero._memory.tiers import DEVICE
from ignite_zero._optim.bucket import Bucket
from ignite_zero._sharding.model import ShardedModel


def total_norm(sharded_models: Sequence[ShardedModel], buckets: Sequence[Bucket], order: float) -> Tensor:
    """The same on all ranks, to the bit. It is on the device, and nothing waits for it."""
    with _torch.internal_ops():
        norms = {sharded: sharded.schedule.gradient_norms(order) for sharded in sharded_models}
        columns = [torch.zeros(1, device=sharded_models[0].device)]
        for bucket in buckets:
            column = norms[bucket.sharded].get(bucket.chunk.index)
            if column is not None:
                entire = len(bucket.entries) == len(column)
                columns += [column] if entire else [column[entry.index, None] for entry in bucket.entries]
        return torch.linalg.vector_norm(torch.cat(columns), order)


def clip(buckets: Sequence[Bucket], norm: Tensor, max_norm: float) -> None:
    with _torch.internal_ops():
        factor = (max_norm / (norm + 1e-6)).clamp(max=1.0)
        factors = {factor.device: factor}
        if factor.is_cpu and factor.item() == 1:
            return
        shards = filter(None, (bucket.chunk.gradients.shard for bucket in buckets))
        # A pass over the gradients is saved where looking costs no wait of its own, which need not be on all ranks.
        needless = any(shard.home != DEVICE for shard in shards) and not factor.is_meta and factor.item() == 1

        def scale(piece: Tensor) -> None:
            if piece.device not in factors:
                factors[piece.device] = factor.to(piece.device)
            piece.mul_(factors[piece.device])

        edit_gradients(buckets, hash(max_norm), None if needless else scale)


def edit_gradients(buckets: Sequence[Bucket], edit_digest: int, edit: Callable[[Tensor], object] | None) -> None:
    """Without ``edit`` it is only counted, so that this rank agrees with those that carry it out."""
    for sharded in dict.fromkeys(bucket.sharded for bucket in buckets):
        sharded.schedule.sync_gradients()
        sharded.schedule.reducer.before_change()
    for bucket in buckets:
        gradients = bucket.chunk.gradients
        if edit:
            with gradients.pieces(bucket.members, write=True) as pieces:
                for piece in pieces.values():
                    edit(piece)
        if gradients.reduced & bucket.members:
            gradients.note_edit(-1, edit_digest)
