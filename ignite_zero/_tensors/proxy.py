"""Tensors whose values are spread over the ranks: sharded weights outside their module's call, and every ``.grad``.

Note [No placeholder]: such a tensor has the true shape and no memory. Every operator that touches it is caught below
autograd, so no operator can see an empty placeholder: a view gives another proxy, an elementwise edit runs on each
rank's piece, and anything else fetches the whole first.
"""

import contextlib
import functools
from collections.abc import Container
from typing import Any

import torch
from torch import Tensor

from ignite_zero import _torch
from ignite_zero._comm.request import digest
from ignite_zero._sharding.edits import checksum
from ignite_zero._tensors.geometry import geometry_of, view_in
from ignite_zero._tensors.proxy_base import ProxyBase, ProxySource, assign
from ignite_zero._torch import Args, Kwargs, Result

aten = torch.ops.aten
OVERWRITES = {aten.copy_.default, aten.zero_.default, aten.fill_.Scalar, aten.fill_.Tensor}
_PRODUCTS = {aten.mm, aten.addmm, aten.bmm, aten.baddbmm, aten.mv, aten.addmv}
_PRODUCTS |= {aten.convolution, aten.convolution_backward}


class ProxyTensor(ProxyBase):
    """A tensor with the true shape and no memory. Its attribute ``_zero`` is the source of its values."""

    @classmethod
    @torch.compiler.disable
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: _torch.Operator, types: object, args: Args = (), kwargs: Kwargs | None = None
    ) -> Result:
        kwargs = kwargs or {}
        # In inference mode, or from another subclass's dispatch, composite operators arrive without being decomposed.
        # Some of them, such as ``reshape``, return either a view or a copy, which only their decomposition shows.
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


@functools.cache
def _kind(func: _torch.Operator) -> str:
    """Classify an operator by how a proxy can answer it."""
    name = func.__name__.partition(".")[0]
    if func.is_view:
        return "view"
    if torch.Tag.inplace_view in func.tags:
        return "reshaping"
    if name.endswith("_like") or name.startswith("new_"):
        return "factory"
    if name.startswith("_foreach_") and (name.endswith("_") or name == "_foreach_norm"):
        return "foreach"
    if func in OVERWRITES or (_torch.is_in_place(func) and torch.Tag.pointwise in func.tags):
        return "elementwise"
    return "other"


def _without_fetching(func: _torch.Operator, args: Args, kwargs: Kwargs) -> Result:
    """Return the result of an operator that needs no whole tensor, or else ``NotImplemented``."""
    kind = _kind(func)
    first = args[0] if args else None
    if isinstance(first, list | tuple) and first:
        first = first[0]
    if kind == "foreach":
        if isinstance(first, ProxyTensor):
            result = first._zero.shortcut_for_list(func, args, kwargs)
            if result is not NotImplemented:
                return result
        # Some overloads take their scalars in one tensor, which cannot be split like a list.
        if len(args[0]) > 1 and not any(isinstance(argument, Tensor) and argument.dim() for argument in args):
            return _one_at_a_time(func, args, kwargs)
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


def _one_at_a_time(func: _torch.Operator, args: Args, kwargs: Kwargs) -> Result:
    """Run a ``foreach`` operator once for each position in its lists."""
    results = []
    for index in range(len(args[0])):
        row = [[argument[index]] if isinstance(argument, list | tuple) else argument for argument in args]
        results.append(func(*row, **kwargs))
    return None if results[0] is None else [result[0] for result in results]


def _view(func: _torch.Operator, tensor: ProxyTensor, args: Args, kwargs: Kwargs) -> Result:
    """Return the proxies for a view operator's results. Running it on a meta tensor gives their geometry."""

    def proxy(like: Tensor) -> ProxyTensor:
        if like.is_conj() or like.is_neg():
            raise RuntimeError(f"{tensor!r} cannot be conjugated lazily. Use torch.conj_physical, or clone() it first.")
        return ProxyTensor.over(tensor._zero, like.dtype, tensor.device, geometry_of(like))

    if func is aten.detach.default:
        return proxy(tensor)
    endless = torch.empty(1 << 56, dtype=torch.uint8, device="meta").view(tensor.dtype)
    shadow = endless.as_strided(*geometry_of(tensor))
    return _torch.tree_map_only(Tensor, proxy, func(shadow, *args[1:], **kwargs))


