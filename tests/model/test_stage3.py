"""Ordinary model code at stage 3, under settings so tight that little stays cached."""

import copy
import dataclasses
import io
import pickle

import numpy
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import ignite_zero as zero
from tests.support.checkpoints import Crash, crash
from tests.support.marks import every_transport, on_ranks
from tests.support.ranks import rank, world
from tests.support.transports import using
from tests.support.truth import TIGHT, Net, Pair, adamw, assert_same_weights, batch, net_loss, seeded, sgd


def stage_3(*sizes):
    return on_ranks(*sizes or (1, 2), stages=[3], map_too=True)


def gathered_now(model):
    return zero.memory_stats(model)["gathered_parameters"]["current"]


def check_cap(model, cap=TIGHT["max_live_parameters"]):
    assert 0 < zero.memory_stats(model)["gathered_parameters"]["peak"] <= cap
    assert gathered_now(model) == 0


def no_grad_first(model, *key):
    with torch.no_grad():
        reference = model(batch(*key) + 1)
    return (model(batch(*key)) - reference).square().mean()


def no_grad_last(model, *key):
    output = model(batch(*key))
    with torch.inference_mode():
        reference = model(batch(*key) + 1)
    return (output - reference.clone()).square().mean()


def dropped_graph(model, *key):
    model(batch(*key) * 2)
    return net_loss(model, *key)


def both_train(model, *key):
    return (model(batch(*key)) * model(batch(*key) + 1)).mean()


@every_transport
@stage_3(2)
def test_several_forwards_stay_under_the_cap(settings, transport):
    with using(transport) as choice:
        pair = Pair(**settings, **choice)
    for loss in (no_grad_first, no_grad_last, dropped_graph, both_train):  # Each departs from the last one's plan.
        pair.train(3, loss)
        check_cap(pair.model)
    pair.check()


@stage_3(2)
def test_the_next_chunk_is_gathered_ahead(settings):
    pair = Pair(shared_memory=False, **settings).train(1)
    held = []
    pair.model.layers[1].register_forward_pre_hook(lambda *_: held.append(set(owner.schedule.gatherer._chunks)))
    owner = pair.optimizer._core.sharded_models[0]
    next_chunk = pair.model.layers[2].weight._zero.chunk
    pair.train(1, start=1).check()
    assert next_chunk.index in held[0]


@stage_3(2)
def test_small_parameters_stay_whole(settings):
    pair = Pair(stage=3, chunk_size=300, param_persistence_threshold=48, model_persistence_threshold=70).train().check()
    whole = [name for name, parameter in pair.model.named_parameters() if parameter._zero.chunk.resident]
    assert whole == ["first.bias", "layers.0.bias", "layers.1.bias", "layers.2.bias", "last.bias"]
    if rank() == 1:  # nobody serves this
        torch.testing.assert_close(pair.model.first.bias + 0, pair.plain.first.bias)
    dist.barrier()


class Stray(Net):
    def forward(self, x):
        x = F.linear(x, self.first.weight, self.first.bias) @ self.layers[0].weight.t()
        x = self.layers[1](self.layers[1](x)) + self.layers[2].weight[0]
        return self.encode(x)

    def encode(self, x):
        return self.last(torch.tanh(F.linear(self.layers[3](x), self.layers[1].weight)))


@stage_3(1, 3)
def test_weights_may_be_read_outside_their_module(settings):
    def loss(model, *key):
        penalty = sum(parameter.square().sum() for parameter in model.parameters())
        flat = nn.utils.parameters_to_vector(model.parameters())
        entry = model.encode(batch(*key, 5, 16)).mean()
        return net_loss(model, *key) + 1e-2 * penalty + flat.abs().mean() + entry

    check_cap(Pair(Stray, **settings).train(3, loss).check().model)


