"""Process groups, their backends, and the work that a collective returns."""

import contextlib
import weakref
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from ignite_zero._torch.support import looking_up

with looking_up():
    default_store = dist.distributed_c10d._get_default_store
    _new_group: Callable[..., Any] = dist.distributed_c10d._new_process_group_helper
    _world = dist.distributed_c10d._world
    _work_from_future = torch._C._distributed_c10d._create_work_from_future  # type: ignore[attr-defined]

# Older releases lack the new names, and newer ones warn about the old.
all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
reduce_scatter = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor

OUR_GROUP = "ignite_zero"  # the ``group_desc`` of the process groups that the library makes
_DEFAULT_TIMEOUT = 600.0  # seconds, for a backend that does not tell
_TIMED_OUT = 1  # as the result of NCCL's work

# For each process group, the devices whose backends count the user's collectives.
_counting_devices: weakref.WeakKeyDictionary[dist.ProcessGroup, list[torch.device]] = weakref.WeakKeyDictionary()


def group_timeout(group: dist.ProcessGroup) -> float:
    """Return the seconds that the group's own collectives wait."""
    for device in ("cuda", "cpu"):
        with contextlib.suppress(AttributeError, RuntimeError):
            return group._get_backend(torch.device(device)).options._timeout.total_seconds()
    return _DEFAULT_TIMEOUT


def set_group_timeout(group: dist.ProcessGroup, seconds: float) -> None:
    """Set the seconds that the group's own collectives wait, if its backend can change them."""
    with contextlib.suppress(AttributeError, RuntimeError):
        group.set_timeout(timedelta(seconds=seconds))


def new_group(ranks: list[int], backend: str, store: dist.Store, name: str, seconds: float) -> dist.ProcessGroup:
    """Return a process group that only ``ranks`` make, numbered in their order. ``destroy_process_group()`` ends it.

    ``dist.new_group`` will not do: it sorts the ranks, and names a group by how many the calling rank has made so far.
    """
    timeout = timedelta(seconds=seconds)
    options = None
    world = dist.distributed_c10d._get_default_group()
    if backend == "nccl":
        options = dist.ProcessGroupNCCL.Options(is_high_priority_stream=True)
        options._timeout = timeout
    # With a bound device, torch would split the world's NCCL communicator, which takes every rank.
    bound_device = world.bound_device_id
    world.bound_device_id = None
    try:
        own_index = ranks.index(world.rank())
        group, _ = _new_group(
            len(ranks),
            own_index,
            ranks,
            dist.Backend(backend),
            store,
            name,
            options,
            timeout=timeout,
            group_desc=OUR_GROUP,
        )
    finally:
        world.bound_device_id = bound_device
    _world.pg_group_ranks[group] = {rank: index for index, rank in enumerate(ranks)}
    return group


def count_user_collectives() -> int:
    """Return a count that rises with each collective on a process group of the user's. Some backends keep no count."""
    count = 0
    for group in list(_world.pg_map):
        if group not in _counting_devices:
            devices = group._device_types if group.group_desc != OUR_GROUP else []
            _counting_devices[group] = [device for device in devices if _sequence_number(group, device) is not None]
        count += sum(_sequence_number(group, device) or 0 for device in _counting_devices[group])
    return count


def _sequence_number(group: dist.ProcessGroup, device: torch.device) -> int | None:
    try:
        return group._get_backend(device)._get_sequence_number_for_group()  # type: ignore[attr-defined]
    except (AttributeError, RuntimeError):
        return None


def backend_of(group: dist.ProcessGroup, device: torch.device) -> torch._C._distributed_c10d.Backend:
    return group._get_backend(device)


def finished(outputs: Any) -> Any:
    """Wait for the work that a ``c10d`` operator returns last, and put a finished one in its place.

    The caller will wait again, and on gloo a second wait for a receive never ends.
    """
    boxed = outputs[-1] if isinstance(outputs, tuple) else outputs
    work = dist.Work.unbox(boxed)
    if work is None:  # NCCL has none for a collective on the current stream
        return outputs
    work.wait()
    future: torch.futures.Future[None] = torch.futures.Future()
    future.set_result(None)
    done = _work_from_future(future).boxed()
    return (*outputs[:-1], done) if isinstance(outputs, tuple) else done


def completion(work: dist.Work) -> Callable[[], bool]:
    """Return a function that tells whether ``work`` has ended on the device, and raises if it has failed.

    The function asks a future, which only NCCL offers, and makes no call to CUDA. The work itself will not do: it holds
    its output, counts as completed after an error, and must not be asked once its group has been destroyed.
    """
    result = work.get_future_result()  # type: ignore[attr-defined]

    def ended() -> bool:
        if not result.done():
            return False
        code = int(result.value())
        if code:
            raise RuntimeError(f"the backend reported {'a timeout' if code == _TIMED_OUT else 'an error'}")
        return True

    return ended


def storage_info(file: str, offset: int, length: int) -> object:
    """Return how ``torch.distributed.checkpoint`` records an item's place. That package is slow to import."""
    from torch.distributed.checkpoint.filesystem import _StorageInfo

    return _StorageInfo(file, offset, length)
