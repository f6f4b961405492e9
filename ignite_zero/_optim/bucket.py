"""One optimizer's state for the parameters of one chunk, packed so that it moves between tiers in one piece."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ignite_zero import _torch
from ignite_zero._memory.tiered import TieredBuffer
from ignite_zero._memory.tiers import DEVICE, trim_heap
from ignite_zero._optim.outline import IsLarge, Outline, State, filled, split
from ignite_zero._sharding.chunk import Chunk
from ignite_zero._sharding.member import Member
from ignite_zero._sharding.model import ShardedModel
from ignite_zero._sizes import round_up

_ALIGNMENT = 64


class Span(NamedTuple):
    """Where one tensor of state lies among a bucket's bytes."""

    start: int
    stop: int
    dtype: torch.dtype
    shape: torch.Size


class Source(NamedTuple):
    """A tensor of state that is read only when it is wanted."""

    dtype: torch.dtype
    shape: torch.Size
    read: Callable[[], Tensor]


@dataclasses.dataclass(eq=False)
class Entry:
    """A parameter as the optimizer knows it."""

    parameter: Tensor
    member: Member
    index: int  # in the chunk
    param_group: int = 0
    owner: int | None = None  # for whole tensors: the rank that steps it, or None if all do
    mine: bool = True  # whether this rank has anything of it to step
    outline: Outline = dataclasses.field(default_factory=dict)
    spans: list[Span] = dataclasses.field(default_factory=list)  # for the outline's slots
    device: torch.device | None = None  # where its state was last used, for the tensors that stay in the outline


