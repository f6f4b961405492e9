"""What a rank says at a meeting, and how the ranks' words merge into one."""

from __future__ import annotations

import enum
import hashlib
import struct
from typing import NamedTuple

BITS = 512
_FORMAT = struct.Struct(f"<7q2b{BITS // 8}s")


class Phase(enum.IntEnum):
    """Where in a step a request belongs. The earliest request of a meeting is the one carried out."""

    READ = 0
    FORWARD = 1
    FORWARD_END = 2
    BACKWARD = 3
    BACKWARD_END = 4
    GRADIENT_READ = 5
    PULSE = 6
    RENDEZVOUS = 7


class Differs(enum.IntFlag):
    REQUEST = 1
    STAMP = 2
    AHEAD = 4


class Ballot(NamedTuple):
    """The first five fields are the request; ballots sort by them."""

    phase: int
    place: int = 0  # in model order
    target: int = 0  # the object that serves the request; 0 for a fence
    action: int = 0
    argument: int = 0
    stamp: int = 0  # a digest of what must be equal on all ranks
    ahead: int = -1  # a chunk to gather as well, if all ranks agree
    lacks: int = 0  # 1: some rank lacks the target's weights; 2: those of the chunk ahead
    differs: int = 0
    bits: int = 0  # united over the ranks that make the request

    @property
    def request(self) -> tuple[int, ...]:
        return self[:5]

    @property
    def unanimous(self) -> bool:
        return not self.differs & 1

    def pack(self) -> bytes:
        return _FORMAT.pack(*self[:-1], self.bits.to_bytes(BITS // 8, "little"))

    @classmethod
    def unpack(cls, data: bytes) -> Ballot:
        *fields, bits = _FORMAT.unpack(data)
        return cls._make([*fields, int.from_bytes(bits, "little")])

    def merge(self, other: Ballot) -> Ballot:
        """Order and repetition do not matter, so ballots may reach a rank along any paths."""
        differs = self.differs | other.differs
        if self.request != other.request:
            return min(self, other)._replace(differs=differs | Differs.REQUEST)
        differs |= Differs.STAMP * (self.stamp != other.stamp) | Differs.AHEAD * (self.ahead != other.ahead)
        return self._replace(differs=differs, lacks=self.lacks | other.lacks, bits=self.bits | other.bits)


def digest(*values: object) -> int:
    """A positive 56-bit number that, unlike ``hash``, is the same in every process."""
    return int.from_bytes(hashlib.blake2b(repr(values).encode(), digest_size=7).digest(), "little")
