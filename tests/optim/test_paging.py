"""A paged optimizer of bitsandbytes keeps no second copy of its state in managed memory."""

import warnings

import pytest
import torch

import ignite_zero as zero
from tests.support.truth import Net, assert_same_weights, net_loss, seeded

bitsandbytes = pytest.importorskip("bitsandbytes")


def large_enough_to_page():
    return Net(1, 400)


@pytest.fixture
def managed_buffers(monkeypatch):
    """The buffers that bitsandbytes keeps for ever. It is made to page on the CPU as it does on a GPU."""
    kept = []
    functional = bitsandbytes.functional
    monkeypatch.setattr(bitsandbytes.optim.optimizer, "_PAGED_DEVICE_TYPES", ("cpu",), raising=False)
    monkeypatch.setattr(functional, "get_paged", lambda *shape, dtype, device: torch.empty(shape, dtype=dtype))
    monkeypatch.setattr(functional, "fill", torch.Tensor.fill_)
    monkeypatch.setattr(functional.GlobalPageManager.get_instance(), "paged_tensors", kept)
    return kept


def train(model, optimizer):
    for step in range(2):
        optimizer.zero_grad()
        net_loss(model, step, 0).backward()
        optimizer.step()


def test_no_managed_buffer_is_made_and_the_weights_are_the_same(managed_buffers):
    model = seeded(large_enough_to_page)
    with pytest.warns(UserWarning, match="PagedAdamW8bit does not page.*offload_optimizer"):
        optimizer = zero.ZeroOptimizer(model, bitsandbytes.optim.PagedAdamW8bit(model.parameters()))
    train(model, optimizer)
    assert not managed_buffers

    plain = seeded(large_enough_to_page)
    train(plain, bitsandbytes.optim.PagedAdamW8bit(plain.parameters()))
    assert managed_buffers
    assert_same_weights(model, plain)


def test_with_offload_there_is_no_warning_and_destroy_turns_paging_on_again():
    model = Net()
    paged = bitsandbytes.optim.PagedAdamW8bit(model.parameters())
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*does not page")
        optimizer = zero.ZeroOptimizer(model, paged, offload_optimizer="cpu")
    assert not paged.is_paged
    optimizer.destroy()
    assert paged.is_paged
