"""The update itself, a chunk at a time, so that offloaded state streams through a few buffers."""

import contextlib
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ignite_zero import _torch
from ignite_zero._memory.tiers import DEVICE
from ignite_zero._optim import inner
from ignite_zero._optim.bucket import Bucket, Entry
from ignite_zero._optim.clipping import Factor
from ignite_zero._optim.outline import State, has_dimensions
from ignite_zero._sharding.chunk import Chunk
from ignite_zero._sharding.model import ShardedModel

Work = Mapping[Bucket, Sequence[Entry]]  # the parameters whose weights a call may change


class _Prepared(NamedTuple):
    """The tensors of a bucket's last update, which serve the next for as long as ``key`` stays the same."""

    key: tuple[object, ...]
    pieces: dict[Tensor, slice]
    groups: dict[int, list[Tensor]]
    states: dict[Tensor, State]


def with_gradients(buckets: Sequence[Bucket]) -> Work:
    return {bucket: entries for bucket in buckets if (entries := bucket.with_gradient())}


def trained(buckets: Sequence[Bucket], also: Collection[Entry] = ()) -> Work:
    """Return the parameters that are not frozen. Some optimizers change even those that have no gradient."""
    work = {}
    for bucket in buckets:
        entries = [
            entry
            for entry in bucket.listed()
            if entry.parameter.requires_grad or bucket.has_gradient(entry) or entry in also
        ]
        if entries:
            work[bucket] = entries
    return work


def update(optimizer: torch.optim.Optimizer, work: Work, factor: Factor | None) -> None:
    """Step one of torch's elementwise optimizers. ``factor`` clips the gradients on the way."""
    due = begin(work)
    together = [bucket for bucket in due if _needs_no_buffers(optimizer, bucket)]
    batches = [[bucket] for bucket in due if bucket not in together]
    if together:
        batches.append(together)
    for batch in in_turn(batches):
        _update_pieces(optimizer, batch, factor)
    finish(work)


# Every update takes these three, on all ranks at once, after the last reduce has finished.


def begin(work: Work) -> list[Bucket]:
    """Make the chunks ready to change, and return the buckets in the order to update them."""
    for bucket in work:
        if not bucket.chunk.pins:
            bucket.chunk.release()
        bucket.chunk.thaw()
    # As the gradients arrive, so that the host updates offloaded chunks while the device is still in backward.
    backwards = list(work)[::-1]
    return sorted(backwards, key=lambda bucket: bucket.chunk.persistent)


def in_turn(batches: Sequence[Sequence[Bucket]]) -> Iterator[Sequence[Bucket]]:
    """Yield each batch, with the state of the next on its way. Gather its weights once the caller has updated them."""
    for position, batch in enumerate(batches):
        for coming, *_ in batches[position : position + 2]:
            for buffer in filter(None, (coming.chunk.master, coming.chunk.gradients.shard, coming.buffer)):
                buffer.prefetch(coming.tier)
        yield batch
        for bucket in batch:
            bucket.chunk.refresh()
        batch[0].sharded.pool.moment(f"update {batch[0].chunk.members[0].name}")


def finish(work: Work) -> None:
    """Count the change, so that autograd refuses a backward through an earlier graph, as it does in plain PyTorch."""
    for bucket, entries in work.items():
        bucket.chunk.wait()
        torch.autograd.graph.increment_version([entry.parameter for entry in entries])
        for entry in entries:
            entry.member.edits.seen += 1  # it is no edit of the user's


def _needs_no_buffers(optimizer: torch.optim.Optimizer, bucket: Bucket) -> bool:
    """Return whether a bucket may share a call with others: its update allocates nothing, and no transfer follows."""
    chunk = bucket.chunk
    prepared = chunk.master.derived.get(bucket)
    if prepared is None or chunk.lease is not None or prepared.key != _key(optimizer, bucket):
        return False
    return inner.is_fused(optimizer, prepared.groups)


def _key(optimizer: torch.optim.Optimizer, bucket: Bucket) -> tuple[object, ...]:
    return bucket.chunk.gradients.reduced, bucket.buffer, inner.switches(optimizer)


def _update_pieces(optimizer: torch.optim.Optimizer, buckets: Sequence[Bucket], clipping: Factor | None) -> None:
    """Several buckets come together only if all are prepared."""
    groups: dict[int, list[Tensor]] = {}
    states: dict[Tensor, State] = {}
    with contextlib.ExitStack() as stack:
        for bucket in buckets:
            chunk = bucket.chunk
            tier = bucket.tier
            key = _key(optimizer, bucket)
            master, gradient = stack.enter_context(bucket.pieces(edits_gradients=bool(clipping)))
            assert gradient is not None
            factor = clipping.on(gradient.device) if clipping else None
            prepared = chunk.master.derived.get(bucket)
            if prepared and prepared.key == key:
                stack.enter_context(_with_gradients(prepared.pieces, gradient))
                states |= prepared.states
                for group, pieces in prepared.groups.items():
                    groups.setdefault(group, []).extend(pieces)
                continue
            bucket.forget_views()
            entries = [entry for entry in bucket.with_gradient() if entry.mine]
            slices = [slice(entry.member.low, entry.member.high) for entry in entries]
            places = {master[place]: place for place in slices}
            with bucket.states(entries, tier, has_dimensions) as theirs, _with_gradients(places, gradient):
                prepared = _Prepared(key, places, {}, dict(zip(places, theirs.values())))
                for entry, piece in zip(entries, places):
                    prepared.groups.setdefault(entry.param_group, []).append(piece)
                if entries:
                    inner.run(optimizer, prepared.groups, prepared.states, factor)
                theirs.update(zip(entries, map(prepared.states.get, places)))
                if places and _never_moves(chunk):
                    chunk.master.derived[bucket] = prepared
                del prepared
        if groups:
            inner.run(optimizer, groups, states, factor)


@contextlib.contextmanager
def _with_gradients(pieces: Mapping[Tensor, slice], gradient: Tensor) -> Iterator[None]:
    """Only for the length of an update, because the gradient's memory may be freed after it."""
    for piece, place in pieces.items():
        piece.grad = gradient[place]
    try:
        yield
    finally:
        for piece in pieces:
            piece.grad = None


def _never_moves(chunk: Chunk) -> bool:
    """Return whether views of the chunk's buffers may be kept between steps.

    On a lone rank the shard is the full buffer too, and a view of it would count as a weight in use.
    """
    offloaded = chunk.context.config.offload_optimizer or chunk.context.config.offload_params
    return not (offloaded or chunk.context.pool.spilled) and (chunk.resident or chunk.context.transport.size > 1)


def move_state_to_device(sharded: ShardedModel, buckets: Sequence[Bucket]) -> None:
    """Under ``"auto"``, move whole buckets onto the device while it has room to spare all through a step."""
    if sharded.config.offload_optimizer != "auto" and not sharded.pool.spilled:
        return
    spare = sharded.pool.spare()
    for bucket in buckets:
        away = [buffer for buffer in bucket.buffers() if buffer.flexible and buffer.home != DEVICE]
        # The weights are counted already.
        needed = sum(buffer.nbytes for buffer in away if buffer is not bucket.chunk.weights)
        if bucket.sharded is sharded and bucket.chunk.gradients.shard and away and needed <= spare:
            spare -= needed
            with _torch.internal_ops():
                for buffer in away:
                    buffer.set_home(DEVICE)
