"""A resumed run whose data is not the saved run's: another batch size, other samples, or more or fewer of them.

Ignite keeps the saved ``epoch_length``, so with half the batch size each epoch would cover half of the data. Here the
saved position is moved to the same place in the new data. Where there is no such place, the run is refused.
"""

import dataclasses

from ignite.engine import Engine

from ignite_zero._engine.extension import extension_of
from ignite_zero._resume.data_identity import DataSize, batches_used, describe, digest_of, size_of
from ignite_zero._resume.saved_position import Position
from ignite_zero._resume.traversal_record import TraversalRecord, as_ended, is_over

_START_AFRESH = (
    "To start on this data from the saved weights, load them without the trainer, by Checkpoint.load_objects, and save "
    "to a new folder."
)


def check_finished_run(engine: Engine, position: Position, length_is_given: bool) -> None:
    """Raise if a run with nothing left to do is given data on which it has not trained."""
    size = size_of(engine.state.dataloader)
    if position.sizes is None:
        differs = _epoch_length_shows_change(engine, position, size, length_is_given)
    else:
        # On other ranks, a dataset that holds only its rank's part is no longer the same.
        comparable = position.same_ranks or max(size["ranks"], position.sizes[0]["ranks"]) > 1
        differs = comparable and digest_of(engine.state.dataloader) not in position.digests
    if differs:
        raise ValueError(
            f"The checkpoint is of a run that finished in epoch {position.epoch} on other data, so nothing would be "
            f"trained on this data, which has {describe(size)}. Raise max_epochs to go on with it, or use a new folder "
            f"for a new run. {_START_AFRESH}"
        )


def moved_to_data(engine: Engine, position: Position, length_is_given: bool) -> Position:
    """Return the position in the engine's present data, and give the engine that data's ``epoch_length``.

    Args:
        length_is_given: the script has set ``epoch_length``, so an epoch is not one traversal of the data.
    """
    state = engine.state
    size = size_of(state.dataloader)
    saved = _saved_size_if_changed(engine, position, size, length_is_given)
    if saved is None:
        return position
    moved = dataclasses.replace(position, sizes=[size], digests=[digest_of(state.dataloader)])
    epoch_was_one_traversal = saved["batches"] in (None, state.epoch_length) or _is_uneven(engine)
    if length_is_given or state.epoch_length is None or not epoch_was_one_traversal:
        moved.traversal = _moved_traversal(engine, position.traversal, saved, size)
        return moved
    if size["batches"] is None:
        raise _refusal(engine, saved, size)
    if position.at_epoch_end(engine) or not position.done:
        moved.traversal = as_ended(position.traversal) if position.traversal else None
        moved.done = size["batches"] if position.done else 0
    else:
        moved.traversal = _moved_traversal(engine, position.traversal, saved, size)
        if _is_uneven(engine) or not moved.traversal or moved.traversal["stream"]:
            raise _refusal(engine, saved, size)
        moved.done = moved.traversal["count"]
    state.epoch_length = size["batches"]
    moved.resized = True
    return moved


def _saved_size_if_changed(
    engine: Engine, position: Position, size: DataSize, length_is_given: bool
) -> DataSize | None:
    """Return the size of the saved run's data, or ``None`` if the position holds in data of the present ``size``."""
    if position.sizes is not None:
        saved = position.sizes[-1]
        has_same_batches_on_other_ranks = not position.same_ranks and size["batches"] == saved["batches"]
        return None if size in position.sizes or has_same_batches_on_other_ranks else saved
    if not _epoch_length_shows_change(engine, position, size, length_is_given):
        return None
    saved = DataSize(batches=engine.state.epoch_length, samples=None, batch_size=None, ranks=1)
    if not (position.traversal and position.traversal["used_up"]):  # Without a batch size, no other place can be moved.
        raise _refusal(engine, saved, size)
    return saved


def _moved_traversal(
    engine: Engine, record: TraversalRecord | None, saved: DataSize, size: DataSize
) -> TraversalRecord | None:
    """Return the record of a traversal of the new data that has used the same samples, or raise."""
    if record is None:
        return None
    if not record["count"] or is_over(record):
        return as_ended(record)
    if record.get("stream"):
        # A stream's own state counts samples, so it holds at any batch size.
        has_exact_state = record.get("loader") is not None and not record.get("behind")
        if has_exact_state and saved["samples"] == size["samples"]:
            return record
        raise _refusal(engine, saved, size)
    count = batches_used(record["count"], saved, size)
    if count is None:
        raise _refusal(engine, saved, size)
    count = min(count, size["batches"] or count)
    return record | TraversalRecord(count=count, loader=None, after_first={}, length=None, stream=False)


def _epoch_length_shows_change(engine: Engine, position: Position, size: DataSize, length_is_given: bool) -> bool:
    """Return whether the data has changed, for a checkpoint that says nothing of its data but ``epoch_length``."""
    record = position.traversal
    length = engine.state.epoch_length
    if length_is_given or _is_uneven(engine) or length is None or size["batches"] in (None, length):
        return False
    if not (record and record["at_iter"]):
        return True
    # The saved run may have been given an epoch_length. Its epochs and its traversals then did not line up.
    last_traversal_fits = record.get("length") in (None, length)
    began_with_epoch = record["count"] in (position.done, length)
    ends_with_epoch = record["used_up"] or not position.at_epoch_end(engine)
    return last_traversal_fits and began_with_epoch and ends_with_epoch


def _is_uneven(engine: Engine) -> bool:
    sync = extension_of(engine).sync
    return bool(sync and sync.lengths.uneven)


def _refusal(engine: Engine, saved: DataSize, size: DataSize) -> ValueError:
    return ValueError(
        f"The checkpoint was saved with epoch_length={engine.state.epoch_length} and {describe(saved)}. This run has "
        f"{describe(size)}, so samples would be left out or repeated. Resume with the data as it was, and change it at "
        f"the end of an epoch. If the saved run was given an epoch_length, give it to run() again. {_START_AFRESH}"
    )
