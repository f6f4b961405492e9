"""The model that an estimate is about, built on the meta device so that none of it is allocated."""

import contextlib
import functools
import importlib
import os
import re
import runpy
import sys

import torch
from torch import nn

from ignite_zero._cli.pretrained import build_empty, library

MOST_PARAMETERS = 10**14
_COUNT = re.compile(r"(-?(?:\d{1,3}(?:,\d{3})+|\d+(?:_\d+)*|(?=\.\d))(?:\.\d*)?(?:e\+?\d+)?) ?([kmbt]?)")
_FACTORY = re.compile(r"(.+):([^\W\d][\w.]*)")
_HUB_NAME = re.compile(r"(?![\d.]+[a-zA-Z]*$)[\w.-]+(/[\w.-]+)?")  # but not a mistyped count, such as 7GB
_SCALES = {"": 1, "k": 10**3, "m": 10**6, "b": 10**9, "t": 10**12}
_FORMS = "Give a parameter count such as 7B or 1.3B, a Hugging Face model's name or folder, or module:factory."


def build_subject(text: str, real_layers: bool = False) -> nn.Module:
    """Return the model that the user has named, on the meta device.

    Args:
        text: a parameter count, ``module:factory``, ``file.py:factory`` or a Hugging Face model.
        real_layers: a count gives a model that can be adapted and run, instead of one with exactly that count.
    """
    text = text.strip()
    count = _COUNT.fullmatch(text.lower())
    factory = _FACTORY.fullmatch(text)
    with torch.device("meta"):
        if count:
            size = float(count[1].replace(",", "")) * _SCALES[count[2]]
            if not 1 <= size <= MOST_PARAMETERS or abs(size - round(size)) > 0.1:
                raise ValueError(f"{text!r} is not a parameter count from 1 to 100T. {_FORMS}")
            model = _typical_llama(size) if real_layers else _typical_transformer(size)
        elif factory:
            model = _from_factory(*factory.groups())
        elif os.path.exists(text) or _HUB_NAME.fullmatch(text):
            model = _from_hub(text)
        else:
            raise ValueError(f"{text!r} names no model. {_FORMS}")
    if any(map(nn.parameter.is_lazy, model.parameters())):
        raise ValueError(f"{text!r} has lazy layers, whose size is unknown. Call it once in the factory.")
    if not any(parameter.numel() for parameter in model.parameters()):
        raise ValueError(f"{text!r} has no parameters.")
    return model


def _typical_llama(size: float) -> nn.Module:
    """Return a Llama as wide and deep as ``_typical_transformer``. Its feed-forward layers make up the count."""
    transformers = library("transformers", "Laying out a parameter count as a language model")
    heads = max(1, round((size * 128 / 12) ** (1 / 3) / 128))
    width = 128 * heads
    depth = min(heads, 256)
    words = max(2, int(min(32_000, size / 8 / width)))
    inner = max(1, round(((size - 2 * words * width) / depth / width - 4 * width) / 3))
    sizes = {"hidden_size": width, "intermediate_size": inner, "num_hidden_layers": depth, "num_attention_heads": heads}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=words, eos_token_id=1, **sizes))


def _typical_transformer(size: float) -> nn.Module:
    """Return a model of exactly ``size`` parameters. Its shape, 128 times as wide as deep, decides the buffers."""
    width = (size * 128 / 12) ** (1 / 3)
    table = int(min(32_000 * width, size / 8))
    depth = max(1, min(round(width / 128), 256))
    # A layer has twelve squares of the width: four in attention, and two matrices of four in the feed-forward part.
    twelfth = (round(size) - 2 * table) // (12 * depth)
    head = round(size) - table - 12 * twelfth * depth
    weight = nn.RMSNorm  # The simplest module with one weight of a given size.
    layers = nn.ModuleList()
    for _ in range(depth):
        layers.append(nn.Sequential(*(weight(squares * twelfth) for squares in (1, 1, 1, 1, 4, 4))))
    return nn.ModuleDict({"embedding": weight(table), "layers": layers, "head": weight(head)})


def _from_factory(place: str, name: str) -> nn.Module:
    is_file = place.endswith(".py")
    with contextlib.ExitStack() as stack:
        sys.path.insert(0, os.path.dirname(os.path.abspath(place)) if is_file else os.getcwd())
        stack.callback(sys.path.remove, sys.path[0])
        try:
            names = runpy.run_path(place) if is_file else vars(importlib.import_module(place))
            first, *others = name.split(".")
            if first not in names:
                raise AttributeError(f"{place} has no {first!r}")
            factory = functools.reduce(getattr, others, names[first])
        except Exception as error:
            raise ValueError(f"{place}:{name} cannot be imported: {type(error).__name__}: {error}") from error
        try:
            model = factory if isinstance(factory, nn.Module) else factory()
        except Exception as error:
            raise ValueError(
                f"{place}:{name}() failed: {type(error).__name__}: {error}\nIt is called without arguments on the meta "
                "device, so it must not load, read or move weights. Build from a configuration instead."
            ) from error
    if not isinstance(model, nn.Module):
        raise ValueError(f"{place}:{name}() returned a {type(model).__name__}. It must return a torch.nn.Module.")
    return model


def _from_hub(name: str) -> nn.Module:
    """Build a Hugging Face model. Only ``config.json`` is fetched, and no code from the repository runs."""
    try:
        import transformers
    except ImportError:
        problem = f"Reading {name!r} as a Hugging Face model needs `pip install transformers`."
        raise ValueError(f"{problem} {_FORMS}") from None
    try:
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        model = build_empty(config)
        untied = config.get_config_dict(name)[0].get("tie_word_embeddings") is False
    except Exception as error:
        reason = str(error).strip().partition("\n")[0]
        raise ValueError(f"{name!r} cannot be read as a Hugging Face model: {reason}\n{_FORMS}") from error
    head = model.get_output_embeddings() if untied else None
    if head is not None:  # some classes untie the head only as they load
        head.weight = nn.Parameter(torch.empty_like(head.weight))
    return model.float()
