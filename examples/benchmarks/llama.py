"""A Llama-shaped model on all GPUs of this host, beside DDP and FSDP2, as a Markdown table to paste into a report.

    python examples/benchmarks/llama.py --size 8b

Each system runs in fresh processes, one for each GPU, from the same random weights and on the same batches. All compute
in bf16 over fp32 weights, sum gradients in fp32, clip them to 1.0 and step with fused AdamW. DDP uses autocast, so its
residual stream is in fp32. fsdp2 reshards after forward, as stage 3 does, and fsdp2-kept does not, as stage 2 does not.

The time is the slowest rank's mean over the timed steps. Memory is the largest peak of any rank over all steps, without
construction. On a GPU that is what torch has allocated, which leaves out NCCL's buffers and the CUDA context. The
losses are the first and the last step's, and show whether the systems have trained alike.

With --device cpu --size tiny it only shows that the command works.
"""

import argparse
import ast
import collections
import contextlib
import functools
import importlib.metadata
import json
import multiprocessing
import os
import platform
import re
import shlex
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

import torch
import torch.distributed as dist
import workload
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import ignite_zero as zero


class Shape(NamedTuple):
    width: int
    layers: int
    heads: int
    key_heads: int
    hidden: int
    vocabulary: int = 128_256


SIZES = {  # From 1b up these are Llama 3's, but the output layer is never tied to the embedding.
    "tiny": Shape(64, 2, 4, 2, 128, 256),
    "100m": Shape(768, 8, 12, 4, 2048, 32_000),
    "400m": Shape(1024, 22, 16, 4, 4096, 32_000),
    "1b": Shape(2048, 16, 32, 8, 8192),
    "3b": Shape(3072, 28, 24, 8, 8192),
    "8b": Shape(4096, 32, 32, 8, 14336),
    "70b": Shape(8192, 80, 64, 8, 28672),
}
SYSTEMS = ["ddp", "fsdp2-kept", "fsdp2", "stage-1", "stage-2", "stage-3"]
MAX_NORM = 1.0
LEARNING_RATE = 1e-4
# NCCL, cuBLAS and torch's allocator for the CPU each have their own words for it.
OUT_OF_MEMORY = re.compile("out of memory|ALLOC_FAILED|can't allocate memory")


def rotate(heads, cos, sin):
    """Apply the rotary position embedding."""
    first, second = heads.float().chunk(2, dim=-1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1).to(heads.dtype)


class Layer(nn.Module):
    def __init__(self, shape, recompute):
        super().__init__()
        self.head_width = shape.width // shape.heads
        self.recompute = recompute
        linear = functools.partial(nn.Linear, bias=False)
        key_width = shape.key_heads * self.head_width
        self.attention_norm = nn.RMSNorm(shape.width, 1e-5)
        self.feed_norm = nn.RMSNorm(shape.width, 1e-5)
        self.query = linear(shape.width, shape.width)
        self.key = linear(shape.width, key_width)
        self.value = linear(shape.width, key_width)
        self.out = linear(shape.width, shape.width)
        self.gate = linear(shape.width, shape.hidden)
        self.up = linear(shape.width, shape.hidden)
        self.down = linear(shape.hidden, shape.width)

    def forward(self, hidden):
        return checkpoint(self.run, hidden, use_reentrant=False) if self.recompute else self.run(hidden)

    def run(self, hidden):
        # Not an argument, since FSDP2 would round it to bf16 and DDP would not.
        cos, sin = rotations(hidden.size(1), self.head_width, hidden.device)
        normed = self.attention_norm(hidden)
        query = rotate(self.split_heads(self.query(normed)), cos, sin)
        key = rotate(self.split_heads(self.key(normed)), cos, sin)
        value = self.split_heads(self.value(normed))
        attended = functional.scaled_dot_product_attention(query, key, value, is_causal=True, enable_gqa=True)
        hidden = hidden + self.out(attended.transpose(1, 2).flatten(2))
        normed = self.feed_norm(hidden)
        return hidden + self.down(functional.silu(self.gate(normed)) * self.up(normed))

    def split_heads(self, projected):
        return projected.unflatten(-1, (-1, self.head_width)).transpose(1, 2)


