"""A resumed run is the uninterrupted one, bit for bit."""

import random
from pathlib import Path

import ignite.handlers
import numpy
import pytest
import torch
from ignite.engine import DeterministicEngine, Engine, Events
from ignite.metrics import Average
from torch import nn
from torch.utils.data import DataLoader, Dataset, DistributedSampler
from torchdata.stateful_dataloader import StatefulDataLoader

import ignite_zero as zero
from tests.support.awkward import SHARD_ALL
from tests.support.checkpoints import Crash, crash, saver
from tests.support.logs import no_warnings
from tests.support.marks import all_savers, both_savers, on_ranks
from tests.support.ranks import rank, world

pytestmark = pytest.mark.filterwarnings("ignore:.*(set_vital|worker processes|lr_scheduler.step)")
EPOCHS = 3


class Samples(Dataset):
    def __init__(self, size=8, noisy=True):
        self.size = size
        self.noisy = noisy
        self.loaded = 0

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        self.loaded += 1
        noise = torch.rand(()) + random.random() + numpy.random.rand() if self.noisy else 0
        return torch.arange(4.0).add(index).sin() + noise


class Stream:
    """Its length is not known."""

    def __iter__(self):
        return (torch.randn(2, 4) for _ in range(4))


def stateful(dataset, **options):
    return StatefulDataLoader(dataset, batch_size=2, shuffle=True, **options)


def distributed(size):
    return DataLoader(Samples(size), batch_size=2, sampler=DistributedSampler(Samples(size), world(), rank()))


LOADERS = {
    "shuffled": lambda: DataLoader(Samples(), batch_size=2, shuffle=True),
    "own generator": lambda: DataLoader(Samples(), 2, shuffle=True, generator=torch.Generator().manual_seed(3)),
    "distributed": lambda: distributed(8 * world()),
    "short epochs": lambda: distributed(14),
    "uneven": lambda: DataLoader(Samples(8 + 4 * rank()), batch_size=2, shuffle=True),
    "workers": lambda: DataLoader(Samples(), batch_size=2, shuffle=True, num_workers=1, multiprocessing_context="fork"),
    "persistent": lambda: DataLoader(
        Samples(noisy=False), 2, shuffle=True, num_workers=1, persistent_workers=True, multiprocessing_context="fork"
    ),
    "stateful": lambda: stateful(Samples()),
    "stateful, saved": lambda: stateful(Samples()),
    "stateful, uneven": lambda: stateful(Samples(8 + 4 * rank())),
    "stateful, workers": lambda: stateful(Samples(noisy=False), num_workers=1, multiprocessing_context="fork"),
    "unknown length": Stream,
    "generator": lambda: (torch.randn(2, 4) for _ in range(99)),
    "set_data": lambda: DataLoader(Samples(), batch_size=2),
    "cut epoch": lambda: DataLoader(Samples(), batch_size=2, shuffle=True),
    "no data": lambda: None,
}


class Run:
    """Dropout, two schedulers, and handlers that draw random numbers at every event around an epoch."""

    def __init__(self, loader, stage=None, accumulation=1, engine=Engine, seed=0):
        torch.manual_seed(0)
        self.model = nn.Sequential(nn.Linear(4, 16), nn.BatchNorm1d(16), nn.Dropout(0.5), nn.Linear(16, 1))
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=0.01)
        if stage:
            self.optimizer = zero.ZeroOptimizer(self.model, self.optimizer, stage=stage, **SHARD_ALL)
        for seeder in (torch.manual_seed, random.seed, numpy.random.seed):
            seeder(seed + rank())
        self.name = loader
        self.loader = LOADERS[loader]()
        self.seen = []
        self.stage = stage
        self.trainer = trainer = engine(self.step)
        if stage:
            zero.ZeroUpdate(self.optimizer, accumulation_steps=accumulation).attach(trainer)
        often, seldom = (torch.optim.lr_scheduler.ExponentialLR(self.optimizer, rate) for rate in (0.99, 0.5))
        self.to_save = {"trainer": trainer, "often": often, "seldom": seldom, "optimizer": self.optimizer}
        self.to_save |= {"model": self.model} | ({"loader": self.loader} if "saved" in loader else {})
        trainer.add_event_handler(Events.ITERATION_COMPLETED, lambda: often.step())
        trainer.add_event_handler(Events.EPOCH_COMPLETED, lambda: seldom.step())
        trainer.add_event_handler(Events.STARTED | Events.EPOCH_STARTED | Events.EPOCH_COMPLETED, self.draw)
        trainer.add_event_handler(Events.EPOCH_STARTED, self.start_epoch)
        if loader == "cut epoch":
            trainer.add_event_handler(Events.ITERATION_STARTED(once=2), lambda: trainer.terminate_epoch())

    def draw(self):
        torch.rand(1)

    def start_epoch(self, engine):
        if isinstance(getattr(self.loader, "sampler", None), DistributedSampler):
            self.loader.sampler.set_epoch(engine.state.epoch)
        if self.name == "set_data":
            engine.set_data(DataLoader(Samples(8 + 2 * engine.state.epoch), batch_size=2, shuffle=True))

    def step(self, engine, batch):
        batch = torch.randn(2, 4) if batch is None else batch
        self.seen.append((engine.state.epoch, engine.state.iteration, batch.tolist()))
        loss = self.model(batch).square().mean()
        if not self.stage:
            self.optimizer.zero_grad()
            loss.backward()
            self.optimizer.step()
        return loss

    def finish(self):
        length = {"short epochs": 3, "generator": 4, "no data": 4}.get(self.name)
        self.trainer.run(self.loader, max_epochs=EPOCHS, epoch_length=length)
        weights = {name: value.tolist() for name, value in self.model.state_dict().items()}
        return weights, self.optimizer.param_groups[0]["lr"], self.trainer.state.iteration, torch.rand(1).item()

    def crash_after(self, event, handler):
        checkpoint = zero.Checkpoint(self.to_save, handler)
        self.trainer.register_events(checkpoint.SAVED_CHECKPOINT)
        self.trainer.add_event_handler(event, checkpoint)
        self.trainer.add_event_handler(checkpoint.SAVED_CHECKPOINT, crash)
        with pytest.raises(Crash):
            self.finish()
        if hasattr(handler, "wait"):
            handler.wait()

    def close(self):
        """A loader that is left to the cyclic collector waits five seconds for its worker."""
        for iterator in (self.trainer._dataloader_iter, getattr(self.loader, "_iterator", None)):
            if hasattr(iterator, "_shutdown_workers"):
                iterator._shutdown_workers()


