"""The insides of ``nn.Module``: its tables of parameters, children and hooks, and its call."""

import itertools
import operator
import weakref
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from ignite_zero._torch.support import Hook, remove_hooks

# Attributes of a module.
SAVE_METHOD = "_save_to_state_dict"
DDP_IGNORES = "_ddp_params_and_buffers_to_ignore"
_CALL = "_compiled_call_impl"
MODULE_INTERNALS = vars(nn.Module()).keys() - {"_parameters", "_buffers"}  # the attributes that hold no tensor

# The keys of our hooks in a module's tables. torch.compile guards on the keys of hooks, so with the usual unique keys
# it would compile every block anew.
_SURROUND_BEFORE = -1
_SURROUND_AFTER = -2
_FOLLOW = -3
_PRECEDE = -4

# Return the table behind a module's own parameters or buffers. Writing to the table runs no registration hook.
# A step uses these for every module, so they run no Python.
own_parameters: Callable[[nn.Module], dict[str, Tensor | None]] = operator.attrgetter("_parameters")
own_buffers: Callable[[nn.Module], dict[str, Tensor | None]] = operator.attrgetter("_buffers")
_own_children = operator.attrgetter("_modules")
_values = operator.methodcaller("values")


def set_own_parameters(module: nn.Module, table: dict[str, Tensor | None]) -> None:
    """Replace the table that ``own_parameters`` returns."""
    vars(module)["_parameters"] = table


def all_modules(module: nn.Module) -> list[nn.Module]:
    """Return what ``module.modules()`` yields, but breadth first, which takes Python only once for each level."""
    found: dict[Any, None] = {None: None}  # an ordered set. A table of children may hold ``None``.
    level = {module: None}
    while level:
        found.update(level)
        children = itertools.chain.from_iterable(map(_values, map(_own_children, level)))
        level = dict.fromkeys(itertools.filterfalse(found.__contains__, children))
    del found[None]
    return list(found)


def child_of(module: nn.Module, name: str) -> nn.Module | None:
    return module._modules.get(name)


def copy_first_recurrent_weight(module: nn.RNNBase) -> None:
    """Give a recurrent layer's first weight memory of its own for this call."""
    module._update_flat_weights()
    module._flat_weights[0] = getattr(module, module._flat_weights_names[0]).clone()


def uncompiled(module: nn.Module) -> nn.Module:
    """Return the module inside a wrapper from ``torch.compile``, or ``module`` if it is no such wrapper."""
    inner = module._modules.get("_orig_mod")
    return module if inner is None else inner


def is_compiled(module: nn.Module) -> bool:
    """Return whether ``module`` is a wrapper from ``torch.compile``, or ``module.compile()`` has been called."""
    call = vars(module).get(_CALL)
    while isinstance(call, CallWrapper):
        call = call.inner
    return call is not None or hasattr(type(module), "_opt_mod_attributes")


class CallWrapper:
    """A wrapper around each call of a module, outside its hooks. It takes the place that ``module.compile()`` uses.

    A copy or a pickle of the module has no wrapper.

    Attributes:
        module: a weak reference, so that a dropped model is freed without the cyclic collector.
        inner: the compiled call or the wrapper that this one surrounds, if there is one.
    """

    def __init__(self, module: nn.Module) -> None:
        self.module = weakref.ref(module)
        self.inner: Hook | None = vars(module).get(_CALL)
        vars(module)[_CALL] = self

    def inner_call(self) -> Hook:
        """Return what the module would run without this wrapper."""
        return self.inner or self.module()._call_impl  # type: ignore[union-attr]

    def __deepcopy__(self, memo: object) -> None:
        return None


def call_wrapper_of(module: nn.Module) -> object:
    """Return what a call of the module goes to first, or ``None`` if that is its hooks."""
    return vars(module).get(_CALL)


def remove_call_wrappers(module: nn.Module, kind: type[CallWrapper] = CallWrapper) -> None:
    """Remove the outermost wrappers of a module's call, for as long as they are of this ``kind``."""
    attributes = vars(module)
    while isinstance(attributes.get(_CALL), kind):
        inner = attributes.pop(_CALL).inner
        if inner is not None:
            attributes[_CALL] = inner


def precede_call(module: nn.Module, hook: Hook) -> None:
    """Add a hook that runs before the module's call."""
    module._forward_pre_hooks[_PRECEDE] = hook


def follow_call(module: nn.Module, hook: Hook) -> None:
    """Add a hook that runs after the module's call, also on an exception."""
    module._forward_hooks[_FOLLOW] = hook
    module._forward_hooks_always_called[_FOLLOW] = True


def surround_call(module: nn.Module, before: Hook, after: Hook, with_kwargs: bool) -> None:
    """Add hooks that run first and last in the module's call. ``after`` also runs on an exception."""
    module._forward_pre_hooks[_SURROUND_BEFORE] = before
    if with_kwargs:
        module._forward_pre_hooks_with_kwargs[_SURROUND_BEFORE] = True
    module._forward_pre_hooks.move_to_end(_SURROUND_BEFORE, last=False)  # type: ignore[attr-defined]
    module._forward_hooks[_SURROUND_AFTER] = after
    module._forward_hooks_always_called[_SURROUND_AFTER] = True


def prepend_state_dict_hook(module: nn.Module, hook: Hook) -> None:
    """Add a hook that sees the module's state dict before all other hooks do."""
    handle = module.register_state_dict_post_hook(hook)
    module._state_dict_hooks.move_to_end(handle.id, last=False)  # type: ignore[attr-defined]


def has_state_dict_hook(module: nn.Module, hook: Hook) -> bool:
    return hook in module._state_dict_hooks.values()


def own_way_of_saving(module: nn.Module) -> Hook | None:
    """Return the function that puts a module's entries into a state dict, if its class has one of its own."""
    save = type(module)._save_to_state_dict
    return None if save is nn.Module._save_to_state_dict else save


def remove_module_hooks(module: nn.Module, unwanted: Callable[[Hook], bool]) -> None:
    """Remove the unwanted hooks of a module. They are found by a test, because handles do not survive ``deepcopy``."""
    tables = (
        module._forward_pre_hooks,
        module._forward_hooks,
        module._state_dict_pre_hooks,
        module._state_dict_hooks,
        module._load_state_dict_pre_hooks,
    )
    option_tables = (
        module._forward_pre_hooks_with_kwargs,
        module._forward_hooks_with_kwargs,
        module._forward_hooks_always_called,
    )
    for table in tables:
        # torch wraps a hook on loading in an object, which has the hook as an attribute.
        for key in remove_hooks(table, lambda hook: unwanted(getattr(hook, "hook", hook))):
            for options in option_tables:
                options.pop(key, None)
