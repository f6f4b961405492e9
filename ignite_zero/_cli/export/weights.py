"""``ignite-zero export``: a model's weights from any checkpoint, as a plain file."""

import argparse
import contextlib
import functools
import json
import os
import sys
from collections.abc import Mapping
from pathlib import PurePath
from typing import TypeGuard

import torch
from torch import Tensor
from tqdm import tqdm

from ignite_zero._checkpoint.formats import weight_files as export
from ignite_zero._checkpoint.formats.common import Extras, OpenCheckpoint
from ignite_zero._checkpoint.restore import CHECKPOINTER
from ignite_zero._cli.export.like import is_partial, like
from ignite_zero._cli.inspect import verify
from ignite_zero._cli.pretrained import Pretrained, is_loaded
from ignite_zero._cli.sandbox import add_no_limits, open_within_limits
from ignite_zero._cli.stored_form import INDEX, WEIGHTS
from ignite_zero._sizes import parse_bytes
from ignite_zero._storage import storage_at
from ignite_zero._storage.url import Location, location
from ignite_zero._tree import Keys, StateDict, dotted, leaves, rebuild

HELP = "write a checkpoint's model as a plain file, or as a folder for from_pretrained"
_SHARD_SIZE = "5GB"
_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
_WRITERS = {".safetensors": export.write_safetensors} | dict.fromkeys((".pt", ".pth", ".bin"), export.write_pt)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("checkpoint", help="a .pt file or a sharded checkpoint; a path or a URL")
    add("output", help="a .pt or .safetensors file, or a folder for from_pretrained; a path or a URL")
    add("--like", metavar="MODEL", help="a model's or an adapter's folder or hub name, for its config and tokenizer")
    add("--key", help="the object to export, by its name in to_save (default: the model)")
    add("--dtype", choices=_DTYPES, help="convert floating-point tensors (default: as saved)")
    add("--max-shard-size", metavar="SIZE", help=f"with --like, the most weights in a file (default: {_SHARD_SIZE})")
    add("--force", action="store_true", help="replace the output if it exists")
    add_no_limits(parser)


def run(args: argparse.Namespace) -> int:
    source = location(args.checkpoint)
    dtype = _DTYPES.get(args.dtype)
    file_bytes = _file_bytes(args)
    target, for_pretrained = _target(args, source)
    choose_weights = functools.partial(_weights, key=args.key, source=source)
    opened, (key, state) = open_within_limits(source, choose_weights, args.no_limits)
    if args.like is None:
        verify(opened)
        _write_weights(key, target.parent, {target.name: state}, dtype)
        _write_config(opened.extras, key, target, for_pretrained, args)
        return 0

    folder = target.parent
    model = Pretrained(args.like)
    stale = _in_the_way(folder, model, args.force)
    verify(opened)
    made = like(model, state, opened.extras, key, dtype, file_bytes)
    if INDEX in stale and len(made.weights) > 1:
        # If this export stops half way, the old index would pass a mix of old and new files for one model.
        (folder / INDEX).unlink()
    _write_weights(key, folder, made.weights, dtype)
    for name, content in made.other_files.items():
        _write(folder / name, content)
    for name in stale - {*made.weights, *made.other_files}:
        (folder / name).unlink()
    print(f"Wrote {', '.join(made.other_files)} beside it", *made.notes, sep="\n")
    return 0


def _file_bytes(args: argparse.Namespace) -> int:
    if args.max_shard_size is None:
        return parse_bytes("--max-shard-size", _SHARD_SIZE)
    if args.like is None:
        raise ValueError("--max-shard-size has no meaning without --like. Give both.")
    if args.max_shard_size.strip()[-1:].isdigit():
        raise ValueError(f"--max-shard-size={args.max_shard_size} has no unit. Give one, as in {_SHARD_SIZE}.")
    return parse_bytes("--max-shard-size", args.max_shard_size)


