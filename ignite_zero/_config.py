"""The settings, and every check that needs no model."""

from __future__ import annotations

import dataclasses
import difflib
import math
import numbers
import os
from collections.abc import Collection, Mapping
from typing import Any, TypeGuard

import torch
import torch.distributed as dist

from ignite_zero._deepspeed import Section, read_settings
from ignite_zero._sizes import SoftCap, parse_bytes

PRECISIONS = {"bf16": torch.bfloat16, "fp16": torch.float16}
_PLACEMENTS = (None, "cpu", "disk", "auto")
Setting = float | str | os.PathLike[str] | torch.device | dist.ProcessGroup | Collection[str | type] | None
# The settings that concern only ``step()``, and so may differ between the optimizers of one model.
OF_THE_STEP = ("max_grad_norm", "skip_nonfinite", "optimizer_sharding")


@dataclasses.dataclass(frozen=True, kw_only=True)
class ZeroConfig:
    """How a model is sharded and where its state lives. Every rank must use the same settings.

    Args:
        stage: 1 shards optimizer state, 2 also gradients, 3 also weights. ``"auto"`` chooses the stage, ``shard_size``,
            the offloads and what stays gathered, to be as fast as fits. Settings that you give are kept.
        recompute: activation checkpointing without an edit of the model. ``True`` for every block, and ``"auto"`` for
            as few as fit.
        precision: ``"bf16"`` or ``"fp16"`` compute over fp32 masters. Parameters keep their own dtype.
        fp32_modules: names or classes of modules that compute in fp32 under ``precision``. By default those that a
            transformers model declares in ``_keep_in_fp32_modules_strict``.
        loss_scale: ``"dynamic"`` or a fixed number; fp16 only.
        max_grad_norm: clip to this, inside ``step()``, the norm of the optimizer's gradients over its process group.
        skip_nonfinite: skip, on all ranks, a step in which any gradient holds a NaN or an infinity.
        optimizer_sharding: states what the optimizer needs: ``"elementwise"``, ``"per_tensor"``, or
            ``"replicated"`` for all tensors on every rank. ``"auto"`` goes by its class, or follows its step.
        max_live_parameters: cap, in elements, on gathered stage-3 weights. By default a few chunks. Under a large
            cap, weights stay gathered from one pass to the next. ``"auto"`` keeps them while the device has room.
        param_persistence_threshold: at stage 3, a parameter of at most this many elements stays whole.
        model_persistence_threshold: cap on the total of those.
        chunk_size: target elements in a chunk. By default chosen from the model's size.
        offload_optimizer: ``"cpu"``, ``"disk"`` or ``"auto"`` for optimizer state, masters and gradients.
        offload_params: the same for stage-3 weights.
        offload_activations: keep saved activations on the host until backward.
        offload_dir: the folder for state on disk.
        device_memory: bound on the library's device bytes in a rank; a number or text such as ``"20GiB"``.
        host_memory: the same for host memory.
        broadcast_buffers: which buffers follow rank 0's at each step: all, none, or by default running statistics.
        shard_size: ranks in one sharding group; the groups replicate each other.
        lockstep: states that all ranks run the same layers, so that they need not check before each transfer.
        shared_memory: CPU ranks on one host may exchange through shared memory.
        device: the compute device. By default the GPU that the model is on or the script has selected, or else the CPU.
        process_group: the ranks that train together; by default the world.
        timeout: seconds to wait for a missing rank; by default a little under the process group's.

    Examples:
        >>> ZeroConfig(stage=3, host_memory="2KiB").host_memory
        2048
    """

    stage: int | str = 2
    recompute: bool | str = False
    precision: str | None = None
    fp32_modules: Collection[str | type] | None = None
    loss_scale: float | str = "dynamic"
    max_grad_norm: float | None = None
    skip_nonfinite: bool = False
    optimizer_sharding: str = "auto"
    max_live_parameters: int | str | None = None
    param_persistence_threshold: int = 100_000
    model_persistence_threshold: int = 10_000_000
    chunk_size: int | None = None
    offload_optimizer: str | None = None
    offload_params: str | None = None
    offload_activations: bool = False
    offload_dir: str | os.PathLike[str] | None = None
    device_memory: int | str | None = None
    host_memory: int | str | None = None
    broadcast_buffers: bool | None = None
    shard_size: int | None = None
    lockstep: bool = False
    shared_memory: bool = True
    device: torch.device | str | int | None = None
    process_group: dist.ProcessGroup | None = None
    timeout: float | None = None

    def __post_init__(self) -> None:
        _check_choices(self)
        for name, value in _normalised(self).items():
            object.__setattr__(self, name, value)
        _check_together(self)

    @classmethod
    def from_deepspeed(cls, source: str | os.PathLike[str] | Section) -> ZeroConfig:
        """Read a DeepSpeed configuration: the path of a ``ds_config.json``, or its content as a dict.

        Keys that have no meaning here are listed in one warning.
        """
        return cls(**read_settings(source))


