"""The independent truth: plain PyTorch in one process, on the mean of the ranks' losses."""

import contextlib
import copy
import gc
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

import ignite_zero as zero
from ignite_zero._cpu import mapped, segment
from ignite_zero._sharding import connect, gradients

# Small models hide faults, because everything stays cached. With these, little does.
TIGHT = {"stage": 3, "param_persistence_threshold": 0, "chunk_size": 300, "max_live_parameters": 900}
STAGES = {1: {"stage": 1, "chunk_size": 300}, 2: {"stage": 2, "chunk_size": 300}, 3: TIGHT}
TRANSPORTS = ("shared", "sockets", "mapped", "collectives", "staged")


def on_ranks(*sizes, stages=(1, 2, 3), map_too=False):
    """Make a function of the settings into a test, at each stage and on each number of ranks.

    With ``map_too``, stage 3 runs once more with its small chunks mapped, as large ones are.
    """

    def decorate(function):
        function.__qualname__ = function.__name__ = f"_{function.__name__}"  # so that the ranks can import it
        function.__globals__[function.__name__] = function

        @pytest.mark.parametrize("stage", stages)
        @pytest.mark.parametrize("size", sizes)
        def test(ranks, size, stage):
            ranks(size).run(function, STAGES[stage])
            if stage == 3 and size > 1 and map_too:
                ranks(size).run(_with_mapping, function)

        return test

    return decorate


def _with_mapping(function):
    with mock.patch.multiple(mapped, _SMALLEST_BYTES=0, _PAUSE=1):
        function(TIGHT)


def rank():
    return dist.get_rank() if dist.is_initialized() else 0


def world():
    return dist.get_world_size() if dist.is_initialized() else 1


def adamw(parameters):
    return torch.optim.AdamW(parameters, lr=1e-2, weight_decay=0.1, eps=1e-4)


def sgd(parameters):
    return torch.optim.SGD(parameters, lr=0.05, momentum=0.9, weight_decay=0.01)


class Net(nn.Module):
    def __init__(self, depth=4, width=16):
        super().__init__()
        self.first = nn.Linear(8, width)
        self.layers = nn.ModuleList(nn.Linear(width, width) for _ in range(depth))
        self.norm = nn.LayerNorm(width)
        self.last = nn.Linear(width, 3)

    def forward(self, x, order=None):
        x = self.first(x)
        for index in range(len(self.layers)) if order is None else order:
            x = x + torch.tanh(self.layers[index](x))
        return self.last(self.norm(x))


def batch(step, of_rank, *shape):
    return torch.randn(shape or (5, 8), generator=torch.Generator().manual_seed(1000 * step + of_rank))


def net_loss(model, step, of_rank):
    device = next(model.parameters()).device
    return (model(batch(step, of_rank).to(device)).float() - 1).square().mean()


def backward_by_hand(masters, dtype, step, scale=1, device="cpu"):
    """Add the ranks' mean gradient of ``net_loss`` to ``masters``, in fp32, from a copy that computes in ``dtype``."""
    for each in range(world()):
        rounded = copy.deepcopy(masters).to(device, dtype)
        rounded.zero_grad()
        ((rounded(batch(step, each).to(device, dtype)).float() - 1).square().mean() * scale).backward()
        for master, weight in zip(masters.parameters(), rounded.parameters()):
            share = weight.grad.cpu().float() / scale / world()
            master.grad = share if master.grad is None else master.grad + share


def seeded(build, seed=0):
    torch.manual_seed(seed)
    return build()


@contextlib.contextmanager
def using(transport):
    """The settings that choose a transport. NCCL's collectives are forced on gloo, so that CI covers them."""
    forbidden = mock.patch.object(segment.Segment, "read_directly", lambda *_: False)
    with (
        mock.patch.object(connect, "needs_collectives", lambda *_: transport == "collectives"),
        mock.patch.object(gradients, "_LARGE", 100),  # so that small models have tensors of both kinds
        forbidden if transport == "staged" else contextlib.nullcontext(),
        mock.patch.object(mapped, "_SMALLEST_BYTES", 0) if transport == "mapped" else contextlib.nullcontext(),
    ):
        yield {"shared_memory": transport in ("shared", "mapped", "staged")}


class Pair:
    """One model twice: plain, and sharded. Other ranks start from other weights, which rank 0's must replace."""

    def __init__(self, build=Net, make=adamw, select=lambda model: model.parameters(), **settings):
        self.plain, self.model = seeded(build), seeded(build, rank())
        self.plain_optimizer, self.inner = make(select(self.plain)), make(select(self.model))
        self.optimizer = zero.ZeroOptimizer(self.model, self.inner, **settings)

    def both(self, action):
        return action(self.plain, self.plain_optimizer), action(self.model, self.optimizer)

    def backward(self, step, loss=net_loss):
        for each in range(world()):
            (loss(self.plain, step, each) / world()).backward()
        self.optimizer.backward(loss(self.model, step, rank()))

    def train(self, steps=3, loss=net_loss, start=0):
        for step in range(start, start + steps):
            self.both(lambda _, optimizer: optimizer.zero_grad())
            self.backward(step, loss)
            self.both(lambda _, optimizer: optimizer.step())
        return self

    def check(self, atol=2e-5, state=True):
        assert_same_weights(self.model, self.plain, atol)
        if state:
            ours, theirs = self.optimizer.state_dict(), self.plain_optimizer.state_dict()
            assert ours["param_groups"] == theirs["param_groups"]
            torch.testing.assert_close(ours["state"], theirs["state"], atol=atol, rtol=1e-3)
        return self


def assert_same_weights(model, plain, atol=2e-5):
    ours, theirs = model.state_dict(), plain.state_dict()
    assert list(ours) == list(theirs)
    names = [name for name, _ in plain.named_parameters(remove_duplicate=False)]
    torch.testing.assert_close(
        {name: ours[name].cpu() for name in names}, {name: theirs[name] for name in names}, atol=atol, rtol=1e-4
    )


def resident(field="VmRSS"):
    line = next(line for line in Path("/proc/self/status").read_text().splitlines() if line.startswith(field))
    return int(line.split()[1]) * 1024


def peak_growth(action):
    """How far the process's resident memory rises above its present level during ``action``."""
    gc.collect()
    Path("/proc/self/clear_refs").write_text("5")
    before = resident()
    action()
    return resident("VmHWM") - before


@contextlib.contextmanager
def collector_off():
    gc.collect()
    gc.disable()
    try:
        yield
    finally:
        gc.enable()
