"""The objects that a checkpoint holds: the modules inside wrappers, the sharded models, and their ranks."""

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
    """Return a module without DDP's or ``torch.compile``'s wrapper, whose prefix would otherwise be on every key."""
    if isinstance(obj, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return unwrapped(obj.module)
    inner = _torch.uncompiled(obj) if isinstance(obj, nn.Module) else obj
    return obj if inner is obj else unwrapped(inner)


def sharded_models_in(objects: StateDict) -> list[ShardedModel]:
    """Return the sharded models of the modules and the ``ZeroOptimizer`` objects among ``objects``, each once."""
    modules = {}
    for _, obj in _tree.leaves(objects):
        module = obj._core.model if isinstance(obj, ZeroOptimizer) else obj
        if isinstance(module, nn.Module):
            modules[id(module)] = module
    models: list[ShardedModel] = []
    for module in modules.values():
        models += sharded_models_of(module)
    return list(dict.fromkeys(models))


def pools_of(objects: StateDict) -> list[MemoryPool]:
    """Return the memory pools of the sharded objects, each once."""
    return list(dict.fromkeys(sharded.pool for sharded in sharded_models_in(objects)))


def group_for(objects: StateDict) -> RankGroup:
    """Return the ranks of the sharded objects, or the world if none is sharded."""
    error_if_several = "These objects are sharded over different process groups. Give each its own Checkpoint."
    return group_of(sharded_models_in(objects), error_if_several)
