"""A parameter that is sharded while its model is still being built.

Note [Every rank builds]: all ranks run the same constructors on the same random numbers, or load the same files. So a
rank usually has its own piece of rank 0's values already, and the ranks only compare checksums. An operator that comes
back to a sharded parameter fetches it from the other ranks only if it reads values that this rank has dropped.
"""

import contextlib
import functools
import weakref
from collections.abc import Iterator

import torch
from torch import Tensor

from ignite_zero import _torch
from ignite_zero._comm.group import RankGroup
from ignite_zero._comm.request import digest
from ignite_zero._memory.file_pages import FilePages
from ignite_zero._memory.pool import MemoryPool
from ignite_zero._memory.tiered import TieredBuffer
from ignite_zero._memory.tiers import trim_heap
from ignite_zero._sharding.collect import collect, piece_of_rank_0
from ignite_zero._sharding.lazy import LocalShard
from ignite_zero._sharding.member import Member
from ignite_zero._tensors.parameters import ShardedParameter, class_for, swap_into
from ignite_zero._tensors.proxy import ProxyTensor, is_whole
from ignite_zero._torch import Args, Kwargs, Result

_WORTH_TRIMMING = 1 << 16  # elements
_USE = "a use of a parameter inside Init"
# In-place operators whose result does not depend on the old values.
_OVERWRITES = {"copy_", "zero_", "fill_", "normal_", "uniform_", "random_", "bernoulli_", "exponential_", "log_normal_"}


class InitContext:
    """What the shards of one ``with Init():`` have in common.

    Attributes:
        shards: the number of ranks over which a parameter is spread.
        last_used: the shard that an operator has last used, with all of its values. An initialiser often takes
            several operators, and those after the first find the values here.
    """

    def __init__(self, group: RankGroup, pool: MemoryPool, shards: int) -> None:
        self.group = group
        self.pool = pool
        self.shards = shards
        self.file_pages = FilePages()
        self.last_used: tuple[InitShard, Tensor] | None = None


class InitShard:
    """A parameter's shard while the model is being built. It is the ``ProxySource`` of the parameter.

    Attributes:
        moved: whether the parameter has got other memory since.
    """

    def __init__(self, parameter: Tensor, values: Tensor, context: InitContext, placement: str | None) -> None:
        """Shard ``values``, and make ``parameter`` stand for them."""
        self._context = context
        self._placement = placement
        self._device = values.device
        self.pool = context.pool
        self.moved = False

        group = context.group
        length = -(-values.numel() // context.shards)
        starts = [(rank % context.shards) * length for rank in range(group.size)]
        shards = [range(start, start + length) for start in starts]
        name = f"a parameter of shape {tuple(values.shape)}"
        self.member = Member(name, values, 0, shards[group.rank])
        self._spans = [self.member.span_in(shard) for shard in shards]
        with _torch.internal_ops():
            facts = {"the model": f"{name}, {values.dtype}"}
            group.require_equal("Init", facts, "Build the same one on every rank.")
            make = functools.partial(TieredBuffer, self.pool, "weights", len(self.member.span), values.dtype, placement)
            self.buffer = group.run_collective("Init", make)
            self._keep(self.member.flatten(values.detach()))
            swap_into(parameter, class_for(ShardedParameter, type(parameter)).over(self, values.dtype, values.device))
        vars(parameter)["_zero"] = self
        self.member.parameter = weakref.ref(parameter)
        if self.member.numel >= _WORTH_TRIMMING:
            trim_heap()

    def _keep(self, flat: Tensor) -> None:
        """Store this rank's piece of rank 0's ``flat``."""
        with self.buffer.edit(0, self.buffer.numel, read=False) as piece:
            piece.copy_(piece_of_rank_0(self._context.group, flat, self._spans, "Init"))
        self._context.file_pages.trim()

    def local_shard(self) -> LocalShard:
        primary = self._context.group.rank < self._context.shards
        return self.member.local_shard(self.buffer.dtype, lambda: self.buffer.read(0, self.buffer.numel), primary)

    def replace(self, parameter: Tensor, values: Tensor) -> None:
        """Carry out ``parameter.data = values`` for another dtype, device or shape, as in ``model.half()``."""
        if isinstance(values, ProxyTensor):
            values = values.clone()
        self.free()
        InitShard(parameter, values, self._context, self._placement)

    def shard_copy(self, twin: Tensor) -> None:
        InitShard(twin, twin, self._context, self._placement)

    def free(self) -> None:
        self.buffer.free()
        self.moved = True
        self._take_last_used()

    # As a ``ProxySource``

    @contextlib.contextmanager
    def whole(self, write: bool) -> Iterator[Tensor]:
        self._meet()
        flat = self._take_last_used()
        if flat is None:
            shard = self.local_shard()
            with _torch.internal_ops():
                flat = self.member.flatten(collect(self._context.group, [shard], True, "Init")[shard]).to(self._device)
        yield flat
        if write:
            with _torch.internal_ops():
                self._keep(flat)
        self._context.last_used = (self, flat)

    def dtypes(self) -> tuple[torch.dtype, ...]:
        return (self.buffer.dtype,)

    def has_piece(self) -> bool:
        return False  # an edit's operands may differ by rank, and every piece must get rank 0's result

    def shortcut(self, func: _torch.Operator, args: Args, kwargs: Kwargs) -> Result:
        """Carry out the edits that need no values from other ranks."""
        target = args[0]
        if not (isinstance(target, ProxyTensor) and is_whole(target) and _torch.is_in_place(func)):
            return NotImplemented
        operands = _torch.tree_leaves((args[1:], kwargs))
        if any(isinstance(operand, ProxyTensor) for operand in operands):
            return NotImplemented

        if func.__name__.partition(".")[0] in _OVERWRITES:
            self._meet()
            self._context.last_used = None
            flat = torch.empty(self.member.numel, dtype=self.buffer.dtype, device=self._device)
            func(self.member.shaped(flat), *args[1:], **kwargs)
            self._keep(flat)
            self._context.last_used = (self, flat)
            return target

        by_numbers = torch.Tag.pointwise in func.tags and not any(map(torch.is_tensor, operands))
        if by_numbers and not self._is_last_used() and not self._meet(digest(str(func), operands)):
            with self.buffer.edit(0, self.buffer.numel) as piece:
                piece.copy_(func(piece.to(self._device), *args[1:], **kwargs))
            return target
        return NotImplemented

    def shortcut_for_list(self, func: _torch.Operator, args: Args, kwargs: Kwargs) -> Result:
        return NotImplemented

    def _meet(self, state: int = 0) -> bool:
        """Wait until all ranks use the parameter, and return whether their ``state`` differs."""
        if self.moved:
            raise RuntimeError(
                f"This view of {self.member.name} was made while the model was being built, and the parameter has "
                "moved since. Take the view in forward, or clone() it."
            )
        return bool(self._context.group.rendezvous(_USE, lambda: state).differs)

    def _is_last_used(self) -> bool:
        return self._context.last_used is not None and self._context.last_used[0] is self

    def _take_last_used(self) -> Tensor | None:
        """Empty the context's copy of a whole parameter, and return it if it is this one's."""
        last_used = self._context.last_used
        self._context.last_used = None
        return last_used[1] if last_used is not None and last_used[0] is self else None
