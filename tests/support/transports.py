"""Forcing each way in which bytes travel between CPU ranks."""

import contextlib
from unittest import mock

from ignite_zero._cpu import mapped, segment
from ignite_zero._sharding import connect, gradients

TRANSPORTS = ("shared", "sockets", "mapped", "collectives", "staged")


@contextlib.contextmanager
def using(transport):
    """Yield the settings with which a model that is sharded inside the block gets one of ``TRANSPORTS``.

    ``"collectives"`` forces NCCL's calls on gloo, so that CI covers them. ``"staged"`` is shared memory on a system
    that forbids reading another process directly.
    """
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.object(connect, "needs_collectives", lambda *_: transport == "collectives"))
        stack.enter_context(mock.patch.object(gradients, "_LARGE", 100))  # Small models then have both kinds of tensor.
        if transport == "staged":
            stack.enter_context(mock.patch.object(segment.Segment, "read_directly", lambda *_: False))
        if transport == "mapped":
            stack.enter_context(mock.patch.object(mapped, "_SMALLEST_BYTES", 0))
        yield {"shared_memory": transport in ("shared", "mapped", "staged")}
