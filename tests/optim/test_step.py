"""The training step, at every stage, against plain PyTorch."""

import copy
import functools
import io
import itertools

import pytest
import torch
import torch.distributed as dist
from torch import nn

import ignite_zero as zero
from tests.support.marks import every_stage, every_transport, on_ranks
from tests.support.ranks import rank, world
from tests.support.transports import TRANSPORTS, using
from tests.support.truth import STAGES, TIGHT, Net, Pair, adamw, assert_same_weights, batch, net_loss, seeded, sgd


@pytest.mark.sweep(45)
@pytest.mark.parametrize("make", [adamw, sgd])
@every_transport
@on_ranks(1, 2, 3)
def test_every_transport_gives_the_plain_result(settings, transport, make):
    with using(transport) as choice:
        pair = Pair(make=make, **settings, **choice)
    kind = type(pair.optimizer._core.sharded_models[0].context.transport).__name__
    expected = {"sockets": "Sockets", "collectives": "Collectives"}.get(transport, "SharedMemory")
    assert kind == (expected if world() > 1 else "Alone")
    pair.train(4).check()


@on_ranks(1, 2)
def test_the_default_settings_give_the_plain_result(settings):
    Pair(lambda: Net(width=400), stage=settings["stage"]).train().check(atol=2e-4)


TORCHS_OPTIMIZERS = {
    "Adadelta": {"eps": 1e-4},
    "Adagrad": {"eps": 1e-4, "initial_accumulator_value": 0.1},
    "Adam": {"eps": 1e-4, "amsgrad": True},
    "Adamax": {"eps": 1e-4},
    "ASGD": {},
    "NAdam": {"eps": 1e-4},
    "RAdam": {"eps": 1e-4},
    "RMSprop": {"eps": 1e-4},
    "Rprop": {},
}


@pytest.mark.parametrize("name", TORCHS_OPTIMIZERS)
@on_ranks(2)
def test_every_elementwise_optimizer_of_torch_gives_the_plain_result(settings, name):
    make = functools.partial(getattr(torch.optim, name), **TORCHS_OPTIMIZERS[name])
    Pair(make=make, **settings).train().check()


@on_ranks(2)
def test_momentum_may_be_turned_on_during_a_run(settings):
    pair = Pair(make=lambda parameters: torch.optim.SGD(parameters, lr=0.05), **settings).train()
    pair.both(lambda _, optimizer: optimizer.param_groups[0].update(momentum=0.9))
    pair.train(start=3).check()


@on_ranks(1, 3)
def test_backward_adds_until_cleared(settings):
    pair = Pair(**settings)
    clears = [
        lambda model, optimizer: None,
        lambda model, optimizer: model.zero_grad(),
        lambda model, optimizer: optimizer.zero_grad(set_to_none=False),
        lambda model, optimizer: model.zero_grad(set_to_none=False),
        lambda model, optimizer: model.layers[1].zero_grad(),
    ]
    for step, clear in enumerate(clears):
        pair.backward(step)
        pair.backward(step + 10, lambda model, *key: model(batch(*key), order=[0, 2]).mean())
        pair.step()
        pair.both(clear)
        pair.step()
    pair.check()


@on_ranks(2)
def test_gradients_add_up_under_no_sync_and_stage_1_sends_none(settings):
    pair = Pair(**settings)
    for step in range(3):
        pair.zero_grad()
        before = zero.memory_stats(pair.model)["moved"]["reduced"]
        with pair.optimizer.no_sync():
            pair.backward(step)
            pair.backward(step + 10, lambda model, step, rank: model(batch(step, rank), order=[rank]).mean())
        assert (zero.memory_stats(pair.model)["moved"]["reduced"] == before) == (settings["stage"] == 1)
        if step == 1:
            torch.testing.assert_close(pair.model.last.weight.grad.clone(), pair.plain.last.weight.grad)
        if step:
            pair.backward(step + 20, lambda model, *key: model(batch(*key), order=[3]).mean())
        pair.step()
    pair.check()


@on_ranks(1, 2)
def test_an_unused_layer_stands_still(settings):
    pair = Pair(**settings).train(1)
    before = pair.model.layers[1].weight.detach().clone()
    pair.train(2, lambda model, *key: model(batch(*key), order=[0, 2, 3]).mean()).check()
    assert pair.model.layers[1].weight.grad is None
    assert torch.equal(pair.model.layers[1].weight, before)


