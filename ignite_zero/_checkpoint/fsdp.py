"""FSDP2 keeps its state in DTensors. As ``LocalShard`` objects they take the same road as this library's own shards."""

from __future__ import annotations

import math
import sys
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from ignite_zero import _tree
from ignite_zero._sharding.shards import LocalShard, read_whole


def is_dtensor(value: object) -> bool:
    module = sys.modules.get("torch.distributed.tensor")  # Slow to import, and nobody has a DTensor without it.
    return module is not None and isinstance(value, module.DTensor)


def any_dtensor(tensors: Iterable[Tensor]) -> bool:
    return any(map(is_dtensor, tensors))


def manages(module: nn.Module) -> bool:
    """After a forward without a backward, FSDP2 may leave the parameters whole, so the modules are asked too."""
    package = sys.modules.get("torch.distributed.fsdp")
    marked = package is not None and any(isinstance(each, package.FSDPModule) for each in module.modules())
    return marked or any_dtensor(module.parameters())


def model_state(module: nn.Module) -> dict[str, Any]:
    from torch.distributed.checkpoint.state_dict import get_model_state_dict

    return get_model_state_dict(module)


def load_model(module: nn.Module, state: dict[str, Any], strict: bool = True) -> None:
    from torch.distributed.checkpoint.state_dict import StateDictOptions, set_model_state_dict

    current = model_state(module)
    for name, value in state.items():
        if is_dtensor(current.get(name)) and value.shape != current[name].shape:
            raise RuntimeError(
                f"{name!r} has shape {tuple(value.shape)}, not the model's {tuple(current[name].shape)}."
            )
    placed = {name: spread_like(current.get(name), value) for name, value in state.items()}
    set_model_state_dict(module, placed, options=StateDictOptions(strict=strict))


def spread_like(model: Any, value: Any) -> Any:
    """``value`` in memory; if ``model`` is a DTensor, only this rank's share of it. No rank communicates."""
    value = read_whole(value)
    if not is_dtensor(model):
        return value
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(value, model.device_mesh, model.placements, src_data_rank=None).clone()


def as_parts(state: Any) -> Any:
    return _tree.rebuild(state, lambda _, leaf: _part(leaf) if is_dtensor(leaf) else leaf)


def _part(tensor: Any) -> LocalShard | Tensor:
    """Cut along one dimension, a share is a flat range once that dimension comes first. Other layouts are gathered."""
    from torch.distributed.tensor import Shard

    mesh, cuts = tensor.device_mesh, [axis for axis, each in enumerate(tensor.placements) if not each.is_replicate()]
    if len(cuts) != 1 or type(tensor.placements[cuts[0]]) is not Shard:
        return tensor.full_tensor().detach().cpu()
    dimension, place = tensor.placements[cuts[0]].dim, mesh.get_coordinate()
    order = (dimension, *(other for other in range(tensor.dim()) if other != dimension))
    local = tensor.to_local().detach()
    rows = -(-tensor.shape[dimension] // mesh.size(cuts[0]))
    start = min(place[cuts[0]] * rows * math.prod(tensor.shape[other] for other in order[1:]), tensor.numel())
    is_replica = any(index for axis, index in enumerate(place) if axis != cuts[0])
    count = 0 if is_replica else local.numel()

    def read() -> Tensor:
        return local.permute(order).reshape(-1).cpu() if count else torch.empty(0, dtype=local.dtype, device="cpu")

    return LocalShard(tensor.shape, tensor.dtype, order, start, start + count, read)
