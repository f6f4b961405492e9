"""Kill a rank at random moments under torchrun, and check that the final weights are the uninterrupted run's.

    python examples/benchmarks/kill_and_resume.py --kills 100 --saver sharded

The job has dropout, shuffled data, a scheduler and accumulation, and saves after every step with ``n_saved=1``, so
most kills land inside a save. To make a restart quick, torchrun forks its workers from a process that has done the
imports; ``--fresh`` starts a new interpreter for each, as the ``torchrun`` command does. Linux only.
"""

from __future__ import annotations

import argparse
import multiprocessing
import os
import random
import re
import signal
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch
import torch._dynamo  # Optimizers import it on first use, which would otherwise happen after each fork.
import torch.distributed as dist
import torch.distributed.checkpoint
import torch.distributed.run
from ignite.engine import Engine, Events
from ignite.handlers import DiskSaver
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset
from tqdm import tqdm

import ignite_zero as zero

EPOCH_LENGTH = 7


def worker(args: argparse.Namespace) -> None:
    """Be one rank of the job: resume, train to the end, and save the final weights."""
    folder = args.worker
    epochs = int((folder / "epochs").read_text())
    torch.set_num_threads(1)
    dist.init_process_group("gloo")
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(32, 256), nn.GELU(), nn.Dropout(0.1), nn.Linear(256, 256), nn.Linear(256, 1))
    data = TensorDataset(torch.randn(EPOCH_LENGTH * 4 * args.ranks, 32))
    torch.manual_seed(1 + dist.get_rank())
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    optimizer = zero.ZeroOptimizer(model, optimizer, stage=args.stage, param_persistence_threshold=0, timeout=30)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.99)
    sampler = DistributedSampler(data)

    trainer = Engine(lambda engine, batch: (model(batch[0]) - batch[0][:, :1].sin()).square().mean())
    zero.ZeroUpdate(optimizer, accumulation_steps=2).attach(trainer)
    trainer.add_event_handler(Events.EPOCH_STARTED, lambda: sampler.set_epoch(trainer.state.epoch))
    trainer.add_event_handler(Events.EPOCH_COMPLETED, lambda: scheduler.step())
    if args.kills:
        if args.saver == "disk":
            saver = DiskSaver(folder / "saved", require_empty=False)
        else:
            saver = zero.ShardedSaver(folder / "saved", asynchronous=args.saver == "asynchronous")
        to_save = {"model": model, "optimizer": optimizer, "scheduler": scheduler, "trainer": trainer}
        checkpoint = zero.Checkpoint(to_save, saver)
        trainer.add_event_handler(Events.ITERATION_COMPLETED, checkpoint)
        pid_folder = folder / f"pids-{os.environ['TORCHELASTIC_RESTART_COUNT']}"
        pid_folder.mkdir(exist_ok=True)
        (pid_folder / str(os.getpid())).touch()
        checkpoint.resume()
        if dist.get_rank() == 0:
            with open(folder / "resumed", "a") as log:
                print(trainer.state.iteration, file=log)
    trainer.run(DataLoader(data, batch_size=4, sampler=sampler), max_epochs=epochs)
    weights = model.state_dict()
    if dist.get_rank() == 0:
        torch.save(weights, folder / "final.pt")
    dist.destroy_process_group()


def torchrun(args: argparse.Namespace, folder: Path, kills: int) -> None:
    with open(folder / "log", "w") as log:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(log.fileno(), stream.fileno())
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    os.environ["TORCH_DISABLE_SHARE_RDZV_TCP_STORE"] = "1"  # See "When a host is lost" in docs/hosts.md.
    options = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    options += [f"--nproc-per-node={args.ranks}", f"--max-restarts={kills}", "--monitor-interval=0.02"]
    options += [f"--log-dir={folder / 'torchrun'}"]
    if not args.fresh:
        options += ["--start-method=fork", "--run-path"]
    job = [f"--{name}={getattr(args, name)}" for name in ("saver", "stage", "ranks")]
    torch.distributed.run.main([*options, os.path.abspath(__file__), f"--worker={folder}", f"--kills={kills}", *job])


