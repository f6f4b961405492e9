"""Which ranks save a set of objects together."""

from __future__ import annotations

import dataclasses
from typing import Any

from torch import nn
from torch.nn.parallel import DistributedDataParallel

from ignite_zero import _torch, _tree
from ignite_zero._comm.group import RankGroup
from ignite_zero._memory.pool import MemoryPool
from ignite_zero._model.handles import sharded_models_of
from ignite_zero._optim.optimizer import ZeroOptimizer
from ignite_zero._sharding.model import ShardedModel, group_of


def unwrapped(obj: Any) -> Any:
    """Wrappers put a prefix on every key, which would tie a checkpoint to the way the model was run."""
    while isinstance(obj, nn.Module):
        inner = obj.module if isinstance(obj, nn.DataParallel | DistributedDataParallel) else _torch.uncompiled(obj)
        if inner is obj:
            break
        obj = inner
    return obj


def sharded_models_in(objects: Any) -> list[ShardedModel]:
    modules = [obj._core.model if isinstance(obj, ZeroOptimizer) else obj for _, obj in _tree.leaves(objects)]
    found = (
        sharded
        for module in {id(each): each for each in modules}.values()
        if isinstance(module, nn.Module)
        for sharded in sharded_models_of(module)
    )
    return list({id(sharded): sharded for sharded in found}.values())


@dataclasses.dataclass(frozen=True)
class Ranks:
    """Those of the sharded objects, or else the world."""

    group: RankGroup
    sharded_models: list[ShardedModel]

    @property
    def pools(self) -> list[MemoryPool]:
        return list({id(sharded.pool): sharded.pool for sharded in self.sharded_models}.values())

    @classmethod
    def of(cls, objects: Any) -> Ranks:
        sharded_models = sharded_models_in(objects)
        different = "These objects are sharded over different process groups. Give each its own Checkpoint."
        return cls(group_of(sharded_models, different), sharded_models)