@pytest.mark.sweep(15)
@every_transport
@on_ranks(2, 3)
def test_ranks_may_take_different_paths(settings, transport):
    def loss(model, step, of_rank):
        order = [[0, 1, 2, 3], [3, 2, 1, 0], [1, 1, 1], []][(step + of_rank) % 4]
        value = model(batch(step, of_rank), order=order).square().mean()
        if model is pair.model:
            dist.all_reduce(value.detach().clone())  # a collective of the user's own, between forward and backward
        return value

    with using(transport) as choice:
        pair = Pair(**settings, **choice)
    pair.train(5, loss).check()


@on_ranks(2)
def test_ranks_may_run_different_numbers_of_micro_batches(settings):
    pair = Pair(**settings)
    for step in range(3):
        pair.zero_grad()
        for of_rank in range(world()):
            for micro in range((step + of_rank) % 3):
                (net_loss(pair.plain, 10 * step + micro, of_rank) / world()).backward()
                if of_rank == rank():
                    net_loss(pair.model, 10 * step + micro, of_rank).backward()
        expected = nn.utils.clip_grad_norm_(pair.plain.parameters(), 0.5)
        torch.testing.assert_close(pair.optimizer.clip_grad_norm_(0.5), expected)
        pair.step()
    pair.check()


CLIPPINGS = {
    "norm": lambda model: nn.utils.clip_grad_norm_(model.parameters(), 0.1),
    "foreach": lambda model: nn.utils.clip_grad_norm_(model.parameters(), 0.1, foreach=True),
    "largest element": lambda model: nn.utils.clip_grad_norm_(model.parameters(), 0.01, norm_type="inf"),
    "some layers": lambda model: nn.utils.clip_grad_norm_(model.layers.parameters(), 0.3, norm_type=1),
    "value": lambda model: nn.utils.clip_grad_value_(model.parameters(), 0.01),
}


@pytest.mark.parametrize("name", CLIPPINGS)
@on_ranks(1, 3)
def test_torchs_clipping_gives_the_plain_norm_and_result(settings, name):
    clip = CLIPPINGS[name]
    pair = Pair(make=sgd, **settings)
    for step in range(2):
        pair.zero_grad()
        pair.backward(step)
        torch.testing.assert_close(clip(pair.model), clip(pair.plain))
        pair.step()
    pair.check()


@on_ranks(1, 3)
def test_max_grad_norm_clips_as_torch_does(settings):
    def clip_the_plain_model(*_):
        nn.utils.clip_grad_norm_(pair.plain.parameters(), 0.1)

    pair = Pair(make=sgd, max_grad_norm=0.1, **settings)
    pair.plain_optimizer.register_step_pre_hook(clip_the_plain_model)
    pair.train().check()


@on_ranks(2)
def test_gradients_are_true_or_refused(settings):
    pair = Pair(make=sgd, **settings)
    pair.backward(0)
    for ours, theirs in zip(pair.model.parameters(), pair.plain.parameters()):
        torch.testing.assert_close(ours.grad, theirs.grad)
        torch.testing.assert_close(ours.grad.data.view(-1)[1:].sum().item(), theirs.grad.view(-1)[1:].sum().item())
    for model in (pair.plain, pair.model):
        model.first.weight.grad[2].zero_()
        model.last.weight.grad = torch.ones(3, 16)
        model.norm.weight.grad.add_(model.norm.weight.data, alpha=0.1)
        model.first.bias.grad = None
    pair.step()
    pair.check()
    kept = pair.model.last.weight.grad
    pair.optimizer.zero_grad()
    with pytest.raises(RuntimeError, match="clone"):
        kept.sum()


@on_ranks(2)
def test_groups_and_schedulers_work_as_in_plain_pytorch(settings):
    def select(model):
        return [{"params": model.first.parameters(), "lr": 0.03}, {"params": []}, {"params": model.last.parameters()}]

    schedulers = []

    def make(groups):
        optimizer = adamw(groups)
        schedulers.append(torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5))
        return optimizer

    pair = Pair(make=make, select=select, **settings)
    assert isinstance(pair.optimizer, torch.optim.Optimizer)
    assert pair.optimizer.param_groups[0]["params"][0] is pair.model.first.weight
    schedulers += pair.both(lambda _, optimizer: torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9))
    for step in range(4):
        if step == 2:
            pair.both(
                lambda model, optimizer: optimizer.add_param_group({"params": model.layers.parameters(), "lr": 0.02})
            )
        pair.train(1, start=step)
        for scheduler in schedulers:
            scheduler.step()
    pair.check()


