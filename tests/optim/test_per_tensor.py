"""Optimizers that need whole tensors: what they move, and the table of published ones."""

import copy
import functools

import pytest
import torch
from torch import nn

import ignite_zero as zero
from ignite_zero._optim import published
from tests.support.marks import on_ranks
from tests.support.optimizers import kind_of, state_bytes
from tests.support.ranks import world
from tests.support.truth import STAGES, TIGHT, Pair, batch, small_net

pytorch_optimizer = pytest.importorskip("pytorch_optimizer")

WIDTH = 32


def matrices():
    return nn.Sequential(*(nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(24)))


def published_muon(parameters):
    return pytorch_optimizer.Muon([{"params": list(parameters), "use_muon": True}])


def bytes_moved_for_a_parameter(make, chunk_size):
    """What this rank receives in ``step()``, at stage 3."""
    pair = Pair(matrices, make, stage=3, param_persistence_threshold=0, chunk_size=chunk_size)
    pair.backward(0, lambda model, *_: (model(batch(0, 0, 40, WIDTH)) * 1e5 - 1).square().mean())
    before = zero.memory_stats(pair.model)["moved"]
    pair.step()
    after = zero.memory_stats(pair.model)["moved"]
    pair.check(atol=1e-3, state=False)  # Muon works in bf16
    return sum(after[way] - before[way] for way in ("gathered", "reduced")) / (24 * WIDTH**2)


@pytest.mark.parametrize("matrices_in_a_chunk", [1, 6])
@pytest.mark.parametrize("make", [torch.optim.Muon, published_muon])
def test_a_rank_of_four_receives_at_most_3_bytes_a_parameter(ranks, make, matrices_in_a_chunk):
    moved = ranks(4).run(bytes_moved_for_a_parameter, make, matrices_in_a_chunk * WIDTH**2)
    assert 0 < max(moved) <= 3, moved


def holds_its_share_of_the_state(pair, multiple):
    whole = 4 * multiple * sum(parameter.numel() for parameter in pair.plain.parameters())
    return state_bytes(pair.model) < 1.3 * whole / world()


@on_ranks(2, stages=[1, 3])
def test_a_known_class_keeps_its_share_of_the_state(settings):
    pair = Pair(make=pytorch_optimizer.Lamb, **settings).train().check()
    assert kind_of(pair) == "per_tensor"
    assert holds_its_share_of_the_state(pair, 2)


@on_ranks(2, stages=[3])
def test_an_option_that_needs_whole_tensors_does_not_cost_the_sharding(settings):
    pair = Pair(make=pytorch_optimizer.Lion, **settings).train(2)
    assert kind_of(pair) == "recorded"
    pair.both(lambda _, optimizer: optimizer.param_groups[0].update(cautious=True))
    pair.train(2, start=2).check()
    assert kind_of(pair) == "per_tensor"
    assert holds_its_share_of_the_state(pair, 1)


@on_ranks(2, stages=[3])
def test_an_option_that_couples_the_parameters_is_replicated(settings):
    make = functools.partial(pytorch_optimizer.Lamb, pre_norm=True, max_grad_norm=0.01)
    with pytest.warns(UserWarning, match="Lamb.*'pre_norm'.*saves no memory"):
        pair = Pair(small_net, make, **settings).train()
    assert kind_of(pair.check()) == "replicated"


@on_ranks(2, stages=[3])
def test_a_known_class_resets_the_state_of_unused_parameters_too(settings):
    pair = Pair(small_net, functools.partial(pytorch_optimizer.StableSPAM, update_proj_gap=2), **settings).train(1)
    pair.train(1, lambda model, *key: model(batch(*key), order=[0]).square().mean(), start=1)
    assert kind_of(pair.train(1, start=2).check()) == "per_tensor"


def test_a_subclass_that_changes_a_part_of_the_step_is_not_known():
    class Coupled(pytorch_optimizer.Lamb):
        def init_group(self, group, **kwargs):
            super().init_group(group, **kwargs)
            group["params"][0].grad.add_(group["params"][-1].grad.sum())

    assert kind_of(Pair(small_net, Coupled, **TIGHT).train().check()) == "replicated"


def test_a_version_that_has_not_been_checked_is_not_known(monkeypatch):
    monkeypatch.setattr(published.importlib.metadata, "version", lambda _: "99.0")
    monkeypatch.setattr(published, "_table_of", published._table_of.__wrapped__)
    assert kind_of(Pair(small_net, pytorch_optimizer.Lamb, **TIGHT).train(1).check()) == "replicated"


@on_ranks(2, stages=[3])
def test_the_adafactor_of_transformers_is_known(settings):
    from transformers.optimization import Adafactor

    assert kind_of(Pair(small_net, Adafactor, **settings).train().check()) == "per_tensor"


class KeepsWideState(torch.optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {})

    @torch.no_grad()
    def step(self):
        for parameter in self.param_groups[0]["params"]:
            total = self.state[parameter].setdefault("total", torch.zeros_like(parameter, dtype=torch.float32))
            parameter.sub_(total.add_(parameter.grad / 3, alpha=1 / 3), alpha=0.01)


def test_fp32_state_of_bf16_weights_is_not_rounded_by_a_load():
    pair = Pair(lambda: small_net().bfloat16(), KeepsWideState, **STAGES[2])
    pair.train(2, lambda model, *key: model(batch(*key).bfloat16()).float().square().mean())
    before = pair.optimizer.state_dict()
    pair.optimizer.load_state_dict(copy.deepcopy(before))
    torch.testing.assert_close(pair.optimizer.state_dict()["state"], before["state"], atol=0, rtol=0)
