"""``ignite-zero estimate``: will a model fit, and with which settings?"""

import argparse
import contextlib
import json
import re
import sys
from collections.abc import Iterator
from typing import TypedDict

import torch
from torch import nn

from ignite_zero._cli.activations import Batch, trace
from ignite_zero._cli.adapting import add_adapters, quantise
from ignite_zero._cli.footprint import Prediction, predict
from ignite_zero._cli.pretrained import Json
from ignite_zero._cli.subject import build_subject
from ignite_zero._config import PRECISIONS, ZeroConfig
from ignite_zero._memory.tiers import DEVICE, DISK, HOST, TIERS
from ignite_zero._sharding.footprint import Stretch
from ignite_zero._sizes import format_bytes, parse_bytes

HELP = "say whether a model will fit, and with which settings"
MOST_RANKS, _LARGEST = 2**20, 2**24
_NEEDS: dict[str, tuple[str, ...]] = dict.fromkeys(("lora_targets", "quantize"), ("lora",))
_NEEDS |= dict.fromkeys(("batch_size", "recompute", "accumulate", "plain_attention"), ("length", "sample_shape"))
_STATES = {"adamw": 2, "adam": 2, "momentum": 1, "sgd": 0, "adamw8bit": 0.51, "adam8bit": 0.51}
_SLIGHT = 0.001  # of a device, below which the model's buffers do not change the budget that is shown
_Choice = tuple[int, str | None, str | None]
_COLUMNS = ("stage", "offload_optimizer", "offload_params")
# From fastest to slowest. Each step down moves more bytes, or moves them over a slower path.
_CHOICES: list[_Choice] = [
    *[(stage, place, None) for place in (None, "cpu") for stage in (1, 2, 3)],
    (3, "auto", "auto"),
    (3, "cpu", "cpu"),
    *[(stage, "disk", None) for stage in (1, 2, 3)],
    (3, "disk", "disk"),
]


class _Row(TypedDict):
    """One choice of settings, and the bytes that a rank holds under it, by tier."""

    settings: Json
    state: dict[str, int]
    buffers: dict[str, int]
    peak: int | None
    excess: dict[str, int]
    fits: bool | None


class _Report(TypedDict):
    """What ``--json`` prints."""

    parameters: int
    trainable: int
    rows: list[_Row]
    recommended: Json | None
    model_buffers: int
    activations: int | None


def add_arguments(parser: argparse.ArgumentParser) -> None:
    example = "ignite-zero estimate 7B --ranks 4 --precision bf16 --device-memory 24GiB --host-memory 64GiB"
    parser.epilog = f"Example: {example}"
    add = parser.add_argument
    add("model", help="a parameter count such as 7B, a Hugging Face model's name or folder, or module:factory")
    add("--ranks", type=int, default=1, help="the world size (default: 1)")
    add("--shard-size", type=int, metavar="RANKS", help="ranks in one sharding group (default: all)")
    add("--precision", choices=["fp32", "bf16", "fp16"], default="fp32", help="(default: fp32)")
    add("--optimizer", type=str.lower, choices=list(_STATES), default="adamw", help="momentum is SGD with momentum")
    add("--device", choices=["cuda", "cpu"], default="cuda", help="on cpu, everything counts as host memory")
    add("--device-memory", metavar="SIZE", help="of one GPU, such as 24GiB")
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
    room = _room(args)
    with contextlib.redirect_stdout(sys.stderr):  # what a factory prints is not part of the report
        model, parameters = _model(args)
        batch = _batch(args)
        step = trace(model, batch, PRECISIONS.get(args.precision)) if batch else []
    possible = {"auto": DEVICE in room, "cpu": args.device != "cpu"}
    rows = [_row(model, step, args, room, choice) for choice in _CHOICES if possible.get(choice[1] or "", True)]
    report = _Report(
        parameters=parameters,
        trainable=sum(each.numel() for each in model.parameters() if each.requires_grad),
        rows=rows,
        recommended=next((row["settings"] for row in rows if row["fits"]), None),
        model_buffers=sum(each.nbytes for each in model.buffers()),
        activations=max((each.peak for each in step), default=None),
    )
    print(json.dumps(report, indent=2) if args.json else "\n".join(_describe(report, args, room)))
    return 0


