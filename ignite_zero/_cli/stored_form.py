"""How a transformers model lies in its folder: the names of its weights there, and the files that hold them.

A model in memory may have other weights than its files. Mixtral keeps the experts of a layer in one tensor, and stores
each by itself. Inference engines read the stored form.
"""

import collections
import functools
import json
import re
from collections.abc import Callable, Collection
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from ignite_zero._checkpoint.formats.weight_files import written_dtype
from ignite_zero._sharding.lazy import FileTensor, read_whole
from ignite_zero._tree import StateDict

if TYPE_CHECKING:
    from transformers import PreTrainedModel

WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"
_LAYER = re.compile(r".*?\.\d+\.")  # the start of a name up to its first number, such as "model.layers.3."


def in_stored_form(empty: "PreTrainedModel", state: StateDict, base_names: Collection[str]) -> StateDict:
    """Return the weights as ``save_pretrained`` would write them. A converted one is computed when it is read.

    Args:
        empty: the model on the meta device.
        base_names: the names in the base's own files, if they are known. If the base was saved with the names that
            it has in memory, then so are these weights.
    """
    from transformers.core_model_loading import revert_weight_conversion

    layers: dict[str, dict[str, Tensor]] = collections.defaultdict(dict)
    for name, value in state.items():
        match = _LAYER.match(name)
        layers[match[0] if match else ""][name] = value

    @functools.lru_cache(maxsize=1)  # The weights are written in order, so one layer at a time is in memory.
    def convert(layer: str) -> StateDict:
        return revert_weight_conversion(empty, read_whole(layers[layer]))

    stored: dict[str, Tensor] = {}
    for layer, weights in layers.items():
        # A first conversion without values gives the names and shapes, and shows which weights are only renamed.
        outlines = {name: _without_values(value) for name, value in weights.items()}
        originals = {id(outlines[name]): value for name, value in weights.items()}
        for name, outline in revert_weight_conversion(empty, dict(outlines)).items():
            if id(outline) in originals:
                stored[name] = originals[id(outline)]
            else:
                read = functools.partial(_read_converted, convert, layer, name)
                stored[name] = FileTensor(tuple(outline.shape), outline.dtype, read)

    if len(state.keys() & base_names) > len(stored.keys() & base_names):
        return state
    return stored


def _without_values(value: object) -> object:
    return torch.empty(value.shape, dtype=value.dtype, device="meta") if isinstance(value, Tensor) else value


def _read_converted(convert: Callable[[str], StateDict], layer: str, name: str, start: int, stop: int) -> Tensor:
    return convert(layer)[name].reshape(-1)[start:stop]


def split_into_files(state: StateDict, dtype: torch.dtype | None, most_bytes: int) -> dict[str, StateDict]:
    """Return the weights by the name of their file. A weight of over ``most_bytes`` gets a file to itself."""
    files: list[dict[str, Tensor]] = [{}]
    filled = 0
    for name, value in state.items():
        size = _written_bytes(value, dtype)
        if files[-1] and filled + size > most_bytes:
            files.append({})
            filled = 0
        files[-1][name] = value
        filled += size
    if len(files) == 1:
        return {WEIGHTS: files[0]}
    return {f"model-{number:05}-of-{len(files):05}.safetensors": weights for number, weights in enumerate(files, 1)}


def index_of(files: dict[str, StateDict], dtype: torch.dtype | None) -> bytes:
    """Return the content of ``INDEX``, which tells ``from_pretrained`` the file of each weight."""
    weight_map = {}
    total = 0
    for file_name, weights in files.items():
        for name, value in weights.items():
            weight_map[name] = file_name
            total += _written_bytes(value, dtype)
    return json.dumps({"metadata": {"total_size": total}, "weight_map": weight_map}, indent=2).encode()


def _written_bytes(value: object, dtype: torch.dtype | None) -> int:
    if not isinstance(value, Tensor):
        return 0  # The writer refuses it by name.
    return value.numel() * written_dtype(value, dtype).itemsize
