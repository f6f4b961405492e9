"""Ways of holding, editing and saving weights that plain PyTorch allows."""

import contextlib
import copy
import gc
import signal

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader

import ignite_zero as zero
from ignite_zero._tensors.handles import resident_parameters
from tests.support.checkpoints import save
from tests.support.marks import on_ranks
from tests.support.ranks import rank
from tests.support.truth import STAGES, TIGHT, Net, Pair, assert_same_weights, batch, net_loss, seeded, sgd


def with_layers(layer):
    def build():
        model = Net(depth=2)
        model.layers = nn.ModuleList(layer() for _ in model.layers)
        return model

    return build


class Square(nn.Linear):
    def __init__(self):
        super().__init__(16, 16)


def halve(model):
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.mul_(0.5)


# Sharding again


@on_ranks(2)
def test_a_model_that_is_sharded_again_trains_every_parameter(settings):
    pair = Pair(**settings, max_grad_norm=None).train(1)
    for other in ({"stage": 2, "chunk_size": 100}, TIGHT | {"param_persistence_threshold": 20}, {"stage": 1}):
        state = pair.optimizer.state_dict()
        del pair.optimizer
        pair.optimizer = zero.ZeroOptimizer(pair.model, pair.inner, zero.ZeroConfig(**other))
        pair.optimizer.load_state_dict(state)
        pair.train(2).check()


@on_ranks(2, stages=[3])
def test_gradients_survive_other_settings(settings):
    plain = seeded(Net)
    model = zero.shard(seeded(Net), **settings)
    for side in (plain, model):
        net_loss(side, 0, 0).backward()
    view = model.first.weight.t()
    optimizer = zero.ZeroOptimizer(model, sgd(model.parameters()), stage=2)
    for side in (sgd(plain.parameters()), optimizer):
        side.step()
    assert_same_weights(model, plain)
    with pytest.raises(RuntimeError, match="'first.weight' dates from before the model was sharded with other"):
        view.sum()


# Other tensors over a weight


class TiedByViews(Square):
    def __init__(self):
        super().__init__()
        self.register_buffer("back", self.weight.detach().t(), persistent=False)
        self.row = self.weight.data[3]

    def forward(self, x):
        return nn.functional.linear(super().forward(x).tanh(), self.back) + self.row


@on_ranks(1, 2)
def test_views_from_before_sharding_follow_the_weight(settings):
    pair = Pair(with_layers(TiedByViews), **settings).train(2).check()
    pair.both(lambda model, _: model.layers[0].row.mul_(2))
    pair.train(1, start=2).check().optimizer.destroy()
    pair.both(lambda model, _: halve(model))
    torch.testing.assert_close(pair.model.layers[1].back, pair.plain.layers[1].back)


@on_ranks(2, stages=[2, 3])
def test_views_follow_the_weight_after_the_script_has_frozen_the_collector(settings):
    def build():
        model = with_layers(TiedByViews)()
        gc.freeze()
        return model

    try:
        Pair(build, **settings).train(2).check()
    finally:
        gc.unfreeze()


def test_an_array_from_before_sharding_keeps_its_memory():
    model = nn.Linear(512, 512)
    array = model.weight.detach().numpy()
    before = model.weight.detach().clone()
    zero.shard(model)
    others = [torch.zeros(512, 512) for _ in range(4)]  # they would get that memory
    assert torch.equal(torch.from_numpy(array), before + others[0])


def with_an_array():
    model = Net()
    model.arrays = {"rows": model.last.weight.detach().numpy()[1:]}
    return model


def assert_same_arrays(pair):
    torch.testing.assert_close(pair.model.arrays, pair.plain.arrays, atol=2e-5, rtol=0)


@on_ranks(2, stages=[2, 3])
def test_an_array_from_before_sharding_and_its_weight_show_each_others_changes(settings):
    pair = Pair(with_an_array, **settings)
    assert_same_arrays(pair)
    assert_same_arrays(pair.train(2))
    pair.both(lambda model, _: model.arrays["rows"].fill(0.25))
    pair.train(1).check()
    pair.both(lambda model, _: (halve(model), model(batch(0, 0))))
    assert_same_arrays(pair)
    pair.new_optimizers(stage=3, chunk_size=200)
    assert_same_arrays(pair.train(1))
    pair.optimizer.destroy()
    pair.both(lambda model, _: halve(model))
    assert_same_arrays(pair)


