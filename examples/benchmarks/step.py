"""Step time, memory and traffic of several systems that train the same transformer on CPU ranks.

    python examples/benchmarks/step.py ddp fsdp2-3 stage-3 stage-3-sockets

All systems stay alive and take one step each in turn, so a machine whose speed drifts slows them alike. Time is also
given as a ratio to the first system in the same turn. At the default size allow 4 GB of memory for each system.

Memory is the fullest rank's resident peak, construction included, above what it held before building the model.
Traffic is what a rank writes to sockets in a step. The losses must agree. The deepspeed systems need that package.
"""

import argparse
import contextlib
import functools
import importlib
import importlib.util
import json
import multiprocessing
import os
import re
import statistics
import time
from pathlib import Path

import torch
import torch.distributed as dist
import workload
from torch.nn.parallel import DistributedDataParallel

import ignite_zero as zero

WARM_UP = 2


def ddp(model):
    return DistributedDataParallel(model, gradient_as_bucket_view=True), workload.adamw(model)


def torch_zero(model):
    from torch.distributed.optim import ZeroRedundancyOptimizer

    options = {"parameters_as_bucket_view": True, "lr": 1e-4, "fused": True}
    optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.AdamW, **options)
    return DistributedDataParallel(model, gradient_as_bucket_view=True), optimizer


def fsdp2(model, stage):
    from torch.distributed.fsdp import fully_shard

    for unit in (*model.layers, model.embedding, model.head, model):
        fully_shard(unit, reshard_after_forward=stage == 3)
    return model, workload.adamw(model)


def deepspeed(model, stage):
    import deepspeed

    # Buckets of one layer. The defaults hold the whole model, which is slower and shards next to nothing.
    layer = max(sum(weight.numel() for weight in unit.parameters()) for unit in (model.layers[0], model.head))
    settings = {"stage": stage, "reduce_bucket_size": layer, "allgather_bucket_size": layer}
    settings |= {"prefetch_bucket_size": layer, "max_live_parameters": 2 * layer, "max_reuse_distance": 0}
    config = {"zero_optimization": settings, "train_micro_batch_size_per_gpu": 1, "gradient_clipping": 0}
    return deepspeed.initialize(model=model, optimizer=workload.adamw(model), config=config)[0], None


def ours(model, **settings):
    return model, zero.ZeroOptimizer(model, workload.adamw(model), device="cpu", **settings)


SYSTEMS = {"ddp": ddp, "torch-zero": torch_zero}
for _stage in (1, 2, 3):
    SYSTEMS[f"stage-{_stage}"] = functools.partial(ours, stage=_stage)
    SYSTEMS[f"stage-{_stage}-sockets"] = functools.partial(ours, stage=_stage, shared_memory=False)
    SYSTEMS[f"deepspeed-{_stage}"] = functools.partial(deepspeed, stage=_stage)
    if _stage > 1:
        SYSTEMS[f"fsdp2-{_stage}"] = functools.partial(fsdp2, stage=_stage)


def bytes_written():
    return int(re.search(r"wchar: (\d+)", Path("/proc/self/io").read_text())[1])


def take_step(model, optimizer, step, tokens):
    if optimizer is not None:
        return workload.train_step(model, optimizer, step, tokens)
    loss = workload.loss_of(model, step, dist.get_rank(), tokens)  # DeepSpeed's engine is its own optimizer.
    model.backward(loss)
    model.step()
    return loss.detach()


def load_code(system):
    """Import and run the libraries once. They take memory at their first use, and that is nobody's model state."""
    os.environ.update(CUDA_VISIBLE_DEVICES="", LOCAL_SIZE=os.environ["LOCAL_WORLD_SIZE"])
    importlib.import_module("deepspeed" if system.startswith("deepspeed") else "torch.distributed.fsdp")
    small = workload.Transformer(64, 1)
    workload.train_step(small, workload.adamw(small), 0, 16)


def take_turns(system, options, pipe):
    """Take a step whenever it is this system's turn, and return this rank's figures.

    Rank 0 hears of each turn through ``pipe``, and answers with the step's seconds. The other ranks wait for rank 0.
    """
    load_code(system)
    workload.reset_peak()
    baseline = workload.resident_bytes()
    torch.manual_seed(0)
    model, optimizer = SYSTEMS[system](workload.Transformer(options.width, options.depth))
    leads = dist.get_rank() == 0
    seconds = None  # The first message only says that the system is ready.
    sent = []
    for step in range(WARM_UP + options.steps):
        if leads:
            pipe.send(seconds)
            pipe.recv()
        dist.barrier()
        start = time.perf_counter()
        written = bytes_written()
        loss = take_step(model, optimizer, step, options.tokens)
        dist.barrier()
        seconds = time.perf_counter() - start
        sent.append(bytes_written() - written)
    if leads:
        pipe.send(seconds)
    peak = workload.peak_resident_bytes() - baseline
    dist.barrier()
    return {"peak": peak, "sent": statistics.median(sent[WARM_UP:]), "loss": loss.item()}


def measure(options):
    """Yield each system's figures. Memory and traffic are in bytes for each parameter."""
    with contextlib.ExitStack() as stack:
        jobs = []
        for system in options.systems:
            pipe, theirs = multiprocessing.Pipe()
            job = stack.enter_context(workload.Launch(take_turns, options.ranks, system, options, theirs))
            jobs.append((job, pipe, []))
        for job, pipe, _ in jobs:
            job.receive([pipe])
        for _ in range(WARM_UP + options.steps):
            for job, pipe, seconds in jobs:
                pipe.send("step")
                seconds += job.receive([pipe])
        outcomes = [(job.results(), seconds[WARM_UP:]) for job, _, seconds in jobs]

    parameters = workload.count_parameters(options.width, options.depth)
    _, first_systems_seconds = outcomes[0]
    for system, (ranks, seconds) in zip(options.systems, outcomes):
        yield {
            "system": system,
            "seconds": statistics.median(seconds),
            "ratio": statistics.median(own / first for own, first in zip(seconds, first_systems_seconds)),
            "peak": max(rank["peak"] for rank in ranks) / parameters,
            "sent": statistics.mean(rank["sent"] for rank in ranks) / parameters,
            "loss": statistics.mean(rank["loss"] for rank in ranks),
        }


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("systems", nargs="*", help=f"any of {', '.join(sorted(SYSTEMS))}")
    parser.set_defaults(systems=["ddp", "stage-1", "stage-2", "stage-3"])
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--tokens", type=int, default=64, help="for each rank and step")
    parser.add_argument("--width", type=int, default=768)
    parser.add_argument("--depth", type=int, default=8)
    parser.add_argument("--steps", type=int, default=9, help=f"timed steps, after {WARM_UP} that are not")
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    for system in options.systems:
        if system not in SYSTEMS:
            parser.error(f"there is no system {system!r}; choose from {', '.join(sorted(SYSTEMS))}")
        if system.startswith("deepspeed") and not importlib.util.find_spec("deepspeed"):
            parser.error(f"{system} needs DeepSpeed: DS_BUILD_OPS=0 pip install --no-build-isolation deepspeed")

    rows = list(measure(options))
    if options.json:
        print(json.dumps(rows))
        return
    print(f"{workload.count_parameters(options.width, options.depth):,} parameters on {options.ranks} ranks")
    print(f"{'':16} s/step {'x ' + options.systems[0]:>12}  peak B/param  sent B/param      loss")
    for row in rows:
        print("{system:16} {seconds:6.3f} {ratio:12.2f} {peak:13.1f} {sent:13.1f} {loss:9.5f}".format(**row))


if __name__ == "__main__":
    main()
