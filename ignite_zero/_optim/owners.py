"""Moving whole tensors to the one rank that steps each, their *owner*, and the results back to the shards.

Each way is one exchange in which every rank sends every other only the pieces that the other needs. So a rank receives
its share of the model once, and not the whole model as in a gather.
"""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from ignite_zero._comm.communicator import Communicator
from ignite_zero._comm.link import as_bytes
from ignite_zero._comm.transport import Job
from ignite_zero._memory.pool import Lease
from ignite_zero._memory.tiered import TieredBuffer
from ignite_zero._memory.tiers import DEVICE
from ignite_zero._optim.bucket import ParamEntry
from ignite_zero._sharding.chunk import Chunk
from ignite_zero._sharding.context import ChunkContext
from ignite_zero._sharding.layout import ALIGNMENT
from ignite_zero._sizes import round_up


def to_owners(
    chunk: Chunk, buffer: TieredBuffer, entries: Sequence[ParamEntry]
) -> tuple[dict[ParamEntry, Tensor], Lease]:
    """Called on all ranks at once: return whole tensors from ``buffer``, for the entries that this rank owns.

    With ``shard_size``, an owner gets the pieces from its own sharding group. The tensors lie in the lease.
    """
    context = chunk.context
    shard_count = context.transport.size
    rank = context.group.rank
    owned = _by_owner(entries, context.group.size)
    outgoing: list[list[Tensor]] = [[] for _ in owned]  # the pieces for each rank
    incoming = [0] * len(owned)  # the number of elements from each rank
    own_shard = rank % shard_count
    first_peer = rank - own_shard
    with buffer.opened(DEVICE) as shard:
        for shard_index in range(shard_count):
            peer = first_peer + shard_index
            outgoing[peer] = [shard[_padded_piece(entry, own_shard)] for entry in owned[peer]]
            pieces = [_padded_piece(entry, shard_index) for entry in owned[rank]]
            incoming[peer] = sum(piece.stop - piece.start for piece in pieces)
        received, lease = _exchange(context, outgoing, incoming, buffer.dtype, chunk.job("way to the owners"))
    context.pool.moved["gathered"] += (sum(incoming) - incoming[rank]) * buffer.dtype.itemsize
    # The pieces arrive in the order of the shards, so each tensor is in one run, and is aligned as in the chunk.
    tensors = {}
    start = 0
    for entry in owned[rank]:
        tensors[entry] = entry.member.shaped(received, start)
        start += round_up(entry.member.numel, ALIGNMENT)
    return tensors, lease


def from_owners(
    chunk: Chunk, shard: Tensor, entries: Sequence[ParamEntry], wholes: Mapping[ParamEntry, Tensor]
) -> None:
    """Called on all ranks at once: write the owners' ``wholes`` to ``shard``, which is open on the device."""
    context = chunk.context
    rank = context.group.rank
    owned = _by_owner(entries, context.group.size)
    flats = {entry: entry.member.flatten(wholes[entry]) for entry in owned[rank]}
    outgoing = []
    for peer in range(context.group.size):
        start = peer % context.transport.size * chunk.length
        spans = {entry: entry.member.span_in(range(start, start + chunk.length)) for entry in flats}
        outgoing.append([flats[entry][span.start : span.stop] for entry, span in spans.items()])
    incoming = [_piece_elements(peer_entries) for peer_entries in owned]
    # The lease keeps the memory of ``received`` until this function returns.
    received, _lease = _exchange(context, outgoing, incoming, shard.dtype, chunk.job("return of the update"))
    context.pool.moved["reduced"] += (sum(incoming) - incoming[rank]) * shard.dtype.itemsize
    in_order = [entry for peer_entries in owned for entry in peer_entries]
    for entry, piece in zip(in_order, received.split([len(entry.member.span) for entry in in_order])):
        shard[entry.place].copy_(piece)


def _piece_elements(entries: Sequence[ParamEntry]) -> int:
    """Return how many elements of these parameters lie in this rank's shard."""
    return sum(len(entry.member.span) for entry in entries)


def _by_owner(entries: Sequence[ParamEntry], ranks: int) -> list[list[ParamEntry]]:
    """Return the entries that each rank owns, in the order in which they lie in the chunk."""
    owned: list[list[ParamEntry]] = [[] for _ in range(ranks)]
    for entry in sorted(entries, key=lambda entry: entry.index):
        assert entry.owner is not None
        owned[entry.owner].append(entry)
    return owned


def _padded_piece(entry: ParamEntry, shard_index: int) -> slice:
    """Return the elements of one shard that belong to a parameter or to the padding after it."""
    member = entry.member
    start = member.offset - shard_index * member.shard_length
    stop = start + round_up(member.numel, ALIGNMENT)
    return slice(min(max(start, 0), member.shard_length), min(max(stop, 0), member.shard_length))


def _exchange(
    context: ChunkContext, outgoing: Sequence[Sequence[Tensor]], incoming: list[int], dtype: torch.dtype, job: Job
) -> tuple[Tensor, Lease]:
    """Send each rank its ``outgoing`` tensors. Return what all ranks have sent here, end to end, and its lease.

    Args:
        incoming: the number of elements that each rank sends here.
    """
    pool = context.pool
    group = context.group
    pieces = [piece for peer_pieces in outgoing for piece in peer_pieces]
    counts = [sum(map(len, peer_pieces)) for peer_pieces in outgoing]
    sent_lease = pool.lease(DEVICE, "buffers", sum(counts) * dtype.itemsize)
    sent = sent_lease.view(dtype, sum(counts))
    for place, piece in zip(sent.split([len(piece) for piece in pieces]), pieces):
        place.copy_(piece)
    if group.size == 1:
        return sent, sent_lease
    lease = pool.lease(DEVICE, "buffers", sum(incoming) * dtype.itemsize)
    received = lease.view(dtype, sum(incoming))
    with pool.waiting:
        if context.device.type in ("cpu", "meta"):
            _exchange_messages(context, sent.split(counts), received.split(incoming), job)
        else:
            communicator = Communicator.of(group, list(range(group.size)), context.device)
            bytes_in = [count * dtype.itemsize for count in incoming]
            bytes_out = [count * dtype.itemsize for count in counts]
            communicator.all_to_all(received, sent, group, job.label, (bytes_in, bytes_out)).wait()
    return received, lease


def _exchange_messages(context: ChunkContext, sent: Sequence[Tensor], received: Sequence[Tensor], job: Job) -> None:
    """Do an all-to-all of CPU tensors, with one message to and from each rank that has any elements."""
    group = context.group
    link = group.connection.data_link(group.timeout)
    messages = []
    with group.waiting_for(job.label) as seconds:
        for peer in range(group.size):
            if peer != group.rank and len(received[peer]):
                messages.append(link.receive(as_bytes(received[peer]), peer, job.tag))
            if peer != group.rank and len(sent[peer]):
                messages.append(link.send(as_bytes(sent[peer]), peer, job.tag))
        received[group.rank].copy_(sent[group.rank])
        link.finish(messages, seconds)
