"""The model for engines and handlers: a small classifier, its labelled data, and its training in plain PyTorch."""

import torch
from ignite.engine import Engine
from torch import nn

import ignite_zero as zero
from tests.support.ranks import rank

criterion = nn.functional.cross_entropy


def make_model():
    """Return the classifier, always with the same weights."""
    torch.manual_seed(0)
    layers = [nn.Linear(6, 16), nn.Tanh(), nn.Linear(16, 16), nn.Tanh(), nn.Linear(16, 16), nn.Tanh(), nn.Linear(16, 3)]
    return nn.Sequential(*layers)


def make_optimizer(model):
    """Return SGD with momentum, since Adam would hide a gradient of the wrong size."""
    return torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)


def sharded(stage, **settings):
    """Return the classifier and its ``ZeroOptimizer``, under settings so tight that little stays cached."""
    model = make_model()
    defaults = {"chunk_size": 200, "timeout": 30}
    if stage == 3:
        defaults |= {"param_persistence_threshold": 0, "max_live_parameters": 700}
    return model, zero.ZeroOptimizer(model, make_optimizer(model), stage=stage, **defaults | settings)


def labelled_batch(of_rank, index):
    """Return the inputs and labels of one rank's batch."""
    generator = torch.Generator().manual_seed(1000 * of_rank + index)
    return torch.randn(4, 6, generator=generator), torch.randint(3, (4,), generator=generator)


def batches(count):
    """Return this rank's first ``count`` batches."""
    return [labelled_batch(rank(), index) for index in range(count)]


def all_samples(counts):
    """Return the inputs and labels of all ranks as one batch. ``counts`` has each rank's number of batches."""
    pairs = [labelled_batch(of_rank, index) for of_rank, count in enumerate(counts) for index in range(count)]
    inputs, labels = zip(*pairs)
    return torch.cat(inputs), torch.cat(labels)


class Stream:
    """Data of unknown length, which can be gone through again."""

    def __init__(self, items):
        self.items = items

    def __iter__(self):
        yield from self.items


def update_trainer(model, optimizer, accumulation_steps=1):
    """Return an engine that trains the classifier through ``ZeroUpdate``."""
    trainer = Engine(lambda engine, batch: criterion(model(batch[0]), batch[1]))
    zero.ZeroUpdate(optimizer, accumulation_steps).attach(trainer)
    return trainer


def weights(model):
    """Return copies of a model's weights by name, which a rank can send to the test."""
    return {name: tensor.clone() for name, tensor in model.state_dict().items()}


def plain_steps(windows, size):
    """Yield the plain model after each step. A window lists the batches whose mean loss on ``size`` ranks is a step."""
    model = make_model()
    optimizer = make_optimizer(model)
    for window in windows:
        optimizer.zero_grad()
        pairs = [labelled_batch(of_rank, index) for of_rank in range(size) for index in window]
        torch.stack([criterion(model(x), y) for x, y in pairs]).mean().backward()
        optimizer.step()
        yield model


def assert_trained_on(found, windows, size):
    """Assert that the weights ``found`` are those at the end of ``plain_steps(windows, size)``."""
    expected = [make_model(), *plain_steps(windows, size)][-1]
    torch.testing.assert_close(found, dict(expected.state_dict()), rtol=1e-4, atol=1e-5)


def singly(count):
    """Return ``count`` windows of one batch each."""
    return [[index] for index in range(count)]
