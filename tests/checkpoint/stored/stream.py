"""The run behind the stored checkpoints that were saved in the middle of a stream.

It uses only public names, so that an earlier release can write them: with that release on ``PYTHONPATH``, run
``python tests/checkpoint/stored/stream.py FOLDER [--trainable-only]``.
"""

import sys
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist
from ignite.engine import Engine, Events
from ignite.handlers import DiskSaver
from torch import nn
from torch.utils.data import DataLoader, IterableDataset

import ignite_zero as zero

RANKS = 2
BATCHES = 4  # in an epoch
EPOCHS = 2
SAVED_AT = 6
DATA = torch.arange(RANKS * BATCHES * 3 * 9.0).sin().view(RANKS, BATCHES, 3, 9)


class Stream(IterableDataset):
    def __init__(self, batches):
        self.batches = batches
        self.position = 0

    def __iter__(self):
        while self.position < len(self.batches):
            self.position += 1
            yield self.batches[self.position - 1]
        self.position = 0

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


def model_and_optimizer():
    """Return a model with a frozen first layer. Nothing is random, so another release of torch gives the same."""
    model = nn.Sequential(nn.Linear(9, 9), nn.Tanh(), nn.Linear(9, 9))
    for parameter in model.parameters():
        parameter.data.copy_(torch.arange(parameter.numel()).cos().view_as(parameter) / 3)
    model[0].requires_grad_(False)
    return model, torch.optim.AdamW(model[2].parameters(), lr=0.01)


def expected():
    """Return the weights after an unbroken run in plain PyTorch."""
    model, optimizer = model_and_optimizer()
    for step in range(EPOCHS * BATCHES):
        optimizer.zero_grad()
        model(DATA[:, step % BATCHES]).square().mean().backward()
        optimizer.step()
    return dict(model.state_dict())


def run(kind, folder, stop=None, **checkpoint_options):
    """Resume if there is a checkpoint, and train to the end or until ``stop``. Return the iterations and weights."""
    model, optimizer = model_and_optimizer()
    optimizer = zero.ZeroOptimizer(model, optimizer, stage=3, param_persistence_threshold=0)
    trainer = Engine(lambda engine, batch: model(batch).square().mean())
    zero.ZeroUpdate(optimizer).attach(trainer)
    iterations = []
    trainer.add_event_handler(Events.ITERATION_COMPLETED, lambda: iterations.append(trainer.state.iteration))

    saver = DiskSaver(folder, require_empty=False) if kind == "disk" else zero.ShardedSaver(folder)
    to_save = {"model": model, "optimizer": optimizer, "trainer": trainer}
    checkpoint = zero.Checkpoint(to_save, saver, **checkpoint_options)
    if stop:
        trainer.add_event_handler(Events.ITERATION_COMPLETED(once=stop), checkpoint)
        trainer.add_event_handler(Events.ITERATION_COMPLETED(once=stop), lambda: trainer.terminate())
    checkpoint.resume()
    trainer.run(DataLoader(Stream(DATA[dist.get_rank()]), batch_size=None), max_epochs=EPOCHS)
    return iterations, dict(model.state_dict())


def write(rank, store_path, folder, checkpoint_options):
    dist.init_process_group("gloo", store=dist.FileStore(store_path, RANKS), rank=rank, world_size=RANKS)
    for kind in ("disk", "sharded"):
        run(kind, folder / kind, SAVED_AT, **checkpoint_options)


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    folder.mkdir()
    options = {"trainable_only": True} if "--trainable-only" in sys.argv else {}
    with tempfile.TemporaryDirectory() as scratch:
        torch.multiprocessing.start_processes(write, (f"{scratch}/store", folder, options), RANKS, start_method="fork")
