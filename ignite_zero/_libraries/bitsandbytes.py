"""What is particular to bitsandbytes' weights. A 4-bit one is sharded as its packed bytes.

Its scales are in an object of their own, ``quant_state``, which stays whole on every rank.
"""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn


def _is_instance(parameter: Tensor, class_name: str) -> bool:
    """Return whether a parameter is of a class of bitsandbytes, without importing that package."""
    classes = type(parameter).__mro__
    return any(cls.__name__ == class_name and cls.__module__.startswith("bitsandbytes.") for cls in classes)


def check(name: str, parameter: Any) -> None:
    """Raise if the parameter is one of bitsandbytes that cannot be sharded."""
    if _is_instance(parameter, "Int8Params") and not parameter.has_fp16_weights:
        raise ValueError(
            f"{name!r} is an Int8Params of bitsandbytes (load_in_8bit), whose layer takes the weight out of its "
            "parameter, so it cannot be sharded. Use load_in_4bit, or torchao's Int8WeightOnlyConfig."
        )
    if _is_instance(parameter, "Params4bit") and not (parameter.bnb_quantized or parameter.is_meta):
        raise ValueError(
            f"{name!r} is a Params4bit that is not quantised yet. bitsandbytes does that when the layer moves to a "
            "device, so call .to(device) on it first, or load the model with a quantization_config."
        )


def _quantised_layers(model: nn.Module) -> Iterator[Any]:
    return (module for module in model.modules() if _has_scales(module))


def _has_scales(module: nn.Module) -> bool:
    weight = dict(module.named_parameters(recurse=False)).get("weight")
    return getattr(weight, "quant_state", None) is not None


def keep_layout(model: nn.Module) -> None:
    """Stop the layers from rearranging their weights, as they do on some CPUs. A sharded weight could not follow."""
    for layer in _quantised_layers(model):
        if getattr(layer.weight.quant_state, "packing_format_for_cpu", False):
            layer.state_dict()  # this puts the usual layout back
        layer.support_avx512bf16_for_cpu = False


def install_bias_cast(module: nn.Module) -> None:
    """Have a 4-bit layer compute with a cast copy of its bias.

    Left to itself, the layer assigns ``bias.data`` in the dtype that it computes in, which a shard cannot follow.
    """
    if _has_scales(module) and getattr(module, "bias", None) is not None and hasattr(module, "compute_dtype"):
        module.register_forward_pre_hook(_shadow_bias)
        module.register_forward_hook(_unshadow_bias, always_call=True)


def _shadow_bias(layer: Any, args: tuple[Tensor, ...]) -> None:
    if args and not layer.compute_type_is_set:
        layer.set_compute_type(args[0])
        layer.compute_type_is_set = True
    dtype = layer.compute_dtype
    if dtype is None and args:
        dtype = args[0].dtype
    if dtype is not None and layer.bias.dtype != dtype:
        vars(layer)["bias"] = layer.bias.to(dtype)  # an attribute hides the parameter of the same name


def _unshadow_bias(layer: nn.Module, args: object, output: object) -> None:
    vars(layer).pop("bias", None)


def scales_of(model: nn.Module) -> list[object]:
    """Return the ``quant_state`` of each 4-bit layer."""
    return [layer.weight.quant_state for layer in _quantised_layers(model)]


def move_scales(model: nn.Module, move: Callable[[Tensor], Tensor]) -> None:
    """Replace each tensor in the layers' scales with ``move(tensor)``."""
    for layer in _quantised_layers(model):
        scales = layer.weight.quant_state
        for state in (scales, scales.state2):  # Under double quantisation, the scales have scales of their own.
            if state is not None:
                moved = {name: move(value) for name, value in vars(state).items() if torch.is_tensor(value)}
                vars(state).update(moved)


def load_scales(module: Any, state: dict[str, Any], prefix: str) -> None:
    """Take a layer's scales out of a state dict, and load them. bitsandbytes saves them, but does not load them."""
    if not _has_scales(module):
        return
    scales_prefix = f"{prefix}weight."
    keys = [key for key in state if key.startswith(scales_prefix)]
    if keys:
        saved = {key.removeprefix(scales_prefix): state.pop(key).clone() for key in keys}
        scales = type(module.weight.quant_state).from_dict(saved, module.weight.device)
        module.weight.quant_state = scales
        module.quant_state = scales
