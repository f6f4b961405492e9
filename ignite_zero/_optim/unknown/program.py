"""The elementwise operators that one call of an optimizer has applied to one parameter, and how to carry them out."""

import dataclasses
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ignite_zero import _torch
from ignite_zero._optim.bucket import Bucket, OpenShards, ParamEntry
from ignite_zero._optim.outline import Outline, SplitState
from ignite_zero._optim.standin import NeedsValues, StandIn
from ignite_zero._torch import Args, Kwargs

# The positions among a program's inputs and outputs
WEIGHTS = 0
GRADIENT = 1
FIRST_STATE = 2

_OF_THE_WHOLE = ("device", "memory_format", "pin_memory", "non_blocking")  # arguments that a piece does without


class Value:
    """One tensor of a program: the weights, the gradient, some state or a result.

    Attributes:
        written: whether an operator has changed it in place.
    """

    __slots__ = ("dtype", "program", "written")

    def __init__(self, program: "Program", dtype: torch.dtype) -> None:
        self.program = program
        self.dtype = dtype
        self.written = False


class Operation(NamedTuple):
    """One recorded operator. Its arguments have a ``Value`` for each stand-in, and a copy of each real tensor.

    Args:
        result: ``None`` if the operator works in place.
        used: the values among its arguments.
    """

    func: _torch.Operator
    args: Args
    kwargs: Kwargs
    result: Value | None
    used: list[Value]


@dataclasses.dataclass(eq=False)
class Program:
    """What a call does to one parameter. Inputs and outputs are its weights, its gradient, and then its state.

    Attributes:
        outline: the state that the call has left, around the outputs. ``None`` if the call was not given the state.
        drops_gradient: whether the call has set the parameter's ``.grad`` to ``None``.
    """

    entry: ParamEntry
    device: torch.device
    inputs: list[Value] = dataclasses.field(default_factory=list)
    operations: list[Operation] = dataclasses.field(default_factory=list)
    outputs: list[Value] = dataclasses.field(default_factory=list)
    outline: Outline = None
    has_gradient: bool = False
    drops_gradient: bool = False

    def changes(self, position: int) -> bool:
        """Return whether the call has changed the ``WEIGHTS`` or the ``GRADIENT``."""
        return self.inputs[position].written or self.outputs[position] is not self.inputs[position]

    @property
    def is_idle(self) -> bool:
        """Whether the call has left all tensors of the parameter alone."""
        return not self.operations and self.outputs == self.inputs

    def add(self, func: _torch.Operator, args: Args, kwargs: Kwargs, used: list[Value]) -> Tensor | Value:
        """Write down an elementwise operator, or raise ``NeedsValues``.

        Returns:
            The stand-in that the operator changes in place, or else the value of its result.
        """
        written = _torch.written_arguments(func, args, kwargs)
        if not all(isinstance(tensor, StandIn) for tensor in written):
            raise NeedsValues
        kept_kwargs = {name: self._keep(value) for name, value in kwargs.items() if name not in _OF_THE_WHOLE}
        operation = Operation(func, [self._keep(value) for value in args], kept_kwargs, None, used)
        if written:
            target: Any = written[0]
            target.subject.written = True
            self.operations.append(operation)
            return target
        result = Value(self, _result_dtype(operation))
        self.operations.append(operation._replace(result=result))
        return result

    def _keep(self, argument: object) -> object:
        """Return an argument as an ``Operation`` holds it. A real tensor must broadcast to the parameter's shape."""
        if type(argument) is list:
            return [self._keep(item) for item in argument]
        if isinstance(argument, StandIn):
            return argument.subject
        if not isinstance(argument, Tensor):
            return argument
        shape = self.entry.member.shape
        if type(argument) is not Tensor or torch.broadcast_shapes(argument.shape, shape) != shape:
            raise NeedsValues
        return argument.clone()  # the optimizer may yet change the original

    def run(
        self, inputs: Sequence[Tensor | None], wanted: Collection[Value], cut: Callable[[Tensor], Tensor] | None = None
    ) -> dict[Value, Any]:
        """Carry out the operators on ``inputs``, and return tensors for the ``wanted`` values.

        Args:
            cut: gives this rank's piece of a whole tensor, if ``inputs`` are pieces.
        """
        tensors: dict[Value, Any] = dict(zip(self.inputs, inputs))
        last_use = {value: operation for operation in self.operations for value in operation.used}
        for operation in self.operations:
            args = [_resolve(argument, tensors, cut) for argument in operation.args]
            kwargs = {name: _resolve(argument, tensors, cut) for name, argument in operation.kwargs.items()}
            result = operation.func(*args, **kwargs)
            if operation.result is not None:
                tensors[operation.result] = result[0] if isinstance(result, list | tuple) else result
            for value in operation.used:
                if last_use[value] is operation and value not in wanted:
                    tensors.pop(value, None)
        return {value: tensors[value] for value in wanted}

    def forget(self) -> None:
        """Break the cycle between the program and its values, and free the tensors that its operations hold."""
        self.inputs = []
        self.operations = []
        self.outputs = []


