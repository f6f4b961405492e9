"""The wrapper around the calls of one block, which makes them repeatable."""

import contextlib
import logging
import weakref
from typing import Any

import torch
from torch import Tensor, nn

from ignite_zero import _torch
from ignite_zero._model.recompute import inspection
from ignite_zero._model.recompute.call_counters import CallCounters
from ignite_zero._model.recompute.conditions import (
    Modes,
    ModuleStates,
    RandomStates,
    global_random_sources,
)
from ignite_zero._model.recompute.contents import NestedState
from ignite_zero._model.recompute.saved_arguments import Arguments
from ignite_zero._model.recompute.saved_call import SavedCall
from ignite_zero._model.recompute.selection import Place, select_blocks
from ignite_zero._model.saved import innermost_foreign_hooks
from ignite_zero._sharding.context import ChunkContext
from ignite_zero._sharding.member import Member
from ignite_zero._sharding.stored import stored
from ignite_zero._tensors.handles import handle_of
from ignite_zero._tensors.search import tensors_in
from ignite_zero._torch import Args, Kwargs

_SMALL_BUFFER = 1 << 16  # elements. One up to this size is copied for every call, whether or not it changes.


class Recomputer(_torch.CallWrapper):
    """Records each call of a block, and drops its activations or offers them to the pool.

    Attributes:
        name: the block's name in its model.
        was_dropped: whether the activations of its latest call were dropped.
        left_alone_because: why the block is never recomputed, or ``None``.
    """

    def __init__(self, place: Place, context: ChunkContext, counters: CallCounters) -> None:
        super().__init__(place.module)
        self.name = place.name
        self.was_dropped = False
        self.left_alone_because: str | None = None
        self._parent = weakref.ref(place.parent)
        self._key = place.key
        self._context = context
        self._counters = counters
        self._nested: NestedState | None = None  # of the latest call
        self._members = [handle.member for handle in map(handle_of, stored(place.module)) if handle]
        self._random_sources = global_random_sources(context.device)
        self._is_inspected = False
        self._constants: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()  # buffers, by id
        _torch.precede_call(place.module, _keep_the_call)

    def is_in_place(self) -> bool:
        """Return whether the model still calls the block through this wrapper. Compiling the block undoes that."""
        module = self.module()
        parent = self._parent()
        if module is None or parent is None:
            return False
        return _torch.child_of(parent, self._key) is module and _torch.call_wrapper_of(module) is self

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if self.left_alone_because or not torch.is_grad_enabled():
            return self.inner_call()(*args, **kwargs)
        return self._record(args, kwargs)

    @torch.compiler.disable
    def _record(self, args: Args, kwargs: Kwargs) -> Any:
        call = self.inner_call()
        if _is_recomputed_already() or not _torch.saved_hooks_allowed():
            return call(*args, **kwargs)
        block = self.module()
        assert block is not None
        modules = _torch.all_modules(block)

        record = _Record(self, modules, args, kwargs)
        saved = SavedCall(self.name, self._context.pool, record.run_again, self._note_drop)
        collectives = _torch.count_user_collectives()
        edits = self._count_edits()
        inspecting: contextlib.AbstractContextManager[list[str]]
        inspecting = contextlib.nullcontext([]) if self._is_inspected else inspection.inspected(modules)
        with inspecting as reasons:
            _torch.push_saved_hooks(saved.pack, saved.unpack)
            try:
                output = call(*args, **kwargs)
            finally:
                _torch.pop_saved_hooks()
        record.random_states.forget_unused()
        record.module_states.replace_changed_objects()
        self._nested = record.module_states.reusable()
        if not self._is_inspected:
            self._note_constants(record.module_states)
            self._is_inspected = True

        self.was_dropped = False
        reason = next(iter(reasons), None) or record.what_has_changed()
        if reason:
            self._leave_alone(reason)
        elif self._count_edits() != edits:
            self._leave_alone("its call changes one of its weights")
        elif self._context.config.recompute is True:
            saved.drop()
        elif _torch.count_user_collectives() != collectives:
            # The block ran a collective, so all ranks must recompute it or none, whatever room each one has. With
            # SyncBatchNorm all do: its backward has a collective too, so every rank's backward reaches the block.
            if any(isinstance(module, nn.SyncBatchNorm) for module in modules):
                saved.drop()
            else:
                self._leave_alone("it runs a collective, which every rank would have to repeat")
        else:
            held_elsewhere = record.arguments.storages.union(map(_torch.storage_id, tensors_in(output)))
            with self._context, _torch.internal_ops():
                saved.keep_or_drop(held_elsewhere)
        return output

    def _note_drop(self) -> None:
        self.was_dropped = True

    def _note_constants(self, states: ModuleStates) -> None:
        """Remember the large buffers that the call has left as they were, such as masks and packed weights."""
        for buffer in states.unchanged_buffers():
            if buffer.numel() > _SMALL_BUFFER:
                self._constants[id(buffer)] = buffer

    def _leave_alone(self, reason: str) -> None:
        self.left_alone_because = reason
        if self._context.group.rank == 0:
            logging.getLogger("ignite_zero").warning("%r is not recomputed, because %s.", self.name, reason)

    def _versions(self) -> list[int]:
        """Return numbers that change when one of the block's weights or constant buffers does."""
        return [*map(Member.version, self._members), *map(_torch.version, self._constants.values())]

    def _count_edits(self) -> int:
        """Return a number that also rises with an edit of a weight through its alias or its ``.data``."""
        count = 0
        for member in self._members:
            count += member.changes + member.edits.data_version()
        return count


