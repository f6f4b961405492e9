"""The stand-ins that an optimizer works on, and the writing down of its operators."""

import functools
import gc
import weakref
import zlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ignite_zero import _torch
from ignite_zero._comm.link import as_bytes
from ignite_zero._comm.request import digest
from ignite_zero._optim.operator_kinds import RESHAPES, aten, is_elementwise, is_foreach, name_of
from ignite_zero._optim.standin import NeedsValues, StandIn, as_leaf
from ignite_zero._optim.unknown.program import Program, Value
from ignite_zero._optim.wrapped import original_class
from ignite_zero._torch import Args, Kwargs, Result


def _reading_values(name: str) -> Callable[..., Any]:
    """Return a method that ends the recording, in place of one that reads memory directly, such as ``data_ptr``."""

    def method(self: "RecordedTensor", *args: object, **kwargs: object) -> object:
        return getattr(self.recorder.real(self, f"calls {name}()"), name)(*args, **kwargs)

    return method


class RecordedTensor(StandIn):
    """A stand-in whose subject is a ``Value``, and whose handler is an ``OperatorRecorder``."""

    data_ptr = _reading_values("data_ptr")
    numpy = _reading_values("numpy")
    tolist = _reading_values("tolist")
    __array__ = _reading_values("__array__")
    __dlpack__ = _reading_values("__dlpack__")
    __reduce_ex__ = _reading_values("__reduce_ex__")

    @property
    def recorder(self) -> "OperatorRecorder":
        return self.handler  # type: ignore[return-value]

    def alias(self) -> Tensor:
        return self.recorder.stand_in(self.subject)

    @property  # type: ignore[override]
    def data(self) -> Tensor:
        return self.alias()

    @data.setter
    def data(self, value: Tensor) -> None:
        if not self.follow(value):
            self.recorder.real(self, "assigns other data to a tensor").data = value


@functools.cache
def _leaf_class(parameter_class: type) -> type[RecordedTensor]:
    """Return a class of stand-ins that an optimizer takes for instances of ``parameter_class``."""
    base = parameter_class if issubclass(parameter_class, nn.Parameter) else nn.Parameter
    return type(base.__name__, (RecordedTensor, base), {"original_class": parameter_class})


