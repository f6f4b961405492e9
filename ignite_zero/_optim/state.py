"""Where each parameter's optimizer state lives, and that state in the wrapped optimizer's own format."""

import copy
import functools
import numbers
from collections.abc import Iterator, Mapping, Sequence
from typing import NoReturn

import torch
from torch import Tensor

from ignite_zero import _torch
from ignite_zero._comm.group import RankGroup
from ignite_zero._comm.request import Phase, Request
from ignite_zero._model.handles import ParamHandle
from ignite_zero._model.state import check_room
from ignite_zero._optim.bucket import Bucket, Entry, Span
from ignite_zero._optim.inner import SCALAR_STATE, Kind, ParamGroup, State
from ignite_zero._sharding.chunk import Chunk
from ignite_zero._sharding.collect import collect
from ignite_zero._sharding.member import Member
from ignite_zero._sharding.shards import FileTensor, LocalShard, shards_in, whole_bytes, with_wholes

_LABEL = "the optimizer's state_dict()"


class ShardedState:
    """Entries are numbered as in a state dict: through all groups, in order."""

    def __init__(self, kind: Kind, group: RankGroup, host_memory: int | str | None) -> None:
        self.kind, self.group, self._host_memory = kind, group, host_memory
        self.entries: list[tuple[Bucket, Entry]] = []
        self._buckets: dict[Chunk, Bucket] = {}
        self._loads = [0] * group.size
        self.number = next(group.coordinator.numbers)
        group.coordinator.services[self.number] = self

    @property
    def buckets(self) -> list[Bucket]:
        return list(self._buckets.values())

    def add(self, handle: ParamHandle, param_group: int) -> None:
        chunk, member, stepped_by = handle.chunk, handle.member, None
        if self.kind is Kind.PER_TENSOR:
            stepped_by = self._loads.index(min(self._loads))
            self._loads[stepped_by] += member.numel + 1
        has_piece = bool(member.span or not member.numel)
        mine = has_piece if self.kind is Kind.ELEMENTWISE else stepped_by in (None, self.group.rank)
        bucket = self._buckets.setdefault(chunk, Bucket(handle.sharded, chunk))
        bucket.entries.append(Entry(handle.index, param_group, stepped_by, mine))
        bucket.members |= 1 << handle.index
        self.entries.append((bucket, bucket.entries[-1]))

    # Saving

    def local_shards(self) -> dict[int, State]:
        """Called on all ranks at once: the whole state's structure, with this rank's shard of each tensor."""
        outline = {
            number: {key: entry.spans.get(key) or _on_cpu(entry.small[key]) for key in entry.keys}
            for number, (_, entry) in enumerate(self.entries)
            if entry.keys
        }
        merged: dict[int, State] = {}
        for each in reversed(self.group.gather(_LABEL, outline)):
            merged |= each
        return {
            number: {
                key: self._local_shard(*self.entries[number], key, value) if isinstance(value, Span) else value
                for key, value in merged[number].items()
            }
            for number in sorted(merged)
        }

    def _local_shard(self, bucket: Bucket, entry: Entry, key: str, span: Span) -> LocalShard:
        def read() -> Tensor:
            return bucket.read(entry.spans[key]).cpu()

        if self.kind is Kind.ELEMENTWISE:
            return bucket.chunk.members[entry.index].local_shard(span.dtype, read, bucket.chunk.context.primary)
        order = tuple(range(len(span.shape)))
        if self.group.rank == (entry.stepped_by or 0):
            return LocalShard(span.shape, span.dtype, order, 0, span.shape.numel(), read)
        return LocalShard(span.shape, span.dtype, order, 0, 0, lambda: torch.empty(0, dtype=span.dtype))

    def whole(self) -> dict[int, State]:
        """The other ranks serve this when they next meet, if they do not ask for it too."""
        state = self.group.ask(Request(Phase.READ, service=self.number), _LABEL)
        if isinstance(state, Exception):
            raise state
        return state

    def state_digest(self, request: Request) -> int:
        return len(self.entries)

    def conflict(self, request: Request) -> str:
        return "The ranks' optimizers have different parameters. Call add_param_group on every rank."

    def serve(self, decision: Request, mine: bool) -> dict[int, State] | MemoryError | None:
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

    def load(self, states: Mapping[int, State]) -> None:
        """Keep this rank's share of whole states. Nothing is changed unless all of them fit their parameters."""
        values: dict[Entry, State] = {}
        spans: dict[Entry, dict[str, Span]] = {}
        for number, state in states.items():
            bucket, entry = self.entries[number]
            member, dtype = bucket.chunk.members[entry.index], bucket.chunk.master_dtype
            values[entry], spans[entry] = {}, {}
            for key, value in state.items():
                values[entry][key], shape = self._share(member, key, value, dtype)
                if shape is not None:
                    spans[entry][key] = Span(0, 0, _kept_dtype(value, dtype), shape)
            if not entry.mine:
                del values[entry], spans[entry]
        with _torch.internal_ops():
            for bucket in self.buckets:
                bucket.load(values, spans)

    def _share(self, member: Member, key: str, value: object, dtype: torch.dtype) -> tuple[object, torch.Size | None]:
        """A small value and ``None``, or a function that reads a large one and the shape that it will have."""
        if self.kind is Kind.ELEMENTWISE and key == "step" and isinstance(value, numbers.Real):
            return torch.tensor(float(value)), None  # as old releases of torch saved it
        if not isinstance(value, Tensor):
            return copy.deepcopy(_torch.tree_map_only(FileTensor, FileTensor.whole, value)), None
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


def _on_cpu(value: object) -> object:
    return _torch.tree_map_only(Tensor, lambda tensor: tensor.detach().to("cpu", copy=True), value)


class StateElsewhere(Mapping[Tensor, State]):
    """In place of ``optimizer.state``, which would otherwise seem empty or hold one rank's pieces."""

    def __init__(self, stepped: bool = False) -> None:
        self.stepped = stepped

    def _refuse(self, *_: object) -> NoReturn:
        raise RuntimeError(
            "The optimizer's state is sharded over the ranks, so optimizer.state cannot show it. Use the "
            "ZeroOptimizer's state_dict() and load_state_dict()."
        )

    __getitem__ = __setitem__ = _refuse

    def __iter__(self) -> Iterator[Tensor]:
        return self._refuse() if self.stepped else iter(())

    def __len__(self) -> int:
        return self._refuse() if self.stepped else 0

    def __bool__(self) -> bool:
        return self.stepped

    def __repr__(self) -> str:
        return "<sharded optimizer state>"


def number_groups(groups: Sequence[ParamGroup]) -> list[dict[str, object]]:
    """``param_groups`` as a state dict has them."""
    packed, start = [], 0
    for group in groups:
        settings = {name: copy.copy(value) for name, value in group.items() if name != "params"}
        packed.append(settings | {"params": list(range(start, start + len(group["params"])))})
        start += len(group["params"])
    return packed
