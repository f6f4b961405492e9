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
            column = norms[bucket.sharded].get(bucket.chunk.index)  # with the norm of each member's gradient
            if column is None:
                continue
            if bucket.members.bit_count() == len(column):
                columns.append(column)
            else:  # some members are frozen, or belong to another optimizer
                columns += [column[entry.index, None] for entry in bucket.listed()]
        return torch.linalg.vector_norm(torch.cat(columns), order)


class Factor:
    """What clipping multiplies the gradients by, on whichever device they are."""

    def __init__(self, value: Tensor) -> None:
        self._value = value
        self._copies = {value.device: value}

    def on(self, device: torch.device) -> Tensor:
        """Return the factor on ``device``. It is copied there only once."""
        if device not in self._copies:
            self._copies[device] = self._value.to(device)
        return self._copies[device]

    def apply(self, buckets: Sequence[Bucket]) -> None:
        """Multiply the buckets' gradients by the factor."""
        _edit_pieces(buckets, lambda piece: piece.mul_(self.on(piece.device)))


def begin(buckets: Sequence[Bucket], norm: Tensor, max_norm: float) -> Factor | None:
    """Return the clipping factor, or ``None`` if it is known to be 1.

    The gradients are marked as edited here, and the caller multiplies them.
    """
    factor = (max_norm / (norm + 1e-6)).clamp(max=1.0)
    if factor.is_cpu and factor.item() == 1:
        return None
    _count_edit(buckets, hash(max_norm))
    # Reading the factor waits for the device. An update on the host waits anyway, so there the read may save a pass
    # over the gradients. Ranks may differ in what they offload, which is why the edit is counted either way.
    shards = [bucket.chunk.gradients.shard for bucket in buckets]
    is_offloaded = any(shard is not None and shard.home != DEVICE for shard in shards)
    if is_offloaded and not factor.is_meta and factor.item() == 1:
        return None
    return Factor(factor)


def clip(buckets: Sequence[Bucket], norm: Tensor, max_norm: float) -> None:
    """Scale the gradients, whose norm is ``norm``, so that their norm is at most ``max_norm``."""
    with _torch.internal_ops():
        factor = begin(buckets, norm, max_norm)
        if factor:
            factor.apply(buckets)


def edit_gradients(buckets: Sequence[Bucket], edit_digest: int, edit: Callable[[Tensor], object]) -> None:
    """Apply ``edit`` to this rank's piece of each gradient. The ranks compare ``edit_digest`` at their next step."""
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
