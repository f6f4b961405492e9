"""Where each parameter's optimizer state lives, and how it gets there from whole tensors and back."""

import functools
import operator
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ignite_zero import _torch, _tree
from ignite_zero._comm.group import RankGroup
from ignite_zero._comm.request import Phase, Request, digest
from ignite_zero._memory.tiers import DISK
from ignite_zero._model.state import check_room
from ignite_zero._optim.bucket import Bucket, ParamEntry, StateSource, StateSpan
from ignite_zero._optim.kinds import Kind
from ignite_zero._optim.outline import (
    Outline,
    Slot,
    State,
    copied,
    filled,
    is_empty,
    is_scalar_state,
    put_together,
    split,
    taken_apart,
)
from ignite_zero._sharding.chunk import Chunk
from ignite_zero._sharding.collect import collect
from ignite_zero._sharding.dropped import keep_for_others
from ignite_zero._sharding.lazy import FileTensor, LocalShard, shards_in, whole_bytes, with_wholes
from ignite_zero._tensors.handles import ParamHandle

_LABEL = "the optimizer's state_dict()"
STATE_DIFFERS = (
    "The optimizer's state or its param_groups were changed on some ranks only, or in different ways. Call "
    "load_state_dict() and add_param_group(), and edit param_groups, on every rank alike."
)
States = Mapping[Tensor, State]  # whole, by parameter
Held = tuple[Bucket, ParamEntry]


class _StateReport(NamedTuple):
    """What one rank tells the others about its state of one parameter.

    Args:
        piece_length: the elements in its piece, or 0 if the state is held in whole tensors.
    """

    piece_length: int
    outline: Outline
    spans: list[StateSpan]


