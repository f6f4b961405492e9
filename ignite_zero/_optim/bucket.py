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
from ignite_zero._optim.outline import IsLarge, Outline, SplitState, State, filled, split, taken_apart
from ignite_zero._optim.param_groups import ParamGroup, counts_steps_on_device
from ignite_zero._sharding.chunk import Chunk
from ignite_zero._sharding.member import Member
from ignite_zero._sharding.model import ShardedModel
from ignite_zero._sizes import round_up

_ALIGNMENT = 64  # bytes


class StateSpan(NamedTuple):
    """Where one tensor of state lies among a bucket's bytes."""

    start: int
    stop: int
    dtype: torch.dtype
    shape: torch.Size


class StateSource(NamedTuple):
    """A tensor of state that is being loaded, and is read only when its turn comes."""

    dtype: torch.dtype
    shape: torch.Size
    read: Callable[[], Tensor]


@dataclasses.dataclass(eq=False)
class ParamEntry:
    """A parameter as one optimizer knows it.

    Attributes:
        index: its position among the chunk's members.
        param_group: the index of its group.
        owner: under a per-tensor optimizer, the rank that steps it. Otherwise ``None``.
        mine: whether this rank steps it, or a piece of it.
        outline: its state, with a slot for each large tensor. Small tensors, such as ``step``, stay in here.
        spans: where the tensor of each slot lies in the bucket's buffer.
        device: the device for which the small tensors were last placed.
    """

    parameter: Tensor
    member: Member
    index: int
    param_group: int = 0
    owner: int | None = None
    mine: bool = True
    outline: Outline = dataclasses.field(default_factory=dict)
    spans: list[StateSpan] = dataclasses.field(default_factory=list)
    device: torch.device | None = None

    @property
    def place(self) -> slice:
        """Where this rank's piece lies in the chunk's shards."""
        return slice(self.member.low, self.member.high)

    def place_small_state(self, device: torch.device, group: ParamGroup) -> None:
        """After a load or a move, put the outline's tensors where torch's ``load_state_dict`` would put them."""

        def moved(key: object, value: object) -> object:
            if not isinstance(value, Tensor):
                return value
            return value.to("cpu" if key == "step" and not counts_steps_on_device(group) else device)

        if self.device != device:
            self.outline = taken_apart(self.outline, moved)
            self.device = device


