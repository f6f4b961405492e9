"""State that differs by rank, such as a queue of features, a sampler or a head that each rank trains for itself.

A checkpoint's ordinary state is the saving rank's. The ranks compare digests of all that is not sharded. Each rank then
packs the *items* in which it differs into an archive of its own, which only that rank reads back. An item is one entry
of a module's state, or the whole state of any other object.
"""

import io
import pickle
import warnings
import zlib
from collections.abc import Iterable, Mapping
from typing import Any, TypedDict

import torch
from ignite.engine import Engine
from torch import Tensor, nn
from torch.utils.data import DataLoader, Sampler

from ignite_zero._checkpoint.formats import unpickling
from ignite_zero._checkpoint.formats.archive import bytes_of
from ignite_zero._checkpoint.formats.common import Extras
from ignite_zero._libraries import torchdata
from ignite_zero._sharding.lazy import read_whole, shards_in
from ignite_zero._sharding.stored import parts_of
from ignite_zero._tree import StateDict, copy_containers, leaves

ItemKey = tuple[str, str | None]  # an object's name, and for a module the key of one entry
Digests = dict[ItemKey, int]
Match = tuple[str, Any, Any]  # the saved name, the live object, and its saved state
_COPIED_NUMEL = 1 << 22  # elements that are copied from a device at a time


class OwnState(TypedDict):
    """The items in which a rank differs from the saving rank, by the object's name."""

    objects: dict[str, StateDict]
    entries: dict[str, dict[str, Any]]  # of modules
    absent: dict[str, list[str]]  # the keys that only the saving rank's module has


# Saving


def unsharded_items(objects: Mapping[str, tuple[object, StateDict]]) -> dict[ItemKey, Any]:
    """Return the items that each rank holds in full. ``objects`` has each live object with its local state."""
    items: dict[ItemKey, Any] = {}
    for name, (live, state) in objects.items():
        if isinstance(live, nn.Module):
            items |= {(name, key): value for key, value in state.items() if not shards_in(value)}
        elif not shards_in(state):
            items[name, None] = state
    return items


def digest(state: object) -> int:
    """Return a checksum of a state of any size. Equal states may get different ones, and are then stored twice."""
    crc = 0
    for keys, leaf in leaves(state):
        crc = zlib.crc32(repr(keys).encode(), crc)
        if isinstance(leaf, Tensor):
            tensors = list(parts_of(leaf).values()) or [leaf]  # A quantised weight wraps several.
            for tensor in tensors:
                crc = _add_tensor(tensor, crc)
        else:
            crc = _add_pickle(leaf, crc)
    return crc


def _add_tensor(tensor: Tensor, crc: int) -> int:
    is_dense = tensor.layout == torch.strided and not (tensor.is_quantized or tensor.is_nested or tensor.is_meta)
    if not is_dense:
        return _add_pickle(tensor, crc)
    crc = zlib.crc32(repr((tensor.dtype, tensor.shape)).encode(), crc)
    flat = tensor.detach().reshape(-1)
    for start in range(0, len(flat), _COPIED_NUMEL):
        part = flat[start : start + _COPIED_NUMEL]
        values = torch.empty(len(part), dtype=part.dtype, device="cpu").copy_(part)
        crc = zlib.crc32(bytes_of(values), crc)
    return crc


def _add_pickle(value: object, crc: int) -> int:
    try:
        return zlib.crc32(pickle.dumps(value), crc)
    except Exception:  # No checkpoint can hold it, and the save will say so.
        return crc


def differing(own: Digests, saving: Digests) -> list[ItemKey]:
    """Return the items in which a rank differs from the saving rank, also those that only one of the two has."""
    return [item_key for item_key in saving | own if own.get(item_key) != saving.get(item_key)]


def select(items: Mapping[ItemKey, Any], chosen: Iterable[ItemKey]) -> OwnState:
    """Return the ``chosen`` items. Those that this rank's modules lack are recorded as absent."""
    own = OwnState(objects={}, entries={}, absent={})
    for name, key in chosen:
        if (name, key) not in items:
            if key is not None:
                own["absent"].setdefault(name, []).append(key)
        elif key is None:
            own["objects"][name] = items[name, key]
        else:
            own["entries"].setdefault(name, {})[key] = items[name, key]
    return own


def pack(own: StateDict) -> Tensor:
    """Return the bytes of a ``torch.save`` archive."""
    buffer = io.BytesIO()
    torch.save(own, buffer)
    return torch.frombuffer(buffer.getbuffer(), dtype=torch.uint8)


# Loading


def for_rank(matched: list[Match], extras: Extras, rank: int, source: str, with_buffers: bool) -> list[Match]:
    """Return ``matched`` with this rank's own state. The checkpoint must be of the present world size.

    Unless ``with_buffers``, modules keep the saving rank's buffers.
    """
    own = _unpack(extras, rank, source)
    result = []
    for name, live, saved in matched:
        if name in own["objects"]:
            saved = own["objects"][name]
        elif name in own["entries"] or name in own["absent"]:
            saved = copy_containers(saved)
            skipped = set() if with_buffers else _buffer_names(live)
            saved.update({key: value for key, value in own["entries"].get(name, {}).items() if key not in skipped})
            for key in own["absent"].get(name, ()):
                saved.pop(key, None)
        result.append((name, live, saved))
    return result


def _buffer_names(live: object) -> set[str]:
    return {name for name, _ in live.named_buffers(remove_duplicate=False)} if isinstance(live, nn.Module) else set()


def _unpack(extras: Extras, rank: int, source: str) -> OwnState:
    archive = extras.get("own", {}).get(rank)
    if archive is None:  # Format 1 has the states of small objects among the extras.
        return OwnState(objects=dict(extras["ranks"][rank]["objects"]), entries={}, absent={})
    content = read_whole(archive)
    try:
        return unpickling.load(io.BytesIO(bytes_of(content)), "cpu", source)
    except pickle.UnpicklingError as error:
        reason = unpickling.why_unsafe(error)
        raise ValueError(f"{source} cannot be loaded without running code from it. {reason}") from None


def for_another_size(matched: list[Match], extras: Extras, size: int, source: str, continues: bool) -> list[Match]:
    """Return those of ``matched`` that can be loaded at another world size.

    Args:
        continues: whether training is to go on. It cannot if the ranks had different weights.
    """
    saved_size = len(extras["ranks"])
    differing_keys = extras.get("differing", {})
    differing_names = set(differing_keys)
    for rank_state in extras["ranks"]:  # Format 1 has them here.
        differing_names.update(rank_state["objects"])
    # An engine's position leads back to the place in the data, or else the engine refuses the resume.
    has_engine = any(isinstance(live, Engine) for _, live, _ in matched)
    kept = []
    for name, live, saved in matched:
        weights = _parameter_names(live) & set(differing_keys.get(name, ()))
        if weights and continues:
            raise ValueError(
                f"{source} has another {min(weights)!r} in {name!r} for each of {saved_size} ranks, and this run has "
                f"{size}. Nothing was loaded. Resume at world size {saved_size}, or give every rank the saving rank's "
                f"weights: call load_objects with {name!r} alone."
            )
        is_data = _is_data(live, name in differing_names)
        has_place = is_data and not torchdata.is_at_end(saved)
        if has_place and not has_engine:
            raise ValueError(
                f"{source} has a place in {name!r} for each of {saved_size} ranks, and this run has {size}, so the "
                f"data would start over. Nothing was loaded. Resume at world size {saved_size}, or start the data "
                f"afresh: call load_objects without {name!r}."
            )
        only_buffers_differ = isinstance(live, nn.Module) and not weights  # The resume itself warns of buffers.
        if is_data or (name in differing_names and not only_buffers_differ):
            outcome = "it is left as it is" if is_data else "every rank gets the state of the rank that saved"
            warnings.warn(
                f"{name!r} was saved for each rank at world size {saved_size}, which cannot carry over to "
                f"world size {size}: {outcome}.",
                stacklevel=2,
            )
        if not is_data:
            kept.append((name, live, saved))
    return kept


def _parameter_names(live: object) -> set[str]:
    return {name for name, _ in live.named_parameters(remove_duplicate=False)} if isinstance(live, nn.Module) else set()


def _is_data(live: object, differed: bool) -> bool:
    """Return whether an object's state is one rank's place in the data, which another must not take for its own."""
    is_stream = differed and isinstance(live, Iterable) and not isinstance(live, Sampler | nn.Module)
    return isinstance(live, DataLoader) or is_stream
