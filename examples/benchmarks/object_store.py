"""How long a save to an object store takes, against a plain upload of the same bytes.

    python examples/benchmarks/object_store.py s3://bucket/scratch

The driver finds its credentials in the environment. Everything is written to a new folder under the URL, and deleted.
Each time is the median of the repeats, of the slowest rank, and the candidates take turns. The exit status is 1 if the
save takes more than 1.3 times as long as the faster plain upload.
"""

from __future__ import annotations

import argparse
import statistics
import sys
import uuid

import fsspec
import torch
import torch.distributed as dist
from checkpoint import Times, race, step
from ignite.engine import Engine
from workload import Transformer, count_parameters, launch, peak_resident_bytes, reset_peak

import ignite_zero as zero

CEILING = 1.3


def measure(args: argparse.Namespace, url: str) -> tuple[Times, int]:
    model, (store, root) = Transformer(args.width, args.depth), fsspec.url_to_fs(url)
    optimizer = zero.ZeroOptimizer(model, torch.optim.AdamW(model.parameters()), stage=3)
    engine, to_save = Engine(lambda engine, batch: None), {"model": model, "optimizer": optimizer}
    saver, plain = zero.ShardedSaver(url), f"{root}/plain{dist.get_rank()}"

    def save() -> None:
        zero.Checkpoint(to_save, saver)(engine)

    def stream() -> None:
        with store.open(plain, "wb") as file:
            for start in range(0, len(content), file.blocksize):
                file.write(memoryview(content)[start : start + file.blocksize])

    def empty() -> None:
        dist.barrier()
        if dist.get_rank() == 0:
            store.invalidate_cache()
            store.rm(store.find(root))
        dist.barrier()

    step(model, optimizer, 1)
    save()
    resumes = race({"resume": zero.Checkpoint(to_save, saver).resume}, 1, empty)
    reset_peak()
    before = peak_resident_bytes()
    save()
    added = peak_resident_bytes() - before
    empty()
    content = torch.randn(3 * count_parameters(args.width, args.depth) // dist.get_world_size()).numpy().tobytes()
    candidates = {"save": save, "pipe_file": lambda: store.pipe_file(plain, content), "open and write": stream}
    return race(candidates, args.repeats, empty) | resumes, added


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("url")
    parser.add_argument("--width", type=int, default=512)
    parser.add_argument("--depth", type=int, default=4)
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    print(f"{12 * count_parameters(args.width, args.depth) / 1e6:.0f} MB, stage 3, {args.ranks} ranks")
    results = launch(measure, args.ranks, args, f"{args.url.rstrip('/')}/{uuid.uuid4().hex}")
    seconds = {name: statistics.median(values) for name, values in results[0][0].items()}
    ratios = {name: seconds["save"] / seconds[name] for name in ("pipe_file", "open and write")}
    for name, ratio in ratios.items():
        print(f"A save takes {seconds['save']:.2f} s, {ratio:.2f} x fsspec's {name} ({seconds[name]:.2f} s)")
    print(f"resume(), checksums included, takes {seconds['resume']:.2f} s")
    print(f"A save adds {max(added for _, added in results) / 2**20:.0f} MiB to a rank's resident memory.")
    return int(max(ratios.values()) > CEILING)


if __name__ == "__main__":
    sys.exit(main())
