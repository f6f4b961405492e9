"""Streams, samplers and transforms with a state of their own. The truth is a plain engine that is never stopped."""

import contextlib
import random

import datasets
import numpy
import pytest
import torch
from ignite.engine import Engine, Events
from torch.utils.data import DataLoader, Dataset, IterableDataset, Sampler, Subset
from torchdata import nodes
from torchdata.stateful_dataloader import StatefulDataLoader
from torchdata.stateful_dataloader.sampler import StatefulDistributedSampler

import ignite_zero as zero
from tests.support.ranks import barrier, rank

pytestmark = pytest.mark.filterwarnings("ignore:.*(set_vital|worker processes|fork)")
READ = []
WORKERS = {"num_workers": 2, "multiprocessing_context": "fork"}


def read(row):
    READ.append(row)
    return {"row": row}


class Cursor(IterableDataset):
    """Its state is where it is, and it goes back to the start as it runs out."""

    def __init__(self, size=8):
        self.size = size
        self.place = 0
        self.laps = 0

    def __iter__(self):
        while self.place < self.size:
            self.place += 1
            yield read(100 * self.laps + self.place)
        self.place = 0
        self.laps = self.laps + 1

    def state_dict(self):
        return {"place": self.place, "laps": self.laps}

    def load_state_dict(self, state):
        vars(self).update(state)


class Sized(Cursor):
    def __len__(self):
        return self.size


class Once(IterableDataset):
    """Each pass starts at the beginning, except for the first one after a load."""

    place = start = 0

    def __iter__(self):
        self.place = self.start
        self.start = 0
        while self.place < 8:
            self.place += 1
            yield read(self.place)

    def state_dict(self):
        return {"place": self.place}

    def load_state_dict(self, state):
        self.start = state["place"]


class Counting:
    """Its state is the number of passes that it has begun, and says nothing of the place."""

    passes = 0

    def __len__(self):
        return 8

    def order(self):
        self.passes += 1
        return torch.randperm(8, generator=torch.Generator().manual_seed(self.passes)).tolist()

    def state_dict(self):
        return {"passes": self.passes}

    def load_state_dict(self, state):
        self.passes = state["passes"]


class CountingSampler(Counting, Sampler):
    def __iter__(self):
        return iter(self.order())


class CountingStream(Counting, IterableDataset):
    def __iter__(self):
        yield from map(read, self.order())


class Rows(Dataset):
    def __len__(self):
        return 8

    def __getitem__(self, index):
        return read(index)


class Noisy(Rows):
    def __init__(self):
        self.modern = numpy.random.default_rng(1)
        self.python = random.Random(2)
        self.others = [numpy.random.RandomState(3), {"torch": torch.Generator().manual_seed(4)}]

    def __getitem__(self, index):
        noise = self.others[0].rand() + torch.rand((), generator=self.others[1]["torch"]).item()
        return read(index + self.modern.random() + self.python.random() + noise)


def shards(names):
    return (read(2 * name + row + 100 * rank()) for name in names for row in range(2))


def hub():
    return datasets.IterableDataset.from_generator(shards, gen_kwargs={"names": [0, 1, 2, 3]})


# The data, and whether a resume goes straight to its place.
DATA = {
    "cursor": (lambda: DataLoader(Cursor(), 2), True),
    "short last batch": (lambda: DataLoader(Cursor(7), 2), True),
    "sized": (lambda: DataLoader(Sized(), 2), True),
    "no loader": (lambda: Cursor(4), True),
    "once": (lambda: DataLoader(Once(), 2), True),
    "once, stateful loader": (lambda: StatefulDataLoader(Once(), 2), True),
    "counting stream": (lambda: DataLoader(CountingStream(), 2), False),
    "counting sampler": (lambda: DataLoader(Rows(), 2, sampler=CountingSampler()), False),
    "counting sampler, stateful loader": (lambda: StatefulDataLoader(Rows(), 2, sampler=CountingSampler()), False),
    "torchdata's sampler": (lambda: DataLoader(Rows(), 2, sampler=StatefulDistributedSampler(Rows(), 1, 0)), False),
    "generators": (lambda: DataLoader(Subset(Noisy(), range(8)), 2, shuffle=True), False),
    "generators, stateful loader": (lambda: StatefulDataLoader(Noisy(), 2, shuffle=True), True),
    "nodes": (lambda: nodes.Loader(nodes.Mapper(nodes.IterableWrapper(range(4)), read)), True),
    "hub": (lambda: DataLoader(hub(), 2), True),
    "hub, stateful loader": (lambda: StatefulDataLoader(hub(), 2), True),
    "hub, shuffle buffer": (lambda: StatefulDataLoader(hub().shuffle(seed=1, buffer_size=4), 2), False),
}


