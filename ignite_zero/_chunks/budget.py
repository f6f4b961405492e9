"""Whether a model will fit, worked out before any of it is touched."""

from __future__ import annotations

import errno
import gc
import os
import shutil
from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING

from ignite_zero._chunks.chunk import master_placement
from ignite_zero._chunks.layout import ChunkPlan
from ignite_zero._config import format_bytes
from ignite_zero._memory.account import Account
from ignite_zero._memory.tiers import DEVICE, DISK, HOST

if TYPE_CHECKING:
    from ignite_zero._chunks.owner import Owner

_TIERS = {None: DEVICE, "cpu": HOST, "disk": DISK, "auto": "auto"}


def check_budgets(
    owner: Owner, plans: Sequence[ChunkPlan], at_once: int, trained: int, states: float, leaving: Sequence[Account]
) -> None:
    """Refuse what cannot fit, and tell automatic placement how much to leave for buffers.

    Args:
        plans: the chunks to be added.
        at_once: the elements that the largest block gathers.
        trained: the bytes of the whole gradient that a new optimizer brings.
        states: that optimizer's state, as a multiple of the gradient.
        leaving: accounts whose memory is given up as the new chunks are filled.
    """
    config, account, shards = owner.config, owner.account, owner.transport.size
    needs: Counter[str] = Counter()
    sizes = [(chunk.length, chunk.dtype.itemsize) for chunk in owner.all_chunks()]
    for plan in plans:
        length = plan.shard_length(shards, owner.team.size // shards)
        sizes.append((length, plan.dtype.itemsize))
        copies, placement = (shards, None) if plan.resident else (1, config.offload_params)
        needs[_TIERS[placement]] += copies * length * plan.dtype.itemsize
        if plan.master_dtype != plan.dtype:
            needs[_TIERS[master_placement(config, plan.resident)]] += length * plan.master_dtype.itemsize
    needs[_TIERS[config.offload_optimizer]] += int(trained * (1 + states) / shards)

    length, itemsize = (max(column) for column in zip((0, 0), *sizes))
    wide = length * max(itemsize, 4)  # a shard in the dtype of masters and gradients
    training = bool(trained or owner.optimizers)
    buffers = Counter({DEVICE: training * wide * (1 + 2 * shards * owner.transport.overlaps)})
    if shards > 1 or config.offload_params:
        buffers[DEVICE] += at_once * itemsize + bool(config.offload_params and shards > 1) * length * itemsize
    if at_once and owner.transport.overlaps:  # the chunk ahead
        buffers[DEVICE] += shards * length * itemsize
    if config.offload_optimizer or config.offload_params:
        buffers[DEVICE if config.offload_optimizer is None else HOST] += int(wide * (1 + training * (2 + 2 * states)))
    account.reserve = {DEVICE: buffers[DEVICE] + 2 * length * itemsize, HOST: buffers[HOST], DISK: 0}

    def free(tier: str) -> float:
        tiers = (DEVICE, HOST) if tier == HOST and account.in_host_memory else (tier,)
        return account.free(tier) + sum(old.held[each, "total"] for old in leaving for each in tiers)

    needs += buffers
    if account.in_host_memory:
        needs[HOST] += needs[DEVICE]
    if any(needs[tier] + needs["auto"] > free(tier) for tier in (DEVICE, HOST)):
        gc.collect()  # a dropped model may be waiting in a reference cycle
    for tier in (DEVICE, HOST):
        if needs[tier] > free(tier):
            raise account.refusal(tier, account.limit(tier) - free(tier) + needs[tier], "this rank's state")
    spare = free(HOST) - needs[HOST] + (0 if account.in_host_memory else free(DEVICE) - needs[DEVICE])
    if needs["auto"] > spare and not config.offload_dir:
        short = needs["auto"] - spare
        raise account.refusal(HOST, account.limit(HOST) + short, "what does not fit the device")
    _check_disk(str(config.offload_dir), needs[DISK] + max(needs["auto"] - spare, 0))


def _check_disk(folder: str, nbytes: float) -> None:
    if not nbytes:
        return
    try:
        os.makedirs(folder, exist_ok=True)
        free = shutil.disk_usage(folder).free
    except OSError as error:
        message = f"offload_dir={folder!r} cannot be written to: {error.strerror}. Choose another folder."
        raise OSError(error.errno, message) from error
    if nbytes > free:
        raise OSError(
            errno.ENOSPC,
            f"offload_dir={folder!r} has {format_bytes(free)} free, and this rank needs {format_bytes(nbytes)}. "
            "Free some space, or choose a folder on a larger disk.",
        )
