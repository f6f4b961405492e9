"""A module's call at stage 3: gather its weights, lend them to it, and take them back.

Note [State belongs to the call]: each call gets its own aliases of the full buffer, from an autograd function whose
backward hands the gradients to the reducer. A leaf would wait for every forward in the graph before it let go of any.
The hooks hold nothing and look at the module anew each time, so they survive copying, pickling and editing a model.
"""

from __future__ import annotations

import dataclasses
import types
import weakref
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ignite_zero import _torch
from ignite_zero._chunks.chunk import Chunk
from ignite_zero._chunks.gathering import calls
from ignite_zero._model.activations import Parking
from ignite_zero._model.parameters import Lent, Sharded, Whole, class_for
from ignite_zero._model.remote import Remote
from ignite_zero._model.saved import Saver, locate
from ignite_zero._model.slots import Slot, slot_of
from ignite_zero._transfer.ballot import Phase

OPEN_CALLS = "_zero_open_calls"
COVERED = "_zero_covered"  # whether a block around the module has lent it its weights
_SEARCH_DEPTH = 4


class _Lend(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, slots: list[Slot], *parameters: Tensor) -> tuple[Tensor, ...]:
        ctx.slots = slots
        ctx.set_materialize_grads(False)
        with _torch.plumbing():
            return tuple(slot.chunk.window(slot.member) for slot in slots)

    @staticmethod
    @torch.compiler.disable
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        passed_on: list[Tensor | None] = []
        for slot, gradient, (leaf, _) in zip(ctx.slots, gradients, ctx.next_functions):
            slot.chunk.owner.check_alive()
            before, after = _torch.gradient_hooks(leaf.variable)
            # autograd.grad and the user's own hooks need the gradient to reach the leaf.
            if gradient is not None and not before and len(after) == 1 and _torch.accumulates(leaf):
                if leaf.variable.requires_grad:
                    slot.chunk.owner.reducer.deposit(slot.chunk, slot.index, gradient)
                gradient = None
            passed_on.append(gradient)
        return None, *passed_on


class _Relink(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, slot: Slot, geometry: Any) -> Tensor:
        return Remote.over(slot, tensor.dtype, tensor.device, geometry)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return gradient, None, None


def _retire(tensor: Tensor) -> None:
    """Gathered weights that outlive the call become a remote tensor in place, with the same place in the graph."""
    if not isinstance(tensor, Remote) and (found := locate(tensor)):
        with torch.inference_mode(False), torch.enable_grad():
            _torch.swap(tensor, _Relink.apply(tensor, *found))
        vars(tensor)["_zero"] = found[0]


def _tensors_in(value: Any, depth: int = _SEARCH_DEPTH) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif depth and not isinstance(value, nn.Module | type):
        inside = value.values() if isinstance(value, Mapping) else value if isinstance(value, list | tuple) else None
        if inside is None and dataclasses.is_dataclass(value):
            inside = [getattr(value, field.name, None) for field in dataclasses.fields(value)]
        for each in list(getattr(value, "__dict__", {}).values() if inside is None else inside):
            yield from _tensors_in(each, depth - 1)


def _original(tensor: Any) -> Any:
    return tensor._zero.member.parameter() if isinstance(tensor, Lent) else tensor


def _named_parameters(module: nn.Module, *args: Any, **kwargs: Any) -> Iterator[tuple[str, Tensor]]:
    """During a call ``parameters()`` still gives the leaves. Hand-written checkpointing takes them, runs the module
    again in backward and asks for their gradients, which this call's aliases would not get."""
    for name, parameter in type(module).named_parameters(module, *args, **kwargs):
        yield name, parameter if torch.compiler.is_compiling() else _original(parameter)


