"""The sources behind a parameter and its gradient."""

from __future__ import annotations

import contextlib
import dataclasses
import math
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from ignite_zero import _torch
from ignite_zero._chunks.actions import Action
from ignite_zero._chunks.chunk import Chunk
from ignite_zero._chunks.member import Member, checksum
from ignite_zero._model.remote import Remote, aten, is_entire
from ignite_zero._transfer.ballot import Ballot, Phase, digest

resident_parameters: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()
"""By their storage, so that ``.data``, ``.detach()`` and views of one can be recognised."""


def slot_of(tensor: Tensor) -> Slot | None:
    slot = vars(tensor).get("_zero")
    return slot if isinstance(slot, Slot) else None


@dataclasses.dataclass(frozen=True, slots=True)
class Slot:
    """One parameter's weights."""

    chunk: Chunk
    index: int

    @property
    def member(self) -> Member:
        return self.chunk.members[self.index]

    @contextlib.contextmanager
    def whole(self, write: bool) -> Iterator[Tensor]:
        chunk, member = self.chunk, self.member
        with _torch.plumbing():
            chunk.owner.gatherer.pin(chunk)
        try:
            assert chunk.flat is not None
            yield chunk.flat[member.offset : member.offset + member.numel]
            if write:
                with _torch.plumbing():
                    chunk.commit(member, chunk.window(member))
        finally:
            chunk.owner.gatherer.unpin(chunk)

    def has_piece(self) -> bool:
        self.chunk.owner.check_alive()
        return not self.chunk.pins

    def piece(self) -> Tensor:
        self.chunk.notice_edits()
        return self.chunk.master.read(self.member.low, self.member.high)

    def piece_for(self, operand: Tensor) -> Tensor:
        """A resident 16-bit weight stands for its master, as a sharded one does."""
        parameter = resident_parameters.get(_torch.storage_id(operand))
        slot = None if parameter is None else slot_of(parameter)
        if parameter is not None and slot and slot.member.cut_like(self.member) and operand.is_set_to(parameter):
            return slot.piece()
        return self.member.piece_of(operand)

    def edit(self, mark: int, overwrite: bool) -> contextlib.AbstractContextManager[Tensor]:
        self.chunk.release()
        return self.chunk.edit(self.member, mark if overwrite else digest(self.member.mark, mark), read=not overwrite)

    def shortcut(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        return NotImplemented

    def master(self) -> Tensor:
        """The whole weight in full precision, on the CPU. The other ranks serve it."""
        chunk = self.chunk
        chunk.owner.check_alive()
        chunk.notice_edits()
        ballot = Ballot(Phase.READ, chunk.index, chunk.owner.number, Action.MASTER, self.index)
        return chunk.owner.ask(ballot, f"state_dict(), for {self.member.name!r}")


@dataclasses.dataclass(frozen=True, slots=True)
class GradientSlot:
    """One parameter's gradient, from one clearing to the next."""

    chunk: Chunk
    index: int
    cleared: int

    @property
    def member(self) -> Member:
        return self.chunk.members[self.index]

    def _check(self) -> None:
        self.chunk.owner.check_alive()
        if self.cleared != self.member.cleared:
            raise RuntimeError(
                f"This gradient of {self.member.name!r} has been cleared since it was taken, and its memory is in "
                "use again. To keep a gradient, take p.grad.clone()."
            )

    @contextlib.contextmanager
    def whole(self, write: bool) -> Iterator[Tensor]:
        self._check()
        chunk, member, owner = self.chunk, self.member, self.chunk.owner
        with _torch.plumbing():
            label = f"a read of the gradient of {member.name!r}"
            flat = member.flatten(owner.reducer.read(owner, Action.GRADIENT, chunk.index, self.index, label))
            flat = flat.to(owner.device)
        yield flat
        if write:
            with _torch.plumbing(), self.edit(checksum(flat), overwrite=True) as piece:
                piece.copy_(flat[member.span.start : member.span.stop])

    def has_piece(self) -> bool:
        self._check()
        self.chunk.owner.reducer.settle(self.chunk.owner)
        return True

    def piece(self) -> Tensor:
        assert self.chunk.gradients.store is not None
        return self.chunk.gradients.store.read(self.member.low, self.member.high)

    def piece_for(self, operand: Tensor) -> Tensor:
        return self.member.piece_of(operand)

    def edit(self, mark: int, overwrite: bool) -> contextlib.AbstractContextManager[Tensor]:
        return self.chunk.gradients.edit(self.index, mark, read=not overwrite)

    def shortcut(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """What torch's clipping and its ``GradScaler`` do to gradients, done on the pieces."""
        if func is aten._amp_foreach_non_finite_check_and_unscale_.default:
            return _unscale(*args)
        listed = func is aten._foreach_norm.Scalar
        if (listed or func is aten.linalg_vector_norm.default) and not any(map(bool, args[2:])):
            tensor, order = args[0][0] if listed else args[0], float(args[1]) if len(args) > 1 else 2.0
            if 0 < order <= math.inf and is_entire(tensor) and kwargs.keys() <= {"dtype"}:
                self._check()
                owner = self.chunk.owner
                norm = owner.reducer.norms(owner, order)[self.chunk.index][self.index]
                norm = norm.to(kwargs.get("dtype") or tensor.dtype.to_real(), copy=True)
                return [norm] if listed else norm
        return NotImplemented


def _unscale(gradients: list[Tensor], found_inf: Tensor, inverse_scale: Tensor) -> None:
    """An overflow in any rank's piece is reported on all, so that their scalers stay equal."""
    found: dict[torch.device, tuple[Tensor, Tensor]] = {}
    for gradient in gradients:
        source = gradient._zero if isinstance(gradient, Remote) and gradient._zero.has_piece() else None
        with source.edit(1, overwrite=False) if source else contextlib.nullcontext(gradient) as piece:
            if piece.device not in found:
                found[piece.device] = torch.zeros_like(found_inf, device=piece.device), inverse_scale.to(piece.device)
            _torch.unscale_and_check([piece], *found[piece.device])
    owner = vars(gradients[0])["_zero"].chunk.owner
    overflow = any(flag.item() for flag, _ in found.values())
    if owner.team.vote("GradScaler.unscale_()", overflow, owner.timeout):
        found_inf.fill_(1)
