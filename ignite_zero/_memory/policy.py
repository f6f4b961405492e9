"""What to expect next, and so what to evict. All of it is a hint: a wrong guess costs time, never correctness."""

import bisect
import enum
from collections.abc import Iterable
from typing import Protocol, TypeVar

_LONGEST_TRACE = 100_000  # moments
_FURTHEST_LOOK = 256  # moments


class Reluctance(enum.IntEnum):
    """The order in which memory is given up. Each kind costs more time for the same bytes than the one before.

    Gathering a block again costs nothing over a fast link, and several times as much as recomputing it over a slow
    one. No decision may depend on a clock, so activations always go first. Over a fast link that loses a few percent.
    """

    SPENT = -1  # gathered weights that will be updated before their next use, as an embedding's after its forward
    ACTIVATIONS = 0  # those of a block that can be recomputed
    COPIES = 1  # gathered weights, and whatever has been offloaded by a setting
    OPTIMIZER_STATE = 2  # state that ``stage="auto"`` has put on the device
    SHARDS = 3  # weight and gradient shards that ``stage="auto"`` has put on the device


class Evictable(Protocol):
    """Something that holds memory and may be able to give it up."""

    @property
    def reluctance(self) -> Reluctance: ...

    @property
    def uncached_bytes(self) -> int:
        """The bytes that a cached copy of this object would add to the device."""

    def next_use(self) -> float:
        """Return the number of moments until the memory is needed again."""

    def can_evict(self, tier: str) -> bool:
        """Return whether this object has memory in ``tier`` that it can give up now."""

    def evict(self, tier: str) -> None:
        """Give up the memory in ``tier``."""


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
    """The order in which the last step used chunks, and how far this step has come. Each use is a *moment*.

    Attributes:
        cursor: the moment of the last step that is expected next.
        known: whether there has been a last step.
    """

    def __init__(self) -> None:
        self.cursor = 0
        self.known = False
        self._expected: list[tuple[int, bool]] = []  # the last step's uses: the chunk, and whether in backward
        self._positions: dict[int, list[int]] = {}  # by chunk, its places in ``_expected``
        self._upcoming: dict[tuple[int, int, int], dict[int, int]] = {}  # answers that ``upcoming`` has given
        self._seen: list[tuple[int, bool]] = []  # this step's uses
        self._clock = 0  # counts the uses of all steps
        self._last_seen: dict[int, int] = {}  # by chunk, the clock at its latest use

    @property
    def visits(self) -> int:
        """The number of uses in this step so far."""
        return len(self._seen)

    def visit(self, chunk: int, backward: bool) -> None:
        """Note a use, and move the cursor past the next such use of the last step, or else past an earlier one."""
        self._clock += 1
        self._last_seen[chunk] = self._clock
        if len(self._seen) < _LONGEST_TRACE:
            self._seen.append((chunk, backward))
        positions = self._positions.get(chunk, [])
        first = bisect.bisect_left(positions, self.cursor)
        for index in range(first, first + len(positions)):
            position = positions[index % len(positions)]
            if self._expected[position] == (chunk, backward):
                self.cursor = position + 1
                return

    def upcoming(self, count: int, other_than: int) -> dict[int, int]:
        """Return the next ``count`` chunks, each with its distance. The look ends at a forward after a backward."""
        question = (self.cursor, count, other_than)
        if question not in self._upcoming:
            self._upcoming[question] = self._look_ahead(count, other_than)
        return self._upcoming[question]

    def _look_ahead(self, count: int, other_than: int) -> dict[int, int]:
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
        """Return the distance to the step's end, which lies between this step's last use and the next step's first."""
        return len(self._expected) - self.cursor + 0.5

    def next_use(self, chunk: int) -> float:
        """Return the distance to the chunk's next use, in this step or the next."""
        positions = self._positions.get(chunk)
        if not positions:  # with nothing to go by, the least recently used goes first
            return 2 * _LONGEST_TRACE + self._clock - self._last_seen.get(chunk, 0)
        index = bisect.bisect_left(positions, self.cursor)
        if index < len(positions):
            return positions[index] - self.cursor
        return self.until_end() + 1 + positions[0]

    def restart(self) -> None:
        """Note that a step has ended, and expect the next step to be like it."""
        if self._seen and self._seen != self._expected:
            self._expected = self._seen
            self._upcoming = {}
            self._positions = {}
            for position, (chunk, _) in enumerate(self._expected):
                self._positions.setdefault(chunk, []).append(position)
        self._seen = []
        self.cursor = 0
        self.known = True