class ShardedState:
    """One optimizer's buckets. As a ``Service`` of the coordinator, it hands its shards to any rank that asks.

    Attributes:
        entries: the parameters in its groups, numbered as in a state dict: through all groups, in order.
        layout: a digest of ``entries`` and of the kind.
        edits: a digest of the loads and resets since the ranks last agreed.
        number: by which the ranks ask for this service.
        is_closed: set on all ranks at once, when none of them can ask for the state any more.
    """

    def __init__(self, kind: Kind, group: RankGroup, host_memory: int | str | None) -> None:
        self.kind = kind
        self.group = group
        self._host_memory = host_memory
        self.entries: list[Held] = []
        self.layout = 0
        self.edits = 0
        self.is_closed = False
        self._held: dict[Tensor, Held] = {}  # also those that have left their group, and may return
        self._buckets: dict[Chunk, Bucket] = {}
        self._owned_elements = [0] * group.size  # by rank, under a per-tensor optimizer
        self.number = next(group.coordinator.numbers)
        group.coordinator.services[self.number] = self

    def __del__(self) -> None:
        """Stay alive for another rank that still saves the optimizer, after this rank has dropped it."""
        services = self.group.coordinator.services
        # In a reference cycle, the weak references are cleared and the space on disk is given back before this runs.
        was_in_a_cycle = services.get(self.number) is not self
        on_disk = any(bucket.buffer and bucket.buffer.home == DISK for bucket in self.buckets)
        if not (self.is_closed or (was_in_a_cycle and on_disk)):
            services[self.number] = self
            keep_for_others(self.group, self.number, self)

    @property
    def buckets(self) -> list[Bucket]:
        return list(self._buckets.values())

    # Which parameters, and who steps them

    def set_groups(self, groups: Sequence[Sequence[tuple[Tensor, ParamHandle]]]) -> None:
        """Take over the optimizer's groups. Each is a list of parameters with their handles."""
        new = []
        for group in groups:
            for parameter, handle in group:
                if parameter not in self._held:
                    new.append(self._add_entry(parameter, handle))
        self._assign(new)
        for bucket in self.buckets:
            bucket.members = 0
            bucket.forget_views()
        self.entries = []
        for index, group in enumerate(groups):
            for parameter, _ in group:
                bucket, entry = self._held[parameter]
                bucket.members |= 1 << entry.index
                entry.param_group = index
                self.entries.append((bucket, entry))
        self._update_layout()

    def _add_entry(self, parameter: Tensor, handle: ParamHandle) -> ParamEntry:
        if handle.chunk not in self._buckets:
            self._buckets[handle.chunk] = Bucket(handle.sharded, handle.chunk)
        bucket = self._buckets[handle.chunk]
        entry = ParamEntry(parameter, handle.member, handle.index)
        bucket.entries.append(entry)
        self._held[parameter] = (bucket, entry)
        return entry

    def _assign(self, entries: Sequence[ParamEntry]) -> None:
        """Decide which ranks step each entry. The largest go first, which balances the owners best."""
        for entry in sorted(entries, key=lambda entry: -entry.member.numel):
            entry.owner = self._choose_owner(entry) if self.kind is Kind.PER_TENSOR else None
            if self.kind is Kind.ELEMENTWISE:
                # A parameter without elements has no piece anywhere, so all ranks keep its state.
                entry.mine = len(entry.member.span) > 0 or entry.member.numel == 0
            else:
                entry.mine = entry.owner in (None, self.group.rank)

    def _choose_owner(self, entry: ParamEntry) -> int:
        """Return the rank that owns the least so far. Of several, take the one that has the longest piece already."""
        member = entry.member
        bucket, _ = self._held[entry.parameter]
        shard_count = bucket.chunk.context.transport.size

        def piece_length(rank: int) -> int:
            start = rank % shard_count * member.shard_length
            return len(member.span_in(range(start, start + member.shard_length)))

        least = min(self._owned_elements)
        candidates = [rank for rank, elements in enumerate(self._owned_elements) if elements == least]
        owner = max(candidates, key=piece_length)
        # Each parameter adds 1, so that frozen and empty ones are spread over the ranks too.
        self._owned_elements[owner] += 1 + (member.numel if entry.parameter.requires_grad else 0)
        return owner

    def _update_layout(self) -> None:
        self.layout = digest(self.kind.value, [(entry.member.name, entry.param_group) for _, entry in self.entries])

    def _start_as(self, kind: Kind) -> None:
        """Assign the parameters for ``kind``. The caller then loads every bucket anew."""
        self.kind = kind
        self._owned_elements = [0] * self.group.size
        self._assign([entry for _, entry in self._held.values()])
        self._update_layout()

    def change_kind(self, kind: Kind, added: States | None = None) -> None:
        """Called on all ranks at once: move the state to where ``kind`` needs it, with one bucket whole at a time.

        Args:
            added: state for parameters that have none yet.
        """
        if kind is self.kind and not added:
            return
        held = list(self._held.values())
        by_number = self._outlines(held)
        outlines = {entry: by_number.pop(number) for number, (_, entry) in enumerate(held) if number in by_number}
        self._start_as(kind)
        for bucket in self.buckets:
            tree = {entry: outlines.pop(entry) for entry in bucket.entries if entry in outlines}
            wholes = collect(self.group, shards_in(tree), True, _LABEL) if tree else {}
            states = {entry: put_together(outline) for entry, outline in with_wholes(tree, wholes).items()}
            if added:
                states |= {entry: added[entry.parameter] for entry in bucket.entries if entry.parameter in added}
            bucket.load({entry: self._share(entry, state) for entry, state in states.items() if entry.mine})

    def replicate_and_take_tensors(self) -> dict[ParamEntry, list[Tensor]]:
        """Called on all ranks at once: become replicated, and return the state's large tensors, whole and on the CPU.

        This is for the middle of a recorded call, in which the optimizer holds the rest of the state. So only the
        parameters that are in no group keep their state here.
        """
        tensors: dict[ParamEntry, list[Tensor]] = {}
        for bucket in self.buckets:
            shards: Any = {entry: self._local_shards_of(bucket, entry, entry.spans) for entry in bucket.entries}
            wholes = collect(self.group, shards_in(shards), True, _LABEL)
            tensors |= with_wholes(shards, wholes)
        self._start_as(Kind.REPLICATED)
        for bucket in self.buckets:
            unlisted = set(bucket.entries) - set(bucket.listed())
            bucket.load({entry: self._share(entry, filled(entry.outline, tensors.pop(entry))) for entry in unlisted})
        return tensors

    # Saving

    def local_shards(self) -> dict[int, Outline]:
        """Called on all ranks at once: return the whole state's structure, with this rank's shard of each tensor."""
        return self._outlines(self.entries)

    def _outlines(self, held: Sequence[Held]) -> dict[int, Outline]:
        """Called on all ranks at once: return each outline, by position in ``held``, with shards in its slots."""
        mine = {}
        for number, (_, entry) in enumerate(held):
            if not is_empty(entry.outline):
                piece_length = len(entry.member.span) if self.kind.in_pieces else 0
                mine[number] = _StateReport(piece_length, taken_apart(entry.outline, _on_cpu), entry.spans)
        everyone = self.group.gather(_LABEL, ((self.layout, self.edits), mine))
        reports_by_rank = [reports for _, reports in everyone]
        if len({digests for digests, _ in everyone}) > 1:
            raise RuntimeError(STATE_DIFFERS)
        if self.kind is Kind.REPLICATED and len({tuple(reports) for reports in reports_by_rank}) > 1:
            raise RuntimeError(
                "The optimizer is replicated, and keeps state for other parameters on each rank, so no rank has all of "
                "it. Use its form for one process."
            )
        outlines = {}
        for number in sorted(set().union(*reports_by_rank)):
            # Take the layout from the rank with the longest piece. In a piece of one element, ``exp_avg`` looks like
            # the scalar ``step``.
            candidates = [reports[number] for reports in reports_by_rank if number in reports]
            report = max(candidates, key=operator.attrgetter("piece_length"))
            bucket, entry = held[number]
            outlines[number] = _with_shards(report.outline, self._local_shards_of(bucket, entry, report.spans))
        return outlines

    def _local_shards_of(self, bucket: Bucket, entry: ParamEntry, spans: Sequence[StateSpan]) -> list[LocalShard]:
        """Return this rank's shard of each large tensor of a parameter. ``spans`` may be another rank's."""
        return [self._local_shard(bucket, entry, index, span) for index, span in enumerate(spans)]

    def _local_shard(self, bucket: Bucket, entry: ParamEntry, index: int, span: StateSpan) -> LocalShard:
        def read() -> Tensor:
            return bucket.read(entry.spans[index]).cpu()

        if self.kind.in_pieces:
            return entry.member.local_shard(span.dtype, read, bucket.chunk.context.primary)
        order = tuple(range(len(span.shape)))
        holder = 0 if entry.owner is None else entry.owner  # rank 0 speaks for replicated state
        if self.group.rank == holder:
            return LocalShard(span.shape, span.dtype, order, 0, span.shape.numel(), read)
        return LocalShard(span.shape, span.dtype, order, 0, 0, lambda: torch.empty(0, dtype=span.dtype))

    def whole(self) -> dict[int, Outline]:
        """Return the whole state. The other ranks send their shards when they next meet, unless they ask too."""
        state = self.group.ask(Request(Phase.READ, service=self.number), _LABEL)
        if isinstance(state, Exception):
            raise state
        return state

    def state_digest(self, request: Request) -> int:
        return hash((self.layout, self.edits)) >> 1

    def conflict(self, request: Request) -> str:
        return STATE_DIFFERS

    def serve(self, decision: Request, mine: bool) -> dict[int, Outline] | MemoryError | None:
        """Called on all ranks at once: return the whole state on the ranks that have asked, or else their error."""
        tree = self.local_shards()
        shards = shards_in(tree)
        needed = whole_bytes(shards) if mine else 0
        try:
            check_room(needed, self._host_memory, f"All of {_LABEL}", self.group.neighbours)
        except MemoryError as refusal:
            collect(self.group, shards, False, _LABEL)  # another rank may have asked too, and have the room
            return refusal.with_traceback(None)
        wholes = collect(self.group, shards, mine, _LABEL)
        return with_wholes(tree, wholes) if mine else None

    # Loading

    def load(self, states: States) -> None:
        """Keep this rank's share of whole states. Nothing is changed unless all of them fit their parameters."""
        by_entry = {entry: states[parameter] for parameter, (_, entry) in self._held.items() if parameter in states}
        if self.kind is Kind.ELEMENTWISE:
            for entry, state in by_entry.items():
                _check_shapes(entry, state)
        with _torch.internal_ops():
            shares = {entry: self._share(entry, state) for entry, state in by_entry.items() if entry.mine}
            for bucket in self.buckets:
                bucket.load(shares)

    def _share(self, entry: ParamEntry, state: State) -> tuple[Outline, list[StateSource]]:
        """Return what this rank keeps of a parameter's whole state: an outline, and what fills its slots."""
        member = entry.member
        in_pieces = self.kind.in_pieces

        def is_large(key: object, value: Tensor) -> bool:
            if not in_pieces:
                return value.dim() > 0
            return value.shape == member.shape and not is_scalar_state(key, member.numel)

        def source(value: Tensor) -> StateSource:
            if in_pieces:
                return StateSource(
                    value.dtype, torch.Size([len(member.span)]), functools.partial(member.piece_of, value)
                )
            return StateSource(value.dtype, value.shape, lambda: value)

        outline, large = split(state, is_large)
        own_outline = taken_apart(outline, lambda _, value: value if type(value) is Slot else copied(_read(value)))
        return own_outline, [source(tensor) for tensor in large]

    def clear(self, parameter: Tensor) -> None:
        """Drop one parameter's state. The next step checks that all ranks have done so."""
        bucket, entry = self._held[parameter]
        bucket.clear(entry)
        self.edits = digest(self.edits, entry.member.name)


def _read(value: object) -> object:
    return value.whole() if isinstance(value, FileTensor) else value


def _with_shards(outline: Outline, shards: Sequence[LocalShard]) -> Outline:
    return _tree.rebuild(outline, lambda _, leaf: shards[leaf.index] if type(leaf) is Slot else leaf)


def _check_shapes(entry: ParamEntry, state: State) -> None:
    """Raise if a parameter's whole state cannot be cut into pieces like the parameter."""
    member = entry.member

    def check(key: object, value: object) -> None:
        if isinstance(value, Tensor) and value.numel() > 1 and value.shape != member.shape:
            raise ValueError(
                f"The loaded state {key!r} of {member.name!r} has shape {tuple(value.shape)}, not "
                f"{tuple(member.shape)}. Load the state of an optimizer over the same parameters, in order."
            )

    taken_apart(state, check)


def _on_cpu(_: object, value: object) -> object:
    return value.detach().to("cpu", copy=True) if isinstance(value, Tensor) else value
