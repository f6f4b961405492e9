"""``ZeroOptimizer``."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import os
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from ignite_zero import _torch
from ignite_zero._config import ZeroConfig, merge
from ignite_zero._model import calls
from ignite_zero._model.handles import sharded_models_of
from ignite_zero._model.unwrap import remove_sharding
from ignite_zero._model.wrap import config_of
from ignite_zero._optim import clipping, inner
from ignite_zero._optim.core import OptimizerCore
from ignite_zero._optim.inner import State
from ignite_zero._optim.state import number_groups
from ignite_zero._optim.step import run_step
from ignite_zero._sharding.reducer import scaled_loss

_HOOKS = [f"{call}_{when}" for call in ("step", "state_dict", "load_state_dict") for when in ("pre", "post")]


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
        if any(sharded.trained for sharded in sharded_models_of(model)):  # one optimizer's clipping is not another's
            default = dataclasses.replace(default, max_grad_norm=None)
        self.config = merge(config, settings, default)
        if not isinstance(optimizer, torch.optim.Optimizer):
            inner.refuse_unsupported(optimizer)
        self._inner = optimizer
        self._core = core = OptimizerCore(model, optimizer, self.config)
        if core.state.kind is inner.Kind.COUPLED and core.group.size > 1:
            warnings.warn(
                f"{type(optimizer).__name__} does not seem to treat each parameter on its own, so every rank steps all "
                "of them and keeps all of its state. The result is right, but the step saves no memory.",
                stacklevel=2,
            )
        _warn_of_one_thread(core)
        groups = optimizer.param_groups
        self.__setstate__({"defaults": optimizer.defaults, "state": core.state_view, "param_groups": groups})
        for name in _HOOKS:
            _torch.share_optimizer_hooks(optimizer, self, name)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """As in plain PyTorch. Call it on every rank."""
        self._core.check_open()
        torch.optim.Optimizer.add_param_group(self, param_group)
        self._core.add_last_group()

    # Gradients

    def backward(self, loss: Tensor, **kwargs: Any) -> None:
        """``loss.backward(**kwargs)``, with the loss scaled under ``precision="fp16"``."""
        if self._core.loss_scale is None:
            loss.backward(**kwargs)
            return
        # One backward serves all of a model's optimizers, so an overflow in any of them must lower its scale.
        others = [each.loss_scale for sharded in self._core.sharded_models for each in sharded.optimizers]
        scale = min(filter(None, (self._core.loss_scale, *others)))
        with scaled_loss(scale):
            (loss.float() * scale).backward(**kwargs)

    @contextlib.contextmanager
    def no_sync(self) -> Iterator[None]:
        """Context in which a backward at stage 1 keeps its gradients local. Later stages reduce anyway."""
        reducers = [sharded.schedule.reducer for sharded in self._core.sharded_models]
        for reducer in reducers:
            reducer.deferring += 1
        try:
            yield
        finally:
            for reducer in reducers:
                reducer.deferring -= 1

    def zero_grad(self, set_to_none: bool = True) -> None:
        """As in plain PyTorch."""
        buckets = self._core.state.buckets
        calls.unwind()
        if not set_to_none:
            self._core.edit_gradients(Tensor.zero_, 0)
        with _torch.internal_ops():
            for bucket in buckets if set_to_none else ():
                bucket.sharded.schedule.reducer.clear(bucket.chunk, bucket.members)
        self._core.note_gradients_used()

    def clip_grad_norm_(self, max_norm: float, norm_type: float = 2.0) -> Tensor:
        """Clip this optimizer's gradients by their global norm, and return that norm. Call it on every rank."""
        if not (max_norm >= 0 and norm_type > 0):
            raise ValueError(f"max_norm={max_norm} must be at least 0, and norm_type={norm_type} above 0.")
        norm = self._core.gradient_norm(float(norm_type))
        clipping.clip(self._core.state.buckets, norm, max_norm)
        return norm

    # The step

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update the weights. Call it on every rank. Under fp16, all ranks skip a step whose gradients overflowed."""
        self._core.check_open()
        loss = None
        calls.unwind()
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        _torch.note_step_for_schedulers(self._inner)
        run_step(self._core)
        return loss

    # State

    def consolidate_state_dict(self, to: int = 0) -> None:
        """Collect the whole state on the rank ``to``. Call it on every rank.

        Until the next step or load, that rank can call ``state_dict()`` on this optimizer and on the model alone.
        """
        ranks = self._core.group.ranks
        if to not in ranks or isinstance(to, bool):
            raise ValueError(f"to={to!r} is not a rank of the process group. Choose one of {ranks}.")
        self._core.consolidate(to)

    def state_dict(self) -> dict[str, Any]:
        """The whole state on the CPU, in the wrapped optimizer's own format.

        Call it on every rank, or on one after ``consolidate_state_dict``.
        """
        core = self._core
        if core.consolidated is None:
            return pack_state(self, core.state.whole)
        return pack_state(self, lambda: {number: dict(state) for number, state in (core.consolidated or {}).items()})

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
        self._core.state.load({numbers[key]: state for key, state in state_dict["state"].items() if key in numbers})
        for group, saved in zip(self.param_groups, groups):  # in place, for the schedulers that hold them
            for name in group.keys() - {"params", "param_names", *self.defaults}:
                del group[name]
            group.update(copy.deepcopy(inner.settings_of(saved)))
        self._core.state_view.stepped = bool(state_dict["state"])
        self._core.forget_consolidated()
        for hook in _torch.optimizer_hooks(self, "load_state_dict_post").values():
            hook(self)

    def __getstate__(self) -> NoReturn:
        raise TypeError(
            "A ZeroOptimizer is one rank's share and cannot be copied or pickled. Use its state_dict(). To save an "
            "object whose state refers to it, as Ignite's plateau scheduler does, use ignite_zero.Checkpoint."
        )

    # Destroying

    def destroy(self, keep_weights: bool = True) -> None:
        """Free everything, and leave an ordinary model on the CPU, or on ``meta`` without ``keep_weights``.

        Call it on every rank. Other optimizers of the same model are destroyed too. A second call does nothing.
        """
        remove_sharding(self._core.model, self._core.sharded_models, keep_weights)

    def __enter__(self) -> ZeroOptimizer:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        remove_sharding(self._core.model, self._core.sharded_models, keep_weights=True, communicate=kind is None)


def _warn_of_one_thread(core: OptimizerCore) -> None:
    """torchrun leaves each rank one thread, which is far too slow for an update on the host."""
    on_host = core.config.offload_optimizer and not all(each.pool.in_host_memory for each in core.sharded_models)
    cores = (os.cpu_count() or 1) // max(core.group.neighbours.values(), default=1)
    if on_host and torch.get_num_threads() == 1 and cores >= 4:
        warnings.warn(
            f"With offload_optimizer the update runs on the CPU, and this rank has one thread for its {cores} cores. "
            f"Call torch.set_num_threads({cores}), or set OMP_NUM_THREADS.",
            stacklevel=3,
        )


def pack_state(optimizer: ZeroOptimizer, state: Callable[[], dict[int, State]]) -> dict[str, Any]:
    """A state dict around what ``state`` returns, with the user's hooks run before and after."""
    for hook in _torch.optimizer_hooks(optimizer, "state_dict_pre").values():
        hook(optimizer)
    packed = {"state": state(), "param_groups": number_groups(optimizer.param_groups)}
    for hook in _torch.optimizer_hooks(optimizer, "state_dict_post").values():
        packed = hook(optimizer, packed) or packed
    return packed
