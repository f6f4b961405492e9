"""Loading a checkpoint on all ranks: which one to take, the objects' state, and what a run needs beyond that.

``group`` is ``None`` where no object is sharded, and a rank may then load alone.
"""

import logging
import warnings
import weakref
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import torch.distributed as dist
from ignite.engine import Engine
from ignite.metrics import Metric
from torch import nn

from ignite_zero._checkpoint import held, own_state, rank_state, restore, verified
from ignite_zero._checkpoint.formats.common import DamagedCheckpoint, Extras, OpenCheckpoint
from ignite_zero._checkpoint.objects import pools_of, unwrapped
from ignite_zero._checkpoint.verified import LOADING
from ignite_zero._comm.group import RankGroup
from ignite_zero._optim.optimizer import ZeroOptimizer
from ignite_zero._resume.data_pass import is_inside_stream
from ignite_zero._resume.position import Position, tracker_of
from ignite_zero._sharding.lazy import read_whole
from ignite_zero._storage import downloads
from ignite_zero._storage.url import Location
from ignite_zero._tree import StateDict, dotted, find, leaves

T = TypeVar("T")
_resumed: weakref.WeakSet[nn.Module] = weakref.WeakSet()


def continues_a_run(objects: StateDict) -> bool:
    """Whether a model among ``objects`` was loaded to go on with an earlier run, by whichever handler."""
    return any(unwrapped(module) in _resumed for module in find(objects, nn.Module).values())


class Resumed(NamedTuple):
    """The checkpoint that was loaded, and the names of all that were found, the newest first."""

    name: str
    opened: OpenCheckpoint
    names: list[str]


def load_newest(
    objects: StateDict, folder: Location, find_names: Callable[[Location], list[str]], group: RankGroup, saving: int
) -> Resumed | None:
    """Load the first of ``find_names(folder)`` that is not damaged. The rank with the index ``saving`` looks."""
    folder = downloads.cached(folder)

    def look() -> tuple[list[str], downloads.Listings]:
        names = find_names(folder) if group.rank == saving else []
        return names, downloads.listings_at(folder / names[0]) if names else {}

    names, listings = group.run_local(LOADING, look)[saving]
    downloads.add_listings(folder, listings)
    spoiled_by = None
    for name in names:
        try:
            with verified.opening(folder / name, group, pools_of(objects)) as opened:
                load(objects, opened, str(folder / name), group, {}, resuming=True)
        except DamagedCheckpoint as error:
            reason = str(error).rsplit(". Use an", 1)[0]
            if isinstance(error, verified.PartlyLoaded):
                spoiled_by = reason
            warnings.warn(f"resume passes over {name}. {reason}.", stacklevel=3)
        else:
            return Resumed(name, opened, names)
    if spoiled_by:
        raise DamagedCheckpoint(
            f"{spoiled_by}. The objects hold a part of it by now, and there is no whole checkpoint to take its place. "
            "Copy it again, or remove it to start afresh."
        )
    return None


def _rank_and_size(group: RankGroup | None) -> tuple[int, int]:
    if group is not None:
        return group.rank, group.size
    return (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)


def load(
    objects: StateDict,
    opened: OpenCheckpoint,
    source: str,
    group: RankGroup | None,
    options: StateDict,
    resuming: bool = False,
) -> None:
    """Verify the checkpoint and load each object's state. ``options`` go to the modules."""
    rank, size = _rank_and_size(group)
    objects = held.without_unsaved(objects, opened.state)
    _refuse_moving_streams(objects, opened.extras, size, source)
    extras = opened.extras
    matched = restore.match(objects, opened, source)
    saved_size = len(extras.get("ranks") or ())
    continues = resuming or any(isinstance(live, Engine | ZeroOptimizer) for _, live, _ in matched)
    if saved_size not in (0, size):
        matched = own_state.for_another_size(matched, extras, size, source, continues)
        # A metric's state has an item for each rank.
        matched = [(name, live, saved) for name, live, saved in matched if not isinstance(live, Metric)]
    restore.check_base(matched, extras, source, group, options.get("strict", True))

    def load_others() -> None:
        others = [(name, live, saved) for name, live, saved in matched if not isinstance(live, Engine)]
        restore.load(others, extras, options)

    def load_engines() -> None:
        for _, live, saved in matched:
            if isinstance(live, Engine):
                tracker_of(live).load_state(live, held.complete_state(live, read_whole(saved)))

    with verified.verifying(opened, matched, group, pools_of(objects), resuming):
        if saved_size == size:
            # A model that is loaded only to be evaluated gets the saving rank's buffers on every rank.
            matched = _together(group, lambda: own_state.for_rank(matched, extras, rank, source, continues))
        _together(group, load_others)
    _together(group, load_engines)


