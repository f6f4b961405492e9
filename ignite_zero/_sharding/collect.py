"""Whole tensors from the ranks' shards and back. This is for reading and loading state, not for the training step.

All ranks call each function at once. The bytes travel over the hosts' link, except in ``gather_member``.
"""

import math
import zlib
from collections.abc import Container, Sequence

import torch
from torch import Tensor

from ignite_zero._comm.group import RankGroup
from ignite_zero._comm.link import as_bytes
from ignite_zero._comm.transport import Job
from ignite_zero._memory.tiered import TieredBuffer
from ignite_zero._memory.tiers import host_tensor
from ignite_zero._sharding.context import ChunkContext
from ignite_zero._sharding.layout import ALIGNMENT
from ignite_zero._sharding.lazy import LocalShard
from ignite_zero._sharding.member import Member
from ignite_zero._sizes import round_up

_TAG = 1
_GATHER_BYTES = 32 << 20  # in flight at once in ``gather_member``


def collect(
    group: RankGroup, shards: Sequence[LocalShard], wanted: bool, label: str, watched: Container[LocalShard] = ()
) -> dict[LocalShard, Tensor]:
    """Return a whole CPU tensor for each shard if they are ``wanted``. Other ranks only send, and return none.

    Args:
        watched: the shards whose tensors go into a model's ``state_dict()``. They get torch's own memory, since
            ``_torch.mark_unwritten`` works on no other, and each step would have to compare their values.
    """
    everyone = group.gather(label, (wanted, [(shard.start, shard.stop) for shard in shards]))
    receivers = [rank for rank, (wants, _) in enumerate(everyone) if wants and rank != group.rank]
    link = group.connection.link
    results = {}
    for index, shard in enumerate(shards):
        mine = shard.read() if shard.stop > shard.start and (wanted or receivers) else None
        with group.waiting_for(label) as seconds:
            messages = [link.send(as_bytes(mine), rank, _TAG) for rank in receivers] if mine is not None else []
            if wanted:
                numel = math.prod(shard.shape)
                if shard in watched:
                    flat = torch.empty(numel, dtype=shard.dtype, device="cpu")
                else:
                    flat = host_tensor(numel, shard.dtype)
                for rank, (_, spans) in enumerate(everyone):
                    start, stop = spans[index]
                    if stop > start and rank != group.rank:
                        messages.append(link.receive(as_bytes(flat[start:stop]), rank, _TAG))
                if mine is not None:
                    flat[shard.start : shard.stop].copy_(mine)
                inverse_order = [shard.order.index(dim) for dim in range(len(shard.order))]
                results[shard] = flat.view([shard.shape[dim] for dim in shard.order]).permute(inverse_order).data
            link.finish(messages, seconds)
    return results


