"""Running an optimizer of any class on pieces, for as long as it is elementwise.

Note [Recorded, not guessed]: each call is made once, on stand-ins that have the true shapes and no values, and every
operator is written down. If all are elementwise and each stays within one parameter, they are repeated on this rank's
pieces. The optimizer cannot have branched on a value, so that is its own result. Any other operator ends the call
before a weight has changed. All ranks record the same, so they need not confer.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ignite_zero import _torch
from ignite_zero._optim.bucket import Bucket, Entry
from ignite_zero._optim.inner import follow_parameter
from ignite_zero._optim.outline import Outline, copied, filled, is_empty, split, values_in
from ignite_zero._optim.shared import Snapshot
from ignite_zero._optim.standin import NeedsValues, StandIn, as_leaf, aten, makes_new, name_of, rows
from ignite_zero._optim.wrapped import Call, standing_in
from ignite_zero._torch import Args, Kwargs, Result

_UNTAGGED = {"copy", "_to_copy", "clone", "zero", "fill", "masked_fill", "where", "lerp", "softplus", "clamp", "sign"}
_CONSTANTS = {"zeros_like", "ones_like", "full_like", "empty_like", "new_zeros", "new_ones", "new_full", "new_empty"}
_RESHAPES = (aten.view.default, aten._unsafe_view.default, aten.expand.default)
_OF_THE_WHOLE = ("device", "memory_format", "pin_memory", "non_blocking")  # arguments that a piece does without


class Value:
    """One tensor of a program: the weights, the gradient, some state or a result."""

    __slots__ = ("dtype", "program", "written")

    def __init__(self, program: "Program", dtype: torch.dtype) -> None:
        self.program, self.dtype, self.written = program, dtype, False


class Operation(NamedTuple):
    func: _torch.Operator
    args: Args
    kwargs: Kwargs
    result: Value | None
    used: list[Value]


@dataclasses.dataclass(eq=False)
class Program:
    """What a call does to one parameter. Inputs and outputs are its weights, its gradient, and then its state."""

    entry: Entry
    device: torch.device
    inputs: list[Value] = dataclasses.field(default_factory=list)
    operations: list[Operation] = dataclasses.field(default_factory=list)
    outputs: list[Value] = dataclasses.field(default_factory=list)
    outline: Outline = None

    def changes(self, index: int) -> bool:
        return self.inputs[index].written or self.outputs[index] is not self.inputs[index]

    @property
    def is_idle(self) -> bool:
        return not self.operations and self.outputs == self.inputs

    def stand_in(self, dtype: torch.dtype) -> StandIn:
        return StandIn.of(Value(self, dtype), _record, self.entry.member.shape, dtype, self.device)

    def run(self, inputs: Sequence[Tensor | None]) -> list[Tensor | None]:
        tensors: dict[Value, Tensor | None] = dict(zip(self.inputs, inputs))
        last = {value: operation for operation in self.operations for value in operation.used}

        def real(argument: object) -> object:
            if type(argument) is Value:
                return tensors[argument]
            return list(map(real, argument)) if type(argument) is list else argument

        for operation in self.operations:
            kwargs = {name: real(each) for name, each in operation.kwargs.items()}
            result = operation.func(*map(real, operation.args), **kwargs)
            if operation.result is not None:
                tensors[operation.result] = result[0] if isinstance(result, list | tuple) else result
            for value in operation.used:
                if last[value] is operation and value not in self.outputs:
                    tensors.pop(value, None)
        return [tensors[value] for value in self.outputs]

    def forget(self) -> None:
        """Its values refer to it, and its operations may hold memory."""
        self.inputs, self.operations, self.outputs = [], [], []


def record(
    call: Call, buckets: Sequence[Bucket], before: Snapshot, every_gradient: bool
) -> tuple[object, list[Program]]:
    """Make the call on stand-ins, and return its result. The caller restores ``before`` if this raises."""
    programs: list[Program] = []
    tensors, states = {}, {}
    for bucket in buckets:
        for entry in bucket.listed():
            programs.append(program := Program(entry, bucket.device))
            dtypes = [bucket.chunk.master_dtype] * 2 + [span.dtype for span in entry.spans]
            weights, gradient, *state = inputs = list(map(program.stand_in, dtypes))
            program.inputs = [each.subject for each in inputs]
            has_gradient = bucket.has_gradient(entry) or (every_gradient and entry.parameter.requires_grad)
            tensors[entry.parameter] = as_leaf(weights, entry.parameter, gradient if has_gradient else None)
            follow_parameter(entry, program.device, call.wrapped.optimizer.param_groups[entry.param_group])
            if not is_empty(entry.outline):
                states[entry.parameter] = filled(entry.outline, state, copied)
    with standing_in(tensors):
        result = call(states, lambda: any(program.inputs[0].written for program in programs))
        for program in programs:
            _finish(program, states.get(program.entry.parameter, {}), before)
        after = before.again()
        check_none_is_kept(result, after)
        if after.drew_since(before):
            raise NeedsValues
    return result, programs


def check_none_is_kept(result: object, after: Snapshot) -> None:
    """A stand-in must not outlast the call, in its result or in an attribute of the optimizer."""
    if any(
        isinstance(each, StandIn) for saved in (*after.saved.values(), after.save(result)) for each in saved.tensors
    ):
        raise NeedsValues


def _finish(program: Program, state: object, before: Snapshot) -> None:
    parameter: Any = program.entry.parameter
    program.outline, large = split(state, lambda _, value: isinstance(value, StandIn))
    objects = [each for each in values_in(program.outline) if not isinstance(each, int | float | Tensor)]
    hidden = any(isinstance(each, StandIn) for each in before.save(objects).tensors)
    outputs: list[Any] = [parameter, parameter.grad, *large]
    if hidden or not isinstance(parameter.grad, StandIn | None):
        raise NeedsValues
    program.outputs = [program.inputs[1] if each is None else each.subject for each in outputs]
    if any(value.program is not program for value in program.outputs):
        raise NeedsValues


def replay(bucket: Bucket, programs: Sequence[Program]) -> None:
    """Carry out the programs of one bucket on this rank's pieces."""
    chunk, tier, shard = bucket.chunk, bucket.tier, bucket.chunk.gradients.shard
    edits = any(program.changes(1) for program in programs)
    with chunk.master.opened(tier, write=True) as master:
        gradients = shard.open(tier, write=edits) if shard else None
        try:
            replaced = []
            with bucket.tensors([program.entry for program in programs], tier) as found:
                for program in programs:
                    place = slice(program.entry.member.low, program.entry.member.high)
                    pieces = [master[place], None if gradients is None else gradients[place]]
                    outputs: list[Any] = program.run([*pieces, *found[program.entry][1]])
                    found[program.entry] = program.outline, outputs[2:]
                    replaced += [(old, new.clone()) for old, new in zip(pieces, outputs) if new is not old]
                    del outputs
            for piece, values in replaced:  # only now, since the state may have kept the old ones
                if piece is not None:
                    piece.copy_(values)
        finally:
            if shard:
                shard.close(tier, wrote=edits)
        chunk.round_weights(master, tier)