def _together(group: RankGroup | None, work: Callable[[], T]) -> T:
    return work() if group is None else group.run_collective(LOADING, work)


def _refuse_moving_streams(objects: StateDict, extras: Extras, size: int, source: str) -> None:
    everyone = extras.get("ranks") or ()
    if len(everyone) == size:
        return
    for name in find(objects, Engine):
        if any(is_inside_stream(state["places"].get(name, {}).get("pass")) for state in everyone):
            raise ValueError(
                f"{source} was saved at world size {len(everyone)} in the middle of a stream, and this run has world "
                f"size {size}. Each rank has its own place in the stream, so other ranks would repeat some samples and "
                f"miss others. Nothing was loaded. Resume at world size {len(everyone)}, or start the stream afresh: "
                f"call load_objects without {name!r} and the data."
            )


def log_resume(objects: StateDict, path: Location, is_saving_rank: bool) -> None:
    """Log what ``resume`` has loaded. The saving rank uses the lowest level that Python shows by default."""
    places = [
        f" {name!r} is at iteration {engine.state.iteration}, in epoch {tracker_of(engine).position(engine).epoch}."
        for name, engine in find(objects, Engine).items()
    ]
    level = logging.WARNING if is_saving_rank else logging.INFO
    names = ", ".join(map(repr, objects))
    logging.getLogger("ignite_zero").log(level, "Resumed %s from %s.%s", names, path, "".join(places))


def restore_run(objects: StateDict, extras: Extras, path: str, group: RankGroup | None) -> None:
    """Restore what a run needs beyond its objects: each rank's random state and buffers, and each engine's position."""
    rank, size = _rank_and_size(group)
    everyone = extras.get("ranks")
    engines = find(objects, Engine)
    positions = {name: Position.from_counters(engine) for name, engine in engines.items()}
    if everyone and len(everyone) == size:
        positions |= {name: Position.from_dict(place) for name, place in everyone[rank]["places"].items()}
        rank_state.restore_random(everyone[rank]["random"])
        for keys, obj in leaves(objects):
            if packed := everyone[rank].get("buffers", {}).get(dotted(keys)):
                rank_state.unpack_buffers(unwrapped(obj), packed)
        if any(place.done and place.data_pass and not place.data_pass["at_iter"] for place in positions.values()):
            warnings.warn(
                f"{path} was saved in mid-epoch by a handler that had not seen the epoch begin. As many batches are "
                "skipped as had been used, but shuffling will differ. Put the trainer in a Checkpoint before run().",
                stacklevel=3,
            )
    elif everyone:
        saved = everyone[extras["saved_by"]]["places"]
        positions |= {name: Position.from_dict(place).for_another_size() for name, place in saved.items()}
        warnings.warn(
            f"{path} was saved at world size {len(everyone)} and is resumed at world size {size}. Each rank's buffers, "
            "its metrics, its random state and its exact place in the data cannot carry over: the ranks get the saving "
            "rank's buffers, keep their present metrics and random state, and skip as much data as had been used.",
            stacklevel=3,
        )
    elif any(position.done for position in positions.values()):
        warnings.warn(
            f"{path} was saved in mid-epoch by something that keeps no random state. As many batches are skipped as "
            "had been used, but shuffling and dropout will differ from the uninterrupted run.",
            stacklevel=3,
        )
    _resumed.update(map(unwrapped, find(objects, nn.Module).values()))
    for name, engine in engines.items():
        tracker_of(engine).go_to(engine, positions[name], [obj for _, obj in leaves(objects)])
