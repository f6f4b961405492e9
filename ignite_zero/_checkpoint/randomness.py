"""The state of every random generator that training draws from, as tensors and plain values."""

from __future__ import annotations

import random
from collections.abc import Mapping
from typing import Any

import numpy
import torch


def _accelerator() -> tuple[str, Any] | None:
    """Only one that is in use already, since asking for its state would start it."""
    device = torch.accelerator.current_accelerator()
    module = torch.get_device_module(device) if device else None
    in_use = hasattr(module, "get_rng_state") and getattr(module, "is_initialized", lambda: True)()
    return (device.type, module) if device and in_use else None


def _packed(words: Any) -> torch.Tensor:
    return torch.from_numpy(numpy.array(words, dtype=numpy.int64))


def capture() -> dict[str, Any]:
    version, words, gauss = random.getstate()
    state = {"torch": torch.get_rng_state(), "python": (version, _packed(words), gauss)}
    legacy: Any = numpy.random.get_state(legacy=False)
    if "key" in legacy["state"]:
        legacy["state"]["key"] = _packed(legacy["state"]["key"])
    state["numpy"] = legacy
    if accelerator := _accelerator():
        state[accelerator[0]] = accelerator[1].get_rng_state()
    return state


def restore(state: Mapping[str, Any]) -> None:
    torch.set_rng_state(state["torch"])
    version, words, gauss = state["python"]
    random.setstate((version, tuple(words.tolist()), gauss))
    inner = {key: value.tolist() if key == "key" else value for key, value in state["numpy"]["state"].items()}
    numpy.random.set_state({**state["numpy"], "state": inner})
    if (accelerator := _accelerator()) and accelerator[0] in state:
        accelerator[1].set_rng_state(state[accelerator[0]])
