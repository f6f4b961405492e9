"""Aliases: what a module finds in a parameter's place during its call, and what becomes of one that it keeps.

Note [State belongs to the call]: each call gets its own alias of each weight, from an autograd function whose backward
hands the gradient to the reducer. With the Parameter itself in the graph, autograd would hold its whole gradient until
backward had passed every call that used it. Otherwise the function acts as a leaf's ``AccumulateGrad`` does: it runs as
soon as its gradient is there, and it copies a gradient that something else refers to.

A recast parameter also has one *lasting* alias, which stands in for it throughout the model's call: see lowering.py.
"""

import copy
import functools
import weakref
from typing import Any, SupportsIndex

import torch
from torch import Tensor, nn
from torch.autograd.function import FunctionCtx
from torch.utils.hooks import RemovableHandle

from ignite_zero import _torch
from ignite_zero._model import casting
from ignite_zero._sharding.edits import merged
from ignite_zero._sharding.member import LastingAlias
from ignite_zero._tensors.handles import ParamHandle, resident_parameters
from ignite_zero._tensors.parameters import ManagedParameter, ShardedParameter, WholeParameter, class_for
from ignite_zero._tensors.proxy import ProxyTensor
from ignite_zero._tensors.proxy_base import assign
from ignite_zero._torch import Args, Kwargs

# The count from ``_torch.holders`` for a gradient that only autograd refers to, by whether the gradient is a view.
_unshared: dict[bool, int] = {}


class _Alias(torch.autograd.Function):
    """Links an alias to its parameter in the graph. Its backward hands the gradient to the reducer."""

    @staticmethod
    def forward(ctx: Any, parameter: Tensor, handle: ParamHandle, views: list[Tensor]) -> Tensor:
        ctx.handle = handle
        ctx.materialize_grads = False
        return views.pop()

    @staticmethod
    @_torch.never_compiled
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, None, None]:
        handle = ctx.handle
        schedule = handle.sharded.schedule
        if not schedule.context.alive:
            schedule.context.check_alive()
        if gradient is None:
            if vars(ctx).get("arrivals_at_repeat") == schedule.reducer.arrivals:
                raise RuntimeError(
                    f"A custom backward ran the module of {handle.member.name!r} again, and gave it no gradient. At "
                    "stage 3 a weight from ctx.saved_tensors is not the one that the module uses then. Keep the "
                    "weights as an attribute of ctx, or take them from module.parameters()."
                )
            return None, None, None
        parameter = handle.member.parameter()
        if parameter is None or not _torch.runs_every_node():
            parameter = _accumulating_leaf(ctx)
        if parameter is None or not _torch.has_one_gradient_hook(parameter):  # the one hook is ``take_gradient``
            return gradient, None, None
        if parameter.requires_grad:
            is_view, holders = _torch.holders(gradient)
            own = gradient if holders <= _unshared.get(is_view, 0) else gradient.clone()
            schedule.on_gradient(handle.chunk, handle.index, own)
        return None, None, None


def _accumulating_leaf(node: Any) -> Tensor | None:
    """Return the parameter that an alias's node leads to, if the running backward adds to its ``.grad``."""
    leaf = node.next_functions[0][0]
    if not hasattr(leaf, "variable"):  # a lasting alias lies between
        leaf = leaf.next_functions[0][0]
    return leaf.variable if _torch.will_accumulate(leaf) else None


class _Probe(torch.autograd.Function):
    """Counts the holders of a gradient that only autograd has, in a backward like that of ``_Alias``."""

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
    """Measure ``_unshared``, which varies with Python's and torch's versions. Until then, all gradients are copied."""
    with _torch.internal_ops(), torch.enable_grad():
        leaf = torch.ones(2, 2, device="cpu", requires_grad=True)
        probe = _torch.bare_apply(_Probe)
        (2 * probe(leaf) + 2 * probe(leaf).t()).square().sum().backward()


