"""A rank serves the others before a collective of the user's, so that the habits of DDP's users work."""

import contextlib
import functools
import logging
import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional_collectives
from ignite import distributed as idist
from torch import nn
from torch.distributed.nn.functional import all_reduce

import ignite_zero as zero
from ignite_zero._comm import waits
from tests.support.marks import on_ranks
from tests.support.ranks import rank, world
from tests.support.truth import STAGES, TIGHT, Net, Pair, assert_same_weights, batch, net_loss, seeded, sgd

COLLECTIVES = {
    "barrier": dist.barrier,
    "all_reduce": lambda: dist.all_reduce(torch.ones(1)),
    "asynchronous": lambda: dist.all_reduce(torch.ones(1), async_op=True).wait(),
    "broadcast": lambda: dist.broadcast(torch.ones(1), 0),
    "objects": lambda: dist.all_gather_object([None] * world(), rank()),
    "functional": lambda: functional_collectives.all_reduce(torch.ones(1), "sum", dist.group.WORLD).sum(),
    "ignite": lambda: idist.all_gather(rank()),
    "monitored": dist.monitored_barrier,
}


def use_alone(pair):
    assert_same_weights(pair.model, pair.plain)
    with torch.no_grad():
        torch.testing.assert_close(pair.model(batch(9, 0)), pair.plain(batch(9, 0)))


@pytest.mark.parametrize("name", COLLECTIVES)
@on_ranks(2)
def test_rank_0_saves_and_evaluates_alone_before_a_collective(name):
    pair = Pair(timeout=30, **TIGHT).train(3)
    if rank() == 0:
        use_alone(pair)
    COLLECTIVES[name]()
    pair.train(1, start=3).check()


@pytest.mark.parametrize("groups", [([0, 1, 2], [0, 1, 2]), ([0, 1, 2], [0, 1]), ([0, 1], [0, 1, 2])], ids=str)
@on_ranks(3)
def test_a_rank_works_alone_with_models_on_two_process_groups(groups):
    models = []
    for members in groups:
        process_group = dist.new_group(members)
        if rank() in members:
            models.append(zero.shard(seeded(Net), process_group=process_group, timeout=10, **TIGHT))
    if rank() == 1:
        for model in [*models, *models]:
            with torch.no_grad():
                torch.testing.assert_close(model(batch(9, 0)), seeded(Net)(batch(9, 0)))
    dist.barrier()
    for model in models:
        zero.unshard(model)
    dist.barrier()  # here the ranks stop serving the two groups


@pytest.mark.parametrize("kind", ["subgroup", "rank 0 sends", "rank 0 receives"])
@on_ranks(3)
def test_rank_0_works_alone_before_a_call_that_only_two_ranks_make(kind):
    pair = Pair(timeout=30, **TIGHT).train(1)
    first_two = dist.new_group([0, 1])
    if rank() == 0:
        use_alone(pair)
    if rank() < 2 and kind == "subgroup":
        dist.barrier(first_two)
    elif rank() < 2:
        is_sender = rank() == {"rank 0 sends": 0, "rank 0 receives": 1}[kind]
        call = dist.send if is_sender else dist.recv
        call(torch.ones(1), 1 - rank())
    pair.train(1, start=1).check()


@on_ranks(3, deadline=60)
def test_a_collective_of_some_ranks_does_not_wait_for_the_others(tmp_path):
    pair = Pair(timeout=30, **TIGHT).train(1)
    first_two = dist.new_group([0, 1])
    if rank() < 2:
        dist.barrier(first_two)
        (tmp_path / "done").touch()
    while not (tmp_path / "done").exists():
        time.sleep(0.01)
    pair.train(1, start=1).check()


@on_ranks(2)
def test_ranks_may_start_an_asynchronous_collective_at_different_places():
    pair = Pair(timeout=30, **TIGHT)
    pair.backward(0)
    total = torch.ones(1)
    work = dist.all_reduce(total, async_op=True) if rank() == 0 else None
    pair.step()
    (work or dist.all_reduce(total, async_op=True)).wait()
    assert total == world()
    pair.check()


