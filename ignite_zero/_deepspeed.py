"""Turns a DeepSpeed configuration into settings. Every key is mapped, listed in the one warning, or refused."""

import collections
import difflib
import json
import math
import numbers
import os
import re
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar, Union

from ignite_zero._sizes import SoftCap

T = TypeVar("T")
Value = Union[float, str, os.PathLike[str], None, Sequence["Value"], "Section"]  # noqa: UP007
Section = Mapping[str, Value]
_Settings = dict[str, float | str | None]
MAX_FILE_BYTES = 2**20
_ZERO = "zero_optimization"
_STRING = r'"(?:[^"\\\n]|\\.?)*"?'  # Matches an unfinished string too, which keeps the search linear.
_COMMENT = re.compile(rf"{_STRING}|((?://|#)[^\n]*|/\*(?s:.*?)(?:\*/|\Z))")
_LAST_COMMA = re.compile(rf"{_STRING}|(,)(?=\s*[}}\]])")
_SWITCHES = {"true": True, "1": True, "false": False, "0": False}
_DEVICES = {"none": None, "cpu": "cpu", "nvme": "disk"}

# Keys that change what is computed, so that leaving them out needs a word on what takes their place.
_ELSEWHERE = {
    "optimizer": "build the torch optimizer yourself",
    "scheduler": "use a torch or Ignite scheduler",
    "train_batch_size": "set the batch size in your DataLoader",
    "train_micro_batch_size_per_gpu": "set the batch size in your DataLoader",
    "gradient_accumulation_steps": "pass accumulation_steps to ZeroUpdate",
    "amp": "use torch.autocast, or set precision",
    "torch_autocast": "use torch.autocast, or set precision",
    "activation_checkpointing": "use torch.utils.checkpoint",
    f"{_ZERO}.offload_optimizer.ratio": "offload_optimizer='auto' keeps on the device what fits",
    f"{_ZERO}.zero_hpz_partition_size": "shard_size keeps gathers within a host",
}


def read_settings(source: str | os.PathLike[str] | Section) -> dict[str, Any]:
    """The ``ZeroConfig`` settings in a DeepSpeed configuration, given as a path or as a dict."""
    if isinstance(source, Mapping):
        keys = _Keys(source, "the DeepSpeed configuration")
    elif isinstance(source, str | os.PathLike):
        keys = _Keys(_parse(os.fspath(source)), repr(os.fspath(source)))
    else:
        raise TypeError(f"Give the path of a DeepSpeed configuration or a dict, not {type(source).__name__}.")

    stage = _stage(keys)
    settings = {"stage": stage} | _precision(keys) | _limits(keys) | _clipping(keys) | _offload(keys, stage)
    if not keys.found and not keys.tree.keys() & _ELSEWHERE.keys():
        raise ValueError(f"Found none of DeepSpeed's keys, such as {_ZERO!r}, at the top level of {keys.origin}.")
    if lines := keys.report():
        heading = f"Not everything in {keys.origin} carries over to ZeroConfig:"
        warnings.warn("\n- ".join([heading, *lines]), stacklevel=3)
    return {name: value for name, value in settings.items() if value is not None}


def _parse(path: str) -> Section:
    with open(path, "rb") as file:
        data = file.read(MAX_FILE_BYTES + 1)
    if len(data) > MAX_FILE_BYTES:
        raise ValueError(f"{path!r} is larger than 1 MiB, so it is no DeepSpeed configuration.")
    try:
        text = re.sub(r"\r\n?", "\n", data.decode(json.detect_encoding(data)))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise ValueError(f"{path!r}, line {line}: this is not UTF-8 text. Save the file as UTF-8.") from None

    # DeepSpeed allows comments and a comma after the last item. Blanking them keeps lines and columns in place.
    for pattern in (_COMMENT, _LAST_COMMA):
        text = pattern.sub(lambda match: re.sub(r"[^\n]", " ", match[0]) if match[1] else match[0], text)
    try:
        tree = json.loads(text, object_pairs_hook=_without_repeats)
    except json.JSONDecodeError as error:
        place = f"{path!r}, line {error.lineno}, column {error.colno}"
        raise ValueError(f"{place}: {error.msg}. The file must be JSON, which may have comments.") from None
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path!r} cannot be read: {error}.") from None
    if not isinstance(tree, dict):
        raise ValueError(f"{path!r} holds a {type(tree).__name__}. A DeepSpeed configuration is one {{...}} object.")
    return tree


