"""Keeping a model's weights gathered while it generates text, which takes a forward for every token."""

import sys
import weakref
from collections.abc import Iterable
from types import FrameType

import torch
from torch import Tensor

from ignite_zero._memory.tiers import DEVICE, HOST, memory_runtime
from ignite_zero._sharding.chunk import Chunks
from ignite_zero._sharding.chunk_kinds import ShardedChunk
from ignite_zero._sharding.context import ChunkContext
from ignite_zero._sharding.gatherer import Gatherer

_CALLS_IN_A_LOOP = 3  # a reference model may be called twice in a training step
_CALLS_PER_MEETING = 8  # a rank that has all weights ends only one of this many forwards with a fence
_TOKEN_DTYPES = (torch.int64, torch.int32)
_generating: weakref.WeakSet["Generation"] = weakref.WeakSet()


class Generation:
    """Notices that a model generates, and lifts the default cap for as long as all weights fit with room to spare.

    Each rank decides for itself. A rank with all weights still comes to a meeting now and then, to serve the others.

    Attributes:
        keeps_weights: whether a use of a gathered chunk may go without a meeting.
    """

    def __init__(self, context: ChunkContext, chunks: Chunks, gatherer: Gatherer) -> None:
        self._context = context
        self._chunks = chunks
        self._gatherer = gatherer
        self._calls = 0  # the forwards on tokens and without gradients since anything was last trained
        self.keeps_weights = False

    def note_call(self, inputs: Iterable[Tensor]) -> None:
        """Count a forward without gradients, if it may be one of a loop over tokens."""
        context = self._context
        if context.transport.size == 1 or context.config.lockstep:
            return
        in_generate = _is_inside_generate()
        if not (in_generate or any(tensor.dtype in _TOKEN_DTYPES for tensor in inputs)):
            self._set(False)
            return
        self._calls += 1
        _generating.add(self)
        if self._calls >= _CALLS_IN_A_LOOP or self.keeps_weights or in_generate:
            self._set(self._fits())

    def may_skip_fence(self) -> bool:
        """Return whether this forward may end without a meeting."""
        return self.keeps_weights and self._calls % _CALLS_PER_MEETING != 0

    @staticmethod
    def end_all() -> None:
        """Give the memory of every model back, because training goes on."""
        while _generating:
            generation = _generating.pop()
            generation._calls = 0
            generation._set(False)

    def _set(self, keeps_weights: bool) -> None:
        if self.keeps_weights and not keeps_weights and not self._gatherer.keeps:
            with self._context:
                self._gatherer.release_cached()
                self._context.pool.drop_cache()
        self.keeps_weights = keeps_weights
        self._gatherer.is_lifted = keeps_weights

    def _fits(self) -> bool:
        """Return whether all weights may stay gathered, beside a key-value cache that grows.

        With all weights gathered, as much memory again must be free to begin keeping them, and a quarter to go on.
        """
        sharded = [chunk for chunk in self._chunks.values() if isinstance(chunk, ShardedChunk)]
        if not self._gatherer.may_hold(sum(chunk.numel for chunk in sharded)):
            return False
        total = sum(chunk.full_length * chunk.dtype.itemsize for chunk in sharded)
        missing = sum(chunk.full_length * chunk.dtype.itemsize for chunk in sharded if chunk.lease is None)
        left = self._free_bytes() - missing
        return left >= (total / 4 if self.keeps_weights else total)

    def _free_bytes(self) -> float:
        pool = self._context.pool
        device = self._context.device
        if pool.in_host_memory:
            return min(pool.free(DEVICE), pool.free(HOST))
        runtime = memory_runtime(device)
        if runtime is None:
            return 0
        cached = runtime.memory_reserved(device) - runtime.memory_allocated(device)
        return min(pool.free(DEVICE), runtime.mem_get_info(device)[0] + cached)


def _is_inside_generate() -> bool:
    """Return whether a function named ``generate`` is running, so that the first token's weights can be kept too."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_code.co_name != "generate":
        frame = frame.f_back
    return frame is not None
