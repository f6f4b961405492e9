"""``OptimizerCore``: what is behind a ``ZeroOptimizer``, for the step, the handlers and checkpoints to use."""

import functools
import gc
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ignite_zero import _torch
from ignite_zero._comm.request import digest
from ignite_zero._config import ZeroConfig
from ignite_zero._model.state import check_equal
from ignite_zero._model.wrap import apply_sharding
from ignite_zero._optim import clipping, inner, paging, takeover
from ignite_zero._optim import state_dict as saving
from ignite_zero._optim.consolidation import Consolidation
from ignite_zero._optim.inner import ParamGroup
from ignite_zero._optim.kinds import refuse_unsupported
from ignite_zero._optim.models import ModelList, refuse_missing_model
from ignite_zero._optim.outline import Outline, State, is_empty, put_together, taken_apart, values_in
from ignite_zero._optim.runner import Runner
from ignite_zero._optim.scaler import LossScaler
from ignite_zero._optim.sharded_state import ShardedState
from ignite_zero._optim.view import StateElsewhere
from ignite_zero._optim.wrapped import Call, Wrapped, parameters_of
from ignite_zero._sharding.collect import broadcast
from ignite_zero._sharding.model import ShardedModel
from ignite_zero._tensors.handles import ParamHandle, handle_of, sharded_models_of

