"""The update itself, a chunk at a time, so that offloaded state streams through a few buffers."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ignite_zero import _torch
from ignite_zero._comm.contribution import Contribution
from ignite_zero._memory.pool import Lease
from ignite_zero._memory.tiered import TieredBuffer
from ignite_zero._memory.tiers import DEVICE
from ignite_zero._optim import inner
from ignite_zero._optim.bucket import Bucket, Entry
from ignite_zero._optim.clipping import Factor
from ignite_zero._optim.inner import Kind
from ignite_zero._sharding.chunk import Chunk
from ignite_zero._sharding.model import ShardedModel

_Arguments = tuple[dict[int, list[Tensor]], dict[Tensor, inner.State]]  # of ``inner.run``


class _Prepared(NamedTuple):
    """The tensors of a bucket's last update, which serve the next for as long as ``key`` stays the same."""

    key: tuple[object, ...]
    pieces: dict[Tensor, slice]
    groups: dict[int, list[Tensor]]
    states: dict[Tensor, inner.State]


def update(optimizer: torch.optim.Optimizer, kind: Kind, buckets: Sequence[Bucket], factor: Factor | None) -> None:
    """Called on all ranks at once, after the last reduce has finished. ``factor`` clips the gradients on the way."""
    due = [bucket for bucket in buckets if bucket.chunk.gradients.reduced & bucket.members]
    for bucket in due:
        if not bucket.chunk.pins:
            bucket.chunk.release()
        bucket.chunk.thaw()
    if factor and kind is not Kind.ELEMENTWISE:
        factor.apply(due)
    if kind is Kind.COUPLED and due:
        _update_whole(optimizer, due)
    # As the gradients arrive, so that the host updates offloaded chunks while the device is still in backward.
    due.reverse()
    due.sort(key=lambda bucket: bucket.chunk.persistent)
    together = [bucket for bucket in due if kind is Kind.ELEMENTWISE and _needs_no_buffers(optimizer, bucket)]
    batches = [[bucket] for bucket in due if bucket not in together] + [together] * bool(together)
    for position, batch in enumerate(batches):
        for coming, *_ in batches[position : position + 2]:
            for buffer in filter(None, (coming.chunk.master, coming.chunk.gradients.shard, coming.buffer)):
                buffer.prefetch(coming.tier)
        if kind is Kind.ELEMENTWISE:
            _update_pieces(optimizer, batch, factor)
        elif kind is Kind.PER_TENSOR:
            _update_whole(optimizer, batch)
        for bucket in batch:
            bucket.chunk.refresh()
        batch[0].sharded.pool.moment(f"update {batch[0].chunk.members[0].name}")
    for bucket in due:
        bucket.chunk.wait()
        _count_change(bucket)


def _needs_no_buffers(optimizer: torch.optim.Optimizer, bucket: Bucket) -> bool:
    """Whether a bucket may share one call with others: its update allocates nothing, and no transfer follows it."""
    chunk, prepared = bucket.chunk, bucket.chunk.master.derived.get(bucket)
    if prepared is None or chunk.lease is not None or prepared.key != _key(optimizer, bucket):
        return False
    return inner.is_fused(optimizer, prepared.groups)


def _key(optimizer: torch.optim.Optimizer, bucket: Bucket) -> tuple[object, ...]:
    return bucket.chunk.gradients.reduced, bucket.buffer, inner.switches(optimizer)


def _with_gradient(bucket: Bucket) -> list[Entry]:
    reduced = bucket.chunk.gradients.reduced
    return [entry for entry in bucket.entries if reduced >> entry.index & 1]


def _count_change(bucket: Bucket) -> None:
    """So that autograd refuses a backward through a graph from before this step, as it does in plain PyTorch."""
    members = [bucket.chunk.members[entry.index] for entry in _with_gradient(bucket)]
    pairs = [(member, parameter) for member in members if (parameter := member.parameter()) is not None]
    torch.autograd.graph.increment_version([parameter for _, parameter in pairs])
    for member, _ in pairs:
        member.edits.seen += 1  # it is no edit of the user's


def _run(
    optimizer: torch.optim.Optimizer, work: Sequence[tuple[Entry, Tensor, inner.State]], factor: Tensor | None = None
) -> _Arguments:
    groups: dict[int, list[Tensor]] = {}
    for entry, tensor, _ in work:
        groups.setdefault(entry.param_group, []).append(tensor)
    states = {tensor: state for _, tensor, state in work}
    if work:
        inner.run(optimizer, groups, states, factor)
    for _, tensor, state in work:
        if states[tensor] is not state:  # the optimizer has put a dict of its own in place of the empty one
            state.clear()
            state.update(states[tensor])
    return groups, states


