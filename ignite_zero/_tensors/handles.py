"""Handles: how a parameter reaches its values, which are spread over the ranks."""

import contextlib
import copy
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import BackwardCFunction

from ignite_zero import _torch
from ignite_zero._comm.request import digest
from ignite_zero._memory.pool import MemoryPool
from ignite_zero._sharding.chunk import Chunk
from ignite_zero._sharding.lazy import LocalShard
from ignite_zero._sharding.model import ShardedModel
from ignite_zero._sharding.stored import stored
from ignite_zero._tensors import addresses
from ignite_zero._tensors.proxy import OVERWRITES, ProxyTensor, aten, is_whole
from ignite_zero._torch import Args, Kwargs, Result

resident_parameters: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()
"""The parameters in resident full buffers, by their storage, so that ``.data`` and other views are recognised."""


def handle_of(tensor: Tensor) -> "ParamHandle | None":
    handle = vars(tensor).get("_zero")
    return handle if isinstance(handle, ParamHandle) else None


def sharded_models_of(parameters: nn.Module | Iterable[Tensor]) -> list[ShardedModel]:
    handles = map(handle_of, stored(parameters) if isinstance(parameters, nn.Module) else parameters)
    return list(dict.fromkeys(handle.sharded for handle in handles if handle))


class Handle:
    """One member of a chunk. Handles of one class are equal if they stand for the same member.

    Each subclass is a ``ProxySource``, where the methods are described.
    """

    __slots__ = ("sharded", "chunk", "index", "member")

    def __init__(self, sharded: ShardedModel, chunk: Chunk, index: int) -> None:
        self.sharded = sharded
        self.chunk = chunk
        self.index = index
        self.member = chunk.members[index]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Handle) and type(other) is type(self) and other._identity() == self._identity()

    def __hash__(self) -> int:
        return hash(self._identity())

    def dtypes(self) -> tuple[torch.dtype, ...]:
        return self.member.original_dtype, self.chunk.dtype, self.chunk.master_dtype

    def _identity(self) -> tuple[object, ...]:
        return self.chunk, self.index

    def piece_for(self, operand: Tensor) -> Tensor:
        return self.member.piece_of(operand)

    def edits_pieces(self) -> bool:
        return True

    def rounded(self) -> "ParamHandle | None":
        return None

    def with_address(self) -> Tensor | None:
        return None

    def shortcut_for_list(self, func: _torch.Operator, args: Args, kwargs: Kwargs) -> Result:
        return NotImplemented


