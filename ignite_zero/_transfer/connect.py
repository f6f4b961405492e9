"""The choice of a transport."""

from __future__ import annotations

from datetime import timedelta

import torch
import torch.distributed as dist

from ignite_zero._transfer.shared_memory import SLOT_BYTES, SharedMemory
from ignite_zero._transfer.sockets import Sockets
from ignite_zero._transfer.team import Team
from ignite_zero._transfer.transport import Alone, Collectives, Replicated, Transport


def connect(team: Team, device: torch.device, shard_size: int, shared_memory: bool, timeout: float | None) -> Transport:
    """Called on every rank: the fastest transport that works here."""
    ranks = list(range(team.size))
    groups = [ranks[start : start + shard_size] for start in range(0, team.size, shard_size)]
    within = _connect(team, groups, device, shared_memory, timeout)
    if shard_size == team.size:
        return within
    replicas = [ranks[start::shard_size] for start in range(shard_size)]
    return Replicated(within, _connect(team, replicas, device, shared_memory, timeout))


def needs_collectives(device: torch.device) -> bool:
    return device.type not in ("cpu", "meta")


def _connect(
    team: Team, partition: list[list[int]], device: torch.device, shared_memory: bool, timeout: float | None
) -> Transport:
    members = next(members for members in partition if team.rank in members)
    if len(members) == 1:
        return Alone(team, members, timeout)
    if needs_collectives(device) or team.backend == "fake":
        return Collectives(team, members, timeout, _own_group(team, partition, members, timeout))
    segment = team.open_segment(members, SLOT_BYTES, timeout) if shared_memory else None
    return SharedMemory(team, members, timeout, segment) if segment else Sockets(team, members, timeout)


def _own_group(team: Team, partition: list[list[int]], members: list[int], timeout: float | None) -> dist.ProcessGroup:
    """A communicator apart from the user's, so that their collectives and ours cannot be paired by mistake."""
    if tuple(members) not in team.groups:
        world = team.size == dist.get_world_size()
        for each in partition if world else [members]:
            ranks = [team.ranks[rank] for rank in each]
            team.groups[tuple(each)] = dist.new_group(
                ranks, timedelta(seconds=timeout or team.timeout), team.backend, use_local_synchronization=not world
            )
    return team.groups[tuple(members)]
