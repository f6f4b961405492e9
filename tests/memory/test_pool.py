"""Pools and tiered buffers on their own."""

import gc
import random

import pytest
import torch
from torch import nn

import ignite_zero as zero
from ignite_zero._memory.pool import MemoryPool
from ignite_zero._memory.tiered import TieredBuffer
from ignite_zero._memory.tiers import DEVICE, HOST
from tests.support.marks import on_ranks


def pool_on(device, **settings):
    gc.collect()  # an earlier test's model may have a budget
    return MemoryPool(zero.ZeroConfig(**settings), torch.empty(0, device=device).device, neighbours={})


@on_ranks(1)
def test_a_buffer_is_reused_only_when_no_tensor_points_into_it():
    pool = pool_on("cpu", host_memory=3000)
    address = pool.lease(HOST, "buffers", 1000).view(torch.uint8, 1000).data_ptr()
    kept = pool.lease(HOST, "buffers", 1000).view(torch.uint8, 1000).fill_(1)
    assert kept.data_ptr() == address
    lease = pool.lease(HOST, "buffers", 1000)
    lease.view(torch.uint8, 1000).zero_()
    assert kept.sum() == 1000
    with pytest.raises(MemoryError, match="host_memory=.* is too small.*3,500 bytes"):
        pool.lease(HOST, "buffers", 2500)


@on_ranks(1, devices=["sim"])
def test_a_tiered_buffer_keeps_its_values_through_any_moves(tmp_path):
    generator = random.Random(0)
    pool = pool_on("sim", offload_dir=tmp_path, offload_optimizer="auto", device_memory=2000, host_memory=4000)
    truths = [torch.zeros(100) for _ in range(8)]
    buffers = [
        TieredBuffer(pool, "weights", 100, torch.float32, place) for place in ("cpu", "disk", "auto", "auto") * 2
    ]
    for buffer in buffers:
        with buffer.edit(0, 100, read=False) as values:
            values.zero_()
    for step in range(600):
        index = generator.randrange(8)
        tier = generator.choice([DEVICE, HOST])
        action = generator.randrange(4)
        buffer = buffers[index]
        truth = truths[index]
        if action == 0:
            with buffer.opened(tier, write=True) as values:
                values.add_(step)
            truth.add_(step)
        elif action == 1:
            with buffer.edit(10, 30) as values:
                values.mul_(0.5)
            truth[10:30] *= 0.5
        elif action == 2:
            buffer.prefetch(tier)
        else:
            assert torch.equal(buffer.read(0, 100).cpu(), truth)
        if step % 50 == 0:
            pool.end_step()
    values = None
    assert pool.peak[DEVICE, "total"] <= 2000
    assert pool.peak[HOST, "total"] <= 4000


@on_ranks(1, devices=["sim"])
def test_models_on_two_devices_share_the_budget_of_the_host():
    def build(device, **settings):
        model = nn.Sequential(*(nn.Linear(128, 128) for _ in range(16)))  # 1 MiB
        return zero.shard(model, device=device, host_memory="1.5MiB", param_persistence_threshold=0, **settings)

    gc.collect()
    on_cpu = build("cpu")
    with pytest.raises(MemoryError, match="host_memory=1.50 MiB is too small"):
        build("sim", offload_params="cpu")
    zero.unshard(on_cpu)
    zero.unshard(build("sim", offload_params="cpu"))
