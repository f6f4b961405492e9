"""FSDP2's DTensors, converted to ``LocalShard`` so that they are saved like this library's own shards, and back."""

import math
import sys
from typing import Any

import torch
from torch import Tensor, nn

from ignite_zero._sharding.lazy import LocalShard, read_whole
from ignite_zero._tree import StateDict, rebuild


def is_dtensor(value: object) -> bool:
    module = sys.modules.get("torch.distributed.tensor")  # Slow to import, and nobody has a DTensor without it.
    return module is not None and isinstance(value, module.DTensor)


def manages(module: nn.Module) -> bool:
    """Return whether FSDP2 shards a module. Its parameters may be whole after a forward, so classes are checked too."""
    package = sys.modules.get("torch.distributed.fsdp")
    has_fsdp_class = package is not None and any(isinstance(child, package.FSDPModule) for child in module.modules())
    return has_fsdp_class or any(map(is_dtensor, module.parameters()))


def model_state(module: nn.Module) -> StateDict:
    from torch.distributed.checkpoint.state_dict import get_model_state_dict

    return get_model_state_dict(module)


def load_model(module: nn.Module, state: StateDict, strict: bool = True) -> None:
    from torch.distributed.checkpoint.state_dict import StateDictOptions, set_model_state_dict

    current = model_state(module)
    for name, value in state.items():
        if is_dtensor(current.get(name)) and value.shape != current[name].shape:
            found = tuple(value.shape)
            expected = tuple(current[name].shape)
            raise RuntimeError(f"{name!r} has shape {found}, not the model's {expected}.")
    local = {name: distribute_like(current.get(name), value) for name, value in state.items()}
    set_model_state_dict(module, local, options=StateDictOptions(strict=strict))


def distribute_like(like: Any, value: Any) -> Any:
    """Return ``value`` in memory: if ``like`` is a DTensor, only this rank's share of it. No rank communicates."""
    value = read_whole(value)
    if not is_dtensor(like):
        return value
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(value, like.device_mesh, like.placements, src_data_rank=None).clone()


def as_shards(state: StateDict) -> StateDict:
    """Return the state with a ``LocalShard`` for each DTensor."""
    return rebuild(state, lambda _, leaf: _shard(leaf) if is_dtensor(leaf) else leaf)


def _shard(tensor: Any) -> LocalShard | Tensor:
    """Return this rank's shard of a DTensor, or the whole tensor if it is not cut along exactly one dimension."""
    from torch.distributed.tensor import Shard

    mesh = tensor.device_mesh
    cutting_axes = [axis for axis, placement in enumerate(tensor.placements) if not placement.is_replicate()]
    if len(cutting_axes) != 1 or type(tensor.placements[cutting_axes[0]]) is not Shard:
        return tensor.full_tensor().detach().cpu()
    mesh_axis = cutting_axes[0]
    coordinate = mesh.get_coordinate()

    # With the sharded dimension first, the shard is a flat range of whole rows.
    dimension = tensor.placements[mesh_axis].dim
    other_dimensions = [other for other in range(tensor.dim()) if other != dimension]
    order = (dimension, *other_dimensions)
    rows_per_rank = -(-tensor.shape[dimension] // mesh.size(mesh_axis))
    row_numel = math.prod(tensor.shape[other] for other in other_dimensions)
    start = min(coordinate[mesh_axis] * rows_per_rank * row_numel, tensor.numel())

    # Of the ranks that hold the same shard, only the first saves it.
    is_replica = any(index > 0 for axis, index in enumerate(coordinate) if axis != mesh_axis)
    local = tensor.to_local().detach()
    numel = 0 if is_replica else local.numel()

    def read() -> Tensor:
        return local.permute(order).reshape(-1).cpu() if numel else torch.empty(0, dtype=local.dtype, device="cpu")

    return LocalShard(tensor.shape, tensor.dtype, order, start, start + numel, read)
