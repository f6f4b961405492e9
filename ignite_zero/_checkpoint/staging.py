"""The copy of a rank's state that an asynchronous save writes while training changes the original."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import mmap
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ignite_zero import _tree
from ignite_zero._checkpoint.boxes import alone
from ignite_zero._checkpoint.format import split_extras, with_extras
from ignite_zero._checkpoint.writer import SMALL, identity, is_dense
from ignite_zero._memory.pool import MemoryPool
from ignite_zero._memory.tiers import DEVICE, DISK, HOST
from ignite_zero._sharding.shards import LocalShard
from ignite_zero._sizes import format_bytes

Bulk = dict[Any, LocalShard | Tensor]
_ALIGNMENT = 64
_COMING_AND_GOING = ("gradients", "gathered", "activations")


def bulk_of(checkpoint: Mapping[str, Any], leading: bool) -> Bulk:
    """What goes into the buffer, by an identity that tied tensors share."""
    found: Bulk = {}
    for _, leaf in _tree.leaves(checkpoint):
        if isinstance(leaf, LocalShard) and leaf.start < leaf.stop:
            found[leaf] = leaf
        elif leading and is_dense(leaf) and leaf.numel() > SMALL:
            found[identity(leaf)] = leaf
    return found


def _room(value: LocalShard | Tensor) -> int:
    count = value.stop - value.start if isinstance(value, LocalShard) else value.numel()
    return -(-count * value.dtype.itemsize // _ALIGNMENT) * _ALIGNMENT


def size_of(bulk: Bulk) -> int:
    return sum(map(_room, bulk.values()))


def obstacle(size: int, pools: Sequence[MemoryPool]) -> str | None:
    """Why this rank has no room for a copy of ``size`` bytes beside what a step needs, if it has none."""
    if not pools:
        return None
    first = pools[0]
    if not any(each.given[HOST] for each in pools) and any(each.held[DISK, "total"] for each in pools):
        return "the state is offloaded to disk, and no host_memory says that a copy of it may be held"
    kinds = [(tier, kind) for tier in (HOST, DEVICE)[: 1 + first.in_host_memory] for kind in _COMING_AND_GOING]
    returning = sum(each.peak[kind] - each.held[kind] for each in pools for kind in kinds)
    needed = first.used(HOST) + returning + size
    if needed > first.limit(HOST):
        limit = format_bytes(first.limit(HOST))
        return f"with a copy of its shard a rank needs {format_bytes(needed)}, and host_memory is {limit}"
    return None


def allocate(size: int, pools: Sequence[MemoryPool]) -> Tensor:
    """Memory straight from the system, so that it returns there. Huge pages make its first filling faster."""
    flags = {"flags": mmap.MAP_PRIVATE} if hasattr(mmap, "MAP_PRIVATE") else {}
    memory = mmap.mmap(-1, max(size, 1), **flags)
    with contextlib.suppress(AttributeError, OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)
    for pool in pools[:1]:
        pool.count(HOST, "buffers", size)
        weakref.finalize(memory, pool.count, HOST, "buffers", -size)
    with torch.inference_mode(False):
        return torch.frombuffer(memory, dtype=torch.uint8)


def stage(checkpoint: Mapping[str, Any], leading: bool, bulk: Bulk, buffer: Tensor) -> Mapping[str, Any]:
    """A copy of what this rank will write. Training waits for this, so all serializing is left to the thread."""
    copies: Bulk = {}
    position = 0
    for key, value in bulk.items():
        source = (value.read() if isinstance(value, LocalShard) else value).detach()
        target = buffer[position : position + _room(value)].view(value.dtype)[: source.numel()]
        if isinstance(value, LocalShard):
            copies[key] = dataclasses.replace(value, read=target.copy_(source).detach)
        else:
            copies[key] = alone(target).view(source.shape).copy_(source)
        position += _room(value)

    def copied(_: _tree.Keys, leaf: Any) -> Any:
        if isinstance(leaf, LocalShard):
            return copies.get(leaf, leaf)
        if not leading or leaf is None:
            return None
        if not is_dense(leaf):
            return copy.deepcopy(leaf)
        return copies[identity(leaf)] if leaf.numel() > SMALL else leaf.detach().to("cpu", copy=True)

    state, extras = split_extras(checkpoint, "The checkpoint")  # The extras belong to this save alone.
    state = _tree.rebuild(state, copied)
    return with_extras(state, extras) if extras else state
