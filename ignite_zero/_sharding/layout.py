"""Cutting a model into chunks. Only shapes are looked at, so this works on a model without weights."""

import collections
import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor, nn

from ignite_zero import _torch
from ignite_zero._comm.request import BITS
from ignite_zero._config import PRECISIONS, ZeroConfig
from ignite_zero._sharding.fp32 import fp32_parameter_ids, keeps_fp32
from ignite_zero._sharding.stored import exact_ids, stored
from ignite_zero._sizes import round_up

ALIGNMENT = 16  # elements; vector and tensor-core kernels want aligned weights
_SMALLEST_DEFAULT = 1 << 20  # below this, the cost of a transfer is mostly its meeting


class ChunkKind(NamedTuple):
    """What all parameters of a chunk have in common."""

    resident: bool  # whether the whole weights stay on the device: stages 1 and 2, and persistent parameters
    dtype: torch.dtype  # for compute and transfers
    master_dtype: torch.dtype
    trainable: bool

    @property
    def lowered(self) -> bool:
        return self.dtype != self.master_dtype


@dataclasses.dataclass
class ChunkPlan:
    """A run of whole parameters that travel together."""

    kind: ChunkKind
    parameters: dict[str, Tensor] = dataclasses.field(default_factory=dict)
    numel: int = 0

    def shard_length(self, shards: int, replicas: int = 1) -> int:
        padded = sum(round_up(parameter.numel(), ALIGNMENT) for parameter in self.parameters.values())
        return round_up(max(1, -(-padded // shards)), ALIGNMENT * replicas)


def choose_chunk_size(config: ZeroConfig, model: nn.Module, device: torch.device) -> int:
    """Small chunks save memory. Large ones save the host's time, and on CPU ranks the waits at each transfer."""
    if config.chunk_size:
        return config.chunk_size
    total, on_cpu = sum(each.numel() for each in stored(model)), device.type == "cpu"
    if on_cpu or config.offload_dir:
        ample = on_cpu and not (config.offload_optimizer or config.offload_params)
        smallest = _SMALLEST_DEFAULT * (
            4 if ample and config.stage != 3 else 1
        )  # there, only gradients wait in a chunk
        size = min(max(total // (9 if ample else 24), smallest), 1 << 23)
    else:  # a layer, or several narrow ones, or a part of one that is much of the model
        size = max(min(max(_largest_layer(model), min(total // 24, 1 << 24)), total // 8, 1 << 28), _SMALLEST_DEFAULT)
    for budget in (config.device_memory, config.host_memory):
        size = min(size, int(budget) // 128) if budget else size
    if config.stage == 3 and isinstance(config.max_live_parameters, int):
        size = min(size, config.max_live_parameters // 3)
    return max(size, 1)


def _largest_layer(model: nn.Module) -> int:
    """The elements of the largest module that has a sibling of its own class, as the layers of a stack do."""
    largest = 0
    for parent in model.modules():
        classes = collections.Counter(map(type, parent.children()))
        layers = (child for child in parent.children() if classes[type(child)] > 1 and is_callable(child))
        largest = max([largest, *(sum(each.numel() for each in stored(layer)) for layer in layers)])
    return largest


def is_callable(module: nn.Module) -> bool:
    forward = getattr(type(module), "forward", None)  # the class of a scripted module has none
    return forward is not nn.Module.forward or "forward" in vars(module)


def is_block(module: nn.Module, numel: Callable[[Tensor], int], chunk_size: int) -> bool:
    """Whether a module is handed all of its weights at once. ``numel`` is 0 for those that need no gather."""
    if not is_callable(module):
        return False
    total = sum(map(numel, stored(module)))
    own = sum(map(numel, stored(module, recurse=False)))
    return total <= chunk_size or total == own or _torch.is_compiled(module)


def plan(
    model: nn.Module, parameters: Mapping[str, Tensor], config: ZeroConfig, chunk_size: int, persistent: int = 0
) -> list[ChunkPlan]:
    """Chunks for ``parameters``, in model order and cut between blocks.

    Args:
        parameters: by name. Those that are not in ``model`` stay whole, since no call of it would gather them.
        persistent: the elements that are persistent already.
    """
    inside = {id(parameter) for parameter in stored(model)}
    names = {id(parameter): name for name, parameter in parameters.items()}
    dtypes = _compute_dtypes(model, config)
    resident = set()
    for key, parameter in zip(names, parameters.values()):
        if config.stage != 3 or key not in inside:
            resident.add(key)
        elif is_persistent(parameter.numel(), persistent, config):
            resident.add(key)
            persistent += parameter.numel()

    planned = set(names)

    def weight(parameter: Tensor) -> int:
        if id(parameter) not in planned:  # such as a rank's own, whose size may differ by rank
            return 0
        return parameter.numel() if config.stage != 3 or id(parameter) not in resident else 0

    chunks: list[ChunkPlan] = []
    newest: dict[ChunkKind, ChunkPlan] = {}
    for block in (*_blocks(model, weight, chunk_size), *([each] for each in parameters.values())):
        kinds: dict[ChunkKind, dict[str, Tensor]] = {}
        for parameter in block:
            if name := names.pop(id(parameter), None):  # a tied weight goes with its first use
                dtype = master = parameter.dtype
                if dtype.is_floating_point and id(parameter) in dtypes:
                    dtype = dtypes[id(parameter)]
                    master = torch.float32
                kind = ChunkKind(id(parameter) in resident, dtype, master, parameter.requires_grad)
                kinds.setdefault(kind, {})[name] = parameter
        for kind, members in kinds.items():
            numel = sum(parameter.numel() for parameter in members.values())
            if kind in newest and newest[kind].numel + numel > chunk_size:
                del newest[kind]
            for name, parameter in members.items():
                if kind not in newest or len(newest[kind].parameters) == BITS:  # a request has a bit for each
                    newest[kind] = ChunkPlan(kind)
                    chunks.append(newest[kind])
                newest[kind].parameters[name] = parameter
                newest[kind].numel += parameter.numel()
    return chunks


def _compute_dtypes(model: nn.Module, config: ZeroConfig) -> dict[int, torch.dtype]:
    """Return by id the dtype that each parameter is computed with, for those that ``precision`` applies to."""
    if not config.precision:
        return {}
    untouched = exact_ids(model)
    for module in filter(keeps_fp32, model.modules()):
        untouched.update(map(id, stored(module, recurse=False)))
    wide = fp32_parameter_ids(model, config.fp32_modules)
    keys = set(map(id, stored(model))) - untouched
    return {key: torch.float32 if key in wide else PRECISIONS[config.precision] for key in keys}


def master_placement(config: ZeroConfig, device: torch.device, kind: ChunkKind) -> str | None:
    """Persistent parameters take no host memory. Other masters go with the optimizer, or else with the weights.

    No step reads those of frozen weights, so they leave the device wherever there is room for them.
    """
    if kind.resident and config.stage == 3:
        return None
    unused = not kind.trainable and device.type != "cpu"
    return config.offload_optimizer or config.offload_params or ("auto" if unused else None)


def rounds_on_gather(config: ZeroConfig, device: torch.device, shards: int, kind: ChunkKind) -> bool:
    """Whether a chunk keeps no 16-bit shard. See Note [Masters]."""
    on_accelerator = device.type != "cpu" and not (config.offload_optimizer or config.offload_params)
    return kind.lowered and kind.trainable and not kind.resident and shards > 1 and on_accelerator


class Sized(Protocol):
    """A chunk, or its plan."""

    numel: int


def find_blocks(model: nn.Module, where: Mapping[int, Sized], chunk_size: int) -> dict[str, tuple[nn.Module, int]]:
    """By name, the modules that are handed their weights all at once, each with the elements that this gathers.

    Args:
        where: by a parameter's id, the chunk that holds it, for those that must be gathered.
    """

    def numel(parameter: Tensor) -> int:
        return parameter.numel() if id(parameter) in where else 0

    blocks = {}
    for name, module in model.named_modules():
        sizes = {id(where[id(each)]): where[id(each)].numel for each in stored(module) if id(each) in where}
        if sizes and is_block(module, numel, chunk_size):
            blocks[name or type(module).__name__] = module, sum(sizes.values())
    return blocks


def is_persistent(numel: int, already: int, config: ZeroConfig) -> bool:
    small = numel <= config.param_persistence_threshold
    return numel == 0 or (small and already + numel <= config.model_persistence_threshold)


def _blocks(module: nn.Module, numel: Callable[[Tensor], int], chunk_size: int) -> Iterator[Sequence[Tensor]]:
    if is_block(module, numel, chunk_size) and not _torch.is_compiled(module):
        yield list(stored(module))
        return
    yield from ([parameter] for parameter in stored(module, recurse=False))
    for child in module.children():
        yield from _blocks(child, numel, chunk_size)
