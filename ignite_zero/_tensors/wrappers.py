"""Parameters that are wrappers around their parts, as torchao's quantised weights are. See ``_sharding/stored.py``."""

from typing import Any

import torch
from torch import Tensor, nn

from ignite_zero import _torch
from ignite_zero._sharding.stored import is_wrapper_class, own_parts, parts_of
from ignite_zero._tensors.parameters import ManagedParameter


def check(name: str, wrapper: Tensor) -> None:
    """Raise for a wrapper that cannot be sharded: a DTensor, a trainable one, or one whose parts are not attributes."""
    kind = type(wrapper).__name__
    cure = "Pass the model as it was before another library converted it."
    if hasattr(wrapper, "device_mesh"):
        raise ValueError(f"{name!r} is a {kind}, and only ordinary dense parameters can be sharded. {cure}")
    if wrapper.requires_grad:
        raise ValueError(
            f"{name!r} is a {kind} that is trainable, and such a weight can be sharded only as a frozen base. "
            "Call requires_grad_(False) on it, and train adapters."
        )
    try:
        parts = own_parts(wrapper)
    except NotImplementedError:
        parts = {}
    if not parts or any(vars(wrapper).get(key) is not part for key, part in parts.items()):
        raise ValueError(f"{name!r} is a {kind}, which does not keep its values in attributes of its own. {cure}")
    for key, part in parts.items():
        if is_wrapper_class(type(part)):
            check(f"{name}.{key}", part)


def detach_parts(wrapper: Tensor) -> None:
    """Replace each part with a new tensor object. Sharding changes parts in place, and wrappers may share a part."""
    for key, part in own_parts(wrapper).items():
        if is_wrapper_class(type(part)):
            detach_parts(part)
        elif not isinstance(part, ManagedParameter):
            vars(wrapper)[key] = part.detach()


def follow_parts(wrapper: Tensor) -> None:
    """Put a wrapper on the device that its parts have moved to. Parts that are no longer sharded become tensors."""
    parts = own_parts(wrapper)
    for part in parts.values():
        if is_wrapper_class(type(part)):
            follow_parts(part)
        elif type(part) is nn.Parameter:
            part.__class__ = Tensor  # type: ignore[assignment]
    _torch.set_device_of_wrapper(wrapper, next(iter(parts.values())).device)


def wrappers_in(model: nn.Module) -> dict[str, Tensor]:
    return {name: weight for name, weight in model.named_parameters() if is_wrapper_class(type(weight))}


def load_parts(module: nn.Module, state: dict[str, Any], prefix: str) -> None:
    """Load the parts of a module's wrappers from ``state``, and leave each wrapper there in the place of its parts.

    A sharded checkpoint has each part under a key of its own, so that opening it needs no other library.
    """
    for name, wrapper in _torch.own_parameters(module).items():
        parts = {f"{prefix}{name}.{key}": part for key, part in parts_of(wrapper).items()}  # type: ignore[arg-type]
        if parts and parts.keys() <= state.keys():
            with torch.no_grad():
                for key, part in parts.items():
                    part.copy_(state.pop(key))
            state[prefix + name] = wrapper
