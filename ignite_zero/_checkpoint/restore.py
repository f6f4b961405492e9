"""Putting saved state into live objects, so that each rank reads no more of it than it keeps."""

import re
from collections import OrderedDict
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.optim import Optimizer

from ignite_zero._checkpoint import frozen, fsdp, optimizer_forms, stock
from ignite_zero._checkpoint.capture import local_state
from ignite_zero._checkpoint.formats.common import Extras, OpenCheckpoint
from ignite_zero._checkpoint.objects import unwrapped
from ignite_zero._checkpoint.own_state import Match
from ignite_zero._comm.group import RankGroup
from ignite_zero._optim.optimizer import ZeroOptimizer
from ignite_zero._optim.outline import from_file
from ignite_zero._sharding.lazy import read_whole, shards_in
from ignite_zero._tree import Keys, StateDict, dotted, leaves, rebuild

CHECKPOINTER = "checkpointer"
_COMPILED = re.compile(r"(^|(?<=\.))(_orig_mod(\.|$))+")


def match(objects: StateDict, opened: OpenCheckpoint, source: object) -> list[Match]:
    """For each object its saved name and state: models first, then optimizers. Nothing is changed yet."""
    saved = opened.state
    lone = opened.extras.get("lone")
    wanted = [key for key in objects if key != CHECKPOINTER]
    keyed = isinstance(saved, Mapping) and ("lone" in opened.extras or all(key in saved for key in wanted))
    if lone is not None or (len(wanted) == 1 and not keyed):
        # A lone object is stored without its key, so it loads under any name.
        saved = _keyed(saved, wanted[0] if len(wanted) == 1 else str(lone))
    found = []
    for keys, obj in leaves(objects):
        name = dotted((lone, *keys[1:]) if lone is not None and keys[0] != CHECKPOINTER else keys)
        found.append((name, unwrapped(obj), _look_up(saved, keys, source)))
    modules = [(name, live, state) for name, live, state in found if isinstance(live, nn.Module)]
    optimizers = [
        (name, live, _in_plain_form(live, state, [module for _, module, _ in modules]))
        for name, live, state in found
        if isinstance(live, Optimizer)
    ]
    others = [(name, live, state) for name, live, state in found if not isinstance(live, nn.Module | Optimizer)]
    return modules + optimizers + others


def _keyed(state: object, name: str) -> StateDict:
    if not (isinstance(state, Mapping) and CHECKPOINTER in state):
        return {name: state}
    rest = rebuild(state, lambda _, leaf: leaf)
    return {CHECKPOINTER: rest.pop(CHECKPOINTER), name: rest}


def _look_up(saved: Any, keys: Keys, source: object) -> Any:
    for key in keys:
        try:
            saved = saved[key]
        except (LookupError, TypeError):
            present = ", ".join(map(repr, list(saved)[:10])) if isinstance(saved, Mapping) else "no keys there"
            raise ValueError(
                f"{source} has nothing under {dotted(keys)!r}: it has {present}. Nothing was loaded. "
                "Use the keys with which it was saved, or leave this object out."
            ) from None
    return saved


def check_base(matched: list[Match], extras: Extras, source: str, group: RankGroup | None, strict: bool) -> None:
    """Raise on all ranks if a module lacks the frozen weights that the checkpoint has left out."""
    for name, module, saved in matched:
        if name not in extras.get("frozen", ()) or not isinstance(module, nn.Module):
            continue
        digests = {_bare_name(key): digest for key, digest in extras["frozen"][name].items()}
        live = {_bare_name(key): value for key, value in frozen.in_parts(local_state(module)).items()}
        ranks = group or (RankGroup.of() if shards_in(live) else None)
        unmatched = sorted(live.keys() ^ {*digests, *map(_bare_name, frozen.in_parts(saved))}) if strict else []
        if unmatched:
            side = "the model" if unmatched[0] in live else "the checkpoint"
            raise ValueError(
                f"{source} was saved from another model than {name!r}: only {side} has {unmatched[0]!r}, and "
                f"{len(unmatched)} keys differ in all. Nothing was loaded. Build the same base and the same adapters."
            )
        if other := frozen.differing(live, digests, ranks, "the check of the frozen weights"):
            raise ValueError(
                f"{source} was saved with trainable_only=True on another base than that of {name!r}: {len(other)} of "
                f"its {len(digests)} frozen weights differ, such as {other[0]!r}. Nothing was loaded. First load the "
                "same base, in the same dtype and quantisation."
            )


