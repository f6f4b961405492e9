"""ZeRO for PyTorch-Ignite: sharded optimizer state, gradients and weights."""

from ignite_zero._config import ZeroConfig
from ignite_zero._handlers.checkpoint.handler import Checkpoint
from ignite_zero._handlers.checkpoint.model_checkpoint import ModelCheckpoint
from ignite_zero._handlers.checkpoint.sharded_saver import ShardedSaver
from ignite_zero._handlers.events import ZeroEvents
from ignite_zero._handlers.join import ZeroJoin
from ignite_zero._handlers.stats import ZeroStatsHandler
from ignite_zero._handlers.update import ZeroUpdate
from ignite_zero._model.contexts import gathered, join
from ignite_zero._model.explain import explain
from ignite_zero._model.init import Init
from ignite_zero._model.memory_stats import memory_stats
from ignite_zero._model.unwrap import unshard
from ignite_zero._model.wrap import shard
from ignite_zero._optim.optimizer import ZeroOptimizer

__all__ = [
    "Checkpoint",
    "Init",
    "ModelCheckpoint",
    "ShardedSaver",
    "ZeroConfig",
    "ZeroEvents",
    "ZeroJoin",
    "ZeroOptimizer",
    "ZeroStatsHandler",
    "ZeroUpdate",
    "explain",
    "gathered",
    "join",
    "memory_stats",
    "shard",
    "unshard",
]
