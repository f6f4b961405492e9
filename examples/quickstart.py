"""Train a small network sharded over two ranks. Run it again, with more epochs, and it resumes.

python examples/quickstart.py [EPOCHS]
"""

import sys

import ignite.distributed as idist
import torch
from ignite.engine import Engine, Events
from ignite.handlers import DiskSaver
from torch import nn
from torch.utils.data import TensorDataset

import ignite_zero as zero


def training(local_rank, epochs):
    torch.set_num_threads(1)  # The ranks share this machine's cores.
    torch.manual_seed(0)
    device = idist.device()
    x = torch.randn(2048, 16)
    loader = idist.auto_dataloader(TensorDataset(x, x.sin().sum(1, keepdim=True)), batch_size=64, shuffle=False)
    model = nn.Sequential(nn.Linear(16, 512), nn.GELU(), nn.Linear(512, 512), nn.GELU(), nn.Linear(512, 1))
    optimizer = zero.ZeroOptimizer(model, torch.optim.AdamW(model.parameters(), lr=2e-3), stage="auto")

    def loss(engine, batch):
        return nn.functional.mse_loss(model(batch[0].to(device)), batch[1].to(device))

    trainer = Engine(loss)
    zero.ZeroUpdate(optimizer, accumulation_steps=2).attach(trainer)

    @trainer.on(Events.EPOCH_COMPLETED)
    def report():
        if idist.get_rank() == 0:
            print(f"epoch {trainer.state.epoch}: loss {trainer.state.output:.3f}")

    to_save = {"model": model, "optimizer": optimizer, "trainer": trainer}
    checkpoint = zero.Checkpoint(to_save, DiskSaver("runs/quickstart", require_empty=False))
    trainer.add_event_handler(Events.EPOCH_COMPLETED, checkpoint)
    checkpoint.resume()
    trainer.run(loader, max_epochs=epochs)
    if idist.get_rank() == 0:
        print(f"trained for {trainer.state.epoch} epochs; the checkpoint is {checkpoint.last_checkpoint}")


if __name__ == "__main__":
    backend = "nccl" if torch.cuda.is_available() else "gloo"
    ranks = min(2, torch.cuda.device_count()) or 2
    with idist.Parallel(backend=backend, nproc_per_node=ranks) as parallel:
        parallel.run(training, int(sys.argv[1]) if len(sys.argv) > 1 else 5)
