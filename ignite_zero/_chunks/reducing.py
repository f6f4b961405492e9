"""When gradients are reduced, and what happens at the end of a backward pass."""

from __future__ import annotations

import collections
import contextlib
import weakref
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from ignite_zero import _torch
from ignite_zero._chunks.actions import Action, pack_float
from ignite_zero._transfer.ballot import Ballot, Phase

if TYPE_CHECKING:
    from ignite_zero._chunks.chunk import Chunk
    from ignite_zero._chunks.owner import Owner

_MOST_WAITING = 2  # chunks that may wait for an unused parameter's gradient before they are reduced without it
_loss_scales: list[float] = []
_passes: weakref.WeakValueDictionary[int, _Pass] = weakref.WeakValueDictionary()


@contextlib.contextmanager
def scaled_loss(scale: float) -> Iterator[None]:
    """Gradients that arrive meanwhile, for any model, are divided by ``scale``. So stored ones are always true."""
    _loss_scales.append(scale)
    try:
        yield
    finally:
        _loss_scales.pop()


class _Pass:
    """The models that one backward has touched. Autograd owns this, so a backward that fails leaves nothing behind."""

    def __init__(self) -> None:
        self.owners: dict[Owner, None] = {}

    def _carry_over(self, *_: object) -> None:
        while self.owners:
            take_part(self.owners.popitem()[0])

    def __call__(self) -> None:
        owners = list(self.owners)
        if (node := _torch.running_node()) is not None:  # a reentrant checkpoint: the outer backward goes on
            node.register_hook(self._carry_over)
            return
        with _torch.plumbing():
            for owner in owners:
                owner.reducer.flush(owner)
            for owner in {owner.team: owner for owner in owners}.values():
                owner.fence(Phase.BACKWARD_END, "the end of backward")
            for owner in owners:
                owner.reducer.land()
                owner.gatherer.release_all(owner)


def take_part(owner: Owner) -> None:
    """Have the running backward end with this model's last reduces, and a fence."""
    task = _torch.backward_id()
    if task != -1 and task != owner.reducer.task:
        owner.reducer.task = task
        current = _passes.get(task)
        if current is None:
            current = _passes[task] = _Pass()
            _torch.after_backward(current)
        current.owners[owner] = None


