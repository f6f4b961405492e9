"""Memory that the ranks of one host share, with a barrier for using it in rounds.

Note [No name, no leak]: the segment is an unnamed file. Peers open it through the first rank's entry in /proc, and the
kernel takes it back when the last mapping goes, however the processes end.

Note [Two slots]: each rank has two slots and writes to them in turn. A rank can pass a barrier only when every peer has
finished reading the slot before, so one barrier for each round is enough.

The segment starts with a header. Each of its fields has a cache line of its own:

    closed flag | each rank's count of rounds | a semaphore for each (receiver, sender)

After the header come two slots for each rank.
"""

from __future__ import annotations

import contextlib
import ctypes
import mmap
import os
import struct
import time
from pathlib import Path
from typing import NamedTuple

from ignite_zero._comm.group import RankGroup
from ignite_zero._comm.host import host_identity
from ignite_zero._comm.link import PeerLost
from ignite_zero._cpu.region import libc
from ignite_zero._sizes import round_up

FOLDER = "/dev/shm"
_MOST_RANKS = 64  # a barrier costs each rank one signal for each peer
_CACHE_LINE = 64  # bytes
_CLOSED_FLAG = 0  # its offset in the header
_SPIN_SECONDS = 0.003  # waking from sleep costs more than most waits last
_SLEEP_SECONDS = 0.05
_IoVector = ctypes.c_size_t * 2  # C's struct iovec: an address and a length
_TimeSpec = ctypes.c_long * 2  # C's struct timespec: seconds and nanoseconds


class _Offer(NamedTuple):
    """How the other ranks can open the first rank's unnamed file."""

    path: str
    inode: int


def _is_alive(pid: int) -> bool:
    try:
        status = Path(f"/proc/{pid}/stat").read_text()
    except OSError:
        return False
    state = status.rpartition(")")[2].split()[0]  # the field after the program's name
    return state not in ("Z", "X")  # a zombie, or dead


def _header_bytes(size: int) -> int:
    return round_up((1 + size + size * size) * _CACHE_LINE, mmap.PAGESIZE)


