"""What one rank would hold under a configuration, from the same chunks that training would make."""

from collections import Counter

import torch
from torch import nn

from ignite_zero._config import ZeroConfig
from ignite_zero._memory.tiers import DEVICE, HOST
from ignite_zero._sharding.footprint import AUTO, Workload, footprint
from ignite_zero._sharding.layout import choose_chunk_size, find_blocks, plan


def predict(model: nn.Module, config: ZeroConfig, ranks: int, states: int) -> tuple[Counter[str], Counter[str]]:
    """The bytes of state and of buffers, by tier. The optimizer keeps ``states`` tensors for each parameter."""
    shards, device = config.shard_size or ranks, torch.device(config.device or "cuda")
    chunk_size = choose_chunk_size(config, model, device)
    plans = plan(model, dict(model.named_parameters()), config, chunk_size)
    where = {id(each): chunk for chunk in plans if not chunk.kind.resident for each in chunk.parameters.values()}
    needs = [needed for _, needed in find_blocks(model, where, chunk_size).values()]
    at_once = max([0, *needs, *(chunk.numel for chunk in where.values())])
    length = max(chunk.shard_length(shards, ranks // shards) for chunk in plans)
    largest = length, max(chunk.kind.dtype.itemsize for chunk in plans)
    trained = sum(chunk.numel * chunk.kind.master_dtype.itemsize for chunk in plans if chunk.kind.trainable)
    work = Workload(plans, largest, at_once, trained, states, training=True, overlaps=True)
    state, buffers, optional = footprint(config, device, ranks, work)
    buffers[DEVICE] += optional

    flexible = state.pop(AUTO, 0)
    room = int(config.device_memory or 0) if AUTO in (config.offload_optimizer, config.offload_params) else 0
    on_device = min(flexible, max(0, room - state[DEVICE] - buffers[DEVICE]))
    state.update({DEVICE: on_device, HOST: flexible - on_device})
    if device.type == "cpu":
        for sizes in (state, buffers):
            sizes[HOST] += sizes.pop(DEVICE, 0)
    return state, buffers
