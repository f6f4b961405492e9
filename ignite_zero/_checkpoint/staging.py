"""The copy of a rank's share that an asynchronous save writes while training changes the original."""

from __future__ import annotations

import contextlib
import dataclasses
import mmap
import weakref
from collections.abc import Sequence

import torch
from torch import Tensor

from ignite_zero._checkpoint.writer import Share
from ignite_zero._config import format_bytes
from ignite_zero._memory.account import Account
from ignite_zero._memory.tiers import DEVICE, DISK, HOST
from ignite_zero._model.parts import Part

_ALIGNMENT = 64
_COMING_AND_GOING = ("gradients", "gathered", "activations")


def _parts(share: Share) -> set[Part]:
    return {value for _, value in share.items.values() if isinstance(value, Part) and value.start < value.stop}


def _room(part: Part) -> int:
    return -(-(part.stop - part.start) * part.dtype.itemsize // _ALIGNMENT) * _ALIGNMENT


def size_of(share: Share) -> int:
    return sum(map(_room, _parts(share)))


def obstacle(size: int, accounts: Sequence[Account]) -> str | None:
    """Why this rank has no room for a copy of ``size`` bytes beside what a step needs, if it has none."""
    if not accounts:
        return None
    first = accounts[0]
    if not any(each.given[HOST] for each in accounts) and any(each.held[DISK, "total"] for each in accounts):
        return "the state is offloaded to disk, and no host_memory says that a copy of it may be held"
    kinds = [(tier, kind) for tier in (HOST, DEVICE)[: 1 + first.in_host_memory] for kind in _COMING_AND_GOING]
    returning = sum(each.peak[kind] - each.held[kind] for each in accounts for kind in kinds)
    needed = first.used(HOST) + returning + size
    if needed > first.limit(HOST):
        limit = format_bytes(first.limit(HOST))
        return f"with a copy of its shard a rank needs {format_bytes(needed)}, and host_memory is {limit}"
    return None


def allocate(size: int, accounts: Sequence[Account]) -> Tensor:
    """Memory straight from the system, so that it returns there. Huge pages make its first filling faster."""
    flags = {"flags": mmap.MAP_PRIVATE} if hasattr(mmap, "MAP_PRIVATE") else {}
    memory = mmap.mmap(-1, max(size, 1), **flags)
    with contextlib.suppress(AttributeError, OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)
    for account in accounts[:1]:
        account.count(HOST, "buffers", size)
        weakref.finalize(memory, account.count, HOST, "buffers", -size)
    with torch.inference_mode(False):
        return torch.frombuffer(memory, dtype=torch.uint8)


def stage(share: Share, buffer: Tensor) -> Share:
    """The same share, reading from a copy in ``buffer``."""
    copies: dict[Part, Part] = {}
    position = 0
    for part in _parts(share):
        copy = buffer[position : position + _room(part)].view(part.dtype)[: part.stop - part.start]
        copy.copy_(part.read().detach())
        copies[part] = dataclasses.replace(part, read=copy.detach)
        position += _room(part)
    items = {
        name: (keys, copies.get(value, value) if isinstance(value, Part) else value)
        for name, (keys, value) in share.items.items()
    }
    return Share(items, share.structure)