def _as_alias(tensor: Tensor, parameter: Tensor, handle: ParamHandle, kind: type[ManagedParameter]) -> Tensor:
    """Link ``tensor`` to ``parameter`` in the graph, and give it the parameter's attributes. Gradients must be on."""
    if parameter.requires_grad:
        tensor = _apply_alias(parameter, handle, [tensor])  # in a list, or autograd would return a view of it
        _torch.set_node_number(tensor.grad_fn, _torch.RUNS_AT_ONCE)
    tensor.__dict__ = parameter.__dict__
    tensor.__class__ = class_for(kind, type(parameter))
    return tensor


_apply_alias = _torch.bare_apply(_Alias)


def make_alias(parameter: Tensor, handle: ParamHandle) -> Tensor:
    """Return an alias for one call. The chunk must be in use, and gradients must be on."""
    member = handle.member
    alias = _as_alias(handle.chunk.view_of(member), parameter, handle, RecastAlias if member.recast else ParamAlias)
    member.alias = weakref.ref(alias)
    member.alias_edits.follow_new_alias()
    return alias


def make_lasting_alias(parameter: Tensor, handle: ParamHandle) -> LastingAlias:
    """Make a recast parameter's lasting alias: a view of a resident full buffer, or else a proxy for the buffer."""
    chunk = handle.chunk
    member = handle.member
    with _torch.internal_ops(), torch.enable_grad():
        if chunk.resident:
            if member.resident_view is None:
                member.resident_view = chunk.view_of(member)
                member.alias_edits.follow(member.resident_view)
                resident_parameters[_torch.storage_id(member.resident_view)] = member.resident_view
            alias = _as_alias(member.resident_view.detach(), parameter, handle, RecastAlias)
        else:
            proxy = ProxyTensor.over(handle.for_compute, chunk.dtype, handle.sharded.device)
            alias = _as_alias(proxy, parameter, handle, ProxyAlias)
    lasting = LastingAlias(alias, _torch.version(parameter))
    member.lasting = weakref.ref(lasting)
    return lasting


def parameter_of(alias: Tensor) -> Tensor:
    """Return the parameter that an alias stands for, or the alias itself if that parameter is gone."""
    parameter = vars(alias)["_zero"].member.parameter()
    return alias if parameter is None else parameter


def hidden_by(alias: Tensor) -> Tensor:
    """Return the tensor whose place a block's alias has taken: the lasting alias, or else the parameter."""
    lasting = vars(alias)["_zero"].member.lasting()
    return parameter_of(alias) if lasting is None or lasting.tensor is None else lasting.tensor


class _AnyAlias(ManagedParameter):
    """What a module finds in a parameter's place during a call. Hooks and freezing go to the parameter."""

    @property
    def grad_fn(self) -> None:  # type: ignore[override]
        return None  # ``Module.__setattr__`` refuses a Parameter that has a ``grad_fn``

    def __hash__(self) -> int:
        return id(parameter_of(self))

    def requires_grad_(self, mode: bool = True) -> Tensor:
        parameter = parameter_of(self)
        if parameter is not self:
            parameter.requires_grad_(mode)
        self.follow_requires_grad(mode)
        return self

    def follow_requires_grad(self, mode: bool) -> None:
        """Become a new alias in place, because the parameter is frozen or thawed during the call."""
        if mode == self.requires_grad:
            return
        parameter = parameter_of(self)
        Tensor.requires_grad_(parameter, mode)
        kind = next(kind for kind in (ProxyAlias, RecastAlias, ParamAlias) if isinstance(self, kind))
        with _torch.internal_ops(), torch.enable_grad():
            _torch.swap(self, _as_alias(Tensor.detach(self), parameter, vars(self)["_zero"], kind))

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "requires_grad":
            self.requires_grad_(value)
        else:
            super().__setattr__(name, value)

    def register_hook(self, hook: _torch.Hook) -> RemovableHandle:
        return parameter_of(self).register_hook(hook)

    def register_post_accumulate_grad_hook(self, hook: _torch.Hook) -> RemovableHandle:
        return parameter_of(self).register_post_accumulate_grad_hook(hook)


class ParamAlias(_AnyAlias, WholeParameter):
    """An alias in a full buffer."""