@on_ranks(2)
def test_the_inner_optimizer_cannot_step_and_the_state_cannot_be_indexed(settings):
    pair = Pair(**settings).train(1)
    with pytest.raises(RuntimeError, match="inside a ZeroOptimizer"):
        pair.inner.step()
    with pytest.raises(RuntimeError, match="state_dict"):
        pair.optimizer.state[pair.model.first.weight]


class Lamb(torch.optim.Optimizer):
    """Scales each tensor's update by its own norm. With ``shared``, all are also divided by one global norm."""

    def __init__(self, parameters, shared=False):
        super().__init__(parameters, {"lr": 0.02, "shared": shared})

    @torch.no_grad()
    def step(self, closure=None):
        used = [
            (group, parameter)
            for group in self.param_groups
            for parameter in group["params"]
            if parameter.grad is not None
        ]
        total = torch.stack([parameter.grad.norm() for _, parameter in used]).norm() if self.defaults["shared"] else 1
        for group, parameter in used:
            state = self.state[parameter]
            state["mean"] = 0.9 * state.get("mean", 0) + parameter.grad / total
            state["count"] = state.get("count", 0) + 1
            parameter -= group["lr"] * state["mean"] * (parameter.norm() + 0.1) / state["mean"].norm()


@on_ranks(1, 3)
def test_adafactor_gives_the_plain_result(settings):
    Pair(make=torch.optim.Adafactor, **settings).train().check()


@on_ranks(1, 3)
def test_muon_gives_the_plain_result(settings):
    def matrices(model):
        return [parameter for parameter in model.parameters() if parameter.dim() == 2]

    Pair(make=torch.optim.Muon, select=matrices, **settings).train().check(atol=2e-4)  # Muon works in bf16.


@on_ranks(1, 3)
def test_a_per_tensor_optimizer_holds_its_share_of_the_state_and_loads_a_plain_one(settings):
    pair = Pair(make=Lamb, optimizer_sharding="per_tensor", **settings).train().check()
    total = 4 * sum(parameter.numel() for parameter in pair.plain.parameters())
    assert zero.memory_stats(pair.model)["device"]["optimizer"]["current"] < 1.5 * total / world()
    pair.optimizer.load_state_dict(pair.plain_optimizer.state_dict())
    pair.train().check()


@on_ranks(3)
def test_an_optimizer_with_a_global_norm_warns_and_gives_the_plain_result(settings):
    with pytest.warns(UserWarning, match="saves no memory"):
        pair = Pair(make=functools.partial(Lamb, shared=True), **settings).train()
    pair.check()


@on_ranks(2)
def test_weights_may_be_edited_and_loaded_after_wrapping(settings):
    def edit(model, _):
        model.first.weight.data.clamp_(-0.1, 0.1)
        model.first.bias.data = torch.linspace(0, 1, 16)
        model.layers[0].weight.data[3].zero_()
        nn.init.eye_(model.layers[1].weight)
        with torch.no_grad():
            model.last.weight.view(-1)[::2] *= 2
            model.norm.weight.add_(model.norm.bias).mul_(torch.arange(16) / 8)

    pair = Pair(**settings).train(1)
    pair.both(edit)
    pair.check().train().check()
    other = seeded(Net, 5).state_dict()
    pair.both(lambda model, _: model.load_state_dict(other))
    pair.train().check()


@on_ranks(2)
def test_an_edit_on_one_rank_raises(settings):
    pair = Pair(**settings).train(1)
    if rank() == 1:
        pair.model.last.weight.data.mul_(2)
    with pytest.raises((RuntimeError, ValueError), match="some ranks only"):
        pair.train(1)
    pair.model.load_state_dict(pair.plain.state_dict())
    assert_same_weights(pair.model, pair.plain)


class Odd(nn.Module):
    def __init__(self):
        super().__init__()
        self.scalar = nn.Parameter(torch.tensor(1.5))
        self.empty = nn.Parameter(torch.empty(0, 3))
        self.pair = nn.Parameter(torch.randn(2, dtype=torch.float64))
        self.turn = nn.Parameter(torch.randn(3, dtype=torch.complex64))
        self.index = nn.Parameter(torch.tensor([2, 0, 1]), requires_grad=False)
        self.conv = nn.Conv2d(2, 3, 3).to(memory_format=torch.channels_last)

    def forward(self, x):
        x = self.conv(x.view(1, 2, 4, 5))[:, self.index] * self.scalar + self.empty.sum()
        return x * self.pair.square().sum().float() + self.turn.abs().sum()


