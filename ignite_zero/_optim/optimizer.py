"""``ZeroOptimizer``, the public class. Its state is in ``core.py``, and its step in ``step.py``."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NoReturn, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ignite_zero import _torch
from ignite_zero._config import OF_THE_STEP, Setting, ZeroConfig, merge
from ignite_zero._model import calls
from ignite_zero._model.unwrap import remove_sharding
from ignite_zero._model.wrap import config_of
from ignite_zero._optim import loading, offload, takeover
from ignite_zero._optim.core import OptimizerCore, cores_of
from ignite_zero._optim.kinds import refuse_unsupported
from ignite_zero._optim.models import Models, as_one_module, roots_of
from ignite_zero._optim.outline import Outline
from ignite_zero._optim.param_groups import parameters_of
from ignite_zero._optim.state_dict import OptimizerState, pack, pack_shards
from ignite_zero._optim.step import run_method, run_step
from ignite_zero._optim.wrapped import HOOKS, ClosureResult
from ignite_zero._sharding.reducer import scaled_loss
from ignite_zero._tensors.handles import sharded_models_of

Loss = TypeVar("Loss")


class ZeroOptimizer(torch.optim.Optimizer):
    """Shards a model in place, and runs your own optimizer on this rank's share. Build it on every rank.

    It takes the place of ``idist.auto_model`` and ``idist.auto_optim``. Ranks start from rank 0's weights and buffers,
    and each step is the one that plain PyTorch takes on the mean of the ranks' losses.

    Args:
        model: a module, or a list of them. Each keeps its Parameter objects and ``state_dict`` keys, and moves to the
            compute device.
        optimizer: over any of the model's parameters. Its ``param_groups`` stay live, so a scheduler may hold either.
            An earlier ``ZeroOptimizer`` that has any of those parameters is replaced, and can no longer be used.
        config: by default the one that the model was built under.
        settings: override ``config``; see :class:`ZeroConfig`.

    Examples:
        >>> model = torch.nn.Linear(8, 2)
        >>> optimizer = ZeroOptimizer(model, torch.optim.AdamW(model.parameters()), stage=3)
        >>> model(torch.ones(8)).sum().backward()
        >>> optimizer.step()
    """

    _core: OptimizerCore
    _inner: torch.optim.Optimizer

    def __init__(
        self, model: Models, optimizer: torch.optim.Optimizer, config: ZeroConfig | None = None, **settings: Setting
    ) -> None:
        model = as_one_module(model)
        if isinstance(optimizer, ZeroOptimizer):
            optimizer._core.check_open()
            optimizer = optimizer._inner
        if not (isinstance(optimizer, torch.optim.Optimizer) and hasattr(optimizer, "state")):  # a wrapper may lack it
            refuse_unsupported(optimizer)
        default = config_of(model) or ZeroConfig()
        if any(sharded.trained for sharded in sharded_models_of(model)):
            # Settings such as ``max_grad_norm`` were meant for the earlier optimizer, so they are not inherited.
            default = dataclasses.replace(default, **{name: getattr(ZeroConfig, name) for name in OF_THE_STEP})
        self.config = merge(config, settings, default)
        core = _existing_core(optimizer, model, self.config) or OptimizerCore(model, optimizer, self.config, run_method)
        self._core = core
        self._inner = optimizer
        _warn_of_one_thread(core)
        _warn_of_separate_clipping(core)
        _warn_of_clipping_by_group(core)
        # ``Optimizer.__setstate__`` makes torch's hook tables, and wraps ``step`` so that the hooks run. It also adds
        # a key to ``defaults``, so it gets a throwaway dict. Once that is deleted, ``defaults`` is the inner one's.
        self.__setstate__({"defaults": {}})
        del vars(self)["defaults"]
        for name in HOOKS:
            _torch.share_optimizer_hooks(optimizer, self, name)

    # Public attributes and methods, such as ``param_groups`` and ``state``, are those of the user's optimizer.

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(vars(self).get("_inner"), name):
            raise AttributeError(f"Neither ZeroOptimizer nor the optimizer inside it has an attribute {name!r}.")
        return getattr(self._inner, name)

    def __setattr__(self, name: str, value: object) -> None:
        is_own = name.startswith("_") or name in vars(self) or hasattr(type(self), name)
        if not is_own and "_inner" in vars(self) and hasattr(self._inner, name):
            setattr(self._inner, name, value)
        else:
            super().__setattr__(name, value)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Add a group of parameters, as in plain PyTorch. Call it on every rank."""
        self._core.add_group(param_group)

    # Gradients

    def backward(self, loss: Tensor, **kwargs: Any) -> None:
        """Call ``loss.backward(**kwargs)``, with the loss scaled under ``precision="fp16"``."""
        if self._core.loss_scale is None:
            with self._advice():
                loss.backward(**kwargs)
            return
        # One backward serves all of a model's optimizers, so an overflow in any of them must lower its scale.
        scale = self._core.loss_scale
        for sharded in self._core.sharded_models:
            for other in sharded.optimizers:
                scale = min(scale, other.loss_scale or scale)
        with scaled_loss(scale), self._advice():
            (loss.float() * scale).backward(**kwargs)

    @contextlib.contextmanager
    def no_sync(self) -> Iterator[None]:
        """Context in which a backward at stage 1 keeps its gradients local. Stages 2 and 3 reduce anyway."""
        reducers = [sharded.schedule.reducer for sharded in self._core.sharded_models]
        for reducer in reducers:
            reducer.deferring += 1
        try:
            yield
        finally:
            for reducer in reducers:
                reducer.deferring -= 1

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Drop the gradients, or set them to zero, as in plain PyTorch."""
        calls.unwind()
        self._core.clear_gradients(set_to_none)

    def clip_grad_norm_(self, max_norm: float, norm_type: float = 2.0) -> Tensor:
        """Clip this optimizer's gradients by their global norm, and return that norm. Call it on every rank."""
        if not (max_norm >= 0 and norm_type > 0):
            raise ValueError(f"max_norm={max_norm} must be at least 0, and norm_type={norm_type} above 0.")
        return self._core.clip(max_norm, float(norm_type))

    @property
    def grad_norm(self) -> float | None:
        """The last step's global norm before clipping, or ``None`` if nothing asked for it. It communicates nothing."""
        norm = self._core.last_step.grad_norm
        return None if norm is None else float(norm)

    # The step

    @torch.compiler.disable
    def step(self, closure: Callable[[], Loss] | None = None) -> Loss | None:  # type: ignore[override]
        """Update the weights. Call it on every rank. Under fp16, all ranks skip a step whose gradients overflowed."""
        self._core.check_open()
        takeover.check_step_not_replaced(self._core.wrapped)
        if self._core.offloads:
            raise RuntimeError("step() was called inside `with optimizer.offloaded()`. Leave that block first.")
        loss = None
        calls.unwind()
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        _torch.note_step_for_schedulers(self._inner)
        with self._advice():
            run_step(self._core, None if closure is None else ClosureResult(loss))
        return loss

    def _advice(self) -> contextlib.AbstractContextManager[None]:
        """Return a context that adds the next setting to try to an out-of-memory error."""
        models = self._core.sharded_models
        return models[0].pool.advice if models else contextlib.nullcontext()

    def offloaded(self) -> contextlib.AbstractContextManager[None]:
        """Context in which optimizer state, masters and gradients are on the host, so that the device has their room.

        Enter it on every rank. The model can be called inside it, and training goes on bit for bit after it.
        """
        return offload.offloaded(self._core)

    # State

    def consolidate_state_dict(self, to: int = 0) -> None:
        """Collect the whole state on the rank ``to``. Call it on every rank.

        Until the next step or load, that rank can call ``state_dict()`` on this optimizer and on the model alone.
        """
        ranks = self._core.group.ranks
        if to not in ranks or isinstance(to, bool):
            raise ValueError(f"to={to!r} is not a rank of the process group. Choose one of {ranks}.")
        self._core.consolidate(to)

    def state_dict(self) -> OptimizerState:
        """Return the whole state on the CPU, in the wrapped optimizer's own format.

        One rank may call it alone. The others hand over their shards when they next wait, as in a barrier.
        """
        core = self._core
        core.current()
        return _with_hooks(self, lambda: pack(core.wrapped, core.whole_state()))

    def load_state_dict(self, state_dict: OptimizerState) -> None:
        """Load a whole state, from any world size and stage or from plain PyTorch. Call it on every rank."""
        for hook in _torch.optimizer_hooks(self, "load_state_dict_pre").values():
            state_dict = hook(self, dict(state_dict)) or state_dict
        self._core.state_view.stepped = loading.load(self._core.runner, self._core.current(), state_dict)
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

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        core = self._core
        remove_sharding(core.model, core.sharded_models, keep_weights=True, communicate=error_type is None)


