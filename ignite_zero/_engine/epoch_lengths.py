"""The length of an engine's epoch when the ranks have different amounts of data.

An evaluator runs all of its batches on each rank. A trainer's epoch is cut to that of the rank with the least data.
"""

import math
import warnings
from typing import NamedTuple

from ignite.engine import State

from ignite_zero import _ignite
from ignite_zero._engine.votes import Votes


class _RankData(NamedTuple):
    """What a rank tells the others about its data."""

    batches: int | None
    epoch_length: int | None
    length_is_given: bool
    has_max_iters: bool


class EpochLengths:
    """Compares the ranks' data, and sets ``epoch_length`` and ``max_iters`` of this rank's engine to match.

    Attributes:
        uneven: whether a trainer's epochs are shorter than some rank's data.
        length_is_given: whether ``run`` was given an ``epoch_length`` other than the data's length.
    """

    def __init__(self) -> None:
        self.uneven = False
        self.length_is_given = False
        self._length_is_measured = False  # whether the last run took its epoch_length from the data
        self._has_warned = False  # in this run
        self._ranks: list[_RankData] = []
        # The limits with which this epoch began. Ignite overwrites them when the data runs out.
        self._epoch_length: int | None = None
        self._max_iters: int | None = None

    def note_arguments(self, data: _ignite.Data | None, epoch_length: int | None) -> int | None:
        """Note the arguments of ``run``, and return the ``epoch_length`` to pass on to Ignite."""
        batches = _ignite.length_of(data)
        self.length_is_given = epoch_length is not None and epoch_length != batches and batches != 0
        if not self.length_is_given and (batches == 0 or self.uneven):
            # Ignite takes len(data) anyway. As an argument, it refuses 0, and any length but the one that was cut.
            return None
        return epoch_length

    def start_run(self, state: State, votes: Votes, trains: bool) -> None:
        """Compare the ranks' data at ``STARTED``, and raise on all ranks if it cannot be run."""
        self._has_warned = False
        self._epoch_length = None
        self._max_iters = None
        if state.iteration == 0:
            self._forget_last_run(state)
        self.compare(state, votes, trains, "the start of a run")
        empty_ranks = [rank for rank, data in zip(votes.group.ranks, self._ranks) if data.batches == 0]
        if len(empty_ranks) == len(self._ranks):
            raise ValueError("Input data has zero size on every rank. Please provide non-empty data.")
        if empty_ranks and any(data.has_max_iters for data in self._ranks):
            raise ValueError(
                f"max_iters cannot be reached on ranks {empty_ranks}, whose data is empty. Give every rank a batch, "
                "or run with max_epochs."
            )

    def _forget_last_run(self, state: State) -> None:
        self.uneven = False
        batches = _ignite.length_of(state.dataloader)
        # Ignite carries the last run's epoch_length over to data that has no length.
        length_is_stale = batches == 0 or (batches is None and self._length_is_measured)
        if length_is_stale and not self.length_is_given and state.dataloader is not None:
            state.epoch_length = None
        self._length_is_measured = not self.length_is_given and state.epoch_length in (None, batches)

    def compare(self, state: State, votes: Votes, trains: bool, label: str) -> None:
        """Exchange the lengths with the other ranks, and cut a trainer's epoch to the shortest."""
        batches = _ignite.length_of(state.dataloader)
        mine = _RankData(batches, state.epoch_length, self.length_is_given, state.max_iters is not None)
        self._ranks = votes.share(label, mine)
        if trains:
            self.cut_to_shortest(state)

    def batches_of(self, rank_index: int) -> int | None:
        """Return the length that a rank's data had at the last comparison, or ``None`` if it has no length."""
        return self._ranks[rank_index].batches

    def cut_to_shortest(self, state: State) -> None:
        """Give the engine the shortest ``epoch_length`` that any rank had at the last comparison."""
        lengths = [data.epoch_length for data in self._ranks if data.epoch_length is not None]
        if len(lengths) < len(self._ranks):
            # Some rank learns its length only by running out, so all of them do.
            state.epoch_length = None
            return
        shortest = min(lengths)
        state.epoch_length = shortest
        if max(lengths) > shortest or self._was_cut_earlier(shortest):
            self.note_uneven(shortest)

    def _was_cut_earlier(self, epoch_length: int) -> bool:
        """Return whether the ranks' data differs in length, and ``epoch_length`` is already that of the shortest."""
        if any(data.length_is_given for data in self._ranks):
            return False
        batches = [data.batches or 0 for data in self._ranks]
        return epoch_length == min(batches) < max(batches)

    def note_uneven(self, epoch_length: int) -> None:
        """Note that some ranks leave batches out, and warn once in a run."""
        self.uneven = True
        if not self._has_warned:
            self._has_warned = True
            warnings.warn(
                "The ranks have different numbers of training batches. An epoch ends on all of them after "
                f"{epoch_length}, when the first runs out, and the other ranks' remaining batches are left out. To "
                "train on everything, give each rank the same number, as DistributedSampler does.",
                stacklevel=2,
            )

    def remember_limits(self, state: State) -> None:
        self._epoch_length = state.epoch_length
        self._max_iters = state.max_iters

    def restore_limits(self, state: State, trains: bool, iterations: int) -> None:
        """Put back the remembered limits at the end of an epoch of so many ``iterations``, if they were lifted."""
        if trains and state.max_iters is None and self._max_iters is not None:
            state.max_iters = self._max_iters
            if self._epoch_length is None and iterations:  # as Ignite does when it learns the length
                state.max_epochs = math.ceil(self._max_iters / iterations)
        if trains and self._epoch_length is not None and state.epoch_length in (None, iterations):
            state.epoch_length = self._epoch_length
        if state.epoch_length == 0:  # Ignite has measured empty data, and would divide by the result.
            state.epoch_length = None
