"""Choosing, for each call of the user's optimizer, the cheapest way to run it that gives its own result."""

import contextlib
import warnings
from collections.abc import Callable, Iterator

import torch

from ignite_zero import _torch
from ignite_zero._config import ZeroConfig
from ignite_zero._optim import kernels
from ignite_zero._optim.apart import run_apart
from ignite_zero._optim.clipping import Factor
from ignite_zero._optim.kinds import Kind, KnownClass, has_compiled_kernels
from ignite_zero._optim.pieces import update_pieces
from ignite_zero._optim.replica import run_replicated
from ignite_zero._optim.sharded_state import ShardedState
from ignite_zero._optim.unknown.recording import Recording
from ignite_zero._optim.work import trained_work, work_with_gradients
from ignite_zero._optim.wrapped import Call, Outcome, Unsupported, Wrapped


class Runner:
    """Runs the calls of one optimizer, each as the ``Kind`` that it needs.

    An optimizer of an unknown class starts as recorded, and is replicated from the first step that needs values.

    Attributes:
        known: what is known of the optimizer's class, if anything is.
        is_torchs: whether that class is one of torch's own.
        is_standard: as in ``KnownClass``, and false for an unknown class.
        first_kind: the kind to start with.
    """

    def __init__(self, wrapped: Wrapped, config: ZeroConfig) -> None:
        self.wrapped = wrapped
        self.known = KnownClass.of(wrapped.optimizer)
        self.is_torchs = self.known is not None and self.known.is_torchs
        self.is_standard = self.known is not None and self.known.is_standard
        self._is_stated = config.optimizer_sharding != "auto"
        self._failure: str | None = None  # the error of a call that has updated only some of the parameters
        self._why_replicated: str | None = None  # stays ``None`` if the user has asked for that kind
        self._has_warned = False
        if self._is_stated:
            self.first_kind = Kind(config.optimizer_sharding)
        elif has_compiled_kernels(wrapped.optimizer):
            self.first_kind = Kind.REPLICATED
            self._why_replicated = "runs compiled kernels, which cannot be followed"
        else:
            self.first_kind = self.known.kind() if self.known else Kind.RECORDED

    @property
    def ignores_loss(self) -> bool:
        """Whether the optimizer is known to have no use for what its closure returns."""
        return self.is_standard or not self.wrapped.takes_closure

    def state_multiple(self) -> float:
        """Return the size of the state as a multiple of the parameters', or 0 if only a step can tell."""
        if not self.is_torchs:
            return 0.0
        with _torch.internal_ops():
            return kernels.state_multiple(self.wrapped.optimizer)

    def check_intact(self) -> None:
        """Raise if a call has failed half way, and no state has been loaded since."""
        if self._failure:
            raise RuntimeError(
                f"An earlier error has left a step half taken: {self._failure}. Load the model and the optimizer from "
                "a checkpoint, or with load_state_dict()."
            )

    def note_loaded(self) -> None:
        self._failure = None

    def step(self, call: Call, state: ShardedState, factor: Factor | None) -> None:
        """Called on all ranks at once, after the last reduce: take the step. ``factor`` clips the gradients."""
        if state.kind is Kind.ELEMENTWISE and self.known and self.known.kind() is Kind.ELEMENTWISE:
            with self._changing(state):
                update_pieces(self.wrapped.optimizer, work_with_gradients(state.buckets), factor)
            return
        if factor:
            factor.apply(state.buckets)
        with self._changing(state):
            self._follow_options(state)
            outcome = self._run(call, state)
        self._check_no_other_edit(state)
        self._warn(state)
        _result_of(outcome)

    def run_method(self, call: Call, state: ShardedState, join: Callable[[], None]) -> object:
        """Run a method that the optimizer's class has added. ``join`` waits for the other ranks, if that is needed."""
        kind_before = state.kind
        with contextlib.ExitStack() as contexts:

            def begin_change() -> None:
                join()
                contexts.enter_context(self._changing(state))

            outcome = Recording(call, state, begin_change).run()
            with _torch.internal_ops():
                state.change_kind(kind_before)  # what a method needs says nothing about the next step
        return _result_of(outcome)

    def _follow_options(self, state: ShardedState) -> None:
        """Move to a safer kind if an option of a known class has been turned on since the last step."""
        if self.known and not self._is_stated:
            needed = self.known.kind()
            if needed.is_safer_than(state.kind):
                state.change_kind(needed)
            if needed is Kind.REPLICATED:
                self._why_replicated = self.known.reason_to_replicate()

    def _run(self, call: Call, state: ShardedState) -> Outcome:
        if state.kind is Kind.RECORDED:
            return self._record(call, state)
        if state.kind is Kind.REPLICATED:
            return self._noting_refusal(run_replicated(call, state))
        work = work_with_gradients(state.buckets) if self.is_standard else trained_work(state.buckets)
        is_known = bool(self.known and self.known.kind() is not Kind.REPLICATED)
        run_apart(call, state, work, is_known)
        return Outcome()

    def _record(self, call: Call, state: ShardedState) -> Outcome:
        """Take the step on stand-ins, and note the reason if it has gone on with real tensors."""
        collectives_before = _torch.count_user_collectives()
        recording = Recording(call, state)
        try:
            outcome = recording.run()
        except (MemoryError, torch.OutOfMemoryError):
            self._why_replicated = recording.reason
            self._warn(state)
            raise
        if not recording.reason:
            return outcome
        if state.group.size > 1 and _torch.count_user_collectives() != collectives_before:
            refusal = Unsupported(
                f"{self.wrapped.name} communicates with other ranks itself, so its state may differ between them. Use "
                "its form for one process. If every rank keeps the same state, set optimizer_sharding='replicated'."
            )
            outcome = Outcome(error=refusal)
        if not outcome.error:
            self._why_replicated = recording.reason
        elif not isinstance(outcome.error, Unsupported):  # a step that raises says nothing about the next
            state.change_kind(Kind.RECORDED)
        return self._noting_refusal(outcome)

    def _check_no_other_edit(self, state: ShardedState) -> None:
        """Raise if the step has edited a weight through a tensor that it has kept. The update has undone that."""
        for bucket in state.buckets:
            if bucket.chunk.state_digest():
                name = next(member.name for member in bucket.chunk.members if member.edits.digest)
                problem = f"{self.wrapped.name} changes {name!r} through a tensor that it has kept, such as p.data"
                self._failure = problem
                raise Unsupported(f"{problem}. Have its step take the parameters from param_groups.")

    def _noting_refusal(self, outcome: Outcome) -> Outcome:
        """Count a step on real tensors as half taken if the library has stopped it."""
        if isinstance(outcome.error, Unsupported):
            self._failure = str(outcome.error).rstrip(".")
        return outcome

    @contextlib.contextmanager
    def _changing(self, state: ShardedState) -> Iterator[None]:
        """Context in which an error leaves some chunks updated and others not."""
        try:
            with state.group.connection.transferring():
                yield
        except BaseException as error:
            self._failure = f"{type(error).__name__}: {error}"
            raise

    def _warn(self, state: ShardedState) -> None:
        """Say once why the optimizer has become replicated."""
        if self._why_replicated and not self._has_warned and state.group.size > 1:
            self._has_warned = True
            warnings.warn(
                f"{self.wrapped.name} {self._why_replicated}. So every rank steps all parameters and keeps all of its "
                "state. The result is right, but the step saves no memory. If it treats each parameter on its own, set "
                "optimizer_sharding='per_tensor'. Set 'replicated' to accept this.",
                stacklevel=2,
            )


def _result_of(outcome: Outcome) -> object:
    """Return what a call has returned, or raise what it has raised."""
    if outcome.error:
        raise outcome.error
    return outcome.result
