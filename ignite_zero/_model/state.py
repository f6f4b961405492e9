"""``state_dict()`` of a sharded model: whole and in full precision, or as this rank's shards."""

import contextvars
import weakref
from typing import Any, TypeVar

from torch import Tensor, nn

from ignite_zero import _torch
from ignite_zero._comm.group import RankGroup
from ignite_zero._comm.host import Neighbours, host_capacity
from ignite_zero._model.handles import ParamHandle, handle_of, sharded_models_of
from ignite_zero._model.parameters import WholeParameter
from ignite_zero._sharding.collect import collect
from ignite_zero._sharding.edits import WEIGHTS_DIFFER, checksum
from ignite_zero._sharding.model import ShardedModel
from ignite_zero._sharding.shards import LocalShard, shards_in, whole_bytes, with_wholes
from ignite_zero._sizes import format_bytes

T = TypeVar("T")
_shards: contextvars.ContextVar[dict[ParamHandle, LocalShard] | None] = contextvars.ContextVar("shards", default=None)


def needs_collecting(parameter: Tensor) -> bool:
    """Otherwise this rank has the whole master, and it is the parameter itself."""
    handle = handle_of(parameter)
    return handle is not None and not (isinstance(parameter, WholeParameter) and not handle.chunk.lowered)


def check_room(nbytes: int, limit: int | str | None, what: str, neighbours: Neighbours | None = None) -> None:
    """Give ``neighbours`` if every rank would hold ``nbytes``."""
    room = int(limit or 0) or host_capacity(neighbours)
    if nbytes > room:
        bound = f"host_memory={format_bytes(room)}" if limit else f"the {format_bytes(room)} of host memory it has"
        raise MemoryError(
            f"{what} needs {format_bytes(nbytes)} on one rank, more than {bound}. Save with ignite_zero's Checkpoint "
            "and a ShardedSaver, which gathers nothing."
        )


def check_equal(sharded_models: list[ShardedModel], label: str) -> None:
    """A rendezvous that refuses to put a model together from shards that do not belong together."""
    for sharded in sharded_models:
        chunks = sharded.chunks.in_order()
        if not sharded.group.rendezvous(label, sharded.chunks.state_digest).differs:
            continue
        # Whole weights can be compared by value: one rank may have tried other weights and put these back.
        digests = {}
        for chunk in chunks:
            for member in chunk.members:
                with _torch.internal_ops():
                    edit_digest = checksum(chunk.view_of(member)) if chunk.resident else member.edits.digest
                digests[f"the edits of {member.name!r}"] = f"digest {edit_digest:x}"
        sharded.group.require_equal(label, digests, f"That weight {WEIGHTS_DIFFER}")
        for chunk in chunks:
            chunk.forget_edits()


# The hooks


def before_state_dict(module: nn.Module, prefix: str, keep_vars: bool) -> None:
    if prefix or keep_vars or _shards.get() is not None:
        return
    handles = [handle for each in module.parameters() if needs_collecting(each) and (handle := handle_of(each))]
    shards = [each.chunk.local_shard(each.member) for each in handles if each.member.consolidated is None]
    if nbytes := whole_bytes(shards):
        sharded = handles[0].sharded
        check_room(nbytes, sharded.config.host_memory, "The model's whole state_dict()", sharded.group.neighbours)


def after_state_dict(module: nn.Module, state: dict[str, object], prefix: str, metadata: object) -> None:
    shards = _shards.get()
    for name, parameter in _torch.own_parameters(module).items():
        key = prefix + name
        if parameter is None or not (handle := handle_of(parameter)) or state.get(key, parameter) is parameter:
            continue
        if shards is not None:
            state[key] = shards.setdefault(handle, handle.chunk.local_shard(handle.member))
        elif needs_collecting(parameter):
            state[key] = _whole(handle, state, key)


def _whole(handle: ParamHandle, state: dict[str, object], key: str) -> object:
    member = handle.member
    handle.chunk.notice_edits()
    if member.consolidated is not None and not _torch.version(member.consolidated):
        whole = member.consolidated
    elif member.last_saved and (tied := member.last_saved[1]()) is not None and state.get(member.last_saved[0]) is tied:
        return state[member.last_saved[0]]
    else:
        whole = handle.master()
    member.last_saved = key, weakref.ref(whole)
    snapshots = handle.sharded.snapshots
    snapshots.append((key, _torch.version_watch(whole)))
    del snapshots[:-100_000]
    return whole


def before_load(module: nn.Module, *_: object) -> None:
    """An edited snapshot that is loaded again is no lost edit."""
    for parameter in module.parameters(recurse=False):
        if handle := handle_of(parameter):
            handle.sharded.snapshots.clear()


# For checkpoints


def local_state_dict(module: nn.Module) -> dict[str, Any]:
    """``module.state_dict()`` with a ``LocalShard`` for each managed parameter. It communicates nothing."""
    for sharded in sharded_models_of(module):
        for chunk in sharded.chunks.in_order():
            chunk.notice_edits()
    token = _shards.set({})
    try:
        return module.state_dict()
    finally:
        _shards.reset(token)


def assemble(group: RankGroup, tree: T, to: int, limit: int | str | None = None) -> T | None:
    """Called on every rank: ``tree`` with whole CPU tensors for its shards on the rank ``to``, else ``None``."""
    label, shards, wanted = "consolidating the state", shards_in(tree), group.rank == to
    group.run_local(label, lambda: check_room(whole_bytes(shards) * wanted, limit, "The whole state"))
    with _torch.internal_ops():
        wholes = collect(group, shards, wanted, label)
    return with_wholes(tree, wholes) if wanted else None
