"""How large a loaded structure may be, so that a small file cannot ask for endless time or memory."""

from collections.abc import Mapping

from ignite_zero._sizes import format_bytes

MOST_LEVELS = 100
_FREE_VALUES = 100_000
_FREE_BYTES = 64 << 20
_MOST_GROWTH = 20


class TooLarge(ValueError):
    """The file is as it was written, but what it describes is beyond a limit."""


def check_unpacked(source: object, packed: int, unpacked: int) -> None:
    """Records that are compressed, or that overlap, give more bytes than their archive has."""
    if unpacked > _FREE_BYTES + _MOST_GROWTH * packed:
        sizes = f"{format_bytes(packed)} unpack to {format_bytes(unpacked)}"
        raise TooLarge(f"{source} is refused: its {sizes}. If you trust it, load it and save it again uncompressed.")


def check_structure(source: object, state: object) -> None:
    """A pickle stores a container once, however often it occurs, and whoever walks the state meets it each time."""
    known: dict[int, tuple[int, int]] = {}  # by a container's id, the values and the levels in it
    stored = 0

    def measure(value: object, level: int) -> tuple[int, int]:
        nonlocal stored
        if not isinstance(value, Mapping | list | tuple):
            return 1, 0
        if id(value) not in known and level < MOST_LEVELS:
            inside = [*value.values(), getattr(value, "_metadata", None)] if isinstance(value, Mapping) else value
            stored += len(inside)
            values = levels = 0
            for child in inside:
                count, depth = measure(child, level + 1)
                values = values + count
                levels = max(levels, depth)
            known[id(value)] = values + 1, levels + 1
        if id(value) not in known or level + known[id(value)][1] > MOST_LEVELS:
            problem = f"it is nested more than {MOST_LEVELS} levels deep, or contains itself"
            raise TooLarge(f"{source} is refused: {problem}. Save a flatter state.")
        return known[id(value)]

    if (values := measure(state, 0)[0]) > _FREE_VALUES + _MOST_GROWTH * stored:
        problem = f"its {stored:,} values are shared so often that they stand for over {min(values, 10**18):.0e}"
        raise TooLarge(f"{source} is refused: {problem}. Save a state that repeats less.")
