"""A training script for a launcher: ``preempted.py FOLDER [spawn PORT]``. It waits at one iteration for a signal."""

import json
import os
import signal
import sys
import time
from pathlib import Path

import ignite.distributed as idist
import torch
from ignite.engine import Engine, Events
from torch import nn
from torch.utils.data import DataLoader, Dataset

import ignite_zero as zero

WAITS_AT = 10
WINDOW = 8


class Noise(Dataset):
    def __len__(self):
        return 32

    def __getitem__(self, index):
        return torch.randn(4) + index / 32


def job(folder):
    """Return the trainer, its checkpoint, and a function that resumes, trains and returns the weights."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 16), nn.Dropout(0.5), nn.Linear(16, 1))
    optimizer = zero.ZeroOptimizer(model, torch.optim.AdamW(model.parameters()), stage=3, param_persistence_threshold=0)
    trainer = Engine(lambda _, batch: model(batch).square().mean())
    zero.ZeroUpdate(optimizer, WINDOW).attach(trainer)
    checkpoint = zero.Checkpoint(
        {"model": model, "optimizer": optimizer, "trainer": trainer}, zero.ShardedSaver(folder)
    )
    checkpoint.attach(trainer, Events.COMPLETED, on_signal=signal.SIGTERM)
    torch.manual_seed(idist.get_rank())
    loader = DataLoader(Noise(), 2, shuffle=True, num_workers=1, multiprocessing_context="fork")

    def fit():
        checkpoint.resume()
        trainer.run(loader, max_epochs=2)
        return {name: tensor.tolist() for name, tensor in model.state_dict().items()}

    return trainer, checkpoint, fit


def main(_, folder):
    trainer, checkpoint, fit = job(folder / "checkpoints")
    rank = idist.get_rank()

    def wait(name):
        (folder / f"draft-{rank}").write_text(str(os.getpid()))
        (folder / f"draft-{rank}").rename(folder / f"{name}-{rank}")
        deadline = time.monotonic() + 120
        while not (folder / f"{name}-sent").exists() and time.monotonic() < deadline:
            time.sleep(0.01)

    trainer.add_event_handler(Events.ITERATION_STARTED(once=WAITS_AT), lambda: wait("training"))
    model = checkpoint.to_save["model"]
    model.register_state_dict_pre_hook(lambda *_: wait("saving"))
    fit()
    (folder / f"draft-{rank}").write_text(json.dumps([checkpoint.interrupted, trainer.state.iteration]))
    (folder / f"draft-{rank}").rename(folder / f"result-{rank}")


if __name__ == "__main__":
    spawn = {"nproc_per_node": 2, "master_port": int(sys.argv[3])} if sys.argv[2:] else {}
    with idist.Parallel("gloo", **spawn) as parallel:
        parallel.run(main, Path(sys.argv[1]))
