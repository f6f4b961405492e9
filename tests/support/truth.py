"""The independent truth: plain PyTorch in one process, on the mean of the ranks' losses."""

import copy

import torch
from torch import nn

import ignite_zero as zero
from tests.support.ranks import rank, world

# Small models hide faults, because everything stays cached. With these settings, little does.
TIGHT = {"stage": 3, "param_persistence_threshold": 0, "chunk_size": 300, "max_live_parameters": 900}
STAGES = {1: {"stage": 1, "chunk_size": 300}, 2: {"stage": 2, "chunk_size": 300}, 3: TIGHT}


def adamw(parameters):
    """Return the usual optimizer. Its large ``eps`` keeps rounding errors in tiny gradients from growing."""
    return torch.optim.AdamW(parameters, lr=1e-2, weight_decay=0.1, eps=1e-4)


def sgd(parameters):
    """Return an optimizer that shows a gradient of the wrong size, which Adam would hide."""
    return torch.optim.SGD(parameters, lr=0.05, momentum=0.9, weight_decay=0.01)


def small_steps(parameters):
    """Return an optimizer for thirty steps and more. It moves an unused layer that is wrongly given zeros."""
    return torch.optim.SGD(parameters, lr=0.01, momentum=0.5, weight_decay=0.1)


class Net(nn.Module):
    """The usual model. ``order`` chooses the layers to run. The pickles in ``tests/model/stored`` name this class."""

    def __init__(self, depth=4, width=16):
        super().__init__()
        self.first = nn.Linear(8, width)
        self.layers = nn.ModuleList(nn.Linear(width, width) for _ in range(depth))
        self.norm = nn.LayerNorm(width)
        self.last = nn.Linear(width, 3)

    def forward(self, x, order=None):
        if order is None:
            order = range(len(self.layers))
        x = self.first(x)
        for index in order:
            x = x + torch.tanh(self.layers[index](x))
        return self.last(self.norm(x))


def small_net():
    """Return a ``Net`` of two layers."""
    return Net(depth=2)


def batch(step, of_rank, *shape):
    """Return one rank's random input in a step. The default shape suits ``Net``."""
    return torch.randn(shape or (5, 8), generator=torch.Generator().manual_seed(1000 * step + of_rank))


def net_loss(model, step, of_rank):
    """Return one rank's loss in a step."""
    device = next(model.parameters()).device
    return (model(batch(step, of_rank).to(device)).float() - 1).square().mean()


def backward_by_hand(masters, dtype, step, scale=1, device="cpu"):
    """Add the ranks' mean gradient of ``net_loss`` to ``masters``, in fp32, from a copy that computes in ``dtype``."""
    for of_rank in range(world()):
        rounded = copy.deepcopy(masters).to(device, dtype)
        rounded.zero_grad()
        output = rounded(batch(step, of_rank).to(device, dtype))
        ((output.float() - 1).square().mean() * scale).backward()
        for master, weight in zip(masters.parameters(), rounded.parameters()):
            share = weight.grad.cpu().float() / scale / world()
            master.grad = share if master.grad is None else master.grad + share


def seeded(build, seed=0):
    """Return ``build()``, called with torch's generator at ``seed``."""
    torch.manual_seed(seed)
    return build()


class Pair:
    """One model twice: plain, and sharded. Other ranks start from other weights, which rank 0's must replace.

    Args:
        build: returns the model.
        make: returns an optimizer for parameters.
        select: returns the parameters or groups of a model that ``make`` gets.
        settings: those of ``ZeroOptimizer``.
    """

    def __init__(self, build=Net, make=adamw, select=lambda model: model.parameters(), **settings):
        self.plain = seeded(build)
        self.model = seeded(build, rank())
        self.new_optimizers(make, select, **settings)

    @classmethod
    def of(cls, plain, model, make=adamw, **settings):
        """Return a pair of two models that exist already, such as one that was built under ``Init``."""
        pair = cls.__new__(cls)
        pair.plain = plain
        pair.model = model
        pair.new_optimizers(make, **settings)
        return pair

    def new_optimizers(self, make=adamw, select=lambda model: model.parameters(), **settings):
        """Give both sides an optimizer without state. ``inner`` is the one inside the ``ZeroOptimizer``."""
        self.plain_optimizer = make(select(self.plain))
        self.inner = make(select(self.model))
        self.optimizer = zero.ZeroOptimizer(self.model, self.inner, **settings)

    def both(self, action):
        """Return ``action(model, optimizer)`` for the plain side and for the sharded side."""
        return action(self.plain, self.plain_optimizer), action(self.model, self.optimizer)

    def zero_grad(self):
        """Clear the gradients on both sides."""
        self.plain_optimizer.zero_grad()
        self.optimizer.zero_grad()

    def backward(self, step, loss=net_loss):
        """Add the gradient of ``loss(model, step, of_rank)``: the plain side takes the mean over all ranks."""
        for of_rank in range(world()):
            (loss(self.plain, step, of_rank) / world()).backward()
        self.optimizer.backward(loss(self.model, step, rank()))

    def step(self):
        """Take the optimizer's step on both sides."""
        self.plain_optimizer.step()
        self.optimizer.step()

    def train(self, steps=3, loss=net_loss, start=0):
        """Train both sides on the batches from ``start`` on, and return the pair."""
        for step in range(start, start + steps):
            self.zero_grad()
            self.backward(step, loss)
            self.step()
        return self

    def check(self, atol=2e-5, state=True):
        """Assert that the sides have the same weights, and with ``state`` the same optimizer. Return the pair."""
        assert_same_weights(self.model, self.plain, atol)
        if state:
            ours = self.optimizer.state_dict()
            theirs = self.plain_optimizer.state_dict()
            assert ours["param_groups"] == theirs["param_groups"]
            torch.testing.assert_close(ours["state"], theirs["state"], atol=atol, rtol=1e-3)
        return self


def assert_same_weights(model, plain, atol=2e-5):
    """Assert that two models' state dicts have the same keys and the same parameters. Buffers may differ by rank."""
    ours = model.state_dict()
    theirs = plain.state_dict()
    assert list(ours) == list(theirs)
    names = [name for name, _ in plain.named_parameters(remove_duplicate=False)]
    torch.testing.assert_close(
        {name: ours[name].cpu() for name in names}, {name: theirs[name] for name in names}, atol=atol, rtol=1e-4
    )
