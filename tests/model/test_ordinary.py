"""Other people's code sees an ordinary model, or is told the cure."""

import copy
import ctypes
import gc
import io
import zipfile

import pytest
import safetensors.torch
import torch
import torch.distributed as dist
from torch import nn

import ignite_zero as zero
from ignite_zero._sharding import snapshots
from tests.support.checkpoints import save
from tests.support.marks import on_ranks
from tests.support.ranks import rank
from tests.support.truth import STAGES, TIGHT, Net, Pair, assert_same_weights, batch, seeded, sgd

PRECISION_AND_STAGE_3 = {"precision": STAGES[2] | {"precision": "bf16"}, "stage 3": TIGHT}
WAYS = {"stage 2": STAGES[2], **PRECISION_AND_STAGE_3}


# Edits through a state dict


@pytest.mark.parametrize("way", PRECISION_AND_STAGE_3)
@on_ranks(2)
def test_an_average_may_be_updated_through_its_state_dict(way):
    pair = Pair(make=sgd, **WAYS[way])
    average = copy.deepcopy(pair.model)
    expected = copy.deepcopy(pair.plain)
    kept = average.state_dict()
    for step in range(4):
        pair.train(1, start=step)
        for target in (kept if step < 2 else average.state_dict(), expected.state_dict()):
            for mean, value in zip(target.values(), pair.model.state_dict().values()):
                mean.lerp_(value, 0.5)
        torch.testing.assert_close(average(batch(0, 0)).float(), expected(batch(0, 0)), atol=0.05, rtol=0)
    assert_same_weights(average, expected, atol=0)


@on_ranks(2, stages=[3])
def test_an_edit_of_a_state_dict_comes_before_the_next_use_of_the_weight(settings):
    pair = Pair(**settings)
    for edit in (lambda value: value.mul_(2), lambda value: value.data.add_(1), lambda value: value.numpy().fill(3)):
        for model in (pair.plain, pair.model):
            edit(model.state_dict()["last.bias"])
            model.last.bias.data.add_(1)
        assert torch.equal(pair.model.last.bias, pair.plain.last.bias)
    pair.both(lambda model, _: model.state_dict()["first.weight"][2].zero_())
    pair.optimizer.destroy()
    assert_same_weights(pair.model, pair.plain, atol=0)


@on_ranks(2, stages=[3])
def test_an_edit_of_a_state_dict_that_is_out_of_date_raises_unless_it_is_loaded(settings):
    pair = Pair(**settings)
    state = pair.model.state_dict()
    pair.train(2)
    state["last.bias"].zero_()
    with pytest.raises(RuntimeError, match="'last.bias' was changed in place in a state_dict.. from before"):
        pair.model(batch(0, 0))
    state["first.bias"].zero_()
    pair.both(lambda model, _: model.load_state_dict(state))
    pair.train(1).check(state=False)


def through_an_earlier_array(entry):
    array = entry.numpy()
    return lambda: array.fill(array.sum())


UNVERSIONED_EDITS = {
    "data": lambda entry: lambda: entry.data.mul_(2),
    "data of a view": lambda entry: lambda: entry[1:].data.mul_(2),
    "numpy": lambda entry: lambda: entry.numpy().fill(entry.sum().item()),
    "an earlier array": through_an_earlier_array,
}


@pytest.mark.parametrize("way", UNVERSIONED_EDITS)
@on_ranks(2, stages=[3])
def test_an_edit_that_raises_no_version_reaches_a_model_that_has_run(settings, way):
    plain = seeded(Net)
    model = zero.shard(seeded(Net), **settings)
    edits = [UNVERSIONED_EDITS[way](side.state_dict()["last.bias"]) for side in (plain, model)]
    for _ in range(3):
        torch.testing.assert_close(model(batch(0, 0)), plain(batch(0, 0)))
        for edit in edits:
            edit()


