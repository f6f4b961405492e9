"""Tensors whose values are spread over the ranks: sharded weights outside their module's call, and every ``.grad``.

Note [No placeholder]: such a tensor has the true shape and no memory. Every operator that touches it is caught below
autograd, so none can bypass this: a view gives another such tensor, an elementwise edit runs on each rank's piece, and
anything else fetches the whole first.
"""

import contextlib
import copy
import functools
import sys
from collections.abc import Container, Sequence
from typing import Any, NoReturn, Protocol, SupportsIndex, TypeVar

import numpy as np
import torch
from torch import Tensor

from ignite_zero import _torch
from ignite_zero._comm.request import digest
from ignite_zero._libraries import peft
from ignite_zero._sharding.edits import checksum
from ignite_zero._sharding.member import Member
from ignite_zero._torch import Args, Kwargs, Result

aten = torch.ops.aten
R = TypeVar("R", bound="ProxyTensor")
Geometry = tuple[Sequence[int], Sequence[int], int | torch.SymInt]  # a view's shape, strides and offset
OVERWRITES = {aten.copy_.default, aten.zero_.default, aten.fill_.Scalar, aten.fill_.Tensor}
_PRODUCTS = {aten.mm, aten.addmm, aten.bmm, aten.baddbmm, aten.mv, aten.addmv}
_PRODUCTS |= {aten.convolution, aten.convolution_backward}


class ProxySource(Protocol):
    """Where a proxy's values are. Flat tensors are in the member's memory order."""

    @property
    def member(self) -> Member: ...

    def whole(self, write: bool) -> contextlib.AbstractContextManager[Tensor]:
        """All of it, flat. This takes the other ranks."""

    def has_piece(self) -> bool:
        """Whether this rank's piece can stand for the whole in an elementwise edit."""

    def edits_pieces(self) -> bool:
        """Whether an elementwise edit of each rank's piece changes all that there is of it."""

    def piece(self) -> Tensor: ...

    def piece_for(self, operand: Tensor) -> Tensor:
        """The elements of an ordinary tensor that line up with this rank's piece."""

    def edit(self, edit_digest: int, overwrite: bool) -> contextlib.AbstractContextManager[Tensor]:
        """This rank's piece, to change in place."""

    def rounded(self) -> "ProxySource | None":
        """The same values as modules compute with them, if that is in another dtype."""

    def with_address(self) -> Tensor | None:
        """All of it, flat, in memory that lasts for as long as the running code can use it. See addresses.py."""

    def shortcut(self, func: _torch.Operator, args: Args, kwargs: Kwargs) -> Result:
        """The result of an operator that needs no whole tensor, or ``NotImplemented``."""

    def shortcut_for_list(self, func: _torch.Operator, args: Args, kwargs: Kwargs) -> Result:
        """The same for a ``foreach`` operator, all of whose tensors it takes at once."""


class ProxyTensor(Tensor):
    __torch_function__ = _torch.NO_TORCH_FUNCTION  # type: ignore[assignment]
    _zero: ProxySource

    @classmethod
    def over(
        cls: type[R], source: ProxySource, dtype: torch.dtype, device: torch.device, like: Geometry | None = None
    ) -> R:
        """All of ``source``, or the view of it that has the ``(shape, strides, offset)`` in ``like``."""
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
        """A copy, and so read-only: a write to it would be lost."""
        array = self.clone().numpy(force=force)
        array.flags.writeable = False
        return array

    def __array__(self, dtype: np.dtype | None = None, copy: bool | None = None) -> np.ndarray:
        return self.numpy() if dtype is None and not copy else self.numpy().astype(dtype or self.numpy().dtype)

    def data_ptr(self) -> int:
        if peft.compares_addresses(sys._getframe(1)):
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

    # These two take the device from the dispatch keys, which a proxy's own would confuse.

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

    @classmethod
    @torch.compiler.disable
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: _torch.Operator, types: object, args: Args = (), kwargs: Kwargs | None = None
    ) -> Result:
        kwargs = kwargs or {}
        # Inference mode and other subclasses' dispatch hand over composite operators whole, and some of those only
        # sometimes return a view.
        if (func.is_view or torch.is_inference_mode_enabled()) and func is not aten.detach.default:
            result = func.decompose(*args, **kwargs)
            if result is not NotImplemented:
                return result
        if func.namespace == "c10d":
            return _communicate(func, args, kwargs)
        with _torch.internal_ops():
            result = _without_fetching(func, args, kwargs)
        return _in_one_dtype(func, args, kwargs) if result is NotImplemented else result


