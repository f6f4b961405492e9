"""Running an optimizer with all of its tensors whole on every rank. Rank 0's result is the one that counts."""

import contextlib
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ignite_zero import _torch
from ignite_zero._comm.contribution import Contribution
from ignite_zero._memory.pool import Lease
from ignite_zero._memory.tiered import TieredBuffer
from ignite_zero._memory.tiers import DEVICE
from ignite_zero._optim.bucket import Bucket, ParamEntry
from ignite_zero._optim.operator_kinds import reads_no_values
from ignite_zero._optim.outline import State, has_dimensions, is_empty
from ignite_zero._optim.sharded_state import ShardedState
from ignite_zero._optim.standin import StandIn, as_leaf
from ignite_zero._optim.work import begin_update, finish_update, one_by_one, trained_work
from ignite_zero._optim.wrapped import Call, Outcome, ParamTensors, Unsupported, as_parameter, standing_in, tensors_of
from ignite_zero._sharding.chunk import Chunk
from ignite_zero._torch import Args, Kwargs, Result


def run_replicated(call: Call, state: ShardedState) -> Outcome:
    """Called on all ranks at once: make the call. If it raises, what it has done is kept, as in plain PyTorch."""
    replica = Replica(call, state)
    leaves = {entry.parameter: tensor for entry, tensor in replica.tensors.items()}
    states = {entry.parameter: found for entry, found in replica.states.items() if not is_empty(found)}
    with standing_in(leaves):
        outcome = call.attempt(states, call.watch_weights(leaves.keys()))
        results = tensors_of(replica.tensors)
    del leaves  # so that ``finish`` can free the whole tensors chunk by chunk
    return replica.finish(outcome, results, states)


class Replica:
    """The weights, gradients and state of all parameters, for one call. It is made and finished on all ranks at once.

    Args:
        also: frozen parameters that are known to be needed. Other frozen ones are gathered only if they are read.

    Attributes:
        tensors: for each parameter, the leaf that can take its place.
        states: for each parameter, its whole state.
    """

    def __init__(self, call: Call, state: ShardedState, also: Collection[ParamEntry] = ()) -> None:
        self._name = call.wrapped.name
        self._work = trained_work(state.buckets, also)
        self._buckets = begin_update(self._work)
        self._gathered = {bucket: _GatheredChunk(bucket) for bucket in self._buckets}
        self._frozen = _FrozenWeights()
        self._open_buckets = contextlib.ExitStack()
        self._bucket_states: list[dict[ParamEntry, State]] = []
        self.tensors: dict[ParamEntry, Tensor] = {}
        self.states: dict[ParamEntry, State] = {}
        groups = call.wrapped.optimizer.param_groups
        for bucket in state.buckets:
            entries = bucket.listed()
            for entry in entries:
                entry.place_small_state(bucket.device, groups[entry.param_group])
                if entry in self._work.get(bucket, ()):
                    self.tensors[entry] = self._gathered[bucket].leaf(entry)
                else:
                    self.tensors[entry] = self._frozen.leaf(bucket, entry)
            states = self._open_buckets.enter_context(bucket.states(entries, bucket.tier, has_dimensions))
            self._bucket_states.append(states)
            self.states |= states

    def finish(self, outcome: Outcome, results: dict[ParamEntry, ParamTensors], states: dict[Tensor, State]) -> Outcome:
        """Keep what the call has left, and return its outcome or a refusal. It empties ``results`` and ``states``."""
        self.tensors.clear()
        self.states.clear()
        with self._open_buckets:
            for bucket_states in self._bucket_states:
                bucket_states.update({entry: states.pop(entry.parameter, {}) for entry in bucket_states})
        for bucket in one_by_one(self._buckets):
            self._gathered.pop(bucket).keep(self._work[bucket], results)
        finish_update(self._work)
        results.clear()
        edited = self._frozen.first_edited()
        if edited:
            cure = "Leave frozen parameters out of the optimizer."
            return Outcome(error=Unsupported(f"{self._name} changes {edited.member.name!r}, which is frozen. {cure}"))
        return outcome