@on_ranks(2, stages=[2, 3])
def test_an_array_that_one_rank_holds_follows_its_weight(settings):
    plain = seeded(with_an_array)
    model = seeded(Net if rank() else with_an_array)
    pair = Pair.of(plain, model, **settings).train(4).check()
    if rank() == 0:
        assert_same_arrays(pair)


def test_an_array_and_its_weight_exchange_fp32_values_under_precision():
    pair = Pair(with_an_array, sgd, stage=2, precision="bf16")
    pair.both(lambda model, _: model.arrays["rows"].fill(0.123456))
    assert_same_weights(pair.model, pair.plain, atol=0)
    pair.train(1)
    assert torch.equal(torch.from_numpy(pair.model.arrays["rows"]), pair.model.state_dict()["last.weight"][1:])


def test_an_edit_of_both_an_array_and_its_weight_raises():
    pair = Pair(with_an_array)
    halve(pair.model)
    pair.model.arrays["rows"].fill(0.25)
    with pytest.raises(RuntimeError, match="'last.weight' was changed both in the model and through a NumPy array"):
        pair.train(1)


@on_ranks(2, stages=[3])
def test_an_array_from_inside_gathered_is_read_only_afterwards(settings):
    model = zero.shard(Net(), **settings)
    with zero.gathered(model):
        array = model.last.weight.detach().numpy()
    with pytest.raises(ValueError, match="read-only"):
        array[0] = 1


def test_the_search_for_arrays_leaves_a_result_of_locals_alone(rate=0.1):
    hyperparameters = locals()
    zero.shard(with_an_array())
    assert hyperparameters["rate"] == rate


def test_parameters_that_share_memory_are_refused_and_neighbours_are_not():
    model = Net()
    model.layers[1].weight = nn.Parameter(model.layers[0].weight.t())
    with pytest.raises(ValueError, match="'layers.0.weight' and 'layers.1.weight' are different Parameters"):
        zero.shard(model)
    both = torch.randn(16, 32)
    model.layers[0].weight = nn.Parameter(both[:, :16])
    model.layers[1].weight = nn.Parameter(both[:, 16:])
    with pytest.raises(ValueError, match="shares its memory with a Tensor of shape .16, 32."):
        zero.shard(model)
    both = both.clone()
    torch.testing.assert_close(zero.shard(model).layers[1].weight.clone(), both[:, 16:])


def test_a_tie_by_data_between_two_models_is_refused_and_a_swap_is_not():
    first, second = (zero.shard(seeded(Net, seed), **TIGHT) for seed in (0, 1))
    first.last.weight.data, second.last.weight.data = second.last.weight.data, first.last.weight.data
    assert torch.equal(first.state_dict()["last.weight"], seeded(Net, 1).last.weight)
    assert torch.equal(second.state_dict()["last.weight"], seeded(Net, 0).last.weight)
    first.last.weight.data = second.last.weight.data
    with pytest.raises(RuntimeError, match="'last.weight' was assigned the data of 'last.weight'"):
        first(batch(0, 0))


@on_ranks(2, stages=[2, 3])
def test_assigning_data_leaves_earlier_views_their_values_and_ties_nothing(settings):
    def swap_and_restore(model, _):
        first = model.layers[0].weight
        second = model.layers[1].weight
        backup = model.last.weight.detach()
        first.data, second.data = second.data, first.data
        model.last.weight.data = torch.zeros(3, 16)
        model.last.weight.data = backup

    pair = Pair(**settings).train(1)
    pair.both(swap_and_restore)
    pair.train(1, start=1).check()
    pair.model.layers[1].weight.data = pair.model.layers[0].weight.data
    with pytest.raises(RuntimeError, match="'layers.1.weight' was assigned the data of 'layers.0.weight'"):
        pair.train(1)


def test_the_tensor_that_a_frozen_weight_was_built_from_stays_the_users_until_that_changes():
    vectors = torch.randn(20, 4)
    model = zero.shard(nn.Embedding.from_pretrained(vectors), param_persistence_threshold=0, precision="bf16")
    assert type(vectors) is torch.Tensor
    assert vectors.dtype == torch.float32
    model.weight.zero_()
    assert not vectors.any()


