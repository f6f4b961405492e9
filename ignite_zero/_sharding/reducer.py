"""The gradients that wait for their reduce, and the reduces that are in flight."""

import collections
import contextlib
import functools
import operator
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from ignite_zero import _torch
from ignite_zero._comm.streams import Transfer
from ignite_zero._sharding.chunk import Chunk, Chunks
from ignite_zero._sharding.context import ChunkContext
from ignite_zero._sharding.gradients import ALL_MEMBERS, Gradients
from ignite_zero._sharding.idle import IdleBackwards
from ignite_zero._sharding.norms import Norms, whole_norms

_MOST_WAITING = 2  # chunks that may wait for an unused parameter's gradient before they are reduced without it
_loss_scales: list[float] = []


@contextlib.contextmanager
def scaled_loss(scale: float) -> Iterator[None]:
    """Divide by ``scale`` the gradients that arrive meanwhile for any model, so that stored ones are never scaled."""
    _loss_scales.append(scale)
    try:
        yield
    finally:
        _loss_scales.pop()


class Reducer:
    """Decides when each chunk of a model is reduced.

    Some methods yield the chunks that are due. The caller asks for each chunk's reduce before it takes the next.

    Attributes:
        deferring: the number of ``no_sync`` blocks that are open.
        arrivals: rises whenever a backward brings this rank a gradient.
        served: the count of reduces that only other ranks asked for.
        synced: whether the shards are known to hold every rank's gradients.
        norms: the gradients' norms by their order, for as long as no gradient changes.
    """

    def __init__(self, context: ChunkContext, chunks: Chunks) -> None:
        self._context = context
        self._chunks = chunks
        self.deferring = 0
        self.arrivals = 0
        self.served = 0
        self.synced = True
        self.norms: dict[float, Norms] = {}
        has_meetings = context.group.connection.link.real and not context.config.lockstep
        self._idle = IdleBackwards(context.group.coordinator) if has_meetings else None
        self._with_gradients: set[int] = set()  # the indices of the chunks that have any gradient
        self._stepped = False  # whether a step has used the gradients, and they have yet to be cleared
        self._waiting: dict[int, int] = {}  # for each chunk that waits for its reduce, the members yet to arrive
        # The chunk's index, its elements and the transfer, for each reduce in flight, the oldest first.
        self._in_flight: collections.deque[tuple[int, int, Transfer]] = collections.deque()

    # Before a reduce

    def check(self, name: str, gradient: Tensor) -> None:
        """Refuse a gradient that cannot be taken."""
        if gradient.layout != torch.strided:
            raise RuntimeError(
                f"{name!r} got a sparse gradient, which cannot be sharded. Build the layer with sparse=False."
            )
        if self._context.config.precision == "fp16" and not _loss_scales:
            raise RuntimeError(
                "With precision='fp16' the loss must be scaled, which a bare loss.backward() does not do. "
                "Call optimizer.backward(loss), or attach ZeroUpdate. If a trainer calls backward() for you, as "
                "MONAI's do, set precision='bf16', or leave precision out and use the trainer's own amp=True."
            )

    def add(self, chunk: Chunk, index: int, gradient: Tensor) -> Iterable[Chunk]:
        """Take one parameter's gradient from autograd, and return the chunks that are now due."""
        gradients = chunk.gradients
        self.arrivals += 1
        self.synced = False
        self.norms.clear()
        self._with_gradients.add(chunk.index)
        gradients.add(index, gradient, _loss_scales[-1] if _loss_scales else 1.0)
        may_defer = self.deferring and self._context.config.stage == 1 and self._context.group.size > 1
        if may_defer and gradients.defer():
            return ()
        if chunk.index not in self._waiting:
            return self._start_waiting(chunk)
        return self._note_arrival(chunk)

    def _start_waiting(self, chunk: Chunk) -> Iterator[Chunk]:
        """Yield the chunks that are due now that ``chunk`` has its first gradient."""
        yield from self._older()
        self._waiting[chunk.index] = chunk.gradients.trainable()
        yield from self._note_arrival(chunk)

    def _note_arrival(self, chunk: Chunk) -> Iterable[Chunk]:
        """Stop waiting for the members that have their gradients, and return the chunk if that makes it due.

        A complete sharded chunk still waits until the next chunk is used. Its block may have been called twice, and its
        reduce can share a meeting with the next gather.
        """
        missing = self._waiting[chunk.index] & ~chunk.gradients.arrived
        self._waiting[chunk.index] = missing
        return self._take([chunk.index]) if chunk.resident and not missing else ()

    def add_earlier(self, chunk: Chunk, index: int, gradient: Tensor) -> None:
        """Take a gradient from before the model was sharded. Its chunk is among those that ``remaining`` yields."""
        chunk.gradients.add(index, gradient, 1.0)
        self.put_off(chunk)

    def put_off(self, chunk: Chunk) -> None:
        """Delay a chunk's reduce, by making it wait as if all of its gradients were yet to come."""
        self._waiting[chunk.index] = ALL_MEMBERS

    def complete(self, other_than: Chunk) -> Chunk | None:
        """Return a chunk that has all of its gradients, whose reduce can share a gather's meeting."""
        for index, missing in self._waiting.items():
            if not missing and index != other_than.index:
                return self._chunks.get(index)
        return None

    def remaining(self) -> Iterator[Chunk]:
        """Yield all chunks that wait, in backward's order."""
        return self._take(sorted(self._waiting, reverse=True))

    def _older(self) -> Iterator[Chunk]:
        """Yield the chunks that are due as another starts to wait: complete ones, and any that have waited too long."""
        complete = []
        for index, missing in self._waiting.items():
            if not missing:
                complete.append(index)
        if complete:
            yield from self._take(complete)
        waiting = []
        for index in self._waiting:
            chunk = self._chunks[index]
            if not chunk.persistent:
                waiting.append(index)
            elif self._context.backend.sums_small_gradients:
                chunk.gradients.sum_locally()
        excess = len(waiting) + 1 - _MOST_WAITING
        if excess > 0:
            yield from self._take(waiting[:excess])

    def _take(self, indices: list[int]) -> Iterator[Chunk]:
        """Stop these chunks from waiting, and yield those that have a gradient to reduce."""
        for index in indices:
            del self._waiting[index]
            chunk = self._chunks.get(index)
            if chunk is not None and chunk.gradients.arrived:
                yield chunk

    def has_deferred(self) -> bool:
        """Return whether ``no_sync`` has held back any gradient on this rank."""
        return self._context.config.stage == 1 and any(chunk.gradients.deferred for chunk in self._chunks.values())

    # Called on all ranks at once

    def reduce(self, chunk: Chunk, members: int, contribute: bool, wide: bool) -> None:
        """Start a chunk's reduce. The arguments are those of ``Gradients.reduce``."""
        self.norms.clear()
        self.synced = False
        self._with_gradients.add(chunk.index)
        if contribute:
            self._waiting.pop(chunk.index, None)
        else:
            self.served += 1
        while self._in_flight and not self._has_room_for(chunk):
            self._in_flight.popleft()[2].wait()
        self._in_flight.append((chunk.index, chunk.numel, chunk.gradients.reduce(members, contribute, wide)))
        self._context.pool.moment(f"reduce {chunk.members[0].name}")
        if not (self._context.transport.overlaps or self._context.pool.streams.real):
            self.finish_reduces()

    def _has_room_for(self, chunk: Chunk) -> bool:
        """Return whether a chunk's reduce may start beside those in flight.

        A second reduce keeps the link between devices busy, but it takes buffers.
        """
        context = self._context
        oldest_index, oldest_numel, _ = self._in_flight[0]
        both_fit = len(self._in_flight) == 1 and oldest_numel + chunk.numel <= 2 * context.chunk_size
        return both_fit and oldest_index != chunk.index and context.pool.streams.real and not context.pool.budgeted

    def share_deferred(self) -> None:
        """Tell each other which gradients ``no_sync`` has held back, so that ``p.grad`` exists on all ranks or none."""
        mine = {index: chunk.gradients.deferred for index, chunk in self._chunks.items()}
        everyone = self._context.group.gather("the end of backward", mine)
        for index, chunk in self._chunks.items():
            chunk.gradients.elsewhere = functools.reduce(operator.or_, [masks.get(index, 0) for masks in everyone])
        self.synced = False

    def sync(self, deferred: bool | None = None) -> None:
        """Reduce what ``no_sync`` has held back on any rank, and finish every reduce.

        Args:
            deferred: whether any rank has held a gradient back. By default the ranks meet to find out.
        """
        label = "the reduce after no_sync"
        group = self._context.group
        may_defer = self._context.config.stage == 1
        if may_defer and deferred is None:
            deferred = bool(group.union(label, self.has_deferred()))
        if may_defer and deferred:
            for chunk in self._chunks.in_order():
                members = group.union(label, chunk.gradients.unreduced)
                if members:
                    self.reduce(chunk, members, contribute=True, wide=True)
        self.synced = True
        self.finish_reduces()

    def compute_norms(self, order: float) -> None:
        """Enter the norms of all whole gradients in ``norms``. ``sync`` must have been called."""
        context = self._context
        chunks = [chunk for chunk in self._chunks.in_order() if chunk.gradients.reduced]
        piece_norms = Gradients.norms([chunk.gradients for chunk in chunks], order)
        mine = {chunk.index: norms for chunk, norms in zip(chunks, piece_norms)}
        job = context.job(-1, "the gradients", "norm")
        self.norms[order] = whole_norms(mine, order, context.device, context.transport, job) if mine else {}

    # After a reduce

    def finish_reduces(self) -> None:
        while self._in_flight:
            with self._context, _torch.internal_ops():
                self._in_flight.popleft()[2].wait()

    def before_change(self) -> None:
        """Prepare for the gradient shards to be cleared or edited."""
        self.finish_reduces()
        self.norms.clear()

    def clear(self, chunk: Chunk, members: int) -> None:
        """Drop the gradients of some of a chunk's members."""
        members &= chunk.gradients.reduced | chunk.gradients.unreduced | chunk.gradients.elsewhere
        if members:
            self.before_change()
            chunk.gradients.clear(members)
        if chunk.index in self._with_gradients and not (chunk.gradients.reduced or chunk.gradients.unreduced):
            self._with_gradients.remove(chunk.index)
            if self._idle and not self._with_gradients:
                self._stepped = False
                self._idle.take()

    def note_step(self) -> None:
        self._stepped = bool(self._with_gradients)

    def take_idle_backwards(self) -> int:
        """Return how many backwards have reached no sharded model here, since the last call, clearing or rendezvous.

        A backward that comes between a step and the clearing belongs to something else, such as a saliency map.
        """
        return self._idle.take() if self._idle and not self._stepped else 0