@functools.cache
def rotations(length, head_width, device):
    rates = 500_000.0 ** -(torch.arange(0, head_width, 2, device=device) / head_width)
    angles = torch.arange(length, device=device)[:, None] * rates
    return angles.cos(), angles.sin()


class Llama(nn.Module):
    """A decoder like Llama. ``shard`` gets each large part as soon as it is built, so no GPU holds the whole model."""

    def __init__(self, shape, recompute=False, shard=lambda part: part):
        super().__init__()
        self.embedding = shard(nn.Embedding(shape.vocabulary, shape.width))
        self.layers = nn.ModuleList(shard(Layer(shape, recompute)) for _ in range(shape.layers))
        # FSDP2 keeps the root's own weights from forward to backward, which suits these two.
        self.norm = nn.RMSNorm(shape.width, 1e-5)
        self.head = nn.Linear(shape.width, shape.vocabulary, bias=False)

    def forward(self, ids):
        hidden = self.embedding(ids)
        for layer in self.layers:
            hidden = layer(hidden)
        return self.head(self.norm(hidden))


def set_up(system, options, device):
    """Return the forward function, the optimizer, and a function that clips the gradients if the optimizer does not."""

    def build(**more):
        torch.manual_seed(0)
        with device:
            return Llama(options.shape, options.recompute, **more)

    if system.startswith("stage"):
        settings = {"stage": int(system[-1]), "precision": "bf16", "device": device} | options.settings
        with zero.Init(**settings) if settings["stage"] == 3 else contextlib.nullcontext():
            model = build()
        optimizer = torch.optim.AdamW(model.parameters(), LEARNING_RATE)  # the library chooses the fused kernel
        optimizer = zero.ZeroOptimizer(model, optimizer, **{"max_grad_norm": MAX_NORM} | settings)
        return model, optimizer, lambda: None
    if system == "ddp":
        model = nn.parallel.DistributedDataParallel(build(), gradient_as_bucket_view=True)
        forward = torch.autocast(device.type, torch.bfloat16)(model.__call__)
    else:
        mesh = init_device_mesh(device.type, (options.ranks,))
        policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
        shard = functools.partial(fully_shard, mesh=mesh, mp_policy=policy)
        shard_part = functools.partial(shard, reshard_after_forward=system == "fsdp2")
        model = shard(build(shard=shard_part))
        forward = model
    clip = functools.partial(nn.utils.clip_grad_norm_, list(model.parameters()), MAX_NORM)
    return forward, torch.optim.AdamW(model.parameters(), LEARNING_RATE, fused=True), clip


def train(system, options):
    """Return this rank's seconds a step, its peak memory, and its first and last loss."""
    on_gpu = options.device == "cuda"
    device = torch.device("cuda", torch.cuda.current_device()) if on_gpu else torch.device("cpu")
    runtime = torch.get_device_module(device)
    forward, optimizer, clip = set_up(system, options, device)
    # One batch of few distinct tokens, so that the loss falls within a few steps and tells right training from wrong.
    generator = torch.Generator().manual_seed(dist.get_rank())
    text = torch.randint(64, (options.batch, options.sequence + 1), generator=generator).to(device)
    if on_gpu:
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
    else:
        workload.reset_peak()
    losses = []
    for step in range(options.warm_up + options.steps):
        if step == options.warm_up:
            dist.all_reduce(torch.zeros(1, device=device))  # so that the ranks start together
            runtime.synchronize()
            start = time.perf_counter()
        # No variable holds the logits, so that they are freed as soon as the loss has been computed.
        loss = functional.cross_entropy(forward(text[:, :-1]).float().flatten(end_dim=1), text[:, 1:].flatten())
        loss.backward()
        losses.append(loss.detach())
        clip()
        optimizer.step()
        optimizer.zero_grad()
    runtime.synchronize()
    seconds = (time.perf_counter() - start) / options.steps
    peak = torch.cuda.max_memory_allocated() if on_gpu else workload.peak_resident_bytes()
    return seconds, peak, losses[0].item(), losses[-1].item()


