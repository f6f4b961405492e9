"""Which checkpoints a handler keeps, what they are called, and how they are found again after a restart."""

import contextlib
import itertools
import math
import re
import string
from collections.abc import Collection, Mapping
from typing import NamedTuple

from ignite_zero import _ignite
from ignite_zero._checkpoint.formats.reader import read_extras
from ignite_zero._storage import downloads, storage_at
from ignite_zero._storage.url import Location
from ignite_zero._tree import StateDict

_INTEGER = r" *[-+]?\d+"
_NUMBER = r" *[-+]?(?:\d+(?:\.\d+)?(?:e[-+]?\d+)?|inf)"
_TAG = "zero_group_tag"  # a field that is added to the handler's pattern
Kept = list[tuple[float, str]]  # the priority and name of each checkpoint, the lowest first


class Plan(NamedTuple):
    """What one save writes, keeps and deletes. The saving rank makes it."""

    filename: str
    priority: float
    kept: Kept
    obsolete: list[str]


class Retention:
    """Names, ranks and finds the checkpoints of a handler, by that handler's settings and Ignite's rules."""

    def __init__(self, handler: _ignite.HookedCheckpoint, tag: str = "", keys: Collection[str] | None = None) -> None:
        """
        Args:
            tag: what goes in front of each name, to tell it from those of another process group.
            keys: those of the checkpoint, if a subclass has made them differ from those of ``to_save``.
        """
        self._handler = handler
        self._tag = tag
        keys = handler.to_save if keys is None else keys
        self.name = next(iter(keys)) if len(keys) == 1 else "checkpoint"
        self._fields = {
            "global_step": None,
            "score": None,
            "filename_prefix": handler.filename_prefix,
            "ext": handler.ext,
            "name": self.name,
            "score_name": handler.score_name,
        }

    def admits(self, step: int | None, priority: float) -> bool:
        """Whether the kept checkpoints leave room for one of this priority."""
        handler = self._handler
        saved = _ignite.saved.get(self._handler)
        if not handler.score_function and any(item.priority == priority for item in saved):
            return True  # The state has moved on, though the step has not.
        if handler.score_function and saved:
            variants = [Retention(handler, self._tag, [name]) for name in self._possible_names()]
            names = {variant._filename_of(step, priority) for variant in variants}
            if any(item.filename in names and item.priority > priority for item in saved):
                return False
        return _ignite.has_room(handler) or _ignite.outranks_lowest(handler, priority)

    def _possible_names(self) -> list[str]:
        return ["checkpoint", *self._handler.to_save] if self._handler.zero_has_hook() else [self.name]

    def _filename_of(self, step: int | None, priority: float) -> str:
        score = f"{priority}" if isinstance(priority, int) else f"{priority:.4f}"
        return self.filename({"global_step": step, "score": score if self._handler.score_function else None})

    def plan(self, step: int | None, priority: float, failed: list[str]) -> Plan:
        """The plan for a checkpoint that has been admitted. ``failed`` are deleted too."""
        handler = self._handler
        filename = self._filename_of(step, priority)
        kept = [(item.priority, item.filename) for item in _ignite.saved.get(handler) if item.filename != filename]
        surplus = max(0, len(kept) + 1 - handler.n_saved) if handler.n_saved else 0
        names = [name for _, name in kept]
        obsolete = names[:surplus] + [name for name in failed if name not in (*names, filename)]
        remaining = sorted([*kept[surplus:], (priority, filename)], key=lambda item: item[0])
        return Plan(filename, priority, remaining, obsolete)

    def keep(self, kept: Kept) -> None:
        _ignite.saved.set(self._handler, [self._handler.Item(priority, name) for priority, name in kept])

    def filename(self, fields: StateDict) -> str:
        fields = {**self._fields, **fields}
        pattern = _ignite.filename_pattern(self._handler, fields["global_step"])
        return _with_tag_field(pattern).format(**fields, **{_TAG: self._tag})

    def matcher(self, tags: str | None = None, any_step: bool = False) -> re.Pattern[str]:
        """Return an expression for the names that the handler gives.

        Args:
            tags: an expression for the tags to match, in place of the handler's own.
            any_step: match a step that is no whole number too. Such a name may also be that of a score.
        """
        scored = self._handler.score_function
        varying = {_TAG: tags or re.escape(self._tag)}
        if scored:
            varying["score"] = _NUMBER
        if self._handler.zero_has_hook():
            varying["name"] = "|".join(re.escape(str(name)) for name in self._possible_names())
        if self._handler.global_step_transform or not scored:
            varying["global_step"] = _NUMBER if scored or any_step else _INTEGER
        pattern = _ignite.filename_pattern(self._handler, 0 if "global_step" in varying else None)
        try:
            return _name_matcher(_with_tag_field(pattern), self._fields, varying)
        except (KeyError, ValueError, TypeError):
            fields = list(self._fields)
            raise ValueError(f"filename_pattern={pattern!r} is not allowed. Use the fields {fields}.") from None

    def tags_in(self, root: Location, tags: str) -> set[str]:
        """Return the tags that match ``tags``, of all checkpoints that have the handler's names behind a tag."""
        return {match[_TAG] for match in _matches_in(root, self.matcher(tags))}

    def sweep(self, root: Location) -> None:
        """Remove what killed runs have left of their unfinished checkpoints."""
        matcher = self.matcher()
        for folder in storage_at(root).folders_at(matcher.pattern.count("/")):  # A pattern may name subfolders.
            storage_at(folder).sweep(lambda path: matcher.fullmatch(path.relative_to(root).as_posix()))

    def newest_first(self, root: Location) -> list[str]:
        """Return the names by step and file time. If those disagree, as after a copy or a roll-back, by serial."""
        root = downloads.cached(root)
        matches = [match for match in _matches_in(root, self._finder()) if self._is_ours(root, match[0])]
        steps = {match[0]: float(match.groupdict().get("global_step", 0)) for match in matches}
        if len(steps) < 2:
            return list(steps)
        times = dict(zip(steps, storage_at(root).at_once(lambda name: storage_at(root / name).modified(), steps)))
        names = sorted(steps, key=lambda name: (steps[name], times[name]), reverse=True)
        if all(steps[new] > steps[old] and times[new] > times[old] for new, old in itertools.pairwise(names)):
            return names
        serials = {name: serial for name in names if (serial := _serial(root / name)) is not None}
        return sorted(names, key=serials.__getitem__, reverse=True) if len(serials) == len(names) else names

    def _finder(self) -> re.Pattern[str]:
        return self.matcher(any_step=bool(self._handler.global_step_transform))

    def _is_ours(self, root: Location, name: str) -> bool:
        """Tell a name such as ``model_0.5.pt``, for half an epoch, from that of another handler's score."""
        if self.matcher().fullmatch(name):
            return True
        try:
            return read_extras(root / name).get("scored") is False
        except (ValueError, FileNotFoundError):
            return False

    def check_findable(self) -> None:
        """Raise if the pattern formats a step in such a way that ``newest_first`` would not know the name."""
        has_step = self._handler.global_step_transform or not self._handler.score_function
        with contextlib.suppress(TypeError):  # A pattern that needs a score or a step that there is not fails to save.
            example = self._filename_of(123_456 if has_step else None, 0.5)
            if not self._finder().fullmatch(example):
                raise ValueError(
                    f"resume cannot find checkpoints with names such as {example!r}. Write the step in "
                    "filename_pattern as a decimal number, or load the file that you mean with load_objects."
                )

    def last_kept(self, root: Location) -> Kept:
        """Return the checkpoints that are there, as the newest one that is not damaged lists them."""
        root = downloads.cached(root)
        names = self.newest_first(root)
        for name in names:
            with contextlib.suppress(ValueError, FileNotFoundError):
                kept = read_extras(root / name).get("kept", ())
                return [(priority, kept_name) for priority, kept_name in kept if kept_name in names]
        return []


