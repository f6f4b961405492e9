"""The transport for CPU ranks on one host."""

import struct

import torch
from torch import Tensor

from ignite_zero._comm.contribution import Contribution
from ignite_zero._comm.group import RankGroup
from ignite_zero._comm.link import PeerLost
from ignite_zero._comm.streams import Transfer
from ignite_zero._comm.transport import Job, Transport
from ignite_zero._cpu.region import Region, can_open_region
from ignite_zero._cpu.segment import Segment

SLOT_BYTES = 2 << 20  # small enough to stay in the processor's cache between the writer and the readers
_HEADER = struct.Struct("qQ")  # at the start of each slot: the transfer's tag, and one number
_HEADER_BYTES = 64  # with padding to a cache line
_ROW_MULTIPLE = 16  # elements, so that each row of a reduce starts at a cache line


class SharedMemory(Transport):
    """A transport that streams each transfer, in rounds, through a few megabytes of shared memory.

    So the space that is needed does not grow with the model.

    Attributes:
        direct: whether the system lets a gather skip the shared memory and read the peers' shards where they lie.
    """

    overlaps = False

    def __init__(self, group: RankGroup, ranks: list[int], segment: Segment) -> None:
        super().__init__(group, ranks)
        self._segment = segment
        self._slots: dict[torch.dtype, list[list[Tensor]]] = {}  # for even and odd rounds, each rank's slot
        with group.waiting_for("set-up") as seconds:
            self.direct = segment.allows_direct_reads(seconds)

    def exchange(self, job: Job, value: int) -> list[int]:
        """Give a number to all ranks, and return every rank's number in order."""
        with self.group.waiting_for(job.label) as seconds:
            values = self._end_round(job, seconds, value)
        values.insert(self.index, value)
        return values

    def open_region(self, shard_bytes: int, job: Job) -> Region | None:
        """Return a new region, or ``None`` if any rank cannot open it. All ranks call this at once."""
        region = None
        if self.index == 0:
            region = self._try_to_open(None, shard_bytes)
        # Numbers travel unsigned, so the descriptor is sent plus one, and 0 stands for none.
        offer = self.exchange(job, 0 if region is None else region.file + 1)[0]
        if offer and self.index != 0:
            region = self._try_to_open(f"/proc/{self._segment.pids[0]}/fd/{offer - 1}", shard_bytes)
        all_have_it = all(self.exchange(job, region is not None))
        return region if all_have_it else None

    def _try_to_open(self, path: str | None, shard_bytes: int) -> Region | None:
        try:
            return Region(path, shard_bytes, self.index, self.size) if can_open_region() else None
        except OSError:
            return None

    def gather(self, shard: Tensor, full: Tensor | None, job: Job) -> Transfer:
        if self.direct:
            self._gather_directly(shard, full, job)
        else:
            self._gather_in_rounds(shard, full, job)
        return Transfer()

    def _gather_directly(self, shard: Tensor, full: Tensor | None, job: Job) -> None:
        with self.group.waiting_for(job.label) as seconds:
            addresses = self._end_round(job, seconds, shard.data_ptr())
            if full is not None:
                rows = full.view(self.size, -1)
                rows[self.index].copy_(shard)
                for peer, address in zip(self._segment.peers, addresses):
                    if not self._segment.read_directly(peer, address, rows[peer].data_ptr(), shard.nbytes):
                        raise PeerLost([self.ranks[peer]], certain=True)
            self._segment.barrier(seconds)  # no shard may change while it is being read

    def _gather_in_rounds(self, shard: Tensor, full: Tensor | None, job: Job) -> None:
        length = shard.numel()
        per_round = (SLOT_BYTES - _HEADER_BYTES) // shard.element_size()
        with self.group.waiting_for(job.label) as seconds:
            for start in range(0, length, per_round):
                count = min(per_round, length - start)
                slots = self._current_slots(shard.dtype)
                own_values = shard[start : start + count]
                slots[self.index][:count].copy_(own_values)
                if full is not None:
                    full.narrow(0, self.index * length + start, count).copy_(own_values)
                self._end_round(job, seconds)
                if full is not None:
                    for peer in self.peers:
                        full.narrow(0, peer * length + start, count).copy_(slots[peer][:count])

    def reduce(self, mine: Contribution, out: Tensor, job: Job) -> Transfer:
        """Sum in rounds. A rank's slot has one row for each of its ``peers``, with its values for that peer's shard."""
        length = out.numel()
        row_length = (SLOT_BYTES - _HEADER_BYTES) // out.element_size() // len(self.peers)
        row_length -= row_length % _ROW_MULTIPLE
        with self.group.waiting_for(job.label) as seconds:
            for start in range(0, length, row_length):
                count = min(row_length, length - start)
                slots = self._current_slots(out.dtype)
                for row, peer in enumerate(self.peers):
                    mine.write(slots[self.index].narrow(0, row * row_length, count), peer * length + start)
                self._end_round(job, seconds)

                received = []
                for peer in self.peers:
                    row = (self.index - peer) % self.size - 1  # this rank's place in that peer's ``peers``
                    received.append(slots[peer].narrow(0, row * row_length, count))
                total = out[start : start + count]
                mine.write(total, self.index * length + start, plus=received[0])
                for values in received[1:]:
                    total.add_(values)
        return Transfer()

    def _current_slots(self, dtype: torch.dtype) -> list[Tensor]:
        """Return every rank's slot for the round that has not ended yet, without its header."""
        if dtype not in self._slots:
            self._slots[dtype] = [self._view_slots(dtype, round_index) for round_index in (0, 1)]
        return self._slots[dtype][self._segment.round_index % 2]

    def _view_slots(self, dtype: torch.dtype, round_index: int) -> list[Tensor]:
        memory = torch.frombuffer(self._segment.memory, dtype=torch.uint8)
        starts = [self._segment.slot_offset(index, round_index) for index in range(self.size)]
        return [memory[start + _HEADER_BYTES : start + SLOT_BYTES].view(dtype) for start in starts]

    def _end_round(self, job: Job, seconds: float, value: int = 0) -> list[int]:
        """Wait for all peers, check that they are at the same transfer, and return the numbers that they gave."""
        values = []
        for header in self._segment.exchange(_HEADER.pack(job.tag, value), seconds):
            peer_tag, peer_value = _HEADER.unpack(header)
            if peer_tag != job.tag:
                self.group.connection.fail(
                    f"This rank is at {job.label} while another is at a different transfer. lockstep=True promises "
                    "that all ranks run the same layers. Leave it off for this model."
                )
                raise RuntimeError(self.group.connection.failure)
            values.append(peer_value)
        return values
