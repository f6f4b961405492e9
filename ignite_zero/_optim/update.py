"""The update itself, a chunk at a time, so that offloaded state streams through a few buffers."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ignite_zero import _torch
from ignite_zero._chunks.chunk import Chunk
from ignite_zero._chunks.owner import Owner
from ignite_zero._memory.account import Buffer
from ignite_zero._memory.store import Store
from ignite_zero._memory.tiers import DEVICE
from ignite_zero._optim import inner
from ignite_zero._optim.bucket import Bucket, Entry
from ignite_zero._optim.inner import Kind
from ignite_zero._transfer.contribution import Contribution


def update(optimizer: torch.optim.Optimizer, kind: Kind, buckets: Sequence[Bucket]) -> None:
    """Called on all ranks at once, after the last reduce has landed."""
    due = [bucket for bucket in buckets if bucket.chunk.gradients.reduced & bucket.members]
    for bucket in due:
        if not bucket.chunk.pins:
            bucket.chunk.release()
    if kind is Kind.COUPLED and due:
        _update_whole(optimizer, due)
    # As the gradients arrive, so that the host updates offloaded chunks while the device is still in backward.
    due.reverse()
    due.sort(key=lambda bucket: bucket.chunk.persistent)
    for position, bucket in enumerate(due):
        for coming in due[position : position + 2]:
            for store in filter(None, (coming.chunk.master, coming.chunk.gradients.store, coming.store)):
                store.prefetch(coming.site)
        if kind is Kind.ELEMENTWISE:
            _update_pieces(optimizer, bucket)
        elif kind is Kind.PER_TENSOR:
            _update_whole(optimizer, [bucket])
        chunk = bucket.chunk
        if chunk.buffer is not None:
            chunk.refresh()
        chunk.owner.account.moment(f"update {chunk.members[0].name}")
    for bucket in due:
        bucket.chunk.wait()
        _count_change(bucket)


def _with_gradient(bucket: Bucket) -> list[Entry]:
    reduced = bucket.chunk.gradients.reduced
    return [entry for entry in bucket.entries if reduced >> entry.index & 1]


def _count_change(bucket: Bucket) -> None:
    """So that autograd refuses a backward through a graph from before this step, as it does in plain PyTorch."""
    members = [bucket.chunk.members[entry.index] for entry in _with_gradient(bucket)]
    pairs = [(member, parameter) for member in members if (parameter := member.parameter()) is not None]
    torch.autograd.graph.increment_version([parameter for _, parameter in pairs])
    for member, _ in pairs:
        member.seen += 1  # it is no edit of the user's


def _run(optimizer: torch.optim.Optimizer, work: Sequence[tuple[Entry, Tensor, inner.State]]) -> tuple[Any, Any]:
    groups: dict[int, list[Tensor]] = {}
    for entry, tensor, _ in work:
        groups.setdefault(entry.group, []).append(tensor)
    states = {tensor: state for _, tensor, state in work}
    if work:
        inner.run(optimizer, groups, states)
    for _, tensor, state in work:
        if states[tensor] is not state:  # the optimizer has put a dict of its own in place of the empty one
            state.clear()
            state.update(states[tensor])
    return groups, states


def _update_pieces(optimizer: torch.optim.Optimizer, bucket: Bucket) -> None:
    chunk, site, gradients = bucket.chunk, bucket.site, bucket.chunk.gradients
    assert gradients.store is not None
    with chunk.master.visit(site, write=True) as master, gradients.store.visit(site) as gradient:
        key = (gradients.reduced, gradients.store, bucket.store, inner.switches(optimizer))
        prepared = chunk.master.derived.pop(bucket, None)  # the last update's arguments, which may serve this one
        if prepared and prepared[0] == key:
            inner.run(optimizer, *prepared[1:])
        else:
            entries = [entry for entry in _with_gradient(bucket) if entry.mine]
            with bucket.states(entries, site) as states:
                work = []
                for entry, state in zip(entries, states):
                    member = chunk.members[entry.index]
                    piece = master[member.low : member.high]
                    piece.grad = gradient[member.low : member.high]
                    work.append((entry, piece, state))
                arguments = _run(optimizer, work)
            prepared = (key, *arguments) if work and bucket.store is key[2] and _stays_put(chunk) else None
        if prepared:
            chunk.master.derived[bucket] = prepared
        chunk.publish(master, site)


def _stays_put(chunk: Chunk) -> bool:
    """Whether views of its stores may be kept. Those of a lone rank's shard would pass for weights in use."""
    config = chunk.owner.config
    return not (config.offload_optimizer or config.offload_params) and (
        chunk.resident or chunk.owner.transport.size > 1
    )


