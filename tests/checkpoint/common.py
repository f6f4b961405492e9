"""A small model with the awkward kinds of parameter, and plain PyTorch's result for it."""

import contextlib
import copy
import os
import warnings

import pytest
import torch
import torch.distributed as dist
from ignite.engine import Engine
from ignite.handlers import DiskSaver
from torch import nn

import ignite_zero as zero

TIGHT = {"param_persistence_threshold": 0, "chunk_size": 200}
SAVERS = ("disk", "sharded")
both_savers = pytest.mark.parametrize("kind", SAVERS)
all_savers = pytest.mark.parametrize("kind", (*SAVERS, "async"))


class Net(nn.Module):
    """Tied weights, a channels_last weight, a scalar, an empty and an unused parameter, a frozen one and a buffer."""

    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(13, 7)
        self.conv = nn.Conv2d(7, 7, 3, padding=1).to(memory_format=torch.channels_last)
        self.mix = nn.Linear(7, 7)
        self.head = nn.Linear(7, 13, bias=False)
        self.head.weight = self.embed.weight
        self.scale = nn.Parameter(torch.tensor(0.5))
        self.empty = nn.Parameter(torch.zeros(0, 3))
        self.unused = nn.Linear(3, 2)
        self.mix.bias.requires_grad_(False)
        self.register_buffer("shift", torch.randn(7))

    def forward(self, ids):
        hidden = self.conv(self.embed(ids).permute(0, 3, 1, 2)).mean((2, 3))
        hidden = self.mix(torch.tanh(hidden)) * self.scale + self.shift.to(hidden.dtype)
        return self.head(hidden).float().logsumexp(-1).mean()


def rank_and_size():
    return (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)


def barrier():
    if dist.is_initialized():
        dist.barrier()


def build(stage=None, seed=0, **settings):
    torch.manual_seed(seed)
    model = Net()
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    if stage is None:
        return model, optimizer
    return model, zero.ZeroOptimizer(model, optimizer, stage=stage, **{**TIGHT, **settings})


def batch(step, rank=0, size=1):
    """The same six samples in all at every world size."""
    return torch.randint(13, (6, 2, 2), generator=torch.Generator().manual_seed(step))[rank::size]


def train(model, optimizer, steps, alone=False):
    for step in steps:
        optimizer.zero_grad()
        loss = model(batch(step) if alone else batch(step, *rank_and_size()))
        getattr(optimizer, "backward", torch.Tensor.backward)(loss)
        optimizer.step()


def truth(steps):
    model, optimizer = build()
    train(model, optimizer, range(steps), alone=True)
    return {"model": model.state_dict(), "optimizer": optimizer.state_dict()}


def snapshot(**objects):
    return {name: copy.deepcopy(obj.state_dict()) for name, obj in objects.items()}


def assert_state(found, expected, exact=False):
    tolerance = {"rtol": 0, "atol": 0} if exact else {"rtol": 1e-4, "atol": 1e-5}
    torch.testing.assert_close(dict(found["model"]), dict(expected["model"]), **tolerance)
    if "optimizer" in found:
        torch.testing.assert_close(found["optimizer"]["state"], expected["optimizer"]["state"], **tolerance)
        assert found["optimizer"]["param_groups"] == expected["optimizer"]["param_groups"]


def saver(kind, folder, **options):
    if kind == "disk":
        return DiskSaver(folder, require_empty=False, **options)
    return zero.ShardedSaver(folder, asynchronous=kind == "async")


def engine_at(iteration, **metrics):
    engine = Engine(lambda engine, batch: None)
    engine.state.iteration, engine.state.metrics = iteration, metrics
    return engine


def save(checkpoint, iteration, **metrics):
    checkpoint(engine_at(iteration, **metrics))
    getattr(checkpoint.save_handler, "wait", int)()
    return checkpoint.last_checkpoint


def listing(folder):
    barrier()
    names = sorted(os.listdir(folder))
    barrier()
    return names


@contextlib.contextmanager
def no_warnings():
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        yield


def flip(path, position):
    with open(path, "r+b") as file:
        file.seek(position)
        byte = file.read(1)[0]
        file.seek(position)
        file.write(bytes([byte ^ 4]))


def flip_weight(path, tensor):
    """Flip a bit in the stored values of a contiguous tensor."""
    needle = tensor.detach().numpy().tobytes()[:8]
    file = next(each for each in (sorted(path.iterdir()) if path.is_dir() else [path]) if needle in each.read_bytes())
    flip(file, file.read_bytes().index(needle))
    return file


def trained(steps=1, **settings):
    model, optimizer = build(**{"stage": 3, **settings})
    train(model, optimizer, range(steps))
    return {"model": model, "optimizer": optimizer}


def content(path):
    objects = dict(zip(("model", "optimizer"), build(seed=1)))
    zero.Checkpoint.load_objects(objects, path)
    return snapshot(**objects)
