"""What to fetch before it is needed, going by the order in which the last step used its chunks."""

from collections.abc import Iterator

from ignite_zero._comm.request import Phase
from ignite_zero._memory.tiers import DEVICE
from ignite_zero._sharding.chunk import Chunks, ShardedChunk
from ignite_zero._sharding.context import ChunkContext
from ignite_zero._sharding.gatherer import Gatherer

_LOOK_AHEAD = 3  # moments: one each for the read from disk, the upload and the gather


class Prefetcher:
    def __init__(self, context: ChunkContext, chunks: Chunks, gatherer: Gatherer) -> None:
        self._context, self._chunks, self._gatherer = context, chunks, gatherer
        self._last: tuple[int, Phase] | None = None
        self._uploading: set[int] = set()

    def record(self, chunk: ShardedChunk, phase: Phase) -> bool:
        """Note a use of a chunk, and say whether it is a new moment and not a repeat of the last."""
        if self._last == (chunk.index, phase):
            return False
        self._last = chunk.index, phase
        self._context.pool.trace.visit(chunk.index, phase == Phase.BACKWARD)
        self._context.pool.moment(f"{phase.name.lower()} {chunk.members[0].name}", advance=True)
        return True

    def next_chunk(self) -> ShardedChunk | None:
        """The chunk to gather ahead: the next that has no full buffer, if the cap has room for it."""
        for _, chunk in self._upcoming(_LOOK_AHEAD - 1) if self._context.transport.overlaps else ():
            return chunk if self._gatherer.fits_ahead(chunk) else None
        return None

    def start_uploads(self) -> None:
        """Start to bring offloaded shards to the device. A lone rank's are whole weights, so the cap counts them."""
        coming = 0
        for distance, chunk in self._upcoming(_LOOK_AHEAD) if self._context.config.offload_params else ():
            coming += chunk.numel
            if self._context.transport.size == 1 and not self._gatherer.make_room(coming, distance):
                return
            chunk.weights.prefetch(DEVICE, distance)
            self._uploading.add(chunk.index)

    def cancel(self) -> None:
        """Give back the memory of shards that were uploaded and not used."""
        while self._uploading:
            if (unused := self._chunks.get(self._uploading.pop())) is not None:
                unused.weights.return_home()
        self._last = None

    def _upcoming(self, moments: int) -> Iterator[tuple[int, ShardedChunk]]:
        """The chunks of the next moments that have no full buffer, each with its distance."""
        for distance, index in enumerate(self._context.pool.trace.upcoming(moments)):
            chunk = self._chunks.get(index)
            if isinstance(chunk, ShardedChunk) and chunk.lease is None:
                yield distance, chunk
