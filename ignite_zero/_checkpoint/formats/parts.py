"""Choosing the size of the *parts*: the objects into which a rank's data is cut on an object store."""

import math
from collections.abc import Sequence

from ignite_zero._memory.pool import MemoryPool
from ignite_zero._memory.tiers import DISK, HOST
from ignite_zero._storage.remote import USUAL_PART_BYTES
from ignite_zero._storage.url import Url

_SMALLEST_PART_BYTES = 256 << 10
_MOST_PARTS = 30_000  # They are at least half full, so the manifest stays within its limit.
_PARTS_PER_RANK = 18  # if a rank's share is too small for that many of the usual size
_PARTS_PER_RANK_FROM_DISK = 48
_SPARE_PARTS = 3  # the memory for the part that is being filled


def part_size(folder: Url, total: int, ranks: int, pools: Sequence[MemoryPool]) -> int:
    """Return the bytes in one part of a checkpoint of ``total`` bytes, within what ``host_memory`` leaves."""
    parts_in_memory = 2 * folder.store.writers + _SPARE_PARTS  # The driver holds a copy of each part on its way.
    smallest = max(_SMALLEST_PART_BYTES, total // _MOST_PARTS)
    room = math.inf
    if pools:
        pool = pools[0]
        needed = min(parts_in_memory * smallest, total // ranks)
        if pool.free(HOST) < needed:
            pool.lease(HOST, "buffers", needed, lasting=True)  # This makes room, or refuses with the size.
        room = pool.limit(HOST) - pool.used(HOST)
    # Each request has a cost, so parts are few. State that is on disk for lack of memory gets smaller ones.
    is_on_disk = any(pool.held[DISK, "total"] for pool in pools)
    parts_per_rank = _PARTS_PER_RANK_FROM_DISK if is_on_disk else _PARTS_PER_RANK
    largest = min(USUAL_PART_BYTES, total / ranks / parts_per_rank, room / parts_in_memory)
    return max(smallest, int(largest))
