"""A chunk: this rank's shard of a run of parameters, and the full buffer that a gather fills.

Note [A stage is a policy]: a *resident* chunk keeps its full buffer for life, with the shard as a slice of it. Those of
stages 1 and 2 are resident, and so are stage 3's persistent parameters. A *sharded* chunk has a full buffer only while
it is in use or cached.

Note [Masters]: a *lowered* chunk computes in 16 bits and has true values in fp32. Usually it keeps a shard in each. It
keeps only the master where a gather can round that as cheaply as copy it, and only the 16-bit shard while it is frozen
and that holds its values exactly.

Note [A Parameter keeps its dtype]: ``precision`` changes what modules compute with, and not what a Parameter is. A
*recast* member is one whose chunk has another dtype than it was built with. Its Parameter is a proxy for the master, at
every stage, and only its aliases point into the full buffer. Inside ``gathered`` it has memory of its own.
"""

from __future__ import annotations

import abc
import contextlib
import functools
import itertools
import weakref
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from ignite_zero import _torch
from ignite_zero._comm.request import digest
from ignite_zero._memory.policy import Reluctance
from ignite_zero._memory.pool import Lease
from ignite_zero._memory.tiered import TieredBuffer
from ignite_zero._memory.tiers import DEVICE
from ignite_zero._memory.weights import RoundedShard, WeightShard
from ignite_zero._sharding.context import ChunkContext
from ignite_zero._sharding.edits import checksum, merged
from ignite_zero._sharding.gradients import Gradients
from ignite_zero._sharding.layout import ALIGNMENT, ChunkKind, master_placement, rounds_on_gather
from ignite_zero._sharding.lazy import LocalShard
from ignite_zero._sharding.member import Member, common_module
from ignite_zero._sizes import round_up

_READ_BYTES = 32 << 20  # in flight at once while a master is read

gathered_chunks: dict[int, weakref.ref[ShardedChunk]] = {}
"""By the storage of their full buffers, so that a tensor can be recognised as weights."""