_NOT_SHARDED = (
    "param_groups has gained a parameter that is not part of the sharded model. Add it with add_param_group(), on "
    "every rank."
)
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
    """Made on every rank. It shards the model, and takes over the state of ``inner``, the user's optimizer.

    Args:
        run_method: carries out a call of a method that the optimizer's class has added, such as ``eval()``.

    Attributes:
        skip_next: set to skip the next step, as when another optimizer of the trainer has an overflow.
        reports_norm: set on any rank, it has all ranks compute the gradient norm in each step.
        clipped_norm: the norm before ``clip_grad_norm_``, until the next step.
        in_window: whether ``ZeroUpdate`` is between the first backward of an accumulation window and its step.
        offloads: the number of ``offloaded()`` blocks that are open.
        consolidates_weights: whether ``consolidate`` collects the model too.
    """

    def __init__(self, model: nn.Module, optimizer: torch.optim.Optimizer, config: ZeroConfig, run_method: RunMethod):
        self.model = model
        self.inner = optimizer
        self.config = config
        self._run_method = run_method
        self.wrapped = Wrapped(optimizer)
        self.runner = Runner(self.wrapped, config)
        earlier = _states_in(optimizer.state, self.wrapped.parameters())
        replaced = self._shard_in_place_of_others(earlier)
        if self.wrapped.was_paged:
            paging.turn_paging_off(optimizer, config)
        self.state_view = StateElsewhere(self.wrapped.loose, self._drop_state, stepped=bool(earlier))
        self._state: ShardedState | None = ShardedState(self.runner.first_kind, self.group, config.host_memory)
        self.scaler = LossScaler(config.loss_scale) if config.precision == "fp16" else None
        self.sharded_models: list[ShardedModel] = []
        self.last_step = StepResult()
        self.consolidates_weights = True
        self.consolidation = Consolidation()
        self.skip_next = False
        self.reports_norm = False
        self.in_window = False
        self.clipped_norm: Tensor | None = None
        self.offloads = 0
        self._arrivals = 0
        self._handles: list[ParamHandle] = []
        self._listing: list[list[int]] = []
        self._finalizer = weakref.finalize(self, _give_back, self.wrapped, self._handles)
        self._finalizer.atexit = False
        self._closed_because = _DESTROYED
        self._follow_groups()
        for other in replaced:
            other.close(_REPLACED)
        self.state.load(self._taken_over(earlier))
        takeover.take_over(self.wrapped, self.state_view, self._call_method)

    @property
    def state(self) -> ShardedState:
        return self.check_open()

    def check_open(self) -> ShardedState:
        if self._state is None:
            raise RuntimeError(self._closed_because)
        return self._state

    def _call_method(self, call: Call) -> object:
        return self._run_method(self, call)

    def _shard_in_place_of_others(self, earlier: Mapping[Tensor, State]) -> list["OptimizerCore"]:
        """Shard the model, and return the optimizers that have had some of the parameters. The caller closes those.

        If this fails they stay in use, unless their memory was needed.
        """
        others = cores_of(self.wrapped.parameters())
        for other in others:
            other._let_go()
        try:
            self._shard(self.inner.param_groups, earlier)
            return others
        except BaseException as error:
            if not (others and isinstance(error, MemoryError)):
                for other in others:
                    other._take_hold()
                raise
        for other in others:
            other.close(_REPLACED)
        self._shard(self.inner.param_groups, earlier)
        return []

    def _shard(self, groups: Sequence[ParamGroup], earlier: Mapping[Tensor, State]) -> None:
        parameters = [parameter for group in groups for parameter in parameters_of(group)]
        names = {id(parameter): name for name, parameter in self.model.named_parameters()}
        facts = {"the optimizer's class": type(self.inner).__name__} | inner.hyperparameters(groups)
        for index, group in enumerate(groups):
            order = digest([names.get(id(parameter)) for parameter in group["params"]])
            facts[f"the parameters of group {index}"] = f"digest {order:x}"
        shapes = [[getattr(value, "shape", None) for value in values_in(state)] for state in earlier.values()]
        facts["the optimizer's state so far, as from load_state_dict()"] = f"digest {digest(shapes):x}"
        problem = None
        states = 0.0
        try:
            refuse_unsupported(self.inner)
            _refuse_taken(parameters)
            refuse_missing_model(self.model, parameters)
            states = self.runner.state_multiple()
        except ValueError as error:
            problem = ValueError(*error.args)
        try:
            self.group = apply_sharding(self.model, self.config, parameters, states, facts, problem)
        finally:
            del problem
        if isinstance(self.model, ModelList):  # each model gets the hooks of an outermost module
            for model in self.model:
                apply_sharding(model, self.config, may_plan_again=False)

    def _taken_over(self, states: Mapping[Tensor, State]) -> dict[Tensor, State]:
        """Return the state from before the sharding as rank 0 has it, and as wide as the masters."""
        chosen_dtypes = self.wrapped.chosen_dtypes()

        def change(handle: ParamHandle, key: object, value: object) -> object:
            if not isinstance(value, Tensor):
                return value
            if not (self.runner.known and self.runner.known.is_standard):  # it may have been made from the weights
                value = broadcast(self.group, value)
            follows = value.dtype == handle.member.original_dtype and value.dtype not in chosen_dtypes
            return value.to(handle.chunk.master_dtype) if follows and key != "step" else value

        with _torch.internal_ops():
            return {
                parameter: put_together(taken_apart(state, functools.partial(change, _handle(parameter))))
                for parameter, state in states.items()
            }

    # Following the user's edits

    def current(self) -> ShardedState:
        """Return the state, after any edit of ``param_groups`` or assignment to ``state``. This is local."""
        state = self.check_open()
        self._follow_groups()
        if (assigned := self.inner.state) is not self.state_view:
            self.inner.state = self.state_view  # type: ignore[assignment]
            states = _states_in(assigned, self.wrapped.parameters())
            self.state_view.clear()
            self.wrapped.loose.update((key, value) for key, value in assigned.items() if not isinstance(key, Tensor))
            saving.take(self.runner, state, states)
            self.state_view.stepped = bool(states)
        return state

    def _follow_groups(self) -> None:
        listing = [list(map(id, group["params"])) for group in self.inner.param_groups]
        if listing == self._listing:
            return
        _refuse_taken(self.wrapped.parameters(), but=self)
        groups = self.inner.param_groups
        pairs = [[(parameter, _handle(parameter)) for parameter in parameters_of(group)] for group in groups]
        handles = [handle for group in pairs for _, handle in group]
        if self._listing and any(handle.sharded not in self.sharded_models for handle in handles):
            raise ValueError(_NOT_SHARDED)
        self.state.set_groups(pairs)
        self._let_go()
        self._listing = listing
        self._handles[:] = handles
        self._take_hold()
        self.forget_consolidated()

    def _take_hold(self) -> None:
        """Become the optimizer of the parameters in the groups, and one of their models'."""
        for handle in self._handles:
            handle.member.optimizer = weakref.ref(self)
        self._follow_models(self._handles)

    def _let_go(self) -> None:
        """Undo ``_take_hold``. The state stays."""
        for handle in self._handles:
            if handle.member.optimizer() is self:
                handle.member.optimizer = lambda: None
        for sharded in self.sharded_models:
            sharded.optimizers.discard(self)

    def _follow_models(self, handles: Sequence[ParamHandle]) -> None:
        found = [*sharded_models_of(self.model), *self.sharded_models, *(handle.sharded for handle in handles)]
        self.sharded_models = list(dict.fromkeys(found))
        for sharded in self.sharded_models:
            sharded.optimizers.add(self)
            sharded.trained = True

    def add_group(self, group: dict[str, Any]) -> None:
        """Called on every rank. If it fails, the groups stay as they were."""
        state = self.current()
        groups = self.inner.param_groups
        made: dict[Tensor, State] = {}
        count = len(groups)
        try:
            Call(self.wrapped, "add_param_group", (group,))(made)
            added = [parameter for new in groups[count:] for parameter in parameters_of(new)]
            made = _states_in(made, added)
            self._shard(groups[count:], made)
        except BaseException:
            del groups[count:]
            raise
        self._follow_models(list(map(_handle, added)))
        self._follow_groups()
        if made:
            with _torch.internal_ops():
                state.change_kind(state.kind, self._taken_over(made))

    def _drop_state(self, parameter: Tensor | None) -> None:
        state = self.check_open()
        self._follow_groups()
        parameters = self.wrapped.parameters() if parameter is None else [parameter]
        for dropped in parameters:
            state.clear(dropped)
        self.forget_consolidated()

    def close(self, reason: str = _DESTROYED) -> None:
        """Free the state. Any later use raises with ``reason``."""
        self._closed_because = reason
        self.forget_consolidated()
        self._let_go()
        if self._state is not None:
            self._state.is_closed = True
        self._state = None
        self.consolidation.stop_serving()
        self.sharded_models = []
        self._finalizer()

    # Gradients

    @property
    def loss_scale(self) -> float | None:
        return self.scaler.scale if self.scaler else None

    def gradient_norm(self, order: float = 2.0) -> Tensor:
        """Called on every rank."""
        return clipping.total_norm(self.sharded_models, self.current().buckets, order)

    def edit_gradients(self, edit: Callable[[Tensor], object], edit_digest: int) -> None:
        """Called on every rank: apply an elementwise edit in place, once every rank's gradients are reduced."""
        with _torch.internal_ops():
            clipping.edit_gradients(self.current().buckets, edit_digest, edit)

    def note_gradients_used(self) -> None:
        """Note that the gradients that have arrived so far went into a step, or were cleared."""
        self._arrivals = self._count_arrivals()

    def has_unused_gradients(self) -> bool:
        """Return whether this rank is between a backward and its step."""
        buckets = self.state.buckets
        return self._count_arrivals() != self._arrivals and any(bucket.has_any_gradient() for bucket in buckets)

    def _count_arrivals(self) -> int:
        return sum(sharded.schedule.reducer.arrivals for sharded in self.sharded_models)

    # The whole state on one rank

    def consolidate(self, to: int) -> None:
        """Called on every rank: collect the state, and the weights that are not whole there, on the rank ``to``."""
        self.group.require_equal("consolidate_state_dict()", {"to": str(to)}, "Name the same rank.")
        self.current()
        self.runner.check_intact()
        self.forget_consolidated()
        check_equal(self.sharded_models, "consolidate_state_dict()")
        models = self.sharded_models if self.consolidates_weights else []
        self.consolidation.collect(self.state, models, self.group.ranks.index(to), self.config.host_memory)

    def whole_state(self) -> dict[int, Outline]:
        """Return the whole state. After ``consolidate`` it comes from the chosen rank, and takes no meeting."""
        collected = self.consolidation.whole_state()
        return self.state.whole() if collected is None else collected

    def forget_consolidated(self) -> None:
        self.consolidation.forget(self.sharded_models)


