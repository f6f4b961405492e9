"""Taking the state out of live objects."""

import contextlib
import functools
import io
import itertools
import json
import pickle
import warnings
from collections import OrderedDict
from collections.abc import Iterator
from typing import Any

import numpy
import torch
from ignite.engine import Engine
from ignite.metrics import Metric
from torch import Tensor, nn
from torch.distributed.optim import ZeroRedundancyOptimizer

from ignite_zero._checkpoint import finite, frozen, fsdp, own_state, rank_state, stock
from ignite_zero._checkpoint.adapters import adapters_in
from ignite_zero._checkpoint.formats import unpickling
from ignite_zero._checkpoint.formats.common import Extras, RankState
from ignite_zero._checkpoint.objects import pools_of, sharded_models_in, unwrapped
from ignite_zero._comm.group import RankGroup
from ignite_zero._memory.tiers import HOST
from ignite_zero._model.state import assemble, check_equal, check_room, local_state_dict, needs_collecting
from ignite_zero._optim.optimizer import ZeroOptimizer, sharded_state_dict
from ignite_zero._optim.outline import Outline
from ignite_zero._sharding.kept_entry import as_plain
from ignite_zero._sharding.lazy import LocalShard, shards_in, whole_bytes
from ignite_zero._tensors.handles import sharded_models_of
from ignite_zero._tree import Keys, StateDict, Stateful, dotted, find, leaves, rebuild

SAVING = "the saving of a checkpoint"


class Baseline:
    """What a handler notes of its modules before training, to tell later what training has done to them.

    It describes this rank's state alone.

    Attributes:
        nonfinite: the labels of the buffers and frozen weights that were not finite from the start, as a mask is.
        bases: under ``trainable_only``, the frozen weights of each module, by its name.
    """

    def __init__(self, objects: StateDict, trainable_only: bool) -> None:
        self.nonfinite: set[str] = set()
        self.bases: dict[str, frozen.Base] = {}
        self._noted: set[Keys] = set()
        if trainable_only:
            for name, obj in find(objects, nn.Module).items():
                module = unwrapped(obj)
                self.bases[name] = frozen.Base(module, local_state(module))
        self.note_nonfinite(objects)

    def note_nonfinite(self, objects: StateDict) -> None:
        """Note what is not finite in those modules among ``objects`` whose names are new."""
        for keys, obj in leaves(objects):
            if keys in self._noted or not isinstance(obj, nn.Module):
                continue
            self._noted.add(keys)
            module = unwrapped(obj)
            for finding in finite.in_module(keys, module, _untrained_state(module)):
                self.nonfinite.add(finding.label)


def _untrained_state(module: nn.Module) -> StateDict:
    """Return a module's buffers and this rank's part of its frozen weights."""
    is_trainable = {name: weight.requires_grad for name, weight in module.named_parameters(remove_duplicate=False)}
    if all(is_trainable.values()):
        return dict(module.named_buffers(remove_duplicate=False))
    return {key: value for key, value in local_state(module).items() if not is_trainable.get(key)}


