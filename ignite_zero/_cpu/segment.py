"""Memory that the ranks of one host share, with a barrier for using it in rounds.

Note [No name, no leak]: the segment is an unnamed file. Peers open it through the first rank's entry in /proc, and the
kernel takes it back when the last mapping goes, however the processes end.

Note [Two slots]: each rank has two slots and writes to them in turn. A rank can pass a barrier only when every peer has
finished reading the slot before, so one barrier for each round is enough.
"""

from __future__ import annotations

import contextlib
import ctypes
import mmap
import os
import struct
import sys
import time
from pathlib import Path

from ignite_zero._comm.group import RankGroup
from ignite_zero._comm.host import host_identity
from ignite_zero._comm.link import PeerLost
from ignite_zero._cpu.region import libc
from ignite_zero._sizes import round_up

FOLDER = "/dev/shm"
_MOST_RANKS = 64  # a barrier costs each rank one signal for each peer
_LINE = 64  # bytes for one semaphore or counter: a cache line
_SPIN_SECONDS = 0.003  # waking from sleep costs more than most waits last
_SLEEP_SECONDS = 0.05


def _alive(pid: int) -> bool:
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] not in "ZX"
    except OSError:
        return False


class Segment:
    """``slot_bytes`` twice over for each of ``ranks``, which are ranks of the group."""

    def __init__(self, memory: mmap.mmap, ranks: list[int], rank: int, pids: list[int], slot_bytes: int) -> None:
        self.memory, self.ranks, self.slot_bytes, self.pids = memory, ranks, slot_bytes, pids
        self.index, size = ranks.index(rank), len(ranks)
        self.round_index = 0
        self.peers = [peer for peer in range(size) if peer != self.index]
        self._start = self._header_bytes(size)
        self._spin = _SPIN_SECONDS if size <= len(os.sched_getaffinity(0)) else 0.0
        base = ctypes.addressof(ctypes.c_char.from_buffer(memory)) + (1 + size) * _LINE
        self._inbox = [ctypes.c_void_p(base + (self.index * size + peer) * _LINE) for peer in self.peers]
        self._outbox = [ctypes.c_void_p(base + (peer * size + self.index) * _LINE) for peer in self.peers]
        for semaphore in self._inbox:
            libc.sem_init(semaphore, 1, 0)

    @classmethod
    def open(cls, group: RankGroup, ranks: list[int], slot_bytes: int) -> Segment | None:
        """Called on every rank of the group, each naming the ranks with which it wants to share memory.

        All get a segment or none does: on several hosts, or without the space.
        """
        if not group.connection.link.real:
            return None
        rank = group.rank
        length = cls._header_bytes(len(ranks)) + 2 * len(ranks) * slot_bytes
        segment = offer = None
        with contextlib.ExitStack() as files:
            if rank == ranks[0] and sys.platform == "linux" and len(ranks) <= _MOST_RANKS:
                with contextlib.suppress(OSError):
                    file = os.open(FOLDER, os.O_TMPFILE | os.O_RDWR, 0o600)
                    files.callback(os.close, file)
                    os.posix_fallocate(file, 0, length)  # a full folder would otherwise end in a bus error
                    offer = (f"/proc/{os.getpid()}/fd/{file}", os.fstat(file).st_ino)
            everyone = group.gather("set-up", (host_identity(), os.getpid(), offer))
            hosts, pids, offers = zip(*(everyone[each] for each in ranks))
            if offers[0] and len(set(hosts)) == 1:
                with contextlib.suppress(OSError), open(offers[0][0], "r+b") as shared:
                    if os.fstat(shared.fileno()).st_ino == offers[0][1]:
                        segment = cls(mmap.mmap(shared.fileno(), length), ranks, rank, list(pids), slot_bytes)
            if not all(group.gather("set-up", segment is not None)) or segment is None:
                return None
        group.connection.channels.add(segment)
        return segment

    @staticmethod
    def _header_bytes(size: int) -> int:
        """A line for the closed flag, one for each rank's count of rounds, and a semaphore for each pair."""
        return round_up((1 + size + size * size) * _LINE, mmap.PAGESIZE)

    def offset(self, index: int, round_index: int) -> int:
        return self._start + (2 * index + round_index % 2) * self.slot_bytes

    def exchange(self, data: bytes, timeout: float) -> list[bytes]:
        """Give ``data``, which has one length on all ranks, and return what the peers gave."""
        round_index, start = self.round_index, self.offset(self.index, self.round_index)
        self.memory[start : start + len(data)] = data
        self.barrier(timeout)
        return [self.memory[(start := self.offset(peer, round_index)) : start + len(data)] for peer in self.peers]

    def barrier(self, timeout: float) -> None:
        """Semaphores, not plain flags, because they also order memory on every processor."""
        self.round_index += 1
        struct.pack_into("q", self.memory, (1 + self.index) * _LINE, self.round_index)
        for semaphore in self._outbox:
            libc.sem_post(semaphore)
        start = time.monotonic()
        for semaphore in self._inbox:
            while libc.sem_trywait(semaphore):
                waited = time.monotonic() - start
                if waited < self._spin:
                    os.sched_yield()
                elif self._sleep(semaphore):
                    break
                else:
                    self._check_peers(waited >= timeout)

    def read_directly(self, peer: int, address: int, target: int, nbytes: int) -> bool:
        """Copy from a peer's own memory, as MPI does within a host. Many systems do not allow it."""
        span, pid = ctypes.c_size_t * 2, self.pids[peer]
        while nbytes:
            one, none = ctypes.c_ulong(1), ctypes.c_ulong(0)
            count = libc.process_vm_readv(pid, span(target, nbytes), one, span(address, nbytes), one, none)
            if count <= 0:
                return False
            address, target, nbytes = address + count, target + count, nbytes - count
        return True

    def allows_direct_reads(self, timeout: float) -> bool:
        """Called on all of its ranks at once."""
        mine, theirs = ctypes.c_int64(os.getpid()), ctypes.c_int64()
        addresses = self.exchange(struct.pack("Q", ctypes.addressof(mine)), timeout)
        allowed = hasattr(libc, "process_vm_readv") and all(
            self.read_directly(peer, *struct.unpack("Q", address), ctypes.addressof(theirs), 8)  # type: ignore[call-arg]
            and theirs.value == self.pids[peer]
            for peer, address in zip(self.peers, addresses)
        )
        return all(each == b"\1" for each in self.exchange(bytes([allowed]), timeout)) and allowed

    def close(self) -> None:
        """Tell the peers that this rank will come to no more barriers."""
        self.memory[0] = 1

    def _sleep(self, semaphore: ctypes.c_void_p) -> bool:
        seconds, fraction = divmod(time.time() + _SLEEP_SECONDS, 1)
        return not libc.sem_timedwait(semaphore, (ctypes.c_long * 2)(int(seconds), int(fraction * 1e9)))

    def _check_peers(self, out_of_time: bool) -> None:
        rounds = [struct.unpack_from("q", self.memory, (1 + peer) * _LINE)[0] for peer in self.peers]
        late = [peer for peer, round_index in zip(self.peers, rounds) if round_index < self.round_index]
        dead = [peer for peer in late if not _alive(self.pids[peer])]
        if dead or (late and (out_of_time or self.memory[0])):
            raise PeerLost((self.ranks[peer] for peer in dead or late), certain=bool(dead))
