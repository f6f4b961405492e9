"""The tensors that autograd has saved in one call of a block. See Note [Activations are a cache]."""

from __future__ import annotations

import contextlib
import itertools
import weakref
from collections.abc import Callable, Container

import torch
from torch import Tensor

from ignite_zero import _torch
from ignite_zero._memory.policy import Reluctance
from ignite_zero._memory.pool import MemoryPool
from ignite_zero._memory.tiers import DEVICE
from ignite_zero._tensors.handles import resident_parameters

_FAR_AHEAD = float(1 << 50)  # moments
_numbers = itertools.count()


class _HasAllTensors(Exception):
    """Ends a second call early, since what follows the last saved tensor is not needed."""


class _SavedTensor:
    """What a node of the graph holds in the place of a tensor."""

    __slots__ = ("call", "tensor", "version", "__weakref__")

    def __init__(self, call: SavedCall, tensor: Tensor) -> None:
        self.call = call
        self.tensor: Tensor | None = tensor.detach()  # or a saved output would hold its own graph
        self.version = _torch.version(tensor)


class SavedCall:
    """The saved tensors of one call, with the means to compute them again. The graph owns it; the pool may evict it.

    Args:
        name: the block's name.
        run_again: makes the call a second time.
        on_drop: called when the tensors are dropped.
    """

    reluctance = Reluctance.ACTIVATIONS
    uncached_bytes = 0

    def __init__(
        self, name: str, pool: MemoryPool, run_again: Callable[[], object], on_drop: Callable[[], None]
    ) -> None:
        self._name = name
        self._pool = pool
        self._run_again = run_again
        self._on_drop = on_drop
        self._number = next(_numbers)
        self._saved: list[weakref.ref[_SavedTensor]] = []
        self._layouts: list[tuple[torch.Size, torch.dtype]] = []
        self._is_dropped = False
        self._counted_bytes = 0  # those that the pool counts as the library's

    @_torch.never_compiled
    def pack(self, tensor: Tensor) -> _SavedTensor:
        saved = _SavedTensor(self, tensor)
        self._saved.append(weakref.ref(saved))
        self._layouts.append((tensor.shape, tensor.dtype))
        return saved

    @staticmethod
    @_torch.never_compiled
    def unpack(saved: _SavedTensor) -> Tensor:
        call = saved.call
        if call._counted_bytes:
            call._stop_counting()
        if saved.tensor is None:
            call._recompute()
        tensor = saved.tensor
        assert tensor is not None
        if _torch.version(tensor) != saved.version:  # hooks turn autograd's own check off
            raise RuntimeError(
                "one of the variables needed for gradient computation has been modified by an inplace operation: a "
                f"tensor of shape {tuple(tensor.shape)} in {call._name!r}. Use the operator without the underscore."
            )
        if call._is_dropped:  # with retain_graph=True, all blocks would otherwise end up with their tensors
            saved.tensor = None
        return tensor

    def keep_or_drop(self, held_elsewhere: Container[int]) -> None:
        """Keep the tensors if the pool has room. Dropping would not free the storages that are ``held_elsewhere``."""
        sizes = {}
        for saved in self._still_saved():
            storage = _torch.storage_id(saved.tensor) if saved.tensor is not None else 0
            if saved.tensor is not None and storage and storage not in held_elsewhere:
                sizes[storage] = 0 if storage in resident_parameters else saved.tensor.untyped_storage().nbytes()
        nbytes = sum(sizes.values())
        if not nbytes:
            return
        if self._pool.admit_activations(self, nbytes):
            self._counted_bytes = nbytes
        else:
            self.drop()

    def drop(self) -> None:
        """Free the tensors."""
        for saved in self._still_saved():
            saved.tensor = None
            self._is_dropped = True
        self._stop_counting()
        if self._is_dropped:
            self._on_drop()

    def _still_saved(self) -> list[_SavedTensor]:
        found = [reference() for reference in self._saved]
        return [saved for saved in found if saved is not None]

    def _stop_counting(self) -> None:
        """Take the tensors out of the pool's books. From backward's first use on, they cannot be evicted."""
        if self._counted_bytes:
            self._pool.count(DEVICE, "activations", -self._counted_bytes)
            self._counted_bytes = 0

    __del__ = _stop_counting

    def _recompute(self) -> None:
        positions = itertools.count()
        count = len(self._layouts)

        @_torch.never_compiled
        def refill(tensor: Tensor) -> Tensor:
            position = next(positions)
            if position >= count or (tensor.shape, tensor.dtype) != self._layouts[position]:
                raise self._not_repeatable()
            detached = tensor.detach()
            saved = self._saved[position]()
            if saved is not None:
                saved.tensor = detached
                saved.version = _torch.version(tensor)
            if position + 1 == count:
                raise _HasAllTensors
            return detached

        hooks = torch.autograd.graph.saved_tensors_hooks(refill, _as_it_is)
        with contextlib.suppress(_HasAllTensors), _torch.profiled("ignite_zero::recompute", self._name), hooks:
            self._run_again()
            raise self._not_repeatable()

    def _not_repeatable(self) -> RuntimeError:
        return RuntimeError(
            f"{self._name!r} ran other operators when it was recomputed than in the forward, so it depends on state "
            "that has changed since. Pass that state as an argument or keep it in a buffer, or leave recompute out."
        )

    # As an ``Evictable``

    def next_use(self) -> float:
        """Return a distance that is larger for an earlier call, which backward will reach later."""
        return _FAR_AHEAD - self._number

    def can_evict(self, tier: str) -> bool:
        return tier == DEVICE and self._counted_bytes > 0

    def evict(self, tier: str) -> None:
        self.drop()


def _as_it_is(tensor: Tensor) -> Tensor:
    return tensor
