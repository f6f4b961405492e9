"""Running an optimizer that treats each parameter on its own, on real tensors: whole ones, or flat pieces.

An optimizer of a known class is called once for each chunk: see Note [One step, many calls]. One whose kind the user
has stated may keep a count anywhere, so it is called once, with all that this rank steps.
"""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence

from torch import Tensor

from ignite_zero import _torch
from ignite_zero._memory.tiers import DEVICE
from ignite_zero._optim import owners
from ignite_zero._optim.bucket import Bucket, OpenShards, ParamEntry
from ignite_zero._optim.counters import Counters
from ignite_zero._optim.kinds import Kind
from ignite_zero._optim.outline import State, filled, has_dimensions, is_empty, is_scalar_state, split
from ignite_zero._optim.sharded_state import ShardedState
from ignite_zero._optim.work import Work, begin_update, finish_update, in_turn
from ignite_zero._optim.wrapped import (
    STEP_LABEL,
    Call,
    ParamTensors,
    Unsupported,
    absent,
    as_parameter,
    standing_in,
    tensors_of,
    watch_values,
)


class _Share:
    """The parameters that one call of the optimizer is given on this rank.

    Attributes:
        leaves: the tensors that take their place, until the call.
        states: their state, before the call and after it.
        results: their weights and gradients after the call.
    """

    def __init__(self) -> None:
        self.leaves: dict[ParamEntry, Tensor] = {}
        self.states: dict[Tensor, State] = {}
        self.results: dict[ParamEntry, ParamTensors] = {}

    def add(self, entry: ParamEntry, weights: Tensor, gradient: Tensor | None, state: State) -> None:
        self.leaves[entry] = as_parameter(entry.parameter, weights, gradient)
        if not is_empty(state):
            self.states[entry.parameter] = state

    def run(self, call: Call) -> list[ParamEntry]:
        """Make the call, and return the parameters whose gradient it has set to ``None``."""
        had_gradient = [entry for entry, leaf in self.leaves.items() if leaf.grad is not None]
        leaves = {entry.parameter: leaf for entry, leaf in self.leaves.items()}
        with standing_in(leaves):
            call(self.states, call.watch_weights(leaves.keys()))
            self.results = tensors_of(self.leaves)
        self.leaves.clear()
        return [entry for entry in had_gradient if self.results[entry].gradient is None]


def run_apart(call: Call, state: ShardedState, work: Work, is_known: bool) -> None:
    """Called on all ranks at once: take the step for the parameters in ``work``."""
    buckets = begin_update(work)
    batches = [buckets] if buckets and not is_known else [[bucket] for bucket in buckets]
    if state.kind is Kind.PER_TENSOR:
        open_bucket = functools.partial(_whole_tensors, is_known=is_known)
    else:
        open_bucket = functools.partial(_pieces, optimizer_name=call.wrapped.name)
    groups = call.wrapped.optimizer.param_groups
    counters = Counters(call.wrapped)
    dropped_gradients: set[ParamEntry] = set()
    placeholders = {
        entry.parameter: absent(entry.parameter, bucket.chunk.master_dtype, bucket.device)
        for bucket, entry in state.entries
    }
    with standing_in(placeholders):
        for batch in in_turn(batches):
            share = _Share()
            with contextlib.ExitStack() as open_buckets:
                for bucket in batch:
                    for entry in work[bucket]:
                        entry.place_small_state(bucket.device, groups[entry.param_group])
                    open_buckets.enter_context(open_bucket(bucket, work[bucket], share))
                if share.leaves:
                    with counters.one_call():
                        dropped_gradients.update(share.run(call))
        if not counters.calls:  # this rank steps nothing, and its counters must advance too
            with counters.one_call():
                _Share().run(call)
    finish_update(work)
    _agree(state, counters, dropped_gradients)


def _agree(state: ShardedState, counters: Counters, dropped_gradients: set[ParamEntry]) -> None:
    """Have all ranks take over the counts, and drop the gradients, that only some of them have seen."""
    mine = [number for number, (_, entry) in enumerate(state.entries) if entry in dropped_gradients]
    everyone = state.group.gather(STEP_LABEL, (counters.changes, mine))
    counters.finish([dict(changes) for changes, _ in everyone])
    for number in sorted({number for _, numbers in everyone for number in numbers}):
        bucket, entry = state.entries[number]
        bucket.drop_gradient(entry)


