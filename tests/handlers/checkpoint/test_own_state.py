"""State that differs by rank comes back to its rank, whatever its size and whatever object holds it."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn

import ignite_zero as zero
from ignite_zero._checkpoint.formats.reader import open_checkpoint
from tests.support import seaweed
from tests.support.awkward import SHARD_ALL
from tests.support.checkpoints import Holder, save, saver
from tests.support.marks import all_savers, both_savers, on_ranks
from tests.support.ranks import world

ROWS = 300_000  # of four bytes each


def drawn(seed, *shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def objects_for(seed):
    """Return objects whose unsharded state depends on ``seed``, apart from one large buffer that is always the same."""
    torch.manual_seed(0)
    model = nn.Linear(8, 8)
    model.register_buffer("bank", torch.zeros(ROWS))
    model.register_buffer("table", drawn(99, ROWS))
    optimizer = zero.ZeroOptimizer(model, torch.optim.SGD(model.parameters(), 0.1), stage=3, **SHARD_ALL)
    model.bank.copy_(drawn(seed, ROWS))
    torch.manual_seed(seed)
    head = nn.Linear(4, 4)
    head_optimizer = torch.optim.Adam(head.parameters())
    head(drawn(seed, 4)).square().sum().backward()
    head_optimizer.step()
    replay = Holder({"rows": drawn(seed, ROWS + seed), "order": [seed, 1.5]})
    return {"model": model, "optimizer": optimizer, "head": head, "head_optimizer": head_optimizer, "replay": replay}


def unsharded(objects):
    states = [objects[name].state_dict() for name in ("head", "replay")]
    return copy.deepcopy([objects["model"].bank, objects["head_optimizer"].state_dict()["state"], *states])


def save_and_resume(make_saver, *arguments, **options):
    objects = objects_for(1 + dist.get_rank())
    expected = unsharded(objects)
    path = save(zero.Checkpoint(objects, make_saver(*arguments), **options), 1)
    fresh = objects_for(50)
    zero.Checkpoint(fresh, make_saver(*arguments), **options).resume()
    torch.testing.assert_close(unsharded(fresh), expected, rtol=0, atol=0)
    return path


@all_savers
def test_large_buffers_objects_weights_and_optimizers_come_back_to_their_ranks(kind, ranks, tmp_path):
    path = ranks(3).run(save_and_resume, saver, kind, tmp_path)[0]
    assert open_checkpoint(path).extras["version"] == 2
    size = sum(file.stat().st_size for file in tmp_path.rglob("*") if file.is_file())
    assert size < (3 * 2 + 1.5) * ROWS * 4  # The table is stored once.


def test_state_comes_back_to_its_rank_from_a_store(s3_port, ranks, tmp_path):
    url = f"s3://runs/{tmp_path.name}"
    ranks(2).run(save_and_resume, zero.ShardedSaver, url, False, seaweed.options_for(s3_port))


@on_ranks(2)
def test_state_comes_back_to_its_rank_when_another_rank_saves(tmp_path):
    save_and_resume(str, tmp_path, save_on_rank=1)


@both_savers
@on_ranks(2)
def test_the_same_values_in_another_order_count_as_different(kind, tmp_path):
    order = torch.arange(5000).roll(dist.get_rank())
    found = Holder()
    path = save(zero.Checkpoint({"sampler": Holder({"order": order})}, saver(kind, tmp_path)), 1)
    zero.Checkpoint.load_objects({"any name": found}, path)
    assert torch.equal(found.state["order"], order)


@on_ranks(2)
def test_a_frozen_weight_that_differs_by_rank_is_saved_under_trainable_only(tmp_path):
    def build(bias):
        model = nn.Linear(3, 3)
        nn.init.constant_(model.weight, dist.get_rank()).requires_grad_(False)
        nn.init.constant_(model.bias, bias)
        return model

    path = save(zero.Checkpoint({"model": build(1)}, tmp_path, trainable_only=True), 1)
    model = build(0)
    zero.Checkpoint.load_objects({"model": model}, path)
    torch.testing.assert_close(model.state_dict(), build(1).state_dict())


def load_only_the_model(path):
    model = objects_for(50)["model"]
    zero.Checkpoint.load_objects({"model": model}, path)
    assert torch.equal(model.bank, drawn(1, ROWS))


def test_a_model_that_is_loaded_alone_has_the_saving_ranks_buffers(ranks, tmp_path):
    path = ranks(2).run(save_and_resume, saver, "sharded", tmp_path)[0]
    ranks(2).run(load_only_the_model, path)


def test_weights_that_differ_by_rank_are_not_resumed_at_another_world_size(ranks, tmp_path):
    path = ranks(2).run(save_and_resume, saver, "disk", tmp_path)[0]
    assert world() == 1
    head = nn.Linear(4, 4)
    before = copy.deepcopy(head.state_dict())
    with pytest.raises(ValueError, match="another 'bias' in 'head' for each of 2 ranks"):
        zero.Checkpoint({"head": head, "replay": Holder()}, tmp_path).resume()
    torch.testing.assert_close(head.state_dict(), before)
    with pytest.warns(UserWarning, match="every rank gets the state of the rank that saved"):
        zero.Checkpoint.load_objects({"head": head}, path)
    torch.testing.assert_close(head.state_dict(), torch.load(path)["head"])
