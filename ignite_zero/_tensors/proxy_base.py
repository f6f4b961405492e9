"""A proxy's source of values, and the ``Tensor`` methods that bypass the dispatcher. ``proxy.py`` has the rest."""

import contextlib
import copy
import sys
from typing import Any, NoReturn, Protocol, SupportsIndex, TypeVar

import numpy as np
import torch
from torch import Tensor

from ignite_zero import _torch
from ignite_zero._libraries import peft
from ignite_zero._sharding.member import Member
from ignite_zero._tensors.geometry import Geometry
from ignite_zero._torch import Args, Kwargs, Result

R = TypeVar("R", bound="ProxyBase")


class ProxySource(Protocol):
    """Where a proxy's values are. Flat tensors are in the member's memory order."""

    @property
    def member(self) -> Member: ...

    def whole(self, write: bool) -> contextlib.AbstractContextManager[Tensor]:
        """Open the whole tensor, flat. The other ranks serve it."""

    def has_piece(self) -> bool:
        """Bring this rank's piece up to date, and return whether an elementwise edit may use it for the whole."""

    def edits_pieces(self) -> bool:
        """Return whether an elementwise edit of each rank's piece reaches every copy of the values."""

    def piece(self) -> Tensor: ...

    def piece_for(self, operand: Tensor) -> Tensor:
        """Return the elements of an ordinary tensor that line up with this rank's piece."""

    def edit(self, edit_digest: int, overwrite: bool) -> contextlib.AbstractContextManager[Tensor]:
        """Open this rank's piece, to change in place."""

    def dtypes(self) -> tuple[torch.dtype, ...]:
        """Return the dtypes in which a proxy stands for the values. In any other it is a view of their bits."""

    def rounded(self) -> "ProxySource | None":
        """Return the source of a recast weight in its compute dtype, or ``None`` for any other source."""

    def with_address(self) -> Tensor | None:
        """Return the whole tensor, flat, in memory that lasts while the running code can use it. See addresses.py."""

    def shortcut(self, func: _torch.Operator, args: Args, kwargs: Kwargs) -> Result:
        """Return the result of an operator that needs no whole tensor, or ``NotImplemented``."""

    def shortcut_for_list(self, func: _torch.Operator, args: Args, kwargs: Kwargs) -> Result:
        """Return the result of a ``foreach`` operator on all of its tensors at once, or ``NotImplemented``."""


class ProxyBase(Tensor):
    """The methods of a proxy that torch would otherwise answer from its memory, past the dispatcher."""

    __torch_function__ = _torch.NO_TORCH_FUNCTION  # type: ignore[assignment]
    _zero: ProxySource

    @classmethod
    def over(
        cls: type[R], source: ProxySource, dtype: torch.dtype, device: torch.device, like: Geometry | None = None
    ) -> R:
        """Return a proxy for all of ``source``, or for the view of it that has the geometry ``like``."""
        shape, strides, offset = like or (source.member.shape, source.member.strides, 0)
        tensor = _torch.without_storage(cls, shape, strides, offset, dtype, device)
        tensor._zero = source
        return tensor

    @property  # type: ignore[override]
    def data(self) -> Tensor:
        return self._zero.member.edits.hand_out(_torch.raw_data.__get__(self))

    @data.setter
    def data(self, value: Tensor) -> None:
        assign(self, value)

    def tolist(self) -> Any:
        return self.detach().clone().tolist()

    def numpy(self, *, force: bool = False) -> np.ndarray:
        """Return a copy. The copy is read-only, because a write to it would be lost."""
        array = self.clone().numpy(force=force)
        array.flags.writeable = False
        return array

    def __array__(self, dtype: np.dtype | None = None, copy: bool | None = None) -> np.ndarray:
        array = self.numpy()
        if dtype is None and not copy:
            return array
        return array.astype(dtype or array.dtype)

    def data_ptr(self) -> int:
        if peft.compares_addresses(sys._getframe(1)):  # to find tied weights, for which any unique number will do
            return -id(self._zero.member) - int(self.storage_offset())
        flat = self._zero.with_address() if hasattr(self._zero, "with_address") else None  # not inside Init
        if flat is None:
            raise self._no_address()
        return flat.data_ptr() + int(self.storage_offset()) * self.element_size()

    def storage(self) -> NoReturn:
        raise self._no_address()  # safetensors asks for this

    def __dlpack__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise self._no_address()

    def _no_address(self) -> RuntimeError:
        return RuntimeError(
            f"{self._zero.member.name!r} is sharded and has no address here. Use it inside the model's forward, "
            "clone() it, take it from state_dict(), or enter `with gathered(model)`."
        )

    # torch's ``new`` and ``new_tensor`` take the device from the dispatch keys, which a proxy's own keys would confuse.

    def new(self, *args: Any, **kwargs: Any) -> Tensor:  # type: ignore[override]
        return self.new_empty(0).new(*args, **kwargs)

    def new_tensor(self, *args: Any, **kwargs: Any) -> Tensor:
        return self.new_empty(0).new_tensor(*args, **kwargs)

    def share_memory_(self) -> NoReturn:
        raise RuntimeError(_torch.NO_MEMORY)

    def __format__(self, spec: str) -> str:
        return format(self.item(), spec) if self.dim() == 0 else object.__format__(self, spec)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"<sharded tensor of {self._zero.member.name!r}, shape {tuple(self.shape)}, {self.dtype}>"

    def __deepcopy__(self, memo: dict[int, object]) -> Tensor:
        return self.detach().clone()

    def __reduce_ex__(self, protocol: SupportsIndex) -> str | tuple[object, ...]:
        return copy.deepcopy(self).__reduce_ex__(protocol)


def assign(tensor: Tensor, value: Tensor) -> None:
    """Carry out ``tensor.data = value`` for a tensor whose memory is not its own to give up."""
    if value is tensor:
        return
    source = tensor._zero  # type: ignore[attr-defined]
    if (value.shape, value.dtype, value.device) == (tensor.shape, tensor.dtype, tensor.device):
        with torch.no_grad():
            _detach_old_data(source, value)
            tensor.data.copy_(value)
    elif hasattr(source, "replace") and isinstance(tensor, torch.nn.Parameter):  # still being built
        source.replace(tensor, value)
    else:
        raise RuntimeError(
            f"The shape, dtype and device of {source.member.name!r} are fixed once it is sharded. "
            "Change the model before that or inside `with Init()`, or use the precision and device settings."
        )


def _detach_old_data(source: ProxySource, value: Tensor) -> None:
    """Turn each tensor that ``p.data`` has returned into a copy, before ``p.data`` is assigned new values.

    In plain PyTorch such a tensor keeps the old values, as in ``backup = p.data; p.data = averaged``.
    """
    for reference in source.member.edits.handed_out:
        old = reference()
        if old is None or old is value or old.requires_grad:
            continue
        if vars(old).get("_zero", source) == source:
            _torch.swap(old, old.clone())
            vars(old).clear()
    source.member.edits.forget_handed_out()
