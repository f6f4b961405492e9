"""Parity, divergence and checkpoints: on CPU ranks, the simulated device, and with ``-m gpu`` all of a host's GPUs.

Nothing here may depend on the number of ranks. The first two places run a few of the cases, and GPUs run all.
"""

import contextlib
import functools
import itertools
import random

import pytest
import torch
from ignite.engine import Engine, Events
from torch import nn

import ignite_zero as zero
from tests.support import simulated
from tests.support.checkpoints import SAVERS, save, saver
from tests.support.ranks import rank, world
from tests.support.truth import (
    STAGES,
    Net,
    Pair,
    adamw,
    assert_same_weights,
    backward_by_hand,
    batch,
    net_loss,
    seeded,
    sgd,
    small_steps,
)

DEPTH = 6
MAX_NORM = 4.0
CASES = {f"stage-{stage}": settings for stage, settings in STAGES.items()} | {
    "stage-3-uncapped": STAGES[3] | {"max_live_parameters": None},
    "stage-2-cpu": STAGES[2] | {"offload_optimizer": "cpu"},
    "stage-3-cpu": STAGES[3] | {"offload_optimizer": "cpu", "offload_params": "cpu"},
    "stage-3-disk": STAGES[3] | {"offload_optimizer": "disk", "offload_params": "disk"},
    "stage-3-auto": STAGES[3] | {"offload_optimizer": "auto", "offload_params": "auto"},
    "stage-3-replicated": STAGES[3] | {"shard_size": "half"},
}


def everywhere(cpu, sim, **choices):
    """Parametrize a test: every combination of ``choices`` on GPUs, and those that are listed elsewhere."""
    rows = []
    for place, listed in {"cpu": cpu, "sim": sim}.items():
        for values in listed:
            rows.append((place, *values) if len(choices) > 1 else (place, values))
    on_gpus = itertools.product(("nccl", "gloo-cuda"), *choices.values())
    rows += [pytest.param(*values, marks=pytest.mark.gpu) for values in on_gpus]
    return pytest.mark.parametrize(("run", *choices), rows, indirect=["run"])


@pytest.fixture
def run(request, ranks):
    """``run(function, *args)`` calls ``function(device, *args)`` on every rank."""
    if request.param == "cpu":
        pool = ranks(2)
        device = "cpu"
    elif request.param == "sim":
        pool = ranks(2, simulated.BACKEND, simulated.install)
        device = "sim"
    elif request.param == "nccl":
        pool = ranks(torch.cuda.device_count(), "nccl")
        device = "cuda"
    elif torch.cuda.device_count() == 1:  # a lone rank makes no transfers, and NCCL refuses two on one GPU
        pool = ranks(2)
        device = "cuda"
    else:
        pytest.skip("this host has enough GPUs for transfers over NCCL")
    return functools.partial(pool.run, on_device, device)


def on_device(device, function, *args):
    with simulated.without_races() if device == "sim" else contextlib.nullcontext():
        function(device, *args)


def settings_of(case, device, folder):
    settings = CASES[case] | {"device": device, "offload_dir": folder}
    if "shard_size" in settings:
        settings["shard_size"] = 1 if world() % 2 else world() // 2
    return settings


def parity(device, case, precision, folder):
    """Two micro-batches and clipping. Under bf16 the optimizer is SGD, since Adam would hide a wrong scale."""
    settings = settings_of(case, device, folder)
    pair = Pair(make=sgd if precision else adamw, precision=precision, max_grad_norm=MAX_NORM, **settings)
    # On a GPU, where a weight lies can decide the kernel, and so the last bit of a bf16 activation.
    atol = 1e-3 if precision and device == "cuda" else 2e-5
    norms = []
    for step in range(6):
        for key in (2 * step, 2 * step + 1):
            backward_by_hand(pair.plain, torch.bfloat16 if precision else torch.float32, key, device=device)
            pair.optimizer.backward(net_loss(pair.model, key, rank()))
        norms.append(nn.utils.clip_grad_norm_(pair.plain.parameters(), MAX_NORM))
        pair.step()
        pair.zero_grad()
        if precision:  # the last bit of a master may tip a bf16 weight, so each step starts from equal ones
            assert_same_weights(pair.model, pair.plain, atol)
            pair.plain.load_state_dict(pair.model.state_dict())
    assert min(norms) < MAX_NORM < max(norms), "some steps should be clipped, and some not"
    pair.check(atol).optimizer.destroy()


