"""Running an optimizer with all of its tensors whole on every rank. Rank 0's result is the one that counts."""

import contextlib
from collections.abc import Callable, Collection, Sequence

import torch
from torch import Tensor

from ignite_zero import _torch
from ignite_zero._comm.contribution import Contribution
from ignite_zero._memory.pool import Lease
from ignite_zero._memory.tiered import TieredBuffer
from ignite_zero._memory.tiers import DEVICE
from ignite_zero._optim import pieces as update
from ignite_zero._optim.bucket import Bucket, Entry
from ignite_zero._optim.inner import follow_parameter
from ignite_zero._optim.outline import State, has_dimensions, is_empty
from ignite_zero._optim.sharded_state import ShardedState
from ignite_zero._optim.standin import StandIn, as_leaf, makes_new
from ignite_zero._optim.wrapped import (
    Call,
    Left,
    Outcome,
    Unsupported,
    as_parameter,
    left_by_call,
    standing_in,
    watch_values,
)
from ignite_zero._sharding.chunk import Chunk
from ignite_zero._torch import Args, Kwargs, Result


def run_replicated(call: Call, state: ShardedState) -> Outcome:
    """Called on all ranks at once. If the optimizer raises, what it has done so far is kept, as in plain PyTorch."""
    replica = Replica(call, state)
    leaves = {entry.parameter: tensor for entry, tensor in replica.tensors.items()}
    states = {entry.parameter: found for entry, found in replica.states.items() if not is_empty(found)}
    with standing_in(leaves):
        outcome = call.attempt(states, watch_values(leaves if call.loss else ()))
        left = left_by_call(replica.tensors)
    del leaves
    return replica.finish(outcome, left, states)


class Replica:
    """The weights, gradients and state of all parameters, for one call. It is made and finished on all ranks at once.

    Args:
        also: frozen parameters that are known to be needed. Other frozen ones are gathered only if they are read.

    Attributes:
        tensors: for each parameter, the leaf that can take its place.
    """

    def __init__(self, call: Call, state: ShardedState, also: Collection[Entry] = ()) -> None:
        self._name = call.wrapped.name
        self._work = update.trained(state.buckets, also)
        self._due = update.begin(self._work)
        self._gathered = {bucket: _Gathered(bucket) for bucket in self._due}
        self._frozen = _Frozen()
        self._open_buckets = contextlib.ExitStack()
        self._bucket_states: list[dict[Entry, State]] = []
        self.tensors: dict[Entry, Tensor] = {}
        self.states: dict[Entry, State] = {}
        for bucket in state.buckets:
            entries = bucket.listed()
            for entry in entries:
                follow_parameter(entry, bucket.device, call.wrapped.optimizer.param_groups[entry.param_group])
                if entry in self._work.get(bucket, ()):
                    self.tensors[entry] = self._gathered[bucket].leaf(entry)
                else:
                    self.tensors[entry] = self._frozen.leaf(bucket, entry)
            states = self._open_buckets.enter_context(bucket.states(entries, bucket.tier, has_dimensions))
            self._bucket_states.append(states)
            self.states |= states

    def finish(self, outcome: Outcome, left: Left, states: dict[Tensor, State]) -> Outcome:
        """Keep what the call has left, and return its outcome or a refusal. ``left`` and ``states`` are used up."""
        self.tensors.clear()
        self.states.clear()
        with self._open_buckets:
            for bucket_states in self._bucket_states:
                bucket_states.update({entry: states.pop(entry.parameter, {}) for entry in bucket_states})
        for (bucket,) in update.in_turn([[bucket] for bucket in self._due]):
            self._gathered.pop(bucket).keep(self._work[bucket], left)
        update.finish(self._work)
        left.clear()
        if edited := self._frozen.first_edited():
            cure = "Leave frozen parameters out of the optimizer."
            return Outcome(error=Unsupported(f"{self._name} changes {edited.member.name!r}, which is frozen. {cure}"))
        return outcome