@functools.cache
def _is_elementwise(func: _torch.Operator) -> bool:
    name = name_of(func).removeprefix("_foreach_").removesuffix("_")
    if func.namespace != "aten" or torch.Tag.nondeterministic_seeded in func.tags:
        return False
    if name in _UNTAGGED or name in _CONSTANTS or torch.Tag.pointwise in func.tags:
        return True
    single = getattr(aten, name, None) if name_of(func) != name else None
    overloads = [getattr(single, each) for each in single.overloads()] if single else []
    return any(torch.Tag.pointwise in each.tags for each in overloads) and name not in ("max", "min")


def _record(func: _torch.Operator, args: Args, kwargs: Kwargs) -> Result:
    if func in _RESHAPES and tuple(args[1]) == args[0].shape:
        return args[0].alias()
    if not _is_elementwise(func):
        raise NeedsValues
    if not func.__name__.startswith("_foreach_"):
        return _record_one(func, args, kwargs)
    if any(isinstance(each, Tensor) and (each.dim() or isinstance(each, StandIn)) for each in args):
        raise NeedsValues  # one tensor for the whole list
    results = [_record_one(func, row, kwargs) for row in rows(args)]
    return None if name_of(func).endswith("_") else [each[0] if isinstance(each, list) else each for each in results]


def _record_one(func: _torch.Operator, args: Args, kwargs: Kwargs) -> Tensor | list[Tensor] | None:
    operands = [each[0] if type(each) is list and each else each for each in (*args, *kwargs.values())]
    used: list[Value] = [each.subject for each in operands if isinstance(each, StandIn)]
    if not used:
        return func(*args, **kwargs)
    program = used[0].program
    member, device = program.entry.member, torch.device(kwargs.get("device") or program.device)
    if makes_new(func) and name_of(func).startswith("new_"):
        if tuple(args[1]) != member.shape:
            return func(torch.empty(0, dtype=args[0].dtype, device=program.device), *args[1:], **kwargs)
        func, args = getattr(aten, f"{name_of(func)[4:]}_like").default, [args[0], *args[2:]]
    if any(value.program is not program for value in used) or device.type != program.device.type:
        raise NeedsValues

    def kept(argument: object) -> object:
        if not isinstance(argument, Tensor):
            return list(map(kept, argument)) if type(argument) is list else argument
        if isinstance(argument, StandIn):
            return argument.subject
        if type(argument) is not Tensor or torch.broadcast_shapes(argument.shape, member.shape) != member.shape:
            raise NeedsValues
        return (member.piece_of(argument) if argument.dim() else argument).clone()  # the optimizer may yet change it

    written = _torch.written_arguments(func, args, kwargs)
    if not all(isinstance(each, StandIn) for each in written):
        raise NeedsValues
    kwargs = {name: kept(each) for name, each in kwargs.items() if name not in _OF_THE_WHOLE}
    operation = Operation(func, list(map(kept, args)), kwargs, None, used)
    result: Any = written[0] if written else program.stand_in(_dtype_of(operation))
    result.subject.written = True
    program.operations.append(operation if written else operation._replace(result=result.subject))
    return result


_dtypes: dict[object, torch.dtype] = {}


def _dtype_of(operation: Operation) -> torch.dtype:
    """That of its result, found by running it once on two elements."""

    def kind(argument: object) -> object:
        if isinstance(argument, Value | Tensor):
            return argument.dtype, isinstance(argument, Value) or argument.dim() > 0
        if type(argument) is list:
            return list, *map(kind, argument)
        return type(argument) if isinstance(argument, int | float | complex) else argument

    def sample(argument: Value | Tensor) -> Tensor:
        shape = (2,) if isinstance(argument, Value) or argument.dim() else ()
        return torch.ones(shape, dtype=argument.dtype, device="cpu")

    func, args, kwargs = operation[:3]
    key = func, kind(args), *((name, kind(each)) for name, each in kwargs.items())
    if key not in _dtypes:
        args, kwargs = _torch.tree_map_only((Value, Tensor), sample, (args, kwargs))
        results = _torch.tree_leaves(func(*args, **kwargs))
        if len(results) != 1 or getattr(results[0], "shape", None) != (2,):
            raise NeedsValues
        _dtypes[key] = results[0].dtype
    return _dtypes[key]