def is_whole(tensor: ProxyTensor) -> bool:
    """Return whether a proxy stands for all of its source in the source's own shape and dtype, and not for a view."""
    source = tensor._zero
    return tensor.dtype in source.dtypes() and geometry_of(tensor) == (source.member.shape, source.member.strides, 0)


def _on_pieces(func: _torch.Operator, target: ProxyTensor, args: Args, kwargs: Kwargs) -> Result:
    """Make an elementwise edit to this rank's piece without communicating, or return ``NotImplemented``."""
    member = target._zero.member
    if isinstance(args[0], list | tuple) and len(args[0]) > 1:
        return NotImplemented
    operands = _torch.tree_leaves((args[1:], kwargs))
    for operand in (target, *operands):
        if isinstance(operand, ProxyTensor):
            lines_up = is_whole(operand) and operand._zero.member.is_sharded_like(member)
            if not (lines_up and operand._zero.has_piece()):
                return NotImplemented
        elif isinstance(operand, Tensor) and torch.broadcast_shapes(operand.shape, member.shape) != member.shape:
            return NotImplemented

    if not target._zero.edits_pieces():
        return NotImplemented

    def describe(operand: object) -> object:
        if not isinstance(operand, Tensor):
            return operand
        # A scalar on the device, such as a clipping factor, stays out of the digest: reading it would stall the host.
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


def _communicate(func: _torch.Operator, args: Args, kwargs: Kwargs) -> Result:
    """Run one of the user's collectives on whole copies, and write back those that it changes.

    The schemas of ``c10d`` operators do not say which arguments are written, so checksums find that out. ``send``
    writes nothing back, so one rank may send alone.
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

    def original(output: Tensor) -> Tensor:
        return copies[id(output)][0] if id(output) in copies else output

    return _torch.tree_map_only(Tensor, original, outputs)


def _in_one_dtype(func: _torch.Operator, args: Args, kwargs: Kwargs) -> Result:
    """Run an operator on whole tensors. As under autocast, a recast weight is rounded to meet a 16-bit activation."""
    tensors = [leaf for leaf in _torch.tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
    dtypes = {tensor.dtype for tensor in tensors} | {kwargs.get("dtype")}
    rounded: dict[int, ProxyTensor] = {}  # by the id of the recast weight
    for tensor in tensors:
        proxy = _rounded(tensor, dtypes)
        if proxy is not None:
            rounded[id(tensor)] = proxy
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
    """Return a proxy for a recast weight in its compute dtype, if that dtype is among ``dtypes``. Else ``None``."""
    if not (isinstance(tensor, ProxyTensor) and tensor._zero.member.recast):
        return None
    source: Any = tensor._zero.rounded()
    if source is None or source.chunk.dtype not in dtypes or tensor.dtype != source.member.original_dtype:
        return None
    return ProxyTensor.over(source, source.chunk.dtype, tensor.device, geometry_of(tensor))


def _on_whole(func: _torch.Operator, args: Args, kwargs: Kwargs) -> Result:
    """Fetch the whole tensors, run an operator on them, and write back those that it changes."""
    sources = dict.fromkeys(leaf._zero for leaf in _torch.tree_leaves((args, kwargs)) if isinstance(leaf, ProxyTensor))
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
    # The sources that are written, or else those in the last chunk, are used in place. The others are copied first.
    in_place = written or {source for source in sources if _same_chunk(source, next(reversed(sources)))}
    with contextlib.ExitStack() as stack:
        for source in sorted(sources, key=lambda source: source in in_place):
            if source in in_place:
                flats[source] = stack.enter_context(source.whole(source in written))
            else:
                with source.whole(False) as flat:
                    flats[source] = flat.clone()
                del flat
        borrowed = {_torch.storage_id(flats[source]) for source in in_place}
        args, kwargs = _torch.tree_map_only(ProxyTensor, real, (args, kwargs))
        try:
            return _torch.tree_map_only(Tensor, result, func(*args, **kwargs))
        finally:
            flats.clear()


def _same_chunk(first: ProxySource, second: ProxySource) -> bool:
    return getattr(first, "chunk", first) is getattr(second, "chunk", second)
