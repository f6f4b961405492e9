"""The update with one of torch's elementwise optimizers, which is given flat pieces of the master shards.

A step in which nothing has changed repeats little work. Each bucket keeps its pieces and their state from the last
step, and all buckets that run in fused kernels share one call of the optimizer.
"""

import contextlib
import functools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ignite_zero._optim import kernels
from ignite_zero._optim.bucket import Bucket, OpenShards
from ignite_zero._optim.clipping import Factor
from ignite_zero._optim.outline import State, has_dimensions
from ignite_zero._optim.work import Work, begin_update, finish_update, in_turn
from ignite_zero._sharding.chunk import Chunk


class _GroupSettings(NamedTuple):
    """All that decides which state a group's parameters have, and where it must lie.

    Args:
        switches: for each number among the settings, such as ``momentum``, whether it is other than 0.
        kernel: the result of ``kernels.kernel_settings``.
    """

    switches: list[bool]
    kernel: dict[str, bool]


class _KeptPieces(NamedTuple):
    """The tensors of a bucket's last update. They serve the next for as long as the first two fields still hold.

    They lie in ``chunk.master.derived``, which is cleared whenever the master or the bucket's state moves.

    Args:
        with_gradient: the members that had a gradient, as a bit mask.
        settings: of each group.
        is_fused: whether all pieces run in fused kernels, which make no temporaries.
        places: each piece, with its place in the shard.
        by_group: the pieces, by the index of their group.
        states: the state of each piece, as views of the bucket's buffer.
    """

    with_gradient: int
    settings: list[_GroupSettings]
    device: torch.device
    is_fused: bool
    places: dict[Tensor, slice]
    by_group: dict[int, list[Tensor]]
    states: dict[Tensor, State]


def update_pieces(optimizer: torch.optim.Optimizer, work: Work, factor: Factor | None) -> None:
    """Called on all ranks at once: take the step. ``factor`` clips the gradients on the way."""
    update = _PieceUpdate(optimizer, factor)
    batches = []
    together = []
    for bucket in begin_update(work):
        if update.may_share_a_call(bucket):
            together.append(bucket)
        else:
            batches.append([bucket])
    if together:
        batches.append(together)
    for batch in in_turn(batches):
        update.run(batch)
    finish_update(work)


class _PieceUpdate:
    """One step."""

    def __init__(self, optimizer: torch.optim.Optimizer, factor: Factor | None) -> None:
        self._optimizer = optimizer
        self._factor = factor
        self._settings = functools.cache(functools.partial(_group_settings, optimizer))  # by device and dtype

    def may_share_a_call(self, bucket: Bucket) -> bool:
        """Return whether the bucket's update allocates nothing, and no gather waits for it."""
        if bucket.chunk.lease is not None:
            return False
        kept = self._kept_pieces(bucket)
        return kept is not None and kept.is_fused

    def run(self, buckets: Sequence[Bucket]) -> None:
        """Update the buckets. Those that have kept their pieces share one call of the optimizer."""
        places: list[tuple[dict[Tensor, slice], Tensor]] = []  # each with the gradient shard that they refer to
        by_group: dict[int, list[Tensor]] = {}
        states: dict[Tensor, State] = {}
        with contextlib.ExitStack() as open_buckets:
            for bucket in buckets:
                shards = OpenShards(bucket, edits_gradients=self._factor is not None)
                master, gradients = open_buckets.enter_context(shards)
                assert gradients is not None
                kept = self._kept_pieces(bucket)  # only now, because opening a mapped master may move it
                if kept is None:
                    self._run_on_new_pieces(bucket, master, gradients)
                    continue
                places.append((kept.places, gradients))
                states |= kept.states
                for index, pieces in kept.by_group.items():
                    by_group.setdefault(index, []).extend(pieces)
            if places:
                self._step(places, by_group, states)

    def _kept_pieces(self, bucket: Bucket) -> _KeptPieces | None:
        """Return the pieces of the bucket's last update, if they can serve this one."""
        chunk = bucket.chunk
        kept = chunk.master.derived.get(bucket)
        if kept is None or kept.with_gradient != chunk.gradients.reduced:
            return None
        return kept if kept.settings == self._settings(kept.device, chunk.master_dtype) else None

    def _run_on_new_pieces(self, bucket: Bucket, master: Tensor, gradients: Tensor) -> None:
        """Cut the open shards into pieces, step those, and keep them for the next step if that is allowed."""
        bucket.forget_views()
        entries = [entry for entry in bucket.with_gradient() if entry.mine]
        chunk = bucket.chunk
        settings = self._settings(master.device, chunk.master_dtype)
        pieces = {entry: master[entry.place] for entry in entries}
        places = {piece: entry.place for entry, piece in pieces.items()}
        by_group: dict[int, list[Tensor]] = {}
        for entry, piece in pieces.items():
            by_group.setdefault(entry.param_group, []).append(piece)
        with bucket.states(entries, bucket.tier, has_dimensions) as by_entry:
            states = {pieces[entry]: state for entry, state in by_entry.items()}
            for index, group_pieces in by_group.items():
                group = self._optimizer.param_groups[index] | settings[index].kernel
                kernels.place_scalars([states[piece] for piece in group_pieces], group, master.device)
            if entries:
                self._step([(places, gradients)], by_group, states)
            by_entry.update({entry: states[piece] for entry, piece in pieces.items()})
            # If the step has made new state, the bucket packs it as this block ends, and forgets these views again.
            if entries and _may_keep_views(chunk):
                is_fused = all(settings[index].kernel.get("fused") for index in by_group)
                chunk.master.derived[bucket] = _KeptPieces(
                    chunk.gradients.reduced, settings, master.device, is_fused, places, by_group, states
                )
            del states  # so that the packing frees the new state

    def _step(
        self,
        places: Sequence[tuple[Mapping[Tensor, slice], Tensor]],
        by_group: Mapping[int, Sequence[Tensor]],
        states: dict[Tensor, State],
    ) -> None:
        """Call the optimizer. The pieces have a ``.grad`` only meanwhile, since a gradient shard may then be freed."""
        _, first_gradients = places[0]
        factor = self._factor.on(first_gradients.device) if self._factor else None
        try:
            for pieces, gradients in places:
                for piece, place in pieces.items():
                    piece.grad = gradients[place]
            kernels.step_tensors(self._optimizer, by_group, states, factor)
        finally:
            for pieces, _ in places:
                for piece in pieces:
                    piece.grad = None


def _group_settings(optimizer: torch.optim.Optimizer, device: torch.device, dtype: torch.dtype) -> list[_GroupSettings]:
    settings = []
    for group in optimizer.param_groups:
        switches = [bool(value) for value in group.values() if isinstance(value, int | float)]
        settings.append(_GroupSettings(switches, kernels.kernel_settings(optimizer, group, device, dtype)))
    return settings


def _may_keep_views(chunk: Chunk) -> bool:
    """Return whether views of the chunk's buffers may be kept between steps.

    Offloaded and spilled buffers move in every step. With one rank the shard is the full buffer too, and a view would
    block its release.
    """
    config = chunk.context.config
    if config.offload_optimizer or config.offload_params or chunk.context.pool.spilled:
        return False
    return chunk.resident or chunk.context.transport.size > 1
