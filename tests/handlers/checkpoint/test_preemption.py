"""A signal to any rank saves and ends the run on all, and the next run ends as an unbroken one."""

import contextlib
import json
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import time

import pytest
import torch
from ignite.engine import Engine, Events, create_supervised_trainer
from ignite.handlers import global_step_from_engine
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

import ignite_zero as zero
from ignite_zero._comm.group import RankGroup
from tests.handlers.checkpoint import preempted
from tests.support.awkward import SHARD_ALL
from tests.support.checkpoints import listing, saver
from tests.support.logs import no_warnings
from tests.support.marks import on_ranks
from tests.support.ranks import free_port, rank, world

pytestmark = pytest.mark.filterwarnings("ignore:.*(worker processes|fork)")


class Job:
    """Two epochs of six batches, in windows of three."""

    def __init__(self, style, handler, on_signal=(signal.SIGTERM, signal.SIGUSR1), **options):
        torch.manual_seed(0)
        self.model = model = nn.Sequential(nn.Linear(4, 16), nn.Dropout(0.5), nn.Linear(16, 4))
        optimizer = torch.optim.AdamW(model.parameters(), 0.01)
        if style == "ddp":
            model = DistributedDataParallel(model)
        else:
            optimizer = zero.ZeroOptimizer(model, optimizer, stage=3, **SHARD_ALL)
        if style == "update":
            self.trainer = Engine(lambda _, batch: nn.functional.mse_loss(model(batch[0]), batch[1]))
            zero.ZeroUpdate(optimizer, 3).attach(self.trainer)
        else:
            self.trainer = create_supervised_trainer(model, optimizer, nn.MSELoss(), gradient_accumulation_steps=3)
        to_save = {"model": model, "optimizer": optimizer, "trainer": self.trainer}
        self.checkpoint = zero.Checkpoint(to_save, handler, **options)
        self.completed = []
        self.checkpoint.attach(self.trainer, on_signal=on_signal)
        self.trainer.add_event_handler(Events.COMPLETED, lambda: self.completed.append(True))
        torch.manual_seed(rank())
        self.loader = DataLoader([(torch.randn(4), torch.randn(4)) for _ in range(12)], 2, shuffle=True)

    def signal_at(self, event, number=signal.SIGTERM):
        if rank() == world() - 1:
            self.trainer.add_event_handler(event, lambda: signal.raise_signal(number))
        return self

    def run(self):
        self.trainer.run(self.loader, max_epochs=2)
        return {name: tensor.tolist() for name, tensor in self.model.state_dict().items()}


@pytest.mark.parametrize(("style", "kind"), [("update", "async"), ("stock", "sharded"), ("ddp", "disk")])
@on_ranks(2)
def test_all_ranks_stop_at_the_end_of_the_window(style, kind, tmp_path):
    truth = Job(style, saver(kind, tmp_path / "whole")).run()
    for sent, stop, number in [(1, 3, signal.SIGTERM), (5, 6, signal.SIGUSR1), (8, 9, signal.SIGTERM)]:
        job = Job(style, saver(kind, tmp_path / "cut")).signal_at(Events.ITERATION_STARTED(once=sent), number)
        job.checkpoint.resume()
        with no_warnings():
            job.run()
        assert (job.checkpoint.interrupted, job.trainer.state.iteration, job.completed) == (True, stop, [])
        assert listing(tmp_path / "cut") == [f"checkpoint_{stop}.pt"]
        assert signal.getsignal(number) == signal.SIG_DFL
    assert job.run() == truth, "a second run() in the same process"
    assert (job.checkpoint.interrupted, job.completed) == (False, [True])


def meetings(style, folder, on_signal):
    job = Job(style, folder, on_signal)
    counts = []
    job.trainer.add_event_handler(Events.ITERATION_STARTED, lambda: counts.append(RankGroup.of().coordinator.meetings))
    job.run()
    return counts[5] - counts[0]