class Bucket:
    """Its ``entries`` include parameters that have been taken out of their group. ``members``, a bit mask, does not."""

    def __init__(self, sharded: ShardedModel, chunk: Chunk) -> None:
        self.sharded = sharded
        self.chunk = chunk
        self.entries: list[Entry] = []
        self.members = 0
        self.buffer: TieredBuffer | None = None

    @property
    def tier(self) -> str:
        """The optimizer runs where its state lives, or on the host for state on disk."""
        anchor = self.buffer or self.chunk.gradients.shard
        return DEVICE if anchor is None else anchor.work_tier

    @property
    def device(self) -> torch.device:
        """The device of ``tier``."""
        on_device = self.tier == DEVICE or self.sharded.pool.in_host_memory
        return self.sharded.device if on_device else torch.device("cpu")

    def buffers(self) -> list[TieredBuffer]:
        chunk = self.chunk
        return list(dict.fromkeys(filter(None, (chunk.master, chunk.gradients.shard, self.buffer, chunk.weights))))

    def listed(self) -> list[Entry]:
        return [entry for entry in self.entries if self.members >> entry.index & 1]

    def with_gradient(self) -> list[Entry]:
        members = self.chunk.gradients.reduced & self.members
        return [entry for entry in self.entries if members >> entry.index & 1]

    def has_gradient(self, entry: Entry) -> bool:
        return bool(self.chunk.gradients.reduced >> entry.index & 1)

    def has_any_gradient(self) -> bool:
        """Return whether this rank has a gradient for any parameter in the groups, reduced or not."""
        gradients = self.chunk.gradients
        return bool((gradients.reduced | gradients.unreduced) & self.members)

    def forget_views(self) -> None:
        """Drop the tensors that an update has kept for the next."""
        self.chunk.master.derived.pop(self, None)

    def note_gradient_edit(self) -> None:
        """Called on all ranks at once after the optimizer has changed gradients, so that no old norm is used again."""
        if self.chunk.gradients.reduced:
            self.sharded.schedule.reducer.before_change()
            self.chunk.gradients.note_edit(-1, 1)

    def drop_gradient(self, entry: Entry) -> None:
        """Called on all ranks at once after the optimizer has set a ``.grad`` to ``None``."""
        self.sharded.schedule.reducer.clear(self.chunk, 1 << entry.index)

    @contextlib.contextmanager
    def pieces(self, edits_gradients: bool) -> Iterator[tuple[Tensor, Tensor | None]]:
        """Context that gives the master shard and the gradient shard at ``tier``, and rounds the weights at its end."""
        chunk = self.chunk
        tier = self.tier
        shard = chunk.gradients.shard
        with chunk.master.opened(tier, write=True) as master:
            with shard.opened(tier, write=edits_gradients) if shard else contextlib.nullcontext() as gradients:
                yield master, gradients
            chunk.round_weights(master, tier)

    @contextlib.contextmanager
    def tensors(self, entries: Sequence[Entry], tier: str) -> Iterator[dict[Entry, tuple[Outline, list[Tensor]]]]:
        """The entries' outlines, each with its tensors at ``tier``. What the caller puts in their place is kept."""
        with self.buffer.opened(tier, write=True) if self.buffer else contextlib.nullcontext() as raw:
            views = {entry: _views(entry, raw) for entry in entries}
            found = {entry: (entry.outline, views[entry]) for entry in entries}
            yield found
            for entry in entries:
                entry.outline = found[entry][0]
            if all(_fits(views[entry], found[entry][1]) for entry in entries):
                _write_back([pair for entry in entries for pair in zip(views[entry], found[entry][1])], raw)
                return
            self._pack(
                {entry: found[entry][1] if entry in found else _views(entry, raw) for entry in self.entries}, tier
            )
            found.clear()
            trim_heap()  # the optimizer made its state on the heap, which would keep the pages

    @contextlib.contextmanager
    def states(self, entries: Sequence[Entry], tier: str, is_large: IsLarge) -> Iterator[dict[Entry, State]]:
        """Context like ``tensors``, which gives each state as the optimizer has it."""
        with self.tensors(entries, tier) as found:
            states = {entry: filled(*found[entry]) for entry in entries}
            yield states
            found.update((entry, split(state, is_large)) for entry, state in states.items())
            states.clear()

    def load(self, states: Mapping[Entry, tuple[Outline, Sequence[Source]]]) -> None:
        """Start over with ``states``. One tensor of them is in memory at a time."""
        self.buffer = None
        self.forget_views()
        for entry in self.entries:
            entry.outline = states[entry][0] if entry in states else {}
            entry.device = None
        self._allocate({entry: states[entry][1] if entry in states else [] for entry in self.entries})
        for entry in self.entries:
            for index, span in enumerate(entry.spans):
                assert self.buffer is not None
                with self.buffer.edit(span.start, span.stop, read=False) as raw:
                    raw.view(span.dtype).view(span.shape).copy_(states[entry][1][index].read())

    def clear(self, entry: Entry) -> None:
        entry.outline = {}
        entry.spans = []
        self.forget_views()
        if not any(other.spans for other in self.entries):
            self.buffer = None

    def read(self, span: Span) -> Tensor:
        assert self.buffer is not None
        return self.buffer.read(span.start, span.stop).view(span.dtype)

    def _pack(self, large: dict[Entry, list[Tensor]], tier: str) -> None:
        self.forget_views()
        self._allocate(large)
        if self.buffer is not None:
            with self.buffer.opened(tier, read=False, write=True) as raw:
                for entry, tensors in large.items():
                    for view, tensor in zip(_views(entry, raw), tensors):
                        view.copy_(tensor)

    def _allocate(self, large: Mapping[Entry, Sequence[Tensor | Source]]) -> None:
        spans: dict[Entry, list[Span]] = {entry: [] for entry in large}
        end = 0
        for entry, values in large.items():
            for value in values:
                stop = end + value.shape.numel() * value.dtype.itemsize
                spans[entry].append(Span(end, stop, value.dtype, value.shape))
                end = round_up(stop, _ALIGNMENT)
        pool = self.sharded.pool
        placement = self.sharded.config.offload_optimizer
        self.buffer = TieredBuffer(pool, "optimizer", end, torch.uint8, placement) if any(spans.values()) else None
        for entry in large:
            entry.spans = spans[entry]


def _views(entry: Entry, raw: Tensor | None) -> list[Tensor]:
    views = []
    for span in entry.spans:
        assert raw is not None
        flat = raw[span.start : span.stop].view(span.dtype)
        views.append(flat if len(span.shape) == 1 else flat.view(span.shape))
    return views


def _fits(views: list[Tensor], values: list[Tensor]) -> bool:
    pairs = zip(views, values)
    return len(views) == len(values) and all(a is b or (a.shape, a.dtype) == (b.shape, b.dtype) for a, b in pairs)


def _write_back(pairs: list[tuple[Tensor, Tensor]], raw: Tensor | None) -> None:
    """Keep the tensors that the optimizer has replaced. One may have taken the place of another, as in a queue."""
    if replaced := [(view, value) for view, value in pairs if value is not view]:
        assert raw is not None
        ours = _torch.storage_id(raw)
        values = [value.clone() if _torch.storage_id(value) == ours else value for _, value in replaced]
        for (view, _), value in zip(replaced, values):
            view.copy_(value)