class ParamHandle(Handle):
    """One parameter's weights, in the dtype that it was built with."""

    @property
    def for_compute(self) -> "ParamHandle":
        """The same weights as modules compute with them."""
        return ComputeHandle(self.sharded, self.chunk, self.index) if self.member.recast else self

    def rounded(self) -> "ParamHandle | None":
        return self.for_compute if self.member.recast else None

    def with_address(self) -> Tensor | None:
        return addresses.values_with_address(self)

    @property
    def pool(self) -> MemoryPool:
        return self.sharded.pool

    def _check(self) -> None:
        self.chunk.context.check_alive()
        self.sharded.user_tensors.write_back(self.member)
        if self.member.moved:
            raise RuntimeError(
                f"This view of {self.member.name!r} dates from before the model was sharded with other settings. "
                "Take it from the model again, or clone() it beforehand."
            )

    def note_repeat(self) -> None:
        """Note that a custom backward is using this weight again, as hand-written checkpointing does.

        ``_Alias.backward`` then raises if that backward has produced no gradient.
        """
        running = _torch.running_node()
        if isinstance(running, BackwardCFunction):
            for node, _ in running.next_functions:
                if getattr(node, "handle", None) == self:
                    node.arrivals_at_repeat = self.sharded.schedule.reducer.arrivals

    def whole(self, write: bool) -> contextlib.AbstractContextManager[Tensor]:
        self._before_use(write)
        return self._from_master(write) if self.member.recast else self._in_full_buffer(write)

    def _before_use(self, write: bool) -> None:
        self._check()
        if torch.is_grad_enabled() and _torch.top_saved_hooks() is None:
            self.note_repeat()
        if write:
            self.sharded.user_tensors.before_change()

    @contextlib.contextmanager
    def _from_master(self, write: bool) -> Iterator[Tensor]:
        member = self.member
        with _torch.internal_ops():
            self.chunk.notice_edits()
            whole = self.chunk.values_of(member) if member.whole else self.read()
        yield member.flatten(whole)
        if write:
            with _torch.internal_ops():
                self.chunk.write(member, whole)

    def read(self) -> Tensor:
        """Return a whole copy of the master, on the device and in the Parameter's dtype. The other ranks serve it."""
        flat = self.sharded.schedule.read_on_device(self.chunk, self.index)
        return self.member.shaped(flat.to(self.member.original_dtype))

    @contextlib.contextmanager
    def _in_full_buffer(self, write: bool) -> Iterator[Tensor]:
        chunk = self.chunk
        member = self.member
        with _torch.internal_ops():
            self.sharded.schedule.before_use(chunk)
        try:
            assert chunk.flat is not None
            yield chunk.flat[member.offset : member.offset + member.numel]
            if write:
                with _torch.internal_ops():
                    chunk.keep_edit(member, chunk.view_of(member))
        finally:
            self.sharded.schedule.after_use(chunk)

    def has_piece(self) -> bool:
        self._check()
        return not self.chunk.pins

    def edits_pieces(self) -> bool:
        return not self.chunk.resident  # a resident full buffer needs the other ranks' new values too

    def piece(self) -> Tensor:
        self.sharded.user_tensors.write_back(self.member)
        self.chunk.notice_edits()
        return self.chunk.master.read(self.member.low, self.member.high)

    def piece_for(self, operand: Tensor) -> Tensor:
        """Return the operand's piece. A resident weight that was built in 16 bits stands for its master."""
        parameter = resident_parameters.get(_torch.storage_id(operand))
        handle = handle_of(parameter) if parameter is not None and operand.is_set_to(parameter) else None
        if handle and handle.member.is_sharded_like(self.member):
            return handle.piece()
        return self.member.piece_of(operand)

    def edit(self, edit_digest: int, overwrite: bool) -> contextlib.AbstractContextManager[Tensor]:
        self.sharded.user_tensors.before_change()
        self.chunk.release()
        if not overwrite:  # the result depends on the earlier edits too
            edit_digest = digest(self.member.edits.digest, edit_digest)
        return self.chunk.edit(self.member, edit_digest, read=not overwrite)

    def shortcut(self, func: _torch.Operator, args: Args, kwargs: Kwargs) -> Result:
        """Carry out ``copy_``, ``fill_`` or ``zero_`` of a whole weight without a gather, or return ``NotImplemented``.

        This covers what an edit of the piece cannot: a full buffer that must change too, or a rounded source.
        """
        target = args[0]
        chunk = self.chunk
        if func not in OVERWRITES or not is_whole(target):
            return NotImplemented
        source = args[1] if func is aten.copy_.default else None
        # A rounded copy, as in ``p.copy_(p.clamp(-5, 5))``, must leave the master's finer values where it is equal.
        is_rounded = target.dtype.itemsize < chunk.master.dtype.itemsize and _is_plain(source, target.dtype)
        if not (is_rounded or chunk.resident or chunk.pins):
            return NotImplemented
        self._before_use(write=True)
        is_wider = source is not None and source.dtype.itemsize > target.dtype.itemsize
        whole = torch.empty_like(target, dtype=chunk.master_dtype if is_wider else target.dtype)
        func(whole, *args[1:], **kwargs)
        chunk.notice_edits()
        chunk.write(self.member, whole if source is not None else whole.to(chunk.master_dtype))
        return target

    def master(self) -> Tensor:
        """Return the whole weight in full precision, on the CPU. The other ranks serve it."""
        self.chunk.context.check_alive()
        self.sharded.user_tensors.write_back(self.member)
        self.chunk.notice_edits()
        if self.member.whole and self.member.original_dtype == self.chunk.master_dtype:  # inside gathered()
            return self.chunk.values_of(self.member).to("cpu", copy=True)
        return self.sharded.schedule.read_master(self.chunk, self.index)

    def local_shard(self) -> LocalShard:
        self.sharded.user_tensors.write_back(self.member)
        self.chunk.notice_edits()
        return self.chunk.local_shard(self.member)

    def __deepcopy__(self, memo: dict[int, Any]) -> "ParamHandle":
        twin = copy.deepcopy(self.sharded, memo)
        if id(self.chunk) not in memo:
            memo[id(self.chunk)] = twin.copy_chunk(self.chunk)
        return ParamHandle(twin, memo[id(self.chunk)], self.index)


class ComputeHandle(ParamHandle):
    """A recast parameter's weights, in the dtype of its chunk. It is the source of aliases and their views."""

    @property
    def for_compute(self) -> ParamHandle:
        return self

    def rounded(self) -> None:
        return None

    def whole(self, write: bool) -> contextlib.AbstractContextManager[Tensor]:
        self._before_use(write)
        self.chunk.notice_edits()
        return self._in_full_buffer(write)


def _is_plain(tensor: Tensor | None, dtype: torch.dtype) -> bool:
    """Return whether ``tensor`` has its values here, in ``dtype``."""
    return tensor is not None and tensor.dtype == dtype and not isinstance(tensor, ProxyTensor)


class MasterHandle(Handle):
    """One parameter's weights in full precision, as an entry of a state dict that is only fetched if it is used."""

    @property
    def weights(self) -> ParamHandle:
        return ParamHandle(self.sharded, self.chunk, self.index)

    @contextlib.contextmanager
    def whole(self, write: bool) -> Iterator[Tensor]:
        if write:
            raise RuntimeError(f"A state_dict hook changes {self.member.name!r} in place. Have it store a new tensor.")
        yield self.member.flatten(self.weights.master())

    def has_piece(self) -> bool:
        return False

    def piece(self) -> Tensor:
        return self.weights.piece()

    def edit(self, edit_digest: int, overwrite: bool) -> contextlib.AbstractContextManager[Tensor]:
        return self.whole(write=True)

    def shortcut(self, func: _torch.Operator, args: Args, kwargs: Kwargs) -> Result:
        return NotImplemented
