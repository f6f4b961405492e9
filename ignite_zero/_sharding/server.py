"""What one rank may ask the others to do for a model, and what every rank then does."""

import enum
import functools
import operator
import struct
from collections.abc import Sequence

from torch import Tensor

from ignite_zero._comm.replay import Masks, Replayable
from ignite_zero._comm.request import Differs, Phase, Request
from ignite_zero._sharding.chunk import Chunk, Chunks
from ignite_zero._sharding.collect import collect
from ignite_zero._sharding.context import ChunkContext
from ignite_zero._sharding.edits import GRADIENTS_DIFFER, WEIGHTS_DIFFER
from ignite_zero._sharding.gatherer import Gatherer
from ignite_zero._sharding.gradients import ALL_MEMBERS
from ignite_zero._sharding.reducer import Reducer

# The flags in a request's ``needs``.
_NEEDS_WEIGHTS = 1  # the rank lacks the chunk that it asks for
_NEEDS_WIDE_REDUCE = 2  # its contribution to the reduce takes more than 16 bits

# A gather's request names the chunk to gather, and may name a chunk to reduce and up to three to prefetch. They are
# packed into its fields as below. A *slot* holds a chunk's index plus one, or 0 for no chunk.
#
#     argument   | slot of the chunk to reduce | index of the chunk to gather |
#                                              <------ _GATHERED_BITS ------->
#     ahead      | slot of the third ahead | slot of the second | slot of the first |
#                                                               <- _AHEAD_SLOT_BITS ->
#     wants      bit n is set if the rank has an empty full buffer for chunk n ahead, counted from 0
#     bits       bit n is set if the rank has a gradient for member n of the chunk to reduce
_GATHERED_BITS = 32
_AHEAD_SLOT_BITS = 21  # three slots fit in a signed field of 64 bits
_AHEAD_SLOT_MASK = (1 << _AHEAD_SLOT_BITS) - 1


class Action(enum.IntEnum):
    """The kinds of request. Each is built by the function below that has its name."""

    GATHER = 0
    REDUCE = 1
    READ_MASTER = 2
    READ_GRADIENT = 3
    NORMS = 4
    SYNC = 5
    DEFERRED = 6
    READ_ON_DEVICE = 7


def gather(chunk: Chunk, phase: Phase, ahead: Sequence[Chunk], reduce: Chunk | None) -> Request:
    """Ask to gather a chunk if any rank lacks it. The same meeting may prefetch some chunks and reduce another."""
    ahead_slots = 0
    wanted_ahead = 0
    for place, later in enumerate(ahead):
        ahead_slots |= (later.index + 1) << (place * _AHEAD_SLOT_BITS)
        if later.lease is not None and not later.present:
            wanted_ahead |= 1 << place

    argument = chunk.index
    needs = 0 if chunk.present else _NEEDS_WEIGHTS
    members = 0
    if reduce is not None:
        argument |= (reduce.index + 1) << _GATHERED_BITS
        members = reduce.gradients.unreduced
        if reduce.gradients.is_wide:
            needs |= _NEEDS_WIDE_REDUCE
    # Backward runs from the last chunk to the first. Its gathers have even positions, and its reduces odd ones.
    position = -2 * chunk.index if phase == Phase.BACKWARD else chunk.index
    key = (phase, position, chunk.context.number, Action.GATHER, argument)
    return Request(*key, ahead=ahead_slots, wants=wanted_ahead, needs=needs, bits=members)


def reduce(chunk: Chunk) -> Request:
    """Ask to reduce a chunk's gradients. In backward's order, the reduce comes right after the chunk's gather."""
    key = (Phase.BACKWARD, -2 * chunk.index + 1, chunk.context.number, Action.REDUCE, chunk.index)
    needs = _NEEDS_WIDE_REDUCE if chunk.gradients.is_wide else 0
    return Request(*key, needs=needs, bits=chunk.gradients.unreduced)


def read_master(chunk: Chunk, member: int) -> Request:
    """Ask for one whole weight in full precision, on the CPU. ``member`` is its index in the chunk."""
    return Request(Phase.READ, chunk.index, chunk.context.number, Action.READ_MASTER, member)


