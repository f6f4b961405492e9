"""``state_dict()`` of a sharded model: whole and in full precision, or as this rank's shards."""

import contextlib
import contextvars
import functools
import weakref
from collections.abc import Container, Iterator
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from ignite_zero import _torch
from ignite_zero._comm.group import RankGroup
from ignite_zero._comm.host import Neighbours, host_capacity
from ignite_zero._libraries import bitsandbytes, peft, transformers
from ignite_zero._sharding.chunk import Chunk
from ignite_zero._sharding.collect import collect
from ignite_zero._sharding.edits import WEIGHTS_DIFFER, checksum
from ignite_zero._sharding.kept_entry import as_plain
from ignite_zero._sharding.lazy import LocalShard, shards_in, whole_bytes, with_wholes
from ignite_zero._sharding.member import Member
from ignite_zero._sharding.model import ShardedModel
from ignite_zero._sharding.stored import parts_of, stored, with_parts
from ignite_zero._sizes import format_bytes
from ignite_zero._tensors import wrappers
from ignite_zero._tensors.geometry import Geometry, geometry_of, view_in
from ignite_zero._tensors.handles import MasterHandle, ParamHandle, handle_of, sharded_models_of
from ignite_zero._tensors.proxy import ProxyTensor, is_whole
from ignite_zero._tensors.views import geometry_in
from ignite_zero._tree import StateDict

T = TypeVar("T")
_for_checkpoint = contextvars.ContextVar("for_checkpoint", default=False)
_for_adapter: contextvars.ContextVar[Container[int] | None] = contextvars.ContextVar("for_adapter", default=None)
"""The ids of the members that peft wants, once it has asked for the state dict."""


def needs_collecting(parameter: Tensor) -> bool:
    """Return whether a state dict gets a copy of the master. Otherwise the parameter is whole, and is the master."""
    handle = handle_of(parameter)
    if handle is None:
        return False
    return handle.member.recast or handle.chunk.lowered or not handle.chunk.resident


def check_room(nbytes: int, limit: int | str | None, what: str, neighbours: Neighbours | None = None) -> None:
    """Raise if ``nbytes`` exceed ``limit``, or else the host's memory.

    Args:
        neighbours: the ranks on this host, if each of them would hold ``nbytes``.
    """
    room = int(limit or 0) or host_capacity(neighbours)
    if nbytes > room:
        bound = f"host_memory={format_bytes(room)}" if limit else f"the {format_bytes(room)} of host memory it has"
        raise MemoryError(
            f"{what} needs {format_bytes(nbytes)} on one rank, more than {bound}. Save with ignite_zero's Checkpoint "
            "and a ShardedSaver, which gathers nothing."
        )


def check_equal(sharded_models: list[ShardedModel], label: str) -> None:
    """Raise if the ranks have edited their weights differently, so that their shards do not belong together."""
    for sharded in sharded_models:
        chunks = sharded.chunks.in_order()
        if not sharded.group.rendezvous(label, sharded.chunks.state_digest).differs:
            continue
        # The edits differ, but the values may not: one rank may have loaded other weights and then restored the old
        # ones. So resident weights are compared by value.
        edited = {(chunk.index, member.offset) for chunk in chunks for member in chunk.members if member.edits.digest}
        edited = edited.union(*sharded.group.gather(label, edited))
        digests = {}
        for chunk in chunks:
            for member in chunk.members:
                if (chunk.index, member.offset) in edited:
                    digests[f"the edits of {member.name!r}"] = f"digest {_digest_by_value(chunk, member):x}"
        sharded.group.require_equal(label, digests, f"That weight {WEIGHTS_DIFFER}")
        for chunk in chunks:
            chunk.forget_edits()


def _digest_by_value(chunk: Chunk, member: Member) -> int:
    """Called on all ranks at once. Return a digest that is equal on all of them if they hold the same weight."""
    if not chunk.resident:
        return member.edits.digest
    with chunk.context, _torch.internal_ops(), chunk.context.group.connection.transferring():
        rounded = checksum(chunk.view_of(member))
        if not member.recast:
            return rounded
        # An edit that is too small to show in 16 bits has changed only the editing rank's piece of the master.
        flat = chunk.read_master(member, wanted=True)
        assert flat is not None
        master = member.shaped(flat)
        forms = {checksum(master.to(dtype)) for dtype in (chunk.master_dtype, member.original_dtype, chunk.dtype)}
        return rounded if member.edits.digest in {0, *forms} else member.edits.digest


# The hooks


