"""What automatic placement takes the rest of the process to need."""

import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch

import ignite_zero as zero
from tests.support import simulated
from tests.support.layered import AUTO, LAYERED, WEIGHTS, stack, take_step, wrapped
from tests.support.marks import on_ranks


def moved(model):
    counts = zero.memory_stats(model)["moved"]
    return counts["host_to_device"] + counts["device_to_host"]


@on_ranks(1, devices=["sim"])
def test_a_few_more_bytes_early_in_a_step_move_nothing(device):
    simulated.set_limit(torch.sim.memory_allocated() + 60 * WEIGHTS)
    model, optimizer = wrapped(stack, device=device, **LAYERED, **AUTO)
    held = []
    model.register_forward_pre_hook(lambda *_: held.append(torch.empty(crumb, dtype=torch.uint8, device=device)))

    def loss(model, step, rank):
        return model(inputs).square().mean()

    inputs = torch.ones(256, 128, device=device)
    counts = []
    for step, crumb in enumerate((64, 64, 64, 64, 64 << 10)):  # noqa: B007
        take_step(model, optimizer, step, loss)
        held.clear()
        counts.append(moved(model))
    assert counts[2] == counts[3] == counts[4]


@on_ranks(2, devices=["sim"])
def test_weights_give_way_when_free_memory_is_in_pieces(device):
    """The simulated allocator makes no holes, so they are reported as CUDA's would report them."""

    def stats(device):
        counts = {"all": {"current": torch.sim.memory_allocated(), "peak": torch.sim.max_memory_allocated()}}
        return {
            "allocated_bytes": counts,
            "requested_bytes": counts,
            "inactive_split_bytes": {"all": {"current": holes}},
        }

    simulated.set_limit(torch.sim.memory_allocated() + 2 * WEIGHTS)
    model = zero.shard(stack().requires_grad_(False), device=device, max_live_parameters="auto", **LAYERED)
    kept = []
    with mock.patch.object(torch.sim, "memory_stats_as_nested_dict", stats, create=True), torch.no_grad():
        for holes in (0, 0, 0, WEIGHTS):  # noqa: B007
            model(torch.ones(2, 128, device=device))
            kept.append(zero.memory_stats(model)["device"]["gathered"]["current"])
    assert kept[2] >= WEIGHTS
    assert kept[3] < WEIGHTS / 2


@pytest.mark.parametrize(("rows", "releases"), [(2, 0), (3, 1)], ids=["the same size", "another size"])
@on_ranks(2, devices=["sim"])
def test_a_full_device_releases_its_cached_blocks_before_a_batch_of_another_size(device, rows, releases):
    """The simulated allocator caches nothing, so blocks are reported as CUDA's would report them."""
    simulated.set_limit(torch.sim.memory_allocated() + WEIGHTS)
    model = zero.shard(stack().requires_grad_(False), device=device, max_live_parameters="auto", **LAYERED)
    with torch.no_grad():
        for _ in range(3):
            model(torch.ones(2, 128, device=device))
        reserved = torch.sim.memory_allocated() + WEIGHTS // 8
        with mock.patch.multiple(torch.sim, memory_reserved=lambda _: reserved, empty_cache=mock.DEFAULT) as patched:
            model(torch.ones(rows, 128, device=device))
    assert patched["empty_cache"].call_count == releases


@pytest.mark.gpu
@pytest.mark.long
def test_auto_trains_where_the_default_does_on_batches_of_varying_length():
    if torch.cuda.get_device_properties(0).total_memory < 23 << 30:
        pytest.skip("needs a GPU of 24 GB")
    script = Path(__file__).parents[2] / "examples" / "benchmarks" / "lengths.py"
    subprocess.run([sys.executable, script, "--seeds", "3"], check=True)
