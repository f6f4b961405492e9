"""The ways to carry out a gather and a reduce. All ranks call them in the same order, which the meeting ensures."""

from __future__ import annotations

import abc
import contextlib
import struct
from collections.abc import Callable
from datetime import timedelta
from typing import Any, NamedTuple, Protocol

import torch
import torch.distributed as dist
from torch import Tensor

from ignite_zero import _torch
from ignite_zero._transfer.link import Absent, Message
from ignite_zero._transfer.region import Region, can_open_more
from ignite_zero._transfer.segment import Segment
from ignite_zero._transfer.streams import Transfer
from ignite_zero._transfer.team import Team

_SLOT_BYTES = 2 << 20  # small enough to stay in the processor's cache between the writer and the readers
_SLOT_HEADER = 64
_HEADER = struct.Struct("qQ")


class Fill(Protocol):
    def __call__(self, target: Tensor, start: int, plus: Tensor | None = None) -> object:
        """Write this rank's contribution to the elements from ``start`` on, and ``plus``, into ``target``."""


def fill_from(source: Tensor | None) -> Fill:
    """A contribution that is one flat tensor, or nothing."""

    def fill(target: Tensor, start: int, plus: Tensor | None = None) -> None:
        target.zero_() if source is None else target.copy_(source[start : start + len(target)])
        if plus is not None:
            target.add_(plus)

    return fill


class Lease(Protocol):
    """Memory that stays reserved for as long as this object lives."""

    def view(self, dtype: torch.dtype, numel: int) -> Tensor: ...


class Job(NamedTuple):
    label: str
    tag: int  # tells one transfer from another, should ranks break the promise of lockstep
    scratch: Callable[[int], Lease]


class Transport(abc.ABC):
    """Moves flat tensors that are cut into equal shards, one for each of ``members``."""

    overlaps = True  # whether a transfer goes on while this rank computes

    def __init__(self, team: Team, members: list[int], timeout: float | None) -> None:
        self.team, self.members, self.timeout = team, members, timeout
        self.index, self.size = members.index(team.rank), len(members)
        self.peers = [(self.index + step) % self.size for step in range(1, self.size)]

    @property
    def on_host(self) -> SharedMemory | None:
        """What carries the gathers, if that is shared memory."""
        return None

    @abc.abstractmethod
    def gather(self, shard: Tensor, full: Tensor | None, job: Job) -> Transfer:
        """Fill ``full``, of which ``shard`` may be a slice. A rank that only serves passes ``None``."""

    @abc.abstractmethod
    def reduce(self, fill: Fill, out: Tensor, job: Job) -> Transfer:
        """Set ``out`` to this rank's shard of the sum of all contributions."""


class Alone(Transport):
    overlaps = False

    def gather(self, shard: Tensor, full: Tensor | None, job: Job) -> Transfer:
        if full is not None:
            full.copy_(shard)
        return Transfer()

    def reduce(self, fill: Fill, out: Tensor, job: Job) -> Transfer:
        fill(out, 0)
        return Transfer()


class Collectives(Transport):
    """The backend's own all-gather and reduce-scatter. NCCL runs them on a side stream of the library's group."""

    def __init__(self, team: Team, members: list[int], timeout: float | None, group: dist.ProcessGroup) -> None:
        super().__init__(team, members, timeout)
        self._group = group

    def gather(self, shard: Tensor, full: Tensor | None, job: Job) -> Transfer:
        lease = None
        if full is None:
            lease = job.scratch(self.size * shard.nbytes)
            full = lease.view(shard.dtype, self.size * len(shard))
        # As bytes, since backends do not carry every dtype.
        work = _torch.all_gather(full.view(torch.uint8), shard.view(torch.uint8), self._group, async_op=True)
        return self._transfer(work, job, lease)

    def reduce(self, fill: Fill, out: Tensor, job: Job) -> Transfer:
        lease = job.scratch(self.size * out.nbytes)
        full = lease.view(out.dtype, self.size * len(out))
        fill(full, 0)
        if out.is_complex():
            out, full = out.view(out.real.dtype), full.view(out.real.dtype)
        return self._transfer(_torch.reduce_scatter(out, full, group=self._group, async_op=True), job, lease)

    def _transfer(self, work: Any, job: Job, lease: Lease | None) -> Transfer:
        def finish(lease: Lease | None = lease) -> None:
            with self.team.waiting_for(job.label, self.timeout):
                try:
                    if work is not None:
                        work.wait()
                except RuntimeError as error:
                    raise Absent(self.members[peer] for peer in self.peers) from error

        return Transfer(finish)