def _resolve(argument: object, tensors: dict[Value, Any], cut: Callable[[Tensor], Tensor] | None) -> object:
    """Return what an operator is given for one argument of an ``Operation``."""
    if type(argument) is Value:
        return tensors[argument]
    if type(argument) is list:
        return [_resolve(item, tensors, cut) for item in argument]
    if cut and isinstance(argument, Tensor) and argument.dim():
        return cut(argument)
    return argument


def run_on_pieces(bucket: Bucket, programs: Sequence[Program]) -> None:
    """Carry out the programs of one bucket on this rank's pieces."""
    with_state = [program.entry for program in programs if program.outline is not None]
    edits_gradients = any(program.changes(GRADIENT) for program in programs)
    with OpenShards(bucket, edits_gradients) as (master, gradients):
        replaced = []  # each piece for which the optimizer has assigned a new tensor, with the new values
        with bucket.split_states(with_state, bucket.tier) as states:
            for program in programs:
                entry = program.entry
                pieces = [master[entry.place], None if gradients is None else gradients[entry.place]]
                state = states[entry].tensors if entry in states else []
                results = program.run([*pieces, *state], set(program.outputs), entry.member.piece_of)
                outputs = [results[value] for value in program.outputs]
                if entry in states:
                    states[entry] = SplitState(program.outline, outputs[FIRST_STATE:])
                replaced += [(piece, output.clone()) for piece, output in zip(pieces, outputs) if output is not piece]
                del outputs, results  # before the next program makes its temporaries
        for piece, values in replaced:  # only now, since the state may have kept the old weights or gradient
            if piece is not None:
                piece.copy_(values)


_result_dtypes: dict[object, torch.dtype] = {}


def _result_dtype(operation: Operation) -> torch.dtype:
    """Return the dtype of an operation's result, which is found by running the operator once on two elements."""
    named = [(name, _promotion_key(argument)) for name, argument in operation.kwargs.items()]
    key = (operation.func, _promotion_key(operation.args), *named)
    if key not in _result_dtypes:
        args, kwargs = _torch.tree_map_only((Value, Tensor), _sample, (operation.args, operation.kwargs))
        results = _torch.tree_leaves(operation.func(*args, **kwargs))
        if len(results) != 1 or getattr(results[0], "shape", None) != (2,):
            raise NeedsValues
        _result_dtypes[key] = results[0].dtype
    return _result_dtypes[key]


def _promotion_key(argument: object) -> object:
    """Return all that an argument adds to the choice of a result's dtype."""
    if isinstance(argument, Value):
        return (argument.dtype, True)
    if isinstance(argument, Tensor):
        return (argument.dtype, argument.dim() > 0)
    if type(argument) is list:
        return (list, *map(_promotion_key, argument))
    return type(argument) if isinstance(argument, int | float | complex) else argument


def _sample(argument: Value | Tensor) -> Tensor:
    shape = (2,) if isinstance(argument, Value) or argument.dim() else ()
    return torch.ones(shape, dtype=argument.dtype, device="cpu")
