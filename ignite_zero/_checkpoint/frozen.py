"""``trainable_only``: which weights a checkpoint leaves out, and the digests by which a load knows them again.

A digest is the CRC-32 of a tensor's bytes in memory order. Each rank computes the part of it that its own shard
contributes, so nothing is gathered and the result does not depend on the number of ranks.
"""

import functools
import itertools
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


class PartialDigest(NamedTuple):
    """What one rank contributes to a tensor's digest.

    Attributes:
        span: the elements that the rank holds, or ``None`` for a tensor that each rank has whole.
    """

    dtype: str
    shape: tuple[int, ...]
    span: tuple[int, int] | None
    crc: int


PartialDigests = dict[str, list[PartialDigest]]  # for each key of a state dict, those of its tensors


def in_parts(state: StateDict) -> StateDict:
    """Return the state with a key for each tensor inside a quantised weight, as a sharded model's state has."""
    flat: dict[str, Any] = {}
    for key, value in state.items():
        parts = stored.parts_of(value) if isinstance(value, Tensor) else {}
        if parts:
            flat |= {f"{key}.{name}": part for name, part in parts.items()}
        else:
            flat[key] = value
    return flat


def frozen_keys(module: nn.Module, state: StateDict) -> list[str]:
    """Return the keys of frozen parameters, and those that a quantised one adds, such as ``weight.absmax``."""
    frozen = {name for name, weight in module.named_parameters(remove_duplicate=False) if not weight.requires_grad}

    def is_frozen(key: str) -> bool:
        return key in frozen or ("." in key and is_frozen(key.rpartition(".")[0]))

    return [key for key in state if is_frozen(key)]


class Base:
    """A module's frozen weights as they were at one moment. One that changes later has to be saved after all."""

    def __init__(self, module: nn.Module, state: StateDict) -> None:
        state = in_parts(state)
        self._first_digests = {key: _partial_digests(state[key]) for key in frozen_keys(module, state)}
        self._not_frozen = state.keys() - self._first_digests.keys()

    def unchanged(self, module: nn.Module, state: StateDict) -> PartialDigests:
        """Return this rank's digests of the weights that were frozen then and are now, with the same values."""
        state = in_parts(state)
        unchanged = {}
        for key in frozen_keys(module, state):
            if key in self._not_frozen:
                continue
            digests = _partial_digests(state[key])
            first_digests = self._first_digests.get(key, [])
            if not any(_is_edited(now, before) for now, before in zip(digests, first_digests)):
                unchanged[key] = digests
        return unchanged


def _is_edited(now: PartialDigest, before: PartialDigest) -> bool:
    """Return whether the values have changed. Digests from before a cast or before sharding cannot tell."""
    is_comparable = (now.dtype, now.shape, now.span) == (before.dtype, before.shape, before.span)
    return is_comparable and now.crc != before.crc


def _partial_digests(value: object, saved: list[Digest] | None = None) -> list[PartialDigest]:
    """Return a digest for each tensor in ``value``. Floats count as rounded to the dtypes in ``saved``, if given."""
    tensors = [leaf for _, leaf in leaves(value) if isinstance(leaf, LocalShard | Tensor)]
    if not saved or len(saved) != len(tensors):
        return [_partial_digest(tensor, tensor.dtype) for tensor in tensors]
    digests = []
    for tensor, (dtype_name, _, _) in zip(tensors, saved):
        dtype = getattr(torch, dtype_name, None)
        if not (isinstance(dtype, torch.dtype) and dtype.is_floating_point and tensor.dtype.is_floating_point):
            dtype = tensor.dtype
        digests.append(_partial_digest(tensor, dtype))
    return digests


def _partial_digest(tensor: LocalShard | Tensor, dtype: torch.dtype) -> PartialDigest:
    if isinstance(tensor, LocalShard):
        span = (tensor.start, tensor.stop)
        numel_after = math.prod(tensor.shape) - tensor.stop
        values = tensor.read() if tensor.start < tensor.stop else torch.empty(0)
    else:
        span = None
        numel_after = 0
        dense = torch.empty(0) if tensor.is_meta else tensor.detach().to_dense()
        values = dense.permute(memory_order(dense.shape, dense.stride()))
    values = values.to("cpu", dtype).contiguous()
    crc = shifted(zlib.crc32(bytes_of(values)), numel_after * dtype.itemsize)
    return PartialDigest(str(dtype).removeprefix("torch."), tuple(tensor.shape), span, crc)


def alike_everywhere(everyone: list[PartialDigests], rank: int) -> Digests:
    """Return the digests of the keys that all ranks have, except those of unsharded tensors that differ by rank."""
    versions = _versions(everyone)
    digests = _combine(everyone, rank)
    return {key: digest for key, digest in digests.items() if all(version[key] == digest for version in versions)}


def differing(state: StateDict, saved: Mapping[str, list[Digest]], group: RankGroup | None, label: str) -> list[str]:
    """Return the keys whose weights are not those that were saved, on any rank. All ranks of ``group`` call this."""

    def own_digests() -> PartialDigests:
        return {key: _partial_digests(state[key], digests) for key, digests in saved.items() if key in state}

    everyone = group.run_local(label, own_digests) if group else [own_digests()]
    versions = _versions(everyone)
    return [key for key in versions[0] if any(version[key] != saved[key] for version in versions)]


def _combine(everyone: list[PartialDigests], rank: int) -> Digests:
    """Return the digests of the keys that all ranks have. Tensors that are not sharded are those of ``rank``."""

    def digest_of(by_rank: tuple[PartialDigest, ...]) -> Digest:
        own = by_rank[rank]
        crc = own.crc
        if own.span is not None:
            crc = functools.reduce(operator.xor, (partial.crc for partial in by_rank))
        return own.dtype, own.shape, crc

    digests = {}
    for key in everyone[rank]:
        if all(key in rank_digests for rank_digests in everyone):
            by_tensor = zip(*(rank_digests[key] for rank_digests in everyone))
            digests[key] = [digest_of(by_rank) for by_rank in by_tensor]
    return digests


def _versions(everyone: list[PartialDigests]) -> list[Digests]:
    """Return the digests once for each set of ranks that agree on the tensors that are not sharded."""
    rank_by_version = {}
    for rank, rank_digests in enumerate(everyone):
        partials = itertools.chain.from_iterable(rank_digests.values())
        unsharded = tuple(partial for partial in partials if partial.span is None)
        rank_by_version[unsharded] = rank
    return [_combine(everyone, rank) for rank in rank_by_version.values()]
