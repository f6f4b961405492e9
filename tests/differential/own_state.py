"""State that is never sharded and differs by rank. A checkpoint must bring each rank its own back."""

import copy

import torch
from torch import nn

from tests.support.ranks import rank
from tests.support.truth import batch


class Queue(nn.Module):
    """A module with a weight, and a buffer that may change in size."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(3))
        self.register_buffer("queue", torch.zeros(3))

    def load_state_dict(self, state):
        self.queue = torch.empty(state["queue"].shape)
        return super().load_state_dict(state)


class History:
    """An object that is no module, with a number and a list that may change in length."""

    def __init__(self):
        self.state = {"seen": 0, "rows": []}

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


class OwnState:
    """The objects, and the state that they must have.

    Attributes:
        expected: a copy of their state, which no load touches.
    """

    def __init__(self):
        self.objects = {"queue": Queue(), "history": History()}
        self.expected = copy.deepcopy(self._state())

    def _state(self):
        return {name: holder.state_dict() for name, holder in self.objects.items()}

    def differ(self, what, size, seed):
        """Change some state in this rank's own way."""
        if what == "buffer":
            self.objects["queue"].queue = batch(seed, rank(), size + rank())
        elif what == "weight":
            self.objects["queue"].weight.data = batch(seed, rank(), 3)
        else:  # rank 0 has no rows
            rows = [batch(seed + row, rank(), size) for row in range(rank())]
            self.objects["history"].state = {"seen": seed + rank(), "rows": rows}
        self.expected = copy.deepcopy(self._state())

    def check(self):
        torch.testing.assert_close(self._state(), self.expected, atol=0, rtol=0)
