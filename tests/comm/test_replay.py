"""Passes that repeat are replayed without meetings, and ranks that depart from them still get the plain result."""

import contextlib
import functools
import gc
import random
import weakref
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

import ignite_zero as zero
from ignite_zero._comm.communicator import Communicator
from tests.support import simulated
from tests.support.marks import on_ranks
from tests.support.ranks import rank, world
from tests.support.transports import TRANSPORTS, using
from tests.support.truth import STAGES, TIGHT, Net, Pair, batch, net_loss, small_steps

DEPTH = 6


def meetings_in(pair, action):
    before = zero.memory_stats(pair.model)["meetings"]
    action()
    return zero.memory_stats(pair.model)["meetings"] - before


def evict(model):
    next(model.parameters())._zero.sharded.schedule.gatherer.release_cached()


@pytest.mark.parametrize("transport", ["shared", "sockets", "collectives"])
@pytest.mark.parametrize("depth", [3, 24])
@on_ranks(2)
def test_a_repeated_step_has_as_many_meetings_at_any_depth(settings, depth, transport):
    with using(transport) as choice:
        pair = Pair(functools.partial(Net, depth), max_grad_norm=1e9, **settings, **choice).train(2)
    expected = 5 if settings["stage"] == 3 else 3
    assert meetings_in(pair, functools.partial(pair.train, 1, start=2)) == expected
    pair.check(atol=1e-4)


class Failed(Exception):
    pass


class Wayward(Net):
    """Follows a program of layers to run, with evictions and an error among them."""

    def forward(self, x, program):
        x = self.first(x)
        for action in program:
            if action == "raise":
                raise Failed
            elif action != "evict":
                x = x + torch.tanh(self.layers[action](x))
            elif hasattr(self.last.weight, "_zero"):
                evict(self)
        return self.last(self.norm(x))


def programs(draw):
    """What each rank runs in a step. Most steps are the usual one, so that there is a plan to depart from."""
    usual = list(range(DEPTH))
    if draw.random() < 0.55:
        return [usual] * world()

    def depart():
        place = draw.randrange(DEPTH)
        inserted = draw.choice([[], [place] * 2, [place, draw.randrange(DEPTH)], ["evict", place], ["raise"]])
        return usual[:place] + inserted + usual[place + 1 :]

    return [depart()] * world() if draw.random() < 0.3 else [draw.choice([usual, depart()]) for _ in range(world())]


def diverge_at_random(device, seeds):
    launch = Communicator._launch
    log = []

    def logged(self, collective, target, source, group, label):
        log.append((collective.__name__, label, source.dtype, source.numel()))
        return launch(self, collective, target, source, group, label)

    for seed in seeds:
        draw = random.Random(seed)
        replayed = 0
        settings = draw.choice([STAGES[2], TIGHT, TIGHT, TIGHT | {"max_live_parameters": draw.choice([None, "auto"])}])
        with using("collectives" if device == "sim" else draw.choice(TRANSPORTS)) as choice:
            pair = Pair(functools.partial(Wayward, DEPTH), small_steps, device=device, **settings, **choice)

        def take_step(step, chosen, pair=pair):
            plain_runs = [(pair.plain, of_rank) for of_rank in range(world())]
            for model, of_rank in [*plain_runs, (pair.model, rank())]:
                inputs = batch(step, of_rank).to(device if model is pair.model else "cpu")
                with contextlib.suppress(Failed):
                    loss = (model(inputs, chosen[of_rank]) - 1).square().mean()
                    (loss if model is pair.model else loss / world()).backward()
            pair.step()
            expected, found = pair.both(lambda model, _: [parameter.grad is None for parameter in model.parameters()])
            assert found == expected
            pair.zero_grad()

        with mock.patch.object(Communicator, "_launch", logged):
            for step in range(24):
                chosen = programs(draw) if step > 2 else [range(DEPTH)] * world()
                replayed += meetings_in(pair, functools.partial(take_step, step, chosen)) <= 5
        logs = [None] * world()
        dist.all_gather_object(logs, log)
        assert all(other == log for other in logs), f"seed {seed}"
        assert replayed >= 2, f"seed {seed}"
        pair.check(atol=1e-4).optimizer.destroy()
    assert device != "sim" or (log and simulated.races() == [])


