"""The transport for CPU ranks on one host."""

from __future__ import annotations

import contextlib
import struct

import torch
from torch import Tensor

from ignite_zero._transfer.contribution import Contribution
from ignite_zero._transfer.link import Absent
from ignite_zero._transfer.region import Region, can_open_more
from ignite_zero._transfer.segment import Segment
from ignite_zero._transfer.streams import Transfer
from ignite_zero._transfer.team import Team
from ignite_zero._transfer.transport import Job, Transport

SLOT_BYTES = 2 << 20  # small enough to stay in the processor's cache between the writer and the readers
_SLOT_HEADER = 64
_HEADER = struct.Struct("qQ")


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
        step = (SLOT_BYTES - _SLOT_HEADER) // shard.element_size()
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

    def reduce(self, mine: Contribution, out: Tensor, job: Job) -> Transfer:
        length = len(out)
        step = (SLOT_BYTES - _SLOT_HEADER) // out.element_size() // len(self.peers) // 16 * 16
        with self.team.waiting_for(job.label, self.timeout) as patience:
            for start in range(0, length, step):
                count, slots = min(step, length - start), self._next_slots(out.dtype)
                for row, peer in enumerate(self.peers):
                    mine.write(slots[self.index].narrow(0, row * step, count), peer * length + start)
                self._meet(job, patience)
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
            starts = [[segment.offset(index, turn) for index in range(self.size)] for turn in (0, 1)]
            self._slots[dtype] = [
                [memory[start + _SLOT_HEADER : start + SLOT_BYTES].view(dtype) for start in row] for row in starts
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