class Bucket:
    """One optimizer's parameters in one chunk, and their state.

    Attributes:
        entries: also the parameters that the user has taken out of their group, which keep their state.
        members: the parameters that are in a group now, as a bit mask over the chunk's members.
        buffer: the bytes of all large tensors of state, or ``None`` while there are none.
    """

    def __init__(self, sharded: ShardedModel, chunk: Chunk) -> None:
        self.sharded = sharded
        self.chunk = chunk
        self.entries: list[ParamEntry] = []
        self.members = 0
        self.buffer: TieredBuffer | None = None

    @property
    def tier(self) -> str:
        """Where the optimizer runs: where its state lives, or on the host for state on disk."""
        anchor = self.buffer or self.chunk.gradients.shard
        return DEVICE if anchor is None else anchor.work_tier

    @property
    def device(self) -> torch.device:
        """The device of ``tier``."""
        on_device = self.tier == DEVICE or self.sharded.pool.in_host_memory
        return self.sharded.device if on_device else torch.device("cpu")

    def buffers(self) -> list[TieredBuffer]:
        """Return each buffer that an update uses, once. The master may serve as the weights too."""
        chunk = self.chunk
        buffers = (chunk.master, chunk.gradients.shard, self.buffer, chunk.weights)
        return [buffer for buffer in dict.fromkeys(buffers) if buffer is not None]

    def prefetch(self) -> None:
        """Start to bring what an update reads to ``tier``."""
        for buffer in (self.chunk.master, self.chunk.gradients.shard, self.buffer):
            if buffer is not None:
                buffer.prefetch(self.tier)

    def forget_views(self) -> None:
        """Drop the tensors that an update has kept for the next."""
        self.chunk.master.derived.pop(self, None)

    # Parameters and gradients

    def listed(self) -> list[ParamEntry]:
        """Return the parameters that are in a group."""
        return [entry for entry in self.entries if self.members >> entry.index & 1]

    def with_gradient(self) -> list[ParamEntry]:
        """Return the parameters that are in a group and have a reduced gradient."""
        members = self.chunk.gradients.reduced & self.members
        return [entry for entry in self.entries if members >> entry.index & 1]

    def has_gradient(self, entry: ParamEntry) -> bool:
        return bool(self.chunk.gradients.reduced >> entry.index & 1)

    def has_any_gradient(self) -> bool:
        """Return whether this rank has a gradient for any parameter in the groups, reduced or not."""
        gradients = self.chunk.gradients
        return bool((gradients.reduced | gradients.unreduced) & self.members)

    def note_gradient_edit(self) -> None:
        """Called on all ranks at once after the optimizer has changed gradients, so that no old norm is used again."""
        if self.chunk.gradients.reduced:
            self.sharded.schedule.reducer.before_change()
            self.chunk.gradients.note_edit(-1, 1)

    def drop_gradient(self, entry: ParamEntry) -> None:
        """Called on all ranks at once after the optimizer has set a ``.grad`` to ``None``."""
        self.sharded.schedule.reducer.clear(self.chunk, 1 << entry.index)

    # State

    @contextlib.contextmanager
    def split_states(self, entries: Sequence[ParamEntry], tier: str) -> Iterator[dict[ParamEntry, SplitState]]:
        """Context that gives each entry's outline, and its large tensors at ``tier``.

        The bucket keeps whatever the dict holds at the end. If shapes or dtypes have changed, it is packed anew.
        """
        with self.buffer.opened(tier, write=True) if self.buffer else contextlib.nullcontext() as raw:
            views = {entry: _views(entry, raw) for entry in entries}
            states = {entry: SplitState(entry.outline, views[entry]) for entry in entries}
            yield states
            for entry in entries:
                entry.outline = states[entry].outline
            large = {entry: states[entry].tensors for entry in entries}
            if all(_fits(views[entry], large[entry]) for entry in entries):
                _write_back(views, large, raw)
                return
            large = {entry: large[entry] if entry in large else _views(entry, raw) for entry in self.entries}
            self._pack(large, tier)
            large.clear()
            states.clear()
            trim_heap()  # the optimizer has made its state on the heap, which would keep the pages

    @contextlib.contextmanager
    def states(self, entries: Sequence[ParamEntry], tier: str, is_large: IsLarge) -> Iterator[dict[ParamEntry, State]]:
        """Context like ``split_states``, which gives each state as the optimizer has it."""
        with self.split_states(entries, tier) as split_states:
            states = {entry: filled(*split_states[entry]) for entry in entries}
            yield states
            split_states.update({entry: split(state, is_large) for entry, state in states.items()})
            states.clear()

    def load(self, states: Mapping[ParamEntry, tuple[Outline, Sequence[StateSource]]]) -> None:
        """Replace all state by ``states``, of whose tensors one is in memory at a time."""
        self.buffer = None
        self.forget_views()
        sources: dict[ParamEntry, Sequence[StateSource]] = {}
        for entry in self.entries:
            entry.outline, sources[entry] = states.get(entry, ({}, []))
            entry.device = None
        self._allocate(sources)
        for entry in self.entries:
            for span, source in zip(entry.spans, sources[entry]):
                assert self.buffer is not None
                with self.buffer.edit(span.start, span.stop, read=False) as raw:
                    raw.view(span.dtype).view(span.shape).copy_(source.read())

    def clear(self, entry: ParamEntry) -> None:
        """Drop one parameter's state."""
        entry.outline = {}
        entry.spans = []
        self.forget_views()
        if not any(other.spans for other in self.entries):
            self.buffer = None

    def read(self, span: StateSpan) -> Tensor:
        """Return one tensor of state, flat. It may be the buffer's own memory."""
        assert self.buffer is not None
        return self.buffer.read(span.start, span.stop).view(span.dtype)

    def _pack(self, large: Mapping[ParamEntry, list[Tensor]], tier: str) -> None:
        """Copy the large tensors of all entries into a new buffer."""
        self.forget_views()
        self._allocate(large)
        if self.buffer is not None:
            with self.buffer.opened(tier, read=False, write=True) as raw:
                for entry, tensors in large.items():
                    for view, tensor in zip(_views(entry, raw), tensors):
                        view.copy_(tensor)

    def _allocate(self, large: Mapping[ParamEntry, Sequence[Tensor | StateSource]]) -> None:
        """Make a buffer for tensors like ``large``. The entries get their new spans only once that has succeeded."""
        spans: dict[ParamEntry, list[StateSpan]] = {entry: [] for entry in large}
        end = 0
        for entry, tensors in large.items():
            for tensor in tensors:
                stop = end + tensor.shape.numel() * tensor.dtype.itemsize
                spans[entry].append(StateSpan(end, stop, tensor.dtype, tensor.shape))
                end = round_up(stop, _ALIGNMENT)
        if any(spans.values()):
            placement = self.sharded.config.offload_optimizer
            self.buffer = TieredBuffer(self.sharded.pool, "optimizer", end, torch.uint8, placement)
        else:
            self.buffer = None
        for entry in large:
            entry.spans = spans[entry]