class Sockets(Transport):
    """A message to each peer. gloo's own collectives take three times as long, and make temporary copies."""

    def gather(self, shard: Tensor, full: Tensor | None, job: Job) -> Transfer:
        lease = None
        if full is None:
            lease = job.scratch(self.size * shard.nbytes)
            full = lease.view(shard.dtype, self.size * len(shard))
        rows = full.view(self.size, -1)
        messages = self._post([rows[peer] for peer in self.peers], lambda peer: shard, job)
        rows[self.index].copy_(shard)
        return Transfer(lambda lease=lease: self._finish(messages, job))  # type: ignore[misc]

    def reduce(self, fill: Fill, out: Tensor, job: Job) -> Transfer:
        count = len(self.peers)
        lease = job.scratch(2 * count * out.nbytes)
        inbox, outbox = lease.view(out.dtype, 2 * count * len(out)).view(2, count, -1)

        def contribution(peer: int) -> Tensor:
            row = outbox[self.peers.index(peer)]
            fill(row, peer * len(out))
            return row

        messages = self._post(list(inbox), contribution, job)
        fill(out, self.index * len(out))

        def finish(lease: Lease = lease) -> None:
            self._finish(messages, job)
            for row in inbox:
                out.add_(row)

        return Transfer(finish)

    def _post(self, inbox: list[Tensor], outgoing: Callable[[int], Tensor], job: Job) -> list[Message]:
        link = self.team.data_link
        with self.team.waiting_for(job.label, self.timeout):
            messages = [link.receive(row, self.members[peer], job.tag) for peer, row in zip(self.peers, inbox)]
            return messages + [link.send(outgoing(peer), self.members[peer], job.tag) for peer in self.peers]

    def _finish(self, messages: list[Message], job: Job) -> None:
        with self.team.waiting_for(job.label, self.timeout) as patience:
            self.team.data_link.finish(messages, patience)


class SharedMemory(Transport):
    """Streams each transfer through a few megabytes that the ranks of one host share, so the space that is needed does
    not grow with the model. Where the system allows it, a gather skips that copy and reads the peers' shards."""

    overlaps = False

    def __init__(self, team: Team, members: list[int], timeout: float | None, segment: Segment) -> None:
        super().__init__(team, members, timeout)
        self._segment = segment
        self._slots: dict[torch.dtype, list[list[Tensor]]] = {}
        with team.waiting_for("set-up", timeout) as patience:
            self.direct = segment.allows_direct_reads(patience)

    @property
    def on_host(self) -> SharedMemory:
        return self

    def poll(self, job: Job, word: int) -> list[int]:
        """Every member's word, in their order."""
        with self.team.waiting_for(job.label, self.timeout) as patience:
            words = self._meet(job, patience, word)
        return [*words[: self.index], word, *words[self.index :]]

    def open_region(self, shard_bytes: int, job: Job) -> Region | None:
        """All members get a region, or none does."""

        def attempt(path: str | None) -> Region | None:
            with contextlib.suppress(OSError):
                return Region(path, shard_bytes, self.index, self.size) if can_open_more() else None
            return None

        region = attempt(None) if self.index == 0 else None
        offer = self.poll(job, region.file + 1 if region else 0)[0]
        if offer and self.index:
            region = attempt(f"/proc/{self._segment.pids[0]}/fd/{offer - 1}")
        return region if all(self.poll(job, region is not None)) else None

    def gather(self, shard: Tensor, full: Tensor | None, job: Job) -> Transfer:
        return self._gather_directly(shard, full, job) if self.direct else self._gather_in_turns(shard, full, job)

    def _gather_directly(self, shard: Tensor, full: Tensor | None, job: Job) -> Transfer:
        with self.team.waiting_for(job.label, self.timeout) as patience:
            addresses = self._meet(job, patience, shard.data_ptr())
            if full is not None:
                rows = full.view(self.size, -1)
                rows[self.index].copy_(shard)
                for peer, address in zip(self._segment.peers, addresses):
                    if not self._segment.read_directly(peer, address, rows[peer].data_ptr(), shard.nbytes):
                        raise Absent([self.members[peer]], certain=True)
            self._segment.barrier(patience)  # no shard may change while it is being read
        return Transfer()

    def _gather_in_turns(self, shard: Tensor, full: Tensor | None, job: Job) -> Transfer:
        length = len(shard)
        step = (_SLOT_BYTES - _SLOT_HEADER) // shard.element_size()
        with self.team.waiting_for(job.label, self.timeout) as patience:
            for start in range(0, length, step):
                count, slots = min(step, length - start), self._next_slots(shard.dtype)
                piece = shard[start : start + count]
                slots[self.index][:count].copy_(piece)
                if full is not None:
                    full.narrow(0, self.index * length + start, count).copy_(piece)
                self._meet(job, patience)
                for peer in self.peers if full is not None else ():
                    full.narrow(0, peer * length + start, count).copy_(slots[peer][:count])  # type: ignore[union-attr]
        return Transfer()

    def reduce(self, fill: Fill, out: Tensor, job: Job) -> Transfer:
        length = len(out)
        step = (_SLOT_BYTES - _SLOT_HEADER) // out.element_size() // len(self.peers) // 16 * 16
        with self.team.waiting_for(job.label, self.timeout) as patience:
            for start in range(0, length, step):
                count, slots = min(step, length - start), self._next_slots(out.dtype)
                for row, peer in enumerate(self.peers):
                    fill(slots[self.index].narrow(0, row * step, count), peer * length + start)
                self._meet(job, patience)
                first, *rest = (
                    slots[peer].narrow(0, ((self.index - peer) % self.size - 1) * step, count) for peer in self.peers
                )
                piece = out[start : start + count]
                fill(piece, self.index * length + start, plus=first)
                for other in rest:
                    piece.add_(other)
        return Transfer()

    def _next_slots(self, dtype: torch.dtype) -> list[Tensor]:
        segment = self._segment
        if dtype not in self._slots:
            memory = torch.frombuffer(segment.memory, dtype=torch.uint8)
            starts = [[segment.offset(index, turn) for index in range(self.size)] for turn in (0, 1)]
            self._slots[dtype] = [
                [memory[start + _SLOT_HEADER : start + _SLOT_BYTES].view(dtype) for start in row] for row in starts
            ]
        return self._slots[dtype][segment.turn % 2]

    def _meet(self, job: Job, patience: float, word: int = 0) -> list[int]:
        """A barrier that returns the peers' words."""
        others = [_HEADER.unpack(each) for each in self._segment.exchange(_HEADER.pack(job.tag, word), patience)]
        if any(tag != job.tag for tag, _ in others):
            self.team.fail(
                f"This rank is at {job.label} while another is at a different transfer. lockstep=True promises that "
                "all ranks run the same layers. Leave it off for this model."
            )
            raise RuntimeError(self.team.failure)
        return [theirs for _, theirs in others]


