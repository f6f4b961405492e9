"""Saving conjugates, subclasses of Tensor, 8-bit floats, and the keys that an optimizer adds to its state."""

import math
import os

import pytest
import torch
from ignite.engine import Engine
from torch import nn

import ignite_zero as zero
from tests.support.checkpoints import Holder


class Annotated(torch.Tensor):
    """A subclass with ordinary memory, like MONAI's MetaTensor."""


class Lookahead(torch.optim.SGD):
    def __init__(self, parameters):
        super().__init__(parameters, lr=0.1)
        self.slow_weights = torch.ones(2)

    def state_dict(self):
        return {**super().state_dict(), "slow_weights": self.slow_weights}


def save_at(checkpoint, iteration):
    engine = Engine(lambda engine, batch: None)
    engine.state.iteration = iteration
    checkpoint(engine)


@pytest.mark.parametrize("asynchronous", [False, True])
def test_a_conjugate_is_not_taken_for_a_tied_tensor(asynchronous, tmp_path):
    kernel = torch.randn(100, dtype=torch.complex64)
    state = {"kernel": kernel, "conjugate": kernel.conj(), "imaginary": kernel.imag, "negated": kernel.conj().imag}
    saver = zero.ShardedSaver(tmp_path, asynchronous=asynchronous)
    checkpoint = zero.Checkpoint({"filters": Holder(state)}, saver)
    save_at(checkpoint, 1)
    saver.wait()

    loaded = Holder()
    zero.Checkpoint.load_objects({"filters": loaded}, checkpoint.last_checkpoint)
    torch.testing.assert_close(dict(loaded.state), state, rtol=0, atol=0)


@pytest.mark.parametrize(
    "convert",
    [
        lambda tensor: tensor.as_subclass(Annotated),
        lambda tensor: tensor.to(torch.float8_e4m3fn),
        lambda tensor: tensor.to(torch.float8_e5m2),
    ],
    ids=["subclass", "e4m3", "e5m2"],
)
def test_nan_in_an_unusual_tensor_replaces_no_checkpoint(convert, tmp_path):
    average = Holder({"shadow": convert(torch.tensor([1.0, -2.0]))})
    checkpoint = zero.Checkpoint({"average": average}, tmp_path)
    save_at(checkpoint, 1)
    save_at(checkpoint, 2)
    average.state = {"shadow": convert(torch.tensor([1.0, math.nan]))}
    with pytest.warns(UserWarning, match="average.shadow holds NaN"):
        save_at(checkpoint, 3)
    assert os.listdir(tmp_path) == ["average_2.pt"]


def test_nan_under_an_optimizers_own_key_replaces_no_checkpoint(tmp_path):
    optimizer = Lookahead(nn.Linear(2, 2).parameters())
    checkpoint = zero.Checkpoint({"optimizer": optimizer}, tmp_path)
    save_at(checkpoint, 1)
    optimizer.slow_weights[0] = math.nan
    with pytest.warns(UserWarning, match="optimizer.slow_weights holds NaN"):
        save_at(checkpoint, 2)
    assert os.listdir(tmp_path) == ["optimizer_1.pt"]