@on_ranks(2, stages=[3])
def test_an_edit_through_the_data_of_an_out_of_date_state_dict_raises(settings):
    pair = Pair(**settings)
    state = pair.model.state_dict()
    pair.train(1)
    state["last.bias"].data.zero_()
    with pytest.raises(RuntimeError, match="'last.bias' was changed in place in a state_dict"):
        pair.model(batch(0, 0))


def test_a_state_dict_that_is_only_kept_costs_a_step_no_pass_over_its_values(monkeypatch):
    pair = Pair(**TIGHT)
    state = pair.model.state_dict()
    saved(state)
    pair.train(1)
    monkeypatch.setattr(snapshots, "checksum", lambda _: pytest.fail("the values were compared"))
    pair.train(1)


@pytest.mark.parametrize("consolidated", [False, True])
@on_ranks(2)
def test_large_entries_that_are_only_kept_cost_a_step_no_pass_over_their_values(consolidated):
    model = nn.Linear(512, 512)
    optimizer = zero.ZeroOptimizer(model, torch.optim.SGD(model.parameters(), 0.1), stage=3)
    if consolidated:
        optimizer.consolidate_state_dict()
    state = model.state_dict()
    expected = state["weight"].clone()
    with pytest.MonkeyPatch.context() as patch:
        for _ in range(2):
            model(torch.ones(512)).sum().backward()
            optimizer.step()
            patch.setattr(snapshots, "checksum", lambda _: pytest.fail("the values were compared"))
    assert torch.equal(state["weight"], expected)


def test_a_tensor_that_is_cast_like_a_kept_entry_stays_an_ordinary_one():
    pair = Pair(**TIGHT)
    entry = pair.model.state_dict()["last.bias"]
    total = torch.zeros(1)
    for _ in range(3):
        pair.train(1)
        total = total.to(entry) + 1
    assert total == 3


AVERAGES = {
    "lerp": lambda mean, value: mean.lerp_(value, 0.1),
    "add": lambda mean, value: mean.mul_(0.9).add_(value.data, alpha=0.1),
    "operators": lambda mean, value: mean.copy_(0.9 * mean + 0.1 * value.detach().to(mean.device)),
    "difference": lambda mean, value: mean.sub_(0.1 * (mean - value)),
    "foreach": lambda mean, value: torch._foreach_lerp_([mean], [value], 0.1),
}


@pytest.mark.parametrize("way", AVERAGES)
def test_a_moving_average_of_one_state_dict_is_refused(way):
    pair = Pair(**TIGHT)
    value = pair.model.state_dict()["last.bias"]
    mean = value.clone()
    pair.train(1)
    AVERAGES[way](mean, value)
    pair.train(1)
    with pytest.raises(RuntimeError, match="'last.bias' from one state_dict.. is added or scaled.*again after each"):
        AVERAGES[way](mean, value)


class KeepsTheBest:
    def __init__(self, weights):
        self.weights = weights

    def state_dict(self):
        return {"weights": self.weights}

    def load_state_dict(self, state):
        self.weights = state["weights"]


@on_ranks(2, stages=[3])
def test_a_kept_state_dict_may_be_compared_saved_and_loaded_after_any_step(settings, tmp_path):
    pair = Pair(**settings)
    best = pair.model.state_dict()
    expected = copy.deepcopy(pair.plain.state_dict())
    for _ in range(2):
        pair.train(1)
        assert (pair.model.last.bias - best["last.bias"]).norm() > 0
        assert b"ignite_zero" not in saved(best)
        torch.testing.assert_close(torch.load(io.BytesIO(saved(best))), expected)
        torch.testing.assert_close(safetensors.torch.load(safetensors.torch.save(best)), dict(expected))
        torch.testing.assert_close(2 * copy.deepcopy(best)["last.bias"], 2 * expected["last.bias"])
        pair.both(lambda model, _: model.load_state_dict(best))
    for share in (0.25, 0.5):
        pair.model.load_state_dict({name: share * value for name, value in best.items()})
    path = save(zero.Checkpoint({"best": KeepsTheBest(best)}, zero.ShardedSaver(tmp_path)), 0)
    loaded = KeepsTheBest(None)
    zero.Checkpoint.load_objects({"best": loaded}, path)
    torch.testing.assert_close(dict(loaded.weights), dict(expected))
    other = Net()
    other.load_state_dict(best, assign=True)
    assert type(other.last.bias) is nn.Parameter
    torch.testing.assert_close(other.state_dict(), expected)


