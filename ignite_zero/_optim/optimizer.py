"""``ZeroOptimizer``."""

from __future__ import annotations

import collections
import contextlib
import copy
import dataclasses
import gc
import math
import warnings
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ignite_zero import _torch
from ignite_zero._chunks.owner import Owner, owners_of
from ignite_zero._chunks.reducing import scaled_loss
from ignite_zero._config import ZeroConfig, merge
from ignite_zero._model import calls
from ignite_zero._model.slots import Slot, slot_of
from ignite_zero._model.state import assemble, check_equal
from ignite_zero._model.wrap import adopt, config_of, dissolve
from ignite_zero._optim import clipping, inner
from ignite_zero._optim.agreement import hyperparameters, meet_for_step
from ignite_zero._optim.scaler import LossScaler
from ignite_zero._optim.state import ShardedState, StateElsewhere, number_groups
from ignite_zero._optim.update import promote, update
from ignite_zero._transfer.ballot import digest

WATCH_NORM = 1  # set in _watched on any rank, it has all ranks compute the gradient norm in each step
_HOOKS = [f"{call}_{when}" for call in ("step", "state_dict", "load_state_dict") for when in ("pre", "post")]
_TAKEN_OVER = ("step", "state_dict", "load_state_dict", "add_param_group")


class ZeroOptimizer(torch.optim.Optimizer):
    """Shards a model in place, and runs your own optimizer on this rank's share. Build it on every rank.

    It takes the place of ``idist.auto_model`` and ``idist.auto_optim``. Ranks start from rank 0's weights and buffers,
    and each step is the one that plain PyTorch takes on the mean of the ranks' losses.

    Args:
        model: keeps its Parameter objects and ``state_dict`` keys, and moves to the compute device.
        optimizer: over any of the model's parameters. Its ``param_groups`` stay live, so a scheduler may hold either.
        config: by default the one that the model was built under.
        settings: override ``config``; see :class:`ZeroConfig`.

    Examples:
        >>> model = torch.nn.Linear(8, 2)
        >>> optimizer = ZeroOptimizer(model, torch.optim.AdamW(model.parameters()), stage=3)
        >>> model(torch.ones(8)).sum().backward()
        >>> optimizer.step()
    """

    def __init__(
        self, model: nn.Module, optimizer: torch.optim.Optimizer, config: ZeroConfig | None = None, **settings: Any
    ) -> None:
        default = config_of(model) or ZeroConfig()
        if any(owner.trained for owner in owners_of(model)):  # one optimizer's clipping is not another's
            default = dataclasses.replace(default, max_grad_norm=None)
        self.config = merge(config, settings, default)
        if not isinstance(optimizer, torch.optim.Optimizer):
            inner.refuse_unsupported(optimizer)
        self._model, self._inner, self._timeout = model, optimizer, self.config.timeout
        kind = self._adopt(optimizer.param_groups, None)
        if kind is inner.Kind.COUPLED and self._team.size > 1:
            warnings.warn(
                f"{type(optimizer).__name__} does not seem to treat each parameter on its own, so every rank steps all "
                "of them and keeps all of its state. The result is right, but the step saves no memory.",
                stacklevel=2,
            )
        earlier = optimizer.state_dict()["state"] if optimizer.state else {}
        state = StateElsewhere(stepped=bool(earlier))
        self.__setstate__({"defaults": optimizer.defaults, "state": state, "param_groups": optimizer.param_groups})
        for name in _HOOKS:
            _torch.share_optimizer_hooks(optimizer, self, name)

        self._state: ShardedState | None = ShardedState(kind, self._team, self._timeout, self.config.host_memory)
        self._scaler = LossScaler(self.config.loss_scale) if self.config.precision == "fp16" else None
        self._owners: list[Owner] = []
        self._consolidated: dict[int, Any] | None = None
        self._grad_norm: Tensor | None = None
        self._skipped = self._window_open = False
        self._must_skip = False  # set by ZeroUpdate, when another optimizer of the trainer has an overflow
        self._watched = self._backwards = 0
        self._slots: list[Slot] = []
        self._finalizer = weakref.finalize(
            self,
            _let_go,
            optimizer,
            self._slots,
            {name: vars(optimizer)[name] for name in _TAKEN_OVER if name in vars(optimizer)},
        )
        self._finalizer.atexit = False
        for index, group in enumerate(self.param_groups):
            self._claim(group["params"], index)
        self._state.load(earlier)
        _take_over(optimizer, state)

    def _adopt(self, groups: Sequence[Mapping[str, Any]], kind: inner.Kind | None) -> inner.Kind:
        parameters = [parameter for group in groups for parameter in group["params"]]
        names = {id(parameter): name for name, parameter in self._model.named_parameters()}
        facts = {"the optimizer's class": type(self._inner).__name__} | hyperparameters(groups)
        for index, group in enumerate(groups):
            facts[f"the parameters of group {index}"] = (
                f"digest {digest([names.get(id(p)) for p in group['params']]):x}"
            )
        problem, found, states = None, inner.Kind.ELEMENTWISE, 0.0
        try:
            inner.refuse_unsupported(self._inner)
            _refuse_claimed(parameters)
            found, states = inner.classify(self._inner)
        except ValueError as error:
            problem = error.with_traceback(None)
        try:
            self._team = adopt(self._model, self.config, parameters, states, facts, problem)
        finally:
            del problem
        return kind or found

    def _claim(self, parameters: Sequence[Tensor], group: int) -> None:
        for slot in filter(None, map(slot_of, parameters)):
            slot.member.optimizer = weakref.ref(self)
            self._live.add(slot, group)
            self._slots.append(slot)
        self._owners = list(dict.fromkeys([*owners_of(self._model), *(slot.chunk.owner for slot in self._slots)]))
        for owner in self._owners:
            owner.optimizers.add(self)
            owner.trained = True

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """As in plain PyTorch. Call it on every rank."""
        kind = self._live.kind
        torch.optim.Optimizer.add_param_group(self, param_group)
        try:
            self._adopt(self.param_groups[-1:], kind)
        except BaseException:
            self.param_groups.pop()
            raise
        self._claim(self.param_groups[-1]["params"], len(self.param_groups) - 1)
        self._forget_consolidated()

    @property
    def _live(self) -> ShardedState:
        if self._state is None:
            raise RuntimeError("This ZeroOptimizer has been destroyed. Build a new one around the model.")
        return self._state

    # Gradients

    def backward(self, loss: Tensor, **kwargs: Any) -> None:
        """``loss.backward(**kwargs)``, with the loss scaled under ``precision="fp16"``."""
        if self._scaler is None:
            loss.backward(**kwargs)
            return
        # One backward serves all of a model's optimizers, so an overflow in any of them must lower its scale.
        scalers = [each._scaler for owner in self._owners for each in owner.optimizers]
        scale = min(scaler.scale for scaler in (self._scaler, *scalers) if scaler)
        with scaled_loss(scale):
            (loss.float() * scale).backward(**kwargs)

    @contextlib.contextmanager
    def no_sync(self) -> Iterator[None]:
        """Context in which a backward at stage 1 keeps its gradients local. Later stages reduce anyway."""
        owners = list(self._owners)
        for owner in owners:
            owner.reducer.deferring += 1
        try:
            yield
        finally:
            for owner in owners:
                owner.reducer.deferring -= 1

    def zero_grad(self, set_to_none: bool = True) -> None:
        """As in plain PyTorch."""
        buckets = self._live.buckets
        calls.unwind()
        with _torch.plumbing():
            if not set_to_none:
                clipping.edit_gradients(buckets, 0, lambda piece: piece.zero_())
            for bucket in buckets if set_to_none else ():
                bucket.chunk.gradients.clear(bucket.members)
        self._backwards = sum(owner.backwards for owner in self._owners)

    def clip_grad_norm_(self, max_norm: float, norm_type: float = 2.0) -> Tensor:
        """Clip this optimizer's gradients by their global norm, and return that norm. Call it on every rank."""
        if not (max_norm >= 0 and norm_type > 0):
            raise ValueError(f"max_norm={max_norm} must be at least 0, and norm_type={norm_type} above 0.")
        norm = self._gradient_norm(float(norm_type))
        clipping.clip(self._live.buckets, norm, max_norm)
        return norm

    def _gradient_norm(self, order: float = 2.0) -> Tensor:
        return clipping.total_norm(self._owners, self._live.buckets, order)

    @property
    def _unstepped(self) -> bool:
        arrived = sum(owner.backwards for owner in self._owners) != self._backwards
        gradients = ((bucket.chunk.gradients, bucket.members) for bucket in self._live.buckets)
        return arrived and any((each.reduced | each.unreduced) & members for each, members in gradients)

    @property
    def _loss_scale(self) -> float | None:
        return self._scaler.scale if self._scaler else None

    # The step

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update the weights. Call it on every rank. Under fp16, all ranks skip a step whose gradients overflowed."""
        state, loss = self._live, None
        calls.unwind()
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        self._inner._opt_called = True  # type: ignore[attr-defined]  # what a scheduler that holds it looks at
        with _torch.plumbing(), _torch.profiled("ignite_zero::step"):
            for owner in self._owners:  # before the ranks meet, so that none has a mapping of what another updates
                owner.gatherer.release_all(owner)
            watched = meet_for_step(self._owners, state.number, self.param_groups, self._watched)
            self._forget_consolidated()
            limit = self.config.max_grad_norm
            wanted = limit is not None or self._scaler or watched & WATCH_NORM
            self._grad_norm = norm = self._gradient_norm() if wanted else None
            self._skipped = bool(self._scaler and norm is not None and not math.isfinite(norm.item()))
            self._skipped, self._must_skip = self._skipped or self._must_skip, False
            if not self._skipped:
                if limit is not None and norm is not None:
                    clipping.clip(state.buckets, norm, limit)
                with self._team.in_step():
                    update(self._inner, state.kind, state.buckets)
                self.state.stepped = True  # type: ignore[attr-defined]
            for owner in self._owners:
                owner.gatherer.release_all(owner)
                owner.account.end_step()
                promote(owner, state.buckets)
        self._backwards = sum(owner.backwards for owner in self._owners)
        if self._scaler:
            self._scaler.update(self._skipped)
        return loss

    # State

    def consolidate_state_dict(self, to: int = 0) -> None:
        """Collect the whole state on the rank ``to``. Call it on every rank.

        Until the next step or load, that rank can call ``state_dict()`` on this optimizer and on the model alone.
        """
        if to not in self._team.ranks or isinstance(to, bool):
            raise ValueError(f"to={to!r} is not a rank of the process group. Choose one of {self._team.ranks}.")
        self._team.require_equal("consolidate_state_dict()", {"to": str(to)}, "Name the same rank.", self._timeout)
        self._forget_consolidated()
        check_equal(self._owners, "consolidate_state_dict()")
        chunks = [chunk for owner in self._owners for chunk in owner.all_chunks()]
        away = [chunk for chunk in chunks if not chunk.resident or chunk.master is not chunk.weights]
        tree = (self._live.parts(), [[chunk.part(member) for member in chunk.members] for chunk in away])
        whole = assemble(self._team, tree, self._team.ranks.index(to), self._timeout, self.config.host_memory)
        if whole is not None:
            self._consolidated = whole[0]
            for chunk, tensors in zip(away, whole[1]):
                for member, tensor in zip(chunk.members, tensors):
                    member.consolidated = tensor
            for owner in self._owners:
                owner.consolidated = True

    def _forget_consolidated(self) -> None:
        self._consolidated = None
        for owner in self._owners:
            for chunk in owner.all_chunks() if owner.consolidated else ():
                for member in chunk.members:
                    member.consolidated = None
            owner.consolidated = False

    def state_dict(self) -> dict[str, Any]:
        """The whole state on the CPU, in the wrapped optimizer's own format.

        Call it on every rank, or on one after ``consolidate_state_dict``.
        """
        if self._consolidated is None:
            return self._pack(self._live.whole)
        return self._pack(lambda: {number: dict(state) for number, state in (self._consolidated or {}).items()})

    def _local_state_dict(self) -> dict[str, Any]:
        self._team.vote("saving the optimizer", 0, self._timeout)
        return self._pack(self._live.parts)

    def _pack(self, state: Callable[[], Any]) -> dict[str, Any]:
        for hook in _torch.optimizer_hooks(self, "state_dict_pre").values():
            hook(self)
        packed = {"state": state(), "param_groups": number_groups(self.param_groups)}
        for hook in _torch.optimizer_hooks(self, "state_dict_post").values():
            packed = hook(self, packed) or packed
        return packed

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load a whole state, from any world size and stage or from plain PyTorch. Call it on every rank."""
        for hook in _torch.optimizer_hooks(self, "load_state_dict_pre").values():
            state_dict = hook(self, dict(state_dict)) or state_dict
        groups = state_dict["param_groups"]
        found, expected = ([len(group["params"]) for group in each] for each in (groups, self.param_groups))
        if found != expected:
            raise ValueError(
                f"The loaded state has parameter groups of sizes {found}, and this optimizer has {expected}. "
                "Build it with the same groups as the one that was saved."
            )
        numbers = {key: number for number, key in enumerate(key for group in groups for key in group["params"])}
        self._live.load({numbers[key]: state for key, state in state_dict["state"].items() if key in numbers})
        for group, saved in zip(self.param_groups, groups):  # in place, for the schedulers that hold them
            for name in group.keys() - {"params", "param_names", *self.defaults}:
                del group[name]
            group.update(copy.deepcopy(inner.settings_of(saved)))
        self.state.stepped = bool(state_dict["state"])  # type: ignore[attr-defined]
        self._forget_consolidated()
        for hook in _torch.optimizer_hooks(self, "load_state_dict_post").values():
            hook(self)

    def _extra_state(self) -> dict[str, Any]:
        return {"loss_scaler": self._scaler.state_dict()} if self._scaler else {}

    def _load_extra_state(self, state: Mapping[str, Any]) -> None:
        if self._scaler and "loss_scaler" in state:
            self._scaler.load_state_dict(state["loss_scaler"])

    def __getstate__(self) -> dict[str, Any]:
        raise TypeError(
            "A ZeroOptimizer is one rank's share and cannot be copied or pickled. Use its state_dict(). To save an "
            "object whose state refers to it, as Ignite's plateau scheduler does, use ignite_zero.Checkpoint."
        )

    # The end

    def destroy(self, keep_weights: bool = True) -> None:
        """Free everything, and leave an ordinary model on the CPU, or on ``meta`` without ``keep_weights``.

        Call it on every rank. Other optimizers of the same model are destroyed too. A second call does nothing.
        """
        dissolve(self._model, self._owners, keep_weights)

    def __enter__(self) -> ZeroOptimizer:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        dissolve(self._model, self._owners, keep_weights=True, communicate=kind is None)

    def _retire(self) -> None:
        self._state = self._consolidated = None
        self._owners = []
        self._finalizer()


