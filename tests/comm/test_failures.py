"""What cannot work ends in an error that names the cause, on every rank that is left."""

import copy
import functools
import os
import signal
import time
from unittest import mock

import ignite.distributed as idist
import pytest
import torch
import torch.distributed as dist
from torch import nn

import ignite_zero as zero
from ignite_zero._comm.group import RankGroup
from ignite_zero._cpu import segment
from ignite_zero._model import unwrap
from tests.support.marks import on_ranks
from tests.support.ranks import Ranks, rank, world
from tests.support.transports import TRANSPORTS, using
from tests.support.truth import TIGHT, Net, Pair, adamw, batch, net_loss


def wrap(model, make=adamw, **settings):
    return zero.ZeroOptimizer(model, make(model.parameters()), **settings)


# The arguments for ``wrap`` on this rank, and the error.
DIFFERENCES = {
    "shape": (
        lambda: {"model": Net(width=16 + rank())},
        r"'first.weight': rank 0 with shape \(16, 8\).*rank 1 with shape \(17, 8\)",
    ),
    "layers": (lambda: {"model": Net(depth=4 + rank())}, "'layers.4.weight': rank 0 with none"),
    "setting": (
        lambda: {"model": Net(), "max_grad_norm": 1 + rank()},
        "the setting max_grad_norm: rank 0 with 1.0; rank 1 with 2.0",
    ),
    "learning rate": (
        lambda: {"model": Net(), "make": functools.partial(torch.optim.SGD, lr=1 + rank())},
        "lr of group 0: rank 0 with 1; rank 1 with 2",
    ),
}


@pytest.mark.parametrize("difference", DIFFERENCES)
@on_ranks(2)
def test_ranks_that_differ_at_set_up_are_told_how(settings, difference):
    arguments, message = DIFFERENCES[difference]
    with pytest.raises(ValueError, match=message):
        wrap(**arguments(), **settings)
    Pair(**settings).train(1).check()


@on_ranks(2)
def test_a_step_with_learning_rates_that_differ_is_refused_and_changes_nothing(settings):
    pair = Pair(**settings).train(1)
    pair.optimizer.param_groups[0]["lr"] *= 1 + rank()
    with pytest.raises(ValueError, match="lr of group 0"):
        pair.optimizer.step()
    pair.optimizer.param_groups[0]["lr"] /= 1 + rank()
    pair.train().check()


@on_ranks(2)
def test_ranks_in_different_calls_are_told_which_and_can_go_on(settings):
    pair = Pair(**settings).train(1)
    call = pair.optimizer.step if rank() == 0 else pair.optimizer.destroy
    with pytest.raises(RuntimeError, match=r"rank 0 at optimizer.step\(\); rank 1 at destroy\(\)"):
        call()
    pair.train().check()


@on_ranks(2)
def test_gradients_that_one_rank_has_cleared_are_refused(settings):
    pair = Pair(**settings).train(1)
    if rank() == 1:
        pair.optimizer.zero_grad()
    with pytest.raises(RuntimeError, match="cleared or edited on some ranks only"):
        pair.backward(0)


def with_shared_memory():
    model = Net()
    model.layers[1].weight.data = model.layers[0].weight.data
    return model


UNSUPPORTED = {
    "DDP": (lambda: {"model": idist.auto_model(Net())}, "takes the place of idist.auto_model"),
    "LBFGS": (lambda: {"model": Net(), "make": torch.optim.LBFGS}, "LBFGS runs the model again"),
    "sparse on one rank": (lambda: {"model": nn.Embedding(4, 4, sparse=rank() == 1)}, "sparse=False"),
    "scripted": (lambda: {"model": torch.jit.script(nn.Linear(3, 3))}, "TorchScript"),
    "lazy": (lambda: {"model": nn.LazyLinear(3)}, "lazy"),
    "meta": (lambda: {"model": nn.Linear(3, 3, device="meta")}, "on meta.*Init"),
    "shard_size": (lambda: {"model": Net(), "shard_size": 3}, "shard_size=3 does not divide the 2 ranks"),
    "shared memory": (lambda: {"model": with_shared_memory()}, "same memory"),
}


@pytest.mark.parametrize("case", UNSUPPORTED)
@on_ranks(2, stages=[2, 3])
def test_what_cannot_be_sharded_is_refused_and_harms_no_other_model(settings, case):
    pair = Pair(**settings)
    arguments, message = UNSUPPORTED[case]
    with pytest.raises(ValueError, match=message):
        wrap(**arguments(), **settings)
    pair.train(1).check()


def state_of_a_narrower_model():
    return Pair(lambda: Net(width=4)).train(1).plain_optimizer.state_dict()


MISUSES = {
    "DDP around it": (lambda pair: idist.auto_model(pair.model), RuntimeError, "takes the place of idist.auto_model"),
    "another stage": (
        lambda pair: zero.ZeroOptimizer(pair.model, pair.optimizer, stage=1),
        ValueError,
        "already wrapped in a ZeroOptimizer",
    ),
    "a class for an optimizer": (lambda pair: zero.ZeroOptimizer(Net(), torch.optim.SGD), TypeError, "already built"),
    "a sparse gradient": (
        lambda pair: nn.functional.embedding(torch.tensor([1]), pair.model.last.weight, sparse=True).sum().backward(),
        RuntimeError,
        "sparse gradient",
    ),
    "state of other shapes": (
        lambda pair: pair.train(1).optimizer.load_state_dict(state_of_a_narrower_model()),
        ValueError,
        "'exp_avg' of 'first.weight' has shape",
    ),
}


