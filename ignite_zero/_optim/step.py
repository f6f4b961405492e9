"""The optimizer's step, from the ranks' meeting to the updated weights."""

import contextlib
import math

from torch import Tensor

from ignite_zero import _torch
from ignite_zero._comm.request import digest
from ignite_zero._model.buffers import follow_rank_0
from ignite_zero._model.state import check_equal
from ignite_zero._optim import clipping
from ignite_zero._optim.core import OptimizerCore, StepResult
from ignite_zero._optim.inner import hyperparameters
from ignite_zero._optim.update import move_state_to_device, update
from ignite_zero._sharding.edits import GRADIENTS_DIFFER

_LABEL = "optimizer.step()"
_REPORTS_NORM, _HAS_DEFERRED = 1, 2  # what any rank may say at the meeting


def run_step(core: OptimizerCore) -> None:
    """Called on every rank. It leaves its outcome in ``core.last_step``."""
    buckets, max_norm = core.state.buckets, core.config.max_grad_norm
    with _torch.internal_ops(), _torch.profiled("ignite_zero::step"), contextlib.ExitStack() as contexts:
        for sharded in core.sharded_models:
            contexts.enter_context(sharded.context)
            sharded.check_snapshots()
            sharded.before_change()
            sharded.schedule.before_step()
        reports_norm = _meet(core)
        core.forget_consolidated()
        follow_rank_0(core.model, core.sharded_models[0].context)
        norm = _gradient_norm(core) if max_norm is not None or core.scaler or reports_norm else None
        overflowed = bool(core.scaler and norm is not None and not math.isfinite(norm.item()))
        core.last_step, core.skip_next = StepResult(overflowed or core.skip_next, norm), False
        if not core.last_step.skipped:
            factor = None if max_norm is None or norm is None else clipping.begin(buckets, norm, max_norm)
            with core.group.connection.transferring():
                update(core.inner, core.state.kind, buckets, factor)
            core.state_view.stepped = True
        for sharded in core.sharded_models:
            sharded.schedule.after_step()
            move_state_to_device(sharded, buckets)
    core.note_gradients_used()
    if core.scaler:
        core.scaler.update(core.last_step.skipped)


def _meet(core: OptimizerCore) -> bool:
    """Check that all ranks take the same step, and finish the reduces. Return whether any rank reports the norm.

    One digest stands for all that must be equal. Only if that differs do the ranks compare the details.
    """
    models = core.sharded_models
    chunks = [chunk for sharded in models for chunk in sharded.chunks.in_order()]
    settings = digest(hyperparameters(core.inner.param_groups)) if core.group.size > 1 else 0

    def state() -> int:
        digests = [(chunk.state_digest(), chunk.gradients.state_digest()) for chunk in chunks]
        return hash((settings, core.state.number, *digests, *(sharded.schedule.history for sharded in models))) >> 1

    def require(facts: dict[str, str], cure: str) -> None:
        core.group.require_equal(_LABEL, facts, cure)

    deferred = any(sharded.schedule.reducer.has_deferred() for sharded in models)
    with models[0].pool.waiting:
        decision = core.group.rendezvous(_LABEL, state, _REPORTS_NORM * core.reports_norm | _HAS_DEFERRED * deferred)
    if decision.differs:
        require({"the optimizer": f"number {core.state.number}"}, "Step them in the same order on every rank.")
        require(
            {"the layers that they ran": f"digest {digest([sharded.schedule.history for sharded in models]):x}"},
            "lockstep=True promises that all ranks run the same ones. Leave it off for this model.",
        )
        require(hyperparameters(core.inner.param_groups), "Give every rank's scheduler the same inputs.")
        check_equal(models, _LABEL)
        gradients = {f"the gradients of {each.name}": f"digest {each.gradients.state_digest():x}" for each in chunks}
        require(gradients, f"One of them {GRADIENTS_DIFFER}")
    for sharded in models:
        sharded.schedule.reducer.sync(bool(decision.bits & _HAS_DEFERRED))
    for chunk in chunks:
        chunk.forget_edits()
    return bool(decision.bits & _REPORTS_NORM)


def _gradient_norm(core: OptimizerCore) -> Tensor:
    """All ranks are here, so this takes no meeting of its own."""
    with core.group.connection.transferring():
        for sharded in core.sharded_models:
            sharded.schedule.reducer.compute_norms(2.0)
    return core.gradient_norm()
