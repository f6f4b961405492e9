"""The planner behind ``stage="auto"``: a pure function of sizes, which ``ignite-zero estimate`` calls too.

It settles what cannot change once the model is sharded: the stage, the sharding groups, and where the state begins.
What stays gathered, and how many blocks are recomputed, depends on activations that are unknown at that time. Those
take the room that the state leaves, as the memory pool measures it in each step. Nothing depends on a clock.
"""

import dataclasses
import math
from collections.abc import Collection, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ignite_zero._config import PRECISIONS, ZeroConfig
from ignite_zero._sizes import format_bytes

# Shares of the device's room.
_FOR_ALL_STATE = 0.8
_FOR_WEIGHTS = 0.65  # Weights are on the device in the first forward, before anything is known of its activations.
_FOR_STATE_IN_A_SMALLER_GROUP = 0.35  # A smaller sharding group must leave room to keep the weights gathered.
_FOR_A_REPLICATED_BASE = 0.5
_FOR_PERSISTENT = 0.01  # parameters, which can never be evicted
_USABLE = 0.9  # A model that needs more than this, even with all state offloaded, is refused.

_ADAPTER_SHARE = 1 / 20  # Up to this ratio of trained to frozen bytes, as with LoRA, the base may be replicated.
_BUFFERS = 4  # copies of the largest parameter: in use, on its way, its gradient, and that gradient in transit


class ModelSizes(NamedTuple):
    """Bytes of the whole model.

    Args:
        trained: the trained weights in full precision, and so also their gradient.
        rounded: the 16-bit copy of those, under ``precision``.
        frozen: the other weights, as modules compute with them.
        largest: the largest parameter, as modules compute with it.
        states: the optimizer's state, as a multiple of ``trained``.
    """

    trained: int
    rounded: int
    frozen: int
    largest: int
    states: float


class Machine(NamedTuple):
    """The ranks, and the bytes that the one with the least room has.

    Args:
        ranks_in_a_host: equal to ``ranks`` unless the hosts hold equal runs of consecutive ranks.
        device_room: what the device has free for this model and its activations. On CPU ranks, that of the host.
        device_budget: what ``device_memory`` leaves for this model.
        host_room: what the host has free for state, beside ``device_room``.
    """

    ranks: int
    ranks_in_a_host: int
    on_cpu: bool
    device_room: float
    device_budget: float
    host_room: float


class Choice(NamedTuple):
    """The settings in force, the ones that the user gave, and by a setting's name why the planner chose its value."""

    config: ZeroConfig
    requested: ZeroConfig
    reasons: dict[str, str]

    @property
    def is_automatic(self) -> bool:
        return self.requested.stage == "auto"


def sizes_of(parameters: Iterable[Tensor], trained: Collection[int], states: float, config: ZeroConfig) -> ModelSizes:
    """Return the sizes of a model. ``trained`` has the ids of the parameters that an optimizer steps."""
    trained_bytes = 0
    rounded_bytes = 0
    frozen_bytes = 0
    largest = 0
    for parameter in parameters:
        is_lowered = config.precision is not None and parameter.is_floating_point()
        dtype = PRECISIONS[str(config.precision)] if is_lowered else parameter.dtype
        nbytes = parameter.numel() * dtype.itemsize
        largest = max(largest, nbytes)
        if id(parameter) not in trained:
            frozen_bytes += nbytes
        elif is_lowered:
            trained_bytes += parameter.numel() * torch.float32.itemsize
            rounded_bytes += nbytes
        else:
            trained_bytes += nbytes
    return ModelSizes(trained_bytes, rounded_bytes, frozen_bytes, largest, states)


def choose(requested: ZeroConfig, sizes: ModelSizes, machine: Machine) -> Choice:
    """Return the fastest settings that fit. Those that the user has given are kept.

    Raises:
        MemoryError: if nothing fits.
    """
    settings: dict[str, Any] = {"stage": 3}
    reasons = {"stage": "With its weights kept gathered it moves no more than stage 2, and it can give them up."}

    shards = requested.shard_size
    if shards is None:
        shards, reasons["shard_size"] = _choose_group(requested, sizes, machine)
        settings["shard_size"] = shards if shards < machine.ranks else None

    if requested.max_live_parameters is None and not requested.lockstep:
        settings["max_live_parameters"] = "auto"
        reasons["max_live_parameters"] = "Weights stay gathered in the room that state and activations leave."

    room = min(machine.device_room, machine.device_budget)
    most_persistent = _FOR_PERSISTENT * room / torch.float32.itemsize
    if most_persistent < requested.model_persistence_threshold == ZeroConfig.model_persistence_threshold:
        # A power of two, so that a slightly different room gives the same chunks.
        settings["model_persistence_threshold"] = 2 ** int(math.log2(max(most_persistent, 1)))
        reasons["model_persistence_threshold"] = "Small parameters stay whole only in a small share of the device."

    state = _state_on_device(requested, sizes, machine, shards)
    sizes_text = f"A rank's state is {format_bytes(state)}"
    if room < math.inf:
        sizes_text += f", and the device has {format_bytes(room)} free"
    fits = _fits_the_device(requested, sizes, machine, shards, _FOR_ALL_STATE)
    for name in ("offload_optimizer", "offload_params"):
        if getattr(requested, name) is not None:
            continue
        if fits:
            reasons[name] = f"{sizes_text}. State leaves the device only if a step needs its room."
        else:
            settings[name] = "auto"
            reasons[name] = f"{sizes_text}. State starts on the host, and moves to the device as far as it fits."
    if not (fits or machine.on_cpu):  # on CPU ranks, the budgets are the only limit and make their own check
        _check_room(requested, sizes, machine, shards)
    return Choice(dataclasses.replace(requested, **settings), requested, reasons)


