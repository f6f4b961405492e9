"""Tokens per second and peak memory on one GPU, against plain PyTorch and FSDP2, and the largest model that trains.

    python examples/benchmarks/gpu.py

Every system computes in bf16 over fp32 weights with AdamW, in a process of its own. The default model has 1.2B
parameters and suits an 80 GB card; lower --depth and --tokens for a smaller one. The search for the largest model goes
down a list of depths with automatic placement over device and host, and stops at the first that trains. The whole
run ends within --minutes. With --device cpu it only shows that the command works.

ours-offload and fsdp2-offload keep all state on the host. ours-auto offloads only what does not fit, which by default
is nothing, so it is compared with plain.
"""

import argparse
import json
import os
import time

import torch
import workload
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, OffloadPolicy, fully_shard

import ignite_zero as zero

WARM_UP = 3
OURS = {
    "ours": {"stage": 2},
    "ours-offload": {"stage": 3, "offload_optimizer": "cpu", "offload_params": "cpu"},
    "ours-auto": {"stage": 3, "offload_optimizer": "auto", "offload_params": "auto"},
}
SYSTEMS = ["plain", "fsdp2", "ours", "fsdp2-offload", "ours-offload", "ours-auto"]
STATE_BYTES = 18  # bf16 weights; fp32 masters, gradients and two moments


def set_up(system, model, device):
    """Return the function to call as the model, and the optimizer."""
    if system in OURS:
        config = zero.ZeroConfig(precision="bf16", device=device, **OURS[system])
        return model, zero.ZeroOptimizer(model, torch.optim.AdamW(model.parameters(), lr=1e-4), config)
    if system == "plain":
        return torch.autocast(device.type, torch.bfloat16)(model.to(device)), workload.adamw(model)
    options = {
        "mesh": init_device_mesh(device.type, (1,)),
        "mp_policy": MixedPrecisionPolicy(torch.bfloat16, torch.float32),
        "offload_policy": CPUOffloadPolicy(device.type == "cuda") if system == "fsdp2-offload" else OffloadPolicy(),
    }
    for unit in (*model.layers, model):
        fully_shard(unit, **options)
    return model, workload.adamw(model)


def time_steps(model, optimizer, device, tokens, warm_up, steps):
    runtime = torch.get_device_module(device)
    for step in range(warm_up + steps):
        if step == warm_up:
            runtime.synchronize()
            start = time.perf_counter()
        loss = workload.train_step(model, optimizer, step, tokens, device)
    runtime.synchronize()
    tokens = max(1, tokens // workload.SEQUENCE) * min(tokens, workload.SEQUENCE)
    return {
        "tokens_per_second": steps * tokens / (time.perf_counter() - start),
        "device_peak": runtime.max_memory_allocated() if device.type == "cuda" else None,
        "host_peak": workload.peak_resident_bytes(),
        "loss": loss.item(),
    }


def compare(system, options):
    """Return one system's figures on the model that all systems train."""
    torch.manual_seed(0)
    with options.device:  # Random weights are drawn far sooner there.
        model = workload.Transformer(options.width, options.depth)
    model.cpu()
    if options.device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
    model, optimizer = set_up(system, model, options.device)
    return time_steps(model, optimizer, options.device, options.tokens, WARM_UP, options.steps)


def try_depth(depth, options):
    """Return the figures of a model of this depth under automatic placement."""
    with zero.Init(precision="bf16", device=options.device, **OURS["ours-auto"]), options.device:
        model = workload.Transformer(options.largest_width, depth)
    optimizer = zero.ZeroOptimizer(model, torch.optim.AdamW(model.parameters(), lr=1e-4))
    return time_steps(model, optimizer, options.device, options.largest_tokens, 2, 1)


def catching_out_of_memory(function, *args):
    try:
        return function(*args)
    except (MemoryError, torch.OutOfMemoryError):
        return {"failure": "out of memory"}


def attempt(function, case, options, deadline):
    """Return the figures of ``function(case, options)`` from a process of its own, or why it has failed."""
    backend = "nccl" if options.device.type == "cuda" else "gloo"
    try:
        with workload.Launch(catching_out_of_memory, 1, function, case, options, backend=backend) as job:
            return job.results(deadline - time.monotonic())[0]
    except (ChildProcessError, TimeoutError) as error:
        return {"failure": str(error)}


def measure(options):
    """Yield a row for each system, and then one for each depth that the search for the largest model tries."""
    deadline = time.monotonic() + 60 * options.minutes
    parameters = workload.count_parameters(options.width, options.depth)
    for system in options.systems:
        yield {"system": system, "parameters": parameters} | attempt(compare, system, options, deadline)

    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    if options.device.type == "cuda":
        memory += torch.cuda.get_device_properties(options.device).total_memory
    for depth in sorted(options.largest_depths, reverse=True):
        parameters = workload.count_parameters(options.largest_width, depth)
        if STATE_BYTES * parameters < 0.9 * memory and time.monotonic() < deadline:
            kept_for_smaller_ones = (deadline - time.monotonic()) / 3
            row = attempt(try_depth, depth, options, deadline - kept_for_smaller_ones)
            yield {"system": "largest", "parameters": parameters} | row
            if "failure" not in row:
                return


def show(row, speeds):
    """Return a row's line of the table. ``speeds`` has those of the rows so far, and gets this one's."""
    line = f"{row['system']:14}{row['parameters'] / 1e9:10.3f}B"
    if "failure" in row:
        return f"{line}  {row['failure']}"
    speed = row["tokens_per_second"]
    speeds[row["system"]] = speed
    peer = "fsdp2-offload" if row["system"] == "ours-offload" else "plain"
    ratio = f"{speed / speeds[peer]:.2f} x {peer}" if peer in speeds and row["system"] != "largest" else ""
    device = "-" if row["device_peak"] is None else f"{row['device_peak'] / 2**30:.2f}"
    return f"{line}{speed:10,.0f}{device:>12}{row['host_peak'] / 2**30:10.2f}{row['loss']:8.3f}  {ratio}"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--systems", nargs="*", choices=SYSTEMS, default=SYSTEMS)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--width", type=int, default=2048)
    parser.add_argument("--depth", type=int, default=24)
    parser.add_argument("--tokens", type=int, default=8192, help="in a step")
    parser.add_argument("--steps", type=int, default=5, help=f"timed steps, after {WARM_UP} that are not")
    parser.add_argument("--largest-width", type=int, default=4096, help="a layer of 4096 has 0.2B parameters")
    parser.add_argument("--largest-depths", type=int, nargs="*", default=[70, 50, 40, 30, 20, 15, 10, 5, 2])
    parser.add_argument("--largest-tokens", type=int, default=512)
    parser.add_argument("--minutes", type=float, default=9)
    parser.add_argument("--json", action="store_true", help="one object a line")
    options = parser.parse_args()
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error("there is no CUDA device; --device cpu with a small --width and --depth tries the command")
    options.device = torch.device("cuda:0" if options.device == "cuda" else "cpu")

    if options.json:
        for row in measure(options):
            print(json.dumps(row), flush=True)
        return
    print(torch.cuda.get_device_name() if options.device.type == "cuda" else "CPU", "with torch", torch.__version__)
    print(f"{'':14} parameters  tokens/s  device GiB  host GiB    loss")
    speeds = {}
    for row in measure(options):
        print(show(row, speeds), flush=True)


if __name__ == "__main__":
    main()
