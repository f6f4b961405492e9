"""A module's call: give it aliases of the weights that it computes with, and put the parameters back afterwards.

The hooks hold nothing and look at the module anew each time, so they survive copying, pickling and editing a model.
"""

import functools
import math
import sys
import threading
import types
import weakref
from collections.abc import Iterator
from typing import Any, TypeGuard

import torch
from torch import Tensor, nn

from ignite_zero import _torch
from ignite_zero._model import casting
from ignite_zero._model.activations import ActivationOffload
from ignite_zero._model.aliases import ParamAlias, ProxyAlias, hidden_by, make_alias, parameter_of
from ignite_zero._model.escaped import make_proxy
from ignite_zero._model.lowering import LOWERED, Lowering, lower_in_backward
from ignite_zero._model.saved import SavedTensorHooks, innermost_foreign_hooks, locate
from ignite_zero._sharding.chunk import Chunk, ShardedChunk
from ignite_zero._sharding.model import ShardedModel
from ignite_zero._sharding.schedule import Schedule, this_thread
from ignite_zero._sharding.stored import is_wrapper_class, stored, tables_of
from ignite_zero._tensors import addresses
from ignite_zero._tensors.handles import ParamHandle, handle_of
from ignite_zero._tensors.parameters import ShardedParameter, WholeParameter
from ignite_zero._tensors.search import nodes_behind, tensors_in

OPEN_CALLS = "_zero_open_calls"
COVERED = "_zero_covered"  # whether a block around the module has given it its weights
NO_EXPORT = (
    "A sharded model cannot be traced, scripted or exported. Do that after unshard(model) or optimizer.destroy(), "
    "which make it an ordinary one, or load its state_dict() into a new model."
)
_NO_TRANSFORMS = (
    " At stage 3, sharded blocks need those hooks. Use torch.autograd.grad with create_graph=True inside a block, or "
    "apply the transform around the model, or set stage=2."
)


def _is_sharded(parameter: object) -> TypeGuard[ShardedParameter]:
    """``isinstance`` is slow on a Parameter's subclasses. Inside ``Init``, one may have no handle yet."""
    if not issubclass(type(parameter), ShardedParameter):
        return False
    handle = parameter.__dict__["_zero"]
    return type(handle) is ParamHandle and not handle.chunk.resident


def _named_parameters(module: nn.Module, *args: Any, **kwargs: Any) -> Iterator[tuple[str, Tensor]]:
    """During a call ``parameters()`` gives what the block's aliases hide. Hand-written checkpointing takes them, runs
    the module again in backward and asks for their gradients, which this call's aliases would not get."""
    for name, parameter in type(module).named_parameters(module, *args, **kwargs):
        is_alias = not torch.compiler.is_compiling() and isinstance(parameter, ParamAlias)
        yield name, hidden_by(parameter) if is_alias else parameter


