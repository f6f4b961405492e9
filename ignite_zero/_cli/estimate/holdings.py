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
    """Return what one rank holds.

    Args:
        states: the size of the optimizer's state, as a multiple of the gradient's.
        step: the activations through a forward and a backward, if they are known.
        accumulates: whether gradients stay beside the activations of a further forward.
        whole_tensors: whether the optimizer steps whole tensors, as one with 8-bit state does.
    """
    shards = config.shard_size or ranks
    device = torch.device(config.device or "cuda")
    chunk_size = choose_chunk_size(config, model, device)
    plans = plan(model, dict(named_stored(model)), config, chunk_size)

    # The chunks that are gathered for a block's call, and the elements that each outermost block needs at once.
    gathered = [chunk for chunk in plans if not chunk.kind.resident]
    chunk_of = {id(parameter): chunk for chunk in gathered for parameter in chunk.parameters.values()}
    blocks = dict(find_blocks(model, chunk_of, chunk_size).values())
    nested = {module for block in blocks for child in block.children() for module in child.modules()}
    needs = [needed for block, needed in blocks.items() if block not in nested]
    largest_chunk = max((chunk.numel for chunk in gathered), default=0)

    lengths = [(chunk.shard_length(shards, ranks // shards), chunk.kind) for chunk in plans]
    sizes = largest_of((length, kind.dtype.itemsize) for length, kind in lengths)
    widest = max((gradient_bytes(length, kind) for length, kind in lengths if kind.trainable), default=0)
    trained = sum(chunk.numel * chunk.kind.master_dtype.itemsize for chunk in plans if chunk.kind.trainable)
    work = Workload(plans, sizes, widest, max([largest_chunk, *needs]), trained, states, training=True, overlaps=True)
    state, buffers, optional = footprint(config, device, ranks, work)
    update = whole_update_peak(config, ranks, work) if whole_tensors else 0
    buffers[DEVICE] = max(buffers[DEVICE] + optional, update)
    _place_automatic_state(state, buffers, config)

    peak = None
    if step:
        cap = default_cap(config, device, shards > 1, needs, largest_chunk)
        spare = max(int(config.device_memory) - state[DEVICE], buffers[DEVICE]) if config.device_memory else math.inf
        in_step = step_peak(config, ranks, work, step, cap, spare, accumulates)
        model_buffers = sum(buffer.nbytes for buffer in model.buffers())  # No budget counts these.
        peak = state[DEVICE] + model_buffers + max(in_step, update)
    if device.type == "cpu":
        if peak is not None:
            peak += state[HOST] + buffers[HOST]
        state[HOST] += state.pop(DEVICE, 0)
        buffers[HOST] += buffers.pop(DEVICE, 0)
    return Prediction(state, buffers, peak)


def _place_automatic_state(state: Counter[str], buffers: Counter[str], config: ZeroConfig) -> None:
    """Count the state whose place is "auto" on the device as far as it fits, and the rest on the host."""
    automatic = state.pop(AUTO, 0)
    room = int(config.device_memory or 0) if AUTO in (config.offload_optimizer, config.offload_params) else 0
    on_device = min(automatic, max(0, room - state[DEVICE] - buffers[DEVICE]))
    state[DEVICE] += on_device
    state[HOST] += automatic - on_device
