"""``ignite-zero estimate``: will a model fit, and with which settings?"""

import argparse
import contextlib
import json
import re
import sys

import torch
from torch import nn

from ignite_zero._cli.estimate.activation_size import Batch, trace
from ignite_zero._cli.estimate.choices import STATE_SIZES, Report, automatic_settings, compare, compute_tier
from ignite_zero._cli.estimate.fake_layers import add_adapters, quantise
from ignite_zero._cli.estimate.report import describe
from ignite_zero._cli.estimate.subject import build_subject
from ignite_zero._config import PRECISIONS
from ignite_zero._memory.tiers import DEVICE, DISK, HOST
from ignite_zero._sizes import format_bytes, parse_bytes

HELP = "say whether a model will fit, and with which settings"
MOST_RANKS = 2**20
_LARGEST_COUNT = 2**24
# Options that mean something only beside one of some others.
_NEEDS = {
    "lora_targets": ("lora",),
    "quantize": ("lora",),
    "batch_size": ("length", "sample_shape"),
    "recompute": ("length", "sample_shape"),
    "accumulate": ("length", "sample_shape"),
    "plain_attention": ("length", "sample_shape"),
}

# What a GPU holds outside torch's allocator. The sizes follow a report from a host of eight H100s:
# https://github.com/NVIDIA/nccl/issues/1685
_CONTEXT_BYTES = 512 << 20
_COMMUNICATOR_BYTES = 512 << 20
_ALL_TO_ALL_BYTES_PER_PEER = 448 << 20
_GPUS_IN_A_HOST = 8
_LARGEST_OVERHEAD = 1 / 16  # of a GPU. Smaller ones have slower links, for which NCCL opens fewer channels.


def add_arguments(parser: argparse.ArgumentParser) -> None:
    example = "ignite-zero estimate 7B --ranks 4 --precision bf16 --device-memory 24GiB --host-memory 64GiB"
    parser.epilog = f"Example: {example}"
    add = parser.add_argument
    add("model", help="a parameter count such as 7B, a Hugging Face model's name or folder, or module:factory")
    add("--ranks", type=int, default=1, help="the world size (default: 1)")
    add("--ranks-per-host", type=int, default=_GPUS_IN_A_HOST, metavar="RANKS", help="(default: 8)")
    add("--shard-size", type=int, metavar="RANKS", help="ranks in one sharding group (default: all)")
    add("--precision", choices=["fp32", "bf16", "fp16"], default="fp32", help="(default: fp32)")
    add("--optimizer", type=str.lower, choices=list(STATE_SIZES), default="adamw", help="momentum is SGD with momentum")
    add("--device", choices=["cuda", "cpu"], default="cuda", help="on cpu, everything counts as host memory")
    add("--device-memory", metavar="SIZE", help="of one GPU, such as 24GiB")
    add("--overhead", metavar="SIZE", help="of each GPU, for CUDA's context and NCCL's buffers (default: an allowance)")
    add("--host-memory", metavar="SIZE", help="for each rank: a host's memory divided by the ranks on it")
    add("--disk-space", metavar="SIZE", help="for each rank")
    add("--json", action="store_true", help="print sizes in bytes, as JSON")
    add = parser.add_argument_group("fine-tuning").add_argument
    add("--lora", type=int, metavar="RANK", help="freeze the model and train adapters of this rank")
    add("--lora-targets", metavar="NAMES", help="such as q_proj,v_proj (default: every linear layer but the head)")
    add("--quantize", choices=["nf4", "int8"], help="the base: bitsandbytes' with double quantisation, or torchao's")
    add = parser.add_argument_group("activations").add_argument
    add("--length", type=int, metavar="TOKENS", help="of a sample, for a model that takes token ids")
    add("--sample-shape", metavar="SIZES", help="such as 3,224,224, for a model that takes floating-point values")
    add("--batch-size", type=int, metavar="SAMPLES", help="in one forward on one rank (default: 1)")
    add("--recompute", action="store_true", help="checkpoint the activations of each layer")
    add("--accumulate", action="store_true", help="a step has several forwards, so gradients stay beside activations")
    add("--plain-attention", action="store_true", help="attention keeps its scores, as it does without a fused kernel")
    add("--activations", metavar="SIZE", help="room to keep free on the compute device, beside any that is worked out")


def run(args: argparse.Namespace) -> int:
    _check(args)
    overhead = _overhead(args)
    room = _room(args, overhead)
    with contextlib.redirect_stdout(sys.stderr):  # What a factory prints is not part of the report.
        model, parameters = _model(args)
        batch = _batch(args)
        step = trace(model, batch, PRECISIONS.get(args.precision)) if batch else []
    rows = compare(model, step, args, room)
    report = Report(
        parameters=parameters,
        trainable=_count_trainable(model),
        rows=rows,
        recommended=next((row["settings"] for row in rows if row["fits"]), None),
        automatic=automatic_settings(model, args, room),
        model_buffers=sum(buffer.nbytes for buffer in model.buffers()),
        activations=max((stretch.peak for stretch in step), default=None),
        overhead=overhead,
    )
    print(json.dumps(report, indent=2) if args.json else "\n".join(describe(report, args, room)))
    return 0


