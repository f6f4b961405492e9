"""``OptimizerCore``: what is behind a ``ZeroOptimizer``, for the step, the handlers and checkpoints to use."""

import collections
import gc
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor, nn

from ignite_zero import _torch
from ignite_zero._comm.request import digest
from ignite_zero._config import ZeroConfig
from ignite_zero._model.handles import ParamHandle, handle_of, sharded_models_of
from ignite_zero._model.state import assemble, check_equal
from ignite_zero._model.wrap import apply_sharding
from ignite_zero._optim import clipping, inner
from ignite_zero._optim.inner import ParamGroup, State
from ignite_zero._optim.scaler import LossScaler
from ignite_zero._optim.state import ShardedState, StateElsewhere
from ignite_zero._sharding.member import Member
from ignite_zero._sharding.model import ShardedModel

_TAKEN_OVER = ("step", "state_dict", "load_state_dict", "add_param_group")


class StepResult(NamedTuple):
    skipped: bool = False
    grad_norm: Tensor | None = None  # before clipping, if anything asked for it


class OptimizerCore:
    """Made on every rank. It shards the model, and takes over the state of ``inner``, the user's optimizer.

    Attributes:
        skip_next: set to skip the next step, as when another optimizer of the trainer has an overflow.
        reports_norm: set on any rank, it has all ranks compute the gradient norm in each step.
        in_window: whether ``ZeroUpdate`` is between the first backward of an accumulation window and its step.
        consolidates_weights: whether ``consolidate`` collects the model too.
        consolidated: the whole state, on the rank that it was last consolidated on.
    """

    def __init__(self, model: nn.Module, optimizer: torch.optim.Optimizer, config: ZeroConfig) -> None:
        self.model, self.inner, self.config = model, optimizer, config
        kind = self._shard(optimizer.param_groups)
        earlier = optimizer.state_dict()["state"] if optimizer.state else {}
        self.state_view = StateElsewhere(stepped=bool(earlier))
        self._state: ShardedState | None = ShardedState(kind, self.group, config.host_memory)
        self.scaler = LossScaler(config.loss_scale) if config.precision == "fp16" else None
        self.sharded_models: list[ShardedModel] = []
        self.last_step, self.consolidates_weights = StepResult(), True
        self.skip_next = self.reports_norm = self.in_window = False
        self.consolidated: dict[int, State] | None = None
        self._arrivals = 0
        self._handles: list[ParamHandle] = []
        original = {name: vars(optimizer)[name] for name in _TAKEN_OVER if name in vars(optimizer)}
        self._finalizer = weakref.finalize(self, _give_back, optimizer, self._handles, original)
        self._finalizer.atexit = False
        for index, group in enumerate(optimizer.param_groups):
            self._register(group["params"], index)
        self.state.load(earlier)
        _take_over(optimizer, self.state_view)

    @property
    def state(self) -> ShardedState:
        return self.check_open()

    def check_open(self) -> ShardedState:
        if self._state is None:
            raise RuntimeError("This ZeroOptimizer has been destroyed. Build a new one around the model.")
        return self._state

    def add_last_group(self) -> None:
        """Take on the parameter group that has just been appended, or remove it again if that fails."""
        groups = self.inner.param_groups
        try:
            self._shard(groups[-1:])
        except BaseException:
            groups.pop()
            raise
        self._register(groups[-1]["params"], len(groups) - 1)
        self.forget_consolidated()

    def _shard(self, groups: Sequence[ParamGroup]) -> inner.Kind:
        parameters = [parameter for group in groups for parameter in group["params"]]
        names = {id(parameter): name for name, parameter in self.model.named_parameters()}
        facts = {"the optimizer's class": type(self.inner).__name__} | inner.hyperparameters(groups)
        for index, group in enumerate(groups):
            order = digest([names.get(id(parameter)) for parameter in group["params"]])
            facts[f"the parameters of group {index}"] = f"digest {order:x}"
        problem, kind, states = None, inner.Kind.ELEMENTWISE, 0.0
        try:
            inner.refuse_unsupported(self.inner)
            _refuse_taken(parameters)
            kind, states = inner.classify(self.inner)
        except ValueError as error:
            problem = error.with_traceback(None)
        try:
            self.group = apply_sharding(self.model, self.config, parameters, states, facts, problem)
        finally:
            del problem
        return kind

    def _register(self, parameters: Sequence[Tensor], param_group: int) -> None:
        for handle in filter(None, map(handle_of, parameters)):
            handle.member.optimizer = weakref.ref(self)
            self.state.add(handle, param_group)
            self._handles.append(handle)
        found = [*sharded_models_of(self.model), *(handle.sharded for handle in self._handles)]
        self.sharded_models = list(dict.fromkeys(found))
        for sharded in self.sharded_models:
            sharded.optimizers.add(self)
            sharded.trained = True

    def close(self) -> None:
        self._state = self.consolidated = None
        self.sharded_models = []
        self._finalizer()

    # Gradients

    @property
    def loss_scale(self) -> float | None:
        return self.scaler.scale if self.scaler else None

    def gradient_norm(self, order: float = 2.0) -> Tensor:
        """Called on every rank."""
        return clipping.total_norm(self.sharded_models, self.state.buckets, order)

    def edit_gradients(self, edit: Callable[[Tensor], object], edit_digest: int) -> None:
        """Called on every rank: apply an elementwise edit in place, once every rank's gradients are reduced."""
        with _torch.internal_ops():
            clipping.edit_gradients(self.state.buckets, edit_digest, edit)

    def note_gradients_used(self) -> None:
        """The gradients that have arrived so far went into a step, or were cleared."""
        self._arrivals = self._count_arrivals()

    def has_unused_gradients(self) -> bool:
        """Whether this rank is between a backward and its step."""
        gradients = ((bucket.chunk.gradients, bucket.members) for bucket in self.state.buckets)
        arrived = self._count_arrivals() != self._arrivals
        return arrived and any((each.reduced | each.unreduced) & members for each, members in gradients)

    def _count_arrivals(self) -> int:
        return sum(sharded.schedule.reducer.arrivals for sharded in self.sharded_models)

    # The whole state on one rank

    def consolidate(self, to: int) -> None:
        """Called on every rank: collect the state, and the weights that are not whole there, on the rank ``to``."""
        self.group.require_equal("consolidate_state_dict()", {"to": str(to)}, "Name the same rank.")
        self.forget_consolidated()
        check_equal(self.sharded_models, "consolidate_state_dict()")
        models = self.sharded_models if self.consolidates_weights else []
        chunks = [chunk for sharded in models for chunk in sharded.chunks.in_order() if not chunk.has_whole_masters]
        weights = {member: chunk.local_shard(member) for chunk in chunks for member in chunk.members}
        state: tuple[dict[int, State], dict[Member, Any]] = self.state.local_shards(), weights
        whole = assemble(self.group, state, self.group.ranks.index(to), self.config.host_memory)
        if whole is not None:
            self.consolidated = whole[0]
            for member, tensor in whole[1].items():
                member.consolidated = tensor
            for sharded in models:
                sharded.consolidated = True

    def forget_consolidated(self) -> None:
        self.consolidated = None
        for sharded in self.sharded_models:
            for chunk in sharded.chunks.values() if sharded.consolidated else ():
                for member in chunk.members:
                    member.consolidated = None
            sharded.consolidated = False


