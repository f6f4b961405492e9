"""``explain``."""

import dataclasses
from collections.abc import Iterator

from torch import nn

from ignite_zero._config import ZeroConfig
from ignite_zero._memory.tiers import KINDS, TIERS
from ignite_zero._model.recompute.recomputer import recomputers_of
from ignite_zero._sharding.model import ShardedModel
from ignite_zero._sizes import format_bytes
from ignite_zero._tensors.handles import sharded_models_of

_ALWAYS_SHOWN = ("stage", "recompute")
_PHASES = ("forward", "backward", "update")
_ROUTES = {
    "gathered": "gathered from other ranks",
    "reduced": "of gradients sent to other ranks",
    "host_to_device": "from the host to the device",
    "device_to_host": "from the device to the host",
    "disk_to_host": "read from the disk",
    "host_to_disk": "written to the disk",
}
_WORTH_NAMING = 0.02  # the share of a step's time from which a wait for one rank is reported


def explain(model: nn.Module) -> str:
    """Return a text for a person about a sharded model on this rank. It communicates nothing.

    It has the settings in force and why each was chosen, and what lies in which tier. After a few steps it also has
    what a step moves, where its time goes, and which rank was waited for.

    Examples:
        >>> explain(torch.nn.Linear(4, 4))
        'This Linear is not sharded.'
    """
    sharded_models = sharded_models_of(model)
    if not sharded_models:
        return f"This {type(model).__name__} is not sharded."
    lines: list[str] = []
    for sharded in sharded_models:
        group = sharded.group
        lines.append(f"{type(model).__name__} on rank {group.ranks[group.rank]} of {group.size}, on {sharded.device}")
        sections = {
            "Settings": _settings(sharded),
            "Memory": _memory(sharded),
            "Recomputation": _recomputation(model, sharded.config),
            "The last step moved": _traffic(sharded),
            "Time": _time(sharded),
        }
        for heading, section in sections.items():
            content = [f"  {line}" for line in section]
            if content:
                lines += [f"{heading}:", *content]
    return "\n".join(lines)


def _settings(sharded: ShardedModel) -> Iterator[str]:
    choice = sharded.choice
    for field in dataclasses.fields(ZeroConfig):
        value = getattr(choice.config, field.name)
        if field.name in choice.reasons:
            yield f"{field.name}={value!r}: chosen. {choice.reasons[field.name]}"
        elif value != field.default:
            yield f"{field.name}={value!r}: given."
        elif field.name in _ALWAYS_SHOWN:
            yield f"{field.name}={value!r}: the default."


def _memory(sharded: ShardedModel) -> Iterator[str]:
    pool = sharded.pool
    for tier in TIERS:
        parts = [f"{kind} {format_bytes(pool.held[tier, kind])}" for kind in KINDS if pool.held[tier, kind]]
        peak = pool.peak[tier, "total"]
        yield f"{tier}: {', '.join(parts) or 'nothing'}" + (f"; at most {format_bytes(peak)} so far" if peak else "")


def _recomputation(model: nn.Module, config: ZeroConfig) -> Iterator[str]:
    if not config.recompute:
        return
    recomputers = recomputers_of(model)
    dropped = [recomputer.name for recomputer in recomputers if recomputer.was_dropped]
    names = dropped if len(dropped) <= 3 else [dropped[0], "...", dropped[-1]]
    listed = f": {', '.join(names)}" if names else ""
    yield f"{len(dropped)} of {len(recomputers)} blocks were recomputed in the last forward with gradients{listed}"
    for recomputer in recomputers:
        if recomputer.left_alone_because:
            yield f"{recomputer.name} is left alone, because {recomputer.left_alone_because}"


def _traffic(sharded: ShardedModel) -> Iterator[str]:
    moved = sharded.schedule.clock.moved
    for route, words in _ROUTES.items():
        if moved[route]:
            yield f"{format_bytes(moved[route])} {words}"


def _time(sharded: ShardedModel) -> Iterator[str]:
    clock = sharded.schedule.clock
    if not clock.steps:
        yield "known after the first three steps"
        return

    def per_step(seconds: float) -> str:
        return f"{1000 * seconds / clock.steps:,.1f} ms"

    phases = [f"{phase} {per_step(clock.seconds[phase])}" for phase in _PHASES if clock.seconds[phase]]
    rest = clock.seconds["step"] - sum(clock.seconds[phase] for phase in _PHASES)
    phases.append(f"elsewhere, as in loading data, {per_step(max(rest, 0))}")
    yield f"{per_step(clock.seconds['step'])} a step by the host's clock, over {clock.steps} steps: {', '.join(phases)}"
    yield f"{per_step(clock.seconds['waiting'])} of that in waiting for other ranks and for transfers"
    for rank, seconds in clock.waited_for.most_common(1):
        if seconds > _WORTH_NAMING * clock.seconds["step"]:
            yield f"waited most for rank {sharded.group.ranks[rank]}: {per_step(seconds)} a step"
