"""A real Slurm of two nodes, from the distribution's packages.

The daemons have namespaces of their own. So they see no network but their own loopback, and they and their jobs all end
with the first process. Each node claims the processors and GPUs that the manual's script asks for. The GPUs are empty
files, which no job is told about.
"""

import contextlib
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

from tests.cluster.recipes import wait_until

PROGRAMS = ("slurmctld", "slurmd", "sbatch", "munged", "ip", "unshare", "nsenter")
NAMESPACES = ["unshare", "--net", "--mount", "--uts", "--pid", "--fork", "--mount-proc", "--kill-child"]
PATH = f"{os.environ['PATH']}:/usr/sbin:/sbin"

HOSTS = "127.0.0.1 localhost\n127.0.0.10 head\n127.0.0.11 node1\n127.0.0.12 node2\n"
CONFIGURATION = """\
ClusterName=recipes
SlurmctldHost=head(127.0.0.10)
SlurmUser=root
StateSaveLocation={folder}/state
SlurmctldPidFile={folder}/head.pid
SlurmdPidFile={folder}/%n.pid
SlurmdSpoolDir={folder}/%n
# A requeued job waits until its old credential has expired.
AuthInfo=socket={folder}/munge,cred_expire=20
SchedulerParameters=sched_interval=2,batch_sched_delay=0
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
GresTypes=gpu
SlurmdParameters=config_overrides
# The tests must pass on a busy machine, where a save can take longer than the default of 30 s.
KillWait=120
MessageTimeout=60
NodeName=DEFAULT CPUs=64 RealMemory=4096 Gres=gpu:8
NodeName=node1 NodeAddr=127.0.0.11 Port=6821
NodeName=node2 NodeAddr=127.0.0.12 Port=6822
PartitionName=both Nodes=node[1-2] Default=YES
"""
START = """\
set -e
ip link set lo up
ip address add 127.0.0.10/8 dev lo  # Without a second address, Slurm's look-ups of names fail.
mount --bind hosts /etc/hosts
hostname head
munged --foreground --force --socket="$PWD/munge" --key-file=key --pid-file=munge.pid --seed-file=munge.seed &
until [ -S munge ]; do sleep 0.1; done
slurmctld -D &
for node in node1 node2; do
    unshare --uts sh -c "hostname $node && exec slurmd -D -N $node" &
done
touch started
wait
"""


def why_absent():
    """Return the reason why no cluster can be started here, or ``None``."""
    if missing := [name for name in PROGRAMS if not shutil.which(name, path=PATH)]:
        packages = "slurmctld slurmd slurm-client munge iproute2"
        return f"needs {', '.join(missing)}. On Debian: apt-get install {packages}"
    if os.geteuid() != 0 or subprocess.run([*NAMESPACES, "true"], capture_output=True).returncode:
        return "needs root, with the right to make namespaces"
    return None


class Cluster:
    def __init__(self, first_process, variables):
        self._enter = ["nsenter", f"--net=/proc/{first_process.pid}/ns/net"]
        self._variables = variables

    def run(self, *command, env=os.environ, **options):
        """Run one of Slurm's commands, and return what it prints."""
        command = [*self._enter, *command]
        result = subprocess.run(command, env=dict(env) | self._variables, capture_output=True, text=True, **options)
        assert result.returncode == 0, result.stderr
        return result.stdout.strip()


@contextlib.contextmanager
def two_nodes():
    with tempfile.TemporaryDirectory() as name:  # pytest's folders have names that are too long for a socket.
        folder = Path(name)
        _configure(folder)
        variables = {"SLURM_CONF": str(folder / "slurm.conf")}
        with open(folder / "daemons.out", "w") as log:
            command = [*NAMESPACES, "bash", "-c", START]
            environment = os.environ | variables | {"PATH": PATH}
            process = subprocess.Popen(command, cwd=folder, env=environment, stdout=log, stderr=log)
        try:
            wait_until((folder / "started").exists, folder, 60)
            cluster = Cluster(process, variables)
            wait_until(lambda: cluster.run("sinfo", "--noheader", "--format=%D %T") == "2 idle", folder, 120)
            yield cluster
        finally:
            process.kill()
            process.wait()


def _configure(folder):
    for name in ("state", "node1", "node2"):
        (folder / name).mkdir()
    for index in range(8):
        (folder / f"gpu{index}").touch()
    (folder / "key").touch(0o600)
    (folder / "key").write_bytes(os.urandom(128))
    (folder / "hosts").write_text(HOSTS)
    (folder / "gres.conf").write_text(f"Name=gpu File={folder}/gpu[0-7] Flags=no_gpu_env\n")
    (folder / "slurm.conf").write_text(CONFIGURATION.format(folder=folder))