def _refuse_taken(parameters: Sequence[Tensor]) -> None:
    if len(set(map(id, parameters))) < len(parameters):
        raise ValueError("The optimizer lists a parameter twice. List each once, as model.parameters() does.")
    members = [handle.member for handle in map(handle_of, parameters) if handle]
    if any(member.optimizer() for member in members):
        gc.collect()  # the other optimizer may have been dropped in a reference cycle
    for member in members:
        if member.optimizer():
            raise ValueError(
                f"{member.name!r} already belongs to a ZeroOptimizer. Give each parameter to one optimizer, "
                "or destroy() the first."
            )


def _take_over(optimizer: torch.optim.Optimizer, state: StateElsewhere) -> None:
    def refuse(*_: object, **__: object) -> NoReturn:
        raise RuntimeError(
            "This optimizer is inside a ZeroOptimizer, which holds its state. Call the method on the ZeroOptimizer."
        )

    _torch.hide_from_schedulers(refuse)
    vars(optimizer).update(dict.fromkeys(_TAKEN_OVER, refuse), state=state)


def _give_back(optimizer: torch.optim.Optimizer, handles: list[ParamHandle], original: Mapping[str, object]) -> None:
    """Undo ``_take_over`` when a ZeroOptimizer is destroyed or dropped. As a finaliser, it must not communicate."""
    for name in _TAKEN_OVER:
        vars(optimizer).pop(name, None)
    vars(optimizer).update(original)
    optimizer.state = collections.defaultdict(dict)
    for handle in handles:
        handle.member.optimizer = lambda: None
    for chunk in {handle.chunk for handle in handles}:
        if not any(member.optimizer() for member in chunk.members):
            chunk.gradients.forget()
        chunk.context.pool.drop_cache()
    handles.clear()