def test_a_whole_frozen_weight_and_its_source_show_each_others_edits_at_once():
    vectors = torch.ones(20, 4)
    model = zero.shard(nn.Embedding.from_pretrained(vectors))  # so small a weight stays whole
    model.weight.mul_(2)
    vectors.add_(1)
    assert vectors.eq(3).all()
    assert model(torch.tensor([1])).eq(3).all()


def test_an_edit_of_a_sharded_frozen_weights_source_is_not_lost_in_silence():
    vectors = torch.ones(20, 4)
    model = zero.shard(nn.Embedding.from_pretrained(vectors), param_persistence_threshold=0)
    vectors.mul_(2)
    with pytest.raises(RuntimeError, match="frozen 'weight' was built from has been changed in place"):
        model(torch.tensor([1]))
    model.weight.copy_(vectors)
    assert model(torch.tensor([1])).eq(2).all()


kept = []


class KeepsAView(Square):
    def forward(self, x):
        kept.append(self.weight.detach()[2])
        return super().forward(x)


@on_ranks(1, 2, stages=[3])
def test_views_that_outlive_a_call_or_gathered_stay_true(settings):
    kept.clear()
    pair = Pair(with_layers(KeepsAView), **settings | {"max_live_parameters": None}).train(1)
    with zero.gathered(pair.model):
        view = pair.model.last.weight.data
    if rank() == 0:  # it takes no other rank until the model runs again
        torch.testing.assert_close(view.clone(), pair.plain.last.weight.data)
    first_of_ours = kept[-2]
    pair.train(2, start=1).check()
    torch.testing.assert_close(first_of_ours.clone(), pair.plain.layers[0].weight.data[2])
    torch.testing.assert_close(view.clone(), pair.plain.last.weight.data)
    with zero.gathered(pair.model):
        view = pair.model.last.weight.data
    view.zero_()
    with pytest.raises(RuntimeError, match="'last.weight' from inside gathered.. was changed after leaving"):
        net_loss(pair.model, 0, 0)


@on_ranks(2, stages=[2])
def test_an_edit_through_numpy_takes_effect_or_raises(settings):
    pair = Pair(**settings).train(1)
    for model in (pair.plain, pair.model):
        model.first.weight.detach().numpy()[:] = 0.25
    pair.train(1, start=1).check()
    if rank() == 0:
        pair.model.first.weight.data.numpy()[:] = 0.5
    with pytest.raises(ValueError, match="'first.weight'.*edited on some ranks only"):
        pair.train(1, start=2)


@on_ranks(2)
def test_numpy_may_edit_a_weight_under_precision_only_inside_gathered():
    model = zero.shard(Net(), precision="fp16")
    with pytest.raises(ValueError, match="read-only"):
        model.first.weight.detach().numpy()[:] = 0.25
    with zero.gathered(model, write=True):
        model.first.weight.detach().numpy()[:] = 0.25
    assert model.state_dict()["first.weight"].eq(0.25).all()


@on_ranks(2, stages=[2])
def test_ddps_list_of_things_to_leave_alone_is_kept_to(settings):
    model = Net()
    model.register_buffer("mine", torch.tensor(float(rank())))
    model._ddp_params_and_buffers_to_ignore = ["mine", "first.bias"]
    with pytest.raises(ValueError, match="'first.bias' is in _ddp_params_and_buffers_to_ignore"):
        zero.ZeroOptimizer(model, sgd(model.parameters()), **settings)
    model._ddp_params_and_buffers_to_ignore = ["mine"]
    with zero.ZeroOptimizer(model, sgd(model.parameters()), broadcast_buffers=True, **settings) as optimizer:
        optimizer.step()
    assert model.mine == rank()
    assert model._ddp_params_and_buffers_to_ignore == ["mine"]


def with_a_head_of_its_own():
    model = seeded(Net)
    model.last = seeded(lambda: nn.Linear(16, 3 + rank()), rank())
    model._ddp_params_and_buffers_to_ignore = ["last.weight", "last.bias"]
    return model


def shared_parameters(model):
    return [parameter for name, parameter in model.named_parameters() if not name.startswith("last")]


