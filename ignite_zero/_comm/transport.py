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
    """What a transport is told about one transfer.

    Attributes:
        label: names the transfer in errors.
        tag: tells one transfer from another, in case ranks break the promise of ``lockstep``.
        scratch: returns temporary memory of that many bytes.
        aside: returns a context in which work goes to a side stream.
    """

    label: str
    tag: int
    scratch: Callable[[int], Scratch]
    aside: Callable[[], contextlib.AbstractContextManager[object]] = contextlib.nullcontext


class Transport(abc.ABC):
    """Moves flat tensors that are cut into equal shards, one for each of ``ranks``.

    Attributes:
        index: this rank's place in ``ranks``, and so the number of its shard.
        peers: the places of the other ranks, starting with the next one.
    """

    overlaps = True  # whether a transfer goes on while this rank computes
    narrows = False  # whether a contribution travels in its ``narrow`` dtype

    def __init__(self, group: RankGroup, ranks: list[int]) -> None:
        self.group = group
        self.ranks = ranks
        self.index = ranks.index(group.rank)
        self.size = len(ranks)
        self.peers = [(self.index + step) % self.size for step in range(1, self.size)]

    @abc.abstractmethod
    def gather(self, shard: Tensor, full: Tensor | None, job: Job) -> Transfer:
        """Fill ``full``, of which ``shard`` may be a slice. A rank that only serves passes ``None``."""

    @abc.abstractmethod
    def reduce(self, mine: Contribution, out: Tensor, job: Job) -> Transfer:
        """Set ``out`` to this rank's shard of the sum of all contributions. ``out`` may be that part of ``mine``."""

    def warm_up(self, length: int, dtype: torch.dtype, reduces: bool, job: Job) -> None:  # noqa: B027
        """Prepare to gather shards of ``length`` elements, and if it ``reduces``, to reduce their gradients."""


class Alone(Transport):
    """The transport of a single rank, which only copies."""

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
        return transfer if lease is None else transfer.holding(lease)

    def reduce(self, mine: Contribution, out: Tensor, job: Job) -> Transfer:
        """Send 16-bit values by an all-to-all and sum them here, since a reduce-scatter would sum in 16 bits."""
        dtype = mine.narrow or out.dtype
        numel = self.size * out.numel()
        weight = mine.weight * self.size if mine.narrow else mine.weight  # an all-to-all ends in a mean, not a sum
        leases = []

        def scratch() -> Tensor:
            leases.append(job.scratch(numel * dtype.itemsize))
            return leases[-1].view(dtype, numel)

        sent = mine.view_of(range(numel), dtype)
        if sent is None:
            sent = scratch()
            mine.write(sent, 0, weighted=False)
        received = scratch() if mine.narrow else None
        if received is None:
            transfer = self._communicator.reduce_scatter(out, sent, self.group, job.label)
        else:
            transfer = self._communicator.all_to_all(received, sent, self.group, job.label)

        def finish() -> None:
            transfer.wait()
            if received is not None:  # on a GPU, a mean costs no more than a sum, and usually makes ``weight`` 1
                torch.mean(received.view(self.size, -1), 0, dtype=out.dtype, out=out)
            if weight != 1:
                out.mul_(weight)
            leases.clear()

        return Transfer(finish)

    def warm_up(self, length: int, dtype: torch.dtype, reduces: bool, job: Job) -> None:
        """Run each collective once at this size, on zeros.

        NCCL picks an algorithm by size, and connects and allocates at the algorithm's first use. In the first step
        that would wait for other ranks without a timeout, and need memory that activations hold.
        """
        communicator = self._communicator
        # Each collective, with the dtype that it sends, and the number of shards in its target and in its source.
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
            del target, source, zeros  # so that the next collective can have the memory


class Replicated(Transport):
    """The transport for ``shard_size``: ranks form groups, and all groups hold the same shards.

    A gather stays ``within`` a group. A reduce is followed by a sum ``across`` the ranks that hold the same shard.
    """

    def __init__(self, within: Transport, across: Transport) -> None:
        super().__init__(within.group, within.ranks)
        self._within = within
        self._across = across
        self.overlaps = within.overlaps
        self.narrows = within.narrows

    def gather(self, shard: Tensor, full: Tensor | None, job: Job) -> Transfer:
        return self._within.gather(shard, full, job)

    def reduce(self, mine: Contribution, out: Tensor, job: Job) -> Transfer:
        # All three transfers start here. If a later wait started them, ranks might do so in different orders.
        within = self._within.reduce(mine, out, job)
        own = out.view(self._across.size, -1)[self._across.index]
        with job.aside():
            within.wait()
            self._across.reduce(Contribution.of(out), own, job).wait()
            return self._across.gather(own, out, job)

    def warm_up(self, length: int, dtype: torch.dtype, reduces: bool, job: Job) -> None:
        self._within.warm_up(length, dtype, reduces, job)
        if reduces:
            self._across.warm_up(length // self._across.size, torch.float32, reduces, job)
