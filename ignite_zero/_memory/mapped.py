"""A shard of weights that the other ranks of the host map, so that a gather copies nothing."""

from __future__ import annotations

import contextlib
import enum
from collections.abc import Iterator

import torch
from torch import Tensor

from ignite_zero import _torch
from ignite_zero._config import ZeroConfig
from ignite_zero._memory.account import Account, Buffer
from ignite_zero._memory.store import Store
from ignite_zero._memory.tiers import DEVICE, HOST, Block, host_tensor
from ignite_zero._transfer.region import Region, blank, can_open_more
from ignite_zero._transfer.shared_memory import SharedMemory
from ignite_zero._transfer.transport import Job

_SMALLEST_BYTES = 2 << 20  # of a chunk; a smaller one is copied as quickly
_PAUSE = 32  # gathers before a shard that had to leave its region joins another, which costs several copies


def pays(config: ZeroConfig, chunk_bytes: int) -> bool:
    """The same on all ranks."""
    return chunk_bytes >= _SMALLEST_BYTES and not config.offload_params


class _Mapping(Buffer):
    """A full buffer that is mere addresses until it is mapped or written to."""


class _Word(enum.IntFlag):
    """What a rank says at a gather."""

    WILLING = 1
    INSIDE = 2
    TAKES = 4


class MappedStore(Store):
    """It starts in private memory, and moves into a region at a gather, on all ranks together.

    A rank that has to write while the region is mapped moves its shard out again, which takes no other rank's help.
    See Note [A mapping is a snapshot]. Gathers then copy, until the ranks make a new region.
    """

    def __init__(self, account: Account, numel: int, dtype: torch.dtype, transport: SharedMemory) -> None:
        super().__init__(account, "weights", numel, dtype, None)
        self._transport = transport
        self._region: Region | None = None
        self._pause = 1  # a model that is only being built, or is called once, would gain nothing

    def open(self, tier: str, read: bool = True, write: bool = False) -> Tensor:
        if write:
            self._make_writable()
        return super().open(tier, read, write)

    @contextlib.contextmanager
    def edit(self, start: int, stop: int, read: bool = True) -> Iterator[Tensor]:
        self._make_writable()
        with super().edit(start, stop, read) as elements:
            yield elements

    def free(self) -> None:
        super().free()
        self._region = None

    def reserve_mapping(self) -> Buffer | None:
        """A full buffer for ``map``, unless the gather is sure to copy. It counts as memory, which an edit makes it."""
        nbytes, account = self._transport.size * self.nbytes, self.account
        if self._willing() and (self._region or can_open_more()) and account.used(HOST) + nbytes <= account.limit(HOST):
            return _Mapping(account, self._block(blank(nbytes)), "gathered", cached=False)
        return None

    def map(self, target: Buffer | None, job: Job, in_call: bool) -> bool:
        """Called on all ranks at once, each with the buffer to fill or none. If it says no, the shards must be sent."""
        willing = self._willing() and (target is None or isinstance(target, _Mapping))
        self._pause -= in_call and self._pause > 0
        word = _Word.WILLING * willing | _Word.INSIDE * bool(self._region) | _Word.TAKES * bool(target)
        words = self._transport.poll(job, word)
        whole = all(each & _Word.INSIDE for each in words)
        if not all(each & _Word.WILLING for each in words):
            if self._region and not (whole or self._pins):  # it would keep the others' old shards in memory
                self._leave()
            return False
        if not (whole or self._join(job)):
            return False
        assert self._region is not None
        self._region.taken += sum(bool(each & _Word.TAKES) for each in words)
        if target:
            self._region.map_over(target.block.raw)
        return True

    def _willing(self) -> bool:
        """Not under a budget: leaving takes room for a second shard, at a moment that the other ranks have a say in."""
        return not (self._pause or self._pins or self.account.budgeted)

    def _join(self, job: Job) -> bool:
        self.account.drop_cache()  # the buffers that gathers have used so far
        region = self._transport.open_region(self.nbytes, job)
        if region is None:
            self._pause = _PAUSE
            return False
        self._move(region.shard)
        self._region = region
        self._transport.poll(job, 0)  # every shard is in place
        return True

    def _make_writable(self) -> None:
        if self._region and self._region.mapped:
            self._leave()

    def _leave(self) -> None:
        with _torch.plumbing():
            self._move(host_tensor(self.nbytes, torch.uint8))
        self._region, self._pause = None, _PAUSE

    def _move(self, raw: Tensor) -> None:
        raw.copy_(self.buffers[DEVICE].block.raw)
        self.derived.clear()
        del self.buffers[DEVICE]
        self.buffers[DEVICE] = Buffer(self.account, self._block(raw), self.kind, cached=False)

    def _block(self, raw: Tensor) -> Block:
        return Block(DEVICE, raw.nbytes, self.account.device, raw)
