"""``trainable_only``: which weights a checkpoint leaves out, and the digests by which a load knows them again.

A digest is the CRC-32 of a tensor's bytes in memory order. Each rank computes the part of it that its own shard
contributes, so nothing is gathered and the result does not depend on the number of ranks.
"""

import functools
import math
import operator
import zlib
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ignite_zero._checkpoint.formats.archive import bytes_of
from ignite_zero._comm.group import RankGroup
from ignite_zero._sharding import stored
from ignite_zero._sharding.lazy import LocalShard
from ignite_zero._sharding.member import memory_order
from ignite_zero._storage.crc import shifted
from ignite_zero._tree import StateDict, leaves

Digest = tuple[str, tuple[int, ...], int]  # the dtype, the shape and the CRC-32
Digests = dict[str, list[Digest]]  # for each key of a state dict, those of its tensors


class Part(NamedTuple):
    """One rank's part of a digest. ``span`` is ``None`` for a tensor that each rank has whole."""

    dtype: str
    shape: tuple[int, ...]
    span: tuple[int, int] | None
    crc: int


Parts = dict[str, list[Part]]


def in_parts(state: StateDict) -> StateDict:
    """The state with a key for each tensor inside a quantised weight, as a sharded model's state has."""
    found: dict[str, Any] = {}
    for key, value in state.items():
        inside = stored.parts_of(value) if isinstance(value, Tensor) else {}
        found |= {f"{key}.{name}": part for name, part in inside.items()} or {key: value}
    return found


def frozen_keys(module: nn.Module, state: StateDict) -> list[str]:
    """The keys of frozen parameters, and those that a quantised one adds below its own."""
    frozen = {name for name, weight in module.named_parameters(remove_duplicate=False) if not weight.requires_grad}

    def is_frozen(key: str) -> bool:
        return key in frozen or ("." in key and is_frozen(key.rpartition(".")[0]))

    return [key for key in state if is_frozen(key)]


class Base:
    """A module's frozen weights as they were at one moment. One that changes later has to be saved after all."""

    def __init__(self, module: nn.Module, state: StateDict) -> None:
        state = in_parts(state)
        self._parts = {key: parts_of(state[key]) for key in frozen_keys(module, state)}
        self._others = state.keys() - self._parts.keys()

    def unchanged(self, module: nn.Module, state: StateDict) -> Parts:
        """This rank's parts of the weights that are frozen, have not been trained, and have their first values."""
        state = in_parts(state)
        now = {key: parts_of(state[key]) for key in frozen_keys(module, state) if key not in self._others}
        return {key: parts for key, parts in now.items() if not any(map(_is_edited, parts, self._parts.get(key, ())))}


def _is_edited(now: Part, before: Part) -> bool:
    return now.crc != before.crc and now._replace(crc=before.crc) == before


def parts_of(value: object, saved: list[Digest] | None = None) -> list[Part]:
    """With ``saved``, floating-point values count as rounded to the dtypes that they were saved in."""
    tensors = [leaf for _, leaf in leaves(value) if isinstance(leaf, LocalShard | Tensor)]
    dtypes = [getattr(torch, digest[0], None) for digest in saved] if saved and len(saved) == len(tensors) else []
    return [_part(tensor, dtypes[index] if dtypes else None) for index, tensor in enumerate(tensors)]


def _part(tensor: LocalShard | Tensor, like: object) -> Part:
    dtype = tensor.dtype
    if isinstance(like, torch.dtype) and like.is_floating_point and dtype.is_floating_point:
        dtype = like
    if isinstance(tensor, LocalShard):
        span = (tensor.start, tensor.stop)
        after = math.prod(tensor.shape) - tensor.stop
        values = tensor.read() if tensor.start < tensor.stop else torch.empty(0)
    else:
        span = None
        after = 0
        dense = torch.empty(0) if tensor.is_meta else tensor.detach().to_dense()
        values = dense.permute(memory_order(dense.shape, dense.stride()))
    values = values.to("cpu", dtype).contiguous()
    crc = shifted(zlib.crc32(bytes_of(values)), after * dtype.itemsize)
    return Part(str(dtype).removeprefix("torch."), tuple(tensor.shape), span, crc)


def combine(everyone: list[Parts], rank: int) -> Digests:
    """The digests of the keys that all ranks have parts of. Tensors that are not sharded are those of ``rank``."""

    def digest(parts: tuple[Part, ...]) -> Digest:
        own = parts[rank]
        crc = functools.reduce(operator.xor, (part.crc for part in parts)) if own.span else own.crc
        return own.dtype, own.shape, crc

    digests = {}
    for key in everyone[rank]:
        if all(key in held for held in everyone):
            by_tensor = zip(*(held[key] for held in everyone))
            digests[key] = [digest(parts) for parts in by_tensor]
    return digests


def alike_everywhere(everyone: list[Parts], rank: int) -> Digests:
    """Return the digests of the keys that all ranks have parts of, except unsharded tensors that differ by rank."""
    versions = [combine(everyone, other) for other in _distinct(everyone)]
    digests = combine(everyone, rank)
    return {key: digest for key, digest in digests.items() if all(version[key] == digest for version in versions)}


def differing(state: StateDict, saved: Mapping[str, list[Digest]], group: RankGroup | None, label: str) -> list[str]:
    """The keys whose weights are not those that were saved, on any rank. Called on all ranks of ``group``."""

    def mine() -> Parts:
        return {key: parts_of(state[key], digests) for key, digests in saved.items() if key in state}

    everyone = group.run_local(label, mine) if group else [mine()]
    found = [combine(everyone, rank) for rank in _distinct(everyone)]
    return [key for key in found[0] if any(version[key] != saved[key] for version in found)]


def _distinct(everyone: list[Parts]) -> list[int]:
    """One rank for each version of the tensors that are not sharded."""
    wholes = (tuple(part for parts in held.values() for part in parts if not part.span) for held in everyone)
    return list({version: rank for rank, version in enumerate(wholes)}.values())
