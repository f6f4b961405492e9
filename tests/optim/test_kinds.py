"""Each optimizer is sharded as far as its steps allow, and no further."""

import functools
import warnings

import pytest
import torch
from torch import nn

from tests.optim import sweep
from tests.support import simulated
from tests.support.checkpoints import resumed
from tests.support.marks import on_ranks
from tests.support.optimizers import Joint, Momentum, Normalised, joint_norm, kind_of, state_bytes
from tests.support.ranks import world
from tests.support.truth import TIGHT, Net, Pair, adamw, batch, small_net


def quietly(function, *args, **kwargs):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return function(*args, **kwargs)


class ByShape(Momentum):
    """Elementwise, though no flat piece could stand for its parameter."""

    def direction(self, velocity, parameter, group):
        rows = torch.arange(1, parameter.shape[-1] + 1, device=parameter.device) / parameter.shape[-1]
        return velocity * rows / len(parameter) ** 0.5 + (0.1 * parameter if parameter.dim() > 1 else 0)


class Rebinds(torch.optim.Optimizer):
    """Replaces and exchanges tensors in place of changing them, and counts in a tensor."""

    def __init__(self, parameters):
        super().__init__(parameters, {})

    def step(self, closure=None):
        used = [parameter for parameter in self.param_groups[0]["params"] if parameter.grad is not None]
        if used:
            torch._foreach_mul_([parameter.grad for parameter in used], 0.5)
        for parameter in used:
            state = self.state[parameter]
            if not state:
                zeros = [parameter.new_zeros(parameter.shape) for _ in range(2)]
                state.update(count=torch.zeros(1), last=zeros, before=parameter.data.clone())
            state["count"] += 1
            state["last"] = [parameter.grad.clone(), state["last"][0]]
            moved = parameter.data - state["before"]
            state["before"] = parameter.data
            parameter.data = parameter.data + 0.5 * moved - sum(state["last"]) / 10 / state["count"].item()


class ByPosition(Momentum):
    def __init__(self, parameters):
        super().__init__(parameters)
        self.rates = [1 / (1 + index) for index in range(len(self.param_groups[0]["params"]))]

    def direction(self, velocity, parameter, group):
        return velocity * next(rate for listed, rate in zip(group["params"], self.rates) if listed is parameter)


def one_large_parameter():
    return nn.Sequential(nn.Linear(8, 4), nn.Linear(4, 500, bias=False))


@on_ranks(2)
def test_elementwise_optimizers_are_cut_into_pieces(settings):
    for make in (Momentum, ByShape, Rebinds, ByPosition):
        pair = Pair(one_large_parameter, make, **settings | {"max_live_parameters": None}).train()
        assert kind_of(pair.check()) == "recorded"
        whole = 4 * 2036 * (3 if make is Rebinds else 1)
        assert 0.45 * whole < state_bytes(pair.model) < 0.55 * whole
        torch.testing.assert_close(pair.model[1].weight.grad.clone(), pair.plain[1].weight.grad)


class PositionAndNorm(ByPosition):
    def direction(self, velocity, parameter, group):
        parameter.grad.mul_(0.5)
        return super().direction(velocity, parameter, group) / velocity.norm()


@on_ranks(2, stages=[1, 3])
def test_an_optimizer_that_is_stated_to_be_per_tensor_is_divided_by_tensor(settings):
    def groups(model):  # one rank has nothing of the second
        return [
            {"params": [parameter for parameter in model.parameters() if parameter is not model.last.bias]},
            {"params": model.last.bias},
        ]

    for make, select in ((Normalised, groups), (PositionAndNorm, nn.Module.parameters)):
        pair = Pair(make=make, select=select, optimizer_sharding="per_tensor", **settings).train(2)
        torch.testing.assert_close(pair.model.last.weight.grad.clone(), pair.plain.last.weight.grad)
        pair.train(2, lambda model, *key: model(batch(*key), order=[0]).mean()).check()
        whole = 4 * sum(parameter.numel() for parameter in pair.plain.parameters())
        assert kind_of(pair) == "per_tensor"
        assert state_bytes(pair.model) < 0.6 * whole


class Late(Momentum):
    """Elementwise at first, then per tensor, and then coupled."""

    def direction(self, velocity, parameter, group):
        return velocity / velocity.norm() if group["step"] > 2 else velocity

    def factor(self, group):
        return 1 / joint_norm(group) if group["step"] > 5 else 1


class LateByState(Normalised):
    def factor(self, group):
        used = [self.state[parameter] for parameter in group["params"] if parameter.grad is not None]
        for state in used:
            state["count"] = state.get("count", 0) + 1
        return 1 / joint_norm(group) if any(state["count"] > 5 for state in used) else 1


@on_ranks(2, stages=[2, 3])
def test_behaviour_that_starts_at_a_later_step(settings, tmp_path):
    for make, first in ((Late, "recorded"), (LateByState, "replicated")):
        pair = quietly(Pair(small_net, make, **settings).train, 2)
        assert kind_of(pair) == first
        pair = resumed(quietly(pair.train, 2, start=2), Pair(small_net, make, **settings), tmp_path / first, "sharded")
        with pytest.warns(UserWarning, match=f"{make.__name__}.*saves no memory.*optimizer_sharding") as caught:
            pair.train(4, start=4)
        assert len(caught) == 1
        assert kind_of(pair.check()) == "replicated"


class ClipsRarely(Momentum):
    """Its limit is reached in some steps only."""

    def factor(self, group):
        total = sum(parameter.grad.norm().item() for parameter in group["params"] if parameter.grad is not None)
        return 0.5 if 0.9 < total < 5 else 1


