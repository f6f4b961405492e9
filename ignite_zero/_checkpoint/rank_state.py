"""Each rank's random generators, which go into the extras so that a run resumes exactly."""

import hashlib
import pickle
import random
from collections.abc import Sequence
from types import ModuleType
from typing import Any

import numpy
import torch
from torch import Tensor, nn

from ignite_zero._checkpoint.formats.archive import bytes_of
from ignite_zero._sharding.model import ShardedModel
from ignite_zero._tree import StateDict, leaves, rebuild

Generator = torch.Generator | random.Random | numpy.random.RandomState | numpy.random.Generator
_GLOBAL: dict[str, Generator | ModuleType] = {"torch": torch.default_generator, "python": random, "numpy": numpy.random}


def _generators() -> dict[str, tuple[ModuleType, torch.device]]:
    """The accelerator's devices that training draws from: those of the sharded models, or else the current one.

    Their keys do not depend on their indices, which may differ after a restart. An accelerator that is not in use yet
    is left out, since asking for its state would start it.
    """
    kind = torch.accelerator.current_accelerator()
    module = torch.get_device_module(kind) if kind else None
    if not (kind and module and hasattr(module, "get_rng_state") and getattr(module, "is_initialized", lambda: True)()):
        return {}
    devices = [device for device in ShardedModel.devices() if device.type == kind.type] or [torch.device(kind.type)]
    return {kind.type + f" {place}" * bool(place): (module, device) for place, device in enumerate(devices)}


def _packed(words: Sequence[int]) -> Tensor:
    return torch.from_numpy(numpy.array(words, dtype=numpy.int64))


def generator_state(generator: Generator | ModuleType) -> Any:
    """The state of a random generator, as tensors and plain values."""
    if isinstance(generator, torch.Generator):
        return generator.get_state()
    if generator is random or isinstance(generator, random.Random):
        version, words, gauss = generator.getstate()
        return version, _packed(words), gauss
    if isinstance(generator, numpy.random.Generator):
        state = generator.bit_generator.state
    else:
        state = generator.get_state(legacy=False)
    if "key" in state["state"] and state["bit_generator"] == "MT19937":
        state["state"]["key"] = _packed(state["state"]["key"])
    return rebuild(state, lambda _, leaf: leaf.tolist() if isinstance(leaf, numpy.ndarray) else leaf)


def set_generator_state(generator: Generator | ModuleType, state: Any) -> None:
    if isinstance(generator, torch.Generator):
        generator.set_state(state)
        return
    state = rebuild(state, lambda _, leaf: tuple(leaf.tolist()) if isinstance(leaf, Tensor) else leaf)
    if generator is random or isinstance(generator, random.Random):
        generator.setstate(tuple(state))
    elif isinstance(generator, numpy.random.Generator):
        generator.bit_generator.state = state
    else:
        generator.set_state(state)


def capture_random() -> StateDict:
    """The state of every global generator that training draws from."""
    state = {name: generator_state(generator) for name, generator in _GLOBAL.items()}
    return state | {key: module.get_rng_state(device) for key, (module, device) in _generators().items()}


def restore_random(state: StateDict) -> None:
    for name, generator in _GLOBAL.items():
        set_generator_state(generator, state[name])
    for key, (module, device) in _generators().items():
        if key in state:
            module.set_rng_state(state[key], device)


def unpack_buffers(module: nn.Module, packed: StateDict) -> None:
    """Restore a rank's buffers from format 1. One whose name, shape or dtype has changed since is left as it is."""
    live = dict(module.named_buffers())
    offset = 0
    for name, dtype, shape, nbytes in packed["layout"]:
        if name in live and _can_pack(live[name]) and _layout(live[name]) == (dtype, shape, nbytes):
            values = packed["bytes"][offset : offset + nbytes].clone().view(live[name].dtype)
            live[name].detach().copy_(values.view(shape))
        offset += nbytes


def _layout(buffer: Tensor) -> tuple[str, tuple[int, ...], int]:
    return str(buffer.dtype), tuple(buffer.shape), buffer.nbytes


def _can_pack(tensor: Tensor) -> bool:
    dense = type(tensor) is Tensor and tensor.layout == torch.strided
    return dense and not (tensor.is_meta or tensor.is_quantized) and tensor.numel() > 0


def fingerprint(state: object) -> int:
    """A number that stands for a small state, and is the same in every process."""
    summary = hashlib.blake2b(digest_size=7)
    for keys, leaf in leaves(state):
        summary.update(repr(keys).encode())
        if isinstance(leaf, Tensor) and leaf.layout == torch.strided:
            dense = leaf.detach().cpu().contiguous()
            summary.update(repr((leaf.dtype, leaf.shape)).encode())
            summary.update(bytes_of(dense))
        else:
            summary.update(_pickled(leaf))
    return int.from_bytes(summary.digest(), "little")


def _pickled(leaf: object) -> bytes:
    try:
        return pickle.dumps(leaf)
    except Exception:  # Whatever it is, no checkpoint can hold it.
        return b""
