"""How long a save to an object store and a resume from it take, against plain transfers of the same bytes.

    python examples/benchmarks/object_store.py s3://bucket/scratch
    python examples/benchmarks/object_store.py s3://bucket/scratch --delay 25

The driver finds its credentials in the environment. Everything is written to a new folder under the URL, and deleted.
Each time is the median of the repeats, of the slowest rank, and the candidates take turns. In the plain download, each
rank lists the checkpoint and has fsspec fetch its share of the objects into memory, all at once.

The exit status is 1 if a resume takes more than 1.5 times as long as the download, or, without a delay, if a save takes
more than 1.3 times as long as the faster plain upload.
"""

from __future__ import annotations

import argparse
import asyncio
import logging
import statistics
import sys
import uuid
from typing import Any

import fsspec
import torch
import torch.distributed as dist
from checkpoint import Times, race, step
from ignite.engine import Engine
from workload import Transformer, count_parameters, launch, peak_resident_bytes, reset_peak

import ignite_zero as zero

SAVE_CEILING = 1.3
RESUME_CEILING = 1.5


def add_delay(store: Any, seconds: float) -> None:
    """Hold back each of this process's requests to S3, as distance would. fsspec gives all callers the same driver."""

    async def wait(**_: object) -> None:
        await asyncio.sleep(seconds)

    store.connect()
    store.s3.meta.events.register("before-send.s3", wait)


def added_memory(work: Any) -> int:
    reset_peak()
    before = peak_resident_bytes()
    work()
    return peak_resident_bytes() - before


def measure(args: argparse.Namespace, url: str) -> tuple[Times, dict[str, int]]:
    logging.getLogger("ignite_zero").setLevel(logging.ERROR)  # Each resume would log a line.
    rank = dist.get_rank()
    store, root = fsspec.url_to_fs(url)
    if args.delay:
        add_delay(store, args.delay / 1000)
    model = Transformer(args.width, args.depth)
    optimizer = zero.ZeroOptimizer(model, torch.optim.AdamW(model.parameters()), stage=args.stage)
    engine = Engine(lambda engine, batch: None)
    to_save = {"model": model, "optimizer": optimizer}
    saver = zero.ShardedSaver(url)
    assert saver.dirname.store.driver is store, "the saver's requests would not be delayed"

    def save() -> None:
        zero.Checkpoint(to_save, saver)(engine)

    def resume() -> None:
        assert zero.Checkpoint(to_save, saver).resume()

    def download() -> None:
        store.invalidate_cache()
        keys = sorted(store.find(root), key=lambda key: key.rpartition("_")[2])  # by number, for equal shares
        store.cat(keys[rank :: dist.get_world_size()])

    def pipe_file() -> None:
        store.pipe_file(f"{root}/plain{rank}", content)

    def stream() -> None:
        with store.open(f"{root}/plain{rank}", "wb") as file:
            for start in range(0, len(content), file.blocksize):
                file.write(memoryview(content)[start : start + file.blocksize])

    def empty() -> None:
        dist.barrier()
        if rank == 0:
            store.invalidate_cache()
            store.rm(store.find(root))
        dist.barrier()

    step(model, optimizer, 1)
    save()
    resume()
    memory = {"resume": added_memory(resume)}
    times = race({"resume": resume, "download": download}, args.repeats, dist.barrier)
    empty()
    if args.resume_only:
        return times, memory
    memory["save"] = added_memory(save)
    empty()
    content = torch.randn(3 * count_parameters(args.width, args.depth) // dist.get_world_size()).numpy().tobytes()
    times |= race({"save": save, "pipe_file": pipe_file, "open and write": stream}, args.repeats, empty)
    return times, memory


def compare(seconds: dict[str, float], ours: str, plain: str) -> float:
    ratio = seconds[ours] / seconds[plain]
    print(f"A {ours} takes {seconds[ours]:.2f} s, {ratio:.2f} x fsspec's {plain} ({seconds[plain]:.2f} s)")
    return ratio


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("url")
    parser.add_argument("--delay", type=float, default=0, help="milliseconds to add to each request; for s3:// only")
    parser.add_argument("--resume-only", action="store_true", help="do not time saves")
    parser.add_argument("--width", type=int, default=512)
    parser.add_argument("--depth", type=int, default=4)
    parser.add_argument("--stage", type=int, default=3)
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    if args.delay and not args.url.startswith("s3://"):
        parser.error("--delay needs an s3:// URL")
    megabytes = 12 * count_parameters(args.width, args.depth) / 1e6
    print(f"{megabytes:.0f} MB, stage {args.stage}, {args.ranks} ranks, {args.delay:g} ms added to each request")
    results = launch(measure, args.ranks, args, f"{args.url.rstrip('/')}/{uuid.uuid4().hex}")
    times, first_memory = results[0]  # The times are the same on every rank.
    seconds = {name: statistics.median(values) for name, values in times.items()}
    too_slow = compare(seconds, "resume", "download") > RESUME_CEILING
    if not args.resume_only:
        ratios = [compare(seconds, "save", plain) for plain in ("pipe_file", "open and write")]
        too_slow |= max(ratios) > SAVE_CEILING and not args.delay
    for name in first_memory:
        added = max(memory[name] for _, memory in results)
        print(f"A {name} adds {added / 2**20:.0f} MiB to a rank's resident memory.")
    return int(too_slow)


if __name__ == "__main__":
    sys.exit(main())
