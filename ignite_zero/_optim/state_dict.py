"""State dicts. They are made and read by the optimizer's own methods, so that they are in its own format."""

import copy
import warnings
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ignite_zero import _torch
from ignite_zero._comm.request import digest
from ignite_zero._optim.counters import Counters
from ignite_zero._optim.inner import settings_of
from ignite_zero._optim.outline import (
    Change,
    Outline,
    State,
    copied,
    from_file,
    mapped,
    put_together,
    taken_apart,
    values_in,
)
from ignite_zero._optim.runner import Runner
from ignite_zero._optim.sharded_state import ShardedState
from ignite_zero._optim.standin import NeedsValues, StandIn, as_leaf, aten, makes_new
from ignite_zero._optim.wrapped import Call, Unsupported, Wrapped, standing_in
from ignite_zero._sharding.edits import checksum
from ignite_zero._sharding.lazy import FileTensor, LocalShard, read_whole
from ignite_zero._torch import Args, Kwargs, Result
from ignite_zero._tree import StateDict

OptimizerState = dict[str, Any]  # as ``Optimizer.state_dict`` returns it
_CPU = torch.device("cpu")
_COPIES = (aten.clone.default, aten._to_copy.default, aten.detach.default, aten.alias.default)


def pack(wrapped: Wrapped, outlines: Mapping[int, Outline], change: Change = lambda value: value) -> OptimizerState:
    """Return the state dict for the parameters with these numbers. Their values go through ``change``."""
    parameters = wrapped.parameters()
    states = {parameters[number]: put_together(outline, change) for number, outline in outlines.items()}
    live = dict(wrapped.loose)
    wrapped.loose.update(mapped(live, copied))
    try:
        packed = Call(wrapped, "state_dict")(states)
    finally:
        wrapped.loose.update(live)
    if "param_groups" not in packed:
        return packed
    return {**packed, "param_groups": [mapped(group, copied) for group in packed["param_groups"]]}


def pack_shards(wrapped: Wrapped, state: ShardedState, shards: Mapping[int, Outline]) -> OptimizerState:
    """Called on all ranks at once: return the state dict in plain containers, with this rank's shard of each tensor."""

    def unchanged(func: _torch.Operator, args: Args, kwargs: Kwargs) -> Tensor:
        if func not in _COPIES or kwargs.get("dtype", args[0].dtype) != args[0].dtype:
            raise NeedsValues
        return args[0].alias()

    def stand_in(value: object) -> object:
        return StandIn.of(value, unchanged, value.shape, value.dtype, _CPU) if isinstance(value, LocalShard) else value

    try:
        packed = pack(wrapped, shards, stand_in)
    except NeedsValues:  # its state_dict() computes with the values
        packed = pack(wrapped, state.whole())
    return taken_apart(packed, lambda _, value: value.subject if isinstance(value, StandIn) else value)


class _Unread(FileTensor):
    """A loaded tensor that stays unread while it is only copied or cast, as ``load_state_dict`` does."""

    kept: Tensor | None = None

    @staticmethod
    def of(tensor: Tensor, dtype: torch.dtype) -> "_Unread":
        def read(start: int, stop: int) -> Tensor:
            part = tensor.read(start, stop) if isinstance(tensor, FileTensor) else tensor.reshape(-1)[start:stop]
            return part.to(_CPU, dtype)

        unread: Any = FileTensor(tuple(tensor.shape), dtype, read)
        unread.__class__ = _Unread
        return unread

    def __deepcopy__(self, memo: dict[int, object]) -> Tensor:
        return self.clone()

    def _keep(self) -> Tensor:
        """Return the values, and hold them in memory from now on, since the caller may change them."""
        if self.kept is None:
            values = self.whole().clone()
            self.kept = values
            self.read = lambda start, stop: values.view(-1)[start:stop]
        return self.kept

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: _torch.Operator, types: object, args: Args = (), kwargs: Kwargs | None = None
    ) -> Result:
        kwargs = kwargs or {}
        if func in _COPIES[:2] and args[0].kept is None:
            frozen = FileTensor(tuple(args[0].shape), args[0].dtype, args[0].read)
            return _Unread.of(frozen, kwargs.get("dtype") or frozen.dtype)
        if func in _COPIES[2:]:
            return _Unread.of(args[0], args[0].dtype) if args[0].kept is None else args[0].kept.detach()
        written = _torch.written_arguments(func, args, kwargs)
        keeps = func.is_view or any(isinstance(tensor, _Unread) for tensor in written)
        args, kwargs = _torch.tree_map_only(_Unread, _Unread._keep if keeps else _Unread.whole, (args, kwargs))
        return func(*args, **kwargs)


