"""How long a checkpoint takes and how much memory it adds, against the plainest way to move the same bytes.

    python examples/benchmarks/checkpoint.py

The state is a transformer of 69M parameters with AdamW, 828 MB. Each time is the median of the repeats, of the slowest
rank. The candidates take turns, so that a busy disk hits them alike. Linux only.
"""

from __future__ import annotations

import argparse
import os
import shutil
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from ignite.engine import Engine
from ignite.handlers import DiskSaver
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.fsdp import fully_shard
from workload import Transformer, count_parameters, launch, loss_of, peak_resident_bytes, reset_peak

import ignite_zero as zero

Times = dict[str, list[float]]


def step(model: Any, optimizer: Any, count: int) -> None:
    for number in range(count):
        optimizer.zero_grad()
        loss_of(model, number, dist.get_rank(), 64).backward()
        optimizer.step()


def timed(work: Callable[[], object]) -> float:
    """Return the seconds that the slowest rank takes for ``work``."""
    dist.barrier()
    start = time.perf_counter()
    work()
    seconds = torch.tensor(time.perf_counter() - start)
    dist.all_reduce(seconds, dist.ReduceOp.MAX)
    return seconds.item()


def race(candidates: dict[str, Callable[[], object]], repeats: int, between: Callable[[], object]) -> Times:
    """Time the candidates in turn, and call ``between`` after each. Return each candidate's seconds."""
    times: Times = {name: [] for name in candidates}
    for _ in range(repeats):
        for name, work in candidates.items():
            times[name].append(timed(work))
            between()
    return times


def empty(folder: Path) -> None:
    """Empty the folder and flush the disk, so that the next candidate waits for no earlier write."""
    dist.barrier()
    if dist.get_rank() == 0:
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir()
        os.sync()
    dist.barrier()


def write(path: Path, content: Callable[[Any], object], flush: bool) -> None:
    with open(path, "wb") as file:
        content(file)
        if flush:
            file.flush()
            os.fsync(file.fileno())


def ours(args: argparse.Namespace, folder: Path) -> tuple[Times, dict[str, int]]:
    """Return the times of this library's saves and of their baselines, and this rank's peak memory."""
    rank = dist.get_rank()
    model = Transformer(args.width, args.depth)
    optimizer = zero.ZeroOptimizer(model, torch.optim.AdamW(model.parameters()), stage=args.stage)
    engine = Engine(lambda engine, batch: None)
    to_save = {"model": model, "optimizer": optimizer}
    background = zero.ShardedSaver(folder, asynchronous=True)

    def saving(saver: Any) -> Callable[[], None]:
        return lambda: zero.Checkpoint(to_save, saver)(engine)

    step(model, optimizer, 2)
    reset_peak()
    step(model, optimizer, 1)
    memory = {"training": peak_resident_bytes()}
    saving(zero.ShardedSaver(folder))()
    memory["saving"] = peak_resident_bytes()
    resumes = race({"resume": zero.Checkpoint(to_save, zero.ShardedSaver(folder)).resume}, 1, lambda: empty(folder))

    # As many bytes as this rank saves: its share of the weights and of AdamW's two moments.
    shard = torch.randn(3 * count_parameters(args.width, args.depth) // dist.get_world_size())
    copy = shard.clone()
    sharded = {
        "raw": lambda: write(folder / f"raw{rank}", lambda file: file.write(shard.numpy().data), flush=True),
        "sharded": saving(zero.ShardedSaver(folder)),
    }
    times = race(sharded, args.repeats, lambda: empty(folder))

    def finish_write() -> None:
        background._writer.finish_pending()  # Unlike wait(), this keeps the buffer, as the next save in a run does.
        empty(folder)

    times |= race({"first pause": saving(background)}, 1, finish_write)
    copies = {"copy": lambda: copy.copy_(shard), "clone": shard.clone, "pause": saving(background)}
    times |= race(copies, args.repeats, finish_write)
    background.wait()

    state = {name: obj.state_dict() for name, obj in to_save.items()}

    def plain_save() -> None:
        if rank == 0:
            torch.save(state, folder / "plain.pt")

    def plain_save_with_fsync() -> None:
        if rank == 0:
            write(folder / "plain.pt", lambda file: torch.save(state, file), flush=True)

    whole = {
        "torch.save": plain_save,
        "torch.save, fsync": plain_save_with_fsync,
        "whole": saving(DiskSaver(folder, require_empty=False)),
    }
    return times | resumes | race(whole, args.repeats, lambda: empty(folder)), memory


def fsdp2(args: argparse.Namespace, folder: Path) -> Times:
    model = Transformer(args.width, args.depth)
    for module in (*model.layers, model):
        fully_shard(module)
    optimizer = torch.optim.AdamW(model.parameters())
    step(model, optimizer, 1)

    def save() -> None:
        model_state, optimizer_state = get_state_dict(model, optimizer)
        dcp.save({"model": model_state, "optimizer": optimizer_state}, checkpoint_id=folder / "dcp")

    return race({"dcp": save}, args.repeats, lambda: empty(folder))


def report(times: Times, memory: list[dict[str, int]]) -> None:
    seconds = {name: statistics.median(values) for name, values in times.items()}
    rows = [
        ("DiskSaver, consolidating included", "whole", "torch.save", "torch.save in one process"),
        ("", "whole", "torch.save, fsync", "torch.save and fsync"),
        ("ShardedSaver", "sharded", "raw", "a raw write and fsync"),
        ("", "sharded", "dcp", "torch.distributed.checkpoint for FSDP2"),
        ("Pause of an asynchronous save", "pause", "copy", "a copy of the shard into used memory"),
        ("", "pause", "clone", "a copy of the shard into new memory"),
        ("The first such pause", "first pause", "clone", "a copy of the shard into new memory"),
    ]
    for title, name, baseline, meaning in rows:
        ratio = seconds[name] / seconds[baseline]
        print(f"{title:<34} {seconds[name]:7.3f} s  {ratio:5.2f} x {meaning} ({seconds[baseline]:.3f} s)")
    print(f"{'resume(), checksums included':<34} {seconds['resume']:7.3f} s")
    added = max(peaks["saving"] / peaks["training"] - 1 for peaks in memory)
    peak = max(peaks["training"] for peaks in memory) / 2**20
    print(f"A synchronous sharded save adds {added:.1%} to a rank's peak resident memory of {peak:.0f} MiB.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--width", type=int, default=768)
    parser.add_argument("--depth", type=int, default=8)
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--stage", type=int, choices=(1, 2, 3), default=3)
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--dir", help="a folder on the disk to measure (default: the system's temporary folder)")
    args = parser.parse_args()
    parameters = count_parameters(args.width, args.depth)
    print(f"{parameters:,} parameters, {12 * parameters / 1e6:.0f} MB, stage {args.stage}, {args.ranks} ranks")
    with tempfile.TemporaryDirectory(dir=args.dir) as name:
        results = launch(ours, args.ranks, args, Path(name, "saved"))
        peer_times = launch(fsdp2, args.ranks, args, Path(name, "saved"))[0]
    times, _ = results[0]  # The times are the same on every rank.
    report(times | peer_times, [memory for _, memory in results])


if __name__ == "__main__":
    main()
