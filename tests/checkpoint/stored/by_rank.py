"""The run behind the stored checkpoints whose ranks differ, and which leave a frozen weight out.

A new format gets a new folder: ``python -m tests.checkpoint.stored.by_rank tests/checkpoint/stored/version-N``.
"""

import sys
from pathlib import Path

import torch
import torch.distributed as dist
from ignite.engine import Engine
from torch import nn

import ignite_zero as zero
from tests.support.checkpoints import SAVERS, save, saver
from tests.support.ranks import Ranks


class Counter:
    def __init__(self, count):
        self.count = count

    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        self.count = state["count"]


def objects(trained, own):
    model = nn.Linear(9, 9)
    nn.init.constant_(model.weight, 0.5).requires_grad_(False)
    nn.init.constant_(model.bias, trained)
    model.register_buffer("queue", torch.zeros(70))
    zero.shard(model, stage=3, param_persistence_threshold=0)
    model.queue.fill_(own)
    return {"model": model, "counter": Counter(own), "trainer": Engine(lambda engine, batch: None)}


def values_of(found):
    return dict(found["model"].state_dict()), found["counter"].count


def expected():
    own = 10 + dist.get_rank()
    return {
        "weight": torch.full((9, 9), 0.5),
        "bias": torch.full((9,), 3.0),
        "queue": torch.full((70,), 1.0 * own),
    }, own


def write(kind, folder):
    found = objects(3, 10 + dist.get_rank())
    found["trainer"].run([0])
    save(zero.Checkpoint(found, saver(kind, folder), trainable_only=True), 1)


def assert_resumes(kind, folder):
    found = objects(0, 0)
    assert zero.Checkpoint(found, saver(kind, folder), trainable_only=True).resume()
    torch.testing.assert_close(values_of(found), expected(), rtol=0, atol=0)


if __name__ == "__main__":
    Path(sys.argv[1]).mkdir()
    with Ranks(2) as ranks:
        for kind in SAVERS:
            ranks.run(write, kind, Path(sys.argv[1], kind))
