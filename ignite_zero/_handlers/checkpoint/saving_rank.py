"""The saving rank: which rank it is, and its decision whether the present state earns a checkpoint."""

import contextlib
import math
import numbers
import warnings
from collections.abc import Callable

from ignite.engine import Engine

from ignite_zero import _ignite
from ignite_zero._checkpoint.capture import SAVING
from ignite_zero._checkpoint.objects import sharded_models_in
from ignite_zero._comm.group import RankGroup
from ignite_zero._comm.missing import by_value
from ignite_zero._tree import StateDict

Ranking = tuple[int | None, float]  # a checkpoint's step, and its priority: the score, or else the step


def choose(to_save: StateDict, saver: object, given: int | None) -> int:
    """Return the saving rank: the save handler's, or the ``given`` one, or the first of the sharded objects."""
    if given is not None and (not isinstance(given, int) or isinstance(given, bool) or given < 0):
        raise ValueError(f"save_on_rank={given!r} is not allowed. Give the number of a rank.")
    savers = getattr(saver, "save_on_rank", given)
    if given is not None and savers != given:
        raise ValueError(
            f"save_on_rank={given} conflicts with the save_on_rank={savers} of the {type(saver).__name__}. "
            "Give it to the save handler alone, or the same to both."
        )
    if savers is not None:
        return savers
    return next((sharded.group.ranks[0] for sharded in sharded_models_in(to_save)), 0)


def index_in(group: RankGroup, rank: int) -> int:
    """On every rank: check that all name the same saving rank, and return its index in the group."""
    chosen = group.share(SAVING, rank)
    if len(set(chosen)) > 1:
        values = by_value(dict(zip(group.ranks, map(str, chosen))), "with")
        raise ValueError(f"save_on_rank differs between the ranks: {values}. Give them all the same.")
    if rank not in group.ranks:
        raise ValueError(f"save_on_rank={rank} is not among the ranks {group.ranks}. Choose one of them.")
    return group.ranks.index(rank)


def decide(
    handler: _ignite.HookedCheckpoint,
    engine: Engine,
    event: _ignite.Event,
    admits: Callable[[int | None, float], bool],
    group: RankGroup,
    saving: int,
) -> Ranking | None:
    """On every rank: return the saving rank's step and priority, or ``None`` if it ``admits`` no such checkpoint."""

    def here() -> Ranking | None:
        if group.rank != saving:
            with contextlib.suppress(Exception):  # The score may need every rank, or may exist on one only.
                _step_and_priority(handler, engine, event)
            return None
        step, priority = _step_and_priority(handler, engine, event)
        return (step, priority) if math.isnan(priority) or admits(step, priority) else None

    ranking = group.share(SAVING, group.run_collective(SAVING, here))[saving]
    if ranking and math.isnan(ranking[1]):
        message = "No checkpoint was saved, because the score is NaN. The earlier checkpoints are kept."
        warnings.warn(message, stacklevel=3)
        return None
    return ranking


def _step_and_priority(handler: _ignite.HookedCheckpoint, engine: Engine, event: _ignite.Event) -> Ranking:
    step = handler.global_step_transform(engine, event) if handler.global_step_transform else None
    if handler.score_function is None:
        step = engine.state.iteration if step is None else step
        priority = step
    else:
        priority = handler.score_function(engine)
        if not isinstance(priority, numbers.Real):
            raise ValueError(f"Output of score_function should be a number, not {type(priority).__name__}.")
    return step, int(priority) if isinstance(priority, numbers.Integral) else float(priority)
