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
_PROMPTS = "prompt_embeddings"
_BASE = "base_model_name_or_path"


def is_peft(state: StateDict) -> bool:
    """Return whether a state is that of a peft model."""
    return any(str(name).startswith(("base_model.model.", "prompt_encoder.")) for name in state)


def adapter_of(
    state: StateDict, record: Adapters | None, left_out: frozen.Digests, model: Pretrained
) -> tuple[dict[str, Tensor], Json]:
    """Return the adapter's weights and its configuration.

    Args:
        state: the saved state of the peft model.
        record: what the checkpoint has recorded of its adapters, if anything.
        left_out: the frozen weights that ``trainable_only`` has left out.
        model: the ``--like`` model, which is an adapter like the trained one, or the base.
    """
    if record is None and not model.is_adapter:
        raise ValueError(
            f"The checkpoint holds a peft model without its adapter's configuration, and {model.name} is no adapter. "
            "Give --like a folder that the peft model's save_pretrained wrote, before training or after."
        )
    given = model.adapter_weights() if model.is_adapter else {}
    adapter = _choose_adapter(state, record, model, given)
    config = json.loads(record["configs"][adapter]) if record else model.config
    if not model.is_adapter:
        config[_BASE] = model.name
    elif given:
        _check_scales(config, model)
        config = model.config
    else:  # Without weights to compare, only the trained configuration is known to name the same layers.
        _check_scales(config, model)
        config = config | {_BASE: model.config.get(_BASE) or config.get(_BASE)}

    state = {**_frozen_weights(left_out, adapter, given, model), **state}
    weights = _trained_weights(state, adapter, record["trained"] if record else [], config)
    by_saved_name = {_saved_name(name, adapter): value for name, value in state.items()}
    for name, value in given.items():
        has_it = f"it has {name!r} of shape {tuple(value.shape)}"
        if name not in by_saved_name and _is_added_by_method(name, config):
            raise _not_the_trained_one(model, f"{has_it}, and the checkpoint has no such weight")
        # peft may save frozen weights beside the adapter, such as embeddings that have been resized.
        weight = weights.setdefault(name, by_saved_name.get(name, value))
        if weight.shape != value.shape:
            raise _not_the_trained_one(model, f"{has_it}, and the checkpoint has shape {tuple(weight.shape)}")
    if given:
        for name in weights:
            if name not in given and _is_added_by_method(name, config):
                raise _not_the_trained_one(model, f"it lacks {name!r}")
    return weights, config | {"inference_mode": True}


def _frozen_weights(left_out: frozen.Digests, adapter: str, given: StateDict, model: Pretrained) -> StateDict:
    """Return the adapter's own weights that ``trainable_only`` has left out, as when only ``lora_B`` is trained."""
    own = {name: digests for name, digests in left_out.items() if _belongs_to(adapter, name)}
    found = {name: given[_saved_name(name, adapter)] for name in own if _saved_name(name, adapter) in given}
    missing = [name for name in own if name not in found]
    wrong = missing or frozen.differing(found, own, None, "export")
    if wrong:
        raise _not_the_trained_one(model, f"it does not have the frozen {wrong[0]!r}, which the checkpoint leaves out")
    return found


def _not_the_trained_one(model: Pretrained, problem: str) -> ValueError:
    return ValueError(f"{model.name} is another adapter than the trained one: {problem}. Give --like the same one.")


def _choose_adapter(state: StateDict, record: Adapters | None, model: Pretrained, given: StateDict) -> str:
    """Return the name that the adapter to export has in the model."""
    adapters = _trained_adapters(record) if record else _matching_adapters(state, given)
    # save_pretrained puts each adapter but the default one in a folder of its name.
    for preferred in (PurePath(model.name).name, "default"):
        if preferred in adapters:
            return preferred
    if len(adapters) != 1:
        found = f"the adapters {sorted(adapters)}" if adapters else "none of its weights"
        raise ValueError(f"The checkpoint has {found}. Give --like the trained adapter, in a folder of its name.")
    return adapters.pop()


def _trained_adapters(record: Adapters) -> set[str]:
    """Return the adapters that have trainable weights, or else all of them."""
    adapters = set(record["configs"])
    words = {word for name in record["trained"] for word in name.split(".")}
    return (adapters & words) or adapters


def _matching_adapters(state: StateDict, given: StateDict) -> set[str]:
    """Guess the adapters' names from the weights' names.

    "default" is one if the state has ``q.lora_A.default.weight`` and the given adapter has ``q.lora_A.weight``.
    """
    words = set()
    adapters = set()
    for name in state:
        for word in set(name.split(".")[-3:]) - {"weight", "bias", "base_layer", "original_module"}:
            words.add(word)
            if name not in given and _saved_name(name, word) in given:
                adapters.add(word)
    return adapters or (words & {"default"})


def _check_scales(trained: Json, model: Pretrained) -> None:
    for name in _SCALES:
        if name in trained and (trained[name] or None) != (model.config.get(name) or None):
            problem = f"its {name} is {model.config.get(name)!r}, and {trained[name]!r} was trained"
            raise _not_the_trained_one(model, problem)


def _is_added_by_method(name: str, config: Json) -> bool:
    """Return whether a saved name is that of a weight that the method adds, as LoRA adds ``lora_A``."""
    method = str(config.get("peft_type")).lower().removeprefix("ada")  # AdaLoRA's weights have LoRA's names.
    return name == _PROMPTS or f".{method}_" in name


def _belongs_to(adapter: str, name: str) -> bool:
    return _saved_name(name, adapter) != name


def _saved_name(name: str, adapter: str) -> str:
    """Return the name that peft saves a weight by, which leaves out the adapter's own name."""
    own = re.escape(adapter)
    # prompt_encoder.default.embedding.weight -> prompt_embeddings
    name = re.sub(rf"^prompt_encoder\.{own}\.embedding\.weight$", _PROMPTS, name)
    # q.lora_magnitude_vector.default.weight -> q.lora_magnitude_vector; head.modules_to_save.default.bias -> head.bias
    name = re.sub(rf"(?<=\.lora_magnitude_vector)\.{own}\.weight$|\.modules_to_save\.{own}(?=\.)", "", name)
    # q.lora_A.default.weight -> q.lora_A.weight; embed.lora_embedding_A.default -> embed.lora_embedding_A
    return re.sub(rf"\.{own}(?=(\.[^.]+)?$)", "", name)


def _trained_weights(state: StateDict, adapter: str, trained: list[str], config: Json) -> dict[str, Tensor]:
    """Return the adapter's own weights, and those of the base that were trained too."""
    encoder = [name for name in state if name.startswith(f"prompt_encoder.{adapter}.")]
    if len(encoder) > 1:
        raise ValueError(
            f"The prompts of {config.get('peft_type')} are computed by the model. Load the checkpoint into it, and "
            "call its save_pretrained."
        )
    own = {_saved_name(name, adapter): value for name, value in state.items() if _belongs_to(adapter, name)}
    base = [name for name in trained if name in state and not _belongs_to(adapter, name)]
    if not trained and config.get("bias") in ("all", "lora_only"):
        base = [name for name in state if name.endswith(".bias") and not _belongs_to(adapter, name)]
    return own | {name: state[name] for name in base if not _is_added_by_method(name, config)}