def merge(config: ZeroConfig | None, settings: Mapping[str, Any], default: ZeroConfig) -> ZeroConfig:
    """Return ``config``, or else ``default``, with ``settings`` on top."""
    if config is not None and not isinstance(config, ZeroConfig):
        raise TypeError(
            f"config must be a ZeroConfig, not {type(config).__name__}. Pass settings by name, as in stage=3, "
            "or read a DeepSpeed configuration with ZeroConfig.from_deepspeed."
        )
    known = [field.name for field in dataclasses.fields(ZeroConfig)]
    for name in settings:
        if name not in known:
            close = difflib.get_close_matches(name, known, n=1)
            cure = f"Did you mean {close[0]!r}?" if close else f"The settings are: {', '.join(known)}."
            raise TypeError(f"There is no setting {name!r}. {cure}")
    return dataclasses.replace(config or default, **settings)


def _is_number(value: object) -> TypeGuard[float]:
    return isinstance(value, numbers.Real) and not isinstance(value, bool)


def _count(name: str, value: object, least: int) -> int:
    """Return a setting as a whole number, so that ``1e9`` is allowed. Raise if it is none, or is below ``least``."""
    if not (_is_number(value) and least <= value < math.inf and value == int(value)):
        raise ValueError(f"{name}={value!r} is not allowed. Give a whole number of at least {least}.")
    return value if isinstance(value, SoftCap) else int(value)


def _positive(name: str, value: object, otherwise: str) -> float:
    """Return a setting as a positive float, or raise. The error names ``otherwise`` as the other allowed value."""
    if not (_is_number(value) and 0 < value < math.inf):
        raise ValueError(f"{name}={value!r} is not allowed. Give a finite number above 0, or {otherwise}.")
    return float(value)


def _choice(name: str, value: object, choices: tuple[object, ...]) -> None:
    """Raise unless a setting is one of ``choices``. Types count, so that ``True`` does not pass for stage 1."""
    if not any(type(value) is type(choice) and value == choice for choice in choices):
        raise ValueError(f"{name}={value!r} is not allowed. Choose one of {', '.join(map(repr, choices))}.")


def _module_choice(value: object) -> tuple[str | type, ...]:
    """Return ``fp32_modules`` in an order that is the same on all ranks."""
    entries: Collection[Any] = value if isinstance(value, list | tuple | set | frozenset) else [value]
    for entry in entries:
        is_module_class = isinstance(entry, type) and issubclass(entry, torch.nn.Module)
        if not (isinstance(entry, str) or is_module_class):
            raise ValueError(
                f"fp32_modules has a {type(entry).__name__}, which is not allowed. Give names or classes of modules, "
                "as in ['mlp.gate', torch.nn.LayerNorm]."
            )
    return tuple(sorted(set(entries), key=repr))