def _choose_group(requested: ZeroConfig, sizes: ModelSizes, machine: Machine) -> tuple[int, str]:
    """Return the number of ranks that share one copy of the model, and the reason."""
    has_adapters = 0 < sizes.trained <= _ADAPTER_SHARE * sizes.frozen
    if has_adapters and machine.ranks > 1 and _fits_the_device(requested, sizes, machine, 1, _FOR_A_REPLICATED_BASE):
        return 1, "Nearly all weights are frozen and fit each device, so only the few gradients travel."
    for shards in range(machine.ranks_in_a_host, machine.ranks, machine.ranks_in_a_host):
        divides = machine.ranks % shards == 0
        if divides and _fits_the_device(requested, sizes, machine, shards, _FOR_STATE_IN_A_SMALLER_GROUP):
            return shards, f"The state fits on {shards} ranks, so only shards of gradients leave those."
    if machine.ranks_in_a_host < machine.ranks:
        return machine.ranks, "A smaller group would leave too little room on each device."
    return machine.ranks, "All ranks share one copy, which takes the least memory."


def _weights_on_device(config: ZeroConfig, sizes: ModelSizes, machine: Machine, shards: int) -> float:
    """Return a rank's bytes of weights and masters, without those that the user has offloaded."""
    if config.offload_params:
        return 0
    if config.offload_optimizer:  # the masters go with the optimizer
        return ((sizes.rounded or sizes.trained) + sizes.frozen) / shards
    keeps_rounded = shards == 1 or machine.on_cpu  # see Note [Masters]
    rounded = sizes.rounded if keeps_rounded else 0
    return (sizes.trained + rounded + sizes.frozen) / shards


def _state_on_device(config: ZeroConfig, sizes: ModelSizes, machine: Machine, shards: int) -> float:
    """Return a rank's bytes of weights, gradients and optimizer state, without those that the user has offloaded."""
    weights = _weights_on_device(config, sizes, machine, shards)
    if config.offload_optimizer:
        return weights
    return weights + sizes.trained * (1 + sizes.states) / shards


def _fits_the_device(config: ZeroConfig, sizes: ModelSizes, machine: Machine, shards: int, share: float) -> bool:
    """Return whether the state and its buffers take at most ``share`` of the device."""
    buffers = _BUFFERS * sizes.largest
    state = _state_on_device(config, sizes, machine, shards) + buffers
    weights = _weights_on_device(config, sizes, machine, shards) + buffers
    within_budget = state <= machine.device_budget * share / _FOR_ALL_STATE  # a budget need not hold activations
    return within_budget and state <= share * machine.device_room and weights <= _FOR_WEIGHTS * machine.device_room


def _check_room(config: ZeroConfig, sizes: ModelSizes, machine: Machine, shards: int) -> None:
    """Raise if the model would not fit even with all of its state offloaded."""
    device = min(_USABLE * machine.device_room, machine.device_budget)
    least = sizes.largest * (2 if sizes.trained else 1)  # the parameter, and its gradient
    if least > device:
        cure = "Use larger devices, or split that layer" if config.precision else "Set precision='bf16'"
        raise MemoryError(
            f"The largest parameter needs {format_bytes(least)} on the device while it is used, which is "
            f"{format_bytes(least - device)} more than there is. {cure}."
        )
    state = (sizes.trained * (2 + sizes.states) + sizes.rounded + sizes.frozen) / shards
    lacking = state + least - device - machine.host_room
    if lacking > 0 and config.offload_dir is None:
        raise MemoryError(
            f"A rank's state is {format_bytes(state)}, which is {format_bytes(lacking)} more than its device and its "
            "share of the host hold together. Set offload_dir to a folder on a fast disk, or use more hosts."
        )
