"""Writing a sharded checkpoint in the format of ``torch.distributed.checkpoint``.

torch's own writer holds all of a rank's tensors until its file is closed, and agrees on the result in a collective.
Here a rank holds one shard at a time, and then writes a *receipt*: a list of what is in its file. Whoever finds all the
receipts can finish the checkpoint, so a thread can do that without communicating.
"""

import io
import json
import math
import zlib
from collections.abc import Hashable, Iterator, Mapping
from typing import Any, TypeGuard

import torch
from torch import Tensor

from ignite_zero._checkpoint.formats import boxes, manifest, metadata, parts
from ignite_zero._checkpoint.formats.archive import bytes_of
from ignite_zero._checkpoint.formats.common import FIRST_VERSION, KEY, MANIFEST, METADATA, STRUCTURE, split_extras
from ignite_zero._checkpoint.formats.folder import own_file
from ignite_zero._checkpoint.formats.metadata import Entry, Span
from ignite_zero._sharding.lazy import LocalShard, shards_in
from ignite_zero._storage.base import Draft
from ignite_zero._tree import Keys, StateDict, dotted, leaves, rebuild

# A plain tensor up to this size is also kept in the structure, which saves opening an archive for each step count.
SMALL = 64
# By dotted name, the keys and the value: a ``LocalShard``, or the bytes of any other value.
_Items = dict[str, tuple[Keys, LocalShard | bytes]]


def _items(state: StateDict, is_saving_rank: bool) -> _Items:
    """What this rank writes: its shards, and on the saving rank everything that is not sharded."""
    items: _Items = {}
    tied: dict[Hashable, LocalShard] = {}
    for keys, value in _flatten(state):
        name = dotted(keys)
        if name in items:
            raise ValueError(f"Two values of the checkpoint would both be stored as {name!r}. Rename one of them.")
        if isinstance(value, LocalShard):
            items[name] = keys, value
        elif is_saving_rank:
            items[name] = keys, tied.setdefault(identity(value), _whole(value)) if is_dense(value) else _dumps(value)
    return items


def _structure(state: StateDict, items: _Items) -> StateDict:
    """The nested state with ``None`` for each shard and each large tensor that is an item of its own."""

    def kept(keys: Keys, leaf: object) -> object:
        _, item = items.get(dotted(keys), (keys, None))
        if isinstance(item, LocalShard) and (item is leaf or math.prod(item.shape) > SMALL):
            return None
        return leaf.detach().clone() if isinstance(leaf, Tensor) else leaf

    return rebuild(state, kept)


def _flatten(value: Any, keys: Keys = ()) -> Iterator[tuple[Keys, Any]]:
    """Split nested state into items as torch does, so that its loader asks for the same names."""
    if isinstance(value, Mapping):
        for key, item in value.items():
            yield from _flatten(item, (*keys, str(key)))
    elif _splits(value):
        for index, item in enumerate(value):
            yield from _flatten(item, (*keys, index))
    else:
        yield keys, value


def _splits(value: object) -> bool:
    if isinstance(value, list) and any(isinstance(item, Mapping | Tensor) or _splits(item) for item in value):
        return True
    return isinstance(value, list | tuple) and bool(shards_in(value))


def is_dense(value: Any) -> TypeGuard[Tensor]:
    plain = type(value) in (Tensor, torch.nn.Parameter)
    return plain and value.layout == torch.strided and not (value.is_quantized or value.is_nested or value.is_meta)


def identity(tensor: Tensor) -> Hashable:
    """A key that tied tensors share."""
    return tensor.device, tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype


def _whole(tensor: Tensor) -> LocalShard:
    def read() -> Tensor:
        return tensor.detach().cpu().resolve_conj().resolve_neg().reshape(-1)

    return LocalShard(tensor.shape, tensor.dtype, tuple(range(tensor.dim())), 0, tensor.numel(), read)


def _dumps(value: Any) -> bytes:
    buffer = io.BytesIO()
    torch.save(value, buffer)
    return buffer.getvalue()


def stored_bytes(checkpoint: StateDict) -> int:
    """About the size of all ranks' files together."""
    tensors = [leaf for _, leaf in leaves(checkpoint) if isinstance(leaf, LocalShard) or is_dense(leaf)]
    return sum(math.prod(tensor.shape) * tensor.dtype.itemsize for tensor in tensors)


def write(checkpoint: StateDict, draft: Draft, rank: int, is_saving_rank: bool, part_size: int | None) -> None:
    """Write and flush one rank's files, then its receipt. ``part_size`` bounds an object on a store."""
    state, extras = split_extras(checkpoint, "The checkpoint")
    items = _items(state, is_saving_rank)
    records = {}
    written: dict[int, list[tuple[boxes.Box | None, Span]]] = {}
    with parts.writing(draft.folder, rank, part_size) as files:
        for key, (keys, value) in items.items():
            if id(value) not in written:  # Tied tensors are stored once, under all of their names.
                written[id(value)] = list(_write_value(files, value, part_size))
            kind = (None, ()) if isinstance(value, bytes) else (str(value.dtype).removeprefix("torch."), value.shape)
            records[key] = (keys, *kind, written[id(value)])
    facts = files.facts
    if (own := extras.get("own", {}).get(rank)) is not None:
        facts[own_file(rank)] = _write_file(draft, own_file(rank), bytes(bytes_of(own)))
    if is_saving_rank:
        common = {key: value for key, value in extras.items() if key != "own"}
        structure = {"state": _structure(state, items), KEY: common or {"version": FIRST_VERSION}}
        facts[STRUCTURE] = _write_file(draft, STRUCTURE, _dumps(structure))
    draft.hand_in(rank, json.dumps({"files": facts, "records": records}).encode())


def _write_value(
    files: parts.Parts, value: LocalShard | bytes, part_size: int | None
) -> Iterator[tuple[boxes.Box | None, Span]]:
    if isinstance(value, bytes):
        name, file = files.with_room(len(value))
        yield None, Span(name, file.tell(), file.write(value))
        return
    for box, values in boxes.cut(value, part_size):
        name, file = files.with_room(values.nbytes)
        start = file.tell()
        torch.save(values, file)  # type: ignore[arg-type]
        yield box, Span(name, start, file.tell() - start)


def _write_file(draft: Draft, name: str, content: bytes) -> dict[str, int]:
    draft.write(name, content)
    return {"bytes": len(content), "crc32": zlib.crc32(content)}


def finish(draft: Draft, size: int) -> bool:
    """Turn the receipts of ``size`` ranks into ``.metadata`` and the manifest, and commit. False if it is too early."""
    receipts = draft.collect(size)
    if receipts is None:
        return False
    entries: dict[str, Entry] = {}
    facts: manifest.Facts = {}
    for receipt in map(json.loads, receipts):
        facts |= receipt["files"]
        for name, (keys, dtype, shape, spans) in receipt["records"].items():
            entry = entries.setdefault(name, Entry(tuple(keys), dtype and getattr(torch, dtype), tuple(shape), []))
            entry.spans.extend((box and boxes.Box(*map(tuple, box)), Span(*span)) for box, span in spans)
    for name, entry in entries.items():
        if not entry.complete:
            raise RuntimeError(
                f"The ranks' parts of {name!r} do not add up to its {math.prod(entry.shape):,} elements. "
                "Save the same objects, under the same keys, on every rank."
            )
    facts[METADATA] = _write_file(draft, METADATA, metadata.dumps(entries))
    draft.write(MANIFEST, manifest.dumps(facts))
    draft.commit({name: found["bytes"] for name, found in facts.items()})
    return True