def _with_tag_field(pattern: str) -> str:
    folder, slash, name = pattern.rpartition("/")
    return f"{folder}{slash}{{{_TAG}}}{name}"


def _matches_in(root: Location, matcher: re.Pattern[str]) -> list[re.Match[str]]:
    """Return the match of each checkpoint's name below ``root``. A pattern may name subfolders."""

    def matches_in(folder: Location) -> list[re.Match[str]]:
        prefix = "" if folder == root else f"{folder.relative_to(root).as_posix()}/"
        names = storage_at(folder).names(lambda name: matcher.fullmatch(prefix + name))
        return [match for name in names if (match := matcher.fullmatch(prefix + name))]

    folders = storage_at(root).folders_at(matcher.pattern.count("/"))
    return [match for folder in folders for match in matches_in(folder)]


def _name_matcher(pattern: str, fixed: StateDict, varying: Mapping[str, str]) -> re.Pattern[str]:
    """Matches the names that ``pattern.format`` can give, where ``varying`` has an expression for each free field."""
    pieces = []
    seen = set()
    for literal, field, specification, _ in string.Formatter().parse(pattern):
        pieces.append(re.escape(literal))
        if field is not None and field in varying:
            pieces.append(f"(?:{varying[field]})" if field in seen else f"(?P<{field}>{varying[field]})")
            seen.add(field)
        elif field is not None:
            pieces.append(re.escape(format(fixed[field], specification or "")))
    return re.compile("".join(pieces))


def _serial(path: Location) -> float | None:
    try:
        return read_extras(path).get("serial")
    except FileNotFoundError:
        return -math.inf
    except ValueError:
        return math.inf  # It may be the newest, so it is tried first, and the user hears what is wrong with it.
