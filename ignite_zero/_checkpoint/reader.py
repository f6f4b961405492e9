"""Opening a checkpoint of either format, or one that plain PyTorch wrote."""

from __future__ import annotations

import dataclasses
import functools
import os
from pathlib import Path
from typing import Any

from torch import Tensor

from ignite_zero import _tree
from ignite_zero._checkpoint import archive, boxes, files, manifest, metadata
from ignite_zero._checkpoint.format import MANIFEST, METADATA, STRUCTURE, Opened, damaged
from ignite_zero._checkpoint.metadata import Entry, Span
from ignite_zero._sharding.shards import read_whole


def open_checkpoint(path: str | os.PathLike[str]) -> Opened:
    """Read the structure. Call ``verify`` on the result before using its tensors."""
    found = files.locate(Path(path).expanduser())
    if not found.exists():
        raise FileNotFoundError(f"There is no checkpoint at {found}.")
    if found.suffix == ".safetensors" and found.is_file():
        raise ValueError(f"{found} is an export, not a checkpoint. Read it with safetensors.torch.load_file.")
    if not found.is_dir():
        opened = archive.open_file(found)
    elif (found / MANIFEST).exists() or (found / STRUCTURE).exists():
        opened = _open_sharded(found)
    elif (found / METADATA).exists():
        opened = _open_foreign(found)
    else:
        inside = [name for name in files.names_in(found) if name.endswith(".pt")]
        if inside:
            raise ValueError(f"{found} is a folder of checkpoints. Name one of them, such as {found / inside[-1]}.")
        raise damaged(found, f"it has no {MANIFEST} and no {METADATA}, so it is unfinished or is no checkpoint")
    return dataclasses.replace(opened, extras=read_whole(opened.extras))


def _open_sharded(folder: Path) -> Opened:
    checksums = manifest.load(folder)
    for name in (METADATA, STRUCTURE):
        checksums.pop(name).verify()
    structure = archive.open_file(folder / STRUCTURE)
    entries = metadata.load(folder / METADATA)
    tied: dict[Any, Tensor] = {}

    def restored(keys: _tree.Keys, leaf: Any) -> Any:
        entry = entries.get(_tree.dotted(keys)) if leaf is None else None
        if entry is None or entry.dtype is None:
            return leaf
        return tied.setdefault((entry.shape, entry.dtype, *entry.spans), _tensor(folder, entry))

    return Opened(_tree.rebuild(structure.state["state"], restored), structure.extras, list(checksums.values()))


def _open_foreign(folder: Path) -> Opened:
    """What ``torch.distributed.checkpoint`` wrote by itself. Each item is an archive with its own checksums."""
    state: dict[Any, Any] = {}
    checksums, has_checksums = [], True
    for entry in metadata.load(folder / METADATA).values():
        for _, span in entry.spans:
            if not (folder / span.file).is_file():
                raise damaged(folder, f"{span.file} is missing")
            item = _open_span(folder, span)
            checksums += item.checksums
            has_checksums &= item.has_checksums
        *parents, last = entry.keys
        parent = functools.reduce(lambda branch, key: branch.setdefault(key, {}), parents, state)
        parent[last] = item.state if entry.dtype is None else _tensor(folder, entry)
    return Opened(_with_lists(state), {}, checksums, has_checksums)


def _with_lists(state: Any) -> Any:
    """torch turns every key of a mapping into text, so a number can only be a place in a list."""
    if type(state) is not dict:
        return state
    if state and all(type(key) is int for key in state):
        return [_with_lists(state[index]) for index in sorted(state)]
    return {key: _with_lists(value) for key, value in state.items()}


def _open_span(folder: Path, span: Span) -> Opened:
    return archive.open_range(folder / span.file, span.offset, span.length)


def _tensor(folder: Path, entry: Entry) -> Tensor:
    def opener(span: Span) -> Any:
        return lambda: _open_span(folder, span).state

    assert entry.dtype is not None
    return boxes.join(entry.shape, entry.dtype, [(box, opener(span)) for box, span in entry.spans if box])
