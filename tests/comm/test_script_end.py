"""Rank 0 saves alone in the last lines of a script, while the other ranks are on their way out."""

import os
import subprocess
import sys

import pytest
import torch

from tests.support.ranks import free_port
from tests.support.truth import Net, assert_same_weights, seeded

SCRIPT = """
import sys, time
import ignite.distributed as idist, torch, torch.distributed as dist
import ignite_zero as zero
from tests.support.truth import TIGHT, Net, adamw, seeded

def training(local_rank):
    model = seeded(Net)
    optimizer = zero.ZeroOptimizer(model, adamw(model.parameters()), timeout=600, **TIGHT)
    if local_rank == 1 and ending == "crash":
        raise KeyError("a fault of the script")
    if local_rank == 0:
        time.sleep(2.5)
        torch.save(model.state_dict(), path)

ending, path = sys.argv[1:]
if ending == "exit":
    dist.init_process_group("gloo")
    training(dist.get_rank())
else:
    with idist.Parallel("gloo") as parallel:
        parallel.run(training)
"""


def run_script(ending, path):
    """Return each rank's exit status and error output."""
    shared = {
        "WORLD_SIZE": "2",
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(free_port()),
        "GLOO_SOCKET_IFNAME": "lo",
    }
    processes = [
        subprocess.Popen(
            [sys.executable, "-c", SCRIPT, ending, path],
            env=os.environ | shared | {"RANK": str(rank), "LOCAL_RANK": str(rank)},
            stderr=subprocess.PIPE,
            text=True,
        )
        for rank in range(2)
    ]
    try:
        errors = [process.communicate(timeout=240)[1] for process in processes]
    finally:
        for process in processes:
            process.kill()
    return [process.returncode for process in processes], errors


@pytest.mark.sweep(1)
@pytest.mark.parametrize("ending", ["destroy", "exit"])
def test_the_other_ranks_serve_until_rank_0_has_saved(tmp_path, ending):
    statuses, errors = run_script(ending, tmp_path / "model.pt")
    assert statuses == [0, 0], errors
    loaded = Net()
    loaded.load_state_dict(torch.load(tmp_path / "model.pt"))
    assert_same_weights(loaded, seeded(Net), atol=0)


def test_a_rank_that_fails_does_not_stay_to_serve(tmp_path):
    statuses, errors = run_script("crash", tmp_path / "model.pt")
    assert statuses == [1, 1]
    assert "rank 1 died" in errors[0]
