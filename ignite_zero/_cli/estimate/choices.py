"""The settings that ``estimate`` compares, what a rank holds under each, and whether that fits."""

import argparse
import math
from typing import NamedTuple, TypedDict

from torch import nn

from ignite_zero._cli.estimate.holdings import Prediction, predict
from ignite_zero._cli.pretrained import Json
from ignite_zero._config import ZeroConfig
from ignite_zero._memory.tiers import DEVICE, DISK, HOST, TIERS
from ignite_zero._sharding import planner
from ignite_zero._sharding.footprint import Stretch
from ignite_zero._sharding.stored import stored

# The size of an optimizer's state, as a multiple of the gradient's.
STATE_SIZES = {"adamw": 2, "adam": 2, "momentum": 1, "sgd": 0, "adamw8bit": 0.51, "adam8bit": 0.51}
_SLIGHT = 0.001  # Activations and buffers below this share of a device do not change the budget that is shown.
_MIB = 1 << 20


class Candidate(NamedTuple):
    stage: int
    offload_optimizer: str | None = None
    offload_params: str | None = None


# From fastest to slowest. Each step down moves more bytes, or moves them over a slower path.
_CANDIDATES = [
    Candidate(1),
    Candidate(2),
    Candidate(3),
    Candidate(1, "cpu"),
    Candidate(2, "cpu"),
    Candidate(3, "cpu"),
    Candidate(3, "auto", "auto"),
    Candidate(3, "cpu", "cpu"),
    Candidate(1, "disk"),
    Candidate(2, "disk"),
    Candidate(3, "disk"),
    Candidate(3, "disk", "disk"),
]


class Row(TypedDict):
    """One choice of settings, and the bytes that a rank holds under it, by tier."""

    settings: Json
    state: dict[str, int]
    buffers: dict[str, int]
    peak: int | None
    excess: dict[str, int]
    fits: bool | None


class Report(TypedDict):
    """What ``--json`` prints."""

    parameters: int
    trainable: int
    rows: list[Row]
    recommended: Json | None
    automatic: Json | None
    model_buffers: int
    activations: int | None
    overhead: int


def compute_tier(args: argparse.Namespace) -> str:
    """Return the tier in which the model computes, and in which its activations lie."""
    return HOST if args.device == "cpu" else DEVICE


def compare(model: nn.Module, step: list[Stretch], args: argparse.Namespace, room: dict[str, int]) -> list[Row]:
    """Return a row for each choice that is possible, the fastest first. ``room`` has the tiers of known size."""
    rows = []
    for choice in _CANDIDATES:
        if choice.offload_optimizer == "auto" and DEVICE not in room:
            continue
        if choice.offload_optimizer == "cpu" and args.device == "cpu":
            continue
        rows.append(_row(model, step, args, room, choice))
    return rows


def automatic_settings(model: nn.Module, args: argparse.Namespace, room: dict[str, int]) -> Json | None:
    """Return what ``stage="auto"`` would choose, or ``None`` if the sizes are unknown or it would refuse the model."""
    on_cpu = args.device == "cpu"
    if compute_tier(args) not in room:
        return None
    requested = ZeroConfig(
        stage="auto",
        precision=None if args.precision == "fp32" else args.precision,
        shard_size=args.shard_size,
        offload_dir="offload" if DISK in room else None,
    )
    parameters = list(stored(model))
    trained = {id(parameter) for parameter in parameters if parameter.requires_grad}
    sizes = planner.sizes_of(parameters, trained, STATE_SIZES[args.optimizer], requested)
    machine = planner.Machine(
        ranks=args.ranks,
        ranks_in_a_host=min(args.ranks_per_host, args.ranks),
        on_cpu=on_cpu,
        device_room=room[compute_tier(args)],
        device_budget=math.inf,
        host_room=0 if on_cpu else room.get(HOST, math.inf),
    )
    try:
        choice = planner.choose(requested, sizes, machine)
    except MemoryError:
        return None
    settings = {name: getattr(choice.config, name) for name in choice.reasons}
    return {name: value for name, value in settings.items() if value is not None}


def _row(
    model: nn.Module, step: list[Stretch], args: argparse.Namespace, room: dict[str, int], choice: Candidate
) -> Row:
    """Return one row. Its settings include the budgets, since those bear on the size of chunks."""
    compute = compute_tier(args)
    budgets = dict(room)
    # The budgets bound what the library holds, so they leave out the activations and the model's own buffers.
    outside = max((stretch.peak for stretch in step), default=0) + sum(buffer.nbytes for buffer in model.buffers())
    if compute in room and outside > _SLIGHT * room[compute]:
        budgets[compute] = _rounded_down(max(room[compute] - outside, room[compute] // 4))
    settings, (state, buffers, peak) = _predict(model, step, args, budgets, choice)
    held = state + buffers

    peak_fits = peak is not None and compute in room and peak <= room[compute]
    if peak_fits and budgets[compute] < held[compute] <= room[compute]:
        budgets[compute] = held[compute]  # The gradients come as the activations go, so both may use the same room.
        settings, (state, buffers, peak) = _predict(model, step, args, budgets, choice)
        held = state + buffers

    excess = {tier: held[tier] - budgets[tier] for tier in room}
    if compute in room and peak is not None and peak > room[compute]:
        excess[compute] = peak - room[compute]
    excess = {tier: size for tier, size in excess.items() if size > 0}
    is_decided = bool(excess) or compute in room
    return Row(
        settings=settings,
        state={tier: state[tier] for tier in TIERS},
        buffers={tier: buffers[tier] for tier in (DEVICE, HOST)},
        peak=peak,
        excess=excess,
        fits=not excess if is_decided else None,
    )


def _rounded_down(size: int) -> int:
    """Return a large size in whole mebibytes, which can be written in a few digits."""
    return size // _MIB * _MIB if size > 100 * _MIB else size


def _predict(
    model: nn.Module, step: list[Stretch], args: argparse.Namespace, budgets: dict[str, int], choice: Candidate
) -> tuple[Json, Prediction]:
    settings: Json = {
        **choice._asdict(),
        "offload_dir": "offload" if choice.offload_optimizer == "disk" else None,
        "precision": None if args.precision == "fp32" else args.precision,
        "shard_size": args.shard_size,
        "device_memory": budgets.get(DEVICE),
        "host_memory": budgets.get(HOST),
    }
    settings = {name: value for name, value in settings.items() if value is not None}
    config = ZeroConfig(device=args.device, **settings)
    whole_tensors = args.optimizer.endswith("8bit")
    prediction = predict(model, config, args.ranks, STATE_SIZES[args.optimizer], step, args.accumulate, whole_tensors)
    return settings, prediction