def _on_the_master(name: str) -> _torch.Hook:
    """Return the in-place method ``name`` for an alias. It edits the parameter, and so the fp32 master, instead."""

    @torch.compiler.disable
    def edit(alias: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        handle = vars(alias)["_zero"]
        parameter = handle.member.parameter()
        if parameter is None:
            return getattr(Tensor, name)(alias, *args, **kwargs)
        _keep_alias_edit(handle)
        getattr(parameter, name)(*args, **kwargs)
        handle.chunk.notice_edits()
        torch.autograd.graph.increment_version(alias)
        if not isinstance(alias, ProxyTensor):
            handle.member.alias_edits.skip_version()  # the master has this edit already
        return alias

    return edit


def _keep_alias_edit(handle: ParamHandle) -> None:
    """Carry into the master what has been written to the alias of the block that is running."""
    chunk = handle.chunk
    member = handle.member
    alias = member.alias()
    if isinstance(alias, ParamAlias) and member.alias_edits.edited(alias):
        with _torch.internal_ops():
            chunk.keep_edit(member, chunk.view_of(member).copy_(alias))


class _EditsTheMaster(_AnyAlias):
    """An alias of a recast parameter. Its ``.data`` and its arithmetic in place are the master's.

    Small steps in a forward then add up, as those of a router's bias or of a momentum encoder must.
    """

    add_ = _on_the_master("add_")
    sub_ = _on_the_master("sub_")
    mul_ = _on_the_master("mul_")
    div_ = _on_the_master("div_")
    lerp_ = _on_the_master("lerp_")
    addcmul_ = _on_the_master("addcmul_")
    addcdiv_ = _on_the_master("addcdiv_")
    _copy_into_master = _on_the_master("copy_")
    __iadd__ = add_
    __isub__ = sub_
    __imul__ = mul_
    __itruediv__ = div_

    def copy_(self, other: Tensor, non_blocking: bool = False) -> Tensor:
        """Copy as usual. Where a 16-bit source equals the alias, the master keeps its finer values."""
        if isinstance(other, Tensor) and other.element_size() > self.element_size():
            return self._copy_into_master(other, non_blocking)
        return Tensor.copy_(self, other, non_blocking)

    @property  # type: ignore[override]
    def data(self) -> Tensor:
        handle = vars(self)["_zero"]
        parameter = handle.member.parameter()
        if parameter is None:
            return self.detach()
        _keep_alias_edit(handle)
        casting.watch_operators(self.dtype)  # what is computed from the master will meet 16-bit tensors
        return parameter.data

    @data.setter
    def data(self, value: Tensor) -> None:
        parameter = parameter_of(self)
        if value.dtype == self.dtype and value.shape == self.shape and parameter is not self:
            value = merged(self.data.clone(), value).to(parameter.dtype)
        if parameter is self:
            assign(self, value)
        else:
            parameter.data = value


class RecastAlias(_EditsTheMaster, ParamAlias):
    """An alias in a full buffer whose dtype is not the parameter's."""


class ProxyAlias(_EditsTheMaster, ShardedParameter):
    """The lasting alias of a sharded parameter, for the code of the model that uses it outside its block."""

    @property
    def _zero(self) -> ParamHandle:  # type: ignore[override]
        return vars(self)["_zero"].for_compute


class KeptAlias(ManagedParameter, ProxyTensor):  # type: ignore[misc]
    """An alias that user code has kept beyond its call. Torch functions get ``hidden_by(alias)`` in its place."""

    @classmethod
    def __torch_function__(cls, func: _torch.Hook, types: object, args: Args = (), kwargs: Kwargs | None = None) -> Any:  # type: ignore[override]
        args, kwargs = _torch.tree_map_only(KeptAlias, hidden_by, (args, kwargs or {}))
        return _torch.NO_TORCH_FUNCTION(func, (), args, kwargs)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        parameter = parameter_of(self)
        return self.detach().clone() if parameter is self else copy.deepcopy(parameter, memo)

    def __reduce_ex__(self, protocol: SupportsIndex) -> str | tuple[object, ...]:
        return nn.Parameter(self.detach().clone(), self.requires_grad).__reduce_ex__(protocol)

    __repr__ = ProxyTensor.__repr__  # type: ignore[assignment]
    data = ProxyTensor.data
