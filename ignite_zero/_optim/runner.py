"""Choosing, for each call of the user's optimizer, the cheapest way to run it that gives its own result."""

import collections
import contextlib
import warnings
from collections.abc import Callable, Sequence
from typing import NamedTuple, ParamSpec, TypeVar

import torch
from torch import Tensor

from ignite_zero import _torch
from ignite_zero._config import ZeroConfig
from ignite_zero._model.handles import handle_of
from ignite_zero._optim import inner, recording, update, whole
from ignite_zero._optim.bucket import Bucket
from ignite_zero._optim.clipping import Factor
from ignite_zero._optim.kinds import Kind, known_kind
from ignite_zero._optim.recording import Program
from ignite_zero._optim.shared import Coupled, Snapshot
from ignite_zero._optim.standin import NeedsValues, StandIn, as_leaf, needs_values
from ignite_zero._optim.state import ShardedState
from ignite_zero._optim.trial import Trial
from ignite_zero._optim.wrapped import Call, Unsupported, Wrapped, standing_in

P = ParamSpec("P")
T = TypeVar("T")
_A_LOSS = (torch.tensor(1.0, device="cpu"),)


class _Choice(NamedTuple):
    """What has been found out about a call, whose kind the state now has."""

    result: object = None  # of a recorded call
    programs: Sequence[Program] = ()
    reason: str | None = None  # why it has become replicated
    failed: bool = False  # whether that is only because the trial raised


