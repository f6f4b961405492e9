"""A chunk: this rank's shard of a run of parameters, and the full buffer that a gather fills.

Note [Three states]: a chunk is RELEASED without a full buffer, COMPUTE while a call has pinned the buffer or any
tensor points into it, and otherwise HOLD: cached, and free to go. The state is derived, never stored.

Note [A stage is a policy]: a *resident* chunk keeps its full buffer for life, with the shard as a slice of it. Those of
stages 1 and 2 are resident, and so are stage 3's persistent parameters.
"""

from __future__ import annotations

import contextlib
import copy
import enum
import weakref
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from ignite_zero import _torch
from ignite_zero._chunks.gradients import Gradients
from ignite_zero._chunks.member import Member, checksum
from ignite_zero._chunks.parts import Part
from ignite_zero._memory import mapped
from ignite_zero._memory.account import Buffer
from ignite_zero._memory.mapped import MappedStore
from ignite_zero._memory.store import Store
from ignite_zero._memory.tiers import DEVICE, HOST
from ignite_zero._transfer.ballot import digest
from ignite_zero._transfer.shared_memory import SharedMemory
from ignite_zero._transfer.streams import Transfer

if TYPE_CHECKING:
    from ignite_zero._chunks.owner import Owner

gathered_chunks: weakref.WeakValueDictionary[int, Chunk] = weakref.WeakValueDictionary()
"""By the storage of their full buffers, so that a tensor can be recognised as weights."""


class State(enum.Enum):
    RELEASED = enum.auto()
    HOLD = enum.auto()
    COMPUTE = enum.auto()


