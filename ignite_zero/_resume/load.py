"""Loading a checkpoint on all ranks: which one to take, the objects' state, and what a run needs beyond that.

``group`` is ``None`` where no object is sharded, and a rank may then load alone.
"""

import logging
import os
import warnings
import weakref
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeVar

import torch.distributed as dist
from ignite.engine import Engine
from ignite.metrics import Metric
from torch import nn

from ignite_zero._checkpoint import held, own_state, rank_state, restore, verified
from ignite_zero._checkpoint.formats.common import DamagedCheckpoint, Extras, OpenCheckpoint, RankState, split_extras
from ignite_zero._checkpoint.objects import group_for, pools_of, sharded_models_in, unwrapped
from ignite_zero._checkpoint.own_state import Match
from ignite_zero._checkpoint.verified import LOADING
from ignite_zero._comm.group import RankGroup
from ignite_zero._optim.optimizer import ZeroOptimizer
from ignite_zero._resume import open_window
from ignite_zero._resume.position import tracker_of
from ignite_zero._resume.saved_position import TRAVERSAL_KEY, Position
from ignite_zero._resume.traversal_record import is_inside_stream
from ignite_zero._sharding.lazy import read_whole
from ignite_zero._storage import downloads
from ignite_zero._storage.url import Location, location
from ignite_zero._tree import StateDict, dotted, find, leaves

T = TypeVar("T")
_resumed_models: weakref.WeakSet[nn.Module] = weakref.WeakSet()


def continues_a_run(objects: StateDict) -> bool:
    """Return whether a model among ``objects`` was loaded to go on with an earlier run, by whichever handler."""
    return any(unwrapped(module) in _resumed_models for module in find(objects, nn.Module).values())


# Choosing the checkpoint


def load_given(objects: StateDict, checkpoint: str | StateDict | os.PathLike[str], options: dict[str, Any]) -> None:
    """Load from a path or a dict, as ``Checkpoint.load_objects`` does. ``options`` are its keyword arguments."""
    group = group_for(objects) if sharded_models_in(objects) else None
    if isinstance(checkpoint, Mapping):
        source = "The checkpoint"
        state, extras = split_extras(checkpoint, source)
        opened = OpenCheckpoint(state, extras, checksums=[])
        _load(objects, opened, source, group, options, resuming=False)
    else:
        path = location(checkpoint, options.pop("storage_options", None))
        source = str(path)
        with verified.opening(path, group, pools_of(objects)) as opened:
            _load(objects, opened, source, group, options, resuming=False)
    if find(objects, Engine) and "ranks" in opened.extras:
        restore_run(objects, opened.extras, source, group)


class Resumed(NamedTuple):
    """The checkpoint that was loaded, and the names of all that were found, the newest first."""

    name: str
    opened: OpenCheckpoint
    all_names: list[str]


def load_newest(
    objects: StateDict, folder: Location, find_names: Callable[[Location], list[str]], group: RankGroup, saving: int
) -> Resumed | None:
    """Load the first of ``find_names(folder)`` that is not damaged. Return ``None`` if there is none.

    Args:
        saving: the index of the saving rank, which alone lists the folder.
    """
    folder = downloads.cached(folder)

    def list_folder() -> tuple[list[str], downloads.Listings]:
        names = find_names(folder) if group.rank == saving else []
        listings = downloads.listings_at(folder / names[0]) if names else {}
        return names, listings

    names, listings = group.run_local(LOADING, list_folder)[saving]
    downloads.add_listings(folder, listings)
    damage_in_objects = None
    for name in names:
        try:
            with verified.opening(folder / name, group, pools_of(objects)) as opened:
                _load(objects, opened, str(folder / name), group, {}, resuming=True)
        except DamagedCheckpoint as error:
            reason = str(error).rsplit(". Use an", 1)[0]  # without the advice to use an earlier checkpoint
            if isinstance(error, verified.PartlyLoaded):
                damage_in_objects = reason
            warnings.warn(f"resume passes over {name}. {reason}.", stacklevel=3)
        else:
            return Resumed(name, opened, names)
    if damage_in_objects:
        raise DamagedCheckpoint(
            f"{damage_in_objects}. The objects hold a part of it by now, and there is no whole checkpoint to take its "
            "place. Copy it again, or remove it to start afresh."
        )
    return None


# The objects' state


def _load(
    objects: StateDict, opened: OpenCheckpoint, source: str, group: RankGroup | None, options: StateDict, resuming: bool
) -> None:
    """Verify the checkpoint and load each object's state. ``options`` go to the modules."""
    rank, size = _rank_and_size(group)
    extras = opened.extras
    objects = held.without_unsaved(objects, opened.state)
    _refuse_moving_streams(objects, extras, size, source)
    matched = restore.match(objects, opened, source)
    window = open_window.saved_for(objects, opened.state)
    if window:
        _together(group, lambda: open_window.check_scalers(objects, window, source))
    saved_size = len(extras.get("ranks") or ())
    training_goes_on = resuming or any(isinstance(live, Engine | ZeroOptimizer) for _, live, _ in matched)
    if saved_size not in (0, size):
        matched = own_state.for_another_size(matched, extras, size, source, training_goes_on)
        matched = _without(Metric, matched)  # A metric's state has an item for each rank.
    restore.check_base(matched, extras, source, group, options.get("strict", True))
    with verified.verifying(opened, matched, group, pools_of(objects), resuming):
        if saved_size == size:
            # A model that is loaded only to be evaluated gets the saving rank's buffers on every rank.
            matched = _together(group, lambda: own_state.for_rank(matched, extras, rank, source, training_goes_on))
        _together(group, lambda: restore.load(_without(Engine, matched), extras, options))
        if window:
            saved_rank = rank if saved_size == size else None
            _together(group, lambda: open_window.load_gradients(objects, window, extras, saved_rank, source))
    # Engines come last. If the checkpoint has turned out to be damaged, they are still at the start of their run.
    _together(group, lambda: _load_engines(matched))
    if window:
        open_window.reopen_windows(objects, window)


