"""A pickled sharded model names the library's hooks, so those names must stay where they are."""

import pickle
from pathlib import Path

import pytest
import torch

from tests.support.marks import on_ranks
from tests.support.truth import TIGHT, Net, Pair, batch, seeded

STORED = Path(__file__).with_name("stored")  # pickle.dumps(zero.shard(seeded(Net), precision=..., **TIGHT)) at d9b6212


@on_ranks(2)
def test_a_model_that_a_release_has_pickled_computes_as_before():
    model = pickle.loads((STORED / "stage-3.pickle").read_bytes())
    assert torch.equal(model(batch(0, 0)), seeded(Net)(batch(0, 0)))


@pytest.mark.parametrize("name", ["stage-3.pickle", "stage-3-bf16.pickle"])
@on_ranks(2)
def test_a_model_that_a_release_has_pickled_loads_and_trains(name):
    model = pickle.loads((STORED / name).read_bytes())
    plain = seeded(Net)
    torch.testing.assert_close(model.state_dict(), plain.state_dict(), atol=0, rtol=0)
    Pair.of(plain, model, **TIGHT).train().check()
