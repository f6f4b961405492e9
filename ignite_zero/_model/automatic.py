"""``stage="auto"`` for a live model: measuring the machine, asking the planner, and reporting its choice."""

import gc
import itertools
import logging
import math
import os
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor

from ignite_zero._comm.group import RankGroup
from ignite_zero._config import ZeroConfig
from ignite_zero._memory.headroom import device_capacity
from ignite_zero._memory.pool import MemoryPool
from ignite_zero._memory.tiers import DEVICE, HOST, memory_runtime
from ignite_zero._sharding import planner
from ignite_zero._sharding.planner import Choice, Machine
from ignite_zero._tensors.handles import sharded_models_of
from ignite_zero._tensors.parameters import ManagedParameter

_LABEL = 'stage="auto"'
_STATE_KINDS = ("weights", "gradients", "optimizer")
_ADAM_STATES = 2
_REPORTED = ("stage", "shard_size", "offload_optimizer", "offload_params", "max_live_parameters", "recompute")


def choose(
    requested: ZeroConfig,
    parameters: Collection[Tensor],
    trained: Sequence[Tensor] | None,
    states: float,
    group: RankGroup,
    device: torch.device,
    may_plan_again: bool,
) -> Choice:
    """Return the settings for a model, which are the same on all ranks. Called on every rank.

    Args:
        trained: the parameters of the optimizer. ``None`` inside ``Init``, where Adam is expected for all that are not
            frozen.
        states: the optimizer's state, as a multiple of the size of ``trained``.
        may_plan_again: whether a model that has no optimizer yet may get other settings than it has.
    """
    if requested.stage != "auto":
        return Choice(requested, requested, {})
    gc.collect()  # a dropped model or optimizer may be waiting in a reference cycle, on some ranks only
    for sharded in sharded_models_of(parameters):
        # A second optimizer, or a new group of parameters, cannot move the model. Its state is evicted like any other.
        if sharded.choice.is_automatic and (sharded.optimizers or not may_plan_again):
            kept = {name: getattr(sharded.config, name) for name in sharded.choice.reasons}
            return Choice(_with_chosen(requested, kept), requested, sharded.choice.reasons)

    if trained is None:
        trained = list(parameters)
        states = _ADAM_STATES
    trained_ids = {id(parameter) for parameter in trained if parameter.requires_grad}
    sizes = planner.sizes_of(parameters, trained_ids, states, requested)
    return planner.choose(requested, sizes, _measure(requested, parameters, group, device))


def _with_chosen(requested: ZeroConfig, chosen: dict[str, Any]) -> ZeroConfig:
    """Return ``requested`` with the ``chosen`` values for the settings that it leaves open."""
    is_open = {name for name in chosen if name == "stage" or getattr(requested, name) == getattr(ZeroConfig, name)}
    return ZeroConfig(**vars(requested) | {name: chosen[name] for name in is_open})


def report(choice: Choice, group: RankGroup) -> None:
    """Log the planner's choice in one line, on rank 0."""
    if not choice.is_automatic or group.rank != 0:
        return
    settings = ", ".join(f"{name}={getattr(choice.config, name)!r}" for name in _REPORTED)
    # This is the lowest level that Python shows by default.
    logging.getLogger("ignite_zero").warning("stage='auto' chose %s. explain(model) gives the reasons.", settings)


def _measure(config: ZeroConfig, parameters: Collection[Tensor], group: RankGroup, device: torch.device) -> Machine:
    """Return the machine, with the room of the rank that has the least."""
    rooms = group.gather(_LABEL, _rooms(config, parameters, group, device))
    device_room, device_budget, host_room = map(min, zip(*rooms))
    return Machine(group.size, _ranks_in_a_host(group), device.type == "cpu", device_room, device_budget, host_room)


def _rooms(
    config: ZeroConfig, parameters: Collection[Tensor], group: RankGroup, device: torch.device
) -> tuple[float, float, float]:
    """Return what this rank has for the model: on the device, under ``device_memory``, and on the host.

    The memory that the model has now counts as free, and so does what other models have merely cached.
    """
    own_pools = {parameter._zero.pool for parameter in parameters if isinstance(parameter, ManagedParameter)}
    probe = MemoryPool(config, device, group.neighbours)

    def state_of_others(tier: str) -> int:
        others = [pool for pool in probe.sharing(tier) if pool not in own_pools]
        return sum(pool.held[part, kind] for pool in others for part in pool.counted_in(tier) for kind in _STATE_KINDS)

    budget = probe.limit(DEVICE) - state_of_others(DEVICE)
    host_room = probe.limit(HOST) - state_of_others(HOST)
    held_by_library = probe.used(DEVICE)
    device_room: float = math.inf
    runtime = memory_runtime(device)
    if runtime:
        plain = [parameter for parameter in parameters if not isinstance(parameter, ManagedParameter)]
        own_weights = sum(parameter.nbytes for parameter in plain if parameter.device.type == device.type)
        held_by_user = runtime.memory_allocated(device) - held_by_library - own_weights
        device_room = device_capacity(device, runtime) - max(held_by_user, 0) - state_of_others(DEVICE)
    elif probe.in_host_memory:
        device_room = host_room
        host_room = 0
    probe.close()
    return device_room, budget, host_room


def _ranks_in_a_host(group: RankGroup) -> int:
    """Return the length of the runs of consecutive ranks that share a host, or the group's size if those differ."""
    # Containers on one machine are hosts of their own to a launcher, and NCCL connects them by its network too.
    launched_together = min(group.gather(_LABEL, int(os.environ.get("LOCAL_WORLD_SIZE", 0))))
    hosts = [
        (machine, rank // launched_together if launched_together else 0)
        for machine, rank in zip(group.connection.machines, group.ranks)
    ]
    lengths = {len(list(run)) for _, run in itertools.groupby(hosts)}
    return lengths.pop() if len(lengths) == 1 else group.size
