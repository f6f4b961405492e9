"""The public contexts ``gathered``, which makes weights whole, and ``join``, which allows uneven calls."""

import contextlib
from collections.abc import Iterable, Iterator, Mapping

import torch
from torch import Tensor, nn

from ignite_zero import _torch
from ignite_zero._model.buffers import BufferEdits, follow_rank_0
from ignite_zero._model.escaped import find_kept, replace_later
from ignite_zero._model.saved import locate
from ignite_zero._sharding.chunk import Chunk
from ignite_zero._sharding.chunk_kinds import ShardedChunk
from ignite_zero._sharding.collect import broadcast
from ignite_zero._sharding.lazy import read_whole
from ignite_zero._sharding.model import ShardedModel
from ignite_zero._sharding.stored import parts_of, stored
from ignite_zero._tensors.geometry import geometry_of
from ignite_zero._tensors.handles import ParamHandle, handle_of, sharded_models_of
from ignite_zero._tensors.parameters import ShardedParameter, bind
from ignite_zero._tensors.proxy import ProxyTensor
from ignite_zero._tensors.search import arrays_over, tensors_over

Gatherable = nn.Module | Tensor


@contextlib.contextmanager
def join(model: nn.Module) -> Iterator[None]:
    """Context in which ranks may call the model different numbers of times. Enter it on every rank.

    A rank that is done stays at the end of the block, and serves the others until they are too.

    Examples:
        >>> model = torch.nn.Linear(4, 4)
        >>> with join(model), torch.no_grad():
        ...     outputs = [model(batch) for batch in torch.ones(3, 4)]
    """
    sharded_models = sharded_models_of(model)
    if sharded_models:
        follow_rank_0(model, sharded_models[0].context, have_met=False)
    with contextlib.ExitStack() as stack:
        for sharded in sharded_models:
            stack.enter_context(sharded.schedule.uneven_calls())
        yield
        _meet(sharded_models, "the end of join()")
    for sharded in sharded_models:
        sharded.schedule.release_weights()


def _meet(sharded_models: list[ShardedModel], label: str) -> None:
    for group in {sharded.group.coordinator: sharded.group for sharded in sharded_models}.values():
        group.vote(label)


@contextlib.contextmanager
def gathered(module: Gatherable | Iterable[Gatherable], write: bool = False) -> Iterator[None]:
    """Context in which weights are ordinary, whole tensors. Enter it on every rank.

    They do not count against ``max_live_parameters``, and calls inside it need not match between ranks.

    Args:
        module: a sharded model, any part of one, a parameter, or a list of modules and parameters.
        write: keep rank 0's edits. Without it, an edit raises on leaving.

    Examples:
        >>> model = torch.nn.Linear(4, 4)
        >>> with gathered(model, write=True), torch.no_grad():
        ...     _ = model.weight.mul_(2)
    """
    modules, parameters = _modules_and_parameters(module)
    members = _by_handle(parameters)
    sharded_models = sharded_models_of(parameters)
    for sharded in sharded_models:
        sharded.user_tensors.check(runs=False)
    _meet(sharded_models, "the start of gathered()")
    chunks = {handle.chunk: handle.sharded for handle in members}
    with contextlib.ExitStack() as stack:
        for chunk, sharded in chunks.items():
            chunk.notice_edits()
            if write:
                sharded.user_tensors.before_change()
            stack.enter_context(sharded.schedule.held_by_all(chunk))
        copies: dict[ParamHandle, Tensor] = {}
        stack.callback(_note_kept_views, chunks, copies)
        for handle, parameter in members.items():
            if isinstance(parameter, ShardedParameter) and handle.member.parameter() is parameter:
                bind(parameter, handle, whole=True)
                stack.callback(_shard_again, parameter, handle, copies)
        buffers = [BufferEdits(module) for module in modules]
        counts = {handle: handle.member.edits.count for handle in members}
        try:
            yield
        except BaseException:
            # The error may be this rank's alone. So the rank keeps its own edits, which the ranks compare later.
            for chunk in chunks:
                chunk.notice_edits()
            raise
        else:
            members = {key: parameter for key, parameter in members.items() if handle_of(parameter) == key}
            if sharded_models:
                _keep_edits(sharded_models[0], members, counts, write)
            if sharded_models and write:
                for edits in buffers:
                    edits.send(sharded_models[0].group, "the end of gathered()")
        finally:
            for handle in counts:
                handle.member.edits.source = None


def _by_handle(parameters: Iterable[Tensor]) -> dict[ParamHandle, Tensor]:
    """Return the managed ones among ``parameters``, by their handles."""
    managed = {}
    for parameter in parameters:
        handle = handle_of(parameter)
        if handle:
            managed[handle] = parameter
    return managed


