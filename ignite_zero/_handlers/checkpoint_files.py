"""The files of one ``Checkpoint``: writing one through a save handler, and finding them again after a restart."""

from __future__ import annotations

import contextlib
import inspect
import math
import re
import string
import warnings
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from ignite.handlers import DiskSaver
from ignite.handlers.checkpoint import BaseSaveHandler

from ignite_zero._checkpoint import files
from ignite_zero._checkpoint.reader import open_checkpoint

INTEGER = r" *[-+]?\d+"
NUMBER = r" *[-+]?(?:\d+(?:\.\d+)?(?:e[-+]?\d+)?|inf)"


def write_through(saver: Any, checkpoint: Mapping[str, Any], filename: str, metadata: Mapping[str, Any]) -> None:
    """Call a save handler once. When a ``DiskSaver`` returns, its file is on the disk."""
    arguments = (checkpoint, filename, metadata)
    with contextlib.suppress(ValueError):  # Some built-in callables have no signature.
        try:
            inspect.signature(saver).bind(*arguments)
        except TypeError:
            arguments = arguments[:2]  # type: ignore[assignment]
    with files.with_crcs(), _durable(saver):
        saver(*arguments)
    if isinstance(saver, DiskSaver) and (saver.dirname / filename).exists():
        for path in (saver.dirname / filename, saver.dirname):  # A subclass may have written it in its own way.
            files.sync(path)


def remove_through(saver: Any, names: list[str]) -> None:
    """The new checkpoint is safe by now, so training need not stop if this fails."""
    for name in names if isinstance(saver, BaseSaveHandler) else ():
        path = saver.dirname / name if isinstance(saver, DiskSaver) else None
        try:
            if path and path.is_dir():  # An earlier run saved it with ShardedSaver.
                files.delete(path)
            else:
                saver.remove(name)
        except OSError as error:
            if path is None or path.exists():
                warnings.warn(f"The old checkpoint {name} could not be deleted: {error}", stacklevel=2)


@contextlib.contextmanager
def _durable(saver: Any) -> Iterator[None]:
    """``DiskSaver`` renames a file that it has not flushed, so its last step is replaced for the time of the call."""
    if not isinstance(saver, DiskSaver) or getattr(saver._save_func, "__func__", None) is not DiskSaver._save_func:
        yield
        return

    def save(checkpoint: Mapping[str, Any], path: Path, func: Callable[..., None]) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        with files.replacing(path) as partial, files.Sink(partial) as sink:
            func(checkpoint, sink, **saver.kwargs)
        written.append(path)

    written: list[Path] = []
    vars(saver)["_save_func"] = save
    try:
        yield
    finally:
        del vars(saver)["_save_func"]
    if not written and type(saver) is DiskSaver:
        raise RuntimeError(
            "DiskSaver wrote nothing, because ignite.distributed does not take this process for its save_on_rank. "
            "Build the DiskSaver after the process group, or call ignite.distributed.sync()."
        )


def name_matcher(pattern: str, fixed: Mapping[str, Any], varying: Mapping[str, str]) -> re.Pattern[str]:
    """Matches the names that ``pattern.format`` can give, where ``varying`` has an expression for each free field."""
    pieces, seen = [], set()
    for literal, field, specification, _ in string.Formatter().parse(pattern):
        pieces.append(re.escape(literal))
        if field is not None and field in varying:
            pieces.append(f"(?:{varying[field]})" if field in seen else f"(?P<{field}>{varying[field]})")
            seen.add(field)
        elif field is not None:
            pieces.append(re.escape(format(fixed[field], specification or "")))
    return re.compile("".join(pieces))


def _folders(root: Path, depth: int) -> list[Path]:
    """A pattern may put checkpoints into folders below the saver's."""
    return [path for path in root.glob("/".join("*" * depth)) if path.is_dir()] if depth else [root]


def sweep(root: Path, matcher: re.Pattern[str]) -> None:
    for folder in _folders(root, matcher.pattern.count("/")):
        prefix = folder.relative_to(root)
        files.sweep(folder, lambda name, prefix=prefix: matcher.fullmatch((prefix / name).as_posix()))  # type: ignore[misc]


def newest_first(root: Path, matcher: re.Pattern[str]) -> list[str]:
    """Steps and file times usually agree. If not, as after a copy or a roll-back, the checkpoints themselves say."""
    steps, times = {}, {}
    for folder in _folders(root, matcher.pattern.count("/")):
        for name in files.names_in(folder):
            relative = (folder / name).relative_to(root).as_posix()
            if match := matcher.fullmatch(relative):
                with contextlib.suppress(FileNotFoundError):
                    times[relative] = files.locate(folder / name).stat().st_mtime_ns
                    steps[relative] = float(match.groupdict().get("global_step", 0))
    names = sorted(steps, key=lambda name: (steps[name], times[name]), reverse=True)
    if all(steps[new] > steps[old] and times[new] > times[old] for new, old in zip(names, names[1:])):
        return names
    serials: dict[str, Any] = {name: _serial(root / name) for name in names}
    return names if None in serials.values() else sorted(names, key=serials.__getitem__, reverse=True)


def last_kept(root: Path, matcher: re.Pattern[str]) -> list[tuple[float, str]]:
    """The priority and name of each checkpoint that is there, as the newest readable one lists them."""
    names = newest_first(root, matcher)
    for name in names:
        with contextlib.suppress(ValueError, OSError):
            return [each for each in open_checkpoint(root / name).extras.get("kept", ()) if each[1] in names]
    return []


def _serial(path: Path) -> float | None:
    try:
        return open_checkpoint(path).extras.get("serial")
    except (ValueError, OSError):
        return math.inf  # It may be the newest, so it is tried first, and the user hears what is wrong with it.
