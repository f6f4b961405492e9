"""``ignite-zero estimate``: will a model fit, and with which settings?"""

import argparse
import contextlib
import json
import sys
from collections.abc import Iterator
from typing import Any

from torch import nn

from ignite_zero._cli.footprint import predict
from ignite_zero._cli.subject import build_subject
from ignite_zero._config import ZeroConfig
from ignite_zero._memory.tiers import DEVICE, DISK, HOST, TIERS
from ignite_zero._sizes import format_bytes, parse_bytes

HELP = "say whether a model will fit, and with which settings"
MOST_RANKS = 2**20
_STATES = {"adamw": 2, "adam": 2, "momentum": 1, "sgd": 0}
_COLUMNS = ("stage", "offload_optimizer", "offload_params")
# From fastest to slowest. Each step down moves more bytes, or moves them over a slower path.
_CHOICES = [
    *[(stage, place, None) for place in (None, "cpu") for stage in (1, 2, 3)],
    (3, "auto", "auto"),
    (3, "cpu", "cpu"),
    *[(stage, "disk", None) for stage in (1, 2, 3)],
    (3, "disk", "disk"),
]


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
    add("--activations", metavar="SIZE", help="room to keep free for them on the compute device")
    add("--json", action="store_true", help="print sizes in bytes, as JSON")


def run(args: argparse.Namespace) -> int:
    _check(args)
    room = _room(args)
    with contextlib.redirect_stdout(sys.stderr):  # what a factory prints is not part of the report
        model = build_subject(args.model)
    possible = {"auto": DEVICE in room, "cpu": args.device != "cpu"}
    rows = [_row(model, args, room, *choice) for choice in _CHOICES if possible.get(choice[1] or "", True)]
    best = next((row["settings"] for row in rows if row["fits"]), None)
    parameters = sum(each.numel() for each in model.parameters())
    trainable = sum(each.numel() for each in model.parameters() if each.requires_grad)
    report = {"parameters": parameters, "trainable": trainable, "rows": rows, "recommended": best}
    print(json.dumps(report, indent=2) if args.json else "\n".join(_describe(report, args, room)))
    return 0


def _check(args: argparse.Namespace) -> None:
    if not 1 <= args.ranks <= MOST_RANKS:
        raise ValueError(f"--ranks={args.ranks} is not allowed. Give a number from 1 to {MOST_RANKS:,}.")
    if args.shard_size is not None and (args.shard_size < 1 or args.ranks % args.shard_size):
        raise ValueError(f"--shard-size={args.shard_size} is not allowed. Give a divisor of --ranks={args.ranks}.")
    if args.device == "cpu" and args.device_memory is not None:
        raise ValueError("With --device cpu there is no device memory. Give --host-memory instead.")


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


def _row(model: nn.Module, args: argparse.Namespace, room: dict[str, int], *choice: Any) -> dict[str, Any]:
    """``settings`` are what the user would pass. Budgets are among them, since they bear on the size of chunks."""
    settings: dict[str, Any] = dict(zip(_COLUMNS, choice)) | {
        "offload_dir": "offload" if "disk" in choice else None,
        "precision": None if args.precision == "fp32" else args.precision,
        "shard_size": args.shard_size,
        "device_memory": room.get(DEVICE),
        "host_memory": room.get(HOST),
    }
    settings = {name: value for name, value in settings.items() if value is not None}
    state, buffers = predict(model, ZeroConfig(device=args.device, **settings), args.ranks, _STATES[args.optimizer])
    excess = {tier: over for tier in room if (over := state[tier] + buffers[tier] - room[tier]) > 0}
    sizes = {"state": {tier: state[tier] for tier in TIERS}, "buffers": {it: buffers[it] for it in (DEVICE, HOST)}}
    fits = False if excess else True if _compute_tier(args) in room else None
    return {"settings": settings, **sizes, "excess": excess, "fits": fits}


def _describe(report: dict[str, Any], args: argparse.Namespace, room: dict[str, int]) -> Iterator[str]:
    trainable = f" ({report['trainable']:,} trainable)" if report["trainable"] != report["parameters"] else ""
    ranks = f"{args.ranks:,} rank{'s' * (args.ranks > 1)}"
    yield f"{args.model}: {report['parameters']:,} parameters{trainable}, {args.precision}, {args.optimizer}, {ranks}"
    yield "Each rank holds this much model state (+ buffers), fastest first:"
    yield from ("", *_table(report["rows"], args), "")
    yield from _advice(report["rows"], args, room)
    if args.activations:
        yield f"Activations come on top of these figures; {args.activations} is kept free for them."
    else:
        yield "Activations come on top of these figures. Keep room for them with --activations."


def _table(rows: list[dict[str, Any]], args: argparse.Namespace) -> list[str]:
    tiers = [tier for tier in TIERS if tier != DEVICE or args.device != "cpu"]
    cells = [[*_COLUMNS, *tiers, "fits"]]
    for row in rows:
        sizes = [_cell(row["state"][tier], row["buffers"].get(tier, 0)) for tier in tiers]
        answer = f"no: {', '.join(row['excess'])}" if row["excess"] else "yes" if row["fits"] else "?"
        cells.append([*(str(row["settings"].get(name, "-")) for name in _COLUMNS), *sizes, answer])
    widths = [max(map(len, column)) for column in zip(*cells)]
    return ["  ".join(cell.ljust(width) for cell, width in zip(line, widths)).rstrip() for line in cells]


def _cell(state: int, buffers: int) -> str:
    return f"{format_bytes(state)} (+{format_bytes(buffers)})" if buffers else format_bytes(state) if state else "-"


def _advice(rows: list[dict[str, Any]], args: argparse.Namespace, room: dict[str, int]) -> list[str]:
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


def _as_setting(name: str, value: Any) -> str | int:
    """The value, with a size in bytes in its shortest exact spelling."""
    units = {"GiB": 2**30, "GB": 10**9, "MiB": 2**20, "MB": 10**6} if name.endswith("_memory") else {}
    return next((f"{value // scale}{unit}" for unit, scale in units.items() if value % scale == 0), value)
