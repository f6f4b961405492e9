"""Under ``precision``: a floating input of another dtype is cast where it meets 16-bit weights, and no sooner.

torch's own layers cast their inputs on entry. Other code may use an input for something else first, such as a timestep
that 16 bits would round. There each operator decides: one that takes mixed dtypes gets them, a product
of matrices gets 16 bits, and any other gets the wider dtype.
"""

import sys
import threading
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ignite_zero import _torch
from ignite_zero._tensors.search import nodes_behind
from ignite_zero._torch import Args, Kwargs

CASTS = "_zero_casts"  # the attribute under which a model's modules share one ``Casts``
_CURE = (
    " Under precision, an input keeps its dtype until one of torch's operators needs another. Cast it for this call."
)
# Operators that run in 16 bits if their operands are mixed. Any other is first tried as it is, and its operands are
# widened if it raises. torch.compile cannot trace such a trial, so compiled code casts only for these.
_STRICT = {"linear", "bilinear", "matmul", "__matmul__", "__rmatmul__", "mm", "bmm", "mv", "addmm", "baddbmm", "einsum"}
_STRICT |= {f"{kind}{dims}d" for kind in ("conv", "conv_transpose") for dims in (1, 2, 3)}
_STRICT |= {"scaled_dot_product_attention", "huber_loss"}


def _floats(value: object) -> set[torch.dtype]:
    """Return the floating-point dtypes of the tensors in nested containers."""
    dtypes = set()
    waiting = [value]
    while waiting:
        item = waiting.pop()
        if isinstance(item, Tensor):
            if item.dtype.is_floating_point:
                dtypes.add(item.dtype)
        elif isinstance(item, (list, tuple)):
            waiting.extend(item)
        elif isinstance(item, (dict, Mapping)):
            waiting.extend(item.values())
    return dtypes


def _cast(value: Any, dtype: torch.dtype) -> Any:
    """Return ``value`` with its floating-point tensors cast. A container is rebuilt only if its content changes."""
    if isinstance(value, Tensor):
        return value.to(dtype) if value.dtype.is_floating_point else value
    if _floats(value) <= {dtype}:
        return value
    if isinstance(value, Mapping):
        return {key: _cast(item, dtype) for key, item in value.items()}
    items = [_cast(item, dtype) for item in value]
    return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)


def cast_inputs(dtype: torch.dtype, args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs]:
    return _cast(args, dtype), _cast(kwargs, dtype)


def widened(value: Any) -> Any:
    """Return an input of a module that computes in fp32. A list or a dict stays the caller's own."""
    if isinstance(value, Tensor):
        return value.float() if value.dtype in (torch.bfloat16, torch.float16) else value
    if isinstance(value, tuple) and _floats(value):
        items = [widened(item) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    return value


class _CastWhereNeeded(TorchFunctionMode):
    """Casts the operands of an operator that cannot take ``dtype`` together with another.

    Attributes:
        used: whether any operator has needed a cast.
        first_node: the number of the first autograd node that was made under this mode.
    """

    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        self.dtype = dtype
        self.used = False
        self.first_node = _torch.next_node_number()

    def __torch_function__(
        self, func: _torch.Hook, types: object, args: Args = (), kwargs: Kwargs | None = None
    ) -> Any:
        kwargs = kwargs or {}
        name = getattr(func, "__name__", "")
        if name not in _STRICT:
            if torch.compiler.is_compiling():
                return func(*args, **kwargs)
            try:
                return func(*args, **kwargs)
            except RuntimeError as error:
                if isinstance(error, torch.OutOfMemoryError) or not self._are_mixed(args, kwargs):
                    raise
        elif not self._are_mixed(args, kwargs):
            return func(*args, **kwargs)
        self.used = True
        in_place = name == "__setitem__" or (name.endswith("_") and not name.endswith("__"))
        target = kwargs.get("out", args[0] if in_place else None)
        dtype = self.dtype if name in _STRICT else max(_floats((args, kwargs)), key=lambda found: found.itemsize)
        if isinstance(target, Tensor) and target.dtype.is_floating_point:
            dtype = target.dtype
        return func(*_cast(args, dtype), **_cast(kwargs, dtype))

    def _are_mixed(self, args: Args, kwargs: Kwargs) -> bool:
        dtypes = _floats((args, kwargs))
        return self.dtype in dtypes and len(dtypes) > 1

    def before_node(self, gradients: object) -> None:
        if not _is_casting():
            self.__enter__()  # autograd puts the thread's modes back after each node


def _is_casting() -> bool:
    return any(isinstance(mode, _CastWhereNeeded) for mode in _torch.function_modes())


class Casts:
    """Once any module of a model is given a wider input, operators are watched until the outermost call ends.

    Args:
        mixed: whether some modules compute in fp32. Their outputs are wider, so operators are watched from the start.
    """

    def __init__(self, mixed: bool = False) -> None:
        self.mixed = mixed
        self.calls = 0  # the number of open calls
        self.mode: _CastWhereNeeded | None = None

    def __reduce__(self) -> tuple[type, tuple[bool]]:
        return Casts, (self.mixed,)


class _Running(threading.local):
    casts: Casts | None = None  # those of the model whose aliases this thread has put in place


running = _Running()


def watch_operators(dtype: torch.dtype) -> None:
    """Cast where needed for the rest of the running call, which has got a wider tensor, such as ``weight.data``."""
    casts = running.casts
    if casts is not None and casts.calls and casts.mode is None:
        _open(casts, dtype)


def enter(module: nn.Module, dtype: torch.dtype, args: Args, kwargs: Kwargs) -> None:
    casts = getattr(module, CASTS)
    casts.calls += 1
    if casts.mode is None and (casts.mixed or _floats((args, kwargs)) - {dtype}):
        _open(casts, dtype)


def leave(module: nn.Module, args: Args, output: object) -> None:
    casts = getattr(module, CASTS)
    casts.calls = max(casts.calls - 1, 0)  # an earlier hook may have failed
    if not casts.calls and casts.mode is not None:
        _close(casts, output)


def unwind(module: nn.Module) -> None:
    """Stop watching operators after a KeyboardInterrupt, which skips the hooks."""
    casts = vars(module).get(CASTS)
    if casts:
        casts.calls = 0
        leave(module, (), None)


@torch.compiler.disable
def _open(casts: Casts, dtype: torch.dtype) -> None:
    if not _is_casting():
        casts.mode = _CastWhereNeeded(dtype).__enter__()


@torch.compiler.disable
def _close(casts: Casts, output: object) -> None:
    mode = casts.mode
    casts.mode = None
    error = sys.exc_info()[1]
    assert mode is not None
    mode.__exit__(None, None, None)
    if output is None and isinstance(error, RuntimeError) and "dtype" in str(error) and _CURE not in str(error):
        error.args = (f"{error}{_CURE}",)  # TorchScript and raw kernels are out of the mode's sight
    if mode.used:  # a custom backward, or a checkpoint that runs the code again, needs the same casts
        for node in nodes_behind(output, mode.first_node):
            node.register_prehook(mode.before_node)
