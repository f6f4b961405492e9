"""Offload and automatic placement, on a second device: the simulated one everywhere, and CUDA where there is one."""

import copy
import functools
import gc
import itertools
import math
import os
import resource
from unittest import mock

import pytest
import torch
from torch import nn

import ignite_zero as zero
from ignite_zero._comm import streams
from ignite_zero._comm.communicator import Communicator
from ignite_zero._comm.contribution import Contribution
from ignite_zero._comm.group import RankGroup
from ignite_zero._comm.transport import Collectives, Job
from ignite_zero._memory import policy
from tests.support import simulated
from tests.support.layered import AUTO, DEPTH, LAYER, LAYERED, WEIGHTS, stack, stack_loss, take_step, wrapped
from tests.support.marks import on_ranks
from tests.support.memory import collector_off
from tests.support.ranks import rank, world
from tests.support.truth import STAGES, Net, Pair, adamw, assert_same_weights, batch, net_loss, seeded


def trained(**settings):
    model, optimizer = wrapped(Net, max_grad_norm=0.5, **settings)
    for step in range(3):
        take_step(model, optimizer, step, net_loss, micro_batches=2)
        if step == 0:
            model.load_state_dict(model.state_dict())
            optimizer.load_state_dict(optimizer.state_dict())
    stats = zero.memory_stats(model)
    state = optimizer.state_dict()["state"]
    optimizer.destroy()
    return (model.state_dict(), state), stats


def assert_offload_changes_nothing(device, settings, precision, folder):
    """Compare each placement of state and weights with one run that offloads nothing."""
    settings = settings | {"device": device, "precision": precision, "offload_dir": folder}
    if precision == "fp16":
        settings["loss_scale"] = 64
    # Where another kernel updates a master, its last bit may tip a 16-bit weight.
    atol = 1e-3 if precision and device != "cpu" else 1e-6
    expected, _ = trained(**settings)
    places = (None, "cpu", "disk", "auto")
    for state, weights in itertools.product(places, places if settings["stage"] == 3 else [None]):
        result, stats = trained(offload_optimizer=state, offload_params=weights, **settings)
        torch.testing.assert_close(result, expected, atol=atol, rtol=1e-4, msg=lambda text: f"{state} {weights} {text}")  # noqa: B023
        for kind, place in (("optimizer", state), ("gradients", state), ("weights", weights)):
            if place in ("cpu", "disk"):
                assert stats["host" if place == "cpu" else "disk"][kind]["current"] > 0
                assert stats["device"][kind]["current"] == 0
    assert os.listdir(folder) == []


@pytest.mark.sweep(9)
@pytest.mark.parametrize("precision", [None, "bf16", "fp16"])
@on_ranks(1, 2, devices=["sim", "cuda"])
def test_offload_changes_no_result(device, settings, precision, tmp_path):
    assert_offload_changes_nothing(device, settings, precision, tmp_path)


@pytest.mark.sweep(3)
@pytest.mark.parametrize("precision", [None, "bf16"])
@on_ranks(2)
def test_offload_changes_no_result_on_cpu_ranks(settings, precision, tmp_path):
    assert_offload_changes_nothing("cpu", settings, precision, tmp_path)


@pytest.mark.parametrize("make", [adamw, torch.optim.Adafactor])
@pytest.mark.parametrize(
    "settings",
    [*STAGES.values(), STAGES[3] | {"offload_params": "disk", "offload_optimizer": "cpu"}],
    ids=["stage 1", "stage 2", "stage 3", "offloaded"],
)
@on_ranks(1, 2, stages=(), devices=["sim", "cuda"])
def test_a_device_gives_the_plain_result(device, settings, make, tmp_path):
    pair = Pair(make=make, device=device, offload_dir=tmp_path, **settings).train(2)
    pair.both(lambda model, _: model.last.weight.data.clamp_(-0.1, 0.1).size())
    pair.backward(5)
    expected, norm = pair.both(lambda model, _: nn.utils.clip_grad_norm_(model.parameters(), 0.1))
    torch.testing.assert_close(norm.cpu(), expected)
    pair.step()
    pair.check(atol=1e-4)
    assert_same_weights(copy.deepcopy(pair.model), pair.plain, atol=1e-4)


