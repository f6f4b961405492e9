"""Mapping the keys of DeepSpeed and of accelerate to settings. Each is mapped, listed in one warning, or refused."""

import contextlib
import math
import numbers
import os
import warnings
from collections.abc import Mapping
from typing import Any, NamedTuple

from ignite_zero._deepspeed.files import parse_file
from ignite_zero._deepspeed.keys import KeyReader, Section, Value
from ignite_zero._sizes import SoftCap

_Settings = dict[str, float | str | None]
_ZERO = "zero_optimization"
_SWITCHES = {"true": True, "1": True, "false": False, "0": False}
_DEVICES = {"none": None, "cpu": "cpu", "nvme": "disk"}
_MIXED_PRECISIONS = {"no": None, "false": None, "bf16": "bf16", "fp16": "fp16"}  # YAML reads a bare no as false.

_ACCELERATE = "deepspeed_config"  # The section for DeepSpeed in the file that `accelerate config` writes.
_ONLY_IN_ACCELERATES_SECTION = (
    "deepspeed_config_file",
    "offload_optimizer_device",
    "offload_param_device",
    "zero3_init_flag",
    "zero3_save_16bit_model",
    "zero_stage",
)

# Keys that change what is computed. For each, the warning says what takes its place here.
_REPLACEMENTS = {
    "optimizer": "build the torch optimizer yourself",
    "scheduler": "use a torch or Ignite scheduler",
    "train_batch_size": "set the batch size in your DataLoader",
    "train_micro_batch_size_per_gpu": "set the batch size in your DataLoader",
    "gradient_accumulation_steps": "pass accumulation_steps to ZeroUpdate",
    f"{_ACCELERATE}.gradient_accumulation_steps": "pass accumulation_steps to ZeroUpdate",
    "amp": "use torch.autocast, or set precision",
    "torch_autocast": "use torch.autocast, or set precision",
    "activation_checkpointing": "use torch.utils.checkpoint",
    f"{_ZERO}.offload_optimizer.ratio": "offload_optimizer='auto' keeps on the device what fits",
    f"{_ZERO}.zero_hpz_partition_size": "shard_size keeps gathers within a host",
}


class _OffloadKeys(NamedTuple):
    """The keys that say where one kind of state goes. ``switches`` are older spellings of the device "cpu"."""

    device: str
    folder: str
    switches: tuple[str, ...] = ()


def read_settings(source: str | os.PathLike[str] | Section) -> dict[str, Any]:
    """Return the ``ZeroConfig`` settings in a configuration, which is given as a path or as a dict."""
    if isinstance(source, Mapping):
        keys = KeyReader(source, "the DeepSpeed configuration")
    elif isinstance(source, str | os.PathLike):
        path = os.fspath(source)
        keys = KeyReader(parse_file(path), repr(path))
    else:
        raise TypeError(f"Give the path of a DeepSpeed configuration or a dict, not {type(source).__name__}.")

    if _ZERO in keys.tree:
        settings = _from_deepspeed(keys)
    elif keys.tree.keys() & {_ACCELERATE, "distributed_type"}:
        settings = _from_accelerates_file(keys)
    elif keys.tree.keys() & _ONLY_IN_ACCELERATES_SECTION:
        settings = _from_accelerates_section(keys, prefix="")
        keys.notes.append("accelerate keeps mixed_precision outside this section: give the whole file, or precision")
    else:
        settings = _from_deepspeed(keys)

    lines = keys.report(_REPLACEMENTS)
    if lines:
        heading = f"Not everything in {keys.origin} carries over to ZeroConfig:"
        warnings.warn("\n- ".join([heading, *lines]), stacklevel=3)
    return {name: value for name, value in settings.items() if value is not None}


# DeepSpeed's own keys


