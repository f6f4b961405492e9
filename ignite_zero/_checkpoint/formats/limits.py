"""How large a loaded structure may be, so that a small file cannot ask for endless time or memory."""

from collections.abc import Mapping
from typing import NamedTuple

from ignite_zero._sizes import format_bytes

MOST_LEVELS = 100
# Any file may stand for this many values or bytes, and beyond that for MOST_GROWTH times what it stores.
_FREE_VALUES = 100_000
FREE_BYTES = 64 << 20
MOST_GROWTH = 20


class TooLarge(ValueError):
    """The file is as it was written, but what it describes is beyond a limit."""


class _Extent(NamedTuple):
    """How many values a walk through a container meets, and how many levels it goes down."""

    values: int
    levels: int


def check_unpacked(source: object, packed: int, unpacked: int) -> None:
    """Raise if an archive's records, which may be compressed or overlap, unpack to far more than its own size."""
    if unpacked > FREE_BYTES + MOST_GROWTH * packed:
        sizes = f"{format_bytes(packed)} unpack to {format_bytes(unpacked)}"
        raise TooLarge(f"{source} is refused: its {sizes}. If you trust it, load it and save it again uncompressed.")


def check_structure(source: object, state: object) -> None:
    """Raise if a state is nested too deeply, or repeats its containers too often.

    A pickle stores a container once, however often it occurs, and whoever walks the state meets it each time.
    """
    extents: dict[int, _Extent] = {}  # by a container's id
    stored_values = 0

    def measure(value: object, level: int) -> _Extent:
        nonlocal stored_values
        if not isinstance(value, Mapping | list | tuple):
            return _Extent(values=1, levels=0)
        if id(value) not in extents and level < MOST_LEVELS:
            children = [*value.values(), getattr(value, "_metadata", None)] if isinstance(value, Mapping) else value
            stored_values += len(children)
            values = 0
            levels = 0
            for child in children:
                child_extent = measure(child, level + 1)
                values += child_extent.values
                levels = max(levels, child_extent.levels)
            extents[id(value)] = _Extent(values + 1, levels + 1)
        extent = extents.get(id(value))
        if extent is None or level + extent.levels > MOST_LEVELS:
            problem = f"it is nested more than {MOST_LEVELS} levels deep, or contains itself"
            raise TooLarge(f"{source} is refused: {problem}. Save a flatter state.")
        return extent

    values = measure(state, 0).values
    if values > _FREE_VALUES + MOST_GROWTH * stored_values:
        problem = f"its {stored_values:,} values are shared so often that they stand for over {min(values, 10**18):.0e}"
        raise TooLarge(f"{source} is refused: {problem}. Save a state that repeats less.")
