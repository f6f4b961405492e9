"""Real processes that stay alive between tests, because starting one costs seconds."""

import faulthandler
import multiprocessing
import os
import signal
import socket
import time
import traceback
from datetime import timedelta
from multiprocessing.connection import wait
from pickle import dumps, loads

import torch
import torch.distributed as dist

SHOW_STACKS = signal.SIGRTMIN  # has a rank print where its threads are
# Ranks are forked from a server that has done the slow imports once.
CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(["torch", "torch._dynamo", "ignite.engine", "ignite.handlers", "pytest"])


def rank():
    """Return this process's rank, which is 0 without a process group."""
    return dist.get_rank() if dist.is_initialized() else 0


def world():
    """Return the number of ranks, which is 1 without a process group."""
    return dist.get_world_size() if dist.is_initialized() else 1


def barrier():
    """Wait for all ranks, if there is a process group."""
    if dist.is_initialized():
        dist.barrier()


def free_port():
    """Return a port on loopback that nobody listens on."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def _serve(rank, size, port, pipe, backend, prepare):
    """Be one rank: join the process group, and call each function that comes through ``pipe``."""
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(size), GLOO_SOCKET_IFNAME="lo")
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    torch.set_num_threads(1)
    faulthandler.enable()
    faulthandler.register(SHOW_STACKS)
    if torch.cuda.is_available():
        torch.cuda.set_device(rank % torch.cuda.device_count())
    if prepare:
        prepare()
    dist.init_process_group(backend, timeout=timedelta(seconds=120))
    while True:
        try:
            job, seconds = pipe.recv()
        except EOFError:
            return
        faulthandler.dump_traceback_later(seconds)
        try:
            function, args, kwargs = loads(job)
            reply = dumps((True, function(*args, **kwargs)))
        except BaseException:
            reply = dumps((False, traceback.format_exc()))
        faulthandler.cancel_dump_traceback_later()
        pipe.send_bytes(reply)


class Ranks:
    """``size`` processes in one process group. They are started on demand, and again after a failure."""

    def __init__(self, size, backend="gloo", prepare=None):
        self.size = size
        self.backend = backend
        self.prepare = prepare
        self.processes = []
        self.pipes = []

    def run(self, function, *args, deadline=180, dying=(), **kwargs):
        """Call a module-level function on every rank and return the results by rank.

        The ranks in ``dying`` are expected to end their process, and give ``None``.
        """
        if not self.processes:
            self._start()
        for pipe in self.pipes:
            pipe.send((dumps((function, args, kwargs)), deadline - 2))
        results = [None] * self.size
        failures = []
        waiting = list(self.pipes)
        end = time.monotonic() + deadline
        while waiting and (ready := wait(waiting, max(0, end - time.monotonic()))):
            for pipe in ready:
                waiting.remove(pipe)
                rank = self.pipes.index(pipe)
                try:
                    ok, value = loads(pipe.recv_bytes())
                except (EOFError, ConnectionError):
                    ok, value = (True, None) if rank in dying else (False, "the process died")
                if ok:
                    results[rank] = value
                else:
                    failures.append(f"rank {rank}: {value}")
                    end = min(end, time.monotonic() + 2)
        for pipe in waiting:
            rank = self.pipes.index(pipe)
            failures.append(f"rank {rank} did not finish; its stacks are in the captured stderr")
            os.kill(self.processes[rank].pid, SHOW_STACKS)
            time.sleep(0.2)
        if failures or dying:
            self.close()
        assert not failures, "\n".join(failures)
        return results

    def close(self):
        """End the processes."""
        for process in self.processes:
            process.kill()
            process.join()
        self.processes = []
        self.pipes = []

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.close()

    def _start(self):
        # A forked process cannot use CUDA if one of the server's imports has asked whether it is available.
        context = multiprocessing.get_context("spawn") if torch.cuda.is_available() else CONTEXT
        port = free_port()
        for rank in range(self.size):
            ours, theirs = context.Pipe()
            process = context.Process(target=_serve, args=(rank, self.size, port, theirs, self.backend, self.prepare))
            process.start()
            theirs.close()
            self.processes.append(process)
            self.pipes.append(ours)