class _Call:
    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self.outermost: ShardedModel | None = None  # set on the call of the whole model
        self.lowering: Lowering | None = None
        self.offload: ActivationOffload | None = None
        self.pushed, self.first_node = False, _torch.next_node_number()
        self.chunks: dict[Chunk, Schedule] = {}
        self.tables: list[dict[str, Tensor | None]] = []
        self.aliases: dict[int, tuple[Tensor, Tensor, ParamHandle]] = {}  # by id, each with the parameter that it hides
        self.modules: list[nn.Module] = []
        self.covered: list[dict[str, object]] = []

    def open(self, inputs: object, with_aliases: bool) -> None:
        if len(_calls.stack) == 1 and (first := next(filter(None, map(handle_of, stored(self.module))), None)):
            self.outermost = sharded = first.sharded
            sharded.schedule.before_forward(lambda: tensors_in(inputs))
            sharded.check_copies()
            if sharded.config.offload_activations and not sharded.pool.in_host_memory:
                self.offload = ActivationOffload(sharded.pool)
        if self.module.__dict__.get(LOWERED) is False:
            _refuse_tracing()
            self.lowering = Lowering()
            self.lowering.apply(self.module)
            casting.running.casts = self.module.__dict__.get(casting.CASTS, casting.running.casts)
        if with_aliases and not _torch.in_functional_transform():  # there, each operator fetches what it needs
            self._install_aliases()
        if with_aliases or self.offload:
            self.pushed = SavedTensorHooks.push(self.offload)

    def _install_aliases(self) -> None:
        modules = _torch.all_modules(self.module)
        tables = list(map(_torch.own_parameters, modules))
        tables += [
            inner
            for table in tables
            for each in table.values()
            if is_wrapper_class(type(each))
            for inner in tables_of(each)  # type: ignore[arg-type]
        ]
        entries = [(table, name, each) for table in tables for name, each in table.items() if _is_sharded(each)]
        handles: dict[int, tuple[Tensor, ParamHandle]] = {
            id(entry): (entry, entry.__dict__["_zero"]) for _, _, entry in entries
        }
        if not handles:
            return
        _refuse_tracing()
        # When a block runs again, hand-written checkpointing asks for the gradients of what ``parameters()`` gave.
        linked = {key: parameter for key, (parameter, _) in handles.items()}
        if _torch.backward_id() == -1:
            for key, parameter in linked.items():
                if issubclass(type(parameter), ProxyAlias):
                    linked[key] = parameter_of(parameter)
        with _torch.internal_ops():
            for chunk, schedule in {handle.chunk: handle.sharded.schedule for _, handle in handles.values()}.items():
                schedule.before_use(chunk)
                self.chunks[chunk] = schedule
            views = [handle.chunk.view_of(handle.member) for _, handle in handles.values()]
            with torch.enable_grad():  # also under no_grad, which the module may turn off again
                aliases = {key: make_alias(linked[key], handles[key][1], view) for key, view in zip(handles, views)}
        self.aliases = {id(alias): (alias, *handles[key]) for key, alias in aliases.items()}
        if _torch.backward_id() != -1 and innermost_foreign_hooks() is None:
            for _, handle in handles.values():
                handle.note_repeat()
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
        if addresses.scopes.by_depth:
            addresses.release(this_thread.open_calls)
        for attributes in self.covered:
            attributes[COVERED] = False
        for module in self.modules:
            del module.__dict__["named_parameters"]
        for table in self.tables:  # all entries, since forward may have tied or added some
            for name, entry in table.items():
                if id(entry) in self.aliases:
                    table[name] = self.aliases[id(entry)][1]
        entry = None
        if self.lowering:
            self.lowering.undo()
            lower_in_backward(self.module, output)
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
            edits = member.alias_edits
            if edits.edited(alias):
                with _torch.internal_ops():
                    chunk.keep_edit(member, chunk.view_of(member).copy_(alias))
            edits.data = None
            kept_aliases.append(weakref.ref(alias))
            del alias
        if not self._has_views():
            return
        for reference in kept_aliases:
            if (kept := reference()) is not None:
                make_proxy(kept)
        modules = map(vars, _torch.all_modules(self.module))
        self._replace([output, [each[name] for each in modules for name in each.keys() - _torch.MODULE_INTERNALS]])
        if self._has_views(pins=1):  # a custom function may keep weights on its ctx
            self._replace([getattr(node, "__dict__", None) for node in nodes_behind(output, self.first_node)])

    def _has_views(self, pins: float = math.inf) -> bool:
        return any(isinstance(each, ShardedChunk) and each.pins <= pins and each.has_views for each in self.chunks)

    @staticmethod
    def _replace(places: list[object]) -> None:
        for tensor in tensors_in(places, depth=5):
            if not isinstance(tensor, WholeParameter) and (found := locate(tensor)) and found[0].chunk.pins == 1:
                make_proxy(tensor, found)


def _refuse_tracing() -> None:
    if torch.jit.is_tracing():
        raise RuntimeError(NO_EXPORT)


class _OpenCalls(threading.local):
    def __init__(self) -> None:
        self.stack: list[_Call] = []  # outermost first


_calls = _OpenCalls()


@functools.partial(torch.compiler.disable, reason=f"ignite_zero puts the weights in place here. {NO_EXPORT}")
def _open(module: nn.Module, inputs: object, with_aliases: bool) -> None:
    if not _calls.stack and torch.compiler.is_exporting():
        raise RuntimeError(NO_EXPORT)
    call = _Call(module)
    _calls.stack.append(call)
    this_thread.open_calls += 1
    vars(module)[OPEN_CALLS] += 1
    call.open(inputs, with_aliases)  # if this fails, the closing hook runs all the same


@torch.compiler.disable
def _close(module: nn.Module, output: object) -> None:
    if not any(call.module is module for call in _calls.stack):
        return
    error = sys.exc_info()[1]
    if isinstance(error, RuntimeError) and "saved tensor hooks" in str(error) and _NO_TRANSFORMS not in str(error):
        error.args = (f"{error}{_NO_TRANSFORMS}",)  # torch.func's refusal, which says nothing of the cause
    call = unwind(module, output)
    if call and (sharded := call.outermost) and _torch.backward_id() == -1:
        gathers = sharded.config.stage == 3 and any(map(_is_gathered_in_calls, stored(module)))
        expects_backward = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors_in(output))
        sharded.schedule.after_forward(gathers, ends_step=not (sharded.optimizers or expects_backward))


def _is_gathered_in_calls(parameter: Tensor) -> bool:
    handle = handle_of(parameter)
    return handle is not None and not (handle.chunk.resident or handle.member.whole)


def unwind(module: nn.Module | None = None, output: object = None) -> _Call | None:
    """Close calls up to that of ``module``, or all. Others are open only if a KeyboardInterrupt skipped their hooks."""
    while _calls.stack:
        call = _calls.stack[-1]
        if module is None:
            casting.unwind(call.module)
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


def enter_resident(module: nn.Module, *inputs: object) -> None:
    """For a module whose recast weights are all resident. Inside another module's call it has their aliases."""
    if not getattr(module, LOWERED) or getattr(module, OPEN_CALLS):
        _open(module, inputs, with_aliases=False)


def leave(module: nn.Module, args: object, output: object) -> None:
    if getattr(module, OPEN_CALLS):
        _close(module, output)