@on_ranks(2, deadline=60)
def test_a_step_on_one_rank_beside_a_barrier_is_refused_at_once():
    pair = Pair(timeout=600, **TIGHT)
    with pytest.raises(RuntimeError, match=r"out of step: rank 0 at optimizer.step\(\); rank 1 at your barrier\(\)"):
        if rank() == 0:
            pair.optimizer.step()
        else:
            dist.barrier()
    pair.train().check()


class Centred(nn.Module):
    """Subtracts the mean over all ranks, with a collective in forward and one in backward, as SyncBatchNorm has."""

    def forward(self, features):
        return features - all_reduce(features.mean(0)) / world()


class Tasks(nn.Module):
    def __init__(self, depth=3):
        super().__init__()
        self.trunk = nn.ModuleList(nn.Sequential(nn.Linear(8, 8), Centred(), nn.Tanh()) for _ in range(depth))
        self.rare = nn.Linear(8, 8)
        self.heads = nn.ModuleList(nn.Linear(8, 40) for _ in range(2))

    def forward(self, features, head=0, with_rare=False):
        for index, layer in enumerate(self.trunk):
            features = layer(self.rare(features) if with_rare and index == 1 else features)
        return self.heads[head](features).square().mean()


def choices_in(step):
    """Three equal steps make a plan. Then the ranks differ in one way, agree again, and differ in another."""
    return {"head": rank() if step == 3 else 0, "with_rare": step == 8 and rank() == 1}


@on_ranks(2)
def test_ranks_run_different_layers_beside_synchronised_statistics(settings):
    truth = seeded(Tasks)
    model = seeded(Tasks)
    runs = [
        (nn.parallel.DistributedDataParallel(truth, find_unused_parameters=True), sgd(truth.parameters())),
        (model, zero.ZeroOptimizer(model, sgd(model.parameters()), timeout=30, **settings | {"chunk_size": 80})),
    ]
    for forward, optimizer in runs:
        for step in range(10):
            optimizer.zero_grad()
            forward(batch(step, rank()), **choices_in(step)).backward()
            optimizer.step()
    assert_same_weights(model, truth)


def meetings_of_a_step(build, loss, stage):
    model = seeded(build)
    optimizer = zero.ZeroOptimizer(model, sgd(model.parameters()), **STAGES[stage])
    counts = []
    for step in range(4):
        optimizer.zero_grad()
        loss(model, step, rank()).backward()
        optimizer.step()
        counts.append(zero.memory_stats(model)["meetings"])
    optimizer.destroy(keep_weights=False)
    return counts[-1] - counts[-2]


def logged_loss(model, step, of_rank):
    loss = net_loss(model, step, of_rank)
    dist.all_reduce(loss.detach().clone())
    return loss


@pytest.mark.parametrize("stage", [2, 3])
def test_an_all_reduce_of_the_loss_adds_one_meeting(ranks, stage):
    without, logged = (ranks(2).run(meetings_of_a_step, Net, loss, stage)[0] for loss in (net_loss, logged_loss))
    assert logged == without + 1


def tasks_loss(model, step, of_rank):
    return model(batch(step, of_rank))


def test_synchronised_layers_add_no_meetings_while_weights_are_whole(ranks):
    builds = (functools.partial(Tasks, depth) for depth in (2, 20))
    few, many = (ranks(2).run(meetings_of_a_step, build, tasks_loss, 2)[0] for build in builds)
    assert few == many <= 4


