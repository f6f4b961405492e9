"""Running an optimizer that treats each parameter on its own, on real tensors: whole ones, or pieces on request.

An optimizer of a known class is called once for each chunk: see Note [One step, many calls]. One whose kind the user
has stated may count anywhere, so it is called once, with all that this rank steps.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence

from torch import Tensor

from ignite_zero import _torch
from ignite_zero._memory.tiers import DEVICE
from ignite_zero._optim import owners
from ignite_zero._optim import pieces as update
from ignite_zero._optim.bucket import Bucket, Entry
from ignite_zero._optim.counters import Counters
from ignite_zero._optim.inner import SCALAR_STATE, follow_parameter
from ignite_zero._optim.kinds import Kind
from ignite_zero._optim.outline import State, filled, has_dimensions, is_empty, split
from ignite_zero._optim.sharded_state import ShardedState
from ignite_zero._optim.wrapped import (
    Call,
    Left,
    Unsupported,
    absent,
    as_parameter,
    left_by_call,
    standing_in,
    watch_values,
)

_LABEL = "optimizer.step()"


class _Share:
    """What one call is given, and what it leaves."""

    def __init__(self) -> None:
        self.leaves: dict[Entry, Tensor] = {}
        self.states: dict[Tensor, State] = {}
        self.left: Left = {}
        self.without_gradient: list[Entry] = []

    def add(self, entry: Entry, weights: Tensor, gradient: Tensor | None, state: State) -> None:
        self.leaves[entry] = as_parameter(entry.parameter, weights, gradient)
        if not is_empty(state):
            self.states[entry.parameter] = state

    def run(self, call: Call) -> None:
        had_gradient = [entry for entry, leaf in self.leaves.items() if leaf.grad is not None]
        leaves = {entry.parameter: leaf for entry, leaf in self.leaves.items()}
        with standing_in(leaves):
            call(self.states, watch_values(leaves if call.loss else ()))
            self.left = left_by_call(self.leaves)
        self.leaves.clear()
        self.without_gradient = [entry for entry in had_gradient if self.left[entry][1] is None]


def run_apart(call: Call, state: ShardedState, work: update.Work, is_known: bool) -> None:
    """Called on all ranks at once: take the step for the parameters in ``work``."""
    due = update.begin(work)
    batches = [[bucket] for bucket in due] if is_known or not due else [due]
    if state.kind is Kind.PER_TENSOR:
        open_bucket = functools.partial(_whole_tensors, is_known=is_known)
    else:
        open_bucket = functools.partial(_pieces, name=call.wrapped.name)
    groups = call.wrapped.optimizer.param_groups
    counters = Counters(call.wrapped)
    has_run = False
    without_gradient: list[Entry] = []

    def run(share: _Share) -> None:
        nonlocal has_run
        if has_run:
            counters.reset()
        has_run = True
        share.run(call)
        counters.note_call()
        without_gradient.extend(share.without_gradient)

    others = {
        entry.parameter: absent(entry.parameter, bucket.chunk.master_dtype, bucket.device)
        for bucket, entry in state.entries
    }
    with standing_in(others):
        for batch in update.in_turn(batches):
            share = _Share()
            with contextlib.ExitStack() as open_buckets:
                for bucket in batch:
                    for entry in work[bucket]:
                        follow_parameter(entry, bucket.device, groups[entry.param_group])
                    open_buckets.enter_context(open_bucket(bucket, work[bucket], share))
                if share.leaves:
                    run(share)
        if not has_run:  # the counters advance on this rank too
            run(_Share())
    update.finish(work)
    _agree(state, counters, without_gradient)


def _agree(state: ShardedState, counters: Counters, without_gradient: Sequence[Entry]) -> None:
    """Have all ranks take over the counts, and drop the gradients, that only some of them have seen."""
    dropped = set(without_gradient)
    numbers = [number for number, (_, entry) in enumerate(state.entries) if entry in dropped]
    everyone = state.group.gather(_LABEL, (counters.changes, numbers))
    counters.finish([dict(changes) for changes, _ in everyone])
    for number in sorted({number for _, numbers in everyone for number in numbers}):
        bucket, entry = state.entries[number]
        bucket.drop_gradient(entry)


@contextlib.contextmanager
def _whole_tensors(bucket: Bucket, entries: Sequence[Entry], share: _Share, is_known: bool) -> Iterator[None]:
    """Context in which ``share`` has the parameters that this rank owns. Then every rank gets its pieces of them."""
    chunk = bucket.chunk
    mine = [entry for entry in entries if entry.mine]
    with_gradient = [entry for entry in entries if bucket.has_gradient(entry)]
    gradient_shard = chunk.gradients.shard
    weights, *leases = owners.to_owners(chunk, chunk.master, entries)
    gradients: dict[Entry, Tensor] = {}
    if with_gradient and gradient_shard:
        gradients, gradient_lease = owners.to_owners(chunk, gradient_shard, with_gradient)
        leases.append(gradient_lease)
        del gradient_lease
    if bucket.device != chunk.context.device:  # the update runs on the host
        weights = {entry: tensor.to(bucket.device) for entry, tensor in weights.items()}
        gradients = {entry: tensor.to(bucket.device) for entry, tensor in gradients.items()}
        leases.clear()
    # Known classes edit a gradient in place, if at all. Any other may go through ``.data``, which has its own version.
    has_changed = _watch_versions(gradients) if is_known else watch_values(gradients.values())
    with bucket.states(mine, bucket.tier, has_dimensions) as states:
        for entry in mine:
            share.add(entry, weights[entry], gradients.get(entry), states[entry])
        yield
        states.update({entry: share.states.pop(entry.parameter, {}) for entry in mine})
    left = {entry: share.left.pop(entry) for entry in mine}
    with chunk.master.opened(DEVICE, write=True) as master:
        owners.from_owners(chunk, master, entries, {entry: left[entry][0] for entry in mine})
        chunk.round_weights(master, DEVICE)
    replaced = {
        entry: new for entry in gradients if (new := left[entry][1]) is not None and new is not gradients[entry]
    }
    if gradient_shard and chunk.context.group.union(_LABEL, bool(replaced) or has_changed()):
        with gradient_shard.opened(DEVICE, write=True) as shard:
            owners.from_owners(chunk, shard, with_gradient, gradients | replaced)
        bucket.note_gradient_edit()


def _watch_versions(tensors: dict[Entry, Tensor]) -> Callable[[], bool]:
    before = [_torch.version(tensor) for tensor in tensors.values()]
    return lambda: before != [_torch.version(tensor) for tensor in tensors.values()]


@contextlib.contextmanager
def _pieces(bucket: Bucket, entries: Sequence[Entry], share: _Share, name: str) -> Iterator[None]:
    """Context in which ``share`` has this rank's pieces of the parameters, flat."""
    mine = [entry for entry in entries if entry.mine]
    pieces: dict[Entry, tuple[Tensor, Tensor | None]] = {}
    with bucket.pieces(edits_gradients=True) as (master, gradients):
        with bucket.tensors(mine, bucket.tier) as states:
            for entry in mine:
                place = slice(entry.member.low, entry.member.high)
                gradient = gradients[place] if gradients is not None and bucket.has_gradient(entry) else None
                pieces[entry] = (master[place], gradient)
                share.add(entry, *pieces[entry], filled(*states[entry]))
            yield
            for entry in mine:
                states[entry] = split(share.states.pop(entry.parameter, {}), functools.partial(_is_piece, name, entry))
        for entry in mine:
            for piece, values in zip(pieces[entry], share.left.pop(entry)):
                if piece is not None and values is not None and _torch.storage_id(values) != _torch.storage_id(piece):
                    piece.copy_(values)
    bucket.note_gradient_edit()


def _is_piece(name: str, entry: Entry, key: object, value: Tensor) -> bool:
    """Return whether a tensor of state is a piece like the parameter's, and not a number such as ``step``."""
    if value.shape == (len(entry.member.span),):
        return value.numel() != 1 or key not in SCALAR_STATE or entry.member.numel != 1
    if value.numel() > 1:
        raise Unsupported(
            f"{name} keeps state {key!r} that does not have its parameter's shape, so it is not elementwise. Set "
            "optimizer_sharding='per_tensor', or leave the setting out."
        )
    return False