@pytest.mark.parametrize("shared_memory", [True, False], ids=["shared memory", "sockets"])
@on_ranks(1, 3)
def test_odd_parameters_train_and_keep_their_memory_order(settings, shared_memory):
    pair = Pair(Odd, shared_memory=shared_memory, **settings).train().check()
    assert pair.model.conv.weight.is_contiguous(memory_format=torch.channels_last)
    pair.optimizer.load_state_dict(copy.deepcopy(pair.plain_optimizer.state_dict()))
    pair.train().check()


@on_ranks(2)
def test_two_optimizers_may_share_a_model_and_train_a_parameter_outside_it(settings):
    def train(model, of_ranks, wrap):
        outside = nn.Parameter(torch.tensor([2.0, 1.0, 0.5]))
        matrices = [parameter for parameter in model.parameters() if parameter.dim() == 2]
        vectors = [parameter for parameter in model.parameters() if parameter.dim() < 2]
        optimizers = [wrap(inner) for inner in (adamw(matrices), sgd([outside, *vectors]))]
        for step in range(3):
            for of_rank in of_ranks:
                ((model(batch(step, of_rank)) * outside).square().mean() / len(of_ranks)).backward()
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
        return outside, optimizers

    plain = seeded(Net)
    model = seeded(Net, rank())
    expected, _ = train(plain, range(world()), lambda inner: inner)
    found, _optimizers = train(model, [rank()], lambda inner: zero.ZeroOptimizer(model, inner, **settings))
    assert_same_weights(model, plain)
    torch.testing.assert_close(found, expected)


@on_ranks(3)
def test_consolidated_state_loads_into_plain_pytorch_and_back(settings):
    pair = Pair(**settings).train()
    pair.optimizer.consolidate_state_dict(to=2)
    if rank() == 2:
        file = io.BytesIO()
        torch.save((pair.model.state_dict(), pair.optimizer.state_dict()), file)
        weights, state = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
        torch.testing.assert_close(weights, pair.plain.state_dict())
        torch.testing.assert_close(state["state"], pair.plain_optimizer.state_dict()["state"])
        fresh = Net()
        fresh.load_state_dict(weights)
        adamw(fresh.parameters()).load_state_dict(state)
    dist.barrier()
    pair.train(start=3).check()  # what was consolidated is not stale now

    resumed = Pair(**TIGHT | {"chunk_size": 100})
    resumed.both(lambda model, _: model.load_state_dict(pair.plain.state_dict()))
    resumed.both(lambda _, optimizer: optimizer.load_state_dict(copy.deepcopy(pair.plain_optimizer.state_dict())))
    resumed.train(start=6).check()


@on_ranks(2)
def test_wrapping_keeps_the_state_and_gradients_so_far(settings):
    pair = Pair(**settings)
    pair.model = seeded(Net)
    pair.optimizer = adamw(pair.model.parameters())
    for step in range(2):
        pair.both(lambda model, _: net_loss(model, step, 0).backward())  # noqa: B023
        pair.step()
    pair.optimizer = zero.ZeroOptimizer(pair.model, pair.optimizer, **settings)
    pair.step()
    pair.train().check()


@on_ranks(2)
def test_an_edit_of_a_state_dict_is_not_lost(settings):
    pair = Pair(**settings)
    pair.both(lambda model, _: model.state_dict()["last.weight"].zero_())
    pair.train().check()


@every_transport
@on_ranks(2)
def test_lockstep_saves_the_meetings(settings, transport):
    with using(transport) as choice:
        pair = Pair(lockstep=True, **settings, **choice).train(1)
    before = zero.memory_stats(pair.model)["meetings"]
    pair.train(3, start=1)
    assert zero.memory_stats(pair.model)["meetings"] - before <= 3 * 2
    pair.check()


@pytest.mark.sweep(9)
@pytest.mark.parametrize(("transport", "shard_size"), [*itertools.product(TRANSPORTS, [2]), ("shared", 1)])
@on_ranks(4)
def test_groups_of_shards_replicate_each_other(settings, transport, shard_size):
    def loss(model, step, of_rank):
        return model(batch(step, of_rank), order=range(of_rank + 1)).square().mean()

    with using(transport) as choice:
        pair = Pair(shard_size=shard_size, max_grad_norm=1e3, **settings, **choice)
    pair.train(3, loss).check()
    total = 8 * sum(parameter.numel() for parameter in pair.plain.parameters())
    assert 0.8 < zero.memory_stats(pair.model)["device"]["optimizer"]["current"] * shard_size / total < 1.3