def _from_deepspeed(keys: KeyReader) -> _Settings:
    stage = _stage(keys)
    places = {
        "offload_optimizer": _OffloadKeys(
            device=f"{_ZERO}.offload_optimizer.device",
            folder=f"{_ZERO}.offload_optimizer.nvme_path",
            switches=(f"{_ZERO}.cpu_offload",),
        ),
        "offload_params": _OffloadKeys(
            device=f"{_ZERO}.offload_param.device",
            folder=f"{_ZERO}.offload_param.nvme_path",
            switches=(f"{_ZERO}.cpu_offload_param", f"{_ZERO}.cpu_offload_params"),
        ),
    }
    settings: _Settings = {
        "stage": stage,
        **_precision(keys),
        **_limits(keys),
        "max_grad_norm": _clipping(keys, "gradient_clipping"),
        "offload_activations": keys.get({"activation_checkpointing.cpu_checkpointing": _switch}),
        **_offload(keys, stage, places),
    }
    if not keys.found and not keys.tree.keys() & _REPLACEMENTS.keys():
        raise ValueError(f"Found none of DeepSpeed's keys, such as {_ZERO!r}, at the top level of {keys.origin}.")
    return settings


def _stage(keys: KeyReader) -> int:
    enabled = keys.tree.get(_ZERO)
    if isinstance(enabled, bool):  # The oldest spelling, from when there was only stage 1.
        keys.tree = {**keys.tree, _ZERO: {"stage": int(enabled)}}
    stage = keys.get({f"{_ZERO}.stage": _stage_number})
    if stage is not None:
        return stage
    if f"{_ZERO}.stage" in keys.automatic:
        return 2
    keys.notes.append(f"without {_ZERO}.stage DeepSpeed shards nothing; stage 1 is used, which computes the same")
    return 1


def _precision(keys: KeyReader) -> _Settings:
    automatic_before = len(keys.automatic)
    fp16 = keys.get({"fp16.enabled": _switch})
    bf16 = keys.get({"bf16.enabled": _switch, "bfloat16.enabled": _switch})
    if fp16 and bf16:
        raise keys.error("fp16.enabled and bf16.enabled are both true. Keep one.")
    if not fp16 and not bf16 and len(keys.automatic) > automatic_before:
        keys.notes.append("the precision is \"auto\", which means none here: pass precision='bf16' or 'fp16' for one")
    scale = keys.get({"fp16.loss_scale": _number})
    if fp16:
        return {"precision": "fp16", "loss_scale": scale or None}  # A scale of 0 is dynamic, as our default is.
    if scale:
        keys.notes.append("fp16.loss_scale is not used, because fp16.enabled is not true")
    return {"precision": "bf16" if bf16 else None}


def _limits(keys: KeyReader) -> _Settings:
    def limit(name: str) -> int | None:
        return keys.get({f"{_ZERO}.stage3_{name}": _count, f"{_ZERO}.{name}": _count})

    live = limit("max_live_parameters")
    if live == 0:
        keys.notes.append(f"{_ZERO}.stage3_max_live_parameters is 0, which no layer fits; the default is used")
    return {
        # DeepSpeed bounds only its prefetch by this number, and never refuses a model.
        "max_live_parameters": SoftCap(live) if live else None,
        "param_persistence_threshold": limit("param_persistence_threshold"),
        "model_persistence_threshold": limit("model_persistence_threshold"),
        "shard_size": keys.get({f"{_ZERO}.mics_shard_size": _group_size}) or None,
    }


# accelerate's keys


def _from_accelerates_file(keys: KeyReader) -> _Settings:
    if not keys.tree.get(_ACCELERATE):
        raise keys.error(f"which is accelerate's, {_ACCELERATE} is absent or empty. Write a ZeroConfig yourself.")
    settings = _from_accelerates_section(keys, prefix=f"{_ACCELERATE}.")
    settings["precision"] = keys.get({"mixed_precision": _mixed_precision})
    return settings


