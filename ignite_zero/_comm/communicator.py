"""Collectives on a process group of the library's own, so that they cannot be paired with the user's by mistake.

Note [Fail, then abort]: NCCL's ``wait`` holds up a stream and not the host, so a rank whose peer is lost blocks later,
in any call that reads from the device. Only an abort frees it, and the transfer's result is then garbage. So the
connection fails first: every later launch, wait and meeting raises, on this rank and on those that wait for it.
"""

from __future__ import annotations

import collections
import functools
import os
import time
import weakref
from collections.abc import Callable, Hashable, Mapping
from concurrent import futures

import torch
import torch.distributed as dist
from torch import Tensor

from ignite_zero import _torch
from ignite_zero._comm.connection import Connection
from ignite_zero._comm.group import RankGroup
from ignite_zero._comm.link import disconnect
from ignite_zero._comm.missing import name_ranks
from ignite_zero._comm.request import digest
from ignite_zero._comm.streams import Transfer
from ignite_zero._comm.threads import in_background
from ignite_zero._comm.watchdog import Watchdog

_SET_UP = "set-up"
_REPORT_SECONDS = 2.0  # torch looks at NCCL's work ten times a second
_RELEASE_SECONDS = 0.1
# Communicators outlive the models that use them, because each takes seconds to connect, and memory on the device.
_communicators: weakref.WeakKeyDictionary[Connection, dict[str, Communicator]] = weakref.WeakKeyDictionary()


class Communicator:
    """The library's own process group over some of a ``RankGroup``'s ranks, in exactly that order.

    Each collective starts after the work on the current stream, and its ``wait`` orders the stream that is current
    then. Tensors are flat and contiguous. ``group`` gives the timeout, and ``label`` names the transfer in errors.

    Attributes:
        one_host: whether all of its ranks are on one machine, whatever their containers.
        connects_lazily: whether the backend connects each of its algorithms only when that is first used.
    """

    def __init__(self, group: RankGroup, ranks: list[int], device: torch.device, name: str) -> None:
        connection = group.connection
        self.one_host = len({connection.machines[rank] for rank in ranks}) == 1
        self._device = device
        self._backend = connection.backends.get(device.type, connection.backend)
        self._runtime = None if device.type in ("cpu", "meta") else torch.get_device_module(device)
        self._timeout = group.timeout
        self._reports_completion = False  # whether the backend tells when a transfer has ended on the device
        self.connects_lazily = self._backend == "nccl"
        # Tensors of any other dtype travel as bytes, since backends do not carry every dtype.
        self._carried_dtypes = () if self._backend == "gloo" else (torch.bfloat16, torch.float16, torch.float32)
        self._used: set[tuple[str, int]] = set()  # the collectives so far, each with the magnitude of its size

        # The gather also waits for the other ranks first. A backend would wait for a missing one without naming it.
        needs_own_gpu = self._backend == "nccl" and device.type == "cuda"
        gpus = group.gather(_SET_UP, _gpu_identity(device) if needs_own_gpu else None)
        _check_own_gpus(dict(zip(group.ranks, gpus)), device)

        self._watchdog = Watchdog(connection, [rank for rank in ranks if rank != group.rank], group.timeout)
        # On another thread, because nothing can interrupt a backend that is connecting.
        connecting = in_background(functools.partial(self._connect, group, ranks, name))
        with connection.transferring(), group.waiting_for(_SET_UP):
            self._watchdog.watch(connecting.done, _SET_UP, group.timeout)
            while not futures.wait([connecting], 0.05).done:
                connection.raise_if_failed()
            try:
                connecting.result()
            except RuntimeError as error:
                raise self._watchdog.lost(_SET_UP, error) from error

    @classmethod
    def of(cls, group: RankGroup, ranks: list[int], device: torch.device) -> Communicator:
        """Return the communicator over ``ranks``. Every rank of the group calls this, each with its own ``ranks``."""
        by_name = _communicators.setdefault(group.connection, {})
        name = f"{device.type}/{digest(ranks)}"
        if name not in by_name:
            by_name[name] = cls(group, ranks, device, name)
        by_name[name]._allow_timeout(group.timeout)
        return by_name[name]

    def all_gather(self, full: Tensor, shard: Tensor, group: RankGroup, label: str) -> Transfer:
        """Fill ``full`` with all ranks' shards. ``shard`` may be this rank's slice of it."""
        if full.dtype not in self._carried_dtypes:
            full = full.view(torch.uint8)
            shard = shard.view(torch.uint8)
        if self._backend != "gloo":
            return self._launch(_torch.all_gather, full, shard, group, label)
        users = _torch.storage_users(full)
        transfer = self._launch(_torch.all_gather, full, shard, group, label)

        def finish() -> None:
            # gloo's thread drops its views a moment after the work has ended. Until then they would count as the
            # user's, and keep the chunk from being evicted.
            transfer.wait()
            deadline = time.monotonic() + _RELEASE_SECONDS
            while _torch.storage_users(full) > users and time.monotonic() < deadline:
                time.sleep(0)

        return Transfer(finish)

    def reduce_scatter(self, out: Tensor, full: Tensor, group: RankGroup, label: str) -> Transfer:
        """Set ``out`` to this rank's shard of the sum of all ranks' ``full``."""
        if out.is_complex():
            real_dtype = out.real.dtype
            out = out.view(real_dtype)
            full = full.view(real_dtype)
        transfer = self._launch(_torch.reduce_scatter, out, full, group, label)
        if self._backend == "gloo" and out.is_cuda:
            # gloo sums into a clone from this stream's memory, and copies from that inside ``wait``, on the stream that
            # is current then. On a side stream, the clone would be handed to the next kernel while it is still read.
            transfer.wait()
        return transfer

    def all_to_all(
        self,
        received: Tensor,
        sent: Tensor,
        group: RankGroup,
        label: str,
        sizes: tuple[list[int], list[int]] | None = None,
    ) -> Transfer:
        """Send a part of ``sent`` to each rank, and fill ``received`` with theirs. The two must not overlap.

        Args:
            sizes: the bytes from each rank, and the bytes to each rank. By default all parts are equal.
        """
        if sizes is None and sent.dtype in self._carried_dtypes:
            return self._launch(dist.all_to_all_single, received, sent, group, label)
        received_sizes, sent_sizes = sizes or (None, None)
        collective = functools.partial(
            dist.all_to_all_single, output_split_sizes=received_sizes, input_split_sizes=sent_sizes
        )
        return self._launch(collective, received.view(torch.uint8), sent.view(torch.uint8), group, label)

    def is_first_use(self, collective: str, nbytes: int) -> bool:
        """Return whether the backend may have yet to connect for a collective of about that size, and note the use."""
        use = (collective, nbytes.bit_length())
        is_first = self.connects_lazily and use not in self._used
        self._used.add(use)
        return is_first

    def _launch(
        self, collective: Callable[..., dist.Work | None], target: Tensor, source: Tensor, group: RankGroup, label: str
    ) -> Transfer:
        with group.connection.waiting_for(label, group.timeout):
            try:
                work = collective(target, source, group=self._process_group, async_op=True)
            except dist.DistError as error:
                raise self._watchdog.lost(label, error) from error
        if work is None:
            return Transfer()
        if self._reports_completion:
            self._watchdog.watch(_torch.completion(work), label, group.timeout)
        return Transfer(functools.partial(self._wait, work, group, label))

    def _wait(self, work: dist.Work, group: RankGroup, label: str) -> None:
        with group.connection.waiting_for(label, group.timeout):
            watched = None
            if not self._reports_completion:  # then the watchdog can only watch this wait
                watched = self._watchdog.watch(lambda: False, label, group.timeout)
            try:
                work.wait()
            except RuntimeError as error:
                raise self._watchdog.lost(label, error) from error
            finally:
                # gloo has waited on the host. Another backend may only have held up the stream.
                if watched and self._runtime and self._backend != "gloo":
                    event = self._runtime.Event()
                    event.record(_torch.current_stream(self._device.index or 0))
                    watched.asks_device = True  # first, since the watchdog's thread may look at any moment
                    watched.ended = event.query
                elif watched:
                    watched.ended = lambda: True
        group.connection.raise_if_failed()  # an abort may have ended the wait

    def _connect(self, group: RankGroup, ranks: list[int], name: str) -> None:
        """Make the process group, and run a small gather and reduce: NCCL connects and takes memory only then."""
        connection = group.connection
        device = self._device
        if self._runtime and device.index is not None:
            self._runtime.set_device(device)
        process_group = _torch.new_group(
            [group.ranks[rank] for rank in ranks],
            "nccl" if self._backend == "nccl" else connection.backend,
            connection.store or dist.HashStore(),
            f"{connection.name}/{name}",
            _backend_timeout(self._timeout),
        )
        self._process_group = process_group
        if self._backend == "gloo":  # its abort does nothing
            connection.aborts.append(functools.partial(disconnect, _torch.backend_of(process_group, device)))
        else:
            connection.aborts.append(process_group.abort)
        shard = torch.zeros(4, device=device)
        full = torch.zeros(4 * len(ranks), device=device)
        for collective, target, source in ((_torch.all_gather, full, shard), (_torch.reduce_scatter, shard, full)):
            work = collective(target, source, group=process_group, async_op=True)
            if work is not None:
                work.wait()
        if self._runtime:
            self._runtime.current_stream(device).synchronize()
        self._reports_completion = work is not None and _is_completion_reported(work)

    def _allow_timeout(self, timeout: float) -> None:
        """Make the watchdog and the backend fit for one more model's timeout."""
        self._watchdog.keep_up_with(timeout)
        if timeout > self._timeout:
            self._timeout = timeout
            _torch.set_group_timeout(self._process_group, _backend_timeout(timeout))


