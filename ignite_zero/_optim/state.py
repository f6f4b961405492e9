"""Where each parameter's optimizer state lives, and that state in the wrapped optimizer's own format."""

from __future__ import annotations

import copy
import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ignite_zero import _torch
from ignite_zero._chunks.collect import collect
from ignite_zero._chunks.member import Member
from ignite_zero._chunks.parts import Part, Stored
from ignite_zero._model.slots import Slot
from ignite_zero._model.state import check_room, map_parts, part_bytes, parts_in
from ignite_zero._optim.bucket import Bucket, Entry, Place
from ignite_zero._optim.inner import SCALAR_STATE, Kind, State
from ignite_zero._transfer.ballot import Ballot, Phase
from ignite_zero._transfer.team import Team

_LABEL = "the optimizer's state_dict()"


class ShardedState:
    """Entries are numbered as in a state dict: through all groups, in order."""

    def __init__(self, kind: Kind, team: Team, timeout: float | None, host_memory: Any) -> None:
        self.kind, self.team, self._timeout, self._host_memory = kind, team, timeout, host_memory
        self.entries: list[tuple[Bucket, Entry]] = []
        self._buckets: dict[Any, Bucket] = {}
        self._loads = [0] * team.size
        self.number = team.register(self)

    @property
    def buckets(self) -> list[Bucket]:
        return list(self._buckets.values())

    def add(self, slot: Slot, group: int) -> None:
        chunk, member, keeper = slot.chunk, slot.member, None
        if self.kind is Kind.PER_TENSOR:
            keeper = self._loads.index(min(self._loads))
            self._loads[keeper] += member.numel + 1
        mine = (
            bool(member.span or not member.numel) if self.kind is Kind.ELEMENTWISE else keeper in (None, self.team.rank)
        )
        if chunk not in self._buckets:
            self._buckets[chunk] = Bucket(chunk)
        bucket = self._buckets[chunk]
        bucket.entries.append(Entry(slot.index, group, keeper, mine))
        bucket.members |= 1 << slot.index
        self.entries.append((bucket, bucket.entries[-1]))

    # Out

    def parts(self) -> dict[int, State]:
        """Called on all ranks at once: the whole state's structure, with this rank's part of each tensor."""
        outline = {
            number: {key: entry.places.get(key) or _on_cpu(entry.small[key]) for key in entry.keys}
            for number, (_, entry) in enumerate(self.entries)
            if entry.keys
        }
        merged: dict[int, State] = {}
        for each in reversed(self.team.gather(_LABEL, outline, self._timeout)):
            merged |= each
        return {
            number: {
                key: self._part(*self.entries[number], key, value) if isinstance(value, Place) else value
                for key, value in merged[number].items()
            }
            for number in sorted(merged)
        }

    def _part(self, bucket: Bucket, entry: Entry, key: str, place: Place) -> Part:
        def read() -> Tensor:
            return bucket.read(entry.places[key]).cpu()

        if self.kind is Kind.ELEMENTWISE:
            return bucket.chunk.members[entry.index].part(place.dtype, read, bucket.chunk.owner.primary)
        order = tuple(range(len(place.shape)))
        if self.team.rank == (entry.keeper or 0):
            return Part(place.shape, place.dtype, order, 0, place.shape.numel(), read)
        return Part(place.shape, place.dtype, order, 0, 0, lambda: torch.empty(0, dtype=place.dtype))

    def whole(self) -> dict[int, State]:
        """The other ranks serve this when they next meet, if they do not ask for it too."""
        state = self.team.ask(Ballot(Phase.READ, target=self.number), _LABEL, self._timeout)
        if isinstance(state, Exception):
            raise state
        return state

    def stamp(self, request: Ballot) -> int:
        return len(self.entries)

    def conflict(self, request: Ballot) -> str:
        return "The ranks' optimizers have different parameters. Call add_param_group on every rank."

    def serve(self, verdict: Ballot, mine: bool) -> Any:
        tree = self.parts()
        parts = parts_in(tree)
        try:
            check_room(part_bytes(parts) * mine, self._host_memory, f"All of {_LABEL}", self.team.neighbours)
        except MemoryError as refusal:
            collect(self.team, parts, False, _LABEL, self._timeout)
            return refusal.with_traceback(None)
        wholes = collect(self.team, parts, mine, _LABEL, self._timeout)
        return map_parts(dict(zip(parts, wholes)).__getitem__, tree)

    # In

    def load(self, states: Mapping[int, State]) -> None:
        """Keep this rank's share of whole states. Nothing is changed unless all of them fit their parameters."""
        values: dict[Entry, State] = {}
        shapes: dict[tuple[Entry, str], Place] = {}
        for number, state in states.items():
            bucket, entry = self.entries[number]
            member, dtype = bucket.chunk.members[entry.index], bucket.chunk.master.dtype
            values[entry] = {}
            for key, value in state.items():
                values[entry][key], shape = self._share(member, key, value, dtype)
                if shape is not None:
                    shapes[entry, key] = Place(0, 0, _kept_dtype(value, dtype), shape)
        with _torch.plumbing():
            for bucket in self.buckets:
                bucket.load(
                    {entry: values[entry] for entry in bucket.entries if entry.mine and entry in values}, shapes
                )

    def _share(self, member: Member, key: str, value: Any, dtype: torch.dtype) -> tuple[Any, torch.Size | None]:
        """A small value and ``None``, or a function that reads a large one and the shape that it will have."""
        if self.kind is Kind.ELEMENTWISE and key == "step" and not isinstance(value, Tensor):
            return torch.tensor(float(value)), None  # as old releases of torch saved it
        if not isinstance(value, Tensor):
            return copy.deepcopy(_torch.tree_map_only(Stored, Stored.whole, value)), None
        if self.kind is Kind.ELEMENTWISE and key not in SCALAR_STATE:
            if value.shape != member.shape:
                raise ValueError(
                    f"The loaded state {key!r} of {member.name!r} has shape {tuple(value.shape)}, not "
                    f"{tuple(member.shape)}. Load the state of an optimizer over the same parameters, in order."
                )
            return functools.partial(member.piece_of, value), torch.Size([len(member.span)])
        return (value.clone(), None) if value.dim() == 0 else (lambda: value, value.shape)