def _update_pieces(optimizer: torch.optim.Optimizer, buckets: Sequence[Bucket], clipping: Factor | None) -> None:
    """Several buckets come together only if all are prepared."""
    groups: dict[int, list[Tensor]] = {}
    states: dict[Tensor, inner.State] = {}
    with contextlib.ExitStack() as stack:
        for bucket in buckets:
            chunk, tier, shard, key = bucket.chunk, bucket.tier, bucket.chunk.gradients.shard, _key(optimizer, bucket)
            assert shard is not None
            master = stack.enter_context(chunk.master.opened(tier, write=True))
            gradient = stack.enter_context(shard.opened(tier, write=bool(clipping)))
            factor = clipping.on(gradient.device) if clipping else None
            stack.callback(chunk.round_weights, master, tier)
            prepared = chunk.master.derived.get(bucket)
            if prepared and prepared.key == key:
                stack.enter_context(_with_gradients(prepared.pieces, gradient))
                states |= prepared.states
                for group, pieces in prepared.groups.items():
                    groups.setdefault(group, []).extend(pieces)
                continue
            chunk.master.derived.pop(bucket, None)
            entries = [entry for entry in _with_gradient(bucket) if entry.mine]
            members = (chunk.members[entry.index] for entry in entries)
            places = {master[member.low : member.high]: slice(member.low, member.high) for member in members}
            with bucket.states(entries, tier) as theirs, _with_gradients(places, gradient):
                arguments = _run(optimizer, list(zip(entries, places, theirs)), factor)
            if places and key == _key(optimizer, bucket) and _never_moves(chunk):
                chunk.master.derived[bucket] = _Prepared(key, places, *arguments)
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
    """Whether views of its buffers may be kept. Those of a lone rank's shard would pass for weights in use."""
    offloaded = chunk.context.config.offload_optimizer or chunk.context.config.offload_params
    return not offloaded and (chunk.resident or chunk.context.transport.size > 1)


def _update_whole(optimizer: torch.optim.Optimizer, buckets: Sequence[Bucket]) -> None:
    """One rank steps each parameter whole, and sends every rank its piece of the result."""
    with contextlib.ExitStack() as stack, contextlib.ExitStack() as restore:
        torch.clear_autocast_cache()
        work, results = [], []
        for bucket in buckets:
            chunk, tier = bucket.chunk, bucket.tier
            assert chunk.gradients.shard is not None
            (weights, lease), (gradients, other) = _gather(chunk, chunk.master), _gather(chunk, chunk.gradients.shard)
            entries = [entry for entry in _with_gradient(bucket) if entry.mine]
            device = chunk.context.device if tier == DEVICE else "cpu"
            for entry, state in zip(entries, stack.enter_context(bucket.states(entries, tier))):
                member = chunk.members[entry.index]
                tensor = nn.Parameter(member.shaped(weights, member.offset).to(device))
                tensor.grad = member.shaped(gradients, member.offset).to(device)
                # The Parameter object itself stands in, since the optimizer may know it by its id or attributes.
                parameter = member.parameter()
                assert parameter is not None
                _torch.swap(parameter, tensor)
                restore.callback(_torch.swap, parameter, tensor)
                work.append((entry, parameter, state))
            results.append((bucket, weights, lease, other))
        _run(optimizer, work)
        stepped = {entry: parameter.detach() for entry, parameter, _ in work}  # it may have assigned to ``.data``
        restore.close()
        for bucket, weights, *_ in results:
            _scatter(bucket, weights, stepped)


def _gather(chunk: Chunk, buffer: TieredBuffer) -> tuple[Tensor, Lease]:
    context = chunk.context
    lease = context.pool.lease(DEVICE, "buffers", context.transport.size * buffer.nbytes)
    full = lease.view(buffer.dtype, context.transport.size * buffer.numel)
    with buffer.opened(DEVICE) as shard, context.pool.waiting:
        context.transport.gather(shard, full, chunk.job("gather for the update")).wait()
    context.pool.moved["gathered"] += full.nbytes - buffer.nbytes
    return full, lease


def _scatter(bucket: Bucket, full: Tensor, stepped: Mapping[Entry, Tensor]) -> None:
    """Give each rank its pieces, by a sum in which all but one rank add zeros. That is exact."""
    chunk, context, entries = bucket.chunk, bucket.chunk.context, _with_gradient(bucket)
    for entry in entries:
        member = chunk.members[entry.index]
        whole = member.shaped(full, member.offset)
        whole.copy_(stepped[entry].detach()) if context.group.rank == (entry.stepped_by or 0) else whole.zero_()
    lease = context.pool.lease(DEVICE, "buffers", chunk.master.nbytes)
    mine = lease.view(full.dtype, chunk.length)
    with context.pool.waiting:
        context.transport.reduce(Contribution.of(full), mine, chunk.job("return of the update")).wait()
    context.pool.moved["reduced"] += full.nbytes - mine.nbytes
    with chunk.master.opened(DEVICE, write=True) as master:
        for entry in entries:
            member = chunk.members[entry.index]
            master[member.low : member.high].copy_(mine[member.low : member.high])
        chunk.round_weights(master, DEVICE)


def move_state_to_device(sharded: ShardedModel, buckets: Sequence[Bucket]) -> None:
    """Under ``"auto"``, move whole buckets onto the device while it has room to spare all through a step."""
    if sharded.config.offload_optimizer != "auto":
        return
    spare = sharded.pool.spare()
    for bucket in buckets:
        away = [buffer for buffer in bucket.buffers() if buffer.flexible and buffer.home != DEVICE]
        needed = sum(each.nbytes for each in away if each is not bucket.chunk.weights)  # those are counted already
        if bucket.sharded is sharded and bucket.chunk.gradients.shard and away and needed <= spare:
            spare -= needed
            with _torch.internal_ops():
                for buffer in away:
                    buffer.set_home(DEVICE)