class Replicated(Transport):
    """Shards within a group. Gradients are then summed across the groups, which hold the same shards."""

    def __init__(self, within: Transport, across: Transport) -> None:
        super().__init__(within.team, within.members, within.timeout)
        self._within, self._across, self.overlaps = within, across, within.overlaps

    @property
    def on_host(self) -> SharedMemory | None:
        return self._within.on_host

    def gather(self, shard: Tensor, full: Tensor | None, job: Job) -> Transfer:
        return self._within.gather(shard, full, job)

    def reduce(self, fill: Fill, out: Tensor, job: Job) -> Transfer:
        # Every leg is launched here. Left to a later wait, ranks might launch them in different orders.
        self._within.reduce(fill, out, job).wait()
        own = out.view(self._across.size, -1)[self._across.index]
        self._across.reduce(fill_from(out), own, job).wait()
        return self._across.gather(own, out, job)


def connect(team: Team, device: torch.device, shard_size: int, shared_memory: bool, timeout: float | None) -> Transport:
    """Called on every rank: the fastest transport that works here."""
    ranks = list(range(team.size))
    groups = [ranks[start : start + shard_size] for start in range(0, team.size, shard_size)]
    within = _connect(team, groups, device, shared_memory, timeout)
    if shard_size == team.size:
        return within
    replicas = [ranks[start::shard_size] for start in range(shard_size)]
    return Replicated(within, _connect(team, replicas, device, shared_memory, timeout))


def needs_collectives(device: torch.device) -> bool:
    return device.type not in ("cpu", "meta")


def _connect(
    team: Team, partition: list[list[int]], device: torch.device, shared_memory: bool, timeout: float | None
) -> Transport:
    members = next(members for members in partition if team.rank in members)
    if len(members) == 1:
        return Alone(team, members, timeout)
    if needs_collectives(device) or team.backend == "fake":
        return Collectives(team, members, timeout, _own_group(team, partition, members, timeout))
    segment = team.open_segment(members, _SLOT_BYTES, timeout) if shared_memory else None
    return SharedMemory(team, members, timeout, segment) if segment else Sockets(team, members, timeout)


def _own_group(team: Team, partition: list[list[int]], members: list[int], timeout: float | None) -> dist.ProcessGroup:
    """A communicator apart from the user's, so that their collectives and ours cannot be paired by mistake."""
    if tuple(members) not in team.groups:
        world = team.size == dist.get_world_size()
        for each in partition if world else [members]:
            ranks = [team.ranks[rank] for rank in each]
            team.groups[tuple(each)] = dist.new_group(
                ranks, timedelta(seconds=timeout or team.timeout), team.backend, use_local_synchronization=not world
            )
    return team.groups[tuple(members)]
