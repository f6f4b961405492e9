"""What one rank may ask the others to do for a model, and what every rank then does."""

import enum
import struct

from torch import Tensor

from ignite_zero._comm.request import Differs, Phase, Request
from ignite_zero._sharding.chunk import Chunk, Chunks, ShardedChunk
from ignite_zero._sharding.collect import collect
from ignite_zero._sharding.context import ChunkContext
from ignite_zero._sharding.edits import GRADIENTS_DIFFER, WEIGHTS_DIFFER
from ignite_zero._sharding.gatherer import Gatherer
from ignite_zero._sharding.reducer import Reducer


class Action(enum.IntEnum):
    GATHER = 0
    REDUCE = 1
    READ_MASTER = 2
    READ_GRADIENT = 3
    NORMS = 4
    SYNC = 5


def gather(chunk: Chunk, phase: Phase, ahead: Chunk | None, reduce: Chunk | None) -> Request:
    """Gather a chunk if any rank lacks it. The same meeting may prefetch one chunk and reduce another."""
    return Request(
        phase,
        -2 * chunk.index if phase == Phase.BACKWARD else chunk.index,
        chunk.context.number,
        Action.GATHER,
        chunk.index | (reduce.index + 1 if reduce else 0) << 32,
        ahead=ahead.index if ahead else -1,
        lacks=(not chunk.present) | bool(ahead) << 1,
        bits=reduce.gradients.unreduced if reduce else 0,
    )


def reduce(chunk: Chunk) -> Request:
    """Reduce a chunk's gradients. In backward's order, that comes right after its gather."""
    position, members = 1 - 2 * chunk.index, chunk.gradients.unreduced
    return Request(Phase.BACKWARD, position, chunk.context.number, Action.REDUCE, chunk.index, bits=members)


def read_master(chunk: Chunk, member: int) -> Request:
    """Send one whole weight, in full precision, to the ranks that ask."""
    return Request(Phase.READ, chunk.index, chunk.context.number, Action.READ_MASTER, member)


def read_gradient(chunk: Chunk, member: int) -> Request:
    """Send one whole gradient to the ranks that ask."""
    return Request(Phase.GRADIENT_READ, chunk.index, chunk.context.number, Action.READ_GRADIENT, member)


def norms(context: ChunkContext, order: float) -> Request:
    """Compute the norm of every gradient."""
    return Request(Phase.GRADIENT_READ, 0, context.number, Action.NORMS, *struct.unpack("q", struct.pack("d", order)))


def sync(context: ChunkContext) -> Request:
    """Wait for every rank's backward, and reduce what ``no_sync`` has held back."""
    return Request(Phase.GRADIENT_READ, 0, context.number, Action.SYNC)


class Server:
    """One model's ``Service``.

    Attributes:
        unanimous: whether all ranks had asked for the last request that was served.
    """

    def __init__(self, context: ChunkContext, chunks: Chunks, gatherer: Gatherer, reducer: Reducer) -> None:
        self._context, self._chunks, self._gatherer, self._reducer = context, chunks, gatherer, reducer
        self.unanimous = True
        context.group.coordinator.services[context.number] = self

    def state_digest(self, request: Request) -> int:
        weights, gradients = self._subjects(request)
        digests = [chunk.state_digest() for chunk in weights] + [chunk.gradients.state_digest() for chunk in gradients]
        return hash(tuple(digests)) >> 1

    def conflict(self, request: Request) -> str:
        weights, gradients = self._subjects(request)
        reasons = [f"A weight among {chunk.name} {WEIGHTS_DIFFER}" for chunk in weights]
        if gradients:
            reasons.append(f"A gradient{f' among {gradients[0].name}' * (len(gradients) == 1)} {GRADIENTS_DIFFER}")
        return " Or: ".join(reasons)

    def serve(self, decision: Request, mine: bool) -> Tensor | None:
        (weights, gradients), group = self._subjects(decision), self._context.group
        self.unanimous = decision.unanimous
        match decision.action:
            case Action.GATHER | Action.REDUCE:
                for chunk in weights:
                    self._gather(chunk, decision, mine)
                for chunk in gradients:
                    self._reducer.reduce(chunk, decision.bits, contribute=mine)
            case Action.READ_MASTER:
                shard = weights[0].local_shard(weights[0].members[decision.argument])
                return collect(group, [shard], mine, "state_dict()").get(shard)
            case Action.READ_GRADIENT:
                self._reducer.sync()
                shard = gradients[0].gradients.local_shard(decision.argument)
                return collect(group, [shard], mine, "a read of a gradient").get(shard)
            case Action.NORMS:
                self._reducer.compute_norms(*struct.unpack("d", struct.pack("q", decision.argument)))
            case Action.SYNC:
                self._reducer.sync()
        return None

    def _gather(self, chunk: Chunk, decision: Request, mine: bool) -> None:
        if decision.lacks & 1:
            chunk.gather(take=mine and not chunk.present, in_call=decision.phase != Phase.READ)
        if not decision.unanimous:
            if self._context.config.lockstep:  # where the ranks' caches must not stay different
                self._gatherer.release_cached()
            return
        self._context.group.coordinator.agreed = self._context.number, chunk.index, decision.phase
        if decision.lacks & 2 and not decision.differs & Differs.AHEAD:
            ahead = self._chunks[decision.ahead]
            assert isinstance(ahead, ShardedChunk)
            ahead.gather(take=self._gatherer.reserve_ahead(ahead))

    def _subjects(self, request: Request) -> tuple[list[Chunk], list[Chunk]]:
        """The chunks whose weights a request reads, and those whose gradients it uses."""
        match request.action:
            case Action.GATHER:
                reduced, gathered = divmod(request.argument, 1 << 32)
                return [self._chunks[gathered]], [self._chunks[reduced - 1]] if reduced else []
            case Action.REDUCE:
                return [], [self._chunks[request.argument]]
            case Action.READ_MASTER:
                return [self._chunks[request.position]], []
            case Action.READ_GRADIENT:
                return [], [self._chunks[request.position]]
        return [], self._chunks.in_order()
