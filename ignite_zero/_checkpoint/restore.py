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
from ignite_zero._tree import Keys, StateDict, copy_containers, dotted, leaves, rebuild

CHECKPOINTER = "checkpointer"  # the key that ``include_self=True`` adds
_COMPILED = re.compile(r"(^|(?<=\.))(_orig_mod(\.|$))+")  # what ``torch.compile`` adds to a key, at any depth


def match(objects: StateDict, opened: OpenCheckpoint, source: object) -> list[Match]:
    """Return each object with its saved name and state: models first, then optimizers. Nothing is changed yet."""
    saved = opened.state
    lone_name = opened.extras.get("lone")
    wanted = [key for key in objects if key != CHECKPOINTER]
    # A file that this library did not write does not say whether it holds a lone object, so its keys have to tell.
    has_keys = isinstance(saved, Mapping) and ("lone" in opened.extras or all(key in saved for key in wanted))
    if lone_name is not None or (len(wanted) == 1 and not has_keys):
        # A lone object is stored without its key, so it loads under any name.
        saved = _under_key(saved, wanted[0] if len(wanted) == 1 else str(lone_name))

    modules: list[Match] = []
    optimizers: list[Match] = []
    others: list[Match] = []
    for keys, obj in leaves(objects):
        is_lone = lone_name is not None and keys[0] != CHECKPOINTER
        name = dotted((lone_name, *keys[1:]) if is_lone else keys)
        live = unwrapped(obj)
        found = (name, live, _look_up(saved, keys, source))
        if isinstance(live, nn.Module):
            modules.append(found)
        elif isinstance(live, Optimizer):
            optimizers.append(found)
        else:
            others.append(found)
    live_modules = [module for _, module, _ in modules]
    optimizers = [(name, live, _in_plain_form(live, state, live_modules)) for name, live, state in optimizers]
    return modules + optimizers + others


def _under_key(state: object, name: str) -> StateDict:
    """Return a lone object's state under ``name``, with the checkpointer's state beside it if that was saved too."""
    if not (isinstance(state, Mapping) and CHECKPOINTER in state):
        return {name: state}
    lone_state = copy_containers(state)
    checkpointer_state = lone_state.pop(CHECKPOINTER)
    return {CHECKPOINTER: checkpointer_state, name: lone_state}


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
        if strict:
            saved_keys = digests.keys() | {_bare_name(key) for key in frozen.in_parts(saved)}
            unmatched = sorted(live.keys() ^ saved_keys)
            if unmatched:
                side = "the model" if unmatched[0] in live else "the checkpoint"
                raise ValueError(
                    f"{source} was saved from another model than {name!r}: only {side} has {unmatched[0]!r}, and "
                    f"{len(unmatched)} keys differ in all. Nothing was loaded. Build the same base and the same "
                    "adapters."
                )
        ranks = RankGroup.of() if group is None and shards_in(live) else group  # FSDP2's shards come with no group.
        differing = frozen.differing(live, digests, ranks, "the check of the frozen weights")
        if differing:
            raise ValueError(
                f"{source} was saved with trainable_only=True on another base than that of {name!r}: {len(differing)} "
                f"of its {len(digests)} frozen weights differ, such as {differing[0]!r}. Nothing was loaded. First "
                "load the same base, in the same dtype and quantisation."
            )


def load(matched: list[Match], extras: Extras, options: StateDict) -> None:
    """Load each state into its object. ``options`` go to each module's ``load_state_dict``."""
    for name, obj, state in matched:
        if isinstance(obj, nn.Module) and name in extras.get("frozen", ()):
            _load_module(obj, state, {**options, "strict": False})  # ``check_base`` has compared the keys.
        elif isinstance(obj, nn.Module):
            _load_module(obj, state, options)
        elif isinstance(obj, Optimizer) and isinstance(state, Mapping) and "param_groups" in state:
            _load_optimizer(obj, state)
            scaler_state = extras.get("scalers", {}).get(name, {}).get("loss_scaler")
            if scaler_state and isinstance(obj, ZeroOptimizer) and obj._core.scaler:
                obj._core.scaler.load_state_dict(scaler_state)
        else:
            stock.load_state(obj, read_whole(state))


def _bare_name(name: str) -> str:
    """Return a key without what ``torch.compile`` adds."""
    return _COMPILED.sub("", name)


