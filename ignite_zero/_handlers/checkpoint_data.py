"""A pass over an engine's data: remembering how it began, and getting back to the same batch in a new process."""

from __future__ import annotations

import collections
import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset

from ignite_zero._checkpoint import randomness


def _samplers(data: Any) -> dict[str, Any]:
    batches = getattr(data, "batch_sampler", None)
    found = {"loader": data, "sampler": getattr(data, "sampler", None), "batch_sampler": batches}
    found["inner_sampler"] = getattr(batches, "sampler", None)
    return found if isinstance(data, DataLoader) else {}


def capture_order(data: Any) -> dict[str, Any]:
    """All that decides which samples come next: the global generators, and a loader's own generators and epochs."""
    generators, epochs = {}, {}
    for name, each in _samplers(data).items():
        if isinstance(getattr(each, "generator", None), torch.Generator):
            generators[name] = each.generator.get_state()
        if hasattr(each, "set_epoch") and isinstance(getattr(each, "epoch", None), int):
            epochs[name] = each.epoch
    return {"random": randomness.capture(), "generators": generators, "epochs": epochs}


def restore_order(order: Mapping[str, Any] | None, data: Any) -> None:
    if order is None:
        return
    if "random" in order:
        randomness.restore(order["random"])
    for name, each in _samplers(data).items():
        if name in order.get("generators", ()) and isinstance(getattr(each, "generator", None), torch.Generator):
            each.generator.set_state(order["generators"][name])
        if name in order["epochs"] and hasattr(each, "set_epoch"):
            each.set_epoch(order["epochs"][name])


def is_stateful(data: Any) -> bool:
    return hasattr(data, "state_dict") and hasattr(data, "load_state_dict")


def new_record(data: Any, earlier: Mapping[str, Any] | None) -> dict[str, Any]:
    """Taken just before ``iter(data)``. Samplers shuffle either then or at the first batch, so both are recorded."""
    return {"at_iter": capture_order(data), "at_first": None, "count": 0, "ended": False, "later": earlier is not None}


class Pass(Iterator[Any]):
    """The engine's iterator, which keeps its record up to date."""

    def __init__(self, data: Any, batches: Iterator[Any], record: dict[str, Any]) -> None:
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


def replay(data: Any, saved: Mapping[str, Any]) -> Pass:
    """The pass as it stood at the save. It disturbs the random state, which the caller restores afterwards."""
    record = {key: value for key, value in saved.items() if key not in ("loader", "dropped", "used_up")}
    persistent = getattr(data, "persistent_workers", False)
    if saved.get("loader") is not None and is_stateful(data):
        restore_order(saved["at_iter"], data)
        data.load_state_dict(saved["loader"])
        # A loader that has ended would answer iter() with the next pass. Asking for its state only applies the load.
        batches = data.state_dict() if saved["ended"] else iter(data)
        return Pass(data, iter(()) if saved["ended"] or saved["dropped"] else batches, record)
    if persistent and saved["later"]:
        iter(data)  # Only the start of the workers draws a seed, and this pass did not start them.
    restore_order(saved["at_iter"], data)
    if not (saved["ended"] or saved["dropped"] or saved["used_up"]):
        return Pass(data, _skip(data, iter(data), saved), record)
    if persistent:
        iter(data)
    elif saved["used_up"] and saved["at_first"] and not (saved["ended"] or saved["dropped"]) and _lazy_indices(data):
        # No batch needs loading. But the sampler has yet to run out, and torch's draws once more when it does.
        iter(data)
        indices = _skip(data, iter(data.sampler if data.batch_sampler is None else data.batch_sampler), saved)
        return Pass(data, filter(lambda _: False, indices), record)
    return Pass(data, iter(()), record)


def _lazy_indices(data: Any) -> bool:
    return isinstance(data, DataLoader) and not data.num_workers and not isinstance(data.dataset, IterableDataset)


def _skip(data: Any, items: Iterator[Any], saved: Mapping[str, Any]) -> Iterator[Any]:
    restore_order(saved["at_first"], data)
    collections.deque(itertools.islice(items, saved["count"]), maxlen=0)
    return items
