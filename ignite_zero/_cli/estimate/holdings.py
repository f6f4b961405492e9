"""What one rank would hold under a configuration, from the same chunks that training would make."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import nn

from ignite_zero._config import ZeroConfig
from ignite_zero._memory.tiers import DEVICE, HOST
from ignite_zero._sharding.footprint import AUTO, Stretch, footprint, step_peak, whole_update_peak
from ignite_zero._sharding.gatherer import default_cap
from ignite_zero._sharding.layout import choose_chunk_size, plan
from ignite_zero._sharding.needs import needs_of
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
    parameters = dict(named_stored(model))
    needs = needs_of(
        model,
        plan(model, parameters, config, chunk_size),
        chunk_size=chunk_size,
        ranks=ranks,
        shards=shards,
        overlaps=True,
        trained=list(parameters.values()),
        states=states,
        has_optimizer=True,
    )
    work = needs.workload
    state, buffers, optional = footprint(config, device, ranks, work)
    update = whole_update_peak(config, ranks, work) if whole_tensors else 0
    buffers[DEVICE] = max(buffers[DEVICE] + optional, update)
    _place_automatic_state(state, buffers, config)

    peak = None
    if step:
        cap = default_cap(config, device, shards > 1, needs.block_sizes, needs.largest_chunk)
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
