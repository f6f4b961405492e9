"""Rank 0 alone takes the optimizer's state, as it does under DDP."""

import gc

import pytest
import torch.distributed as dist

from tests.support.marks import on_ranks
from tests.support.ranks import rank
from tests.support.truth import STAGES, Pair, small_net


@on_ranks(2, stages=[2, 3])
def test_rank_0_takes_the_state_while_the_others_wait_in_a_barrier(settings):
    pair = Pair(small_net, timeout=30, **settings).train(2)
    if rank() == 0:
        pair.check()
    dist.barrier()
    pair.train(1, start=2).check()


@pytest.mark.parametrize("in_a_cycle", [False, True])
@on_ranks(2)
def test_rank_0_takes_the_state_after_the_others_have_dropped_their_optimizer(in_a_cycle):
    def training():
        pair = Pair(small_net, timeout=30, **STAGES[3]).train(2)
        if in_a_cycle:
            pair.itself = pair
        if rank() == 0:
            pair.check()

    training()
    gc.collect()
    dist.barrier()
