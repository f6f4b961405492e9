"""The report of ``estimate``, as text for a person."""

import argparse
import json
from collections.abc import Iterator

from ignite_zero._cli.estimate.choices import Candidate, Report, Row, compute_tier
from ignite_zero._memory.tiers import DEVICE, DISK, HOST, TIERS
from ignite_zero._sizes import format_bytes

_UNITS = {"GiB": 2**30, "GB": 10**9, "MiB": 2**20, "MB": 10**6}


def describe(report: Report, args: argparse.Namespace, room: dict[str, int]) -> Iterator[str]:
    """Yield the report's lines. ``room`` has the tiers of known size."""
    parameters = f"{report['parameters']:,} parameters"
    if report["trainable"] != report["parameters"]:
        parameters += f" ({report['trainable']:,} trainable)"
    ranks = "1 rank" if args.ranks == 1 else f"{args.ranks:,} ranks"
    yield f"{args.model}: {parameters}, {args.precision}, {args.optimizer}, {ranks}"
    yield "Each rank holds this much model state (+ buffers), fastest first:"
    yield ""
    yield from _table(report["rows"], args)
    yield ""
    yield from _advice(report["rows"], args, room)
    if report["automatic"] is not None:
        chosen = ", ".join(f"{name}={json.dumps(value)}" for name, value in report["automatic"].items())
        yield f'stage="auto" would choose {chosen}.'

    if report["model_buffers"] >= 1 << 20:
        size = format_bytes(report["model_buffers"])
        yield f"Beside that state, each rank has {size} of the model's own buffers and quantisation constants."
    if report["activations"] is not None:
        kept = f"; {args.activations} more is kept free" if args.activations else ""
        yield f"The peak includes activations of up to {format_bytes(report['activations'])}{kept}."
    elif args.activations:
        yield f"Activations come on top of these figures; {args.activations} is kept free for them."
    else:
        yield "Activations come on top of these figures. Give --length to count them, or --activations."
    if report["overhead"]:
        yield f"{format_bytes(report['overhead'])} is kept free for CUDA's context and NCCL's buffers (--overhead)."


def _table(rows: list[Row], args: argparse.Namespace) -> Iterator[str]:
    tiers = [tier for tier in TIERS if tier != DEVICE or args.device != "cpu"]
    heading = [*Candidate._fields, *tiers]
    if rows[0]["peak"] is not None:
        heading.append("peak")
    lines = [[*heading, "fits"]]
    for row in rows:
        cells = [str(row["settings"].get(name, "-")) for name in Candidate._fields]
        cells += [_size_cell(row["state"][tier], row["buffers"].get(tier, 0)) for tier in tiers]
        if row["peak"] is not None:
            cells.append(format_bytes(row["peak"]))
        lines.append([*cells, _fits_cell(row)])

    widths = [max(map(len, column)) for column in zip(*lines)]
    for cells in lines:
        yield "  ".join(cell.ljust(width) for cell, width in zip(cells, widths)).rstrip()


def _size_cell(state: int, buffers: int) -> str:
    if buffers:
        return f"{format_bytes(state)} (+{format_bytes(buffers)})"
    return format_bytes(state) if state else "-"


def _fits_cell(row: Row) -> str:
    if row["excess"]:
        return f"no: {', '.join(row['excess'])}"
    return "yes" if row["fits"] else "?"


def _advice(rows: list[Row], args: argparse.Namespace, room: dict[str, int]) -> Iterator[str]:
    if compute_tier(args) not in room:
        yield f"Give --{compute_tier(args)}-memory to get a recommendation."
        return
    best = next((row for row in rows if row["fits"]), None)
    if best is None:
        nearest = min(rows, key=lambda row: sum(row["excess"].values()))
        lacking = " and ".join(f"{format_bytes(size)} more on the {tier}" for tier, size in nearest["excess"].items())
        yield f"Nothing fits. The nearest needs {lacking}. Use more ranks, more memory or a smaller model."
        return

    settings = ", ".join(f"{name}={json.dumps(_as_setting(name, value))}" for name, value in best["settings"].items())
    yield "The fastest that fits:"
    yield f"    ZeroConfig({settings})"
    for tier, option in ((HOST, "--host-memory"), (DISK, "--disk-space")):
        size = best["state"][tier] + best["buffers"].get(tier, 0)
        if size and tier not in room:
            yield f"That takes {format_bytes(size)} on the {tier} for each rank; give {option} to check it."


def _as_setting(name: str, value: str | int) -> str | int:
    """Return the value, with a size in bytes in its shortest exact spelling."""
    if isinstance(value, str) or not name.endswith("_memory"):
        return value
    for unit, scale in _UNITS.items():
        if value % scale == 0:
            return f"{value // scale}{unit}"
    return value
