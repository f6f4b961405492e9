"""Choosing the modules that are recomputed, from the structure of the model alone."""

import collections
from collections.abc import Iterator
from typing import NamedTuple

from torch import nn

from ignite_zero import _torch
from ignite_zero._sharding.fp32 import is_torch_layer
from ignite_zero._sharding.layout import is_callable

_LARGEST_SHARE = 1 / 4  # of the model's modules. Recomputing a larger part would need too much memory at once.


class Place(NamedTuple):
    """Where a module is in its model. ``name`` is the dotted path, and ``key`` its last part."""

    name: str
    parent: nn.Module
    key: str
    module: nn.Module


def select_blocks(model: nn.Module) -> list[Place]:
    """Return the modules to recompute, none of which lies inside another.

    These are the layers of the innermost stacks, as in a transformer. Where there is no stack, as on the levels of a
    UNet, they are the largest parts that are small beside the model.
    """
    largest = _LARGEST_SHARE * len(_torch.all_modules(model))
    by_id = {id(place.module): place for place in _blocks_below(model, "", largest)}
    return list(by_id.values())


def _blocks_below(parent: nn.Module, prefix: str, largest: float) -> Iterator[Place]:
    layers = _stacked_layers(parent)
    for key, child in parent.named_children():
        if _is_block(child, child in layers, largest):
            yield Place(prefix + key, parent, key, child)
        else:
            yield from _blocks_below(child, f"{prefix}{key}.", largest)


def _is_block(module: nn.Module, is_stacked: bool, largest: float) -> bool:
    if not is_callable(module):
        return False
    if _torch.is_compiled(module):  # compiled code would not call the modules inside it one by one
        return True
    modules = _torch.all_modules(module)
    if any(map(_stacked_layers, modules)):
        return False
    if is_stacked:
        return True
    if not _has_children(module):
        return False
    return len(modules) <= largest or not any(map(_has_children, module.children()))


def _stacked_layers(module: nn.Module) -> list[nn.Module]:
    """Return the children of a container that repeat one class, apart from single operators such as ``nn.Linear``."""
    if not isinstance(module, nn.ModuleList | nn.ModuleDict | nn.Sequential):
        return []
    children = [child for child in module.children() if _is_layer(child)]
    counts = collections.Counter(map(type, children))
    return [child for child in children if counts[type(child)] > 1]


def _is_layer(module: nn.Module) -> bool:
    if not is_callable(module):
        return False
    if _has_children(module):
        return True
    has_weights = bool(_torch.own_parameters(module))
    return has_weights and not is_torch_layer(module)


def _has_children(module: nn.Module) -> bool:
    return next(module.children(), None) is not None
