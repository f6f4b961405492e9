"""What is not finite replaces no good checkpoint, and what is meant to be infinite stops no save."""

import math

import numpy
import pytest
import torch
import torch.distributed as dist
from ignite.engine import Engine
from torch import nn

import ignite_zero as zero
from tests.support.awkward import SHARD_ALL
from tests.support.checkpoints import Holder, listing, save, saver
from tests.support.logs import no_warnings
from tests.support.marks import both_savers, on_ranks


@pytest.mark.parametrize(("kind", "stage", "value"), [("disk", None, math.nan), ("sharded", 3, math.inf)])
@on_ranks(2)
def test_a_frozen_weight_that_has_been_spoiled_is_not_saved(kind, stage, value, tmp_path):
    torch.manual_seed(0)
    average = nn.Linear(20, 20).requires_grad_(False)
    if stage:
        zero.shard(average, stage=stage, **SHARD_ALL)
    checkpoint = zero.Checkpoint({"average": average}, saver(kind, tmp_path))
    save(checkpoint, 1)
    average.weight[-1, -1] = value
    with pytest.warns(UserWarning, match="average.weight holds NaN or infinity"):
        save(checkpoint, 2)
    assert listing(tmp_path) == ["average_1.pt"]


def test_a_frozen_weight_that_is_spoiled_before_the_first_save_is_not_saved(tmp_path):
    average = nn.Linear(2, 2).requires_grad_(False)
    checkpoint = zero.Checkpoint({"average": average}, tmp_path)
    average.bias[0] = math.nan
    with pytest.warns(UserWarning, match="average.bias holds NaN"):
        assert save(checkpoint, 1) is None


@pytest.mark.parametrize(
    "spoiled",
    [
        torch.tensor([1, math.nan]),
        torch.tensor([-math.inf, math.inf], dtype=torch.bfloat16),
        torch.tensor(math.nan),
        torch.tensor([1j, complex(0, math.nan)]),
        torch.tensor([0, math.nan]).to_sparse(),
        numpy.array([1, math.nan]),
    ],
    ids=["nan", "inf", "lone nan", "complex", "sparse", "numpy"],
)
def test_a_spoiled_tensor_in_a_plain_object_is_not_saved(spoiled, tmp_path):
    average = Holder({"shadow": [torch.ones(2)]})
    checkpoint = zero.Checkpoint({"average": average}, tmp_path)
    save(checkpoint, 1)
    average.state = {"shadow": [spoiled]}
    with pytest.warns(UserWarning, match="average.shadow.0 holds NaN or infinity"):
        save(checkpoint, 2)
    assert listing(tmp_path) == ["average_1.pt"]


@on_ranks(2)
def test_one_ranks_spoiled_state_stops_the_save_on_all(tmp_path):
    average = Holder({"shadow": torch.ones(2)})
    checkpoint = zero.Checkpoint({"average": average}, tmp_path)
    save(checkpoint, 1)
    average.state["shadow"][0] = math.nan if dist.get_rank() else 1
    with pytest.warns(UserWarning, match="average.shadow holds NaN"):
        save(checkpoint, 2)


def with_meant_values():
    model = nn.Linear(2, 2)
    model.mask = nn.Parameter(torch.tensor([0, -math.inf]), requires_grad=False)
    model.register_buffer("lowest_seen", torch.full((2,), math.inf))
    tracker = Holder({"best": math.inf, "history": torch.full((3,), math.nan), "shadow": torch.ones(2)})
    return {"model": model, "tracker": tracker}


@both_savers
def test_masks_and_best_scores_are_saved_also_after_a_resume(kind, tmp_path):
    for step in (1, 3):
        checkpoint = zero.Checkpoint(with_meant_values(), saver(kind, tmp_path))
        with no_warnings():
            checkpoint.resume()
            save(checkpoint, step)
            save(checkpoint, step + 1)
        assert listing(tmp_path) == [f"checkpoint_{step + 1}.pt"]


def test_the_first_save_after_a_resume_is_held_to_the_resumed_checkpoint(tmp_path):
    save(zero.Checkpoint(with_meant_values(), tmp_path), 1)
    objects = with_meant_values()
    checkpoint = zero.Checkpoint(objects, tmp_path)
    checkpoint.resume()
    objects["tracker"].state["shadow"][0] = math.nan
    with pytest.warns(UserWarning, match="tracker.shadow holds NaN"):
        save(checkpoint, 2)


@pytest.mark.parametrize("late", [math.nan, math.inf, torch.tensor([0, -math.inf])], ids=["nan", "best", "mask"])
def test_a_late_value_that_may_be_meant_is_saved_and_the_last_finite_checkpoint_stays(late, tmp_path):
    tracker = Holder({"value": 1.0})
    checkpoint = zero.Checkpoint({"tracker": tracker}, tmp_path)
    save(checkpoint, 1)
    tracker.state = {"value": late}
    with no_warnings():
        save(checkpoint, 2)
        checkpoint = zero.Checkpoint({"tracker": tracker}, tmp_path)
        assert checkpoint.resume().name == "tracker_2.pt"
        save(checkpoint, 3)
    assert listing(tmp_path) == ["tracker_1.pt", "tracker_3.pt"]
    tracker.state = {"value": 2.0}
    save(checkpoint, 4)
    assert listing(tmp_path) == ["tracker_4.pt"]


def test_a_number_that_has_become_nan_does_not_overwrite_the_only_file(tmp_path):
    tracker = Holder({"value": 1.0})
    checkpoint = zero.Checkpoint({"tracker": tracker}, tmp_path, filename_pattern="last.pt")
    save(checkpoint, 1)
    tracker.state = {"value": math.nan}
    with pytest.warns(UserWarning, match="tracker.value holds NaN"):
        save(checkpoint, 2)
    assert torch.load(tmp_path / "last.pt") == {"value": 1.0}


def test_a_loss_of_nan_in_the_engines_state_stops_no_save(tmp_path):
    trainer = Engine(lambda engine, batch: None)
    trainer.state_dict_user_keys.append("loss")
    checkpoint = zero.Checkpoint({"trainer": trainer}, tmp_path)
    for step, loss in enumerate([1.0, math.nan]):
        trainer.state.loss = torch.tensor(loss)
        with no_warnings():
            save(checkpoint, step)
    assert listing(tmp_path) == ["trainer_1.pt"]