_torch.allow_foreach(ProxyTensor)


def assign(tensor: Tensor, value: Tensor) -> None:
    """``tensor.data = value``, for a tensor whose memory is not its own to give up."""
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
    """Give each earlier ``p.data`` values of its own, as in plain PyTorch. Some code swaps weights that way."""
    for reference in source.member.edits.handed_out:
        old = reference()
        if old is not None and old is not value and not old.requires_grad and vars(old).get("_zero", source) == source:
            _torch.swap(old, old.clone())
            vars(old).clear()
    source.member.edits.handed_out = []


@functools.cache
def _kind(func: _torch.Operator) -> str:
    name = func.__name__.partition(".")[0]
    if func.is_view:
        return "view"
    if torch.Tag.inplace_view in func.tags:
        return "reshaping"
    if name.endswith("_like") or name.startswith("new_"):
        return "factory"
    if name.startswith("_foreach_") and (name.endswith("_") or name == "_foreach_norm"):
        return "foreach"
    return (
        "elementwise" if func in OVERWRITES or (_torch.is_in_place(func) and torch.Tag.pointwise in func.tags) else ""
    )


def _without_fetching(func: _torch.Operator, args: Args, kwargs: Kwargs) -> Result:
    kind = _kind(func)
    first = args[0][0] if args and isinstance(args[0], list | tuple) and args[0] else args[0] if args else None
    if kind == "foreach" and isinstance(first, ProxyTensor):
        result = first._zero.shortcut_for_list(func, args, kwargs)
        if result is not NotImplemented:
            return result
    if kind == "foreach" and len(args[0]) > 1 and not any(isinstance(each, Tensor) and each.dim() for each in args):
        rows = ([[each[i]] if isinstance(each, list | tuple) else each for each in args] for i in range(len(args[0])))
        results = [func(*row, **kwargs) for row in rows]
        return None if results[0] is None else [result[0] for result in results]
    if not isinstance(first, ProxyTensor):
        return NotImplemented
    if kind == "view":
        return _view(func, first, args, kwargs)
    if kind == "reshaping":
        if func is aten.set_.source_Tensor:
            assign(first, args[1])
        elif func is not aten.detach_.default:
            raise RuntimeError(f"{func} would reshape {first!r} in place. Use the operator without the underscore.")
        return first
    if kind == "factory":
        like = first if "_like" in func.__name__ else torch.empty(0)
        blank = torch.empty_strided(like.shape, like.stride(), dtype=first.dtype, device=first.device)
        return func(blank, *args[1:], **kwargs)
    result = first._zero.shortcut(func, args, kwargs)
    if result is NotImplemented and kind in ("elementwise", "foreach") and _torch.is_in_place(func):
        return _on_pieces(func, first, args, kwargs)
    return result


def _view(func: _torch.Operator, tensor: ProxyTensor, args: Args, kwargs: Kwargs) -> Result:
    def proxy(like: Tensor) -> ProxyTensor:
        if like.is_conj() or like.is_neg():
            raise RuntimeError(f"{tensor!r} cannot be conjugated lazily. Use torch.conj_physical, or clone() it first.")
        return ProxyTensor.over(tensor._zero, like.dtype, tensor.device, geometry_of(like))

    if func is aten.detach.default:
        return proxy(tensor)
    room = torch.empty(1 << 56, dtype=torch.uint8, device="meta").view(tensor.dtype)
    shadow = room.as_strided(*geometry_of(tensor))
    return _torch.tree_map_only(Tensor, proxy, func(shadow, *args[1:], **kwargs))


