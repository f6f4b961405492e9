"""A resumed run whose data is not the saved run's: another batch size, other samples, or more or fewer of them.

Ignite keeps the saved ``epoch_length``, so with half the batch size each epoch would cover half of the data. Here the
saved position is moved to the same place in the new data. Where there is no such place, the run is refused.
"""

import dataclasses

from ignite.engine import Engine

from ignite_zero._engine.extension import extension_of
from ignite_zero._resume import data_pass as passes
from ignite_zero._resume.data_identity import DataSize, batches_used, describe, digest_of, size_of
from ignite_zero._resume.saved_position import Position

_START_AFRESH = (
    "To start on this data from the saved weights, load them without the trainer, by Checkpoint.load_objects, and save "
    "to a new folder."
)


def check_finished_run(engine: Engine, position: Position, length_is_given: bool) -> None:
    """Raise if a run with nothing left to do is given data on which it has not trained."""
    size = size_of(engine.state.dataloader)
    if position.sizes is None:
        differs = _differs_from_unknown(engine, position, size, length_is_given)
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
        length_is_given: the script has set ``epoch_length``, so an epoch is not one pass over the data.
    """
    state = engine.state
    size = size_of(state.dataloader)
    if position.sizes is None:
        if not _differs_from_unknown(engine, position, size, length_is_given):
            return position
        saved = DataSize(batches=state.epoch_length, samples=None, batch_size=None, ranks=1)
        if not (position.data_pass and position.data_pass["used_up"]):
            raise _refusal(engine, saved, size)
    else:
        saved = position.sizes[-1]
        if size in position.sizes or (not position.same_ranks and size["batches"] == saved["batches"]):
            return position
    moved = dataclasses.replace(position, sizes=[size], digests=[digest_of(state.dataloader)])
    was_one_pass = saved["batches"] in (None, state.epoch_length) or _is_uneven(engine)
    if length_is_given or state.epoch_length is None or not was_one_pass:
        moved.data_pass = _moved_pass(engine, position.data_pass, saved, size)
        return moved
    if size["batches"] is None:
        raise _refusal(engine, saved, size)
    if position.at_epoch_end(engine) or not position.done:
        moved.data_pass = position.data_pass and passes.ended(position.data_pass)
        moved.done = size["batches"] if position.done else 0
    else:
        moved.data_pass = _moved_pass(engine, position.data_pass, saved, size)
        if _is_uneven(engine) or not moved.data_pass or moved.data_pass["stream"]:
            raise _refusal(engine, saved, size)
        moved.done = moved.data_pass["count"]
    state.epoch_length = size["batches"]
    moved.resized = True
    return moved


def _moved_pass(
    engine: Engine, record: passes.DataPass | None, saved: DataSize, size: DataSize
) -> passes.DataPass | None:
    if record is None or not record["count"] or passes.is_over(record):
        return record and passes.ended(record)
    if record.get("stream"):
        # A stream's own state counts samples, so it holds at any batch size.
        if record.get("loader") is not None and not record.get("behind") and saved["samples"] == size["samples"]:
            return record
        raise _refusal(engine, saved, size)
    count = batches_used(record["count"], saved, size)
    if count is None:
        raise _refusal(engine, saved, size)
    count = min(count, size["batches"] or count)
    return record | passes.DataPass(count=count, loader=None, after_first={}, length=None, stream=False)


def _differs_from_unknown(engine: Engine, position: Position, size: DataSize, length_is_given: bool) -> bool:
    """Judge by ``epoch_length``, for a checkpoint that says nothing of its data."""
    record = position.data_pass
    length = engine.state.epoch_length
    if length_is_given or _is_uneven(engine) or length is None or size["batches"] in (None, length):
        return False
    if not (record and record["at_iter"]):
        return True
    # The saved run may have been given an epoch_length. Its epochs and its passes then did not line up.
    ends_with_epoch = record["used_up"] or not position.at_epoch_end(engine)
    return record.get("length") in (None, length) and record["count"] in (position.done, length) and ends_with_epoch


def _is_uneven(engine: Engine) -> bool:
    sync = extension_of(engine).sync
    return bool(sync and sync.uneven)


def _refusal(engine: Engine, saved: DataSize, size: DataSize) -> ValueError:
    return ValueError(
        f"The checkpoint was saved with epoch_length={engine.state.epoch_length} and {describe(saved)}. This run has "
        f"{describe(size)}, so samples would be left out or repeated. Resume with the data as it was, and change it at "
        f"the end of an epoch. If the saved run was given an epoch_length, give it to run() again. {_START_AFRESH}"
    )
