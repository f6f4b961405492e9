"""Updates in which the optimizer gets real tensors in place of its Parameters: whole ones, or pieces on request."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ignite_zero import _torch
from ignite_zero._comm.contribution import Contribution
from ignite_zero._memory.pool import Lease
from ignite_zero._memory.tiered import TieredBuffer
from ignite_zero._memory.tiers import DEVICE
from ignite_zero._optim import update
from ignite_zero._optim.bucket import Bucket, Entry
from ignite_zero._optim.inner import SCALAR_STATE, follow_parameter
from ignite_zero._optim.kinds import Kind
from ignite_zero._optim.outline import State, filled, has_dimensions, is_empty, split
from ignite_zero._optim.shared import Calls, Coupled, Snapshot
from ignite_zero._optim.standin import StandIn, as_leaf, makes_new
from ignite_zero._optim.state import ShardedState
from ignite_zero._optim.update import Work
from ignite_zero._optim.wrapped import Call, Unsupported, absent, as_parameter, standing_in, watch_values
from ignite_zero._sharding.chunk import Chunk
from ignite_zero._torch import Args, Kwargs, Result

_Left = dict[Entry, tuple[Tensor, Tensor | None]]  # the weights and the gradient, as a call has left them
_Run = Callable[[Mapping[Entry, Tensor], dict[Entry, State]], _Left]


def _call(call: Call, tensors: Mapping[Entry, Tensor], states: dict[Entry, State], left: _Left) -> object:
    """Also after an error, ``states`` and ``left`` get what the call has left."""
    given = {entry.parameter: state for entry, state in states.items() if not is_empty(state)}
    with standing_in({entry.parameter: tensor for entry, tensor in tensors.items()}):
        try:
            real = [entry.parameter for entry in tensors if not isinstance(entry.parameter, StandIn)]
            return call(given, watch_values(real if call.loss else []))
        finally:
            states.update((entry, given.get(entry.parameter, {})) for entry in list(states))
            left.update((entry, (entry.parameter.detach(), entry.parameter.grad)) for entry in tensors)


def _follow(call: Call, bucket: Bucket, entries: Sequence[Entry]) -> None:
    for entry in entries:
        follow_parameter(entry, bucket.device, call.wrapped.optimizer.param_groups[entry.param_group])


# A call for each chunk


def run_apart(call: Call, state: ShardedState, work: Work, counts: bool, edits_gradients: bool) -> object:
    """Called on all ranks at once.

    Args:
        counts: whether the optimizer may keep something for all parameters. See Note [One step, many calls].
        edits_gradients: whether what it does to whole gradients must be sent back to their shards.
    """
    calls, results = Calls(Snapshot(call.wrapped)) if counts else None, [None]

    def run(tensors: Mapping[Entry, Tensor], states: dict[Entry, State]) -> _Left:
        left: _Left = {}
        try:
            with calls or contextlib.nullcontext():
                results[0] = _call(call, tensors, states, left)  # type: ignore[call-overload]
        except Coupled as reason:
            raise Unsupported(f"{call.wrapped.name} {reason}. Set optimizer_sharding='replicated'.") from None
        return left

    due = update.begin(work)
    others = {entry.parameter: absent(entry.parameter, it.chunk.master_dtype, it.device) for it, entry in state.entries}
    with standing_in(others):
        for (bucket,) in update.in_turn([[bucket] for bucket in due]):
            mine = [entry for entry in work[bucket] if entry.mine]
            _follow(call, bucket, mine)
            if state.kind is Kind.PER_TENSOR:
                _on_whole_tensors(bucket, work[bucket], run, edits_gradients)
            elif mine:
                _on_pieces(call, bucket, mine, run)
        if not work:
            run({}, {})
        if calls:
            calls.finish()
    if calls and not _every_rank_has_every_group(state, work):
        calls.exchange(lambda changes: state.group.gather("optimizer.step()", changes))
    update.finish(work)
    for bucket in work if edits_gradients else ():
        note_gradient_edit(bucket)
    return results[0]


def _every_rank_has_every_group(state: ShardedState, work: Work) -> bool:
    ranks: dict[int, set[int]] = {}
    size = state.group.size
    for bucket, entries in work.items():
        size = size if state.kind is Kind.PER_TENSOR else bucket.chunk.context.transport.size
        for entry in entries:
            start, stop, length = entry.member.offset, entry.member.offset + entry.member.numel, bucket.chunk.length
            holders = range(start // length, -(-stop // length)) if entry.stepped_by is None else [entry.stepped_by]
            ranks.setdefault(entry.param_group, set()).update(holders)
    return all(len(each) == size for each in ranks.values())


def note_gradient_edit(bucket: Bucket) -> None:
    """Called on all ranks at once, so that no norm from before the edit is used again."""
    if bucket.chunk.gradients.reduced:
        bucket.sharded.schedule.reducer.before_change()
        bucket.chunk.gradients.note_edit(-1, 1)


def _on_pieces(call: Call, bucket: Bucket, entries: Sequence[Entry], run: _Run) -> None:
    chunk, tier, shard = bucket.chunk, bucket.tier, bucket.chunk.gradients.shard
    with contextlib.ExitStack() as stack:
        master = stack.enter_context(chunk.master.opened(tier, write=True))
        gradients = stack.enter_context(shard.opened(tier, write=True)) if shard else master
        places = {entry: slice(entry.member.low, entry.member.high) for entry in entries}
        pieces = {it: (master[at], gradients[at] if bucket.has_gradient(it) else None) for it, at in places.items()}
        with bucket.tensors(entries, tier) as found:
            states = {entry: filled(*found[entry]) for entry in entries}
            left = run({entry: as_parameter(entry.parameter, *pieces[entry]) for entry in entries}, states)
            found.update((entry, split(states.pop(entry), _is_piece(call, entry))) for entry in entries)
        for entry in entries:
            for piece, values in zip(pieces[entry], left[entry]):
                if piece is not None and values is not None and _torch.storage_id(values) != _torch.storage_id(piece):
                    piece.copy_(values)
        chunk.round_weights(master, tier)


def _is_piece(call: Call, entry: Entry) -> Callable[[object, Tensor], bool]:
    def is_piece(key: object, value: Tensor) -> bool:
        if value.shape == (len(entry.member.span),):
            return value.numel() != 1 or key not in SCALAR_STATE or entry.member.numel != 1
        if value.numel() > 1:
            raise Unsupported(
                f"{call.wrapped.name} keeps state {key!r} that does not have its parameter's shape, so it is not "
                "elementwise. Set optimizer_sharding='per_tensor', or leave the setting out."
            )
        return False

    return is_piece


def _on_whole_tensors(bucket: Bucket, entries: Sequence[Entry], run: _Run, edits_gradients: bool) -> None:
    """One rank steps each parameter whole, and sends every rank its piece of the result."""
    gathered, mine = _Gathered(bucket), [entry for entry in entries if entry.mine]
    with bucket.states(mine, bucket.tier, has_dimensions) as states:
        left = run(gathered.tensors(mine), states) if mine else {}
    gathered.scatter(entries, left, edits_gradients)


# One call on every rank


def run_replicated(call: Call, state: ShardedState, work: Work) -> tuple[object, Exception | None]:
    """Called on all ranks at once. If the optimizer raises, what it has done so far is kept, as in plain PyTorch."""
    result, error, due = None, None, update.begin(work)
    left: _Left = {}
    gathered, frozen = {bucket: _Gathered(bucket) for bucket in due}, _Frozen(call)
    with contextlib.ExitStack() as stack:
        tensors: dict[Entry, Tensor] = {}
        parts = []
        for bucket in state.buckets:
            entries, present = bucket.listed(), work.get(bucket, ())
            _follow(call, bucket, entries)
            parts.append(stack.enter_context(bucket.states(entries, bucket.tier, has_dimensions)))
            tensors |= gathered[bucket].tensors(present) if present else {}
            tensors |= {entry: frozen.stand_in(bucket, entry) for entry in entries if entry not in tensors}
        states = {entry: each for part in parts for entry, each in part.items()}
        try:
            result = _call(call, tensors, states, left)
            frozen.check()
        except Unsupported:
            raise
        except Exception as caught:
            error = caught
        for part in parts:
            part.update((entry, states.pop(entry)) for entry in list(part))
    for (bucket,) in update.in_turn([[bucket] for bucket in due]):
        gathered[bucket].keep_own_gradients(work[bucket], left)
        gathered.pop(bucket).scatter(work[bucket], left, gradients_too=False)
        note_gradient_edit(bucket)
    update.finish(work)
    return result, error


class _Frozen:
    """Frozen parameters in the optimizer's groups are gathered only if it reads them, which few do."""

    def __init__(self, call: Call) -> None:
        self._name = call.wrapped.name
        self._viewed: list[tuple[Entry, Callable[[], bool]]] = []

    def stand_in(self, bucket: Bucket, entry: Entry) -> Tensor:
        tensor = StandIn.of((bucket, entry), self._run, entry.member.shape, bucket.chunk.master_dtype, bucket.device)
        return as_leaf(tensor, entry.parameter)

    def _run(self, func: _torch.Operator, args: Args, kwargs: Kwargs) -> Result:
        written = _torch.written_arguments(func, args, kwargs)

        def whole(tensor: StandIn) -> Tensor:
            bucket, entry = tensor.subject
            if makes_new(func):
                return torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device)
            weights, _lease = _gather(bucket.chunk, bucket.chunk.master)
            values = entry.member.shaped(weights, entry.member.offset).to(tensor.device, tensor.dtype, copy=True)
            if func.is_view or any(tensor is each for each in written):
                before = values.clone()
                self._viewed.append((entry, lambda: not torch.equal(values, before)))
            return values

        args, kwargs = _torch.tree_map_only(StandIn, whole, (args, kwargs))
        return func(*args, **kwargs)

    def check(self) -> None:
        for entry in (entry for entry, changed in self._viewed if changed()):
            raise Unsupported(
                f"{self._name} changes {entry.member.name!r}, which is frozen. Leave frozen parameters out of the "
                "optimizer."
            )


