"""Making a sharded model an ordinary one again."""

from collections.abc import Sequence

import torch
from torch import nn

from ignite_zero import _torch
from ignite_zero._memory.tiers import trim_heap
from ignite_zero._model import calls, hooks
from ignite_zero._model.buffers import move_buffers
from ignite_zero._model.state import check_equal, check_room
from ignite_zero._model.wrap import M
from ignite_zero._sharding.chunk import Chunk
from ignite_zero._sharding.collect import collect
from ignite_zero._sharding.model import ShardedModel
from ignite_zero._tensors import views, wrappers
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
    """Free all that those hold. Without communication, weights that this rank does not have whole go to meta."""
    calls.unwind()
    alive = [sharded for sharded in sharded_models if sharded.context.alive]
    if not alive:
        return
    group = alive[0].group
    if communicate:
        if keep_weights:
            for sharded in alive:
                for member in list(sharded.snapshots.by_member):
                    sharded.write_back(member)
        check_equal(alive if keep_weights else [], _LABEL)
        group.vote(_LABEL)
    if keep_weights and communicate:
        nbytes = sum(chunk.numel * chunk.master_dtype.itemsize for each in alive for chunk in each.chunks.values())
        group.run_local(_LABEL, lambda: check_room(nbytes, None, "The whole model", group.neighbours))
    for sharded in alive:
        sharded.kept.clear()
        sharded.snapshots.by_member.clear()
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


def _unshard_chunk(chunk: Chunk, keep_weights: bool, communicate: bool) -> None:
    context = chunk.context
    chunk.notice_edits()
    for member in chunk.members:
        parameter, values = member.parameter(), None
        if keep_weights and context.device.type != "meta":
            if communicate and not chunk.has_whole_masters:
                shard = chunk.local_shard(member)
                values = collect(context.group, [shard], True, _LABEL)[shard]
            elif context.transport.size == 1:
                values = member.shaped(chunk.master.read(member.low, member.high).to("cpu", copy=True))
            elif isinstance(parameter, WholeParameter):
                values = parameter.detach().to("cpu", copy=True)
            elif chunk.resident:
                values = chunk.view_of(member).to("cpu", copy=True)
        if values is None:
            values = torch.empty_strided(member.shape, member.strides, device="meta")
        if parameter is not None and (handle := handle_of(parameter)) and handle.chunk is chunk:
            earlier = views.handed_out(parameter) if not values.is_meta else []
            unbind(parameter, values.to(member.original_dtype))
            views.follow(earlier, parameter)
    chunk.free()