class Carries(Normalised):
    """Each parameter's step depends on the one before it, through a number."""

    last = 1.0

    def direction(self, velocity, parameter, group):
        last = self.last
        self.last = 1 + velocity.norm().item()
        return velocity / last


class CountsElements(Normalised):
    def factor(self, group):
        return 100 / sum(parameter.numel() for parameter in group["params"] if parameter.grad is not None)


class KeepsAList(Momentum):
    def __init__(self, parameters):
        super().__init__(parameters)
        self.sums = {parameter: torch.zeros(parameter.shape) for parameter in self.param_groups[0]["params"]}

    def direction(self, velocity, parameter, group):
        return self.sums[parameter].mul_(0.5).add_(velocity)


class DecaysAll(Normalised):
    """Also the parameters that have no gradient."""

    def factor(self, group):
        for parameter in (parameter for parameter in group["params"] if parameter.requires_grad):
            parameter.mul_(0.99)
        return 1


class ReadsFrozen(Momentum):
    def factor(self, group):
        return 10 / sum(parameter.norm() for parameter in group["params"])


class CouplesTwo(Normalised):
    """Neither is the first or the last of its shape."""

    def factor(self, group):
        chosen = [parameter for parameter in group["params"][4:7:2] if parameter.grad is not None]
        return 1 / joint_norm({"params": chosen}) if chosen else 1


class CouplesLarge(Normalised):
    def factor(self, group):
        large = [parameter for parameter in group["params"] if parameter.grad is not None and len(parameter) > 200]
        return 1 / joint_norm({"params": large}) if large else 1


def test_a_coupling_of_some_parameters_only():
    for build, make in ((Net, CouplesTwo), (functools.partial(Net, 1, 256), CouplesLarge)):
        assert kind_of(Pair(build, make, stage=2).train(1).check()) == "replicated"


def partly_frozen():
    model = small_net()
    model.first.requires_grad_(False)
    return model


@on_ranks(2, stages=[3])
def test_couplings_that_are_easy_to_miss(settings):
    def loss(model, *key):
        return model(batch(*key), order=[0]).square().mean()

    for make in (ClipsRarely, Carries, CountsElements, KeepsAList, DecaysAll, ReadsFrozen):
        pair = quietly(lambda: Pair(partly_frozen, make, **settings).train(3, loss))  # noqa: B023
        assert kind_of(pair.check()) == "replicated", make

    pair = quietly(Pair, small_net, functools.partial(Joint, lr=0.0), **settings).train(1)
    pair.both(lambda _, optimizer: optimizer.param_groups[0].update(lr=0.05))
    pair.train().check()


@on_ranks(1, 3, stages=[3])
def test_a_stated_kind_is_used(settings):
    cases = [(make, word) for make in (adamw, ByPosition) for word in ("elementwise", "per_tensor", "replicated")]
    for make, word in [*cases, (Rebinds, "elementwise"), (Normalised, "per_tensor"), (Joint, "replicated")]:
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            pair = Pair(small_net, make, optimizer_sharding=word, **settings).train(2).check()
        pair.optimizer.load_state_dict(pair.optimizer.state_dict())
        assert kind_of(pair.train(1).check()) == word


def test_a_kind_that_does_not_exist_raises():
    with pytest.raises(ValueError, match="optimizer_sharding='tensor'.*'per_tensor'"):
        Pair(optimizer_sharding="tensor")


@on_ranks(2, stages=[3])
def test_a_stated_kind_that_is_seen_to_be_wrong_raises(settings):
    with pytest.raises(ValueError, match="Carries keeps in the attribute 'last'.*'replicated'"):
        Pair(make=Carries, optimizer_sharding="per_tensor", **settings).train(1)


@on_ranks(2, devices=["sim"])
def test_on_a_device_and_offloaded(tmp_path):
    simulated.reset()
    placements = [{}, {"offload_optimizer": "cpu"}, {"offload_optimizer": "disk", "offload_dir": tmp_path}]
    for placement in placements:
        for make, stated in ((Rebinds, "auto"), (Late, "auto"), (Normalised, "per_tensor")):
            pair = Pair(small_net, make, device="sim", optimizer_sharding=stated, **placement, **TIGHT)
            quietly(pair.train, 4)
            if make is Late:
                pair.optimizer.load_state_dict(pair.optimizer.state_dict())
            quietly(pair.train, 3).check()
    assert simulated.races() == []
    assert world() == 2


SAMPLE = {
    "madgrad.MADGRAD": "elementwise",
    "schedulefree.AdamWScheduleFree": "elementwise",
    "schedulefree.AdamWScheduleFreeClosure": "refused",
    "pytorch_optimizer.Lion": "elementwise",
    "pytorch_optimizer.SPlus": "per_tensor",
    "pytorch_optimizer.StableSPAM": "per_tensor",
    "pytorch_optimizer.FlashAdamW": "per_tensor",
    "pytorch_optimizer.Ranger21": "replicated",
    "pytorch_optimizer.AdaHessian": "refused",
    "pytorch_optimizer.DistributedMuon": "refused",
    "pytorch_optimizer.SafeFP16Optimizer": "refused",
}


@pytest.mark.parametrize("name", SAMPLE)
def test_a_sample_of_the_sweep(ranks, tmp_path, name):
    stage = 1 + list(SAMPLE).index(name) % 3
    assert [outcome for outcome, _ in ranks(2).run(sweep.try_one, name, tmp_path, [stage])] == [SAMPLE[name]] * 2
