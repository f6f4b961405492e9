"""The training script that the recipes start. It ends with the manual's own lines for pre-emption.

``TROUBLE`` in the environment names the moment at which the job's first life is cut short. Each life of a rank appends
the iteration at which it began to ``began-RANK``, and the last one leaves its weights in ``weights-RANK``.
"""

import os
import signal
from pathlib import Path

import ignite.distributed as idist
import torch
import torch.distributed as dist
from ignite.engine import Engine, Events
from torch import nn
from torch.utils.data import DataLoader, Dataset

import ignite_zero as zero
from ignite_zero._comm.connection import Connection
from tests.cluster.recipes import printed

EPOCH_LENGTH = 4


class Noise(Dataset):
    def __len__(self):
        return 2 * EPOCH_LENGTH

    def __getitem__(self, index):
        return torch.randn(4) + index


def is_due(moment):
    """Return whether this is the moment of the trouble, and this rank has not had it in an earlier life."""
    mark = Path(f"trouble-{os.environ['RANK']}")
    if os.environ.get("TROUBLE") != moment or mark.exists():
        return False
    mark.touch()
    return True


def die_if_due(moment):
    if os.environ["RANK"] == "1" and is_due(moment):
        signal.raise_signal(signal.SIGKILL)


def wait_for_sigterm_if_due():
    reader, writer = os.pipe()
    os.set_blocking(writer, False)
    signal.set_wakeup_fd(writer)
    if is_due("signal"):
        while os.read(reader, 1)[0] != signal.SIGTERM:
            pass
    signal.set_wakeup_fd(-1)


def fit():
    """Train in the current folder, and return the weights, or ``None`` if a signal has ended the run."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 16), nn.Dropout(0.5), nn.Linear(16, 1))
    die_if_due("before set-up")
    optimizer = zero.ZeroOptimizer(model, torch.optim.AdamW(model.parameters()), stage=3, param_persistence_threshold=0)
    trainer = Engine(lambda _, batch: model(batch).square().mean())
    zero.ZeroUpdate(optimizer, accumulation_steps=2).attach(trainer)
    evaluator = Engine(lambda _, batch: model(batch).sum().item())
    zero.ZeroJoin(model).attach(evaluator)
    torch.manual_seed(dist.get_rank())
    loader = DataLoader(Noise(), 2, shuffle=True, num_workers=1, multiprocessing_context="fork")
    trainer.add_event_handler(Events.EPOCH_COMPLETED, lambda: evaluator.run(loader))
    evaluator.add_event_handler(Events.ITERATION_COMPLETED(once=1), wait_for_sigterm_if_due)
    trainer.add_event_handler(Events.ITERATION_STARTED(once=EPOCH_LENGTH + 2), lambda: die_if_due("after set-up"))

    @trainer.on(Events.STARTED)
    def note_the_beginning():
        with open(f"began-{dist.get_rank()}", "a") as file:
            print(trainer.state.iteration, file=file)

    to_save = {"model": model, "optimizer": optimizer, "trainer": trainer}
    checkpoint = zero.Checkpoint(to_save, zero.ShardedSaver("runs/a"))
    if os.environ.get("TROUBLE") == "after set-up":
        checkpoint.attach(trainer, Events.EPOCH_COMPLETED)
    names = {"checkpoint": checkpoint, "trainer": trainer, "loader": loader}
    exec(printed("resuming.md", "checkpoint.interrupted"), names | {"Events": Events, "Path": Path, "signal": signal})
    if checkpoint.interrupted:
        return None
    return {name: value.tolist() for name, value in model.state_dict().items()}


def unbroken(folder):
    folder.mkdir(exist_ok=True)
    earlier = Path.cwd()
    os.chdir(folder)
    try:
        return fit()
    finally:
        os.chdir(earlier)


def outcome(folder, size):
    """Return, for each rank, the iterations at which its lives began and the weights with which it ended."""
    began = [[int(line) for line in (folder / f"began-{rank}").read_text().split()] for rank in range(size)]
    return began, [torch.load(folder / f"weights-{rank}") for rank in range(size)]


def _train(local_rank):
    assert local_rank == idist.get_rank() % int(os.environ["LOCAL_WORLD_SIZE"])
    if (weights := fit()) is not None:
        torch.save(weights, f"weights-{idist.get_rank()}")


def main():
    open_link = Connection._open_link

    def open_link_unless_killed(*args):
        die_if_due("during set-up")  # The ranks have found each other, and the others now wait in gloo.
        return open_link(*args)

    Connection._open_link = open_link_unless_killed
    die_if_due("before the process group")
    with idist.Parallel(backend="gloo") as parallel:
        parallel.run(_train)
