"""Under ``precision``, inputs in fp32 are cast where they meet 16-bit weights."""

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import ignite_zero as zero
from tests.support.marks import on_ranks
from tests.support.truth import batch, seeded, sgd


class Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return x @ weight

    @staticmethod
    def backward(ctx, gradient):
        x, weight = ctx.saved_tensors
        return gradient @ weight.t(), x.t() @ gradient


class Mixer(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(8, 8)

    def forward(self, x, adjacency, penalties):
        x = adjacency @ self.linear(x)
        penalties.append(x.float().square().mean())
        return nn.functional.layer_norm(x.float(), (8,), self.linear.bias + 1)


class Denoiser(nn.Module):
    """It has a weight of its own, and 16 bits would turn its timestep of 999 into 1000."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(8, 8) / 3)
        self.mixer = Mixer()

    def forward(self, inputs, penalties):
        angles = inputs["times"][:, None] @ torch.exp(-torch.arange(4.0) / 2)[None]
        x = Product.apply(torch.cat([angles.sin(), angles.cos()], 1), self.weight)
        return checkpoint(self.mixer, x, inputs["adjacency"], penalties, use_reentrant=False)


def gradients(model):
    penalties = []
    times = torch.tensor([999.0, 937.0, 833.0, 625.0])
    output = model({"times": times, "adjacency": batch(0, 0, 4, 4)}, penalties).float()
    (output.sin().mean() + penalties[0]).backward()
    assert not torch.overrides._get_current_function_mode_stack()
    return [output, *(parameter.grad.clone() for parameter in model.parameters())]


@on_ranks(2, stages=[2, 3])
def test_inputs_keep_their_precision_until_an_operator_needs_less(settings):
    model = seeded(Denoiser)
    with zero.ZeroOptimizer(model, sgd(model.parameters()), precision="bf16", **settings):
        torch.testing.assert_close(gradients(model), gradients(seeded(Denoiser)), atol=0.05, rtol=0.03)


class Scale(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.ones(8))

    def forward(self, x):
        return x * self.gain


class WidensInside(nn.Module):
    """Its input is whole numbers. The positions in its grid need more than 16 bits."""

    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(400, 8)
        self.scale = Scale()
        self.register_buffer("positions", torch.randn(8))
        self.register_buffer("grid", torch.rand(1, 5, 5, 2))

    def forward(self, tokens):
        image = nn.functional.linear(self.scale(self.embedding(tokens) + self.positions), self.embedding.weight)
        return nn.functional.grid_sample(image[None, None], self.grid, align_corners=True)


def test_fp32_that_comes_from_a_buffer_is_cast_as_late():
    plain = seeded(WidensInside)
    model = zero.shard(seeded(WidensInside), precision="bf16")
    torch.testing.assert_close(model(torch.arange(4)), plain(torch.arange(4)), atol=0.1, rtol=0.02)


class Compiled(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(1, 4))

    def forward(self, times):
        return times.sin()[:, None] @ self.weight


def test_a_compiled_model_casts_as_late_and_errors_stay_errors():
    plain = seeded(Compiled)
    model = seeded(Compiled)
    times = torch.tensor([999.0, 937.0])
    with zero.ZeroOptimizer(model, sgd(model.parameters()), precision="bf16"):
        torch.testing.assert_close(
            torch.compile(model, backend="eager")(times).float(), plain(times), atol=0.02, rtol=0
        )
        with pytest.raises(RuntimeError, match="cannot be multiplied|size"):
            model(torch.ones(2, 3))
    assert not torch.overrides._get_current_function_mode_stack()
