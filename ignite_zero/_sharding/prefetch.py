"""What to fetch before it is needed, going by the order in which the last step used its chunks."""

from ignite_zero._comm.request import Phase
from ignite_zero._memory.tiers import DEVICE
from ignite_zero._sharding.chunk import Chunks
from ignite_zero._sharding.chunk_kinds import ShardedChunk
from ignite_zero._sharding.context import ChunkContext
from ignite_zero._sharding.gatherer import Gatherer

DEPTH = 3  # chunks that may be gathered ahead
_PHASE_NAMES = {phase: phase.name.lower() for phase in Phase}


class Prefetcher:
    """Records each use of a chunk in the trace, and gets ready for the uses that come next.

    Attributes:
        last_use: the index of the chunk that was used last, and the phase.
    """

    def __init__(self, context: ChunkContext, chunks: Chunks, gatherer: Gatherer) -> None:
        self._context = context
        self._chunks = chunks
        self._gatherer = gatherer
        self._recent: list[tuple[int, Phase]] = []  # the last two uses that were no repeats
        self.last_use: tuple[int, Phase] | None = None
        self._uploading: set[int] = set()  # the indices of the chunks whose shards have been uploaded ahead

    def record(self, chunk: ShardedChunk, phase: Phase) -> bool:
        """Note a use of a chunk, and return whether it is a new moment.

        A block with two chunks uses them in turn, so a use that repeats either of the last two is no new moment.
        """
        use = (chunk.index, phase)
        pool = self._context.pool
        if use != self.last_use:
            pool.trace.visit(chunk.index, phase == Phase.BACKWARD)
        self.last_use = use
        if use in self._recent:
            return False
        self._recent = [*self._recent[-1:], use]
        pool.moment(f"{_PHASE_NAMES[phase]} {chunk.members[0].name}")
        return True

    def reserve_ahead(self, current: ShardedChunk) -> list[ShardedChunk]:
        """Return the chunks that come next, and give full buffers to as many of them as there is room for, in order."""
        coming = self._upcoming(current, DEPTH) if self._context.transport.overlaps else {}
        for chunk, distance in coming.items():
            if chunk.lease is None and not self._gatherer.reserve_ahead(chunk, distance):
                break
        return list(coming)

    def start_uploads(self, current: ShardedChunk) -> None:
        """Start to bring offloaded shards to the device. A lone rank's shards are whole, so the cap counts them."""
        if not self._context.config.offload_params:
            return
        transport = self._context.transport
        depth = DEPTH + 1 if transport.overlaps else DEPTH  # a shard must arrive before its gather can start
        numel = 0
        for chunk, distance in self._upcoming(current, depth).items():
            if chunk.lease is None:
                numel += chunk.numel
                if transport.size == 1 and not self._gatherer.make_room(numel, distance):
                    return
                chunk.weights.prefetch(DEVICE, distance)
                self._uploading.add(chunk.index)

    def cancel(self) -> None:
        """Give back the memory of shards that were uploaded and not used."""
        while self._uploading:
            unused = self._chunks.get(self._uploading.pop())
            if unused is not None:
                unused.weights.return_home()
        self.last_use = None
        self._recent = []

    def _upcoming(self, current: ShardedChunk, count: int) -> dict[ShardedChunk, int]:
        """Return the chunks that come next, each with its distance in moments."""
        upcoming = {}
        for index, distance in self._context.pool.trace.upcoming(count, other_than=current.index).items():
            chunk = self._chunks.get(index)
            if isinstance(chunk, ShardedChunk):
                upcoming[chunk] = distance
        return upcoming
