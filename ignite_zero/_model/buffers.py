"""A model's buffers: moving them with it, and keeping those that should follow rank 0 equal to rank 0's."""

import functools
import operator

import torch
from torch import Tensor, nn

from ignite_zero import _torch
from ignite_zero._comm.contribution import Contribution
from ignite_zero._comm.group import RankGroup
from ignite_zero._libraries import bitsandbytes
from ignite_zero._model.ddp import left_alone_by_ddp, own_weights
from ignite_zero._sharding.collect import broadcast
from ignite_zero._sharding.context import ChunkContext
from ignite_zero._sharding.layout import ALIGNMENT
from ignite_zero._sizes import round_up
from ignite_zero._tensors.handles import resident_parameters
from ignite_zero._tensors.proxy import ProxyTensor

_STATISTICS = ("running_mean", "running_var", "num_batches_tracked")
_PIECE_BYTES = 1 << 20
_LABEL = "the broadcast of buffers"


def _is_a_weight(buffer: Tensor) -> bool:
    return isinstance(buffer, ProxyTensor) or _torch.storage_id(buffer) in resident_parameters


def _each_ranks_own(model: nn.Module) -> set[int]:
    names = left_alone_by_ddp(model)
    return {id(each) for name, each in model.named_buffers(remove_duplicate=False) if name in names} if names else set()


def move_buffers(model: nn.Module, device: torch.device | str, group: RankGroup | None = None) -> None:
    """Move the buffers, and the weights that are each rank's own. With a ``group``, shared buffers become rank 0's."""
    for weight in own_weights(model).values():
        if torch.device(device).type != "meta" and not weight.is_meta:
            weight.data = weight.data.to(device)
    moved: dict[Tensor, Tensor] = {}
    own = _each_ranks_own(model)

    def move(buffer: Tensor) -> Tensor:
        if buffer not in moved and not (buffer.is_meta or _is_a_weight(buffer)):
            moved[buffer] = buffer.to(device)
            if group and id(buffer) not in own and buffer.layout == torch.strided and not moved[buffer].is_meta:
                moved[buffer] = broadcast(group, moved[buffer])
        return moved.get(buffer, buffer)

    for table in map(_torch.own_buffers, model.modules()):
        table.update({name: move(buffer) for name, buffer in table.items() if buffer is not None})
    bitsandbytes.move_scales(model, move)


def _followers(model: nn.Module, setting: bool | None) -> list[Tensor]:
    tables = [table for table in map(_torch.own_buffers, _torch.all_modules(model)) if table]
    found = {
        buffer: None
        for table in tables
        if setting or table.get("running_mean") is not None
        for name, buffer in table.items()
        if (setting or name in _STATISTICS) and buffer is not None and buffer.layout == torch.strided
    }
    own = _each_ranks_own(model) if found else ()
    return [each for each in found if each.numel() and not (id(each) in own or each.is_meta or _is_a_weight(each))]


def follow_rank_0(model: nn.Module, context: ChunkContext, have_met: bool = True) -> None:
    """Called on all ranks at once: apply ``broadcast_buffers``. It makes the host wait for nothing on the device."""
    group, setting = context.group, context.config.broadcast_buffers
    buffers = _followers(model, setting) if setting is not False and group.size > 1 else []
    if setting and group.size > 1:  # a buffer that is a cache may have grown on some ranks
        shapes = {f"buffer number {index}": f"shape {tuple(each.shape)}" for index, each in enumerate(buffers)}
        cure = "Leave broadcast_buffers unset, or list that buffer in the model's _ddp_params_and_buffers_to_ignore."
        group.require_equal(_LABEL, shapes, cure)
    elif buffers and not have_met:
        group.vote(_LABEL)
    if not buffers:
        return
    with context, _torch.internal_ops(), group.connection.transferring():
        flat = torch.cat([each.reshape(-1).contiguous().view(torch.uint8).to(context.device) for each in buffers])
        for piece in flat.split(_PIECE_BYTES):
            _from_rank_0(piece, context)
        for buffer, values in zip(buffers, flat.split([each.nbytes for each in buffers])) if group.rank else ():
            if not buffer.is_inference() and 0 not in buffer.stride():  # those are constants
                buffer.data.copy_(values.clone().view(buffer.dtype).view(buffer.shape))


def _from_rank_0(piece: Tensor, context: ChunkContext) -> None:
    """A sum in which the others add zeros. Each byte travels as a number, so that every bit pattern survives."""
    transport, job = context.transport, context.job(-1, "the buffers", "broadcast")
    full = torch.zeros(round_up(len(piece), ALIGNMENT * context.group.size), dtype=torch.float32, device=piece.device)
    if context.group.rank == 0:
        full[: len(piece)] = piece
    mine = full.new_empty(len(full) // transport.size)
    transport.reduce(Contribution.of(full), mine, job).wait()
    transport.gather(mine, full, job).wait()
    piece.copy_(full[: len(piece)])


class BufferEdits:
    """The buffers and scales that rank 0 changes inside ``gathered(write=True)``, which are sent with its weights."""

    def __init__(self, module: nn.Module) -> None:
        self._module, self._scales = module, bitsandbytes.scales_of(module)
        self._before = {name: (each, _torch.version(each)) for name, each in module.named_buffers()}

    def send(self, group: RankGroup, label: str) -> None:
        module, own = self._module, _each_ranks_own(self._module)
        buffers = {name: each for name, each in module.named_buffers() if not (id(each) in own or _is_a_weight(each))}
        changed = [name for name, each in buffers.items() if self._has_changed(name, each)]
        rescaled = any(map(operator.is_not, bitsandbytes.scales_of(module), self._scales))
        changed, rescaled = group.share(label, (changed, rescaled))[0]
        if changed:
            shapes = {
                f"the buffer {name!r}": f"shape {tuple(buffers[name].shape)}" for name in changed if name in buffers
            }
            group.require_equal(label, shapes, "Add or resize buffers on every rank.")
        with _torch.internal_ops():
            for name in changed:
                broadcast(group, buffers[name])
            if rescaled:
                bitsandbytes.move_scales(module, functools.partial(broadcast, group))

    def _has_changed(self, name: str, buffer: Tensor) -> bool:
        before, version = self._before.get(name, (None, 0))
        return buffer.layout == torch.strided and (before is not buffer or version != _torch.version(buffer))
