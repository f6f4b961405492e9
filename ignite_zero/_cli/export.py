"""``ignite-zero export``: a model's weights from any checkpoint, as a plain file."""

import argparse
import json
import os
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import TypeGuard

import torch
from torch import Tensor
from tqdm import tqdm

from ignite_zero._checkpoint import storage
from ignite_zero._checkpoint.formats import export
from ignite_zero._checkpoint.formats.common import OpenCheckpoint
from ignite_zero._checkpoint.formats.reader import open_checkpoint
from ignite_zero._checkpoint.restore import CHECKPOINTER
from ignite_zero._cli.inspect import verify
from ignite_zero._tree import Keys, StateDict, dotted, leaves, rebuild

HELP = "write a checkpoint's model as a plain .pt or safetensors file"
_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
_WRITERS = {".safetensors": export.write_safetensors} | dict.fromkeys((".pt", ".pth", ".bin"), export.write_pt)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("checkpoint", type=Path, help="a .pt file or a sharded checkpoint")
    parser.add_argument("output", help="a .pt or .safetensors file, or a folder for from_pretrained")
    parser.add_argument("--key", help="the object to export, by its name in to_save (default: the model)")
    parser.add_argument("--dtype", choices=_DTYPES, help="convert floating-point tensors (default: as saved)")
    parser.add_argument("--force", action="store_true", help="replace the output if it exists")


def run(args: argparse.Namespace) -> int:
    target, for_pretrained = _target(args.output, args.checkpoint.expanduser(), args.force)
    opened = open_checkpoint(args.checkpoint)
    key, state = _choose(opened, args.key, args.checkpoint)
    verify(opened)
    storage.make_folder(target.parent, exist_ok=True)
    total = sum(leaf.numel() for _, leaf in leaves(state) if isinstance(leaf, Tensor))
    with tqdm(total=total, desc="Exporting", unit=" elements", unit_scale=True, file=sys.stderr) as bar:
        _WRITERS[target.suffix](state, target, _DTYPES.get(args.dtype), bar.update)
    print(f"Wrote {key!r} to {target}")
    if for_pretrained or target.name in ("model.safetensors", "pytorch_model.bin"):
        _write_config(opened.extras.get("configs", {}).get(key), target.with_name("config.json"), args)
    return 0


def _target(output: str, checkpoint: Path, force: bool) -> tuple[Path, bool]:
    """The file to write, and whether the user named a folder."""
    path = Path(output).expanduser()
    suffix, has_slash = path.suffix, output.endswith(("/", os.sep))
    is_folder = suffix not in _WRITERS or has_slash
    if is_folder and suffix[1:].isalpha() and not (path.is_dir() or has_slash):
        raise ValueError(f"Cannot write a {suffix} file. Name a .pt or .safetensors file, or a folder ending in /.")
    target = path / "model.safetensors" if is_folder else path
    if checkpoint.resolve() in (target.resolve(), *target.resolve().parents):
        raise ValueError(f"{output} would change the checkpoint itself. Name another place.")
    if target.is_dir():
        raise ValueError(f"{target} is a folder. Name another file.")
    if target.exists() and not force:
        raise ValueError(f"{target} exists already. Name another place, or pass --force to replace it.")
    return target, is_folder


def _is_weights(state: object) -> TypeGuard[StateDict]:
    return isinstance(state, Mapping) and any(isinstance(value, Tensor) for value in state.values())


def _choose(opened: OpenCheckpoint, key: str | None, source: Path) -> tuple[str, StateDict]:
    state, lone = opened.state, opened.extras.get("lone")
    found = _weights_in(state, ())
    if lone or (_is_weights(state) and not found):
        rest = rebuild(state, lambda _, leaf: leaf)
        rest.pop(CHECKPOINTER, None)
        found = {lone or "model": rest} if _is_weights(rest) else {}
    if not found:
        raise ValueError(f"{source} holds no model's weights. `ignite-zero inspect` lists what it does hold.")
    if key is None and ("model" in found or len(found) == 1):
        key = "model" if "model" in found else next(iter(found))
    if key not in found:
        problem = "holds several models" if key is None else f"has no model under {key!r}"
        raise ValueError(f"{source} {problem}. Choose one with --key: {', '.join(map(repr, found))}.")
    return key, found[key]


def _weights_in(state: object, keys: Keys) -> dict[str, StateDict]:
    if keys and _is_weights(state):
        return {dotted(keys): state}
    if not isinstance(state, Mapping | list | tuple) or (isinstance(state, Mapping) and "param_groups" in state):
        return {}
    items = state.items() if isinstance(state, Mapping) else enumerate(state)
    return {name: found for key, item in items for name, found in _weights_in(item, (*keys, key)).items()}


def _write_config(text: str | None, path: Path, args: argparse.Namespace) -> None:
    if path.exists() and not (args.force and text):
        return
    if text is None:
        print(
            f"The checkpoint has no configuration. For from_pretrained, put the model's config.json in {path.parent}. "
            "A wrapped model, such as a LoRA one, has other keys: load the weights into it and call save_pretrained."
        )
        return
    config = json.loads(text)
    if args.dtype:
        config["dtype"] = str(_DTYPES[args.dtype]).removeprefix("torch.")
    with storage.replacing(path) as partial, storage.Sink(partial) as sink:
        sink.write(json.dumps(config, indent=2).encode())
    print(f"Wrote its configuration to {path}")