def _kept_dtype(value: Tensor, master: torch.dtype) -> torch.dtype:
    return master if value.is_floating_point() and master.is_floating_point else value.dtype


def _on_cpu(value: Any) -> Any:
    return _torch.tree_map_only(Tensor, lambda tensor: tensor.detach().to("cpu", copy=True), value)


class StateElsewhere(Mapping[Tensor, State]):
    """In place of ``optimizer.state``, which would otherwise seem empty or hold one rank's pieces."""

    def __init__(self, stepped: bool = False) -> None:
        self.stepped = stepped

    def _refuse(self) -> Any:
        raise RuntimeError(
            "The optimizer's state is sharded over the ranks, so optimizer.state cannot show it. Use the "
            "ZeroOptimizer's state_dict() and load_state_dict()."
        )

    def __getitem__(self, key: Tensor) -> State:
        return self._refuse()

    def __setitem__(self, key: Tensor, value: State) -> None:
        self._refuse()

    def __iter__(self) -> Iterator[Tensor]:
        return self._refuse() if self.stepped else iter(())

    def __len__(self) -> int:
        return self._refuse() if self.stepped else 0

    def __bool__(self) -> bool:
        return self.stepped

    def __repr__(self) -> str:
        return "<sharded optimizer state>"


def number_groups(groups: Sequence[Mapping[str, Any]]) -> list[dict[str, Any]]:
    """``param_groups`` as a state dict has them."""
    packed, start = [], 0
    for group in groups:
        settings = {name: copy.copy(value) for name, value in group.items() if name != "params"}
        packed.append(settings | {"params": list(range(start, start + len(group["params"])))})
        start += len(group["params"])
    return packed
