"""Taking the state out of live objects."""

from __future__ import annotations

import contextlib
import inspect
import io
import math
import pickle
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from typing import Any

import numpy
import torch
from torch import Tensor, nn
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.utils.data import DataLoader

from ignite_zero import _tree
from ignite_zero._checkpoint import archive, buffers, fsdp, unpickling
from ignite_zero._checkpoint.ranks import Ranks, unwrapped
from ignite_zero._memory.tiers import HOST
from ignite_zero._model.handles import sharded_models_of
from ignite_zero._model.state import assemble, check_equal, local_state_dict
from ignite_zero._optim.optimizer import ZeroOptimizer, pack_state
from ignite_zero._sharding.shards import LocalShard

# Buffers, and the state of an object such as a sampler, may differ by rank. Each
# is kept for each rank up to this many bytes.
_OWN_STATE_LIMIT = 1 << 20


class Collection:
    """The state of some objects, from which a checkpoint of either format is made. All methods are collective."""

    def __init__(self, objects: Mapping[str, Any], ranks: Ranks) -> None:
        self._objects = _tree.rebuild(dict(objects), lambda _, obj: unwrapped(obj))
        self._flat = dict(_tree.leaves(self._objects))
        check_equal(ranks.sharded_models, "the saving of a checkpoint")
        self._states = {keys: _local_state(obj) for keys, obj in self._flat.items() if not _consolidates(obj)}

    def unsound_weight(self) -> str | None:
        """The name of a trainable weight of which this rank holds a NaN or an infinity."""
        for keys, module in self._flat.items():
            if isinstance(module, nn.Module) and keys in self._states:
                trains = {name: each.requires_grad for name, each in module.named_parameters(remove_duplicate=False)}
                for name, value in self._states[keys].items():
                    if trains.get(name, isinstance(value, LocalShard)) and not _is_finite(value):
                        return _tree.dotted((*keys, name))
        return None

    def own_states(self) -> dict[str, Any]:
        """The small states that may differ by rank."""
        found = {}
        for keys, state in self._states.items():
            obj, leaves = self._flat[keys], [leaf for _, leaf in _tree.leaves(state)]
            if isinstance(obj, nn.Module | torch.optim.Optimizer) or any(
                isinstance(each, LocalShard) for each in leaves
            ):
                continue
            size = sum(each.numel() * each.itemsize for each in leaves if isinstance(each, Tensor))
            if isinstance(obj, DataLoader) or size <= _OWN_STATE_LIMIT:
                found[_tree.dotted(keys)] = portable(state)
        return found

    def own_buffers(self) -> dict[str, Any]:
        modules = {keys: obj for keys, obj in self._flat.items() if isinstance(obj, nn.Module) and keys in self._states}
        packed = {keys: buffers.pack(obj, self._states[keys], _OWN_STATE_LIMIT) for keys, obj in modules.items()}
        return {_tree.dotted(keys): each for keys, each in packed.items() if each}

    def extras(self) -> dict[str, Any]:
        """What the objects' own formats have no place for: loss scalers, and a model's configuration for export."""
        named = {_tree.dotted(keys): obj for keys, obj in self._flat.items()}
        scalers = {name: _scaler_state(obj) for name, obj in named.items() if isinstance(obj, ZeroOptimizer)}
        configs = {name: _configuration(obj) for name, obj in named.items() if isinstance(obj, nn.Module)}
        return {"scalers": scalers, "configs": {name: text for name, text in configs.items() if text}}

    def in_parts(self, ranks: Ranks, saving: int) -> dict[str, Any]:
        """The state with this rank's ``LocalShard`` of each sharded tensor."""
        states = dict(self._states)
        for keys, obj in self._flat.items():
            if isinstance(obj, ZeroOptimizer):
                ranks.group.vote("saving the optimizer")
                states[keys] = _plain(pack_state(obj, obj._core.state.local_shards))
            elif keys not in states:
                states[keys] = _consolidated(obj, ranks, saving)
        return _tree.rebuild(self._objects, lambda keys, _: states[keys])

    @contextlib.contextmanager
    def whole(self, ranks: Ranks, saving: int) -> Iterator[dict[str, Any]]:
        """The whole state on the rank ``saving``. What the others get is of no use."""
        states = dict(self._states)
        optimizers = [obj for obj in self._flat.values() if isinstance(obj, ZeroOptimizer)]
        try:
            for keys, obj in self._flat.items():
                if keys not in states:
                    states[keys] = _consolidated(obj, ranks, saving)
            for keys, obj in self._flat.items():
                if any(
                    obj is unwrapped(optimizer._core.model) for optimizer in optimizers
                ):  # It was consolidated with them.
                    states[keys] = obj.state_dict() if ranks.group.rank == saving else {}
            yield _assembled(_tree.rebuild(self._objects, lambda keys, _: states[keys]), ranks, saving)
        finally:
            for optimizer in optimizers:
                optimizer._core.forget_consolidated()


def _scaler_state(optimizer: ZeroOptimizer) -> dict[str, dict[str, float]]:
    scaler = optimizer._core.scaler
    return {"loss_scaler": scaler.state_dict()} if scaler else {}


