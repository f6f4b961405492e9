"""Where each parameter's optimizer state lives, and how it gets there from whole tensors and back."""

import functools
import operator
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ignite_zero import _torch, _tree
from ignite_zero._comm.group import RankGroup
from ignite_zero._comm.request import Phase, Request, digest
from ignite_zero._memory.tiers import DISK
from ignite_zero._model.state import check_room
from ignite_zero._optim.bucket import Bucket, Entry, Source, Span
from ignite_zero._optim.inner import SCALAR_STATE
from ignite_zero._optim.kinds import Kind
from ignite_zero._optim.outline import Outline, Slot, State, copied, filled, is_empty, put_together, split, taken_apart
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
Held = tuple[Bucket, Entry]


class ShardedState:
    """One optimizer's buckets.

    Attributes:
        entries: the parameters in its groups, numbered as in a state dict: through all groups, in order.
        layout: a digest of those and of the kind.
        edits: a digest of the loads and resets since the ranks last agreed.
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
        self._loads = [0] * group.size
        self.number = next(group.coordinator.numbers)
        group.coordinator.services[self.number] = self

    def __del__(self) -> None:
        """Stay for a rank that still saves the optimizer, after this one has returned from the training function."""
        services = self.group.coordinator.services
        was_in_a_cycle = services.get(self.number) is not self  # then its space on disk has been given back already
        on_disk = any(bucket.buffer and bucket.buffer.home == DISK for bucket in self.buckets)
        if not (self.is_closed or (was_in_a_cycle and on_disk)):
            services[self.number] = self
            keep_for_others(self.group, self.number, self)

    @property
    def buckets(self) -> list[Bucket]:
        return list(self._buckets.values())

    # Which parameters, and who steps them

    def set_groups(self, groups: Sequence[Sequence[tuple[Tensor, ParamHandle]]]) -> None:
        new = []
        for parameter, handle in (pair for group in groups for pair in group if pair[0] not in self._held):
            bucket = self._buckets.setdefault(handle.chunk, Bucket(handle.sharded, handle.chunk))
            bucket.entries.append(entry := Entry(parameter, handle.member, handle.index))
            self._held[parameter] = bucket, entry
            new.append(entry)
        self._assign(new)
        self.entries = [self._held[parameter] for group in groups for parameter, _ in group]
        for bucket in self.buckets:
            bucket.members = 0
            bucket.forget_views()
        for index, group in enumerate(groups):
            for bucket, entry in (self._held[parameter] for parameter, _ in group):
                bucket.members |= 1 << entry.index
                entry.param_group = index
        self._describe()

    def _assign(self, entries: Sequence[Entry]) -> None:
        """Decide which ranks step each entry."""
        for entry in sorted(entries, key=lambda entry: -entry.member.numel):
            entry.owner = self._choose_owner(entry) if self.kind is Kind.PER_TENSOR else None
            if self.kind is Kind.ELEMENTWISE:
                entry.mine = bool(entry.member.span or not entry.member.numel)
            else:
                entry.mine = entry.owner in (None, self.group.rank)

    def _choose_owner(self, entry: Entry) -> int:
        """Return the rank that owns the least so far. Of several, take the one that has the longest piece already."""
        member = entry.member
        bucket, _ = self._held[entry.parameter]
        shards = bucket.chunk.context.transport.size

        def piece_length(rank: int) -> int:
            start = rank % shards * member.shard_length
            return len(member.span_in(range(start, start + member.shard_length)))

        least = min(self._loads)
        owner = max((rank for rank, load in enumerate(self._loads) if load == least), key=piece_length)
        self._loads[owner] += member.numel + 1 if entry.parameter.requires_grad else 1
        return owner

    def _describe(self) -> None:
        self.layout = digest(self.kind.value, [(entry.member.name, entry.param_group) for _, entry in self.entries])

    def _start_as(self, kind: Kind) -> None:
        self.kind = kind
        self._loads = [0] * self.group.size
        self._assign([entry for _, entry in self._held.values()])
        self._describe()

    def change_kind(self, kind: Kind, added: States | None = None) -> None:
        """Called on all ranks at once. One bucket's state is whole at a time.

        Args:
            added: state for parameters that have none yet.
        """
        if kind is self.kind and not added:
            return
        held = list(self._held.values())
        outlines = {held[number][1]: outline for number, outline in self._outlines(held).items()}
        self._start_as(kind)
        for bucket in self.buckets:
            tree = {entry: outlines.pop(entry) for entry in bucket.entries if entry in outlines}
            wholes = collect(self.group, shards_in(tree), True, _LABEL) if tree else {}
            states = {entry: put_together(outline) for entry, outline in with_wholes(tree, wholes).items()}
            states |= {entry: added[entry.parameter] for entry in bucket.entries if added and entry.parameter in added}
            bucket.load({entry: self._share(entry, state) for entry, state in states.items() if entry.mine})

    def replicate_and_take_tensors(self) -> dict[Entry, list[Tensor]]:
        """Called on all ranks at once, in the middle of a recorded call, which has the outlines in use.

        Return the large tensors of the state, whole and on the CPU. The parameters in the groups keep none here.
        """
        tensors: dict[Entry, list[Tensor]] = {}
        for bucket in self.buckets:
            shards: dict[Entry, Any] = {
                entry: [self._local_shard(bucket, entry, index, span) for index, span in enumerate(entry.spans)]
                for entry in bucket.entries
            }
            wholes = collect(self.group, shards_in(shards), True, _LABEL)
            tensors |= with_wholes(shards, wholes)
        self._start_as(Kind.REPLICATED)
        for bucket in self.buckets:
            unlisted = set(bucket.entries) - set(bucket.listed())
            bucket.load({entry: self._share(entry, filled(entry.outline, tensors.pop(entry))) for entry in unlisted})
        return tensors

    # Saving

    def local_shards(self) -> dict[int, Outline]:
        """Called on all ranks at once: the whole state's structure, with this rank's shard of each tensor."""
        return self._outlines(self.entries)

    def _outlines(self, held: Sequence[Held]) -> dict[int, Outline]:
        mine = {
            number: (len(entry.member.span) * self.kind.in_pieces, taken_apart(entry.outline, _on_cpu), entry.spans)
            for number, (_, entry) in enumerate(held)
            if not is_empty(entry.outline)
        }
        everyone = self.group.gather(_LABEL, ((self.layout, self.edits), mine))
        if len({digests for digests, _ in everyone}) > 1:
            raise RuntimeError(STATE_DIFFERS)
        if self.kind is Kind.REPLICATED and len({tuple(theirs) for _, theirs in everyone}) > 1:
            raise RuntimeError(
                "The optimizer is replicated, and keeps state for other parameters on each rank, so no rank has all of "
                "it. Use its form for one process."
            )
        outlines = {}
        for number in sorted({number for _, theirs in everyone for number in theirs}):
            # Go by the rank with the longest piece. In a piece of one element, ``exp_avg`` looks like ``step``.
            candidates = [theirs[number] for _, theirs in everyone if number in theirs]
            _, outline, spans = max(candidates, key=operator.itemgetter(0))
            shards = [self._local_shard(*held[number], index, span) for index, span in enumerate(spans)]
            outlines[number] = _with_shards(outline, shards)
        return outlines

    def _local_shard(self, bucket: Bucket, entry: Entry, index: int, span: Span) -> LocalShard:
        def read() -> Tensor:
            return bucket.read(entry.spans[index]).cpu()

        if self.kind.in_pieces:
            return entry.member.local_shard(span.dtype, read, bucket.chunk.context.primary)
        order = tuple(range(len(span.shape)))
        if self.group.rank == (entry.owner or 0):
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
        tree = self.local_shards()
        shards = shards_in(tree)
        try:
            check_room(whole_bytes(shards) * mine, self._host_memory, f"All of {_LABEL}", self.group.neighbours)
        except MemoryError as refusal:
            collect(self.group, shards, False, _LABEL)
            return refusal.with_traceback(None)
        wholes = collect(self.group, shards, mine, _LABEL)
        return with_wholes(tree, wholes) if mine else None

    # Loading

    def load(self, states: States) -> None:
        """Keep this rank's share of whole states. Nothing is changed unless all of them fit their parameters."""
        mine = {self._held[parameter][1]: state for parameter, state in states.items() if parameter in self._held}
        misfit = next((found for entry, state in mine.items() if (found := _misfit(entry, state))), None)
        if misfit and self.kind is Kind.ELEMENTWISE:
            raise ValueError(f"{misfit} Load the state of an optimizer over the same parameters, in order.")
        with _torch.internal_ops():
            shares = {entry: self._share(entry, state) for entry, state in mine.items() if entry.mine}
            for bucket in self.buckets:
                bucket.load(shares)

    def _share(self, entry: Entry, state: State) -> tuple[Outline, list[Source]]:
        member = entry.member
        in_pieces = self.kind.in_pieces

        def is_large(key: object, value: Tensor) -> bool:
            if not in_pieces:
                return value.dim() > 0
            return value.shape == member.shape and (member.numel != 1 or key not in SCALAR_STATE)

        def source(value: Tensor) -> Source:
            if in_pieces:
                return Source(value.dtype, torch.Size([len(member.span)]), functools.partial(member.piece_of, value))
            return Source(value.dtype, value.shape, lambda: value)

        outline, large = split(state, is_large)
        own_outline = taken_apart(outline, lambda _, value: value if type(value) is Slot else copied(_read(value)))
        return own_outline, [source(tensor) for tensor in large]

    def clear(self, parameter: Tensor) -> None:
        bucket, entry = self._held[parameter]
        bucket.clear(entry)
        self.edits = digest(self.edits, entry.member.name)


def _read(value: object) -> object:
    return value.whole() if isinstance(value, FileTensor) else value


def _with_shards(outline: Outline, shards: Sequence[LocalShard]) -> Outline:
    return _tree.rebuild(outline, lambda _, leaf: shards[leaf.index] if type(leaf) is Slot else leaf)


def _misfit(entry: Entry, state: State) -> str | None:
    """Return what keeps a whole state from being cut into pieces, if anything does."""
    member = entry.member
    found = []

    def check(key: object, value: object) -> None:
        if isinstance(value, Tensor) and value.numel() > 1 and value.shape != member.shape:
            shapes = f"{tuple(value.shape)}, not {tuple(member.shape)}"
            found.append(f"The loaded state {key!r} of {member.name!r} has shape {shapes}.")

    taken_apart(state, check)
    return found[0] if found else None


def _on_cpu(_: object, value: object) -> object:
    return value.detach().to("cpu", copy=True) if isinstance(value, Tensor) else value
