"""Aliases: what a module finds in a sharded parameter's place during its call, and what becomes of those it keeps.

Note [State belongs to the call]: each call gets its own alias of each weight, from an autograd function whose backward
hands the gradient to the reducer. A leaf would wait for every forward in the graph before it let go of any. In all else
that function acts as a leaf does: it runs as soon as its gradient is there, and copies one that somebody else holds.
"""

import copy
import functools
import weakref
from collections.abc import Callable, Collection
from typing import Any, SupportsIndex

import torch
from torch import Tensor, nn
from torch.autograd.function import FunctionCtx
from torch.utils.hooks import RemovableHandle

from ignite_zero import _torch
from ignite_zero._model.handles import ParamHandle
from ignite_zero._model.parameters import ManagedParameter, WholeParameter, class_for
from ignite_zero._model.proxy import Geometry, ProxyTensor
from ignite_zero._model.saved import locate
from ignite_zero._model.search import keep_for_numpy, tensors_over
from ignite_zero._sharding.chunk import ShardedChunk
from ignite_zero._sharding.model import ShardedModel
from ignite_zero._torch import Args, Kwargs

_unshared: dict[bool, int] = {}  # the ``_torch.holders`` of a gradient that only autograd has, for a view and otherwise


class _Alias(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, parameter: Tensor, handle: ParamHandle, views: list[Tensor]) -> Tensor:
        ctx.handle = handle
        ctx.set_materialize_grads(False)
        return views.pop()

    @staticmethod
    @_torch.never_compiled
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, None, None]:
        handle, leaf = ctx.handle, ctx.next_functions[0][0]
        handle.chunk.context.check_alive()
        if gradient is None:
            if vars(ctx).get("arrivals_at_repeat") == handle.sharded.schedule.reducer.arrivals:
                raise RuntimeError(
                    f"A custom backward ran the module of {handle.member.name!r} again, and gave it no gradient. At "
                    "stage 3 a weight from ctx.saved_tensors is not the one that the module uses then. Keep the "
                    "weights as an attribute of ctx, or take them from module.parameters()."
                )
            return None, None, None
        before, after = _torch.gradient_hooks(parameter := leaf.variable)
        if before or len(after) != 1 or not _torch.accumulates(leaf):  # autograd.grad, or the user's own hooks
            return gradient, None, None
        if parameter.requires_grad:
            is_view, holders = _torch.holders(gradient)
            own = gradient if holders <= _unshared.get(is_view, 0) else gradient.clone()
            handle.sharded.schedule.on_gradient(handle.chunk, handle.index, own)
        return None, None, None


class _Probe(torch.autograd.Function):
    @staticmethod
    def forward(ctx: FunctionCtx, tensor: Tensor) -> Tensor:
        return tensor.clone()

    @staticmethod
    @_torch.never_compiled
    def backward(ctx: FunctionCtx, gradient: Tensor) -> None:
        is_view, holders = _torch.holders(gradient)
        _unshared[is_view] = holders


@functools.cache
def count_holders() -> None:
    """Find what ``_unshared`` is in this Python and torch. Until then, every gradient is copied."""
    with _torch.internal_ops(), torch.enable_grad():
        leaf = torch.ones(2, 2, device="cpu", requires_grad=True)
        (2 * _Probe.apply(leaf) + 2 * _Probe.apply(leaf).t()).square().sum().backward()


def make_alias(parameter: Tensor, handle: ParamHandle, view: Tensor) -> Tensor:
    """Turn a view of the full buffer into an alias, which shares the parameter's attributes. Gradients must be on."""
    if parameter.requires_grad:
        view = _apply_alias(parameter, handle, [view])  # in a list, or autograd would return a view of it
        _torch.run_at_once(view.grad_fn)
    view.__dict__, view.__class__ = parameter.__dict__, class_for(ParamAlias, type(parameter))
    handle.member.alias = weakref.ref(view)
    return view


_apply_alias = _torch.bare_apply(_Alias)


def parameter_of(alias: Tensor) -> Tensor:
    parameter = vars(alias)["_zero"].member.parameter()
    return alias if parameter is None else parameter