class _Record:
    """All that is needed to make one call of a block again."""

    def __init__(self, recomputer: Recomputer, modules: list[nn.Module], args: Args, kwargs: Kwargs) -> None:
        self._recomputer = recomputer
        self._call = recomputer.inner_call()
        self._versions = recomputer._versions()
        self._modes = Modes(recomputer._context.device)
        self.arguments = Arguments(args, kwargs, _torch.top_saved_hooks())
        with _torch.internal_ops():
            self.module_states = ModuleStates(modules, recomputer._constants, recomputer._counters, recomputer._nested)
        self.random_states = RandomStates(recomputer._random_sources + self.module_states.random_sources)

    def what_has_changed(self) -> str | None:
        """Return why a second call would give another result, or ``None`` if it would not."""
        if self.arguments.have_changed():
            return "one of its inputs is changed in place"
        versions = self._recomputer._versions()
        if versions[: len(self._versions)] != self._versions:  # the first call adds the constant buffers
            return "one of its weights or large buffers is changed in place"
        if self.module_states.have_changed():
            return "a tensor in one of its attributes is changed in place"
        return None

    def run_again(self) -> None:
        reason = self.what_has_changed()
        if reason:
            raise RuntimeError(
                f"{self._recomputer.name!r} cannot be recomputed, because {reason} between its forward and its "
                "backward. Make that change after backward or on a clone(), or leave recompute out."
            )
        args, kwargs = self.arguments.load()
        with self._modes.restored(), self.module_states.restored(), self.random_states.restored():
            self._call(*args, **kwargs)


def _is_recomputed_already() -> bool:
    """Return whether a checkpoint around the running code will run it again, or is doing so now."""
    if _torch.backward_id() != -1 or inspection.is_in_torch_checkpoint():
        return True
    hooks = innermost_foreign_hooks()
    return hooks is not None and getattr(hooks[0], "__module__", None) == SavedCall.__module__


def _keep_the_call(module: nn.Module, args: Args) -> None:
    """Do nothing. Where a module has no hook, ``torch.compile`` goes straight to its ``forward``, past the wrapper."""


def install(model: nn.Module, context: ChunkContext) -> list[Recomputer]:
    """Wrap the blocks of ``model``, in place of any earlier wrappers, and return the new ones."""
    for module in _torch.all_modules(model):
        _torch.remove_call_wrappers(module, Recomputer)
    counters = CallCounters(map(type, model.modules()))
    return [Recomputer(place, context, counters) for place in select_blocks(model)]


def recomputers_of(model: nn.Module) -> list[Recomputer]:
    wrappers = map(_torch.call_wrapper_of, model.modules())
    return [wrapper for wrapper in wrappers if isinstance(wrapper, Recomputer)]
