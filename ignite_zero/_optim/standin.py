"""Tensors that have a shape and no values, whose operators go to a function."""

from collections.abc import Callable, Sequence
from typing import Any, NoReturn, TypeVar

import torch
from torch import Tensor

from ignite_zero import _torch
from ignite_zero._optim.operator_kinds import ALIASES
from ignite_zero._torch import Args, Kwargs, Result

Handler = Callable[[_torch.Operator, Args, Kwargs], Result]
S = TypeVar("S", bound="StandIn")
_KEY = "_zero_stands_for"


class NeedsValues(BaseException):
    """Raised for an operator that needs real tensors. It is no ``Exception``, so that no optimizer catches it."""


def _needs_values(*_: object, **__: object) -> NoReturn:
    raise NeedsValues


class StandIn(Tensor):
    """A tensor with a shape and no data. It stands for its ``subject``, and its operators go to a handler.

    The subject and the handler are kept on the storage, because a swap of two tensors does not move ``__dict__``.
    """

    __torch_function__ = _torch.NO_TORCH_FUNCTION  # type: ignore[assignment]
    data_ptr = _needs_values
    numpy = _needs_values
    tolist = _needs_values
    __array__ = _needs_values
    __reduce_ex__ = _needs_values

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
        """Return another stand-in for the same subject."""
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
        elif func in ALIASES:
            return first.alias()
        return first.handler(func, args, kwargs or {})


def as_leaf(tensor: Tensor, parameter: Tensor, gradient: Tensor | None = None) -> Tensor:
    """Give ``tensor`` the ``requires_grad`` of ``parameter`` and a gradient, so that it can take its place."""
    tensor.requires_grad_(parameter.requires_grad and (tensor.is_floating_point() or tensor.is_complex()))
    _torch.raw_grad.__set__(tensor, gradient)
    return tensor
