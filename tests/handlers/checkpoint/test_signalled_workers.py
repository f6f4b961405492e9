"""A scheduler's SIGTERM reaches the workers of every loader too. The run must still end in a save."""

import multiprocessing
import os
import signal
import subprocess
import time

import numpy
import pytest
import torch
from ignite.engine import Engine, Events
from torch.utils.data import DataLoader, Dataset, get_worker_info
from torchdata.stateful_dataloader import StatefulDataLoader

import ignite_zero as zero
from tests.support.marks import on_ranks
from tests.support.ranks import Ranks

WORKERS = {"num_workers": 2, "multiprocessing_context": "fork"}


class Arrays(Dataset):
    """A sample does not fit into a pipe, so a worker that dies leaves half a message there."""

    def __len__(self):
        return 10

    def __getitem__(self, index):
        return numpy.full(100_000, index)


def first_of_each(samples):
    return [(int(sample[0]), sample) for sample in samples]


def loader_of(kind, **options):
    if kind == "threaded":
        from monai.data import ThreadDataLoader as kind
    return kind(Arrays(), batch_size=2, shuffle=True, collate_fn=first_of_each, **WORKERS, **options)


def signal_the_job():
    """Send the signal from another process, since torch's workers take one from their rank for a request to stop."""
    processes = [*(child.pid for child in multiprocessing.active_children()), os.getpid()]
    subprocess.run(["sh", "-c", f"kill -TERM {' '.join(map(str, processes))}"])


def validate(folder, kind, moment, signalled):
    """Return the samples of the validation after the first epoch, and the next random number."""
    torch.manual_seed(0)
    seen = []
    evaluator = Engine(lambda _, batch: seen.extend(index for index, _ in batch))
    loader = loader_of(kind, persistent_workers=moment.startswith("earlier"))
    if moment.startswith("earlier"):
        evaluator.run(loader)
    trainer = Engine(lambda *_: None)
    checkpoint = zero.Checkpoint({"trainer": trainer}, folder)
    checkpoint.attach(trainer, Events.COMPLETED, on_signal=signal.SIGTERM)
    if signalled:
        add_trouble(moment, trainer, evaluator)
    trainer.add_event_handler(Events.EPOCH_COMPLETED(once=1), lambda: evaluator.run(loader))
    trainer.run(range(3), max_epochs=2)
    if signalled:
        assert checkpoint.interrupted
        assert checkpoint.last_checkpoint.name == "trainer_3.pt"
    loader._iterator = None
    return seen, torch.rand(()).item()


def add_trouble(moment, trainer, evaluator):
    rank = os.getpid()
    signals_sent = multiprocessing.Value("i", 0)

    def signal_as_the_worker_starts():
        with signals_sent.get_lock():
            is_due = signals_sent.value == 0 and os.getppid() == rank
            signals_sent.value += 1
        if is_due:
            os.kill(rank, signal.SIGTERM)
            signal.raise_signal(signal.SIGTERM)

    if moment == "starting":
        os.register_at_fork(after_in_child=signal_as_the_worker_starts)
    elif moment == "earlier, idle":
        trainer.add_event_handler(Events.EPOCH_COMPLETED, signal_the_job)
    else:
        evaluator.add_event_handler(Events.ITERATION_COMPLETED(once=2), signal_the_job)


@pytest.mark.parametrize("moment", ["at work", "starting", "earlier, at work", "earlier, idle"])
@pytest.mark.parametrize("kind", [DataLoader, StatefulDataLoader, "threaded"], ids=["torch", "torchdata", "monai"])
def test_a_validation_is_finished_with_the_same_samples_and_the_run_is_saved(kind, moment, ranks, tmp_path):
    expected = ranks(1).run(validate, tmp_path / "quiet", kind, moment, signalled=False)
    assert ranks(1).run(validate, tmp_path / "signalled", kind, moment, signalled=True) == expected


def with_workers_that_are_not_forked(folder, context):
    seen = []
    trainer = watched(folder)
    trainer.add_event_handler(Events.ITERATION_COMPLETED, lambda: seen.append(trainer.state.batch))
    trainer.add_event_handler(Events.ITERATION_STARTED(once=2), signal_the_job)
    loader = DataLoader(range(4), None, num_workers=1, persistent_workers=True, multiprocessing_context=context)
    stopped_at = trainer.run(loader).iteration
    trainer.run(loader)
    loader._iterator = None
    return stopped_at, seen


@pytest.mark.long
@pytest.mark.parametrize("context", ["spawn", "forkserver"])
def test_a_run_whose_workers_are_not_forked_stops_and_goes_on(context, ranks, tmp_path):
    assert ranks(1).run(with_workers_that_are_not_forked, tmp_path, context, deadline=400) == [(2, [0, 1, 2, 3])]


class Decoded(Dataset):
    """Starts a program for each sample and stops it, as a video reader does with its decoder."""

    def __len__(self):
        return 1

    def __getitem__(self, index):
        with subprocess.Popen(["sleep", "20"]) as program:
            program.terminate()
        if not (fork := os.fork()):
            time.sleep(20)
            os._exit(0)
        os.kill(fork, signal.SIGTERM)
        return [program.returncode, os.waitstatus_to_exitcode(os.waitpid(fork, 0)[1])]


def watched(folder):
    trainer = Engine(lambda _, batch: batch)
    zero.Checkpoint({"trainer": trainer}, folder).attach(trainer, on_signal=signal.SIGTERM)
    return trainer


def decode(folder):
    return watched(folder).run(DataLoader(Decoded(), None, **WORKERS)).output


def test_programs_that_a_worker_starts_can_be_terminated(ranks, tmp_path):
    assert ranks(1).run(decode, tmp_path) == [[-signal.SIGTERM] * 2]


class Stuck(Dataset):
    """The second worker never finishes its sample."""

    def __len__(self):
        return 2

    def __getitem__(self, index):
        if get_worker_info().id:
            time.sleep(600)
        return index


@on_ranks(1)
def test_the_rank_can_stop_a_stuck_worker_during_the_run(tmp_path):
    def peek():
        next(iter(DataLoader(Stuck(), **WORKERS)))
        assert not multiprocessing.active_children()

    trainer = watched(tmp_path)
    trainer.add_event_handler(Events.STARTED, peek)
    trainer.run([0])


def terminate_after_the_run(folder):
    loader = DataLoader(range(4), persistent_workers=True, **WORKERS)
    watched(folder).run(loader)
    workers = multiprocessing.active_children()
    for worker in workers:
        os.kill(worker.pid, signal.SIGTERM)  # as the exit of the rank does
        worker.join(60)
    return [worker.exitcode for worker in workers]


def test_persistent_workers_end_on_the_signal_once_the_run_is_over(tmp_path):
    with Ranks(1) as fresh:
        assert fresh.run(terminate_after_the_run, tmp_path) == [[0, 0]]
