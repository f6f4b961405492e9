"""A small model with its data, sharded tightly, and the same training in plain PyTorch."""

import pytest
import torch
import torch.distributed as dist
from ignite.engine import Engine
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn

import ignite_zero as zero

every_stage = pytest.mark.parametrize("stage", [1, 2, 3])
criterion = nn.functional.cross_entropy


def rank():
    return dist.get_rank() if dist.is_initialized() else 0


def make_model():
    torch.manual_seed(0)
    layers = [nn.Linear(6, 16), nn.Tanh(), nn.Linear(16, 16), nn.Tanh(), nn.Linear(16, 16), nn.Tanh(), nn.Linear(16, 3)]
    return nn.Sequential(*layers)


def make_optimizer(model):
    """SGD, since Adam would hide a gradient of the wrong size."""
    return torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)


def sharded(stage, **settings):
    model = make_model()
    if stage == 3:
        settings = {"param_persistence_threshold": 0, "max_live_parameters": 700, **settings}
    settings = {"chunk_size": 200, "timeout": 30, **settings}
    return model, zero.ZeroOptimizer(model, make_optimizer(model), stage=stage, **settings)


def batch(of_rank, index):
    random = torch.Generator().manual_seed(1000 * of_rank + index)
    return torch.randn(4, 6, generator=random), torch.randint(3, (4,), generator=random)


def batches(count):
    return [batch(rank(), index) for index in range(count)]


class Stream:
    """Data of unknown length, which can be gone through again."""

    def __init__(self, items):
        self.items = items

    def __iter__(self):
        yield from self.items


def update_trainer(model, optimizer, accumulation_steps=1):
    trainer = Engine(lambda engine, batch: criterion(model(batch[0]), batch[1]))
    zero.ZeroUpdate(optimizer, accumulation_steps).attach(trainer)
    return trainer


def weights(model):
    return {name: tensor.clone() for name, tensor in model.state_dict().items()}


def plain_steps(windows, world):
    """Yields the plain model after each step. A window lists the batches whose mean loss makes a step."""
    model = make_model()
    optimizer = make_optimizer(model)
    for window in windows:
        optimizer.zero_grad()
        pairs = [batch(each, index) for each in range(world) for index in window]
        torch.stack([criterion(model(x), y) for x, y in pairs]).mean().backward()
        optimizer.step()
        yield model


def assert_trained_on(found, windows, world):
    expected = [make_model(), *plain_steps(windows, world)][-1]
    torch.testing.assert_close(found, dict(expected.state_dict()), rtol=1e-4, atol=1e-5)


def singly(count):
    return [[index] for index in range(count)]


def read_events(folder):
    """Scalars, histograms and pictures, each as {tag: {step: value}}."""
    events = EventAccumulator(str(folder), {"scalars": 0, "histograms": 0, "images": 0}).Reload()
    readers = [
        ("scalars", events.Scalars, "value"),
        ("histograms", events.Histograms, "histogram_value"),
        ("images", events.Images, "encoded_image_string"),
    ]
    return [
        {tag: {event.step: getattr(event, field) for event in read(tag)} for tag in events.Tags()[kind]}
        for kind, read, field in readers
    ]
