"""Seeded random module trees, ties, frozen sets, call orders and settings, against plain PyTorch."""

import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import ignite_zero as zero
from tests.support.ranks import world
from tests.support.transports import TRANSPORTS, using
from tests.support.truth import Pair, adamw, batch, sgd

WIDTH = 6


class Node(nn.Module):
    """Calls its children in an order that ``path`` draws, so that it differs by rank and step."""

    def __init__(self, draw, depth):
        super().__init__()
        self.gain = nn.Parameter(torch.rand(WIDTH)) if draw.random() < 0.4 else None
        self.checkpointed = draw.random() < 0.2
        self.parts = nn.ModuleList(
            Node(draw, depth - 1) if depth and draw.random() < 0.5 else nn.Linear(WIDTH, WIDTH, draw.random() < 0.7)
            for _ in range(draw.randint(2, 4))
        )

    def forward(self, x, path):
        return checkpoint(self.run, x, path, use_reentrant=False) if self.checkpointed else self.run(x, path)

    def run(self, x, path):
        draw = random.Random(path)
        for part in draw.choices(self.parts, k=draw.randint(1, 3)):
            if isinstance(part, Node):
                x = part(x, draw.random())
            else:
                x = x + torch.tanh(part(x) if draw.random() < 0.8 else F.linear(x, part.weight.t()))
        return x if self.gain is None else x * self.gain


def build(seed):
    draw = random.Random(seed)
    model = Node(draw, depth=2)
    leaves = [module for module in model.modules() if isinstance(module, nn.Linear)]
    for _ in range(draw.randint(0, 2)):
        draw.choice(leaves).weight = draw.choice(leaves).weight
    for parameter in list(model.parameters())[1:]:
        parameter.requires_grad_(draw.random() > 0.2)
    return model


def check_seeds(seeds, folder):
    for seed in seeds:
        draw = random.Random(-seed)
        settings = {
            "stage": draw.choice([1, 2, 3, 3, 3]),
            "chunk_size": draw.choice([1, 50, 100]),
            "offload_dir": folder,
        }
        settings["offload_optimizer"] = draw.choice([None, None, "disk"])
        settings["shard_size"] = draw.choice([None, None, None, 1])
        if settings["stage"] == 3:
            settings["param_persistence_threshold"] = draw.choice([0, 0, WIDTH, 100])
            settings["model_persistence_threshold"] = draw.choice([20, 200])
            settings["max_live_parameters"] = draw.choice([None, 2 * max(settings["chunk_size"], 42), 1000])
            settings["offload_params"] = draw.choice([None, None, "disk"])
        with using(draw.choice(TRANSPORTS)) as choice:
            pair = Pair(lambda: build(seed), draw.choice([adamw, sgd]), **settings, **choice)  # noqa: B023
        same_paths = draw.random() < 0.3

        def loss(model, step, rank, seed=seed, same_paths=same_paths):
            path = 1000 * seed + 10 * step + (0 if same_paths else rank)
            inputs = batch(step, rank, 3, WIDTH).requires_grad_()
            if path % 3 == 0:
                with torch.no_grad():
                    model(inputs, -path)
            return sum(model(inputs, path + call / 2).sin().mean() for call in range(1 + path % 2))

        try:
            for step in range(4):
                pair.backward(step, loss)
                if draw.random() < 0.7:
                    pair.step()
                    pair.both(lambda model, _: model.zero_grad())
            pair.check(atol=1e-4)
            peak = zero.memory_stats(pair.model)["gathered_parameters"]["peak"]
            assert peak <= (settings.get("max_live_parameters") or peak)
        except Exception as error:
            raise AssertionError(f"seed {seed}, {world()} ranks, {settings | choice}") from error


@pytest.mark.parametrize("size", [1, 2, 3])
@pytest.mark.long
def test_random_models_train_as_in_plain_pytorch(ranks, tmp_path, size):
    ranks(size).run(check_seeds, range(100 * size, 100 * size + 25), tmp_path)
