"""``ShardedSaver(asynchronous=True)``: training goes on, and nothing is lost or goes unnoticed."""

import os
import threading
import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from ignite.engine import Engine, Events
from torch import nn

import ignite_zero as zero
from ignite_zero._checkpoint.formats import writer
from tests.support.awkward import plain_state, state_in, train, trained
from tests.support.checkpoints import assert_state, engine_at, listing, save, saver
from tests.support.logs import no_warnings
from tests.support.marks import on_ranks
from tests.support.ranks import CONTEXT


def before_each_write(action):
    write = writer.write
    return mock.patch.object(writer, "write", lambda *arguments: (action(), write(*arguments)))


@on_ranks(3)
def test_training_goes_on_and_the_checkpoint_is_that_of_its_moment(tmp_path):
    objects = trained()
    gate = threading.Event()
    checkpoint = zero.Checkpoint(objects, saver("async", tmp_path))
    save(checkpoint, 1)
    train(*objects.values(), [1])
    idle = zero.memory_stats(objects["model"])["host"]["buffers"]["current"]
    with before_each_write(lambda: gate.wait(60)):
        checkpoint(engine_at(2))
        assert zero.memory_stats(objects["model"])["host"]["buffers"]["current"] > idle
        train(*objects.values(), [2, 3])
        assert [name for name in listing(tmp_path) if not name.startswith(".")] == ["checkpoint_1.pt"]
        gate.set()
        deadline = time.monotonic() + 60
        while os.listdir(tmp_path) != ["checkpoint_2.pt"]:  # The commit needs no further call.
            assert time.monotonic() < deadline
            time.sleep(0.01)
    assert_state(state_in(tmp_path / "checkpoint_2.pt"), plain_state(2))
    checkpoint.save_handler.wait()
    assert zero.memory_stats(objects["model"])["host"]["buffers"]["current"] == idle


def fails_in_the_background(folder, iterations, terminate):
    objects = trained(0)
    writes = []

    def second_fails():
        writes.append(None)
        if len(writes) == 2 and dist.get_rank() == 1:
            raise OSError("the disk is gone")

    trainer = Engine(lambda engine, step: train(*objects.values(), [step]))
    checkpoint = zero.Checkpoint(objects, saver("async", folder))
    trainer.add_event_handler(Events.ITERATION_COMPLETED(every=2), checkpoint)
    if terminate:
        trainer.add_event_handler(Events.ITERATION_COMPLETED(once=5), lambda: trainer.terminate(skip_completed=True))
    with before_each_write(second_fails), pytest.raises(OSError, match="the disk is gone"):
        trainer.run(range(iterations))
    assert listing(folder) == [checkpoint.last_checkpoint.name] == ["checkpoint_2.pt"]
    assert save(checkpoint, 9).exists()
    assert listing(folder) == ["checkpoint_9.pt"]
    return trainer.state.iteration


@pytest.mark.parametrize(("iterations", "terminate", "surfaces"), [(9, False, 6), (5, False, 5), (9, True, 5)])
def test_a_failure_surfaces_at_the_next_save_or_the_end(iterations, terminate, surfaces, ranks, tmp_path):
    assert ranks(2).run(fails_in_the_background, tmp_path, iterations, terminate) == [surfaces] * 2


def test_the_checkpoint_is_there_for_the_handlers_of_the_runs_end(tmp_path):
    trainer = Engine(lambda engine, batch: None)
    seen = []
    checkpoint = zero.Checkpoint({"model": nn.Linear(2, 2)}, saver("async", tmp_path))
    trainer.add_event_handler(Events.COMPLETED, lambda: seen.append(os.listdir(tmp_path)))
    trainer.add_event_handler(Events.EPOCH_COMPLETED, checkpoint)
    with before_each_write(lambda: time.sleep(0.2)):
        trainer.run([0])
    assert seen == [["model_1.pt"]]


def save_and_leave(folder):
    before_each_write(lambda: time.sleep(0.5)).start()
    zero.Checkpoint(trained(stage=None), saver("async", folder))(engine_at(1))


def test_the_process_does_not_exit_before_the_write_is_safe(tmp_path):
    process = CONTEXT.Process(target=save_and_leave, args=(tmp_path,))
    process.start()
    process.join(120)
    assert process.exitcode == 0
    assert_state(state_in(tmp_path / "checkpoint_1.pt"), plain_state(1))


@pytest.mark.parametrize("limit", [None, "4MB"])
@on_ranks(2)
def test_a_copy_that_does_not_fit_makes_the_save_synchronous(limit, tmp_path):
    torch.manual_seed(0)
    model = nn.Sequential(*[nn.Linear(128, 128) for _ in range(64)])
    placement = {"offload_optimizer": "disk", "offload_params": "disk", "offload_dir": tmp_path}
    optimizer = torch.optim.AdamW(model.parameters())
    optimizer = zero.ZeroOptimizer(
        model, optimizer, stage=3, chunk_size=20_000, param_persistence_threshold=0, host_memory=limit, **placement
    )
    model(torch.ones(128)).sum().backward()
    optimizer.step()
    checkpoint = zero.Checkpoint({"model": model, "optimizer": optimizer}, saver("async", tmp_path / "saved"))
    with pytest.warns(UserWarning, match="saves synchronously.*host_memory"):
        checkpoint(engine_at(1))
    assert checkpoint.last_checkpoint.exists()
    with no_warnings():
        checkpoint(engine_at(2))
    if limit:
        with pytest.raises((MemoryError, RuntimeError), match="ShardedSaver"):
            save(zero.Checkpoint({"model": model, "optimizer": optimizer}, tmp_path / "whole"), 1)