@on_ranks(2)
def test_a_rank_whose_loss_is_a_constant_clips_with_the_others(settings):
    def loss(model, step, of_rank):
        is_idle = (step, of_rank) in ((0, 1), (3, 0))
        return torch.zeros((), requires_grad=True) if is_idle else net_loss(model, step, of_rank)

    pair = Pair(make=sgd, timeout=30, **settings)
    for step in range(5):
        pair.both(lambda model, _: model.zero_grad())
        for of_rank in range(world()):
            (loss(pair.plain, step, of_rank) / world()).backward()
        loss(pair.model, step, rank()).backward()
        torch.testing.assert_close(*pair.both(lambda model, _: nn.utils.clip_grad_norm_(model.parameters(), 0.05)))
        pair.step()
    pair.check()


@on_ranks(2)
def test_a_rank_that_has_dropped_the_model_still_serves_it():
    def train_one_fold():
        pair = Pair(timeout=30, **TIGHT).train(1)
        if rank() == 0:
            time.sleep(0.2)  # the other rank has returned by then
            use_alone(pair)

    for _ in range(2):
        train_one_fold()
    dist.barrier()


@on_ranks(2, fresh=True)  # new ones, which have no other model
def test_the_hooks_go_with_the_last_model():
    pair = Pair(**TIGHT).train(1)
    shutdown = vars(dist.ProcessGroup)["shutdown"]
    pair.optimizer.destroy()
    dist.barrier()
    assert vars(dist.ProcessGroup)["shutdown"] is not shutdown
    assert not torch._C._dispatch_has_kernel_for_dispatch_key("c10d::barrier", "BackendSelect")


@contextlib.contextmanager
def logged_warnings():
    with mock.patch.object(logging.getLogger("ignite_zero"), "warning") as warning:
        lines = []
        warning.side_effect = lambda message, *values: lines.append(message % values)
        yield lines


def wait_twice_for_rank_2():
    pair = Pair(**TIGHT)
    with logged_warnings() as lines, mock.patch.object(waits, "_LONG_SECONDS", 1.5):
        for _ in range(2):
            if rank() == 2:
                time.sleep(3)
            dist.barrier()
    pair.train(1).check()
    return lines


def test_a_long_wait_logs_once_who_is_missing(ranks):
    first, second, late = ranks(3).run(wait_twice_for_rank_2)
    assert len(first) == len(second) == 1
    assert not late
    assert "at your barrier(), for rank 2. Look in that log" in first[0]


def counts_of_generating(limit, loop):
    def build():
        return nn.Sequential(nn.Embedding(20, 8), Net(depth=8))

    def generate(model, count):
        return sample(model, count)

    def sample(model, count):
        tokens = torch.tensor([rank()])
        for _ in range(count):
            tokens = torch.cat([tokens, model(tokens)[-1:].argmax(1)])
        return tokens

    def loss(model, step, of_rank):
        return model(torch.tensor([step, of_rank])).square().mean()

    pair = Pair(build, **TIGHT | {"max_live_parameters": limit}).train(1, loss)
    before = zero.memory_stats(pair.model)
    with torch.no_grad():
        run = {"generate": generate, "sample": sample}[loop]
        assert torch.equal(*pair.both(lambda model, _: run(model, 30 + 10 * rank())))
    dist.barrier()
    after = zero.memory_stats(pair.model)
    pair.train(1, loss, start=1).check()
    assert zero.memory_stats(pair.model)["gathered_parameters"]["current"] == 0
    once = before["device"]["weights"]["current"] * (world() - 1)
    gathers = (after["moved"]["gathered"] - before["moved"]["gathered"]) / once
    return gathers, after["meetings"] - before["meetings"], after["gathered_parameters"]["peak"]


@pytest.mark.parametrize(("loop", "most_gathers"), [("generate", 1), ("sample", 3)])
def test_generating_keeps_the_weights_and_seldom_meets(ranks, loop, most_gathers):
    gathers, meetings, _ = ranks(2).run(counts_of_generating, None, loop)[0]
    assert gathers <= most_gathers
    assert meetings < 40


def test_generating_keeps_to_a_cap_that_was_set(ranks):
    assert all(peak <= 900 for _, _, peak in ranks(2).run(counts_of_generating, 900, "generate"))