class _Call:
    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self.outermost: Slot | None = None
        self.parking: Parking | None = None
        self.pushed = False
        self.refusals = 0
        self.chunks: list[Chunk] = []
        self.tables: list[dict[str, Any]] = []
        self.parameters: dict[Slot, Sharded] = {}  # nothing else may hold them while their aliases stand in
        self.aliases: dict[Slot, Tensor] = {}
        self.modules: list[nn.Module] = []
        self.covered: list[dict[str, Any]] = []

    def open(self, lend: bool) -> None:
        if len(calls.stack) == 1:
            self.outermost = next(filter(None, map(slot_of, self.module.parameters())), None)
        if self.outermost:
            owner = self.outermost.chunk.owner
            self.refusals = owner.team.refusals
            owner.check_snapshots()
            if owner.config.offload_activations and not owner.account.in_host_memory:
                self.parking = Parking(owner.account)
        if lend and not _torch.in_functional_transform():  # there, each operator fetches what it needs
            self._lend()
        if lend or self.parking:
            self.pushed = Saver.push(self.parking)

    def _lend(self) -> None:
        modules = list(self.module.modules())
        tables = list(map(_torch.own_parameters, modules))
        places = [
            (table, name, parameter)
            for table in tables
            for name, parameter in table.items()
            if isinstance(parameter, Sharded) and isinstance(parameter._zero, Slot)
        ]
        parameters = {parameter._zero: parameter for _, _, parameter in places}
        if not parameters:
            return
        trainable = [slot for slot, each in parameters.items() if each.requires_grad and torch.is_grad_enabled()]
        with _torch.plumbing():
            for chunk in dict.fromkeys(slot.chunk for slot in parameters):
                chunk.owner.gatherer.pin(chunk)
                self.chunks.append(chunk)
            self.aliases = {slot: slot.chunk.window(slot.member) for slot in parameters.keys() - trainable}
        if trainable:
            self.aliases.update(zip(trainable, _Lend.apply(trainable, *(parameters[slot] for slot in trainable))))
        for slot, alias in self.aliases.items():
            alias.__class__ = class_for(Lent, type(parameters[slot]))
            vars(alias).update(vars(parameters[slot]))
        for table, name, parameter in places:
            table[name] = self.aliases[parameter._zero]
        self.tables, self.parameters = tables, parameters
        self.covered = [vars(module) for module in modules[1:] if vars(module).get(COVERED) is False]
        for attributes in self.covered:
            attributes[COVERED] = True
        self.modules = [module for module in modules if "named_parameters" not in vars(module)]
        for module in self.modules:
            vars(module)["named_parameters"] = types.MethodType(_named_parameters, module)

    def close(self, output: Any) -> None:
        if self.pushed:
            _torch.pop_saved_hooks()
        if self.parking:
            self.parking.finish()
        for attributes in self.covered:
            attributes[COVERED] = False
        for module in self.modules:
            del vars(module)["named_parameters"]
        for table in self.tables:  # all entries, since forward may have tied or added some
            for name, entry in table.items():
                if isinstance(entry, Lent) and self.aliases.get(entry._zero) is entry:
                    table[name] = self.parameters[entry._zero]
        entry = None
        try:
            self._take_back(output)
        finally:
            for chunk in self.chunks:
                chunk.owner.gatherer.unpin(chunk)

    def _take_back(self, output: Any) -> None:
        survivors = []
        while self.aliases:
            slot, alias = self.aliases.popitem()
            member, chunk = slot.member, slot.chunk
            member.seen = 0
            if chunk.edited(member, alias):
                with _torch.plumbing():
                    chunk.commit(member, chunk.window(member).copy_(alias))
            member.watch = None
            survivors.append(weakref.ref(alias))
            del alias
        if any(chunk.escaped for chunk in self.chunks):
            for tensor in _tensors_in([output, *map(vars, self.module.modules())], _SEARCH_DEPTH + 1):
                if not isinstance(tensor, Whole) and (found := locate(tensor)) and found[0].chunk.pins == 1:
                    _retire(tensor)
            for survivor in survivors:
                if (kept := survivor()) is not None:
                    _retire(kept)


@torch.compiler.disable
def _open(module: nn.Module, lend: bool) -> None:
    call = _Call(module)
    calls.stack.append(call)
    vars(module)[OPEN_CALLS] += 1
    call.open(lend)  # if this fails, the closing hook runs all the same


@torch.compiler.disable
def _close(module: nn.Module, output: Any) -> None:
    if not any(call.module is module for call in calls.stack):
        return
    call = unwind(module, output)
    if call.outermost and _torch.backward_id() == -1:
        owner = call.outermost.chunk.owner
        # Without this fence, a rank that has skipped a layer could leave for a collective of the user's own.
        stopped = owner.team.failure or owner.team.refusals != call.refusals
        if owner.gatherer.cap and not (stopped or _is_gathered(module)):
            owner.fence(Phase.FORWARD_END, "the end of forward")
        if not owner.optimizers and not torch.is_grad_enabled():
            owner.account.end_step()


def _is_gathered(module: nn.Module) -> bool:
    return not any(isinstance(parameter, Sharded) for parameter in module.parameters())


def unwind(module: nn.Module | None = None, output: Any = None) -> Any:
    """Close calls up to that of ``module``, or all. Others are open only if a KeyboardInterrupt skipped their hooks."""
    while calls.stack:
        call = calls.stack[-1]
        try:
            call.close(output)
        finally:
            vars(call.module)[OPEN_CALLS] -= 1
            calls.stack.pop()
        if call.module is module:
            return call
    return None


# The hooks. Where torch.compile traces one in a block that already has its weights, it does nothing and so does not
# break the graph.


def enter_block(module: nn.Module, args: Any) -> None:
    # Under a checkpoint's hooks even a covered module opens a call, as it will when it is recomputed on its own.
    covered = getattr(module, COVERED) and not getattr(module, OPEN_CALLS)
    if not (covered and (torch.compiler.is_compiling() or Saver.is_active())):
        _open(module, lend=True)


def enter_parent(module: nn.Module, args: Any) -> None:
    _open(module, lend=False)


def leave(module: nn.Module, args: Any, output: Any) -> None:
    if getattr(module, OPEN_CALLS):
        _close(module, output)
