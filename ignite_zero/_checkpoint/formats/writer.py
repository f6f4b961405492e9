"""Writing a sharded checkpoint in the format of ``torch.distributed.checkpoint``.

torch's own writer holds all of a rank's tensors until its file is closed, and agrees on the result in a collective.
Here a rank holds one shard at a time, and then writes a *receipt*: a list of what is in its file. Whoever finds all the
receipts can finish the checkpoint, so a thread can do that without communicating.
"""

import functools
import io
import json
import math
from collections.abc import Hashable, Iterator, Mapping
from typing import Any, NamedTuple, TypeGuard

import torch
from torch import Tensor

from ignite_zero._checkpoint.formats import boxes, manifest, metadata
from ignite_zero._checkpoint.formats.archive import bytes_of
from ignite_zero._checkpoint.formats.common import FIRST_VERSION, KEY, MANIFEST, METADATA, STRUCTURE, split_extras
from ignite_zero._checkpoint.formats.folder import data_file, own_file
from ignite_zero._checkpoint.formats.metadata import ArchiveSpan, IndexEntry
from ignite_zero._sharding.lazy import LocalShard, shards_in
from ignite_zero._storage.base import DataWriter, Draft, Facts, facts_of
from ignite_zero._tree import Keys, StateDict, dotted, leaves, rebuild

# A plain tensor with up to this many elements is also kept in the structure, which saves opening an archive for each
# step count.
SMALL = 64
_Spans = list[tuple[boxes.Box | None, ArchiveSpan]]


class _Item(NamedTuple):
    """A value to write: a tensor as a ``LocalShard``, or anything else as the bytes of its archive."""

    keys: Keys
    value: LocalShard | bytes


def write(checkpoint: StateDict, draft: Draft, rank: int, is_saving_rank: bool, part_size: int | None) -> None:
    """Write and flush one rank's files, then its receipt. ``part_size`` bounds an object on a store."""
    state, extras = split_extras(checkpoint, "The checkpoint")
    items = _items(state, is_saving_rank)
    records: dict[str, list[object]] = {}  # for the receipt; ``_entry_from_json`` reads them
    written: dict[int, _Spans] = {}  # by the id of a value, so that a tied tensor is stored once for all of its names
    with draft.writing_data(functools.partial(data_file, rank), part_size) as files:
        for name, (keys, value) in items.items():
            if id(value) not in written:
                written[id(value)] = _write_value(files, value, part_size)
            if isinstance(value, bytes):
                records[name] = [keys, None, (), written[id(value)]]
            else:
                records[name] = [keys, str(value.dtype).removeprefix("torch."), value.shape, written[id(value)]]
    facts = files.facts

    own_archive = extras.get("own", {}).get(rank)
    if own_archive is not None:
        facts[own_file(rank)] = _write_file(draft, own_file(rank), bytes(bytes_of(own_archive)))
    if is_saving_rank:
        common_extras = {key: value for key, value in extras.items() if key != "own"}
        structure = {"state": _structure(state, items), KEY: common_extras or {"version": FIRST_VERSION}}
        facts[STRUCTURE] = _write_file(draft, STRUCTURE, _dumps(structure))
    draft.hand_in(rank, json.dumps({"files": facts, "records": records}).encode())


def finish(draft: Draft, size: int) -> bool:
    """Turn the receipts of ``size`` ranks into ``.metadata`` and the manifest, and commit.

    Return ``False``, and do nothing, if a receipt is still missing or another rank is finishing the checkpoint.
    """
    receipts = draft.collect(size)
    if receipts is None:
        return False
    entries: dict[str, IndexEntry] = {}
    facts: Facts = {}
    for receipt in map(json.loads, receipts):
        facts |= receipt["files"]
        for name, record in receipt["records"].items():
            entry = _entry_from_json(*record)
            if name in entries:
                entries[name].spans.extend(entry.spans)
            else:
                entries[name] = entry
    for name, entry in entries.items():
        if not entry.is_complete():
            raise RuntimeError(
                f"The ranks' parts of {name!r} do not add up to its {math.prod(entry.shape):,} elements. "
                "Save the same objects, under the same keys, on every rank."
            )
    facts[METADATA] = _write_file(draft, METADATA, metadata.dumps(entries))
    draft.write(MANIFEST, manifest.dumps(facts))
    draft.commit({name: file_facts["bytes"] for name, file_facts in facts.items()})
    return True


def stored_bytes(checkpoint: StateDict) -> int:
    """Return about the size of all ranks' files together."""
    tensors = [leaf for _, leaf in leaves(checkpoint) if isinstance(leaf, LocalShard) or is_dense(leaf)]
    return sum(math.prod(tensor.shape) * tensor.dtype.itemsize for tensor in tensors)


