"""What the optimizer's stand-ins need to know about a torch operator."""

import functools

import torch

from ignite_zero import _torch

aten = torch.ops.aten
COPIES = (aten.clone.default, aten._to_copy.default)  # a cast is a copy too
ALIASES = (aten.detach.default, aten.alias.default)
RESHAPES = (aten.view.default, aten._unsafe_view.default, aten.expand.default)

# Elementwise operators that may lack torch's ``pointwise`` tag
_UNTAGGED = {"copy", "_to_copy", "clone", "zero", "fill", "masked_fill", "where", "lerp", "softplus", "clamp", "sign"}
_CONSTANTS = {"zeros_like", "ones_like", "full_like", "empty_like", "new_zeros", "new_ones", "new_full", "new_empty"}


def name_of(func: _torch.Operator) -> str:
    """Return an operator's name without its overload, such as ``add_``."""
    return func.__name__.partition(".")[0]


def is_foreach(func: _torch.Operator) -> bool:
    return func.__name__.startswith("_foreach_")


def reads_no_values(func: _torch.Operator) -> bool:
    """Return whether the operator reads only the shape, dtype and device of its tensor, as ``zeros_like`` does."""
    name = name_of(func)
    return name.endswith("_like") or name.startswith("new_")


@functools.cache
def is_elementwise(func: _torch.Operator) -> bool:
    """Return whether each element of the result depends only on the same element of each argument."""
    if func.namespace != "aten" or torch.Tag.nondeterministic_seeded in func.tags:
        return False
    plain_name = name_of(func).removeprefix("_foreach_").removesuffix("_")
    if plain_name in _UNTAGGED or plain_name in _CONSTANTS or torch.Tag.pointwise in func.tags:
        return True
    # The forms that work in place or on lists often lack the tag that the plain operator has. ``max`` has the tag for
    # its overload on two tensors, and ``_foreach_max`` is a reduction.
    if name_of(func) == plain_name or plain_name in ("max", "min") or not hasattr(aten, plain_name):
        return False
    plain = getattr(aten, plain_name)
    return any(torch.Tag.pointwise in getattr(plain, overload).tags for overload in plain.overloads())