def key_translator(module: nn.Module, saved: StateDict) -> Callable[[str], str]:
    """Return a function from a saved key to the module's. DDP and ``torch.compile`` add prefixes to either."""
    tensors = [*module.named_parameters(remove_duplicate=False), *module.named_buffers(remove_duplicate=False)]
    known = {_bare_name(name): name for name, _ in tensors}
    saved_names = [_bare_name(name) for name in saved]
    all_have_prefix = all(name.startswith("module.") and name not in known for name in saved_names)
    from_ddp = all_have_prefix and any(name.removeprefix("module.") in known for name in saved_names)

    def live_key(saved_key: str) -> str:
        key = _bare_name(saved_key)
        if from_ddp:
            key = re.sub(r"^module(\.|$)", "", key)
        return known.get(key, key)

    return live_key


def _load_module(module: nn.Module, saved: object, options: StateDict) -> None:
    if not isinstance(saved, Mapping):
        raise TypeError(f"A module loads a state dict, and the checkpoint has a {type(saved).__name__} there.")
    parameters = {name for name, _ in module.named_parameters(remove_duplicate=False)}
    live_key = key_translator(module, saved)
    if fsdp.manages(module):
        fsdp.load_model(module, {_bare_name(live_key(key)): value for key, value in saved.items()}, **options)
        return
    state: Any = OrderedDict()
    for saved_key, value in saved.items():
        key = live_key(saved_key)
        # Parameters are copied into, one at a time. Anything else may be kept as it is given, so it is read now.
        is_copied = key in parameters and not options.get("assign")
        state[key] = value if is_copied else read_whole(value)
    if hasattr(saved, "_metadata"):
        state._metadata = OrderedDict((live_key(key), dict(value)) for key, value in saved._metadata.items())
    module.load_state_dict(state, **options)


def _parameters(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def _in_plain_form(optimizer: Optimizer, saved: Any, modules: list[nn.Module]) -> Any:
    """Return an optimizer's saved state as its own ``state_dict()`` would give it."""
    is_flattened = optimizer_forms.is_flattened(saved)
    if not (is_flattened or (isinstance(saved, Mapping) and "param_groups" in saved)):
        return saved
    if isinstance(optimizer, ZeroOptimizer):
        modules = [*modules, optimizer._core.model]
    name_of: dict[int, str] = {}
    for module in modules:
        name_of |= {id(weight): _bare_name(name) for name, weight in module.named_parameters()}
    names = []
    for group in optimizer.param_groups:
        names.append([name_of.get(id(weight)) for weight in group["params"]])
    nested = optimizer_forms.unflattened(optimizer, saved, names) if is_flattened else saved
    return optimizer_forms.with_indices(nested, names)


def _load_optimizer(optimizer: Optimizer, saved: StateDict) -> None:
    if isinstance(optimizer, ZeroOptimizer):
        optimizer.load_state_dict({**saved, "param_groups": read_whole(saved["param_groups"])})
        return
    parameters = dict(zip(optimizer_forms.parameter_keys(saved["param_groups"]), _parameters(optimizer)))
    # A ZeroRedundancyOptimizer keeps state for some parameters only, so the others' state is not read.
    local_optimizer = optimizer.optim if isinstance(optimizer, ZeroRedundancyOptimizer) else optimizer
    local_ids = {id(parameter) for parameter in _parameters(local_optimizer)}
    states = {}
    for key, values in saved["state"].items():
        parameter = parameters.get(key)
        if parameter is None or id(parameter) in local_ids:
            states[key] = _like_parameter(values, parameter)
    rest = read_whole({**saved, "state": None})
    optimizer.load_state_dict(from_file({**rest, "state": states}))


def _like_parameter(values: StateDict, parameter: Tensor | None) -> StateDict:
    """Lay out a parameter's state in memory like the parameter, as fused optimizers go wrong otherwise."""

    def lay_out(_: Keys, leaf: Any) -> Any:
        if not (isinstance(leaf, Tensor) and parameter is not None and leaf.dim() and leaf.shape == parameter.shape):
            return read_whole(leaf)
        if fsdp.is_dtensor(parameter) or parameter.is_contiguous():
            return fsdp.distribute_like(parameter, leaf)
        return torch.empty_like(parameter, dtype=leaf.dtype).copy_(leaf)

    return rebuild(values, lay_out)
