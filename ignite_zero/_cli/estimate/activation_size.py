"""The memory that autograd takes in a step, found by running the model on the meta device and counting its tensors."""

import contextlib
import copy
import functools
import weakref
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from ignite_zero import _torch
from ignite_zero._cli.pretrained import first_line
from ignite_zero._sharding.footprint import Stretch
from ignite_zero._sharding.layout import is_callable, keeps_fp32
from ignite_zero._torch import Args, Kwargs, Result


class Batch(NamedTuple):
    """What one rank computes at a time.

    Args:
        shape: of the input, with the samples first.
        tokens: whether the input is token ids, and not floating-point values.
        fused_attention: whether attention runs in a kernel that keeps no matrix of scores.
    """

    shape: tuple[int, ...]
    tokens: bool
    recompute: bool
    fused_attention: bool


def trace(model: nn.Module, batch: Batch, dtype: torch.dtype | None) -> list[Stretch]:
    """Return the memory of a forward and a backward, cut at each gradient. ``dtype`` is that of ``precision``."""
    model = copy.deepcopy(model).to("meta").train()
    counter = _Counter()
    if dtype is not None:
        _cast(model, dtype)
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            parameter.register_post_accumulate_grad_hook(functools.partial(counter.take_gradient, name))
    if batch.recompute:
        _recompute(model)
    counter.known = {_torch.storage_id(tensor) for tensor in (*model.parameters(), *model.buffers())}
    attention = mock.patch.object(nn.functional, "scaled_dot_product_attention", _fused_attention)
    try:
        with attention if batch.fused_attention else contextlib.nullcontext(), counter:
            with torch.device("meta"):
                loss = _loss(model, batch)
            counter.cut(None)
            loss.backward()
    except Exception as error:
        raise ValueError(
            f"The model cannot run on the meta device with an input of shape {batch.shape} ({first_line(error)}). "
            "Check --length or --sample-shape, or give the size of the activations with --activations instead."
        ) from error
    counter.cut(None)
    return counter.stretches


def _cast(model: nn.Module, dtype: torch.dtype) -> None:
    """Give each parameter the dtype that it computes in under ``precision``."""
    for module in model.modules():
        if keeps_fp32(module):
            continue
        for parameter in module.parameters(recurse=False):
            if parameter.is_floating_point():
                parameter.data = parameter.data.to(dtype)


def _loss(model: nn.Module, batch: Batch) -> Tensor:
    """Return a language model's own loss, the cross-entropy of other logits of tokens, or else a mean."""
    dtypes = (weight.dtype for weight in model.parameters() if weight.is_floating_point())
    float_dtype = next(dtypes, torch.float32)
    inputs = torch.empty(batch.shape, dtype=torch.long if batch.tokens else float_dtype)
    if batch.tokens and getattr(model, "get_output_embeddings", lambda: None)() is not None:
        cache = {"use_cache": False} if hasattr(getattr(model, "config", None), "use_cache") else {}
        return model(input_ids=inputs, labels=inputs, **cache).loss
    outputs = model(inputs)
    first = next(iter(outputs.values() if isinstance(outputs, Mapping) else _torch.tree_leaves(outputs)))
    if batch.tokens and first.dim() == 3 and not isinstance(outputs, Mapping):
        return nn.functional.cross_entropy(first.flatten(0, 1).float(), inputs.flatten())
    return first.float().mean()


def _recompute(model: nn.Module) -> None:
    layers = list(_layers(model))
    if not layers:
        raise ValueError("--recompute finds no layers in a ModuleList or Sequential. Leave it out.")
    for layer in layers:
        layer.forward = functools.partial(checkpoint, layer.forward, use_reentrant=False)


def _layers(parent: nn.Module) -> Iterator[nn.Module]:
    """Yield the outermost modules that stand in a list and have modules of their own."""
    for child in parent.children():
        if isinstance(parent, nn.ModuleList | nn.Sequential) and is_callable(child) and list(child.children()):
            yield child
        else:
            yield from _layers(child)


class _Counter(_torch.DispatchMode):
    """Counts the bytes of each storage that an operator makes, until it is freed."""

    def __init__(self) -> None:
        super().__init__()
        self.known: set[int] = set()  # the storages that are counted already, or never are
        self.stretches: list[Stretch] = []
        self._held = 0
        self._peak = 0
        self._true: set[int] = set()  # the storages of results of `all`, which are read as true

    def __torch_dispatch__(
        self, func: _torch.Operator, types: object, args: Args = (), kwargs: Kwargs | None = None
    ) -> Result:
        if func is _torch.READ_SCALAR and args[0].is_meta:
            return self._assumed_value(args[0])
        result = func(*args, **(kwargs or {}))
        for tensor in _torch.tree_leaves(result):
            if not (isinstance(tensor, Tensor) and tensor.is_meta):
                continue
            key = _torch.storage_id(tensor)
            if key not in self.known:
                storage = tensor.untyped_storage()
                self.known.add(key)
                self._held += storage.nbytes()
                weakref.finalize(storage, self._free, key, storage.nbytes())
                if func.overloadpacket is torch.ops.aten.all:
                    self._true.add(key)
        self._peak = max(self._peak, self._held)
        return result

    def _assumed_value(self, scalar: Tensor) -> bool | float:
        """Return a value for a tensor that has none.

        Models ask whether all of a mask is ordinary, or whether any of it is special. Assume the ordinary.
        """
        if scalar.dtype == torch.bool:
            return _torch.storage_id(scalar) in self._true
        return 0.0 if scalar.is_floating_point() else 0

    def _free(self, key: int, nbytes: int) -> None:
        self.known.discard(key)
        self._true.discard(key)
        self._held -= nbytes

    def take_gradient(self, name: str, parameter: Tensor) -> None:
        parameter.grad = None
        self.cut(name)

    def cut(self, name: str | None) -> None:
        """End the present stretch, at the gradient of the parameter ``name`` or at the end of a pass."""
        self.stretches.append(Stretch(self._peak, self._held, name))
        self._peak = self._held


def _fused_attention(
    query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor | None = None, *_: float, **__: float | None
) -> Tensor:
    additive = attn_mask.to(query.dtype) if attn_mask is not None else None
    return _FusedAttention.apply(query, key, value, additive)


class _FusedAttention(torch.autograd.Function):
    """What a GPU's kernels keep and return. On the meta device torch would use plain products."""

    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> Tensor:
        output = _heads_inside(query, (*query.shape[:-1], value.shape[-1]))
        ctx.save_for_backward(query, key, value, mask, output, query.new_empty(query.shape[:-1], dtype=torch.float32))
        return output

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        gradients = [_heads_inside(tensor, tensor.shape) for tensor in ctx.saved_tensors[:3]]  # query, key and value
        return *gradients, None


def _heads_inside(like: Tensor, shape: tuple[int, ...]) -> Tensor:
    """Return a tensor of (batch, heads, tokens, width) that lies in memory as (batch, tokens, heads, width)."""
    if len(shape) != 4:
        return like.new_empty(shape)
    return like.new_empty(shape[0], shape[2], shape[1], shape[3]).transpose(1, 2)
