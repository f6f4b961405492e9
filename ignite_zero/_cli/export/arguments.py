"""The arguments of ``ignite-zero export``, and their checks."""

import argparse
import os
from pathlib import PurePath

import torch

from ignite_zero._checkpoint.formats.weight_files import write_pt, write_safetensors
from ignite_zero._cli.sandbox import add_no_limits
from ignite_zero._cli.stored_form import WEIGHTS
from ignite_zero._sizes import parse_bytes
from ignite_zero._storage.url import Location, location

HELP = "write a checkpoint's model as a plain file, or as a folder for from_pretrained"
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
WRITERS = {".safetensors": write_safetensors, ".pt": write_pt, ".pth": write_pt, ".bin": write_pt}
_SHARD_SIZE = "5GB"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("checkpoint", help="a .pt file or a sharded checkpoint; a path or a URL")
    add("output", help="a .pt or .safetensors file, or a folder for from_pretrained; a path or a URL")
    add("--like", metavar="MODEL", help="a model's or an adapter's folder or hub name, for its config and tokenizer")
    add("--key", help="the object to export, by its name in to_save (default: the model)")
    add("--dtype", choices=DTYPES, help="convert floating-point tensors (default: as saved)")
    add("--max-shard-size", metavar="SIZE", help=f"with --like, the most weights in a file (default: {_SHARD_SIZE})")
    add("--force", action="store_true", help="replace the output if it exists")
    add_no_limits(parser)


def most_file_bytes(args: argparse.Namespace) -> int:
    """Return how many bytes of weights go into one file."""
    if args.max_shard_size is None:
        return parse_bytes("--max-shard-size", _SHARD_SIZE)
    if args.like is None:
        raise ValueError("--max-shard-size has no meaning without --like. Give both.")
    if args.max_shard_size.strip()[-1:].isdigit():
        raise ValueError(f"--max-shard-size={args.max_shard_size} has no unit. Give one, as in {_SHARD_SIZE}.")
    return parse_bytes("--max-shard-size", args.max_shard_size)


def output_file(args: argparse.Namespace, checkpoint: Location) -> tuple[Location, bool]:
    """Return the file to write, and whether the user named a folder."""
    path = location(args.output)
    suffix = path.suffix
    has_slash = args.output.endswith(("/", os.sep))
    is_folder = suffix not in WRITERS or has_slash
    if args.like is not None and not is_folder:
        raise ValueError(f"--like writes a folder, and {path} names a file. Name a folder.")
    looks_like_a_file = suffix[1:].isalpha()  # unlike a folder such as "llama-3.1"
    if is_folder and looks_like_a_file and not (path.is_dir() or has_slash or args.like):
        raise ValueError(f"Cannot write a {suffix} file. Name a .pt or .safetensors file, or a folder ending in /.")
    target = path / WEIGHTS if is_folder else path
    if PurePath(target.resolve()).is_relative_to(checkpoint.resolve()):
        raise ValueError(f"{path} would change the checkpoint itself. Name another place.")
    if target.is_dir():
        raise ValueError(f"{target} is a folder. Name another file.")
    if target.exists() and not args.force:
        raise ValueError(f"{target} exists already. Name another place, or pass --force to replace it.")
    return target, is_folder
