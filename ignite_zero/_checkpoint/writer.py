"""Writing a sharded checkpoint in the format of ``torch.distributed.checkpoint``.

torch's own writer holds all of a rank's tensors until its file is closed, and agrees on the result in a collective.
Here a rank holds one part at a time, and leaves a receipt beside its file. Whoever finds all the receipts can finish
the checkpoint, so a thread can do that without communicating.
"""

from __future__ import annotations

import dataclasses
import io
import json
import math
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ignite_zero import _tree
from ignite_zero._checkpoint import boxes, files, manifest, metadata
from ignite_zero._checkpoint.boxes import Box
from ignite_zero._checkpoint.format import KEY, MANIFEST, METADATA, STRUCTURE, VERSION, split_extras
from ignite_zero._checkpoint.metadata import Entry, Span
from ignite_zero._sharding.shards import LocalShard

_RECEIPT = ".receipt"
_CLAIM = "finishing"
# A plain tensor up to this size is also kept in the structure, which saves opening an archive for each step count.
SMALL = 64


@dataclasses.dataclass
class _Share:
    """What one rank writes. The leading rank also writes everything that is not sharded.

    Args:
        items: by dotted name, the keys and the value: a ``LocalShard``, or the bytes of any other value.
        structure: the nested state without its tensors, serialized; empty except on the leading rank.
    """

    items: dict[str, tuple[_tree.Keys, LocalShard | bytes]]
    structure: bytes


def _share_of(checkpoint: Mapping[str, Any], leading: bool) -> _Share:
    state, extras = split_extras(checkpoint, "The checkpoint")
    items: dict[str, tuple[_tree.Keys, LocalShard | bytes]] = {}
    parts: dict[Any, LocalShard] = {}
    outside = set()
    for keys, value in _flatten(state):
        name = _tree.dotted(keys)
        if name in items:
            raise ValueError(f"Two values of the checkpoint would both be stored as {name!r}. Rename one of them.")
        if isinstance(value, LocalShard):
            outside.add(name)
            items[name] = keys, value
        elif leading and is_dense(value):
            outside.update([name] if value.numel() > SMALL else [])
            items[name] = keys, parts.setdefault(identity(value), _whole(value))
        elif leading:
            items[name] = keys, _dumps(value)
    if not leading:
        return _Share(items, b"")

    def hollow(keys: _tree.Keys, leaf: Any) -> Any:
        if isinstance(leaf, LocalShard | Tensor) and _tree.dotted(keys) in outside:
            return None
        return leaf.detach().clone() if isinstance(leaf, Tensor) else leaf

    return _Share(items, _dumps({"state": _tree.rebuild(state, hollow), KEY: extras or {"version": VERSION}}))


def _flatten(value: Any, keys: _tree.Keys = ()) -> Iterator[tuple[_tree.Keys, Any]]:
    """Split as torch does, so that its loader asks for the same names."""
    if isinstance(value, Mapping):
        for key, item in value.items():
            yield from _flatten(item, (*keys, str(key)))
    elif _splits(value):
        for index, item in enumerate(value):
            yield from _flatten(item, (*keys, index))
    else:
        yield keys, value


def _splits(value: Any) -> bool:
    if isinstance(value, list) and any(isinstance(item, Mapping | Tensor) or _splits(item) for item in value):
        return True
    return isinstance(value, list | tuple) and any(isinstance(leaf, LocalShard) for _, leaf in _tree.leaves(value))


def is_dense(value: Any) -> bool:
    plain = type(value) in (Tensor, torch.nn.Parameter)
    return plain and value.layout == torch.strided and not (value.is_quantized or value.is_nested or value.is_meta)


def identity(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.device, tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype


def _whole(tensor: Tensor) -> LocalShard:
    def read() -> Tensor:
        return tensor.detach().cpu().resolve_conj().resolve_neg().reshape(-1)

    return LocalShard(tensor.shape, tensor.dtype, tuple(range(tensor.dim())), 0, tensor.numel(), read)


def _dumps(value: Any) -> bytes:
    buffer = io.BytesIO()
    torch.save(value, buffer)
    return buffer.getvalue()


def write(checkpoint: Mapping[str, Any], folder: Path, rank: int, leading: bool) -> None:
    """Write and flush one rank's files, then its receipt."""
    share, name, records = _share_of(checkpoint, leading), f"__{rank}_0.distcp", {}
    written: dict[int, list[Any]] = {}
    with files.Sink(folder / name, checksum=True) as sink:
        for dotted, (keys, value) in share.items.items():
            if id(value) not in written:  # Tied tensors are stored once, under all of their names.
                written[id(value)] = [(box, (name, *span)) for box, span in _write_value(sink, value)]
            kind = (
                (str(value.dtype).removeprefix("torch."), value.shape) if isinstance(value, LocalShard) else (None, ())
            )
            records[dotted] = (keys, *kind, written[id(value)])
    facts = {name: {"bytes": sink.size, "crc32": sink.crc}}
    if share.structure:
        facts[STRUCTURE] = _write_file(folder / STRUCTURE, share.structure)
    unfinished = folder / f"{rank}.unfinished"
    unfinished.write_text(json.dumps({"files": facts, "records": records}))
    os.replace(unfinished, folder / f"{rank}{_RECEIPT}")


def _write_value(sink: files.Sink, value: LocalShard | bytes) -> Iterator[tuple[Box | None, tuple[int, int]]]:
    if isinstance(value, bytes):
        yield None, (sink.size, sink.write(value))
        return
    for box, values in boxes.cut(value):
        start = sink.size
        torch.save(values, sink)  # type: ignore[arg-type]
        yield box, (start, sink.size - start)


def _write_file(path: Path, content: bytes) -> dict[str, int]:
    with files.Sink(path, checksum=True) as sink:
        sink.write(content)
    return {"bytes": sink.size, "crc32": sink.crc}


def claim(folder: Path, size: int) -> bool:
    """True for exactly one caller, once the receipts of all ``size`` ranks are there."""
    try:
        if sum(name.endswith(_RECEIPT) for name in os.listdir(folder)) < size:
            return False
        # Moving a receipt succeeds only once, and stays impossible after the folder has been committed.
        os.replace(folder / f"0{_RECEIPT}", folder / _CLAIM)
    except FileNotFoundError:
        return False
    return True


def finish(folder: Path, size: int) -> None:
    """Turn the receipts into ``.metadata`` and the manifest. The caller has the claim."""
    entries: dict[str, Entry] = {}
    facts: dict[str, dict[str, int]] = {}
    for path in [folder / _CLAIM, *(folder / f"{rank}{_RECEIPT}" for rank in range(1, size))]:
        receipt = json.loads(path.read_text())
        facts |= receipt["files"]
        for name, (keys, dtype, shape, spans) in receipt["records"].items():
            entry = entries.setdefault(name, Entry(tuple(keys), dtype and getattr(torch, dtype), tuple(shape), []))
            entry.spans += [(box and Box(*map(tuple, box)), Span(*span)) for box, span in spans]
        path.unlink()
    for name, entry in entries.items():
        if not entry.complete:
            raise RuntimeError(
                f"The ranks' parts of {name!r} do not add up to its {math.prod(entry.shape):,} elements. "
                "Save the same objects, under the same keys, on every rank."
            )
    facts[METADATA] = _write_file(folder / METADATA, metadata.dumps(entries))
    _write_file(folder / MANIFEST, manifest.dumps(facts))
