"""How the library scales with ranks, parameters, tensors and steps.

    python examples/benchmarks/scale.py ranks growth steady

ranks   Lays a 70B model out on 1,024 ranks and takes steps as one of them. The model is on the meta device and the
        process group is torch's fake one, so sizes and counts are real, and no value or message is.
growth  The step time with ten times the parameters in as many tensors, and with ten times the tensors.
steady  Resident memory over 2,000 steps.
"""

import argparse
import json
import statistics
import time

import torch
import torch.distributed as dist
import workload
from torch import nn

import ignite_zero as zero

STATE = ("weights", "gradients", "optimizer")


def lay_out(options, threshold):
    """Return the figures of one rank of the fake group, with this ``param_persistence_threshold``."""
    from torch.testing._internal.distributed import fake_pg  # noqa: F401  (registers the backend in older releases)

    dist.init_process_group("fake", rank=options.world // 2, world_size=options.world, store=dist.HashStore())
    with torch.device("meta"):
        model = workload.Transformer(options.width, options.depth)
    parameters = sum(parameter.numel() for parameter in model.parameters())
    start = time.perf_counter()
    settings = {"stage": 3, "device": "meta", "param_persistence_threshold": threshold}
    optimizer = zero.ZeroOptimizer(model, torch.optim.AdamW(model.parameters()), **settings)
    set_up = time.perf_counter() - start
    for step in range(3):  # the third is the first that repeats another
        before = zero.memory_stats(model)
        workload.train_step(model, optimizer, step, 64, "meta")
    after = zero.memory_stats(model)
    state = sum(after["device"][kind]["peak"] for kind in STATE)
    figures = {
        "gathered": after["moved"]["gathered"] - before["moved"]["gathered"],
        "reduced": after["moved"]["reduced"] - before["moved"]["reduced"],
        "world": options.world,
        "parameters": parameters,
        "set_up": set_up,
        "state": state,
        "ratio": state / (16 * parameters / options.world),
        "peak": after["device"]["total"]["peak"],
        "meetings": after["meetings"] - before["meetings"],
        "rounds": len(optimizer._core.group.connection.link.distances()),
        "threshold": threshold,
    }
    optimizer.destroy(keep_weights=False)
    dist.destroy_process_group()
    return figures


def many_ranks(options):
    """Yield the figures and their text, with the default threshold and with none.

    By default small parameters stay whole on every rank, which shows once a shard is a thousandth of the model.
    """
    text = (
        "{parameters:,} parameters on {world:,} ranks, param_persistence_threshold={threshold:,}\n"
        "  set up in {set_up:.1f} s\n"
        "  a rank's state: {state:,} bytes, {ratio:.4f} x 16 bytes x parameters / ranks; with buffers {peak:,}\n"
        "  a step: {meetings} meetings of {rounds} rounds each; {gathered:,} bytes gathered, {reduced:,} reduced"
    )
    for threshold in (zero.ZeroConfig().param_persistence_threshold, 0):
        yield lay_out(options, threshold), text


def time_in_turns(stage, shapes, steps):
    """Return the median step time of each stack of layers. They take turns, so a drift in speed hits them alike."""
    runs = []
    for layers, hidden in shapes:
        blocks = (nn.Sequential(nn.Linear(64, hidden), nn.Tanh(), nn.Linear(hidden, 64)) for _ in range(layers))
        model = nn.Sequential(*(nn.Sequential(block, nn.LayerNorm(64)) for block in blocks))
        settings = {"stage": stage, "device": "cpu", "param_persistence_threshold": 0}
        runs.append((model, zero.ZeroOptimizer(model, workload.adamw(model), **settings), []))
    for _ in range(2 + steps):
        for model, optimizer, seconds in runs:
            dist.barrier()
            start = time.perf_counter()
            model(torch.randn(16, 64))[:, 0].mean().backward()
            optimizer.step()
            optimizer.zero_grad()
            seconds.append(time.perf_counter() - start)
    return [statistics.median(seconds[2:]) for _, _, seconds in runs]


def growth(options):
    """Yield each stage's figures and their text."""
    text = (
        "stage {stage}: {base:.3f} s a step; x {parameters:.1f} with ten times the parameters, "
        "x {tensors:.1f} with ten times the tensors, x {both:.1f} with ten times both"
    )
    shapes = {
        "base": (options.layers, options.hidden),
        "parameters": (options.layers, 10 * options.hidden),
        "tensors": (10 * options.layers, max(1, options.hidden // 10)),
        "both": (10 * options.layers, options.hidden),
    }
    for stage in options.stages:
        times = workload.launch(time_in_turns, options.ranks, stage, list(shapes.values()), options.timed_steps)[0]
        seconds = dict(zip(shapes, times))
        base = seconds.pop("base")
        ratios = {name: value / base for name, value in seconds.items()}
        yield ratios | {"stage": stage, "base": base}, text


def sample_memory(stage, steps):
    """Return this rank's median resident bytes in the second tenth of the steps, and in the last."""
    model = workload.Transformer(64, 2)
    samples = []
    settings = {"stage": stage, "device": "cpu", "param_persistence_threshold": 0, "chunk_size": 50_000}
    optimizer = zero.ZeroOptimizer(model, workload.adamw(model), **settings)
    for step in range(steps):
        workload.train_step(model, optimizer, step, 16)
        samples.append(workload.resident_bytes())
    tenth = max(1, steps // 10)
    return statistics.median(samples[tenth : 2 * tenth]), statistics.median(samples[-tenth:])


def steady(options):
    """Yield each stage's figures and their text, from the rank that has grown most."""
    text = "stage {stage}: {early:.1f} MiB in the second tenth of {steps:,} steps, {late:.1f} MiB in the last"
    for stage in options.stages:
        results = workload.launch(sample_memory, options.ranks, stage, options.steps)
        early, late = max(results, key=lambda sizes: sizes[1] - sizes[0])
        yield {"stage": stage, "steps": options.steps, "early": early / 2**20, "late": late / 2**20}, text


PARTS = {"ranks": many_ranks, "growth": growth, "steady": steady}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="+", choices=list(PARTS))
    parser.add_argument("--world", type=int, default=1024, help="ranks: the size of the fake group")
    parser.add_argument("--width", type=int, default=8192, help="ranks: the transformer's")
    parser.add_argument("--depth", type=int, default=87, help="ranks: the transformer's")
    parser.add_argument("--ranks", type=int, default=2, help="growth, steady: real processes")
    parser.add_argument("--stages", type=int, nargs="+", default=[1, 2, 3], help="growth, steady")
    parser.add_argument("--layers", type=int, default=20, help="growth: of the smallest model")
    parser.add_argument("--hidden", type=int, default=2000, help="growth: of the smallest model")
    parser.add_argument("--timed-steps", type=int, default=15, help="growth")
    parser.add_argument("--steps", type=int, default=2000, help="steady: at least 2")
    parser.add_argument("--json", action="store_true", help="one object a line")
    options = parser.parse_args()
    for part in options.parts:
        for figures, text in PARTS[part](options):
            print(json.dumps(figures) if options.json else text.format(**figures), flush=True)


if __name__ == "__main__":
    main()
