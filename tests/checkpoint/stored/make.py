"""The run behind the stored checkpoints, which every later release must load. Never write one of them again.

A new format version gets a new folder: ``python -m tests.checkpoint.stored.make tests/checkpoint/stored/version-N``.
"""

import sys
from pathlib import Path

import torch
import torch.distributed as dist
from ignite.engine import Engine, Events
from torch import nn

import ignite_zero as zero
from tests.support.checkpoints import SAVERS, saver
from tests.support.ranks import Ranks

DATA = torch.arange(4 * 2 * 3 * 9.0).sin().view(4, 2, 3, 9)


def parts():
    """Nothing is random, so another release of torch gives the same."""
    model = nn.Sequential(nn.Linear(9, 9), nn.Tanh(), nn.Linear(9, 1))
    for parameter in model.parameters():
        parameter.data.copy_(torch.arange(parameter.numel()).cos().view_as(parameter) / 3)
    return model, torch.optim.AdamW(model.parameters(), lr=0.01)


def expected():
    model, optimizer = parts()
    for step in range(8):
        optimizer.zero_grad()
        optimizer.param_groups[0]["lr"] = 0.01 * 0.9**step
        model(DATA[step % 4]).square().mean().backward()
        optimizer.step()
    return dict(model.state_dict())


def run(kind, folder, stop):
    model, optimizer = parts()
    optimizer = zero.ZeroOptimizer(model, optimizer, stage=3, param_persistence_threshold=0)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    iterations = []
    trainer = Engine(lambda engine, batch: model(batch).square().mean())
    zero.ZeroUpdate(optimizer).attach(trainer)
    to_save = {"model": model, "optimizer": optimizer, "scheduler": scheduler, "trainer": trainer}
    checkpoint = zero.Checkpoint(to_save, saver(kind, folder))
    trainer.add_event_handler(Events.ITERATION_COMPLETED, lambda: scheduler.step())
    trainer.add_event_handler(Events.ITERATION_COMPLETED, lambda: iterations.append(trainer.state.iteration))
    if stop:
        trainer.add_event_handler(Events.ITERATION_COMPLETED(once=stop), checkpoint)
        trainer.add_event_handler(Events.ITERATION_COMPLETED(once=stop), lambda: trainer.terminate())
    checkpoint.resume()
    trainer.run(list(DATA[:, dist.get_rank()]), max_epochs=2)
    return iterations, dict(model.state_dict())


if __name__ == "__main__":
    Path(sys.argv[1]).mkdir()
    with Ranks(2) as ranks:
        for kind in SAVERS:
            ranks.run(run, kind, Path(sys.argv[1], kind), 3)