READS = {
    "tolist": lambda weight: torch.tensor(weight.tolist()),
    "as_tensor": lambda weight: torch.as_tensor(weight.detach(), dtype=torch.float64),
    "numpy": lambda weight: torch.from_numpy(numpy.array(weight.detach())),
    "clone": lambda weight: weight.data.cpu().float().contiguous().clone(),
    "unbind": lambda weight: torch.stack(weight.t().unbind()),
    "bits": lambda weight: weight.detach().view(torch.int32) + 0,
    "deepcopy": lambda weight: copy.deepcopy(weight.detach()),
    "pickle": lambda weight: pickle.loads(pickle.dumps(weight)),
    "zeros_like": torch.zeros_like,
    "new": lambda weight: weight.new([1, 2]) + weight.new_tensor([3, 4]) + weight.new_ones(2),
    "item": lambda weight: torch.tensor(weight[1, 2].item()),
}


@pytest.mark.parametrize("name", READS)
@stage_3(2)
def test_a_read_of_a_sharded_weight_gives_its_values(settings, name):
    read = READS[name]
    pair = Pair(**settings)
    assert torch.equal(read(pair.model.last.weight), read(pair.plain.last.weight))
    with torch.inference_mode():
        assert torch.equal(read(pair.model.last.weight), read(pair.plain.last.weight))
    pair.train().check()


@stage_3(2)
def test_inference_under_autocast_gives_the_plain_output_and_leaves_autocast_on(settings):
    pair = Pair(**settings)
    with torch.autocast("cpu"), torch.inference_mode():
        assert torch.equal(pair.model(batch(0, 0)), pair.plain(batch(0, 0)))
        assert torch.is_autocast_enabled("cpu")
    pair.train().check()


def write_through_numpy(model):
    model.last.weight.detach().numpy()[0] = 1


def assign_as_data(model):
    torch.zeros(3, 16).data = model.last.weight.data


MISUSES = {
    "a write through numpy": (write_through_numpy, ValueError, "read-only"),
    "an address": (lambda model: model.last.weight.data_ptr(), RuntimeError, "gathered"),
    "another dtype": (lambda model: model.double(), RuntimeError, "fixed once"),
    "data for another tensor": (assign_as_data, RuntimeError, "no memory here"),
    "share_memory": (lambda model: model.share_memory(), RuntimeError, "no memory here"),
}


@pytest.mark.parametrize("name", MISUSES)
@stage_3(2)
def test_no_placeholder_passes_for_a_value(settings, name):
    misuse, error, message = MISUSES[name]
    pair = Pair(**settings)
    with pytest.raises(error, match=message):
        misuse(pair.model)
    pair.train().check()


@stage_3(2)
def test_one_rank_alone_reads_a_model_that_was_moved_to_its_own_device(settings):
    pair = Pair(**settings)
    weight = pair.model.last.weight
    pair.model.to("cpu")
    if rank() == 1:  # served when the others next meet
        assert torch.equal(weight, pair.plain.last.weight)
        assert_same_weights(pair.model, pair.plain)
    pair.train().check()


class Tied(Net):
    def __init__(self):
        super().__init__(depth=5)
        self.layers[4].weight = self.layers[0].weight
        self.layers[2] = self.layers[1]


@stage_3()
def test_tied_weights_and_modules_stay_tied(settings):
    pair = Pair(Tied, **settings).train().check()
    state = pair.model.state_dict()
    assert state["layers.4.weight"] is state["layers.0.weight"]
    check_cap(pair.model)


class Adapted(nn.Module):
    def __init__(self, reentrant):
        super().__init__()
        self.base = nn.Linear(16, 16).requires_grad_(False)
        self.reentrant = reentrant
        self.down = nn.Linear(16, 1)
        self.gain = nn.Parameter(torch.ones(16))

    def forward(self, x):
        inner = checkpoint(lambda x: self.down(x * self.gain).tanh(), x, use_reentrant=self.reentrant)
        return self.base(x) + inner


class Checkpointed(Net):
    def __init__(self, reentrant, span):
        super().__init__()
        self.layers[1] = Adapted(reentrant)
        self.reentrant = reentrant
        self.span = span
        self.runs = 0

    def segment(self, x, indices):
        self.runs += 1
        for index in indices:
            x = x + torch.tanh(self.layers[index](x))
        return x

    def forward(self, x, order=(0, 1, 2, 3, 0)):
        x = self.first(x)
        for start in range(0, len(order), self.span):
            x = checkpoint(self.segment, x, order[start : start + self.span], use_reentrant=self.reentrant)
        return self.last(x)


