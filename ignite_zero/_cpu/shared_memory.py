"""The transport for CPU ranks on one host."""

import contextlib
import struct

import torch
from torch import Tensor

from ignite_zero._comm.contribution import Contribution
from ignite_zero._comm.group import RankGroup
from ignite_zero._comm.link import PeerLost
from ignite_zero._comm.streams import Transfer
from ignite_zero._comm.transport import Job, Transport
from ignite_zero._cpu.region import Region, can_open_more
from ignite_zero._cpu.segment import Segment

SLOT_BYTES = 2 << 20  # small enough to stay in the processor's cache between the writer and the readers
_SLOT_HEADER = 64
_HEADER = struct.Struct("qQ")


class SharedMemory(Transport):
    """Streams each transfer through a few megabytes that the ranks of one host share, so the space that is needed does
    not grow with the model. Where the system allows it, a gather skips that copy and reads the peers' shards."""

    overlaps = False

    def __init__(self, group: RankGroup, ranks: list[int], segment: Segment) -> None:
        super().__init__(group, ranks)
        self._segment = segment
        self._slots: dict[torch.dtype, list[list[Tensor]]] = {}
        with group.waiting_for("set-up") as seconds:
            self.direct = segment.allows_direct_reads(seconds)

    def exchange(self, job: Job, value: int) -> list[int]:
        """Give a number to all ranks, and return theirs in order."""
        with self.group.waiting_for(job.label) as seconds:
            values = self._exchange(job, seconds, value)
        return [*values[: self.index], value, *values[self.index :]]

    def open_region(self, shard_bytes: int, job: Job) -> Region | None:
        """All ranks get a region, or none does."""

        def attempt(path: str | None) -> Region | None:
            with contextlib.suppress(OSError):
                return Region(path, shard_bytes, self.index, self.size) if can_open_more() else None
            return None

        region = attempt(None) if self.index == 0 else None
        offer = self.exchange(job, region.file + 1 if region else 0)[0]
        if offer and self.index:
            region = attempt(f"/proc/{self._segment.pids[0]}/fd/{offer - 1}")
        return region if all(self.exchange(job, region is not None)) else None

    def gather(self, shard: Tensor, full: Tensor | None, job: Job) -> Transfer:
        return self._gather_directly(shard, full, job) if self.direct else self._gather_in_rounds(shard, full, job)

    def _gather_directly(self, shard: Tensor, full: Tensor | None, job: Job) -> Transfer:
        with self.group.waiting_for(job.label) as seconds:
            addresses = self._exchange(job, seconds, shard.data_ptr())
            if full is not None:
                rows = full.view(self.size, -1)
                rows[self.index].copy_(shard)
                for peer, address in zip(self._segment.peers, addresses):
                    if not self._segment.read_directly(peer, address, rows[peer].data_ptr(), shard.nbytes):
                        raise PeerLost([self.ranks[peer]], certain=True)
            self._segment.barrier(seconds)  # no shard may change while it is being read
        return Transfer()

    def _gather_in_rounds(self, shard: Tensor, full: Tensor | None, job: Job) -> Transfer:
        length = len(shard)
        step = (SLOT_BYTES - _SLOT_HEADER) // shard.element_size()
        with self.group.waiting_for(job.label) as seconds:
            for start in range(0, length, step):
                count, slots = min(step, length - start), self._next_slots(shard.dtype)
                piece = shard[start : start + count]
                slots[self.index][:count].copy_(piece)
                if full is not None:
                    full.narrow(0, self.index * length + start, count).copy_(piece)
                self._exchange(job, seconds)
                for peer in self.peers if full is not None else ():
                    full.narrow(0, peer * length + start, count).copy_(slots[peer][:count])  # type: ignore[union-attr]
        return Transfer()

    def reduce(self, mine: Contribution, out: Tensor, job: Job) -> Transfer:
        length = len(out)
        step = (SLOT_BYTES - _SLOT_HEADER) // out.element_size() // len(self.peers) // 16 * 16
        with self.group.waiting_for(job.label) as seconds:
            for start in range(0, length, step):
                count, slots = min(step, length - start), self._next_slots(out.dtype)
                for row, peer in enumerate(self.peers):
                    mine.write(slots[self.index].narrow(0, row * step, count), peer * length + start)
                self._exchange(job, seconds)
                first, *rest = (
                    slots[peer].narrow(0, ((self.index - peer) % self.size - 1) * step, count) for peer in self.peers
                )
                piece = out[start : start + count]
                mine.write(piece, self.index * length + start, plus=first)
                for other in rest:
                    piece.add_(other)
        return Transfer()

    def _next_slots(self, dtype: torch.dtype) -> list[Tensor]:
        segment = self._segment
        if dtype not in self._slots:
            memory = torch.frombuffer(segment.memory, dtype=torch.uint8)
            starts = [[segment.offset(index, round_index) for index in range(self.size)] for round_index in (0, 1)]
            self._slots[dtype] = [
                [memory[start + _SLOT_HEADER : start + SLOT_BYTES].view(dtype) for start in row] for row in starts
            ]
        return self._slots[dtype][segment.round_index % 2]

    def _exchange(self, job: Job, seconds: float, value: int = 0) -> list[int]:
        """A barrier that returns the peers' values."""
        others = [_HEADER.unpack(each) for each in self._segment.exchange(_HEADER.pack(job.tag, value), seconds)]
        if any(tag != job.tag for tag, _ in others):
            self.group.connection.fail(
                f"This rank is at {job.label} while another is at a different transfer. lockstep=True promises that "
                "all ranks run the same layers. Leave it off for this model."
            )
            raise RuntimeError(self.group.connection.failure)
        return [theirs for _, theirs in others]
