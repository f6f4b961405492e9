"""Train a model of 1B parameters whose 16 GB of state live on disk, and compare a step with what it must cost.

    python examples/benchmarks/disk.py --folder /fast/disk [--checkpoint]

A step can be no faster than its arithmetic, nor than the disk needs for the bytes that it moves. The arithmetic is
timed in plain PyTorch on two shallow models and extended to the full depth. The disk is timed past the page cache.
Swapping goes through that cache, so on a host with memory to spare a step can beat the disk.

Resident memory is the whole process's, from its start. With --checkpoint the run saves with ShardedSaver before its
last step, and a new process resumes and repeats that step. The folder needs 20 GB, or 32 GB with --checkpoint.
"""

import argparse
import json
import os
import statistics
import tempfile
import time

import torch
import torch.distributed as dist
import workload
from ignite.engine import Engine, Events

import ignite_zero as zero

WARM_UP = 1
ROUTES = ("disk_to_host", "host_to_disk")


def timed(function, *args):
    start = time.perf_counter()
    function(*args)
    return time.perf_counter() - start


def train(options, folder, resume):
    """Train on one rank, and return its figures by name."""
    start = time.perf_counter()
    figures = {}
    step_seconds = []
    torch.manual_seed(0)
    with zero.Init(offload_params="disk", offload_optimizer="disk", offload_dir=folder, device="cpu"):
        model = workload.Transformer(options.width, options.depth)
    optimizer = zero.ZeroOptimizer(model, workload.adamw(model))
    figures["build_seconds"] = time.perf_counter() - start

    def update(engine, batch):
        before = zero.memory_stats(model)["moved"]
        step_seconds.append(timed(workload.train_step, model, optimizer, engine.state.epoch, options.tokens))
        after = zero.memory_stats(model)["moved"]
        figures.update({route: after[route] - before[route] for route in ROUTES})

    trainer = Engine(update)
    epochs = WARM_UP + options.steps  # of one step each
    if options.checkpoint:
        to_save = {"model": model, "optimizer": optimizer, "trainer": trainer}
        checkpoint = zero.Checkpoint(to_save, zero.ShardedSaver(os.path.join(folder, "checkpoints")))
        if resume:
            figures["resume_seconds"] = timed(checkpoint.resume)
        else:
            when = Events.EPOCH_COMPLETED(once=epochs - 1)
            trainer.add_event_handler(when, lambda: figures.update(save_seconds=timed(checkpoint, trainer)))
    trainer.run([None], max_epochs=epochs)

    # The loss of one more batch shows that the last update, and so the optimizer's state, was right too.
    with torch.no_grad():
        figures["loss"] = workload.loss_of(model, 0, dist.get_rank(), options.tokens).item()
    figures["steps"] = len(step_seconds)
    figures["step_seconds"] = statistics.median(step_seconds[-options.steps :])
    figures["on_disk"] = zero.memory_stats(model)["disk"]["total"]["peak"]
    return figures | {"resident": workload.peak_resident_bytes()}


def compute_seconds(options):
    """Return the time for a forward and a backward through all layers, and for the update of this rank's share."""
    seconds = {}
    for depth in (1, 3):
        model = workload.Transformer(options.width, depth)
        share = torch.zeros(workload.count_parameters(options.width, depth) // dist.get_world_size())
        share.grad = torch.ones_like(share)
        optimizer = torch.optim.AdamW([share], fused=True)

        def step(model=model, optimizer=optimizer):
            workload.loss_of(model, 0, 0, options.tokens).backward()
            optimizer.step()
            model.zero_grad()

        dist.barrier()
        step()  # a warm-up
        seconds[depth] = statistics.median(timed(step) for _ in range(3))
    seconds_per_layer = max(0, seconds[3] - seconds[1]) / 2
    return seconds[1] + seconds_per_layer * (options.depth - 1)


def disk_seconds(folder, state_bytes, read, written):
    """Return the time to write and read that many bytes in sequence, in passes over a file as large as the state."""
    block = memoryview(bytearray(os.urandom(min(state_bytes, 32 * 2**20))))
    file_bytes = min(state_bytes, written)
    start = time.perf_counter()
    with tempfile.TemporaryFile(dir=folder, buffering=0) as file:
        for transfer, remaining in ((file.write, written), (file.readinto, read)):
            while remaining:
                file.seek(0)
                while remaining and file.tell() < file_bytes:
                    remaining -= transfer(block[: min(remaining, file_bytes - file.tell())])
                os.fsync(file.fileno())
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)  # empties the page cache
        return time.perf_counter() - start


def measure(options, folder):
    ranks = workload.launch(train, options.ranks, options, folder, False)
    figures = ranks[0] | {name: sum(rank[name] for rank in ranks) for name in ("on_disk", *ROUTES)}
    figures["resident"] = max(rank["resident"] for rank in ranks)
    if options.checkpoint:
        ranks = workload.launch(train, options.ranks, options, folder, True)
        figures |= {f"resumed_{name}": ranks[0][name] for name in ("loss", "steps")}
        figures["resume_seconds"] = ranks[0]["resume_seconds"]
        figures["resumed_resident"] = max(rank["resident"] for rank in ranks)
    figures["parameters"] = workload.count_parameters(options.width, options.depth)
    figures["compute_seconds"] = max(workload.launch(compute_seconds, options.ranks, options))
    figures["disk_seconds"] = disk_seconds(
        folder, figures["on_disk"], read=figures["disk_to_host"], written=figures["host_to_disk"]
    )
    return figures | {"ratio": figures["step_seconds"] / max(figures["compute_seconds"], figures["disk_seconds"])}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--folder", default=".", help="a temporary folder is made in it, and removed")
    parser.add_argument("--checkpoint", action="store_true")
    parser.add_argument("--ranks", type=int, default=1)
    parser.add_argument("--width", type=int, default=1536)
    parser.add_argument("--depth", type=int, default=35)
    parser.add_argument("--tokens", type=int, default=64, help="for each rank and step")
    parser.add_argument("--steps", type=int, default=3, help=f"timed steps, after {WARM_UP} that is not")
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=options.folder) as folder:
        figures = measure(options, os.path.abspath(folder))

    size_names = ("on_disk", "resident", "resumed_resident", *ROUTES)
    sizes = {name: f"{figures.get(name, 0) / 1e9:.2f} GB" for name in size_names}
    lines = [
        "{parameters:,} parameters, built in {build_seconds:.1f} s; {on_disk} on disk; peak resident {resident}",
        "a step reads {disk_to_host}, writes {host_to_disk} and takes {step_seconds:.2f} s",
        "arithmetic {compute_seconds:.2f} s, disk {disk_seconds:.2f} s: the step is {ratio:.2f} x the larger",
    ]
    if options.checkpoint:
        lines.append("saved in {save_seconds:.1f} s; resumed in {resume_seconds:.1f} s, peak {resumed_resident}")
        lines.append("final loss {loss!r}, and {resumed_loss!r} after resuming")
    print(json.dumps(figures) if options.json else "\n".join(lines).format(**figures | sizes))
    if options.checkpoint and (figures["resumed_loss"], figures["resumed_steps"]) != (figures["loss"], 1):
        raise SystemExit("The resumed run differs from the uninterrupted one.")


if __name__ == "__main__":
    main()
