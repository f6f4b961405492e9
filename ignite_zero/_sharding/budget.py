"""Refusing a model that will not fit, before any of it is touched."""

import errno
import gc
import os
import shutil
from collections.abc import Collection

from ignite_zero._memory.disk import unwritable
from ignite_zero._memory.pool import MemoryPool
from ignite_zero._memory.tiers import DEVICE, DISK, HOST
from ignite_zero._sharding.context import ChunkContext
from ignite_zero._sharding.footprint import AUTO, Workload, footprint
from ignite_zero._sizes import format_bytes


def check_budgets(context: ChunkContext, work: Workload, leaving: Collection[MemoryPool]) -> None:
    """Refuse what cannot fit, and tell automatic placement how much to leave for buffers.

    Args:
        leaving: pools whose memory is given up as the new chunks are filled.
    """
    pool = context.pool
    folder = context.config.offload_dir
    state, buffers, _ = footprint(context.config, context.device, context.group.size, work)
    length, itemsize = work.largest
    pool.reserve = {DEVICE: buffers[DEVICE] + 2 * length * itemsize, HOST: buffers[HOST], DISK: 0}
    if context.transport.size == 1 and context.config.offload_params == "auto":  # a lone rank's shards are full buffers
        pool.reserve_beside_weights = buffers[DEVICE] - work.at_once * itemsize

    def free(tier: str) -> float:
        given_up = sum(old.held[counted, "total"] for old in leaving for counted in pool.counted_in(tier))
        return pool.free(tier) + given_up

    needs = state + buffers
    if pool.in_host_memory:
        needs[HOST] += needs[DEVICE]
    if any(needs[tier] + needs[AUTO] > free(tier) for tier in (DEVICE, HOST)):
        gc.collect()  # a dropped model may be waiting in a reference cycle
    for tier in (DEVICE, HOST):
        if needs[tier] > free(tier):
            raise pool.refusal(tier, pool.limit(tier) - free(tier) + needs[tier], "this rank's state")

    # What may live in any tier takes the memory that is left, and then the disk.
    spare = free(HOST) - needs[HOST]
    if not pool.in_host_memory:
        spare += free(DEVICE) - needs[DEVICE]
    if needs[AUTO] > spare and not folder:
        raise pool.refusal(HOST, pool.limit(HOST) + needs[AUTO] - spare, "what does not fit the device")
    on_disk = needs[DISK] + max(needs[AUTO] - spare, 0)
    if on_disk:
        _check_disk(str(folder), on_disk)


def _check_disk(folder: str, nbytes: float) -> None:
    try:
        os.makedirs(folder, exist_ok=True)
        free = shutil.disk_usage(folder).free
    except OSError as error:
        raise unwritable(folder, error) from error
    if nbytes > free:
        raise OSError(
            errno.ENOSPC,
            f"offload_dir={folder!r} has {format_bytes(free)} free, and this rank needs {format_bytes(nbytes)}. "
            "Free some space, or choose a folder on a larger disk.",
        )