@on_ranks(2, stages=[3])
def test_rank_0_may_edit_a_state_dict_inside_gathered(settings):
    pair = Pair(**settings)
    pair.plain.state_dict()["last.weight"].mul_(2)
    with zero.gathered(pair.model, write=True):
        if rank() == 0:
            pair.model.state_dict()["last.weight"].mul_(2)
    pair.train(1).check()


# Files


def with_statistics():
    model = Net()
    model.norm = nn.BatchNorm1d(16)
    return model


def saved(value):
    """Return the bytes that ``torch.save`` writes."""
    file = io.BytesIO()
    torch.save(value, file)
    return file.getvalue()


@pytest.mark.parametrize("way", WAYS)
@on_ranks(2)
def test_a_saved_model_is_an_ordinary_one(way):
    pair = Pair(with_statistics, **WAYS[way]).train(1)
    pair.plain.load_state_dict(pair.model.state_dict())
    pair.plain.zero_grad()
    for model in (pair.model, copy.deepcopy(pair.model)):
        data = saved(model)
        assert b"ignite_zero" not in data
        assert b"_zero" not in data
        assert len(data) < 1.1 * len(saved(pair.plain))
        loaded = torch.load(io.BytesIO(data), weights_only=False)
        assert torch.equal(loaded(batch(0, 0)), copy.deepcopy(pair.plain)(batch(0, 0)))
    pair.train(1)  # The model itself has kept its hooks.


@on_ranks(2)
def test_safetensors_and_dlpack_get_values_or_the_cure(tmp_path):
    pair = Pair(**TIGHT)
    path = tmp_path / str(rank())
    with zero.gathered(pair.model):
        safetensors.torch.save_model(pair.model, path)
        assert len(saved(pair.model.last.state_dict())) == len(saved(pair.plain.last.state_dict()))
    torch.testing.assert_close(safetensors.torch.load_file(path), dict(pair.plain.state_dict()))
    weight = pair.model.last.weight.detach()
    for use in (lambda: safetensors.torch.save({"weight": weight}), lambda: torch.from_dlpack(weight)):
        with pytest.raises(RuntimeError, match="'last.weight' is sharded and has no address.*gathered"):
            use()


def small():
    return nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 2))


@pytest.mark.parametrize(
    "convert",
    [torch.export.export, torch.jit.trace, lambda model, _: torch.jit.script(model)],
    ids=["export", "trace", "script"],
)
@pytest.mark.parametrize("way", PRECISION_AND_STAGE_3)
def test_scripting_and_exporting_name_the_cure(way, convert):
    model = small()
    inputs = (batch(0, 0),)
    with zero.ZeroOptimizer(model, sgd(model.parameters()), **WAYS[way]), pytest.raises(RuntimeError, match="unshard"):
        convert(model, inputs)
    assert torch.equal(torch.jit.script(model)(*inputs), model(*inputs))


def test_a_model_with_whole_weights_is_exported_as_an_ordinary_one():
    model = small()
    inputs = (batch(0, 0),)
    file = io.BytesIO()
    with zero.ZeroOptimizer(model, sgd(model.parameters())):
        torch.export.save(torch.export.export(model, inputs), file)
    archive = zipfile.ZipFile(file)
    assert not any(b"ignite_zero._" in archive.read(name) for name in archive.namelist())
    file.seek(0)
    assert torch.equal(torch.export.load(file).module()(*inputs), model(*inputs))