def gather_member(
    context: ChunkContext, shard: TieredBuffer, member: Member, dtype: torch.dtype, wanted: bool, job: Job
) -> Tensor | None:
    """Return one member of a chunk, flat and on the device, if it is ``wanted``. Each rank passes its ``shard``."""
    transport = context.transport
    length = member.shard_length
    spans = [member.span_in(range(rank * length, (rank + 1) * length)) for rank in range(transport.size)]
    whole = torch.empty(member.numel, dtype=dtype, device=context.device) if wanted else None
    longest = max(map(len, spans))
    per_round = max(min(longest, _GATHER_BYTES // dtype.itemsize // transport.size), 1)
    for start in range(0, longest, per_round):
        # An all-gather takes as much from each rank, so shorter pieces are padded.
        rows = torch.empty(transport.size, round_up(per_round, ALIGNMENT), dtype=dtype, device=context.device)
        own = range(member.low, member.high)[start : start + per_round]
        if own:
            rows[transport.index, : len(own)] = shard.read(own.start, own.stop)
        transport.gather(rows[transport.index], rows.view(-1), job).wait()
        if whole is not None:
            for row, span in zip(rows, spans):
                part = span[start : start + per_round]
                whole[part.start : part.start + len(part)] = row[: len(part)]
    context.pool.moved["gathered"] += (member.numel - len(member.span)) * dtype.itemsize
    return whole


def distribute(group: RankGroup, flat: Tensor | None, spans: Sequence[range], dtype: torch.dtype) -> Tensor:
    """Return this rank's span of rank 0's ``flat``. The other ranks need not pass a tensor."""
    link = group.connection.link
    span = spans[group.rank]
    with group.waiting_for("the copy of rank 0's weights") as seconds:
        if group.rank != 0:
            mine = host_tensor(len(span), dtype)
            link.finish([link.receive(as_bytes(mine), 0, _TAG)] if span else [], seconds)
            return mine
        assert flat is not None
        if group.size > 1:
            flat = flat.cpu()
            pieces = {rank: flat[other.start : other.stop] for rank, other in enumerate(spans) if rank != 0 and other}
            link.finish([link.send(as_bytes(piece), rank, _TAG) for rank, piece in pieces.items()], seconds)
        return flat[span.start : span.stop]


def piece_of_rank_0(group: RankGroup, flat: Tensor, spans: Sequence[range], label: str) -> Tensor:
    """Return this rank's span of rank 0's ``flat``, where each rank has a ``flat`` of its own.

    Ranks that have loaded the same file or drawn the same numbers have that span already, and receive nothing.
    """

    def crc(span: range) -> int:
        return zlib.crc32(as_bytes(flat[span.start : span.stop].cpu()).numpy().data) if span else 0

    span = spans[group.rank]
    own = flat[span.start : span.stop]
    if not group.connection.link.real:
        return own
    everyone = group.gather(label, list(map(crc, spans)) if group.rank == 0 else [crc(span)])
    differing = [rank for rank in range(1, group.size) if everyone[rank][0] != everyone[0][rank]]
    if not differing:
        return own
    to_send = [spans[rank] if rank in differing else range(0) for rank in range(group.size)]
    received = distribute(group, flat, to_send, flat.dtype)
    return received if group.rank in differing else own


def reshard(group: RankGroup, shard: LocalShard, spans: Sequence[range], label: str) -> Tensor:
    """Return this rank's span of a tensor that is sharded in another way.

    Each element goes straight from the rank that holds it to the rank that needs it.
    """
    held = group.gather(label, range(shard.start, shard.stop))
    link = group.connection.link
    own = shard.read()
    result = host_tensor(len(spans[group.rank]), shard.dtype)

    def part(tensor: Tensor, span: range, other: range) -> Tensor:
        """Return the elements of ``tensor``, which holds ``span``, that are in ``other`` too."""
        start = max(span.start, other.start)
        stop = max(min(span.stop, other.stop), start)
        return tensor[start - span.start : stop - span.start]

    if not link.real and group.size > 1:  # the peers of torch's fake process group send nothing
        result.zero_()
    with group.waiting_for(label) as seconds:
        messages = []
        for rank in range(group.size):
            outgoing = part(own, held[group.rank], spans[rank])
            incoming = part(result, spans[group.rank], held[rank])
            if rank == group.rank:
                incoming.copy_(outgoing)
                continue
            if outgoing.numel():
                messages.append(link.send(as_bytes(outgoing), rank, _TAG))
            if incoming.numel():
                messages.append(link.receive(as_bytes(incoming), rank, _TAG))
        link.finish(messages, seconds)
    return result


def broadcast(group: RankGroup, tensor: Tensor) -> Tensor:
    """Return ``tensor`` with rank 0's values. The result is a new tensor only if ``tensor`` cannot be written to."""
    if not (group.connection.link.real and tensor.numel()):
        return tensor
    flat = tensor.contiguous().view(-1) if group.rank == 0 else None
    values = distribute(group, flat, [range(tensor.numel())] * group.size, tensor.dtype)
    if group.rank == 0:
        return tensor
    expanded = any(size > 1 and stride == 0 for size, stride in zip(tensor.shape, tensor.stride()))
    target = torch.empty_like(tensor) if expanded or tensor.is_inference() else tensor
    return target.copy_(values.view(tensor.shape))
