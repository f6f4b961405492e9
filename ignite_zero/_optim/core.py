"""``OptimizerCore``: what is behind a ``ZeroOptimizer``, for the step, the handlers and checkpoints to use."""

import contextlib
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ignite_zero import _torch
from ignite_zero._config import ZeroConfig
from ignite_zero._model.state import check_equal
from ignite_zero._optim import clipping, loading, paging, set_up, takeover
from ignite_zero._optim.consolidation import Consolidation
from ignite_zero._optim.outline import Outline, State
from ignite_zero._optim.param_groups import ParamGroup, parameters_of
from ignite_zero._optim.runner import Runner
from ignite_zero._optim.scaler import LossScaler
from ignite_zero._optim.sharded_state import ShardedState, States
from ignite_zero._optim.view import StateElsewhere
from ignite_zero._optim.wrapped import Call, Wrapped
from ignite_zero._sharding.model import ShardedModel
from ignite_zero._tensors.handles import ParamHandle, sharded_models_of

_DESTROYED = "This ZeroOptimizer has been destroyed. Build a new one around the model."
_REPLACED = (
    "This ZeroOptimizer has been replaced by a newer one over some of the same parameters, and its state is gone. Use "
    "the new one, and take state_dict() before you build it. Optimizers that are used side by side need parameters of "
    "their own."
)
RunMethod = Callable[["OptimizerCore", Call], object]


class StepResult(NamedTuple):
    skipped: bool = False
    grad_norm: Tensor | None = None  # before clipping, if anything asked for it


