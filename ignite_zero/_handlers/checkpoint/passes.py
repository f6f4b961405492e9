"""A pass over an engine's data: remembering how it began, and getting back to the same batch in a new process."""

import collections
import itertools
from collections.abc import Iterator
from typing import Any, TypedDict

import torch
from torch.utils.data import DataLoader, IterableDataset

from ignite_zero._checkpoint.rank_state import capture_random, restore_random
from ignite_zero._ignite import Data
from ignite_zero._tree import StateDict


class DataPass(TypedDict, total=False):
    """One pass over the data. The last three fields are added at a save.

    Samplers shuffle either in ``iter(data)`` or at the first batch, so ``capture_order`` is called before both.
    """

    at_iter: StateDict | None
    at_first: StateDict | None
    count: int  # the batches taken
    ended: bool  # the iterator has raised StopIteration
    later: bool  # it is not the run's first pass
    dropped: bool  # the engine has replaced the iterator
    used_up: bool  # all batches are taken, but the iterator may not have ended
    loader: StateDict | None  # the state of a loader that has one


def new_record(order: StateDict | None, later: bool) -> DataPass:
    return DataPass(at_iter=order, at_first=None, count=0, ended=False, later=later)


def _samplers(data: Data | None) -> dict[str, Any]:
    batches = getattr(data, "batch_sampler", None)
    found = {"loader": data, "sampler": getattr(data, "sampler", None), "batch_sampler": batches}
    found["inner_sampler"] = getattr(batches, "sampler", None)
    return found if isinstance(data, DataLoader) else {}


def capture_order(data: Data | None) -> StateDict:
    """All that decides which samples come next: the global generators, and a loader's own generators and epochs."""
    generators, epochs = {}, {}
    for name, each in _samplers(data).items():
        if isinstance(getattr(each, "generator", None), torch.Generator):
            generators[name] = each.generator.get_state()
        if hasattr(each, "set_epoch") and isinstance(getattr(each, "epoch", None), int):
            epochs[name] = each.epoch
    return {"random": capture_random(), "generators": generators, "epochs": epochs}


def restore_order(order: StateDict | None, data: Data | None) -> None:
    if order is None:
        return
    if "random" in order:
        restore_random(order["random"])
    for name, each in _samplers(data).items():
        if name in order.get("generators", ()) and isinstance(getattr(each, "generator", None), torch.Generator):
            each.generator.set_state(order["generators"][name])
        if name in order["epochs"] and hasattr(each, "set_epoch"):
            each.set_epoch(order["epochs"][name])


def is_stateful(data: Data | None) -> bool:
    return hasattr(data, "state_dict") and hasattr(data, "load_state_dict")


class RecordingIterator(Iterator[Any]):
    """The engine's iterator, which keeps its record up to date."""

    def __init__(self, data: Data, batches: Iterator[Any], record: DataPass) -> None:
        self._data, self._batches, self.record = data, batches, record

    def __next__(self) -> Any:
        if not self.record["count"]:
            self.record["at_first"] = capture_order(self._data)
        try:
            batch = next(self._batches)
        except StopIteration:
            self.record["ended"] = True
            raise
        self.record["count"] += 1
        return batch


def replay(data: Any, saved: DataPass) -> Iterator[Any]:
    """The batches that the pass had left at the save. It changes the random state, which the caller restores."""
    persistent = getattr(data, "persistent_workers", False)
    if saved.get("loader") is not None and is_stateful(data):
        restore_order(saved["at_iter"], data)
        data.load_state_dict(saved["loader"])
        # A loader that has ended would answer iter() with the next pass. Asking for its state only applies the load.
        batches = data.state_dict() if saved["ended"] else iter(data)
        return iter(()) if saved["ended"] or saved["dropped"] else batches
    if persistent and saved["later"]:
        iter(data)  # Only the start of the workers draws a seed, and this pass did not start them.
    restore_order(saved["at_iter"], data)
    if not (saved["ended"] or saved["dropped"] or saved["used_up"]):
        return _skip(data, iter(data), saved)
    if persistent:
        iter(data)
    elif saved["used_up"] and saved["at_first"] and not (saved["ended"] or saved["dropped"]) and _samples_lazily(data):
        # No batch needs loading. But the sampler has yet to run out, and torch's draws once more when it does.
        iter(data)
        indices = _skip(data, iter(data.sampler if data.batch_sampler is None else data.batch_sampler), saved)
        return filter(lambda _: False, indices)
    return iter(())


def _samples_lazily(data: Data) -> bool:
    return isinstance(data, DataLoader) and not data.num_workers and not isinstance(data.dataset, IterableDataset)


def _skip(data: Data, items: Iterator[Any], saved: DataPass) -> Iterator[Any]:
    restore_order(saved["at_first"], data)
    collections.deque(itertools.islice(items, saved["count"]), maxlen=0)
    return items
