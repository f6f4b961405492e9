"""The global norm of one optimizer's gradients, and edits to all of them."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ignite_zero import _torch
from ignite_zero._memory.tiers import DEVICE
from ignite_zero._optim.bucket import Bucket
from ignite_zero._sharding.model import ShardedModel


def total_norm(sharded_models: Sequence[ShardedModel], buckets: Sequence[Bucket], order: float) -> Tensor:
    """Return the norm, the same on all ranks to the bit. It stays on the device, so the host does not wait."""
    with _torch.internal_ops():
        norms = {sharded: sharded.schedule.gradient_norms(order) for sharded in sharded_models}
        columns = [torch.zeros(1, device=sharded_models[0].device)]
        for bucket in buckets:
            column = norms[bucket.sharded].get(bucket.chunk.index)
            if column is not None:
                entire = bucket.members.bit_count() == len(column)
                columns += [column] if entire else [column[entry.index, None] for entry in bucket.listed()]
        return torch.linalg.vector_norm(torch.cat(columns), order)


class Factor:
    """What clipping multiplies the gradients by, on whichever device they are."""

    def __init__(self, value: Tensor) -> None:
        self._value = value
        self._copies = {value.device: value}

    def on(self, device: torch.device) -> Tensor:
        if device not in self._copies:
            self._copies[device] = self._value.to(device)
        return self._copies[device]

    def apply(self, buckets: Sequence[Bucket]) -> None:
        _edit_pieces(buckets, lambda piece: piece.mul_(self.on(piece.device)))


def begin(buckets: Sequence[Bucket], norm: Tensor, max_norm: float) -> Factor | None:
    """Return the factor that the caller must multiply the gradients by, or ``None`` for 1. They count as edited."""
    factor = (max_norm / (norm + 1e-6)).clamp(max=1.0)
    if factor.is_cpu and factor.item() == 1:
        return None
    _count_edit(buckets, hash(max_norm))
    # A pass over the gradients is saved where looking costs no wait of its own, which need not be on all ranks.
    shards = filter(None, (bucket.chunk.gradients.shard for bucket in buckets))
    needless = any(shard.home != DEVICE for shard in shards) and not factor.is_meta and factor.item() == 1
    return None if needless else Factor(factor)


def clip(buckets: Sequence[Bucket], norm: Tensor, max_norm: float) -> None:
    with _torch.internal_ops():
        if factor := begin(buckets, norm, max_norm):
            factor.apply(buckets)


def edit_gradients(buckets: Sequence[Bucket], edit_digest: int, edit: Callable[[Tensor], object]) -> None:
    _count_edit(buckets, edit_digest)
    _edit_pieces(buckets, edit)


def _count_edit(buckets: Sequence[Bucket], edit_digest: int) -> None:
    """Have all gradients in the shards, and note that they are about to change."""
    for sharded in dict.fromkeys(bucket.sharded for bucket in buckets):
        sharded.schedule.sync_gradients()
        sharded.schedule.reducer.before_change()
    for bucket in buckets:
        if bucket.chunk.gradients.reduced & bucket.members:
            bucket.chunk.gradients.note_edit(-1, edit_digest)


def _edit_pieces(buckets: Sequence[Bucket], edit: Callable[[Tensor], object]) -> None:
    for bucket in buckets:
        with bucket.chunk.gradients.pieces(bucket.members, write=True) as pieces:
            for piece in pieces.values():
                edit(piece)