def _without(cls: type, matched: list[Match]) -> list[Match]:
    return [match for match in matched if not isinstance(match[1], cls)]


def _load_engines(matched: list[Match]) -> None:
    for _, live, saved in matched:
        if isinstance(live, Engine):
            tracker_of(live).load_state(live, held.complete_state(live, read_whole(saved)))


def _rank_and_size(group: RankGroup | None) -> tuple[int, int]:
    """Return this rank and the number of ranks: in the group, or without one in the world."""
    if group is not None:
        return group.rank, group.size
    if dist.is_initialized():
        return dist.get_rank(), dist.get_world_size()
    return 0, 1


def _together(group: RankGroup | None, work: Callable[[], T]) -> T:
    """Return ``work()``. If it fails on any rank of the group, raise on all."""
    return work() if group is None else group.run_collective(LOADING, work)


def _refuse_moving_streams(objects: StateDict, extras: Extras, size: int, source: str) -> None:
    """Raise if an engine was saved in the middle of a stream, at another world size than ``size``."""
    everyone = extras.get("ranks") or ()
    if len(everyone) == size:
        return
    for name in find(objects, Engine):
        records = [state["places"].get(name, {}).get(TRAVERSAL_KEY) for state in everyone]
        if any(map(is_inside_stream, records)):
            raise ValueError(
                f"{source} was saved at world size {len(everyone)} in the middle of a stream, and this run has world "
                f"size {size}. Each rank has its own place in the stream, so other ranks would repeat some samples and "
                f"miss others. Nothing was loaded. Resume at world size {len(everyone)}, or start the stream afresh: "
                f"call load_objects without {name!r} and the data."
            )


# The run


def restore_run(objects: StateDict, extras: Extras, path: str, group: RankGroup | None) -> None:
    """Restore what a run needs beyond its objects: each rank's random state and buffers, and each engine's position."""
    rank, size = _rank_and_size(group)
    everyone = extras.get("ranks")
    engines = find(objects, Engine)
    positions = {name: Position.from_counters(engine) for name, engine in engines.items()}
    caveat = None
    if everyone and len(everyone) == size:
        positions |= _positions_in(everyone[rank])
        _restore_rank(objects, everyone[rank])
        if any(map(_lacks_start_of_epoch, positions.values())):
            caveat = (
                "was saved in mid-epoch by a handler that had not seen the epoch begin. As many batches are skipped as "
                "had been used, but shuffling will differ. Put the trainer in a Checkpoint before run()."
            )
    elif everyone:
        for name, position in _positions_in(everyone[extras["saved_by"]]).items():
            positions[name] = position.for_another_size()
        caveat = (
            f"was saved at world size {len(everyone)} and is resumed at world size {size}. Each rank's buffers, its "
            "metrics, its random state and its exact place in the data cannot carry over: the ranks get the saving "
            "rank's buffers, keep their present metrics and random state, and skip as much data as had been used."
        )
    elif any(position.done for position in positions.values()):
        caveat = (
            "was saved in mid-epoch by something that keeps no random state. As many batches are skipped as had been "
            "used, but shuffling and dropout will differ from the uninterrupted run."
        )
    if caveat:
        warnings.warn(f"{path} {caveat}", stacklevel=3)
    _resumed_models.update(unwrapped(module) for module in find(objects, nn.Module).values())
    for name, engine in engines.items():
        tracker_of(engine).go_to(engine, positions[name], objects)


def _positions_in(state: RankState) -> dict[str, Position]:
    return {name: Position.from_dict(saved) for name, saved in state["places"].items()}


def _lacks_start_of_epoch(position: Position) -> bool:
    return bool(position.done and position.traversal and not position.traversal["at_iter"])


def _restore_rank(objects: StateDict, state: RankState) -> None:
    """Restore this rank's random generators, and the buffers that format version 1 keeps beside them."""
    rank_state.restore_random(state["random"])
    for keys, obj in leaves(objects):
        packed = state.get("buffers", {}).get(dotted(keys))
        if packed:
            rank_state.unpack_buffers(unwrapped(obj), packed)


def log_resume(objects: StateDict, path: Location, is_saving_rank: bool) -> None:
    """Log what ``resume`` has loaded. The saving rank uses the lowest level that Python shows by default."""
    names = ", ".join(map(repr, objects))
    positions = ""
    for name, engine in find(objects, Engine).items():
        epoch = tracker_of(engine).position(engine).epoch
        positions += f" {name!r} is at iteration {engine.state.iteration}, in epoch {epoch}."
    level = logging.WARNING if is_saving_rank else logging.INFO
    logging.getLogger("ignite_zero").log(level, "Resumed %s from %s.%s", names, path, positions)