def read_on_device(chunk: Chunk, member: int) -> Request:
    """Ask for one whole weight in full precision, on the device."""
    return Request(Phase.READ, chunk.index, chunk.context.number, Action.READ_ON_DEVICE, member)


def read_gradient(chunk: Chunk, member: int) -> Request:
    """Ask for one whole gradient, on the CPU."""
    return Request(Phase.GRADIENT_READ, chunk.index, chunk.context.number, Action.READ_GRADIENT, member)


def norms(context: ChunkContext, order: float) -> Request:
    """Ask for the norm of every gradient."""
    (order_bits,) = struct.unpack("q", struct.pack("d", order))  # a request's fields are integers
    return Request(Phase.GRADIENT_READ, 0, context.number, Action.NORMS, order_bits)


def sync(context: ChunkContext) -> Request:
    """Ask to wait for every rank's backward, and to reduce what ``no_sync`` has held back."""
    return Request(Phase.GRADIENT_READ, 0, context.number, Action.SYNC)


def deferred(context: ChunkContext) -> Request:
    """Ask the ranks to share which gradients ``no_sync`` has held back. The request sorts just before the fence."""
    return Request(Phase.BACKWARD_END, -1, context.number, Action.DEFERRED)


def _digest_of(weights: Sequence[Chunk], gradients: Sequence[Chunk]) -> int:
    """Return a digest of the user's edits to the weights of some chunks, and to the gradients of others."""
    digests = []
    for chunk in weights:
        digests.append(chunk.state_digest())
    for chunk in gradients:
        digests.append(chunk.gradients.state_digest())
    return hash(tuple(digests)) >> 1


