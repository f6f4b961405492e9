"""The library's connection in a fork of a rank, over a store that dead ranks have used, and under Slurm."""

import gc
import multiprocessing
import os
from datetime import timedelta

import pytest
import torch.distributed as dist
from ignite.engine import Engine
from ignite.metrics import Average
from torch import nn

import ignite_zero as zero
from ignite_zero import _torch
from ignite_zero._comm.connection import Connection
from tests.support.ranks import CONTEXT, Ranks


def collect_everything():
    gc.unfreeze()
    gc.collect()


def collect_in_a_fork():
    gc.disable()
    try:
        connection = Connection(dist.group.WORLD, None)
        connection.aborts.append(connection.raise_if_failed)  # a cycle, which only the collector frees
        del connection
        child = multiprocessing.get_context("fork").Process(target=collect_everything)
        child.start()
        child.join(30)
        child.kill()
        dist.barrier()
        return child.exitcode
    finally:
        gc.enable()


def test_a_forked_worker_does_not_hang_on_a_connection_that_the_rank_has_dropped(ranks):
    assert ranks(2).run(collect_in_a_fork) == [0, 0]


def start_rank(rank, port, attempt, connects):
    """Join torch's process group under keys of this attempt, and make the library's connection over the bare store."""
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    store = dist.TCPStore("127.0.0.1", port)
    own_keys = dist.PrefixStore(f"attempt {attempt}", store)
    dist.init_process_group("gloo", store=own_keys, rank=rank, world_size=2, timeout=timedelta(seconds=60))
    dist.barrier()
    _torch.default_store = lambda: store
    if connects:
        assert Connection(dist.group.WORLD, 20).link.gather_objects(rank, 20) == [0, 1]
        dist.barrier()


@pytest.mark.parametrize("dead_rank", [0, 1])
def test_ranks_connect_over_a_store_in_which_a_rank_was_left_waiting(dead_rank):
    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)

    def start(attempt, connecting):
        return [
            CONTEXT.Process(target=start_rank, args=(rank, store.port, attempt, rank in connecting))
            for rank in range(2)
        ]

    waiting_rank = 1 - dead_rank
    first = start(0, [waiting_rank])
    second = start(1, [0, 1])
    try:
        for process in first:
            process.start()
        while not any("here" in key for key in store.list_keys()):
            first[waiting_rank].join(0.01)
            assert first[waiting_rank].is_alive()
        first[waiting_rank].kill()
        for process in second:
            process.start()
        for process in second:
            process.join(100)
        assert [process.exitcode for process in second] == [0, 0]
    finally:
        for process in first + second:
            if process.pid:
                process.kill()


def local_rank_after(use, folder):
    os.environ.update(SLURM_JOB_ID="4711", SLURM_PROCID="0", SLURM_LOCALID="0", SLURM_NTASKS="1")
    use(folder)
    return os.environ["LOCAL_RANK"], os.environ["SLURM_JOB_ID"]


def build_checkpoint(folder):
    zero.Checkpoint({"model": nn.Linear(1, 1)}, folder)


def build_model_checkpoint(folder):
    zero.ModelCheckpoint(folder)


def save_a_metric(folder):
    zero.Checkpoint({"mean": Average()}, zero.ShardedSaver(folder))(Engine(lambda *_: None))


@pytest.mark.parametrize("use", [build_checkpoint, build_model_checkpoint, save_a_metric])
def test_handlers_leave_local_rank_as_torchrun_has_set_it_in_a_slurm_job(use, tmp_path):
    with Ranks(2) as fresh:  # Ignite looks at the environment only once in a process.
        assert fresh.run(local_rank_after, use, tmp_path) == [("0", "4711"), ("1", "4711")]
