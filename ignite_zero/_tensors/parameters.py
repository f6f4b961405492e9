"""What a user's Parameter objects become. They keep their identity, attributes and hooks; their class changes."""

import copy
import functools
import weakref
from typing import Any, SupportsIndex, TypeVar

import torch
from torch import Tensor, nn

from ignite_zero import _torch
from ignite_zero._config import ZeroConfig
from ignite_zero._sharding.edits import checksum
from ignite_zero._sharding.lazy import FileTensor
from ignite_zero._sharding.model import ShardedModel
from ignite_zero._sharding.schedule import this_thread
from ignite_zero._tensors.grad_handle import NO_GRAPH, gradient_proxy
from ignite_zero._tensors.handles import ParamHandle, handle_of, resident_parameters
from ignite_zero._tensors.proxy import ProxyTensor
from ignite_zero._tensors.proxy_base import ProxyBase, assign

P = TypeVar("P", bound="ManagedParameter")
_OURS = ("_zero", "_zero_grad")  # the library's attributes of a parameter: its handle, and its ``.grad``
_models_with_ties: weakref.WeakSet[ShardedModel] = weakref.WeakSet()


class _Equal(Tensor):
    """The result of ``alias == parameter``. ``bool`` accepts it, so a dict or a list finds a parameter by its alias."""

    __torch_function__ = _torch.NO_TORCH_FUNCTION  # type: ignore[assignment]

    def __bool__(self) -> bool:
        return True


class _WithoutGraph(torch.autograd.Function):
    """Marks a gradient that would have a graph in plain PyTorch, so that differentiating it raises."""

    @staticmethod
    def forward(ctx: object, anchor: Tensor, gradient: ProxyTensor) -> Tensor:
        return ProxyTensor.over(gradient._zero, gradient.dtype, gradient.device)

    @staticmethod
    def backward(ctx: object, *_: Tensor) -> None:
        raise RuntimeError(NO_GRAPH)


class ManagedParameter(nn.Parameter):
    """A parameter that the library has taken over.

    Its ``.grad`` stands for the sharded gradient. Autograd's own field is emptied as soon as it is filled.
    """

    _zero: Any
    original_class: type[nn.Parameter] = nn.Parameter

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        return cls.original_class(*args, **kwargs)  # as in ``type(p)(data)``, which means an ordinary parameter

    @property  # type: ignore[override]
    def grad(self) -> Tensor | None:
        attributes = self.__dict__
        handle = attributes.get("_zero")
        if not isinstance(handle, ParamHandle):
            return None
        if self.is_leaf and _torch.raw_grad.__get__(self) is not None:
            take_gradient(self)
        member = handle.member
        gradients = handle.chunk.gradients
        is_reduced = (gradients.reduced >> handle.index) & 1
        if not (is_reduced or gradients.exists(handle.index)):
            if self.requires_grad:
                handle.sharded.schedule.catch_up()
            if not gradients.exists(handle.index):
                return None
        gradient = attributes.get("_zero_grad")
        if gradient is None or gradient._zero.cleared != member.cleared:
            gradient = gradient_proxy(handle)
            attributes["_zero_grad"] = gradient
        if member.had_graph == member.cleared and not gradient.requires_grad:
            with torch.enable_grad():
                gradient = _WithoutGraph.apply(torch.empty(0, requires_grad=True), gradient)
            attributes["_zero_grad"] = gradient
        return gradient

    @grad.setter
    def grad(self, value: Tensor | None) -> None:
        handle = handle_of(self)
        if handle is None or (value is not None and value is self.grad):
            return
        reducer = handle.sharded.schedule.reducer
        with _torch.internal_ops():
            if value is None:
                reducer.clear(handle.chunk, 1 << handle.index)
                return
            if value.shape != self.shape:
                expected = tuple(self.shape)
                found = tuple(value.shape)
                raise RuntimeError(f"The gradient of {handle.member.name!r} has shape {expected}, not {found}.")
            value = value.clone() if isinstance(value, ProxyTensor) else value
            reducer.clear(handle.chunk, 1 << handle.index)
            reducer.before_change()
            with handle.chunk.gradients.edit(handle.index, checksum(value), read=False) as piece:
                piece.copy_(handle.member.piece_of(value))

    @grad.deleter
    def grad(self) -> None:
        self.grad = None

    _grad = grad  # type: ignore[assignment]

    def __eq__(self, other: object) -> Tensor:  # type: ignore[override]
        if other is not self and isinstance(other, ManagedParameter) and vars(self) is vars(other):  # an alias
            return torch.ones((), dtype=torch.bool, device=self.device).expand(self.shape).as_subclass(_Equal)
        return super().__eq__(other)  # type: ignore[return-value]

    __hash__ = Tensor.__hash__

    def __deepcopy__(self, memo: dict[int, Any]) -> nn.Parameter:
        handle = handle_of(self)
        if handle is None or handle.chunk.has_whole_masters:
            twin = self.original_class(self.detach().clone(), self.requires_grad)
            if handle is None:  # inside Init
                self._zero.shard_copy(twin)
        else:
            twin = self.original_class(torch.empty(0), self.requires_grad)
            bind(twin, copy.deepcopy(handle, memo))
        # A subclass with a ``__deepcopy__`` of its own has that method in order to copy its attributes too.
        if self.original_class.__deepcopy__ is not nn.Parameter.__deepcopy__:
            memo[id(self)] = twin
            vars(twin).update(copy.deepcopy(_users_attributes(self), memo))
        return twin

    def __reduce_ex__(self, protocol: SupportsIndex) -> str | tuple[object, ...]:
        handle = handle_of(self)
        if handle is None or isinstance(self, WholeParameter):
            values = self.detach().clone()
        else:
            values = handle.master().to(handle.member.original_dtype)
        if handle and pickles_on_cpu(handle.sharded.config) and not values.is_meta:
            values = values.cpu()
        plain = self.original_class(values, self.requires_grad)
        vars(plain).update(_users_attributes(self))
        return plain.__reduce_ex__(protocol)