class ParamAlias(WholeParameter):
    """What a module finds in a parameter's place for the length of a call. Lasting changes go to the parameter."""

    @property
    def grad_fn(self) -> None:  # type: ignore[override]
        return None  # as the parameter's is; a module refuses to be assigned any other

    def __hash__(self) -> int:
        return id(parameter_of(self))

    def requires_grad_(self, mode: bool = True) -> Tensor:
        Tensor.requires_grad_(parameter := parameter_of(self), mode)
        if mode != self.requires_grad:
            with _torch.internal_ops(), torch.enable_grad():
                _torch.swap(self, make_alias(parameter, self._zero, self.detach()))
            self._zero.member.alias = weakref.ref(self)
        return self

    def __setattr__(self, name: str, value: Any) -> None:
        self.requires_grad_(value) if name == "requires_grad" else super().__setattr__(name, value)

    def register_hook(self, hook: _torch.Hook) -> RemovableHandle:
        return parameter_of(self).register_hook(hook)

    def register_post_accumulate_grad_hook(self, hook: _torch.Hook) -> RemovableHandle:
        return parameter_of(self).register_post_accumulate_grad_hook(hook)


class _KeptAlias(ManagedParameter, ProxyTensor):  # type: ignore[misc]
    """An alias that has outlived its call. Every function is given the parameter in its place."""

    @classmethod
    def __torch_function__(cls, func: _torch.Hook, types: object, args: Args = (), kwargs: Kwargs | None = None) -> Any:  # type: ignore[override]
        args, kwargs = _torch.tree_map_only(_KeptAlias, parameter_of, (args, kwargs or {}))
        return _torch.NO_TORCH_FUNCTION(func, (), args, kwargs)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        parameter = parameter_of(self)
        return self.detach().clone() if parameter is self else copy.deepcopy(parameter, memo)

    def __reduce_ex__(self, protocol: SupportsIndex) -> str | tuple[object, ...]:
        return nn.Parameter(self.detach().clone(), self.requires_grad).__reduce_ex__(protocol)

    __repr__, data = ProxyTensor.__repr__, ProxyTensor.data  # type: ignore[assignment]


class _ToProxy(torch.autograd.Function):
    @staticmethod
    def forward(ctx: FunctionCtx, tensor: Tensor, handle: ParamHandle, geometry: Geometry) -> Tensor:
        return ProxyTensor.over(handle, tensor.dtype, tensor.device, geometry)

    @staticmethod
    def backward(ctx: FunctionCtx, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return gradient, None, None


def make_proxy(tensor: Tensor, found: tuple[ParamHandle, Geometry] | None = None) -> None:
    """Gathered weights that outlive the call become a proxy in place, with the same node in the graph."""
    if not isinstance(tensor, ProxyTensor) and (found := found or locate(tensor)):
        cls = type(tensor)
        with torch.inference_mode(False), torch.enable_grad():
            _torch.swap(tensor, _ToProxy.apply(tensor, *found))
        tensor.__dict__ = vars(tensor) | {"_zero": found[0]}
        if issubclass(cls, ParamAlias):
            tensor.__class__ = class_for(_KeptAlias, cls)


def find_kept(chunks: Collection[ShardedChunk]) -> list[Tensor]:
    """The views of those full buffers, wherever user code has put them."""
    flats = {_torch.storage_id(chunk.flat): chunk.flat for chunk in chunks if chunk.flat is not None}
    found = [each for each in tensors_over(flats) if each is not flats[_torch.storage_id(each)] and locate(each)]
    # The library's own tensors are of the whole buffer, or of the allocation's bytes.
    return [each for each in found if not any(each is chunk.lease.allocation.raw for chunk in chunks if chunk.lease)]


def replace_kept(sharded: ShardedModel) -> None:
    """Before weights change: the views that no search of a call has found would be left with the old values."""
    chunks = [chunk for chunk in sharded.schedule.gatherer.held() if chunk.is_kept]
    for tensor in find_kept(chunks) if chunks else ():
        if _torch.version(tensor) and (found := locate(tensor)):
            with _torch.internal_ops():
                found[0].chunk.keep_edit(found[0].member, found[0].chunk.view_of(found[0].member))
        make_proxy(keep_for_numpy(tensor))


def replace_later(tensor: Tensor) -> Callable[[], None]:
    """For a view from inside ``gathered()``: what makes it a proxy. Until then one rank can read it alone."""
    reference, found, version = weakref.ref(tensor), locate(tensor), _torch.version(tensor)
    assert found is not None
    chunk, index, geometry = weakref.ref(found[0].chunk), found[0].index, found[1]  # see Note [Who owns what]

    def replace() -> None:
        kept, owner = reference(), chunk()
        if kept is None or owner is None:
            return
        if _torch.version(kept) != version:
            raise RuntimeError(
                f"A view of {owner.members[index].name!r} from inside gathered() was changed after leaving it, so the "
                "model has not changed. Make the edit inside `with gathered(model, write=True)`, or on the parameter."
            )
        make_proxy(keep_for_numpy(kept), (ParamHandle(ShardedModel.of(owner), owner, index), geometry))

    return replace
