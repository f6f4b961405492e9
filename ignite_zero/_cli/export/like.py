"""``export --like``: trained weights with another model's files, checked so that ``from_pretrained`` loads them all."""

import collections
import json
from collections.abc import Hashable
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor, nn

from ignite_zero._checkpoint import frozen
from ignite_zero._checkpoint.formats.common import Extras
from ignite_zero._checkpoint.formats.writer import identity, is_dense
from ignite_zero._cli import pretrained, stored_form
from ignite_zero._cli.export.adapter import adapter_of, is_peft
from ignite_zero._cli.pretrained import ADAPTER_CONFIG, ADAPTER_WEIGHTS, CONFIG, Json, Pretrained
from ignite_zero._tree import StateDict

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedModel

# What fine-tuning changes when it gives a model another head or more tokens.
_HEAD = ("architectures", "id2label", "label2id", "problem_type", "vocab_size", "pad_token_id", "tie_word_embeddings")


class ExportedFolder(NamedTuple):
    """The content of the output folder by file name, and remarks for the user."""

    weights: dict[str, StateDict]
    other_files: dict[str, bytes]
    notes: list[str]


def is_partial(extras: Extras, key: str) -> bool:
    """Return whether the checkpoint leaves out this model's frozen weights."""
    return bool(_left_out(extras, key))


def _left_out(extras: Extras, key: str) -> frozen.Digests:
    return extras.get("frozen", {}).get(key, {})


def folder_like(
    model: Pretrained, state: StateDict, extras: Extras, key: str, dtype: torch.dtype | None, file_bytes: int
) -> ExportedFolder:
    """Return what to write for the checkpoint's object ``key``. Raise if it does not fit ``model``."""
    files = {name: content for name, content in model.files.items() if not pretrained.is_loaded(name)}
    notes = []
    if not any(name.startswith(("tokenizer", "vocab", "preprocessor", "processor")) for name in files):
        notes.append(f"{model.name} has no tokenizer, so the export has none.")

    if is_peft(state):
        adapter, config = adapter_of(state, extras.get("adapters", {}).get(key), _left_out(extras, key), model)
        if not model.is_adapter:
            notes.append(f"It is an adapter for {model.name}. For one model, load it and call merge_and_unload.")
        files[ADAPTER_CONFIG] = _dumps(config)
        return ExportedFolder({ADAPTER_WEIGHTS: adapter}, files, notes)  # peft reads an adapter from one file only.
    if model.is_adapter:
        raise ValueError(f"{model.name} is an adapter, and the checkpoint holds no PeftModel. Give --like its model.")

    config = {name: value for name, value in model.config.items() if name not in ("quantization_config", "torch_dtype")}
    config_dtype = dtype or _most_common_dtype(state)
    if _is_known_to_transformers(config):
        state, config = _fit(model, config, state, extras, key)
    elif is_partial(extras, key):
        raise ValueError(f"transformers cannot load {model.name} without its own code. Export a whole checkpoint.")
    else:
        notes.append(f"transformers does not know {model.name}, so the weights were not checked against it.")
    config["dtype"] = str(config_dtype).removeprefix("torch.")  # from_pretrained rounds to this dtype.
    files[CONFIG] = _dumps(config)
    weights = stored_form.split_into_files(state, dtype, file_bytes)
    if len(weights) > 1:
        files[stored_form.INDEX] = stored_form.index_of(weights, dtype)
    return ExportedFolder(weights, files, notes)


def _dumps(config: Json) -> bytes:
    return json.dumps(config, indent=2).encode()


def _most_common_dtype(state: StateDict) -> torch.dtype:
    elements = collections.Counter({torch.float32: 0})
    for value in state.values():
        if isinstance(value, Tensor) and value.is_floating_point():
            elements[value.dtype] += value.numel()
    return elements.most_common(1)[0][0]


