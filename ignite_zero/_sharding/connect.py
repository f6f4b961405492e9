"""The choice of a backend. This is the one place where the code for CPU ranks is plugged in."""

import functools
from collections.abc import Sequence

import torch

from ignite_zero._comm.communicator import Communicator
from ignite_zero._comm.group import RankGroup
from ignite_zero._comm.transport import Alone, Collectives, Replicated, Transport
from ignite_zero._config import ZeroConfig
from ignite_zero._cpu.heap import HeapWatch
from ignite_zero._cpu.mapped import mapped_shard
from ignite_zero._cpu.segment import Segment
from ignite_zero._cpu.shared_memory import SLOT_BYTES, SharedMemory
from ignite_zero._cpu.sockets import Sockets
from ignite_zero._sharding.context import Backend, ChunkContext
from ignite_zero._sharding.layout import ChunkPlan

_REQUEST_BYTES = 256  # enough for a packed ``Request``


def connect(group: RankGroup, device: torch.device, config: ZeroConfig) -> Backend:
    """Return the fastest backend that works here. All ranks call this at once."""
    ranks = list(range(group.size))
    if not config.shared_memory:
        group.coordinator.fast_exchange = None
    elif not group.coordinator.fast_exchange:
        segment = Segment.open(group, ranks, _REQUEST_BYTES)
        group.coordinator.fast_exchange = segment.exchange if segment else None

    # With 4 ranks and shard_size=2, the sharding groups are [0, 1] and [2, 3], and the replicas [0, 2] and [1, 3].
    shards = config.shard_size or group.size
    sharding_groups = [ranks[start : start + shards] for start in ranks[::shards]]
    within = _transport(group, sharding_groups, device, config)
    transport = within
    if shards < group.size:
        replicas = [ranks[start::shards] for start in range(shards)]
        transport = Replicated(within, _transport(group, replicas, device, config))
    if device.type != "cpu":
        return Backend(transport)
    mapped = functools.partial(mapped_shard, within, config)
    # Small gradients are summed, or they would sit in the holes that large ones leave in the heap and block reuse.
    return Backend(transport, mapped, HeapWatch().after_step, sums_small_gradients=True)


def warm_up(context: ChunkContext, plans: Sequence[ChunkPlan]) -> None:
    """Have the transport ready for the transfers of these chunks. Called on every rank, before they take any memory."""
    transport = context.transport
    job = context.job(-1, "the transport", "warm-up")
    for plan in plans:
        length = plan.shard_length(transport.size, context.group.size // transport.size)
        with context.group.connection.transferring():
            transport.warm_up(length, plan.kind.dtype, plan.kind.trainable, job)


def needs_collectives(device: torch.device) -> bool:
    return device.type not in ("cpu", "meta")


def _transport(group: RankGroup, partition: list[list[int]], device: torch.device, config: ZeroConfig) -> Transport:
    """Return the transport between this rank and the others in its part of ``partition``."""
    ranks = next(ranks for ranks in partition if group.rank in ranks)
    if len(ranks) == 1:
        return Alone(group, ranks)
    if needs_collectives(device) or group.connection.backend == "fake":
        return Collectives(group, ranks, Communicator.of(group, ranks, device))
    segment = Segment.open(group, ranks, SLOT_BYTES) if config.shared_memory else None
    return SharedMemory(group, ranks, segment) if segment else Sockets(group, ranks)
