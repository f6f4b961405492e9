"""Moving optimizer state between the device and the host: for ``optimizer.offloaded()``, and under ``"auto"``."""

import contextlib
import weakref
from collections.abc import Callable, Iterator, Sequence

from ignite_zero import _torch
from ignite_zero._memory.tiered import TieredBuffer
from ignite_zero._memory.tiers import DEVICE, HOST
from ignite_zero._memory.weights import RoundedShard, WeightShard
from ignite_zero._optim.bucket import Bucket
from ignite_zero._optim.core import OptimizerCore
from ignite_zero._sharding.chunk import Chunk
from ignite_zero._sharding.model import ShardedModel

_Undo = Callable[[], None]


def move_state_to_device(sharded: ShardedModel, buckets: Sequence[Bucket]) -> None:
    """Under ``"auto"``, or after a spill, move whole buckets onto the device if it has room all through a step."""
    if sharded.config.offload_optimizer != "auto" and not sharded.pool.spilled:
        return
    spare = sharded.pool.spare()
    for bucket in buckets:
        if bucket.sharded is not sharded or bucket.chunk.gradients.shard is None:
            continue
        away = [buffer for buffer in bucket.buffers() if buffer.flexible and buffer.home != DEVICE]
        # ``spare`` has left room for the weights already.
        needed = sum(buffer.nbytes for buffer in away if buffer is not bucket.chunk.weights)
        if away and needed <= spare:
            spare -= needed
            with _torch.internal_ops():
                for buffer in away:
                    buffer.set_home(DEVICE)


@contextlib.contextmanager
def offloaded(core: OptimizerCore) -> Iterator[None]:
    """Context in which state, masters and gradients are on the host. On CPU ranks they are there anyway."""
    buckets = [bucket for bucket in core.current().buckets if not bucket.sharded.pool.in_host_memory]
    moves: list[tuple[ShardedModel, _Undo]] = []
    core.offloads += 1
    try:
        for sharded in core.sharded_models:
            sharded.schedule.release_weights()
        for bucket in buckets:
            with bucket.sharded.context, _torch.internal_ops():
                bucket.sharded.schedule.reducer.finish_reduces()
                for undo in _move_to_host(bucket):
                    moves.append((bucket.sharded, undo))
                bucket.sharded.pool.drop_cache()
        yield
    finally:
        core.offloads -= 1
        for sharded, undo in reversed(moves):
            if sharded.context.alive:
                with sharded.context, _torch.internal_ops():
                    sharded.schedule.reducer.finish_reduces()
                    undo()
        for sharded in {sharded for sharded, _ in moves}:
            sharded.pool.drop_cache()


def _move_to_host(bucket: Bucket) -> Iterator[_Undo]:
    """Move the bucket's buffers one by one, and yield after each what undoes that move."""
    chunk = bucket.chunk
    chunk.master.derived.clear()
    if isinstance(chunk.weights, RoundedShard):
        yield _keep_rounded_weights(chunk)
    buffers = [bucket.buffer, chunk.gradients.shard]
    if chunk.master is not chunk.weights:
        buffers.append(chunk.master)
    for buffer in buffers:
        if buffer is not None and buffer.home == DEVICE:
            buffer.set_home(HOST)
            yield _return_of(buffer)
    chunk.gradients.move_sums(HOST)


def _keep_rounded_weights(chunk: Chunk) -> _Undo:
    """Give a chunk that gathers from its master a 16-bit shard, for as long as the master is away."""
    master = chunk.weights
    with master.opened(DEVICE) as values:
        weights = WeightShard(chunk.context.pool, "weights", chunk.length, chunk.dtype, None)
        with weights.opened(DEVICE, read=False, write=True) as rounded:
            rounded.copy_(values)
    chunk.weights = weights
    return lambda: setattr(chunk, "weights", master)


def _return_of(buffer: TieredBuffer) -> _Undo:
    """Return what brings a buffer back to the device, unless it has been dropped meanwhile, as by ``zero_grad()``."""
    reference = weakref.ref(buffer)

    def bring_back() -> None:
        buffer = reference()
        if buffer is not None:
            buffer.derived.clear()
            buffer.set_home(DEVICE)

    return bring_back