def before_state_dict(module: nn.Module, prefix: str, keep_vars: bool) -> None:
    """Find the weights that the outermost ``state_dict()`` will fetch, and raise if the host has no room for them."""
    if prefix or keep_vars or _for_checkpoint.get():
        return
    collected = filter(needs_collecting, stored(module))
    handles = set(filter(None, map(handle_of, collected)))
    for sharded in {handle.sharded for handle in handles}:
        sharded.user_tensors.check(runs=False)

    _for_adapter.set(None)
    select_adapter = peft.selection(module) if handles else None
    if select_adapter:
        with _unfetched():
            entries = select_adapter(module.state_dict()).values()
        sources = [vars(entry).get("_zero") for entry in entries]
        handles &= {source.weights for source in sources if isinstance(source, MasterHandle)}
        _for_adapter.set({id(handle.member) for handle in handles})

    missing = [handle for handle in handles if not torch.is_tensor(handle.member.consolidated)]
    nbytes = whole_bytes(handle.chunk.local_shard(handle.member) for handle in missing)
    if nbytes:
        sharded = missing[0].sharded
        on_every_rank = transformers.writes_on_this_rank() is None
        neighbours = sharded.group.neighbours if on_every_rank else None
        check_room(nbytes, sharded.config.host_memory, "The model's whole state_dict()", neighbours)


def save_from_masters(
    save: _torch.Hook, module: nn.Module, state: dict[str, object], prefix: str, keep_vars: bool
) -> None:
    """Run a module's own way of saving on the masters. It would otherwise compute its entries from 16-bit weights."""
    table = _torch.own_parameters(module)
    masters = {}
    if not keep_vars:
        for name, parameter in table.items():
            handle = None if parameter is None else handle_of(parameter)
            if handle and handle.chunk.lowered:
                masters[name] = _unfetched_master(handle)
    parameters = {name: table[name] for name in masters}
    try:
        table.update(masters)
        save(module, state, prefix, keep_vars)
    finally:
        table.update(parameters)


def _unfetched_master(handle: ParamHandle, geometry: Geometry | None = None) -> Tensor:
    """Return a proxy on the CPU for a master, which is fetched only if an operator uses it."""
    source = MasterHandle(handle.sharded, handle.chunk, handle.index)
    return ProxyTensor.over(source, handle.chunk.master_dtype, torch.device("cpu"), geometry)


def _with_unhooked_children(module: nn.Module) -> Iterator[nn.Module]:
    """Yield the module, and those below it that lack the hook. A parametrization moves a weight into such a module."""
    yield module
    for child in module.children():
        if not _torch.has_state_dict_hook(child, after_state_dict):
            yield from _with_unhooked_children(child)


def after_state_dict(module: nn.Module, state: dict[str, object], prefix: str, metadata: object) -> None:
    """Replace the entries that are views of this module's weights. This hook runs before the user's own."""
    weights: list[Tensor] = []
    parameter_ids: set[int] = set()
    for part in _with_unhooked_children(module):
        weights += [tensor for tensor in stored(part, recurse=False) if handle_of(tensor)]
        parameter_ids.update(map(id, _torch.own_parameters(part).values()))
    if not weights:
        return
    for key in reversed(state):  # this module's entries are the last ones
        if not key.startswith(prefix):
            break
        value = state[key]
        # Under ``keep_vars`` the entries are the parameters themselves, and stay so.
        if isinstance(value, Tensor) and id(value) not in parameter_ids:
            state[key] = with_parts(value, functools.partial(_entry, weights, state, key))


def _entry(weights: list[Tensor], state: dict[str, object], key: str, value: Tensor) -> Tensor:
    """Return what a state dict gets in the place of ``value``, which may be a view of one of ``weights``."""
    source = vars(value).get("_zero")
    for weight in weights:
        handle = handle_of(weight)
        if handle is None:
            continue
        is_master = isinstance(source, MasterHandle) and source.weights == handle
        geometry = geometry_of(value) if is_master else geometry_in(value, weight)
        if geometry is None:
            continue
        member = handle.member
        shape, strides, offset = geometry
        geometry = (shape, strides or member.strides, offset)
        is_collected = needs_collecting(weight)
        if _for_checkpoint.get() or (is_collected and _is_dropped_by_peft(member)):
            return _unfetched_master(handle, geometry)
        if not is_collected:
            handle.sharded.user_tensors.write_back(member)
            return value
        whole = _whole(handle, state, key)
        if geometry == (member.shape, member.strides, 0):
            return whole
        return view_in(member.flatten(whole), geometry, whole.dtype)
    return value


def _is_dropped_by_peft(member: Member) -> bool:
    """Return whether peft is asking for the state dict, and will leave this weight out of its adapter."""
    wanted = _for_adapter.get()
    return wanted is not None and id(member) not in wanted and peft.is_asking()


