"""A module's call: give it aliases of the weights that it computes with, and put the parameters back afterwards.

The hooks hold nothing and look at the module anew each time, so they survive copying, pickling and editing a model.
They run for every module in every step, which is why their loops call few functions.
"""

import functools
import sys
import threading
import types
import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ignite_zero import _torch
from ignite_zero._model import casting
from ignite_zero._model.activations import ActivationOffload
from ignite_zero._model.aliases import ParamAlias, hidden_by, make_alias
from ignite_zero._model.escaped import make_proxy
from ignite_zero._model.lowering import LOWERED, Lowering, lower_in_backward, put_back, raise_flags
from ignite_zero._model.saved import SavedTensorHooks, innermost_foreign_hooks, locate
from ignite_zero._sharding.chunk import Chunk
from ignite_zero._sharding.chunk_kinds import ShardedChunk
from ignite_zero._sharding.model import ShardedModel
from ignite_zero._sharding.schedule import Schedule, this_thread
from ignite_zero._sharding.stored import is_wrapper_class, stored, tables_of
from ignite_zero._tensors import addresses
from ignite_zero._tensors.handles import ParamHandle, handle_of
from ignite_zero._tensors.parameters import ShardedParameter, WholeParameter
from ignite_zero._tensors.search import nodes_behind, tensors_in

# Attributes of a module.
OPEN_CALLS = "_zero_open_calls"  # how many of its calls have been opened and not yet closed
COVERED = "_zero_covered"  # whether a block around the module has given it its weights

NO_EXPORT = (
    "A sharded model cannot be traced, scripted or exported. Do that after unshard(model) or optimizer.destroy(), "
    "which make it an ordinary one, or load its state_dict() into a new model."
)
_NO_TRANSFORMS = (
    " At stage 3, sharded blocks need those hooks. Use torch.autograd.grad with create_graph=True inside a block, or "
    "apply the transform around the model, or set stage=2."
)
_Table = dict[str, Tensor | None]  # a module's own parameters, or the parts of a quantised one


def _named_parameters(module: nn.Module, *args: Any, **kwargs: Any) -> Iterator[tuple[str, Tensor]]:
    """Replace ``named_parameters`` while a block runs: yield the weights themselves, and not this call's aliases.

    Hand-written checkpointing takes ``parameters()``, runs the module again in backward, and asks for their gradients.
    The aliases of the first call would get none.
    """
    for name, parameter in type(module).named_parameters(module, *args, **kwargs):
        is_alias = not torch.compiler.is_compiling() and isinstance(parameter, ParamAlias)
        yield name, hidden_by(parameter) if is_alias else parameter


class _ShardedEntries(NamedTuple):
    """The sharded weights below a module.

    Args:
        tables: all tables that hold weights, sharded or not.
        weights: by id, each sharded weight once, even if it is tied.
    """

    tables: list[_Table]
    weights: dict[int, Tensor]


def _find_sharded_entries(modules: list[nn.Module]) -> _ShardedEntries:
    tables = list(map(_torch.own_parameters, modules))
    weights: dict[int, Tensor] = {}
    for table in filter(None, tables):  # the list grows by the tables of quantised weights
        for entry in table.values():
            kind = type(entry)
            if issubclass(kind, ShardedParameter):  # ``isinstance`` is slow on a Parameter's subclasses
                handle = entry.__dict__["_zero"]
                if type(handle) is ParamHandle and not handle.chunk.resident:  # inside Init there is no such handle yet
                    weights[id(entry)] = entry  # type: ignore[assignment]
            elif is_wrapper_class(kind):
                tables += tables_of(entry)  # type: ignore[arg-type]
    return _ShardedEntries(tables, weights)