# Whole chunks


class _Gathered:
    """The masters and gradients of one chunk, whole on every rank."""

    def __init__(self, bucket: Bucket) -> None:
        chunk, shard = bucket.chunk, bucket.chunk.gradients.shard
        self._bucket, self._weights = bucket, _gather(chunk, chunk.master)
        self._gradients = _gather(chunk, shard) if shard and chunk.gradients.reduced else None

    def tensors(self, entries: Sequence[Entry]) -> dict[Entry, Tensor]:
        def whole(entry: Entry, full: tuple[Tensor, Lease] | None) -> Any:
            return full and entry.member.shaped(full[0], entry.member.offset).to(self._bucket.device)

        gradients = {entry: self._gradients if self._bucket.has_gradient(entry) else None for entry in entries}
        return {it: as_parameter(it.parameter, whole(it, self._weights), whole(it, gradients[it])) for it in entries}

    def keep_own_gradients(self, entries: Sequence[Entry], left: _Left) -> None:
        """Where every rank has made the same edit to them."""
        for entry in filter(self._bucket.has_gradient, entries):
            shard, gradient = self._bucket.chunk.gradients.shard, left[entry][1]
            if shard and gradient is not None:
                with shard.edit(entry.member.low, entry.member.high, read=False) as piece:
                    piece.copy_(entry.member.piece_of(gradient))

    def scatter(self, entries: Sequence[Entry], left: _Left, gradients_too: bool) -> None:
        chunk = self._bucket.chunk
        if gradients_too and self._gradients and chunk.gradients.shard:
            values = {entry: gradient for entry, (_, gradient) in left.items() if gradient is not None}
            _scatter(chunk, self._gradients[0], list(filter(self._bucket.has_gradient, entries)), values, False)
        _scatter(chunk, self._weights[0], entries, {entry: weights for entry, (weights, _) in left.items()}, True)


