"""What tells the data of a resumed run from the data that the checkpoint was trained on. No sample is loaded for it."""

import os
from typing import Any, TypedDict

import numpy
import torch
from torch import Tensor
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler

from ignite_zero import _ignite
from ignite_zero._checkpoint.fingerprint import fingerprint
from ignite_zero._libraries import datasets
from ignite_zero._resume.data_objects import Pipeline

_MOST_PARTS = 32  # of the dataset, the nearest first
_SAMPLED_ITEMS = 16  # of each sequence that the data holds
_MOST_VALUES = 1024  # of each array or text in such an item
_MOST_ITEMS_AT_DEPTH = (1024, 256, 64)  # of the lists in such an item, from the outermost inwards
_SEQUENCES = (list, tuple, range, Tensor, numpy.ndarray, numpy.memmap)


class DataSize(TypedDict):
    """How much data there is, and how it is cut into batches. What is not known is ``None``."""

    batches: int | None
    samples: int | None
    batch_size: int | None
    ranks: int  # the number of ranks among which a DistributedSampler deals the samples out, or else 1


def size_of(data: _ignite.Data | None) -> DataSize:
    """Return what can be told of the data's size without reading it."""
    batches = _ignite.length_of(data)
    if not isinstance(data, DataLoader):
        return DataSize(batches=batches, samples=None, batch_size=None, ranks=1)
    batch_size = None
    sampler = data.sampler
    if data.batch_sampler is None:
        batch_size = 1
    elif isinstance(data.batch_sampler, BatchSampler) and hasattr(data.batch_sampler, "sampler"):
        batch_size = getattr(data.batch_sampler, "batch_size", None)
        sampler = data.batch_sampler.sampler
    ranks = sampler.num_replicas if isinstance(sampler, DistributedSampler) else 1
    samples = _length_of(data.dataset)
    return DataSize(batches=batches, samples=samples, batch_size=batch_size, ranks=ranks)


def describe(size: DataSize) -> str:
    """Return words such as "250 batches of 4, from 1,000 samples"."""
    text = "an unknown number of batches" if size["batches"] is None else f"{size['batches']:,} batches"
    if size["batch_size"] is not None:
        text += f" of {size['batch_size']:,}"
    if size["samples"] is not None:
        text += f", from {size['samples']:,} samples"
    return text


def batches_used(count: int, saved: DataSize, now: DataSize) -> int | None:
    """Return how many present batches the first ``count`` saved ones cover, or ``None`` if that cannot be told."""
    if saved["samples"] != now["samples"] or saved["batch_size"] is None or now["batch_size"] is None:
        return None
    samples_used = count * saved["batch_size"] * saved["ranks"]
    return samples_used // (now["batch_size"] * now["ranks"])


def digest_of(data: _ignite.Data | None) -> int:
    """Return a number for the samples, whatever their batches, from a few items of each sequence in the dataset."""
    dataset: Any = data.dataset if isinstance(data, DataLoader) else data
    length = _length_of(dataset)
    # A stream's state is no part of its samples.
    parts = [part for name, part in Pipeline([dataset]).parts.items() if "state" not in name]
    summaries: list[object] = [length]
    for part in parts[:_MOST_PARTS]:
        summaries.extend(_summaries_of(part, with_texts=length is None))
    return fingerprint(repr(summaries))


def _summaries_of(part: Any, with_texts: bool) -> list[object]:
    """Return a summary of each sequence that a part of the dataset is or holds.

    Args:
        with_texts: add its texts and paths too. A stream seldom holds its samples, but it holds the names of its files.
    """
    tables = datasets.tables_of(part)
    if tables is not None:
        return [_sampled(table) for table in tables]
    attributes = part if type(part) is dict else getattr(part, "__dict__", {})
    summaries: list[object] = []
    for value in (part, *attributes.values()):
        if type(value) in _SEQUENCES:  # A subclass might load its items when they are indexed.
            summaries.append(_sampled(value))
        elif with_texts and isinstance(value, str | os.PathLike):
            summaries.append(str(value))
    return summaries


def _sampled(items: Any) -> list[object]:
    """Return a summary of a few evenly spaced items of a sequence, or of an Arrow table."""
    length = _length_of(items) or 0
    indices = range(0, length, max(1, length // _SAMPLED_ITEMS))
    if hasattr(items, "to_pylist"):
        return [_summary(items.slice(index, 1).to_pylist()) for index in indices]
    if isinstance(items, Tensor) and not _has_values(items):
        return [length]
    return [length, *(_summary(items[index]) for index in indices)]


def _length_of(items: Any) -> int | None:
    try:
        return len(items)
    except Exception:  # Training may never ask for it, as with a dataset that has a sampler of its own.
        return None


def _has_values(tensor: Tensor) -> bool:
    is_dense = type(tensor) is Tensor and tensor.layout == torch.strided and not tensor.is_nested
    return is_dense and not (tensor.is_meta or tensor.is_quantized)


def _summary(item: Any, depth: int = 0) -> object:
    """Return the start of the plain values in ``item``. Other objects count for nothing."""
    if isinstance(item, Tensor):
        return item.detach().flatten()[:_MOST_VALUES].tolist() if _has_values(item) else None
    if isinstance(item, numpy.ndarray | numpy.generic):
        return _summary(item.flat[:_MOST_VALUES].tolist(), depth)
    if isinstance(item, str | bytes):
        return item[:_MOST_VALUES]
    if isinstance(item, int | float | os.PathLike):
        return str(item)
    if isinstance(item, dict):
        item = list(item.values())
    if isinstance(item, list | tuple) and depth < len(_MOST_ITEMS_AT_DEPTH):
        return [_summary(value, depth + 1) for value in item[: _MOST_ITEMS_AT_DEPTH[depth]]]
    return None
