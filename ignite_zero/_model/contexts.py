"""``gathered`` and ``join``."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping

from torch import Tensor, nn

from ignite_zero import _torch
from ignite_zero._chunks.chunk import Chunk
from ignite_zero._chunks.collect import broadcast
from ignite_zero._chunks.owner import Owner, owners_of
from ignite_zero._model.parameters import Sharded, bind
from ignite_zero._model.slots import Slot, slot_of


@contextlib.contextmanager
def join(model: nn.Module) -> Iterator[None]:
    """Context in which ranks may call the model different numbers of times. Enter it on every rank.

    A rank that is done stays at the end of the block, and serves the others until they are too.

    Examples:
        >>> model = torch.nn.Linear(4, 4)
        >>> with join(model), torch.no_grad():
        ...     outputs = [model(batch) for batch in torch.ones(3, 4)]
    """
    owners = owners_of(model)
    for owner in owners:
        owner.joined += 1
    try:
        yield
    finally:
        for owner in owners:
            owner.joined -= 1
    _meet(owners, "the end of join()")
    for owner in owners:
        owner.gatherer.release_all(owner)


def _meet(owners: list[Owner], label: str) -> None:
    for owner in {owner.team: owner for owner in owners}.values():
        owner.team.vote(label, 0, owner.timeout)


@contextlib.contextmanager
def gathered(module: nn.Module, write: bool = False) -> Iterator[None]:
    """Context in which a module's weights are ordinary, whole tensors. Enter it on every rank.

    They do not count against ``max_live_parameters``, and calls inside it need not match between ranks.

    Args:
        module: a sharded model, or any part of one.
        write: keep rank 0's edits. Without it, an edit raises on leaving.

    Examples:
        >>> model = torch.nn.Linear(4, 4)
        >>> with gathered(model, write=True), torch.no_grad():
        ...     _ = model.weight.mul_(2)
    """
    owners = owners_of(module)
    members = {slot: parameter for parameter in module.parameters() if (slot := slot_of(parameter))}
    _meet(owners, "the start of gathered()")
    with contextlib.ExitStack() as stack:
        for chunk in dict.fromkeys(slot.chunk for slot in members):
            chunk.notice_edits()
            stack.enter_context(_held(chunk))
        for slot, parameter in members.items():
            if isinstance(parameter, Sharded):
                bind(parameter, slot, whole=True)
                stack.callback(_shard_again, parameter, slot)
        yield
        _settle_edits(owners, {slot: each for slot, each in members.items() if slot_of(each) == slot}, write)


def _shard_again(parameter: Tensor, slot: Slot) -> None:
    if slot_of(parameter) == slot:  # unless it has been resized meanwhile
        bind(parameter, slot, whole=False)


@contextlib.contextmanager
def _held(chunk: Chunk) -> Iterator[None]:
    chunk.exempt += 1
    chunk.pins += 1
    try:
        if not chunk.resident:
            with _torch.plumbing():
                chunk.owner.gatherer.pin(chunk)
            chunk.pins -= 1
        chunk.open_to_all += 1
        try:
            yield
        finally:
            chunk.open_to_all -= 1
    finally:
        chunk.exempt -= 1
        chunk.pins -= 1
        if not chunk.pins:
            chunk.release()


def _settle_edits(owners: list[Owner], members: Mapping[Slot, Tensor], write: bool) -> None:
    if not owners:
        return
    team, timeout = owners[0].team, owners[0].timeout
    edited = [slot.member.name for slot, parameter in members.items() if slot.chunk.edited(slot.member, parameter)]
    anywhere = [name for each in team.share("the end of gathered()", edited, timeout) for name in each]
    with _torch.plumbing():
        for slot in members:
            chunk, member = slot.chunk, slot.member
            # With write, all are sent: an edit through numpy leaves no trace. A resident weight that was edited
            # without it has no other copy to go back to, so the ranks at least stay equal.
            if write or (chunk.resident and member.name in anywhere):
                chunk.commit(member, broadcast(chunk.owner.team, chunk.window(member), timeout))
                chunk.edited(member, members[slot])
    if anywhere and not write:
        raise RuntimeError(f"{anywhere[0]!r} was edited inside gathered(). To keep rank 0's edits, pass write=True.")