def _states_in(state: Mapping[Tensor, State], parameters: Sequence[Tensor]) -> dict[Tensor, State]:
    if not state:
        return {}
    found = {parameter: state[parameter] for parameter in parameters if parameter in state}
    return {parameter: value for parameter, value in found.items() if not is_empty(value)}


def _handle(parameter: Tensor) -> ParamHandle:
    if (handle := handle_of(parameter)) is None:
        raise ValueError(_NOT_SHARDED)
    return handle


def cores_of(parameters: Sequence[Tensor]) -> list[OptimizerCore]:
    """Return the optimizers that have any of the parameters and are still in use."""
    members = [handle.member for handle in map(handle_of, parameters) if handle]
    if any(member.optimizer() for member in members):
        gc.collect()  # an optimizer may have been dropped in a reference cycle, and then all ranks must see it gone
    found = (member.optimizer() for member in members)
    return list(dict.fromkeys(core for core in found if isinstance(core, OptimizerCore)))


def _refuse_taken(parameters: Sequence[Tensor], but: OptimizerCore | None = None) -> None:
    if len(set(map(id, parameters))) < len(parameters):
        raise ValueError("The optimizer lists a parameter twice. List each once, as model.parameters() does.")
    members = [handle.member for handle in map(handle_of, parameters) if handle]
    members = [member for member in members if member.optimizer() is not but]
    if any(member.optimizer() for member in members):
        gc.collect()  # the other optimizer may have been dropped in a reference cycle
    for member in members:
        if member.optimizer():
            raise ValueError(
                f"{member.name!r} already belongs to a ZeroOptimizer. Give each parameter to one optimizer, or build a "
                "new ZeroOptimizer to replace the first."
            )


def _give_back(wrapped: Wrapped, handles: list[ParamHandle]) -> None:
    """Called when a ZeroOptimizer is destroyed or dropped. As a finaliser, it must not communicate."""
    takeover.give_back(wrapped)
    for chunk in {handle.chunk for handle in handles}:
        if not any(member.optimizer() for member in chunk.members):
            chunk.gradients.forget()
        chunk.context.pool.drop_cache()
    handles.clear()
