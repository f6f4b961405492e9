"""What the extras hold for each rank so that a run resumes exactly: its random generators, and in format 1 buffers."""

import random
from collections.abc import Sequence
from types import ModuleType
from typing import Any

import numpy
import torch
from torch import Tensor, nn

from ignite_zero._sharding.model import ShardedModel
from ignite_zero._tree import StateDict, rebuild

Generator = torch.Generator | random.Random | numpy.random.RandomState | numpy.random.Generator
_GLOBAL_GENERATORS: dict[str, Generator | ModuleType] = {
    "torch": torch.default_generator,
    "python": random,
    "numpy": numpy.random,
}


def _accelerators() -> dict[str, tuple[ModuleType, torch.device]]:
    """Return the devices that training draws from, each with its module, such as ``torch.cuda``.

    They are those of the sharded models, or else the current one. Their keys are "cuda", "cuda 1" and so on, whatever
    their indices, which may differ after a restart.
    """
    accelerator = torch.accelerator.current_accelerator()
    if accelerator is None:
        return {}
    module = torch.get_device_module(accelerator)
    is_in_use = not hasattr(module, "is_initialized") or module.is_initialized()
    if not is_in_use or not hasattr(module, "get_rng_state"):  # Asking for the state would start the accelerator.
        return {}
    devices = [device for device in ShardedModel.devices() if device.type == accelerator.type]
    found = {}
    for number, device in enumerate(devices or [torch.device(accelerator.type)]):
        key = accelerator.type if number == 0 else f"{accelerator.type} {number}"
        found[key] = (module, device)
    return found


def _packed(words: Sequence[int]) -> Tensor:
    """Return the 624 words of a Mersenne Twister as a tensor, which is far quicker to save than a list."""
    return torch.from_numpy(numpy.array(words, dtype=numpy.int64))


def generator_state(generator: Generator | ModuleType) -> Any:
    """Return the state of a random generator, as tensors and plain values."""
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
    """Put a generator into a state from ``generator_state``."""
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
    """Return the state of every global generator that training draws from."""
    state = {name: generator_state(generator) for name, generator in _GLOBAL_GENERATORS.items()}
    for key, (module, device) in _accelerators().items():
        state[key] = module.get_rng_state(device)
    return state


def restore_random(state: StateDict) -> None:
    """Put the global generators into a state from ``capture_random``."""
    for name, generator in _GLOBAL_GENERATORS.items():
        set_generator_state(generator, state[name])
    for key, (module, device) in _accelerators().items():
        if key in state:
            module.set_rng_state(state[key], device)


def unpack_buffers(module: nn.Module, packed: StateDict) -> None:
    """Restore a rank's buffers from format 1. One whose name, shape or dtype has changed since is left as it is."""
    buffers = dict(module.named_buffers())
    offset = 0
    for name, dtype, shape, nbytes in packed["layout"]:
        buffer = buffers.get(name)
        if buffer is not None and _can_pack(buffer) and _layout(buffer) == (dtype, shape, nbytes):
            values = packed["bytes"][offset : offset + nbytes].clone().view(buffer.dtype)
            buffer.detach().copy_(values.view(shape))
        offset += nbytes


def _layout(buffer: Tensor) -> tuple[str, tuple[int, ...], int]:
    return str(buffer.dtype), tuple(buffer.shape), buffer.nbytes


def _can_pack(tensor: Tensor) -> bool:
    dense = type(tensor) is Tensor and tensor.layout == torch.strided
    return dense and not (tensor.is_meta or tensor.is_quantized) and tensor.numel() > 0