def on_rank(system, options, ran_out):
    """Train, and end the process with ``ran_out`` set if it runs out of memory."""
    try:
        return train(system, options)
    except (MemoryError, RuntimeError) as error:
        if not (isinstance(error, MemoryError) or OUT_OF_MEMORY.search(str(error))):
            raise
        print(f"{system}, rank {dist.get_rank()}: {error}", file=sys.stderr, flush=True)
        ran_out.value = True
        os._exit(1)  # an orderly end would wait for the other ranks, and they are waiting for this one


def measure(system, options):
    """Return one system's figures from fresh processes, or why it has failed."""
    ran_out = multiprocessing.RawValue("b", False)
    # A forked process saves the seconds that the imports take, but may be unable to use CUDA.
    launch_options = {"backend": "nccl"} if options.device == "cuda" else {"start": "forkserver"}
    multiprocessing.set_forkserver_preload(["torch._dynamo", "torch.distributed.fsdp", "ignite_zero"])
    try:
        with workload.Launch(on_rank, options.ranks, system, options, ran_out, **launch_options) as job:
            seconds, peaks, first_losses, last_losses = zip(*job.results(60 * options.minutes))
    except (ChildProcessError, TimeoutError) as error:
        return {"system": system, "failure": "out of memory" if ran_out.value else str(error)}
    return {
        "system": system,
        "step_ms": 1000 * max(seconds),
        "tokens_per_second": options.ranks * options.batch * options.sequence / max(seconds),
        "peak_bytes": max(peaks),
        "first_loss": sum(first_losses) / options.ranks,
        "loss": sum(last_losses) / options.ranks,
    }


def nvidia_smi(*arguments):
    with contextlib.suppress(OSError, subprocess.SubprocessError):
        return subprocess.run(["nvidia-smi", *arguments], capture_output=True, text=True, timeout=60, check=True).stdout
    return ""


def version_of(package):
    with contextlib.suppress(importlib.metadata.PackageNotFoundError):
        return importlib.metadata.version(package)
    return "(not installed)"


def count_parameters(shape):
    with torch.device("meta"):
        return sum(parameter.numel() for parameter in Llama(shape).parameters())


def conditions(options):
    """Return what a reader needs in order to repeat the run, by heading."""
    parameters = count_parameters(options.shape)
    processor = re.search(r"^model name\s*: (.*)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2**30
    ranks = f"{options.ranks} on the CPU, over gloo"
    versions = [f"{name} {version_of(name)}" for name in ("ignite-zero", "pytorch-ignite")]
    versions += [f"torch {torch.__version__}", f"Python {platform.python_version()}"]
    if options.device == "cuda":
        cards = map(torch.cuda.get_device_properties, range(options.ranks))
        kinds = collections.Counter(f"{card.name} ({card.total_memory / 2**30:.0f} GiB)" for card in cards)
        ranks = " and ".join(f"{count} x {kind}" for kind, count in kinds.items()) + ", over NCCL"
        topology = nvidia_smi("topo", "-m") if options.ranks > 1 else ""
        if topology:
            ranks += "; the host has NVLink" if re.search(r"\bNV\d", topology) else "; the host has no NVLink"
        versions += [f"CUDA {torch.version.cuda}", f"NCCL {'.'.join(map(str, torch.cuda.nccl.version()))}"]
        drivers = nvidia_smi("--query-gpu=driver_version", "--format=csv,noheader").split()
        if drivers:
            versions.append(f"driver {drivers[0]}")
    return {
        "Command": f"`{shlex.join(['python', 'examples/benchmarks/llama.py', *options.arguments])}`",
        "Model": f"{parameters:,} parameters in {options.shape.layers} layers of width {options.shape.width}, "
        f"{'with' if options.recompute else 'without'} recomputation",
        "Work": f"{options.batch} x {options.sequence:,} tokens a rank; {options.steps} timed steps after "
        f"{options.warm_up}; bf16 compute, fp32 reduce",
        "Ranks": ranks,
        "Host": f"{processor[1] if processor else platform.machine()}, {len(os.sched_getaffinity(0))} cores, "
        f"{memory:.0f} GiB",
        "Versions": ", ".join(versions),
    }


def show(row):
    if "failure" in row:
        return f"| {row['system']} | {row['failure']} | | | |"
    speed = f"{row['step_ms']:,.1f} | {row['tokens_per_second']:,.0f}"
    losses = f"{row['first_loss']:.3f} to {row['loss']:.3f}"
    return f"| {row['system']} | {speed} | {row['peak_bytes'] / 2**30:.2f} | {losses} |"


def positive(text):
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} is not allowed; give at least 1")
    return int(text)