def steady_step(device, **settings):
    """Return the bytes that the fourth step uploads, and assert that it keeps to the budget and allocates nothing."""
    model, optimizer = wrapped(stack, device=device, **LAYERED, **settings)
    account = optimizer._core.sharded_models[0].pool
    for step in range(4):
        before = zero.memory_stats(model)["moved"]
        allocations = account.allocations
        take_step(model, optimizer, step)
    stats = zero.memory_stats(model)
    assert stats["device"]["total"]["peak"] <= settings.get("device_memory", math.inf)
    if world() == 1 or settings.get("device_memory", math.inf) > WEIGHTS:  # else shards trade room with whole chunks
        assert account.allocations == allocations
    return stats["moved"]["host_to_device"] - before["host_to_device"]


ON_THE_HOST = {"offload_optimizer": "cpu", "offload_params": "cpu"}


@on_ranks(1, 2, devices=["sim", "cuda"])
def test_a_fixed_offload_uploads_the_shards_twice_and_half_as_many_bytes_in_16_bits(device):
    uploaded = steady_step(device, **ON_THE_HOST)
    assert 1.8 < uploaded / (WEIGHTS // world()) <= 2
    assert steady_step(device, precision="bf16", **ON_THE_HOST) == uploaded / 2


@pytest.mark.parametrize("budget", [{}, {"device_memory": 5 * WEIGHTS}], ids=["no budget", "a large budget"])
@on_ranks(1, 2, devices=["sim", "cuda"])
def test_auto_uploads_nothing_where_all_fits(device, budget):
    assert steady_step(device, **budget, **AUTO) == 0


@on_ranks(1, 2, devices=["sim", "cuda"])
def test_auto_uploads_less_with_room_for_half_of_the_shards(device):
    fixed = steady_step(device, **ON_THE_HOST)
    automatic = steady_step(device, device_memory=WEIGHTS // world() // 2, **AUTO)
    if world() == 1:
        assert automatic / fixed <= 0.8
    else:  # Whole gathered chunks take a part of the room.
        assert automatic / fixed < 1


@pytest.mark.parametrize(
    "settings", [*STAGES.values(), STAGES[3] | AUTO], ids=["stage 1", "stage 2", "stage 3", "automatic"]
)
@on_ranks(1, 2, stages=(), devices=["sim"])
def test_a_step_never_waits_for_the_device(device, settings):
    model, optimizer = wrapped(Net, device=device, max_grad_norm=1.0, precision="bf16", **settings)
    inputs = batch(0, 0).to(device)
    for _ in range(3):
        before = simulated.counters()
        take_step(model, optimizer, 0, lambda model, *_: model(inputs).mean())
    assert simulated.counters()["synchronizations"] == before["synchronizations"]


@on_ranks(1, devices=["sim"], check_races=False)
def test_the_host_updates_chunks_in_the_order_in_which_their_gradients_arrive():
    """Were the last download the first to be waited for, the host would stand idle all through backward."""
    model, optimizer = wrapped(stack, device="sim", offload_optimizer="cpu", **LAYERED)
    take_step(model, optimizer, 0)
    copy = streams.Streams.copy
    wait = streams._Queued.wait
    downloads = []
    waited = []

    def note_copy(self, target, *args):
        transfer = copy(self, target, *args)
        if target.is_cpu:
            downloads.append(transfer)
        return transfer

    def note_wait(transfer, on_host=False):
        if on_host and transfer in downloads:
            waited.append(transfer)
        wait(transfer, on_host)

    with mock.patch.object(streams.Streams, "copy", note_copy), mock.patch.object(streams._Queued, "wait", note_wait):
        take_step(model, optimizer, 1)
    gradients = downloads[:DEPTH]  # the rest are weights, which go to the host for the update
    assert [transfer for transfer in dict.fromkeys(waited) if transfer in gradients] == gradients


@pytest.mark.parametrize("on_host", [False, True])
@on_ranks(1, devices=["sim"], check_races=False)
def test_removing_a_wait_is_noticed(on_host):
    wait = streams._Queued.wait

    def careless(copy, on_host=False, skip=on_host):
        if on_host != skip:
            wait(copy, on_host)

    simulated.reset()
    with mock.patch.object(streams._Queued, "wait", careless), pytest.raises(AssertionError):
        Pair(device="sim", offload_optimizer="cpu", offload_params="cpu", **STAGES[3]).train().check()
    assert simulated.races()
    torch.accelerator.synchronize()


@on_ranks(1, devices=["sim"])
def test_auto_backs_off_when_batches_grow(device):
    """With no budget given, the device's own size is the limit, and batches grow after the warm-up."""
    base = torch.sim.memory_allocated()
    simulated.set_limit(base + 2 * WEIGHTS)
    pair = Pair(stack, device=device, **LAYERED, **AUTO)
    held = []
    for step, rows in enumerate((8, 8, 8, 180, 180)):
        pair.train(1, functools.partial(stack_loss, rows=rows), start=step)
        held.append(zero.memory_stats(pair.model)["device"]["total"]["current"])
    pair.check(atol=1e-4)
    assert held[2] > 1.2 * WEIGHTS  # weights and some optimizer state had moved in
    assert torch.sim.max_memory_allocated() - base > 1.5 * WEIGHTS


def assert_spills(device, folder):
    shard = WEIGHTS // world()
    budgets = {"device_memory": shard, "host_memory": 3 * shard // 2}
    with pytest.raises(MemoryError, match=r"host_memory=.* is too small.*needs .* bytes.*offload_dir"):
        wrapped(stack, device=device, **budgets, **LAYERED, **AUTO)
    with pytest.raises(MemoryError, match="device_memory=.* is too small.*offload_optimizer"):
        wrapped(stack, device=device, **budgets, **LAYERED)
    pair = Pair(stack, device=device, offload_dir=folder, **budgets, **LAYERED, **AUTO).train(4, stack_loss)
    stats = zero.memory_stats(pair.model)
    assert stats["device"]["total"]["peak"] <= budgets["device_memory"]
    assert shard < stats["host"]["total"]["peak"] <= budgets["host_memory"]
    assert shard < stats["disk"]["total"]["current"] < 3.5 * shard
    with pytest.raises(MemoryError, match="ShardedSaver"):
        pair.optimizer.state_dict()
    pair.optimizer.destroy()
    assert_same_weights(pair.model, pair.plain, atol=1e-4)


@on_ranks(1, 2, devices=["sim", "cuda"])
def test_auto_spills_to_host_and_then_disk(device, tmp_path):
    assert_spills(device, tmp_path)


@on_ranks(2)
def test_auto_spills_to_disk_on_cpu_ranks(tmp_path):
    assert_spills("cpu", tmp_path)


@on_ranks(1, devices=["sim", "cuda"])
def test_init_builds_a_model_that_fits_only_device_and_host_together(device):
    runtime = torch.get_device_module(device)
    plain = seeded(stack)
    stack_loss(stack().to(device), 0, 0)  # cuBLAS keeps a workspace from its first use
    gc.collect()
    budgets = {"device_memory": int(0.7 * WEIGHTS), "host_memory": int(0.7 * WEIGHTS)}
    persistent = {"param_persistence_threshold": LAYER, "model_persistence_threshold": DEPTH * LAYER // 2}
    for settings in (persistent | {"offload_params": "cpu"}, AUTO):
        base = runtime.memory_allocated()
        runtime.reset_peak_memory_stats()
        with zero.Init(device=device, **LAYERED | budgets | settings):
            model = seeded(stack)
        stats = zero.memory_stats(model)
        assert runtime.max_memory_allocated() - base <= budgets["device_memory"]
        assert stats["host"]["total"]["peak"] <= budgets["host_memory"]
        assert stats["host"]["weights"]["current"] + stats["device"]["weights"]["current"] == WEIGHTS
        if settings is not AUTO:
            assert model[0][0].weight.device.type == device
            assert model[0][0].weight.data_ptr()
        for step in range(2):
            with torch.no_grad():
                torch.testing.assert_close(stack_loss(model, step, 0).cpu(), stack_loss(plain, step, 0))
        zero.unshard(model, keep_weights=False)
        assert runtime.memory_allocated() == base


@on_ranks(1, devices=["sim", "cuda"])
def test_a_model_that_was_built_on_the_cpu_passes_through_the_device_piece_by_piece(device):
    runtime = torch.get_device_module(device)
    base = runtime.memory_allocated()
    runtime.reset_peak_memory_stats()
    zero.shard(seeded(stack), device=device, offload_params="cpu", **LAYERED)
    assert runtime.max_memory_allocated() - base < WEIGHTS / 8


@on_ranks(1, devices=["sim", "cuda"])
def test_activations_are_parked_on_the_host(device):
    runtime = torch.get_device_module(device)
    peaks = []
    for stage, offload in ((3, False), (3, True), (2, True)):
        pair = Pair(stack, device=device, offload_activations=offload, **LAYERED | {"stage": stage})
        pair.train(1, stack_loss)
        base = runtime.memory_allocated()
        runtime.reset_peak_memory_stats()
        pair.train(2, functools.partial(stack_loss, rows=256), start=1).check(atol=1e-4)
        peaks.append(runtime.max_memory_allocated() - base)
        parked = zero.memory_stats(pair.model)["host"]["activations"]
        assert parked["current"] == 0
        assert (parked["peak"] > 0) == offload
        del pair
    assert max(peaks[1:]) < peaks[0] / 3


@pytest.mark.parametrize(
    "places",
    [{}, AUTO, {"offload_optimizer": "disk", "offload_params": "cpu", "offload_activations": True}],
    ids=["no offload", "automatic", "all offloaded"],
)
@on_ranks(1, 2, devices=["sim", "cuda"])
def test_device_pinned_and_disk_use_return_to_the_start(device, places, tmp_path):
    def held():
        pinned = simulated.pinned_bytes() if device == "sim" else 0
        return torch.get_device_module(device).memory_allocated(), pinned, len(os.listdir("/proc/self/fd"))

    def train():
        model, optimizer = wrapped(stack, device=device, offload_dir=tmp_path, precision="bf16", **LAYERED, **places)
        for step in range(2):
            take_step(model, optimizer, step)
        return model, optimizer

    train()  # The first run makes what a process keeps.
    with collector_off():
        before = held()
        train()
        assert held() == before, "after dropping the model and the optimizer"
        _model, optimizer = train()
        optimizer.destroy()
        del optimizer
        assert held() == before, "after destroy()"


@on_ranks(2)
def test_a_full_disk_is_named_and_loses_nothing(tmp_path):
    model = seeded(stack)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    if rank() == 1:
        resource.setrlimit(resource.RLIMIT_FSIZE, (WEIGHTS // 8, limits[1]))
    try:
        with pytest.raises(OSError, match="offload_dir=.* has no room"):
            zero.shard(model, offload_params="disk", offload_dir=tmp_path, **LAYERED)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert_same_weights(zero.unshard(model), seeded(stack), atol=0)


@on_ranks(2)
def test_a_folder_that_cannot_be_made_is_named(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(OSError, match="cannot be written to"):
        zero.shard(seeded(stack), offload_params="disk", offload_dir=tmp_path / "file" / "below", **LAYERED)


@on_ranks(1, devices=["cuda"])
def test_nccl_collectives_gather_and_reduce():
    """A lone rank makes no transfers, so NCCL's calls are tried by hand."""
    transport = Collectives(RankGroup.of(), [0], Communicator.of(RankGroup.of(), [0], torch.device("cuda", 0)))
    values = torch.arange(64.0, device="cuda")
    full = torch.zeros(64, device="cuda")
    job = Job("a test", 2, lambda nbytes: mock.Mock(view=lambda dtype, numel: torch.empty_like(full)))
    transport.gather(values, full, job).wait()
    transport.gather(full, full, job).wait()
    assert torch.equal(full, values)
    transport.reduce(Contribution.of(2 * values), full, job).wait()
    assert torch.equal(full, 2 * values)


@pytest.mark.parametrize("threshold", [0, 100, 10_000])
@pytest.mark.parametrize("bias", [True, False], ids=["bias", "no bias"])
@on_ranks(1, devices=["cpu", "cuda"])
def test_recurrent_layers_give_the_plain_result(device, bias, threshold):
    def loss(model, *key):
        model.flatten_parameters()
        return model(batch(*key, 4, 2, 16).to(next(model.parameters()).device))[0].square().mean()

    torch.backends.cudnn.allow_tf32 = False
    build = functools.partial(nn.LSTM, 16, 16, bias=bias)
    Pair(build, device=device, stage=3, param_persistence_threshold=threshold).train(3, loss).check(atol=1e-4)


def test_the_policy_evicts_what_is_needed_last():
    trace = policy.Trace()
    for chunk, backward in [(0, False), (1, False), (2, False), (2, True), (1, True), (0, True)]:
        trace.visit(chunk, backward)
    trace.restart()
    next_uses = [functools.partial(trace.next_use, chunk) for chunk in range(3)]
    tenants = [mock.Mock(next_use=next_use, reluctance=policy.Reluctance.COPIES) for next_use in next_uses]
    victims = []
    for chunk, backward in [(0, False), (1, False), (2, False), (2, True), (1, True)]:
        trace.visit(chunk, backward)
        victims.append(tenants.index(policy.choose_victim(tenants)))
    assert victims == [0, 0, 0, 2, 2]
    assert policy.choose_victim(tenants[:1], horizon=0) is None
