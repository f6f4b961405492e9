"""Opening a checkpoint of either format, or one that plain PyTorch wrote."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

from torch import Tensor

from ignite_zero import _tree
from ignite_zero._checkpoint.formats import archive, manifest, metadata
from ignite_zero._checkpoint.formats.common import MANIFEST, METADATA, STRUCTURE, Extras, OpenCheckpoint, damaged
from ignite_zero._checkpoint.formats.folder import DataFiles, share_of
from ignite_zero._sharding.lazy import read_whole
from ignite_zero._storage import downloads, storage_at
from ignite_zero._storage.url import Location, Url

T = TypeVar("T")
_INDEX = (MANIFEST, METADATA, STRUCTURE)


def open_checkpoint(path: Location) -> OpenCheckpoint:
    """Read the structure. Call ``verify`` on the result before using its tensors."""
    found = storage_at(downloads.cached(path.expanduser())).content()
    if not found.exists():
        raise FileNotFoundError(f"There is no checkpoint at {found}.")
    if found.suffix == ".safetensors" and found.is_file():
        raise ValueError(f"{found} is an export, not a checkpoint. Read it with safetensors.torch.load_file.")
    opened = _open_folder(found) if found.is_dir() else archive.open_file(found)
    if not opened.extras:
        return opened
    # The ranks' own archives stay in the file, since each rank reads only one of them.
    own = opened.files.own_archives() if opened.files else opened.extras.pop("own", {})
    return opened._replace(extras=read_whole(opened.extras) | Extras(own=own))


def prefetch_share(path: Location, rank: int, size: int, window_for: Callable[[int], int]) -> None:
    """Start downloading a rank's files with the index, if they are on a store and fit ``window_for(their bytes)``."""
    if not isinstance(path, Url):
        return
    folder = storage_at(path).content()
    sizes = storage_at(folder).sizes() if folder.is_dir() else {}
    share = share_of([name for name in sizes if name.endswith(".distcp")], rank, size)
    total = sum(sizes[name] for name in share)
    if MANIFEST in sizes and total <= window_for(total):
        downloads.prefetch(folder, [*_INDEX, *share], manifest.MOST_BYTES)


def read_extras(path: Location) -> Extras:
    """Return a checkpoint's extras without reading its index. Only their plain values are verified."""
    found = storage_at(downloads.cached(path)).content()
    if not found.is_dir():
        return archive.open_file(found).extras
    if STRUCTURE not in storage_at(found).entries():
        return open_checkpoint(found).extras
    downloads.prefetch(found, [STRUCTURE], manifest.MOST_BYTES)
    return archive.open_file(found / STRUCTURE).extras


def _open_folder(folder: Location) -> OpenCheckpoint:
    names = storage_at(folder).entries()
    if MANIFEST in names or STRUCTURE in names:
        return _open_sharded(folder)
    if METADATA in names:
        return _open_foreign(folder)
    checkpoints = [name for name in storage_at(folder).names() if name.endswith(".pt")]
    if checkpoints:
        raise ValueError(f"{folder} is a folder of checkpoints. Name one of them, such as {folder / checkpoints[-1]}.")
    raise damaged(folder, f"it has no {MANIFEST} and no {METADATA}, so it is unfinished or is no checkpoint")


def _open_sharded(folder: Location) -> OpenCheckpoint:
    """Open a folder that this library wrote."""
    downloads.prefetch(folder, _INDEX, manifest.MOST_BYTES)
    checksums = manifest.load(folder)
    for name in (METADATA, STRUCTURE):
        checksums.pop(name).verify()
    structure = archive.open_file(folder / STRUCTURE)
    entries = metadata.load(folder / METADATA)
    if not isinstance(structure.state, dict) or "state" not in structure.state:
        raise damaged(folder / STRUCTURE, "it holds no state")
    for entry in entries.values():
        for _, span in entry.spans:
            if span.file not in checksums or span.offset + span.length > checksums[span.file].length:
                raise damaged(folder / METADATA, f"it points at bytes of {span.file} that the manifest does not cover")
    data_checksums = list(checksums.values())
    files = DataFiles(folder, data_checksums)

    def with_tensor(keys: _tree.Keys, leaf: T) -> T | Tensor:
        """Return the tensor that a ``None`` in the structure stands for, and any other leaf as it is."""
        entry = entries.get(_tree.dotted(keys))
        if leaf is not None or entry is None or entry.dtype is None:
            return leaf
        return files.tensor(entry)

    state = _tree.rebuild(structure.state["state"], with_tensor)
    box_openers = []
    for entry in entries.values():
        box_openers += [functools.partial(files.open_box, entry, box, span) for box, span in entry.boxes()]
    return OpenCheckpoint(state, structure.extras, data_checksums, box_openers=box_openers, files=files)


def _open_foreign(folder: Location) -> OpenCheckpoint:
    """Open what ``torch.distributed.checkpoint`` wrote by itself. Each item is an archive with its own checksums."""
    state: dict[Any, Any] = {}
    files = DataFiles(folder)
    checksums = []
    has_checksums = True
    for entry in metadata.load(folder / METADATA).values():
        for _, span in entry.spans:
            if not (folder / span.file).is_file():
                raise damaged(folder, f"{span.file} is missing")
            if span.offset + span.length > storage_at(folder / span.file).size():
                raise damaged(folder / span.file, "it is cut short")
            item = archive.open_range(folder / span.file, span.offset, span.length)
            checksums += item.checksums
            has_checksums &= item.has_checksums
        *parent_keys, last_key = entry.keys
        parent = state
        for key in parent_keys:
            parent = parent.setdefault(key, {})
        # A value that is no tensor has exactly one archive, which is ``item``.
        parent[last_key] = item.state if entry.dtype is None else files.tensor(entry)
    return OpenCheckpoint(_with_lists(state), {}, checksums, has_checksums)


def _with_lists(state: Any) -> Any:
    """Turn dicts with integer keys back into lists: torch stores every key of a real mapping as text."""
    if type(state) is not dict:
        return state
    if state and all(type(key) is int for key in state):
        return [_with_lists(state[index]) for index in sorted(state)]
    return {key: _with_lists(value) for key, value in state.items()}
