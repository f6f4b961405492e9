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

# Bounds on the default size of a chunk, in elements.
_SMALLEST_DEFAULT = 1 << 20  # below this, the cost of a transfer is mostly its meeting
_LARGEST_DEFAULT = 1 << 28
_LARGEST_ON_HOST = 1 << 23  # for CPU ranks, and with a disk to offload to
_LARGEST_OF_NARROW_LAYERS = 1 << 24  # for a chunk that has several layers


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
        """Return the elements of each of ``shards`` shards, padded so that ``replicas`` aligned parts fill one."""
        padded = sum(round_up(parameter.numel(), ALIGNMENT) for parameter in self.parameters.values())
        share = (padded + shards - 1) // shards
        return round_up(max(1, share), ALIGNMENT * replicas)


def choose_chunk_size(config: ZeroConfig, model: nn.Module, device: torch.device) -> int:
    """Return the number of elements that a chunk aims at.

    Small chunks save memory. Large ones save the host's time, and on CPU ranks the waits at each transfer.
    """
    if config.chunk_size:
        return config.chunk_size
    total = _numel_of(model)
    on_cpu = device.type == "cpu"
    if on_cpu and not (config.offload_optimizer or config.offload_params):
        # Below stage 3 only gradients wait in a chunk, so a larger one costs little memory.
        smallest = _SMALLEST_DEFAULT if config.stage == 3 else 4 * _SMALLEST_DEFAULT
        size = min(max(total // 9, smallest), _LARGEST_ON_HOST)
    elif on_cpu or config.offload_dir:
        size = min(max(total // 24, _SMALLEST_DEFAULT), _LARGEST_ON_HOST)
    else:
        several_narrow_layers = min(total // 24, _LARGEST_OF_NARROW_LAYERS)
        size = max(_largest_layer(model), several_narrow_layers)
        size = min(size, total // 8, _LARGEST_DEFAULT)  # a layer that is much of the model is cut into parts
        size = max(size, _SMALLEST_DEFAULT)
    for budget in (config.device_memory, config.host_memory):
        if budget:
            size = min(size, int(budget) // 128)
    if config.stage == 3 and isinstance(config.max_live_parameters, int):
        size = min(size, config.max_live_parameters // 3)
    return max(size, 1)


def _numel_of(module: nn.Module) -> int:
    return sum(tensor.numel() for tensor in stored(module))


def _largest_layer(model: nn.Module) -> int:
    """Return the elements of the largest module that has a sibling of its own class, as the layers of a stack do."""
    largest = 0
    for parent in model.modules():
        classes = collections.Counter(map(type, parent.children()))
        for child in parent.children():
            if classes[type(child)] > 1 and is_callable(child):
                largest = max(largest, _numel_of(child))
    return largest


def is_callable(module: nn.Module) -> bool:
    """Return whether a module has a ``forward``. A container such as ``ModuleList`` has none."""
    forward = getattr(type(module), "forward", None)  # the class of a scripted module has none
    return forward is not nn.Module.forward or "forward" in vars(module)


def is_block(module: nn.Module, numel: Callable[[Tensor], int], chunk_size: int) -> bool:
    """Return whether a module gets all its weights at once. ``numel`` is 0 for a weight that needs no gather."""
    if not is_callable(module):
        return False
    total = sum(map(numel, stored(module)))
    own = sum(map(numel, stored(module, recurse=False)))
    return total <= chunk_size or total == own or _torch.is_compiled(module)


def plan(
    model: nn.Module, parameters: Mapping[str, Tensor], config: ZeroConfig, chunk_size: int, persistent: int = 0
) -> list[ChunkPlan]:
    """Return the chunks for ``parameters``, in model order and cut between blocks.

    Args:
        parameters: by name. Any that are not in ``model`` stay whole, since no call of the model would gather them.
        persistent: the elements that are persistent already.
    """
    unplaced = {id(parameter): name for name, parameter in parameters.items()}
    planned = set(unplaced)
    resident = _resident_ids(model, parameters, config, persistent)
    dtypes = _compute_dtypes(model, config)

    def counted_numel(parameter: Tensor) -> int:
        """Return what a parameter adds to the size of its block."""
        if id(parameter) not in planned:  # such as one on DDP's ignore list, whose size may differ by rank
            return 0
        is_persistent_one = config.stage == 3 and id(parameter) in resident
        return 0 if is_persistent_one else parameter.numel()

    def kind_of(parameter: Tensor) -> ChunkKind:
        is_resident = id(parameter) in resident
        if parameter.dtype.is_floating_point and id(parameter) in dtypes:
            return ChunkKind(is_resident, dtypes[id(parameter)], torch.float32, parameter.requires_grad)
        return ChunkKind(is_resident, parameter.dtype, parameter.dtype, parameter.requires_grad)

    blocks = list(_blocks(model, counted_numel, chunk_size))
    blocks += [[parameter] for parameter in parameters.values()]  # for the parameters that are not in the model
    chunks: list[ChunkPlan] = []
    newest: dict[ChunkKind, ChunkPlan] = {}  # for each kind, the chunk that is being filled
    for block in blocks:
        kinds: dict[ChunkKind, dict[str, Tensor]] = {}
        for parameter in block:
            name = unplaced.pop(id(parameter), None)
            if name:  # a tied weight goes with its first use
                kinds.setdefault(kind_of(parameter), {})[name] = parameter
        for kind, members in kinds.items():
            numel = sum(parameter.numel() for parameter in members.values())
            if kind in newest and newest[kind].numel + numel > chunk_size:
                del newest[kind]
            for name, parameter in members.items():
                if kind not in newest or len(newest[kind].parameters) == BITS:  # a request has a bit for each member
                    newest[kind] = ChunkPlan(kind)
                    chunks.append(newest[kind])
                newest[kind].parameters[name] = parameter
                newest[kind].numel += parameter.numel()
    return chunks


def _resident_ids(model: nn.Module, parameters: Mapping[str, Tensor], config: ZeroConfig, persistent: int) -> set[int]:
    """Return the ids of the parameters that stay whole. The arguments are those of ``plan``."""
    inside = {id(parameter) for parameter in stored(model)}
    resident = set()
    for parameter in parameters.values():
        if config.stage != 3 or id(parameter) not in inside:
            resident.add(id(parameter))
        elif is_persistent(parameter.numel(), persistent, config):
            resident.add(id(parameter))
            persistent += parameter.numel()
    return resident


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
    """Return where a chunk's master is offloaded to, or ``None`` for the device.

    The masters of persistent parameters stay on the device. Other masters go with the optimizer, or else with the
    weights. No step reads the masters of frozen weights, so they may leave the device even without any offload setting.
    """
    if kind.resident and config.stage == 3:
        return None
    unused = not kind.trainable and device.type != "cpu"
    return config.offload_optimizer or config.offload_params or ("auto" if unused else None)


def rounds_on_gather(config: ZeroConfig, device: torch.device, shards: int, kind: ChunkKind) -> bool:
    """Return whether a chunk keeps no 16-bit shard, because a gather rounds its master. See Note [Masters]."""
    on_accelerator = device.type != "cpu" and not (config.offload_optimizer or config.offload_params)
    return kind.lowered and kind.trainable and not kind.resident and shards > 1 and on_accelerator


class Sized(Protocol):
    """A chunk, or its plan."""

    numel: int


def find_blocks(model: nn.Module, where: Mapping[int, Sized], chunk_size: int) -> dict[str, tuple[nn.Module, int]]:
    """Return by name the modules that get their weights all at once, each with the elements that its call gathers.

    Args:
        where: by a parameter's id, its chunk. Only parameters that must be gathered have an entry.
    """

    def numel(parameter: Tensor) -> int:
        return parameter.numel() if id(parameter) in where else 0

    blocks = {}
    for name, module in model.named_modules():
        chunks = [where[id(parameter)] for parameter in stored(module) if id(parameter) in where]
        sizes = {id(chunk): chunk.numel for chunk in chunks}
        if sizes and is_block(module, numel, chunk_size):
            blocks[name or type(module).__name__] = module, sum(sizes.values())
    return blocks


def is_persistent(numel: int, already: int, config: ZeroConfig) -> bool:
    """Return whether a parameter stays whole at stage 3, beside the ``already`` persistent elements."""
    small = numel <= config.param_persistence_threshold
    return numel == 0 or (small and already + numel <= config.model_persistence_threshold)


def _blocks(module: nn.Module, numel: Callable[[Tensor], int], chunk_size: int) -> Iterator[Sequence[Tensor]]:
    """Yield, in model order, the groups of parameters that should not be split between chunks."""
    if is_block(module, numel, chunk_size) and not _torch.is_compiled(module):
        yield list(stored(module))
        return
    for parameter in stored(module, recurse=False):
        yield [parameter]
    for child in module.children():
        yield from _blocks(child, numel, chunk_size)
