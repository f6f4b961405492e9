"""A model's buffers: moving them to the compute device, and broadcasting them from rank 0, as DDP does."""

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
    """Return the ids of the buffers that are on DistributedDataParallel's ignore list."""
    names = left_alone_by_ddp(model)
    if not names:
        return set()
    return {id(buffer) for name, buffer in model.named_buffers(remove_duplicate=False) if name in names}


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


def _followers(model: nn.Module, all_buffers: bool) -> list[Tensor]:
    """Return the buffers that follow rank 0: all of them, or else the running statistics of normalisation layers."""
    found: dict[Tensor, None] = {}
    for table in filter(None, map(_torch.own_buffers, _torch.all_modules(model))):
        if not (all_buffers or table.get("running_mean") is not None):
            continue
        for name, buffer in table.items():
            if (all_buffers or name in _STATISTICS) and buffer is not None and buffer.layout == torch.strided:
                found[buffer] = None
    if not found:
        return []
    own = _each_ranks_own(model)
    with_values = [buffer for buffer in found if buffer.numel() and not buffer.is_meta]
    return [buffer for buffer in with_values if not (id(buffer) in own or _is_a_weight(buffer))]


def follow_rank_0(model: nn.Module, context: ChunkContext, have_met: bool = True) -> None:
    """Apply ``broadcast_buffers``, without making the host wait for the device. Called on all ranks at once.

    Args:
        have_met: whether the ranks have just met, so that a transfer may start without another meeting.
    """
    group = context.group
    setting = context.config.broadcast_buffers
    if setting is False or group.size == 1:
        return
    buffers = _followers(model, all_buffers=bool(setting))
    if setting:  # a buffer that is a cache may have grown on some ranks
        shapes = {f"buffer number {index}": f"shape {tuple(buffer.shape)}" for index, buffer in enumerate(buffers)}
        cure = "Leave broadcast_buffers unset, or list that buffer in the model's _ddp_params_and_buffers_to_ignore."
        group.require_equal(_LABEL, shapes, cure)
    elif buffers and not have_met:
        group.vote(_LABEL)
    if not buffers:
        return
    with context, _torch.internal_ops(), group.connection.transferring():
        flat = torch.cat([_as_bytes(buffer).to(context.device) for buffer in buffers])
        for piece in flat.split(_PIECE_BYTES):
            _from_rank_0(piece, context)
        if group.rank == 0:
            return
        sizes = [buffer.nbytes for buffer in buffers]
        for buffer, values in zip(buffers, flat.split(sizes)):
            is_constant = buffer.is_inference() or 0 in buffer.stride()  # neither kind can be written to
            if not is_constant:
                buffer.data.copy_(values.clone().view(buffer.dtype).view(buffer.shape))


def _as_bytes(buffer: Tensor) -> Tensor:
    return buffer.reshape(-1).contiguous().view(torch.uint8)


def _from_rank_0(piece: Tensor, context: ChunkContext) -> None:
    """Give all ranks the bytes that rank 0 has in ``piece``, by a sum to which the others add zeros.

    Each byte travels as a number, so that every bit pattern survives.
    """
    transport = context.transport
    job = context.job(-1, "the buffers", "broadcast")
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
        self._module = module
        self._scales = bitsandbytes.scales_of(module)
        self._before = {name: (buffer, _torch.version(buffer)) for name, buffer in module.named_buffers()}

    def send(self, group: RankGroup, label: str) -> None:
        """Give all ranks what rank 0 has changed since this object was made. Called on every rank."""
        module = self._module
        own = _each_ranks_own(module)
        buffers = {}
        for name, buffer in module.named_buffers():
            if not (id(buffer) in own or _is_a_weight(buffer)):
                buffers[name] = buffer
        changed = [name for name, buffer in buffers.items() if self._has_changed(name, buffer)]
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
