"""``ShardedModel``: builds and holds the parts that shard one model.

Note [Who owns what]: a parameter's handle holds its chunk and this. Every reference to a chunk or a parameter from here
is weak. So dropping a model on all ranks returns its memory at once, without the cyclic collector: see ``dropped.py``.
"""

from __future__ import annotations

import copy
import weakref
from collections.abc import Callable, Iterable
from typing import Protocol

import torch
from torch import Tensor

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
from ignite_zero._sharding.snapshots import Snapshots
from ignite_zero._sharding.user_collectives import serve_at_collectives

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
        snapshots: the copies that ``state_dict()`` has handed out.
        ties: pairs of which the first was assigned the other's ``.data``.
        sources: for a frozen weight, watches on the tensors that it was built from, each with its version then.
        kept: for each view that has outlived ``gathered()``, what makes it a proxy.
        replace_kept: does that for the views of chunks that are still gathered.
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
        self.next_index = self._copies = 0
        self.trained = self.consolidated = False
        self.snapshots = Snapshots()
        self.ties: list[tuple[Member, Member]] = []
        self.sources: dict[Member, list[tuple[Tensor, int]]] = {}
        self.kept: list[Callable[[], None]] = []
        self.replace_kept: Callable[[ShardedModel], None] = lambda _: None
        self.context.owner = weakref.ref(self)
        _by_context[id(self.context)] = self

    @staticmethod
    def of(chunk: Chunk) -> ShardedModel:
        return chunk.context.owner()

    @staticmethod
    def devices() -> list[torch.device]:
        """Those of this process's sharded models, the trained ones first."""
        models = sorted(
            (each for each in _by_context.values() if each.context.alive), key=lambda each: not each.trained
        )
        return list(dict.fromkeys(each.device for each in models))

    def add_chunk(self, index: int, members: list[Member], kind: ChunkKind) -> Chunk:
        chunk = self.chunks[index] = (ResidentChunk if kind.resident else ShardedChunk)(
            self.context, index, members, kind
        )
        chunk.on_drop = self._keeper
        self.next_index = max(self.next_index, index + 1)
        if isinstance(chunk, ShardedChunk) and not self.config.lockstep:  # there only the cap, equal on all, may evict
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
            twin.uncounted, tier = int(original.resident), original.master.work_tier
            with original.master.opened(tier) as source, twin.master.opened(tier, read=False, write=True) as target:
                twin.round_weights(target.copy_(source), tier)
        return twin

    def before_change(self) -> None:
        """Called before weights are updated or edited, so that no view of them is left with the old values."""
        self._replace_views()
        self.replace_kept(self)

    def check_copies(self) -> None:
        """Called before the model runs."""
        self._replace_views()
        self.check_snapshots()

    def _replace_views(self) -> None:
        while self.kept:
            self.kept.pop()()

    def write_back(self, member: Member, runs: bool = False, loads: bool = False) -> None:
        """Called before a weight is used. See Note [A state dict writes back]."""
        if member in self.snapshots.by_member:
            self.snapshots.write_back(member, self.before_change, runs, loads)

    def check_snapshots(self, forget: bool = True) -> None:
        """Keep the edits of copies that the user takes for weights, and raise for those that would be lost.

        Args:
            forget: whether the model is about to run or step, after which the copies' values are no longer compared.
        """
        if self.ties:
            first, second = (member.name for member in self.ties.pop())
            raise RuntimeError(
                f"{first!r} was assigned the data of {second!r}, but sharded weights cannot share memory. To tie them, "
                "assign the Parameter itself: b.weight = a.weight. To copy the values, use b.data.copy_(a.data)."
            )
        for member, watches in self.sources.items():
            if any(_torch.version(watch) != version for watch, version in watches):
                del self.sources[member]
                raise RuntimeError(
                    f"The tensor that the frozen {member.name!r} was built from has been changed in place. The shards "
                    "are a copy, so the model has not changed. Edit the parameter itself, or build it from a clone()."
                )
        for member in list(self.snapshots.by_member):
            self.write_back(member, runs=forget)

    def __deepcopy__(self, memo: dict[int, object]) -> ShardedModel:
        """A model without chunks, numbered after this one so that a copy on one rank alone confuses no other."""
        self.check_snapshots(forget=False)
        self._copies += 1
        number = digest(self.context.number, self._copies)
        twin = ShardedModel(self.choice, self.group, self.device, self.context.backend, number)
        twin.context.chunk_size, twin.next_index = self.context.chunk_size, self.next_index
        twin.replace_kept = self.replace_kept
        mine, its = self.schedule.gatherer, twin.schedule.gatherer
        its.cap, its.keeps, twin.pool.reserve = mine.cap, mine.keeps, dict(self.pool.reserve)
        return twin


def group_of(models: Iterable[ShardedModel], different: str) -> RankGroup:
    """The ranks of ``models`` with their shortest timeout, or else the world. ``different`` is the error otherwise."""
    models = list(models)
    if not models:
        return RankGroup.of()
    if any(each.group.ranks != models[0].group.ranks for each in models):
        raise ValueError(different)
    timeout = min((each.config.timeout for each in models if each.config.timeout), default=None)
    return RankGroup(models[0].group.coordinator, timeout)
