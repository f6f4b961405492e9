"""What one rank holds for a model, worked out from shapes alone. The budgets and ``ignite-zero estimate`` share it."""

from collections import Counter, defaultdict, deque
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch

from ignite_zero._config import ZeroConfig
from ignite_zero._memory.tiers import DEVICE, DISK, HOST
from ignite_zero._sharding.layout import ChunkKind, ChunkPlan, master_placement, rounds_on_gather
from ignite_zero._sharding.prefetch import DEPTH

AUTO = "auto"
# Of offloaded shards that are being copied, the pool lets some large ones stay on the device, and caches small ones.
_LARGE, _LARGE_KEPT, _SMALL_KEPT = 1 << 20, 5, 3
_TIERS = {None: DEVICE, "cpu": HOST, "disk": DISK, "auto": AUTO}


class Workload(NamedTuple):
    """What the footprint depends on, beside the settings.

    Args:
        plans: the chunks to be added.
        largest: the length and the element size of the shard with the most bytes, of those and of earlier chunks.
        widest: the bytes of the largest shard of a gradient.
        at_once: the elements that the largest block gathers.
        trained: the bytes of the whole gradient that a new optimizer brings.
        states: that optimizer's state, as a multiple of the gradient.
        training: whether the model has any optimizer.
        overlaps: whether transfers go on during compute, which takes more buffers.
    """

    plans: Sequence[ChunkPlan]
    largest: tuple[int, int]
    widest: int
    at_once: int
    trained: int
    states: float
    training: bool
    overlaps: bool


class Footprint(NamedTuple):
    """Bytes by tier, with ``AUTO`` for those that may live in any.

    Args:
        state: weights, masters, gradients and optimizer state.
        buffers: the most that is on its way somewhere at one time.
        optional: device memory that is used only if it is free: stage 1's whole gradient under ``no_sync``.
    """

    state: Counter[str]
    buffers: Counter[str]
    optional: int


class Stretch(NamedTuple):
    """A part of forward and backward, with the bytes that autograd holds: at most, and at its end.

    Args:
        gradient: the name of the parameter whose gradient ends it. ``None`` at the end of forward and of backward.
    """

    peak: int
    held: int
    gradient: str | None


def largest_of(sizes: Iterable[tuple[int, int]]) -> tuple[int, int]:
    return max(sizes, key=lambda size: size[0] * size[1], default=(0, 0))


def gradient_bytes(length: int, kind: ChunkKind) -> int:
    """A shard in the dtype of masters and gradients."""
    return length * max(kind.dtype.itemsize, 4)


