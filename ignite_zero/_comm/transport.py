"""The ways to carry out a gather and a reduce. All ranks call them in the same order, which the meeting ensures."""

import abc
import contextlib
from collections.abc import Callable
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from ignite_zero._comm.communicator import Communicator
from ignite_zero._comm.contribution import Contribution
from ignite_zero._comm.group import RankGroup
from ignite_zero._comm.streams import Transfer


class Scratch(Protocol):
    """Memory that stays reserved for as long as this object lives."""

    def view(self, dtype: torch.dtype, numel: int) -> Tensor: ...


class Job(NamedTuple):
    """What a transport is told about one transfer."""

    label: str
    tag: int  # tells one transfer from another, should ranks break the promise of lockstep
    scratch: Callable[[int], Scratch]
    aside: Callable[[], contextlib.AbstractContextManager[object]] = contextlib.nullcontext  # enters a side stream


class Transport(abc.ABC):
    """Moves flat tensors that are cut into equal shards, one for each of ``ranks``."""

    overlaps = True  # whether a transfer goes on while this rank computes
    narrows = False  # whether it sends a contribution in its ``narrow`` dtype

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

    def warm_up(self, length: int, dtype: torch.dtype, reduces: bool, job: Job) -> None:  # noqa: B027
        """Prepare to gather shards of ``length`` elements, and if it ``reduces``, to reduce their gradients."""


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

    def __init__(self, group: RankGroup, ranks: list[int], communicator: Communicator) -> None:
        super().__init__(group, ranks)
        self._communicator = communicator
        self.narrows = communicator.one_host  # between hosts, an all-to-all sends more than a ring does in fp32

    def gather(self, shard: Tensor, full: Tensor | None, job: Job) -> Transfer:
        lease = None
        if full is None:
            lease = job.scratch(self.size * shard.nbytes)
            full = lease.view(shard.dtype, self.size * shard.numel())
        transfer = self._communicator.all_gather(full, shard, self.group, job.label)
        return Transfer(lambda lease=lease: transfer.wait())  # type: ignore[misc]

    def reduce(self, mine: Contribution, out: Tensor, job: Job) -> Transfer:
        """A reduce-scatter sums in the dtype that it sends. So 16-bit values go by an all-to-all, to be summed here."""
        dtype, numel, leases = mine.narrow or out.dtype, self.size * out.numel(), []
        weight = mine.weight * self.size if mine.narrow else mine.weight

        def scratch() -> Tensor:
            leases.append(job.scratch(numel * dtype.itemsize))
            return leases[-1].view(dtype, numel)

        if (sent := mine.view_of(range(numel), dtype)) is None:
            mine.write(sent := scratch(), 0, weighted=False)
        received = scratch() if mine.narrow else None
        if received is None:
            transfer = self._communicator.reduce_scatter(out, sent, self.group, job.label)
        else:
            transfer = self._communicator.all_to_all(received, sent, self.group, job.label)

        def finish() -> None:
            transfer.wait()
            if received is not None:  # on a GPU, a mean costs no more than a sum, and saves the pass below
                torch.mean(received.view(self.size, -1), 0, dtype=out.dtype, out=out)
            if weight != 1:
                out.mul_(weight)
            leases.clear()

        return Transfer(finish)

    def warm_up(self, length: int, dtype: torch.dtype, reduces: bool, job: Job) -> None:
        """NCCL picks an algorithm by size, and connects it and allocates for it at its first use.

        In the first step that would wait for other ranks without a timeout, and need memory that activations hold.
        """
        communicator = self._communicator
        collectives: list[tuple[Callable[..., Transfer], torch.dtype, int, int]] = []
        collectives.append((communicator.all_gather, dtype, self.size, 1))
        if reduces:
            collectives.append((communicator.reduce_scatter, torch.float32, 1, self.size))
        if reduces and self.narrows and dtype.itemsize == 2:
            collectives.append((communicator.all_to_all, dtype, self.size, self.size))
        for collective, sent_dtype, target_shards, source_shards in collectives:
            nbytes = length * sent_dtype.itemsize
            if not communicator.is_first_use(collective.__name__, self.size * nbytes):
                continue
            target = job.scratch(target_shards * nbytes)
            source = job.scratch(source_shards * nbytes)
            zeros = source.view(sent_dtype, source_shards * length).zero_()
            collective(target.view(sent_dtype, target_shards * length), zeros, self.group, job.label).wait()
            del target, source, zeros


class Replicated(Transport):
    """Shards within a group. Gradients are then summed across the groups, which hold the same shards."""

    def __init__(self, within: Transport, across: Transport) -> None:
        super().__init__(within.group, within.ranks)
        self._within, self._across, self.overlaps, self.narrows = within, across, within.overlaps, within.narrows

    def gather(self, shard: Tensor, full: Tensor | None, job: Job) -> Transfer:
        return self._within.gather(shard, full, job)

    def reduce(self, mine: Contribution, out: Tensor, job: Job) -> Transfer:
        # Every leg is launched here. Left to a later wait, ranks might launch them in different orders.
        within, own = self._within.reduce(mine, out, job), out.view(self._across.size, -1)[self._across.index]
        with job.aside():
            within.wait()
            self._across.reduce(Contribution.of(out), own, job).wait()
            return self._across.gather(own, out, job)

    def warm_up(self, length: int, dtype: torch.dtype, reduces: bool, job: Job) -> None:
        self._within.warm_up(length, dtype, reduces, job)
        if reduces:
            self._across.warm_up(length // self._across.size, torch.float32, reduces, job)
