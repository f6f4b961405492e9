"""Taking the state out of live objects."""

import contextlib
import inspect
import io
import json
import math
import pickle
from collections import OrderedDict
from collections.abc import Iterator
from typing import Any

import numpy
import torch
from torch import Tensor, nn
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.utils.data import DataLoader

from ignite_zero._checkpoint import fsdp, rank_state
from ignite_zero._checkpoint.adapters import adapters_in
from ignite_zero._checkpoint.formats import unpickling
from ignite_zero._checkpoint.formats.common import Extras, RankState
from ignite_zero._checkpoint.objects import sharded_models_in, unwrapped
from ignite_zero._comm.group import RankGroup
from ignite_zero._memory.tiers import HOST
from ignite_zero._model.handles import sharded_models_of
from ignite_zero._model.state import assemble, check_equal, local_state_dict
from ignite_zero._optim.optimizer import ZeroOptimizer, pack_state
from ignite_zero._sharding.shards import LocalShard, shards_in
from ignite_zero._tree import Keys, StateDict, dotted, find, leaves, rebuild, without

SAVING = "the saving of a checkpoint"


class Capture:
    """The state of some objects, from which a checkpoint of either format is made. Made and used on every rank.

    Args:
        saving: the saving rank's index in ``group``.
    """

    def __init__(self, objects: StateDict, group: RankGroup, saving: int) -> None:
        self.group, self.saving, self.is_saving_rank = group, saving, group.rank == saving
        models = sharded_models_in(objects)
        self.pools = list(dict.fromkeys(sharded.pool for sharded in models))
        self._objects = rebuild(dict(objects), lambda _, obj: unwrapped(obj))
        self._flat = dict(leaves(self._objects))
        check_equal(models, SAVING)
        # The class is asked, because an Ignite metric claims to have every attribute.
        local = {keys: obj for keys, obj in self._flat.items() if not hasattr(type(obj), "consolidate_state_dict")}
        self._states = {keys: _local_state(obj) for keys, obj in local.items()}
        self._modules = {keys: obj for keys, obj in local.items() if isinstance(obj, nn.Module)}

    def nonfinite_weight(self) -> str | None:
        """The name of a trainable weight of which this rank holds a NaN or an infinity."""
        for keys, module in self._modules.items():
            trains = {name: each.requires_grad for name, each in module.named_parameters(remove_duplicate=False)}
            for name, value in self._states[keys].items():
                if trains.get(name, isinstance(value, LocalShard)) and not _is_finite(value):
                    return dotted((*keys, name))
        return None

    def rank_state(self, positions: StateDict) -> RankState:
        """The small states that may differ by rank, with the engines' ``positions``."""
        objects, buffers = {}, {}
        for keys, state in self._states.items():
            obj, name = self._flat[keys], dotted(keys)
            if isinstance(obj, nn.Module) and (packed := rank_state.pack_buffers(obj, state)):
                buffers[name] = packed
            elif not (isinstance(obj, nn.Module | torch.optim.Optimizer) or shards_in(state)):
                size = sum(each.numel() * each.itemsize for each in find(state, Tensor).values())
                if isinstance(obj, DataLoader) or size <= rank_state.LIMIT:
                    objects[name] = portable(state)
        return {"objects": objects, "buffers": buffers, "places": positions, "random": rank_state.capture_random()}

    def extras(self, everyone: list[RankState]) -> Extras:
        """What the objects' own state leaves out: each rank's state, loss scalers, and configurations for export."""
        scalers = {name: each._core.scaler for name, each in find(self._objects, ZeroOptimizer).items()}
        configs = {name: it for name, each in find(self._objects, nn.Module).items() if (it := _config_of(each))}
        states = {name: {"loss_scaler": each.state_dict()} if each else {} for name, each in scalers.items()}
        ranks = rank_state.without_repeats(everyone, self.saving)
        adapters = adapters_in(self._objects)
        return Extras(saved_by=self.saving, ranks=ranks, scalers=states, configs=configs, adapters=adapters)

    def sharded(self) -> StateDict:
        """The state with this rank's ``LocalShard`` of each sharded tensor."""

        def state_of(keys: Keys, obj: object) -> StateDict:
            if isinstance(obj, ZeroOptimizer):
                self.group.vote("saving the optimizer")
                return _without_numpy(pack_state(obj, obj._core.state.local_shards))
            return self._states[keys] if keys in self._states else self._consolidated(obj)

        return rebuild(self._objects, state_of)

    @contextlib.contextmanager
    def whole(self) -> Iterator[StateDict]:
        """The whole state on the saving rank. What the others get is of no use."""
        cores = [obj._core for obj in self._flat.values() if isinstance(obj, ZeroOptimizer)]
        # An optimizer consolidates its model too, which is wasted unless that model is saved.
        trained = {id(unwrapped(core.model)) for core in cores}
        models = {keys: obj for keys, obj in self._flat.items() if id(obj) in trained}
        wanted = {sharded for model in models.values() for sharded in sharded_models_of(model)}
        try:
            for core in cores:
                core.consolidates_weights = not wanted.isdisjoint(core.sharded_models)
            states = {keys: self._consolidated(obj) for keys, obj in self._flat.items() if keys not in self._states}
            states |= {keys: model.state_dict() if self.is_saving_rank else {} for keys, model in models.items()}
            states = self._states | states
            state = rebuild(self._objects, lambda keys, _: states[keys])
            limit = min((pool.given[HOST] for pool in self.pools if pool.given[HOST]), default=None)
            yield (assemble(self.group, state, self.saving, limit) or {}) if shards_in(state) else state
        finally:
            for core in cores:
                core.consolidates_weights = True
                core.forget_consolidated()

    def _consolidated(self, obj: Any) -> StateDict:
        to = self.group.ranks[self.saving]
        if isinstance(obj, ZeroRedundancyOptimizer):  # It counts ranks within its own group.
            to = torch.distributed.get_group_rank(obj.process_group, to)
        obj.consolidate_state_dict(to=to)
        return _without_numpy(obj.state_dict()) if self.is_saving_rank else {}