class Runner:
    """An optimizer of an unknown class starts as recorded, and moves to a safer kind when a step needs that.

    Attributes:
        known: the kind of its class, if that is known.
        first_kind: the one to start with.
        failure: the error of a call that has updated only some of the parameters.
    """

    def __init__(self, wrapped: Wrapped, config: ZeroConfig) -> None:
        self.wrapped, self.known = wrapped, known_kind(wrapped.optimizer)
        self._checks = config.optimizer_sharding == "auto"
        self.first_kind = (self._checks and self.known) or Kind(config.optimizer_sharding)
        self.failure: str | None = None
        self._closure_problem: str | None = None
        lowered = config.precision is not None

        def dtype_of(parameter: Tensor) -> torch.dtype:
            return torch.float32 if lowered and parameter.is_floating_point() else parameter.dtype

        self.trial = Trial(wrapped, dtype_of)

    def survey(self) -> float:
        """Try one step, which may refuse the optimizer. Return its state as a multiple of the parameters' size."""
        if self.first_kind is Kind.REPLICATED and not self.known:  # on the user's word, it takes true steps only
            return 1.0
        with _torch.internal_ops():
            for loss in (_A_LOSS, None):
                try:
                    if self.known is Kind.ELEMENTWISE:
                        return inner.state_multiple(self.wrapped.optimizer)
                    return self.trial.measure(Call(self.wrapped, loss=loss))
                except Unsupported as problem:
                    if loss is None or self.wrapped.needs_closure:
                        raise
                    self._closure_problem = str(problem)
                except Exception:  # it may need a real device, or a call of its own first
                    continue
        return 1.0

    def check_closure(self) -> None:
        if self._closure_problem:
            raise Unsupported(self._closure_problem)

    def check_intact(self) -> None:
        if self.failure:
            raise RuntimeError(
                f"An earlier error has left a step half taken: {self.failure}. Load the model and the optimizer from "
                "a checkpoint, or with load_state_dict()."
            )

    def prepare(self, state: ShardedState) -> None:
        """Called on all ranks at once: find the kind that the first step will need, as far as that can be told."""
        call, first = Call(self.wrapped, loss=_A_LOSS if self.wrapped.needs_closure else None), state.kind
        with _torch.internal_ops(), contextlib.suppress(Unsupported):
            choice = self._choose(call, state, rehearsal=True)
            if choice.failed:
                self._change(state, first)
            else:
                self._warn(state, choice)

    def run(self, call: Call, state: ShardedState, factor: Factor | None = None) -> object:
        """Called on all ranks at once, after the last reduce has finished. ``factor`` clips the gradients."""
        first = state.kind
        if call.is_step and first is self.known is Kind.ELEMENTWISE:
            return self._changing(
                state, update.update, call.wrapped.optimizer, update.with_gradients(state.buckets), factor
            )
        if first is Kind.ELEMENTWISE and self._checks:  # nothing is known of a method that a subclass has added
            self._change(state, Kind.RECORDED)
        choice = self._choose(call, state)
        if factor:
            factor.apply(state.buckets)
        result, error = self._changing(state, self._carry_out, call, state, choice)
        if error or not call.is_step:  # then the kind says nothing about the next step
            self._change(state, first)
        if error:
            raise error
        if call.is_step:
            self._warn(state, choice)
        return result

    def _changing(self, state: ShardedState, action: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        try:
            with state.group.connection.transferring():
                return action(*args, **kwargs)
        except BaseException as error:
            self.failure = f"{type(error).__name__}: {error}"
            raise

    def _change(self, state: ShardedState, kind: Kind) -> None:
        self._changing(state, state.change_kind, kind, self.trial.take_state)

    def _choose(self, call: Call, state: ShardedState, rehearsal: bool = False) -> _Choice:
        if state.kind is Kind.RECORDED:
            before = Snapshot(self.wrapped, {bucket.device for bucket in state.buckets})
            try:
                with torch.compiler.set_stance("force_eager"):
                    choice = _Choice(*recording.record(call, state.buckets, before, every_gradient=rehearsal))
            except BaseException as error:
                before.restore()
                if isinstance(error, Unsupported) or not isinstance(error, Exception | NeedsValues):
                    raise
            else:
                if rehearsal:
                    before.restore()
                    for program in choice.programs:
                        program.forget()
                return choice
            self._change(state, Kind.PER_TENSOR)
        if state.kind is not Kind.PER_TENSOR or not self._checks or (self.known and call.is_step):
            return _Choice()
        due = {entry for entries in self._work(call, state, rehearsal).values() for entry in entries}
        try:
            self.trial.check(call, {it.parameter for _, it in state.entries if it not in due}, keep=not rehearsal)
            return _Choice()
        except Unsupported:
            raise
        except Coupled as reason:
            choice = _Choice(reason=f"does not treat each parameter on its own: it {reason}")
        except Exception as error:
            choice = _Choice(
                reason=f"could not be tried on small tensors ({type(error).__name__}: {error})", failed=True
            )
        if not (rehearsal and choice.failed):
            self._change(state, Kind.REPLICATED)
        return choice

    @staticmethod
    def _work(call: Call, state: ShardedState, all_trained: bool = False) -> update.Work:
        if call.is_step and not all_trained:
            return update.with_gradients(state.buckets)
        work = {it: [e for e in it.listed() if e.parameter.requires_grad or it.has_gradient(e)] for it in state.buckets}
        return {bucket: entries for bucket, entries in work.items() if entries}

    def _carry_out(self, call: Call, state: ShardedState, choice: _Choice) -> tuple[object, Exception | None]:
        if state.kind is Kind.RECORDED:
            _replay(state, choice.programs)
            return choice.result, None
        if state.kind is Kind.REPLICATED:
            return whole.run_replicated(call, state, self._work(call, state, all_trained=True))
        counts = not (self.known and call.is_step)
        edits = counts and (self.trial.edits_gradients or not self._checks)
        return whole.run_apart(call, state, self._work(call, state), counts, edits), None

    def _warn(self, state: ShardedState, choice: _Choice) -> None:
        if choice.reason and state.group.size > 1:
            warnings.warn(
                f"{self.wrapped.name} {choice.reason}. So every rank steps all parameters and keeps all of its state. "
                "The result is right, but the step saves no memory. If you know what it needs, set optimizer_sharding "
                "to 'elementwise' or 'per_tensor', or to 'replicated' to accept this.",
                stacklevel=2,
            )

    def run_locally(self, call: Call, state: ShardedState) -> tuple[object] | None:
        """The result of a method that uses no weights, gradients or state of parameters, or else ``None``."""

        def stand_in(parameter: Tensor) -> Tensor:
            return StandIn.of(None, needs_values, parameter.shape, parameter.dtype, parameter.device)

        def has_gradient(parameter: Tensor) -> bool:
            handle = handle_of(parameter)
            return bool(handle and handle.chunk.gradients.exists(handle.index))

        before, parameters = Snapshot(self.wrapped), [entry.parameter for _, entry in state.entries]
        with _torch.internal_ops():
            tensors = {it: as_leaf(stand_in(it), it, stand_in(it) if has_gradient(it) else None) for it in parameters}
        try:
            with standing_in(tensors):
                result = call({}, bool, _Untouched)
                recording.check_none_is_kept(result, before.again())
        except NeedsValues:
            before.restore()
            return None
        return (result,)


def _replay(state: ShardedState, programs: Sequence[Program]) -> None:
    due: dict[Bucket, list[Program]] = {}
    buckets = {entry: bucket for bucket, entry in state.entries}
    for program in programs:
        if program.is_idle:
            program.entry.outline = program.outline
        else:
            due.setdefault(buckets[program.entry], []).append(program)
    work = {bucket: [each.entry for each in mine if each.changes(0)] for bucket, mine in due.items()}
    for (bucket,) in update.in_turn([[bucket] for bucket in update.begin(work)]):
        recording.replay(bucket, due[bucket])
        if any(program.changes(1) for program in due[bucket]):
            whole.note_gradient_edit(bucket)
    update.finish(work)
    for program in programs:
        program.forget()


def _loose_only(name: str) -> Callable[..., object]:
    def method(self: dict, key: object, *args: object) -> object:
        return needs_values() if isinstance(key, Tensor) else getattr(collections.defaultdict, name)(self, key, *args)

    return method


_BY_KEY = ("__getitem__", "__setitem__", "__delitem__", "__contains__", "get", "pop", "setdefault")
_OF_ALL = ("__iter__", "__len__", "keys", "values", "items", "clear", "copy", "update", "popitem")
_Untouched = type(
    "_Untouched",
    (collections.defaultdict,),
    {name: _loose_only(name) for name in _BY_KEY} | dict.fromkeys(_OF_ALL, needs_values),
)
"""An optimizer's ``state`` that ends the call at any use of a parameter's state."""
