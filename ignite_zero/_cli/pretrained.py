"""A model or an adapter in the layout of Hugging Face, in a folder or on the hub. None of its code is run."""

import contextlib
import fnmatch
import functools
import importlib
import json
import re
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from ignite_zero._checkpoint.formats.reader import open_checkpoint
from ignite_zero._cli.stored_form import INDEX, WEIGHTS
from ignite_zero._sizes import format_bytes
from ignite_zero._storage.url import is_url

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedModel

CONFIG = "config.json"
ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"
Json = dict[str, Any]

# The small files of a model that an export takes along: its tokenizer, chat templates, code and the like.
_WANTED = ("*.json", "*.jinja", "*.txt", "*.model", "*.model.v*", "*.tiktoken", "*.spm", "*.codes", "*.bpe", "*.py")
_UNWANTED = ("*.index.json", "trainer_state.json", "*_results.json", "modules.json")  # They describe other weights.
_TEMPLATES = "additional_chat_templates"  # a subfolder
_LOADED = re.compile(
    r"(pytorch_|adapter_)?model(-\d+-of-\d+)?\.(safetensors|bin)(\.index\.json)?|(adapter_)?config\.json"
)
_LARGEST_FILE = 128 << 20
_LARGEST_CONFIG = 4 << 20


def is_loaded(name: str) -> bool:
    """Return whether ``from_pretrained`` takes a model's weights or shape from a file of this name."""
    return bool(_LOADED.fullmatch(name))


def library(name: str, purpose: str) -> ModuleType:
    """Import and return an optional package. ``purpose`` starts the error if it is not installed."""
    try:
        return importlib.import_module(name)
    except ImportError:
        raise ValueError(f"{purpose} needs `pip install {name}`.") from None


def first_line(error: Exception) -> str:
    """Return the first line of another library's error, to be quoted inside a sentence."""
    return str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__


def class_of(config: "PreTrainedConfig") -> "type[PreTrainedModel] | None":
    """Return the class of transformers that a configuration names, if this release of it has that class."""
    import transformers

    for name in config.architectures or ():
        found = getattr(transformers, name, None)
        if isinstance(found, type) and issubclass(found, transformers.PreTrainedModel):
            return found
    return None


def build_empty(config: "PreTrainedConfig") -> "PreTrainedModel":
    """Return the model of a configuration, on the meta device."""
    import transformers

    with torch.device("meta"):
        model_class = class_of(config)
        if model_class is None:
            model = transformers.AutoModel.from_config(config, trust_remote_code=False)
        else:
            model = model_class(config)
    model.tie_weights()  # transformers 5.0 ties nothing on the meta device.
    return model


class Pretrained:
    """A model or an adapter. From the hub, the small files are fetched at once, and weights only when needed."""

    def __init__(self, name: str) -> None:
        self.name = name
        self._is_local = Path(name).expanduser().is_dir()
        if not name or is_url(name) or Path(name).expanduser().is_file():
            raise ValueError("--like takes a local folder or a name on the hub, not a file or a URL.")
        self.folder = self._fetch(*_WANTED)
        self.is_adapter = (self.folder / ADAPTER_CONFIG).is_file()
        path = self.folder / (ADAPTER_CONFIG if self.is_adapter else CONFIG)
        if not path.is_file():
            raise ValueError(f"{name} has no {CONFIG} or {ADAPTER_CONFIG}. Name a folder that save_pretrained wrote.")
        try:
            self.config: Json = {**json.loads(_read(path, _LARGEST_CONFIG))}  # a TypeError for anything but an object
        except (ValueError, TypeError, RecursionError) as error:
            raise ValueError(f"{path} is no configuration ({first_line(error)}). Save or fetch it again.") from None

    def _fetch(self, *patterns: str) -> Path:
        """Return the model's local folder. From the hub, first download the files that match ``patterns``."""
        if self._is_local:
            return Path(self.name).expanduser()
        hub = library("huggingface_hub", f"{self.name} is no folder, and fetching it from the hub")
        try:
            return Path(hub.snapshot_download(self.name, allow_patterns=list(patterns)))
        except Exception as error:
            problem = f"{self.name} is no folder, and the hub does not give it ({first_line(error)})"
            raise ValueError(f"{problem}. Check the name, and log in if the model is gated.") from None

    @functools.cached_property
    def files(self) -> dict[str, bytes]:
        """The tokenizer, the chat templates, the generation config and the like, by name."""
        found = {}
        for path in sorted([*self.folder.iterdir(), *self.folder.glob(f"{_TEMPLATES}/*")]):
            if _matches(path, _WANTED) and not _matches(path, _UNWANTED) and path.is_file():
                found[path.relative_to(self.folder).as_posix()] = _read(path, _LARGEST_FILE)
        return found

    def weight_names(self) -> set[str]:
        """Return the names in the model's own files, or none if those files are not at hand."""
        index = self.folder / INDEX
        # A clone without Git LFS has a pointer in place of the weights, and is still good for its other files.
        with contextlib.suppress(Exception):
            if index.is_file():
                return set(json.loads(_read(index, _LARGEST_FILE))["weight_map"])
            with library("safetensors", "--like").safe_open(self.folder / WEIGHTS, "pt") as file:
                return set(file.keys())
        return set()

    def adapter_weights(self) -> dict[str, Tensor]:
        """Return the adapter's weights, or none if the folder has the adapter's configuration alone."""
        folder = self._fetch("adapter_model.*")
        path = folder / ADAPTER_WEIGHTS
        if path.is_file():
            reader = library("safetensors.torch", "Reading an adapter")
            try:
                return reader.load_file(path)
            except Exception as error:
                raise ValueError(f"{path} cannot be read ({first_line(error)}). Save or fetch it again.") from None
        path = folder / "adapter_model.bin"
        if path.is_file():
            return dict(open_checkpoint(path).state)
        return {}

    def weights(self, config: "PreTrainedConfig", dtype: torch.dtype | None) -> dict[str, Tensor]:
        """Return the model's state as transformers loads it, which knows the names of older releases."""
        import transformers

        model_class = class_of(config) or transformers.AutoModel
        place = self.folder if self._is_local else self.name
        options = {"dtype": dtype or "auto", "ignore_mismatched_sizes": True, "trust_remote_code": False}
        try:
            return model_class.from_pretrained(place, config=config, **options).state_dict()
        except Exception as error:
            problem = f"The checkpoint has no frozen weights, and those of {self.name} cannot be loaded"
            raise ValueError(f"{problem} ({first_line(error)}). Give --like the model that was fine-tuned.") from None


def _matches(path: Path, patterns: tuple[str, ...]) -> bool:
    return any(fnmatch.fnmatch(path.name, pattern) for pattern in patterns)


def _read(path: Path, limit: int) -> bytes:
    size = path.stat().st_size
    if size > limit:
        raise ValueError(f"{path} has {format_bytes(size)}, and may have {format_bytes(limit)}. Move it elsewhere.")
    return path.read_bytes()
