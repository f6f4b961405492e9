"""Segment 3-D volumes with MONAI: a sharded UNet under SupervisedTrainer, validated with a sliding window.

    python examples/segmentation.py --ranks 2

Stop it with SIGTERM, or kill it, and run the same command again: it ends as a run that was never stopped.
"""

import argparse
import os
import signal
from pathlib import Path

import ignite.distributed as idist
import torch
from ignite.engine import Events
from ignite.handlers import global_step_from_engine
from monai import data, handlers, transforms
from monai.engines import SupervisedEvaluator, SupervisedTrainer
from monai.inferers import SlidingWindowInferer
from monai.losses import DiceLoss
from monai.networks.nets import UNet
from monai.utils import set_determinism

import ignite_zero as zero

KEYS = ("image", "label")
PATCH = (16, 16, 16)


def make_volumes(count, seed):
    """Return volumes of a ball in noise. They differ in depth, as scans do, and so in their numbers of windows."""
    random = torch.Generator().manual_seed(seed)
    volumes = []
    for index in range(count):
        shape = torch.tensor([24, 24, 16 + 8 * (index % 3)])
        grid = torch.stack(torch.meshgrid(*map(torch.arange, shape), indexing="ij"), -1)
        centre = shape * (0.3 + 0.4 * torch.rand(3, generator=random))
        label = ((grid - centre).norm(dim=-1) < 5 + 3 * torch.rand((), generator=random)).float()[None]
        volumes.append({"image": label + 0.7 * torch.randn(label.shape, generator=random), "label": label})
    return volumes


def make_model():
    return UNet(3, 1, 1, channels=(8, 32, 128), strides=(2, 2), num_res_units=1)


def make_evaluator(model, volumes):
    return SupervisedEvaluator(
        idist.device(),
        data.DataLoader(data.Dataset(volumes)),
        model,
        inferer=SlidingWindowInferer(PATCH, sw_batch_size=2),
        postprocessing=transforms.AsDiscreted("pred", threshold=0.0),
        key_val_metric={"dice": handlers.MeanDice(output_transform=handlers.from_engine(["pred", "label"]))},
    )


def train(_, args):
    rank = idist.get_rank()
    size = idist.get_world_size()
    set_determinism(rank)
    model = make_model()
    optimizer = zero.ZeroOptimizer(model, torch.optim.AdamW(model.parameters(), 1e-2), stage=args.stage or "auto")

    # Each rank validates its own volumes, with no padding.
    evaluator = make_evaluator(model, make_volumes(2 * size + 1, seed=1)[rank::size])

    augment = [transforms.RandSpatialCropd(KEYS, PATCH), transforms.RandFlipd(KEYS, prob=0.5)]
    dataset = data.Dataset(make_volumes(args.volumes, seed=0), transforms.Compose(augment))
    loader = data.DataLoader(dataset, batch_size=2, sampler=data.DistributedSampler(dataset) if size > 1 else None)
    validation = handlers.ValidationHandler(1, evaluator)
    trainer = SupervisedTrainer(
        idist.device(), args.epochs, loader, model, optimizer, DiceLoss(sigmoid=True), train_handlers=[validation]
    )

    @evaluator.on(Events.COMPLETED)
    def report():
        if rank == 0:
            print(f"epoch {trainer.state.epoch}: Dice {evaluator.state.metrics['dice']:.4f}", flush=True)

    epoch = global_step_from_engine(trainer, Events.EPOCH_COMPLETED)
    best = zero.Checkpoint({"model": model}, args.out, "best", score_name="dice", global_step_transform=epoch)
    best.attach(evaluator, Events.COMPLETED)
    last = zero.Checkpoint({"model": model, "optimizer": optimizer, "trainer": trainer, "best": best}, args.out)
    last.attach(trainer, Events.EPOCH_COMPLETED, on_signal=signal.SIGTERM)

    resumed = last.resume()
    if resumed and rank == 0:
        print(f"resuming from {resumed}", flush=True)
    trainer.run()
    if rank == 0:
        print(f"stopped at {last.last_checkpoint}" if last.interrupted else f"the best is {best.last_checkpoint}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--ranks", type=int, default=2, help="processes to start, unless torchrun has")
    parser.add_argument("--stage", type=int, choices=(1, 2, 3), help="by default it is chosen automatically")
    parser.add_argument("--epochs", type=int, default=6)
    parser.add_argument("--volumes", type=int, default=32, help="training volumes in all")
    parser.add_argument("--out", type=Path, default=Path("runs/segmentation"))
    args = parser.parse_args()
    backend = "nccl" if torch.cuda.is_available() else "gloo"
    with idist.Parallel(backend, nproc_per_node=None if "RANK" in os.environ else args.ranks) as parallel:
        parallel.run(train, args)