@on_ranks(2, 3)
def test_ranks_that_skip_repeat_evict_and_raise_at_random_get_the_plain_result():
    diverge_at_random("cpu", range(10 * world(), 10 * world() + 8))


@on_ranks(2, devices=["sim"])
def test_all_ranks_launch_the_same_collectives_on_a_device():
    diverge_at_random("sim", range(5))


@on_ranks(2, stages=[3])
def test_a_rank_that_leaves_the_plan_is_served_before_a_collective_of_the_users(settings):
    pair = Pair(timeout=20, **settings)
    steps = []

    def synchronize(*_):
        dist.all_reduce(torch.ones(1))

    def sometimes_evict(*_):
        if len(steps) == 4 and rank() == 1:
            evict(pair.model)

    def loss(model, step, of_rank):
        return model(batch(step, of_rank), order=[0, 1, 0, 2, 3]).square().mean()

    pair.model.layers[1].register_forward_hook(sometimes_evict)
    pair.model.layers[2].register_forward_hook(synchronize)
    for step in range(8):
        steps.append(meetings_in(pair, functools.partial(pair.train, 1, loss, start=step)))
    assert steps[3] == steps[7] == 6 < steps[4]
    pair.check()


@on_ranks(2, stages=[3])
def test_an_edit_on_one_rank_is_noticed_in_a_replay(settings):
    pair = Pair(**settings).train(3)
    model = pair.model
    weights = pair.model.state_dict()

    def edit(*_):
        if rank() == 1:
            model.layers[3].weight.data.mul_(2)

    edit()
    with pytest.raises(RuntimeError, match="'layers.3.weight'.* edited on some ranks only"):
        net_loss(model, 0, rank())
    model.load_state_dict(weights)
    assert meetings_in(pair.train(3), functools.partial(pair.train, 1)) == 5
    weights = model.state_dict()
    hook = model.layers[0].register_forward_hook(edit)  # after the pass's first meeting
    with pytest.raises(RuntimeError, match="'layers.3.weight'.* edited on some ranks only"):
        net_loss(model, 0, rank())
    hook.remove()
    model.load_state_dict(weights)
    pair.train(2).check()


def fail_in_backward(model):
    def fail(gradient):
        raise Failed

    def hook_the_output(module, args, output):
        output.register_hook(fail)

    with model.layers[1].register_forward_hook(hook_the_output), pytest.raises(Failed):
        net_loss(model, 0, rank()).backward()


@on_ranks(2, stages=[2, 3])
def test_training_goes_on_after_a_backward_that_fails_in_a_replay(settings):
    def shallow(model, step, of_rank):
        return model(batch(step, of_rank), order=[3]).square().mean()

    pair = Pair(**settings).train(3)
    fail_in_backward(pair.model)
    pair.train(1, shallow).check()
    pair.train(4)
    fail_in_backward(pair.model)  # The new plan copes with a failure too.
    pair.train(1).check()


@on_ranks(2, stages=[2, 3])
def test_another_model_trains_after_a_failure_in_a_replay_has_ended_the_first(settings):
    pair = Pair(**settings).train(4)
    fail_in_backward(pair.model)
    pair.optimizer.__exit__(Failed)
    Pair(**settings).train(3).check()


@on_ranks(2, stages=[2, 3])
def test_a_model_that_is_dropped_after_a_failure_in_a_replay_leaves_nothing_behind(settings):
    pair = Pair(**settings).train(3).check()
    fail_in_backward(pair.model)
    pool = weakref.ref(pair.optimizer._core.sharded_models[0].pool)
    del pair
    Pair(lambda: nn.Linear(8, 3), **settings).train().check()
    gc.collect()
    assert pool() is None