def _existing_core(optimizer: torch.optim.Optimizer, model: nn.Module, config: ZeroConfig) -> OptimizerCore | None:
    """Return the core that wraps ``optimizer`` already, as when a notebook's cell is run again, or else ``None``.

    The new ``ZeroOptimizer`` takes that core with its state. So this raises if the model or the settings differ.
    """
    parameters = [parameter for group in optimizer.param_groups for parameter in parameters_of(group)]
    core = next((core for core in cores_of(parameters) if core.inner is optimizer), None)
    if core is None:
        return None
    changed = [f"{name}={value!r}" for name, value in vars(core.config).items() if getattr(config, name) != value]
    if roots_of(core.model) != roots_of(model):
        changed.insert(0, "another model")
    if changed:
        raise ValueError(
            f"This {core.wrapped.name} is already wrapped in a ZeroOptimizer with {changed[0]}. To change that, build "
            "a new optimizer and wrap that. Carry the state over with state_dict() and load_state_dict()."
        )
    return core


def _warn_of_clipping_by_group(core: OptimizerCore) -> None:
    if core.config.max_grad_norm and dist.is_initialized() and core.group.size < dist.get_world_size():
        warnings.warn(
            f"max_grad_norm clips by the norm of the gradients in this process_group, of ranks {core.group.ranks}. The "
            "gradients of other ranks do not count, as under DDP. If they are parts of one model, leave it out and "
            "clip by a norm that you reduce over all ranks.",
            stacklevel=3,
        )