def run(make, folder=None, stop=None, length=None, epochs=False, listed=False, cut=False):
    """Three epochs, or as far as a save at ``stop``. It returns the batches."""
    torch.manual_seed(0)
    data = make()
    seen = []
    dataset = getattr(data, "dataset", data)
    part = dataset if hasattr(dataset, "state_dict") else data.sampler
    trainer = Engine(lambda _, batch: seen.append(torch.as_tensor(batch["row"]).tolist()))
    if epochs and hasattr(part, "set_epoch"):
        trainer.add_event_handler(Events.EPOCH_STARTED, lambda: part.set_epoch(trainer.state.epoch))
    if cut:
        trainer.add_event_handler(Events.ITERATION_COMPLETED(once=2), lambda: trainer.terminate_epoch())
    if folder:
        more = {"part": part} if listed and hasattr(part, "state_dict") else {}
        checkpoint = zero.Checkpoint({"trainer": trainer} | more, folder)
        checkpoint.resume()
    if stop:
        trainer.add_event_handler(stop, checkpoint)
        trainer.add_event_handler(stop, trainer.terminate)
    READ.clear()
    trainer.run(data, max_epochs=3, epoch_length=length)
    # Left to the collector, a loader would wait five seconds for its workers.
    with contextlib.suppress(AttributeError):
        data._iterator._shutdown_workers()
    return seen


def after(iteration):
    return Events.ITERATION_COMPLETED(once=iteration)


@pytest.mark.parametrize("name", DATA)
@pytest.mark.parametrize("options", [{}, {"listed": True, "epochs": True, "length": 3}], ids=["plain", "listed"])
def test_data_with_a_state_resumes_anywhere(name, options, tmp_path):
    make, jumps = DATA[name]
    truth = run(make, **options)
    stops = [after(count) for count in (1, 3, 4, 5, 7, 8)] + [Events.EPOCH_COMPLETED(once=count) for count in (1, 2)]
    for number, stop in enumerate(stops):
        first = run(make, tmp_path / str(number), stop, **options)
        second = run(make, tmp_path / str(number), **options)
        assert first + second == truth, f"stop {number}"
        if jumps and len(first) % 4 != 1 and "hub" not in name:  # One batch does not show what a state stands for.
            assert len(READ) == sum(torch.tensor(rows).numel() for rows in second), f"stop {number}"


@pytest.mark.parametrize("name", DATA)
def test_a_run_that_is_stopped_after_every_iteration_sees_the_same_batches(name, tmp_path):
    truth = run(DATA[name][0], epochs=True)
    seen = []
    for _ in truth:
        seen += run(DATA[name][0], tmp_path, Events.ITERATION_COMPLETED, epochs=True, listed=True)
    assert seen == truth


@pytest.mark.parametrize("name", ["cursor", "once", "counting sampler", "hub", "hub, stateful loader"])
def test_data_resumes_after_an_epoch_that_was_cut_short(name, tmp_path):
    options = {"make": DATA[name][0], "length": 4, "cut": True}
    first = run(folder=tmp_path, stop=Events.EPOCH_COMPLETED, **options)
    assert first + run(folder=tmp_path, **options) == run(**options)


