"""Several models under one optimizer, and one optimizer after another."""

import copy
import functools

import pytest
import torch
import torch.distributed as dist
from ignite.engine import Engine
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import ignite_zero as zero
from tests.support.logs import ignoring
from tests.support.marks import on_ranks
from tests.support.optimizers import state_bytes
from tests.support.ranks import rank
from tests.support.truth import STAGES, TIGHT, Net, Pair, adamw, assert_same_weights, batch, seeded, sgd, small_net


def two_networks():
    return [small_net(), nn.Sequential(nn.Linear(3, 16), nn.BatchNorm1d(16), nn.Linear(16, 2))]


def all_parameters(networks):
    return [parameter for network in networks for parameter in network.parameters()]


def train(forward, optimizer, steps):
    for step in steps:
        optimizer.zero_grad()
        forward(batch(step, rank())).float().square().mean().backward()
        optimizer.step()


@on_ranks(2)
def test_a_list_of_models_trains_and_evaluates_as_under_ddp(settings):
    truth = DistributedDataParallel(nn.Sequential(*seeded(two_networks)))
    plain_optimizer = adamw(truth.parameters())
    plain_optimizer.register_step_pre_hook(lambda *_: nn.utils.clip_grad_norm_(truth.parameters(), 0.1) and None)
    train(truth, plain_optimizer, range(3))
    networks = seeded(two_networks, rank())
    optimizer = zero.ZeroOptimizer(networks, adamw(all_parameters(networks)), max_grad_norm=0.1, **settings)
    train(nn.Sequential(*networks), optimizer, range(3))
    with torch.no_grad():
        torch.testing.assert_close(nn.Sequential(*networks).eval()(batch(9, 0)), truth.eval()(batch(9, 0)))
    optimizer.destroy()
    for network, plain in zip(networks, truth.module):
        assert_same_weights(network, plain)
        assert all(type(parameter) is nn.Parameter for parameter in network.parameters())


@on_ranks(2)
def test_a_list_of_models_is_saved_and_resumed(tmp_path):
    def start(seed):
        networks = seeded(two_networks, seed)
        optimizer = zero.ZeroOptimizer(networks, adamw(all_parameters(networks)), precision="bf16", **TIGHT)
        return nn.Sequential(*networks), {"first": networks[0], "second": networks[1], "optimizer": optimizer}

    unbroken, to_save = start(0)
    train(unbroken, to_save["optimizer"], range(2))
    checkpoint = zero.Checkpoint(to_save, zero.ShardedSaver(tmp_path))
    checkpoint(Engine(lambda *_: None))
    resumed, to_load = start(1)
    zero.Checkpoint.load_objects(to_load, checkpoint.last_checkpoint)
    train(unbroken, to_save["optimizer"], range(2, 4))
    train(resumed, to_load["optimizer"], range(2, 4))
    assert_same_weights(resumed, unbroken, atol=0)


@on_ranks(2, stages=[3])
def test_each_model_in_a_list_keeps_the_buffers_that_ddp_ignores(settings):
    networks = two_networks()
    networks[1]._ddp_params_and_buffers_to_ignore = ["1.running_mean"]
    networks[1][1].running_mean.fill_(rank())
    zero.ZeroOptimizer(networks, sgd(all_parameters(networks)), **settings).step()
    assert networks[1][1].running_mean[0] == rank()


def test_a_network_that_was_left_out_of_the_list_is_refused():
    networks = two_networks()
    with pytest.raises(ValueError, match=r"running statistics.*ZeroOptimizer\(\[model, other\]"):
        zero.ZeroOptimizer(networks[0], sgd(all_parameters(networks)))


@pytest.mark.parametrize(("models", "error"), [([], ValueError), ([nn.Identity(), "head"], TypeError)])
def test_a_list_that_is_not_of_models_is_refused(models, error):
    with pytest.raises(error, match="list"):
        zero.ZeroOptimizer(models, sgd(small_net().parameters()))


@on_ranks(2, stages=[2, 3])
def test_a_new_optimizer_replaces_the_old_one(settings):
    pair = Pair(small_net, adamw, **STAGES[2]).train(2)
    first = pair.optimizer
    pair.new_optimizers(sgd, **settings)
    assert state_bytes(pair.model) == 0
    pair.step()  # on the gradients that the first phase has left
    pair.train(2, start=2).check()
    for use in (first.step, first.state_dict):
        with pytest.raises(RuntimeError, match="replaced by a newer one"):
            use()
    del first, use
    pair.train(1, start=4).check()


