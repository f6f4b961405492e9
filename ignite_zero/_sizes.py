"""Sizes: parsing, printing and rounding."""

import math
import numbers
import re

_UNITS = {"": 1, "b": 1}
for _power, _letter in enumerate("kmgt", 1):
    _UNITS |= {_letter: 1000**_power, f"{_letter}b": 1000**_power}
    _UNITS |= {f"{_letter}i": 1024**_power, f"{_letter}ib": 1024**_power}
_NUMBER = r"(?:\d+\.?\d*|\.\d+)(?:e\+?\d+)?"  # such as 20, 1.5, .5 or 1e9
_SIZE = re.compile(rf"\s*(?P<number>{_NUMBER})\s*(?P<unit>[a-z]*)\s*")


class SoftCap(int):
    """A ``max_live_parameters`` that bounds only what is kept and prefetched. A block that needs more still runs."""

    __slots__ = ()


def parse_bytes(name: str, value: object) -> int:
    """Return the bytes in a number, or in text such as ``"20GiB"``. ``name`` is the setting's, for the error."""
    size = math.nan
    if isinstance(value, numbers.Real) and not isinstance(value, bool):
        size = float(value)
    elif isinstance(value, str):
        match = _SIZE.fullmatch(value.lower())
        if match and match["unit"] in _UNITS:
            size = float(match["number"]) * _UNITS[match["unit"]]
    if not 1 <= size < math.inf:
        raise ValueError(f"{name}={value!r} is not a size. Give a number of bytes, or text such as '20GiB' or '500MB'.")
    return int(size)


def format_bytes(size: float) -> str:
    """Return a size as people read it, such as ``1.50 GiB``."""
    for unit, power in (("TiB", 4), ("GiB", 3), ("MiB", 2), ("KiB", 1)):
        if size >= 1024**power:
            return f"{size / 1024**power:.2f} {unit}"
    return f"{size:.0f} B"


def round_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple
