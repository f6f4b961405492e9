"""``ignite-zero inspect``: what a checkpoint holds, and whether it is whole."""

import argparse
import sys
from collections.abc import Iterator, Mapping

from torch import Tensor
from tqdm import tqdm

from ignite_zero import _tree
from ignite_zero._checkpoint.formats.common import MANIFEST, METADATA, STRUCTURE, DamagedCheckpoint, OpenCheckpoint
from ignite_zero._cli.sandbox import add_no_limits, open_within_limits
from ignite_zero._cli.text import one_line, printable
from ignite_zero._sizes import format_bytes
from ignite_zero._storage import storage_at
from ignite_zero._storage.url import Location, location

HELP = "list what a checkpoint holds, and verify its checksums"
_LONGEST_SUMMARY = 160  # characters


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("checkpoint", help="a .pt file, a sharded checkpoint, or a folder of either; a path or a URL")
    parser.add_argument("--brief", action="store_true", help="leave out the list of tensors")
    add_no_limits(parser)


def run(args: argparse.Namespace) -> int:
    path = location(args.checkpoint)
    is_sharded_checkpoint = any((path / name).exists() for name in (MANIFEST, METADATA, STRUCTURE))
    if not is_sharded_checkpoint:
        names = [name for name in storage_at(path).names() if name.endswith(".pt")]
        if names:
            return _show_all(path, names, args.no_limits)
    _show(path, args.brief, args.no_limits)
    return 0


def _show_all(folder: Location, names: list[str], no_limits: bool) -> int:
    """Show each checkpoint in a folder briefly, and return the exit status."""
    refused = 0
    for name in names:
        try:
            _show(folder / name, brief=True, no_limits=no_limits)
        except (ValueError, OSError) as error:
            refused += 1
            verdict = "DAMAGED" if isinstance(error, DamagedCheckpoint) else "REFUSED"
            print(f"{verdict}: {one_line(error)}")
        print()
    print(f"{len(names) - refused} of {len(names)} checkpoints can be loaded.")
    return 1 if refused else 0


def verify(opened: OpenCheckpoint) -> None:
    """Verify all checksums, with a progress bar if that takes long."""
    total = sum(checksum.length for checksum in opened.checksums)
    with tqdm(total=total, desc="Verifying", unit="B", unit_scale=True, delay=1, leave=False, file=sys.stderr) as bar:
        for checksum in opened.checksums:
            checksum.verify()
            bar.update(checksum.length)


def _show(path: Location, brief: bool, no_limits: bool) -> None:
    opened, lines = open_within_limits(path, lambda opened: list(_describe(path, opened, brief)), no_limits)
    verify(opened)
    print(*lines, sep="\n")
    print("OK: all checksums are right." if opened.has_checksums else "Not verified: it was saved without checksums.")


def _describe(path: Location, opened: OpenCheckpoint, brief: bool) -> Iterator[str]:
    """Yield a line about the file, and one about each saved object. Unless ``brief``, list the object's tensors."""
    extras = opened.extras
    facts = ["sharded folder" if storage_at(path).locate().is_dir() else "single file"]
    facts.append(f"format version {extras['version']}" if extras else "not written by ignite_zero")
    if "ranks" in extras:
        facts.append(f"saved at world size {len(extras['ranks'])}")
    yield f"{printable(path)}: {', '.join(facts)}"

    state = opened.state
    holds_objects = isinstance(state, Mapping) and not any(isinstance(value, Tensor) for value in state.values())
    if extras.get("lone") or not holds_objects:
        state = {extras.get("lone") or "state": state}
    for key, value in state.items():
        tensors = _tree.find(value, Tensor)
        yield f"  {printable(key)}: {_summary(value, list(tensors.values()))}"
        if not brief:
            yield from _list_tensors(tensors)


def _list_tensors(tensors: Mapping[str, Tensor]) -> Iterator[str]:
    width = max(map(len, tensors), default=0)
    for name, tensor in tensors.items():
        dtype = str(tensor.dtype).removeprefix("torch.")
        note = " without values" if tensor.is_meta else ""
        yield f"    {printable(name):<{width}}  {dtype:<9} {tuple(tensor.shape)}{note}"


def _summary(value: object, tensors: list[Tensor]) -> str:
    """Return the size of an object's tensors, or the start of its values if it has no tensor."""
    if not tensors:
        items = value.items() if isinstance(value, Mapping) else [("value", value)]
        text = printable(", ".join(f"{key}={item!r}" for key, item in items))
        return text if len(text) <= _LONGEST_SUMMARY else f"{text[: _LONGEST_SUMMARY - 3]}..."
    distinct = {id(tensor): tensor for tensor in tensors}.values()
    elements = sum(tensor.numel() for tensor in distinct)
    size = sum(tensor.numel() * tensor.itemsize for tensor in distinct)
    return f"{len(tensors):,} tensors, {elements:,} elements, {format_bytes(size)}"
