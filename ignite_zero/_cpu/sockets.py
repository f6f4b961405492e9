"""The transport for CPU ranks that share no memory: messages to each peer."""

from collections.abc import Iterable

from torch import Tensor

from ignite_zero._comm.contribution import Contribution
from ignite_zero._comm.group import RankGroup
from ignite_zero._comm.link import Message
from ignite_zero._comm.streams import Transfer
from ignite_zero._comm.transport import Job, Scratch, Transport

_Addressed = tuple[int, Tensor]  # a peer, and what goes to it or comes from it


class Sockets(Transport):
    """gloo's own collectives take three times as long, and make temporary copies."""

    def __init__(self, group: RankGroup, ranks: list[int]) -> None:
        super().__init__(group, ranks)
        self._link = group.connection.data_link(group.timeout)

    def gather(self, shard: Tensor, full: Tensor | None, job: Job) -> Transfer:
        lease = None
        if full is None:
            lease = job.scratch(self.size * shard.nbytes)
            full = lease.view(shard.dtype, self.size * len(shard))
        rows = full.view(self.size, -1)
        messages = self._post([(peer, rows[peer]) for peer in self.peers], [(peer, shard) for peer in self.peers], job)
        rows[self.index].copy_(shard)
        return Transfer(lambda lease=lease: self._finish(messages, job))  # type: ignore[misc]

    def reduce(self, mine: Contribution, out: Tensor, job: Job) -> Transfer:
        """Large tensors are sent from where they are and arrive where they belong, so one pass makes their sum."""
        length, weight = len(out), mine.weight
        spans = [mine.split(index * length, (index + 1) * length) for index in range(self.size)]
        views = {span: mine.view_of(span, out.dtype) for row in spans for span in row}
        places = dict(zip(spans[self.index], out.split_with_sizes([len(span) for span in spans[self.index]])))
        for span, place in places.items():
            if (values := views[span]) is not None and values.data_ptr() == place.data_ptr():
                views[span] = None  # a message must not arrive on top of it
        spare = (len(self.peers) - 1) * length + sum(len(span) for span in views if views[span] is None)
        lease = job.scratch(spare * out.element_size())
        scratch = lease.view(out.dtype, spare)

        def take(span: range) -> Tensor:
            nonlocal scratch
            taken, scratch = scratch[: len(span)], scratch[len(span) :]
            return taken

        def outgoing(span: range) -> Tensor:
            if (values := views[span]) is None:
                mine.write(values := take(span), span.start, weighted=False)
            return values

        inbox = [
            (peer, span, place if peer == self.peers[0] and views[span] is not None else take(span))
            for peer in self.peers
            for span, place in places.items()
        ]
        outbox = ((peer, outgoing(span)) for peer in self.peers for span in spans[peer])
        messages = self._post([(peer, row) for peer, _, row in inbox], outbox, job)
        for span, place in places.items():
            if views[span] is None:
                mine.write(place, span.start)

        def finish(lease: Scratch = lease) -> None:
            self._finish(messages, job)
            for _, span, row in inbox:
                if row is places[span] and (own := views[span]) is not None:  # addr_ weights both terms in one pass
                    row.view(1, -1).addr_(row.new_ones(1), own, beta=weight, alpha=weight)
                else:
                    places[span].add_(row, alpha=weight)

        return Transfer(finish)

    def _post(self, inbox: Iterable[_Addressed], outbox: Iterable[_Addressed], job: Job) -> list[Message]:
        link = self._link
        with self.group.waiting_for(job.label):
            messages = [link.receive(row, self.ranks[peer], job.tag) for peer, row in inbox]
            return messages + [link.send(row, self.ranks[peer], job.tag) for peer, row in outbox]

    def _finish(self, messages: list[Message], job: Job) -> None:
        with self.group.waiting_for(job.label) as seconds:
            self._link.finish(messages, seconds)