class _Frozen:
    """Frozen parameters in the optimizer's groups are gathered only if it reads them, which few do."""

    def __init__(self) -> None:
        self._watched: list[tuple[Entry, Callable[[], bool]]] = []

    def leaf(self, bucket: Bucket, entry: Entry) -> Tensor:
        tensor = StandIn.of((bucket, entry), self._run, entry.member.shape, bucket.chunk.master_dtype, bucket.device)
        return as_leaf(tensor, entry.parameter)

    def first_edited(self) -> Entry | None:
        return next((entry for entry, has_changed in self._watched if has_changed()), None)

    def _run(self, func: _torch.Operator, args: Args, kwargs: Kwargs) -> Result:
        written = _torch.written_arguments(func, args, kwargs)

        def whole(tensor: StandIn) -> Tensor:
            if tensor.handler != self._run:
                return tensor
            if makes_new(func):
                return torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device)
            bucket, entry = tensor.subject
            weights, _lease = _gather(bucket.chunk, bucket.chunk.master)
            values = entry.member.shaped(weights, entry.member.offset).to(tensor.device, tensor.dtype, copy=True)
            if func.is_view or any(tensor is target for target in written):
                before = values.clone()
                self._watched.append((entry, lambda: not torch.equal(values, before)))
            return values

        args, kwargs = _torch.tree_map_only(StandIn, whole, (args, kwargs))
        return func(*args, **kwargs)


class _Gathered:
    """The masters and gradients of one chunk, whole on every rank."""

    def __init__(self, bucket: Bucket) -> None:
        chunk = bucket.chunk
        self._bucket = bucket
        self._weights = _gather(chunk, chunk.master)
        shard = chunk.gradients.shard
        self._gradients = _gather(chunk, shard) if shard and chunk.gradients.reduced else None

    def leaf(self, entry: Entry) -> Tensor:
        member = entry.member
        device = self._bucket.device
        weights = member.shaped(self._weights[0], member.offset).to(device)
        if not (self._gradients and self._bucket.has_gradient(entry)):
            return as_parameter(entry.parameter, weights)
        return as_parameter(entry.parameter, weights, member.shaped(self._gradients[0], member.offset).to(device))

    def keep(self, entries: Sequence[Entry], left: Left) -> None:
        """Write what the call has left to this rank's shards."""
        bucket = self._bucket
        with_gradient = [entry for entry in entries if bucket.has_gradient(entry)]
        for entry in with_gradient:
            shard = bucket.chunk.gradients.shard
            _, gradient = left[entry]
            if shard and gradient is not None:
                with shard.edit(entry.member.low, entry.member.high, read=False) as piece:
                    piece.copy_(entry.member.piece_of(gradient))
        bucket.note_gradient_edit()
        self._keep_weights_of_rank_0(entries, left)
        for entry in with_gradient:
            if left[entry][1] is None:
                bucket.drop_gradient(entry)

    def _keep_weights_of_rank_0(self, entries: Sequence[Entry], left: Left) -> None:
        """Give each rank its pieces, by a sum in which the other ranks add zeros. That is exact."""
        chunk = self._bucket.chunk
        context = chunk.context
        full, _ = self._weights
        for entry in entries:
            whole = entry.member.shaped(full, entry.member.offset)
            if context.group.rank == 0:
                whole.copy_(left[entry][0])
            else:
                whole.zero_()
        lease = context.pool.lease(DEVICE, "buffers", chunk.master.nbytes)
        mine = lease.view(full.dtype, chunk.length)
        with context.pool.waiting:
            context.transport.reduce(Contribution.of(full), mine, chunk.job("return of the update")).wait()
        context.pool.moved["reduced"] += full.nbytes - mine.nbytes
        with chunk.master.opened(DEVICE, write=True) as shard:
            for entry in entries:
                place = slice(entry.member.low, entry.member.high)
                shard[place].copy_(mine[place])
            chunk.round_weights(shard, DEVICE)


def _gather(chunk: Chunk, buffer: TieredBuffer) -> tuple[Tensor, Lease]:
    context = chunk.context
    lease = context.pool.lease(DEVICE, "buffers", context.transport.size * buffer.nbytes)
    full = lease.view(buffer.dtype, context.transport.size * buffer.numel)
    with buffer.opened(DEVICE) as shard, context.pool.waiting:
        context.transport.gather(shard, full, chunk.job("gather for the update")).wait()
    context.pool.moved["gathered"] += full.nbytes - buffer.nbytes
    return full, lease