class _FrozenWeights:
    """Stand-ins for the frozen parameters in the groups. Each is gathered only if the optimizer reads it."""

    def __init__(self) -> None:
        self._watched: list[tuple[ParamEntry, Callable[[], bool]]] = []

    def leaf(self, bucket: Bucket, entry: ParamEntry) -> Tensor:
        tensor = StandIn.of((bucket, entry), self._run, entry.member.shape, bucket.chunk.master_dtype, bucket.device)
        return as_leaf(tensor, entry.parameter)

    def first_edited(self) -> ParamEntry | None:
        return next((entry for entry, has_changed in self._watched if has_changed()), None)

    def _run(self, func: _torch.Operator, args: Args, kwargs: Kwargs) -> Result:
        """Run an operator on copies of the frozen weights, and watch the copies that may be edited."""
        written = _torch.written_arguments(func, args, kwargs)

        def whole(tensor: StandIn) -> Tensor:
            if tensor.handler != self._run:
                return tensor
            if reads_no_values(func):
                return torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device)
            bucket, entry = tensor.subject
            # A frozen chunk's shards may differ in dtype between the ranks, which ``read_master`` allows for.
            flat = bucket.chunk.read_master(entry.member, wanted=True)
            assert flat is not None
            values = entry.member.shaped(flat).to(tensor.device, tensor.dtype)
            if func.is_view or any(tensor is target for target in written):
                before = values.clone()
                self._watched.append((entry, lambda: not torch.equal(values, before)))
            return values

        args, kwargs = _torch.tree_map_only(StandIn, whole, (args, kwargs))
        return func(*args, **kwargs)


class _FullBuffer(NamedTuple):
    """All ranks' shards of a chunk's masters or gradients, and the lease that keeps their memory."""

    flat: Tensor
    lease: Lease

    def of(self, entry: ParamEntry) -> Tensor:
        return entry.member.shaped(self.flat, entry.member.offset)


class _GatheredChunk:
    """The masters and gradients of one chunk, whole on every rank."""

    def __init__(self, bucket: Bucket) -> None:
        chunk = bucket.chunk
        self._bucket = bucket
        self._weights = _gather(chunk, chunk.master)
        shard = chunk.gradients.shard
        self._gradients = _gather(chunk, shard) if shard and chunk.gradients.reduced else None

    def leaf(self, entry: ParamEntry) -> Tensor:
        device = self._bucket.device
        weights = self._weights.of(entry).to(device)
        if not (self._gradients and self._bucket.has_gradient(entry)):
            return as_parameter(entry.parameter, weights)
        return as_parameter(entry.parameter, weights, self._gradients.of(entry).to(device))

    def keep(self, entries: Sequence[ParamEntry], results: Mapping[ParamEntry, ParamTensors]) -> None:
        """Write what the call has left to this rank's shards."""
        bucket = self._bucket
        with_gradient = [entry for entry in entries if bucket.has_gradient(entry)]
        for entry in with_gradient:
            shard = bucket.chunk.gradients.shard
            gradient = results[entry].gradient
            if shard and gradient is not None:
                with shard.edit(entry.member.low, entry.member.high, read=False) as piece:
                    piece.copy_(entry.member.piece_of(gradient))
        bucket.note_gradient_edit()
        self._keep_weights_of_rank_0(entries, results)
        for entry in with_gradient:
            if results[entry].gradient is None:
                bucket.drop_gradient(entry)

    def _keep_weights_of_rank_0(
        self, entries: Sequence[ParamEntry], results: Mapping[ParamEntry, ParamTensors]
    ) -> None:
        """Give each rank its pieces, by a sum in which the other ranks add zeros, which is exact."""
        chunk = self._bucket.chunk
        context = chunk.context
        full = self._weights.flat
        for entry in entries:
            whole = self._weights.of(entry)
            if context.group.rank == 0:
                whole.copy_(results[entry].weights)
            else:
                whole.zero_()
        lease = context.pool.lease(DEVICE, "buffers", chunk.master.nbytes)
        mine = lease.view(full.dtype, chunk.length)
        with context.pool.waiting:
            context.transport.reduce(Contribution.of(full), mine, chunk.job("return of the update")).wait()
        context.pool.moved["reduced"] += full.nbytes - mine.nbytes
        with chunk.master.opened(DEVICE, write=True) as shard:
            for entry in entries:
                shard[entry.place].copy_(mine[entry.place])
            chunk.round_weights(shard, DEVICE)


def _gather(chunk: Chunk, buffer: TieredBuffer) -> _FullBuffer:
    context = chunk.context
    lease = context.pool.lease(DEVICE, "buffers", context.transport.size * buffer.nbytes)
    full = lease.view(buffer.dtype, context.transport.size * buffer.numel)
    with buffer.opened(DEVICE) as shard, context.pool.waiting:
        context.transport.gather(shard, full, chunk.job("gather for the update")).wait()
    context.pool.moved["gathered"] += full.nbytes - buffer.nbytes
    return _FullBuffer(full, lease)
