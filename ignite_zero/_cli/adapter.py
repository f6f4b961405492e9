"""A peft adapter's weights from the state of the model that holds it, under the names that peft saves them by."""

import json
import re
from pathlib import PurePath

from torch import Tensor

from ignite_zero._checkpoint import frozen
from ignite_zero._checkpoint.formats.common import Adapters
from ignite_zero._cli.pretrained import Json, Pretrained
from ignite_zero._tree import StateDict

# Settings that change what the same weights compute.
_SCALES = ("peft_type", "r", "lora_alpha", "alpha", "alpha_pattern", "rank_pattern", "use_rslora", "use_dora")
_PROMPTS, _BASE = "prompt_embeddings", "base_model_name_or_path"


def is_peft(state: StateDict) -> bool:
    return any(str(name).startswith(("base_model.model.", "prompt_encoder.")) for name in state)


def adapter_of(
    state: StateDict, record: Adapters | None, left_out: frozen.Digests, model: Pretrained
) -> tuple[dict[str, Tensor], Json]:
    """The weights and the configuration. ``model`` is an adapter like the trained one, or the base."""
    if record is None and not model.is_adapter:
        raise ValueError(
            f"The checkpoint holds a peft model without its adapter's configuration, and {model.name} is no adapter. "
            "Give --like a folder that the peft model's save_pretrained wrote, before training or after."
        )
    others = model.adapter_weights() if model.is_adapter else {}
    adapter = _choose(state, record, model, others)
    config = json.loads(record["configs"][adapter]) if record else model.config
    if model.is_adapter:
        _check_scales(config, model)
        # Without weights to compare, only the trained configuration is known to name the same layers.
        config = model.config if others else config | {_BASE: model.config.get(_BASE) or config.get(_BASE)}
    else:
        config[_BASE] = model.name
    state = {**_frozen_weights(left_out, adapter, others, model), **state}
    weights = _weights(state, adapter, record["trained"] if record else [], config)
    plain = {_saved_name(name, adapter): value for name, value in state.items()}
    # peft may save frozen weights beside the adapter, such as embeddings that have been resized.
    weights |= {name: plain.get(name, value) for name, value in others.items() if name not in weights}
    for name, value in others.items():
        if weights[name].shape != value.shape or (name not in plain and _is_adapters(name, config)):
            found = f"shape {tuple(plain[name].shape)}" if name in plain else "no such weight"
            raise _another(model, f"it has {name!r} of shape {tuple(value.shape)}, and the checkpoint has {found}")
    if extra := [name for name in weights if others and name not in others and _is_adapters(name, config)]:
        raise _another(model, f"it lacks {extra[0]!r}")
    return weights, config | {"inference_mode": True}


def _frozen_weights(left_out: frozen.Digests, adapter: str, others: StateDict, model: Pretrained) -> StateDict:
    """The adapter's own weights that ``trainable_only`` has left out, as when only ``lora_B`` is trained."""
    own = {name: digests for name, digests in left_out.items() if _saved_name(name, adapter) != name}
    found = {name: others[_saved_name(name, adapter)] for name in own if _saved_name(name, adapter) in others}
    if wrong := [name for name in own if name not in found] or frozen.differing(found, own, None, "export"):
        raise _another(model, f"it does not have the frozen {wrong[0]!r}, which the checkpoint leaves out")
    return found


def _another(model: Pretrained, problem: str) -> ValueError:
    return ValueError(f"{model.name} is another adapter than the trained one: {problem}. Give --like the same one.")


def _choose(state: StateDict, record: Adapters | None, model: Pretrained, others: StateDict) -> str:
    """The name that the adapter has in the model."""
    parts = {name: name.split(".") for name in state}
    if record:
        names = set(record["configs"])
        names = {each for each in names if any(each in name.split(".") for name in record["trained"])} or names
    else:
        candidates = [(name, part) for name in state for part in parts[name][-3:] if part not in ("weight", "bias")]
        names = {part for name, part in candidates if name not in others and _saved_name(name, part) in others}
        names = names - {"base_layer", "original_module"} or {"default"} & {it for _, it in candidates}
    # save_pretrained puts each adapter but the default one in a folder of its name.
    chosen = next((each for each in (PurePath(model.name).name, "default") if each in names), None)
    if chosen is None and len(names) != 1:
        found = f"the adapters {sorted(names)}" if names else "none of its weights"
        raise ValueError(f"The checkpoint has {found}. Give --like the trained adapter, in a folder of its name.")
    return chosen or names.pop()


def _check_scales(trained: Json, model: Pretrained) -> None:
    for name in _SCALES:
        if name in trained and (trained[name] or None) != (model.config.get(name) or None):
            raise _another(model, f"its {name} is {model.config.get(name)!r}, and {trained[name]!r} was trained")


def _is_adapters(name: str, config: Json) -> bool:
    """Whether a saved name is that of a weight that the method adds, as ``lora_A`` is."""
    return name == _PROMPTS or f".{str(config.get('peft_type')).lower().removeprefix('ada')}_" in name


def _saved_name(name: str, adapter: str) -> str:
    own = re.escape(adapter)
    name = re.sub(rf"^prompt_encoder\.{own}\.embedding\.weight$", _PROMPTS, name)
    name = re.sub(rf"(?<=\.lora_magnitude_vector)\.{own}\.weight$|\.modules_to_save\.{own}(?=\.)", "", name)
    return re.sub(rf"\.{own}(?=(\.[^.]+)?$)", "", name)


def _weights(state: StateDict, adapter: str, trained: list[str], config: Json) -> dict[str, Tensor]:
    """The adapter's own weights, and those of the base that were trained too."""
    encoder = [name for name in state if name.startswith(f"prompt_encoder.{adapter}.")]
    if len(encoder) > 1:
        raise ValueError(
            f"The prompts of {config.get('peft_type')} are computed by the model. Load the checkpoint into it, and "
            "call its save_pretrained."
        )
    own = {_saved_name(name, adapter): value for name, value in state.items() if _saved_name(name, adapter) != name}
    base = [name for name in trained if name in state and _saved_name(name, adapter) == name]
    if not trained and config.get("bias") in ("all", "lora_only"):
        base = [name for name in state if name.endswith(".bias") and _saved_name(name, adapter) == name]
    return own | {name: state[name] for name in base if not _is_adapters(name, config)}
