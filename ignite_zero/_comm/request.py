"""The request that each rank sends to a meeting, and how requests are merged into one decision."""

from __future__ import annotations

import enum
import functools
import hashlib
import struct
from typing import NamedTuple

BITS = 512  # in a request's ``bits``
_FORMAT = struct.Struct(f"<9q4B{BITS // 8}s")  # nine numbers of 64 bits, four of 8 bits, and ``bits``


class Phase(enum.IntEnum):
    """Where in a step a request belongs. The earliest request of a meeting is the one carried out."""

    READ = 0
    FORWARD = 1
    FORWARD_END = 2
    BACKWARD = 3
    BACKWARD_END = 4
    GRADIENT_READ = 5
    COLLECTIVE = 6  # before a collective of the user's, on a group that has all ranks of the meeting
    RENDEZVOUS = 7
    STANDBY = 8  # before a collective of the user's, on a group that has only some of those ranks
    END = 9  # at the end of the script


# The next three classes name bits. ``IntFlag`` would run several Python functions for every operator.


class Collective(enum.IntEnum):
    """The ``bits`` of a request in the phase ``COLLECTIVE``. Each is set if it holds for any rank."""

    OUTSIDE = 1  # the collective is no part of a pass
    MAY_GATHER = 2  # there are sharded weights, which a rank may need at any time
    NO_MODEL = 4  # the rank has no sharded model left


class Differs(enum.IntEnum):
    """The fields in which the ranks' requests were not all equal."""

    KEY = 1
    STATE = 2
    AHEAD = 4


class Note(enum.IntEnum):
    """What any rank has to say about a replay, whatever it asks for. See Note [A plan binds every rank]."""

    REPLAY_DIFFERS = 1  # the ranks' ``replay`` fields were not all equal; set by the merge
    ACTIVITY = 2  # since the last meeting, something has happened before which a meeting must stay
    EXACT = 4  # the rank has asked for just the decisions that were replayed
    SERVED = 8  # the rank has carried out a replayed decision that it had not asked for
    STANDING_BY = 16  # the rank's request is in the phase ``STANDBY``


class Request(NamedTuple):
    """What a rank needs next. The first five fields are its key, by which requests sort.

    Attributes:
        phase: a ``Phase``.
        position: the request's place within its phase.
        service: the number of the object that carries the request out, or 0 for a fence or a rendezvous.
        action: what the service is to do, such as a gather.
        argument: what the action concerns, such as a chunk. For a rendezvous, a digest of its label.
        state: a digest of what must be equal on all ranks.
        ahead: the chunks to prefetch, if all ranks name the same.
        replay: a digest of the plan that is offered, or of the state that a replay has read.
        waited: the microseconds that the rank has waited in this step, with its number in the lowest bits. A merge
            keeps the least, which names the slowest rank.
        wants: which of the chunks in ``ahead`` some rank has room for.
        needs: the service's own flags, for work that must be done if any rank needs it.
        differs: the bits of ``Differs``.
        notes: the bits of ``Note``, united over all ranks.
        bits: flags that are united over the ranks that send this key, such as the members that have a gradient.
    """

    phase: int
    position: int = 0
    service: int = 0
    action: int = 0
    argument: int = 0
    state: int = 0
    ahead: int = 0
    replay: int = 0
    waited: int = 0
    wants: int = 0
    needs: int = 0
    differs: int = 0
    notes: int = 0
    bits: int = 0

    @property
    def key(self) -> tuple[int, int, int, int, int]:
        return self[:5]

    @property
    def unanimous(self) -> bool:
        """Whether all ranks have asked for the same thing."""
        return not self.differs & Differs.KEY

    @classmethod
    def for_collective(cls, group_name: str, blocks: bool, flags: int, state: int) -> Request:
        """Return the request before a collective of the user's. Asynchronous ones come first."""
        return cls(Phase.COLLECTIVE, position=int(blocks), argument=name_digest(group_name), state=state, bits=flags)

    @property
    def is_asynchronous_collective(self) -> bool:
        return self.phase == Phase.COLLECTIVE and not self.position

    @property
    def is_in_a_pass(self) -> bool:
        """Whether the request belongs to a forward or a backward, and so can be part of a plan."""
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
        """Return the earlier of two requests, with what both have to report.

        The order of merges does not matter, nor does repeating one. So requests may travel along any paths.
        """
        differs = self.differs | other.differs
        notes = self.notes | other.notes
        if self.replay != other.replay:
            notes |= Note.REPLAY_DIFFERS
        if self.key != other.key:
            return min(self, other)._replace(differs=differs | Differs.KEY, notes=notes)
        if self.state != other.state:
            differs |= Differs.STATE
        if self.ahead != other.ahead:
            differs |= Differs.AHEAD
        return self._replace(
            waited=min(self.waited, other.waited),
            wants=self.wants | other.wants,
            needs=self.needs | other.needs,
            differs=differs,
            notes=notes,
            bits=self.bits | other.bits,
        )


def digest(*values: object) -> int:
    """Return a positive 56-bit number that, unlike ``hash``, is the same in every process."""
    return int.from_bytes(hashlib.blake2b(repr(values).encode(), digest_size=7).digest(), "little")


name_digest = functools.lru_cache(maxsize=256)(digest)
