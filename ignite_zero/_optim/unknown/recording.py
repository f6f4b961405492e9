"""One call of an optimizer that is run on pieces for as long as it is elementwise.

Note [The step runs once]: the call starts on stand-ins that have the true shapes and no values, and every operator is
written down. If all are elementwise and each stays within one parameter, they are then carried out on this rank's
pieces. The optimizer cannot have branched on a value, so that is its own result.

At the first operator that needs values, every rank gathers all weights, gradients and state, and carries out on those
what has been recorded. Each stand-in becomes its real tensor in place, and the same call goes on. Nothing is undone.

The ranks meet once in each call: at that operator, or else when the call has returned. So they all go on with real
tensors if one of them must, or if they have recorded different things, as an optimizer that draws random numbers does.
"""

import collections
import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from ignite_zero import _torch
from ignite_zero._optim.bucket import Bucket, ParamEntry
from ignite_zero._optim.kinds import Kind
from ignite_zero._optim.outline import State, filled, is_empty, split
from ignite_zero._optim.replica import Replica
from ignite_zero._optim.sharded_state import ShardedState
from ignite_zero._optim.standin import StandIn, as_leaf
from ignite_zero._optim.unknown.program import GRADIENT, WEIGHTS, Program, Value, run_on_pieces
from ignite_zero._optim.unknown.recorder import OperatorRecorder, RecordedTensor, digest_of
from ignite_zero._optim.unknown.watched_state import WatchedState
from ignite_zero._optim.work import begin_update, finish_update, one_by_one
from ignite_zero._optim.wrapped import (
    Call,
    Outcome,
    ParamTensors,
    Unsupported,
    as_parameter,
    never,
    standing_in,
    tensors_of,
)

_NEEDS_VALUES = 1  # the flag that a rank sets at the meeting if it cannot stay on stand-ins
_NO_ADDRESS = ("Cannot access data pointer", _torch.NO_MEMORY)  # in torch's errors for a tensor without memory


