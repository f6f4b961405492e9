"""What sharding does differently on an accelerator, tried on the simulated one."""

import copy
import functools
from unittest import mock

import pytest
import torch
from ignite.engine import Engine
from torch import nn

import ignite_zero as zero
from ignite_zero._sharding.layout import choose_chunk_size
from tests.support import simulated
from tests.support.layered import AUTO, LAYERED, WEIGHTS, WIDTH, stack, stack_loss, take_step, wrapped
from tests.support.marks import on_ranks
from tests.support.ranks import rank, world
from tests.support.truth import STAGES, Net, Pair, adamw, batch, net_loss, seeded, sgd


def moved_by(model, route, action):
    before = zero.memory_stats(model)["moved"][route]
    action()
    return zero.memory_stats(model)["moved"][route] - before


# Streams and threads


class TwoStreams(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b, self.c = (nn.Linear(23, 23) for _ in range(3))

    def forward(self, x):
        x = self.a(x)
        if x.is_cpu:
            return self.b(x) + self.c(x)
        main = torch.sim.current_stream()
        side = torch.sim.Stream()
        side.wait_stream(main)
        x.record_stream(side)
        with torch.sim.stream(side):
            y = self.b(x)
        z = self.c(x)
        main.wait_stream(side)
        y.record_stream(main)
        return y + z


SHARDED = {"stage": 3, "param_persistence_threshold": 0}


@pytest.mark.parametrize(
    "settings",
    [{"stage": 2}, SHARDED, SHARDED | {"offload_optimizer": "cpu", "offload_params": "cpu"}],
    ids=["stage 2", "stage 3", "offloaded"],
)
@on_ranks(1, 2, stages=(), devices=["sim"])
def test_a_block_may_run_on_another_stream(settings):
    def loss(model, *key):
        return model(batch(*key, 4, 23).to(model.a.weight.device)).square().mean()

    Pair(TwoStreams, device="sim", chunk_size=600, **settings).train(4, loss).check()


@on_ranks(1, 2, stages=[3], devices=["sim"])
def test_a_whole_step_may_run_on_another_stream(settings):
    pair = Pair(device="sim", **settings)
    main = torch.sim.current_stream()
    side = torch.sim.Stream()
    side.wait_stream(main)
    with torch.sim.stream(side):
        pair.train(4)
    main.wait_stream(side)
    pair.check()


@on_ranks(2, stages=[2, 3], devices=["sim"])
def test_one_backward_may_reach_models_on_two_devices(settings):
    pairs = [Pair(functools.partial(Net, 12), device=device, **settings) for device in ("cpu", "sim")]
    for step in range(6):
        sum(net_loss(pair.model, step, rank()).cpu() for pair in pairs).backward()
        for pair in pairs:
            (sum(net_loss(pair.plain, step, of_rank) for of_rank in range(world())) / world()).backward()
            pair.step()
            pair.zero_grad()
    for pair in pairs:
        pair.check(atol=1e-4)


# Reduces


class Scaled(nn.Module):
    """The gradient of its weight is its input."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(96 * world()))

    def forward(self, x):
        return (self.weight * x).sum()


def assert_summed_in_fp32(shard_size):
    """Values so far apart that a sum in bf16 would lose the smaller."""

    def values(of_rank, use):
        return (batch(use, of_rank, 96 * world()) * 300.0 ** -(of_rank + use)).bfloat16()

    model = Scaled()
    settings = STAGES[3] | {"chunk_size": 1000, "max_live_parameters": None, "shard_size": shard_size}
    optimizer = zero.ZeroOptimizer(model, sgd(model.parameters()), device="sim", precision="bf16", **settings)
    shards = shard_size or world()
    for twice, itemsize in [(None, 2)] * 3 + [(1, 4), (None, 2)]:  # one rank's second use makes a sum, in fp32
        uses = [range(1 + (of_rank == twice)) for of_rank in range(world())]
        optimizer.zero_grad()
        loss = sum(model(values(rank(), use).to("sim")) for use in uses[rank()])
        sent = moved_by(model, "reduced", loss.backward)
        expected = sum(values(of_rank, use).double() for of_rank in range(world()) for use in uses[of_rank]) / world()
        torch.testing.assert_close(model.weight.grad.cpu().double(), expected, rtol=1e-6, atol=1e-7)
        assert twice or sent == 96 * world() // shards * (shards - 1) * itemsize


@on_ranks(2, 4, devices=["sim"])
def test_gradients_travel_in_16_bits_and_are_summed_in_fp32():
    assert_summed_in_fp32(shard_size=None)


@on_ranks(4, devices=["sim"])
def test_gradients_are_summed_in_fp32_across_groups_of_shards():
    assert_summed_in_fp32(shard_size=2)


@on_ranks(2, devices=["sim"])
def test_only_masters_and_optimizer_state_stay_on_the_device_between_steps():
    settings = {"stage": 3, "precision": "bf16", "device": "sim", "chunk_size": 1024**2}
    model, optimizer = wrapped(lambda: nn.Sequential(*(nn.Linear(1024, 1024, False) for _ in range(4))), **settings)
    base = torch.sim.memory_allocated() - zero.memory_stats(model)["device"]["total"]["current"]
    for step in range(3):
        take_step(model, optimizer, step, lambda model, *key: model(batch(*key, 2, 1024).to("sim")).mean())
    optimizer.zero_grad()
    assert torch.sim.memory_allocated() - base == pytest.approx(12 * 4 * 1024**2 / world(), rel=0.001)


@on_ranks(1, devices=["sim"])
def test_state_that_stays_on_the_host_is_not_pinned():
    before = simulated.pinned_bytes()
    model, optimizer = wrapped(stack, device="sim", precision="bf16", offload_optimizer="cpu", **LAYERED)
    take_step(model, optimizer, 0)
    assert zero.memory_stats(model)["host"]["total"]["current"] > 4 * WEIGHTS
    assert WEIGHTS <= simulated.pinned_bytes() - before < 1.2 * WEIGHTS  # the gradients


@on_ranks(2, devices=["sim"])
def test_an_update_on_the_host_with_one_thread_is_warned_of():
    with mock.patch("os.cpu_count", lambda: 64), pytest.warns(UserWarning, match=r"torch.set_num_threads\(32\)"):
        wrapped(Net, device="sim", offload_optimizer="cpu")


@on_ranks(1, devices=["sim"])
def test_a_checkpoint_has_the_random_state_of_the_models_device(tmp_path):
    """The model is on a second device, which is not the current one."""
    model, optimizer = wrapped(Net, device="sim")
    optimizer._core.sharded_models[0].device = second = torch.device("sim", 1)
    states = {second: torch.tensor([1], dtype=torch.uint8)}
    generators = {"get_rng_state": states.get, "set_rng_state": lambda state, device: states.update({device: state})}
    to_save = {"model": model, "trainer": Engine(lambda *_: None)}
    to_save["trainer"].run([0])
    with mock.patch.multiple(torch.sim, **generators):
        zero.Checkpoint(to_save, zero.ShardedSaver(tmp_path))(to_save["trainer"])
        states[second] = None
        zero.Checkpoint(to_save, zero.ShardedSaver(tmp_path)).resume()
    assert states == {second: 1}


@on_ranks(1)
def test_the_norm_of_a_large_gradient_in_host_memory_is_exact():
    settings = {"stage": 2}
    model = seeded(lambda: nn.Linear(8192, 4099, bias=False))
    optimizer = zero.ZeroOptimizer(model, torch.optim.SGD(model.parameters(), 0.1), **settings)
    inputs = batch(0, 0, 1, 8192)
    slopes = batch(1, 0, 1, 4099)
    (model(inputs) * slopes).sum().backward()  # the gradient is their outer product
    expected = inputs.double().norm() * slopes.double().norm()
    assert optimizer.clip_grad_norm_(1.0).item() == pytest.approx(expected.item(), rel=1e-5)


# Frozen weights


def with_frozen_layers(dtype):
    model = Net(width=32)
    model.layers.to(dtype).requires_grad_(False)
    return model


def frozen_bytes(model, tier):
    chunks = {parameter._zero.chunk for parameter in model.layers.parameters()}
    buffers = {buffer for chunk in chunks for buffer in (chunk.weights, chunk.master) if buffer.home == tier}
    return sum(buffer.nbytes for buffer in buffers) * world() / sum(chunk.full_length for chunk in chunks)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@on_ranks(2, devices=["sim", "cpu"])
def test_frozen_weights_have_a_master_only_where_16_bits_are_not_exact(device, dtype):
    settings = SHARDED | {"precision": "bf16", "device": device}
    plain = seeded(functools.partial(with_frozen_layers, dtype)).float()
    model, optimizer = wrapped(functools.partial(with_frozen_layers, dtype), **settings)
    model.load_state_dict(model.state_dict())
    take_step(model, optimizer, 0, net_loss)
    masters = 4 if dtype == torch.float32 else 0
    expected = (2, masters) if device == "sim" else (2 + masters, 0)
    assert (frozen_bytes(model, "device"), frozen_bytes(model, "host")) == expected
    for version in (model, copy.deepcopy(model)):
        torch.testing.assert_close(version.layers.state_dict(), plain.layers.state_dict(), atol=0, rtol=0)
    # An edit that 16 bits cannot hold. It is made in the dtype that the Parameter was built with.
    model.layers[1].weight.mul_(1.0001)
    plain.layers[1].weight.copy_(plain.layers[1].weight.to(dtype) * 1.0001)
    torch.testing.assert_close(model.layers.state_dict(), plain.layers.state_dict(), atol=0, rtol=0)

    # Thawed, they train as if they had never been frozen.
    weights = model.state_dict()
    other, other_optimizer = wrapped(functools.partial(Net, width=32), **settings)
    other.load_state_dict(weights)
    other_optimizer.load_state_dict(optimizer.state_dict())
    model.requires_grad_(True)
    for step in range(1, 3):
        take_step(model, optimizer, step, net_loss)
        take_step(other, other_optimizer, step, net_loss)
    torch.testing.assert_close(model.state_dict(), other.state_dict())
    assert frozen_bytes(model, "host") == 0


@on_ranks(2, devices=["sim", "cpu"])
def test_16_bit_weights_that_are_frozen_after_sharding_get_no_master(device):
    model = zero.shard(seeded(lambda: Net(width=32).bfloat16()), precision="bf16", device=device, **SHARDED)
    model.layers.requires_grad_(False)  # as an adapter library does
    _optimizer = zero.ZeroOptimizer(model, adamw(model.last.parameters()))
    assert frozen_bytes(model, "device") == 2


# Keeping gathered weights


@pytest.mark.parametrize("cap", ["auto", 10**9])
@on_ranks(2, devices=["sim", "cpu"])
def test_a_large_cap_keeps_weights_over_a_window_and_frozen_ones_over_steps(device, cap):
    def build():
        model = stack()
        model[:24].requires_grad_(False)
        model[0].requires_grad_(True)
        return model

    pair = Pair(build, device=device, max_live_parameters=cap, **LAYERED)

    def window(step):
        for micro in range(3):
            pair.backward(10 * step + micro, stack_loss)
        pair.step()
        pair.zero_grad()

    gathered = [moved_by(pair.model, "gathered", functools.partial(window, step)) for step in range(4)]
    assert gathered[-1] == pytest.approx(9 / 32 * WEIGHTS / 2, rel=0.01)  # the trainable layers, once
    for model in (pair.plain, pair.model):
        model[5][0].weight.mul_(-1)
    window(4)
    pair.check(atol=1e-4)


AUTO_CAP = LAYERED | {"device": "sim", "max_live_parameters": "auto"}


@on_ranks(2, devices=["sim"])
def test_auto_gives_weights_back_when_a_batch_is_longer():
    """All weights fit beside a short batch, and few beside the long one."""
    pair = Pair(lambda: stack().requires_grad_(False).append(nn.Linear(WIDTH, 1)), **AUTO_CAP)
    simulated.set_limit(torch.sim.memory_allocated() + 1.6 * WEIGHTS)

    def loss(model, step, of_rank):
        rows = 150 if step in (4, 6) else 4
        return model(batch(step, of_rank, rows, WIDTH).to(model[0][0].weight.device).requires_grad_()).square().mean()

    gathered = [moved_by(pair.model, "gathered", functools.partial(pair.train, 1, loss, step)) for step in range(8)]
    assert gathered[3] < WEIGHTS / 100
    assert gathered[4] > WEIGHTS / 8
    pair.check(atol=1e-4)


@pytest.mark.parametrize("earlier", ["before set-up", "in the step"])
@on_ranks(1, devices=["sim"])
def test_auto_sees_a_spike_below_the_peak_so_far(earlier):
    def spike(mib):
        torch.empty(mib << 20, dtype=torch.uint8, device="sim")

    def build():
        return nn.Sequential(*(nn.Linear(128, 128) for _ in range(64)))

    simulated.set_limit(torch.sim.memory_allocated() + (11 << 20))
    if earlier == "before set-up":
        spike(9)
    pair = Pair(build, device="sim", stage=3, chunk_size=20_000, param_persistence_threshold=0, **AUTO)
    if earlier == "in the step":
        pair.model[0].register_forward_hook(lambda *_: spike(9))
    pair.model[-1].register_forward_hook(lambda *_: spike(8))
    pair.train(3, stack_loss)
    spike(1)
    peak = torch.sim.max_memory_allocated()
    pair.train(1, stack_loss, start=3).check(atol=1e-4)
    assert torch.sim.max_memory_allocated() >= max(peak, 8 << 20), "the peak counter is the user's again"


def test_auto_is_refused_under_lockstep():
    with pytest.raises(ValueError, match="Give a number, or leave lockstep off"):
        zero.ZeroConfig(stage=3, max_live_parameters="auto", lockstep=True)


def test_auto_is_the_only_word_for_the_cap():
    with pytest.raises(ValueError, match="'all' is not allowed.* or 'auto'"):
        zero.ZeroConfig(stage=3, max_live_parameters="all")


@pytest.mark.parametrize(("width", "depth", "layers"), [(4096, 32, 1), (512, 200, 5), (16384, 4, 1 / 12)])
def test_a_chunk_is_a_layer_or_several_narrow_ones_or_part_of_a_wide_one(width, depth, layers):
    with torch.device("meta"):
        model = nn.Sequential(*(nn.TransformerEncoderLayer(width, 8, 4 * width) for _ in range(depth)))
    size = choose_chunk_size(zero.ZeroConfig(stage=3), model, torch.device("cuda"))
    assert size / sum(parameter.numel() for parameter in model[0].parameters()) == pytest.approx(layers, rel=0.1)
