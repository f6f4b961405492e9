"""The objects that a checkpoint holds: the modules inside wrappers, the sharded models, and their ranks."""

import functools
from typing import Any

from torch import nn

from ignite_zero import _torch, _tree
from ignite_zero._comm.group import RankGroup
from ignite_zero._memory.pool import MemoryPool
from ignite_zero._optim.optimizer import ZeroOptimizer
from ignite_zero._sharding.model import ShardedModel, group_of
from ignite_zero._tensors.handles import sharded_models_of
from ignite_zero._tree import StateDict


def unwrapped(obj: Any) -> Any:
    """A module without its wrappers, whose prefix on every key would tie a checkpoint to the way the model was run."""
    if isinstance(obj, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return unwrapped(obj.module)
    inner = _torch.uncompiled(obj) if isinstance(obj, nn.Module) else obj
    return obj if inner is obj else unwrapped(inner)


def sharded_models_in(objects: StateDict) -> list[ShardedModel]:
    found = (obj._core.model if isinstance(obj, ZeroOptimizer) else obj for _, obj in _tree.leaves(objects))
    modules = {id(obj): obj for obj in found if isinstance(obj, nn.Module)}.values()
    return list(dict.fromkeys(sharded for module in modules for sharded in sharded_models_of(module)))


def pools_of(objects: StateDict) -> list[MemoryPool]:
    return list(dict.fromkeys(sharded.pool for sharded in sharded_models_in(objects)))


def group_for(objects: StateDict) -> RankGroup:
    """The ranks of the sharded objects, or else the world."""
    different = "These objects are sharded over different process groups. Give each its own Checkpoint."
    return group_of(sharded_models_in(objects), different)


def is_from(obj: object, package: str, name: str) -> bool:
    """``isinstance`` for a class of an optional package, which is not imported for this."""
    return (package, name) in _ancestors(type(obj))  # type: ignore[arg-type]


@functools.lru_cache(maxsize=256)
def _ancestors(kind: type) -> frozenset[tuple[str, str]]:
    return frozenset((str(base.__module__).partition(".")[0], base.__name__) for base in kind.__mro__)
