"""Segment volumes with MONAI, and validate with a sliding window on volumes that differ in number and size.

torchrun --nproc-per-node 2 examples/recipes/sliding_window.py
"""

from pathlib import Path

import ignite.distributed as idist
import torch
from ignite.engine import Events, create_supervised_trainer
from monai.inferers import sliding_window_inference
from monai.losses import DiceLoss
from monai.metrics import DiceMetric
from monai.networks.nets import UNet

import ignite_zero as zero

WINDOW = (16, 16, 16)


def make_volume(index, depth):
    """Return a noisy image of a ball, and the ball's mask."""
    generator = torch.Generator().manual_seed(index)
    shape = torch.tensor([16, 16, depth])
    grid = torch.stack(torch.meshgrid(*map(torch.arange, shape), indexing="ij"), dim=-1)
    centre = shape * (0.3 + 0.4 * torch.rand(3, generator=generator))
    mask = ((grid - centre).norm(dim=-1) < 5).float()[None]
    return mask + 0.5 * torch.randn(mask.shape, generator=generator), mask


def training(local_rank, output):
    rank = idist.get_rank()
    device = idist.device()
    output.mkdir(parents=True, exist_ok=True)
    torch.manual_seed(0)
    patches = [make_volume(index, depth=16) for index in range(16)]
    loader = idist.auto_dataloader(patches, batch_size=2 * idist.get_world_size())
    volumes = [make_volume(100 + index, depth=16 + 8 * index) for index in range(2 * idist.get_world_size() + 1)]

    model = UNet(spatial_dims=3, in_channels=1, out_channels=1, channels=(8, 16, 32), strides=(2, 2))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5, momentum=0.9)
    # Under DDP: model = idist.auto_model(model)
    optimizer = zero.ZeroOptimizer(model, optimizer, stage=3)

    trainer = create_supervised_trainer(model, optimizer, DiceLoss(sigmoid=True), device=device)
    trainer.state.best_dice = 0.0

    @trainer.on(Events.EPOCH_COMPLETED)
    @torch.no_grad()
    def validate():
        model.eval()
        metric = DiceMetric()
        for image, mask in volumes[rank :: idist.get_world_size()]:
            logits = sliding_window_inference(image[None].to(device), WINDOW, sw_batch_size=2, predictor=model)
            metric(logits > 0, mask[None].to(device))
        dice = metric.aggregate().item()  # This gathers the scores of all ranks.
        if rank == 0:
            print(f"epoch {trainer.state.epoch}: Dice {dice:.3f}")
            if dice > trainer.state.best_dice:
                trainer.state.best_dice = dice
                torch.save(getattr(model, "module", model).state_dict(), output / "best.pt")
        idist.barrier()

    trainer.run(loader, max_epochs=3)


if __name__ == "__main__":
    with idist.Parallel(backend="nccl" if torch.cuda.is_available() else "gloo") as parallel:
        parallel.run(training, Path("runs/sliding_window"))
