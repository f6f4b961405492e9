"""Train, checkpoint and resume on two torchrun nodes, then cut the link between them.

    sudo python examples/benchmarks/two_hosts.py

Each node has two ranks and is a host of its own as far as a process can tell: its own network namespace, host name
and /dev/shm. One virtual cable joins the two and leads nowhere else. Needs root, `ip` (iproute2) and `unshare`.

1. With weights sharded over all four ranks, and then with shard_size=2, a run that stops half-way and resumes must end
   with the weights of an uninterrupted run, bit for bit, and with the losses of plain PyTorch in one process.
2. When the cable goes down in mid-training, every rank must raise within `timeout`.
"""

import argparse
import contextlib
import hashlib
import json
import os
import shutil
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
import torch.distributed as dist
import workload
from ignite.engine import Engine, Events

import ignite_zero as zero

NODES = 2
RANKS_PER_NODE = 2
TOKENS = 32
ADDRESSES = ["192.0.2.1", "192.0.2.2"]  # Reserved for documentation, so they are nobody's.
CABLE = "cable"


def build():
    torch.manual_seed(0)
    return workload.Transformer(128, 4)


def rank_main(folder, steps, settings):
    """Be one rank, started by torchrun, and leave its outcome in the folder."""
    dist.init_process_group("gloo")
    rank = dist.get_rank()
    model = build()
    losses = []
    optimizer = zero.ZeroOptimizer(model, workload.adamw(model), stage=3, device="cpu", **settings)
    trainer = Engine(lambda engine, batch: workload.loss_of(model, engine.state.epoch, rank, TOKENS))
    zero.ZeroUpdate(optimizer).attach(trainer)
    trainer.add_event_handler(Events.EPOCH_COMPLETED, lambda: losses.append(float(trainer.state.output)))
    trainer.add_event_handler(Events.EPOCH_COMPLETED(once=3), lambda: (folder / "training").touch())
    to_save = {"model": model, "optimizer": optimizer, "trainer": trainer}
    checkpoint = zero.Checkpoint(to_save, zero.ShardedSaver(folder / "checkpoints"))
    trainer.add_event_handler(Events.COMPLETED, checkpoint)
    checkpoint.resume()
    try:
        trainer.run([None], max_epochs=steps)
        weights = b"".join(tensor.numpy().tobytes() for tensor in model.state_dict().values())
        outcome = {"losses": losses, "weights": hashlib.sha256(weights).hexdigest()}
    except RuntimeError as error:
        outcome = {"error": str(error), "time": time.time()}
    (folder / f"partial-{rank}").write_text(json.dumps(outcome))
    (folder / f"partial-{rank}").rename(folder / f"outcome-{rank}")
    if "error" not in outcome:
        dist.destroy_process_group()


def ip(*words):
    subprocess.run(["ip", *words], check=True)


@contextlib.contextmanager
def two_hosts():
    """Yield the names of two network namespaces that a virtual cable joins."""
    hosts = [f"ignite-zero-{os.getpid()}-{node}" for node in range(NODES)]
    with contextlib.ExitStack() as stack:
        for host in hosts:
            ip("netns", "add", host)
            stack.callback(ip, "netns", "delete", host)
        ip("-n", hosts[0], "link", "add", CABLE, "type", "veth", "peer", "name", CABLE, "netns", hosts[1])
        for host, address in zip(hosts, ADDRESSES):
            ip("-n", host, "address", "add", f"{address}/30", "dev", CABLE)
            for link in ("lo", CABLE):
                ip("-n", host, "link", "set", link, "up")
        yield hosts


def stop(process):
    """Kill a node. It is the first process of a PID namespace, so everything that it started ends with it."""
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()


class Run:
    """One torchrun job on both hosts."""

    def __init__(self, hosts, folder, steps, **settings):
        folder.mkdir(exist_ok=True)
        self.folder = folder
        self.nodes = []
        self.files = [folder / f"outcome-{rank}" for rank in range(NODES * RANKS_PER_NODE)]
        for file in self.files:
            file.unlink(missing_ok=True)
        environment = os.environ | {"GLOO_SOCKET_IFNAME": CABLE, "OMP_NUM_THREADS": "1"}
        as_own_host = 'hostname "$0" && mount -t tmpfs shm /dev/shm && exec "$@"'
        for node, host in enumerate(hosts):
            command = ["ip", "netns", "exec", host, "unshare", "--uts", "--pid", "--fork", "--mount-proc"]
            command += ["sh", "-c", as_own_host, host]
            command += [sys.executable, "-m", "torch.distributed.run", f"--nnodes={NODES}"]
            command += [f"--nproc-per-node={RANKS_PER_NODE}", f"--node-rank={node}", f"--master-addr={ADDRESSES[0]}"]
            command += [__file__, "--as-rank", json.dumps([str(folder), steps, settings])]
            with open(folder / f"log-{node}", "w") as log:
                options = {"stdout": log, "stderr": log, "env": environment, "start_new_session": True}
                self.nodes.append(subprocess.Popen(command, **options))

    def wait_for(self, files, seconds=300):
        deadline = time.monotonic() + seconds
        while not all(file.exists() for file in files):
            if time.monotonic() > deadline or any(node.poll() for node in self.nodes):
                logs = "".join((self.folder / f"log-{node}").read_text()[-4000:] for node in range(NODES))
                raise SystemExit(f"{logs}\nA node failed or hung.")
            time.sleep(0.1)

    def outcomes(self, seconds=300):
        self.wait_for(self.files, seconds)
        return [json.loads(file.read_text()) for file in self.files]

    def __enter__(self):
        return self

    def __exit__(self, *error):
        for node in self.nodes:
            stop(node)


