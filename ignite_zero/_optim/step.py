"""The optimizer's step, from the ranks' meeting to the updated weights."""

import contextlib
import math
import numbers
from collections.abc import Iterator

import torch
from torch import Tensor

from ignite_zero import _torch
from ignite_zero._comm.request import digest
from ignite_zero._model import calls
from ignite_zero._model.buffers import follow_rank_0
from ignite_zero._model.state import check_equal
from ignite_zero._optim import clipping
from ignite_zero._optim.core import OptimizerCore, StepResult
from ignite_zero._optim.inner import hyperparameters
from ignite_zero._optim.pieces import move_state_to_device
from ignite_zero._optim.sharded_state import STATE_DIFFERS
from ignite_zero._optim.wrapped import Call
from ignite_zero._sharding.edits import GRADIENTS_DIFFER

_LABEL = "optimizer.step()"
_REPORTS_NORM = 1  # flags that any rank may set at the meeting
_HAS_DEFERRED = 2


def run_step(core: OptimizerCore, loss: tuple[object] | None) -> None:
    """Called on every rank, with what the closure has returned. It leaves its outcome in ``core.last_step``."""
    state = core.current()
    max_norm = core.config.max_grad_norm
    buckets = state.buckets
    with _torch.profiled("ignite_zero::step"), _torch.internal_ops(), _at_rest(core, _LABEL) as reports_norm:
        follow_rank_0(core.model, core.sharded_models[0].context)
        skips = bool(core.scaler or core.config.skip_nonfinite)
        norm = _gradient_norm(core) if max_norm is not None or skips or reports_norm else None
        overflowed = skips and norm is not None and not gradients_are_finite(core, norm)
        reported = norm if core.clipped_norm is None else core.clipped_norm
        core.last_step = StepResult(overflowed or core.skip_next, reported)
        core.clipped_norm = None
        core.skip_next = False
        if not core.last_step.skipped:
            factor = None if max_norm is None or norm is None else clipping.begin(buckets, norm, max_norm)
            core.runner.step(Call(core.wrapped, loss=_mean_loss(core, loss)), state, factor)
            core.state_view.stepped = True
        for sharded in core.sharded_models:
            sharded.schedule.after_step()
            move_state_to_device(sharded, buckets)
    core.note_gradients_used()
    if core.scaler:
        core.scaler.update(core.last_step.skipped)


def run_method(core: OptimizerCore, call: Call) -> object:
    """Run a method that the optimizer's class has added. If it uses a parameter's tensors, every rank must call it."""
    state = core.current()
    with contextlib.ExitStack() as contexts:

        def join() -> None:
            calls.unwind()
            with _torch.internal_ops():
                contexts.enter_context(_at_rest(core, f"optimizer.{call.method}()"))

        return core.runner.run_method(call, state, join)


def gradients_are_finite(core: OptimizerCore, norm: Tensor) -> bool:
    """Called on every rank. The 2-norm of large gradients may overflow by itself, which counts only under fp16."""
    return math.isfinite(norm.item()) or (not core.scaler and math.isfinite(core.gradient_norm(math.inf).item()))


@contextlib.contextmanager
def _at_rest(core: OptimizerCore, label: str) -> Iterator[bool]:
    """Context in which all ranks are here and the shards may change. It gives whether any rank reports the norm."""
    core.runner.check_intact()
    with contextlib.ExitStack() as contexts:
        for sharded in core.sharded_models:
            contexts.enter_context(sharded.context)
            sharded.check_snapshots()
            sharded.before_change()
            sharded.schedule.before_step()
        reports_norm = _meet(core, label)
        core.forget_consolidated()
        core.consolidation.stop_serving()
        yield reports_norm


def _mean_loss(core: OptimizerCore, loss: tuple[object] | None) -> tuple[object] | None:
    """Return the mean of the ranks' losses, which plain PyTorch would see, if the optimizer may use it."""
    if loss is None or core.runner.ignores_loss:
        return None
    (mine,) = loss
    is_number = isinstance(mine, numbers.Real) or (isinstance(mine, Tensor) and mine.numel() == 1 and not mine.is_meta)
    losses = core.group.gather(_LABEL, float(mine) if is_number else None)  # type: ignore[arg-type]
    if None in losses:
        return (None,)
    mean = math.fsum(filter(None, losses)) / len(losses) if all(map(math.isfinite, filter(None, losses))) else math.nan
    return (torch.tensor(mean, dtype=mine.dtype, device="cpu") if isinstance(mine, Tensor) else mean,)


def _meet(core: OptimizerCore, label: str) -> bool:
    """Check that all ranks take the same step, and finish the reduces. Return whether any rank reports the norm.

    One digest stands for all that must be equal. Only if that differs do the ranks compare the details.
    """
    models = core.sharded_models
    chunks = [chunk for sharded in models for chunk in sharded.chunks.in_order()]
    settings = digest(hyperparameters(core.inner.param_groups)) if core.group.size > 1 else 0

    def state() -> int:
        digests = [(chunk.state_digest(), chunk.gradients.state_digest()) for chunk in chunks]
        own = settings, core.state.number, core.state.layout, core.state.edits
        return hash((*own, *digests, *(sharded.schedule.history for sharded in models))) >> 1

    def require(facts: dict[str, str], cure: str) -> None:
        core.group.require_equal(label, facts, cure)

    deferred = any(sharded.schedule.reducer.has_deferred() for sharded in models)
    flags = (_REPORTS_NORM if core.reports_norm else 0) | (_HAS_DEFERRED if deferred else 0)
    with models[0].pool.waiting:
        decision = core.group.rendezvous(label, state, flags)
    if decision.differs:
        require({"the optimizer": f"number {core.state.number}"}, "Step them in the same order on every rank.")
        require(
            {"the layers that they ran": f"digest {digest([sharded.schedule.history for sharded in models]):x}"},
            "lockstep=True promises that all ranks run the same ones. Leave it off for this model.",
        )
        require({"the optimizer's state": f"digest {digest(core.state.layout, core.state.edits):x}"}, STATE_DIFFERS)
        require(hyperparameters(core.inner.param_groups), "Give every rank's scheduler the same inputs.")
        check_equal(models, label)
        gradients = {f"the gradients of {chunk.name}": f"digest {chunk.gradients.state_digest():x}" for chunk in chunks}
        require(gradients, f"One of them {GRADIENTS_DIFFER}")
    for sharded in models:
        sharded.schedule.reducer.sync(bool(decision.bits & _HAS_DEFERRED))
    for chunk in chunks:
        chunk.forget_edits()
    core.state.edits = 0
    return bool(decision.bits & _REPORTS_NORM)


def _gradient_norm(core: OptimizerCore) -> Tensor:
    """Return the global norm. All ranks are here, so this takes no meeting of its own."""
    with core.group.connection.transferring():
        for sharded in core.sharded_models:
            sharded.schedule.reducer.compute_norms(2.0)
    return core.gradient_norm()
