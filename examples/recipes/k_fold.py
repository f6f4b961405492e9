"""Cross-validate a classifier with Ignite's own trainer, evaluator and checkpoints. Each fold has a new model.

torchrun --nproc-per-node 2 examples/recipes/k_fold.py
"""

from pathlib import Path

import ignite.distributed as idist
import torch
from ignite.engine import Events, create_supervised_evaluator, create_supervised_trainer
from ignite.handlers import Checkpoint, DiskSaver
from ignite.metrics import Accuracy
from torch import nn
from torch.utils.data import DataLoader, Subset, TensorDataset

import ignite_zero as zero

FOLDS = 3
SAMPLES = 387


def train_fold(fold, dataset, output):
    """Train on all samples outside the fold. Return the accuracy on those inside it."""
    device = idist.device()
    held_out = [index for index in range(SAMPLES) if index % FOLDS == fold]
    others = [index for index in range(SAMPLES) if index % FOLDS != fold]
    train_loader = idist.auto_dataloader(Subset(dataset, others), batch_size=64, drop_last=True)
    # No sample is repeated to even the ranks out, so one rank may have a batch more than another.
    own_share = held_out[idist.get_rank() :: idist.get_world_size()]
    validation_loader = DataLoader(Subset(dataset, own_share), batch_size=32)

    model = nn.Sequential(nn.Linear(16, 64), nn.GELU(), nn.Linear(64, 64), nn.GELU(), nn.Linear(64, 4))
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-2)
    # Under DDP: model = idist.auto_model(model)
    optimizer = zero.ZeroOptimizer(model, optimizer, stage=3)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, step_size=1, gamma=0.5)

    trainer = create_supervised_trainer(model, optimizer, nn.CrossEntropyLoss(), device=device)
    evaluator = create_supervised_evaluator(model, {"accuracy": Accuracy(device=device)}, device=device)
    trainer.add_event_handler(Events.EPOCH_COMPLETED, lambda: scheduler.step())
    trainer.add_event_handler(Events.EPOCH_COMPLETED, lambda: evaluator.run(validation_loader))
    saver = DiskSaver(output, require_empty=False)
    trainer.add_event_handler(Events.COMPLETED, Checkpoint({"model": model}, saver, filename_prefix=f"fold{fold}"))
    trainer.run(train_loader, max_epochs=2)
    return evaluator.state.metrics["accuracy"]


def training(local_rank, output):
    torch.manual_seed(0)
    inputs = torch.randn(SAMPLES, 16)
    dataset = TensorDataset(inputs, inputs[:, :4].argmax(dim=1))
    for fold in range(FOLDS):
        accuracy = train_fold(fold, dataset, output)
        if idist.get_rank() == 0:
            print(f"fold {fold}: accuracy {accuracy:.3f}")


if __name__ == "__main__":
    with idist.Parallel(backend="nccl" if torch.cuda.is_available() else "gloo") as parallel:
        parallel.run(training, Path("runs/k_fold"))
