"""Stand-ins for quantised layers and LoRA adapters. They have the real ones' tensors and temporaries, and no values."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

_WEIGHTS_PER_SCALE = 64  # bitsandbytes' default
_SCALES_PER_SECOND_SCALE = 256  # Double quantisation keeps each scale in a byte, and an fp32 scale for this many.
_CODE_BYTES = 4 * (16 + 256 + 1)  # bitsandbytes' two tables of values, and the offset of the scales


def _features(layer: nn.Module) -> tuple[int, int] | None:
    """Return the numbers of inputs and outputs of a linear layer, or ``None`` for another module."""
    if isinstance(layer, nn.Linear | _Quantised):
        return layer.in_features, layer.out_features
    if type(layer).__name__ == "Conv1D":  # GPT-2's linear layer, whose weight is transposed
        inputs, outputs = layer.get_parameter("weight").shape
        return inputs, outputs
    return None


def _linear_layers(model: nn.Module) -> Iterator[tuple[str, nn.Module, tuple[int, int]]]:
    """Yield the linear layers, except the output head and any whose owner reads their weight and never calls them."""
    head = getattr(model, "get_output_embeddings", lambda: None)()
    never_called = {module.out_proj for module in model.modules() if isinstance(module, nn.MultiheadAttention)}
    for name, layer in list(model.named_modules()):
        if not name or layer is head or layer in never_called:
            continue
        features = _features(layer)
        if features:
            yield name, layer, features


def quantise(model: nn.Module, form: str) -> None:
    layers = list(_linear_layers(model))
    if not layers:
        raise ValueError("--quantize finds no linear layer in the model. Leave it out.")
    for name, layer, features in layers:
        model.set_submodule(name, _Quantised(*features, getattr(layer, "bias", None), form))


def add_adapters(model: nn.Module, rank: int, targets: list[str] | None) -> None:
    """Freeze the model, and add trainable adapters to the layers whose names end in one of ``targets``."""
    model.requires_grad_(False)
    layers = list(_linear_layers(model))
    if not layers:
        raise ValueError("--lora finds no linear layer in the model. Leave it out.")
    for target in targets or ():
        if not any(_is_named(name, target) for name, _, _ in layers):
            names = ", ".join(sorted({name.rpartition(".")[2] for name, _, _ in layers})[:20])
            raise ValueError(f"--lora finds no linear layer named {target!r}. Choose among the model's: {names}.")
    for name, layer, features in layers:
        if targets is None or any(_is_named(name, target) for target in targets):
            model.set_submodule(name, _Adapted(layer, *features, rank))


def _is_named(name: str, target: str) -> bool:
    return name == target or name.endswith(f".{target}")


class _Quantised(nn.Module):
    def __init__(self, in_features: int, out_features: int, bias: Tensor | None, form: str) -> None:
        super().__init__()
        self.in_features = in_features
        self.out_features = out_features
        self.bias = bias
        numel = in_features * out_features
        if form == "nf4":
            packed = math.ceil(numel / 2)
            scales = math.ceil(numel / _WEIGHTS_PER_SCALE)
            state_bytes = scales + 4 * math.ceil(scales / _SCALES_PER_SECOND_SCALE) + _CODE_BYTES
            # The scales are no parameter, so they stay whole on each rank.
            self.register_buffer("state", torch.empty(state_bytes, dtype=torch.uint8, device="meta"))
        else:  # a byte for each weight, and a scale and a zero point for each row
            packed = numel + 5 * out_features
        self.weight = nn.Parameter(torch.empty(packed, dtype=torch.uint8, device="meta"), requires_grad=False)
        self._unpacks_again = form == "nf4"

    def forward(self, inputs: Tensor) -> Tensor:
        dtype = inputs.dtype  # If `unpack` referred to the inputs, autograd would seem to keep them.

        def unpack() -> Tensor:
            return torch.empty(self.out_features, self.in_features, dtype=dtype, device="meta")

        outputs = _UnpackTwice.apply(inputs, unpack) if self._unpacks_again else inputs @ unpack().T
        return outputs if self.bias is None else outputs + self.bias


class _UnpackTwice(torch.autograd.Function):
    """bitsandbytes unpacks a weight again for backward, where torchao lets autograd keep it."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, unpack: Callable[[], Tensor]) -> Tensor:
        ctx.unpack = unpack
        return inputs @ unpack().T

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:  # type: ignore[override]
        return gradient @ ctx.unpack(), None


class _Adapted(nn.Module):
    def __init__(self, base: nn.Module, in_features: int, out_features: int, rank: int) -> None:
        super().__init__()
        self.base_layer = base
        self.lora_A = nn.Linear(in_features, rank, bias=False, device="meta")
        self.lora_B = nn.Linear(rank, out_features, bias=False, device="meta")

    @property
    def weight(self) -> object:
        return self.base_layer.weight

    def forward(self, inputs: Tensor) -> Tensor:
        return self.base_layer(inputs) + self.lora_B(self.lora_A(inputs)) * 2.0