def _without_repeats(pairs: list[tuple[str, Value]]) -> Section:
    for key, count in collections.Counter(key for key, _ in pairs).items():
        if count > 1:
            raise ValueError(f"the key {key!r} appears {count} times in one section; keep one")
    return dict(pairs)


class _Keys:
    """Hands out values by dotted name and remembers which were asked for, so that the rest can be listed."""

    def __init__(self, tree: Section, origin: str) -> None:
        self.tree, self.origin = tree, origin
        self.asked: set[tuple[str, ...]] = set()
        self.found: list[str] = []
        self.automatic: list[str] = []
        self.notes: list[str] = []

    def error(self, problem: str) -> ValueError:
        return ValueError(f"In {self.origin}, {problem}")

    def get(self, spellings: Mapping[str, Callable[[Value], T]]) -> T | None:
        """The value that the spellings of one key agree on; ``None`` if it is absent, null or "auto"."""
        values = {}
        for name, convert in spellings.items():
            value = self._look_up(name)
            if value == "auto":
                self.automatic.append(name)
            elif value is not None:
                try:
                    values[name] = convert(value)
                except ValueError as expected:
                    raise self.error(f"{name} is {value!r}. It must be {expected}.") from None
        if len(set(values.values())) > 1:
            raise self.error(f"{' and '.join(values)} are the same setting with different values. Keep one.")
        return next(iter(values.values()), None)

    def _look_up(self, name: str) -> Value:
        path = tuple(name.split("."))
        self.asked.add(path)
        value: Value = self.tree
        for depth, key in enumerate(path):
            if not isinstance(value, Mapping):
                raise self.error(f"{'.'.join(path[:depth])} is {value!r}. It must be a section, {{{key!r}: ...}}.")
            value = value.get(key)
            if value is None or (value == "auto" and depth + 1 < len(path)):
                return value
        self.found.append(name)
        return value

    def _unused(self, section: Section, above: tuple[str, ...]) -> Iterator[tuple[str, ...]]:
        for key, value in section.items():
            path = (*above, str(key))
            if isinstance(value, Mapping) and any(asked[: len(path)] == path for asked in self.asked):
                yield from self._unused(value, path)
            elif not any(asked[: len(path)] == path for asked in self.asked):
                yield path

    def _advice(self, path: tuple[str, ...]) -> str | None:
        if advice := _ELSEWHERE.get(".".join(path)):
            return advice
        depth = len(path) - 1
        siblings = {asked[depth] for asked in self.asked if len(asked) > depth and asked[:depth] == path[:-1]}
        close = difflib.get_close_matches(path[-1].strip().lower(), siblings, n=1, cutoff=0.9)
        return f"did you mean {close[0]!r}?" if close else None

    def report(self) -> list[str]:
        unused = {".".join(path): self._advice(path) for path in self._unused(self.tree, ())}
        lines = self.notes + [f"{name} is not used: {advice}" for name, advice in unused.items() if advice]
        if self.automatic:
            lines.append(f'"auto" leaves these at the defaults of ZeroConfig: {", ".join(self.automatic)}')
        if plain := [name for name, advice in unused.items() if not advice]:
            lines.append(f"these have no meaning here: {', '.join(plain)}")
        return lines


def _number(value: Value) -> float:
    try:
        number = float(value) if isinstance(value, str | numbers.Real) and not isinstance(value, bool) else math.nan
    except (ValueError, OverflowError):
        number = math.nan
    if not 0 <= number < math.inf:
        raise ValueError("a number of at least 0, such as 1.0 or 1e9")
    return number


def _count(value: Value) -> int:
    if _number(value) % 1:
        raise ValueError("a whole number")
    return value if isinstance(value, int) else int(_number(value))


def _switch(value: Value) -> bool:
    if str(value).lower() not in _SWITCHES:
        raise ValueError("true or false")
    return _SWITCHES[str(value).lower()]


def _device(value: Value) -> str | None:
    if str(value).lower() not in _DEVICES:
        raise ValueError("'none', 'cpu' or 'nvme'")
    return _DEVICES[str(value).lower()]