def footprint(config: ZeroConfig, device: torch.device, ranks: int, work: Workload) -> Footprint:
    shards = config.shard_size or ranks
    state: Counter[str] = Counter({_TIERS[config.offload_optimizer]: int(work.trained * (1 + work.states) / shards)})
    for plan in work.plans:
        kind, length = plan.kind, plan.shard_length(shards, ranks // shards)
        copies, placement = (shards, None) if kind.resident else (1, config.offload_params)
        if not rounds_on_gather(config, device, shards, kind):
            state[_TIERS[placement]] += copies * length * kind.dtype.itemsize
        if kind.lowered and (kind.trainable or any(each.dtype != kind.dtype for each in plan.parameters.values())):
            state[_TIERS[master_placement(config, device, kind)]] += length * kind.master_dtype.itemsize

    (length, itemsize), wide = work.largest, work.widest
    buffers = Counter({DEVICE: work.training * wide * (1 + 2 * shards * work.overlaps)})
    if config.offload_optimizer and device.type != "cpu" and not work.overlaps:  # the sum so far, beside the new one
        buffers[DEVICE] += work.training * wide
    if shards > 1 or config.offload_params:
        buffers[DEVICE] += work.at_once * itemsize + bool(config.offload_params and shards > 1) * length * itemsize
    if work.at_once and work.overlaps:  # the chunk ahead
        buffers[DEVICE] += shards * length * itemsize
    if config.offload_optimizer or config.offload_params:  # two chunks' state is open for the update
        tier = DEVICE if config.offload_optimizer is None else HOST
        buffers[tier] += int(max(wide, length * itemsize) + wide * work.training * (2 + 2 * work.states))
    return Footprint(state, buffers, work.trained if config.stage == 1 and ranks > 1 else 0)


def step_peak(
    config: ZeroConfig, ranks: int, work: Workload, step: Sequence[Stretch], cap: int, room: float, accumulates: bool
) -> int:
    """The most device memory that a step adds to the state, which counts the gradient's shards as always there.

    The activations are largest as backward begins, and the gradients as it ends, so this follows the step through.

    Args:
        cap: the elements that may be gathered.
        room: what ``device_memory`` leaves beside the state.
        accumulates: whether an earlier backward has left gradients.
    """
    shards, offloads = config.shard_size or ranks, bool(config.offload_optimizer)
    owners = {name: (plan, each) for plan in work.plans for name, each in plan.parameters.items()}
    deferred = work.trained if accumulates and config.stage == 1 and ranks > 1 else 0
    adds = accumulates and not deferred
    held = _gathered(config, shards, work, cap) + deferred - (0 if adds or offloads else work.trained // shards)
    waiting: dict[int, list[int]] = {}  # by a plan's id, the bytes of each gradient that has arrived
    reducing: deque[int] = deque(maxlen=1 if config.device_memory or config.host_memory else 2)
    leaving: defaultdict[int, deque[int]] = defaultdict(lambda: deque(maxlen=_SMALL_KEPT))  # by size; 0 for the large
    leaving[0] = deque(maxlen=_LARGE_KEPT)

    def beside() -> int:
        return int(min(held + sum(reducing) + sum(map(sum, leaving.values())), room)) + sum(map(sum, waiting.values()))

    peak = 0
    for stretch in step:
        peak = max(peak, stretch.peak + beside())
        if stretch.gradient is None:
            continue
        plan, parameter = owners[stretch.gradient]
        waiting.setdefault(id(plan), []).append(parameter.numel() * plan.kind.dtype.itemsize * (not deferred))
        if len(waiting[id(plan)]) == len(plan.parameters):
            wide = gradient_bytes(plan.shard_length(shards, ranks // shards), plan.kind)
            reducing.append(wide * (shards * (shards > 1) + (adds or offloads)))
            leaving[wide * (wide < _LARGE)].append(wide * offloads)
            held += wide * (not (adds or offloads)) - wide * shards * bool(deferred)
            peak = max(peak, stretch.held + beside())
            del waiting[id(plan)]
    return peak


def whole_update_peak(config: ZeroConfig, ranks: int, work: Workload) -> int:
    """What an optimizer that needs whole tensors adds: a chunk's masters and gradients, and their way back."""
    shards = config.shard_size or ranks
    return work.widest * ((2 + (shards > 1)) * shards + 1)


def _gathered(config: ZeroConfig, shards: int, work: Workload, cap: int) -> int:
    """The bytes of the full buffers that a pass keeps filled, and of the offloaded shards that it uploads ahead."""
    sharded = [plan for plan in work.plans if not plan.kind.resident]
    if not sharded or not (shards > 1 or config.offload_params):
        return 0
    largest = max(sharded, key=lambda plan: plan.numel * plan.kind.dtype.itemsize)
    others = [plan for plan in sharded if plan is not largest]
    share = min(1, max(0, cap - largest.numel) / max(1, sum(plan.numel for plan in others)))
    sizes = [plan.numel * plan.kind.dtype.itemsize for plan in others]
    ahead = (
        sum(sizes) / shards * min(1, (DEPTH + 1) / len(sizes)) if sizes and config.offload_params and shards > 1 else 0
    )
    return int(largest.numel * largest.kind.dtype.itemsize + sum(sizes) * share + ahead)