class OperatorRecorder:
    """Makes stand-ins, and adds each elementwise operator on them to the program of their parameter.

    Args:
        make_real: called, with the reason, at the first operator that cannot be recorded. It must call ``replace``.
    """

    def __init__(self, make_real: Callable[[str], None]) -> None:
        self._make_real: Callable[[str], None] | None = make_real
        self._made: list[weakref.ref[Tensor]] = []
        self._real: Mapping[Value, Tensor] | None = None

    def stand_in(self, value: Value) -> Tensor:
        """Return a new stand-in for ``value``, or its real tensor once the recording has ended."""
        if self._real is not None:
            return self._real[value].data
        program = value.program
        tensor = RecordedTensor.of(value, self, program.entry.member.shape, value.dtype, program.device)
        self._made.append(weakref.ref(tensor))
        return tensor

    def leaf(self, weights: Value, parameter: Tensor, gradient: Value | None) -> Tensor:
        """Return the stand-in that takes the place of ``parameter``. It is not among the ``live`` ones."""
        program = weights.program
        leaf_class = _leaf_class(original_class(parameter))
        tensor = leaf_class.of(weights, self, program.entry.member.shape, weights.dtype, program.device)
        return as_leaf(tensor, parameter, None if gradient is None else self.stand_in(gradient))

    def live(self) -> list[RecordedTensor]:
        """Return the stand-ins that something still holds."""
        tensors = (reference() for reference in self._made)
        return [tensor for tensor in tensors if isinstance(tensor, RecordedTensor)]

    def any_is_kept(self) -> bool:
        """Return whether anything but garbage holds a stand-in. The collector runs only if one is alive."""
        for generation in range(3):
            if not self.live():
                return False
            gc.collect(generation)
        return bool(self.live())

    def replace(self, real: Mapping[Value, Tensor]) -> None:
        """Turn each live stand-in into its real tensor, in place, wherever the optimizer has put it."""
        self._real = real
        for tensor in self.live():
            _torch.swap(tensor, real[tensor.subject].data)

    def real(self, tensor: Tensor, reason: str) -> Tensor:
        """Return the real tensor for ``tensor``, which ends the recording."""
        if self._real is None:
            make_real = self._check_open()
            make_real(reason)
        return self._unwrap(tensor) if isinstance(tensor, RecordedTensor) else tensor

    def close(self) -> None:
        """End the call. A stand-in that has outlived it raises when it is used."""
        self._make_real = None
        self._real = None

    def _check_open(self) -> Callable[[str], None]:
        """Return ``make_real``, or raise if the call has ended."""
        if self._make_real is None:
            raise RuntimeError("This tensor has no values, because it is from a call of the optimizer that has failed.")
        return self._make_real

    def _unwrap(self, tensor: RecordedTensor) -> Tensor:
        """Return the values of a stand-in that torch has held on to, in the operator that ended the recording."""
        assert self._real is not None
        return self._real[tensor.subject]

    def __call__(self, func: _torch.Operator, args: Args, kwargs: Kwargs) -> Result:
        """Record an operator, or else run it on real tensors."""
        if not (is_elementwise(func) and _takes_lists(func, args)):
            return self._run(func, args, kwargs)
        # Each row of a foreach operator belongs to another parameter, and so to another program.
        results = [self._run(func, _row(args, index), kwargs) for index in range(len(args[0]))]
        if name_of(func).endswith("_"):
            return None
        return [result[0] if isinstance(result, list | tuple) else result for result in results]

    def _run(self, func: _torch.Operator, args: Args, kwargs: Kwargs) -> Any:
        if self._real is None:
            make_real = self._check_open()
            try:
                return self._record(func, args, kwargs)
            except NeedsValues:
                pass
            make_real(f"calls {name_of(func)}() in a way that needs whole tensors")
        args, kwargs = _torch.tree_map_only(RecordedTensor, self._unwrap, (args, kwargs))
        return func(*args, **kwargs)

    def _record(self, func: _torch.Operator, args: Args, kwargs: Kwargs) -> Result:
        """Add an operator to its parameter's program, and return its result. Raise ``NeedsValues`` if it cannot be."""
        if func in RESHAPES and tuple(args[1]) == args[0].shape:
            return args[0].alias()
        if not is_elementwise(func) or (is_foreach(func) and not _takes_lists(func, args)):
            raise NeedsValues
        operands = [_single(argument) for argument in (*args, *kwargs.values())]
        used: list[Value] = [operand.subject for operand in operands if isinstance(operand, RecordedTensor)]
        if not used:  # a row of a foreach operator in which all tensors are real
            return func(*args, **kwargs)
        program = used[0].program
        name = name_of(func)
        if name.startswith("new_"):  # ``p.new_zeros(p.shape)`` is ``zeros_like(p)``. Other shapes give real tensors.
            if tuple(args[1]) != program.entry.member.shape:
                return func(torch.empty(0, dtype=args[0].dtype, device=program.device), *args[1:], **kwargs)
            func = getattr(aten, f"{name.removeprefix('new_')}_like").default
            args = [args[0], *args[2:]]
        device = torch.device(kwargs.get("device") or program.device)
        if device.type != program.device.type or any(value.program is not program for value in used):
            raise NeedsValues
        result = program.add(func, args, kwargs, used)
        return self.stand_in(result) if isinstance(result, Value) else result


def _takes_lists(func: _torch.Operator, args: Args) -> bool:
    """Return whether this is a foreach operator whose rows share nothing but numbers."""
    if not is_foreach(func):
        return False
    return not any(isinstance(item, Tensor) and (item.dim() or isinstance(item, StandIn)) for item in args)


def _row(args: Args, index: int) -> Args:
    """Return the arguments of a foreach operator for one of its tensors alone."""
    return [[item[index]] if isinstance(item, list | tuple) else item for item in args]


def _single(argument: Any) -> Any:
    """Return an argument, or the one item of a list that ``_row`` has made."""
    return argument[0] if type(argument) is list and argument else argument


def digest_of(programs: Sequence[Program]) -> int:
    """Return a digest of the operators and of their constants, which must be the same on all ranks."""
    facts: list[object] = []
    constants: dict[torch.device, list[Tensor]] = {}
    for program in programs:
        facts.append((len(program.operations), len(program.outputs), program.drops_gradient))
        for operation in program.operations:
            facts.append(operation.func.__name__)
            for argument in (*operation.args, *operation.kwargs.values()):
                item = _single(argument)
                if isinstance(item, int | float | complex):
                    facts.append(item)
                elif isinstance(item, Tensor) and not item.is_meta:
                    constants.setdefault(item.device, []).append(as_bytes(item.detach().contiguous()))
    for tensors in constants.values():  # one wait for a device, however many constants are on it
        facts.append(zlib.crc32(torch.cat(tensors).cpu().numpy().tobytes()))
    return digest(facts)
