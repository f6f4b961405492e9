"""Under ``precision`` a Parameter keeps its dtype, and only a module's call sees 16 bits."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import ignite_zero as zero
from tests.support.marks import on_ranks
from tests.support.ranks import rank
from tests.support.truth import Net, Pair, assert_same_weights, batch, net_loss, seeded, sgd

BF16 = {"precision": "bf16"}
EXACT = {"atol": 0, "rtol": 0}
ROUNDING = {"atol": 0.03, "rtol": 0.03}


def trained(settings, build=Net):
    """Return a pair that has taken a step, with the plain model set to the masters."""
    pair = Pair(build, sgd, **settings, **BF16).train(1)
    pair.plain.load_state_dict(pair.model.state_dict())
    return pair


def held_bytes(model):
    return sum(zero.memory_stats(model)["device"][kind]["current"] for kind in ("weights", "optimizer"))


# Outside a call


@pytest.mark.parametrize("built", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@on_ranks(1, 2)
def test_a_parameter_and_its_gradient_have_the_dtype_that_they_were_built_with(settings, built):
    model = seeded(Net).to(built)
    seen = []
    optimizer = zero.ZeroOptimizer(model, sgd(model.parameters()), **settings, **BF16)
    model.last.register_forward_pre_hook(lambda layer, _: seen.append(layer.weight.dtype))
    net_loss(model, 0, rank()).backward()
    optimizer.step()
    assert seen == [torch.bfloat16]
    for name, parameter in model.named_parameters():
        assert parameter.dtype == parameter.grad.dtype == parameter.grad.clone().dtype == built
        assert torch.equal(parameter, model.state_dict()[name].to(built))


EDITS = {
    "small steps": lambda weight: [weight.add_(1e-5) for _ in range(3)],
    "a row": lambda weight: weight[1].mul_(1.0001),
    "a clamp that changes nothing": lambda weight: weight.copy_(weight.clamp(-5, 5)),
    "a copy into data": lambda weight: weight.data.copy_(batch(0, 0, *weight.shape)),
    "a perturbation that is put back": lambda weight: setattr(weight, "data", (weight.clone(), weight.add_(1))[0]),
    "foreach": lambda weight: torch._foreach_mul_([weight], 1.0001),
    "a fill": lambda weight: weight.fill_(0.1),
}


@pytest.mark.parametrize("edit", EDITS)
@on_ranks(1, 2)
def test_an_edit_is_exact_and_the_next_call_computes_with_it(settings, edit):
    pair = trained(settings)
    inputs = batch(0, 0).bfloat16()
    for _ in range(2):  # after a step, and after a call
        with torch.no_grad():
            EDITS[edit](pair.plain.last.weight)
            EDITS[edit](pair.model.last.weight)
        torch.testing.assert_close(pair.model.state_dict(), pair.plain.state_dict(), **EXACT)
        torch.testing.assert_close(pair.model(inputs), copy.deepcopy(pair.plain).bfloat16()(inputs), **EXACT)


@on_ranks(2, stages=[2, 3])
def test_an_average_in_clones_moves(settings):
    pair = Pair(make=sgd, **settings, **BF16)
    average = [parameter.detach().clone() for parameter in pair.model.parameters()]
    expected = [value.clone() for value in pair.model.state_dict().values()]
    for step in range(3):
        pair.train(1, start=step)
        for mean, parameter in zip(average, pair.model.parameters()):
            mean.lerp_(parameter.detach(), 1e-3)
        for mean, master in zip(expected, pair.model.state_dict().values()):
            mean.lerp_(master, 1e-3)
    torch.testing.assert_close(average, expected, **EXACT)


@on_ranks(2, stages=[2, 3])
def test_a_model_built_in_16_bits_keeps_its_masters_through_a_clamp_and_not_through_a_load(settings):
    model = seeded(Net).bfloat16()
    optimizer = zero.ZeroOptimizer(model, sgd(model.parameters()), **settings, **BF16)
    net_loss(model, 0, rank()).backward()
    optimizer.step()
    masters = model.state_dict()
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.copy_(parameter.clamp(-5, 5))
    torch.testing.assert_close(model.state_dict(), masters, **EXACT)
    rounded = {name: value.bfloat16() for name, value in masters.items()}
    model.load_state_dict(rounded)
    torch.testing.assert_close(model.state_dict(), rounded, **EXACT, check_dtype=False)


@on_ranks(2, stages=[2, 3])
def test_merging_an_adapter_into_a_16_bit_base_takes_no_more_memory(settings):
    def build():
        model = Net().bfloat16().requires_grad_(False)
        model.last.requires_grad_(True)
        return model

    pair = Pair(build, sgd, **settings, **BF16)
    before = held_bytes(pair.model)
    for sign in (1, -1):
        for model in (pair.plain, pair.model):
            model.layers[0].weight.data += sign * batch(0, 0, 16, 16) / 100
        assert torch.equal(pair.model.layers[0].weight, pair.plain.layers[0].weight)
        pair.model.state_dict()
        assert held_bytes(pair.model) == before


@on_ranks(2, stages=[2])
def test_an_edit_on_one_rank_is_refused_even_if_16_bits_hide_it(settings):
    pair = Pair(make=sgd, **settings, **BF16)
    pair.model.last.weight.data.fill_(1)
    pair.optimizer.step()
    if rank() == 0:
        pair.model.last.weight.data.fill_(1.0001)
    with pytest.raises(ValueError, match="'last.weight'.*edited on some ranks only"):
        pair.optimizer.step()


@on_ranks(2, stages=[2])
def test_one_rank_may_try_other_weights_and_put_them_back(settings):
    pair = trained(settings)
    backup = [parameter.detach().clone() for parameter in pair.model.parameters()]
    if rank() == 0:
        for values in ([torch.zeros_like(value) for value in backup], backup):
            for parameter, value in zip(pair.model.parameters(), values):
                parameter.data.copy_(value)
    pair.train(1, start=1).check(atol=0.01, state=False)


@on_ranks(2, stages=[2, 3])
def test_inside_gathered_a_parameter_is_its_whole_master(settings):
    pair = trained(settings)
    weight = pair.model.last.weight
    with zero.gathered(pair.model, write=True):
        assert weight.data_ptr()
        assert torch.equal(weight, pair.plain.last.weight)
        view = weight.data[1]
        pair.train(1, start=1)
        pair.plain.load_state_dict(pair.model.state_dict())
        if rank() == 0:
            weight.data.add_(1e-5)
    pair.plain.last.weight.data.add_(1e-5)
    assert_same_weights(pair.model, pair.plain, atol=0)
    pair.train(1, start=2)
    assert torch.equal(view, pair.model.state_dict()["last.weight"][1])


@on_ranks(2, stages=[2, 3])
def test_a_weight_meets_16_bit_activations_outside_any_call(settings):
    def loss(model, *key):
        hidden = model.layers[0](model.first(batch(*key)))
        output = F.linear(F.layer_norm(hidden, (16,), model.norm.weight), model.last.weight, model.last.bias)
        return (output.float() - 1).square().mean() + 0.1 * model.first.weight.square().sum()

    Pair(make=sgd, **settings, **BF16).train(3, loss).check(atol=0.01, state=False)


# Inside a call


class Router(nn.Module):
    def __init__(self):
        super().__init__()
        self.score = nn.Linear(8, 4)
        self.bias = nn.Parameter(torch.ones(4), requires_grad=False)
        self.mean = nn.Parameter(torch.ones(4), requires_grad=False)

    def forward(self, x):
        self.bias.add_(1e-3)
        self.mean.data *= 0.999
        self.mean.data.clamp_(max=5)
        return self.score(x) + self.bias * self.mean


@on_ranks(1, 2, stages=[2, 3])
def test_small_edits_in_forward_add_up(settings):
    pair = Pair(Router, sgd, **settings, **BF16).train(5)
    torch.testing.assert_close(pair.model.bias.clone(), torch.full((4,), 1.005))
    torch.testing.assert_close(pair.model.mean.clone(), torch.full((4,), 0.999**5))


class WithMomentum(nn.Module):
    def __init__(self):
        super().__init__()
        self.student = nn.Linear(8, 8)
        self.teacher = nn.Linear(8, 8).requires_grad_(False)

    def forward(self, x):
        for fast, slow in zip(self.student.parameters(), self.teacher.parameters()):
            slow.data = slow.data * 0.999 + fast.data * 0.001
        return (self.student(x) - self.teacher(x)) @ self.student.weight.data.sign()


@on_ranks(2, stages=[2, 3])
def test_a_momentum_encoder_that_forward_updates_moves(settings):
    pair = Pair(WithMomentum, lambda parameters: torch.optim.SGD(parameters, 0.0), **settings, **BF16)
    for step in range(4):
        pair.plain(batch(step, 0))
        net_loss(pair.model, step, rank()).backward()
        pair.optimizer.step()
    assert_same_weights(pair.model, pair.plain, atol=1e-7)


class RecomputesAMethod(Net):
    def __init__(self, reentrant):
        super().__init__()
        self.reentrant = reentrant

    def middle(self, x):
        assert next(self.parameters()).dtype == x.dtype
        return self.layers[1](x * self.norm.weight) @ self.layers[0].weight

    def forward(self, x):
        return self.last(checkpoint(self.middle, self.first(x), use_reentrant=self.reentrant))


@pytest.mark.parametrize("reentrant", [False, True], ids=["not reentrant", "reentrant"])
@on_ranks(2, stages=[2, 3])
def test_code_that_a_checkpoint_runs_again_finds_16_bits_again(settings, reentrant):
    pair = Pair(lambda: RecomputesAMethod(reentrant), sgd, **settings, **BF16)
    pair.train().check(atol=0.01, state=False)


@on_ranks(2, stages=[2, 3])
def test_the_parameters_are_back_after_a_backward_that_fails(settings):
    def fail(_):
        raise KeyError

    pair = Pair(make=sgd, **settings, **BF16)
    weight = pair.model.first.weight
    with pair.model.last.register_forward_hook(lambda *args: args[1][0].register_hook(fail) and None):
        loss = net_loss(pair.model, 0, rank())
    with pytest.raises(KeyError):
        loss.backward()
    assert pair.model.first.weight is weight


@on_ranks(2, stages=[2, 3])
def test_autograd_reaches_the_parameters_themselves(settings):
    pair = Pair(make=sgd, **settings, **BF16)
    theirs, ours = pair.both(lambda model, _: torch.autograd.grad(net_loss(model, 0, 0), list(model.parameters())))
    torch.testing.assert_close(ours, theirs, **ROUNDING)
    pair.both(lambda model, _: model.last.weight.register_hook(torch.zeros_like))
    pair.both(lambda model, _: model.first.requires_grad_(False))
    pair.train(2).check(atol=0.01, state=False)
    stale = net_loss(pair.model, 0, 0)
    pair.optimizer.step()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        stale.backward()


@on_ranks(2, stages=[2, 3])
def test_tensors_that_take_the_parameters_place_are_cast_too(settings):
    def adapted(model, _):
        shifted = {name: 0.9 * parameter for name, parameter in model.named_parameters()}
        return torch.func.functional_call(model, shifted, batch(0, 0)).float()

    pair = Pair(**settings, **BF16)
    torch.testing.assert_close(*pair.both(adapted), **ROUNDING)
    torch.testing.assert_close(*pair.both(lambda model, _: torch.vmap(model)(batch(0, 0)).float()), **ROUNDING)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Linear(8, 8)
        self.norm = nn.LayerNorm(8)
        self.last = nn.Linear(8, 8)

    def forward(self, x):
        return self.last(self.norm(self.first(x)))


@on_ranks(2, stages=[2, 3])
def test_a_compiled_block_is_one_graph(settings):
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    torch._dynamo.reset()
    pair = Pair(
        lambda: nn.Sequential(Block(), Block(), Block()), sgd, **settings | {"param_persistence_threshold": 8}, **BF16
    )
    for block in pair.model:
        block.forward = torch.compile(block.forward, backend=backend, fullgraph=True)
    pair.train().check(atol=0.01, state=False)
    assert len(graphs) == 2  # for an input in fp32, and for one in 16 bits


# fp32_modules


class Mixture(nn.Module):
    """Its router's two scores differ by less than 16 bits can hold."""

    def __init__(self):
        super().__init__()
        self.first = nn.Linear(8, 8)
        self.experts = nn.Linear(8, 2)
        self.router = nn.Sequential(nn.Linear(8, 2))
        nn.init.zeros_(self.router[0].weight)
        self.router[0].bias.data = torch.tensor([1.0, 1.001])

    def forward(self, x):
        x = self.first(x)
        self.scores = self.router(x)
        return self.scores.t() @ self.experts(x)