def _users_attributes(parameter: Tensor) -> dict[str, Any]:
    return {name: value for name, value in vars(parameter).items() if name not in _OURS}


class ShardedParameter(ManagedParameter, ProxyTensor):  # type: ignore[misc]
    """A parameter without memory: see Note [No placeholder]."""

    __repr__ = ProxyTensor.__repr__  # type: ignore[assignment]
    data = property(vars(ProxyBase)["data"].fget, lambda self, value: _set_data(self, value))  # type: ignore[assignment]

    def detach(self) -> Tensor:
        detached = super().detach()
        if handle_of(self) is None:  # inside Init, where ``nn.Parameter(weight)`` insists on getting the same class
            detached.__class__ = type(self)
            return detached
        return self._zero.member.edits.hand_out(detached)

    def requires_grad_(self, mode: bool = True) -> Tensor:
        member = self._zero.member
        lasting = member.lasting() if this_thread.open_calls else None
        for alias in (member.alias(), lasting and lasting.tensor):
            if alias is not None and hasattr(alias, "follow_requires_grad"):  # a call that has this alias is open
                alias.follow_requires_grad(mode)
        return super().requires_grad_(mode)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "requires_grad":
            self.requires_grad_(value)
        else:
            super().__setattr__(name, value)


class WholeParameter(ManagedParameter):
    """A parameter with memory. Operators run on it at full speed, and edits are found by its version."""

    @property  # type: ignore[override]
    def data(self) -> Tensor:
        self._expose()
        return self._zero.member.edits.data_of(self)

    @data.setter
    def data(self, value: Tensor) -> None:
        _set_data(self, value)

    def detach(self) -> Tensor:
        if torch.compiler.is_compiling() or self._zero.member.parameter() is not self:
            return super().detach()
        self._expose()
        return self._zero.member.edits.hand_out(super().detach())

    def _expose(self) -> None:
        """Take the weight's checksum before the user gets a view of it. A write through NumPy changes no version."""
        member = self._zero.member
        if member.whole and member.parameter() is self:
            with _torch.internal_ops():
                member.edits.expose(self)

    def copy_(self, other: Tensor, non_blocking: bool = False) -> Tensor:
        """Copy as usual. If this weight has 16 bits and the source has more, its master gets the unrounded values."""
        chunk = self._zero.chunk
        member = self._zero.member
        source = other.whole() if isinstance(other, FileTensor) else other
        super().copy_(source, non_blocking)
        is_wider = isinstance(source, Tensor) and source.element_size() > self.element_size()
        if is_wider and chunk.lowered and chunk.pins == chunk.held_by_all and not member.recast:
            if chunk.held_by_all and chunk.context.group.rank == 0:
                member.edits.source = other if other.is_cpu else other.detach().cpu()
            with _torch.internal_ops(), chunk.edit(member, checksum(self), read=False) as piece:
                piece.copy_(member.piece_of(source))
            member.edits.edited(self)
            member.edits.note_edit()
        return self

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Parameter containing:\n{self.detach().requires_grad_(self.requires_grad)!r}"


def pickles_on_cpu(config: ZeroConfig) -> bool:
    """Return whether a pickle has the weights on the CPU, because the device may have no room for whole masters."""
    return config.stage == 3 or config.precision is not None