def load(matched: list[Match], extras: Extras, options: StateDict) -> None:
    """Load each state into its object. ``options`` go to each module's ``load_state_dict``."""
    for name, obj, state in matched:
        if isinstance(obj, nn.Module):  # check_base has compared the keys of one whose frozen weights were left out.
            _load_module(obj, state, {**options, "strict": False} if name in extras.get("frozen", ()) else options)
        elif isinstance(obj, Optimizer) and isinstance(state, Mapping) and "param_groups" in state:
            _load_optimizer(obj, state)
            saved = extras.get("scalers", {}).get(name, {}).get("loss_scaler")
            if saved and isinstance(obj, ZeroOptimizer) and obj._core.scaler:
                obj._core.scaler.load_state_dict(saved)
        else:
            stock.load_state(obj, read_whole(state))


def _bare_name(name: str) -> str:
    """A key without what ``torch.compile`` adds."""
    return _COMPILED.sub("", name)


def key_translator(module: nn.Module, saved: StateDict) -> Callable[[str], str]:
    """Return a function from a saved key to the module's. DDP and ``torch.compile`` add prefixes to either."""
    tensors = [*module.named_parameters(remove_duplicate=False), *module.named_buffers(remove_duplicate=False)]
    known = {_bare_name(name): name for name, _ in tensors}
    saved_names = [_bare_name(name) for name in saved]
    all_have_prefix = all(name.startswith("module.") and name not in known for name in saved_names)
    from_ddp = all_have_prefix and any(name.removeprefix("module.") in known for name in saved_names)

    def renamed(name: str) -> str:
        name = re.sub(r"^module(\.|$)", "", _bare_name(name)) if from_ddp else _bare_name(name)
        return known.get(name, name)

    return renamed


def _load_module(module: nn.Module, saved: object, options: StateDict) -> None:
    if not isinstance(saved, Mapping):
        raise TypeError(f"A module loads a state dict, and the checkpoint has a {type(saved).__name__} there.")
    parameters = {name for name, _ in module.named_parameters(remove_duplicate=False)}
    renamed = key_translator(module, saved)
    if fsdp.manages(module):
        fsdp.load_model(module, {_bare_name(renamed(name)): value for name, value in saved.items()}, **options)
        return
    # Parameters are copied into, one at a time. Anything else may be kept as it is given, so it has to be real.
    copied = () if options.get("assign") else parameters
    state: Any = OrderedDict((renamed(name), value) for name, value in saved.items())
    state.update({name: read_whole(value) for name, value in state.items() if name not in copied})
    if hasattr(saved, "_metadata"):
        state._metadata = OrderedDict((renamed(name), dict(value)) for name, value in saved._metadata.items())
    module.load_state_dict(state, **options)


def _parameters(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def _in_plain_form(optimizer: Optimizer, saved: Any, modules: list[nn.Module]) -> Any:
    """Return an optimizer's saved state as its own ``state_dict()`` would give it."""
    is_flattened = optimizer_forms.is_flattened(saved)
    if not (is_flattened or (isinstance(saved, Mapping) and "param_groups" in saved)):
        return saved
    modules = [*modules, *([optimizer._core.model] if isinstance(optimizer, ZeroOptimizer) else [])]
    name_of = {id(weight): _bare_name(name) for module in modules for name, weight in module.named_parameters()}
    names = [[name_of.get(id(weight)) for weight in group["params"]] for group in optimizer.param_groups]
    nested = optimizer_forms.unflattened(optimizer, saved, names) if is_flattened else saved
    return optimizer_forms.with_indices(nested, names)


def _load_optimizer(optimizer: Optimizer, saved: StateDict) -> None:
    if isinstance(optimizer, ZeroOptimizer):
        optimizer.load_state_dict({**saved, "param_groups": read_whole(saved["param_groups"])})
        return
    ids = [key for group in saved["param_groups"] for key in group["params"]]
    parameters = dict(zip(ids, _parameters(optimizer)))
    local = optimizer.optim if isinstance(optimizer, ZeroRedundancyOptimizer) else optimizer
    mine = set(map(id, _parameters(local)))
    others = {key for key, parameter in parameters.items() if id(parameter) not in mine}
    own = {key: values for key, values in saved["state"].items() if key not in others}
    state = {key: _like_parameter(values, parameters.get(key)) for key, values in own.items()}
    optimizer.load_state_dict(from_file({**read_whole({**saved, "state": None}), "state": state}))


def _like_parameter(values: StateDict, parameter: Tensor | None) -> StateDict:
    """Lay out a parameter's state in memory like the parameter, as fused optimizers go wrong otherwise."""

    def lay_out(_: Keys, leaf: Any) -> Any:
        if not (isinstance(leaf, Tensor) and parameter is not None and leaf.dim() and leaf.shape == parameter.shape):
            return read_whole(leaf)
        if fsdp.is_dtensor(parameter) or parameter.is_contiguous():
            return fsdp.distribute_like(parameter, leaf)
        return torch.empty_like(parameter, dtype=leaf.dtype).copy_(leaf)

    return rebuild(values, lay_out)