def is_dense(value: Any) -> TypeGuard[Tensor]:
    """Return whether ``value`` is an ordinary tensor with values, which can be stored as boxes."""
    if type(value) not in (Tensor, torch.nn.Parameter):
        return False
    return value.layout == torch.strided and not (value.is_quantized or value.is_nested or value.is_meta)


def identity(tensor: Tensor) -> Hashable:
    """Return a key that tied tensors share. A conjugate has the memory of its original, but other values."""
    memory = (tensor.device, tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype)
    return memory, tensor.is_conj(), tensor.is_neg()


def _items(state: StateDict, is_saving_rank: bool) -> dict[str, _Item]:
    """Return what this rank writes, by dotted name: its shards, and on the saving rank all that is not sharded."""
    items: dict[str, _Item] = {}
    tied: dict[Hashable, LocalShard] = {}
    for keys, value in _flatten(state):
        name = dotted(keys)
        if name in items:
            raise ValueError(f"Two values of the checkpoint would both be stored as {name!r}. Rename one of them.")
        if isinstance(value, LocalShard):
            items[name] = _Item(keys, value)
        elif is_saving_rank and is_dense(value):
            items[name] = _Item(keys, tied.setdefault(identity(value), _as_one_shard(value)))
        elif is_saving_rank:
            items[name] = _Item(keys, _dumps(value))
    return items


def _structure(state: StateDict, items: dict[str, _Item]) -> StateDict:
    """Return the nested state with ``None`` for each shard, and for each large tensor that is an item of its own."""

    def kept(keys: Keys, leaf: object) -> object:
        item = items.get(dotted(keys))
        if item is not None and isinstance(item.value, LocalShard):
            is_sharded = item.value is leaf
            if is_sharded or math.prod(item.value.shape) > SMALL:
                return None
        return leaf.detach().clone() if isinstance(leaf, Tensor) else leaf

    return rebuild(state, kept)


def _flatten(value: Any, keys: Keys = ()) -> Iterator[tuple[Keys, Any]]:
    """Split nested state into items as torch does, so that its loader asks for the same names."""
    if isinstance(value, Mapping):
        for key, item in value.items():
            yield from _flatten(item, (*keys, str(key)))
    elif _is_split(value):
        for index, item in enumerate(value):
            yield from _flatten(item, (*keys, index))
    else:
        yield keys, value


def _is_split(value: object) -> bool:
    """Return whether ``value`` is a sequence that is stored item by item, unlike for example a list of numbers."""
    if isinstance(value, list) and any(isinstance(item, Mapping | Tensor) or _is_split(item) for item in value):
        return True
    return isinstance(value, list | tuple) and bool(shards_in(value))


def _as_one_shard(tensor: Tensor) -> LocalShard:
    def read() -> Tensor:
        return tensor.detach().cpu().resolve_conj().resolve_neg().reshape(-1)

    return LocalShard(tensor.shape, tensor.dtype, tuple(range(tensor.dim())), 0, tensor.numel(), read)


def _dumps(value: Any) -> bytes:
    buffer = io.BytesIO()
    torch.save(value, buffer)
    return buffer.getvalue()


def _write_value(files: DataWriter, value: LocalShard | bytes, part_size: int | None) -> _Spans:
    """Write one archive for each box of a tensor, or one for any other value. Return where they lie."""
    if isinstance(value, bytes):
        name, file = files.file_for(len(value))
        start = file.tell()
        file.write(value)
        return [(None, ArchiveSpan(name, start, len(value)))]
    spans: _Spans = []
    for box, values in boxes.cut(value, part_size):
        name, file = files.file_for(values.nbytes)
        start = file.tell()
        torch.save(values, file)  # type: ignore[arg-type]
        spans.append((box, ArchiveSpan(name, start, file.tell() - start)))
    return spans


def _write_file(draft: Draft, name: str, content: bytes) -> dict[str, int]:
    """Write a small file, and return its size and checksum."""
    draft.write(name, content)
    return facts_of(content)


def _entry_from_json(keys: list[Hashable], dtype_name: str | None, shape: list[int], spans: list[Any]) -> IndexEntry:
    """Return the entry in one record of a receipt, where JSON has turned every tuple into a list."""
    dtype = None if dtype_name is None else getattr(torch, dtype_name)
    entry = IndexEntry(tuple(keys), dtype, tuple(shape), [])
    for box, span in spans:
        if box is not None:
            offsets, sizes = box
            box = boxes.Box(tuple(offsets), tuple(sizes))
        entry.spans.append((box, ArchiveSpan(*span)))
    return entry