@pytest.mark.parametrize("span", [1, 5], ids=["each layer", "all layers"])
@pytest.mark.parametrize("reentrant", [False, True], ids=["not reentrant", "reentrant"])
@on_ranks(1, 2, stages=[2, 3], map_too=True)
def test_activation_checkpointing_recomputes_and_gives_the_plain_result(settings, reentrant, span):
    def uneven(model, step, of_rank):
        return model(batch(step, of_rank), order=[(0, 1, 2, 3), (3, 1)][of_rank]).square().mean()

    pair = Pair(lambda: Checkpointed(reentrant, span), **settings).train(2)
    assert pair.model.runs * world() == pair.plain.runs
    for step in range(2):
        pair.train(1, uneven, start=step)
        dist.barrier()
    pair.check()
    assert gathered_now(pair.model) == 0


@on_ranks(2, stages=[2, 3], map_too=True)
def test_layers_may_be_frozen_and_thawed_during_a_run(settings):
    def build():
        model = Net()
        model.first.requires_grad_(False)
        model.layers[0].requires_grad_(False)
        return model

    pair = Pair(build, **settings).train(2)
    assert gathered_now(pair.model) == 0
    pair.both(lambda model, _: (model.first.requires_grad_(True), model.layers[2].weight.requires_grad_(False)))
    pair.train(2, start=2).check()
    assert gathered_now(pair.model) == 0


@dataclasses.dataclass
class Output:
    hidden: torch.Tensor
    more: dict


class Leaky(nn.Linear):
    def forward(self, x):
        self.side_loss = (x @ self.weight).square().mean()  # a way into the graph that passes no output
        self.cached = self.weight.t()
        return Output(super().forward(x).view(-1, 4, 4), {"weight": self.weight, "row": self.weight[0]})


class Leaks(Net):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(Leaky(16, 16) for _ in range(5))

    def forward(self, x):
        x = self.first(x)
        outputs = []
        for layer in self.layers:
            outputs.append(layer(x))
            x = outputs[-1].hidden.mul_(0.5).flatten(1)
        for layer, output in zip(self.layers, outputs):
            x = torch.tanh(x @ output.more["weight"] + output.more["row"] + x @ layer.cached)
        return self.last(x) + sum(layer.side_loss for layer in self.layers)


@stage_3()
def test_weights_and_graphs_may_outlive_the_call(settings):
    pair = Pair(Leaks, **settings).train().check()
    check_cap(pair.model)
    torch.testing.assert_close(pair.model.layers[0].cached + 0, pair.plain.layers[0].weight.t())
    pair.train(1, lambda model, *key: (model(batch(*key)), model.layers[3].side_loss)[1]).check()


class IntoWorkspace(torch.autograd.Function):
    """Every layer's backward writes its weight's gradient to the same memory."""

    workspace = torch.empty(16, 16)

    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return x @ weight.t()

    @staticmethod
    def backward(ctx, gradient):
        x, weight = ctx.saved_tensors
        return gradient @ weight, torch.mm(gradient.t(), x, out=IntoWorkspace.workspace)


class OddGradients(nn.Linear):
    sign = torch.sgn

    def forward(self, x):
        return IntoWorkspace.apply(x, self.weight).tanh() if self.bias is None else x @ self.sign(self.weight)


@every_transport
@on_ranks(2, stages=[2, 3])
def test_gradients_that_are_not_the_librarys_to_keep_are_reduced_correctly(settings, transport):
    """Some lie in a workspace, and that of ``sgn`` is a tensor of zeros with no memory."""

    def build():
        return nn.Sequential(nn.Linear(8, 16), *(OddGradients(16, 16, bias=index == 4) for index in range(5)))

    with using(transport) as choice:
        pair = Pair(build, **settings, **choice)
    pair.plain[-1].sign = torch.sign  # Plain PyTorch cannot add to those zeros.
    pair.train().check()