def _check(args: argparse.Namespace) -> None:
    if not 1 <= args.ranks <= MOST_RANKS:
        raise ValueError(f"--ranks={args.ranks} is not allowed. Give a number from 1 to {MOST_RANKS:,}.")
    if args.shard_size is not None and (args.shard_size < 1 or args.ranks % args.shard_size):
        raise ValueError(f"--shard-size={args.shard_size} is not allowed. Give a divisor of --ranks={args.ranks}.")
    if args.device == "cpu" and args.device_memory is not None:
        raise ValueError("With --device cpu there is no device memory. Give --host-memory instead.")
    for name in ("lora", "length", "batch_size"):
        if (value := getattr(args, name)) is not None and not 1 <= value <= _LARGEST:
            raise ValueError(f"{_option(name)}={value} is not allowed. Give a number from 1 to {_LARGEST:,}.")
    if args.length and args.sample_shape:
        raise ValueError("--length is for token ids and --sample-shape for other input. Give one of them.")
    for name, others in _NEEDS.items():
        if getattr(args, name) and not any(getattr(args, other) for other in others):
            raise ValueError(f"{_option(name)} has no meaning without {' or '.join(map(_option, others))}. Give both.")


def _option(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def _model(args: argparse.Namespace) -> tuple[nn.Module, int]:
    """The model as it would be trained, and its parameters, counting those that are packed."""
    model = build_subject(args.model, real_layers=bool(args.lora or args.length))
    count = sum(each.numel() for each in model.parameters())
    if not args.lora:
        return model, count
    if args.precision in PRECISIONS:  # A frozen base is loaded in the dtype that it computes in.
        for parameter in filter(torch.is_floating_point, model.parameters()):
            parameter.data = parameter.data.to(PRECISIONS[args.precision])
    if args.quantize:
        quantise(model, args.quantize)
    add_adapters(model, args.lora, args.lora_targets.split(",") if args.lora_targets else None)
    return model, count + sum(each.numel() for each in model.parameters() if each.requires_grad)


def _batch(args: argparse.Namespace) -> Batch | None:
    if args.sample_shape is not None and not re.fullmatch(r"[1-9]\d{0,6}(,[1-9]\d{0,6})*", args.sample_shape):
        raise ValueError(f"--sample-shape={args.sample_shape} is not allowed. Give sizes such as 3,224,224.")
    if not (args.length or args.sample_shape):
        return None
    shape = [args.length] if args.length else map(int, args.sample_shape.split(","))
    return Batch((args.batch_size or 1, *shape), bool(args.length), args.recompute, not args.plain_attention)


def _size(option: str, text: str) -> int:
    size = parse_bytes(option, text)
    if size < 2**20:
        raise ValueError(f"{option}={text} is only {format_bytes(size)}. Give a unit, as in 24GiB.")
    return size


def _room(args: argparse.Namespace) -> dict[str, int]:
    """The bytes that the library may use in each tier whose size was given."""
    options = {DEVICE: "--device-memory", HOST: "--host-memory", DISK: "--disk-space"}
    given = {DEVICE: args.device_memory, HOST: args.host_memory, DISK: args.disk_space}
    room = {tier: _size(options[tier], text) for tier, text in given.items() if text is not None}
    if args.activations is not None:
        tier, activations = _compute_tier(args), _size("--activations", args.activations)
        if room.get(tier, 0) <= activations:
            raise ValueError(f"--activations={args.activations} needs a larger {options[tier]} to be taken from.")
        room[tier] -= activations
    return room


def _compute_tier(args: argparse.Namespace) -> str:
    return HOST if args.device == "cpu" else DEVICE


def _row(
    model: nn.Module, step: list[Stretch], args: argparse.Namespace, room: dict[str, int], choice: _Choice
) -> _Row:
    """``settings`` are what the user would pass. Budgets are among them, since they bear on the size of chunks."""
    compute, budgets = _compute_tier(args), dict(room)
    # The budgets bound what the library holds, so they leave out the activations and the model's own buffers.
    outside = max((each.peak for each in step), default=0) + sum(each.nbytes for each in model.buffers())
    if compute in room and outside > _SLIGHT * room[compute]:
        budgets[compute] = _whole_mebibytes(max(room[compute] - outside, room[compute] // 4))
    settings, (state, buffers, peak) = _predict(model, step, args, budgets, choice)
    held = state + buffers
    if peak is not None and peak <= room.get(compute, 0) and budgets[compute] < held[compute] <= room[compute]:
        budgets[compute] = held[compute]  # The gradients come as the activations go, so both may use the same room.
        settings, (state, buffers, peak) = _predict(model, step, args, budgets, choice)
        held = state + buffers
    excess = {tier: held[tier] - budgets[tier] for tier in room}
    if compute in room and peak is not None:
        excess[compute] = peak - room[compute] if peak > room[compute] else excess[compute]
    excess = {tier: over for tier, over in excess.items() if over > 0}
    return _Row(
        settings=settings,
        state={tier: state[tier] for tier in TIERS},
        buffers={tier: buffers[tier] for tier in (DEVICE, HOST)},
        peak=peak,
        excess=excess,
        fits=False if excess else True if compute in room else None,
    )


def _whole_mebibytes(size: int) -> int:
    return size >> 20 << 20 if size > 100 << 20 else size


def _predict(
    model: nn.Module, step: list[Stretch], args: argparse.Namespace, budgets: dict[str, int], choice: _Choice
) -> tuple[Json, Prediction]:
    settings: Json = dict(zip(_COLUMNS, choice)) | {
        "offload_dir": "offload" if "disk" in choice else None,
        "precision": None if args.precision == "fp32" else args.precision,
        "shard_size": args.shard_size,
        "device_memory": budgets.get(DEVICE),
        "host_memory": budgets.get(HOST),
    }
    settings = {name: value for name, value in settings.items() if value is not None}
    config = ZeroConfig(device=args.device, **settings)
    states, whole_tensors = _STATES[args.optimizer], args.optimizer.endswith("8bit")
    return settings, predict(model, config, args.ranks, states, step, args.accumulate, whole_tensors)


def _describe(report: _Report, args: argparse.Namespace, room: dict[str, int]) -> Iterator[str]:
    trainable = f" ({report['trainable']:,} trainable)" if report["trainable"] != report["parameters"] else ""
    ranks = f"{args.ranks:,} rank{'s' * (args.ranks > 1)}"
    yield f"{args.model}: {report['parameters']:,} parameters{trainable}, {args.precision}, {args.optimizer}, {ranks}"
    yield "Each rank holds this much model state (+ buffers), fastest first:"
    yield from ("", *_table(report["rows"], args), "")
    yield from _advice(report["rows"], args, room)
    if report["model_buffers"] >= 1 << 20:
        size = format_bytes(report["model_buffers"])
        yield f"Beside that state, each rank has {size} of the model's own buffers and quantisation constants."
    if report["activations"] is not None:
        kept = f"; {args.activations} more is kept free" if args.activations else ""
        yield f"The peak includes activations of up to {format_bytes(report['activations'])}{kept}."
    elif args.activations:
        yield f"Activations come on top of these figures; {args.activations} is kept free for them."
    else:
        yield "Activations come on top of these figures. Give --length to count them, or --activations."


def _table(rows: list[_Row], args: argparse.Namespace) -> list[str]:
    tiers = [tier for tier in TIERS if tier != DEVICE or args.device != "cpu"]
    has_peak = rows[0]["peak"] is not None
    cells = [[*_COLUMNS, *tiers, *["peak"] * has_peak, "fits"]]
    for row in rows:
        sizes = [_cell(row["state"][tier], row["buffers"].get(tier, 0)) for tier in tiers]
        sizes += [] if row["peak"] is None else [format_bytes(row["peak"])]
        answer = f"no: {', '.join(row['excess'])}" if row["excess"] else "yes" if row["fits"] else "?"
        cells.append([*(str(row["settings"].get(name, "-")) for name in _COLUMNS), *sizes, answer])
    widths = [max(map(len, column)) for column in zip(*cells)]
    return ["  ".join(cell.ljust(width) for cell, width in zip(line, widths)).rstrip() for line in cells]


def _cell(state: int, buffers: int) -> str:
    return f"{format_bytes(state)} (+{format_bytes(buffers)})" if buffers else format_bytes(state) if state else "-"


def _advice(rows: list[_Row], args: argparse.Namespace, room: dict[str, int]) -> list[str]:
    if _compute_tier(args) not in room:
        return [f"Give --{_compute_tier(args)}-memory to get a recommendation."]
    best = next((row for row in rows if row["fits"]), None)
    if best is None:
        nearest = min(rows, key=lambda row: sum(row["excess"].values()))
        lacking = " and ".join(f"{format_bytes(size)} more on the {tier}" for tier, size in nearest["excess"].items())
        return [f"Nothing fits. The nearest needs {lacking}. Use more ranks, more memory or a smaller model."]
    settings = ", ".join(f"{name}={json.dumps(_as_setting(name, value))}" for name, value in best["settings"].items())
    lines = ["The fastest that fits:", f"    ZeroConfig({settings})"]
    for tier, option in ((HOST, "--host-memory"), (DISK, "--disk-space")):
        if tier not in room and (size := best["state"][tier] + best["buffers"].get(tier, 0)):
            lines.append(f"That takes {format_bytes(size)} on the {tier} for each rank; give {option} to check it.")
    return lines


def _as_setting(name: str, value: str | int) -> str | int:
    """The value, with a size in bytes in its shortest exact spelling."""
    units = {"GiB": 2**30, "GB": 10**9, "MiB": 2**20, "MB": 10**6}
    if isinstance(value, str) or not name.endswith("_memory"):
        return value
    return next((f"{value // scale}{unit}" for unit, scale in units.items() if value % scale == 0), value)
