"""A ceiling on the Python calls that a steady stage-3 step makes for each block. On fast GPUs they bound the step."""

import sys

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.testing._internal.distributed.fake_pg import FakeStore

import ignite_zero as zero
from tests.support.ranks import Ranks

WIDTH = 32
MOST_CALLS = {"step": 1000, "clipping": 247}  # FSDP2 makes about 1,670 and 247


class Scale(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(WIDTH))

    def forward(self, x):
        return self.weight * nn.functional.rms_norm(x.float(), (WIDTH,)).to(x.dtype)


class Projections(nn.Module):
    def __init__(self, count):
        super().__init__()
        for index in range(count):
            self.add_module(str(index), nn.Linear(WIDTH, WIDTH, bias=False))

    def forward(self, x):
        for projection in self._modules.values():
            x = x * projection(x).tanh()
        return x


class Layer(nn.Module):
    """Like a Llama's, it has seven sharded matrices in two groups, and two norms that stay whole."""

    def __init__(self):
        super().__init__()
        self.first_norm = Scale()
        self.attention = Projections(4)
        self.second_norm = Scale()
        self.mlp = Projections(3)

    def forward(self, x):
        x = x + self.attention(self.first_norm(x))
        return x + self.mlp(self.second_norm(x))


def calls_in(action):
    events = []
    sys.setprofile(lambda frame, event, argument: events.append(event))
    action()
    sys.setprofile(None)
    return events.count("call")


def calls_of_a_steady_step(depth):
    model = nn.Sequential(nn.Embedding(8, WIDTH), *(Layer() for _ in range(depth)))
    layer = 7 * WIDTH**2
    sizes = {"chunk_size": layer, "max_live_parameters": 3 * layer, "param_persistence_threshold": WIDTH}
    optimizer = zero.ZeroOptimizer(model, torch.optim.AdamW(model.parameters()), stage=3, precision="bf16", **sizes)

    def forward_and_backward():
        optimizer.zero_grad()
        model(torch.zeros(4, dtype=torch.long)).float().mean().backward()

    for _ in range(5):
        step = calls_in(forward_and_backward)
        clipping = calls_in(lambda: nn.utils.clip_grad_norm_(model.parameters(), 1.0))
        step += calls_in(optimizer.step)
    return {"step": step, "clipping": clipping}


def calls_for_each_block():
    """Return the counts of rank 0 of eight fake ranks, which take NCCL's path through the library."""
    dist.destroy_process_group()
    dist.init_process_group("fake", rank=0, world_size=8, store=FakeStore())
    shallow = calls_of_a_steady_step(8)
    deep = calls_of_a_steady_step(16)
    return {part: (deep[part] - shallow[part]) / 8 for part in MOST_CALLS}


@pytest.fixture(scope="module")
def counts():
    with Ranks(1) as own_process:
        return own_process.run(calls_for_each_block)[0]


@pytest.mark.parametrize("part", MOST_CALLS)
def test_a_block_takes_few_python_calls(counts, part):
    assert 0 < counts[part] <= MOST_CALLS[part]
