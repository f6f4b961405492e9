"""The private torch APIs that have no substitute."""

import runpy
from unittest import mock

import pytest
import torch

from ignite_zero import _torch
from ignite_zero._sharding.lazy import FileTensor


def test_each_view_counts_as_a_user_of_its_storage():
    tensor = torch.zeros(4)
    assert _torch.is_sole_user(tensor)
    alone = _torch.storage_users(tensor)
    view = tensor[1:]
    assert _torch.storage_users(tensor) == alone + 1
    assert not _torch.is_sole_user(tensor)
    del view
    assert _torch.storage_users(tensor) == alone


def test_a_write_through_data_is_noticed_and_moves_no_memory_and_a_read_is_not():
    tensor = torch.zeros(4)
    address = tensor.data_ptr()
    _torch.mark_unwritten(tensor)
    tensor.sum()
    assert _torch.is_unwritten(tensor)
    tensor.data[1:].add_(1)
    assert not _torch.is_unwritten(tensor)
    assert tensor.data_ptr() == address


def test_a_tensor_without_storage_cannot_become_the_data_of_a_plain_one():
    plain = torch.zeros(4)
    with pytest.raises(RuntimeError, match="no memory here"):
        plain.data = FileTensor((4,), torch.float32, lambda start, stop: torch.ones(stop - start))
    assert plain.sum() == 0


def test_a_torch_on_which_that_cannot_be_refused_is_not_supported():
    broken = mock.patch.object(torch.library, "Library", side_effect=RuntimeError("no such dispatch key"))
    with broken, pytest.raises(ImportError, match="does not support torch .*no such dispatch key"):
        _torch.tensors._guard_data_assignment()


def test_a_torch_that_lacks_a_private_name_is_refused_on_import(monkeypatch):
    monkeypatch.delattr(torch._C, "_will_engine_execute_node")
    with pytest.raises(ImportError, match="does not support torch .*_will_engine_execute_node"):
        runpy.run_path(_torch.autograd.__file__)
