"""What must hold of a model, and be the same on all ranks, before it is sharded."""

import dataclasses
from collections.abc import Mapping

import torch
from torch import Tensor, nn

from ignite_zero._comm.group import RankGroup
from ignite_zero._comm.request import digest
from ignite_zero._config import ZeroConfig
from ignite_zero._libraries import bitsandbytes
from ignite_zero._model.ddp import DDP_ERROR, left_alone_by_ddp
from ignite_zero._sharding.edits import checksum
from ignite_zero._tensors.parameters import ManagedParameter

_PER_RANK = ("device", "process_group", "offload_dir", "device_memory", "host_memory", "timeout")


def check_shard_size(config: ZeroConfig, group: RankGroup) -> int:
    """Return the number of ranks that share one copy of the model, or raise if it does not divide the ranks."""
    size = config.shard_size or group.size
    if group.size % size:
        choices = ", ".join(str(divisor) for divisor in range(1, group.size + 1) if group.size % divisor == 0)
        raise ValueError(f"shard_size={size} does not divide the {group.size} ranks. Choose one of {choices}.")
    return size


def has_own_dispatch(tensor: Tensor) -> bool:
    return type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__


def check_model(model: nn.Module, parameters: Mapping[str, Tensor], device: torch.device, ranks: int) -> None:
    """Raise for a module or a parameter that cannot be sharded."""
    for name, module in model.named_modules():
        if isinstance(module, nn.parallel.DistributedDataParallel | nn.DataParallel):
            raise ValueError(DDP_ERROR)
        if isinstance(module, torch.jit.ScriptModule) and any(True for _ in module.parameters()):
            raise ValueError(
                f"{name or 'The model'!r} is TorchScript, which holds its weights where they cannot be sharded. "
                "Use the module as it was before torch.jit, or torch.compile it."
            )
        if isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.sparse and module.weight.requires_grad:
            raise ValueError(f"{name!r} makes sparse gradients, which cannot be sharded. Build it with sparse=False.")
    for name in left_alone_by_ddp(model):
        if ranks > 1 and name in parameters and parameters[name].requires_grad:
            raise ValueError(
                f"{name!r} is in _ddp_params_and_buffers_to_ignore, and ZeroOptimizer averages the gradients of all "
                "that it steps. Give each rank's own weights an ordinary optimizer beside it, and build them "
                "outside Init."
            )
    for name, parameter in parameters.items():
        if isinstance(parameter, ManagedParameter):
            continue
        if nn.parameter.is_lazy(parameter):
            raise ValueError(f"{name!r} is lazy and has no shape yet. Run one forward before sharding the model.")
        bitsandbytes.check(name, parameter)
        if has_own_dispatch(parameter) or parameter.layout != torch.strided or parameter.is_quantized:
            raise ValueError(
                f"{name!r} is a {type(parameter).__name__} with layout {parameter.layout}, and only ordinary dense "
                "parameters can be sharded. Pass the model as it was before another library converted it."
            )
        if parameter.is_meta != (device.type == "meta"):
            raise ValueError(
                f"{name!r} is on {parameter.device} and device is {device}. A parameter on meta has no values: to "
                "build a model that no rank can hold, use `with Init():`; to lay one out only, set device='meta'."
            )


def check_own_weights(own: Mapping[str, Tensor], config: ZeroConfig) -> None:
    for name, weight in own.items():
        if weight.requires_grad and config.precision == "fp16":
            raise ValueError(
                f"{name!r} is in _ddp_params_and_buffers_to_ignore, so nothing would take the loss scale of "
                "precision='fp16' out of its gradient. Use precision='bf16', or autocast with a GradScaler."
            )


def describe(model: nn.Module, parameters: Mapping[str, Tensor], config: ZeroConfig) -> dict[str, str]:
    """Return the facts that must be equal on all ranks, by their names in an error."""
    shared = [field.name for field in dataclasses.fields(config) if field.name not in _PER_RANK]
    facts = {f"the setting {name}": repr(getattr(config, name)) for name in shared}
    for kind, tensors in (("parameter", parameters), ("buffer", dict(model.named_buffers()))):
        for name, tensor in tensors.items():
            description = f"shape {tuple(tensor.shape)}, {tensor.dtype}"
            if tensor.layout == torch.strided and not tensor.is_contiguous():
                description += f", strides {tensor.stride()}"
            if kind == "parameter" and not tensor.requires_grad:
                description += ", frozen"
            facts[f"the {kind} {name!r}"] = description
    for name in left_alone_by_ddp(model):
        if name in parameters and not isinstance(parameters[name], ManagedParameter):
            facts[f"{name!r}, of _ddp_params_and_buffers_to_ignore"] = f"digest {checksum(parameters[name].data):x}"
    return facts | {"the order of the parameters": f"digest {digest(list(parameters)):x}"}
