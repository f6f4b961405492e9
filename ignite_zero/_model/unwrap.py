"""Making a sharded model an ordinary one again."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from ignite_zero import _torch
from ignite_zero._memory.tiers import trim_heap
from ignite_zero._model import calls, hooks
from ignite_zero._model.buffers import move_buffers
from ignite_zero._model.state import check_equal, check_room
from ignite_zero._model.wrap import M
from ignite_zero._sharding.chunk import Chunk
from ignite_zero._sharding.collect import collect
from ignite_zero._sharding.member import Member
from ignite_zero._sharding.model import ShardedModel
from ignite_zero._tensors import arrays, views, wrappers
from ignite_zero._tensors.handles import handle_of, sharded_models_of
from ignite_zero._tensors.parameters import WholeParameter, unbind

_LABEL = "destroy()"


def unshard(model: M, keep_weights: bool = True) -> M:
    """Make a sharded model an ordinary one on the CPU, or on ``meta`` without ``keep_weights``. Call it on every rank.

    Its optimizers are destroyed with it. An ordinary model is returned as it is.
    """
    remove_sharding(model, sharded_models_of(model), keep_weights)
    return model


def remove_sharding(
    model: nn.Module, sharded_models: Sequence[ShardedModel], keep_weights: bool, communicate: bool = True
) -> None:
    """Free all that ``sharded_models`` hold, and make their parameters ordinary ones.

    Without ``communicate``, the weights that this rank does not have whole go to the meta device.
    """
    calls.unwind()
    alive = [sharded for sharded in sharded_models if sharded.context.alive]
    if not alive:
        return
    group = alive[0].group
    if communicate:
        if keep_weights:
            for sharded in alive:
                sharded.user_tensors.write_all_back()
        check_equal(alive if keep_weights else [], _LABEL)
        group.vote(_LABEL)
    if keep_weights and communicate:
        nbytes = sum(map(_whole_bytes, alive))
        group.run_local(_LABEL, lambda: check_room(nbytes, None, "The whole model", group.neighbours))
    for sharded in alive:
        sharded.user_tensors.forget_copies_and_views()
        for optimizer in list(sharded.optimizers):
            optimizer.close()
        with _torch.internal_ops():
            for index in sorted(sharded.chunks):
                _unshard_chunk(sharded.chunks[index], keep_weights, communicate)
        sharded.context.alive = False
        sharded.pool.close()
    if not sharded_models_of(model):
        hooks.remove(model)
        with _torch.internal_ops():
            move_buffers(model, "cpu" if keep_weights else "meta")
        for wrapper in wrappers.wrappers_in(model).values():
            wrappers.follow_parts(wrapper)
        for module in model.modules():
            if isinstance(module, nn.RNNBase):  # its list of weights has the last call's aliases, which a move renews
                module.to()
    trim_heap()


def _whole_bytes(sharded: ShardedModel) -> int:
    return sum(chunk.numel * chunk.master_dtype.itemsize for chunk in sharded.chunks.values())


def _unshard_chunk(chunk: Chunk, keep_weights: bool, communicate: bool) -> None:
    chunk.notice_edits()
    for member in chunk.members:
        _unshard_member(chunk, member, keep_weights, communicate)
    chunk.free()


def _unshard_member(chunk: Chunk, member: Member, keep_weights: bool, communicate: bool) -> None:
    parameter = member.parameter()
    # Every rank takes part in collecting the values, even if its own parameter is gone.
    values = _whole_on_cpu(chunk, member, communicate) if keep_weights else None
    if parameter is None:
        return
    handle = handle_of(parameter)
    if handle is None or handle.chunk is not chunk:
        return
    if values is None:
        values = torch.empty_strided(member.shape, member.strides, device="meta")
    handed_out = [] if values.is_meta else views.handed_out(parameter)
    memory = None if values.is_meta else arrays.memory_of(parameter)
    unbind(parameter, values.to(member.original_dtype) if memory is None else memory.copy_(values))
    views.follow(handed_out, parameter)


def _whole_on_cpu(chunk: Chunk, member: Member, communicate: bool) -> Tensor | None:
    """Return a copy of a member's weights, or ``None`` if this rank cannot get them."""
    context = chunk.context
    if context.device.type == "meta":
        return None
    if communicate and not chunk.has_whole_masters:
        shard = chunk.local_shard(member)
        return collect(context.group, [shard], True, _LABEL)[shard]
    if context.transport.size == 1:
        return member.shaped(chunk.master.read(member.low, member.high).to("cpu", copy=True))
    parameter = member.parameter()
    if isinstance(parameter, WholeParameter):
        return parameter.detach().to("cpu", copy=True)
    if chunk.resident:
        return chunk.view_of(member).to("cpu", copy=True)
    return None
