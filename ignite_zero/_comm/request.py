"""The request that each rank sends to a meeting, and how requests are merged into one decision."""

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
    RENDEZVOUS = 6


class Differs(enum.IntFlag):
    """The fields in which the ranks' requests were not all equal."""

    KEY = 1
    STATE = 2
    AHEAD = 4


class Request(NamedTuple):
    """What a rank needs next. The first five fields are its key, by which requests sort."""

    phase: int
    position: int = 0  # within the phase
    service: int = 0  # the number of the object that carries it out; 0 for a fence or a rendezvous
    action: int = 0
    argument: int = 0
    state: int = 0  # a digest of what must be equal on all ranks
    ahead: int = -1  # a chunk to prefetch, if all ranks name the same
    lacks: int = 0  # 1: some rank lacks the weights that are asked for; 2: those of the chunk ahead
    differs: int = 0
    bits: int = 0  # the union over the ranks that send this key

    @property
    def key(self) -> tuple[int, ...]:
        return self[:5]

    @property
    def unanimous(self) -> bool:
        return not self.differs & 1

    def pack(self) -> bytes:
        return _FORMAT.pack(*self[:-1], self.bits.to_bytes(BITS // 8, "little"))

    @classmethod
    def unpack(cls, data: bytes) -> Request:
        *fields, bits = _FORMAT.unpack(data)
        return cls._make([*fields, int.from_bytes(bits, "little")])

    def merge(self, other: Request) -> Request:
        """The earlier of two requests. Order and repetition do not matter, so they may travel along any paths."""
        differs = self.differs | other.differs
        if self.key != other.key:
            return min(self, other)._replace(differs=differs | Differs.KEY)
        differs |= Differs.STATE * (self.state != other.state) | Differs.AHEAD * (self.ahead != other.ahead)
        return self._replace(differs=differs, lacks=self.lacks | other.lacks, bits=self.bits | other.bits)


def digest(*values: object) -> int:
    """A positive 56-bit number that, unlike ``hash``, is the same in every process."""
    return int.from_bytes(hashlib.blake2b(repr(values).encode(), digest_size=7).digest(), "little")
