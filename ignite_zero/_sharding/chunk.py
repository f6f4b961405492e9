"""A chunk: this rank's shard of a run of parameters, and the full buffer that a gather fills.

Note [A stage is a policy]: a *resident* chunk keeps its full buffer for life, with the shard as a slice of it. Those of
stages 1 and 2 are resident, and so are stage 3's persistent parameters. A *sharded* chunk has a full buffer only while
it is in use or cached.

Note [Masters]: a *lowered* chunk computes in 16 bits and has true values in fp32. Usually it keeps a shard in each. It
keeps only the master where a gather can round that as cheaply as copy it, and only the 16-bit shard while it is frozen
and that holds its values exactly.
"""

from __future__ import annotations

import abc
import contextlib
import functools
import itertools
import warnings
import weakref
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from ignite_zero import _torch
from ignite_zero._comm.request import digest
from ignite_zero._memory.pool import Lease
from ignite_zero._memory.tiered import TieredBuffer
from ignite_zero._memory.tiers import DEVICE
from ignite_zero._memory.weights import RoundedShard, WeightShard
from ignite_zero._sharding.context import ChunkContext
from ignite_zero._sharding.edits import checksum
from ignite_zero._sharding.gradients import Gradients
from ignite_zero._sharding.layout import ChunkKind, master_placement, rounds_on_gather
from ignite_zero._sharding.member import Member
from ignite_zero._sharding.shards import LocalShard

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
        on_change: called once, when its values first change.
        job: describes a transfer of this chunk, given its verb.
        persistent: whether it holds stage 3's small parameters. Those are from all over the model.
    """

    resident: bool

    def __init__(self, context: ChunkContext, index: int, members: list[Member], kind: ChunkKind) -> None:
        self.context, self.index, self.members = context, index, members
        self.dtype, self.master_dtype, self.frozen = kind.dtype, kind.master_dtype, not kind.trainable
        self.numel, self.length = sum(member.numel for member in members), members[0].shard_length
        self.full_length = context.transport.size * self.length
        self.name = repr(members[0].name) + (f" and {len(members) - 1} more" if len(members) > 1 else "")
        self.lowered, self.persistent = kind.lowered, self.resident and context.config.stage == 3
        self.has_whole_masters = self.resident and not self.lowered
        self.lease: Lease | None = None
        self.flat: Tensor | None = None
        self.present = self.resident
        self.pins = self.uncounted = self.held_by_all = 0
        self._digest: int | None = None
        self.on_change: list[Callable[[], None]] = []
        self.weights = self._allocate_weights()
        self.master: TieredBuffer = self.weights
        if self.weights.dtype != self.master_dtype and not self.frozen:
            self.master = self._allocate_master()
        self.job = functools.partial(context.job, index, self.name)
        self.gradients = Gradients(context, members, kind, self.job("reduce"))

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
        transport, job = self.context.transport, self.job("gather")
        self.pins += 1  # or the upload of its shard could evict it
        try:
            with _torch.profiled("ignite_zero::gather"):
                lease, full = (self.lease, self.flat) if take else (None, None)
                transfer = self.weights.gather(transport, lease, full, job, in_call)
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
            member.edits.data = member.consolidated = None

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
        frozen, self.frozen = self.frozen, False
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

    @contextlib.contextmanager
    def edit(self, member: Member, edit_digest: int, read: bool = True) -> Iterator[Tensor]:
        """This rank's piece of the master, to change in place. The full buffer is the caller's concern."""
        if self.master.dtype == self.master_dtype:
            with self._edit_master(member, read) as piece:
                yield piece
        else:
            yield (piece := self.master.read(member.low, member.high).to(self.master_dtype))
            if not _is_exact(piece, self.dtype):
                self.widen()
            with self._edit_master(member, read=False) as target:
                target.copy_(piece)
        self.note_change()
        member.edits.digest, member.consolidated, self._digest = edit_digest, None, None
        self.context.group.coordinator.note_edit()

    @contextlib.contextmanager
    def _edit_master(self, member: Member, read: bool) -> Iterator[Tensor]:
        with self.master.edit(member.low, member.high, read) as piece:
            yield piece
            if self.master is not self.weights:
                with self.weights.edit(member.low, member.high, read=False) as weights:
                    weights.copy_(piece.to(self.dtype))

    def keep_edit(self, member: Member, whole: Tensor, by_hand: bool = True) -> None:
        """Carry into the master an edit that was made to a whole parameter in the full buffer."""
        if by_hand:
            self.note_rounding(member)
        with self.edit(member, checksum(whole), read=self.lowered) as piece:
            values = member.piece_of(whole).to(piece.device)
            if self.lowered:  # untouched elements keep the master's precision
                values = torch.where(values == piece.to(self.dtype), piece, values.to(piece.dtype))
            piece.copy_(values)

    def note_rounding(self, member: Member) -> None:
        """Warn if 16-bit values replace those of a master in step after step. Small updates would never add up."""
        edits, step = member.edits, self.context.steps
        if self.master.dtype != self.dtype and 0 < edits.rounded_in < step:
            warnings.warn(
                f"Under precision={self.context.config.precision!r} a weight that is read or edited between steps has "
                "16 bits, and writing it back drops the finer updates that its master holds. To save and restore "
                "weights exactly, use state_dict() and load_state_dict(). Keep an average in a deepcopy, with lerp_ or "
                "mul_ and add_. Otherwise set precision=None.",
                stacklevel=1,
            )
        edits.rounded_in = step

    def notice_edits(self) -> None:
        """Keep the edits that the user has made to whole parameters in the full buffer, outside a call."""
        for member in self.members if self.flat is not None and (self.resident or self.held_by_all) else ():
            parameter = member.parameter()
            if parameter is not None and member.whole and member.edits.edited(parameter):
                with _torch.internal_ops():
                    whole = self.view_of(member)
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
        if self.flat.device.type not in ("cpu", "cuda"):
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
            return RoundedShard(pool, self.length, self.master_dtype, self.dtype)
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
        self.viewed = True
        return super().view_of(member)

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