class Capture:
    """The state of some objects, from which a checkpoint of either format is made. Made and used on every rank.

    Args:
        saving: the saving rank's index in ``group``.
    """

    def __init__(self, objects: StateDict, group: RankGroup, saving: int) -> None:
        self.group = group
        self.saving = saving
        self.is_saving_rank = group.rank == saving
        models = sharded_models_in(objects)
        self.pools = pools_of(objects)
        self._objects = rebuild(dict(objects), lambda _, obj: unwrapped(obj))
        self._by_keys = dict(leaves(self._objects))
        check_equal(models, SAVING)

        self._optimizer_shards: dict[Keys, dict[int, Outline]] = {}
        for keys, obj in self._by_keys.items():
            if isinstance(obj, ZeroOptimizer):
                self._optimizer_shards[keys] = self._shards_of(obj)

        # An object that has to be consolidated gives its state later, when the format is known.
        self._states: dict[Keys, StateDict] = {}
        for keys, obj in self._by_keys.items():
            # The class is asked, because an Ignite metric claims to have every attribute.
            if not hasattr(type(obj), "consolidate_state_dict"):
                self._states[keys] = local_state(obj)
        self._left_out: dict[str, frozen.Digests] = {}  # by a module's name, the frozen weights that are not saved

    def _shards_of(self, optimizer: ZeroOptimizer) -> dict[int, Outline]:
        self.group.vote("saving the optimizer")
        return optimizer._core.current().local_shards()

    def nonfinite(self, baseline: Baseline) -> list[finite.Finding]:
        """Return where this rank's state holds NaN or infinity, apart from what the baseline has noted."""
        findings = []
        for keys, obj in self._by_keys.items():
            for finding in self._nonfinite_in(keys, obj):
                if finding.severity is finite.Severity.FATAL or finding.label not in baseline.nonfinite:
                    findings.append(finding)
        return findings

    def _nonfinite_in(self, keys: Keys, obj: object) -> Iterator[finite.Finding]:
        state = self._states.get(keys, {})
        if isinstance(obj, nn.Module):
            yield from finite.in_module(keys, obj, state)
        elif isinstance(obj, torch.optim.Optimizer):
            parameter_states = self._optimizer_shards.get(keys) or state.get("state")
            if isinstance(obj, ZeroRedundancyOptimizer):
                parameter_states = list(obj.optim.state.values())
            yield from finite.in_optimizer(keys, parameter_states)
            settings = [{**group, "params": None} for group in obj.param_groups]
            yield from finite.in_state((*keys, "param_groups"), settings)
            # Some optimizers add keys of their own, as Lookahead does for its slow weights.
            added = {key: value for key, value in state.items() if key not in ("state", "param_groups")}
            yield from finite.in_state(keys, added)
        elif isinstance(obj, Engine):
            # An engine's single numbers report on the run, as a metric does. A loss may well be NaN.
            arrays = rebuild(state, lambda _, leaf: leaf if isinstance(leaf, Tensor) and leaf.numel() > 1 else None)
            yield from finite.in_state(keys, arrays)
        elif not isinstance(obj, Metric):
            yield from finite.in_state(keys, state)

    def leave_out_frozen(self, baseline: Baseline) -> None:
        """Drop the weights that are as the baseline has them, and keep their digests."""
        for keys in self._states:
            base = baseline.bases.get(dotted(keys))
            if base is None:
                continue
            state: Any = self._states[keys]
            everyone = self.group.run_local(SAVING, functools.partial(base.unchanged, self._by_keys[keys], state))
            digests = frozen.alike_everywhere(everyone, self.saving)
            self._left_out[dotted(keys)] = digests
            for key, value in list(state.items()):
                if frozen.in_parts({key: value}).keys() <= digests.keys():
                    del state[key]

    def rank_state(self, positions: StateDict) -> RankState:
        """Return what is saved for every rank: its random generators, and the engines' ``positions``."""
        return RankState(places=positions, random=rank_state.capture_random(), objects={})

    def _unsharded(self) -> dict[own_state.ItemKey, Any]:
        objects = {dotted(keys): (self._by_keys[keys], state) for keys, state in self._states.items()}
        return own_state.unsharded_items(objects)

    def digests(self) -> own_state.Digests:
        """Return the digests of all that is not sharded, and may therefore differ by rank."""
        if self.group.size == 1:
            return {}
        return {item_key: own_state.digest(value) for item_key, value in self._unsharded().items()}

    def own_states(self, everyone: list[own_state.Digests], collected: bool) -> Extras:
        """Return the extras for state that differs by rank, given every rank's ``digests``.

        Each rank gets its own archive. If the archives are to be ``collected``, the saving rank gets all of them.
        """
        keys_by_rank = [own_state.differing(digests, everyone[self.saving]) for digests in everyone]
        if not any(keys_by_rank):
            return Extras()
        differing: dict[str, list[str]] = {}
        for name, key in dict.fromkeys(itertools.chain.from_iterable(keys_by_rank)):
            module_keys = differing.setdefault(name, [])
            if key is not None:
                module_keys.append(key)
        own = self.group.run_collective(SAVING, lambda: self._pack_own(keys_by_rank[self.group.rank]))
        if collected:
            own = self._collect_own(own)
        return Extras(own=own, differing=differing)

    def _pack_own(self, item_keys: list[own_state.ItemKey]) -> dict[int, Tensor]:
        """Return this rank's archive under its index, or nothing if its state equals the saving rank's."""
        if not item_keys:
            return {}
        state = portable(own_state.select(self._unsharded(), item_keys))
        warn_if_not_loadable(state)
        return {self.group.rank: own_state.pack(state)}

    def _collect_own(self, own: dict[int, Tensor]) -> dict[int, Tensor]:
        """Return all ranks' archives on the saving rank. Each travels as a sharded tensor of which one rank has all."""
        archive = own.get(self.group.rank, torch.empty(0, dtype=torch.uint8, device="cpu"))
        shards = {}
        for rank, size in enumerate(self.group.share(SAVING, len(archive))):
            if size:
                stop = size if rank == self.group.rank else 0
                shards[rank] = LocalShard(torch.Size([size]), torch.uint8, (0,), 0, stop, lambda: archive)
        collected: Any = assemble(self.group, shards, self.saving, self._host_limit())
        return collected or {}

    def _host_limit(self) -> int | None:
        return min((pool.given[HOST] for pool in self.pools if pool.given[HOST]), default=None)

    def extras(self, everyone: list[RankState]) -> Extras:
        """Return what the objects' state leaves out: each rank's state, loss scalers, and configurations for export."""
        scalers = {}
        for name, optimizer in find(self._objects, ZeroOptimizer).items():
            scaler = optimizer._core.scaler
            scalers[name] = {"loss_scaler": scaler.state_dict()} if scaler else {}
        configs = {}
        for name, module in find(self._objects, nn.Module).items():
            config = _config_of(module)
            if config:
                configs[name] = config
        adapters = adapters_in(self._objects)
        extras = Extras(saved_by=self.saving, ranks=everyone, scalers=scalers, configs=configs, adapters=adapters)
        if self._left_out:
            extras["frozen"] = self._left_out
        return extras

    def sharded(self) -> StateDict:
        """Return the state with this rank's ``LocalShard`` of each sharded tensor."""

        def state_of(keys: Keys, obj: object) -> StateDict:
            if isinstance(obj, ZeroOptimizer):
                return _with_plain_types(sharded_state_dict(obj, lambda: self._shards_of(obj)))
            return self._states[keys] if keys in self._states else self._consolidated(obj)

        return rebuild(self._objects, state_of)

    @contextlib.contextmanager
    def whole(self) -> Iterator[StateDict]:
        """Yield the whole state on the saving rank. What the other ranks get is of no use."""
        cores = [obj._core for obj in self._by_keys.values() if isinstance(obj, ZeroOptimizer)]
        # An optimizer consolidates its model too, which is wasted unless all of that model is saved.
        trained = {id(unwrapped(core.model)) for core in cores}
        models = {keys: obj for keys, obj in self._by_keys.items() if id(obj) in trained}
        models = {keys: obj for keys, obj in models.items() if dotted(keys) not in self._left_out}
        limit = self._host_limit()
        if self.pools:
            size = self._collected_bytes(models) if self.is_saving_rank else 0
            self.group.run_local(SAVING, lambda: check_room(size, limit, "The whole state"))
        wanted = {sharded for model in models.values() for sharded in sharded_models_of(model)}
        with contextlib.ExitStack() as contexts:
            for core in cores:
                contexts.enter_context(core.consolidating(with_weights=not wanted.isdisjoint(core.sharded_models)))
            states = dict(self._states)
            for keys, obj in self._by_keys.items():
                if keys not in self._states:
                    states[keys] = self._consolidated(obj)
            for keys, model in models.items():
                states[keys] = model.state_dict() if self.is_saving_rank else {}
            state = rebuild(self._objects, lambda keys, _: states[keys])
            if shards_in(state):
                state = assemble(self.group, state, self.saving, limit) or {}
            yield state

    def _collected_bytes(self, models: dict[Keys, nn.Module]) -> int:
        """Return the bytes that ``whole`` collects. The weights of ``models`` that are whole already do not count."""
        states: dict[Keys, Any] = self._states | self._optimizer_shards
        for keys, model in models.items():
            names = {name for name, weight in model.named_parameters() if needs_collecting(weight)}
            states[keys] = [value for name, value in states[keys].items() if name in names]
        return whole_bytes(shards_in(states))

    def _consolidated(self, obj: Any) -> StateDict:
        """Consolidate an optimizer on the saving rank, and return its state there."""
        to = self.group.ranks[self.saving]
        if isinstance(obj, ZeroRedundancyOptimizer):  # It counts ranks within its own group.
            to = torch.distributed.get_group_rank(obj.process_group, to)
        obj.consolidate_state_dict(to=to)
        return _with_plain_types(obj.state_dict()) if self.is_saving_rank else {}


