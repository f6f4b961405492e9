"""A run that is resumed with other data trains on all of it, or raises."""

import itertools

import datasets
import pytest
import torch
from ignite.engine import Engine, Events
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, TensorDataset
from torchdata.stateful_dataloader import StatefulDataLoader

import ignite_zero as zero
from ignite_zero._checkpoint.formats.common import split_extras
from tests.support.checkpoints import save
from tests.support.ranks import rank, world

pytestmark = pytest.mark.filterwarnings("ignore:.*set_vital")


def run(folder, data, epochs, stop=None, **arguments):
    """Return the samples of each epoch. With ``stop``, the run is saved and ended at that iteration."""
    torch.manual_seed(0)
    seen = {}
    trainer = Engine(lambda engine, batch: seen.setdefault(engine.state.epoch, []).extend(batch))
    zero.ZeroJoin(torch.nn.Identity()).attach(trainer)
    checkpoint = zero.Checkpoint({"trainer": trainer}, folder)
    checkpoint.attach(trainer, Events.ITERATION_COMPLETED(once=stop) if stop else Events.EPOCH_COMPLETED)
    if stop:
        trainer.add_event_handler(checkpoint.SAVED_CHECKPOINT, trainer.terminate)
    checkpoint.resume()
    trainer.run(data, max_epochs=epochs, **arguments)
    return seen


def loader(samples, batch_size, kind=DataLoader):
    return kind(range(samples), batch_size=batch_size, shuffle=True, collate_fn=list)


@pytest.mark.parametrize("kind", [DataLoader, StatefulDataLoader])
@pytest.mark.parametrize("stop", [None, 8], ids=["after the epoch", "at its last iteration"])
@pytest.mark.parametrize(("samples", "batch_size"), [(16, 2), (16, 16), (28, 4), (6, 4)])
def test_each_later_epoch_is_one_pass_over_the_new_data(samples, batch_size, stop, kind, tmp_path):
    run(tmp_path, loader(16, 4, kind), 2, stop)
    seen = run(tmp_path, loader(samples, batch_size, kind), 4) | run(tmp_path, loader(samples, batch_size, kind), 5)
    assert {epoch: sorted(found) for epoch, found in seen.items()} == dict.fromkeys((3, 4, 5), list(range(samples)))


@pytest.mark.parametrize("kind", [DataLoader, StatefulDataLoader])
@pytest.mark.parametrize(("batch_size", "repeated"), [(2, 0), (3, 0), (8, 4), (16, 12)])
def test_an_epoch_goes_on_at_the_same_sample_with_another_batch_size(batch_size, repeated, kind, tmp_path):
    before = run(tmp_path, loader(16, 4, kind), 3, stop=7)
    after = run(tmp_path, loader(16, batch_size, kind), 3)
    assert len(before[2] + after[2]) == 16 + repeated
    assert sorted({*before[2], *after[2]}) == sorted(after[3]) == list(range(16))


def distributed(folder, stop):
    sampler = DistributedSampler(range(24), world(), rank())
    return run(folder, DataLoader(range(24), 2, sampler=sampler, collate_fn=list), 2, stop)


def test_an_epoch_goes_on_at_the_same_sample_on_fewer_ranks(ranks, tmp_path):
    first, second = ranks(2).run(distributed, tmp_path, 2)
    with pytest.warns(UserWarning, match="world size"):
        after = distributed(tmp_path, None)
    assert sorted(first[1] + second[1] + after[1]) == sorted(after[2]) == list(range(24))


def save_loaders_without_an_engine(folder):
    for name, batches in (("inside", 1), ("ended", 99)):
        data = loader(16, 4, StatefulDataLoader)
        list(itertools.islice(data, batches))
        save(zero.Checkpoint({"loader": data}, folder / name), 1)


def test_a_loader_without_an_engine_does_not_start_over_on_other_ranks(ranks, tmp_path):
    ranks(2).run(save_loaders_without_an_engine, tmp_path)
    data = loader(16, 4, StatefulDataLoader)
    with pytest.raises(ValueError, match="place in 'loader' for each of 2 ranks.*would start over"):
        zero.Checkpoint({"loader": data}, tmp_path / "inside").resume()
    with pytest.warns(UserWarning, match="world size"):
        zero.Checkpoint({"loader": data}, tmp_path / "ended").resume()
    assert sorted(itertools.chain.from_iterable(data)) == list(range(16))


