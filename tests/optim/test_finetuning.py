"""``grad_norm``, ``skip_nonfinite`` and ``offloaded()``."""

import contextlib
import functools
import gc

import pytest
import torch
from torch import nn

import ignite_zero as zero
from tests.support import simulated
from tests.support.marks import on_ranks
from tests.support.optimizers import Normalised
from tests.support.ranks import rank
from tests.support.truth import STAGES, TIGHT, Net, Pair, adamw, batch, net_loss, seeded, sgd


@pytest.mark.parametrize("asks", [{"max_grad_norm": 0.01}, {"skip_nonfinite": True}, {}], ids=str)
@on_ranks(2, stages=[1, 3])
def test_the_norm_is_that_before_clipping_if_a_setting_needs_it(settings, asks):
    pair = Pair(make=sgd, **settings, **asks)
    pair.backward(0)
    expected = nn.utils.clip_grad_norm_(pair.plain.parameters(), 1e9).item()
    pair.optimizer.step()
    assert pair.optimizer.grad_norm == (pytest.approx(expected) if asks else None)


@on_ranks(2, stages=[1, 3])
def test_the_norm_of_a_clipping_by_hand_lasts_until_the_next_step(settings):
    pair = Pair(make=sgd, **settings)
    pair.backward(0)
    expected = nn.utils.clip_grad_norm_(pair.plain.parameters(), 1e9).item()
    pair.optimizer.step()
    pair.optimizer.clip_grad_norm_(0.01)
    pair.optimizer.step()
    pair.optimizer.zero_grad()
    if rank() == 0:  # Reading it needs no other rank.
        assert type(pair.optimizer.grad_norm) is float
        assert pair.optimizer.grad_norm == pytest.approx(expected)
    pair.optimizer.step()
    assert pair.optimizer.grad_norm is None


def skipping_pair(settings):
    return Pair(make=functools.partial(torch.optim.Rprop, lr=1e-3), skip_nonfinite=True, **settings).train(1)


@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
@on_ranks(2, stages=[1, 3])
def test_a_gradient_that_is_not_finite_skips_the_step(settings, poison):
    pair = skipping_pair(settings)
    pair.optimizer.zero_grad()
    (net_loss(pair.model, 0, 0) + pair.model.last.bias[0] * (poison if rank() else 0)).backward()
    pair.optimizer.step()
    pair.check().train(1).check()


@on_ranks(2, stages=[1, 3])
def test_a_finite_gradient_whose_norm_overflows_skips_nothing(settings):
    def loss(model, *key):
        return net_loss(model, *key) + 1e25 * model.last.bias.sum()

    skipping_pair(settings).train(1, loss).check()


def test_shard_refuses_the_settings_of_a_step():
    with pytest.raises(ValueError, match="skip_nonfinite belongs to an optimizer"):
        zero.shard(Net(), skip_nonfinite=True)


WIDE = functools.partial(Net, 4, 128)
ELEMENTS = sum(parameter.numel() for parameter in WIDE().parameters())


SHARDED = {"stage": 3, "param_persistence_threshold": 0}
PER_TENSOR = SHARDED | {"optimizer_sharding": "per_tensor"}


@pytest.mark.parametrize(
    ("settings", "make"),
    [({"stage": 1, "precision": "bf16"}, adamw), (SHARDED | {"precision": "bf16"}, adamw), (PER_TENSOR, Normalised)],
)
@on_ranks(2, stages=(), devices=["sim"])
def test_offloaded_frees_the_device_and_changes_nothing(settings, make):
    def train(offloads):
        gc.collect()
        start = torch.sim.memory_allocated()
        model = seeded(WIDE)
        optimizer = zero.ZeroOptimizer(model, make(model.parameters()), device="sim", chunk_size=17_000, **settings)

        def generate():
            with torch.no_grad():
                return model(batch(0, 0).to("sim")).cpu()

        def pause(clear=False):
            before = generate()
            with optimizer.offloaded() if offloads else contextlib.nullcontext():
                weights = ELEMENTS * (2 if "precision" in settings else 4) / (2 if settings["stage"] == 3 else 1)
                if offloads:
                    assert torch.sim.memory_allocated() - start < 1.05 * weights + 4096, zero.memory_stats(model)
                assert torch.equal(generate(), before)
                if clear:
                    optimizer.zero_grad()

        for step in range(3):
            with optimizer.no_sync():
                net_loss(model, step, rank()).backward()
            if step:
                pause()
            net_loss(model, step + 10, rank()).backward()
            if step:
                pause()
            optimizer.step()
            pause(clear=True)
        assert zero.memory_stats(model)["host"]["total"]["current"] == 0
        state = model.state_dict(), optimizer.state_dict()["state"]
        state = torch.utils._pytree.tree_map_only(torch.Tensor, lambda tensor: tensor.cpu().clone(), state)
        optimizer.destroy(keep_weights=False)
        return state

    torch.testing.assert_close(train(True), train(False), atol=0, rtol=0)


@on_ranks(1, devices=["sim"], check_races=False)
def test_the_norm_costs_a_wait_only_when_it_is_read():
    model = seeded(Net)
    optimizer = zero.ZeroOptimizer(model, sgd(model.parameters()), device="sim", max_grad_norm=1.0, **STAGES[2])
    for step in range(3):
        net_loss(model, step, rank()).backward()
        simulated.reset()
        optimizer.step()
    assert simulated.counters()["synchronizations"] == 0
    assert optimizer.grad_norm > 0


def test_a_step_while_offloaded_is_refused():
    pair = Pair(**TIGHT).train(1)
    with pytest.raises(RuntimeError, match="offloaded"), pair.optimizer.offloaded():
        pair.optimizer.step()
    pair.train(1).check()
