"""One parameter as a member of a chunk: where it lies in the flat buffer, and the piece of it that this rank holds."""

from __future__ import annotations

import dataclasses
import os
import weakref
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ignite_zero import _torch
from ignite_zero._sharding.edits import EditTracker
from ignite_zero._sharding.lazy import FileTensor, LocalShard


class ParamLayout:
    """Where a parameter lies in its chunk. It is laid flat in its memory order, so that ``channels_last`` survives.

    Args:
        offset: where the parameter starts in the full buffer.
        shard: the elements of the full buffer that this rank holds.

    Attributes:
        span: this rank's piece, counted in the flat parameter.
        low: where the piece starts in this rank's shard.
        high: where the piece ends in this rank's shard.
    """

    def __init__(self, name: str, like: Tensor, offset: int, shard: range) -> None:
        self.name = name
        self.shape = like.shape
        self.numel = like.numel()
        self.offset = offset
        # ``empty_like`` keeps the order of the dimensions, and closes any gaps between the elements.
        self.strides = torch.empty_like(torch.empty_strided(like.shape, like.stride(), device="meta")).stride()
        self.order = memory_order(self.shape, self.strides)
        self.is_contiguous = list(self.order) == sorted(self.order)
        self.original_dtype = like.dtype
        self.shard_length = len(shard)
        self.span = self.span_in(shard)
        self.low = min(max(offset - shard.start, 0), len(shard))
        self.high = self.low + len(self.span)

    def span_in(self, shard: range) -> range:
        """Return the elements of the flat parameter that lie in ``shard``, a range of the full buffer."""
        start = min(max(shard.start - self.offset, 0), self.numel)
        stop = min(max(shard.stop - self.offset, 0), self.numel)
        return range(start, stop)

    def is_sharded_like(self, other: ParamLayout) -> bool:
        """Return whether two parameters have the same pieces on every rank."""
        mine = (self.shape, self.order, self.offset, self.shard_length)
        return mine == (other.shape, other.order, other.offset, other.shard_length)

    def shaped(self, flat: Tensor, offset: int = 0) -> Tensor:
        """Return the parameter that starts at ``offset`` in ``flat``. Autograd does not know that it is a view."""
        return flat.as_strided(self.shape, self.strides, flat.storage_offset() + offset).data

    def flatten(self, whole: Tensor) -> Tensor:
        """Return a tensor of the parameter's shape, laid flat in the parameter's memory order."""
        return (whole if self.is_contiguous else whole.permute(self.order)).flatten()

    def piece_of(self, whole: Tensor) -> Tensor:
        """Return this rank's elements of a tensor that has, or broadcasts to, the parameter's shape."""
        if isinstance(whole, FileTensor):
            if whole.shape == self.shape and self.is_contiguous:
                return whole.read(self.span.start, self.span.stop) if self.span else torch.empty(0, dtype=whole.dtype)
            whole = whole.whole()
        return self.flatten(whole.expand(self.shape))[self.span.start : self.span.stop]

    def local_shard(self, dtype: torch.dtype, read: Callable[[], Tensor], primary: bool) -> LocalShard:
        """Describe the piece that ``read`` returns. Of the replicas of a piece, only the ``primary`` one counts."""
        span = self.span if primary else range(0)
        empty = torch.empty(0, dtype=dtype, device="cpu")
        return LocalShard(self.shape, dtype, self.order, span.start, span.stop, lambda: read().cpu() if span else empty)


@dataclasses.dataclass
class LastingAlias:
    """The alias of a recast parameter that is made once, and reused by each outermost call of the model.

    Args:
        tensor: the alias. It is dropped when the parameter is bound anew, since its graph holds the old tensor.
        version: the parameter's version when the alias's version was last brought in line with it.
    """

    tensor: Tensor | None
    version: int


class Member(ParamLayout):
    """A layout, with what is known of the parameter while it trains. The callables are weak references.

    Attributes:
        recast: whether modules compute with it in another dtype than its own. See Note [A Parameter keeps its dtype].
        parameter: the user's Parameter object.
        optimizer: the optimizer that steps the parameter, if there is one.
        alias: the tensor that a block was last given in the parameter's place.
        lasting: the ``LastingAlias`` of a recast parameter.
        resident_view: the view of a resident full buffer that is behind a lasting alias.
        alias_edits: the edits of the aliases. It is ``edits`` itself, unless the parameter is recast.
        whole: whether the parameter is a tensor with memory, and no proxy.
        moved: whether the parameter has gone to another chunk.
        changes: how often the user has changed the weight.
        cleared: how often the gradient has been dropped.
        had_graph: the value of ``cleared`` when a gradient last came from ``backward(create_graph=True)``.
        consolidated: the whole master after ``consolidate_state_dict``, or a function that fetches it from its rank.
        last_saved: the parameter's key and value in the last state dict.
    """

    def __init__(self, name: str, like: Tensor, offset: int, shard: range) -> None:
        super().__init__(name, like, offset, shard)
        self.recast = False
        self.reset()
        self.parameter: Callable[[], Tensor | None] = weakref.ref(like)

    def reset(self) -> None:
        """Forget all but the layout and ``recast``, as a copy of a member must."""
        self.parameter = lambda: None
        self.alias: Callable[[], Tensor | None] = lambda: None
        self.lasting: Callable[[], LastingAlias | None] = lambda: None
        self.resident_view: Tensor | None = None
        self.optimizer: Callable[[], object] = lambda: None
        self.edits = EditTracker()
        self.alias_edits = self.edits
        self.whole = False
        self.moved = False
        self.changes = 0
        self.cleared = 0
        self.had_graph = -1
        self.consolidated: Tensor | Callable[[], Tensor | None] | None = None
        self.last_saved: tuple[str, weakref.ref[Tensor]] | None = None

    def computes_in(self, dtype: torch.dtype) -> None:
        """Note the dtype of the chunk that the parameter joins."""
        self.recast = dtype != self.original_dtype
        self.alias_edits = EditTracker() if self.recast else self.edits

    def version(self) -> int:
        """Return a count that rises with each step and each edit in place, as a plain parameter's version does."""
        parameter = self.parameter()
        return 0 if parameter is None else self.edits.earlier_versions + _torch.version_of(parameter)

    def drop_tensors(self) -> None:
        """Let go of every tensor that points into the chunk's memory or copies the weight."""
        self.edits.forget_data()
        self.alias_edits.forget_data()
        self.resident_view = None
        self.consolidated = None
        self.drop_lasting_alias()

    def drop_lasting_alias(self) -> None:
        lasting = self.lasting()
        if lasting is not None:
            lasting.tensor = None
        self.lasting = lambda: None


def common_module(members: Sequence[Member]) -> str:
    """Return the name of the innermost module that has all of the members. The model's own name is empty."""
    paths = [member.name.split(".")[:-1] for member in members]
    return ".".join(os.path.commonprefix(paths))


def memory_order(shape: torch.Size, strides: tuple[int, ...]) -> tuple[int, ...]:
    """Return the dimensions from outermost to innermost. ``Tensor.dim_order`` differs for dimensions of size 1."""
    if torch.empty_strided(shape, strides, device="meta").is_contiguous():
        return tuple(range(len(shape)))
    return tuple(sorted(range(len(shape)), key=lambda dim: -strides[dim]))
