"""What to expect next, and so what to evict. All of it is a hint: a wrong guess costs time, never correctness."""

import bisect
import enum
from collections.abc import Iterable
from typing import Protocol, TypeVar

_LONGEST_TRACE = 100_000
_FURTHEST_LOOK = 256  # moments


class Reluctance(enum.IntEnum):
    """The order in which memory is given up. Each kind costs more time for the same bytes than the one before.

    A gather is free over a fast link and several times as dear as recomputing over a slow one. The link's speed is not
    known without a clock, so activations go first: that loses a few percent where it is wrong.
    """

    ACTIVATIONS = 0  # of a block that can be recomputed
    COPIES = 1  # gathered weights, and whatever has been offloaded by a setting
    OPTIMIZER_STATE = 2  # that ``stage="auto"`` has put on the device
    SHARDS = 3  # of weights and gradients, likewise


class Evictable(Protocol):
    """Something that holds memory and may be able to give it up."""

    reluctance: Reluctance

    @property
    def uncached_bytes(self) -> int:
        """What it would add to the device by staying cached there."""

    def next_use(self) -> float:
        """Moments until it is needed again."""

    def can_evict(self, tier: str) -> bool: ...

    def evict(self, tier: str) -> None: ...


T = TypeVar("T", bound=Evictable)


def choose_victim(candidates: Iterable[T], horizon: float = -1) -> T | None:
    """Return the candidate to evict: of the least reluctant, the one that is needed last.

    None is chosen that is needed within ``horizon`` moments.
    """
    victim = None
    best = None
    for candidate in candidates:
        next_use = candidate.next_use()
        score = (-candidate.reluctance, next_use)
        if next_use > horizon and (best is None or score > best):
            victim = candidate
            best = score
    return victim


class Trace:
    """The order in which the last step used chunks, and how far this step has come. Each use is a *moment*."""

    def __init__(self) -> None:
        self.cursor = 0  # the moment that is expected next
        self.known = False
        self._expected: list[tuple[int, bool]] = []
        self._positions: dict[int, list[int]] = {}
        self._seen: list[tuple[int, bool]] = []
        self._last_seen: dict[int, int] = {}
        self._clock = 0

    @property
    def visits(self) -> int:
        return len(self._seen)

    def visit(self, chunk: int, backward: bool) -> None:
        self._clock += 1
        self._last_seen[chunk] = self._clock
        if len(self._seen) < _LONGEST_TRACE:
            self._seen.append((chunk, backward))
        positions = self._positions.get(chunk, [])
        first = bisect.bisect_left(positions, self.cursor)
        for index in range(first, first + len(positions)):
            position = positions[index % len(positions)]
            if self._expected[position][1] == backward:
                self.cursor = position + 1
                return

    def upcoming(self, count: int, other_than: int) -> dict[int, int]:
        """The next ``count`` chunks, each with its distance. A forward after a backward is not looked into."""
        found: dict[int, int] = {}
        in_backward = self.cursor > 0 and self._expected[self.cursor - 1][1]
        for distance, (chunk, backward) in enumerate(self._expected[self.cursor : self.cursor + _FURTHEST_LOOK]):
            if len(found) == count or (in_backward and not backward):
                break
            in_backward = backward
            if chunk != other_than:
                found.setdefault(chunk, distance)
        return found

    def until_end(self) -> float:
        return len(self._expected) - self.cursor + 0.5

    def next_use(self, chunk: int) -> float:
        positions = self._positions.get(chunk)
        if not positions:  # with nothing to go by, the least recently used goes first
            return 2 * _LONGEST_TRACE + self._clock - self._last_seen.get(chunk, 0)
        index = bisect.bisect_left(positions, self.cursor)
        return positions[index] - self.cursor if index < len(positions) else self.until_end() + 1 + positions[0]

    def restart(self) -> None:
        """A step has ended: expect the next to be like it."""
        if self._seen and self._seen != self._expected:
            self._expected, self._positions = self._seen, {}
            for position, (chunk, _) in enumerate(self._expected):
                self._positions.setdefault(chunk, []).append(position)
        self._seen, self.cursor, self.known = [], 0, True
