"""Tensors that have a shape and no values, whose operators go to a function."""

from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from ignite_zero import _torch
from ignite_zero._torch import Args, Kwargs, Result

Handler = Callable[[_torch.Operator, Args, Kwargs], Result]
_KEY = "_zero_stands_for"
aten = torch.ops.aten


class NeedsValues(BaseException):
    """Ends a call that cannot go on without real tensors. It gets past the optimizer's own ``except Exception``."""


def needs_values(*_: object, **__: object) -> NoReturn:
    raise NeedsValues


class StandIn(Tensor):
    """It stands for any object of its maker's. That is kept by storage, which goes along when tensors are swapped."""

    __torch_function__ = _torch.NO_TORCH_FUNCTION  # type: ignore[assignment]
    data_ptr = numpy = tolist = __array__ = __reduce_ex__ = needs_values

    @staticmethod
    def of(
        subject: object, handler: Handler, shape: Sequence[int], dtype: torch.dtype, device: torch.device
    ) -> "StandIn":
        tensor = _torch.without_storage(StandIn, shape, None, 0, dtype, device)
        vars(tensor.untyped_storage())[_KEY] = subject, handler
        return tensor

    @property
    def subject(self) -> Any:
        return vars(self.untyped_storage())[_KEY][0]

    def alias(self) -> Tensor:
        return StandIn.of(*vars(self.untyped_storage())[_KEY], self.shape, self.dtype, self.device)  # type: ignore[call-arg]

    @property  # type: ignore[override]
    def data(self) -> Tensor:
        return self.alias()

    @data.setter
    def data(self, value: Tensor) -> None:
        if not isinstance(value, StandIn) or (value.shape, value.dtype) != (self.shape, self.dtype):
            raise NeedsValues
        vars(self.untyped_storage())[_KEY] = vars(value.untyped_storage())[_KEY]

    def __repr__(self) -> str:  # type: ignore[override]
        return f"<optimizer tensor of shape {tuple(self.shape)}, {self.dtype}>"

    def __deepcopy__(self, memo: dict[int, object]) -> Tensor:
        return self.clone()

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: _torch.Operator, types: object, args: Args = (), kwargs: Kwargs | None = None
    ) -> Result:
        first = args[0] if args else None
        if not isinstance(first, StandIn):
            first = next(each for each in _torch.tree_leaves((args, kwargs)) if isinstance(each, StandIn))
        elif func in (aten.detach.default, aten.alias.default):
            return first.alias()
        return vars(first.untyped_storage())[_KEY][1](func, args, kwargs or {})


def as_leaf(stand_in: Tensor, parameter: Tensor, gradient: Tensor | None = None) -> Tensor:
    """Make it fit to take the place of ``parameter``."""
    stand_in.requires_grad_(parameter.requires_grad and (stand_in.is_floating_point() or stand_in.is_complex()))
    _torch.raw_grad.__set__(stand_in, gradient)
    return stand_in


def rows(args: Args) -> list[Args]:
    """The arguments of a ``_foreach_`` operator, for each of its tensors alone."""
    return [[[each[row]] if isinstance(each, list | tuple) else each for each in args] for row in range(len(args[0]))]


def name_of(func: _torch.Operator) -> str:
    return func.__name__.partition(".")[0]


def makes_new(func: _torch.Operator) -> bool:
    """Whether it reads only the shape, dtype and device of its tensor."""
    return name_of(func).endswith("_like") or name_of(func).startswith("new_")