def check_resumes(kind, folder, loader, iterations, epochs, **options):
    """Assert that runs which crash after each of ``iterations`` and ``epochs`` resume to one unbroken run's result."""
    whole = Run(loader, **options)
    expected = whole.finish()
    events = [Events.ITERATION_COMPLETED(once=iteration) for iteration in iterations]
    for number, event in enumerate(events + [Events.EPOCH_COMPLETED(once=epoch) for epoch in epochs]):
        first = Run(loader, **options)
        first.crash_after(event, saver(kind, folder / str(number)))
        second = Run(loader, **options, seed=50)
        checkpoint = zero.Checkpoint(second.to_save, saver(kind, folder / str(number)))
        with no_warnings():
            assert checkpoint.resume() is not None
        result = second.finish()
        assert first.seen + second.seen == whole.seen, f"stop {number}"
        assert result == expected, f"stop {number}"
        for run in (whole, first, second):
            run.close()


@pytest.mark.parametrize("loader", [name for name in LOADERS if "uneven" not in name])
def test_every_kind_of_data_resumes_anywhere_in_an_epoch(loader, tmp_path):
    iterations = [6] if "workers" in loader or loader == "persistent" else [1, 3, 4, 6, 8, 9]
    check_resumes("disk", tmp_path, loader, iterations, epochs=[2] if len(iterations) == 1 else [1, 2, EPOCHS])


@pytest.mark.sweep(3)
@all_savers
@pytest.mark.parametrize(("stage", "accumulation", "loader"), [(1, 1, "distributed"), (3, 3, "stateful, saved")])
@on_ranks(2)
def test_sharded_runs_resume(kind, stage, accumulation, loader, tmp_path):
    check_resumes(kind, tmp_path, loader, iterations=[2, 4, 7], epochs=[1], stage=stage, accumulation=accumulation)


@pytest.mark.sweep(2)
@pytest.mark.parametrize("loader", ["uneven", "stateful, uneven", "unknown length"])
@on_ranks(2)
def test_epochs_that_zero_join_cuts_resume(loader, tmp_path):
    check_resumes("sharded", tmp_path, loader, iterations=[2, 4, 6, 8], epochs=[1], stage=2)


def test_ignites_deterministic_engine_resumes_too(tmp_path):
    check_resumes("disk", tmp_path, "shuffled", iterations=[2, 4, 6], epochs=[1], engine=DeterministicEngine)


def test_a_checkpoint_does_not_change_the_run_of_a_deterministic_engine(tmp_path):
    watched = Run("shuffled", engine=DeterministicEngine)
    zero.Checkpoint(watched.to_save, tmp_path)
    result = watched.finish()
    assert result == Run("shuffled", engine=DeterministicEngine).finish()


@pytest.mark.parametrize("read", [Path, torch.load], ids=["by path", "from a dict"])
def test_loading_a_trainer_is_a_resume_and_loading_a_model_is_not(read, tmp_path):
    Run("shuffled").crash_after(Events.ITERATION_COMPLETED(once=6), saver("disk", tmp_path))
    source = read(tmp_path / "checkpoint_6.pt")
    expected = Run("shuffled").finish()
    run = Run("shuffled", seed=50)
    before = torch.get_rng_state()
    zero.Checkpoint.load_objects({"model": run.model}, source)
    assert torch.equal(torch.get_rng_state(), before)
    zero.Checkpoint.load_objects(run.to_save, source)
    assert run.finish() == expected


