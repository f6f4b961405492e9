"""``optimizer.offloaded()``."""

import contextlib
import weakref
from collections.abc import Callable, Iterator

from ignite_zero import _torch
from ignite_zero._memory.tiered import TieredBuffer
from ignite_zero._memory.tiers import DEVICE, HOST
from ignite_zero._memory.weights import RoundedShard, WeightShard
from ignite_zero._optim.bucket import Bucket
from ignite_zero._optim.core import OptimizerCore
from ignite_zero._sharding.chunk import Chunk
from ignite_zero._sharding.model import ShardedModel

_Returns = list[tuple[ShardedModel, Callable[[], None]]]


@contextlib.contextmanager
def offloaded(core: OptimizerCore) -> Iterator[None]:
    """On CPU ranks the device is the host, so nothing moves."""
    buckets = [bucket for bucket in core.current().buckets if not bucket.sharded.pool.in_host_memory]
    returns: _Returns = []
    core.offloads += 1
    try:
        for sharded in core.sharded_models:
            sharded.schedule.release_weights()
        for bucket in buckets:
            with bucket.sharded.context, _torch.internal_ops():
                bucket.sharded.schedule.reducer.finish_reduces()
                _send_away(bucket, returns)
                bucket.sharded.pool.drop_cache()
        yield
    finally:
        core.offloads -= 1
        for sharded, bring_back in reversed(returns):
            if sharded.context.alive:
                with sharded.context, _torch.internal_ops():
                    sharded.schedule.reducer.finish_reduces()
                    bring_back()
        for sharded in {sharded for sharded, _ in returns}:
            sharded.pool.drop_cache()


def _send_away(bucket: Bucket, returns: _Returns) -> None:
    chunk = bucket.chunk
    chunk.master.derived.clear()
    if isinstance(chunk.weights, RoundedShard):
        returns.append((bucket.sharded, _keep_rounded_weights(chunk)))
    for buffer in (bucket.buffer, chunk.gradients.shard, None if chunk.master is chunk.weights else chunk.master):
        if buffer is not None and buffer.home == DEVICE:
            buffer.set_home(HOST)
            returns.append((bucket.sharded, _return_of(buffer)))
    chunk.gradients.move_sums(HOST)


def _keep_rounded_weights(chunk: Chunk) -> Callable[[], None]:
    """A chunk that gathers from its master needs a 16-bit shard while that is away."""
    master = chunk.weights
    with master.opened(DEVICE) as values:
        weights = WeightShard(chunk.context.pool, "weights", chunk.length, chunk.dtype, None)
        with weights.opened(DEVICE, read=False, write=True) as rounded:
            rounded.copy_(values)
    chunk.weights = weights
    return lambda: setattr(chunk, "weights", master)


def _return_of(buffer: TieredBuffer) -> Callable[[], None]:
    """Unless it has been dropped meanwhile, as by ``zero_grad()``."""
    reference = weakref.ref(buffer)

    def bring_back() -> None:
        if (buffer := reference()) is not None:
            buffer.derived.clear()
            buffer.set_home(DEVICE)

    return bring_back
