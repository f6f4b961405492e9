"""What every kind of update shares: which parameters it changes, and the order in which it goes through their chunks.

An update calls ``begin_update``, ``in_turn`` and ``finish_update``, on all ranks at once and after the last reduce has
finished. It takes a chunk at a time, so that offloaded state streams through a few buffers.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence

import torch

from ignite_zero._optim.bucket import Bucket, ParamEntry

Work = Mapping[Bucket, Sequence[ParamEntry]]  # the parameters whose weights an update may change


def work_with_gradients(buckets: Sequence[Bucket]) -> Work:
    """Return the parameters that have a gradient."""
    work = {}
    for bucket in buckets:
        entries = bucket.with_gradient()
        if entries:
            work[bucket] = entries
    return work


def trained_work(buckets: Sequence[Bucket], also: Collection[ParamEntry] = ()) -> Work:
    """Return the parameters that are not frozen, and those in ``also``.

    Some optimizers change a parameter even if it has no gradient.
    """
    work = {}
    for bucket in buckets:
        entries = [
            entry
            for entry in bucket.listed()
            if entry.parameter.requires_grad or bucket.has_gradient(entry) or entry in also
        ]
        if entries:
            work[bucket] = entries
    return work


def begin_update(work: Work) -> list[Bucket]:
    """Make the chunks ready to change, and return the buckets in the order to update them.

    That is the order in which their gradients arrive, so that the host updates offloaded chunks while the device is
    still in backward: from the last chunk to the first, and then the persistent ones, which span the whole model.
    """
    for bucket in work:
        if not bucket.chunk.pins:
            bucket.chunk.release()
        bucket.chunk.thaw()
    last_to_first = list(work)[::-1]
    persistent = [bucket for bucket in last_to_first if bucket.chunk.persistent]
    return [bucket for bucket in last_to_first if not bucket.chunk.persistent] + persistent


def in_turn(batches: Sequence[Sequence[Bucket]]) -> Iterator[Sequence[Bucket]]:
    """Yield each batch, with the state of the next on its way. Gather a batch's weights once it has been updated."""
    for position, batch in enumerate(batches):
        for coming in batches[position : position + 2]:
            coming[0].prefetch()
        yield batch
        for bucket in batch:
            bucket.chunk.refresh_full_buffer()
        first = batch[0]
        first.sharded.pool.moment(f"update {first.chunk.members[0].name}")


def one_by_one(buckets: Sequence[Bucket]) -> Iterator[Bucket]:
    """Yield each bucket as ``in_turn`` yields a batch."""
    for (bucket,) in in_turn([[bucket] for bucket in buckets]):
        yield bucket


def finish_update(work: Work) -> None:
    """Count the change, so that autograd refuses a backward through an earlier graph, as it does in plain PyTorch."""
    parameters = []
    for bucket, entries in work.items():
        bucket.chunk.refresh_recast_parameters()
        bucket.chunk.wait()
        for entry in entries:
            parameters.append(entry.parameter)
            entry.member.edits.skip_version()
    torch.autograd.graph.increment_version(parameters)
