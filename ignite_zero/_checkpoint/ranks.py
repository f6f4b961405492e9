"""Which ranks save a set of objects together."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any, TypeVar

from torch import nn
from torch.nn.parallel import DistributedDataParallel

from ignite_zero import _torch
from ignite_zero._checkpoint import tree
from ignite_zero._chunks.owner import Owner, owners_of
from ignite_zero._memory.account import Account
from ignite_zero._optim.optimizer import ZeroOptimizer
from ignite_zero._transfer.team import Team

T = TypeVar("T")


def unwrapped(obj: Any) -> Any:
    """Wrappers put a prefix on every key, which would tie a checkpoint to the way the model was run."""
    while isinstance(obj, nn.Module):
        inner = obj.module if isinstance(obj, nn.DataParallel | DistributedDataParallel) else _torch.uncompiled(obj)
        if inner is obj:
            break
        obj = inner
    return obj


def owners_in(objects: Any) -> list[Owner]:
    modules = [obj._model if isinstance(obj, ZeroOptimizer) else obj for _, obj in tree.leaves(objects)]
    found = (
        owner
        for module in {id(each): each for each in modules}.values()
        if isinstance(module, nn.Module)
        for owner in owners_of(module)
    )
    return list({id(owner): owner for owner in found}.values())


@dataclasses.dataclass(frozen=True)
class Ranks:
    """Those of the sharded objects, or else the world."""

    team: Team
    timeout: float | None
    owners: list[Owner]

    @property
    def accounts(self) -> list[Account]:
        return list({id(owner.account): owner.account for owner in self.owners}.values())

    @classmethod
    def of(cls, objects: Any) -> Ranks:
        owners = owners_in(objects)
        if not owners:
            return cls(Team.of(None), None, [])
        if any(owner.team.ranks != owners[0].team.ranks for owner in owners):
            raise ValueError("These objects are sharded over different process groups. Give each its own Checkpoint.")
        timeout = min((owner.timeout for owner in owners if owner.timeout), default=None)
        return cls(owners[0].team, timeout, owners)

    def run(self, label: str, work: Callable[[], T]) -> list[T]:
        """Local work of any length. Every rank gets all results, or the same error."""
        return self.team.run(label, work, self.timeout)

    def together(self, label: str, work: Callable[[], T]) -> T:
        """Work that may itself communicate. Each rank keeps its result, but an error on one is raised on all."""
        errors: list[Exception] = []
        try:
            result = work()
        except Exception as error:
            if self.team.failure:
                raise
            errors.append(error)

        def report() -> None:
            if errors:
                raise errors.pop()

        if self.team.vote(label, bool(errors), self.timeout):
            self.run(label, report)
        return result