def _warn_of_one_thread(core: OptimizerCore) -> None:
    """Warn if the update runs on the host with the one thread that torchrun leaves a rank, which is far too slow."""
    has_device = not all(sharded.pool.in_host_memory for sharded in core.sharded_models)
    on_host = has_device and any(sharded.config.offload_optimizer for sharded in core.sharded_models)
    cores = (os.cpu_count() or 1) // max(core.group.neighbours.values(), default=1)
    if on_host and torch.get_num_threads() == 1 and cores >= 4:
        warnings.warn(
            f"With offload_optimizer the update runs on the CPU, and this rank has one thread for its {cores} cores. "
            f"Call torch.set_num_threads({cores}), or set OMP_NUM_THREADS.",
            stacklevel=3,
        )


def _warn_of_separate_clipping(core: OptimizerCore) -> None:
    others = {other for sharded in core.sharded_models for other in sharded.optimizers if other is not core}
    another_clips = any(isinstance(other, OptimizerCore) and other.config.max_grad_norm for other in others)
    if core.config.max_grad_norm and another_clips:
        warnings.warn(
            "Two optimizers of one model have max_grad_norm, and each clips by the norm of its own parameters. To clip "
            "by the whole model's norm, leave it out and call torch.nn.utils.clip_grad_norm_(model.parameters(), ...).",
            stacklevel=3,
        )


def sharded_state_dict(optimizer: ZeroOptimizer, shards: Callable[[], dict[int, Outline]]) -> OptimizerState:
    """Called on all ranks at once: return a state dict with this rank's ``LocalShard`` of each tensor."""
    core = optimizer._core
    return _with_hooks(optimizer, lambda: pack_shards(core.wrapped, core.state, shards()))


def _with_hooks(optimizer: ZeroOptimizer, make: Callable[[], OptimizerState]) -> OptimizerState:
    """Return the state dict that ``make`` gives, with the user's hooks run before and after it."""
    optimizer._core.runner.check_intact()
    for hook in _torch.optimizer_hooks(optimizer, "state_dict_pre").values():
        hook(optimizer)
    packed = make()
    for hook in _torch.optimizer_hooks(optimizer, "state_dict_post").values():
        packed = hook(optimizer, packed) or packed
    return packed
