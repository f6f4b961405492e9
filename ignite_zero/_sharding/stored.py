"""The tensors that a model's weights are stored in. These tensors are what is sharded.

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
    """Return by name the tensors that a wrapper holds directly. They may be wrappers themselves."""
    names = wrapper.__tensor_flatten__()[0]
    return {name: getattr(wrapper, name) for name in names}


def parts_of(tensor: Tensor) -> dict[str, Tensor]:
    """Return a tensor's parts by dotted name, through wrappers within wrappers. An ordinary tensor has none."""
    if not is_wrapper_class(type(tensor)):
        return {}
    found: dict[str, Tensor] = {}
    for name, part in own_parts(tensor).items():
        inner_parts = parts_of(part)
        for key, inner in inner_parts.items():
            found[f"{name}.{key}"] = inner
        if not inner_parts:
            found[name] = part
    return found


def tables_of(wrapper: Tensor) -> list[dict[str, Tensor | None]]:
    """Return the ``__dict__`` of a wrapper and of each wrapper within it. Together they hold its parts."""
    tables = [vars(wrapper)]
    for part in own_parts(wrapper).values():
        if is_wrapper_class(type(part)):
            tables += tables_of(part)
    return tables


def assembler(wrapper: Any) -> Callable[[dict[str, Tensor]], Tensor]:
    """Return a function that builds a wrapper like this one around other parts. The function holds no tensor."""
    cls = type(wrapper)
    context = wrapper.__tensor_flatten__()[1]
    shape = wrapper.shape
    strides = wrapper.stride()
    return lambda parts: cls.__tensor_unflatten__(parts, context, shape, strides)


def with_parts(tensor: Tensor, change: Callable[[Tensor], Tensor]) -> Tensor:
    """Return ``change(tensor)``, or for a wrapper a new wrapper around its changed parts, on their device."""
    if not is_wrapper_class(type(tensor)):
        return change(tensor)
    parts = {name: with_parts(part, change) for name, part in own_parts(tensor).items()}
    return _torch.set_device_of_wrapper(assembler(tensor)(parts), next(iter(parts.values())).device)


def named_stored(module: nn.Module, recurse: bool = True) -> Iterator[tuple[str, Tensor]]:
    """Yield ``named_parameters()``, with the parts of each wrapper in its place."""
    for name, parameter in module.named_parameters(recurse=recurse):
        parts = parts_of(parameter)
        for key, part in parts.items():
            yield f"{name}.{key}", part
        if not parts:
            yield name, parameter


def stored(module: nn.Module, recurse: bool = True) -> Iterator[Tensor]:
    """Yield ``parameters()``, with the parts of each wrapper in its place."""
    return (tensor for _, tensor in named_stored(module, recurse))


def exact_ids(model: nn.Module) -> set[int]:
    """Return the ids of the stored tensors whose bits are a code, which no ``precision`` may round."""
    ids = set()
    for parameter in model.parameters():
        if getattr(parameter, "quant_state", None) is not None:  # packed by bitsandbytes
            ids.add(id(parameter))
        ids.update(map(id, parts_of(parameter).values()))
    return ids
