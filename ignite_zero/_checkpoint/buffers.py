"""A model's state holds the saving rank's buffers. The others' go into the extras, so that a run can resume exactly."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn


def pack(module: nn.Module, state: Mapping[str, Any], limit: int) -> dict[str, Any] | None:
    """The saved buffers as one run of bytes, which is far quicker to send than many tensors. Too large: ``None``."""
    found = {name: each for name, each in module.named_buffers() if name in state and _is_plain(each)}
    if not found or sum(each.nbytes for each in found.values()) > limit:
        return None
    pieces = [each.detach().contiguous().view(-1).view(torch.uint8).cpu() for each in found.values()]
    return {"layout": _layout(found), "bytes": torch.cat(pieces)}


def unpack(module: nn.Module, packed: Mapping[str, Any]) -> None:
    """A buffer that has changed its name, shape or dtype since keeps the value that was loaded into it."""
    live, position = dict(module.named_buffers()), 0
    for name, dtype, shape, nbytes in packed["layout"]:
        if name in live and _is_plain(live[name]) and _layout({name: live[name]}) == [(name, dtype, shape, nbytes)]:
            values = packed["bytes"][position : position + nbytes].clone().view(live[name].dtype)
            live[name].detach().copy_(values.view(shape))
        position += nbytes


def _layout(buffers: Mapping[str, Tensor]) -> list[tuple[str, str, tuple[int, ...], int]]:
    return [(name, str(each.dtype), tuple(each.shape), each.nbytes) for name, each in buffers.items()]


def _is_plain(tensor: Tensor) -> bool:
    dense = type(tensor) is Tensor and tensor.layout == torch.strided
    return dense and not (tensor.is_meta or tensor.is_quantized) and tensor.numel() > 0