def _is_known_to_transformers(config: Json) -> bool:
    return str(config.get("model_type")) in pretrained.library("transformers", "--like").CONFIG_MAPPING


def _fit(model: Pretrained, config: Json, state: StateDict, extras: Extras, key: str) -> tuple[StateDict, Json]:
    """Return the weights to write, and the configuration of a model that has exactly those."""
    trained = json.loads(extras.get("configs", {}).get(key, "{}"))
    left_out = _left_out(extras, key)
    with_head = config | {name: trained[name] for name in _HEAD if trained.get(name) is not None}
    for candidate in (config, with_head):
        settings, empty = _build(model, candidate)
        problem = _misfit(empty, state, left_out)
        if problem is None:
            break
    else:
        raise ValueError(
            f"The checkpoint does not fit {model.name}: {problem}. Give --like the model that was trained."
        )
    if left_out:
        state = {**_frozen_weights(model, settings, left_out), **state}
    return stored_form.in_stored_form(empty, _without_ties(empty, state), model.weight_names()), candidate


def _frozen_weights(model: Pretrained, settings: "PreTrainedConfig", left_out: frozen.Digests) -> StateDict:
    """Return the base's weights that ``trainable_only`` has left out. Raise if they are not the ones trained with."""
    dtypes = {name: getattr(torch, digests[0][0]) for name, digests in left_out.items()}
    floating = [dtype for dtype in dtypes.values() if dtype.is_floating_point]
    widest = max(floating, key=lambda dtype: dtype.itemsize, default=None)
    base = model.weights(settings, widest)
    differing = frozen.differing(base, left_out, None, "export")
    if differing:
        raise ValueError(
            f"The checkpoint has only the trainable weights, and {len(differing)} of its {len(left_out)} frozen ones "
            f"are not those of {model.name}, such as {differing[0]!r}. Give --like the model that was fine-tuned."
        )
    return {name: base[name].to(dtype) for name, dtype in dtypes.items()}


def _build(model: Pretrained, config: Json) -> tuple["PreTrainedConfig", "PreTrainedModel"]:
    """Return transformers' form of a configuration, and its model on the meta device."""
    import transformers

    try:
        settings = transformers.CONFIG_MAPPING[config["model_type"]].from_dict(dict(config))
        return settings, pretrained.build_empty(settings)
    except Exception as error:
        problem = f"transformers cannot build {model.name} ({pretrained.first_line(error)})"
        raise ValueError(f"{problem}. Check its {CONFIG}.") from None


def _misfit(empty: nn.Module, state: StateDict, left_out: frozen.Digests) -> str | None:
    """Return how the checkpoint differs from the model, or ``None`` if it fits.

    ``from_pretrained`` would give random values to a weight that it misses, and drop one that it does not know.
    """
    expected = empty.state_dict(keep_vars=True)
    shapes = {name: tuple(digests[0][1]) for name, digests in left_out.items() if digests}
    shapes |= {name: tuple(getattr(value, "shape", ())) for name, value in state.items()}
    for name, shape in shapes.items():
        if name not in expected:
            return f"{type(empty).__name__} has no {name!r}"
        if shape != getattr(expected[name], "shape", ()):
            return f"{name!r} has shape {shape}, and the model's has {tuple(expected[name].shape)}"
    present = {id(expected[name]) for name in shapes}
    missing = [name for name, value in expected.items() if id(value) not in present]
    return f"it lacks {missing[0]!r}" if missing else None


def _without_ties(empty: nn.Module, state: StateDict) -> StateDict:
    """Return the state with only the first name of a weight that both the model and the checkpoint tie."""
    first_names: dict[tuple[int, Hashable], str] = {}
    for name, parameter in empty.state_dict(keep_vars=True).items():
        if name in state:
            saved = state[name]
            saved_identity = identity(saved) if is_dense(saved) else id(saved)
            first_names.setdefault((id(parameter), saved_identity), name)
    return {name: state[name] for name in first_names.values()}
