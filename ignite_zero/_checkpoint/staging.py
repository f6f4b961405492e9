"""The copy of a rank's state that an asynchronous save writes while training changes the original."""

import copy
import dataclasses
import itertools
import weakref
from collections.abc import Hashable, Sequence
from typing import TypeVar

import torch
from torch import Tensor

from ignite_zero._checkpoint.formats.boxes import own_storage
from ignite_zero._checkpoint.formats.common import split_extras, with_extras
from ignite_zero._checkpoint.formats.writer import SMALL, identity, is_dense
from ignite_zero._memory.pool import MemoryPool
from ignite_zero._memory.tiers import DEVICE, DISK, HOST, host_tensor
from ignite_zero._sharding.lazy import LocalShard
from ignite_zero._sizes import format_bytes, round_up
from ignite_zero._tree import Keys, StateDict, leaves, rebuild

T = TypeVar("T")
Tensors = dict[Hashable, LocalShard | Tensor]
_ALIGNMENT = 64
_TRANSIENT_KINDS = ("gradients", "gathered", "activations")  # the memory that a step takes and gives back


def large_tensors(checkpoint: StateDict, is_saving_rank: bool) -> Tensors:
    """Return the tensors that go into the buffer, by a key that tied tensors share."""
    found: Tensors = {}
    for _, leaf in leaves(checkpoint):
        if isinstance(leaf, LocalShard) and leaf.start < leaf.stop:
            found[leaf] = leaf
        elif is_saving_rank and is_dense(leaf) and leaf.numel() > SMALL:
            found[identity(leaf)] = leaf
    return found


def size_of(value: LocalShard | Tensor) -> int:
    """Return the bytes that a tensor, or this rank's shard of one, takes in the buffer."""
    count = value.stop - value.start if isinstance(value, LocalShard) else value.numel()
    return round_up(count * value.dtype.itemsize, _ALIGNMENT)


def why_no_room(size: int, pools: Sequence[MemoryPool]) -> str | None:
    """Return why this rank has no room for a copy of ``size`` bytes beside what a step needs, or else ``None``."""
    if not pools:
        return None
    has_host_budget = any(pool.given[HOST] for pool in pools)
    if not has_host_budget and any(pool.held[DISK, "total"] for pool in pools):
        return "the state is offloaded to disk, and no host_memory says that a copy of it may be held"
    first_pool = pools[0]  # Any pool tells the use and the limit for all models of the rank.
    tiers = (HOST, DEVICE) if first_pool.in_host_memory else (HOST,)
    needed = first_pool.used(HOST) + size
    for pool, tier, kind in itertools.product(pools, tiers, _TRANSIENT_KINDS):
        needed += pool.peak[tier, kind] - pool.held[tier, kind]
    if needed > first_pool.limit(HOST):
        limit = format_bytes(first_pool.limit(HOST))
        return f"with a copy of its shard a rank needs {format_bytes(needed)}, and host_memory is {limit}"
    return None


def allocate(size: int, pools: Sequence[MemoryPool]) -> Tensor:
    """Return the buffer for the copy, which counts as the first pool's host memory while it lives."""
    with torch.inference_mode(False):
        buffer = host_tensor(size, torch.uint8)
    if pools:
        pools[0].count(HOST, "buffers", size)
        weakref.finalize(buffer.untyped_storage(), pools[0].count, HOST, "buffers", -size)
    return buffer


def stage(checkpoint: StateDict, is_saving_rank: bool, tensors: Tensors, buffer: Tensor) -> StateDict:
    """Return a copy of what this rank will write, with the large ``tensors`` in ``buffer``.

    Training waits for this, so all serializing is left to the thread that writes.
    """
    copies: Tensors = {}
    offset = 0
    for key, value in tensors.items():
        source = value.read() if isinstance(value, LocalShard) else value
        source = source.detach()
        target = buffer[offset : offset + size_of(value)].view(value.dtype)[: source.numel()]
        if isinstance(value, LocalShard):
            target.copy_(source)
            copies[key] = dataclasses.replace(value, read=target.detach)
        else:
            copies[key] = own_storage(target).view(source.shape).copy_(source)
        offset += size_of(value)

    def copied(_: Keys, leaf: T) -> T | Tensor | LocalShard | None:
        if isinstance(leaf, LocalShard):
            return copies.get(leaf, leaf)
        if not is_saving_rank or leaf is None:
            return None
        if not is_dense(leaf):
            return copy.deepcopy(leaf)
        return copies[identity(leaf)] if leaf.numel() > SMALL else leaf.detach().to("cpu", copy=True)

    state, extras = split_extras(checkpoint, "The checkpoint")  # Training does not change the extras: no copy.
    state = rebuild(state, copied)
    return with_extras(state, extras) if extras else state