class _Call:
    """One call of a module, from its first hook to its last.

    Attributes:
        outermost: the sharded model, if no other call was open when this one began.
    """

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self.outermost: ShardedModel | None = None
        self._first_node = _torch.next_node_number()
        self._lowering: Lowering | None = None
        self._offload: ActivationOffload | None = None
        self._has_pushed_hooks = False
        self._chunks: dict[Chunk, Schedule] = {}  # those in use
        self._tables: list[_Table] = []
        self._aliases: list[Tensor] = []
        self._hidden: dict[int, Tensor] = {}  # by an alias's id, the weight whose place it has taken
        self._covered: list[dict[str, object]] = []  # the attributes of the modules whose ``COVERED`` this call set
        self._patched: list[dict[str, object]] = []  # and of those whose ``named_parameters`` it replaced

    def open(self, inputs: object, with_aliases: bool) -> None:
        if len(_calls.stack) == 1:
            self._begin_forward(inputs)
        attributes = self.module.__dict__
        if attributes.get(LOWERED) is False:
            _refuse_tracing()
            self._lowering = Lowering()
            self._lowering.apply(self.module)
            casting.running.casts = attributes.get(casting.CASTS, casting.running.casts)
        if with_aliases and not _torch.in_functional_transform():  # in a transform, each operator fetches its weights
            self._install_aliases()
        if with_aliases or self._offload:
            self._has_pushed_hooks = SavedTensorHooks.push(self._offload)

    def _begin_forward(self, inputs: object) -> None:
        first_handle = next(filter(None, map(handle_of, stored(self.module))), None)
        if first_handle is None:
            return
        sharded = first_handle.sharded
        self.outermost = sharded
        sharded.schedule.before_forward(lambda: tensors_in(inputs))
        sharded.user_tensors.before_forward()
        if sharded.config.offload_activations and not sharded.pool.in_host_memory:
            self._offload = ActivationOffload(sharded.pool)

    def _install_aliases(self) -> None:
        modules = _torch.all_modules(self.module)
        tables, weights = _find_sharded_entries(modules)
        if not weights:
            return
        _refuse_tracing()
        aliases = self._make_aliases(weights)
        self._tables = tables
        for table in filter(None, tables):
            for name, entry in table.items():
                if id(entry) in aliases:
                    table[name] = aliases[id(entry)]

        for module in modules:
            attributes = module.__dict__
            if "named_parameters" not in attributes:
                attributes["named_parameters"] = types.MethodType(_named_parameters, module)
                self._patched.append(attributes)
        self._covered = raise_flags(modules[1:], COVERED)

    def _make_aliases(self, weights: dict[int, Tensor]) -> dict[int, Tensor]:
        """Gather the weights, and return an alias for each under the weight's id."""
        in_backward = _torch.backward_id() != -1
        handles: list[ParamHandle] = [weight.__dict__["_zero"] for weight in weights.values()]
        aliases = {}
        with _torch.internal_ops():
            for handle in handles:
                if handle.chunk not in self._chunks:
                    handle.sharded.schedule.before_use(handle.chunk)
                    self._chunks[handle.chunk] = handle.sharded.schedule
            # Aliases get a graph also under no_grad, which the module may turn off again. ``internal_ops`` undoes this.
            _torch.set_grad_enabled(True)
            for (key, weight), handle in zip(weights.items(), handles):
                # ``weight`` may be a lasting alias. In backward, the new alias must lead to it in the graph, because
                # hand-written checkpointing asks for the gradients of what ``parameters()`` gave. In forward, the new
                # alias can lead straight to the parameter.
                parameter = None if in_backward else handle.member.parameter()
                alias = make_alias(weight if parameter is None else parameter, handle)
                aliases[key] = alias
                self._aliases.append(alias)
                self._hidden[id(alias)] = weight
        if in_backward and innermost_foreign_hooks() is None:
            for handle in handles:
                handle.note_repeat()
        return aliases

    def close(self, output: object) -> None:
        if self._has_pushed_hooks:
            _torch.pop_saved_hooks()
        if self._offload:
            self._offload.finish()
        if addresses.scopes.by_depth:
            addresses.release(this_thread.open_calls)
        self._put_weights_back()
        if self._lowering:
            self._lowering.undo()
            lower_in_backward(self.module, output)
        try:
            if self._aliases:
                self._replace_kept_views(self._drop_aliases(), output)
        finally:
            for chunk, schedule in self._chunks.items():
                schedule.after_use(chunk)

    def _put_weights_back(self) -> None:
        for attributes in self._covered:
            attributes[COVERED] = False
        for attributes in self._patched:
            del attributes["named_parameters"]
        put_back(self._tables, self._hidden)

    def _drop_aliases(self) -> list[weakref.ref[Tensor]]:
        """Carry the edits of the aliases into the masters, and return weak references in place of the aliases."""
        references = []
        while self._aliases:
            alias = self._aliases.pop()
            handle = alias.__dict__["_zero"]
            member = handle.member
            if member.alias_edits.edited(alias):
                with _torch.internal_ops():
                    handle.chunk.keep_edit(member, handle.chunk.view_of(member).copy_(alias))
            member.alias_edits.forget_data()
            references.append(weakref.ref(alias))
        return references

    def _replace_kept_views(self, aliases: list[weakref.ref[Tensor]], output: object) -> None:
        """Make proxies of the views of gathered weights that outlive the call, so that the chunks can be released."""
        if not self._viewed_chunks():
            return
        for reference in aliases:
            alias = reference()
            if alias is not None:
                make_proxy(alias)
        attributes = []
        for module in _torch.all_modules(self.module):
            attributes += [value for name, value in vars(module).items() if name not in _torch.MODULE_INTERNALS]
        _make_proxies_in([output, attributes])
        if any(chunk.pins == 1 for chunk in self._viewed_chunks()):  # a custom function may keep weights on its ctx
            _make_proxies_in([getattr(node, "__dict__", None) for node in nodes_behind(output, self._first_node)])

    def _viewed_chunks(self) -> list[ShardedChunk]:
        return [chunk for chunk in self._chunks if isinstance(chunk, ShardedChunk) and chunk.has_views]