def _consolidates(obj: Any) -> bool:
    return hasattr(type(obj), "consolidate_state_dict")  # an Ignite metric claims to have every attribute


def _local_state(obj: Any) -> Any:
    if isinstance(obj, nn.Module) and sharded_models_of(obj):
        return local_state_dict(obj)
    if isinstance(obj, nn.Module) and fsdp.manages(obj):
        return fsdp.as_parts(fsdp.model_state(obj))
    # An FSDP2 optimizer gives its own state too. torch's get_state_dict would take a step with one that has none yet,
    # and would key it in a way that no plain optimizer loads.
    return fsdp.as_parts(_plain(_without_methods(obj.state_dict())))


def _without_methods(state: Any) -> Any:
    """Ignite's ``ReduceLROnPlateauScheduler`` lists a method of its own as state, and with it the whole optimizer."""
    if type(state) not in (dict, OrderedDict) or not any(inspect.ismethod(leaf) for _, leaf in _tree.leaves(state)):
        return state
    return type(state)((key, _without_methods(value)) for key, value in state.items() if not inspect.ismethod(value))


def _consolidated(obj: Any, ranks: Ranks, saving: int) -> Any:
    to = ranks.group.ranks[saving]
    if isinstance(obj, ZeroRedundancyOptimizer):  # It counts ranks within its own group.
        to = torch.distributed.get_group_rank(obj.process_group, to)
    obj.consolidate_state_dict(to=to)
    return _plain(obj.state_dict()) if ranks.group.rank == saving else {}


def _assembled(state: dict[str, Any], ranks: Ranks, saving: int) -> dict[str, Any]:
    if not any(isinstance(leaf, LocalShard) for _, leaf in _tree.leaves(state)):
        return state
    limit = min((pool.given[HOST] for pool in ranks.pools if pool.given[HOST]), default=None)
    return assemble(ranks.group, state, saving, limit=limit) or {}


def _plain(state: Any) -> Any:
    """Numpy's scalars creep into learning rates and scores, and ``weights_only=True`` refuses them."""
    return _tree.rebuild(state, lambda _, leaf: leaf.item() if isinstance(leaf, numpy.generic) else leaf)


def portable(state: Any) -> Any:
    """A copy that can be sent to another rank."""
    return _tree.rebuild(_plain(state), lambda _, leaf: leaf.detach().cpu().clone() if torch.is_tensor(leaf) else leaf)


def without_repeats(everyone: list[dict[str, Any]], saving: int) -> list[dict[str, Any]]:
    """Each rank's own state, less what is the same as on the saving rank."""

    def differing(own: dict[str, Any], kind: str) -> dict[str, Any]:
        common = everyone[saving][kind]
        return {name: state for name, state in own[kind].items() if not _same(state, common.get(name))}

    return [own | {kind: differing(own, kind) for kind in ("objects", "buffers")} for own in everyone]


def _same(first: Any, second: Any) -> bool:
    def comparable(leaf: Any) -> Any:
        if not (isinstance(leaf, Tensor) and leaf.layout == torch.strided):
            return pickle.dumps(leaf)
        dense = leaf.contiguous()
        return leaf.dtype, leaf.shape, bytes(archive.bytes_of(dense))

    def content(state: Any) -> list[Any]:
        return [(keys, comparable(leaf)) for keys, leaf in _tree.leaves(state)]

    return first is second or content(first) == content(second)


def _is_finite(value: Any) -> bool:
    if isinstance(value, LocalShard):
        value = value.read() if value.start < value.stop else None
    if type(value) not in (Tensor, nn.Parameter) or value.is_meta or value.layout != torch.strided:
        return True
    if not value.is_floating_point() or value.itemsize == 1 or not value.numel():
        return True
    # A sum is the quickest pass, but it can also overflow.
    return math.isfinite(value.detach().sum()) or all(map(math.isfinite, torch.aminmax(value.detach())))


def _configuration(module: nn.Module) -> str | None:
    """Models that load with ``from_pretrained`` describe themselves in JSON. A wrapper's keys would not fit that of
    the model inside it."""
    try:
        return str(vars(module)["config"].to_json_string())
    except Exception:  # A checkpoint must not fail for the sake of a convenience.
        return None


def _is_surely_plain(value: Any) -> bool:
    if type(value) in (dict, OrderedDict):
        return all(map(_is_surely_plain, (*value, *value.values(), *getattr(value, "__dict__", {}).values())))
    if type(value) in (list, tuple):
        return all(map(_is_surely_plain, value))
    return type(value) in (type(None), bool, int, float, str, Tensor, LocalShard)


def why_not_loadable(checkpoint: Mapping[str, Any]) -> str | None:
    """What ``weights_only=True`` will object to, found now instead of on the day when the checkpoint is needed."""
    if _is_surely_plain(checkpoint):
        return None
    buffer = io.BytesIO()
    torch.save(
        _tree.rebuild(checkpoint, lambda _, leaf: None if isinstance(leaf, Tensor | LocalShard) else leaf), buffer
    )
    buffer.seek(0)
    try:
        unpickling.load(buffer, "cpu")
    except pickle.UnpicklingError as error:
        return unpickling.why_unsafe(error)
    return None