def _modules_and_parameters(given: Gatherable | Iterable[Gatherable]) -> tuple[list[nn.Module], list[Tensor]]:
    """Return the modules among what ``gathered`` was given, and every stored tensor in it."""
    items = [given] if isinstance(given, nn.Module | Tensor) or not isinstance(given, Iterable) else list(given)
    tensors: list[Tensor] = []
    for item in items:
        if isinstance(item, nn.Module):
            tensors += stored(item)
        elif isinstance(item, ProxyTensor) and not isinstance(item, nn.Parameter):
            raise TypeError(f"gathered() cannot make {item!r} whole. Give it the parameter, not a view or a gradient.")
        elif isinstance(item, Tensor):
            tensors += parts_of(item).values() or [item]
        elif item is not None:  # as a layer's missing bias is
            raise TypeError(f"gathered() takes modules and parameters, or a list of them, not {type(item).__name__}.")
    return [item for item in items if isinstance(item, nn.Module)], tensors


def _note_kept_views(chunks: Iterable[Chunk], copies: dict[ParamHandle, Tensor]) -> None:
    """Follow the views that outlive ``gathered``: of full buffers, and of the ``copies`` that recast parameters had."""
    kept = [chunk for chunk in chunks if isinstance(chunk, ShardedChunk) and chunk.pins == 1 and chunk.has_views]
    views = [(tensor, locate(tensor)) for tensor in find_kept(kept)]
    viewed = {_torch.storage_id(copy): handle for handle, copy in copies.items() if not _torch.is_sole_user(copy)}
    if viewed:
        for tensor in tensors_over(viewed):
            handle = viewed[_torch.storage_id(tensor)]
            if tensor is not copies[handle]:
                views.append((tensor, (handle, geometry_of(tensor))))
    copies.clear()
    for array, _ in arrays_over(tensor for tensor, _ in views):
        array.flags.writeable = False  # it is a copy from now on, so a write to it would be lost
    for tensor, location in views:
        if location is not None and not isinstance(tensor, nn.Parameter):
            handle, geometry = location
            handle.sharded.user_tensors.defer(replace_later(tensor, handle, geometry))


def _shard_again(parameter: Tensor, handle: ParamHandle, copies: dict[ParamHandle, Tensor]) -> None:
    if handle_of(parameter) == handle:  # unless it has been resized meanwhile
        if handle.member.recast:
            copies[handle] = handle.chunk.values_of(handle.member)
        bind(parameter, handle, whole=False)


def _keep_edits(
    sharded: ShardedModel, members: Mapping[ParamHandle, Tensor], counts: Mapping[ParamHandle, int], write: bool
) -> None:
    """Give all ranks the weights that rank 0 has at the end of ``gathered``. Without ``write``, raise for an edit.

    Args:
        counts: each weight's number of edits at the start.
    """
    for handle, parameter in members.items():
        changes = handle.member.changes
        handle.sharded.user_tensors.write_back(handle.member)
        handle.member.edits.edited(parameter)
        if handle.member.changes != changes:  # through a state dict
            handle.member.edits.note_edit()
    edited = [handle.member.name for handle in members if handle.member.edits.count != counts[handle]]
    loaded = {handle.member.name for handle in members if handle.member.edits.source is not None}
    reports = sharded.group.share("the end of gathered()", (edited, loaded))
    edited_anywhere = [name for names, _ in reports for name in names]
    _, loaded_on_rank_0 = reports[0]
    with _torch.internal_ops():
        for handle, parameter in members.items():
            chunk = handle.chunk
            member = handle.member
            # With ``write``, all weights are sent, because an edit through NumPy leaves no trace. A resident weight
            # that was edited without ``write`` has no other copy to go back to, so the ranks at least stay equal.
            if write or (chunk.resident and member.name in edited_anywhere):
                whole = broadcast(handle.sharded.group, chunk.values_of(member))
                if member.name in loaded_on_rank_0:
                    _load_master_from_rank_0(handle)
                chunk.write(member, whole)
                member.edits.edited(parameter)
    if edited_anywhere and not write:
        raise RuntimeError(
            f"{edited_anywhere[0]!r} was edited inside gathered(). To keep rank 0's edits, pass write=True."
        )


def _load_master_from_rank_0(handle: ParamHandle) -> None:
    """Give the master the values that rank 0 has loaded into a 16-bit weight, as they were before rounding."""
    member = handle.member
    exact = torch.empty(member.shape, dtype=handle.chunk.master_dtype, device="cpu")
    if member.edits.source is not None:  # on rank 0 alone
        exact.copy_(read_whole(member.edits.source))
    exact = broadcast(handle.sharded.group, exact)
    with handle.chunk.edit(member, 1, read=False) as piece:
        piece.copy_(member.piece_of(exact))