def _local_state(obj: Any) -> StateDict:
    if isinstance(obj, nn.Module) and sharded_models_of(obj):
        return local_state_dict(obj)
    if isinstance(obj, nn.Module) and fsdp.manages(obj):
        return fsdp.as_shards(fsdp.model_state(obj))
    # An FSDP2 optimizer gives its own state too. torch's get_state_dict would take a step with one that has none yet,
    # and would key it in a way that no plain optimizer loads.
    # Ignite's ReduceLROnPlateauScheduler lists a method of its own as state, and with it the whole optimizer.
    return fsdp.as_shards(_without_numpy(without(obj.state_dict(), inspect.ismethod)))


def _without_numpy(state: StateDict) -> StateDict:
    """Convert numpy's scalars, which are common as learning rates and scores. ``weights_only=True`` refuses them."""
    return rebuild(state, lambda _, leaf: leaf.item() if isinstance(leaf, numpy.generic) else leaf)


def portable(state: StateDict) -> StateDict:
    """A copy that can be sent to another rank."""
    state = _without_numpy(state)
    return rebuild(state, lambda _, leaf: leaf.detach().cpu().clone() if torch.is_tensor(leaf) else leaf)


def _is_finite(value: Any) -> bool:
    if isinstance(value, LocalShard):
        value = value.read() if value.start < value.stop else None
    if type(value) not in (Tensor, nn.Parameter) or value.is_meta or value.layout != torch.strided:
        return True
    if not value.is_floating_point() or value.itemsize == 1 or not value.numel():
        return True
    # A sum is the quickest pass, but it can also overflow.
    return math.isfinite(value.detach().sum()) or all(map(math.isfinite, torch.aminmax(value.detach())))


def _config_of(module: nn.Module) -> str | None:
    """The JSON of a model that loads with ``from_pretrained``. A wrapper gets none, as its keys would not fit."""
    try:
        config = json.loads(vars(module)["config"].to_json_string())
        return json.dumps(config | {"architectures": [type(module).__name__]})  # as save_pretrained names it
    except Exception:  # A checkpoint must not fail for the sake of a convenience.
        return None


def _is_surely_plain(value: Any) -> bool:
    if type(value) in (dict, OrderedDict):
        return all(map(_is_surely_plain, (*value, *value.values(), *getattr(value, "__dict__", {}).values())))
    if type(value) in (list, tuple):
        return all(map(_is_surely_plain, value))
    return type(value) in (type(None), bool, int, float, str, Tensor, LocalShard)


def why_not_loadable(checkpoint: StateDict) -> str | None:
    """What ``weights_only=True`` will object to, so that the user hears of it at the save and not at the load."""
    if _is_surely_plain(checkpoint):
        return None
    buffer = io.BytesIO()
    rest = rebuild(checkpoint, lambda _, leaf: None if isinstance(leaf, Tensor | LocalShard) else leaf)
    torch.save(rest, buffer)
    try:
        unpickling.load(buffer, "cpu")
    except pickle.UnpicklingError as error:
        return unpickling.why_unsafe(error)
    return None
