"""``state_dict()`` of a sharded model: whole and in full precision, or in parts."""

from __future__ import annotations

import contextvars
import functools
import math
import weakref
from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor, nn

from ignite_zero import _torch
from ignite_zero._chunks.chunk import Chunk
from ignite_zero._chunks.collect import collect
from ignite_zero._chunks.member import checksum
from ignite_zero._chunks.owner import WEIGHTS_DIFFER, Owner, owners_of
from ignite_zero._chunks.parts import Part
from ignite_zero._config import format_bytes
from ignite_zero._memory.tiers import host_capacity
from ignite_zero._model.parameters import Whole
from ignite_zero._model.slots import Slot, slot_of
from ignite_zero._transfer.ballot import digest
from ignite_zero._transfer.team import Team

_parts: contextvars.ContextVar[dict[Slot, Part] | None] = contextvars.ContextVar("parts", default=None)


def needs_collecting(parameter: Tensor) -> bool:
    """Otherwise this rank has the whole master, and it is the parameter itself."""
    slot = slot_of(parameter)
    return slot is not None and not (isinstance(parameter, Whole) and slot.chunk.master is slot.chunk.weights)


def check_room(nbytes: int, limit: Any, what: str, copies: int = 1) -> None:
    """``copies`` is the number of ranks on this host that would each hold ``nbytes``."""
    room = limit or host_capacity() / copies
    if nbytes > room:
        bound = f"host_memory={format_bytes(room)}" if limit else f"the {format_bytes(room)} of host memory it has"
        raise MemoryError(
            f"{what} needs {format_bytes(nbytes)} on one rank, more than {bound}. Save with ignite_zero's Checkpoint "
            "and a ShardedSaver, which gathers nothing."
        )


def part_bytes(parts: Iterable[Part]) -> int:
    return sum(math.prod(part.shape) * part.dtype.itemsize for part in parts)


def check_equal(owners: list[Owner], label: str) -> None:
    """A rendezvous that refuses to put a model together from shards that do not belong together."""
    for owner in owners:
        chunks = owner.all_chunks()
        if not owner.team.rendezvous(label, 0, functools.partial(_stamp, chunks), owner.timeout).differs:
            continue
        # Whole weights can be compared by value: one rank may have tried other weights and put these back.
        marks = {}
        for chunk in chunks:
            for member in chunk.members:
                with _torch.plumbing():
                    mark = checksum(chunk.window(member)) if chunk.resident else member.mark
                marks[f"the edits of {member.name!r}"] = f"digest {mark:x}"
        owner.team.require_equal(label, marks, f"That weight {WEIGHTS_DIFFER}", owner.timeout)
        for chunk in chunks:
            chunk.forget_edits()


def _stamp(chunks: list[Chunk]) -> int:
    return digest([chunk.stamp() for chunk in chunks])


# The hooks


def before_state_dict(module: nn.Module, prefix: str, keep_vars: bool) -> None:
    if prefix or keep_vars or _parts.get() is not None:
        return
    slots = [slot for each in module.parameters() if needs_collecting(each) and (slot := slot_of(each))]
    nbytes = part_bytes(slot.chunk.part(slot.member) for slot in slots if slot.member.consolidated is None)
    if nbytes:
        owner = slots[0].chunk.owner
        check_room(nbytes, owner.config.host_memory, "The model's whole state_dict()", owner.team.neighbours)


def after_state_dict(module: nn.Module, state: dict[str, Any], prefix: str, metadata: Any) -> None:
    parts = _parts.get()
    for name, parameter in _torch.own_parameters(module).items():
        key = prefix + name
        if parameter is None or not (slot := slot_of(parameter)) or state.get(key, parameter) is parameter:
            continue
        if parts is not None:
            state[key] = parts.setdefault(slot, slot.chunk.part(slot.member))
        elif needs_collecting(parameter):
            state[key] = _whole(slot, state, key)


def _whole(slot: Slot, state: dict[str, Any], key: str) -> Tensor:
    member = slot.member
    slot.chunk.notice_edits()
    if member.consolidated is not None and not _torch.version(member.consolidated):
        whole = member.consolidated
    elif member.last_saved and (tied := member.last_saved[1]()) is not None and state.get(member.last_saved[0]) is tied:
        return state[member.last_saved[0]]
    else:
        whole = slot.master()
    member.last_saved = key, weakref.ref(whole)
    snapshots = slot.chunk.owner.snapshots
    snapshots.append((key, _torch.version_watch(whole)))
    del snapshots[:-100_000]
    return whole


def before_load(module: nn.Module, *_: Any) -> None:
    """An edited snapshot that is loaded again is no lost edit."""
    for parameter in module.parameters(recurse=False):
        if slot := slot_of(parameter):
            slot.chunk.owner.snapshots.clear()


# For checkpoints


def local_state_dict(module: nn.Module) -> dict[str, Any]:
    """``module.state_dict()`` with a ``Part`` for each managed parameter. It communicates nothing."""
    for owner in owners_of(module):
        for chunk in owner.all_chunks():
            chunk.notice_edits()
    token = _parts.set({})
    try:
        return module.state_dict()
    finally:
        _parts.reset(token)


def map_parts(function: Callable[[Part], Any], tree: Any) -> Any:
    """Unlike a pytree map, this keeps a state dict's class and its ``_metadata``."""
    if isinstance(tree, Part):
        return function(tree)
    if isinstance(tree, dict):
        result = tree.copy()
        if hasattr(tree, "__dict__"):
            vars(result).update(vars(tree))
        result.update({key: map_parts(function, value) for key, value in tree.items()})
        return result
    return type(tree)(map_parts(function, value) for value in tree) if type(tree) in (list, tuple) else tree


def parts_in(tree: Any) -> list[Part]:
    found: dict[Part, None] = {}
    map_parts(found.setdefault, tree)
    return list(found)


def assemble(team: Team, tree: Any, to: int, timeout: float | None = None, limit: Any = None) -> Any:
    """Called on every rank: ``tree`` with whole CPU tensors for its parts on rank ``to`` of the team, else ``None``."""
    label, parts = "consolidating the state", parts_in(tree)
    team.run(label, lambda: check_room(part_bytes(parts) * (team.rank == to), limit, "The whole state"), timeout)
    with _torch.plumbing():
        wholes = dict(zip(parts, collect(team, parts, team.rank == to, label, timeout)))
    return map_parts(wholes.__getitem__, tree) if team.rank == to else None
