"""A module's call at stage 3: give it aliases of its gathered weights, and put the parameters back afterwards.

Note [State belongs to the call]: each call gets its own aliases of the full buffer, from an autograd function whose
backward hands the gradients to the reducer. A leaf would wait for every forward in the graph before it let go of any.
The hooks hold nothing and look at the module anew each time, so they survive copying, pickling and editing a model.
"""

import dataclasses
import threading
import types
import weakref
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeGuard

import torch
from torch import Tensor, nn
from torch.autograd.function import FunctionCtx

from ignite_zero import _torch
from ignite_zero._model.activations import ActivationOffload
from ignite_zero._model.handles import ParamHandle, handle_of
from ignite_zero._model.parameters import ParamAlias, ShardedParameter, WholeParameter, class_for
from ignite_zero._model.proxy import Geometry, ProxyTensor
from ignite_zero._model.saved import SavedTensorHooks, locate
from ignite_zero._sharding.chunk import Chunk, ShardedChunk
from ignite_zero._sharding.model import ShardedModel
from ignite_zero._sharding.schedule import Schedule, this_thread

OPEN_CALLS = "_zero_open_calls"
COVERED = "_zero_covered"  # whether a block around the module has given it its weights
_SEARCH_DEPTH = 4
_WITHOUT_TENSORS = (int, float, str, types.NoneType, nn.Module, type)  # a module's own are searched separately


def _is_sharded(parameter: Tensor | None) -> TypeGuard[ShardedParameter]:
    """``isinstance`` is slow on a Parameter's subclasses. Inside ``Init``, one may have no handle yet."""
    return issubclass(type(parameter), ShardedParameter) and type(parameter.__dict__["_zero"]) is ParamHandle


def _view(handle: ParamHandle) -> Tensor:
    return handle.chunk.view_of(handle.member)


class _Alias(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, handles: Sequence[ParamHandle], *parameters: Tensor) -> tuple[Tensor, ...]:
        ctx.handles = handles
        ctx.set_materialize_grads(False)
        with _torch.internal_ops():
            return tuple(map(_view, handles))

    @staticmethod
    @torch.compiler.disable
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        passed_on: list[Tensor | None] = []
        for handle, gradient, (leaf, _) in zip(ctx.handles, gradients, ctx.next_functions):
            handle.chunk.context.check_alive()
            before, after = _torch.gradient_hooks(leaf.variable)
            # autograd.grad and the user's own hooks need the gradient to reach the leaf.
            if gradient is not None and not before and len(after) == 1 and _torch.accumulates(leaf):
                if leaf.variable.requires_grad:
                    handle.sharded.schedule.on_gradient(handle.chunk, handle.index, gradient)
                gradient = None
            passed_on.append(gradient)
        return None, *passed_on