@pytest.mark.parametrize(("precision", "tolerance"), [(None, 2e-5), ("bf16", 0.01)], ids=["fp32", "bf16"])
@on_ranks(2, stages=[2, 3])
def test_weights_on_ddps_ignore_list_stay_each_ranks_own(settings, precision, tolerance):
    def train(model, shared_optimizer, head):
        head_optimizer = sgd(head.parameters())
        for step in range(3):
            model.zero_grad()
            net_loss(model, step, rank()).backward()
            shared_optimizer.step()
            head_optimizer.step()

    plain = with_a_head_of_its_own()
    train(nn.parallel.DistributedDataParallel(plain), sgd(shared_parameters(plain)), plain.last)
    model = with_a_head_of_its_own()
    optimizer = zero.ZeroOptimizer(model, sgd(shared_parameters(model)), **settings, precision=precision)
    train(model, optimizer, model.last)
    assert_same_weights(model, plain, tolerance)


@on_ranks(2, stages=[2, 3])
def test_weights_on_ddps_ignore_list_are_refused_under_a_loss_scale(settings):
    model = with_a_head_of_its_own()
    with pytest.raises(ValueError, match="'last.weight' is in _ddp_params.*loss scale"):
        zero.ZeroOptimizer(model, sgd(shared_parameters(model)), **settings, precision="fp16")


# The weight inside its module's call


class ChangesItsWeight(Square):
    def __init__(self):
        super().__init__()
        self.factors = {self.weight: 0.5}

    def forward(self, x):
        x = x * self.factors.get(self.weight, 1)
        self.weight.calls = getattr(self.weight, "calls", 0) + 1
        if self.weight.calls == 1:
            self.weight.register_hook(lambda gradient: 2 * gradient)
        self.weight.requires_grad = self.weight.calls != 3
        return super().forward(x) / self.weight.calls


@on_ranks(1, stages=[3])
def test_what_a_forward_does_to_its_weight_lasts(settings):
    Pair(with_layers(ChangesItsWeight), **settings).train(5).check()


class FreezesAPart(nn.Module):
    def __init__(self):
        super().__init__()
        self.part = Square()

    def forward(self, x):
        x = self.part.requires_grad_(False)(x).tanh()
        return self.part.requires_grad_(True)(x)


@on_ranks(2, stages=[3])
def test_a_block_may_freeze_and_thaw_its_parts(settings):
    Pair(with_layers(FreezesAPart), **settings).train().check()


class Recomputes(torch.autograd.Function):
    @staticmethod
    def forward(ctx, module, x, weight):
        ctx.module = module
        ctx.weight = None if module.saves else weight
        ctx.save_for_backward(x, weight)
        return module.inner(x)

    @staticmethod
    def backward(ctx, gradient):
        x = ctx.saved_tensors[0].detach().requires_grad_()
        weight = ctx.saved_tensors[1]
        with torch.enable_grad():
            output = ctx.module.inner(x)
        inputs = x, weight if ctx.weight is None else ctx.weight
        return None, *torch.autograd.grad(output, inputs, gradient, allow_unused=True)


class Recomputed(nn.Module):
    def __init__(self, saves=False):
        super().__init__()
        self.inner = nn.Linear(16, 16, bias=False)
        self.saves = saves

    def forward(self, x):
        return Recomputes.apply(self, x, self.inner.weight)


@on_ranks(2, stages=[3])
def test_a_custom_backward_may_ask_for_the_gradient_of_its_weight(settings):
    Pair(with_layers(Recomputed), **settings).train().check()


@on_ranks(2, stages=[3])
def test_a_custom_backward_that_asks_for_the_gradient_of_a_saved_weight_is_refused(settings):
    with pytest.raises(RuntimeError, match="ran the module of 'layers.1.inner.weight' again"):
        Pair(with_layers(lambda: Recomputed(saves=True)), **settings).train(1)


class InWorkspace(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight, workspace):
        ctx.save_for_backward(x)
        ctx.transposed = weight.t()
        ctx.workspace = workspace
        return x @ weight

    @staticmethod
    def backward(ctx, gradient):
        return gradient @ ctx.transposed, torch.mm(ctx.saved_tensors[0].t(), gradient, out=ctx.workspace), None


