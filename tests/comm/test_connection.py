"""The library's connection in a process that is forked from a rank."""

import gc
import multiprocessing

import torch.distributed as dist

from ignite_zero._comm.connection import Connection


def collect_in_a_fork():
    gc.disable()
    try:
        connection = Connection(dist.group.WORLD, None)
        connection.aborts.append(connection.raise_if_failed)  # a cycle, which only the collector frees
        del connection
        child = multiprocessing.get_context("fork").Process(target=gc.collect)
        child.start()
        child.join(30)
        child.kill()
        dist.barrier()
        return child.exitcode
    finally:
        gc.enable()


def test_a_forked_worker_does_not_hang_on_a_connection_that_the_rank_has_dropped(ranks):
    assert ranks(2).run(collect_in_a_fork) == [0, 0]
