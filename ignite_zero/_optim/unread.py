"""Loaded state that passes through an optimizer's ``load_state_dict`` without being read, so a rank reads its piece."""

from typing import Any

import torch
from torch import Tensor

from ignite_zero import _torch
from ignite_zero._optim.operator_kinds import ALIASES, COPIES
from ignite_zero._sharding.lazy import FileTensor
from ignite_zero._torch import Args, Kwargs, Result


def as_unread(value: object) -> object:
    """Return ``value`` in a form that ``load_state_dict`` can copy and cast for free, if it is a large tensor.

    That is for tensors that are in a file or on a device. A single number is read at once, onto the CPU.
    """
    is_elsewhere = isinstance(value, FileTensor) or (type(value) is Tensor and not value.is_cpu)
    if not (isinstance(value, Tensor) and is_elsewhere):
        return value
    unread = _Unread.of(value, value.dtype)
    return unread if value.numel() > 1 else unread.whole()


class _Unread(FileTensor):
    """A loaded tensor that stays unread while it is only copied or cast.

    Attributes:
        kept: the values in memory, once the optimizer has edited the tensor or taken a view of it.
    """

    kept: Tensor | None = None

    @staticmethod
    def of(tensor: Tensor, dtype: torch.dtype) -> "_Unread":
        def read(start: int, stop: int) -> Tensor:
            part = tensor.read(start, stop) if isinstance(tensor, FileTensor) else tensor.reshape(-1)[start:stop]
            return part.to("cpu", dtype)

        unread: Any = FileTensor(tuple(tensor.shape), dtype, read)
        unread.__class__ = _Unread
        return unread

    def __deepcopy__(self, memo: dict[int, object]) -> Tensor:
        return self.clone()

    def _keep(self) -> Tensor:
        """Return the values, and hold them in memory from now on, since the caller may change them."""
        if self.kept is None:
            values = self.whole().clone()
            self.kept = values
            self.read = lambda start, stop: values.view(-1)[start:stop]
        return self.kept

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: _torch.Operator, types: object, args: Args = (), kwargs: Kwargs | None = None
    ) -> Result:
        kwargs = kwargs or {}
        if func in COPIES and args[0].kept is None:
            # The copy reads through a tensor of its own, so that a later edit of the original does not reach it.
            unedited = FileTensor(tuple(args[0].shape), args[0].dtype, args[0].read)
            return _Unread.of(unedited, kwargs.get("dtype") or unedited.dtype)
        if func in ALIASES:
            return _Unread.of(args[0], args[0].dtype) if args[0].kept is None else args[0].kept.detach()
        written = _torch.written_arguments(func, args, kwargs)
        may_change = func.is_view or any(isinstance(tensor, _Unread) for tensor in written)
        args, kwargs = _torch.tree_map_only(_Unread, _Unread._keep if may_change else _Unread.whole, (args, kwargs))
        return func(*args, **kwargs)