class DoublesInPlace(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: 2 * x)
    backward = staticmethod(lambda ctx, gradient: gradient.mul_(2))


class ReusesMemory(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = (nn.Parameter(torch.randn(16, 16) / 4) for _ in range(2))
        self.positions = nn.Parameter(torch.randn(5, 16))
        self.workspace = torch.empty(16, 16)

    def forward(self, x):
        x = InWorkspace.apply(x, self.first, self.workspace).tanh()
        return DoublesInPlace.apply(InWorkspace.apply(x, self.second, self.workspace)) + self.positions


@on_ranks(1, 2, stages=[3])
def test_a_custom_backward_may_reuse_memory_and_keep_views_within_the_cap(settings):
    pair = Pair(with_layers(ReusesMemory), sgd, **settings | {"chunk_size": 600, "max_live_parameters": 800})
    pair.train().check()


class Transforms(Square):
    def forward(self, x):
        return torch.func.grad(lambda x: nn.Linear.forward(self, x).tanh().sum())(x)


@on_ranks(2, stages=[3])
def test_a_gradient_transform_inside_a_block_names_the_cure(settings):
    with pytest.raises(RuntimeError, match="create_graph=True inside a block.*stage=2"):
        net_loss(zero.shard(with_layers(Transforms)(), **settings), 0, 0)


@on_ranks(2, stages=[3])
def test_tracing_names_the_cure(settings):
    with pytest.raises(RuntimeError, match="cannot be traced.*unshard"):
        torch.jit.trace(zero.shard(Net(), **settings), batch(0, 0))


@on_ranks(2, stages=[2])
def test_a_trained_model_moves_to_meta(settings):
    assert all(parameter.is_meta for parameter in Pair(**settings).train(1).model.to("meta").parameters())


@on_ranks(2, stages=[3])
def test_a_forked_worker_is_told_that_it_cannot_call_the_model(settings):
    pair = Pair(**settings, shared_memory=False)

    def collate(rows):
        signal.alarm(20)
        with pytest.raises(RuntimeError) as caught:
            pair.model(torch.stack(rows))
        return str(caught.value)

    (message,) = DataLoader(batch(0, 0), 5, num_workers=1, collate_fn=collate, multiprocessing_context="fork")
    assert "is a fork of a rank" in message
    pair.train().check()


@on_ranks(2, stages=[3])
def test_operators_that_only_look_in_place_give_their_result(settings):
    model = Net()
    model.codes = nn.Parameter(torch.arange(400), requires_grad=False)
    zero.shard(model, **settings)
    assert torch.equal(model.codes >> 2, torch.arange(400) // 4)
    assert torch.equal(model.codes, torch.arange(400))


# State dicts


class SavesOtherwise(Square):
    def __init__(self):
        super().__init__()
        self.register_state_dict_post_hook(self.double)

    @staticmethod
    def double(module, state, prefix, _):
        state[prefix + "bias"] = 2 * state[prefix + "bias"]

    def _save_to_state_dict(self, state, prefix, keep_vars):
        super()._save_to_state_dict(state, prefix, keep_vars)
        state[prefix + "weight"] = (
            self.weight.detach().t().contiguous() if self.bias[0] > 0 else self.weight.detach().t()
        )


@pytest.mark.parametrize("settings", [TIGHT, {"stage": 2}, {"stage": 2, "precision": "bf16"}], ids=str)
@on_ranks(2, stages=())
def test_a_modules_own_way_of_saving_is_kept(settings, tmp_path):
    pair = Pair(with_layers(SavesOtherwise), **settings)
    torch.testing.assert_close(pair.model.state_dict(), pair.plain.state_dict(), atol=0, rtol=0)
    path = save(zero.Checkpoint({"model": pair.model}, zero.ShardedSaver(tmp_path)), 0)
    ours = with_layers(Square)()
    theirs = with_layers(Square)()
    zero.Checkpoint.load_objects({"model": ours}, path)
    theirs.load_state_dict(pair.plain.state_dict())
    assert_same_weights(ours, theirs, atol=0)


def move_into_new_modules(model, _):
    nn.utils.parametrize.register_parametrization(model.last, "weight", nn.Identity())
    model.layers.append(Square())
    model.layers[-1].weight = model.layers[0].weight
    model.layers[-1].bias = model.layers[0].bias
    del model.layers[0]


@on_ranks(2, stages=[2, 3])
def test_a_parameter_that_has_moved_to_a_new_module_is_saved_from_its_master(settings, tmp_path):
    pair = Pair(**settings, precision="bf16")
    pair.both(move_into_new_modules)
    torch.testing.assert_close(pair.model.state_dict(), pair.plain.state_dict(), atol=0, rtol=0)
    path = save(zero.Checkpoint({"model": pair.model}, zero.ShardedSaver(tmp_path)), 0)
    halve(pair.model)
    zero.Checkpoint.load_objects({"model": pair.model}, path)
    torch.testing.assert_close(pair.model.state_dict(), pair.plain.state_dict(), atol=0, rtol=0)


# Inside gathered(write=True)


@on_ranks(2, stages=[2, 3])
def test_edits_inside_gathered_count_at_once_and_outlast_an_exception(settings):
    pair = Pair(**settings)
    pair.backward(0)
    with contextlib.suppress(KeyError), zero.gathered(pair.model, write=True):
        pair.both(lambda model, _: halve(model))
        assert_same_weights(copy.deepcopy(pair.model), pair.plain)
        pair.both(lambda model, optimizer: (optimizer.step(), halve(model)))
        raise KeyError
    pair.check()


@on_ranks(2, stages=[2, 3])
def test_a_load_on_rank_0_inside_gathered_is_exact_under_precision(settings):
    pair = Pair(normed, **settings, precision="bf16")
    other = seeded(normed, 5)
    other.seen += 3
    with zero.gathered(pair.model, write=True):
        if rank() == 0:
            pair.model.load_state_dict(other.state_dict())
    torch.testing.assert_close(pair.model.state_dict(), other.state_dict(), atol=0, rtol=0)


# Buffers


def normed():
    model = Net()
    model.norm = nn.BatchNorm1d(16, momentum=0.5)
    model.register_buffer("seen", torch.zeros(3, dtype=torch.int64))
    return model


@pytest.mark.parametrize("broadcast", [None, True, False])
@pytest.mark.parametrize(
    "settings", [STAGES[3], {"stage": 2, "shard_size": 1, "shared_memory": False}], ids=["stage 3", "replicated"]
)
@on_ranks(2, stages=())
def test_buffers_follow_rank_0_as_asked(settings, broadcast):
    pair = Pair(normed, broadcast_buffers=broadcast, **settings)
    pair.model.seen += rank() + 2**40
    pair.train(2)
    for evaluates in (False, True):
        if evaluates:
            pair.model(batch(7, rank()))
        with zero.join(pair.model) if evaluates else contextlib.nullcontext():
            everyone = [None] * dist.get_world_size()
            dist.all_gather_object(everyone, (pair.model.norm.running_var.tolist(), pair.model.seen.tolist()))
        assert (everyone[0][0] == everyone[1][0]) == (broadcast is not False)
        assert everyone[1][1] == [2**40 + (broadcast is not True)] * 3


def test_a_weight_that_is_no_longer_whole_is_not_known_by_its_old_address():
    model = Net()
    zero.ZeroOptimizer(model, sgd(model.parameters())).destroy(keep_weights=False)
    assert not {id(parameter) for parameter in model.parameters()} & {
        id(resident) for resident in resident_parameters.values()
    }


@on_ranks(2, stages=[2, 3])
def test_an_edit_through_a_view_of_the_bits_changes_the_bits(settings):
    pair = Pair(**settings)
    bits = torch.full((3, 16), 0.25).view(torch.int32)
    pair.both(lambda model, _: model.last.weight.data.view(torch.int32).copy_(bits).add_(1 << 20))
    pair.train().check()


@on_ranks(2, stages=[3])
def test_rows_that_are_exchanged_through_the_data_of_a_state_dict_reach_the_model(settings):
    def exchange_rows(model, _):
        weight = model.state_dict()["layers.0.weight"]
        weight.data[[0, 1]] = weight.data[[1, 0]]

    pair = Pair(lambda: Net(width=48), **settings | {"max_live_parameters": None})
    pair.both(exchange_rows)
    pair.train().check()
