"""Tensors that have a shape and no values, whose operators go to a function."""

from collections.abc import Callable, Sequence
from typing import Any, NoReturn, TypeVar

import torch
from torch import Tensor

from ignite_zero import _torch
from ignite_zero._torch import Args, Kwargs, Result

Handler = Callable[[_torch.Operator, Args, Kwargs], Result]
S = TypeVar("S", bound="StandIn")
_KEY = "_zero_stands_for"
aten = torch.ops.aten


class NeedsValues(BaseException):
    """Says that an operator needs real tensors. It gets past the optimizer's own ``except Exception``."""


def needs_values(*_: object, **__: object) -> NoReturn:
    raise NeedsValues


class StandIn(Tensor):
    """A tensor with a shape and no data. It stands for its ``subject``, and its operators go to a handler.

    The subject and the handler are kept on the storage, because a swap of two tensors does not move ``__dict__``.
    """

    __torch_function__ = _torch.NO_TORCH_FUNCTION  # type: ignore[assignment]
    data_ptr = numpy = tolist = __array__ = __reduce_ex__ = needs_values

    @classmethod
    def of(
        cls: type[S], subject: object, handler: Handler, shape: Sequence[int], dtype: torch.dtype, device: torch.device
    ) -> S:
        tensor = _torch.without_storage(cls, shape, None, 0, dtype, device)
        vars(tensor.untyped_storage())[_KEY] = (subject, handler)
        return tensor

    @property
    def subject(self) -> Any:
        return vars(self.untyped_storage())[_KEY][0]

    @property
    def handler(self) -> Handler:
        return vars(self.untyped_storage())[_KEY][1]

    def alias(self) -> Tensor:
        return StandIn.of(self.subject, self.handler, self.shape, self.dtype, self.device)

    def follow(self, other: object) -> bool:
        """Stand for the same subject as ``other``, as after ``self.data = other``. Return whether that is possible."""
        if not isinstance(other, StandIn) or (other.shape, other.dtype) != (self.shape, self.dtype):
            return False
        vars(self.untyped_storage())[_KEY] = vars(other.untyped_storage())[_KEY]
        return True

    @property  # type: ignore[override]
    def data(self) -> Tensor:
        return self.alias()

    @data.setter
    def data(self, value: Tensor) -> None:
        if not self.follow(value):
            raise NeedsValues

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
            first = next(leaf for leaf in _torch.tree_leaves((args, kwargs)) if isinstance(leaf, StandIn))
        elif func in (aten.detach.default, aten.alias.default):
            return first.alias()
        return first.handler(func, args, kwargs or {})


def as_leaf(stand_in: Tensor, parameter: Tensor, gradient: Tensor | None = None) -> Tensor:
    """Make ``stand_in`` fit to take the place of ``parameter``, and return it."""
    stand_in.requires_grad_(parameter.requires_grad and (stand_in.is_floating_point() or stand_in.is_complex()))
    _torch.raw_grad.__set__(stand_in, gradient)
    return stand_in


def name_of(func: _torch.Operator) -> str:
    """Return an operator's name without its overload, such as ``add_``."""
    return func.__name__.partition(".")[0]


def makes_new(func: _torch.Operator) -> bool:
    """Return whether the operator reads only the shape, dtype and device of its tensor."""
    return name_of(func).endswith("_like") or name_of(func).startswith("new_")
