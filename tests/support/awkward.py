"""The model for checkpoints: it has the awkward kinds of parameter, and trains alike at every world size."""

import torch
from torch import nn

import ignite_zero as zero
from tests.support.checkpoints import snapshot
from tests.support.ranks import rank, world

# Settings for any stage, under which even a small model is cut into several chunks and no weight stays whole.
SHARD_ALL = {"param_persistence_threshold": 0, "chunk_size": 200}


class AwkwardNet(nn.Module):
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


def build(stage=None, seed=0, **settings):
    """Return an ``AwkwardNet`` and its AdamW. They are sharded if ``stage`` is given."""
    torch.manual_seed(seed)
    model = AwkwardNet()
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    if stage is None:
        return model, optimizer
    return model, zero.ZeroOptimizer(model, optimizer, stage=stage, **SHARD_ALL | settings)


def token_batch(step, of_rank=0, size=1):
    """Return one rank's part of a step's six samples, which are the same at every world size."""
    return torch.randint(13, (6, 2, 2), generator=torch.Generator().manual_seed(step))[of_rank::size]


def train(model, optimizer, steps, alone=False):
    """Take the numbered ``steps`` on this rank's samples, or with ``alone`` on those of all ranks."""
    for step in steps:
        optimizer.zero_grad()
        loss = model(token_batch(step) if alone else token_batch(step, rank(), world()))
        if isinstance(optimizer, zero.ZeroOptimizer):
            optimizer.backward(loss)
        else:
            loss.backward()
        optimizer.step()


def trained(steps=1, stage=3, **settings):
    """Return ``{"model": ..., "optimizer": ...}`` after a number of steps. With ``stage=None`` they are plain."""
    model, optimizer = build(stage, **settings)
    train(model, optimizer, range(steps))
    return {"model": model, "optimizer": optimizer}


def plain_state(steps):
    """Return the snapshot that plain PyTorch reaches in one process after a number of steps."""
    model, optimizer = build()
    train(model, optimizer, range(steps), alone=True)
    return {"model": model.state_dict(), "optimizer": optimizer.state_dict()}


def state_in(checkpoint):
    """Return the snapshot of a plain model and optimizer into which ``checkpoint`` has been loaded."""
    objects = trained(0, stage=None, seed=1)
    zero.Checkpoint.load_objects(objects, checkpoint)
    return snapshot(**objects)