class Reducer:
    def __init__(self) -> None:
        self.deferring = 0
        self._unsettled = False
        self.task = -1  # the backward that it last took part in
        self.served = 0  # reduces that only other ranks asked for
        self._waiting: dict[int, int] = {}  # for each chunk with contributions, the members that may yet add one
        self._landings: collections.deque[tuple[int, Iterator[None]]] = collections.deque()
        self._norms: dict[float, dict[int, Tensor]] = {}

    def deposit(self, chunk: Chunk, index: int, gradient: Tensor) -> None:
        """Take one parameter's gradient from autograd."""
        owner, gradients = chunk.owner, chunk.gradients
        if gradient.layout != torch.strided:
            raise RuntimeError(
                f"{chunk.members[index].name!r} got a sparse gradient, which cannot be sharded. "
                "Build the layer with sparse=False."
            )
        if owner.config.precision == "fp16" and not _loss_scales:
            raise RuntimeError(
                "With precision='fp16' the loss must be scaled, which a bare loss.backward() does not do. "
                "Call optimizer.backward(loss), or attach ZeroUpdate."
            )
        take_part(owner)
        owner.backwards += 1
        self._unsettled = True
        self._norms.clear()
        gradients.add(index, gradient, _loss_scales[-1] if _loss_scales else 1.0)
        if self.deferring and owner.config.stage == 1 and owner.team.size > 1 and gradients.defer():
            return
        if chunk.index not in self._waiting:
            self._make_way(owner)
            self._waiting[chunk.index] = gradients.trainable()
        self._waiting[chunk.index] &= ~gradients.arrived
        # A sharded chunk waits until the next is used: it may be called again, and the two can share a meeting.
        if chunk.resident and not self._waiting[chunk.index]:
            self._ask(owner, chunk.index)

    def keep(self, chunk: Chunk, index: int, gradient: Tensor) -> None:
        """Take a gradient that is there before any backward. The next flush reduces it."""
        chunk.gradients.add(index, gradient, 1.0)
        self._waiting[chunk.index] = -1

    def complete(self, other_than: int) -> int | None:
        """A chunk that has all of its gradients, for a gather to take along."""
        return next((index for index, missing in self._waiting.items() if not missing and index != other_than), None)

    def _make_way(self, owner: Owner) -> None:
        while (index := self.complete(-1)) is not None:
            self._ask(owner, index)
        waiting = []
        for index in self._waiting:
            chunk = owner.chunks[index]
            if not chunk.persistent:
                waiting.append(index)
            elif owner.device.type == "cpu":
                # Its small gradients would sit in the holes that large ones leave in the heap, and prevent their reuse.
                chunk.gradients.fold()
        for index in waiting[: max(len(waiting) + 1 - _MOST_WAITING, 0)]:
            self._ask(owner, index)

    def flush(self, owner: Owner) -> None:
        for index in sorted(self._waiting, reverse=True):
            self._ask(owner, index)

    def _ask(self, owner: Owner, index: int) -> None:
        del self._waiting[index]
        chunk = owner.chunks.get(index)
        if chunk is not None and chunk.gradients.arrived:
            ballot = Ballot(Phase.BACKWARD, 1 - 2 * index, owner.number, Action.REDUCE, index)
            owner.ask(ballot._replace(bits=chunk.gradients.unreduced), f"the reduce of {chunk.name}")

    # Called on all ranks at once

    def reduce(self, chunk: Chunk, members: int, contribute: bool) -> None:
        self._norms.clear()
        self.served += not contribute
        if contribute:
            self._waiting.pop(chunk.index, None)
        self._advance()
        if any(index == chunk.index for index, _ in self._landings):
            self.land()
        self._landings.append((chunk.index, chunk.gradients.reduce(members, contribute)))
        chunk.owner.account.moment(f"reduce {chunk.members[0].name}")
        if not chunk.owner.transport.overlaps:
            self._advance()

    def reduce_deferred(self, owner: Owner) -> None:
        """Reduce what ``no_sync`` has held back on any rank, and wait for every reduce to land."""
        label, chunks = "the reduce after no_sync", owner.all_chunks()
        if owner.config.stage == 1 and owner.team.union(label, self.has_deferred(owner), owner.timeout):
            for chunk in chunks:
                if members := owner.team.union(label, chunk.gradients.unreduced, owner.timeout):
                    self.reduce(chunk, members, contribute=True)
        self._unsettled = False
        self.land()

    def compute_norms(self, owner: Owner, order: float) -> dict[int, Tensor]:
        """By chunk, the norm of each member's whole gradient, on the device and without waiting for it."""
        self.reduce_deferred(owner)
        chunks = [chunk for chunk in owner.all_chunks() if chunk.gradients.reduced]
        wide = any(chunk.master.dtype in (torch.float64, torch.complex128) for chunk in chunks)
        dtype, columns = torch.float64 if wide else torch.float32, []
        for chunk in reversed(chunks):  # as they arrive on the host, if they are offloaded
            with chunk.gradients.pieces(-1) as pieces:
                columns.append(_norms(pieces, len(chunk.members), order, dtype, owner.device))
        norms: Any = ()
        if chunks:
            mine = torch.cat([column.to(owner.device) for column in reversed(columns)])
            rows = mine.new_empty(owner.transport.size, len(mine))
            owner.transport.gather(mine, rows.view(-1), owner.job("norm", chunks[0])).wait()
            norms = torch.linalg.vector_norm(rows, order, dim=0).split([len(chunk.members) for chunk in chunks])
        self._norms[order] = {chunk.index: column for chunk, column in zip(chunks, norms)}
        return self._norms[order]

    # For readers and writers

    def has_deferred(self, owner: Owner) -> bool:
        return owner.config.stage == 1 and any(chunk.gradients.deferred for chunk in owner.all_chunks())

    def settle(self, owner: Owner) -> None:
        """Before an edit: have every rank's contributions in the shards, also those of one with more micro-batches."""
        self.flush(owner)
        if self._unsettled and (self.has_deferred(owner) or not owner.in_lockstep):
            self.read(owner, Action.SETTLE, 0, 0, "an edit of the gradients")
        self.land()

    def norms(self, owner: Owner, order: float) -> dict[int, Tensor]:
        if order not in self._norms:
            self.read(owner, Action.NORMS, 0, pack_float(order), "the gradient norm")
        return self._norms[order]

    def read(self, owner: Owner, action: Action, place: int, argument: int, label: str) -> Any:
        """Such a request comes after backward, so that it counts a rank that runs more micro-batches than this."""
        self.flush(owner)
        served = self.served
        result, unanimous = owner.ask(Ballot(Phase.GRADIENT_READ, place, owner.number, action, argument), label)
        if self.served != served and not unanimous:
            raise RuntimeError(
                f"This rank alone is at {label}, and the others have gone on to another backward. "
                "Read gradients on every rank, or log them with ZeroStatsHandler."
            )
        return result

    def changed(self) -> None:
        """Before the shards are cleared or edited."""
        self.land()
        self._norms.clear()

    def land(self) -> None:
        while self._landings:
            with _torch.plumbing():
                self._advance()

    def _advance(self) -> None:
        for _ in range(len(self._landings)):
            index, landing = self._landings.popleft()
            if next(landing, True) is None:
                self._landings.append((index, landing))


def _norms(pieces: dict[int, Tensor], count: int, order: float, dtype: torch.dtype, device: torch.device) -> Tensor:
    if not pieces:
        return torch.zeros(count, dtype=dtype, device=device)
    tensors = list(pieces.values())
    found = dict(zip(pieces, _torch.foreach_norm(tensors, order, dtype=None if tensors[0].is_complex() else dtype)))
    zero = torch.zeros((), dtype=dtype, device=tensors[0].device)
    return torch.stack([found.get(index, zero) for index in range(count)]).to(dtype)
