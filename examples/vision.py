"""Classify noisy shapes with Ignite's stock trainer and evaluator, an average of the weights, and a best checkpoint.

    python examples/vision.py

Against a DDP script, ZeroOptimizer replaces idist.auto_model, and Checkpoint is ignite_zero's.
"""

import argparse
import os
import sys
from pathlib import Path

import ignite.distributed as idist
import torch
from ignite.engine import Events, create_supervised_evaluator, create_supervised_trainer
from ignite.handlers import DiskSaver, EMAHandler, TerminateOnNan, global_step_from_engine
from ignite.metrics import Accuracy
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, Subset, TensorDataset

import ignite_zero as zero


def make_shapes(count, seed):
    """Return discs, rings, squares and crosses of random place and size on 24 x 24 pixels of noise."""
    random = torch.Generator().manual_seed(seed)
    labels = torch.randint(4, (count,), generator=random)
    column, row, radius = torch.rand(3, count, 1, 1, generator=random)
    x = ((torch.arange(24.0) - 8 - 8 * column) / (4 + 3 * radius)).abs()
    y = ((torch.arange(24.0)[:, None] - 8 - 8 * row) / (4 + 3 * radius)).abs()
    distance = torch.hypot(x, y)
    disc = distance < 1
    ring = disc & (distance > 0.6)
    square = torch.maximum(x, y) < 1
    cross = square & (torch.minimum(x, y) < 0.3)
    shapes = torch.stack([disc, ring, square, cross])
    images = shapes[labels, torch.arange(count)] + 0.4 * torch.randn(count, 24, 24, generator=random)
    return TensorDataset(images[:, None], labels)


def make_model():
    def block(inputs, outputs):
        return nn.Sequential(nn.Conv2d(inputs, outputs, 3, 2, 1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU())

    return nn.Sequential(
        block(1, 32), block(32, 96), block(96, 128), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(128, 4)
    )


def training(local_rank, args):
    rank = idist.get_rank()
    ranks = idist.get_world_size()
    device = idist.device()
    torch.set_num_threads(max(1, torch.get_num_threads() // idist.get_nproc_per_node()))
    torch.manual_seed(0)
    train = make_shapes(args.images, seed=0)
    validation = make_shapes(args.images // 4 + 1, seed=1)
    sampler = DistributedSampler(train, ranks, rank)
    # DistributedSampler would repeat images to even out the ranks, which bends the metric.
    validation_loader = DataLoader(Subset(validation, range(rank, len(validation), ranks)), batch_size=64)

    model = make_model()
    optimizer = zero.ZeroOptimizer(model, torch.optim.AdamW(model.parameters(), lr=3e-3), stage=args.stage or "auto")
    trainer = create_supervised_trainer(model, optimizer, nn.CrossEntropyLoss(), device)
    trainer.add_event_handler(Events.EPOCH_STARTED, lambda: sampler.set_epoch(trainer.state.epoch))
    trainer.add_event_handler(Events.ITERATION_COMPLETED, TerminateOnNan())

    ema = EMAHandler(model, momentum=0.1, handle_buffers="update")
    ema.attach(trainer)
    evaluator = create_supervised_evaluator(ema.ema_model, {"accuracy": Accuracy()}, device)
    best = zero.Checkpoint(
        {"model": ema.ema_model},
        DiskSaver(args.output, require_empty=False),
        filename_prefix="best",
        score_name="accuracy",
        global_step_transform=global_step_from_engine(trainer),
    )
    evaluator.add_event_handler(Events.COMPLETED, best)

    @trainer.on(Events.EPOCH_COMPLETED)
    def validate():
        accuracy = evaluator.run(validation_loader).metrics["accuracy"]
        if rank == 0:
            print(f"epoch {trainer.state.epoch}: loss {trainer.state.output:.3f}, accuracy {accuracy:.3f}", flush=True)

    trainer.run(DataLoader(train, batch_size=32, sampler=sampler), max_epochs=args.epochs)

    if rank == 0 and best.last_checkpoint:  # The file is plain PyTorch's.
        plain = make_model().eval()
        plain.load_state_dict(torch.load(best.last_checkpoint, weights_only=True))
        images, labels = validation.tensors
        with torch.no_grad():
            accuracy = (plain(images).argmax(1) == labels).float().mean()
        print(f"{best.last_checkpoint} in a plain model: accuracy {accuracy:.3f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--stage", type=int, choices=(1, 2, 3), help="by default it is chosen automatically")
    parser.add_argument("--epochs", type=int, default=4)
    parser.add_argument("--images", type=int, default=4096, help="to train on; a quarter as many more validate")
    parser.add_argument("--ranks", type=int, default=min(2, torch.cuda.device_count()) or 2, help="without torchrun")
    parser.add_argument("--output", type=Path, default=Path("runs/vision"), help="the folder for the best model")
    args = parser.parse_args()
    if min(args.epochs, args.images, args.ranks) < 1:
        sys.exit("error: --epochs, --images and --ranks must be at least 1.")
    backend = "nccl" if torch.cuda.is_available() else "gloo"
    with idist.Parallel(backend=backend, nproc_per_node=None if "WORLD_SIZE" in os.environ else args.ranks) as parallel:
        parallel.run(training, args)


if __name__ == "__main__":
    main()