class OpenShards:
    """Context that gives a bucket's master shard and gradient shard at its tier, and rounds the weights at its end.

    Every update on pieces opens its buckets with this. It is no generator, because those cost several calls more.
    """

    def __init__(self, bucket: Bucket, edits_gradients: bool) -> None:
        self._chunk = bucket.chunk
        self._tier = bucket.tier
        self._gradients = bucket.chunk.gradients.shard
        self._edits_gradients = edits_gradients

    def __enter__(self) -> tuple[Tensor, Tensor | None]:
        self._master = self._chunk.master.open(self._tier, write=True)
        if self._gradients is None:
            return self._master, None
        try:
            return self._master, self._gradients.open(self._tier, write=self._edits_gradients)
        except BaseException:
            self._chunk.master.close(self._tier, wrote=True)
            raise

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        try:
            if self._gradients is not None:
                self._gradients.close(self._tier, wrote=self._edits_gradients)
            if error_type is None:
                self._chunk.round_weights(self._master, self._tier)
        finally:
            self._chunk.master.close(self._tier, wrote=True)


def _views(entry: ParamEntry, raw: Tensor | None) -> list[Tensor]:
    """Return the entry's large tensors, as views of the bucket's bytes."""
    views = []
    for span in entry.spans:
        assert raw is not None
        flat = raw[span.start : span.stop].view(span.dtype)
        views.append(flat if len(span.shape) == 1 else flat.view(span.shape))
    return views


def _fits(views: list[Tensor], tensors: list[Tensor]) -> bool:
    """Return whether ``tensors`` can be copied into ``views``."""
    if len(views) != len(tensors):
        return False
    pairs = zip(views, tensors)
    return all(view is tensor or (view.shape, view.dtype) == (tensor.shape, tensor.dtype) for view, tensor in pairs)


def _write_back(
    views: Mapping[ParamEntry, list[Tensor]], large: Mapping[ParamEntry, list[Tensor]], raw: Tensor | None
) -> None:
    """Copy into the buffer the tensors that the optimizer has replaced, and not changed in place."""
    copies = []
    for entry, tensors in large.items():
        for view, tensor in zip(views[entry], tensors):
            if tensor is not view:
                assert raw is not None
                # One view may have taken the place of another, as in a queue of gradients, and may yet be overwritten.
                is_in_buffer = _torch.storage_id(tensor) == _torch.storage_id(raw)
                copies.append((view, tensor.clone() if is_in_buffer else tensor))
    for view, tensor in copies:
        view.copy_(tensor)