def _make_proxies_in(places: list[object]) -> None:
    """Make proxies of the views in ``places`` whose chunk no other call is using."""
    for tensor in tensors_in(places, depth=5):
        location = None if isinstance(tensor, WholeParameter) else locate(tensor)
        if location is not None and location[0].chunk.pins == 1:
            make_proxy(tensor, location)


def _refuse_tracing() -> None:
    if _torch.is_tracing():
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
    if module not in [call.module for call in _calls.stack]:  # the open call is another thread's
        return
    error = sys.exc_info()[1]
    if isinstance(error, RuntimeError) and "saved tensor hooks" in str(error) and _NO_TRANSFORMS not in str(error):
        error.args = (f"{error}{_NO_TRANSFORMS}",)  # torch.func's refusal says nothing of the cause
    call = unwind(module, output)
    if call is not None and call.outermost is not None and _torch.backward_id() == -1:
        _end_forward(call.outermost, module, output)


def _end_forward(sharded: ShardedModel, module: nn.Module, output: object) -> None:
    gathers = sharded.config.stage == 3 and any(map(_is_gathered_in_calls, stored(module)))
    sharded.schedule.has_optimizer = bool(sharded.optimizers)
    may_have_backward = sharded.schedule.has_optimizer or (torch.is_grad_enabled() and _has_graph(output))
    sharded.schedule.after_forward(gathers, ends_step=not may_have_backward)


def _has_graph(output: object) -> bool:
    return any(tensor.requires_grad for tensor in tensors_in(output))


def _is_gathered_in_calls(parameter: Tensor) -> bool:
    handle = handle_of(parameter)
    return handle is not None and not (handle.chunk.resident or handle.member.whole)


def unwind(module: nn.Module | None = None, output: object = None) -> _Call | None:
    """Close the open calls up to that of ``module``, and return that one. Without a module, close all.

    Calls inside the one of ``module`` are still open only if a KeyboardInterrupt has skipped their hooks.
    """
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


# The hooks. Where torch.compile traces one inside a block that has its weights already, the hook does nothing, and so
# does not break the graph. Stored pickles name these functions.


def enter_block(module: nn.Module, *inputs: object) -> None:
    """Open a call with aliases, unless a block around the module has done so.

    Under activation checkpointing, even a covered module opens a call. It does so when it is recomputed without the
    block around it, and both runs must save the same tensors.
    """
    is_covered = getattr(module, COVERED) and not getattr(module, OPEN_CALLS)
    if not (is_covered and (torch.compiler.is_dynamo_compiling() or SavedTensorHooks.is_active())):
        _open(module, inputs, with_aliases=True)


def enter_parent(module: nn.Module, *inputs: object) -> None:
    """Open a call for a module whose children gather the weights."""
    _open(module, inputs, with_aliases=False)


def enter_resident(module: nn.Module, *inputs: object) -> None:
    """Open a call for a module whose recast weights are all resident, unless an outer call has put their aliases in."""
    if not getattr(module, LOWERED) or getattr(module, OPEN_CALLS):
        _open(module, inputs, with_aliases=False)


def leave(module: nn.Module, args: object, output: object) -> None:
    if getattr(module, OPEN_CALLS):
        _close(module, output)
