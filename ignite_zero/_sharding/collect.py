"""Whole tensors from the ranks' shards and back, over the hosts' link. This is for state, not for the training step."""

import math
import zlib
from collections.abc import Sequence

import torch
from torch import Tensor

from ignite_zero._comm.group import RankGroup
from ignite_zero._comm.link import as_bytes
from ignite_zero._memory.tiers import host_tensor
from ignite_zero._sharding.lazy import LocalShard

_TAG = 1


def collect(group: RankGroup, shards: Sequence[LocalShard], wanted: bool, label: str) -> dict[LocalShard, Tensor]:
    """Called on all ranks at once. Those that have ``wanted`` it get a whole CPU tensor for each shard."""
    everyone = group.gather(label, (wanted, [(shard.start, shard.stop) for shard in shards]))
    receivers = [rank for rank, (wants, _) in enumerate(everyone) if wants and rank != group.rank]
    link, results = group.connection.link, {}
    for index, shard in enumerate(shards):
        mine = shard.read() if shard.stop > shard.start and (wanted or receivers) else None
        with group.waiting_for(label) as seconds:
            messages = [link.send(as_bytes(mine), rank, _TAG) for rank in receivers] if mine is not None else []
            if wanted:
                flat = host_tensor(math.prod(shard.shape), shard.dtype)
                for rank, (_, spans) in enumerate(everyone):
                    start, stop = spans[index]
                    if stop > start and rank != group.rank:
                        messages.append(link.receive(as_bytes(flat[start:stop]), rank, _TAG))
                if mine is not None:
                    flat[shard.start : shard.stop].copy_(mine)
                back = [shard.order.index(dim) for dim in range(len(shard.order))]
                results[shard] = flat.view([shard.shape[dim] for dim in shard.order]).permute(back).data
            link.finish(messages, seconds)
    return results


def distribute(group: RankGroup, flat: Tensor | None, spans: Sequence[range], dtype: torch.dtype) -> Tensor:
    """Called on all ranks at once. Each gets its span of rank 0's ``flat``; the others need not pass one."""
    link, span = group.connection.link, spans[group.rank]
    with group.waiting_for("the copy of rank 0's weights") as seconds:
        if group.rank != 0:
            mine = host_tensor(len(span), dtype)
            link.finish([link.receive(as_bytes(mine), 0, _TAG)] if span else [], seconds)
            return mine
        assert flat is not None
        if group.size > 1:
            flat = flat.cpu()
            pieces = {rank: flat[each.start : each.stop] for rank, each in enumerate(spans) if rank and each}
            link.finish([link.send(as_bytes(piece), rank, _TAG) for rank, piece in pieces.items()], seconds)
        return flat[span.start : span.stop]


def piece_of_rank_0(group: RankGroup, flat: Tensor, spans: Sequence[range], label: str) -> Tensor:
    """Return this rank's span of rank 0's ``flat``. Called on all ranks at once, each with a ``flat`` of its own.

    Ranks that have loaded the same file or drawn the same numbers have that span already, and receive nothing.
    """

    def crc(span: range) -> int:
        return zlib.crc32(as_bytes(flat[span.start : span.stop].cpu()).numpy()) if span else 0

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
    """Return this rank's span of a tensor that is sharded in another way. Called on all ranks at once.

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
    """Called on all ranks at once: ``tensor`` with rank 0's values. It is the same object, unless that is read-only."""
    if not (group.connection.link.real and tensor.numel()):
        return tensor
    flat = tensor.contiguous().view(-1) if group.rank == 0 else None
    values = distribute(group, flat, [range(tensor.numel())] * group.size, tensor.dtype)
    if group.rank == 0:
        return tensor
    expanded = any(size > 1 and stride == 0 for size, stride in zip(tensor.shape, tensor.stride()))
    return (torch.empty_like(tensor) if expanded or tensor.is_inference() else tensor).copy_(values.view(tensor.shape))
