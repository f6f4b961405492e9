"""Noticing a backward that has reached no sharded model on this rank, as when its loss is a constant.

No hook runs in such a backward, so the rank does not know that the others have gradients for it. But autograd numbers
all backwards of a process. So a *probe*, which is a backward through one scalar, tells how many there have been.
"""

import functools

import torch
from torch import Tensor

from ignite_zero import _torch
from ignite_zero._comm.coordinator import Coordinator


class _Backwards:
    """The backwards of this process."""

    accounted_for = 0  # the backwards that have reached a sharded model, and the probes
    number_of_probe = 0  # autograd's number for the latest probe


def note_backward() -> None:
    """Count a backward that has reached a sharded model."""
    _Backwards.accounted_for += 1


@functools.cache
def _probe() -> tuple[Tensor, Tensor]:
    """Return a leaf that notes the number of each backward through it, and a gradient for it."""

    def note_number(gradient: Tensor) -> None:
        _Backwards.number_of_probe = _torch.backward_id()

    leaf = torch.zeros((), device="cpu", requires_grad=True)
    leaf.register_hook(note_number)
    return leaf, torch.zeros((), device="cpu")


def _count_idle_backwards() -> int:
    """Return how many backwards of this process have reached no sharded model."""
    with _torch.internal_ops():
        _torch.bare_backward(*_probe())
    note_backward()
    return _Backwards.number_of_probe - _Backwards.accounted_for


class IdleBackwards:
    """Counts the backwards that have reached no sharded model, since one model's last clearing or rendezvous."""

    def __init__(self, coordinator: Coordinator) -> None:
        self._before = _count_idle_backwards()
        coordinator.rendezvous_listeners.add(self)

    def note_rendezvous(self) -> None:
        """Forget the idle backwards so far. This rank has served the others' backwards on its way to the rendezvous.

        If ``Schedule.catch_up`` went to a fence for them later, inside the step, no other rank would come.
        """
        if _torch.backward_id() == -1:
            self.take()

    def take(self) -> int:
        """Return how many idle backwards there have been since the last call."""
        before = self._before
        self._before = _count_idle_backwards()
        return self._before - before
