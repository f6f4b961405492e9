"""One optimizer's state for the parameters of one chunk, packed so that it moves between tiers in one piece."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ignite_zero._chunks.chunk import Chunk
from ignite_zero._chunks.layout import aligned
from ignite_zero._memory.heap import trim_heap
from ignite_zero._memory.store import Store
from ignite_zero._memory.tiers import DEVICE, HOST
from ignite_zero._optim.inner import State

_ALIGNMENT = 64


class Place(NamedTuple):
    start: int
    stop: int
    dtype: torch.dtype
    shape: torch.Size


@dataclasses.dataclass(eq=False)
class Entry:
    """A parameter as the optimizer knows it."""

    index: int  # in the chunk
    group: int
    keeper: int | None  # for whole tensors: the rank that steps it, or None if all do
    mine: bool  # whether this rank has anything of it to step
    small: State = dataclasses.field(default_factory=dict)  # all state but tensors that have dimensions
    places: dict[str, Place] = dataclasses.field(default_factory=dict)
    keys: tuple[str, ...] = ()  # in the optimizer's own order


def _is_large(value: Any) -> bool:
    return isinstance(value, Tensor) and value.dim() > 0


class Bucket:
    def __init__(self, chunk: Chunk) -> None:
        self.chunk = chunk
        self.entries: list[Entry] = []
        self.members = 0  # as a bit mask
        self.store: Store | None = None

    @property
    def site(self) -> str:
        """The optimizer runs where its state lives, or on the host for state on disk."""
        anchor = self.store or self.chunk.gradients.store
        return DEVICE if anchor is None or anchor.home == DEVICE else HOST

    def stores(self) -> list[Store]:
        chunk = self.chunk
        return list(dict.fromkeys(filter(None, (chunk.master, chunk.gradients.store, self.store, chunk.weights))))

    @contextlib.contextmanager
    def states(self, entries: list[Entry], site: str) -> Iterator[list[State]]:
        """The entries' state at ``site``. What the optimizer adds to it or replaces is kept."""
        with self.store.visit(site, write=True) if self.store else contextlib.nullcontext() as raw:
            views = {entry: _views(entry, raw) for entry in entries}
            states = [{key: views[each].get(key, each.small.get(key)) for key in each.keys} for each in entries]
            yield states
            repack = False
            for entry, state in zip(entries, states):
                repack |= _absorb(entry, state, views[entry])
            if repack:
                large = {entry: _views(entry, raw) for entry in self.entries if entry not in views}
                self._pack(large | {each: _large(state) for each, state in zip(entries, states)}, site)
                for state in states:
                    state.clear()
                trim_heap()  # the optimizer made its state on the heap, which would keep the pages

    def load(self, states: Mapping[Entry, State], shapes: Mapping[tuple[Entry, str], Place]) -> None:
        """Start over with ``states``. Large values are functions that read them, so that one is in memory at a time."""
        self.store = None
        self.chunk.master.derived.pop(self, None)
        for entry in self.entries:
            state = states.get(entry, {})
            entry.keys = tuple(state)
            entry.small = {key: value for key, value in state.items() if (entry, key) not in shapes}
        self._allocate(
            {entry: {key: shapes[entry, key] for key in entry.keys if (entry, key) in shapes} for entry in self.entries}
        )
        for entry in self.entries:
            for key, place in entry.places.items():
                assert self.store is not None
                with self.store.edit(place.start, place.stop, read=False) as raw:
                    raw.view(place.dtype).view(place.shape).copy_(states[entry][key]())

    def read(self, place: Place) -> Tensor:
        assert self.store is not None
        return self.store.read(place.start, place.stop).view(place.dtype)

    def _pack(self, large: dict[Entry, dict[str, Tensor]], site: str) -> None:
        self._allocate(large)
        if self.store is not None:
            with self.store.visit(site, read=False, write=True) as raw:
                for entry, tensors in large.items():
                    for key, view in _views(entry, raw).items():
                        view.copy_(tensors[key])

    def _allocate(self, large: Mapping[Entry, Mapping[str, Any]]) -> None:
        """The values need only have a shape and a dtype."""
        places: dict[Entry, dict[str, Place]] = {}
        end = 0
        for entry, values in large.items():
            places[entry] = {}
            for key, value in values.items():
                stop = end + value.shape.numel() * value.dtype.itemsize
                places[entry][key], end = Place(end, stop, value.dtype, value.shape), aligned(stop, _ALIGNMENT)
        owner = self.chunk.owner
        needed = any(places.values())
        self.store = (
            Store(owner.account, "optimizer", end, torch.uint8, owner.config.offload_optimizer) if needed else None
        )
        for entry in large:
            entry.places = places[entry]


def _large(state: State) -> dict[str, Tensor]:
    return {key: value for key, value in state.items() if _is_large(value)}


def _views(entry: Entry, raw: Any) -> dict[str, Tensor]:
    views = {}
    for key, place in entry.places.items():
        flat = raw[place.start : place.stop].view(place.dtype)
        views[key] = flat if len(place.shape) == 1 else flat.view(place.shape)
    return views


def _absorb(entry: Entry, state: State, views: dict[str, Tensor]) -> bool:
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
