import sys

import pytest
import torch
from torch import nn

import ignite_zero as zero
from tests.support.memory import resident
from tests.support.ranks import Ranks

MIB = 1 << 20


def holes_are_returned():
    model = nn.Linear(4, 4)
    optimizer = zero.ZeroOptimizer(model, torch.optim.SGD(model.parameters(), lr=0.1))

    def step():
        model(torch.ones(4)).sum().backward()
        optimizer.step()

    step()
    before = resident()
    tensors = [torch.ones(16_000) for _ in range(1000)]  # too small to be mapped one by one
    del tensors[:-1]  # the last one keeps the heap from shrinking
    assert resident() > before + 40 * MIB
    step()
    assert resident() < before + 10 * MIB


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_step_returns_the_holes_that_it_leaves_in_the_heap():
    with Ranks(1) as ranks:
        ranks.run(holes_are_returned)