def geometry_of(tensor: Tensor) -> Geometry:
    return tensor.shape, tensor.stride(), tensor.storage_offset()


def is_whole(tensor: ProxyTensor) -> bool:
    return geometry_of(tensor) == (tensor._zero.member.shape, tensor._zero.member.strides, 0)


def _on_pieces(func: _torch.Operator, target: ProxyTensor, args: Args, kwargs: Kwargs) -> Result:
    """An elementwise edit, which every rank makes to its own piece without communicating."""
    member = target._zero.member
    if isinstance(args[0], list | tuple) and len(args[0]) > 1:
        return NotImplemented
    operands = _torch.tree_leaves((args[1:], kwargs))
    for each in (target, *operands):
        if isinstance(each, ProxyTensor):
            if not (is_whole(each) and each._zero.member.is_sharded_like(member) and each._zero.has_piece()):
                return NotImplemented
        elif isinstance(each, Tensor) and torch.broadcast_shapes(each.shape, member.shape) != member.shape:
            return NotImplemented

    if not target._zero.edits_pieces():
        return NotImplemented

    def describe(operand: object) -> object:
        if not isinstance(operand, Tensor):
            return operand
        # A scalar on the device, such as the factor that clips gradients, is not worth a wait.
        skip = isinstance(operand, ProxyTensor) or (operand.dim() == 0 and operand.device.type != "cpu")
        return None if skip else checksum(operand)

    def piece_of(operand: Tensor) -> Tensor:
        if isinstance(operand, ProxyTensor):
            return operand._zero.piece()
        return operand if operand.dim() == 0 and type(operand) is Tensor else target._zero.piece_for(operand)

    edit_digest = digest(str(func), [describe(operand) for operand in operands])
    rest, kwargs = _torch.tree_map_only(Tensor, piece_of, (args[1:], kwargs))
    with target._zero.edit(edit_digest, overwrite=func in OVERWRITES) as piece:

        def beside_piece(operand: Tensor) -> Tensor:
            widened = operand.dtype == target.dtype  # the piece of a 16-bit Parameter may be its master's
            return operand.to(piece.device, piece.dtype if widened else operand.dtype)

        rest, kwargs = _torch.tree_map_only(Tensor, beside_piece, (rest, kwargs))
        result = func(piece if args[0] is target else [piece], *rest, **kwargs)
    return None if result is None else target


def view_in(flat: Tensor, like: Geometry, dtype: torch.dtype, start: int = 0) -> Tensor:
    """The view with the ``(shape, strides, offset)`` in ``like`` of the values from ``start`` on."""
    if flat.dtype != dtype:
        flat, start = flat[start:].view(dtype), 0
    return flat.as_strided(like[0], like[1], flat.storage_offset() + start + like[2])


def _communicate(func: _torch.Operator, args: Args, kwargs: Kwargs) -> Result:
    """Run one of the user's collectives on whole copies, and write back those that it changes.

    These operators do not declare what they write. A sender changes nothing, so one rank may send alone.
    """
    copies: dict[int, tuple[ProxyTensor, Tensor]] = {}

    def whole(proxy: ProxyTensor) -> Tensor:
        with _torch.internal_ops():
            values = proxy.clone()
        copies[id(values)] = proxy, values
        return values

    args, kwargs = _torch.tree_map_only(ProxyTensor, whole, (args, kwargs))
    if func.overloadpacket is torch.ops.c10d.send:
        return func(*args, **kwargs)
    if func.overloadpacket is torch.ops.c10d.recv_any_source_:
        raise RuntimeError(
            "Name the source to receive into a sharded tensor, or receive into a clone() and copy_() it."
        )
    before = {key: checksum(values) for key, (_, values) in copies.items()}
    outputs = _torch.finished(func(*args, **kwargs))
    with _torch.internal_ops():
        for key, (proxy, values) in copies.items():
            if checksum(values) != before[key]:
                proxy.copy_(values)
    return _torch.tree_map_only(Tensor, lambda output: copies.get(id(output), (output,))[0], outputs)