class OptimizerCore:
    """Shards the model, and takes over the state of ``inner``, the user's optimizer. It is made on every rank.

    Args:
        run_method: carries out a call of a method that the optimizer's class has added, such as ``eval()``.

    Attributes:
        group: the ranks that share the model.
        sharded_models: all that hold a part of ``model``, or a parameter in the optimizer's groups.
        reports_norm: whether ``report_norm`` has been called on this rank.
        in_window: whether ``ZeroUpdate`` is between the first backward of an accumulation window and its step.
        offloads: the number of ``offloaded()`` blocks that are open.
    """

    def __init__(self, model: nn.Module, optimizer: torch.optim.Optimizer, config: ZeroConfig, run_method: RunMethod):
        self.model = model
        self.inner = optimizer
        self.config = config
        self._run_method = run_method
        self.wrapped = Wrapped(optimizer)
        self.runner = Runner(self.wrapped, config)
        earlier = set_up.states_of(self.wrapped.parameters(), optimizer.state)
        replaced = self._shard_in_place_of_others(earlier)
        if self.wrapped.was_paged:
            paging.turn_paging_off(optimizer, config)
        self.state_view = StateElsewhere(self.wrapped.loose, self._drop_state, stepped=bool(earlier))
        self._state: ShardedState | None = ShardedState(self.runner.first_kind, self.group, config.host_memory)
        self.scaler = LossScaler(config.loss_scale) if config.precision == "fp16" else None
        self.sharded_models: list[ShardedModel] = []
        self.last_step = StepResult()
        self.consolidation = Consolidation()
        self.reports_norm = False
        self.in_window = False
        self.offloads = 0
        self._consolidates_weights = True
        self._skips_next_step = False
        self._norm_before_clipping: Tensor | None = None  # from ``clip``, until the next step
        self._used_arrivals = 0  # the reducers' count of gradients, at the last step or ``zero_grad``
        self._handles: list[ParamHandle] = []  # of the parameters in the groups
        self._parameter_ids: list[list[int]] = []  # of each group, by which an edit of the groups is noticed
        self._finalizer = weakref.finalize(self, _give_back, self.wrapped, self._handles)
        self._finalizer.atexit = False
        self._closed_because = _DESTROYED
        self._follow_groups()
        for other in replaced:
            other.close(_REPLACED)
        self.state.load(set_up.adopted_states(earlier, self.runner, self.group))
        takeover.take_over(self.wrapped, self.state_view, self._call_method)

    @property
    def state(self) -> ShardedState:
        return self.check_open()

    def check_open(self) -> ShardedState:
        """Return the state, or raise if this optimizer has been destroyed or replaced."""
        if self._state is None:
            raise RuntimeError(self._closed_because)
        return self._state

    def close(self, reason: str = _DESTROYED) -> None:
        """Free the state. Any later use raises with ``reason``."""
        self._closed_because = reason
        self.forget_consolidated()
        self._release_parameters()
        if self._state is not None:
            self._state.is_closed = True
        self._state = None
        self.consolidation.stop_serving()
        self.sharded_models = []
        self._finalizer()

    def _call_method(self, call: Call) -> object:
        return self._run_method(self, call)

    def _shard_in_place_of_others(self, earlier: States) -> list["OptimizerCore"]:
        """Shard the model, and return the optimizers that have had some of the parameters, for the caller to close.

        If the sharding fails, those optimizers stay in use. If it fails for lack of memory, they are closed, and it is
        tried again.
        """
        others = cores_of(self.wrapped.parameters())
        for other in others:
            other._release_parameters()
        try:
            self._shard(self.inner.param_groups, earlier)
            return others
        except BaseException as error:
            if not (others and isinstance(error, MemoryError)):
                for other in others:
                    other._claim_parameters()
                raise
        for other in others:
            other.close(_REPLACED)
        self._shard(self.inner.param_groups, earlier)
        return []

    def _shard(self, groups: Sequence[ParamGroup], earlier: States) -> None:
        self.group = set_up.shard_for_optimizer(self.model, self.config, self.runner, groups, earlier)

    # Following the user's edits

    def current(self) -> ShardedState:
        """Return the state, after any edit of ``param_groups`` or assignment to ``state``. It communicates nothing."""
        state = self.check_open()
        self._follow_groups()
        assigned = self.inner.state
        if assigned is not self.state_view:
            self.inner.state = self.state_view  # type: ignore[assignment]
            states = set_up.states_of(self.wrapped.parameters(), assigned)
            self.state_view.clear()
            self.wrapped.loose.update({key: value for key, value in assigned.items() if not isinstance(key, Tensor)})
            loading.replace_states(self.runner, state, states)
            self.state_view.stepped = bool(states)
        return state

    def add_group(self, group: dict[str, Any]) -> None:
        """Called on every rank: add a group of parameters. If that fails, the groups stay as they were."""
        state = self.current()
        groups = self.inner.param_groups
        count_before = len(groups)
        made: dict[Tensor, State] = {}  # some optimizers make a parameter's state when it is added
        try:
            Call(self.wrapped, "add_param_group", (group,))(made)
            added = [parameter for new in groups[count_before:] for parameter in parameters_of(new)]
            made = set_up.states_of(added, made)
            self._shard(groups[count_before:], made)
        except BaseException:
            del groups[count_before:]
            raise
        self._join_models([set_up.sharded_handle(parameter) for parameter in added])
        self._follow_groups()
        if made:
            with _torch.internal_ops():
                state.change_kind(state.kind, set_up.adopted_states(made, self.runner, self.group))

    def _follow_groups(self) -> None:
        """Take over any change in which parameters the groups have."""
        parameter_ids = [list(map(id, group["params"])) for group in self.inner.param_groups]
        if parameter_ids == self._parameter_ids:
            return
        set_up.refuse_taken(self.wrapped.parameters(), but=self)
        groups = []
        for group in self.inner.param_groups:
            groups.append([(parameter, set_up.sharded_handle(parameter)) for parameter in parameters_of(group)])
        handles = [handle for pairs in groups for _, handle in pairs]
        if self._parameter_ids and any(handle.sharded not in self.sharded_models for handle in handles):
            raise ValueError(set_up.NOT_SHARDED)
        self.state.set_groups(groups)
        self._release_parameters()
        self._parameter_ids = parameter_ids
        self._handles[:] = handles  # in place, because the finaliser holds this list
        self._claim_parameters()
        self.forget_consolidated()

    def _claim_parameters(self) -> None:
        """Become the optimizer of the parameters in the groups, and one of the optimizers of their models."""
        for handle in self._handles:
            handle.member.optimizer = weakref.ref(self)
        self._join_models(self._handles)

    def _release_parameters(self) -> None:
        """Undo ``_claim_parameters``. The state stays."""
        for handle in self._handles:
            if handle.member.optimizer() is self:
                handle.member.optimizer = lambda: None
        for sharded in self.sharded_models:
            sharded.optimizers.discard(self)

    def _join_models(self, handles: Sequence[ParamHandle]) -> None:
        found = [*sharded_models_of(self.model), *self.sharded_models, *(handle.sharded for handle in handles)]
        self.sharded_models = list(dict.fromkeys(found))
        for sharded in self.sharded_models:
            sharded.optimizers.add(self)
            sharded.trained = True

    def _drop_state(self, parameter: Tensor | None) -> None:
        """Drop the state of one parameter, or for ``None`` of all."""
        state = self.check_open()
        self._follow_groups()
        parameters = self.wrapped.parameters() if parameter is None else [parameter]
        for dropped in parameters:
            state.clear(dropped)
        self.forget_consolidated()

    # Gradients

    @property
    def loss_scale(self) -> float | None:
        return self.scaler.scale if self.scaler else None

    def gradient_norm(self, order: float = 2.0) -> Tensor:
        """Called on every rank: return the norm of this optimizer's gradients."""
        return clipping.total_norm(self.sharded_models, self.current().buckets, order)

    def clip(self, max_norm: float, order: float) -> Tensor:
        """Called on every rank: clip the gradients by their norm, and return that norm."""
        norm = self.gradient_norm(order)
        clipping.clip(self.state.buckets, norm, max_norm)
        if order == 2 and self._norm_before_clipping is None:
            self._norm_before_clipping = norm.clone()
        return norm

    def edit_gradients(self, edit: Callable[[Tensor], object], edit_digest: int) -> None:
        """Called on every rank: apply an elementwise edit in place, once every rank's gradients are reduced."""
        with _torch.internal_ops():
            clipping.edit_gradients(self.current().buckets, edit_digest, edit)

    def clear_gradients(self, set_to_none: bool) -> None:
        buckets = self.current().buckets
        self._norm_before_clipping = None
        if set_to_none:
            with _torch.internal_ops():
                for bucket in buckets:
                    bucket.sharded.schedule.reducer.clear(bucket.chunk, bucket.members)
        else:
            self.edit_gradients(Tensor.zero_, 0)
        self.note_gradients_used()

    def note_gradients_used(self) -> None:
        """Note that the gradients that have arrived so far went into a step, or were cleared."""
        self._used_arrivals = self._count_arrivals()

    def has_unused_gradients(self) -> bool:
        """Return whether this rank is between a backward and its step."""
        buckets = self.state.buckets
        return self._count_arrivals() != self._used_arrivals and any(bucket.has_any_gradient() for bucket in buckets)

    def _count_arrivals(self) -> int:
        return sum(sharded.schedule.reducer.arrivals for sharded in self.sharded_models)

    # Steps

    def report_norm(self) -> None:
        """Have all ranks compute the gradient norm in every step from now on. One rank alone may ask for that."""
        self.reports_norm = True

    def skip_next_step(self) -> None:
        """Have the next step change nothing, as when another optimizer of the same trainer has an overflow."""
        self._skips_next_step = True

    def note_omitted_step(self) -> None:
        """Report as skipped a step that was due and is not taken, as for a window without any loss."""
        self.last_step = StepResult(skipped=True)

    def decide_step(self, overflowed: bool, norm: Tensor | None) -> bool:
        """Set ``last_step`` for the step that has begun, and return whether it updates the weights."""
        reported = norm if self._norm_before_clipping is None else self._norm_before_clipping
        self.last_step = StepResult(overflowed or self._skips_next_step, reported)
        self._norm_before_clipping = None
        self._skips_next_step = False
        return not self.last_step.skipped

    # The whole state on one rank

    def consolidate(self, to: int) -> None:
        """Called on every rank: collect the state, and the weights that are not whole there, on the rank ``to``."""
        self.group.require_equal("consolidate_state_dict()", {"to": str(to)}, "Name the same rank.")
        self.current()
        self.runner.check_intact()
        self.forget_consolidated()
        check_equal(self.sharded_models, "consolidate_state_dict()")
        models = self.sharded_models if self._consolidates_weights else []
        self.consolidation.collect(self.state, models, self.group.ranks.index(to), self.config.host_memory)

    @contextlib.contextmanager
    def consolidating(self, with_weights: bool) -> Iterator[None]:
        """Context for a save, in which ``consolidate`` may leave the weights out. Its end frees what was collected."""
        self._consolidates_weights = with_weights
        try:
            yield
        finally:
            self._consolidates_weights = True
            self.forget_consolidated()

    def whole_state(self) -> dict[int, Outline]:
        """Return the whole state. After ``consolidate`` it comes from the chosen rank, and takes no meeting."""
        collected = self.consolidation.whole_state()
        return self.state.whole() if collected is None else collected

    def forget_consolidated(self) -> None:
        self.consolidation.forget(self.sharded_models)


def cores_of(parameters: Sequence[Tensor]) -> list[OptimizerCore]:
    """Return the optimizers that have any of the parameters and are still in use."""
    optimizers = dict.fromkeys(member.optimizer() for member in set_up.taken_members(parameters))
    return [core for core in optimizers if isinstance(core, OptimizerCore)]


def _give_back(wrapped: Wrapped, handles: list[ParamHandle]) -> None:
    """Called when a ZeroOptimizer is destroyed or dropped. As a finaliser, it must not communicate."""
    takeover.give_back(wrapped)
    for chunk in {handle.chunk for handle in handles}:
        if not any(member.optimizer() for member in chunk.members):
            chunk.gradients.forget()
        chunk.context.pool.drop_cache()
    handles.clear()