def _whole(handle: ParamHandle, state: dict[str, object], key: str) -> Tensor:
    """Return a whole copy of a master, and have later edits of the copy written back."""
    member = handle.member
    handle.sharded.user_tensors.write_back(member)
    handle.chunk.notice_edits()
    whole: Tensor | None
    if isinstance(member.consolidated, Tensor) and not _torch.version(member.consolidated):
        whole = member.consolidated
    else:
        tied = _earlier_entry(member, state)
        if tied is not None:
            return tied
        whole = member.consolidated() if callable(member.consolidated) else None
        if whole is None:
            whole = handle.master()
    if transformers.writes_on_this_rank() is False:  # this rank has only served the one that writes
        whole = torch.empty_like(whole, device="meta")
    else:
        handle.sharded.user_tensors.snapshots.add(key, whole, handle.chunk, member)
    member.last_saved = key, weakref.ref(whole)
    return whole


def _earlier_entry(member: Member, state: dict[str, object]) -> Tensor | None:
    """Return the copy that ``state`` has of a tied weight under its other name, if it has one."""
    if not member.last_saved:
        return None
    key, reference = member.last_saved
    entry = reference()
    return entry if state.get(key) is entry else None


def before_load(module: nn.Module, state: dict[str, Any], prefix: str, metadata: dict[str, Any], *_: object) -> None:
    """Prepare a module's weights, and their entries in ``state``, for torch's own loading."""
    for handle in filter(None, map(handle_of, stored(module, recurse=False))):
        handle.sharded.user_tensors.write_back(handle.member, loads=True)
    if not metadata.get("assign_to_params_buffers"):
        _widen_for_masters(module, state, prefix)
    wrappers.load_parts(module, state, prefix)
    bitsandbytes.load_scales(module, state, prefix)


def _widen_for_masters(module: nn.Module, state: dict[str, Any], prefix: str) -> None:
    """Widen the 16-bit entries of ``state`` whose weights have fp32 masters, so that the load replaces the masters.

    ``copy_`` from 16 bits keeps each element of a master that rounds to the new value. A load must not do that.
    """
    for name, parameter in _torch.own_parameters(module).items():
        handle = None if parameter is None else handle_of(parameter)
        value = as_plain(state.get(prefix + name))
        if handle is None or type(value) is not Tensor or value.dtype != handle.member.original_dtype:
            continue
        if value.element_size() < handle.chunk.master.dtype.itemsize:
            state[prefix + name] = value.to(handle.chunk.master.dtype)


# For checkpoints


def local_state_dict(module: nn.Module) -> StateDict:
    """Return ``module.state_dict()`` with a ``LocalShard`` for each managed parameter, and for each part of a wrapper.

    It communicates only where a module's own code computes an entry from a weight.
    """
    for sharded in sharded_models_of(module):
        sharded.user_tensors.check(runs=False)
        for chunk in sharded.chunks.in_order():
            chunk.notice_edits()
    with _unfetched():
        state = module.state_dict()
    shard_of = functools.cache(lambda source: source.chunk.local_shard(source.member))  # one for a tied weight
    for key in list(state):
        value = state.pop(key)
        entries = {f"{key}.{name}": part for name, part in parts_of(value).items()}
        if not entries:  # the value is no wrapper
            entries = {key: value}
        for name, entry in entries.items():
            if not isinstance(entry, ProxyTensor):
                state[name] = entry
            elif isinstance(entry._zero, MasterHandle) and is_whole(entry):
                state[name] = shard_of(entry._zero)
            else:
                state[name] = entry.clone()
    return state


@contextlib.contextmanager
def _unfetched() -> Iterator[None]:
    """Have ``state_dict()`` return proxies for the masters, and fetch nothing."""
    token = _for_checkpoint.set(True)
    try:
        yield
    finally:
        _for_checkpoint.reset(token)


def assemble(
    group: RankGroup, tree: T, to: int, limit: int | str | None = None, watched: Container[LocalShard] = ()
) -> T | None:
    """Return ``tree`` with whole CPU tensors for its shards on the rank ``to``, else ``None``. All ranks call it.

    Args:
        watched: as for ``collect``.
    """
    label = "consolidating the state"
    shards = shards_in(tree)
    wanted = group.rank == to
    group.run_local(label, lambda: check_room(whole_bytes(shards) if wanted else 0, limit, "The whole state"))
    with _torch.internal_ops():
        wholes = collect(group, shards, wanted, label, watched)
    return with_wholes(tree, wholes) if wanted else None