@on_ranks(4)
def test_a_per_tensor_optimizer_works_in_groups_of_shards(settings):
    Pair(make=torch.optim.Adafactor, shard_size=2, **settings).train().check()


@on_ranks(3)
def test_a_process_group_of_some_ranks_trains_by_itself(settings):
    group = dist.new_group([1, 2])
    if rank() == 0:
        return
    plain = seeded(Net, 1)
    model = seeded(Net, rank())
    plain_optimizer = adamw(plain.parameters())
    optimizer = zero.ZeroOptimizer(model, adamw(model.parameters()), process_group=group, **settings)
    for step in range(3):
        ((net_loss(plain, step, 1) + net_loss(plain, step, 2)) / 2).backward()
        net_loss(model, step, rank()).backward()
        plain_optimizer.step()
        optimizer.step()
    assert_same_weights(model, plain)


@every_stage
def test_no_process_group_is_one_rank(stage):
    Pair(**STAGES[stage]).train().check()


@on_ranks(2)
def test_swapping_data_keeps_both_sides(settings):
    pair = Pair(**settings).train(1)
    for model in (pair.plain, pair.model):
        first = model.layers[0].weight
        second = model.layers[1].weight
        first.data, second.data = second.data, first.data
        old = model.last.weight.data
        model.last.weight.data = torch.zeros(3, 16)
        assert not model.last.weight.any()
        model.last.weight.data = old
    pair.train().check()


@pytest.mark.parametrize("edit", ["zeros on rank 0", "another constant on each rank"])
@on_ranks(2)
def test_constant_edits_that_differ_by_rank_raise(settings, edit):
    pair = Pair(lambda: nn.Sequential(nn.Linear(8, 128, bias=False)), **settings | {"max_live_parameters": None})
    weight = pair.model[0].weight.data
    if edit == "another constant on each rank":
        weight.copy_(torch.full((128, 8), rank() + 1.0))
    elif rank() == 0:
        weight.zero_()
    del weight
    with pytest.raises((RuntimeError, ValueError), match="some ranks only"):
        pair.train(1)


@on_ranks(2)
def test_the_user_may_run_collectives_on_weights_and_gradients(settings):
    pair = Pair(make=sgd, **settings)
    pair.backward(0)
    for parameter in pair.model.parameters():
        dist.broadcast(parameter.data, 0)
        dist.all_reduce(parameter.grad)
        parameter.grad /= world()
    pair.step()
    pair.check()


@on_ranks(2)
def test_scaling_gradients_waits_for_a_rank_with_more_micro_batches(settings):
    pair = Pair(make=sgd, **settings)
    pair.backward(0)
    (net_loss(pair.plain, 1, 1) / world()).backward()
    if rank() == 1:
        net_loss(pair.model, 1, 1).backward()
    pair.both(lambda model, _: [parameter.grad.div_(3) for parameter in model.parameters()])
    pair.step()
    pair.check()


class Choosy(torch.optim.Optimizer):
    """Knows its parameters by name and by identity."""

    def __init__(self, named):
        super().__init__(named, {})
        self.slow = {id(parameter) for parameter in self.param_groups[0]["params"][::3]}

    def step(self, closure=None):
        for group in self.param_groups:
            for name, parameter in zip(group["param_names"], group["params"]):
                parameter.data = (
                    parameter.data - (0.01 if id(parameter) in self.slow else 0.1) * len(name) / 10 * parameter.grad
                )


@on_ranks(2)
def test_an_optimizer_may_know_its_parameters_by_name_and_identity(settings):
    Pair(make=Choosy, select=lambda model: model.named_parameters(), **settings).train().check()


@on_ranks(2)
def test_loading_again_on_one_rank_raises(settings):
    pair = Pair(**settings)
    weights = seeded(Net, 3).state_dict()
    pair.model.load_state_dict(weights)
    pair.train(1)
    if rank() == 0:
        pair.model.load_state_dict(weights)
    with pytest.raises((RuntimeError, ValueError), match="some ranks only"):
        pair.train(1)


@on_ranks(2, stages=[1, 2])
def test_one_rank_may_try_other_weights_and_put_these_back(settings):
    pair = Pair(**settings).train(1)
    if rank() == 0:
        kept = copy.deepcopy(pair.model.state_dict())
        pair.model.load_state_dict(Net().state_dict())
        pair.model.load_state_dict(kept)
    pair.train().check()
