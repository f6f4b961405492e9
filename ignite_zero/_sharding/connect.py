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

_REQUEST_BYTES = 256


def connect(group: RankGroup, device: torch.device, config: ZeroConfig) -> Backend:
    """Called on every rank: the fastest backend that works here."""
    if not (config.shared_memory and group.coordinator.fast_exchange):
        segment = Segment.open(group, list(range(group.size)), _REQUEST_BYTES) if config.shared_memory else None
        group.coordinator.fast_exchange = segment.exchange if segment else None
    ranks, shards = list(range(group.size)), config.shard_size or group.size
    transport = within = _transport(group, [ranks[start : start + shards] for start in ranks[::shards]], device, config)
    if shards < group.size:
        replicas = [ranks[start::shards] for start in range(shards)]
        transport = Replicated(within, _transport(group, replicas, device, config))
    if device.type != "cpu":
        return Backend(transport)
    # Small gradients would sit in the holes that large ones leave in the heap, and prevent their reuse.
    mapped = functools.partial(mapped_shard, within, config)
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
    ranks = next(ranks for ranks in partition if group.rank in ranks)
    if len(ranks) == 1:
        return Alone(group, ranks)
    if needs_collectives(device) or group.connection.backend == "fake":
        return Collectives(group, ranks, Communicator.of(group, ranks, device))
    segment = Segment.open(group, ranks, SLOT_BYTES) if config.shared_memory else None
    return SharedMemory(group, ranks, segment) if segment else Sockets(group, ranks)