def _from_accelerates_section(keys: KeyReader, prefix: str) -> _Settings:
    other_file = keys.get({f"{prefix}deepspeed_config_file": _path})
    if other_file:
        raise keys.error(f"which is accelerate's, deepspeed_config_file names {other_file!r}. Give that file instead.")
    stage = keys.get({f"{prefix}zero_stage": _stage_number}) or 2  # accelerate's default
    if keys.get({f"{prefix}zero3_init_flag": _switch}) and stage == 3:
        keys.notes.append(f"{prefix}zero3_init_flag is not used: build the model inside `with zero.Init(config):`")
    places = {
        "offload_optimizer": _OffloadKeys(f"{prefix}offload_optimizer_device", f"{prefix}offload_optimizer_nvme_path"),
        "offload_params": _OffloadKeys(f"{prefix}offload_param_device", f"{prefix}offload_param_nvme_path"),
    }
    return {
        "stage": stage,
        "max_grad_norm": _clipping(keys, f"{prefix}gradient_clipping"),
        **_offload(keys, stage, places),
    }


# Keys that DeepSpeed and accelerate both have


def _clipping(keys: KeyReader, name: str) -> float | None:
    norm = keys.get({name: _number})
    if norm is None:
        keys.notes.append(
            f"without a number for {name} nothing is clipped, whereas DeepSpeed 0.20 clips to 1.0: "
            "set it to 1.0, or to 0 for no clipping"
        )
    return norm or None


def _offload(keys: KeyReader, stage: int, places: Mapping[str, _OffloadKeys]) -> _Settings:
    settings: _Settings = {}
    for setting, names in places.items():
        place = keys.get({names.device: _device, **dict.fromkeys(names.switches, _cpu_if_true)})
        if place and setting == "offload_params" and stage != 3:
            keys.notes.append(f"{names.device} is not used, because it applies to stage 3 only")
            continue
        settings[setting] = place
        if place != "disk":
            continue
        folder = keys.get({names.folder: _path})
        if not folder:
            raise keys.error(f"{names.device} is 'nvme', so {names.folder} must name a folder.")
        if settings.setdefault("offload_dir", folder) != folder:
            keys.notes.append(f"{names.folder} is not used: all state goes to {settings['offload_dir']!r}")
    return settings


# Values. Each function returns its value converted, or raises a ValueError with what it expects.


def _number(value: Value) -> float:
    number = math.nan
    if isinstance(value, str | numbers.Real) and not isinstance(value, bool):
        with contextlib.suppress(ValueError, OverflowError):
            number = float(value)
    if not 0 <= number < math.inf:
        raise ValueError("a number of at least 0, such as 1.0 or 1e9")
    return number


def _count(value: Value) -> int:
    number = _number(value)
    if not number.is_integer():
        raise ValueError("a whole number")
    return value if isinstance(value, int) else int(number)  # A float would round a large int.


def _stage_number(value: Value) -> int:
    stage = _count(value)
    if stage not in (1, 2, 3):
        raise ValueError("1, 2 or 3. Nothing here turns sharding off, but stage 1 computes the same as stage 0")
    return stage


def _group_size(value: Value) -> int:
    return 0 if value in (-1, "-1") else _count(value)  # DeepSpeed's -1 stands for all ranks.


def _switch(value: Value) -> bool:
    if str(value).lower() not in _SWITCHES:
        raise ValueError("true or false")
    return _SWITCHES[str(value).lower()]


def _cpu_if_true(value: Value) -> str | None:
    return "cpu" if _switch(value) else None


def _device(value: Value) -> str | None:
    if str(value).lower() not in _DEVICES:
        raise ValueError("'none', 'cpu' or 'nvme'")
    return _DEVICES[str(value).lower()]


def _mixed_precision(value: Value) -> str | None:
    if str(value).lower() not in _MIXED_PRECISIONS:
        raise ValueError("'no', 'bf16' or 'fp16'")
    return _MIXED_PRECISIONS[str(value).lower()]


def _path(value: Value) -> str:
    if not isinstance(value, str | os.PathLike) or not os.fspath(value):
        raise ValueError("a path")
    return os.fspath(value)
