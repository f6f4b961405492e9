"""Train a GAN to draw points on a circle. It has two models and two optimizers, and rank 0 alone draws samples.

torchrun --nproc-per-node 2 examples/recipes/gan.py
"""

import math
from pathlib import Path

import ignite.distributed as idist
import torch
from ignite.engine import Engine, Events
from torch import nn
from torch.nn.functional import softplus

import ignite_zero as zero

NOISE = 8


def training(local_rank, output):
    rank = idist.get_rank()
    device = idist.device()
    output.mkdir(parents=True, exist_ok=True)
    torch.manual_seed(0)
    angles = 2 * math.pi * torch.rand(512)
    loader = idist.auto_dataloader(torch.stack([angles.cos(), angles.sin()], dim=1), batch_size=64)

    generator = nn.Sequential(nn.Linear(NOISE, 64, bias=False), nn.BatchNorm1d(64), nn.GELU(), nn.Linear(64, 2))
    generator_optimizer = torch.optim.Adam(generator.parameters(), lr=2e-3, betas=(0.5, 0.999))
    # Under DDP: generator = idist.auto_model(generator)
    generator_optimizer = zero.ZeroOptimizer(generator, generator_optimizer, stage=3)

    critic = nn.Sequential(nn.Linear(2, 64), nn.GELU(), nn.Linear(64, 64), nn.GELU(), nn.Linear(64, 1))
    critic_optimizer = torch.optim.Adam(critic.parameters(), lr=2e-3, betas=(0.5, 0.999))
    # Under DDP: critic = idist.auto_model(critic)
    critic_optimizer = zero.ZeroOptimizer(critic, critic_optimizer, stage=3)

    torch.manual_seed(1 + rank)

    def step(engine, real):
        generator.train()
        fake = generator(torch.randn(len(real), NOISE, device=device))

        critic.zero_grad()
        softplus(-critic(real.to(device))).mean().backward()
        softplus(critic(fake.detach())).mean().backward()
        critic_optimizer.step()

        generator.zero_grad()
        softplus(-critic(fake)).mean().backward()
        generator_optimizer.step()

    trainer = Engine(step)

    @trainer.on(Events.EPOCH_COMPLETED)
    @torch.no_grad()
    def sample_and_save():
        if rank == 0:
            plain_generator = getattr(generator, "module", generator).eval()
            radius = plain_generator(torch.randn(256, NOISE, device=device)).norm(dim=1)
            print(f"epoch {trainer.state.epoch}: the samples' mean radius is {radius.mean():.3f}")
            torch.save(plain_generator.state_dict(), output / "generator.pt")
            torch.save(getattr(critic, "module", critic).state_dict(), output / "critic.pt")
        idist.barrier()

    trainer.run(loader, max_epochs=3)


if __name__ == "__main__":
    with idist.Parallel(backend="nccl" if torch.cuda.is_available() else "gloo") as parallel:
        parallel.run(training, Path("runs/gan"))