def local_state(obj: Stateful) -> StateDict:
    """Return an object's state with a ``LocalShard`` for each sharded tensor."""
    if isinstance(obj, nn.Module) and sharded_models_of(obj):
        return local_state_dict(obj)
    if isinstance(obj, nn.Module) and fsdp.manages(obj):
        return fsdp.as_shards(fsdp.model_state(obj))
    # An FSDP2 optimizer gives its own state too. torch's get_state_dict would take a step with one that has none yet,
    # and would key it in a way that no plain optimizer loads.
    return fsdp.as_shards(_with_plain_types(stock.state_of(obj)))


def _with_plain_types(state: StateDict) -> StateDict:
    """Return the state with Python's numbers for NumPy's scalars, and plain tensors for a kept state dict's entries.

    Such scalars are common as learning rates and scores, and ``weights_only=True`` refuses them.
    """
    return rebuild(state, lambda _, leaf: leaf.item() if isinstance(leaf, numpy.generic) else as_plain(leaf))


def portable(state: StateDict) -> StateDict:
    """Return a copy of a state that can be sent to another rank."""
    state = _with_plain_types(state)
    return rebuild(state, lambda _, leaf: leaf.detach().cpu().clone() if torch.is_tensor(leaf) else leaf)


def _config_of(module: nn.Module) -> str | None:
    """Return the configuration of a transformers model as JSON. A wrapper gets none, as its keys would not fit."""
    try:
        config = json.loads(vars(module)["config"].to_json_string())
        return json.dumps(config | {"architectures": [type(module).__name__]})  # as save_pretrained names it
    except Exception:  # A checkpoint must not fail for the sake of a convenience.
        return None


def _is_surely_plain(value: Any) -> bool:
    """Return whether ``value`` is made only of types that always load. This is far quicker than trying it."""
    if type(value) in (dict, OrderedDict):
        attributes = getattr(value, "__dict__", {})  # such as a state dict's ``_metadata``
        return all(map(_is_surely_plain, [*value.keys(), *value.values(), *attributes.values()]))
    if type(value) in (list, tuple):
        return all(map(_is_surely_plain, value))
    return type(value) in (type(None), bool, int, float, str, Tensor, LocalShard)


def warn_if_not_loadable(checkpoint: StateDict) -> None:
    if reason := why_not_loadable(checkpoint):
        warnings.warn(f"This checkpoint will not load as it is, since loading runs no code. {reason}", stacklevel=2)


def why_not_loadable(checkpoint: StateDict) -> str | None:
    """Return what ``weights_only=True`` will object to, so that the user hears of it at the save, not at the load."""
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
