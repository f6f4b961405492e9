"""Activations that were parked on the host come back as they were saved."""

import pytest
import torch
from torch import nn

from tests.support.marks import on_ranks
from tests.support.truth import TIGHT, Pair, batch

VIEWS = {
    "half of each row": lambda tensor: tensor[:, :32],
    "rows with padding": lambda tensor: tensor[:, :61],
    "every other column": lambda tensor: tensor[:, ::2],
    "transposed slice": lambda tensor: tensor[8:, 32:].t(),
    "a dimension of one": lambda tensor: tensor.as_strided((32, 1, 64), (64, 7, 1)),
    "overlapping windows": lambda tensor: tensor.unfold(1, 8, 4),
}


class SquareForStrides(torch.autograd.Function):
    """Its backward is built for the strides that its forward has seen, as a compiled kernel is."""

    @staticmethod
    def forward(ctx, values):
        ctx.save_for_backward(values)
        ctx.strides = values.stride()
        return values.square()

    @staticmethod
    def backward(ctx, gradient):
        (values,) = ctx.saved_tensors
        assert values.stride() == ctx.strides
        return 2 * gradient * values


class SavesAView(nn.Module):
    def __init__(self, view):
        super().__init__()
        self.view = view
        self.projection = nn.Linear(8, 64)

    def forward(self, inputs):
        return SquareForStrides.apply(VIEWS[self.view](self.projection(inputs))).mean()


@pytest.mark.parametrize("view", VIEWS)
@on_ranks(1, devices=["sim"])
def test_a_parked_activation_keeps_its_strides(view):
    def loss(model, step, of_rank):
        return model(batch(step, of_rank, 32, 8).to(model.projection.weight.device))

    Pair(lambda: SavesAView(view), device="sim", offload_activations=True, **TIGHT).train(2, loss).check()
