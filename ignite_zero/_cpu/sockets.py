"""The transport for CPU ranks that share no memory: messages to each peer."""

from collections.abc import Iterable, Iterator

from torch import Tensor

from ignite_zero._comm.contribution import Contribution
from ignite_zero._comm.group import RankGroup
from ignite_zero._comm.link import Message
from ignite_zero._comm.streams import Transfer
from ignite_zero._comm.transport import Job, Scratch, Transport

_Addressed = tuple[int, Tensor]  # a peer, and what goes to it or comes from it


class Sockets(Transport):
    """A transport that sends messages itself: gloo's collectives take three times as long, and make copies."""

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

        def finish(keep_reserved: Scratch | None = lease) -> None:
            self._finish(messages, job)

        return Transfer(finish)

    def reduce(self, mine: Contribution, out: Tensor, job: Job) -> Transfer:
        """Send each peer this rank's values for its shard, and sum what arrives in ``out``.

        A shard travels in spans. A large gradient is a span of its own, and is sent from where it lies. The first
        peer's values for such a span arrive straight in ``out``, so that one pass over the memory makes the sum.
        """
        length = out.numel()
        spans_by_rank = [mine.split(index * length, (index + 1) * length) for index in range(self.size)]
        own_spans = spans_by_rank[self.index]
        totals = dict(zip(own_spans, out.split_with_sizes([len(span) for span in own_spans])))

        # This rank's values for each span, or None if they have to be written out first.
        views = {span: mine.view_of(span, out.dtype) for spans in spans_by_rank for span in spans}
        for span, total in totals.items():
            view = views[span]
            if view is not None and view.data_ptr() == total.data_ptr():
                views[span] = None  # the values lie in ``out``, and a message must not arrive on top of them

        # Scratch holds the shards of all peers but the first, and one more copy of each span that has no view.
        scratch_numel = (len(self.peers) - 1) * length + sum(len(span) for span in views if views[span] is None)
        lease = job.scratch(scratch_numel * out.element_size())
        unused_scratch = lease.view(out.dtype, scratch_numel)

        def take_scratch(span: range) -> Tensor:
            nonlocal unused_scratch
            taken = unused_scratch[: len(span)]
            unused_scratch = unused_scratch[len(span) :]
            return taken

        def outgoing() -> Iterator[_Addressed]:
            """Yield each message as soon as it is ready, so that it travels while the next one is written."""
            for peer in self.peers:
                for span in spans_by_rank[peer]:
                    values = views[span]
                    if values is None:
                        values = take_scratch(span)
                        mine.write(values, span.start, weighted=False)
                    yield peer, values

        incoming: list[tuple[int, range, Tensor]] = []
        for peer in self.peers:
            for span, total in totals.items():
                arrives_in_out = peer == self.peers[0] and views[span] is not None
                incoming.append((peer, span, total if arrives_in_out else take_scratch(span)))
        messages = self._post([(peer, received) for peer, _, received in incoming], outgoing(), job)
        for span, total in totals.items():
            if views[span] is None:
                mine.write(total, span.start)

        weight = mine.weight

        def finish(keep_reserved: Scratch = lease) -> None:
            self._finish(messages, job)
            for _, span, received in incoming:
                total = totals[span]
                own_values = views[span]
                if received is total and own_values is not None:
                    # total = weight * total + weight * own_values, which addr_ computes in one pass
                    total.view(1, -1).addr_(total.new_ones(1), own_values, beta=weight, alpha=weight)
                else:
                    total.add_(received, alpha=weight)

        return Transfer(finish)

    def _post(self, inbox: Iterable[_Addressed], outbox: Iterable[_Addressed], job: Job) -> list[Message]:
        """Start all receives and then all sends, and return them."""
        link = self._link
        with self.group.waiting_for(job.label):
            messages = [link.receive(row, self.ranks[peer], job.tag) for peer, row in inbox]
            return messages + [link.send(row, self.ranks[peer], job.tag) for peer, row in outbox]

    def _finish(self, messages: list[Message], job: Job) -> None:
        with self.group.waiting_for(job.label) as seconds:
            self._link.finish(messages, seconds)