@contextlib.contextmanager
def _whole_tensors(bucket: Bucket, entries: Sequence[ParamEntry], share: _Share, is_known: bool) -> Iterator[None]:
    """Context in which ``share`` has the parameters that this rank owns. At its end all ranks get their new pieces."""
    chunk = bucket.chunk
    mine = [entry for entry in entries if entry.mine]
    with_gradient = [entry for entry in entries if bucket.has_gradient(entry)]
    gradient_shard = chunk.gradients.shard
    leases = {}  # the memory of the whole tensors
    weights, leases["weights"] = owners.to_owners(chunk, chunk.master, entries)
    gradients: dict[ParamEntry, Tensor] = {}
    if with_gradient and gradient_shard:
        gradients, leases["gradients"] = owners.to_owners(chunk, gradient_shard, with_gradient)
    if bucket.device != chunk.context.device:  # the update runs on the host
        weights = {entry: tensor.to(bucket.device) for entry, tensor in weights.items()}
        gradients = {entry: tensor.to(bucket.device) for entry, tensor in gradients.items()}
        leases.clear()
    # Known classes edit a gradient in place, if at all. Any other may go through ``.data``, which has its own version.
    gradients_changed = _watch_versions(gradients.values()) if is_known else watch_values(gradients.values())
    with bucket.states(mine, bucket.tier, has_dimensions) as states:
        for entry in mine:
            share.add(entry, weights[entry], gradients.get(entry), states[entry])
        yield
        states.update({entry: share.states.pop(entry.parameter, {}) for entry in mine})
    results = {entry: share.results.pop(entry) for entry in mine}
    with chunk.master.opened(DEVICE, write=True) as master:
        owners.from_owners(chunk, master, entries, {entry: results[entry].weights for entry in mine})
        chunk.round_weights(master, DEVICE)
    replaced = {}
    for entry, given in gradients.items():
        gradient = results[entry].gradient
        if gradient is not None and gradient is not given:
            replaced[entry] = gradient
    if gradient_shard and chunk.context.group.union(STEP_LABEL, bool(replaced) or gradients_changed()):
        with gradient_shard.opened(DEVICE, write=True) as shard:
            owners.from_owners(chunk, shard, with_gradient, gradients | replaced)
        bucket.note_gradient_edit()


def _watch_versions(tensors: Iterable[Tensor]) -> Callable[[], bool]:
    """Return a function that tells whether any of the tensors has been edited in place."""
    watched = list(tensors)
    before = [_torch.version(tensor) for tensor in watched]
    return lambda: before != [_torch.version(tensor) for tensor in watched]


@contextlib.contextmanager
def _pieces(bucket: Bucket, entries: Sequence[ParamEntry], share: _Share, optimizer_name: str) -> Iterator[None]:
    """Context in which ``share`` has this rank's pieces of the parameters, flat."""
    mine = [entry for entry in entries if entry.mine]
    pieces: dict[ParamEntry, ParamTensors] = {}
    with OpenShards(bucket, edits_gradients=True) as (master, gradients):
        with bucket.split_states(mine, bucket.tier) as states:
            for entry in mine:
                gradient = gradients[entry.place] if gradients is not None and bucket.has_gradient(entry) else None
                pieces[entry] = ParamTensors(master[entry.place], gradient)
                share.add(entry, pieces[entry].weights, gradient, filled(*states[entry]))
            yield
            for entry in mine:
                is_piece = functools.partial(_is_piece, optimizer_name, entry)
                states[entry] = split(share.states.pop(entry.parameter, {}), is_piece)
        for entry in mine:
            result = share.results.pop(entry)
            _copy_if_replaced(pieces[entry].weights, result.weights)
            _copy_if_replaced(pieces[entry].gradient, result.gradient)
    bucket.note_gradient_edit()


def _copy_if_replaced(piece: Tensor | None, result: Tensor | None) -> None:
    """Keep a result that the optimizer has assigned, as by ``p.data = ...``, and not computed in place."""
    if piece is not None and result is not None and _torch.storage_id(result) != _torch.storage_id(piece):
        piece.copy_(result)


def _is_piece(optimizer_name: str, entry: ParamEntry, key: object, value: Tensor) -> bool:
    """Return whether a tensor of state is a piece like the parameter's, and not a number such as ``step``."""
    if value.shape == (len(entry.member.span),):
        return value.numel() != 1 or not is_scalar_state(key, entry.member.numel)
    if value.numel() > 1:
        raise Unsupported(
            f"{optimizer_name} keeps state {key!r} that does not have its parameter's shape, so it is not elementwise. "
            "Set optimizer_sharding='per_tensor', or leave the setting out."
        )
    return False