def setting(text):
    """Return the name and the value in ``NAME=VALUE``. A value that is no Python literal stays text."""
    name, _, value = text.partition("=")
    with contextlib.suppress(ValueError, SyntaxError):
        return name, ast.literal_eval(value)
    return name, value


def parse(arguments):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--size", choices=SIZES, default="1b")
    parser.add_argument("--layers", type=positive, help="in place of the size's own number")
    parser.add_argument("--sequence", type=positive, default=2048, help="tokens in a sequence")
    parser.add_argument("--batch", type=positive, default=1, help="sequences for each rank in a step")
    parser.add_argument("--recompute", action="store_true", help="run each layer again in backward, in all systems")
    parser.add_argument(
        "--systems", nargs="+", choices=SYSTEMS, default=[name for name in SYSTEMS if name != "stage-1"]
    )
    parser.add_argument("--set", nargs="+", type=setting, default=[], metavar="NAME=VALUE", help="for ZeroConfig")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--ranks", type=positive, help="by default one for each GPU, or 2 on the CPU")
    parser.add_argument("--warm-up", type=positive, default=4, help="steps that are not timed")
    parser.add_argument("--steps", type=positive, default=10)
    parser.add_argument("--minutes", type=float, default=15, help="the limit for each system")
    parser.add_argument("--json", action="store_true", help="one object a line: the conditions, and then each system")
    options = parser.parse_args(arguments)
    options.arguments = arguments

    gpus = torch.cuda.device_count()
    if options.device == "cuda" and not gpus:
        parser.error("there is no CUDA device; --device cpu --size tiny --sequence 32 tries the command")
    options.ranks = options.ranks or (gpus if options.device == "cuda" else 2)
    if options.device == "cuda" and options.ranks > gpus:
        parser.error(f"--ranks {options.ranks} needs a GPU for each rank, and there are {gpus}")
    options.shape = SIZES[options.size]._replace(layers=options.layers or SIZES[options.size].layers)
    options.settings = dict(options.set)
    try:
        zero.ZeroConfig(**{"stage": 3} | options.settings)
    except (TypeError, ValueError) as error:
        parser.error(f"--set: {error}")
    return options


def main():
    options = parse(sys.argv[1:])
    if options.json:
        print(json.dumps(conditions(options)), flush=True)
        for system in options.systems:
            print(json.dumps(measure(system, options)), flush=True)
        return
    rows = []
    for system in options.systems:  # the report comes last and whole, since ranks may print too
        rows.append(show(measure(system, options)))
        print(rows[-1], file=sys.stderr, flush=True)
    memory = "Peak GPU memory" if options.device == "cuda" else "Peak resident memory"
    print("", *(f"- {name}: {value}" for name, value in conditions(options).items()), "", sep="\n")
    print(f"| System | Step, ms | Tokens/s | {memory}, GiB | Loss |", "|---|--:|--:|--:|--:|", *rows, sep="\n")


if __name__ == "__main__":
    main()