def _folder(value: Value) -> str:
    if not isinstance(value, str | os.PathLike) or not os.fspath(value):
        raise ValueError("the path of a folder")
    return os.fspath(value)


def _stage_number(value: Value) -> int:
    if _count(value) not in (1, 2, 3):
        raise ValueError("1, 2 or 3. Nothing here turns sharding off, but stage 1 computes the same as stage 0")
    return _count(value)


def _stage(keys: _Keys) -> int:
    if isinstance(enabled := keys.tree.get(_ZERO), bool):  # The oldest spelling, from when there was only stage 1.
        keys.tree = {**keys.tree, _ZERO: {"stage": int(enabled)}}
    stage = keys.get({f"{_ZERO}.stage": _stage_number})
    if stage is None and not keys.automatic:
        keys.notes.append(f"without {_ZERO}.stage DeepSpeed shards nothing; stage 1 is used, which computes the same")
    return stage or (2 if keys.automatic else 1)


def _precision(keys: _Keys) -> _Settings:
    undecided = len(keys.automatic)
    fp16, bf16 = keys.get({"fp16.enabled": _switch}), keys.get({"bf16.enabled": _switch, "bfloat16.enabled": _switch})
    if fp16 and bf16:
        raise keys.error("fp16.enabled and bf16.enabled are both true. Keep one.")
    if not fp16 and not bf16 and len(keys.automatic) > undecided:
        keys.notes.append("the precision is \"auto\", which means none here: pass precision='bf16' or 'fp16' for one")
    scale = keys.get({"fp16.loss_scale": _number})
    if scale and not fp16:
        keys.notes.append("fp16.loss_scale is not used, because fp16.enabled is not true")
    return {"precision": "fp16" if fp16 else "bf16" if bf16 else None, "loss_scale": scale if fp16 and scale else None}


def _limits(keys: _Keys) -> _Settings:
    settings = {
        name: keys.get({f"{_ZERO}.stage3_{name}": _count, f"{_ZERO}.{name}": _count})
        for name in ("max_live_parameters", "param_persistence_threshold", "model_persistence_threshold")
    }
    if settings["max_live_parameters"] == 0:
        keys.notes.append(f"{_ZERO}.stage3_max_live_parameters is 0, which no layer fits; the default is used")
        del settings["max_live_parameters"]
    elif settings["max_live_parameters"]:  # DeepSpeed bounds only its prefetch by it, and never refuses a model
        settings["max_live_parameters"] = SoftCap(settings["max_live_parameters"])
    group = keys.get({f"{_ZERO}.mics_shard_size": lambda value: 0 if value in (-1, "-1") else _count(value)})
    return {**settings, "shard_size": group or None}


def _clipping(keys: _Keys) -> _Settings:
    norm = keys.get({"gradient_clipping": _number})
    if norm is None:
        keys.notes.append(
            "without a number for gradient_clipping nothing is clipped, whereas DeepSpeed 0.20 clips to 1.0: "
            "set it to 1.0, or to 0 for no clipping"
        )
    return {"max_grad_norm": norm or None}


def _offload(keys: _Keys, stage: int) -> _Settings:
    settings: _Settings = {"offload_activations": keys.get({"activation_checkpointing.cpu_checkpointing": _switch})}
    for setting, section, switches in (
        ("offload_optimizer", f"{_ZERO}.offload_optimizer", ["cpu_offload"]),
        ("offload_params", f"{_ZERO}.offload_param", ["cpu_offload_param", "cpu_offload_params"]),
    ):
        older = {f"{_ZERO}.{name}": lambda value: "cpu" if _switch(value) else None for name in switches}
        place = keys.get({f"{section}.device": _device, **older})
        if place and setting == "offload_params" and stage != 3:
            keys.notes.append(f"{section} is not used, because it applies to stage 3 only")
            continue
        settings[setting] = place
        if place != "disk":
            continue
        folder = keys.get({f"{section}.nvme_path": _folder})
        if not folder:
            raise keys.error(f"{section}.device is 'nvme', so {section}.nvme_path must name a folder.")
        if settings.setdefault("offload_dir", folder) != folder:
            keys.notes.append(f"{section}.nvme_path is not used: all state goes to {settings['offload_dir']!r}")
    return settings