@pytest.mark.parametrize("case", MISUSES)
@on_ranks(2, stages=[2, 3])
def test_a_misuse_is_refused_and_training_goes_on(settings, case):
    pair = Pair(**settings)
    misuse, error, message = MISUSES[case]
    with pytest.raises(error, match=message):
        misuse(pair)
    pair.train().check()


def lose_a_rank(transport, how):
    with using(transport) as choice:
        pair = Pair(timeout=3, **TIGHT, **choice).train(2)
    if rank() == world() - 2:
        pair.model.layers[0].register_forward_pre_hook(  # early, so that not all that follows has been prefetched
            lambda *_: os.kill(os.getpid(), signal.SIGKILL) if how == "dies" else time.sleep(4.5)
        )
    start = time.monotonic()
    with pytest.raises(RuntimeError) as error:
        pair.train(1)
    seconds = time.monotonic() - start
    with pytest.raises(RuntimeError, match="earlier error"):
        pair.train(1)
    if how == "dies":
        time.sleep(1)  # rank 0 hosts the store
    else:
        dist.barrier()
        Pair(**TIGHT).train().check()  # new models start afresh
    return str(error.value), seconds


@pytest.mark.parametrize("how", ["dies", "stays away"])
@pytest.mark.parametrize("transport", TRANSPORTS[:3])
def test_a_missing_rank_is_named(transport, how):
    segments = set(os.listdir(segment.FOLDER))
    with Ranks(4) as ranks:
        results = ranks.run(lose_a_rank, transport, how, dying=[2] if how == "dies" else [])
    for message, seconds in (results[0], results[1], results[3]):
        assert "rank 2 died, or did not come within timeout=3 s" in message
        assert "the gather of 'layers." in message
        assert seconds < 4.5  # before the rank that stays away comes back
    left = set(os.listdir(segment.FOLDER)) - segments
    if left:
        time.sleep(2)  # Another test's segment has its name for a moment.
    assert all(name.startswith("sem.") for name in left & set(os.listdir(segment.FOLDER)))  # Python's own


@pytest.mark.parametrize("transport", TRANSPORTS[:3])
@on_ranks(2, fresh=True)
def test_lockstep_is_checked(transport):
    with using(transport) as choice:
        pair = Pair(lockstep=True, timeout=2, **TIGHT, **choice)
    with pytest.raises((RuntimeError, ValueError), match="lockstep=True"):
        pair.train(1, lambda model, step, rank: model(batch(step, rank), order=[rank]).mean())
    pair.optimizer.__exit__(RuntimeError)
    dist.barrier()


@on_ranks(2)
def test_local_work_may_outlast_the_timeout():
    def work():
        time.sleep(2.5 * rank())
        return rank()

    assert RankGroup.of(timeout=1.5).run_local("slow work", work) == [0, 1]


@on_ranks(2)
def test_an_error_in_one_ranks_local_work_reaches_all():
    with pytest.raises(ZeroDivisionError):
        RankGroup.of(timeout=1.5).run_local("failing work", lambda: 1 / rank())


def chosen_transport():
    pair = Pair(stage=3).train().check()
    return type(pair.optimizer._core.sharded_models[0].context.transport).__name__


@on_ranks(2)
def test_sockets_take_over_while_shared_memory_has_no_space():
    with mock.patch.object(os, "posix_fallocate", side_effect=OSError(28, "No space left on device")):
        assert chosen_transport() == "Sockets"
    assert chosen_transport() == "SharedMemory"


@on_ranks(2)
def test_sockets_take_over_across_hosts():
    with mock.patch.object(segment, "host_identity", lambda: f"host {rank()}"):
        assert chosen_transport() == "Sockets"
    assert chosen_transport() == "SharedMemory"


@on_ranks(2, stages=[3])
def test_a_copy_on_one_rank_alone_is_refused_when_used(settings):
    pair = Pair(**settings)
    with pytest.raises(RuntimeError, match="another rank does not have"):
        if rank() == 0:
            net_loss(copy.deepcopy(pair.model), 0, 0)
        else:
            pair.optimizer.step()


def stall_inside_destroy():
    optimizer = Pair(timeout=2, **TIGHT).optimizer

    def stop(*_):
        if rank() == 1:
            os.kill(os.getpid(), signal.SIGSTOP)

    pids = [None, None]
    dist.all_gather_object(pids, os.getpid())
    try:
        with mock.patch.object(unwrap, "check_room", stop), pytest.raises(RuntimeError, match="rank 1 .* timeout=2 s"):
            optimizer.destroy()
    finally:
        os.kill(pids[1], signal.SIGKILL)


def test_destroy_keeps_to_the_timeout():
    with Ranks(2) as ranks:
        ranks.run(stall_inside_destroy, dying=[1], deadline=60)
