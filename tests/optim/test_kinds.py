"""Each optimizer is sharded as far as its steps allow, and no further."""

import functools
import itertools

import pytest
import torch
from torch import nn

from tests.optim import sweep
from tests.support.checkpoints import resumed
from tests.support.logs import ignoring, no_warnings
from tests.support.marks import on_ranks
from tests.support.optimizers import Joint, Momentum, Normalised, joint_norm, kind_of, state_bytes, with_gradients
from tests.support.truth import TIGHT, Net, Pair, adamw, batch, small_net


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
        used = with_gradients(self.param_groups[0])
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


@pytest.mark.parametrize("make", [Momentum, ByShape, Rebinds, ByPosition])
@on_ranks(2)
def test_an_elementwise_optimizer_is_cut_into_pieces(settings, make):
    pair = Pair(one_large_parameter, make, **settings | {"max_live_parameters": None}).train()
    assert kind_of(pair.check()) == "recorded"
    whole = 4 * 2036 * (3 if make is Rebinds else 1)
    assert 0.45 * whole < state_bytes(pair.model) < 0.55 * whole
    torch.testing.assert_close(pair.model[1].weight.grad.clone(), pair.plain[1].weight.grad)


class PositionAndNorm(ByPosition):
    def direction(self, velocity, parameter, group):
        parameter.grad.mul_(0.5)
        return super().direction(velocity, parameter, group) / velocity.norm()


def two_groups(model):
    """Return groups such that one rank has nothing of the second."""
    others = [parameter for parameter in model.parameters() if parameter is not model.last.bias]
    return [{"params": others}, {"params": model.last.bias}]


@pytest.mark.parametrize(("make", "select"), [(Normalised, two_groups), (PositionAndNorm, nn.Module.parameters)])
@on_ranks(2, stages=[1, 3])
def test_an_optimizer_that_is_stated_to_be_per_tensor_is_divided_by_tensor(settings, make, select):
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


@pytest.mark.parametrize(("make", "first_kind"), [(Late, "recorded"), (LateByState, "replicated")])
@on_ranks(2, stages=[2, 3])
def test_a_coupling_that_starts_after_a_resume_is_noticed_and_warned_of_once(settings, make, first_kind, tmp_path):
    pair = Pair(small_net, make, **settings)
    with ignoring():
        assert kind_of(pair.train(2)) == first_kind
        pair.train(2, start=2)
    pair = resumed(pair, Pair(small_net, make, **settings), tmp_path, "sharded")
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
        for parameter in group["params"]:
            if parameter.requires_grad:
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


@pytest.mark.parametrize(
    ("build", "make"), [(Net, CouplesTwo), (functools.partial(Net, 1, 256), CouplesLarge)], ids=["two", "the large"]
)
def test_a_coupling_of_some_parameters_only_is_noticed(build, make):
    assert kind_of(Pair(build, make, stage=2).train(1).check()) == "replicated"


def partly_frozen():
    model = small_net()
    model.first.requires_grad_(False)
    return model


@pytest.mark.parametrize("make", [ClipsRarely, Carries, CountsElements, KeepsAList, DecaysAll, ReadsFrozen])
@on_ranks(2, stages=[3])
def test_a_coupling_that_is_easy_to_miss_is_noticed(settings, make):
    def loss(model, *key):
        return model(batch(*key), order=[0]).square().mean()

    with ignoring():
        pair = Pair(partly_frozen, make, **settings).train(3, loss)
    assert kind_of(pair.check()) == "replicated"


@on_ranks(2, stages=[3])
def test_a_coupling_is_noticed_though_the_first_step_has_a_rate_of_zero(settings):
    with ignoring():
        pair = Pair(small_net, functools.partial(Joint, lr=0.0), **settings).train(1)
    pair.both(lambda _, optimizer: optimizer.param_groups[0].update(lr=0.05))
    pair.train().check()


@pytest.mark.parametrize(
    ("make", "stated"),
    [
        *itertools.product([adamw, ByPosition], ["elementwise", "per_tensor", "replicated"]),
        (Rebinds, "elementwise"),
        (Normalised, "per_tensor"),
        (Joint, "replicated"),
    ],
)
@on_ranks(1, 3, stages=[3])
def test_a_stated_kind_is_used(settings, make, stated):
    with no_warnings():
        pair = Pair(small_net, make, optimizer_sharding=stated, **settings).train(2).check()
    pair.optimizer.load_state_dict(pair.optimizer.state_dict())
    assert kind_of(pair.train(1).check()) == stated


def test_a_kind_that_does_not_exist_raises():
    with pytest.raises(ValueError, match="optimizer_sharding='tensor'.*'per_tensor'"):
        Pair(optimizer_sharding="tensor")


@on_ranks(2, stages=[3])
def test_a_stated_kind_that_is_seen_to_be_wrong_raises(settings):
    with pytest.raises(ValueError, match="Carries keeps in the attribute 'last'.*'replicated'"):
        Pair(make=Carries, optimizer_sharding="per_tensor", **settings).train(1)


@pytest.mark.parametrize("offload", [None, "cpu", "disk"])
@pytest.mark.parametrize(("make", "stated"), [(Rebinds, "auto"), (Late, "auto"), (Normalised, "per_tensor")])
@on_ranks(2, devices=["sim"])
def test_each_kind_gives_the_plain_result_on_a_device_and_offloaded(make, stated, offload, tmp_path):
    placement = {"device": "sim", "offload_optimizer": offload, "offload_dir": tmp_path if offload == "disk" else None}
    pair = Pair(small_net, make, optimizer_sharding=stated, **placement, **TIGHT)
    with ignoring():
        pair.train(4)
        if make is Late:
            pair.optimizer.load_state_dict(pair.optimizer.state_dict())
        pair.train(3)
    pair.check()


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
def test_a_published_optimizer_gets_its_kind(ranks, tmp_path, name):
    stage = 1 + list(SAMPLE).index(name) % 3
    assert [outcome for outcome, _ in ranks(2).run(sweep.try_one, name, tmp_path, [stage])] == [SAMPLE[name]] * 2
