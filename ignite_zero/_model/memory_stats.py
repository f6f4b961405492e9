"""``memory_stats``."""

from typing import Any

from torch import nn

from ignite_zero._memory.tiers import KINDS, TIERS
from ignite_zero._tensors.handles import sharded_models_of

ROUTES = ("host_to_device", "device_to_host", "disk_to_host", "host_to_disk", "gathered", "reduced")


def memory_stats(model: nn.Module) -> dict[str, Any]:
    """Return what this rank holds for a sharded model and its optimizers, in bytes. It communicates nothing.

    Returns:
        ``stats[tier][kind]["current"]`` and ``["peak"]``, where the tier is ``"device"``, ``"host"`` or ``"disk"`` and
        the kind is ``"weights"``, ``"gathered"``, ``"gradients"``, ``"optimizer"``, ``"activations"``, ``"buffers"`` or
        ``"total"``. ``stats["gathered_parameters"]`` has the same two keys, in elements. ``stats["moved"]`` by route,
        ``stats["wait_seconds"]`` and ``stats["meetings"]`` count from the start. All are 0 for an ordinary model.

    Examples:
        >>> memory_stats(torch.nn.Linear(4, 4))["device"]["weights"]
        {'current': 0, 'peak': 0}
    """
    sharded_models = sharded_models_of(model)
    pools = [sharded.pool for sharded in sharded_models]

    def usage(key: tuple[str, str]) -> dict[str, int]:
        return {"current": sum(pool.held[key] for pool in pools), "peak": sum(pool.peak[key] for pool in pools)}

    stats: dict[str, Any] = {}
    for tier in TIERS:
        stats[tier] = {kind: usage((tier, kind)) for kind in (*KINDS, "total")}
    gatherers = [sharded.schedule.gatherer for sharded in sharded_models]
    stats["gathered_parameters"] = {
        "current": sum(gatherer.live for gatherer in gatherers),
        "peak": sum(gatherer.peak for gatherer in gatherers),
    }
    stats["moved"] = {route: sum(pool.moved[route] for pool in pools) for route in ROUTES}
    stats["wait_seconds"] = sum(pool.waiting.seconds for pool in pools)
    coordinators = {sharded.group.coordinator for sharded in sharded_models}
    stats["meetings"] = sum(coordinator.meetings for coordinator in coordinators)
    return stats
