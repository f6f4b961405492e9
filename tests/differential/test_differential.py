"""Random programs on real ranks against plain PyTorch. ``python -m tests.differential`` runs many more."""

import json
from pathlib import Path
from unittest import mock

import pytest

from ignite_zero._sharding.chunk import Chunk
from ignite_zero._sharding.gradients import Gradients
from tests.differential.search import check, search

SHRUNK = json.loads(Path(__file__).with_name("shrunk.json").read_text())


def test_random_programs_equal_plain_pytorch(ranks, tmp_path):
    outcomes = search(ranks, tmp_path, count=120, seed=0)
    assert outcomes[None] > 0.9 * outcomes.total()  # few end in a named error


def test_an_edit_while_a_rank_is_a_backward_ahead_raises(ranks, tmp_path):
    layer = {"kind": "linear", "recompute": None}
    program = {
        "ranks": 2,
        "precision": None,
        "model": {"layers": [layer, layer], "ties": [], "frozen": [], "optimizer": "sgd"},
        "settings": {"stage": 3, "chunk_size": 1, "transport": "shared", "param_persistence_threshold": 0},
        "operations": [["constant_loss", [[0]], 0, []], ["backward", [[[0]]], False], ["edit", 0, "scale"], ["step"]],
    }
    assert check(ranks, tmp_path, program) == "was edited on some ranks only"


@pytest.mark.parametrize("name", SHRUNK)
def test_a_program_that_has_found_a_fault(ranks, tmp_path, name):
    assert check(ranks, tmp_path, SHRUNK[name]) is None


def edits_do_not_reach_the_shard():
    return mock.patch.object(Chunk, "keep_edit", lambda *_, **__: None)


def unused_parameters_get_zeros():
    def reduce(self, members, *args, original=Gradients.reduce):
        return original(self, members | self.trainable(), *args)

    return mock.patch.object(Gradients, "reduce", reduce)


def a_reduce_drops_the_sum_so_far():
    def reduce(self, *args, original=Gradients.reduce):
        self.reduced = 0
        return original(self, *args)

    return mock.patch.object(Gradients, "reduce", reduce)


@pytest.mark.sweep(1)
@pytest.mark.parametrize(
    "fault", [edits_do_not_reach_the_shard, unused_parameters_get_zeros, a_reduce_drops_the_sum_so_far]
)
def test_a_fault_that_is_put_in_is_found(ranks, tmp_path, fault):
    with pytest.raises(AssertionError, match="not close|No comparison pair|None mismatch|keys of the mappings"):
        search(ranks, tmp_path, count=300, seed=0, fault=fault, shrink=False)
