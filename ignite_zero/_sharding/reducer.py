"""The gradients that wait for their reduce, and the reduces that are in flight."""

import collections
import contextlib
import functools
import operator
from collections.abc import Iterator

import torch
from torch import Tensor

from ignite_zero import _torch
from ignite_zero._comm.streams import Transfer
from ignite_zero._sharding.chunk import Chunk, Chunks
from ignite_zero._sharding.context import ChunkContext
from ignite_zero._sharding.gradients import Gradients
from ignite_zero._sharding.idle import IdleBackwards
from ignite_zero._sharding.norms import Norms, whole_norms

_MOST_WAITING = 2  # chunks that may wait for an unused parameter's gradient before they are reduced without it
_loss_scales: list[float] = []


@contextlib.contextmanager
def scaled_loss(scale: float) -> Iterator[None]:
    """Divide the gradients that arrive meanwhile, for any model, by ``scale``. So stored ones are always true."""
    _loss_scales.append(scale)
    try:
        yield
    finally:
        _loss_scales.pop()


class Reducer:
    """Methods that yield chunks hand over those that are due. The caller asks for each reduce before it goes on.

    Attributes:
        deferring: the number of ``no_sync`` blocks that are open.
        arrivals: rises whenever a backward brings this rank a gradient.
        served: the count of reduces that only other ranks asked for.
        synced: whether the shards are known to hold every rank's gradients.
        norms: by their order, for as long as no gradient changes.
    """

    def __init__(self, context: ChunkContext, chunks: Chunks) -> None:
        self._context, self._chunks = context, chunks
        self.deferring = self.arrivals = self.served = 0
        self.synced = True
        self.norms: dict[float, Norms] = {}
        self._idle = IdleBackwards() if context.group.connection.link.real and not context.config.lockstep else None
        self._with_gradients: set[int] = set()  # the indices of such chunks
        self._stepped = False  # whether a step has used the gradients, and they have yet to be cleared
        self._waiting: dict[int, int] = {}  # for each chunk with gradients, the members that may yet add one
        self._in_flight: collections.deque[tuple[int, int, Transfer]] = collections.deque()  # index, numel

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

    def add(self, chunk: Chunk, index: int, gradient: Tensor) -> Iterator[Chunk]:
        """Take one parameter's gradient from autograd."""
        context, gradients = self._context, chunk.gradients
        self.arrivals, self.synced = self.arrivals + 1, False
        self.norms.clear()
        self._with_gradients.add(chunk.index)
        gradients.add(index, gradient, _loss_scales[-1] if _loss_scales else 1.0)
        if self.deferring and context.config.stage == 1 and context.group.size > 1 and gradients.defer():
            return
        if chunk.index not in self._waiting:
            yield from self._older()
            self._waiting[chunk.index] = gradients.trainable()
        self._waiting[chunk.index] &= ~gradients.arrived
        # A sharded chunk waits until the next is used: it may be called again, and the two can share a meeting.
        if chunk.resident and not self._waiting[chunk.index]:
            yield from self._take([chunk.index])

    def add_earlier(self, chunk: Chunk, index: int, gradient: Tensor) -> None:
        """Take a gradient from before the model was sharded. It is among the next ``remaining`` ones."""
        chunk.gradients.add(index, gradient, 1.0)
        self.put_off(chunk)

    def put_off(self, chunk: Chunk) -> None:
        """Have a chunk wait as if all of its gradients were yet to come."""
        self._waiting[chunk.index] = -1

    def complete(self, other_than: Chunk) -> Chunk | None:
        """A chunk that has all of its gradients, whose reduce can share a gather's meeting."""
        for index, missing in self._waiting.items():
            if not missing and index != other_than.index:
                return self._chunks.get(index)
        return None

    def remaining(self) -> Iterator[Chunk]:
        return self._take(sorted(self._waiting, reverse=True))

    def _older(self) -> Iterator[Chunk]:
        """Before another chunk starts to wait: those that are complete, and those that have waited too long."""
        yield from self._take([index for index, missing in self._waiting.items() if not missing])
        waiting = []
        for index in self._waiting:
            chunk = self._chunks[index]
            if not chunk.persistent:
                waiting.append(index)
            elif self._context.backend.sums_small_gradients:
                chunk.gradients.sum_locally()
        yield from self._take(waiting[: max(len(waiting) + 1 - _MOST_WAITING, 0)])

    def _take(self, indices: list[int]) -> Iterator[Chunk]:
        for index in indices:
            del self._waiting[index]
            if (chunk := self._chunks.get(index)) is not None and chunk.gradients.arrived:
                yield chunk

    def has_deferred(self) -> bool:
        return self._context.config.stage == 1 and any(chunk.gradients.deferred for chunk in self._chunks.values())

    # Called on all ranks at once

    def reduce(self, chunk: Chunk, members: int, contribute: bool, wide: bool) -> None:
        self.norms.clear()
        self.served, self.synced = self.served + (not contribute), False
        self._with_gradients.add(chunk.index)
        if contribute:
            self._waiting.pop(chunk.index, None)
        while self._in_flight and not self._has_room_for(chunk):
            self._in_flight.popleft()[2].wait()
        self._in_flight.append((chunk.index, chunk.numel, chunk.gradients.reduce(members, contribute, wide)))
        self._context.pool.moment(f"reduce {chunk.members[0].name}")
        if not (self._context.transport.overlaps or self._context.pool.streams.real):
            self.finish_reduces()

    def _has_room_for(self, chunk: Chunk) -> bool:
        """Whether a reduce may start beside those in flight. A second keeps a device's link busy, but takes buffers."""
        context, (index, numel, _) = self._context, self._in_flight[0]
        small = len(self._in_flight) == 1 and numel + chunk.numel <= 2 * context.chunk_size
        return small and index != chunk.index and context.pool.streams.real and not context.pool.budgeted

    def share_deferred(self) -> None:
        """Tell each other which gradients ``no_sync`` has held back, so that ``p.grad`` exists on all ranks or none."""
        mine = {index: chunk.gradients.deferred for index, chunk in self._chunks.items()}
        everyone = self._context.group.gather("the end of backward", mine)
        for index, chunk in self._chunks.items():
            chunk.gradients.elsewhere = functools.reduce(operator.or_, (each.get(index, 0) for each in everyone))
        self.synced = False

    def sync(self, deferred: bool | None = None) -> None:
        """Reduce what ``no_sync`` has held back on any rank, if that is not known already, and finish every reduce."""
        label, group = "the reduce after no_sync", self._context.group
        if self._context.config.stage == 1 and (
            group.union(label, self.has_deferred()) if deferred is None else deferred
        ):
            for chunk in self._chunks.in_order():
                if members := group.union(label, chunk.gradients.unreduced):
                    self.reduce(chunk, members, contribute=True, wide=True)
        self.synced = True
        self.finish_reduces()

    def compute_norms(self, order: float) -> None:
        """After ``sync``."""
        context, chunks = self._context, [chunk for chunk in self._chunks.in_order() if chunk.gradients.reduced]
        columns = Gradients.norms([chunk.gradients for chunk in chunks], order)
        mine = {chunk.index: column for chunk, column in zip(chunks, columns)}
        job = context.job(-1, "the gradients", "norm")
        self.norms[order] = whole_norms(mine, order, context.device, context.transport, job) if mine else {}

    # After a reduce

    def finish_reduces(self) -> None:
        while self._in_flight:
            with self._context, _torch.internal_ops():
                self._in_flight.popleft()[2].wait()

    def before_change(self) -> None:
        """Called before the gradient shards are cleared or edited."""
        self.finish_reduces()
        self.norms.clear()

    def clear(self, chunk: Chunk, members: int) -> None:
        if members := members & (chunk.gradients.reduced | chunk.gradients.unreduced | chunk.gradients.elsewhere):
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
        """Return how many backwards this rank has run without reaching the model, since the last clearing.

        One that comes between a step and the clearing belongs to something else, such as a saliency map.
        """
        return self._idle.take() if self._idle and not self._stepped else 0
