"""One optimizer's state for the parameters of one chunk, packed so that it moves between tiers in one piece."""

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from ignite_zero._memory.tiered import TieredBuffer
from ignite_zero._memory.tiers import DEVICE, trim_heap
from ignite_zero._optim.inner import State
from ignite_zero._sharding.chunk import Chunk
from ignite_zero._sharding.model import ShardedModel
from ignite_zero._sizes import round_up

_ALIGNMENT = 64


class Span(NamedTuple):
    """Where one tensor of state lies among a bucket's bytes."""

    start: int
    stop: int
    dtype: torch.dtype
    shape: torch.Size


@dataclasses.dataclass(eq=False)
class Entry:
    """A parameter as the optimizer knows it."""

    index: int  # in the chunk
    param_group: int
    stepped_by: int | None  # for whole tensors: the rank that steps it, or None if all do
    mine: bool  # whether this rank has anything of it to step
    small: State = dataclasses.field(default_factory=dict)  # all state but tensors that have dimensions
    spans: dict[str, Span] = dataclasses.field(default_factory=dict)
    keys: tuple[str, ...] = ()  # in the optimizer's own order


def _is_large(value: object) -> bool:
    return isinstance(value, Tensor) and value.dim() > 0


class Bucket:
    def __init__(self, sharded: ShardedModel, chunk: Chunk) -> None:
        self.sharded, self.chunk = sharded, chunk
        self.entries: list[Entry] = []
        self.members = 0  # as a bit mask
        self.buffer: TieredBuffer | None = None

    @property
    def tier(self) -> str:
        """The optimizer runs where its state lives, or on the host for state on disk."""
        anchor = self.buffer or self.chunk.gradients.shard
        return DEVICE if anchor is None else anchor.work_tier

    def buffers(self) -> list[TieredBuffer]:
        chunk = self.chunk
        return list(dict.fromkeys(filter(None, (chunk.master, chunk.gradients.shard, self.buffer, chunk.weights))))

    @contextlib.contextmanager
    def states(self, entries: list[Entry], tier: str) -> Iterator[list[State]]:
        """The entries' state at ``tier``. What the optimizer adds to it or replaces is kept."""
        with self.buffer.opened(tier, write=True) if self.buffer else contextlib.nullcontext() as raw:
            views = {entry: _views(entry, raw) for entry in entries}
            states = [{key: views[each].get(key, each.small.get(key)) for key in each.keys} for each in entries]
            yield states
            repack = False
            for entry, state in zip(entries, states):
                repack |= _keep_state(entry, state, views[entry])
            if repack:
                large = {entry: _views(entry, raw) for entry in self.entries if entry not in views}
                self._pack(large | {each: _large(state) for each, state in zip(entries, states)}, tier)
                for state in states:
                    state.clear()
                trim_heap()  # the optimizer made its state on the heap, which would keep the pages

    def load(self, states: Mapping[Entry, State], spans: Mapping[Entry, Mapping[str, Span]]) -> None:
        """Start over with ``states``. Large values are functions that read them, so that one is in memory at a time."""
        self.buffer = None
        self.chunk.master.derived.pop(self, None)
        for entry in self.entries:
            state = states.get(entry, {})
            entry.keys = tuple(state)
            entry.small = {key: value for key, value in state.items() if key not in spans.get(entry, {})}
        self._allocate({each: spans.get(each, {}) for each in self.entries})
        for entry in self.entries:
            for key, span in entry.spans.items():
                assert self.buffer is not None
                with self.buffer.edit(span.start, span.stop, read=False) as raw:
                    raw.view(span.dtype).view(span.shape).copy_(states[entry][key]())

    def read(self, span: Span) -> Tensor:
        assert self.buffer is not None
        return self.buffer.read(span.start, span.stop).view(span.dtype)

    def _pack(self, large: dict[Entry, dict[str, Tensor]], tier: str) -> None:
        self._allocate(large)
        if self.buffer is not None:
            with self.buffer.opened(tier, read=False, write=True) as raw:
                for entry, tensors in large.items():
                    for key, view in _views(entry, raw).items():
                        view.copy_(tensors[key])

    def _allocate(self, large: Mapping[Entry, Mapping[str, Tensor | Span]]) -> None:
        """The values need only have a shape and a dtype."""
        spans: dict[Entry, dict[str, Span]] = {}
        end = 0
        for entry, values in large.items():
            spans[entry] = {}
            for key, value in values.items():
                stop = end + value.shape.numel() * value.dtype.itemsize
                spans[entry][key], end = Span(end, stop, value.dtype, value.shape), round_up(stop, _ALIGNMENT)
        pool, placement = self.sharded.pool, self.sharded.config.offload_optimizer
        self.buffer = TieredBuffer(pool, "optimizer", end, torch.uint8, placement) if any(spans.values()) else None
        for entry in large:
            entry.spans = spans[entry]


def _large(state: State) -> dict[str, Tensor]:
    return {key: value for key, value in state.items() if _is_large(value)}


def _views(entry: Entry, raw: Tensor | None) -> dict[str, Tensor]:
    views = {}
    for key, span in entry.spans.items():
        assert raw is not None
        flat = raw[span.start : span.stop].view(span.dtype)
        views[key] = flat if len(span.shape) == 1 else flat.view(span.shape)
    return views


def _keep_state(entry: Entry, state: State, views: dict[str, Tensor]) -> bool:
    """Keep what a step has left in ``state``. Say whether that takes a new layout."""
    entry.keys, entry.small, large = tuple(state), {}, 0
    repack = False
    for key, value in state.items():
        view = views.get(key)
        if value is view and view is not None:
            large += 1
        elif not _is_large(value):
            entry.small[key] = value
        elif view is not None and (view.shape, view.dtype) == (value.shape, value.dtype):
            view.copy_(value)
            large += 1
        else:
            repack = True
    return repack or large != len(views)
