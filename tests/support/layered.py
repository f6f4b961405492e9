"""The model for placement and budgets: equal layers with a chunk each, so that bytes are easy to predict."""

from torch import nn

import ignite_zero as zero
from tests.support.ranks import rank
from tests.support.truth import adamw, batch, seeded

WIDTH = 128
DEPTH = 32
LAYER = WIDTH * WIDTH + WIDTH  # elements
WEIGHTS = 4 * DEPTH * LAYER  # bytes
LAYERED = {"stage": 3, "param_persistence_threshold": 0, "chunk_size": LAYER}
AUTO = {"offload_optimizer": "auto", "offload_params": "auto"}


def stack():
    """Return the model."""
    return nn.Sequential(*(nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh()) for _ in range(DEPTH)))


def stack_loss(model, step, of_rank, rows=2):
    """Return one rank's loss in a step. More ``rows`` make larger activations."""
    device = next(model.parameters()).device
    return model(batch(step, of_rank, rows, WIDTH).to(device)).float().square().mean()


def wrapped(build, **settings):
    """Return the model from ``build()`` and a ``ZeroOptimizer`` for it, with no plain copy beside them."""
    model = seeded(build)
    return model, zero.ZeroOptimizer(model, adamw(model.parameters()), **settings)


def take_step(model, optimizer, step, loss=stack_loss, micro_batches=1):
    """Take one step on this rank's batches."""
    optimizer.zero_grad()
    for micro in range(micro_batches):
        optimizer.backward(loss(model, 10 * step + micro, rank()))
    optimizer.step()
