"""What one rank holds for a model, worked out from shapes alone. The budgets and ``ignite-zero estimate`` share it."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import torch

from ignite_zero._config import ZeroConfig
from ignite_zero._memory.tiers import DEVICE, DISK, HOST
from ignite_zero._sharding.layout import ChunkPlan, master_placement, rounds_on_gather

AUTO = "auto"
_TIERS = {None: DEVICE, "cpu": HOST, "disk": DISK, "auto": AUTO}


class Workload(NamedTuple):
    """What the footprint depends on, beside the settings.

    Args:
        plans: the chunks to be added.
        largest: the greatest shard length and the greatest element size, of those and of earlier chunks.
        at_once: the elements that the largest block gathers.
        trained: the bytes of the whole gradient that a new optimizer brings.
        states: that optimizer's state, as a multiple of the gradient.
        training: whether the model has any optimizer.
        overlaps: whether transfers go on during compute, which takes more buffers.
    """

    plans: Sequence[ChunkPlan]
    largest: tuple[int, int]
    at_once: int
    trained: int
    states: float
    training: bool
    overlaps: bool


class Footprint(NamedTuple):
    """Bytes by tier, with ``AUTO`` for those that may live in any.

    Args:
        state: weights, masters, gradients and optimizer state.
        buffers: the most that is on its way somewhere at one time.
        optional: device memory that is used only if it is free: stage 1's whole gradient under ``no_sync``.
    """

    state: Counter[str]
    buffers: Counter[str]
    optional: int


def footprint(config: ZeroConfig, device: torch.device, ranks: int, work: Workload) -> Footprint:
    shards = config.shard_size or ranks
    state: Counter[str] = Counter({_TIERS[config.offload_optimizer]: int(work.trained * (1 + work.states) / shards)})
    for plan in work.plans:
        kind, length = plan.kind, plan.shard_length(shards, ranks // shards)
        copies, placement = (shards, None) if kind.resident else (1, config.offload_params)
        if not rounds_on_gather(config, device, shards, kind):
            state[_TIERS[placement]] += copies * length * kind.dtype.itemsize
        if kind.lowered and (kind.trainable or any(each.dtype != kind.dtype for each in plan.parameters.values())):
            state[_TIERS[master_placement(config, device, kind)]] += length * kind.master_dtype.itemsize

    length, itemsize = work.largest
    wide = length * max(itemsize, 4)  # a shard in the dtype of masters and gradients
    buffers = Counter({DEVICE: work.training * wide * (1 + 2 * shards * work.overlaps)})
    if config.offload_optimizer and device.type != "cpu" and not work.overlaps:  # the sum so far, beside the new one
        buffers[DEVICE] += work.training * wide
    if shards > 1 or config.offload_params:
        buffers[DEVICE] += work.at_once * itemsize + bool(config.offload_params and shards > 1) * length * itemsize
    if work.at_once and work.overlaps:  # the chunk ahead
        buffers[DEVICE] += shards * length * itemsize
    if config.offload_optimizer or config.offload_params:  # two chunks' state is open for the update
        tier = DEVICE if config.offload_optimizer is None else HOST
        buffers[tier] += int(wide * (1 + work.training * (2 + 2 * work.states)))
    return Footprint(state, buffers, work.trained if config.stage == 1 and ranks > 1 else 0)