class Clamping(nn.Linear):
    def forward(self, x):
        self.weight.data.clamp_(-0.1, 0.1)
        with torch.no_grad():
            self.bias.clamp_(min=0)
        return super().forward(x)


@on_ranks(1, 2, stages=[2, 3], map_too=True)
def test_a_forward_may_edit_its_weights(settings):
    def loss(model, step, rank):
        return model(batch(step, rank)).square().mean()

    Pair(lambda: nn.Sequential(Clamping(8, 16), nn.Linear(16, 16), Clamping(16, 3)), **settings).train(3, loss).check()


@on_ranks(1, 2, stages=[2, 3], map_too=True)
def test_a_gan_with_a_gradient_penalty_gives_the_plain_result(settings):
    def critic():
        return nn.Sequential(nn.Linear(3, 16), nn.Tanh(), *(nn.Linear(16, 16) for _ in range(4)), nn.Linear(16, 1))

    pairs = Pair(**settings), Pair(critic, **settings)
    for side in ("plain", "model"):
        generator, judge = (getattr(pair, side) for pair in pairs)
        first, second = (pair.plain_optimizer if side == "plain" else pair.optimizer for pair in pairs)
        mine = range(world()) if side == "plain" else [rank()]
        for step in range(3):
            fakes = [generator(batch(step, of_rank)) for of_rank in mine]
            second.zero_grad()
            for fake in fakes:
                point = fake.detach().requires_grad_()
                (slope,) = torch.autograd.grad(judge(point).sum(), point, create_graph=True)
                ((judge(fake.detach()).mean() + (slope.norm(dim=1) - 1).square().mean()) / len(mine)).backward()
            second.step()
            first.zero_grad()
            for fake in fakes:
                score = judge(fake)
                (score.mean() / len(mine)).backward(retain_graph=True)
                (score.sin().mean() / len(mine)).backward()
            first.step()
    for pair in pairs:
        pair.check()
    stale = net_loss(pairs[0].model, 0, 0)
    pairs[0].optimizer.step()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        stale.backward()


@on_ranks(2, stages=[2, 3], map_too=True)
def test_autograd_grad_returns_this_ranks_gradients_and_stores_none(settings):
    pair = Pair(make=sgd, **settings)
    gradients = pair.both(lambda model, _: torch.autograd.grad(net_loss(model, 0, rank()), list(model.parameters())))
    torch.testing.assert_close(*gradients)
    assert all(parameter.grad is None for parameter in pair.model.parameters())
    pair.train(1).check()


@on_ranks(2, stages=[2, 3], map_too=True)
def test_a_backward_with_inputs_reaches_only_those_weights(settings):
    pair = Pair(make=sgd, **settings)
    for of_rank in range(world()):
        (net_loss(pair.plain, 0, of_rank) / world()).backward(inputs=[pair.plain.layers[1].weight])
    net_loss(pair.model, 0, rank()).backward(inputs=[pair.model.layers[1].weight])
    expected, found = pair.both(lambda model, _: [parameter.grad is None for parameter in model.parameters()])
    assert found == expected
    pair.step()
    pair.train(1).check()


@on_ranks(2, stages=[2, 3], map_too=True)
def test_hooks_on_a_weight_run_until_they_are_removed(settings):
    pair = Pair(make=sgd, **settings).train(1)
    seen = []
    handles = pair.both(lambda model, _: model.last.weight.register_hook(lambda gradient: 3 * gradient))
    pair.model.first.weight.register_post_accumulate_grad_hook(lambda weight: seen.append(weight.grad.shape))
    pair.train(2)
    for handle in handles:
        handle.remove()
    pair.train(1).check()
    assert seen == [(16, 8)] * 3


@stage_3(2)
def test_an_edit_of_a_saved_activation_is_still_caught(settings):
    class Careless(nn.Linear):
        def forward(self, x):
            return super().forward(x).sigmoid().mul_(2)

    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        net_loss(Pair(lambda: Careless(8, 8), **settings).model, 0, 0).backward()


