"""The model computes on the device that the script has chosen, in whichever way."""

import os
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import ignite_zero as zero
from tests.support.marks import on_ranks
from tests.support.ranks import Ranks, rank, world
from tests.support.truth import TIGHT, Net, Pair, adamw, seeded

needs_two_gpus = pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")


def train_where_the_weights_are(device):
    pair = Pair.of(seeded(Net), seeded(Net).to(device), **TIGHT)
    assert {parameter.device for parameter in pair.model.parameters()} == {torch.device(device)}
    pair.train().check(atol=1e-4)


@on_ranks(2, devices=["sim"])
def test_a_model_stays_on_the_accelerator_that_it_was_moved_to():
    train_where_the_weights_are("sim:0")


@needs_two_gpus
@on_ranks(1, devices=["cuda"])
def test_a_lone_model_stays_on_the_second_gpu():
    train_where_the_weights_are("cuda:1")


def restart_without_set_device(folder, **options):
    own_rank = rank()
    size = world()
    dist.destroy_process_group()
    torch.cuda.set_device(0)
    dist.init_process_group("nccl", f"file://{folder}/store", timedelta(seconds=120), size, own_rank, **options)


def gpus_chosen_without_set_device(folder):
    device = torch.device("cuda", rank())
    restart_without_set_device(folder, device_id=device)
    train_where_the_weights_are(device)
    assert zero.shard(Net()).first.weight.device == device

    restart_without_set_device(folder / "again")
    with pytest.raises(ValueError, match="ranks 0, 1 have the same one.*set_device"):
        zero.shard(Net())


@pytest.mark.gpu
@needs_two_gpus
def test_ranks_need_not_call_set_device_but_must_not_share_a_gpu(tmp_path):
    (tmp_path / "again").mkdir()
    with Ranks(2) as ranks:
        ranks.run(gpus_chosen_without_set_device, tmp_path)


@on_ranks(2, fresh=True)  # Ignite looks at the process group only once in a process.
def test_sharding_leaves_local_rank_as_torchrun_has_set_it():
    with mock.patch.dict(os.environ, SLURM_JOB_ID="1", SLURM_LOCALID="0"):
        with zero.Init():
            model = Net()
        zero.ZeroOptimizer(model, adamw(model.parameters()))
        assert os.environ["LOCAL_RANK"] == str(rank())
