"""The gradients that wait for their reduce, and the reduces that are in flight."""

import collections
import contextlib
from collections.abc import Iterator

import torch
from torch import Tensor

from ignite_zero import _torch
from ignite_zero._sharding.chunk import Chunk, Chunks
from ignite_zero._sharding.context import ChunkContext
from ignite_zero._sharding.norms import Norms, gradient_norms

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
        self._waiting: dict[int, int] = {}  # for each chunk with gradients, the members that may yet add one
        self._in_flight: collections.deque[tuple[int, Iterator[None]]] = collections.deque()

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
                "Call optimizer.backward(loss), or attach ZeroUpdate."
            )

    def add(self, chunk: Chunk, index: int, gradient: Tensor) -> Iterator[Chunk]:
        """Take one parameter's gradient from autograd."""
        context, gradients = self._context, chunk.gradients
        self.arrivals, self.synced = self.arrivals + 1, False
        self.norms.clear()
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
        self._waiting[chunk.index] = -1

    def complete(self, other_than: Chunk) -> Chunk | None:
        """A chunk that has all of its gradients, whose reduce can share a gather's meeting."""
        ready = (index for index, missing in self._waiting.items() if not missing and index != other_than.index)
        return self._chunks.get(next(ready, -1))

    def remaining(self) -> Iterator[Chunk]:
        return self._take(sorted(self._waiting, reverse=True))

    def _older(self) -> Iterator[Chunk]:
        """Before another chunk starts to wait: those that are complete, and those that have waited too long."""
        yield from self._take([index for index, missing in self._waiting.items() if not missing])
        waiting = []
        for index in self._waiting:
            if not self._chunks[index].persistent:
                waiting.append(index)
            elif self._context.backend.sums_small_gradients:
                self._chunks[index].gradients.sum_locally()
        yield from self._take(waiting[: max(len(waiting) + 1 - _MOST_WAITING, 0)])

    def _take(self, indices: list[int]) -> Iterator[Chunk]:
        for index in indices:
            del self._waiting[index]
            if (chunk := self._chunks.get(index)) is not None and chunk.gradients.arrived:
                yield chunk

    def has_deferred(self) -> bool:
        return self._context.config.stage == 1 and any(chunk.gradients.deferred for chunk in self._chunks.values())

    # Called on all ranks at once

    def reduce(self, chunk: Chunk, members: int, contribute: bool) -> None:
        self.norms.clear()
        self.served += not contribute
        if contribute:
            self._waiting.pop(chunk.index, None)
        self._advance()
        if any(index == chunk.index for index, _ in self._in_flight):
            self.finish_reduces()
        self._in_flight.append((chunk.index, chunk.gradients.reduce(members, contribute)))
        self._context.pool.moment(f"reduce {chunk.members[0].name}")
        if not self._context.transport.overlaps:
            self._advance()

    def sync(self) -> None:
        """Reduce what ``no_sync`` has held back on any rank, and finish every reduce."""
        label, group = "the reduce after no_sync", self._context.group
        if self._context.config.stage == 1 and group.union(label, self.has_deferred()):
            for chunk in self._chunks.in_order():
                if members := group.union(label, chunk.gradients.unreduced):
                    self.reduce(chunk, members, contribute=True)
        self.synced = True
        self.finish_reduces()

    def compute_norms(self, order: float) -> None:
        self.sync()
        self.norms[order] = gradient_norms(self._context, self._chunks.in_order(), order)

    # After a reduce

    def finish_reduces(self) -> None:
        while self._in_flight:
            with _torch.internal_ops():
                self._advance()

    def before_change(self) -> None:
        """Called before the gradient shards are cleared or edited."""
        self.finish_reduces()
        self.norms.clear()

    def clear(self, chunk: Chunk, members: int) -> None:
        if members := members & (chunk.gradients.reduced | chunk.gradients.unreduced):
            self.before_change()
            chunk.gradients.clear(members)

    def _advance(self) -> None:
        for _ in range(len(self._in_flight)):
            index, rest = self._in_flight.popleft()
            if next(rest, True) is None:
                self._in_flight.append((index, rest))
