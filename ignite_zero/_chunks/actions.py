"""What one rank may ask the others to do for a model."""

import enum
import struct


class Action(enum.IntEnum):
    GATHER = 0  # the argument's low half is the chunk; its high half, less one, a chunk to reduce as well
    REDUCE = 1  # the argument is the chunk
    MASTER = 2  # one whole fp32 weight: the place is the chunk, the argument the member
    GRADIENT = 3  # one whole gradient, likewise
    NORMS = 4  # the argument is the order of the norm
    SETTLE = 5  # wait for every rank's backward, and reduce what no_sync has held back


def pack_float(value: float) -> int:
    return struct.unpack("q", struct.pack("d", value))[0]


def unpack_float(value: int) -> float:
    return struct.unpack("d", struct.pack("q", value))[0]


def pack_gather(chunk: int, reduce: int | None) -> int:
    return chunk | (0 if reduce is None else reduce + 1) << 32


def unpack_gather(argument: int) -> tuple[int, int | None]:
    return argument & 0xFFFFFFFF, (argument >> 32) - 1 if argument >> 32 else None