class Declares(Mixture):
    _keep_in_fp32_modules_strict = ["router.0.weight"]


@pytest.mark.parametrize(
    ("build", "choice"),
    [(Mixture, ["router"]), (Mixture, nn.Sequential), (Mixture, "rou*.0"), (Declares, None)],
    ids=["by name", "by class", "by pattern", "declared by the model"],
)
@on_ranks(2, stages=[2, 3])
def test_chosen_modules_compute_in_fp32(settings, build, choice):
    pair = Pair(build, sgd, fp32_modules=choice, **settings, **BF16)
    assert pair.model(batch(0, 0)).dtype == torch.bfloat16
    assert torch.equal(pair.model.scores[0], torch.tensor([1.0, 1.001]))
    pair.train(2).check(atol=0.05, state=False)


def test_a_module_that_was_built_in_16_bits_can_compute_in_fp32():
    model = zero.shard(Mixture().bfloat16(), fp32_modules=["router"], **BF16)
    model(batch(0, 0))
    assert model.scores.dtype == torch.float32
    assert model.router[0].weight.dtype == torch.bfloat16


def test_an_empty_choice_overrides_what_the_model_declares():
    model = zero.shard(Declares(), fp32_modules=[], **BF16)
    model(batch(0, 0))
    assert model.scores.dtype == torch.bfloat16


def test_a_choice_of_a_module_that_the_model_lacks_is_refused():
    with pytest.raises(ValueError, match="fp32_modules has 'gate', and the model has no such module"):
        zero.shard(Mixture(), fp32_modules=["gate"], **BF16)


def test_a_choice_without_precision_is_refused():
    with pytest.raises(ValueError, match="Set precision"):
        zero.ZeroConfig(fp32_modules=["router"])


def test_a_choice_of_a_module_object_is_refused():
    with pytest.raises(ValueError, match="fp32_modules has a Linear"):
        zero.ZeroConfig(fp32_modules=[nn.Linear(2, 2)], **BF16)
