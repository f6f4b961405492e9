"""A scheduler's SIGTERM also reaches a process pool that a validation uses. The run must still end in a save."""

import multiprocessing
import os
import signal
import subprocess
from concurrent.futures import ProcessPoolExecutor

import pytest
from ignite.engine import Engine, Events

import ignite_zero as zero
from tests.support.marks import on_ranks

FORK = multiprocessing.get_context("fork")
POOLS = {"Pool": lambda: FORK.Pool(1), "ProcessPoolExecutor": lambda: ProcessPoolExecutor(1, FORK)}


def square_after_a_signal(number):
    """Have another process signal this worker and its rank, as a scheduler does."""
    subprocess.run(["sh", "-c", f"kill -TERM {os.getpid()} {os.getppid()}"], check=True)
    return number**2


@pytest.mark.parametrize("kind", POOLS)
@on_ranks(1, deadline=60)
def test_a_pool_finishes_its_work_and_can_still_be_closed(kind, tmp_path):
    squares = []

    def validate():
        with POOLS[kind]() as pool:
            squares.extend(pool.map(square_after_a_signal, range(3)))

    trainer = Engine(lambda *_: None)
    checkpoint = zero.Checkpoint({"trainer": trainer}, tmp_path)
    checkpoint.attach(trainer, Events.COMPLETED, on_signal=signal.SIGTERM)
    trainer.add_event_handler(Events.EPOCH_COMPLETED, validate)
    earlier_children = set(multiprocessing.active_children())
    trainer.run(range(3), max_epochs=2)
    assert squares == [0, 1, 4]
    assert checkpoint.interrupted
    assert checkpoint.last_checkpoint.name == "trainer_3.pt"
    assert set(multiprocessing.active_children()) <= earlier_children
