"""The request that each rank sends to a meeting, and how requests are merged into one decision."""

from __future__ import annotations

import enum
import functools
import hashlib
import struct
from typing import NamedTuple

BITS = 512
_FORMAT = struct.Struct(f"<9q4B{BITS // 8}s")


class Phase(enum.IntEnum):
    """Where in a step a request belongs. The earliest request of a meeting is the one carried out."""

    READ = 0
    FORWARD = 1
    FORWARD_END = 2
    BACKWARD = 3
    BACKWARD_END = 4
    GRADIENT_READ = 5
    COLLECTIVE = 6  # before one of the user's, on a group that has all of these ranks
    RENDEZVOUS = 7
    STANDBY = 8  # before one of the user's that has only some of them
    END = 9  # of the script


# The next three are bits. They are no ``IntFlag``, whose every operator runs several functions in Python.


class Collective(enum.IntEnum):
    """The ``bits`` of a request in the phase ``COLLECTIVE``. Each is set if it holds for any rank."""

    OUTSIDE = 1  # it is no part of a pass
    MAY_GATHER = 2  # there are sharded weights, which a rank may need at any time
    NO_MODEL = 4  # the rank has no sharded model left


class Differs(enum.IntEnum):
    """The fields in which the ranks' requests were not all equal."""

    KEY = 1
    STATE = 2
    AHEAD = 4


class Note(enum.IntEnum):
    """What any rank has to say about a replay, whatever it asks for. See Note [A plan binds every rank]."""

    REPLAY_DIFFERS = 1  # set by the merge
    ACTIVITY = 2  # since the last meeting, something has happened before which a meeting must stay
    EXACT = 4  # it has asked for just the decisions that were replayed
    SERVED = 8  # it has carried out one that it had not asked for
    STANDING_BY = 16  # its request is in the phase ``STANDBY``


class Request(NamedTuple):
    """What a rank needs next. The first five fields are its key, by which requests sort."""

    phase: int
    position: int = 0  # within the phase
    service: int = 0  # the number of the object that carries it out; 0 for a fence or a rendezvous
    action: int = 0
    argument: int = 0
    state: int = 0  # a digest of what must be equal on all ranks
    ahead: int = 0  # things to prefetch, if all ranks name the same
    replay: int = 0  # a digest of the plan that is offered, or of the state that a replay has read
    waited: int = 0  # the least time that any rank has waited in this step, with that rank in its lowest bits
    wants: int = 0  # which of those ahead some rank has room for
    needs: int = 0  # the service's own flags, for work that must be done if any rank needs it
    differs: int = 0
    notes: int = 0
    bits: int = 0  # the union over the ranks that send this key

    @property
    def key(self) -> tuple[int, int, int, int, int]:
        return self[:5]

    @property
    def unanimous(self) -> bool:
        return not self.differs & 1

    @classmethod
    def for_collective(cls, group_name: str, blocks: bool, flags: int, state: int) -> Request:
        """Return the request before a collective of the user's. Asynchronous ones come first."""
        return cls(Phase.COLLECTIVE, position=int(blocks), argument=name_digest(group_name), state=state, bits=flags)

    @property
    def is_asynchronous_collective(self) -> bool:
        return self.phase == Phase.COLLECTIVE and not self.position

    @property
    def is_in_a_pass(self) -> bool:
        if self.phase == Phase.COLLECTIVE:
            return not self.bits & Collective.OUTSIDE
        return self.phase in (Phase.FORWARD, Phase.BACKWARD)

    def pack(self) -> bytes:
        return _FORMAT.pack(*self[:-1], self.bits.to_bytes(BITS // 8, "little"))

    @classmethod
    def unpack(cls, data: bytes) -> Request:
        *fields, bits = _FORMAT.unpack(data)
        return cls._make([*fields, int.from_bytes(bits, "little")])

    def merge(self, other: Request) -> Request:
        """The earlier of two requests. Order and repetition do not matter, so they may travel along any paths."""
        differs = self.differs | other.differs
        notes = self.notes | other.notes | Note.REPLAY_DIFFERS * (self.replay != other.replay)
        if self.key != other.key:
            return min(self, other)._replace(differs=differs | Differs.KEY, notes=notes)
        differs |= Differs.STATE * (self.state != other.state) | Differs.AHEAD * (self.ahead != other.ahead)
        wants, needs, bits = self.wants | other.wants, self.needs | other.needs, self.bits | other.bits
        waited = min(self.waited, other.waited)
        return self._replace(waited=waited, wants=wants, needs=needs, differs=differs, notes=notes, bits=bits)


def digest(*values: object) -> int:
    """A positive 56-bit number that, unlike ``hash``, is the same in every process."""
    return int.from_bytes(hashlib.blake2b(repr(values).encode(), digest_size=7).digest(), "little")


name_digest = functools.lru_cache(maxsize=256)(digest)
