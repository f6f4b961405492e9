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
# While offloaded gradient shards are copied to the host, the pool keeps some of their buffers on the device.
_LARGE_BYTES = 1 << 20
_LARGE_KEPT = 5  # in all
_SMALL_KEPT = 3  # of each size
_TIERS = {None: DEVICE, "cpu": HOST, "disk": DISK, "auto": AUTO}


class Workload(NamedTuple):
    """What the footprint depends on, beside the settings.

    Args:
        plans: the chunks to be added.
        largest: the length and the element size of the shard with the most bytes, in ``plans`` or earlier chunks.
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
    """Bytes by tier, with ``AUTO`` for the bytes that may live in any tier.

    Args:
        state: weights, masters, gradients and optimizer state.
        buffers: the most that is on its way somewhere at one time.
        optional: device memory that is used only if it is free: stage 1's whole gradient under ``no_sync``.
    """

    state: Counter[str]
    buffers: Counter[str]
    optional: int


class Stretch(NamedTuple):
    """A part of forward and backward, between two gradients.

    Args:
        peak: the most bytes that autograd holds during the stretch.
        held: the bytes that autograd holds at the end of the stretch.
        gradient: the name of the parameter whose gradient ends the stretch, or ``None`` where forward or backward does.
    """

    peak: int
    held: int
    gradient: str | None


def largest_of(sizes: Iterable[tuple[int, int]]) -> tuple[int, int]:
    """Return the pair of a length and an element size that has the most bytes."""
    return max(sizes, key=lambda size: size[0] * size[1], default=(0, 0))


def gradient_bytes(length: int, kind: ChunkKind) -> int:
    """Return the bytes of a shard of ``length`` elements in the dtype of masters and gradients."""
    return length * max(kind.dtype.itemsize, 4)


def footprint(config: ZeroConfig, device: torch.device, ranks: int, work: Workload) -> Footprint:
    """Return what each of ``ranks`` ranks holds."""
    state = _state_bytes(config, device, ranks, work)
    buffers = _buffer_bytes(config, device, config.shard_size or ranks, work)
    optional = work.trained if config.stage == 1 and ranks > 1 else 0
    return Footprint(state, buffers, optional)


def _state_bytes(config: ZeroConfig, device: torch.device, ranks: int, work: Workload) -> Counter[str]:
    """Return by tier the bytes of gradients, optimizer state, weights and masters."""
    shards = config.shard_size or ranks
    state: Counter[str] = Counter()
    state[_TIERS[config.offload_optimizer]] = int(work.trained * (1 + work.states) / shards)
    for plan in work.plans:
        kind = plan.kind
        length = plan.shard_length(shards, ranks // shards)
        if kind.resident:
            state[DEVICE] += shards * length * kind.dtype.itemsize
        elif not rounds_on_gather(config, device, shards, kind):
            state[_TIERS[config.offload_params]] += length * kind.dtype.itemsize
        is_recast = any(parameter.dtype != kind.dtype for parameter in plan.parameters.values())
        if kind.lowered and (kind.trainable or is_recast):
            state[_TIERS[master_placement(config, device, kind)]] += length * kind.master_dtype.itemsize
    return state


def _buffer_bytes(config: ZeroConfig, device: torch.device, shards: int, work: Workload) -> Counter[str]:
    """Return by tier the most bytes that reduces, gathers and updates have on their way at one time."""
    length, itemsize = work.largest
    weight_shard = length * itemsize
    gradient_shard = work.widest if work.training else 0

    buffers = Counter({DEVICE: gradient_shard})  # the result of a reduce
    if work.overlaps:  # the whole gradients of two reduces in flight
        buffers[DEVICE] += 2 * shards * gradient_shard
    elif config.offload_optimizer and device.type != "cpu":  # the sum so far, beside the new result
        buffers[DEVICE] += gradient_shard

    if shards > 1 or config.offload_params:  # the weights of the largest block
        buffers[DEVICE] += work.at_once * itemsize
    if shards > 1 and config.offload_params:  # the shard that is uploaded for a gather
        buffers[DEVICE] += weight_shard
    if work.at_once and work.overlaps:  # the chunk ahead
        buffers[DEVICE] += shards * weight_shard

    if config.offload_optimizer or config.offload_params:  # two chunks' state is open for the update
        tier = DEVICE if config.offload_optimizer is None else HOST
        buffers[tier] += int(max(work.widest, weight_shard) + gradient_shard * (2 + 2 * work.states))
    return buffers


def step_peak(
    config: ZeroConfig, ranks: int, work: Workload, step: Sequence[Stretch], cap: int, room: float, accumulates: bool
) -> int:
    """Return the most device memory that a step adds to the state, which counts the gradient shards as always there.

    The activations are largest as backward begins, and the gradients as it ends, so this follows the step through.

    Args:
        cap: the elements that may be gathered.
        room: what ``device_memory`` leaves beside the state.
        accumulates: whether an earlier backward has left gradients.
    """
    shards = config.shard_size or ranks
    offloads = bool(config.offload_optimizer)
    deferred = work.trained if accumulates and config.stage == 1 and ranks > 1 else 0  # what no_sync has held back
    # A reduce makes a new gradient shard on the device, unless one is there already or its home is elsewhere.
    makes_shards = not (offloads or (accumulates and not deferred))
    held = _gathered(config, shards, work, cap) + deferred
    if makes_shards:  # the state counts them, but they do not exist as the step begins
        held -= work.trained // shards

    plan_of = {name: plan for plan in work.plans for name in plan.parameters}
    waiting: dict[int, list[int]] = {}  # by a plan's id, the bytes of each gradient that has arrived
    reducing: deque[int] = deque(maxlen=1 if config.device_memory or config.host_memory else 2)
    large_leaving: deque[int] = deque(maxlen=_LARGE_KEPT)  # offloaded shards on their way to the host
    small_leaving: defaultdict[int, deque[int]] = defaultdict(lambda: deque(maxlen=_SMALL_KEPT))  # by size

    def beside_activations() -> int:
        in_pool = held + sum(reducing) + sum(large_leaving) + sum(map(sum, small_leaving.values()))
        return int(min(in_pool, room)) + sum(map(sum, waiting.values()))

    peak = 0
    for stretch in step:
        peak = max(peak, stretch.peak + beside_activations())
        if stretch.gradient is None:
            continue
        plan = plan_of[stretch.gradient]
        arrived = waiting.setdefault(id(plan), [])
        # A gradient that is added to a deferred one takes no memory of its own.
        arrived.append(0 if deferred else plan.parameters[stretch.gradient].numel() * plan.kind.dtype.itemsize)
        if len(arrived) < len(plan.parameters):
            continue

        # The chunk is complete, and is reduced.
        shard = gradient_bytes(plan.shard_length(shards, ranks // shards), plan.kind)
        packed = shards * shard if shards > 1 else 0
        if makes_shards:
            reducing.append(packed)
            held += shard
        else:
            reducing.append(packed + shard)
        if offloads:
            leaving = small_leaving[shard] if shard < _LARGE_BYTES else large_leaving
            leaving.append(shard)
        if deferred:
            held -= shards * shard
        peak = max(peak, stretch.held + beside_activations())
        del waiting[id(plan)]
    return peak


def whole_update_peak(config: ZeroConfig, ranks: int, work: Workload) -> int:
    """Return the bytes that an optimizer which needs whole tensors adds: a chunk's masters and gradients, whole."""
    shards = config.shard_size or ranks
    whole_copies = 3 if shards > 1 else 2  # the third is for the way back to the other ranks
    return work.widest * (whole_copies * shards + 1)


def _gathered(config: ZeroConfig, shards: int, work: Workload, cap: int) -> int:
    """Return the bytes of the full buffers that a pass keeps filled, and of the offloaded shards it uploads ahead."""
    sharded = [plan for plan in work.plans if not plan.kind.resident]
    if not sharded or not (shards > 1 or config.offload_params):
        return 0
    largest = max(sharded, key=_weight_bytes)
    others = [plan for plan in sharded if plan is not largest]
    other_bytes = sum(map(_weight_bytes, others))
    other_numel = sum(plan.numel for plan in others)
    share_cached = min(1, max(0, cap - largest.numel) / max(1, other_numel))
    uploaded = 0.0
    if others and config.offload_params and shards > 1:
        uploaded = other_bytes / shards * min(1, (DEPTH + 1) / len(others))
    return int(_weight_bytes(largest) + other_bytes * share_cached + uploaded)


def _weight_bytes(plan: ChunkPlan) -> int:
    return plan.numel * plan.kind.dtype.itemsize