class Server(Replayable):
    """One model's ``Service``: carries out the decisions of meetings and of replayed plans on this rank.

    Attributes:
        unanimous: whether all ranks had asked for the last request that was served.
    """

    def __init__(self, context: ChunkContext, chunks: Chunks, gatherer: Gatherer, reducer: Reducer) -> None:
        self._context = context
        self._chunks = chunks
        self._gatherer = gatherer
        self._reducer = reducer
        self.unanimous = True
        self._replayed: set[int] = set()  # the indices of the chunks with a replayed reduce since the last meeting
        context.group.coordinator.services[context.number] = self

    def state_digest(self, request: Request) -> int:
        weights, gradients = self._subjects(request)
        sharded = self._context.owner()
        if weights and sharded is not None:  # a forward writes edits back, but a serving rank has run none
            sharded.user_tensors.write_back_chunk(weights[0])
        return _digest_of(weights, gradients)

    def conflict(self, request: Request) -> str:
        weights, gradients = self._subjects(request)
        reasons = [f"A weight among {chunk.name} {WEIGHTS_DIFFER}" for chunk in weights]
        if gradients:
            where = f" among {gradients[0].name}" if len(gradients) == 1 else ""
            reasons.append(f"A gradient{where} {GRADIENTS_DIFFER}")
        return " Or: ".join(reasons)

    def serve(self, decision: Request, mine: bool) -> Tensor | None:
        with self._context:
            return self._serve(decision, mine, *self._subjects(decision), is_replayed=False)

    def _serve(
        self, decision: Request, mine: bool, weights: list[Chunk], gradients: list[Chunk], is_replayed: bool
    ) -> Tensor | None:
        group = self._context.group
        self.unanimous = decision.unanimous
        match decision.action:
            case Action.GATHER | Action.REDUCE:
                if gradients or decision.wants or decision.needs:  # the buffers of a transfer may evict other chunks
                    group.coordinator.forget_agreed()
                for chunk in weights:
                    self._gather(chunk, decision)
                for chunk in gradients:
                    if is_replayed:
                        self._replayed.add(chunk.index)
                        chunk.gradients.note_replayed(decision.bits, contribute=mine)
                    is_wide = bool(decision.needs & _NEEDS_WIDE_REDUCE)
                    self._reducer.reduce(chunk, decision.bits, contribute=mine, wide=is_wide)
            case Action.READ_MASTER:
                shard = weights[0].local_shard(weights[0].members[decision.argument])
                return collect(group, [shard], mine, "state_dict()", watched=[shard]).get(shard)
            case Action.READ_ON_DEVICE:
                return weights[0].read_master(weights[0].members[decision.argument], wanted=mine)
            case Action.READ_GRADIENT:
                self._reducer.sync()
                shard = gradients[0].gradients.local_shard(decision.argument)
                return collect(group, [shard], mine, "a read of a gradient").get(shard)
            case Action.NORMS:
                self._reducer.sync()
                (order,) = struct.unpack("d", struct.pack("q", decision.argument))
                self._reducer.compute_norms(order)
            case Action.SYNC:
                self._reducer.sync()
            case Action.DEFERRED:
                self._reducer.share_deferred()
        return None

    def _gather(self, chunk: Chunk, decision: Request) -> None:
        """Gather a chunk, and those ahead that all ranks have named. A rank takes what it has an empty buffer for."""
        if decision.needs & _NEEDS_WEIGHTS:
            chunk.gather(take=chunk.lease is not None and not chunk.present, in_call=decision.phase != Phase.READ)
        if not self.unanimous:
            if self._context.config.lockstep:  # in lockstep, all ranks must go on with the same chunks cached
                self._gatherer.release_cached()
            return
        self._context.group.coordinator.note_agreed(self._context.number, chunk.index, decision.phase)
        if decision.differs & Differs.AHEAD:
            return
        for place in range(decision.wants.bit_length()):
            if decision.wants & (1 << place):
                slot = (decision.ahead >> (place * _AHEAD_SLOT_BITS)) & _AHEAD_SLOT_MASK
                ahead = self._chunks[slot - 1]
                ahead.gather(take=ahead.lease is not None and not ahead.present)

    def _subjects(self, request: Request) -> tuple[list[Chunk], list[Chunk]]:
        """Return the chunks whose weights a request reads, and the chunks whose gradients it uses."""
        match request.action:
            case Action.GATHER:
                reduce_slot, index = divmod(request.argument, 1 << _GATHERED_BITS)
                reduced = [self._chunks[reduce_slot - 1]] if reduce_slot else []
                return [self._chunks[index]], reduced
            case Action.REDUCE:
                return [], [self._chunks[request.argument]]
            case Action.READ_MASTER | Action.READ_ON_DEVICE:
                return [self._chunks[request.position]], []
            case Action.READ_GRADIENT:
                return [], [self._chunks[request.position]]
            case Action.DEFERRED:
                return [], []
        return [], self._chunks.in_order()  # NORMS and SYNC

    @property
    def may_gather(self) -> bool:
        """Whether any weight is sharded."""
        return any(not chunk.resident for chunk in self._chunks.values())

    @property
    def in_lockstep(self) -> bool:
        return self._context.config.lockstep

    # As a ``Replayable``

    @property
    def alive(self) -> bool:
        return self._context.alive

    def replay(self, decision: Request, mine: bool) -> int:
        weights, gradients = self._subjects(decision)
        state = _digest_of(weights, gradients)
        with self._context:
            self._serve(decision, mine, weights, gradients, is_replayed=True)
        return state

    def layout(self) -> int:
        return hash((self.alive, *sorted(self._chunks)))

    def hold(self) -> tuple[object, int]:
        chunks = self._chunks.in_order()
        return chunks, _digest_of([chunk for chunk in chunks if not chunk.resident], chunks)

    def contributed(self) -> Masks:
        return {index: self._chunks[index].gradients.contributed for index in self._replayed}

    def confirm(self, everyone: Sequence[Masks] | None) -> None:
        while self._replayed:
            index = self._replayed.pop()
            masks = [ALL_MEMBERS] if everyone is None else [rank_masks.get(index, 0) for rank_masks in everyone]
            self._chunks[index].gradients.confirm(functools.reduce(operator.or_, masks))

    def discard(self) -> None:
        with self._context:
            self._gatherer.release_cached()