@pytest.mark.parametrize("style", ["update", "stock"])
def test_watching_adds_no_meeting(style, ranks, tmp_path):
    watching, not_watching = (ranks(2).run(meetings, style, tmp_path, number) for number in (signal.SIGTERM, None))
    assert watching == not_watching


@on_ranks(2)
def test_a_signal_during_a_regular_save_ends_the_run_with_that_save(tmp_path):
    job = Job("update", tmp_path)
    saved = []
    job.model.register_state_dict_pre_hook(lambda *_: rank() and signal.raise_signal(signal.SIGTERM))
    job.trainer.add_event_handler(job.checkpoint.SAVED_CHECKPOINT, lambda: saved.append(job.trainer.state.iteration))
    job.trainer.run(job.loader, max_epochs=2)
    assert (job.checkpoint.interrupted, saved) == (True, [6])


def test_a_save_for_a_signal_is_named_and_ranked_like_the_others(tmp_path):
    def job():
        made = Job("update", tmp_path)
        made.checkpoint.global_step_transform = global_step_from_engine(made.trainer)
        made.checkpoint.resume()
        return made

    job().signal_at(Events.ITERATION_STARTED(once=2)).run()
    assert listing(tmp_path) == ["checkpoint_1.pt"]
    job().run()
    assert listing(tmp_path) == ["checkpoint_2.pt"]