def _update_whole(optimizer: torch.optim.Optimizer, buckets: Sequence[Bucket]) -> None:
    """Each parameter's keeper steps it whole, and sends every rank its piece of the result."""
    with contextlib.ExitStack() as stack, contextlib.ExitStack() as restore:
        torch.clear_autocast_cache()
        work, results = [], []
        stepped: dict[Entry, Tensor] = {}
        for bucket in buckets:
            chunk, site = bucket.chunk, bucket.site
            assert chunk.gradients.store is not None
            (weights, lease), (gradients, other) = _gather(chunk, chunk.master), _gather(chunk, chunk.gradients.store)
            entries = [entry for entry in _with_gradient(bucket) if entry.mine]
            device = chunk.owner.device if site == DEVICE else "cpu"
            for entry, state in zip(entries, stack.enter_context(bucket.states(entries, site))):
                member = chunk.members[entry.index]
                tensor = nn.Parameter(member.shaped(weights, member.offset).to(device))
                tensor.grad = member.shaped(gradients, member.offset).to(device)
                # The Parameter object itself stands in, since the optimizer may know it by its id or attributes.
                parameter = member.parameter()
                assert parameter is not None
                _torch.swap(parameter, tensor)
                restore.callback(_torch.swap, parameter, tensor)
                work.append((entry, parameter, state))
            results.append((bucket, weights, lease, other))
        _run(optimizer, work)
        for entry, parameter, _ in work:  # it may have assigned to ``.data``
            stepped[entry] = parameter.detach()
        restore.close()
        for bucket, weights, *_ in results:
            _spread(bucket, weights, stepped)


def _gather(chunk: Chunk, store: Store) -> tuple[Tensor, Buffer]:
    owner = chunk.owner
    lease = owner.account.lease(DEVICE, "buffers", owner.transport.size * store.nbytes)
    full = lease.view(store.dtype, owner.transport.size * store.numel)
    with store.visit(DEVICE) as shard, owner.account.waiting():
        owner.transport.gather(shard, full, owner.job("gather for the update", chunk)).wait()
    owner.account.moved["gathered"] += full.nbytes - store.nbytes
    return full, lease


def _spread(bucket: Bucket, full: Tensor, stepped: Mapping[Entry, Tensor]) -> None:
    """A sum in which all but the keeper add zeros, which is exact."""
    chunk, owner, entries = bucket.chunk, bucket.chunk.owner, _with_gradient(bucket)
    for entry in entries:
        member = chunk.members[entry.index]
        whole = member.shaped(full, member.offset)
        whole.copy_(stepped[entry].detach()) if owner.team.rank == (entry.keeper or 0) else whole.zero_()
    lease = owner.account.lease(DEVICE, "buffers", chunk.master.nbytes)
    mine = lease.view(full.dtype, chunk.length)
    job = owner.job("return of the update", chunk)
    with owner.account.waiting():
        owner.transport.reduce(Contribution.of(full), mine, job).wait()
    owner.account.moved["reduced"] += full.nbytes - mine.nbytes
    with chunk.master.visit(DEVICE, write=True) as master:
        for entry in entries:
            member = chunk.members[entry.index]
            master[member.low : member.high].copy_(mine[member.low : member.high])
        chunk.publish(master, DEVICE)


def promote(owner: Owner, buckets: Sequence[Bucket]) -> None:
    """Under ``"auto"``, move whole buckets onto the device while it has room to spare all through a step."""
    if owner.config.offload_optimizer != "auto":
        return
    spare = owner.account.spare()
    for bucket in buckets:
        away = [store for store in bucket.stores() if store.flexible and store.home != DEVICE]
        needed = sum(store.nbytes for store in away if store is not bucket.chunk.weights)  # those are counted already
        if bucket.chunk.owner is owner and bucket.chunk.gradients.store and away and needed <= spare:
            spare -= needed
            with _torch.plumbing():
                for store in away:
                    store.move_home(DEVICE)
