"""The ways to carry out a gather and a reduce. All ranks call them in the same order, which the meeting ensures."""

import abc
from collections.abc import Callable
from typing import NamedTuple, Protocol

import torch
import torch.distributed as dist
from torch import Tensor

from ignite_zero import _torch
from ignite_zero._comm.contribution import Contribution
from ignite_zero._comm.group import RankGroup
from ignite_zero._comm.link import PeerLost
from ignite_zero._comm.streams import Transfer


class Scratch(Protocol):
    """Memory that stays reserved for as long as this object lives."""

    def view(self, dtype: torch.dtype, numel: int) -> Tensor: ...


class Job(NamedTuple):
    """What a transport is told about one transfer."""

    label: str
    tag: int  # tells one transfer from another, should ranks break the promise of lockstep
    scratch: Callable[[int], Scratch]


class Transport(abc.ABC):
    """Moves flat tensors that are cut into equal shards, one for each of ``ranks``."""

    overlaps = True  # whether a transfer goes on while this rank computes

    def __init__(self, group: RankGroup, ranks: list[int]) -> None:
        self.group, self.ranks = group, ranks
        self.index, self.size = ranks.index(group.rank), len(ranks)
        self.peers = [(self.index + step) % self.size for step in range(1, self.size)]

    @abc.abstractmethod
    def gather(self, shard: Tensor, full: Tensor | None, job: Job) -> Transfer:
        """Fill ``full``, of which ``shard`` may be a slice. A rank that only serves passes ``None``."""

    @abc.abstractmethod
    def reduce(self, mine: Contribution, out: Tensor, job: Job) -> Transfer:
        """Set ``out`` to this rank's shard of the sum of all contributions. It may be that part of ``mine``."""


class Alone(Transport):
    overlaps = False

    def gather(self, shard: Tensor, full: Tensor | None, job: Job) -> Transfer:
        if full is not None:
            full.copy_(shard)
        return Transfer()

    def reduce(self, mine: Contribution, out: Tensor, job: Job) -> Transfer:
        mine.write(out, 0)
        return Transfer()


class Collectives(Transport):
    """The backend's own all-gather and reduce-scatter. NCCL runs them on a side stream of the library's group."""

    def __init__(self, group: RankGroup, ranks: list[int], communicator: dist.ProcessGroup) -> None:
        super().__init__(group, ranks)
        self._communicator = communicator

    def gather(self, shard: Tensor, full: Tensor | None, job: Job) -> Transfer:
        lease = None
        if full is None:
            lease = job.scratch(self.size * shard.nbytes)
            full = lease.view(shard.dtype, self.size * len(shard))
        # As bytes, since backends do not carry every dtype.
        work = _torch.all_gather(full.view(torch.uint8), shard.view(torch.uint8), self._communicator, async_op=True)
        return self._transfer(work, job, lease)

    def reduce(self, mine: Contribution, out: Tensor, job: Job) -> Transfer:
        lease = job.scratch(self.size * out.nbytes)
        full = lease.view(out.dtype, self.size * len(out))
        mine.write(full, 0)
        if out.is_complex():
            out, full = out.view(out.real.dtype), full.view(out.real.dtype)
        return self._transfer(_torch.reduce_scatter(out, full, group=self._communicator, async_op=True), job, lease)

    def _transfer(self, work: dist.Work | None, job: Job, lease: Scratch | None) -> Transfer:
        def finish(lease: Scratch | None = lease) -> None:
            with self.group.waiting_for(job.label):
                try:
                    if work is not None:
                        work.wait()
                except RuntimeError as error:
                    raise PeerLost(self.ranks[peer] for peer in self.peers) from error

        return Transfer(finish)


class Replicated(Transport):
    """Shards within a group. Gradients are then summed across the groups, which hold the same shards."""

    def __init__(self, within: Transport, across: Transport) -> None:
        super().__init__(within.group, within.ranks)
        self._within, self._across, self.overlaps = within, across, within.overlaps

    def gather(self, shard: Tensor, full: Tensor | None, job: Job) -> Transfer:
        return self._within.gather(shard, full, job)

    def reduce(self, mine: Contribution, out: Tensor, job: Job) -> Transfer:
        # Every leg is launched here. Left to a later wait, ranks might launch them in different orders.
        self._within.reduce(mine, out, job).wait()
        own = out.view(self._across.size, -1)[self._across.index]
        self._across.reduce(Contribution.of(out), own, job).wait()
        return self._across.gather(own, out, job)