def bytes_on_cable(host):
    output = subprocess.run(["ip", "-n", host, "-json", "-statistics", "link", "show", CABLE], capture_output=True)
    counts = json.loads(output.stdout)[0]["stats64"]
    return counts["rx"]["bytes"] + counts["tx"]["bytes"]


def train(hosts, folder, steps, **settings):
    """Return the mean loss of each step that was run, and a digest of the final weights."""
    with Run(hosts, folder, steps, **settings) as run:
        outcomes = run.outcomes()
    require(all("error" not in outcome for outcome in outcomes), f"training failed: {outcomes}")
    require(len({outcome["weights"] for outcome in outcomes}) == 1, "the ranks ended with different weights")
    losses_by_rank = [outcome["losses"] for outcome in outcomes]
    return [statistics.mean(losses) for losses in zip(*losses_by_rank)], outcomes[0]["weights"]


def plain_losses(steps):
    """Yield the loss of each step in one process of plain PyTorch."""
    model = build()
    ranks = range(NODES * RANKS_PER_NODE)
    optimizer = workload.adamw(model)
    for step in range(1, steps + 1):
        loss = sum(workload.loss_of(model, step, rank, TOKENS) for rank in ranks) / len(ranks)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        yield loss.item()


def require(condition, problem):
    if not condition:
        raise SystemExit(f"FAILED: {problem}")


def check_resuming(hosts, folder, steps, shard_size):
    before = bytes_on_cable(hosts[0])
    losses, weights = train(hosts, folder / f"whole-{shard_size}", steps, shard_size=shard_size)
    parameters = sum(weight.numel() for weight in build().parameters())
    traffic = (bytes_on_cable(hosts[0]) - before) / steps / parameters
    first, _ = train(hosts, folder / f"halves-{shard_size}", steps // 2, shard_size=shard_size)
    second, resumed = train(hosts, folder / f"halves-{shard_size}", steps, shard_size=shard_size)
    gap = max(abs(ours - plain) for ours, plain in zip(losses, plain_losses(steps), strict=True))
    require((first + second, resumed) == (losses, weights), "the resumed run differs from the uninterrupted one")
    require(gap < 1e-4, f"the losses differ from plain PyTorch's by {gap}")
    print(
        f"shard_size={shard_size}: resumed bit for bit; losses within {gap:.0e} of plain PyTorch; "
        f"{traffic:.1f} bytes per parameter and step crossed the cable, set-up included",
        flush=True,
    )


def check_cutting(hosts, folder, timeout, shard_size):
    with Run(hosts, folder / f"cut-{shard_size}", 10**6, timeout=timeout, shard_size=shard_size) as run:
        run.wait_for([run.folder / "training"])
        ip("-n", hosts[1], "link", "set", CABLE, "down")
        cut = time.time()
        outcomes = run.outcomes(seconds=3 * timeout + 10)
    ip("-n", hosts[1], "link", "set", CABLE, "up")
    print(f"shard_size={shard_size}, timeout={timeout:g} s, cable cut:")
    for rank, outcome in enumerate(outcomes):
        print(f"  rank {rank} after {outcome['time'] - cut:.1f} s: {outcome['error'].split('. ')[0]}", flush=True)
    require(all(outcome["time"] - cut <= timeout for outcome in outcomes), "an error came later than the timeout")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--timeout", type=float, default=20)
    parser.add_argument("--only", choices=["resume", "cut"])
    parser.add_argument("--as-rank", type=json.loads, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.as_rank:
        folder, steps, settings = options.as_rank
        return rank_main(Path(folder), steps, settings)
    if os.geteuid() or not (shutil.which("ip") and shutil.which("unshare")):
        parser.error("making network namespaces needs root, and the commands ip (iproute2) and unshare")

    signal.signal(signal.SIGTERM, lambda *_: sys.exit("Terminated."))  # so that the namespaces are removed
    with two_hosts() as hosts, tempfile.TemporaryDirectory() as folder:
        for shard_size in (NODES * RANKS_PER_NODE, RANKS_PER_NODE):
            if options.only != "cut":
                check_resuming(hosts, Path(folder), options.steps, shard_size)
            if options.only != "resume":
                check_cutting(hosts, Path(folder), options.timeout, shard_size)


if __name__ == "__main__":
    main()
