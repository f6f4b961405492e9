"""The *saving rank*: the rank whose score counts, which names the checkpoint and writes what is not sharded."""

from collections.abc import Sequence

from ignite_zero._checkpoint.capture import SAVING
from ignite_zero._checkpoint.objects import sharded_models_in
from ignite_zero._comm.group import RankGroup
from ignite_zero._comm.missing import by_value
from ignite_zero._tree import StateDict


def choose(to_save: StateDict, save_handler: object, given: int | None) -> int:
    """Return the saving rank: the save handler's, or the ``given`` one, or the first of the sharded objects."""
    if given is not None and (not isinstance(given, int) or isinstance(given, bool) or given < 0):
        raise ValueError(f"save_on_rank={given!r} is not allowed. Give the number of a rank.")
    rank = getattr(save_handler, "save_on_rank", given)
    if given is not None and rank != given:
        raise ValueError(
            f"save_on_rank={given} conflicts with the save_on_rank={rank} of the {type(save_handler).__name__}. "
            "Give it to the save handler alone, or the same to both."
        )
    if rank is not None:
        return rank
    sharded_models = sharded_models_in(to_save)
    return sharded_models[0].group.ranks[0] if sharded_models else 0


def agree_on_index(group: RankGroup, rank: int) -> int:
    """Return the index of the saving rank in the group, or raise if the ranks differ in it. Call it on every rank."""
    return checked_index(group, group.share(SAVING, rank))


def checked_index(group: RankGroup, choices: Sequence[int]) -> int:
    """Return the index of the saving rank in the group, given each rank's ``save_on_rank``. Raise if those differ."""
    if len(set(choices)) > 1:
        values = by_value(dict(zip(group.ranks, map(str, choices))), "with")
        raise ValueError(f"save_on_rank differs between the ranks: {values}. Give them all the same.")
    rank = choices[0]
    if rank not in group.ranks:
        raise ValueError(f"save_on_rank={rank} is not among the ranks {group.ranks}. Choose one of them.")
    return group.ranks.index(rank)
