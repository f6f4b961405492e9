"""``memory_stats``."""

from __future__ import annotations

from typing import Any

from torch import nn

from ignite_zero._chunks.owner import owners_of
from ignite_zero._memory.tiers import KINDS, TIERS

ROUTES = ("host_to_device", "device_to_host", "disk_to_host", "host_to_disk", "gathered", "reduced")


def memory_stats(model: nn.Module) -> dict[str, Any]:
    """What this rank holds for a sharded model and its optimizers, in bytes. It communicates nothing.

    Returns:
        ``stats[tier][kind]["current"]`` and ``["peak"]``, where the tier is ``"device"``, ``"host"`` or ``"disk"`` and
        the kind is ``"weights"``, ``"gathered"``, ``"gradients"``, ``"optimizer"``, ``"activations"``, ``"buffers"`` or
        ``"total"``. ``stats["gathered_parameters"]`` has the same two keys, in elements. ``stats["moved"]`` by route,
        ``stats["wait_seconds"]`` and ``stats["meetings"]`` count from the start. All are 0 for an ordinary model.

    Examples:
        >>> memory_stats(torch.nn.Linear(4, 4))["device"]["weights"]
        {'current': 0, 'peak': 0}
    """
    owners = owners_of(model)
    accounts = [owner.account for owner in owners]
    stats: dict[str, Any] = {
        tier: {
            kind: {
                "current": sum(account.held[tier, kind] for account in accounts),
                "peak": sum(account.peak[tier, kind] for account in accounts),
            }
            for kind in (*KINDS, "total")
        }
        for tier in TIERS
    }
    stats["gathered_parameters"] = {
        "current": sum(owner.gatherer.live for owner in owners),
        "peak": sum(owner.gatherer.peak for owner in owners),
    }
    stats["moved"] = {route: sum(account.moved[route] for account in accounts) for route in ROUTES}
    stats["wait_seconds"] = sum(account.wait_seconds for account in accounts)
    stats["meetings"] = sum(team.meetings for team in {owner.team for owner in owners})
    return stats