def _in_one_dtype(func: _torch.Operator, args: Args, kwargs: Kwargs) -> Result:
    """Run an operator on whole tensors. As under autocast, a recast weight is rounded to meet a 16-bit activation."""
    tensors = [leaf for leaf in _torch.tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
    dtypes = {tensor.dtype for tensor in tensors} | {kwargs.get("dtype")}
    rounded = {id(tensor): other for tensor in tensors if (other := _rounded(tensor, dtypes)) is not None}
    if not rounded or _torch.written_arguments(func, args, kwargs):
        return _on_whole(func, args, kwargs)
    is_cast = func is aten._to_copy.default
    if not (is_cast or func.overloadpacket in _PRODUCTS):
        try:
            return _on_whole(func, args, kwargs)
        except RuntimeError as error:
            if "type" not in str(error):  # torch has no class for a refusal of mixed dtypes
                raise
    args, kwargs = _torch.tree_map_only(ProxyTensor, lambda tensor: rounded.get(id(tensor), tensor), (args, kwargs))
    return _on_whole(func, args, kwargs)


def _rounded(tensor: Tensor, dtypes: Container[object]) -> ProxyTensor | None:
    """Return a recast weight's view as modules compute with it, if that is in one of ``dtypes``."""
    if not (isinstance(tensor, ProxyTensor) and tensor._zero.member.recast):
        return None
    source: Any = tensor._zero.rounded()
    if source is None or source.chunk.dtype not in dtypes or tensor.dtype != source.member.original_dtype:
        return None
    return ProxyTensor.over(source, source.chunk.dtype, tensor.device, geometry_of(tensor))


def _on_whole(func: _torch.Operator, args: Args, kwargs: Kwargs) -> Result:
    sources = dict.fromkeys(each._zero for each in _torch.tree_leaves((args, kwargs)) if isinstance(each, ProxyTensor))
    written = {
        tensor._zero for tensor in _torch.written_arguments(func, args, kwargs) if isinstance(tensor, ProxyTensor)
    }
    flats: dict[ProxySource, Tensor] = {}
    originals: dict[int, ProxyTensor] = {}

    def real(tensor: ProxyTensor) -> Tensor:
        view = view_in(flats[tensor._zero], geometry_of(tensor), tensor.dtype)
        originals[id(view)] = tensor
        return view

    def result(tensor: Tensor) -> Tensor:
        if id(tensor) in originals and written:
            return originals[id(tensor)]
        return tensor.clone() if _torch.storage_id(tensor) in borrowed else tensor

    # One chunk is pinned at a time, so that an operator over many weights, such as a concatenation, fits any cap.
    kept = written or {source for source in sources if _same_chunk(source, next(reversed(sources)))}
    with contextlib.ExitStack() as stack:
        for source in sorted(sources, key=lambda source: source in kept):
            if source in kept:
                flats[source] = stack.enter_context(source.whole(source in written))
            else:
                with source.whole(False) as flat:
                    flats[source] = flat.clone()
                del flat
        borrowed = {_torch.storage_id(flats[source]) for source in kept}
        args, kwargs = _torch.tree_map_only(ProxyTensor, real, (args, kwargs))
        try:
            return _torch.tree_map_only(Tensor, result, func(*args, **kwargs))
        finally:
            flats.clear()


def _same_chunk(first: ProxySource, second: ProxySource) -> bool:
    return getattr(first, "chunk", first) is getattr(second, "chunk", second)