def start(args: argparse.Namespace, folder: Path, kills: int, epochs: int) -> multiprocessing.process.BaseProcess:
    folder.mkdir()
    (folder / "epochs").write_text(str(epochs))
    process = multiprocessing.get_context("fork").Process(target=torchrun, args=(args, folder, kills))
    process.start()
    return process


def failure(folder: Path) -> SystemExit:
    return SystemExit(f"torchrun gave up. The end of its log:\n{(folder / 'log').read_text()[-4000:]}")


def last_saved(folder: Path) -> int:
    matches = (re.fullmatch(r"checkpoint_(\d+)\.pt", name) for name in os.listdir(folder / "saved"))
    return max((int(match[1]) for match in matches if match), default=0)


def kill_repeatedly(
    args: argparse.Namespace, folder: Path, job: multiprocessing.process.BaseProcess
) -> tuple[int, int]:
    """Return the epochs that the last attempt will run to, and how many kills left a save half done."""

    def wait_until(condition: Callable[[], bool]) -> None:
        while not condition():
            if not job.is_alive():
                raise failure(folder)
            time.sleep(0.005)

    chance = random.Random(args.seed)
    epochs = 0
    in_a_save = 0
    for attempt in tqdm(range(args.kills), unit=" kills"):
        pid_folder = folder / f"pids-{attempt}"
        wait_until(lambda pids=pid_folder: pids.exists() and len(os.listdir(pids)) == args.ranks)
        if chance.random() < 0.75:  # The other kills land in resume() or the first steps, however slow the machine.
            before = last_saved(folder)
            wait_until(lambda before=before: last_saved(folder) > before)
        time.sleep(chance.uniform(0, args.lifetime))
        if attempt == args.kills - 1:
            epochs = last_saved(folder) // EPOCH_LENGTH + 3
            (folder / "epochs").write_text(str(epochs))
        victim = int(chance.choice(sorted(os.listdir(pid_folder))))
        os.kill(victim, signal.SIGKILL)
        if any(name.startswith(".") for name in os.listdir(folder / "saved")):  # An unfinished save has a hidden name.
            in_a_save += 1
    return epochs, in_a_save


def final_weights(folder: Path, job: multiprocessing.process.BaseProcess) -> dict[str, torch.Tensor]:
    job.join()
    if job.exitcode:
        raise failure(folder)
    return torch.load(folder / "final.pt")


def main(args: argparse.Namespace) -> None:
    with tempfile.TemporaryDirectory(dir=args.dir) as name:
        killed = Path(name, "killed")
        unbroken = Path(name, "unbroken")
        job = start(args, killed, args.kills, epochs=10**6)
        try:
            epochs, in_a_save = kill_repeatedly(args, killed, job)
            found = final_weights(killed, job)
        finally:
            job.terminate()
            job.join()
        expected = final_weights(unbroken, start(args, unbroken, 0, epochs))
        resumed = [int(line) for line in (killed / "resumed").read_text().split()]
        left = sorted(os.listdir(killed / "saved"))
        damaged = (killed / "log").read_text().count("resume passes over")
    same_weights = all(torch.equal(found[key], expected[key]) for key in expected)
    checks = {
        "the final weights equal the uninterrupted run's, bit for bit": same_weights,
        "no restart went back behind an earlier one": resumed == sorted(resumed),
        "no damaged checkpoint was met": not damaged,
        f"one checkpoint and nothing else is left ({', '.join(left)})": len(left) == 1,
    }
    print(
        f"{args.kills} kills, {in_a_save} of them while files were being written, in {epochs * EPOCH_LENGTH} iterations"
    )
    for claim, holds in checks.items():
        print(f"{'yes' if holds else 'NO '}  {claim}")
    sys.exit(not all(checks.values()))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--saver", choices=("disk", "sharded", "asynchronous"), default="sharded")
    parser.add_argument("--stage", type=int, choices=(1, 2, 3), default=3)
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--lifetime", type=float, default=0.2, help="the longest random wait before a kill, in seconds")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--fresh", action="store_true", help="start a new interpreter for every worker")
    parser.add_argument("--dir", help="where to work (default: the system's temporary folder)")
    parser.add_argument("--worker", type=Path, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.worker:
        worker(arguments)
    elif arguments.kills < 1 or arguments.ranks < 1:
        parser.error("--kills and --ranks must be at least 1")
    else:
        main(arguments)