class Chunk:
    def __init__(
        self,
        owner: Owner,
        index: int,
        members: list[Member],
        dtype: torch.dtype,
        master_dtype: torch.dtype,
        resident: bool,
    ) -> None:
        self.owner, self.index, self.members, self.dtype, self.resident = owner, index, members, dtype, resident
        self.numel = sum(member.numel for member in members)
        self.length = members[0].shard_length
        self.name = repr(members[0].name) + (f" and {len(members) - 1} more" if len(members) > 1 else "")
        self.pins = 0
        self.exempt = 0  # reasons why max_live_parameters does not count it
        self.open_to_all = 0  # inside gathered(), where every rank is known to hold it
        self.lent = False  # whether any tensor has been made from the full buffer
        self.graphed = False  # whether a graph made by create_graph=True may hold it
        self.buffer: Buffer | None = None
        self.flat: Tensor | None = None
        self._filled = resident
        self._stamp: int | None = None

        account, config, transport = owner.account, owner.config, owner.transport
        if resident:
            self.buffer = account.lease(DEVICE, "weights", self.full_bytes, lasting=True)
            self.flat = self.buffer.view(dtype, transport.size * self.length)
            within = (self.buffer, transport.index * self.length)
            self.weights = Store(account, "weights", self.length, dtype, None, within=within)
        elif isinstance(transport.within, SharedMemory) and mapped.pays(config, self.full_bytes):
            self.weights = MappedStore(account, self.length, dtype, transport.within)
        else:
            self.weights = Store(account, "weights", self.length, dtype, config.offload_params, chunk=index)
        self.master = self.weights
        if master_dtype != dtype:
            self.master = Store(account, "optimizer", self.length, master_dtype, master_placement(config, resident))
        self.gradients = Gradients(owner, index, members, master_dtype, self.name, resident)
        owner.add(self)

    @property
    def full_bytes(self) -> int:
        return self.owner.transport.size * self.length * self.dtype.itemsize

    @property
    def persistent(self) -> bool:
        """Such a chunk has parameters from all over the model, so its gradients are the last to be complete."""
        return self.resident and self.owner.config.stage == 3

    @property
    def state(self) -> State:
        if self.buffer is None:
            return State.RELEASED
        return State.COMPUTE if self.resident or self.pins or self.escaped else State.HOLD

    @property
    def escaped(self) -> bool:
        """Whether a tensor other than ``flat`` points into the full buffer."""
        return self.lent and self.buffer is not None and self.buffer.block.outside_users() > 1

    @property
    def present(self) -> bool:
        """Whether the full buffer holds the weights, or will once the gather in flight is done."""
        return self._filled

    # The full buffer

    def reserve(self, horizon: float | None = None) -> bool:
        """Get a buffer to gather into. With a ``horizon`` it is only worth having if that costs nothing sooner."""
        account = self.owner.account
        if self.owner.transport.size == 1:  # the shard is the whole, so no second copy is made
            self.flat = self.weights.open(DEVICE)
            self.buffer, self._filled = self.weights.buffers[self.weights.near(DEVICE)], True
        else:
            if self.exempt and horizon is None:  # gathered() may be written to, and is too much to keep in the cache
                self.buffer = account.lease(DEVICE, "gathered", self.full_bytes, lasting=True)
            elif isinstance(self.weights, MappedStore) and (buffer := self.weights.reserve_mapping()):
                self.buffer = buffer
            elif horizon is None:
                self.buffer = account.lease(DEVICE, "gathered", self.full_bytes)
            elif not (buffer := account.try_lease(DEVICE, "gathered", self.full_bytes, horizon)):
                return False
            else:
                self.buffer = buffer
            self.flat = self.buffer.view(self.dtype, self.owner.transport.size * self.length)
        self.flat = self.flat.data  # a view would hold its bases, and they would count as users
        gathered_chunks[_torch.storage_id(self.flat)] = self
        return True

    def gather(self, take: bool, in_call: bool = False) -> None:
        """Called on all ranks at once. A rank that does not ``take`` the result only sends its shard."""
        owner, weights, job = self.owner, self.weights, self.owner.job("gather", self)
        with _torch.profiled("ignite_zero::gather"):
            if isinstance(weights, MappedStore) and weights.map(self.buffer if take else None, job, in_call):
                transfer = Transfer()
            else:
                transfer = owner.transport.gather(weights.open(DEVICE), self.flat if take else None, job)
                weights.close(DEVICE, reader=transfer)
        owner.account.moved["gathered"] += (owner.transport.size - 1) * weights.nbytes
        if take:
            assert self.buffer is not None
            self.buffer.block.filling.append(transfer)
            self._filled = True
        else:
            transfer.wait()

    def release(self) -> None:
        if self.buffer is None or self.resident:
            return
        assert self.flat is not None
        if self.owner.transport.size > 1:
            with contextlib.suppress(RuntimeError):  # a failed transfer has ended the team, which will say so
                self.buffer.wait(to_write=False)
        gathered_chunks.pop(_torch.storage_id(self.flat), None)
        self.buffer = self.flat = None
        self._filled = self.lent = self.graphed = False
        self.owner.gatherer.held.pop(self.index, None)
        if self.owner.transport.size == 1:
            self.weights.close(DEVICE)

    def wait(self) -> None:
        """For the gather or upload that fills the full buffer."""
        if self.buffer is not None:
            self.buffer.wait(to_write=False)

    def free(self) -> None:
        """Give up all memory, though a graph or a view may still hold this object."""
        self.release()
        self.buffer = self.flat = self.gradients.store = None
        self.gradients.forget()
        for store in (self.weights, self.master):
            store.free()
        for member in self.members:
            member.watch = member.consolidated = None

    def next_use(self) -> float:
        return self.owner.account.trace.next_use(self.index)

    def can_leave(self, tier: str) -> bool:
        return self.state is State.HOLD and self.buffer is not None and self.buffer.block.tier == tier

    def leave(self, tier: str) -> None:
        self.release()

    # New values

    def publish(self, master: Tensor, site: str) -> None:
        """After an update of ``master``, which is open at ``site``: round it for compute where it is."""
        if self.master is not self.weights:
            with self.weights.visit(site, read=False, write=True) as weights:
                weights.copy_(master)

    def refresh(self) -> None:
        """After the shard has changed on all ranks: fill the full buffer anew, if it is kept."""
        if self.owner.transport.size > 1:
            self.gather(take=True)
        elif self.flat is not None and not self.resident:
            self.weights.open(DEVICE)
            self.weights.close(DEVICE)

    @contextlib.contextmanager
    def edit(self, member: Member, mark: int, read: bool = True) -> Iterator[Tensor]:
        """This rank's piece of the master, to change in place. The full buffer is the caller's concern."""
        with self.master.edit(member.low, member.high, read) as piece:
            yield piece
            if self.master is not self.weights:
                with self.weights.edit(member.low, member.high, read=False) as weights:
                    weights.copy_(piece.to(self.dtype))
        member.mark, member.consolidated, self._stamp = mark, None, None

    def commit(self, member: Member, whole: Tensor) -> None:
        """Keep an edit that was made to a whole parameter in the full buffer."""
        with self.edit(member, checksum(whole), read=self.master is not self.weights) as piece:
            values = member.piece_of(whole).to(piece.device)
            if self.master is self.weights:
                piece.copy_(values)
            else:  # untouched elements keep the master's precision
                piece.copy_(torch.where(values == piece.to(self.dtype), piece, values.to(piece.dtype)))

    def edited(self, member: Member, tensor: Tensor) -> bool:
        """Whether ``tensor``, the member's whole weights, has been written to since this was last asked."""
        version = _torch.version(tensor) + (0 if member.watch is None else _torch.version(member.watch))
        changed, member.seen = version != member.seen, version
        return changed

    def notice_edits(self) -> None:
        """Carry the user's edits of resident parameters into the master, and into the stamp."""
        for member in self.members if self.resident and self.flat is not None else ():
            parameter = member.parameter()
            if parameter is not None and self.edited(member, parameter):
                with _torch.plumbing():
                    whole = self.window(member)
                    if not (whole.is_meta or whole.data_ptr() == parameter.data_ptr()):  # moved by ``set_``
                        _torch.raw_data.__set__(parameter, whole.copy_(parameter))
                        member.watch, member.seen = None, _torch.version(parameter)
                    self.commit(member, whole)

    def forget_edits(self) -> None:
        """Once all ranks are known to agree. Otherwise one rank could repeat an old edit unnoticed."""
        if self._stamp != 0:
            for member in self.members:
                member.mark = 0
            self._stamp = 0

    def stamp(self) -> int:
        self.notice_edits()
        if self._stamp is None:
            marks = [member.mark for member in self.members]
            self._stamp = digest(marks) if any(marks) else 0
        return self._stamp

    # Reading

    def window(self, member: Member) -> Tensor:
        """A whole parameter in the full buffer."""
        assert self.flat is not None
        if not (self.resident and self.flat.device.type in ("cpu", "cuda")):
            self.lent = True
            return member.shaped(self.flat, member.offset)
        # A storage of its own over the same bytes, so that saving one parameter does not write the whole chunk.
        start = member.offset * self.dtype.itemsize
        storage = self.flat.untyped_storage()[start : start + member.numel * self.dtype.itemsize]
        return self.flat.new_empty(0).set_(storage, 0, member.shape, member.strides)

    def part(self, member: Member) -> Part:
        return member.part(self.master.dtype, lambda: self.master.read(member.low, member.high), self.owner.primary)

    def __deepcopy__(self, memo: dict[int, Any]) -> Chunk:
        """The copy is sharded whatever the stage, so that arithmetic on it, such as an average, reaches the masters."""
        self.notice_edits()
        members = [copy.copy(member) for member in self.members]
        for member in members:
            member.parameter = member.optimizer = lambda: None
            member.watch = member.consolidated = member.last_saved = None
            member.handed_out = []
        with _torch.plumbing():
            twin = Chunk(copy.deepcopy(self.owner, memo), self.index, members, self.dtype, self.master.dtype, False)
            twin.exempt = int(self.resident)
            site = DEVICE if self.master.home == DEVICE else HOST
            with self.master.visit(site) as ours, twin.master.visit(site, read=False, write=True) as theirs:
                twin.publish(theirs.copy_(ours), site)
        return twin


def master_placement(config: Any, resident: bool) -> str | None:
    """Persistent parameters take no host memory. Other masters go with the optimizer, or else with the weights."""
    return None if resident and config.stage == 3 else config.offload_optimizer or config.offload_params
