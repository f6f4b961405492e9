"""The manual's command for restarts, run as on two hosts. Only its address and the number of ranks are changed."""

import subprocess

import pytest

from tests.cluster import job
from tests.cluster.recipes import logs, prepare, printed, replaced, wait_until
from tests.support.ranks import free_port

pytestmark = pytest.mark.long
HOSTS = 2


@pytest.mark.parametrize(
    ("moment", "lives"),
    [
        ("before the process group", [0]),
        ("before set-up", [0]),
        ("during set-up", [0]),
        ("after set-up", [0, job.EPOCH_LENGTH]),
    ],
)
def test_a_job_whose_rank_is_killed_restarts_and_ends_as_an_unbroken_one(moment, lives, ranks, tmp_path):
    command = replaced(printed("hosts.md", "--max-restarts"), "host0:29500", f"127.0.0.1:{free_port()}")
    command = replaced(command, "--nproc-per-node 8", "--nproc-per-node 1")
    environment = prepare(tmp_path) | {"TROUBLE": moment, "PET_LOCAL_ADDR": "127.0.0.1"}
    launchers = []
    try:
        for host in range(HOSTS):
            with open(tmp_path / f"host{host}.out", "w") as log:
                options = {"cwd": tmp_path, "env": environment, "stdout": log, "stderr": log}
                launchers.append(subprocess.Popen(f"exec env {command}", shell=True, **options))
        wait_until(lambda: all(launcher.poll() is not None for launcher in launchers), tmp_path)
    finally:
        for launcher in launchers:
            launcher.terminate()
            launcher.wait()
    assert [launcher.returncode for launcher in launchers] == [0] * HOSTS, logs(tmp_path)
    assert (tmp_path / "trouble-1").exists()
    began, weights = job.outcome(tmp_path, HOSTS)
    assert began == [lives] * HOSTS
    assert weights == ranks(HOSTS).run(job.unbroken, tmp_path / "unbroken")