def _check(args: argparse.Namespace) -> None:
    if not 1 <= args.ranks <= MOST_RANKS:
        raise ValueError(f"--ranks={args.ranks} is not allowed. Give a number from 1 to {MOST_RANKS:,}.")
    if args.shard_size is not None and (args.shard_size < 1 or args.ranks % args.shard_size):
        raise ValueError(f"--shard-size={args.shard_size} is not allowed. Give a divisor of --ranks={args.ranks}.")
    if args.device == "cpu" and args.device_memory is not None:
        raise ValueError("With --device cpu there is no device memory. Give --host-memory instead.")
    for name in ("ranks_per_host", "lora", "length", "batch_size"):
        value = getattr(args, name)
        if value is not None and not 1 <= value <= _LARGEST_COUNT:
            raise ValueError(f"{_option(name)}={value} is not allowed. Give a number from 1 to {_LARGEST_COUNT:,}.")
    if args.overhead is not None and args.device_memory is None:
        raise ValueError("--overhead has no meaning without --device-memory. Give both.")
    if args.length and args.sample_shape:
        raise ValueError("--length is for token ids and --sample-shape for other input. Give one of them.")
    for name, others in _NEEDS.items():
        if getattr(args, name) and not any(getattr(args, other) for other in others):
            raise ValueError(f"{_option(name)} has no meaning without {' or '.join(map(_option, others))}. Give both.")


def _option(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def _model(args: argparse.Namespace) -> tuple[nn.Module, int]:
    """Return the model as it would be trained, and its number of parameters before any are packed."""
    model = build_subject(args.model, real_layers=bool(args.lora or args.length))
    count = sum(parameter.numel() for parameter in model.parameters())
    if not args.lora:
        return model, count
    if args.precision in PRECISIONS:  # A frozen base is loaded in the dtype that it computes in.
        for parameter in filter(torch.is_floating_point, model.parameters()):
            parameter.data = parameter.data.to(PRECISIONS[args.precision])
    if args.quantize:
        quantise(model, args.quantize)
    add_adapters(model, args.lora, args.lora_targets.split(",") if args.lora_targets else None)
    return model, count + _count_trainable(model)


def _count_trainable(model: nn.Module) -> int:
    return sum(parameter.numel() for parameter in model.parameters() if parameter.requires_grad)


def _batch(args: argparse.Namespace) -> Batch | None:
    if args.sample_shape is not None and not re.fullmatch(r"[1-9]\d{0,6}(,[1-9]\d{0,6})*", args.sample_shape):
        raise ValueError(f"--sample-shape={args.sample_shape} is not allowed. Give sizes such as 3,224,224.")
    if not (args.length or args.sample_shape):
        return None
    sample_shape = [args.length] if args.length else map(int, args.sample_shape.split(","))
    return Batch(
        shape=(args.batch_size or 1, *sample_shape),
        tokens=bool(args.length),
        recompute=args.recompute,
        fused_attention=not args.plain_attention,
    )


def _size(option: str, text: str) -> int:
    size = parse_bytes(option, text)
    if size < 2**20:
        raise ValueError(f"{option}={text} is only {format_bytes(size)}. Give a unit, as in 24GiB.")
    return size


def _overhead(args: argparse.Namespace) -> int:
    """Return the bytes of each GPU that CUDA's context and NCCL's buffers take."""
    if args.device_memory is None or args.overhead == "0":
        return 0
    if args.overhead is not None:
        return _size("--overhead", args.overhead)
    overhead = _CONTEXT_BYTES
    if args.ranks > 1:
        overhead += 2 * _COMMUNICATOR_BYTES  # the script's communicator, and the library's own
    if args.ranks <= args.ranks_per_host and args.precision in PRECISIONS:
        # Within a host, 16-bit gradients travel by an all-to-all, which has buffers for each pair of GPUs.
        peers = (args.shard_size or args.ranks) - 1
        overhead += peers * _ALL_TO_ALL_BYTES_PER_PEER
    return min(overhead, int(_LARGEST_OVERHEAD * _size("--device-memory", args.device_memory)))


def _room(args: argparse.Namespace, overhead: int) -> dict[str, int]:
    """Return the bytes that the library may use in each tier whose size was given."""
    options = {DEVICE: "--device-memory", HOST: "--host-memory", DISK: "--disk-space"}
    given = {DEVICE: args.device_memory, HOST: args.host_memory, DISK: args.disk_space}
    room = {tier: _size(options[tier], text) for tier, text in given.items() if text is not None}
    if overhead:
        if room[DEVICE] <= overhead:
            raise ValueError(f"--overhead={args.overhead} needs a larger --device-memory to be taken from.")
        room[DEVICE] -= overhead
    if args.activations is not None:
        tier = compute_tier(args)
        activations = _size("--activations", args.activations)
        if room.get(tier, 0) <= activations:
            raise ValueError(f"--activations={args.activations} needs a larger {options[tier]} to be taken from.")
        room[tier] -= activations
    return room
