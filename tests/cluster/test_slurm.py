"""The manual's Slurm script on a real Slurm. Only the number of ranks on a node is changed, from 8 to 2."""

import pytest

from tests.cluster import job, slurm
from tests.cluster.recipes import logs, prepare, printed, replaced, wait_until

pytestmark = pytest.mark.long
RANKS = 4


@pytest.fixture
def cluster():
    if reason := slurm.why_absent():
        pytest.skip(reason)
    with slurm.two_nodes() as started:
        yield started


def check_that_the_job_goes_on(cluster, ranks, folder, disturb):
    """Submit the script, and call ``disturb`` with the job's number when all ranks are in their first validation."""
    script = replaced(printed("resuming.md", "#SBATCH"), "--nproc-per-node=8", "--nproc-per-node=2")
    environment = prepare(folder) | {"TROUBLE": "signal"}
    number = cluster.run("sbatch", "--parsable", input=script, cwd=folder, env=environment)

    def has_left_the_queue():
        return not cluster.run("squeue", "--noheader")

    wait_until(lambda: len(list(folder.glob("trouble-*"))) == RANKS or has_left_the_queue(), folder)
    assert not has_left_the_queue(), logs(folder)
    disturb(number)
    wait_until(has_left_the_queue, folder)
    report = cluster.run("scontrol", "show", "job", number).split()
    assert {"JobState=COMPLETED", "Restarts=1"} <= set(report), logs(folder)
    began, weights = job.outcome(folder, RANKS)
    assert began == [[0, job.EPOCH_LENGTH]] * RANKS, logs(folder)
    assert weights == ranks(RANKS).run(job.unbroken, folder / "unbroken")


def test_a_job_near_its_time_limit_saves_requeues_itself_and_ends_as_an_unbroken_one(cluster, ranks, tmp_path):
    def leave_five_minutes(number):
        minutes, _ = cluster.run("squeue", "--noheader", "--format=%M").split(":")
        cluster.run("scontrol", "update", f"JobId={number}", f"TimeLimit={int(minutes) + 5}")
        wait_until(lambda: any((tmp_path / "runs" / "a").glob("checkpoint_*")), tmp_path)
        cluster.run("scontrol", "update", f"JobId={number}", "TimeLimit=04:00:00")

    check_that_the_job_goes_on(cluster, ranks, tmp_path, leave_five_minutes)


def test_a_job_that_slurm_takes_off_its_nodes_saves_and_ends_as_an_unbroken_one(cluster, ranks, tmp_path):
    check_that_the_job_goes_on(cluster, ranks, tmp_path, lambda number: cluster.run("scontrol", "requeue", number))