def test_a_run_that_is_stopped_after_every_iteration_ends_as_an_unbroken_one(tmp_path):
    expected = Run("own generator").finish()
    starts = 0
    while True:
        run = Run("own generator", seed=starts)
        starts = starts + 1
        checkpoint = zero.Checkpoint(run.to_save, tmp_path)
        run.trainer.add_event_handler(Events.STARTED, checkpoint.resume)
        run.trainer.add_event_handler(Events.ITERATION_COMPLETED, checkpoint)
        run.trainer.add_event_handler(Events.ITERATION_COMPLETED, run.trainer.terminate)
        result = run.finish()
        if not run.seen:
            break
    assert (starts, result) == (13, expected)


@pytest.mark.parametrize(("loader", "stop", "loaded"), [("stateful", 7, 10), ("shuffled", 8, 8), ("shuffled", 7, 16)])
def test_batches_are_loaded_again_only_where_there_is_no_other_way(loader, stop, loaded, tmp_path):
    Run(loader).crash_after(Events.ITERATION_COMPLETED(once=stop), saver("disk", tmp_path))
    run = Run(loader)
    zero.Checkpoint(run.to_save, tmp_path).resume()
    run.finish()
    assert run.loader.dataset.loaded == loaded


@pytest.mark.parametrize(
    ("epochs", "reset", "iterations"),
    [(3, False, []), (4, False, [13, 14, 15, 16]), (1, True, [1, 2, 3, 4])],
    ids=["as it was", "extended", "reset"],
)
def test_a_finished_run_does_nothing_unless_it_is_extended_or_reset(epochs, reset, iterations, tmp_path):
    Run("shuffled").crash_after(Events.EPOCH_COMPLETED(once=EPOCHS), saver("disk", tmp_path))
    run = Run("shuffled")
    zero.Checkpoint(run.to_save, tmp_path).resume()
    if reset:
        run.trainer.state.max_epochs = None
    run.trainer.run(run.loader, max_epochs=epochs)
    assert [iteration for _, iteration, _ in run.seen] == iterations


def test_a_resume_logs_what_it_has_loaded(tmp_path, caplog):
    Run("shuffled").crash_after(Events.ITERATION_COMPLETED(once=6), saver("disk", tmp_path))
    path = zero.Checkpoint(Run("shuffled").to_save, tmp_path).resume()
    (message,) = [record.getMessage() for record in caplog.records if record.name == "ignite_zero"]
    assert f"'optimizer', 'model' from {path}. 'trainer' is at iteration 6, in epoch 2." in message


def test_an_epoch_end_without_results_is_a_warning(tmp_path):
    Run("shuffled").crash_after(Events.ITERATION_COMPLETED(once=4), saver("disk", tmp_path))
    run = Run("shuffled")
    Average().attach(run.trainer, "loss")
    zero.Checkpoint(run.to_save, tmp_path).resume()
    with pytest.warns(UserWarning, match="just before the end of epoch 1"):
        assert run.finish() == Run("shuffled").finish()


def test_a_file_from_ignites_own_checkpoint_resumes_at_its_batch(tmp_path):
    def batches(checkpoint):
        seen = []
        trainer = Engine(lambda engine, batch: seen.append(batch))
        handler = checkpoint({"trainer": trainer, "model": nn.Linear(1, 1)}, saver("disk", tmp_path))
        if checkpoint is zero.Checkpoint:
            with pytest.warns(UserWarning, match="keeps no random state"):
                handler.resume()
        trainer.add_event_handler(Events.ITERATION_COMPLETED(once=6), handler)
        trainer.run("abcd", max_epochs=3)
        return "".join(seen)

    assert [batches(ignite.handlers.Checkpoint), batches(zero.Checkpoint)] == ["abcd" * 3, "cdabcd"]


def stop_at_6(kind, folder):
    Run("stateful, saved", stage=2).crash_after(Events.ITERATION_COMPLETED(once=6), saver(kind, folder))


def go_on_elsewhere(kind, folder):
    run = Run("stateful, saved", stage=3)
    with pytest.warns(UserWarning) as caught:
        zero.Checkpoint(run.to_save, saver(kind, folder)).resume()
    messages = " ".join(str(warning.message) for warning in caught)
    assert "'loader' was saved for each rank at world size 2" in messages
    assert "random state and its exact place in the data cannot carry over" in messages
    run.finish()
    places = [(epoch, iteration) for epoch, iteration, _ in run.seen]
    assert places == [(2, 7), (2, 8), (3, 9), (3, 10), (3, 11), (3, 12)]
    return str(run.seen)


@both_savers
def test_another_world_size_says_what_cannot_carry_over(kind, ranks, tmp_path):
    ranks(2).run(stop_at_6, kind, tmp_path)
    assert len(set(ranks(3).run(go_on_elsewhere, kind, tmp_path))) == 3
