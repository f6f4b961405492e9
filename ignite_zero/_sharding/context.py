"""What the chunks of one model have in common."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import torch

from ignite_zero._comm.group import RankGroup
from ignite_zero._comm.request import digest
from ignite_zero._comm.transport import Job, Transport
from ignite_zero._memory.pool import MemoryPool
from ignite_zero._memory.tiers import DEVICE
from ignite_zero._memory.weights import WeightShard
from ignite_zero._sharding.planner import Choice


@functools.lru_cache(maxsize=1 << 16)
def _tag(verb: str, model_number: int, chunk_index: int) -> int:
    """Return the number that tells one transfer's messages from another's. Tags below 2 are kept for other uses."""
    return 2 + digest(verb, model_number, chunk_index) % (1 << 30)


@dataclasses.dataclass(frozen=True)
class Backend:
    """The parts that depend on the kind of device, and on where the ranks are.

    Args:
        mapped_shard: given a length and a dtype, returns a shard that other ranks map, or ``None`` if they copy it.
        after_step: called when a step has ended.
        sums_small_gradients: whether small gradients that wait for their reduce should be moved into one buffer.
    """

    transport: Transport
    mapped_shard: Callable[[MemoryPool, int, torch.dtype], WeightShard | None] = lambda *_: None
    after_step: Callable[[], None] = lambda: None
    sums_small_gradients: bool = False


class ChunkContext:
    """One model's settings, ranks and memory. It refers to no chunk: see Note [Who owns what].

    Attributes:
        number: the model's number among the services of its process group.
        primary: whether this rank is in the first of the sharding groups that replicate each other.
        chunk_size: the number of elements that the model's chunks aim at.
        owner: a weak reference to the ``ShardedModel``.
        alive: false once the model is an ordinary one again.
    """

    def __init__(self, choice: Choice, group: RankGroup, device: torch.device, backend: Backend, number: int):
        self.config = choice.config
        self.group = group
        self.device = device
        self.backend = backend
        self.number = number
        self.transport = backend.transport
        self.primary = group.rank < self.transport.size
        self.pool = MemoryPool(choice.config, device, group.neighbours, choice.is_automatic)
        self.chunk_size = 0
        self.alive = True
        self.owner: Callable[[], Any] = lambda: None
        self._lock = group.coordinator.lock
        self._streams = self.pool.streams

    def __enter__(self) -> None:
        """Act on the model from one thread at a time, and on the compute stream."""
        self._lock.acquire()
        if self._streams.real:
            self._streams.__enter__()

    def __exit__(self, *_: object) -> None:
        try:
            if self._streams.real:
                self._streams.__exit__()
        finally:
            self._lock.release()

    def job(self, index: int, name: str, verb: str) -> Job:
        """Return the description of a transfer for the chunk with this index and name."""
        scratch = functools.partial(self.pool.lease, DEVICE, "buffers")
        return Job(f"the {verb} of {name}", _tag(verb, self.number, index), scratch, self.pool.streams.aside)

    def check_alive(self) -> None:
        if not self.alive:
            raise RuntimeError(
                "This tensor, or the graph that it is in, dates from before destroy() or unshard(). "
                "Take it from the model again, or clone() it beforehand."
            )
