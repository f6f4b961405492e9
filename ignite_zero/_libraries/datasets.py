"""What is particular to Hugging Face's ``datasets``. A *stream* is its ``IterableDataset``."""

import contextlib
from collections.abc import Iterator
from typing import Any

from torch import Tensor

from ignite_zero._libraries.classes import is_from


def is_stream(obj: object) -> bool:
    return is_from(obj, "datasets", "IterableDataset")


def is_stage_of_stream(obj: object) -> bool:
    """Return whether ``obj`` is one of the iterables inside a stream, such as the one that ``map`` adds."""
    return is_from(obj, "datasets", "_BaseExamplesIterable")


def is_shuffle_buffer(obj: object) -> bool:
    """Return whether ``obj`` is the stage that ``shuffle`` adds. Its state leaves out the samples in its buffer."""
    return is_from(obj, "datasets", "BufferShuffledExamplesIterable")


def forget_loaded_state(stream: Any) -> None:
    """Have the stream start from its beginning. It would otherwise start at a loaded state in every ``iter``."""
    stream.load_state_dict(None)


@contextlib.contextmanager
def with_unshared_epoch(stream: Any) -> Iterator[None]:
    """Give the workers that start in the block a copy of the stream's epoch, which a later ``set_epoch`` leaves alone.

    The epoch is otherwise in shared memory.
    """
    shared_epoch = vars(stream).get("_epoch")
    if not isinstance(shared_epoch, Tensor):
        yield
        return
    stream._epoch = shared_epoch.clone()
    try:
        yield
    finally:
        stream._epoch = shared_epoch


def epoch_of(obj: object) -> object:
    """Return the epoch of an object that keeps it under a private name, as a stream and torchdata's samplers do."""
    return getattr(obj, "_epoch", None)


def tables_of(obj: Any) -> list[Any] | None:
    """Return the two Arrow tables of a ``Dataset``, or ``None`` for any other object.

    The first table has the rows. A selection or a shuffle shares that table, and has the numbers of its own rows in the
    second, which is otherwise ``None``.
    """
    if not is_from(obj, "datasets", "Dataset"):
        return None
    return [obj.data, vars(obj).get("_indices")]
