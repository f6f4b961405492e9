"""A chunk: this rank's shard of a run of parameters, and the full buffer that a gather fills.

Note [A stage is a policy]: a *resident* chunk keeps its full buffer for life, with the shard as a slice of it. All
chunks of stages 1 and 2 are resident, and so are those of stage 3's persistent parameters. A *sharded* chunk has a full
buffer only while it is in use or cached. Both kinds are in ``chunk_kinds.py``.

Note [Masters]: a *lowered* chunk computes in 16 bits and has true values in fp32. Usually it keeps two shards: the
16-bit weights and the fp32 *master*. It keeps only the master where a gather can round as cheaply as it copies, as at
stage 3 on accelerators without offload (``rounds_on_gather``). It keeps only the 16-bit shard while it is frozen and
16 bits hold its values exactly.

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
from ignite_zero._memory.pool import Lease
from ignite_zero._memory.tiered import TieredBuffer
from ignite_zero._memory.tiers import DEVICE
from ignite_zero._memory.weights import WeightShard
from ignite_zero._sharding.collect import gather_member
from ignite_zero._sharding.context import ChunkContext
from ignite_zero._sharding.edits import checksum, merged
from ignite_zero._sharding.gradients import Gradients
from ignite_zero._sharding.layout import ChunkKind, master_placement
from ignite_zero._sharding.lazy import LocalShard
from ignite_zero._sharding.member import Member, common_module


class Chunk(abc.ABC):
    """What resident and sharded chunks have in common.

    Attributes:
        length: the elements in a rank's shard.
        lowered: whether ``dtype``, for compute, is narrower than ``master_dtype``. See Note [Masters].
        frozen: whether the chunk was laid out with no trainable parameter, and has had no update since.
        weights: the shard that a gather reads.
        master: the shard with the true values. It may be ``weights`` itself.
        has_whole_masters: whether the parameters themselves are whole and in full precision.
        lease: the memory of the full buffer.
        flat: the full buffer as a tensor.
        present: whether the full buffer holds the weights, or will once the gather in flight is done.
        pins: the number of uses of the full buffer that are going on.
        uncounted: the number of reasons why ``max_live_parameters`` does not count the chunk.
        held_by_all: the number of ``gathered()`` blocks that are open, inside which every rank holds the chunk.
        updates: how many steps have updated the chunk.
        on_change: functions that are called once, when the chunk's values next change.
        on_drop: a function that is called when nothing refers to the chunk any more, and may keep it alive.
        block_name: the module that has all of its members, for the ranges of a profile.
        job: describes a transfer of this chunk, given its verb.
        persistent: whether it holds stage 3's small parameters. They come from all over the model.
    """

    resident: bool
    on_drop: Callable[[Chunk], None] | None = None

    def __init__(self, context: ChunkContext, index: int, members: list[Member], kind: ChunkKind) -> None:
        self.context = context
        self.index = index
        self.members = members
        self.dtype = kind.dtype
        self.master_dtype = kind.master_dtype
        self.frozen = not kind.trainable
        self.lowered = kind.lowered
        self.persistent = self.resident and context.config.stage == 3
        self.numel = sum(member.numel for member in members)
        self.length = members[0].shard_length
        self.full_length = context.transport.size * self.length
        self.name = repr(members[0].name)
        if len(members) > 1:
            self.name += f" and {len(members) - 1} more"
        self.block_name = common_module(members) or self.name
        for member in members:
            member.computes_in(self.dtype)
        self.has_whole_masters = self.resident and not (self.lowered or any(member.recast for member in members))
        self.lease: Lease | None = None
        self.flat: Tensor | None = None
        self.present = self.resident
        self.pins = 0
        self.uncounted = 0
        self.held_by_all = 0
        self.updates = 0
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
        """Return a new buffer for this rank's shard of the weights."""

    def _allocate_master(self) -> TieredBuffer:
        placement = master_placement(self.context.config, self.context.device, self.kind)
        return TieredBuffer(self.context.pool, "optimizer", self.length, self.master_dtype, placement)

    # The full buffer

    def gather(self, take: bool, in_call: bool = False) -> None:
        """Start to fill the full buffer. All ranks call this, and one that does not ``take`` only sends its shard."""
        transport = self.context.transport
        self.pins += 1  # otherwise the upload of the shard could evict the full buffer
        try:
            with _torch.profiled("ignite_zero::gather", self.block_name):
                lease = self.lease if take else None
                full = self.flat if take else None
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
        """Return a whole parameter as a view of the full buffer."""
        assert self.flat is not None
        return member.shaped(self.flat, member.offset)

    def values_of(self, member: Member) -> Tensor:
        """Return the memory of a parameter that is whole, as a tensor whose edits nothing notices."""
        parameter = member.parameter()
        if member.recast and parameter is not None:
            return _torch.raw_data.__get__(parameter)
        return self.view_of(member)

    def read_master(self, member: Member, wanted: bool) -> Tensor | None:
        """Return one member's whole master, flat and on the device, if it is ``wanted``. All ranks call this."""
        return gather_member(self.context, self.master, member, self.master_dtype, wanted, self.job("read"))

    def pin(self) -> None:
        """Begin a use of the full buffer, which is not evicted until ``unpin``."""
        self.pins += 1

    def unpin(self) -> None:
        """End a use. A full buffer that no gather has filled is given up with the last one."""
        self.pins -= 1
        if not (self.pins or self.present):
            self.release()

    def begin_hold(self) -> None:
        """Count a pin of the chunk as one that every rank has, until ``end_hold``."""
        self.held_by_all += 1

    def end_hold(self) -> None:
        """End what ``begin_hold`` began, and take away the pin."""
        self.held_by_all -= 1
        self.pins -= 1

    @contextlib.contextmanager
    def outside_cap(self) -> Iterator[None]:
        """Keep ``max_live_parameters`` from counting the chunk. Afterwards the chunk is released, unless pinned."""
        self.uncounted += 1
        try:
            yield
        finally:
            self.uncounted -= 1
            if not self.pins:
                self.release()

    def release(self) -> None:  # noqa: B027
        """Give up the full buffer, unless the chunk is resident."""

    def free(self) -> None:
        """Give up all memory, though a graph or a view may still hold this object."""
        self.release()
        self.lease = None
        self.flat = None
        self.gradients.forget()
        self.weights.free()
        self.master.free()
        for member in self.members:
            member.drop_tensors()

    # New values

    def round_weights(self, master: Tensor, tier: str) -> None:
        """Round an updated ``master``, which is open in ``tier``, into the 16-bit shard in the same tier."""
        if self.master is not self.weights:
            with self.weights.opened(tier, read=False, write=True) as weights:
                weights.copy_(master)

    def fill(self, pieces: Iterator[tuple[Member, Tensor]]) -> None:
        """Give a new chunk its values, from this rank's piece of each member."""
        tier = self.master.work_tier
        with self.master.opened(tier, read=False, write=True) as master:
            master.zero_()
            inexact = []  # the first piece that a frozen chunk's 16 bits would round. It needs a wider master.
            for member, piece in pieces:
                master[member.low : member.high].copy_(piece)
                if master.dtype != self.master_dtype and not _is_exact(piece, self.dtype):
                    inexact.append((member, piece))
                    break
                del piece  # a piece may be a view that keeps a whole parameter alive
            self.round_weights(master, tier)
        for member, piece in itertools.chain(inexact, pieces):
            self.widen()
            with self._edit_master(member, read=False) as target:
                target.copy_(piece)

    def widen(self) -> None:
        """Give the chunk a master in full precision, if it has none."""
        if self.master.dtype != self.master_dtype:
            self._renew_master()

    def note_change(self) -> None:
        """Call each function in ``on_change``, and forget it."""
        while self.on_change:
            self.on_change.pop()()

    def thaw(self) -> None:
        """Prepare for an update. A frozen chunk gets its master in the dtype and the tier of a trainable one."""
        self.note_change()
        self.updates += 1
        was_frozen = self.frozen
        self.frozen = False
        if was_frozen and self.lowered:
            self._renew_master()

    def _renew_master(self) -> None:
        old = self.master
        new = self._allocate_master()
        with old.opened(old.work_tier) as source, new.opened(new.work_tier, read=False, write=True) as target:
            target.copy_(source)
        self.master = new

    def refresh(self) -> None:
        """Bring every whole copy of the weights up to date. All ranks call this after their shards have changed."""
        self.refresh_full_buffer()
        self.refresh_recast_parameters()

    def refresh_full_buffer(self) -> None:
        if self.lease is not None and self.context.transport.size > 1:
            self.gather(take=True)
        elif self.lease is not None:  # the full buffer is the shard's copy on the device
            self.weights.open(DEVICE)
            self.weights.close(DEVICE)

    def refresh_recast_parameters(self) -> None:
        """Fill the memory that recast Parameters have inside ``gathered()``. No stand-in may have their place."""
        if self.held_by_all:
            for member in self.members:
                if member.recast and member.whole:
                    master = self.read_master(member, wanted=True)
                    assert master is not None
                    self.values_of(member).copy_(member.shaped(master))

    @contextlib.contextmanager
    def edit(self, member: Member, edit_digest: int, read: bool = True) -> Iterator[Tensor]:
        """Yield this rank's piece of a member's master, to change in place. The caller updates the full buffer.

        Args:
            edit_digest: stands for the edit, so that the ranks can check that all have made the same one.
            read: whether the piece must hold the present values. Otherwise the caller overwrites all of it.
        """
        if self.master.dtype == self.master_dtype:
            with self._edit_master(member, read) as piece:
                yield piece
        else:
            # Arithmetic on a frozen weight is done in the Parameter's dtype, so a merged adapter needs no master.
            dtype = member.original_dtype if read else self.master_dtype
            piece = self.master.read(member.low, member.high).to(dtype, copy=True)
            yield piece
            if not _is_exact(piece, self.dtype):
                self.widen()
            with self._edit_master(member, read=False) as target:
                target.copy_(piece)
        self.note_change()
        member.changes += 1
        member.edits.digest = edit_digest
        member.consolidated = None
        self._digest = None
        self.context.group.coordinator.note_edit()

    @contextlib.contextmanager
    def _edit_master(self, member: Member, read: bool) -> Iterator[Tensor]:
        """Yield a member's piece of the master, and afterwards round the piece into the 16-bit shard."""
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
        """Reset the digests once all ranks agree on them. Otherwise one rank could repeat an old edit unnoticed."""
        if self._digest != 0:
            for member in self.members:
                member.edits.digest = 0
            self._digest = 0

    def state_digest(self) -> int:
        """Return a digest of the user's edits. If it differs between ranks, their shards do not belong together."""
        if self.resident or self.held_by_all:
            self.notice_edits()
        if self._digest is None:
            digests = [member.edits.digest for member in self.members]
            self._digest = digest(digests) if any(digests) else 0
        return self._digest

    def local_shard(self, member: Member) -> LocalShard:
        """Return this rank's share of a member's master, for a state dict or a checkpoint."""
        master = self.master
        dtype = self.master_dtype

        def read() -> Tensor:
            return master.read(member.low, member.high).cpu().to(dtype)

        return member.local_shard(dtype, read, self.context.primary)


def _is_exact(values: Tensor, dtype: torch.dtype) -> bool:
    """Return whether ``dtype`` holds ``values`` without rounding."""
    return values.dtype == dtype or values.is_meta or not (values.to(dtype) != values).any().item()


class Chunks(weakref.WeakValueDictionary[int, Chunk]):
    """One model's chunks, by index. They are held weakly: see Note [Who owns what]."""

    def in_order(self) -> list[Chunk]:
        return [chunk for _, chunk in sorted(self.items())]

    def state_digest(self) -> int:
        return digest([chunk.state_digest() for chunk in self.in_order()])
