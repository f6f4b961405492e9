"""16-bit weights over fp32 masters, against the same done by hand in plain PyTorch."""

import copy

import pytest
import torch
from torch import nn

from tests.support.marks import on_ranks
from tests.support.ranks import rank, world
from tests.support.truth import Net, Pair, assert_same_weights, backward_by_hand, batch, net_loss, sgd

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}


@pytest.mark.parametrize(("precision", "extra"), [("bf16", {}), ("fp16", {"loss_scale": 128})], ids=["bf16", "fp16"])
@on_ranks(1, 2)
def test_training_follows_masters_kept_by_hand(settings, precision, extra):
    pair = Pair(make=sgd, precision=precision, **settings, **extra)
    assert pair.model.first.weight.dtype == torch.float32
    assert pair.model(batch(0, 0)).dtype == DTYPES[precision]
    assert_same_weights(pair.model, pair.plain, atol=0)  # the masters are not rounded
    for step in range(3):
        pair.zero_grad()
        backward_by_hand(pair.plain, DTYPES[precision], step, extra.get("loss_scale", 1))
        pair.optimizer.backward(net_loss(pair.model, step, rank()))
        pair.step()
    pair.check().optimizer.destroy()
    assert_same_weights(pair.model, pair.plain)


@on_ranks(2)
def test_many_micro_batches_add_up_in_fp32(settings):
    pair = Pair(precision="bf16", **settings)
    with pair.optimizer.no_sync():
        for step in range(60):
            backward_by_hand(pair.plain, torch.bfloat16, step)
            net_loss(pair.model, step, rank()).backward()
    for ours, theirs in zip(pair.model.parameters(), pair.plain.parameters()):
        torch.testing.assert_close(ours.grad.clone(), theirs.grad, atol=1e-5, rtol=1e-5)


class WithTables(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("table", torch.linspace(1, 1.001, 16))
        self.first = nn.Linear(8, 16)
        self.norm = nn.BatchNorm1d(16)
        self.last = nn.Linear(16, 3)

    def forward(self, inputs):
        return self.last(self.norm(self.first(inputs["x"])) * self.table)


@on_ranks(2)
def test_buffers_and_running_statistics_are_not_rounded(settings):
    pair = Pair(WithTables, sgd, precision="bf16", **settings)
    pair.train(2, lambda model, *key: (model({"x": batch(*key)}).float() - 1).square().mean())
    assert torch.equal(pair.model.table, pair.plain.table)
    assert pair.model.norm.running_mean.dtype == pair.model.norm.weight.dtype == torch.float32
    assert_same_weights(pair.model, pair.plain, atol=5e-3)


@on_ranks(2)
def test_loads_and_edits_reach_the_masters(settings):
    pair = Pair(precision="bf16", **settings).train(1)
    pair.model.load_state_dict(pair.plain.state_dict())
    assert_same_weights(pair.model, pair.plain, atol=0)
    pair.both(lambda model, _: model.last.weight.data[1].fill_(0.5))
    pair.both(lambda model, _: model.first.weight.data.clamp_(min=-1000))  # changes nothing, so rounds nothing
    assert_same_weights(pair.model, pair.plain, atol=0)
    assert torch.equal(pair.model.last.weight, pair.plain.last.weight)


@on_ranks(2)
def test_an_average_of_a_copy_keeps_small_steps(settings):
    pair = Pair(precision="bf16", **settings)
    averages = pair.both(lambda model, _: copy.deepcopy(model).requires_grad_(False))
    moved = {key: value + 1 for key, value in pair.plain.state_dict().items()}
    pair.both(lambda model, _: model.load_state_dict(moved))
    for average, model in zip(averages, (pair.plain, pair.model)):
        for _ in range(5):
            for mean, weight in zip(average.parameters(), model.parameters()):
                mean.mul_(1 - 2e-4).add_(weight.data, alpha=2e-4)
    assert_same_weights(averages[1], averages[0], atol=1e-6)
    torch.testing.assert_close(averages[1](batch(0, 0)).float(), averages[0](batch(0, 0)), atol=0.05, rtol=0.05)


@on_ranks(2)
def test_an_overflow_on_one_rank_skips_on_all(settings):
    pair = Pair(precision="fp16", **settings)
    with pytest.raises(RuntimeError, match=r"optimizer\.backward"):
        net_loss(pair.model, 0, rank()).backward()

    def step(factor):
        pair.optimizer.zero_grad()
        pair.optimizer.backward(net_loss(pair.model, 0, rank()) * (factor if rank() == 1 else 1e-2))
        pair.optimizer.step()
        return pair.optimizer._core.last_step.skipped, pair.optimizer._core.loss_scale

    assert [step(1e9) for _ in range(3)] == [(True, 2**16), (True, 2**15), (True, 2**14)]
    assert_same_weights(pair.model, pair.plain, atol=0)
    assert pair.optimizer.state_dict()["state"] == {}
    assert step(1e-2) == (False, 2**14)
    pair.optimizer._core.scaler._good_steps = 999
    assert step(1e-2) == (False, 2**15)
    with pytest.raises(FloatingPointError, match="30 steps in a row"):
        for _ in range(30):
            step(float("nan"))


@on_ranks(2)
def test_autocast_with_a_stock_scaler_gives_the_plain_result(settings):
    pair = Pair(make=sgd, **settings)
    scalers = [torch.amp.GradScaler("cpu", init_scale=256, growth_interval=2) for _ in range(2)]
    sides = zip(scalers, (pair.plain, pair.model), (pair.plain_optimizer, pair.optimizer), (range(world()), [rank()]))
    for scaler, model, optimizer, mine in sides:
        for step in range(4):
            optimizer.zero_grad()
            for of_rank in mine:
                with torch.autocast("cpu", torch.float16):
                    loss = net_loss(model, step, of_rank)
                if (step, of_rank) == (1, 1):  # in one element, and so in one rank's shard
                    loss = loss + model.last.weight[0, 0] * float("inf")
                scaler.scale(loss / len(mine)).backward()
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            scaler.step(optimizer)
            scaler.update()
    assert scalers[0].state_dict() == scalers[1].state_dict()
    assert scalers[1].get_scale() == 256
    pair.check(atol=1e-3)


@on_ranks(2)
def test_a_model_that_is_16_bit_already_trains_in_16_bits(settings):
    def loss(model, *key):
        return model(batch(*key).bfloat16()).float().square().mean()

    pair = Pair(lambda: Net().bfloat16(), sgd, **settings)
    for group in pair.optimizer.param_groups:
        group["fused"] = True  # torch's fused SGD skips most 16-bit elements on the CPU
    assert_same_weights(pair.train(3, loss).model, pair.plain, atol=1e-2)
    assert pair.model.state_dict()["first.weight"].dtype == torch.bfloat16