class Chunk(abc.ABC):
    """What resident and sharded chunks have in common.

    Attributes:
        length: the elements in a rank's shard.
        lowered: whether ``dtype``, for compute, is narrower than ``master_dtype``. See Note [Masters].
        frozen: whether it was laid out with no trainable parameter, and has had no update since.
        weights: the shard that a gather reads.
        master: the shard with the true values. It may be ``weights`` itself.
        has_whole_masters: whether the parameters themselves are whole and in full precision.
        lease: the memory of the full buffer, and ``flat`` the same as a tensor.
        present: whether the full buffer holds the weights, or will once the gather in flight is done.
        pins: the number of uses of the full buffer that are going on.
        uncounted: the number of reasons why ``max_live_parameters`` does not count it.
        held_by_all: the number of ``gathered()`` blocks around it, inside which every rank is known to hold it.
        updates: how many steps have updated it.
        on_change: called once, when its values first change.
        on_drop: called when nothing refers to it any more. It may keep the chunk alive.
        block_name: the module that has all of its members, for the ranges of a profile.
        job: describes a transfer of this chunk, given its verb.
        persistent: whether it holds stage 3's small parameters. Those are from all over the model.
    """

    resident: bool
    on_drop: Callable[[Chunk], None] | None = None

    def __init__(self, context: ChunkContext, index: int, members: list[Member], kind: ChunkKind) -> None:
        self.context, self.index, self.members = context, index, members
        self.dtype, self.master_dtype, self.frozen = kind.dtype, kind.master_dtype, not kind.trainable
        self.numel, self.length = sum(member.numel for member in members), members[0].shard_length
        self.full_length = context.transport.size * self.length
        self.name = repr(members[0].name) + (f" and {len(members) - 1} more" if len(members) > 1 else "")
        self.block_name = common_module(members) or self.name
        self.lowered, self.persistent = kind.lowered, self.resident and context.config.stage == 3
        for member in members:
            member.computes_in(self.dtype)
        self.has_whole_masters = self.resident and not (self.lowered or any(member.recast for member in members))
        self.lease: Lease | None = None
        self.flat: Tensor | None = None
        self.present = self.resident
        self.pins = self.uncounted = self.held_by_all = self.updates = 0
        self._digest: int | None = None
        self.on_change: list[Callable[[], None]] = []
        self.weights = self._allocate_weights()
        self.master: TieredBuffer = self.weights
        if self.weights.dtype != self.master_dtype and not self.frozen:
            self.master = self._allocate_master()
        self.job = functools.partial(context.job, index, self.name)
        self._gather_job = self.job("gather")
        self.gradients = Gradients(context, members, kind, self.job("reduce"))

    def __del__(self) -> None:
        if self.on_drop:
            self.on_drop(self)

    @property
    def kind(self) -> ChunkKind:
        return ChunkKind(self.resident, self.dtype, self.master_dtype, not self.frozen)

    @abc.abstractmethod
    def _allocate_weights(self) -> WeightShard:
        """This rank's shard of the weights."""

    def _allocate_master(self) -> TieredBuffer:
        placement = master_placement(self.context.config, self.context.device, self.kind)
        return TieredBuffer(self.context.pool, "optimizer", self.length, self.master_dtype, placement)

    # The full buffer

    def gather(self, take: bool, in_call: bool = False) -> None:
        """Called on all ranks at once. A rank that does not ``take`` the result only sends its shard."""
        transport = self.context.transport
        self.pins += 1  # or the upload of its shard could evict it
        try:
            with _torch.profiled("ignite_zero::gather", self.block_name):
                lease, full = (self.lease, self.flat) if take else (None, None)
                transfer = self.weights.gather(transport, lease, full, self._gather_job, in_call)
        finally:
            self.pins -= 1
        self.context.pool.moved["gathered"] += (transport.size - 1) * self.length * self.dtype.itemsize
        if take:
            assert self.lease is not None
            self.lease.allocation.writers.append(transfer)
            self.present = True
        else:
            transfer.wait()

    def wait(self) -> None:
        """Wait for the gather or upload that fills the full buffer."""
        if self.lease is not None:
            self.lease.wait(to_write=False)

    def view_of(self, member: Member) -> Tensor:
        """A whole parameter in the full buffer."""
        assert self.flat is not None
        return member.shaped(self.flat, member.offset)

    def values_of(self, member: Member) -> Tensor:
        """Return the memory of a parameter that is whole, as a tensor whose edits nothing notices."""
        parameter = member.parameter()
        if member.recast and parameter is not None:
            return _torch.raw_data.__get__(parameter)
        return self.view_of(member)

    def read_master(self, member: Member, wanted: bool) -> Tensor | None:
        """Called on all ranks at once. Give those that have ``wanted`` it one member's master, flat, on the device."""
        transport, device = self.context.transport, self.context.device
        shards = [range(rank * self.length, (rank + 1) * self.length) for rank in range(transport.size)]
        spans = [member.span_in(shard) for shard in shards]
        whole = torch.empty(member.numel, dtype=self.master_dtype, device=device) if wanted else None
        longest = max(map(len, spans))
        width = max(min(longest, _READ_BYTES // self.master_dtype.itemsize // transport.size), 1)
        for start in range(0, longest, width):
            # An all-gather takes as much from each rank, so shorter pieces are padded.
            rows = torch.empty(transport.size, round_up(width, ALIGNMENT), dtype=self.master_dtype, device=device)
            own = range(member.low, member.high)[start : start + width]
            if own:
                rows[transport.index, : len(own)] = self.master.read(own.start, own.stop)
            transport.gather(rows[transport.index], rows.view(-1), self.job("read")).wait()
            if whole is not None:
                for row, span in zip(rows, spans):
                    part = span[start : start + width]
                    whole[part.start : part.start + len(part)] = row[: len(part)]
        self.context.pool.moved["gathered"] += (member.numel - len(member.span)) * self.master_dtype.itemsize
        return whole

    def release(self) -> None:  # noqa: B027
        """Give up the full buffer, unless the chunk is resident."""

    def free(self) -> None:
        """Give up all memory, though a graph or a view may still hold this object."""
        self.release()
        self.lease = self.flat = None
        self.gradients.forget()
        self.weights.free()
        self.master.free()
        for member in self.members:
            member.edits.data = member.alias_edits.data = member.resident_view = member.consolidated = None
            member.drop_lasting_alias()

    # New values

    def round_weights(self, master: Tensor, tier: str) -> None:
        """After an update of ``master``, which is open in ``tier``: round it for compute where it is."""
        if self.master is not self.weights:
            with self.weights.opened(tier, read=False, write=True) as weights:
                weights.copy_(master)

    def fill(self, pieces: Iterator[tuple[Member, Tensor]]) -> None:
        """Give a new chunk its values, from this rank's piece of each member."""
        tier = self.master.work_tier
        with self.master.opened(tier, read=False, write=True) as master:
            master.zero_()
            inexact = []
            for member, piece in pieces:
                master[member.low : member.high].copy_(piece)
                if master.dtype != self.master_dtype and not _is_exact(piece, self.dtype):
                    inexact.append((member, piece))
                    break
                del piece  # it may be a view of a whole parameter
            self.round_weights(master, tier)
        for member, piece in itertools.chain(inexact, pieces):
            self.widen()
            with self._edit_master(member, read=False) as target:
                target.copy_(piece)

    def widen(self) -> None:
        """Have a master in full precision."""
        if self.master.dtype != self.master_dtype:
            self._renew_master()

    def note_change(self) -> None:
        while self.on_change:
            self.on_change.pop()()

    def thaw(self) -> None:
        """Before an update: have the master where a trainable chunk has it."""
        self.note_change()
        self.updates += 1
        frozen = self.frozen
        self.frozen = False
        if frozen and self.lowered:
            self._renew_master()

    def _renew_master(self) -> None:
        old, new = self.master, self._allocate_master()
        with old.opened(old.work_tier) as source, new.opened(new.work_tier, read=False, write=True) as target:
            target.copy_(source)
        self.master = new

    def refresh(self) -> None:
        """After the shard has changed on all ranks: fill the full buffer anew, if there is one."""
        if self.lease is not None and self.context.transport.size > 1:
            self.gather(take=True)
        elif self.lease is not None:  # the full buffer is the shard's copy on the device
            self.weights.open(DEVICE)
            self.weights.close(DEVICE)
        if self.held_by_all:  # a step inside gathered()
            for member in self.members:
                if member.recast and member.whole:
                    master = self.read_master(member, wanted=True)
                    assert master is not None
                    self.values_of(member).copy_(member.shaped(master))

    @contextlib.contextmanager
    def edit(self, member: Member, edit_digest: int, read: bool = True) -> Iterator[Tensor]:
        """This rank's piece of the master, to change in place. The full buffer is the caller's concern."""
        if self.master.dtype == self.master_dtype:
            with self._edit_master(member, read) as piece:
                yield piece
        else:
            # Arithmetic on a frozen weight is done in the Parameter's dtype, so a merged adapter needs no master.
            dtype = member.original_dtype if read else self.master_dtype
            yield (piece := self.master.read(member.low, member.high).to(dtype, copy=True))
            if not _is_exact(piece, self.dtype):
                self.widen()
            with self._edit_master(member, read=False) as target:
                target.copy_(piece)
        self.note_change()
        member.changes += 1
        member.edits.digest = edit_digest
        member.consolidated = self._digest = None
        self.context.group.coordinator.note_edit()

    @contextlib.contextmanager
    def _edit_master(self, member: Member, read: bool) -> Iterator[Tensor]:
        with self.master.edit(member.low, member.high, read) as piece:
            yield piece
            if self.master is not self.weights:
                with self.weights.edit(member.low, member.high, read=False) as weights:
                    weights.copy_(piece.to(self.dtype))

    def keep_edit(self, member: Member, whole: Tensor) -> None:
        """Carry into the master an edit that the full buffer has. Untouched elements keep the master's precision."""
        is_coarse = whole.element_size() < self.master_dtype.itemsize
        with self.edit(member, checksum(whole), read=is_coarse) as piece:
            piece.copy_(merged(piece, member.piece_of(whole).to(piece.device)))
        if member.recast and member.whole:
            own = self.values_of(member)
            own.copy_(merged(own, whole.to(own.device)))

    def write(self, member: Member, whole: Tensor) -> None:
        """Give a member new values, which every rank has whole. It communicates nothing."""
        if not self.pins:
            self.release()
        if self.flat is not None:
            self.wait()
            self.view_of(member).copy_(whole)
        self.keep_edit(member, whole)

    def notice_edits(self) -> None:
        """Keep the edits that the user has made to whole parameters, and to lasting aliases."""
        if self.flat is None or not (self.resident or self.held_by_all):
            return
        for member in self.members:
            if member.resident_view is not None and member.alias_edits.edited(member.resident_view):
                with _torch.internal_ops():
                    self.keep_edit(member, member.resident_view)
            parameter = member.parameter()
            if parameter is not None and member.whole and member.edits.edited(parameter):
                with _torch.internal_ops():
                    self._keep_edit_of(member, parameter)

    def _keep_edit_of(self, member: Member, parameter: Tensor) -> None:
        whole = self.values_of(member)
        if member.recast:
            self.write(member, whole)
            return
        if not (whole.is_meta or whole.data_ptr() == parameter.data_ptr()):  # moved by ``set_``
            _torch.raw_data.__set__(parameter, whole.copy_(parameter))
            member.edits.follow(parameter)
        self.keep_edit(member, whole)

    def forget_edits(self) -> None:
        """Called once all ranks are known to agree. Otherwise one rank could repeat an old edit unnoticed."""
        if self._digest != 0:
            for member in self.members:
                member.edits.digest = 0
            self._digest = 0

    def state_digest(self) -> int:
        """A digest of the user's edits. If it differs between ranks, their shards do not belong together."""
        if self.resident or self.held_by_all:
            self.notice_edits()
        if self._digest is None:
            digests = [member.edits.digest for member in self.members]
            self._digest = digest(digests) if any(digests) else 0
        return self._digest

    def local_shard(self, member: Member) -> LocalShard:
        master, dtype = self.master, self.master_dtype

        def read() -> Tensor:
            return master.read(member.low, member.high).cpu().to(dtype)

        return member.local_shard(dtype, read, self.context.primary)


def _is_exact(values: Tensor, dtype: torch.dtype) -> bool:
    """Whether ``dtype`` holds them without rounding."""
    return values.dtype == dtype or values.is_meta or not (values.to(dtype) != values).any().item()


class ResidentChunk(Chunk):
    resident = True

    def _allocate_weights(self) -> WeightShard:
        pool = self.context.pool
        self.lease = pool.lease(DEVICE, "weights", self.full_length * self.dtype.itemsize, lasting=True)
        self.flat = self.lease.view(self.dtype, self.full_length)
        within = self.lease, self.context.transport.index * self.length
        return WeightShard(pool, "weights", self.length, self.dtype, None, within=within)

    def view_of(self, member: Member) -> Tensor:
        """With a storage of its own over the same bytes, so that saving one parameter does not write the chunk."""
        assert self.flat is not None
        if self.flat.is_meta:
            return super().view_of(member)
        start = member.offset * self.dtype.itemsize
        storage = self.flat.untyped_storage()[start : start + member.numel * self.dtype.itemsize]
        return self.flat.new_empty(0).set_(storage, 0, member.shape, member.strides)


class ShardedChunk(Chunk):
    """Its full buffer is *in use* while it is pinned or any tensor points into it. Otherwise it is only cached.

    Attributes:
        viewed: whether any tensor has been made from the full buffer.
        in_graph: whether a graph made by ``create_graph=True`` may hold it.
    """

    resident = viewed = in_graph = False
    _on_release: Callable[[], object]

    def _allocate_weights(self) -> WeightShard:
        pool, placement = self.context.pool, self.context.config.offload_params
        if rounds_on_gather(self.context.config, self.context.device, self.context.transport.size, self.kind):
            return RoundedShard(pool, self.length, self.master_dtype, self.dtype, self.index)
        mapped = self.context.backend.mapped_shard(pool, self.length, self.dtype)
        return mapped or WeightShard(pool, "weights", self.length, self.dtype, placement, chunk=self.index)

    @property
    def has_views(self) -> bool:
        """Whether a tensor other than ``flat`` points into the full buffer."""
        return self.viewed and self.lease is not None and self.lease.allocation.outside_users() > 1

    @property
    def in_use(self) -> bool:
        return bool(self.pins) or self.has_views

    @property
    def is_kept(self) -> bool:
        """Whether user code holds a view of the full buffer, outside any use of it."""
        return not (self.pins or self.in_graph) and self.has_views

    def view_of(self, member: Member) -> Tensor:
        assert self.flat is not None
        self.viewed = True
        start = self.flat.storage_offset() + member.offset
        return self.flat.as_strided(member.shape, member.strides, start).data  # to autograd it is no view

    def reserve(self, horizon: float | None, on_release: Callable[[], object]) -> bool:
        """Get a full buffer. With a ``horizon``, say no rather than evict something that is needed before then."""
        nbytes = self.full_length * self.dtype.itemsize
        if self.context.transport.size == 1:  # the shard is the whole, so no second copy is made
            self.weights.open(DEVICE)
            self.lease, self.present = self.weights.leases[self.weights.near(DEVICE)], True
        elif self.uncounted and horizon is None:  # gathered() may be written to, and is too much to keep in the cache
            self.lease = self.context.pool.lease(DEVICE, "gathered", nbytes, lasting=True)
        else:
            self.lease = self.weights.lease_full(nbytes, horizon)
        if self.lease is None:
            return False
        self.flat = self.lease.view(self.dtype, self.full_length).data  # a view's bases would count as users
        storage, self._on_release = _torch.storage_id(self.flat), on_release
        gathered_chunks[storage] = weakref.ref(self, functools.partial(gathered_chunks.pop, storage))
        return True

    def release(self) -> None:
        if self.lease is None or self.flat is None:
            return
        if self.context.transport.size > 1 and self.lease.allocation.writers:
            with contextlib.suppress(RuntimeError):  # a failed transfer has ended the connection, which will say so
                self.wait()
        gathered_chunks.pop(_torch.storage_id(self.flat), None)
        self.lease = self.flat = None
        self.present = self.viewed = self.in_graph = False
        self._on_release()
        if self.context.transport.size == 1:
            self.weights.close(DEVICE)

    # As an ``Evictable``

    reluctance = Reluctance.COPIES
    uncached_bytes = 0

    def next_use(self) -> float:
        return self.context.pool.trace.next_use(self.index)

    def can_evict(self, tier: str) -> bool:
        return self.lease is not None and not self.in_use and self.lease.allocation.tier == tier

    def evict(self, tier: str) -> None:
        self.release()


class Chunks(weakref.WeakValueDictionary[int, Chunk]):
    """One model's chunks, by index. They are held weakly: see Note [Who owns what]."""

    def in_order(self) -> list[Chunk]:
        return [chunk for _, chunk in sorted(self.items())]

    def state_digest(self) -> int:
        return digest([chunk.state_digest() for chunk in self.in_order()])