def _refuse_claimed(parameters: Sequence[Tensor]) -> None:
    if len(set(map(id, parameters))) < len(parameters):
        raise ValueError("The optimizer lists a parameter twice. List each once, as model.parameters() does.")
    slots = list(filter(None, map(slot_of, parameters)))
    if any(slot.member.optimizer() for slot in slots):
        gc.collect()  # the other optimizer may have been dropped in a reference cycle
    for slot in slots:
        if slot.member.optimizer():
            raise ValueError(
                f"{slot.member.name!r} already belongs to a ZeroOptimizer. Give each parameter to one optimizer, "
                "or destroy() the first."
            )


def _take_over(optimizer: torch.optim.Optimizer, state: StateElsewhere) -> None:
    def refuse(*_: Any, **__: Any) -> None:
        raise RuntimeError(
            "This optimizer is inside a ZeroOptimizer, which holds its state. Call the method on the ZeroOptimizer."
        )

    refuse._wrapped_by_lr_sched = True  # type: ignore[attr-defined]  # or a scheduler would wrap it, or warn
    vars(optimizer).update(dict.fromkeys(_TAKEN_OVER, refuse), state=state)


def _let_go(optimizer: torch.optim.Optimizer, slots: list[Slot], original: dict[str, Any]) -> None:
    """Runs when a ZeroOptimizer is destroyed or dropped. As a finaliser, it must not communicate."""
    for name in _TAKEN_OVER:
        vars(optimizer).pop(name, None)
    vars(optimizer).update(original)
    optimizer.state = collections.defaultdict(dict)
    for slot in slots:
        slot.member.optimizer = lambda: None
    for chunk in {slot.chunk for slot in slots}:
        if not any(member.optimizer() for member in chunk.members):
            chunk.gradients.forget()
        chunk.owner.account.drop_cache()
    slots.clear()
