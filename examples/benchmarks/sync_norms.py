"""The step of a model with 50 layers that normalise over all ranks, beside DDP, on two CPU ranks.

    python examples/benchmarks/sync_norms.py

SyncBatchNorm needs GPUs, so a layer with one collective in forward and one in backward stands in for it. The systems
take turns, and each figure is the median step as a multiple of DDP's.
"""

import argparse
import statistics
import time

import ignite.distributed as idist
import torch
from torch import nn
from torch.distributed.nn.functional import all_reduce

import ignite_zero as zero

WARM_UP = 3


class SynchronisedNorm(nn.Module):
    def __init__(self, channels):
        super().__init__()
        self.scale = nn.Parameter(torch.ones(channels, 1, 1))

    def forward(self, features):
        own = torch.stack([features.mean((0, 2, 3)), features.square().mean((0, 2, 3))])
        mean, square = all_reduce(own)[..., None, None] / idist.get_world_size()
        return (features - mean) * (square - mean.square() + 1e-5).rsqrt() * self.scale


def build(channels):
    torch.manual_seed(0)
    blocks = []
    for _ in range(50):
        convolution = nn.Conv2d(channels, channels, 3, padding=1)
        blocks.append(nn.Sequential(convolution, SynchronisedNorm(channels), nn.ReLU()))
    return nn.Sequential(*blocks)


def time_steps(system, options):
    model = build(options.channels)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3, momentum=0.9)
    if system == "ddp":
        model = nn.parallel.DistributedDataParallel(model)
    else:
        optimizer = zero.ZeroOptimizer(model, optimizer, stage=int(system[-1]))
    images = torch.randn(4, options.channels, 8, 8)
    seconds = []
    for _ in range(WARM_UP + options.steps):
        start = time.perf_counter()
        optimizer.zero_grad()
        model(images).square().mean().backward()
        optimizer.step()
        seconds.append(time.perf_counter() - start)
    if system != "ddp":
        optimizer.destroy(keep_weights=False)
    return seconds[WARM_UP:]


def run(local_rank, options):
    torch.set_num_threads(1)
    seconds = {"ddp": [], "stage 2": [], "stage 3": []}
    for _ in range(options.turns):
        for system in seconds:
            seconds[system] += time_steps(system, options)
            idist.barrier()
    medians = {system: statistics.median(times) for system, times in seconds.items()}
    if idist.get_rank() == 0:
        for system, median in medians.items():
            print(f"{system}: {1000 * median:.0f} ms, {median / medians['ddp']:.2f} x DDP")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--channels", type=int, default=128)
    parser.add_argument("--steps", type=int, default=6)
    parser.add_argument("--turns", type=int, default=3)
    with idist.Parallel(backend="gloo", nproc_per_node=2) as parallel:
        parallel.run(run, parser.parse_args())