def test_an_optimizer_over_other_parameters_is_not_replaced():
    model = small_net()
    beside = zero.ZeroOptimizer(model, sgd(model.first.parameters()))
    replaced = zero.ZeroOptimizer(model, sgd(model.last.parameters()))
    new = zero.ZeroOptimizer(model, adamw(model.last.parameters()))
    before = copy.deepcopy(model.state_dict())
    train(model, beside, [0])
    new.step()
    assert not any(torch.equal(model.state_dict()[name], before[name]) for name in ("first.weight", "last.weight"))
    with pytest.raises(RuntimeError, match="replaced"):
        replaced.step()


def test_a_new_optimizer_that_is_refused_leaves_the_old_one_in_use():
    pair = Pair(small_net, **TIGHT).train(1)
    with pytest.raises(ValueError, match="max_live_parameters"):
        zero.ZeroOptimizer(pair.model, sgd(pair.model.parameters()), max_live_parameters=10)
    pair.train(1, start=1).check()


def test_a_new_optimizer_fits_a_budget_that_has_room_for_one():
    build = functools.partial(Net, 16, 128)
    weights = 4 * sum(parameter.numel() for parameter in build().parameters())
    pair = Pair(build, stage=2, chunk_size=17_000, device_memory=5 * weights).train(1)
    pair.new_optimizers()
    pair.train(1, start=1).check()


@on_ranks(2, stages=[3])
def test_wrapping_again_keeps_the_state(settings):
    pair = Pair(small_net, **settings).train(1)
    pair.optimizer = zero.ZeroOptimizer(pair.model, pair.optimizer, **settings)
    pair.train(1, start=1)
    pair.optimizer = zero.ZeroOptimizer(pair.model, pair.inner, **settings)
    pair.train(1, start=2).check()
    with pytest.raises(ValueError, match="AdamW is already wrapped in a ZeroOptimizer with stage=3"):
        zero.ZeroOptimizer(pair.model, pair.optimizer, stage=2)


@on_ranks(2, stages=[2])
def test_clipping_in_a_process_group_covers_that_group_and_says_so(settings):
    group = [dist.new_group([member]) for member in range(2)][rank()]
    plain = seeded(small_net, rank())
    model = copy.deepcopy(plain)
    with pytest.warns(UserWarning, match=rf"max_grad_norm.*process_group, of ranks \[{rank()}\]"):
        optimizer = zero.ZeroOptimizer(model, sgd(model.parameters()), process_group=group, max_grad_norm=0.1)
    train(model, optimizer, [0])
    plain(batch(0, rank())).square().mean().backward()
    assert optimizer.grad_norm == pytest.approx(nn.utils.clip_grad_norm_(plain.parameters(), 0.1).item())


def monai_trainer(model, optimizer, **options):
    engines = pytest.importorskip("monai.engines")
    data = [{"image": batch(step, 0), "label": torch.ones(5, 3)} for step in range(3)]

    def loss(output, label):
        return nn.functional.mse_loss(output.float(), label)

    return engines.SupervisedTrainer("cpu", 1, data, model, optimizer, loss, epoch_length=3, **options)


def test_fp16_under_a_trainer_that_calls_backward_names_cures():
    model = small_net()
    trainer = monai_trainer(model, zero.ZeroOptimizer(model, sgd(model.parameters()), precision="fp16"))
    with pytest.raises(RuntimeError, match="precision='bf16'.*amp=True"):
        trainer.run()


@pytest.mark.parametrize("cure", ["bf16", "amp"])
def test_the_cures_for_fp16_work_under_monai(cure):
    plain = seeded(small_net)
    model = seeded(small_net)
    monai_trainer(plain, sgd(plain.parameters())).run()
    optimizer = zero.ZeroOptimizer(
        model, sgd(model.parameters()), precision="bf16" if cure == "bf16" else None, **TIGHT
    )
    with ignoring():  # MONAI's autocast and scaler are for CUDA
        trainer = monai_trainer(model, optimizer, amp=cure == "amp")
        if cure == "amp":
            trainer.scaler = torch.amp.GradScaler("cpu")
        trainer.run()
    assert_same_weights(model, plain, atol=0.02 if cure == "bf16" else 2e-5)