def _set_data(parameter: ManagedParameter, value: Tensor) -> None:
    """Carry out ``parameter.data = value``.

    A parameter that has no optimizer may get another shape. It is then an ordinary one until it is sharded again.
    """
    handle = handle_of(parameter)
    is_resized = value.shape != parameter.shape
    if handle and is_resized and handle.member.parameter() is parameter and not handle.member.optimizer():
        handle.member.parameter = lambda: None
        handle.member.drop_lasting_alias()
        unbind(parameter, value.clone() if isinstance(value, ProxyTensor) else value)
        return
    if handle:
        _note_tie(handle, value)
    assign(parameter, value)


def _note_tie(handle: ParamHandle, value: Tensor) -> None:
    """Record it if ``value``, which is being assigned to a weight's ``.data``, is another weight.

    In plain PyTorch the two would share memory. Sharded weights cannot, so the next forward raises, unless either
    weight is assigned again before, as in ``a.data, b.data = b.data, a.data``.
    """
    member = handle.member
    for sharded in _models_with_ties:
        sharded.user_tensors.forget_ties(member)
    other = handle_of(resident_parameters.get(_torch.storage_id(value), value))
    if other is not None and other.member is not member:
        handle.sharded.user_tensors.add_tie(member, other.member)
        _models_with_ties.add(handle.sharded)


@functools.cache
def class_for(kind: type[P], original: type) -> type[P]:
    """Return ``kind``, with the methods of the user's own Parameter class behind it."""
    original = getattr(original, "original_class", original)
    if original in (nn.Parameter, Tensor):
        return kind
    return type(original.__name__, (kind, original), {"original_class": original})


def take_gradient(parameter: Tensor) -> None:
    """Move the gradient from autograd's own field to the reducer."""
    gradient = _torch.raw_grad.__get__(parameter)
    if gradient is None:
        return
    handle = getattr(parameter, "_zero", None)
    if type(handle) is ParamHandle:
        _torch.raw_grad.__set__(parameter, None)
        handle.sharded.schedule.on_gradient(handle.chunk, handle.index, gradient)


def swap_into(parameter: Tensor, replacement: Tensor) -> None:
    """Turn ``parameter`` into ``replacement`` in place. Graphs from before the swap still run its gradient hooks."""
    torch.clear_autocast_cache()  # it holds weak references that would forbid the swap
    storage = _torch.storage_id(parameter)
    if resident_parameters.get(storage) is parameter:
        del resident_parameters[storage]  # another tensor may get that address
    replacement.requires_grad_(parameter.requires_grad)
    _torch.share_gradient_hooks(parameter, replacement)
    vars(replacement).update(vars(parameter))
    _torch.swap(parameter, replacement)


def bind(parameter: Tensor, handle: ParamHandle, whole: bool | None = None) -> None:
    """Make ``parameter`` stand for ``handle``: a tensor with memory if it is ``whole``, otherwise a proxy.

    A whole parameter is a view of the full buffer. If it is recast, it is a copy of the master instead, which is
    fetched from the other ranks.
    """
    chunk = handle.chunk
    member = handle.member
    if whole is None:
        whole = chunk.resident and not member.recast
    member.drop_lasting_alias()
    with _torch.internal_ops():
        if whole:
            replacement = handle.read() if member.recast else chunk.view_of(member)
            replacement.__class__ = class_for(WholeParameter, type(parameter))
        else:
            proxy_class = class_for(ShardedParameter, type(parameter))
            replacement = proxy_class.over(handle, member.original_dtype, handle.sharded.device)
        member.whole = whole
        member.edits.carry_versions(parameter, replacement)
        swap_into(parameter, replacement)
    previous = vars(parameter).get("_zero")
    if previous != handle:
        if isinstance(previous, ParamHandle):
            previous.member.parameter = lambda: None
            previous.member.moved = True
            previous.member.drop_lasting_alias()
        vars(parameter).pop("_zero_grad", None)
    vars(parameter)["_zero"] = handle
    member.parameter = weakref.ref(parameter)
    member.edits.follow(parameter)
    if chunk.resident and not member.recast:
        resident_parameters[_torch.storage_id(parameter)] = parameter
    differentiable = parameter.is_floating_point() or parameter.is_complex()
    if differentiable and take_gradient not in _torch.gradient_hooks(parameter)[1]:
        trainable = parameter.requires_grad  # a frozen one may be thawed later
        parameter.requires_grad_(True).register_post_accumulate_grad_hook(take_gradient)
        parameter.requires_grad_(trainable)


def unbind(parameter: Tensor, values: Tensor) -> None:
    """Make ``parameter`` an ordinary one again."""
    _torch.remove_gradient_hook(parameter, take_gradient)
    for name in _OURS:
        vars(parameter).pop(name, None)
    replacement = values.data
    replacement.__class__ = getattr(type(parameter), "original_class", type(parameter))
    swap_into(parameter, replacement)