@pytest.mark.parametrize("name", ["hub", "hub, stateful loader"])
def test_a_stream_of_hugging_face_reads_no_finished_shard_again(name, tmp_path):
    first = run(DATA[name][0], tmp_path, after(3), length=1000)
    second = run(DATA[name][0], tmp_path, after(4), length=1000)
    assert first + second == [[0, 1], [2, 3], [4, 5], [6, 7]]
    assert min(READ) == 4


@pytest.mark.parametrize(
    ("make", "options"),
    [
        (lambda: StatefulDataLoader(hub(), 1, **WORKERS), {"length": 5, "epochs": True}),
        (lambda: StatefulDataLoader(hub(), 1, persistent_workers=True, **WORKERS), {"length": 7}),
        (lambda: DataLoader(hub(), 1, **WORKERS), {"length": 5, "epochs": True, "listed": True}),
    ],
    ids=["stateful", "persistent", "plain"],
)
def test_workers_resume_also_when_stopped_again_at_once(make, options, tmp_path):
    parts = [run(make, tmp_path, stop, **options) for stop in (after(11), after(12), None)]
    assert sum(parts, []) == run(make, **options)


class Augmented(Noisy):
    def __getitem__(self, index):
        return super().__getitem__(index + torch.rand(()).item() + random.random() + numpy.random.rand())


class Shuffled(IterableDataset):
    """Draws its order as the pass begins, before the first batch is asked for."""

    def __iter__(self):
        return map(read, torch.rand(4).tolist())


PERSISTENT = WORKERS | {"persistent_workers": True}
RANDOM_WORKERS = {
    "persistent": lambda: DataLoader(Augmented(), 2, shuffle=True, **PERSISTENT),
    "persistent stream": lambda: DataLoader(Shuffled(), 2, **PERSISTENT),
    "stateful": lambda: StatefulDataLoader(Augmented(), 2, shuffle=True, **WORKERS),
    "stateful, persistent": lambda: StatefulDataLoader(Augmented(), 2, shuffle=True, **PERSISTENT),
}


@pytest.mark.parametrize("name", RANDOM_WORKERS)
def test_random_numbers_in_workers_are_those_of_a_run_without_a_checkpoint(name, tmp_path):
    stops = [after(3), Events.EPOCH_COMPLETED(once=1), after(7), after(8), after(9), None]
    parts = [run(RANDOM_WORKERS[name], tmp_path, stop) for stop in stops]
    assert sum(parts, []) == run(RANDOM_WORKERS[name])


def test_random_numbers_in_persistent_workers_go_on_after_an_epoch_that_was_cut_short(tmp_path):
    options = {"make": RANDOM_WORKERS["persistent"], "cut": True}
    first = run(folder=tmp_path, stop=Events.EPOCH_COMPLETED, **options)
    assert first + run(folder=tmp_path, **options) == run(**options)


@pytest.mark.parametrize("get_state", [lambda: {"it": Counting()}, lambda: 1 / 0], ids=["unloadable", "raising"])
def test_a_state_that_nobody_asked_for_does_not_spoil_the_checkpoint(get_state, tmp_path):
    class Odd(Rows):
        def state_dict(self):
            return get_state()

        load_state_dict = state_dict

    def make():
        return DataLoader(Odd(), 2, shuffle=True)

    first = run(make, tmp_path, stop=after(6))
    assert first + run(make, tmp_path) == run(make)


def save_the_stream(folder, inside):
    run(DATA["once"][0], folder, after(6) if inside else Events.EPOCH_COMPLETED(once=2), listed=True)
    barrier()


def test_another_number_of_ranks_is_refused_inside_a_stream(ranks, tmp_path):
    ranks(2).run(save_the_stream, tmp_path, inside=True)
    with pytest.raises(ValueError, match="world size 2 in the middle of a stream.* without 'trainer' and the data"):
        run(DATA["once"][0], tmp_path, listed=True)


def test_another_number_of_ranks_resumes_at_the_end_of_a_stream(ranks, tmp_path):
    ranks(2).run(save_the_stream, tmp_path, inside=False)
    with pytest.warns(UserWarning, match="world size"):
        assert run(DATA["once"][0], tmp_path, listed=True) == run(DATA["once"][0])[8:]
