import sys

import pytest
import torch
from torch import nn

import ignite_zero as zero
from tests.support.marks import on_ranks
from tests.support.memory import resident

MIB = 1 << 20


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@on_ranks(1, fresh=True)
def test_a_step_returns_the_holes_that_it_leaves_in_the_heap():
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
