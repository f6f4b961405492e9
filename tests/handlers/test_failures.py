"""Ranks that die, stay away or are interrupted."""

import contextlib
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from ignite.engine import Events, create_supervised_evaluator

import ignite_zero as zero
from tests.support.classifier import batches, sharded, update_trainer
from tests.support.ranks import Ranks, free_port, rank

TIMEOUT = 3


def _lose_rank_1(stage, engine_kind, dies, flag, **settings):
    sharded(stage, **settings)  # The first meeting of fresh processes may take longer than TIMEOUT.
    model, optimizer = sharded(stage, timeout=TIMEOUT, **settings)
    engine = update_trainer(model, optimizer) if engine_kind == "trainer" else create_supervised_evaluator(model)
    zero.ZeroJoin(model).attach(engine)
    left = []

    @engine.on(Events.ITERATION_COMPLETED(once=2))
    def leave():
        left.append(time.monotonic())
        if rank() == 1:
            while not dies and len(list(flag.iterdir())) < 2:
                time.sleep(0.05)
            os.kill(os.getpid(), signal.SIGKILL)

    with pytest.raises(RuntimeError) as error:
        engine.run(batches(5))
    (flag / str(rank())).touch()
    return str(error.value), time.monotonic() - left[0]


@pytest.mark.parametrize(
    ("stage", "engine", "dies", "shared_memory"),
    [
        (1, "trainer", True, True),
        (2, "trainer", False, False),
        (3, "trainer", True, False),
        (3, "evaluator", False, True),
    ],
)
def test_a_lost_rank_is_named_within_the_timeout(stage, engine, dies, shared_memory, tmp_path):
    with Ranks(3) as fresh:
        results = fresh.run(_lose_rank_1, stage, engine, dies, tmp_path, shared_memory=shared_memory, dying=[1])
    for message, seconds in (results[0], results[2]):
        assert "rank 1" in message.lower()
        assert "the end of an iteration" in message
        assert seconds < TIMEOUT + 1


ENDLESS = """
import os, pathlib, sys
import ignite.distributed as idist
from ignite.engine import Events
from tests.support.classifier import batches, sharded, update_trainer

def training(rank, folder):
    trainer = update_trainer(*sharded(3, offload_optimizer="disk", offload_params="disk", offload_dir=folder / "swap"))
    trainer.add_event_handler(Events.ITERATION_COMPLETED(once=3), lambda: (folder / f"{os.getpid()}.pid").touch())
    trainer.run(batches(8), max_epochs=10**9)

if __name__ == "__main__":
    with idist.Parallel("gloo", nproc_per_node=2) as parallel:
        parallel.run(training, pathlib.Path(sys.argv[1]))
"""


def running_in_group(group):
    found = []
    for path in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError):
            state, _, its_group = path.read_text().rpartition(")")[2].split()[:3]
            if int(its_group) == group and state != "Z":
                found.append(int(path.parent.name))
    return found


def wait_until(condition, seconds):
    deadline = time.monotonic() + seconds
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.1)
    return condition()


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_ctrl_c_ends_the_run_and_leaves_nothing(tmp_path):
    (tmp_path / "endless.py").write_text(ENDLESS)
    root = str(Path(__file__).parents[2])
    log = tmp_path / "log"
    environment = {**os.environ, "PYTHONPATH": root, "MASTER_PORT": str(free_port()), "GLOO_SOCKET_IFNAME": "lo"}
    with log.open("w") as output:
        run = subprocess.Popen(
            [sys.executable, tmp_path / "endless.py", tmp_path],
            env={**environment, "OMP_NUM_THREADS": "1"},
            stderr=output,
            start_new_session=True,
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # A background job inherits it ignored.
        )
    try:
        wait_until(lambda: len(list(tmp_path.glob("*.pid"))) == 2 or run.poll() is not None, 180)
        assert run.poll() is None, log.read_text()
        maps = "".join(Path(f"/proc/{path.stem}/maps").read_text() for path in tmp_path.glob("*.pid"))
        segments = {line.split()[5] for line in maps.splitlines() if "/dev/shm/" in line}
        assert segments, "the run was expected to use shared memory"
        os.killpg(run.pid, signal.SIGINT)  # As a terminal does.
        # The ranks' timeout is 30 s, so this shows that nobody waited for it.
        assert wait_until(lambda: not running_in_group(run.pid), 20), log.read_text()
    finally:
        if running_in_group(run.pid):
            os.killpg(run.pid, signal.SIGKILL)
        run.wait()
    assert run.returncode != 0
    assert not [path for path in (tmp_path / "swap").rglob("*") if path.is_file()]
    assert not [segment for segment in segments if os.path.exists(segment)]