def test_an_epoch_length_that_the_script_gives_stays(tmp_path):
    before = run(tmp_path, loader(16, 4), 1, epoch_length=3)
    after = run(tmp_path, loader(16, 2), 2, epoch_length=3)
    assert (len(after[2]), sorted(before[1] + after[2][:4])) == (6, list(range(16)))


class Stream(IterableDataset):
    def __iter__(self):
        return iter(range(16))


@pytest.mark.parametrize(
    ("saved", "stop", "resumed"),
    [
        (loader(16, 4), 2, loader(20, 4)),
        ([[0], [1], [2]], 2, [[0], [1], [2], [3]]),
        (DataLoader(Stream(), 4), None, DataLoader(Stream(), 2)),
    ],
    ids=["more samples in mid-epoch", "more batches in mid-epoch", "a stream in other batches"],
)
def test_data_in_which_the_saved_place_does_not_exist_is_refused(saved, stop, resumed, tmp_path):
    run(tmp_path, saved, 1, stop)
    with pytest.raises(ValueError, match="epoch_length=.*samples would be left out or repeated"):
        run(tmp_path, resumed, 2)


DATASETS = {
    "list": lambda start: [f"text {start + index}" for index in range(500)],
    "tensors": lambda start: TensorDataset(torch.arange(start, start + 1000.0).view(500, 2)),
    "table": lambda start: datasets.Dataset.from_dict({"row": range(start, start + 500)}),
    "selection": lambda start: datasets.Dataset.from_dict({"row": range(1001)}).select(list(range(start, 1000, 2))),
    "longer": lambda start: range(500 + start),
}


@pytest.mark.parametrize("name", DATASETS)
def test_a_finished_run_stays_finished_on_its_own_samples_and_refuses_others(name, tmp_path):
    def data(start, batch_size):
        return DataLoader(DATASETS[name](start), batch_size, collate_fn=list)

    run(tmp_path, data(0, 250), 1)
    assert run(tmp_path, data(0, 100), 1) == {}
    with pytest.raises(ValueError, match="finished in epoch 1 on other data"):
        run(tmp_path, data(1, 250), 1)
    assert list(run(tmp_path, data(1, 250), 2)) == [2]


class Graph(torch.utils.data.Dataset):
    def __init__(self):
        self.edges = torch.eye(4).to_sparse_csr()

    def __len__(self):
        raise NotImplementedError

    def __getitem__(self, index):
        return index


@pytest.mark.filterwarnings("ignore:Sparse")
def test_a_dataset_that_cannot_be_looked_into_is_trained_on_all_the_same(tmp_path):
    data = DataLoader(Graph(), 2, sampler=range(4), collate_fn=list)
    assert run(tmp_path, data, 1) | run(tmp_path, data, 2) == {1: [0, 1, 2, 3], 2: [0, 1, 2, 3]}


def forget_the_data(folder):
    """Make the checkpoint one of a release that saved nothing about the data."""
    (path,) = folder.glob("*.pt")
    checkpoint = torch.load(path)
    _, extras = split_extras(checkpoint, str(path))
    del extras["ranks"][0]["places"]["trainer"]["results"]["data"]
    path.unlink()
    torch.save(checkpoint, path)


def test_an_older_checkpoint_takes_the_new_length_after_an_epoch(tmp_path):
    run(tmp_path, loader(16, 4), 1)
    forget_the_data(tmp_path)
    assert sorted(run(tmp_path, loader(16, 2), 2)[2]) == list(range(16))


def test_an_older_checkpoint_refuses_a_new_length_in_mid_epoch(tmp_path):
    run(tmp_path, loader(16, 4), 1, stop=2)
    forget_the_data(tmp_path)
    with pytest.raises(ValueError, match="epoch_length=4"):
        run(tmp_path, loader(16, 2), 1)


def test_an_older_checkpoint_keeps_an_epoch_length_that_only_its_own_run_was_given(tmp_path):
    run(tmp_path, loader(16, 4), 1, epoch_length=3)
    forget_the_data(tmp_path)
    assert len(run(tmp_path, loader(16, 4), 2)[2]) == 12
