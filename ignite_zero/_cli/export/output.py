"""Carrying out ``ignite-zero export``: writing a plain file, or a folder like that of another model."""

import argparse
import contextlib
import functools
import json
import sys

import torch
from torch import Tensor
from tqdm import tqdm

from ignite_zero._checkpoint.formats.common import Extras
from ignite_zero._cli.export.arguments import DTYPES, WRITERS, most_file_bytes, output_file
from ignite_zero._cli.export.choice import choose_model
from ignite_zero._cli.export.like import ExportedFolder, folder_like, is_partial
from ignite_zero._cli.inspect import verify
from ignite_zero._cli.pretrained import CONFIG, Pretrained, is_loaded
from ignite_zero._cli.sandbox import open_within_limits
from ignite_zero._cli.stored_form import INDEX, WEIGHTS
from ignite_zero._storage import storage_at
from ignite_zero._storage.url import Location, location
from ignite_zero._tree import StateDict, leaves


def run(args: argparse.Namespace) -> int:
    source = location(args.checkpoint)
    dtype = DTYPES.get(args.dtype)
    file_bytes = most_file_bytes(args)
    target, names_a_folder = output_file(args, source)
    choose = functools.partial(choose_model, key=args.key, source=source)
    opened, (key, state) = open_within_limits(source, choose, args.no_limits)
    if args.like is None:
        verify(opened)
        _write_weights(key, target.parent, {target.name: state}, dtype)
        _write_config(opened.extras, key, target, names_a_folder, args)
        return 0

    model = Pretrained(args.like)
    stale = _files_of_earlier_model(target.parent, model, args.force)
    verify(opened)
    exported = folder_like(model, state, opened.extras, key, dtype, file_bytes)
    _write_folder(key, target.parent, exported, stale, dtype)
    return 0


def _files_of_earlier_model(folder: Location, model: Pretrained, force: bool) -> set[str]:
    """Return the files in the output that ``from_pretrained`` would mix with the new ones. They need ``force``."""
    if folder.resolve() == model.folder.resolve():
        raise ValueError(f"{folder} is the model given to --like. Name another place.")
    names = set(storage_at(folder).entries())
    stale = set(filter(is_loaded, names))
    if not force:
        in_the_way = stale | (names & model.files.keys())
        if in_the_way:
            path = folder / min(in_the_way)
            raise ValueError(f"{path} exists already. Name another place, or pass --force to replace it.")
    return stale


def _write_folder(
    key: str, folder: Location, exported: ExportedFolder, stale: set[str], dtype: torch.dtype | None
) -> None:
    """Write the folder's files, and then remove the ``stale`` files that none of them has replaced."""
    if INDEX in stale and len(exported.weights) > 1:
        # If this export stops half way, the old index would pass a mix of old and new files for one model.
        (folder / INDEX).unlink()
    _write_weights(key, folder, exported.weights, dtype)
    for name, content in exported.other_files.items():
        _write(folder / name, content)
    for name in stale - {*exported.weights, *exported.other_files}:
        (folder / name).unlink()
    print(f"Wrote {', '.join(exported.other_files)} beside it", *exported.notes, sep="\n")


def _write_weights(key: str, folder: Location, files: dict[str, StateDict], dtype: torch.dtype | None) -> None:
    storage_at(folder).make_folder()
    total = sum(leaf.numel() for _, leaf in leaves(files) if isinstance(leaf, Tensor))
    with contextlib.ExitStack() as stack:
        bar = None

        def progress(numel: int) -> None:
            nonlocal bar
            if bar is None:  # The bar appears with the first tensor, so that a refusal before it stays one line.
                bar = tqdm(total=total, desc="Exporting", unit=" elements", unit_scale=True, file=sys.stderr)
                stack.enter_context(bar)
            bar.update(numel)

        for name, state in files.items():
            path = folder / name
            WRITERS[path.suffix](state, path, dtype, progress)
    print(f"Wrote {key!r} to {path}" if len(files) == 1 else f"Wrote {key!r} to {len(files)} files in {folder}")


def _write(path: Location, content: bytes) -> None:
    storage_at(path.parent).make_folder()
    with storage_at(path).create() as sink:
        sink.write(content)


def _write_config(extras: Extras, key: str, weights: Location, names_a_folder: bool, args: argparse.Namespace) -> None:
    """Write the saved configuration beside ``weights``, if that file has a name that ``from_pretrained`` looks for."""
    if is_partial(extras, key):
        print("The checkpoint has the trainable weights only. For a folder that from_pretrained opens, pass --like.")
        return
    text = extras.get("configs", {}).get(key)
    path = weights.with_name(CONFIG)
    if not names_a_folder and weights.name not in (WEIGHTS, "pytorch_model.bin"):
        return
    if path.exists() and not (args.force and text):
        return
    if text is None:
        print(
            "The checkpoint has no configuration. For from_pretrained, pass --like with the model's name, or with a "
            "folder that its save_pretrained wrote."
        )
        return
    config = json.loads(text)
    if args.dtype:
        config["dtype"] = str(DTYPES[args.dtype]).removeprefix("torch.")
    _write(path, json.dumps(config, indent=2).encode())
    print(f"Wrote its configuration to {path}")