def _target(args: argparse.Namespace, checkpoint: Location) -> tuple[Location, bool]:
    """Return the file to write, and whether the user named a folder."""
    path = location(args.output)
    suffix = path.suffix
    has_slash = args.output.endswith(("/", os.sep))
    is_folder = suffix not in _WRITERS or has_slash
    if args.like is not None and not is_folder:
        raise ValueError(f"--like writes a folder, and {path} names a file. Name a folder.")
    if is_folder and suffix[1:].isalpha() and not (path.is_dir() or has_slash or args.like):
        raise ValueError(f"Cannot write a {suffix} file. Name a .pt or .safetensors file, or a folder ending in /.")
    target = path / WEIGHTS if is_folder else path
    if PurePath(target.resolve()).is_relative_to(checkpoint.resolve()):
        raise ValueError(f"{path} would change the checkpoint itself. Name another place.")
    if target.is_dir():
        raise ValueError(f"{target} is a folder. Name another file.")
    if target.exists() and not args.force:
        raise ValueError(f"{target} exists already. Name another place, or pass --force to replace it.")
    return target, is_folder


def _in_the_way(folder: Location, model: Pretrained, force: bool) -> set[str]:
    """Return the files of an earlier model in the output, which ``from_pretrained`` would mix with the new ones."""
    if folder.resolve() == model.folder.resolve():
        raise ValueError(f"{folder} is the model given to --like. Name another place.")
    names = set(storage_at(folder).entries())
    stale = set(filter(is_loaded, names))
    if not force and (found := stale | (names & model.files.keys())):
        raise ValueError(f"{folder / min(found)} exists already. Name another place, or pass --force to replace it.")
    return stale


def _weights(opened: OpenCheckpoint, key: str | None, source: Location) -> tuple[str, StateDict]:
    key, state = _choose(opened, key, source)
    export.check_values(state, source, storage_at(source).total_size())
    return key, state


def _is_weights(state: object) -> TypeGuard[StateDict]:
    return isinstance(state, Mapping) and any(isinstance(value, Tensor) for value in state.values())


def _choose(opened: OpenCheckpoint, key: str | None, source: Location) -> tuple[str, StateDict]:
    state = opened.state
    lone = opened.extras.get("lone")  # the name of the only object, if it was saved without its key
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


def _write_weights(key: str, folder: Location, files: dict[str, StateDict], dtype: torch.dtype | None) -> None:
    storage_at(folder).make_folder()
    total = sum(leaf.numel() for _, leaf in leaves(files) if isinstance(leaf, Tensor))
    with contextlib.ExitStack() as stack:
        # The bar appears with the first tensor, so that a refusal before it stays one line.
        options = {"total": total, "desc": "Exporting", "unit": " elements", "unit_scale": True, "file": sys.stderr}
        bar = functools.cache(lambda: stack.enter_context(tqdm(**options)))
        for name, state in files.items():
            path = folder / name
            _WRITERS[path.suffix](state, path, dtype, lambda count: bar().update(count))
    print(f"Wrote {key!r} to {path}" if len(files) == 1 else f"Wrote {key!r} to {len(files)} files in {folder}")


def _write(path: Location, content: bytes) -> None:
    storage_at(path.parent).make_folder()
    with storage_at(path).create() as sink:
        sink.write(content)


def _write_config(extras: Extras, key: str, weights: Location, for_pretrained: bool, args: argparse.Namespace) -> None:
    if is_partial(extras, key):
        print("The checkpoint has the trainable weights only. For a folder that from_pretrained opens, pass --like.")
        return
    text = extras.get("configs", {}).get(key)
    path = weights.with_name("config.json")
    wanted = for_pretrained or weights.name in (WEIGHTS, "pytorch_model.bin")
    if not wanted or (path.exists() and not (args.force and text)):
        return
    if text is None:
        print(
            "The checkpoint has no configuration. For from_pretrained, pass --like with the model's name, or with a "
            "folder that its save_pretrained wrote."
        )
        return
    config = json.loads(text)
    if args.dtype:
        config["dtype"] = str(_DTYPES[args.dtype]).removeprefix("torch.")
    _write(path, json.dumps(config, indent=2).encode())
    print(f"Wrote its configuration to {path}")
