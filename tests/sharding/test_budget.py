"""The budgets and the estimate agree on what a model needs."""

import gc

import pytest
import torch
from torch import nn

import ignite_zero as zero
from ignite_zero._cli.estimate.holdings import predict
from tests.support.marks import on_ranks


def network():
    return nn.Sequential(*(nn.Linear(64, 64) for _ in range(8)))


@pytest.mark.parametrize(
    "settings",
    [
        {"stage": 1},
        {"stage": 2, "precision": "bf16", "offload_optimizer": "cpu"},
        {"stage": 3},
        {"stage": 3, "offload_params": "cpu"},
        {"stage": 3, "precision": "bf16", "offload_params": "cpu", "offload_optimizer": "cpu"},
    ],
    ids=str,
)
@on_ranks(2, stages=(), devices=["sim"], check_races=False)
def test_the_smallest_budget_is_the_estimate(settings):
    def wrap(**budget):
        gc.collect()
        model = network()
        zero.ZeroOptimizer(model, torch.optim.AdamW(model.parameters()), config, **budget).destroy(keep_weights=False)

    config = zero.ZeroConfig(device="sim", chunk_size=4200, param_persistence_threshold=0, **settings)
    state, buffers, _ = predict(network(), config, ranks=2, states=2)
    optional = 0
    if config.stage == 1:  # the gradient that no_sync() would keep
        optional = 4 * sum(parameter.numel() for parameter in network().parameters())
    for tier, needed in ((state + buffers) - type(state)(device=optional)).items():
        wrap(**{f"{tier}_memory": needed})
        with pytest.raises(MemoryError, match=f"{needed:,} bytes"):
            wrap(**{f"{tier}_memory": needed - 1})
