"""Does automatic placement train wherever the default does, when batches vary in length?

    python examples/benchmarks/lengths.py --gib 24 --ranks 16 --longest 4096

One GPU plays the first rank of a Llama on torch's fake process group, so the memory is real and the values are not.
Each seed draws a sequence of lengths. It runs under "auto", and under the default too if it runs out of memory there.
"""

import argparse
import gc
import random
import sys

import llama
import torch
import torch.distributed as dist
from torch.nn import functional
from torch.testing._internal.distributed.fake_pg import FakeStore

import ignite_zero as zero

AUTO = {
    "weights": {"max_live_parameters": "auto"},
    "offload": {"offload_optimizer": "auto", "offload_params": "auto"},
}


def train(options, lengths, settings):
    """Return the GiB that a step gathers, on average."""
    shape = llama.SIZES[options.size]
    with zero.Init(precision="bf16", device="cuda", **settings), torch.device("cuda"):
        model = llama.Llama(shape, recompute=True)
    optimizer = zero.ZeroOptimizer(model, torch.optim.AdamW(model.parameters()), max_grad_norm=1.0)
    for length in lengths:
        text = torch.randint(shape.vocabulary, (1, length), device="cuda")
        functional.cross_entropy(model(text).float().flatten(end_dim=1), text.flatten()).backward()
        optimizer.step()
        optimizer.zero_grad()
    return zero.memory_stats(model)["moved"]["gathered"] / len(lengths) / 2**30


def attempt(options, lengths, settings):
    """Return what ``train`` does, or ``None`` if it runs out of memory."""
    gc.collect()
    torch.cuda.empty_cache()
    try:
        return train(options, lengths, settings)
    except torch.OutOfMemoryError:
        return None


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--size", choices=llama.SIZES, default="8b")
    parser.add_argument("--gib", type=float, default=24, help="the part of the GPU to use")
    parser.add_argument("--ranks", type=int, default=16)
    parser.add_argument("--longest", type=int, default=4096, help="tokens; the shortest batch has a quarter of them")
    parser.add_argument("--steps", type=int, default=8)
    parser.add_argument("--seeds", type=int, default=20)
    parser.add_argument("--auto", choices=AUTO, default="weights")
    options = parser.parse_args()

    dist.init_process_group("fake", rank=0, world_size=options.ranks, store=FakeStore())
    excess = torch.cuda.mem_get_info()[0] - int(options.gib * 2**30)
    _rest_of_the_gpu = torch.empty(max(excess, 0), dtype=torch.uint8, device="cuda")  # held, so that --gib is left
    failures = 0
    for seed in range(options.seeds):
        draw = random.Random(seed)
        lengths = [draw.randint(options.longest // 4, options.longest) for _ in range(options.steps)]
        gathered = attempt(options, lengths, AUTO[options.auto])
        if gathered is not None:
            outcome = f"trains, and gathers {gathered:.1f} GiB a step"
        elif attempt(options, lengths, {}) is None:
            outcome = "runs out of memory, as the default does"
        else:
            outcome = "RUNS OUT OF MEMORY where the default trains"
            failures += 1
        print(f"seed {seed}: {outcome}; lengths {lengths}", flush=True)
    print(f"{failures} of {options.seeds} sequences run out of memory only under automatic placement")
    return failures > 0


if __name__ == "__main__":
    sys.exit(main())
