"""``gathered`` and ``join``."""

import contextlib
from collections.abc import Iterable, Iterator, Mapping

import torch
from torch import Tensor, nn

from ignite_zero import _torch
from ignite_zero._model.aliases import find_kept, replace_later
from ignite_zero._model.buffers import BufferEdits, follow_rank_0
from ignite_zero._model.handles import ParamHandle, handle_of, sharded_models_of
from ignite_zero._model.parameters import ShardedParameter, bind
from ignite_zero._model.saved import locate
from ignite_zero._model.state import in_state_dicts
from ignite_zero._sharding.chunk import Chunk, ShardedChunk
from ignite_zero._sharding.collect import broadcast
from ignite_zero._sharding.model import ShardedModel
from ignite_zero._sharding.shards import read_whole
from ignite_zero._sharding.stored import stored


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
    sharded_models = sharded_models_of(module)
    members = {handle: parameter for parameter in stored(module) if (handle := handle_of(parameter))}
    for sharded in sharded_models:
        sharded.check_snapshots(forget=False)
    _meet(sharded_models, "the start of gathered()")
    chunks = {handle.chunk: handle.sharded for handle in members}
    with contextlib.ExitStack() as stack:
        for chunk, sharded in chunks.items():
            chunk.notice_edits()
            if write:
                sharded.before_change()
            stack.enter_context(sharded.schedule.held_by_all(chunk))
        stack.callback(_note_kept_views, chunks)
        for handle, parameter in members.items():
            if isinstance(parameter, ShardedParameter):
                bind(parameter, handle, whole=True)
                stack.callback(_shard_again, parameter, handle)
        buffers = BufferEdits(module)
        counts = {handle: handle.member.edits.count for handle in members}
        try:
            yield
        except BaseException:  # perhaps on this rank alone. So it keeps its own edits, which the ranks compare later.
            for chunk in chunks:
                chunk.notice_edits()
            raise
        else:
            members = {key: parameter for key, parameter in members.items() if handle_of(parameter) == key}
            if sharded_models:
                _keep_edits(sharded_models[0], members, counts, write)
            if sharded_models and write:
                buffers.send(sharded_models[0].group, "the end of gathered()")
        finally:
            for handle in counts:
                handle.member.edits.source = None


def _note_kept_views(chunks: Iterable[Chunk]) -> None:
    kept = [each for each in chunks if isinstance(each, ShardedChunk) and each.pins == 1 and each.has_views]
    for tensor in find_kept(kept) if kept else ():
        if not isinstance(tensor, nn.Parameter) and (found := locate(tensor)):
            if tensor in in_state_dicts:  # it is a copy from now on, as any other state dict is
                found[0].sharded.watch(found[0].member.name, tensor)
            else:
                found[0].sharded.kept.append(replace_later(tensor))


def _shard_again(parameter: Tensor, handle: ParamHandle) -> None:
    if handle_of(parameter) == handle:  # unless it has been resized meanwhile
        bind(parameter, handle, whole=False)
        handle.member.edits.data = None


def _keep_edits(
    sharded: ShardedModel, members: Mapping[ParamHandle, Tensor], counts: Mapping[ParamHandle, int], write: bool
) -> None:
    for handle, parameter in members.items():
        handle.member.edits.edited(parameter)
    edited = [each.member.name for each in members if each.member.edits.count != counts[each]]
    loaded = {each.member.name for each in members if each.member.edits.source is not None}
    everyone = sharded.group.share("the end of gathered()", (edited, loaded))
    anywhere = [name for names, _ in everyone for name in names]
    with _torch.internal_ops():
        for handle in members:
            chunk, member, group = handle.chunk, handle.member, handle.sharded.group
            # With write, all are sent: an edit through numpy leaves no trace. A resident weight that was edited
            # without it has no other copy to go back to, so the ranks at least stay equal.
            if write or (chunk.resident and member.name in anywhere):
                whole = broadcast(group, chunk.view_of(member))
                if member.name in everyone[0][1]:  # the masters get what rank 0 has loaded, before it was rounded
                    exact = torch.empty(member.shape, dtype=chunk.master_dtype, device="cpu")
                    if (source := member.edits.source) is not None:  # on rank 0 alone
                        exact.copy_(read_whole(source))
                    exact = broadcast(group, exact)
                    with chunk.edit(member, 1, read=False) as piece:
                        piece.copy_(member.piece_of(exact))
                chunk.keep_edit(member, whole, by_hand=member.name in anywhere and member.name not in everyone[0][1])
                member.edits.edited(members[handle])
    if anywhere and not write:
        raise RuntimeError(f"{anywhere[0]!r} was edited inside gathered(). To keep rank 0's edits, pass write=True.")
