"""Making sure that all ranks are about to take the same step."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from ignite_zero._chunks.owner import GRADIENTS_DIFFER, Owner
from ignite_zero._model.state import check_equal
from ignite_zero._transfer.ballot import digest

_LABEL = "optimizer.step()"


def meet_for_step(owners: Sequence[Owner], optimizer: int, groups: Sequence[Mapping[str, Any]], flags: int) -> int:
    """The rendezvous at which the last reduces are finished. It returns the union of the ranks' ``flags``.

    One digest stands for all that must be equal. Only if that differs do the ranks compare the details.
    """
    team, timeout = owners[0].team, owners[0].timeout
    for owner in owners:
        owner.check_snapshots()
        owner.reducer.flush(owner)
    settings = digest(hyperparameters(groups)) if team.size > 1 else 0

    def stamp() -> int:
        stamps = [(chunk.stamp(), chunk.gradients.stamp()) for owner in owners for chunk in owner.all_chunks()]
        return hash((settings, optimizer, *stamps, *(owner.history for owner in owners))) >> 1

    with owners[0].account.waiting():
        verdict = team.rendezvous(_LABEL, flags, stamp, timeout)
    if verdict.differs:
        _name_the_difference(owners, optimizer, groups)
    for owner in owners:
        owner.reducer.reduce_deferred(owner)
        for chunk in owner.all_chunks():
            chunk.forget_edits()
    return verdict.bits


def _name_the_difference(owners: Sequence[Owner], optimizer: int, groups: Sequence[Mapping[str, Any]]) -> None:
    def require(facts: dict[str, str], cure: str) -> None:
        owners[0].team.require_equal(_LABEL, facts, cure, owners[0].timeout)

    require({"the optimizer": f"number {optimizer}"}, "Step them in the same order on every rank.")
    require(
        {"the layers that they ran": f"digest {digest([owner.history for owner in owners]):x}"},
        "lockstep=True promises that all ranks run the same ones. Leave it off for this model.",
    )
    require(hyperparameters(groups), "Give every rank's scheduler the same inputs.")
    check_equal(list(owners), _LABEL)
    chunks = [chunk for owner in owners for chunk in owner.all_chunks()]
    stamps = {f"the gradients of {chunk.name}": f"digest {chunk.gradients.stamp():x}" for chunk in chunks}
    require(stamps, f"One of them {GRADIENTS_DIFFER}")


def hyperparameters(groups: Sequence[Mapping[str, Any]]) -> dict[str, str]:
    """Those that can be compared between processes without waiting for the device."""

    def is_plain(value: Any) -> bool:
        if isinstance(value, list | tuple):
            return all(map(is_plain, value))
        return isinstance(value, int | float | str | None) or (isinstance(value, Tensor) and value.is_cpu)

    return {
        f"{name} of group {index}": repr(value.tolist() if isinstance(value, Tensor) else value)
        for index, group in enumerate(groups)
        for name, value in group.items()
        if name not in ("params", "param_names") and is_plain(value)
    }
