"""``ShardedModel``: builds and holds the parts that shard one model.

Note [Who owns what]: a parameter's handle holds its chunk and its ``ShardedModel``. Every reference from that model to
a chunk or a parameter is weak. So dropping a model on all ranks returns its memory at once, without the cyclic
collector: see ``dropped.py``.
"""

from __future__ import annotations

import copy
import weakref
from collections.abc import Iterable
from typing import Protocol

import torch

from ignite_zero import _torch
from ignite_zero._comm.group import RankGroup
from ignite_zero._comm.request import digest
from ignite_zero._sharding.chunk import Chunk, Chunks
from ignite_zero._sharding.chunk_kinds import ResidentChunk, ShardedChunk
from ignite_zero._sharding.context import Backend, ChunkContext
from ignite_zero._sharding.dropped import ChunkKeeper
from ignite_zero._sharding.layout import ChunkKind
from ignite_zero._sharding.member import Member
from ignite_zero._sharding.planner import Choice
from ignite_zero._sharding.schedule import Schedule
from ignite_zero._sharding.user_collectives import serve_at_collectives
from ignite_zero._sharding.user_tensors import UserTensors

_by_context: weakref.WeakValueDictionary[int, ShardedModel] = weakref.WeakValueDictionary()


class Optimizer(Protocol):
    """What a model knows of its optimizers."""

    @property
    def loss_scale(self) -> float | None: ...

    def close(self) -> None:
        """Free the optimizer's state, because the model is about to be an ordinary one again."""


class ShardedModel:
    """The sharded side of a model, which its parameters refer to.

    Attributes:
        choice: the settings as the user gave them, and as they are in force. ``config`` is the latter.
        trained: whether it has ever had an optimizer.
        consolidated: whether any member holds a whole copy of itself.
        user_tensors: the tensors that the user holds and takes for weights.
    """

    def __init__(self, choice: Choice, group: RankGroup, device: torch.device, backend: Backend, number: int = 0):
        self.context = ChunkContext(choice, group, device, backend, number or next(group.coordinator.numbers))
        self.choice = choice
        self.config = choice.config
        self.group = group
        self.device = device
        self.pool = self.context.pool
        self.chunks = Chunks()
        self.schedule = Schedule(self.context, self.chunks)
        self._keeper = ChunkKeeper(self.schedule.server, self.chunks)
        if not number:  # a copy may be made on one rank alone, and its original is served already
            serve_at_collectives(self.schedule)
        self.optimizers: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self.next_index = 0  # of a chunk
        self._copies = 0  # how often the model has been deep-copied
        self.trained = False
        self.consolidated = False
        self.user_tensors = UserTensors(self.schedule.gatherer)
        self.context.owner = weakref.ref(self)
        _by_context[id(self.context)] = self

    @staticmethod
    def of(chunk: Chunk) -> ShardedModel:
        return chunk.context.owner()

    @staticmethod
    def devices() -> list[torch.device]:
        """Return the devices of this process's sharded models, those of trained models first."""
        models = [model for model in _by_context.values() if model.context.alive]
        models.sort(key=lambda model: not model.trained)
        return list(dict.fromkeys(model.device for model in models))

    def add_chunk(self, index: int, members: list[Member], kind: ChunkKind) -> Chunk:
        chunk_class = ResidentChunk if kind.resident else ShardedChunk
        chunk = chunk_class(self.context, index, members, kind)
        self.chunks[index] = chunk
        chunk.on_drop = self._keeper
        self.next_index = max(self.next_index, index + 1)
        # Under lockstep only the cap may evict a chunk, because the cap is equal on all ranks and the pool is not.
        if isinstance(chunk, ShardedChunk) and not self.config.lockstep:
            self.pool.add_evictable(chunk)
        return chunk

    def copy_chunk(self, original: Chunk) -> Chunk:
        """Add a copy of another model's chunk. It is sharded, so that arithmetic such as an average reaches masters."""
        original.notice_edits()
        members = [copy.copy(member) for member in original.members]
        for member, other in zip(members, original.members):
            member.reset()
            member.edits.digest = other.edits.digest
        with _torch.internal_ops():
            twin = self.add_chunk(original.index, members, original.kind._replace(resident=False))
            if original.master.dtype == original.master_dtype:
                twin.widen()
            twin.uncounted = int(original.resident)
            tier = original.master.work_tier
            with original.master.opened(tier) as source, twin.master.opened(tier, read=False, write=True) as target:
                twin.round_weights(target.copy_(source), tier)
        return twin

    def __deepcopy__(self, memo: dict[int, object]) -> ShardedModel:
        """Return a model without chunks.

        Its number is derived from this model's, so that a copy on one rank alone does not shift later models' numbers.
        """
        self.user_tensors.check(runs=False)
        self._copies += 1
        number = digest(self.context.number, self._copies)
        twin = ShardedModel(self.choice, self.group, self.device, self.context.backend, number)
        twin.context.chunk_size = self.context.chunk_size
        twin.next_index = self.next_index
        twin.user_tensors.replace_kept_views = self.user_tensors.replace_kept_views
        twin.schedule.gatherer.cap = self.schedule.gatherer.cap
        twin.schedule.gatherer.keeps = self.schedule.gatherer.keeps
        twin.pool.reserve = dict(self.pool.reserve)
        return twin


def group_of(models: Iterable[ShardedModel], different: str) -> RankGroup:
    """Return the ranks of ``models`` with their shortest timeout, or the world if there is no model.

    Args:
        different: the message of the error for models on different ranks.
    """
    models = list(models)
    if not models:
        return RankGroup.of()
    if any(model.group.ranks != models[0].group.ranks for model in models):
        raise ValueError(different)
    timeouts = [model.config.timeout for model in models if model.config.timeout]
    return RankGroup(models[0].group.coordinator, min(timeouts, default=None))