class _ToProxy(torch.autograd.Function):
    @staticmethod
    def forward(ctx: FunctionCtx, tensor: Tensor, handle: ParamHandle, geometry: Geometry) -> Tensor:
        return ProxyTensor.over(handle, tensor.dtype, tensor.device, geometry)

    @staticmethod
    def backward(ctx: FunctionCtx, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return gradient, None, None


def _make_proxy(tensor: Tensor) -> None:
    """Gathered weights that outlive the call become a proxy in place, with the same node in the graph."""
    if not isinstance(tensor, ProxyTensor) and (found := locate(tensor)):
        with torch.inference_mode(False), torch.enable_grad():
            _torch.swap(tensor, _ToProxy.apply(tensor, *found))
        vars(tensor)["_zero"] = found[0]


def _tensors_in(value: object, depth: int = _SEARCH_DEPTH) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif depth and not isinstance(value, _WITHOUT_TENSORS) and not (type(value) is dict and not value):
        inside = value.values() if isinstance(value, Mapping) else value if isinstance(value, list | tuple) else None
        if inside is None and dataclasses.is_dataclass(value):
            inside = [getattr(value, field.name, None) for field in dataclasses.fields(value)]
        for each in list(getattr(value, "__dict__", {}).values() if inside is None else inside):
            yield from _tensors_in(each, depth - 1)


def _named_parameters(module: nn.Module, *args: Any, **kwargs: Any) -> Iterator[tuple[str, Tensor]]:
    """During a call ``parameters()`` still gives the leaves. Hand-written checkpointing takes them, runs the module
    again in backward and asks for their gradients, which this call's aliases would not get."""
    for name, parameter in type(module).named_parameters(module, *args, **kwargs):
        is_alias = not torch.compiler.is_compiling() and isinstance(parameter, ParamAlias)
        yield name, vars(parameter)["_zero"].member.parameter() if is_alias else parameter


class _Call:
    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self.outermost: ShardedModel | None = None  # set on the call of the whole model
        self.offload: ActivationOffload | None = None
        self.pushed = False
        self.chunks: dict[Chunk, Schedule] = {}
        self.tables: list[dict[str, Tensor | None]] = []
        self.aliases: dict[int, tuple[Tensor, Tensor, ParamHandle]] = {}  # by id, each with the parameter that it hides
        self.modules: list[nn.Module] = []
        self.covered: list[dict[str, object]] = []

    def open(self, inputs: object, with_aliases: bool) -> None:
        if len(_calls.stack) == 1 and (first := next(filter(None, map(handle_of, self.module.parameters())), None)):
            self.outermost = sharded = first.sharded
            sharded.schedule.before_forward(lambda: sum(tensor.numel() for tensor in _tensors_in(inputs)))
            sharded.check_snapshots()
            if sharded.config.offload_activations and not sharded.pool.in_host_memory:
                self.offload = ActivationOffload(sharded.pool)
        if with_aliases and not _torch.in_functional_transform():  # there, each operator fetches what it needs
            self._install_aliases()
        if with_aliases or self.offload:
            self.pushed = SavedTensorHooks.push(self.offload)

    def _install_aliases(self) -> None:
        modules = _torch.all_modules(self.module)
        tables = list(map(_torch.own_parameters, modules))
        entries = [(table, name, each) for table in tables for name, each in table.items() if _is_sharded(each)]
        handles: dict[int, tuple[Tensor, ParamHandle]] = {id(each): (each, each._zero) for _, _, each in entries}
        if not handles:
            return
        with_grad = torch.is_grad_enabled()
        trainable = {key: pair for key, pair in handles.items() if with_grad and pair[0].requires_grad}
        with _torch.internal_ops():
            for chunk, schedule in {handle.chunk: handle.sharded.schedule for _, handle in handles.values()}.items():
                schedule.before_use(chunk)
                self.chunks[chunk] = schedule
            aliases = {key: _view(handle) for key, (_, handle) in handles.items() if key not in trainable}
        if trainable:
            parameters, theirs = zip(*trainable.values())
            aliases.update(zip(trainable, _Alias.apply(theirs, *parameters)))
        for key, alias in aliases.items():
            parameter, handle = handles[key]
            alias.__class__ = class_for(ParamAlias, type(parameter))
            alias.__dict__.update(parameter.__dict__)
            self.aliases[id(alias)] = alias, parameter, handle
        for table, name, parameter in entries:
            table[name] = aliases[id(parameter)]
        self.tables = tables
        self.covered = [module.__dict__ for module in modules[1:] if module.__dict__.get(COVERED) is False]
        for attributes in self.covered:
            attributes[COVERED] = True
        self.modules = [module for module in modules if "named_parameters" not in module.__dict__]
        for module in self.modules:
            module.__dict__["named_parameters"] = types.MethodType(_named_parameters, module)

    def close(self, output: object) -> None:
        if self.pushed:
            _torch.pop_saved_hooks()
        if self.offload:
            self.offload.finish()
        for attributes in self.covered:
            attributes[COVERED] = False
        for module in self.modules:
            del module.__dict__["named_parameters"]
        for table in self.tables:  # all entries, since forward may have tied or added some
            for name, entry in table.items():
                if id(entry) in self.aliases:
                    table[name] = self.aliases[id(entry)][1]
        entry = None
        try:
            self._collect_aliases(output)
        finally:
            for chunk, schedule in self.chunks.items():
                schedule.after_use(chunk)

    def _collect_aliases(self, output: object) -> None:
        kept_aliases = []
        while self.aliases:
            alias, _, handle = self.aliases.popitem()[1]
            member, chunk = handle.member, handle.chunk
            member.edits.seen = 0
            if member.edits.edited(alias):
                with _torch.internal_ops():
                    chunk.keep_edit(member, chunk.view_of(member).copy_(alias))
            member.edits.data = None
            kept_aliases.append(weakref.ref(alias))
            del alias
        if any(isinstance(chunk, ShardedChunk) and chunk.has_views for chunk in self.chunks):
            modules = map(vars, _torch.all_modules(self.module))
            stored = [each[name] for each in modules for name in each.keys() - _torch.MODULE_INTERNALS]
            for tensor in _tensors_in([output, stored], _SEARCH_DEPTH + 1):
                if not isinstance(tensor, WholeParameter) and (found := locate(tensor)) and found[0].chunk.pins == 1:
                    _make_proxy(tensor)
            for reference in kept_aliases:
                if (kept := reference()) is not None:
                    _make_proxy(kept)


class _OpenCalls(threading.local):
    def __init__(self) -> None:
        self.stack: list[_Call] = []  # outermost first


_calls = _OpenCalls()


@torch.compiler.disable
def _open(module: nn.Module, inputs: object, with_aliases: bool) -> None:
    call = _Call(module)
    _calls.stack.append(call)
    this_thread.open_calls += 1
    vars(module)[OPEN_CALLS] += 1
    call.open(inputs, with_aliases)  # if this fails, the closing hook runs all the same


@torch.compiler.disable
def _close(module: nn.Module, output: object) -> None:
    if not any(call.module is module for call in _calls.stack):
        return
    call = unwind(module, output)
    if call and (sharded := call.outermost) and _torch.backward_id() == -1:
        gathers = any(isinstance(parameter, ShardedParameter) for parameter in module.parameters())
        sharded.schedule.after_forward(gathers, ends_step=not (sharded.optimizers or torch.is_grad_enabled()))


def unwind(module: nn.Module | None = None, output: object = None) -> _Call | None:
    """Close calls up to that of ``module``, or all. Others are open only if a KeyboardInterrupt skipped their hooks."""
    while _calls.stack:
        call = _calls.stack[-1]
        try:
            call.close(output)
        finally:
            vars(call.module)[OPEN_CALLS] -= 1
            _calls.stack.pop()
            this_thread.open_calls -= 1
        if call.module is module:
            return call
    return None


# The hooks. Where torch.compile traces one in a block that already has its weights, it does nothing and so does not
# break the graph.


def enter_block(module: nn.Module, *inputs: object) -> None:
    # Under a checkpoint's hooks even a covered module opens a call, as it will when it is recomputed on its own.
    covered = getattr(module, COVERED) and not getattr(module, OPEN_CALLS)
    if not (covered and (torch.compiler.is_compiling() or SavedTensorHooks.is_active())):
        _open(module, inputs, with_aliases=True)


def enter_parent(module: nn.Module, *inputs: object) -> None:
    _open(module, inputs, with_aliases=False)


def leave(module: nn.Module, args: object, output: object) -> None:
    if getattr(module, OPEN_CALLS):
        _close(module, output)