class Recording:
    """Makes one call. See Note [The step runs once].

    Args:
        join: waits for the other ranks. It is given for a method that may turn out to need none of them, and is then
            called at the first use of weights, gradients or state.

    Attributes:
        reason: why the call went on with real tensors, if it did. It completes "The optimizer ...".
    """

    def __init__(self, call: Call, state: ShardedState, join: Callable[[], None] | None = None) -> None:
        self._call = call
        self._state = state
        self._join = join
        self._recorder = OperatorRecorder(self._need_values)
        self._programs: list[Program] = []
        self._leaves: dict[Tensor, Tensor] = {}  # each Parameter's stand-in. The two are swapped during the call.
        self._states: collections.defaultdict[Any, State] = collections.defaultdict(dict)  # the optimizer's ``state``
        self._has_states = False  # whether ``_states`` has been filled
        self._replica: Replica | None = None  # set once the call goes on with real tensors
        self._real_weights_changed: Callable[[], bool] = never
        self._results: dict[ParamEntry, ParamTensors] = {}  # what the call has left in real tensors
        self._left_states: dict[Tensor, State] = {}  # the state that the call has left
        self._broken: BaseException | None = None  # an error of the library's, in the middle of the call
        self.reason: str | None = None

    def run(self) -> Outcome:
        """Make the call, and keep what it has done to the weights, gradients and state."""
        try:
            with _torch.internal_ops():
                self._make_stand_ins()
            outcome = self._make_call()
            with _torch.internal_ops():
                if self._replica:
                    return self._without_graph(self._replica.finish(outcome, self._results, self._left_states))
                has_joined = self._join is None  # a method that has used no tensor has nothing to carry out
                if has_joined and not isinstance(outcome.error, Unsupported):
                    self._run_on_pieces()
            return outcome
        finally:
            self._recorder.close()
            self._states = collections.defaultdict(dict)  # a ``WatchedState`` would form a cycle with this object
            for program in self._programs:
                program.forget()

    def _without_graph(self, outcome: Outcome) -> Outcome:
        """Have a backward through a method's result raise. It would reach copies of the weights, and be lost."""
        name = f"{self._call.wrapped.name}.{self._call.method}()"

        def refuse(_: Tensor) -> None:
            raise Unsupported(f"The result of {name} has no gradient here. Compute it from model.parameters().")

        if isinstance(outcome.result, Tensor) and outcome.result.requires_grad:
            outcome.result.register_hook(refuse)
        return outcome

    # On stand-ins

    def _make_stand_ins(self) -> None:
        for bucket in self._state.buckets:
            for entry in bucket.listed():
                program = Program(entry, bucket.device)
                weights = Value(program, bucket.chunk.master_dtype)
                gradient = Value(program, bucket.chunk.master_dtype)
                program.inputs = [weights, gradient]
                self._programs.append(program)
                program.has_gradient = bucket.chunk.gradients.exists(entry.index)
                given = gradient if program.has_gradient else None
                self._leaves[entry.parameter] = self._recorder.leaf(weights, entry.parameter, given)
        if self._join:
            self._states = WatchedState(self._need_states)
        else:
            self._add_states()

    def _add_states(self) -> None:
        """Put each parameter's state, with a stand-in for each large tensor, into the optimizer's ``state``."""
        self._has_states = True
        groups = self._call.wrapped.optimizer.param_groups
        for program in self._programs:
            entry = program.entry
            entry.place_small_state(program.device, groups[entry.param_group])
            values = [Value(program, span.dtype) for span in entry.spans]
            program.inputs += values
            self._put_state(entry, filled(entry.outline, [self._recorder.stand_in(value) for value in values]))

    def _put_state(self, entry: ParamEntry, state: State) -> None:
        if not is_empty(state):
            dict.__setitem__(self._states, entry.parameter, state)

    def _make_call(self) -> Outcome:
        with standing_in(self._leaves):
            with torch.compiler.set_stance("force_eager"):
                outcome = self._call.attempt(self._left_states, self._weights_changed, self._states)
            if self._broken:  # the optimizer may have caught the error and gone on
                raise self._broken
            if not self._replica:
                outcome = outcome._replace(error=self._explained(outcome.error))
                with _torch.internal_ops():
                    self._end_recording(self._left_states, failed=outcome.error is not None)
            if self._replica:
                self._results = tensors_of([program.entry for program in self._programs])
        return outcome

    def _weights_changed(self) -> bool:
        recorded = any(program.inputs[WEIGHTS].written for program in self._programs)
        return recorded or self._real_weights_changed()

    def _explained(self, error: Exception | None) -> Exception | None:
        """Give a cure with the errors that only stand-ins cause."""
        if not (isinstance(error, RuntimeError) and any(text in str(error) for text in _NO_ADDRESS)):
            return error
        explained = Unsupported(
            f"{self._call.wrapped.name} takes the memory of a tensor directly, so its step cannot be followed. Set "
            "optimizer_sharding to what it needs: 'elementwise', 'per_tensor', or 'replicated' if you are not sure."
        )
        explained.__cause__ = error
        return explained

    def _end_recording(self, states: dict[Tensor, State], failed: bool) -> None:
        """After a call that has needed no values: note its outputs, and agree with the other ranks on what follows."""
        reason = None
        dict.clear(self._states)
        for program in self._programs:
            if not self._take_outputs(program, states):
                reason = "leaves tensors that are not computed from one parameter's alone"
        if not (reason or failed) and self._recorder.any_is_kept():  # an error's traceback holds stand-ins too
            reason = "keeps tensors outside the state of their parameter"
        is_idle = all(program.is_idle and not program.drops_gradient for program in self._programs)
        if self._join and is_idle and not reason:
            return
        with self._outside_call():
            reason = self._meet(reason)
        if reason:
            for program in self._programs:
                self._put_outputs_back(program, states)
            self._make_real(reason)
            for parameter, state in dict.items(self._states):
                states.setdefault(parameter, state)

    def _take_outputs(self, program: Program, states: dict[Tensor, State]) -> bool:
        """Take a parameter's stand-ins away from the optimizer. Return false, and leave them, if they do not fit."""
        parameter = program.entry.parameter
        gradient = parameter.grad
        outline, large = split(states.get(parameter, {}), lambda _, tensor: isinstance(tensor, StandIn))
        tensors = [parameter, *large] if gradient is None else [parameter, gradient, *large]
        outputs = [tensor.subject for tensor in tensors if isinstance(tensor, RecordedTensor)]
        if len(outputs) < len(tensors) or any(value.program is not program for value in outputs):
            return False
        if gradient is None:
            outputs.insert(GRADIENT, program.inputs[GRADIENT])
        program.outputs = outputs
        program.outline = outline if self._has_states else None
        program.drops_gradient = gradient is None and program.has_gradient
        states.pop(parameter, None)
        _torch.raw_grad.__set__(parameter, None)
        return True

    def _put_outputs_back(self, program: Program, states: dict[Tensor, State]) -> None:
        """Undo ``_take_outputs``, because the call goes on with real tensors after all."""
        if not program.outputs:
            return
        _, gradient, *large = [self._recorder.stand_in(value) for value in program.outputs]
        if program.has_gradient and not program.drops_gradient:
            _torch.raw_grad.__set__(program.entry.parameter, gradient)
        if program.outline is not None:
            states[program.entry.parameter] = filled(program.outline, large)

    def _run_on_pieces(self) -> None:
        """Carry out the programs on this rank's pieces."""
        buckets = {entry: bucket for bucket, entry in self._state.entries}
        due: dict[Bucket, list[Program]] = {}
        for program in self._programs:
            if not program.is_idle:
                due.setdefault(buckets[program.entry], []).append(program)
            elif program.outline is not None:
                program.entry.outline = program.outline
        work = {}
        for bucket, programs in due.items():
            work[bucket] = [program.entry for program in programs if program.changes(WEIGHTS)]
        for bucket in one_by_one(begin_update(work)):
            run_on_pieces(bucket, due[bucket])
            if any(program.changes(GRADIENT) for program in due[bucket]):
                bucket.note_gradient_edit()
        finish_update(work)
        for program in self._programs:
            if program.drops_gradient:
                buckets[program.entry].drop_gradient(program.entry)

    # With the other ranks

    @contextlib.contextmanager
    def _outside_call(self) -> Iterator[None]:
        """Context for the library's own work in the middle of the call. The Parameters are themselves again."""
        try:
            with standing_in(self._leaves), _torch.internal_ops():
                join = self._join
                if join:
                    self._join = None
                    join()
                with self._state.group.connection.transferring():
                    yield
        except BaseException as error:
            self._broken = error
            raise

    def _meet(self, reason: str | None) -> str | None:
        """Return why all ranks must go on with real tensors, given this rank's own reason."""
        group = self._state.group
        if group.size == 1:
            return reason
        recorded = 0 if reason else digest_of(self._programs)
        label = f"the operators of optimizer.{self._call.method}()"
        decision = group.rendezvous(label, lambda: recorded, _NEEDS_VALUES if reason else 0)
        if not reason and (decision.bits & _NEEDS_VALUES or decision.differs):
            return "does not do the same on all ranks, perhaps because it draws random numbers"
        return reason

    def _need_states(self) -> None:
        """Provide the state, when a method first uses that of any parameter."""
        if self._has_states or self._replica:
            return
        if not self._state.kind.in_pieces:
            self._need_values("uses state that is held in whole tensors")
            return
        with self._outside_call():
            self._state.change_kind(Kind.RECORDED)
            self._add_states()

    def _need_values(self, reason: str) -> None:
        """Go on with real tensors, at an operator that cannot be recorded."""
        with self._outside_call():
            self._meet(reason)
        self._make_real(reason)

    # On real tensors

    def _make_real(self, reason: str) -> None:
        """Called on all ranks at once: carry out the programs on whole tensors, which take the stand-ins' place."""
        self.reason = reason
        parameters = [program.entry.parameter for program in self._programs]
        live: dict[Program, set[Value]] = {program: set() for program in self._programs}
        for tensor in (*self._recorder.live(), *parameters):
            value = tensor.subject  # type: ignore[attr-defined]
            live[value.program].add(value)
        with self._outside_call():
            real = self._run_on_whole_tensors(live)
        with _torch.internal_ops():
            gradients = [parameter.grad for parameter in parameters]
            self._recorder.replace(real)
            for parameter, gradient in zip(parameters, gradients):
                weights = real[parameter.subject]  # type: ignore[attr-defined]
                if isinstance(weights, StandIn):  # a frozen weight, which is gathered only if it is read
                    leaf = as_leaf(weights.alias(), parameter)
                else:
                    leaf = as_parameter(parameter, weights, gradient)
                _torch.swap(parameter, leaf)
            self._real_weights_changed = self._call.watch_weights(parameters)

    def _run_on_whole_tensors(self, wanted: dict[Program, set[Value]]) -> dict[Value, Tensor]:
        """Gather everything, carry out the programs so far, and return a real tensor for each ``wanted`` value."""
        if self._has_states:
            state_inputs = self._state.replicate_and_take_tensors()
        else:
            state_inputs = {}
            self._state.change_kind(Kind.REPLICATED)
        used = {program.entry for program in self._programs if program.operations}
        replica = Replica(self._call, self._state, also=used)
        self._replica = replica
        real: dict[Value, Tensor] = {}
        for program in self._programs:
            entry = program.entry
            leaf = replica.tensors[entry]
            inputs = [leaf.data, leaf.grad, *state_inputs.pop(entry, ())]
            inputs = [None if tensor is None else _plain_layout(tensor, program.device) for tensor in inputs]
            real |= program.run(inputs, wanted[program])
            self._put_state(entry, replica.states[entry])
        return real


def _plain_layout(tensor: Tensor, device: torch.device) -> Tensor:
    """Return ``tensor`` as its stand-in has described it to the optimizer: contiguous, and on ``device``."""
    return tensor if isinstance(tensor, StandIn) else tensor.to(device).contiguous()
