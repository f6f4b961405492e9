"""Loading a checkpoint on all ranks: its verification, the objects' state, and what a run needs beyond that.

``group`` is ``None`` where no object is sharded, and a rank may then load alone.
"""

import logging
import warnings
import weakref

import torch.distributed as dist
from ignite.engine import Engine
from ignite.metrics import Metric
from torch import nn

from ignite_zero._checkpoint import held, rank_state, restore, storage
from ignite_zero._checkpoint.formats.common import Extras, OpenCheckpoint
from ignite_zero._checkpoint.formats.reader import open_checkpoint
from ignite_zero._checkpoint.objects import unwrapped
from ignite_zero._checkpoint.urls import Location
from ignite_zero._comm.group import RankGroup
from ignite_zero._comm.missing import name_ranks
from ignite_zero._handlers.checkpoint.passes import is_inside_stream
from ignite_zero._handlers.checkpoint.position import Position, tracker_of
from ignite_zero._sharding.shards import read_whole
from ignite_zero._tree import StateDict, dotted, find, leaves

LOADING = "the loading of a checkpoint"
_resumed: weakref.WeakSet[nn.Module] = weakref.WeakSet()


def continues_a_run(objects: StateDict) -> bool:
    """Whether a model among ``objects`` was loaded to go on with an earlier run, by whichever handler."""
    return any(unwrapped(each) in _resumed for each in find(objects, nn.Module).values())


def open_verified(path: Location, group: RankGroup | None) -> OpenCheckpoint:
    """Open a checkpoint. Each rank verifies a share of it, and all raise if one finds damage."""
    if group is None:
        opened = open_checkpoint(path)
        opened.verify()
        return opened
    sees = group.run_local(LOADING, lambda: storage.exists(storage.locate(path.expanduser())))
    if any(sees) and not all(sees):
        missing = name_ranks([rank for rank, found in zip(group.ranks, sees) if not found])
        raise FileNotFoundError(
            f"The ranks do not share a folder: {missing} cannot see {path}. Every rank reads its own part, so put the "
            "checkpoint on a shared file system, or copy it to every host."
        )
    results = []

    def check() -> object:
        results.append(open_checkpoint(path))
        results[0].verify(group.rank, group.size)
        return results[0].extras.get("serial"), [each.crc for each in results[0].checksums[:16]]

    identities = group.run_local(LOADING, check)
    if any(each != identities[0] for each in identities):
        raise ValueError(f"The ranks see different checkpoints at {path}. Give all of them the same one.")
    return results[0]


def _rank_and_size(group: RankGroup | None) -> tuple[int, int]:
    if group is not None:
        return group.rank, group.size
    return (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)


def load(objects: StateDict, opened: OpenCheckpoint, source: str, group: RankGroup | None, options: StateDict) -> None:
    """Load each object's state. ``options`` go to the modules."""
    rank, size = _rank_and_size(group)
    objects = held.without_unsaved(objects, opened.state)
    _refuse_moving_streams(objects, opened.extras, size, source)
    matched = restore.for_rank(restore.match(objects, opened, source), opened.extras, rank, size)
    if len(opened.extras.get("ranks") or ()) not in (0, size):
        matched = [each for each in matched if not isinstance(each[1], Metric)]  # Theirs is a state for each rank.
    engines = [each for each in matched if isinstance(each[1], Engine)]
    restore.check_base(matched, opened.extras, source, group, options.get("strict", True))

    def work() -> None:
        restore.load([each for each in matched if not isinstance(each[1], Engine)], opened.extras, options)
        for _, engine, state in engines:
            tracker_of(engine).load_state(engine, held.complete_state(engine, read_whole(state)))

    if group is None:
        work()
    else:
        group.run_collective(LOADING, work)


def _refuse_moving_streams(objects: StateDict, extras: Extras, size: int, source: str) -> None:
    everyone = extras.get("ranks") or ()
    for name in find(objects, Engine) if len(everyone) != size else ():
        if any(is_inside_stream(each["places"].get(name, {}).get("pass")) for each in everyone):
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
    everyone, engines = extras.get("ranks"), find(objects, Engine)
    positions = {name: Position.from_counters(engine) for name, engine in engines.items()}
    if everyone and len(everyone) == size:
        positions |= {name: Position.from_dict(each) for name, each in everyone[rank]["places"].items()}
        rank_state.restore_random(everyone[rank]["random"])
        for keys, obj in leaves(objects):
            if packed := everyone[rank].get("buffers", {}).get(dotted(keys)):
                rank_state.unpack_buffers(unwrapped(obj), packed)
        if any(each.done and each.data_pass and not each.data_pass["at_iter"] for each in positions.values()):
            warnings.warn(
                f"{path} was saved in mid-epoch by a handler that had not seen the epoch begin. As many batches are "
                "skipped as had been used, but shuffling will differ. Put the trainer in a Checkpoint before run().",
                stacklevel=3,
            )
    elif everyone:
        saved = everyone[extras["saved_by"]]["places"]
        positions |= {name: Position.from_dict(each).for_another_size() for name, each in saved.items()}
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