@pytest.mark.parametrize("trouble", ["in forward, in another layer on each rank", "in backward", "an interrupt"])
@on_ranks(2, stages=[2, 3], map_too=True)
def test_an_exception_leaves_the_next_step_right(settings, trouble):
    def interrupt(*_):
        raise KeyboardInterrupt

    def fail_in_backward(module, args, output):
        output.register_hook(lambda _: crash())

    pair = Pair(**settings).train(1)
    for _ in range(2):  # The second time, the ranks have a plan to replay.
        if trouble == "in backward":
            hook = pair.model.layers[1].register_forward_hook(fail_in_backward)
        elif trouble == "an interrupt":
            hook = pair.model.layers[1].register_forward_pre_hook(interrupt)
        else:
            hook = pair.model.layers[rank()].register_forward_pre_hook(lambda *_: crash())
        with hook, pytest.raises((Crash, KeyboardInterrupt)):
            net_loss(pair.model, 9, rank()).backward()
        dist.barrier()
        pair.train(2).check()
        assert gathered_now(pair.model) == 0


@pytest.mark.parametrize("lockstep", [False, True], ids=["free", "lockstep"])
@stage_3(3)
def test_join_covers_different_numbers_of_calls(settings, lockstep):
    pair = Pair(lockstep=lockstep, **settings).train(1)
    with zero.join(pair.model), torch.no_grad():
        for step in range(2 * rank()):
            torch.testing.assert_close(pair.model(batch(step, 0)), pair.plain(batch(step, 0)))
    dist.barrier()
    pair.train().check()


@on_ranks(1, 2, stages=[2, 3], map_too=True)
def test_inside_gathered_the_weights_are_whole_and_training_goes_on(settings):
    pair = Pair(**settings).train(1)
    weight = pair.model.layers[0].weight
    with zero.gathered(pair.model):
        assert pair.model.layers[0].weight is weight
        assert weight.data_ptr()
        if rank() == 0:  # needs nobody
            torch.testing.assert_close(pair.model(batch(0, 0)), pair.plain(batch(0, 0)))
            assert_same_weights(pair.model, pair.plain)
        dist.barrier()
        with zero.gathered(pair.model.last):
            pair.train(1, start=1)
    assert gathered_now(pair.model) == 0
    pair.train().check()


@on_ranks(1, 2, stages=[2, 3], map_too=True)
def test_rank_0s_write_inside_gathered_counts(settings):
    pair = Pair(**settings).train(2)
    with zero.gathered(pair.model.layers[0], write=True):
        pair.model.layers[0].weight.data.numpy()[2] = 0.5 + rank()
    pair.plain.layers[0].weight.data[2] = 0.5
    pair.train().check()


@on_ranks(1, 2, stages=[2, 3], map_too=True)
def test_a_write_inside_gathered_needs_write_true(settings):
    pair = Pair(**settings).train()
    with pytest.raises(RuntimeError, match="write=True"), zero.gathered(pair.model):
        if rank() == world() - 1:
            pair.model.layers[0].weight.data.zero_()
    if world() > 1:
        pair.train().check()


@stage_3()
def test_a_frozen_model_is_sharded_and_comes_back(settings):
    plain = seeded(Net).requires_grad_(False)
    model = seeded(Net, rank()).requires_grad_(False)
    assert zero.shard(model, **settings) is model
    total = 4 * sum(parameter.numel() for parameter in plain.parameters())
    assert zero.memory_stats(model)["device"]["weights"]["current"] < 1.2 * total / world()
    inputs = [batch(0, rank()).requires_grad_() for _ in range(2)]
    for side, x in zip((model, plain), inputs):
        side(x).sum().backward()
    torch.testing.assert_close(inputs[0].grad, inputs[1].grad)
    check_cap(model)
    assert zero.unshard(model) is model
    assert all(type(parameter) is nn.Parameter for parameter in model.parameters())
    assert_same_weights(model, plain, atol=0)


