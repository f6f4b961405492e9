"""Under ``precision``: a floating input of another dtype is cast where it meets 16-bit weights, and no sooner.

torch's own layers cast their inputs on entry. Other code may use an input for something else first, such as a timestep
that 16 bits would round. There each operator decides: one that takes mixed dtypes gets them, and any other a cast.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ignite_zero import _torch
from ignite_zero._model.proxy import Args, Kwargs
from ignite_zero._model.search import nodes_behind

OPEN_MODES = "_zero_casting"  # a module's attribute, with the mode of each of its open calls
# These are known to refuse mixed dtypes. Others are found out by trying, which torch.compile cannot do.
_STRICT = {"linear", "bilinear", "matmul", "__matmul__", "__rmatmul__", "mm", "bmm", "mv", "addmm", "baddbmm", "einsum"}
_STRICT |= {f"{kind}{dims}d" for kind in ("conv", "conv_transpose") for dims in (1, 2, 3)}
_STRICT |= {"scaled_dot_product_attention", "huber_loss"}


def _floats(value: object) -> set[torch.dtype]:
    if isinstance(value, Tensor):
        return {value.dtype} if value.is_floating_point() else set()
    inside = value.values() if isinstance(value, Mapping) else value if isinstance(value, (list, tuple)) else ()
    return {dtype for each in inside for dtype in _floats(each)}


def _cast(value: Any, dtype: torch.dtype) -> Any:
    """Containers are rebuilt only where something in them changes."""
    if isinstance(value, Tensor):
        return value.to(dtype) if value.is_floating_point() else value
    if _floats(value) <= {dtype}:
        return value
    if isinstance(value, Mapping):
        return {key: _cast(each, dtype) for key, each in value.items()}
    items = [_cast(each, dtype) for each in value]
    return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)


def cast_inputs(dtype: torch.dtype, args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs] | None:
    if not kwargs and len(args) == 1 and isinstance(args[0], Tensor) and args[0].dtype == dtype:  # nearly every call
        return None
    return _cast(args, dtype), _cast(kwargs, dtype)


class _CastWhereNeeded(TorchFunctionMode):
    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        self.dtype, self.used, self.first_node = dtype, False, _torch.next_node_number()

    def __torch_function__(
        self, func: _torch.Hook, types: object, args: Args = (), kwargs: Kwargs | None = None
    ) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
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
        dtype = target.dtype if isinstance(target, Tensor) and target.is_floating_point() else self.dtype
        return func(*_cast(args, dtype), **_cast(kwargs, dtype))

    def _are_mixed(self, args: Args, kwargs: Kwargs) -> bool:
        dtypes = _floats((args, kwargs))
        return self.dtype in dtypes and len(dtypes) > 1

    def before_node(self, gradients: object) -> None:
        self.__enter__()  # autograd puts the thread's modes back after each node


def enter(module: nn.Module, dtype: torch.dtype, args: Args, kwargs: Kwargs) -> None:
    if getattr(module, OPEN_MODES) or _floats((args, kwargs)) - {dtype}:
        _open(module, dtype)


def leave(module: nn.Module, args: Args, output: object) -> None:
    if getattr(module, OPEN_MODES):
        _close(module, output)


@torch.compiler.disable
def _open(module: nn.Module, dtype: torch.dtype) -> None:
    vars(module)[OPEN_MODES] += (_CastWhereNeeded(dtype).__enter__(),)


@torch.compiler.disable
def _close(module: nn.Module, output: object) -> None:
    *outer, mode = vars(module)[OPEN_MODES]
    vars(module)[OPEN_MODES] = tuple(outer)
    mode.__exit__(None, None, None)
    # A custom backward, or a checkpoint that runs the code again, needs the same casts.
    for node in nodes_behind(output, mode.first_node) if mode.used else ():
        node.register_prehook(mode.before_node)
