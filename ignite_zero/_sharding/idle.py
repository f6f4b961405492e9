"""Noticing a backward that has reached no sharded model on this rank, as when its loss is a constant.

No hook runs in such a backward, so the rank does not know that the others have gradients for it. But autograd numbers
all backwards of a process, and a backward through one number tells how many there have been.
"""

import torch

from ignite_zero import _torch


class _Backwards:
    """The backwards of this process."""

    accounted_for = 0  # those that reached a sharded model, and those that were run here to count


def note_backward() -> None:
    """Count a backward that has reached a sharded model."""
    _Backwards.accounted_for += 1


def _count_idle_backwards() -> int:
    numbers = []
    with _torch.internal_ops():
        leaf = torch.zeros((), device="cpu", requires_grad=True)
        leaf.register_hook(lambda _: numbers.append(_torch.backward_id()))
        leaf.backward()
    note_backward()
    return numbers[0] - _Backwards.accounted_for


class IdleBackwards:
    """Counts such backwards since one model's gradients were last cleared."""

    def __init__(self) -> None:
        self._before = 0
        self._asked: set[object] = set()  # the parameters whose gradients have been looked for since the last count
        self.restart()

    def restart(self) -> None:
        self._before = _count_idle_backwards()
        self._asked.clear()

    def take(self, parameter: object) -> int:
        """Return how many there have been since the last call. A loop over all parameters has them counted once."""
        is_same_loop = bool(self._asked) and parameter not in self._asked
        before = self._before
        if not is_same_loop:
            self.restart()
        self._asked.add(parameter)
        return self._before - before