def _gpu_identity(device: torch.device) -> tuple[str, str, int]:
    """Return what is equal for two ranks on one GPU. The instances of a partitioned GPU may share a UUID."""
    uuid = str(torch.cuda.get_device_properties(device).uuid)
    return uuid, os.environ.get("CUDA_VISIBLE_DEVICES", ""), device.index


def _check_own_gpus(gpus: Mapping[int, Hashable], device: torch.device) -> None:
    """Raise if two ranks have the same GPU, which NCCL cannot serve. ``gpus`` has each rank's, or ``None``."""
    sharers = collections.defaultdict(list)
    for rank, gpu in gpus.items():
        if gpu is not None:
            sharers[gpu].append(rank)
    for ranks in sharers.values():
        if len(ranks) > 1:
            raise ValueError(
                f"NCCL needs a GPU for each rank, and {name_ranks(ranks)} have the same one (this rank has {device}). "
                "Call torch.cuda.set_device(local_rank) before the model is built, as idist.Parallel does, and start "
                "no more ranks on a host than it has GPUs."
            )


def _backend_timeout(timeout: float) -> float:
    """Return a longer timeout than the library's, since NCCL's timeout ends the process and names no rank."""
    return 2 * timeout + 60


def _is_completion_reported(work: dist.Work) -> bool:
    """Return whether the backend reports the end of finished work. Under TORCH_NCCL_BLOCKING_WAIT, NCCL does not."""
    deadline = time.monotonic() + _REPORT_SECONDS
    try:
        ended = _torch.completion(work)
        while not ended() and time.monotonic() < deadline:
            time.sleep(0.01)
        return ended()
    except (AttributeError, RuntimeError, TypeError):
        return False