# Sending weights


@on_ranks(3)
def test_a_weight_can_be_sent_to_and_received_from_a_process_outside_the_group():
    trainers = dist.new_group([0, 1])
    link = dist.new_group([0, 2])
    plain = seeded(Net)
    if rank() == 2:
        received = torch.empty_like(plain.last.weight)
        dist.broadcast(received, 0, group=link)
        assert torch.equal(received, plain.last.weight)
        dist.recv(received.zero_(), 1)
        assert torch.equal(received, plain.last.weight)
        for trainer in (0, 1):
            dist.send(2 * received, trainer)
        return
    model = zero.shard(seeded(Net), process_group=trainers, **TIGHT, timeout=30)
    with zero.join(model):
        if rank() == 0:
            dist.broadcast(model.last.weight.data, 0, group=link)
    with zero.join(model):
        if rank() == 1:
            dist.send(model.last.weight.data, 2)
    dist.recv(model.last.weight.data, 2)
    assert torch.equal(model.last.weight, 2 * plain.last.weight)


# Addresses


def through_its_address(weight):
    memory = (ctypes.c_char * weight.nbytes).from_address(weight.data_ptr())
    return torch.frombuffer(memory, dtype=weight.dtype).view(weight.shape).clone()


class Kernel(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return x @ through_its_address(weight).t()

    @staticmethod
    def backward(ctx, gradient):
        x, weight = ctx.saved_tensors
        return gradient @ through_its_address(weight), gradient.t() @ x


class FusedHead(Net):
    def forward(self, x, head=True):
        hidden = self.layers[0](self.first(x))
        return Kernel.apply(hidden, self.last.weight[1:]) if head else hidden


@on_ranks(2, stages=[3])
def test_a_kernel_may_take_the_address_of_a_weight_outside_its_module(settings):
    def loss_outside(model, *key):
        return Kernel.apply(model(batch(*key), head=False), model.last.weight).square().mean()

    pair = Pair(FusedHead, **settings).train(3).train(3, loss_outside).check()
    assert zero.memory_stats(pair.model)["gathered_parameters"]["current"] == 0


@on_ranks(2, stages=[3])
def test_a_kernel_may_take_the_address_of_a_weight_under_precision(settings):
    Pair(FusedHead, sgd, **settings, precision="bf16").train(3).check(atol=0.01, state=False)


# gathered


@on_ranks(2, stages=[3])
def test_gathered_takes_parameters_and_lists(settings):
    pair = Pair(**settings)
    weight = pair.model.last.weight
    with zero.gathered(weight):
        assert torch.equal(through_its_address(weight), pair.plain.last.weight)
    with zero.gathered([pair.model.first, weight], write=True):
        edited_here = [pair.plain, pair.model] if rank() == 0 else [pair.plain]
        for model in edited_here:
            model.first.bias.data.zero_()
            model.last.weight.data.mul_(2)
    pair.train(1).check()


@pytest.mark.parametrize("wrong", ["data", "name"])
@on_ranks(2, stages=[3])
def test_gathered_refuses_what_is_no_module_or_parameter(settings, wrong):
    pair = Pair(**settings)
    target = pair.model.last.weight.data if wrong == "data" else "last"
    with pytest.raises(TypeError, match=r"gathered\(\)"), zero.gathered(target):
        pass


# The collector


def test_sharding_finds_views_among_frozen_objects_and_leaves_them_frozen():
    model = Net()
    view = model.last.weight.data[1]
    gc.freeze()
    try:
        frozen = gc.get_freeze_count()
        zero.shard(model, **TIGHT)
        assert frozen >= gc.get_freeze_count() > frozen / 2
    finally:
        gc.unfreeze()
    model.last.weight.data.zero_()
    assert not view.any()
