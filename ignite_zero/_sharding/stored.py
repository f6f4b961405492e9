"""The tensors that a model's weights are stored in. Those are what is sharded.

Most parameters are their own storage. A quantised one may be a wrapper without memory around several *parts*, which it
names by torch's protocol for tensor subclasses. The wrapper then stays as it is, and its parts are sharded.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor, nn

from ignite_zero import _torch


def _is_wrapper_class(cls: type) -> bool:
    return cls is not Tensor and hasattr(cls, "__tensor_flatten__")


# A step asks this of every weight and every saved tensor.
is_wrapper_class: Callable[[type], bool] = functools.lru_cache(maxsize=256)(_is_wrapper_class)


def own_parts(wrapper: Any) -> dict[str, Tensor]:
    return {name: getattr(wrapper, name) for name in wrapper.__tensor_flatten__()[0]}


def parts_of(tensor: Tensor) -> dict[str, Tensor]:
    """By dotted name, through wrappers within wrappers. An ordinary tensor has none."""
    if not is_wrapper_class(type(tensor)):
        return {}
    found: dict[str, Tensor] = {}
    for name, part in own_parts(tensor).items():
        found |= {f"{name}.{key}": each for key, each in parts_of(part).items()} or {name: part}
    return found


def tables_of(wrapper: Tensor) -> list[dict[str, Tensor | None]]:
    """The attributes that hold a wrapper's parts."""
    inner = (part for part in own_parts(wrapper).values() if is_wrapper_class(type(part)))
    return [vars(wrapper), *(table for part in inner for table in tables_of(part))]


def assembler(wrapper: Any) -> Callable[[dict[str, Tensor]], Tensor]:
    """What makes a wrapper like this one from other parts of its own. It holds no tensor."""
    cls, context, shape, strides = type(wrapper), wrapper.__tensor_flatten__()[1], wrapper.shape, wrapper.stride()
    return lambda parts: cls.__tensor_unflatten__(parts, context, shape, strides)


def with_parts(tensor: Tensor, change: Callable[[Tensor], Tensor]) -> Tensor:
    """``change(tensor)``, or for a wrapper a new one around its changed parts, on their device."""
    if not is_wrapper_class(type(tensor)):
        return change(tensor)
    parts = {name: with_parts(part, change) for name, part in own_parts(tensor).items()}
    return _torch.set_device_of_wrapper(assembler(tensor)(parts), next(iter(parts.values())).device)


def named_stored(module: nn.Module, recurse: bool = True) -> Iterator[tuple[str, Tensor]]:
    """``named_parameters()``, with the parts of each wrapper in its place."""
    for name, parameter in module.named_parameters(recurse=recurse):
        if parts := parts_of(parameter):
            yield from ((f"{name}.{key}", part) for key, part in parts.items())
        else:
            yield name, parameter


def stored(module: nn.Module, recurse: bool = True) -> Iterator[Tensor]:
    return (tensor for _, tensor in named_stored(module, recurse))


def exact_ids(model: nn.Module) -> set[int]:
    """Those of the stored tensors whose bits are a code, which no ``precision`` may round."""
    parameters = list(model.parameters())
    packed = {id(each) for each in parameters if getattr(each, "quant_state", None) is not None}
    return packed | {id(part) for each in parameters for part in parts_of(each).values()}
