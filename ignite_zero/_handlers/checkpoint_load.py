"""The loading side of ``Checkpoint``."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch.distributed as dist
from ignite.engine import Engine
from ignite.metrics import Metric

from ignite_zero import _tree
from ignite_zero._checkpoint import buffers, files, randomness, restore
from ignite_zero._checkpoint.format import Opened
from ignite_zero._checkpoint.ranks import Ranks, unwrapped
from ignite_zero._checkpoint.reader import open_checkpoint
from ignite_zero._comm.missing import name_ranks
from ignite_zero._handlers.resume import for_another_size, rough_place, tracker_of
from ignite_zero._sharding.shards import read_whole

LABEL = "the loading of a checkpoint"


def engines_in(objects: Mapping[str, Any]) -> dict[str, Engine]:
    return {_tree.dotted(keys): obj for keys, obj in _tree.leaves(objects) if isinstance(obj, Engine)}


def open_verified(path: Path, ranks: Ranks | None) -> Opened:
    """With ``ranks``, each verifies a share, and all raise if one finds damage."""
    if ranks is None:
        opened = open_checkpoint(path)
        opened.verify()
        return opened
    group = ranks.group
    sees = group.share(LABEL, files.locate(path.expanduser()).exists())
    if any(sees) and not all(sees):
        blind = name_ranks([rank for rank, found in zip(group.ranks, sees) if not found])
        raise FileNotFoundError(
            f"The ranks do not share a folder: {blind} cannot see {path}. Every rank reads its own part, so put the "
            "checkpoint on a shared file system, or copy it to every host."
        )
    results = []

    def check() -> object:
        results.append(open_checkpoint(path))
        results[0].verify(group.rank, group.size)
        return results[0].extras.get("serial"), [each.crc for each in results[0].checksums[:16]]

    identities = ranks.group.run_local(LABEL, check)
    if any(each != identities[0] for each in identities):
        raise ValueError(f"The ranks see different checkpoints at {path}. Give all of them the same one.")
    return results[0]


def _rank_and_size(ranks: Ranks | None) -> tuple[int, int]:
    if ranks is not None:
        return ranks.group.rank, ranks.group.size
    return (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)


def load(objects: Mapping[str, Any], opened: Opened, source: object, ranks: Ranks | None, /, **options: Any) -> None:
    rank, size = _rank_and_size(ranks)
    matched = restore.for_rank(restore.match(objects, opened, source), opened.extras, rank, size)
    if len(opened.extras.get("ranks") or ()) not in (0, size):
        matched = [each for each in matched if not isinstance(each[1], Metric)]  # Theirs is a state for each rank.
    engines = [each for each in matched if isinstance(each[1], Engine)]

    def work() -> None:
        restore.load([each for each in matched if not isinstance(each[1], Engine)], opened.extras, options)
        for _, engine, state in engines:
            _load_engine(engine, read_whole(state))

    if ranks is None:
        work()
    else:
        ranks.group.run_collective(LABEL, work)


def _load_engine(engine: Engine, state: Mapping[str, Any]) -> None:
    """Ignite cannot load its own state from the first epoch over data of unknown length."""
    unknown = state.get("epoch_length") is None and state.get("iteration")
    engine.load_state_dict({**state, "epoch_length": state["iteration"] + 1} if unknown else state)
    if unknown:
        engine.state.epoch_length = None


def restore_run(objects: Mapping[str, Any], extras: Mapping[str, Any], path: object, ranks: Ranks | None) -> None:
    """What a run needs beyond its objects: each rank's random state and buffers, and each engine's place."""
    rank, size = _rank_and_size(ranks)
    everyone, engines = extras.get("ranks"), engines_in(objects)
    places = {name: rough_place(engine) for name, engine in engines.items()}
    if everyone and len(everyone) == size:
        places |= everyone[rank]["places"]
        randomness.restore(everyone[rank]["random"])
        for keys, obj in _tree.leaves(objects):
            if packed := everyone[rank].get("buffers", {}).get(_tree.dotted(keys)):
                buffers.unpack(unwrapped(obj), packed)
    elif everyone:
        places |= {name: for_another_size(place) for name, place in everyone[extras["saved_by"]]["places"].items()}
        warnings.warn(
            f"{path} was saved at world size {len(everyone)} and is resumed at world size {size}. Each rank's buffers, "
            "its metrics, its random state and its exact place in the data cannot carry over: the ranks get the saving "
            "rank's buffers, keep their present metrics and random state, and skip as many batches as had been used. "
            "The engine keeps its epoch_length, so keep the global batch size.",
            stacklevel=3,
        )
    elif any(place["done"] for place in places.values()):
        warnings.warn(
            f"{path} was saved in mid-epoch by something that keeps no random state. As many batches are skipped as "
            "had been used, but shuffling and dropout will differ from the uninterrupted run.",
            stacklevel=3,
        )
    for name, engine in engines.items():
        tracker_of(engine).go_to(engine, places[name], [obj for _, obj in _tree.leaves(objects)])
