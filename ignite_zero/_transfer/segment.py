"""Memory that the ranks of one host share, with a barrier to take turns in it.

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
import socket
import struct
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ignite_zero._transfer.link import Absent

FOLDER = "/dev/shm"
_MOST_RANKS = 64  # a barrier costs each rank one signal for each peer
_LINE = 64  # bytes for one semaphore or counter: a cache line
_SPIN_SECONDS = 0.003  # waking from sleep costs more than most waits last
_NAP_SECONDS = 0.05
_libc: Any = ctypes.CDLL(None) if sys.platform == "linux" else None


def host_identity() -> str:
    """Equal for processes that share a kernel, a network and a process table. Containers count as hosts."""
    with contextlib.suppress(OSError):
        spaces = [os.readlink(f"/proc/self/ns/{space}") for space in ("net", "pid")]
        return " ".join([Path("/proc/sys/kernel/random/boot_id").read_text().strip(), *spaces])
    return socket.gethostname()


def _alive(pid: int) -> bool:
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] not in "ZX"
    except OSError:
        return False


class Segment:
    """``slot_bytes`` twice over for each of ``members``, which are ranks of the team."""

    def __init__(self, memory: mmap.mmap, members: list[int], rank: int, pids: list[int], slot_bytes: int) -> None:
        self.memory, self.members, self.slot_bytes, self.pids = memory, members, slot_bytes, pids
        self.index, size = members.index(rank), len(members)
        self.turn = 0
        self.peers = [peer for peer in range(size) if peer != self.index]
        self._start = self._header_bytes(size)
        self._spin = _SPIN_SECONDS if size <= len(os.sched_getaffinity(0)) else 0.0
        base = ctypes.addressof(ctypes.c_char.from_buffer(memory)) + (1 + size) * _LINE
        self._inbox = [ctypes.c_void_p(base + (self.index * size + peer) * _LINE) for peer in self.peers]
        self._outbox = [ctypes.c_void_p(base + (peer * size + self.index) * _LINE) for peer in self.peers]
        for semaphore in self._inbox:
            _libc.sem_init(semaphore, 1, 0)

    @classmethod
    def open(cls, members: list[int], rank: int, slot_bytes: int, gather: Callable[[Any], list[Any]]) -> Segment | None:
        """Called on every rank of the team. All get a segment or none does: on several hosts, or without the space."""
        length = cls._header_bytes(len(members)) + 2 * len(members) * slot_bytes
        segment = offer = None
        with contextlib.ExitStack() as files:
            if rank == members[0] and _libc and len(members) <= _MOST_RANKS:
                with contextlib.suppress(OSError):
                    file = os.open(FOLDER, os.O_TMPFILE | os.O_RDWR, 0o600)
                    files.callback(os.close, file)
                    os.posix_fallocate(file, 0, length)  # a full folder would otherwise end in a bus error
                    offer = (f"/proc/{os.getpid()}/fd/{file}", os.fstat(file).st_ino)
            everyone = gather((host_identity(), os.getpid(), offer))
            hosts, pids, offers = zip(*(everyone[member] for member in members))
            if offers[0] and len(set(hosts)) == 1:
                with contextlib.suppress(OSError), open(offers[0][0], "r+b") as shared:
                    if os.fstat(shared.fileno()).st_ino == offers[0][1]:
                        segment = cls(mmap.mmap(shared.fileno(), length), members, rank, list(pids), slot_bytes)
            return segment if all(gather(segment is not None)) else None

    @staticmethod
    def _header_bytes(size: int) -> int:
        """A line for the alarm, one for each rank's count of turns, and a semaphore for each pair."""
        return -(-(1 + size + size * size) * _LINE // mmap.PAGESIZE) * mmap.PAGESIZE

    def offset(self, index: int, turn: int) -> int:
        return self._start + (2 * index + turn % 2) * self.slot_bytes

    def exchange(self, data: bytes, timeout: float) -> list[bytes]:
        """Give ``data``, which has one length on all ranks, and return what the peers gave."""
        turn, start = self.turn, self.offset(self.index, self.turn)
        self.memory[start : start + len(data)] = data
        self.barrier(timeout)
        return [self.memory[(start := self.offset(peer, turn)) : start + len(data)] for peer in self.peers]

    def barrier(self, timeout: float) -> None:
        """Semaphores, not plain flags, because they also order memory on every processor."""
        self.turn += 1
        struct.pack_into("q", self.memory, (1 + self.index) * _LINE, self.turn)
        for semaphore in self._outbox:
            _libc.sem_post(semaphore)
        start = time.monotonic()
        for semaphore in self._inbox:
            while _libc.sem_trywait(semaphore):
                waited = time.monotonic() - start
                if waited < self._spin:
                    os.sched_yield()
                elif self._nap(semaphore):
                    break
                else:
                    self._check_peers(waited >= timeout)

    def read_directly(self, peer: int, address: int, target: int, nbytes: int) -> bool:
        """Copy from a peer's own memory, as MPI does within a host. Many systems do not allow it."""
        span, pid = ctypes.c_size_t * 2, self.pids[peer]
        while nbytes:
            one, none = ctypes.c_ulong(1), ctypes.c_ulong(0)
            count = _libc.process_vm_readv(pid, span(target, nbytes), one, span(address, nbytes), one, none)
            if count <= 0:
                return False
            address, target, nbytes = address + count, target + count, nbytes - count
        return True

    def allows_direct_reads(self, timeout: float) -> bool:
        """Called on all members at once."""
        mine, theirs = ctypes.c_int64(os.getpid()), ctypes.c_int64()
        addresses = self.exchange(struct.pack("Q", ctypes.addressof(mine)), timeout)
        allowed = hasattr(_libc, "process_vm_readv") and all(
            self.read_directly(peer, *struct.unpack("Q", address), ctypes.addressof(theirs), 8)  # type: ignore[call-arg]
            and theirs.value == self.pids[peer]
            for peer, address in zip(self.peers, addresses)
        )
        return all(each == b"\1" for each in self.exchange(bytes([allowed]), timeout)) and allowed

    def close(self) -> None:
        """Sound the alarm: this rank will take no more turns."""
        self.memory[0] = 1

    def _nap(self, semaphore: ctypes.c_void_p) -> bool:
        seconds, fraction = divmod(time.time() + _NAP_SECONDS, 1)
        return not _libc.sem_timedwait(semaphore, (ctypes.c_long * 2)(int(seconds), int(fraction * 1e9)))

    def _check_peers(self, out_of_time: bool) -> None:
        turns = [struct.unpack_from("q", self.memory, (1 + peer) * _LINE)[0] for peer in self.peers]
        late = [peer for peer, turn in zip(self.peers, turns) if turn < self.turn]
        dead = [peer for peer in late if not _alive(self.pids[peer])]
        if dead or (late and (out_of_time or self.memory[0])):
            raise Absent((self.members[peer] for peer in dead or late), certain=bool(dead))
