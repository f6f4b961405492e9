"""What one rank would hold under a configuration, from the same chunks that training would make."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import nn

from ignite_zero._config import ZeroConfig
from ignite_zero._memory.tiers import DEVICE, HOST
from ignite_zero._sharding.footprint import (
    AUTO,
    Stretch,
    Workload,
    footprint,
    gradient_bytes,
    largest_of,
    step_peak,
    whole_update_peak,
)
from ignite_zero._sharding.gatherer import default_cap
from ignite_zero._sharding.layout import choose_chunk_size, find_blocks, plan
from ignite_zero._sharding.stored import named_stored


class Prediction(NamedTuple):
    """Bytes by tier. ``peak`` is that of the compute tier with activations, if a step was given."""

    state: Counter[str]
    buffers: Counter[str]
    peak: int | None


def predict(
    model: nn.Module,
    config: ZeroConfig,
    ranks: int,
    states: float,
    step: Sequence[Stretch] = (),
    accumulates: bool = False,
    whole_tensors: bool = False,
) -> Prediction:
    """The optimizer's state is ``states`` times the size of the gradient. 8-bit state needs ``whole_tensors``."""
    shards, device = config.shard_size or ranks, torch.device(config.device or "cuda")
    chunk_size = choose_chunk_size(config, model, device)
    plans = plan(model, dict(named_stored(model)), config, chunk_size)
    where = {id(each): chunk for chunk in plans if not chunk.kind.resident for each in chunk.parameters.values()}
    blocks = dict(find_blocks(model, where, chunk_size).values())
    inner = {each for block in blocks for child in block.children() for each in child.modules()}
    needs = [needed for block, needed in blocks.items() if block not in inner]
    largest = max((chunk.numel for chunk in where.values()), default=0)
    lengths = [(chunk.shard_length(shards, ranks // shards), chunk.kind) for chunk in plans]
    sizes = largest_of((length, kind.dtype.itemsize) for length, kind in lengths)
    widest = max((gradient_bytes(length, kind) for length, kind in lengths if kind.trainable), default=0)
    trained = sum(chunk.numel * chunk.kind.master_dtype.itemsize for chunk in plans if chunk.kind.trainable)
    work = Workload(plans, sizes, widest, max([largest, *needs]), trained, states, training=True, overlaps=True)
    state, buffers, optional = footprint(config, device, ranks, work)
    update = whole_update_peak(config, ranks, work) * whole_tensors
    buffers[DEVICE] = max(buffers[DEVICE] + optional, update)

    flexible = state.pop(AUTO, 0)
    room = int(config.device_memory or 0) if AUTO in (config.offload_optimizer, config.offload_params) else 0
    on_device = min(flexible, max(0, room - state[DEVICE] - buffers[DEVICE]))
    state.update({DEVICE: on_device, HOST: flexible - on_device})
    own = sum(each.nbytes for each in model.buffers())  # The model's buffers are not the library's, so no budget's.
    peak = None
    if step:
        cap = default_cap(config, device, shards > 1, needs, largest)
        spare = max(int(config.device_memory) - state[DEVICE], buffers[DEVICE]) if config.device_memory else math.inf
        peak = state[DEVICE] + own + max(step_peak(config, ranks, work, step, cap, spare, accumulates), update)
    if device.type == "cpu":
        peak = peak and peak + state[HOST] + buffers[HOST]
        for each in (state, buffers):
            each[HOST] += each.pop(DEVICE, 0)
    return Prediction(state, buffers, peak)
