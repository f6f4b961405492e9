"""What one rank would hold under a configuration, from the same chunks that training would make."""

from __future__ import annotations

from collections import Counter
from typing import NamedTuple

import torch
from torch import nn

from ignite_zero._chunks.chunk import master_placement
from ignite_zero._chunks.layout import ChunkPlan, choose_chunk_size, plan
from ignite_zero._config import ZeroConfig
from ignite_zero._memory.tiers import DEVICE, DISK, HOST
from ignite_zero._model.hooks import find_blocks

_AUTO = "auto"
_TIERS = {None: DEVICE, "cpu": HOST, "disk": DISK, "auto": _AUTO}


class Footprint(NamedTuple):
    """Bytes by tier."""

    state: Counter[str]  # weights, masters, gradients and optimizer state
    buffers: Counter[str]  # the most that is on its way somewhere at one time


def footprint(model: nn.Module, config: ZeroConfig, ranks: int, states: int) -> Footprint:
    """``states`` is the number of tensors that the optimizer keeps for each parameter."""
    shards, device = config.shard_size or ranks, torch.device(config.device or "cuda")
    chunk_size = choose_chunk_size(config, sum(each.numel() for each in model.parameters()), device)
    chunks = plan(model, dict(model.named_parameters()), config, chunk_size)
    lengths = [chunk.shard_length(shards, ranks // shards) for chunk in chunks]

    state: Counter[str] = Counter()
    for chunk, length in zip(chunks, lengths):
        copies, placement = (shards, None) if chunk.resident else (1, config.offload_params)
        state[_TIERS[placement]] += copies * length * chunk.dtype.itemsize
        master = length * chunk.master_dtype.itemsize
        if chunk.master_dtype != chunk.dtype:
            state[_TIERS[master_placement(config, chunk.resident)]] += master
        if chunk.trainable:
            state[_TIERS[config.offload_optimizer]] += (1 + states) * master

    buffers = _buffers(config, chunks, lengths, shards, states)
    if shards > 1 or config.offload_params:
        buffers[DEVICE] += _gathered(model, chunks, chunk_size)
    if config.stage == 1 and ranks > 1:  # accumulation keeps a whole gradient, which is what saves its traffic
        buffers[DEVICE] += sum(4 * shards * length for chunk, length in zip(chunks, lengths) if chunk.trainable)

    flexible = state.pop(_AUTO, 0)
    on_device = min(flexible, max(0, int(config.device_memory or 0) - state[DEVICE] - buffers[DEVICE]))
    state.update({DEVICE: on_device, HOST: flexible - on_device})
    if device.type == "cpu":
        for sizes in (state, buffers):
            sizes[HOST] += sizes.pop(DEVICE, 0)
    return Footprint(state, buffers)


def _gathered(model: nn.Module, chunks: list[ChunkPlan], chunk_size: int) -> int:
    """The weights of the largest block, and one chunk that is fetched ahead."""
    where = {id(each): chunk for chunk in chunks if not chunk.resident for each in chunk.parameters.values()}
    largest = max((chunk.numel * chunk.dtype.itemsize for chunk in where.values()), default=0)
    blocks = find_blocks(model, where, chunk_size).values()  # type: ignore[arg-type]
    return largest + max([largest, *(sum(each.numel * each.dtype.itemsize for each in used) for _, used in blocks)])


def _buffers(config: ZeroConfig, chunks: list[ChunkPlan], lengths: list[int], shards: int, states: int) -> Counter[str]:
    """Two chunks' gradients are being reduced at a time, and two chunks' offloaded state is being updated."""
    shard = max(length * max(chunk.master_dtype.itemsize, 4) for chunk, length in zip(chunks, lengths))
    buffers = Counter({DEVICE: (1 + 2 * shards) * shard})
    if config.offload_params and shards > 1:
        buffers[DEVICE] += shard
    if config.offload_optimizer:
        buffers[HOST] += (3 + 2 * states) * shard
    return buffers
