"""Stand-ins for quantised layers and LoRA adapters. They have the real ones' tensors and temporaries, and no values."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

_BLOCK, _BLOCK_OF_SCALES = 64, 256  # bitsandbytes' defaults
_CODE_BYTES = 4 * (16 + 256 + 1)  # its two tables of values, and the offset of the scales


def _features(layer: nn.Module) -> tuple[int, int] | None:
    """The inputs and outputs of a linear layer. GPT-2 has a class of its own for them."""
    if isinstance(layer, nn.Linear | _Quantised):
        return layer.in_features, layer.out_features
    return tuple(layer.weight.shape) if type(layer).__name__ == "Conv1D" else None  # type: ignore[arg-type, return-value]


def _linear_layers(model: nn.Module) -> Iterator[tuple[str, nn.Module, tuple[int, int]]]:
    """All but the output head, and those whose owner reads their weight instead of calling them."""
    head = getattr(model, "get_output_embeddings", lambda: None)()
    read = {each.out_proj for each in model.modules() if isinstance(each, nn.MultiheadAttention)}
    for name, layer in list(model.named_modules()):
        if name and (features := _features(layer)) and layer is not head and layer not in read:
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
    for target in targets or [""] * (not layers):
        if not any(f".{name}".endswith(f".{target}") for name, _, _ in layers):
            names = ", ".join(sorted({name.rpartition(".")[2] for name, _, _ in layers})[:20]) or "none"
            raise ValueError(f"--lora finds no linear layer named {target!r}. Choose among the model's: {names}.")
    for name, layer, features in layers:
        if targets is None or any(f".{name}".endswith(f".{target}") for target in targets):
            model.set_submodule(name, _Adapted(layer, *features, rank))


class _Quantised(nn.Module):
    def __init__(self, in_features: int, out_features: int, bias: Tensor | None, form: str) -> None:
        super().__init__()
        self.in_features, self.out_features, self.bias = in_features, out_features, bias
        numel = in_features * out_features
        if form == "nf4":  # Its state is no parameter, so it stays whole on each rank.
            packed, state = -(-numel // 2), -(-numel // _BLOCK) + 4 * -(-numel // _BLOCK // _BLOCK_OF_SCALES)
            self.register_buffer("state", torch.empty(state + _CODE_BYTES, dtype=torch.uint8, device="meta"))
        else:  # a byte for each weight, and a scale and a zero point for each row
            packed = numel + 5 * out_features
        self.weight = nn.Parameter(torch.empty(packed, dtype=torch.uint8, device="meta"), requires_grad=False)
        self._unpacks_again = form == "nf4"

    def forward(self, inputs: Tensor) -> Tensor:
        def unpack() -> Tensor:
            return torch.empty(self.out_features, self.in_features, dtype=dtype, device="meta")

        dtype = inputs.dtype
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