def _gather(chunk: Chunk, buffer: TieredBuffer) -> tuple[Tensor, Lease]:
    context = chunk.context
    lease = context.pool.lease(DEVICE, "buffers", context.transport.size * buffer.nbytes)
    full = lease.view(buffer.dtype, context.transport.size * buffer.numel)
    with buffer.opened(DEVICE) as shard, context.pool.waiting:
        context.transport.gather(shard, full, chunk.job("gather for the update")).wait()
    context.pool.moved["gathered"] += full.nbytes - buffer.nbytes
    return full, lease


def _scatter(chunk: Chunk, full: Tensor, entries: Sequence[Entry], new: Mapping[Entry, Tensor], weights: bool) -> None:
    """Give each rank its pieces, by a sum in which all but one rank add zeros. That is exact."""
    context, target = chunk.context, chunk.master if weights else chunk.gradients.shard
    assert target is not None
    for entry in entries:
        whole = entry.member.shaped(full, entry.member.offset)
        if context.group.rank != (entry.stepped_by or 0):
            whole.zero_()
        elif entry in new:
            whole.copy_(new[entry])
    lease = context.pool.lease(DEVICE, "buffers", target.nbytes)
    mine = lease.view(full.dtype, chunk.length)
    with context.pool.waiting:
        context.transport.reduce(Contribution.of(full), mine, chunk.job("return of the update")).wait()
    context.pool.moved["reduced"] += full.nbytes - mine.nbytes
    with target.opened(DEVICE, write=True) as shard:
        for member in (entry.member for entry in entries):
            shard[member.low : member.high].copy_(mine[member.low : member.high])
        if weights:
            chunk.round_weights(shard, DEVICE)