@stage_3()
def test_a_copy_is_sharded_and_independent(settings):
    pair = Pair(**settings).train(1)
    copies = pair.both(lambda model, _: copy.deepcopy(model))
    assert zero.memory_stats(copies[1])["device"]["weights"] == zero.memory_stats(pair.model)["device"]["weights"]
    for step in range(3):
        pair.train(1, start=step)
        moved = zero.memory_stats(pair.model)["moved"]["gathered"]
        for average, model in zip(copies, (pair.plain, pair.model)):
            with torch.no_grad():
                torch._foreach_lerp_(list(average.parameters()), list(model.parameters()), 0.3)
        assert zero.memory_stats(pair.model)["moved"]["gathered"] == moved
    torch.testing.assert_close(copies[1](batch(0, 0)), copies[0](batch(0, 0)))
    pair.check()
    file = io.BytesIO()
    torch.save(copies[1], file)
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    torch.testing.assert_close(loaded(batch(0, 0)), copies[0](batch(0, 0)))
    pair.plain, pair.model = copies
    pair.new_optimizers()
    pair.train().check()


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = nn.Sequential(nn.Linear(12, 8), nn.GELU(), nn.Linear(8, 12))

    def forward(self, x):
        return x + self.inner(x)


@pytest.mark.parametrize("style", ["method", "forward", "wrapper"])
@on_ranks(2, stages=[2, 3])
def test_compiled_blocks_share_an_unbroken_graph_and_give_the_plain_result(settings, style):
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    torch._dynamo.reset()
    pair = Pair(lambda: nn.Sequential(nn.Linear(8, 12), *(Residual() for _ in range(6))), **settings)
    for index, block in list(enumerate(pair.model))[1:]:
        if style == "method":
            block.compile(backend=backend)
        elif style == "forward":
            block.forward = torch.compile(block.forward, backend=backend, fullgraph=True)
        else:
            pair.model[index] = torch.compile(block, backend=backend)
    pair.train()
    if settings["stage"] == 3:
        check_cap(pair.model)
    torch.testing.assert_close([parameter + 0 for parameter in pair.model.parameters()], list(pair.plain.parameters()))
    assert 1 <= len(graphs) <= 2
    assert sum(node.target is F.linear for node in graphs[0].graph.nodes) == 2  # no break inside a block


@stage_3(2)
def test_a_cap_that_is_too_small_is_refused_with_the_size(settings):
    model = Net()
    with pytest.raises(ValueError, match=r"max_live_parameters=200 is too small: 'layers.0' needs 272 at once"):
        zero.ZeroOptimizer(model, adamw(model.parameters()), **settings | {"max_live_parameters": 200})
    assert all(type(parameter) is nn.Parameter for parameter in model.parameters())


class Recompute(torch.autograd.Function):
    """Checkpointing by hand, as diffusion models have it."""

    @staticmethod
    def forward(ctx, function, x, *parameters):
        ctx.function = function
        ctx.x = x
        ctx.parameters = parameters
        return function(x)

    @staticmethod
    def backward(ctx, gradient):
        with torch.enable_grad():
            x = ctx.x.detach().requires_grad_()
            return None, *torch.autograd.grad(ctx.function(x), [x, *ctx.parameters], gradient, allow_unused=True)


class Restless(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.third = (nn.Linear(8, 8) for _ in range(3))

    def forward(self, x):
        self.second.weight = self.first.weight
        x = self.second(self.first(x).tanh())
        return Recompute.apply(self.third, x, *self.third.parameters())


@stage_3(2)
def test_a_forward_may_tie_weights_and_checkpoint_by_hand(settings):
    pair = Pair(lambda: nn.Sequential(*(Restless() for _ in range(5))), **settings).train().check()
    assert pair.model[0].second.weight is pair.model[0].first.weight
    check_cap(pair.model)


@stage_3(2)
def test_vmap_and_grad_around_the_model_give_the_plain_result(settings):
    pair = Pair(**settings)
    torch.testing.assert_close(*pair.both(lambda model, _: torch.vmap(model)(batch(0, 0))))
    torch.testing.assert_close(*pair.both(lambda model, _: torch.func.grad(lambda x: model(x).sum())(batch(0, 0))))
    pair.train().check()