def _unread(value: object) -> object:
    if not (isinstance(value, FileTensor) or (type(value) is Tensor and not value.is_cpu)):
        return value
    unread = _Unread.of(value, value.dtype)
    return unread if value.numel() > 1 else unread.whole()


def load(runner: Runner, state: ShardedState, saved: StateDict) -> bool:
    """Load a whole state dict, or else change nothing. Return whether any parameter has state."""
    wrapped = runner.wrapped
    groups = wrapped.optimizer.param_groups
    found = [len(group["params"]) for group in saved["param_groups"]]
    expected = [len(group["params"]) for group in groups]
    if found != expected:
        raise ValueError(
            f"The loaded state has parameter groups of sizes {found}, and this optimizer has {expected}. "
            "Build it with the same groups as the one that was saved."
        )
    numbers: dict[object, Tensor] = {}  # each parameter, by its key in the saved state
    for saved_group, group in zip(saved["param_groups"], groups):
        numbers.update(zip(saved_group["params"], group["params"]))
    states = {
        key: put_together(kept, _unread if key in numbers else lambda value: copied(read_whole(value)), trusted=False)
        for key, kept in saved["state"].items()
    }
    saved = {**from_file(read_whole({**saved, "state": None})), "state": states}
    before = Counters(wrapped)
    originals = list(groups)
    try:
        loaded = _own_load(wrapped, state, saved)
        if type(wrapped.optimizer).load_state_dict is torch.optim.Optimizer.load_state_dict:
            is_torchs = runner.known and runner.known.is_torchs
            kept_dtypes = set() if is_torchs else wrapped.chosen_dtypes() | {torch.float32}
            for key in saved["state"].keys() & numbers.keys():
                _undo_casts(loaded.get(numbers[key]), saved["state"][key], kept_dtypes)
        take(runner, state, loaded)
    except BaseException:
        before.reset()
        raise
    finally:
        new = list(wrapped.optimizer.param_groups)
        wrapped.optimizer.param_groups = groups
        groups[:] = originals
    for group, settings in zip(groups, map(settings_of, new)):  # in place, for the schedulers that hold them
        for name in group.keys() - {"params", "param_names", *wrapped.optimizer.defaults, *settings}:
            del group[name]
        group.update(copy.deepcopy(settings))
    return bool(loaded)


def _own_load(wrapped: Wrapped, state: ShardedState, saved: StateDict) -> dict[Tensor, State]:
    def shape_only(func: _torch.Operator, args: Args, kwargs: Kwargs) -> Tensor:
        if not makes_new(func):
            raise NeedsValues
        return func(torch.empty(args[0].shape, dtype=args[0].dtype, device=_CPU), *args[1:], **kwargs)

    def attempt(given: StateDict) -> dict[Tensor, State]:
        tensors = {}
        for bucket, entry in state.entries:
            stand_in = StandIn.of(None, shape_only, entry.member.shape, bucket.chunk.master_dtype, _CPU)
            tensors[entry.parameter] = as_leaf(stand_in, entry.parameter)
        states: dict[Tensor, State] = {}
        try:
            with standing_in(tensors):
                Call(wrapped, "load_state_dict", (dict(given),))(states)
        except NeedsValues:
            raise Unsupported(
                f"{wrapped.name}.load_state_dict() uses the values of the weights, which are sharded. Load the state "
                "before you pass the optimizer to ZeroOptimizer."
            ) from None
        return states

    own = {key: value for key, value in pack(wrapped, {}).items() if key not in saved}
    try:
        return attempt(saved)
    except KeyError as error:
        if not (error.args and error.args[0] in own):
            raise
    warnings.warn(f"The loaded state of {wrapped.name} lacks {list(own)}, which stay as they are.", stacklevel=4)
    return attempt({**own, **saved})


def _undo_casts(loaded: State, saved: State, kept_dtypes: set[torch.dtype]) -> None:
    """Put back what torch has cast to the parameter's dtype: masks, counts, and state in one of ``kept_dtypes``."""
    if not (isinstance(saved, dict) and isinstance(loaded, dict)):
        return
    for key in saved.keys() & loaded.keys() - {"step"}:
        tensors = [value for value in values_in(saved[key]) if isinstance(value, Tensor)]
        if all(not tensor.is_floating_point() or tensor.dtype in kept_dtypes for tensor in tensors):
            loaded[key] = saved[key]


def take(runner: Runner, state: ShardedState, states: Mapping[Tensor, State]) -> None:
    """Start over from whole states, which every rank must have alike."""

    def describe(value: object) -> object:
        if isinstance(value, Tensor):
            return tuple(value.shape), checksum(value) if type(value) is Tensor and value.is_cpu else 1
        return value if isinstance(value, int | float | str) else None

    state.load(states)
    with _torch.internal_ops():
        state.edits = digest([list(map(describe, values_in(whole))) for whole in states.values()])
    runner.failure = None