def _check_choices(config: ZeroConfig) -> None:
    """Raise if a setting that takes one of a few values has another."""
    _choice("stage", config.stage, (1, 2, 3, "auto"))
    _choice("recompute", config.recompute, (False, True, "auto"))
    _choice("precision", config.precision, (None, *PRECISIONS))
    for name in ("offload_optimizer", "offload_params"):
        _choice(name, getattr(config, name), _PLACEMENTS)
    _choice("optimizer_sharding", config.optimizer_sharding, ("auto", "elementwise", "per_tensor", "replicated"))
    for name in ("skip_nonfinite", "offload_activations", "lockstep", "shared_memory"):
        _choice(name, getattr(config, name), (True, False))
    _choice("broadcast_buffers", config.broadcast_buffers, (None, True, False))
    if not isinstance(config.process_group, dist.ProcessGroup | None):
        raise ValueError(
            f"process_group={config.process_group!r} is not allowed. Give a group from torch.distributed.new_group "
            "that this rank belongs to, or None for the world."
        )


def _normalised(config: ZeroConfig) -> dict[str, object]:
    """Check the settings that have several spellings, such as ``"2KiB"`` and 2048, and return each in one spelling."""
    given = {name: value for name, value in vars(config).items() if value is not None}
    result: dict[str, object] = {}
    for name in ("param_persistence_threshold", "model_persistence_threshold"):
        result[name] = _count(name, given.get(name), 0)
    cap = config.max_live_parameters
    if isinstance(cap, str) and cap != "auto":
        raise ValueError(f"max_live_parameters={cap!r} is not allowed. Give a whole number of at least 1, or 'auto'.")
    if isinstance(cap, str):
        del given["max_live_parameters"]
    for name in given.keys() & {"max_live_parameters", "chunk_size", "shard_size"}:
        result[name] = _count(name, given[name], 1)
    for name in given.keys() & {"max_grad_norm", "timeout"}:
        result[name] = _positive(name, given[name], "None")
    for name in given.keys() & {"device_memory", "host_memory"}:
        result[name] = parse_bytes(name, given[name])
    if config.fp32_modules is not None:
        result["fp32_modules"] = _module_choice(config.fp32_modules)
    if config.loss_scale != "dynamic":
        result["loss_scale"] = _positive("loss_scale", config.loss_scale, "'dynamic'")
    if config.offload_dir is not None:
        if not isinstance(config.offload_dir, str | os.PathLike) or not os.fspath(config.offload_dir):
            raise ValueError(f"offload_dir={config.offload_dir!r} is not allowed. Give the path of a folder.")
        result["offload_dir"] = os.fspath(config.offload_dir)
    if config.device is not None:
        try:
            result["device"] = torch.device(config.device)
        except (RuntimeError, TypeError):
            raise ValueError(f"device={config.device!r} is not a device. Give one such as 'cpu' or 'cuda:0'.") from None
    return result


def _check_together(config: ZeroConfig) -> None:
    """Raise if settings that are each allowed contradict each other."""
    if config.loss_scale != "dynamic" and config.precision != "fp16":
        raise ValueError(f"loss_scale={config.loss_scale} applies to fp16 only. Set precision='fp16', or leave it out.")
    if config.fp32_modules and not config.precision:
        raise ValueError("fp32_modules makes exceptions to a precision. Set precision, or leave fp32_modules out.")
    if config.offload_params and config.stage in (1, 2):
        raise ValueError(
            f"offload_params={config.offload_params!r} needs sharded weights, and stage={config.stage} keeps them "
            "whole. Set stage=3, or leave offload_params out."
        )
    if config.max_live_parameters == "auto" and config.lockstep:
        raise ValueError(
            "max_live_parameters='auto' goes by each rank's free memory, and under lockstep=True all ranks must keep "
            "the same weights. Give a number, or leave lockstep off."
        )
    for name in ("offload_optimizer", "offload_params"):
        if getattr(config, name) == "disk" and config.offload_dir is None:
            raise ValueError(f"{name}='disk' needs a folder. Set offload_dir to one on a fast local disk.")
