"""The optimizer's step, from the ranks' meeting to the updated weights."""

import contextlib
import math
import numbers
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from ignite_zero import _torch
from ignite_zero._comm.request import digest
from ignite_zero._model import calls
from ignite_zero._model.buffers import follow_rank_0
from ignite_zero._model.state import check_equal
from ignite_zero._optim import clipping
from ignite_zero._optim.core import OptimizerCore
from ignite_zero._optim.offload import move_state_to_device
from ignite_zero._optim.param_groups import hyperparameters
from ignite_zero._optim.sharded_state import STATE_DIFFERS
from ignite_zero._optim.wrapped import STEP_LABEL, Call, ClosureResult
from ignite_zero._sharding.chunk import Chunk
from ignite_zero._sharding.edits import GRADIENTS_DIFFER

# The flags that a rank sends to the step's meeting. All ranks act on a flag that any rank has set.
_REPORTS_NORM = 1  # the rank wants the gradient norm, even if nothing clips
_HAS_DEFERRED = 2  # the rank has gradients that ``no_sync`` has held back


def run_step(core: OptimizerCore, loss: ClosureResult | None) -> None:
    """Called on every rank: take the step, and leave its outcome in ``core.last_step``."""
    state = core.current()
    buckets = state.buckets
    max_norm = core.config.max_grad_norm
    skips_overflows = bool(core.scaler or core.config.skip_nonfinite)
    with _torch.profiled("ignite_zero::step"), _torch.internal_ops(), _at_rest(core, STEP_LABEL) as reports_norm:
        follow_rank_0(core.model, core.sharded_models[0].context)
        norm = None
        overflowed = False
        if max_norm is not None or skips_overflows or reports_norm:
            norm = _gradient_norm(core)
            overflowed = skips_overflows and not gradients_are_finite(core, norm)
        if core.decide_step(overflowed, norm):
            factor = None
            if max_norm is not None and norm is not None:
                factor = clipping.begin(buckets, norm, max_norm)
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
    """Called on every rank, with the gradients' 2-norm: return whether the step may be taken.

    The 2-norm may be infinite although every gradient is finite. Under fp16 such a step is skipped too. Otherwise the
    largest element decides.
    """
    if math.isfinite(norm.item()):
        return True
    return not core.scaler and math.isfinite(core.gradient_norm(math.inf).item())


@contextlib.contextmanager
def _at_rest(core: OptimizerCore, label: str) -> Iterator[bool]:
    """Context in which the shards may change, since all ranks have met and every gradient is reduced.

    It yields whether any rank wants the gradient norm.
    """
    core.runner.check_intact()
    with contextlib.ExitStack() as contexts:
        for sharded in core.sharded_models:
            contexts.enter_context(sharded.context)
            sharded.user_tensors.check()
            sharded.user_tensors.before_change()
            sharded.schedule.before_step()
        reports_norm = _meet(core, label)
        core.forget_consolidated()
        core.consolidation.stop_serving()
        yield reports_norm
    for sharded in core.sharded_models:
        if sharded.user_tensors.snapshots.arrays:
            sharded.user_tensors.snapshots.refresh_arrays()


def _meet(core: OptimizerCore, label: str) -> bool:
    """Check that all ranks take the same step, and finish the reduces. Return whether any rank reports the norm.

    The ranks compare one digest of the hyperparameters, the optimizer's state and the user's edits. Only if the
    digests differ do they compare each part, to name it in the error.
    """
    models = core.sharded_models
    state = core.state
    chunks = [chunk for sharded in models for chunk in sharded.chunks.in_order()]
    settings = digest(hyperparameters(core.inner.param_groups)) if core.group.size > 1 else 0

    def digest_of_step() -> int:
        of_optimizer = (settings, state.number, state.layout, state.edits)
        of_chunks = [(chunk.state_digest(), chunk.gradients.state_digest()) for chunk in chunks]
        histories = [sharded.schedule.history for sharded in models]
        return hash((*of_optimizer, *of_chunks, *histories)) >> 1

    flags = _REPORTS_NORM if core.reports_norm else 0
    if any(sharded.schedule.reducer.has_deferred() for sharded in models):
        flags |= _HAS_DEFERRED
    with models[0].pool.waiting:
        decision = core.group.rendezvous(label, digest_of_step, flags)
    if decision.differs:
        _raise_for_difference(core, label, chunks)
    for sharded in models:
        sharded.schedule.reducer.sync(bool(decision.bits & _HAS_DEFERRED))
    for chunk in chunks:
        chunk.forget_edits()
    state.edits = 0
    return bool(decision.bits & _REPORTS_NORM)


def _raise_for_difference(core: OptimizerCore, label: str, chunks: Sequence[Chunk]) -> None:
    """Called on all ranks at once: compare each part of the step's digest, and raise for the first that differs."""

    def require_equal(facts: dict[str, str], cure: str) -> None:
        core.group.require_equal(label, facts, cure)

    state = core.state
    histories = [sharded.schedule.history for sharded in core.sharded_models]
    require_equal({"the optimizer": f"number {state.number}"}, "Step them in the same order on every rank.")
    require_equal(
        {"the layers that they ran": f"digest {digest(histories):x}"},
        "lockstep=True promises that all ranks run the same ones. Leave it off for this model.",
    )
    require_equal({"the optimizer's state": f"digest {digest(state.layout, state.edits):x}"}, STATE_DIFFERS)
    require_equal(hyperparameters(core.inner.param_groups), "Give every rank's scheduler the same inputs.")
    check_equal(core.sharded_models, label)
    gradients = {f"the gradients of {chunk.name}": f"digest {chunk.gradients.state_digest():x}" for chunk in chunks}
    require_equal(gradients, f"One of them {GRADIENTS_DIFFER}")


def _gradient_norm(core: OptimizerCore) -> Tensor:
    """Return the global norm. All ranks are here, so this takes no meeting of its own."""
    with core.group.connection.transferring():
        for sharded in core.sharded_models:
            sharded.schedule.reducer.compute_norms(2.0)
    return core.gradient_norm()


def _mean_loss(core: OptimizerCore, loss: ClosureResult | None) -> ClosureResult | None:
    """Return the mean of the losses that the ranks' closures gave, or ``None`` if the optimizer gets no loss."""
    if loss is None or core.runner.ignores_loss:
        return None
    mine = loss.value
    is_number = isinstance(mine, numbers.Real) or (isinstance(mine, Tensor) and mine.numel() == 1 and not mine.is_meta)
    everyone = core.group.gather(STEP_LABEL, float(mine) if is_number else None)  # type: ignore[arg-type]
    losses = [value for value in everyone if value is not None]
    if len(losses) < len(everyone):
        return ClosureResult(None)
    mean = math.fsum(losses) / len(losses) if all(map(math.isfinite, losses)) else math.nan
    if isinstance(mine, Tensor):
        return ClosureResult(torch.tensor(mean, dtype=mine.dtype, device="cpu"))
    return ClosureResult(mean)