def test_the_earlier_handler_is_back_after_an_error(tmp_path):
    job = Job("update", tmp_path)
    before = signal.signal(signal.SIGUSR1, print)
    job.trainer.add_event_handler(Events.ITERATION_COMPLETED, lambda: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        job.run()
    assert signal.signal(signal.SIGUSR1, before) is print


@pytest.mark.parametrize("bad", ["SIGTERM", signal.SIGKILL, [], 999, True], ids=repr)
def test_what_is_no_signal_that_can_be_caught_is_refused(bad, tmp_path):
    with pytest.raises(ValueError, match="such as signal.SIGTERM"):
        Job("update", tmp_path, bad)


def test_a_checkpoint_with_a_score_cannot_save_on_a_signal(tmp_path):
    with pytest.raises(ValueError, match="second Checkpoint"):
        Job("update", tmp_path, score_name="accuracy")


def test_signals_cannot_be_watched_outside_the_main_thread(tmp_path):
    job = Job("update", tmp_path)
    errors = []
    thread = threading.Thread(target=lambda: errors.append(pytest.raises(RuntimeError, job.run)))
    thread.start()
    thread.join()
    errors[0].match("main thread")


@pytest.mark.parametrize("waits", [True, False], ids=["once it runs", "at once"])
def test_a_forked_process_can_still_be_terminated(waits, tmp_path):
    def fork():
        ready = context.Event()
        child = context.Process(target=lambda: (ready.set(), time.sleep(60)))
        child.start()
        if waits:
            ready.wait()
        child.terminate()
        child.join()
        assert child.exitcode == -signal.SIGTERM

    job = Job("update", tmp_path)
    context = multiprocessing.get_context("fork")
    job.trainer.add_event_handler(Events.STARTED, fork)
    job.run()


@on_ranks(2)
def test_a_validation_is_finished_though_its_workers_get_the_signal_too(tmp_path):
    def send():
        pids = [os.getpid(), *(child.pid for child in multiprocessing.active_children())]
        subprocess.run(["sh", "-c", f"kill -TERM {' '.join(map(str, pids))}"], check=True)

    job = Job("update", tmp_path)
    evaluator = Engine(lambda *_: None)
    loader = DataLoader(range(20), num_workers=1, multiprocessing_context="fork")
    evaluator.add_event_handler(Events.ITERATION_COMPLETED(once=2), send)
    job.trainer.add_event_handler(Events.EPOCH_COMPLETED, lambda: evaluator.run(loader))
    job.run()
    assert (job.checkpoint.interrupted, job.trainer.state.iteration, evaluator.state.iteration) == (True, 6, 20)


def unbroken(folder):
    return preempted.job(folder)[2]()


def kill():
    signal.raise_signal(signal.SIGTERM)
    for worker in multiprocessing.active_children():
        worker.kill()
        multiprocessing.connection.wait([worker.sentinel])


def with_dead_workers(folder):
    trainer, checkpoint, fit = preempted.job(folder)
    trainer.add_event_handler(Events.ITERATION_STARTED(once=2), kill)
    fit()
    assert (checkpoint.interrupted, trainer.state.iteration) == (True, preempted.WINDOW)
    return fit()


def test_the_window_is_finished_though_the_workers_have_died(ranks, tmp_path):
    assert ranks(2).run(with_dead_workers, tmp_path / "cut") == ranks(2).run(unbroken, tmp_path / "whole")


@on_ranks(1)
def test_an_epoch_is_begun_though_persistent_workers_have_died(tmp_path):
    results = []
    for name in ("cut", "whole"):
        job = Job("stock", tmp_path / name)
        workers = {"num_workers": 1, "persistent_workers": True, "multiprocessing_context": "fork"}
        job.loader = DataLoader(job.loader.dataset, 2, shuffle=True, **workers)
        if name == "cut":
            job.trainer.add_event_handler(Events.EPOCH_STARTED(once=2), kill)
            job.run()
            assert (job.checkpoint.interrupted, job.trainer.state.iteration) == (True, 9)
        results.append(job.run())
        job.loader._iterator._shutdown_workers()
    assert results[0] == results[1]


def read_when_there(folder, name):
    paths = [folder / f"{name}-{rank}" for rank in range(2)]
    deadline = time.monotonic() + 150
    while not all(path.exists() for path in paths):
        assert time.monotonic() < deadline, (folder / "log").read_text()
        time.sleep(0.02)
    return [json.loads(path.read_text()) for path in paths]


# Each launch takes many seconds. ALL_LAUNCHES=1 tries every target under both launchers.
LAUNCHES = [("torchrun", "launcher"), ("spawn", "launcher")]
if os.environ.get("ALL_LAUNCHES"):
    LAUNCHES += [(launcher, target) for launcher in ("torchrun", "spawn") for target in ("rank", "group")]


@pytest.mark.parametrize(("launcher", "target"), LAUNCHES)
@pytest.mark.long
def test_a_signalled_job_under_a_launcher_saves_and_ends_as_an_unbroken_one(launcher, target, ranks, tmp_path):
    """torchrun passes the signal on to each rank and its workers. The launcher of ``idist.Parallel`` just dies."""
    port = str(free_port())
    script = [preempted.__file__, tmp_path]
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-port", port, *script]
    with open(tmp_path / "log", "w") as log:
        command = [sys.executable, *(torchrun if launcher == "torchrun" else [*script, "spawn", port])]
        process = subprocess.Popen(command, stdout=log, stderr=log, start_new_session=True)
    pids = []
    try:
        pids = read_when_there(tmp_path, "training")
        if target == "rank":
            os.kill(pids[1], signal.SIGTERM)
        elif target == "launcher":
            os.kill(process.pid, signal.SIGTERM)
        else:
            os.killpg(process.pid, signal.SIGTERM)
        if target != "rank":  # The ranks must not run on before the launcher has acted.
            deadline = time.monotonic() + 60
            while process.poll() is None and time.monotonic() < deadline:
                if (tmp_path / "log").read_text().count("closing signal") == 2:
                    break
                time.sleep(0.02)
        (tmp_path / "training-sent").touch()
        for pid in read_when_there(tmp_path, "saving"):
            os.kill(pid, signal.SIGTERM)
        (tmp_path / "saving-sent").touch()
        assert read_when_there(tmp_path, "result") == [[True, 2 * preempted.WINDOW]] * 2
        assert process.wait(60) == 0 or target != "rank"
        pids = []
    finally:
        process.kill()
        for pid in pids:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
    assert ranks(2).run(unbroken, tmp_path / "checkpoints") == ranks(2).run(unbroken, tmp_path / "whole")
