"""What a checkpoint holds of one traversal of an engine's data. The keys are stored, so they must not change."""

from typing import TypedDict

from ignite_zero._resume.data_objects import Order
from ignite_zero._resume.worker_generators import WorkerStates
from ignite_zero._tree import StateDict


class TraversalRecord(TypedDict, total=False):
    """How a traversal began, and how far it has got."""

    # These are kept up to date as the traversal goes on. A sampler may shuffle in iter(data) or at the first batch.
    at_iter: Order | None  # the order just before iter(data)
    at_first: Order | None  # the order just before the first batch
    after_first: dict[str, int]  # the fingerprints of the parts' states after the first batch
    count: int  # the batches taken
    ended: bool  # whether the data has run out
    later: bool  # whether persistent workers, if there are any, were started by an earlier traversal
    length: int | None  # the batches of the last traversal that ran out

    # These are added at a save.
    dropped: bool  # whether the engine has replaced the iterator, as after terminate_epoch()
    used_up: bool  # whether all len(data) batches are taken; the iterator may not have ended yet
    stream: bool  # see Pipeline.is_stream
    loader: StateDict | None  # a state that leads straight to the place, if there is one
    source: str  # the name of the part that has this state
    behind: int  # the batches taken since this state
    workers_at_iter: WorkerStates | None  # the generators in persistent workers as the traversal began
    workers_now: WorkerStates | None  # the generators in the workers at the state in "loader", or after the traversal


def new_record(order: Order | None, last: TraversalRecord | None = None) -> TraversalRecord:
    """Return the record of a traversal that is about to begin in this order, after the ``last`` one."""
    length = None
    if last:
        length = last["count"] if last["ended"] else last.get("length")
    return TraversalRecord(at_iter=order, at_first=None, count=0, ended=False, later=False, length=length or None)


def is_over(record: TraversalRecord) -> bool:
    """Return whether a saved traversal has no batches left for the engine."""
    return record["ended"] or record["dropped"] or record["used_up"] or record["count"] == record.get("length")


def is_inside_stream(record: TraversalRecord | None) -> bool:
    """Return whether a saved traversal has read some of a stream, but not all."""
    return bool(record and record.get("stream") and record["count"] and not is_over(record))


def as_ended(record: TraversalRecord) -> TraversalRecord:
    """Return a record after which the next traversal begins, whatever the data's length is now."""
    return record | TraversalRecord(ended=True, dropped=False, loader=None, count=0, length=None)


def for_another_size(record: TraversalRecord) -> TraversalRecord:
    """Return a record with only the counts and the epochs, since nothing else applies on another number of ranks."""
    has_ended = record["ended"] or (record.get("stream", False) and is_over(record))
    return record | TraversalRecord(
        at_iter=only_epochs(record["at_iter"]),
        at_first=only_epochs(record["at_first"]),
        after_first={},
        ended=has_ended,
        dropped=record["dropped"] and not has_ended,
        loader=None,
        workers_at_iter=None,
        workers_now=None,
    )


def only_epochs(order: Order | None) -> Order | None:
    return Order(epochs=order["epochs"]) if order else None
