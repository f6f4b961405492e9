"""Which modules and parameters stay in fp32 under ``precision``."""

import fnmatch
import re
from collections.abc import Collection, Iterator

from torch import nn

from ignite_zero import _torch
from ignite_zero._sharding.stored import stored

Selection = Collection[str | type] | None  # the setting ``fp32_modules``
_DECLARED = "_keep_in_fp32_modules_strict"  # transformers' patterns, which it searches for in a parameter's name


def keeps_fp32(module: nn.Module) -> bool:
    """Return whether a module has running statistics. They drift by steps that 16 bits would round away."""
    return _torch.own_buffers(module).get("running_mean") is not None


def is_torch_layer(module: nn.Module) -> bool:
    """Return whether a module runs torch's own code, which wants its input in the dtype of its weights."""
    return getattr(module.forward, "__module__", "").startswith("torch.nn.modules.") or isinstance(module, nn.RNNBase)


def _selects(wanted: str | type, name: str, module: nn.Module) -> bool:
    """Return whether an entry of ``fp32_modules`` selects a module, by its class or by the end of its name."""
    if isinstance(wanted, type):
        return isinstance(module, wanted)
    is_named = fnmatch.fnmatchcase(name, wanted) or fnmatch.fnmatchcase(name, f"*.{wanted}")
    return is_named or type(module).__name__ == wanted


def _declarations(model: nn.Module) -> Iterator[tuple[nn.Module, re.Pattern[str]]]:
    """Yield each transformers model inside ``model`` that wants some names kept in fp32, with a pattern for them."""
    for module in model.modules():
        patterns = vars(module).get(_DECLARED) or getattr(type(module), _DECLARED, None)
        if isinstance(patterns, list | tuple | set) and patterns:
            yield module, re.compile("|".join(pattern.replace("*", ".*") for pattern in patterns))


def fp32_modules_in(model: nn.Module, choice: Selection) -> set[nn.Module]:
    """Return the modules that compute in fp32, with all that they contain."""
    chosen: list[nn.Module] = []
    if choice is None:
        for owner, pattern in _declarations(model):
            chosen += [module for name, module in owner.named_modules() if name and pattern.search(name)]
        chosen = [module for module in chosen if any(True for _ in module.parameters())]
    else:
        for name, module in model.named_modules(remove_duplicate=False):
            if any(_selects(wanted, name, module) for wanted in choice):
                chosen.append(module)
    return {inner for module in chosen for inner in module.modules()}


def fp32_parameter_ids(model: nn.Module, choice: Selection) -> set[int]:
    """Return the ids of the parameters that are computed with in fp32."""
    kept = {id(parameter) for module in fp32_modules_in(model, choice) for parameter in stored(module, recurse=False)}
    if choice is None:
        for owner, pattern in _declarations(model):
            kept |= {id(parameter) for name, parameter in owner.named_parameters() if pattern.search(name)}
    if kept:  # a Linear whose weight is kept, perhaps through a tie, needs its bias in the same dtype
        for layer in filter(is_torch_layer, model.modules()):
            own = set(map(id, stored(layer, recurse=False)))
            if own & kept:
                kept |= own
    return kept


def check_choice(model: nn.Module, choice: Selection) -> None:
    """Raise if an entry of ``fp32_modules`` selects no module."""
    modules = list(model.named_modules(remove_duplicate=False))
    for wanted in choice or ():
        if not any(_selects(wanted, name, module) for name, module in modules):
            raise ValueError(
                f"fp32_modules has {wanted!r}, and the model has no such module. Give a class, or the end of a name "
                "from model.named_modules(), such as 'mlp.gate'."
            )