@everywhere(
    case=CASES,
    precision=[None, "bf16"],
    cpu=[("stage-1", None), ("stage-2", "bf16"), ("stage-3-disk", "bf16")],
    sim=[("stage-2-cpu", None), ("stage-3", "bf16"), ("stage-3-replicated", "bf16")],
)
def test_training_gives_the_plain_result(run, tmp_path, case, precision):
    run(parity, case, precision, tmp_path)


def orders(seed):
    """For each step, the layers that each rank runs. Runs of equal steps alternate with steps that depart from them."""
    draw = random.Random(seed)

    def order():
        return draw.choices(range(DEPTH), k=draw.randint(0, DEPTH))

    for usual in ([list(range(DEPTH))] * world(), [order() for _ in range(world())]):
        for departure in ("one skips", "one draws", "all draw"):
            yield from [usual] * draw.randint(3, 4)
            one = draw.randrange(world())
            changed = list(usual)
            if departure == "all draw":
                changed = [order() for _ in usual]
            else:
                changed[one] = usual[one][1::2] if departure == "one skips" else order()
            yield changed
    for _ in range(3):
        yield [order() for _ in range(world())]


def divergence(device, case, folder):
    steps = list(orders(seed=case))

    def loss(model, step, of_rank):
        inputs = batch(step, of_rank).to(next(model.parameters()).device)
        return (model(inputs, steps[step][of_rank]) - 1).square().mean()

    pair = Pair(functools.partial(Net, DEPTH), small_steps, **settings_of(case, device, folder))
    pair.train(len(steps), loss).check(atol=1e-4).optimizer.destroy()


@everywhere(case=CASES, cpu=["stage-2", "stage-3"], sim=["stage-3-uncapped"])
def test_ranks_may_run_different_layers(run, tmp_path, case):
    run(divergence, case, tmp_path)


def with_dropout():
    return nn.Sequential(nn.Dropout(0.2), Net())


def resume(device, case, kind, folder):
    def train(seed):
        """The first call saves in the middle of an epoch and goes on. The second resumes from there."""
        model = seeded(with_dropout, seed)
        ran = []
        settings = settings_of(case, device, folder)
        optimizer = zero.ZeroOptimizer(model, adamw(model.parameters()), precision="bf16", **settings)
        torch.manual_seed(100 * seed + rank())
        trainer = Engine(lambda engine, _: net_loss(model, engine.state.iteration, rank()))
        zero.ZeroUpdate(optimizer).attach(trainer)
        trainer.add_event_handler(Events.ITERATION_STARTED, lambda: ran.append(trainer.state.iteration))
        to_save = {"model": model, "optimizer": optimizer, "trainer": trainer}
        checkpoint = zero.Checkpoint(to_save, saver(kind, folder / "saved"))
        trainer.add_event_handler(Events.ITERATION_COMPLETED(once=4), checkpoint)
        checkpoint.resume()
        trainer.run(range(3), max_epochs=3)
        state = state_of(model, optimizer)
        optimizer.destroy()
        return ran, state

    (_, expected) = train(seed=0)
    (ran, found) = train(seed=1)
    assert ran == [5, 6, 7, 8, 9]
    torch.testing.assert_close(found, expected, atol=0, rtol=0)


def state_of(model, optimizer):
    return dict(model.state_dict()), optimizer.state_dict()["state"]


@everywhere(
    case=["stage-2", "stage-3", "stage-3-cpu"],
    kind=[*SAVERS, "async"],
    cpu=[("stage-3", "sharded")],
    sim=[("stage-3-cpu", "async")],
)
def test_a_resumed_run_is_the_uninterrupted_one(run, tmp_path, case, kind):
    run(resume, case, kind, tmp_path)


def load_elsewhere(device, kind, folder):
    pair = Pair(**settings_of("stage-3", device, folder)).train(2)
    checkpoint = zero.Checkpoint({"model": pair.model, "optimizer": pair.optimizer}, saver(kind, folder / "saved"))
    path = save(checkpoint, 2)
    pair.train(1, start=2).optimizer.destroy()
    for case in ("stage-1", "stage-3-replicated"):
        other = Pair(**settings_of(case, device, folder))
        for model, optimizer in other.both(lambda *objects: objects):
            zero.Checkpoint.load_objects({"model": model, "optimizer": optimizer}, path)
        other.train(1, start=2).check().optimizer.destroy()
        assert_same_weights(other.model, pair.plain)


@everywhere(kind=SAVERS, cpu=["disk"], sim=["sharded"])
def test_a_checkpoint_loads_under_other_settings_and_in_plain_pytorch(run, tmp_path, kind):
    run(load_elsewhere, kind, tmp_path)