class Segment:
    """Shared memory with two slots of ``slot_bytes`` for each of ``ranks``.

    Attributes:
        ranks: the ranks of the group that share the segment. Methods name a rank by its index in this list.
        index: this rank's index.
        peers: the indices of the others.
        pids: the process id for each index.
        round_index: the number of barriers that this rank has come to.
    """

    def __init__(self, memory: mmap.mmap, ranks: list[int], rank: int, pids: list[int], slot_bytes: int) -> None:
        size = len(ranks)
        self.memory = memory
        self.ranks = ranks
        self.slot_bytes = slot_bytes
        self.pids = pids
        self.index = ranks.index(rank)
        self.peers = [peer for peer in range(size) if peer != self.index]
        self.round_index = 0
        self._slots_start = _header_bytes(size)
        has_core_for_each_rank = size <= len(os.sched_getaffinity(0))
        self._spin_seconds = _SPIN_SECONDS if has_core_for_each_rank else 0.0

        first_semaphore = ctypes.addressof(ctypes.c_char.from_buffer(memory)) + (1 + size) * _CACHE_LINE

        def semaphore(receiver: int, sender: int) -> ctypes.c_void_p:
            return ctypes.c_void_p(first_semaphore + (receiver * size + sender) * _CACHE_LINE)

        self._incoming = [semaphore(self.index, peer) for peer in self.peers]
        self._outgoing = [semaphore(peer, self.index) for peer in self.peers]
        for incoming in self._incoming:
            libc.sem_init(incoming, 1, 0)  # shared between processes, with a count of 0

    @classmethod
    def open(cls, group: RankGroup, ranks: list[int], slot_bytes: int) -> Segment | None:
        """Return a segment that ``ranks`` share, or ``None`` if they are on several hosts or there is no space.

        Every rank of the group calls this, each with the ranks that it wants to share memory with. Either all get a
        segment or none does.
        """
        if not group.connection.link.real:
            return None
        length = _header_bytes(len(ranks)) + 2 * len(ranks) * slot_bytes
        own_offer = None
        segment = None
        with contextlib.ExitStack() as files:
            if group.rank == ranks[0] and len(ranks) <= _MOST_RANKS:
                with contextlib.suppress(OSError):
                    descriptor = os.open(FOLDER, os.O_TMPFILE | os.O_RDWR, 0o600)
                    files.callback(os.close, descriptor)
                    os.posix_fallocate(descriptor, 0, length)  # a full folder would otherwise end in a bus error
                    own_offer = _Offer(f"/proc/{os.getpid()}/fd/{descriptor}", os.fstat(descriptor).st_ino)

            everyone = group.gather("set-up", (host_identity(), os.getpid(), own_offer))
            hosts, pids, offers = zip(*(everyone[rank] for rank in ranks))
            offer = offers[0]
            if offer is not None and len(set(hosts)) == 1:
                with contextlib.suppress(OSError), open(offer.path, "r+b") as file:
                    if os.fstat(file.fileno()).st_ino == offer.inode:
                        segment = cls(mmap.mmap(file.fileno(), length), ranks, group.rank, list(pids), slot_bytes)

            # The first rank must keep its descriptor open until all have answered here.
            all_have_one = all(group.gather("set-up", segment is not None))
        if segment is None or not all_have_one:
            return None
        group.connection.channels.add(segment)
        return segment

    def slot_offset(self, index: int, round_index: int) -> int:
        """Return where the slot starts that a rank writes to in a round."""
        return self._slots_start + (2 * index + round_index % 2) * self.slot_bytes

    def exchange(self, data: bytes, timeout: float) -> list[bytes]:
        """Give ``data``, which has one length on all ranks, and return what the peers gave."""
        round_index = self.round_index
        start = self.slot_offset(self.index, round_index)
        self.memory[start : start + len(data)] = data
        self.barrier(timeout)
        received = []
        for peer in self.peers:
            start = self.slot_offset(peer, round_index)
            received.append(self.memory[start : start + len(data)])
        return received

    def barrier(self, timeout: float) -> None:
        """Wait for all peers. Semaphores are used because, unlike plain flags, they order memory on any processor."""
        self.round_index += 1
        struct.pack_into("q", self.memory, (1 + self.index) * _CACHE_LINE, self.round_index)
        for semaphore in self._outgoing:
            libc.sem_post(semaphore)
        start = time.monotonic()
        for semaphore in self._incoming:
            while libc.sem_trywait(semaphore) != 0:
                waited = time.monotonic() - start
                if waited < self._spin_seconds:
                    os.sched_yield()
                elif self._sleep_on(semaphore):
                    break
                else:
                    self._raise_if_peer_lost(out_of_time=waited >= timeout)

    def read_directly(self, peer: int, source: int, target: int, nbytes: int) -> bool:
        """Copy from an address in a peer's process to one in this process, as MPI does within a host.

        Return whether that worked. Many systems do not allow it.
        """
        vector_count = ctypes.c_ulong(1)
        no_flags = ctypes.c_ulong(0)
        while nbytes:
            local = _IoVector(target, nbytes)
            remote = _IoVector(source, nbytes)
            copied = libc.process_vm_readv(self.pids[peer], local, vector_count, remote, vector_count, no_flags)
            if copied <= 0:
                return False
            source += copied
            target += copied
            nbytes -= copied
        return True

    def allows_direct_reads(self, timeout: float) -> bool:
        """Return whether every rank can read every peer's memory. All ranks of the segment call this at once."""
        own_pid = ctypes.c_int64(os.getpid())
        messages = self.exchange(struct.pack("Q", ctypes.addressof(own_pid)), timeout)
        addresses = [struct.unpack("Q", message)[0] for message in messages]
        allowed = all(self._can_read_pid(peer, address) for peer, address in zip(self.peers, addresses))
        answers = self.exchange(bytes([allowed]), timeout)
        return allowed and all(answer == bytes([True]) for answer in answers)

    def close(self) -> None:
        """Tell the peers that this rank will come to no more barriers."""
        self.memory[_CLOSED_FLAG] = 1

    def _can_read_pid(self, peer: int, address: int) -> bool:
        """Return whether a direct read finds the peer's process id at ``address``."""
        found = ctypes.c_int64()
        was_read = self.read_directly(peer, address, ctypes.addressof(found), ctypes.sizeof(found))
        return was_read and found.value == self.pids[peer]

    def _sleep_on(self, semaphore: ctypes.c_void_p) -> bool:
        """Sleep for a short time, or until the semaphore is posted. Return whether it was."""
        seconds, fraction = divmod(time.time() + _SLEEP_SECONDS, 1)
        return libc.sem_timedwait(semaphore, _TimeSpec(int(seconds), int(fraction * 1e9))) == 0

    def _raise_if_peer_lost(self, out_of_time: bool) -> None:
        late = []
        for peer in self.peers:
            (peer_round,) = struct.unpack_from("q", self.memory, (1 + peer) * _CACHE_LINE)
            if peer_round < self.round_index:
                late.append(self.ranks[peer])

        dead = [rank for rank, pid in zip(self.ranks, self.pids) if rank in late and not _is_alive(pid)]
        if dead:
            raise PeerLost(dead, certain=True)
        if late and (out_of_time or self.memory[_CLOSED_FLAG]):
            raise PeerLost(late)
