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

# Expressions for a step or a score in a name. A pattern such as {global_step:6} pads them with spaces.
_INTEGER = r" *[-+]?\d+"
_NUMBER = r" *[-+]?(?:\d+(?:\.\d+)?(?:e[-+]?\d+)?|inf)"
_TAG = "zero_group_tag"  # a field that is added to the handler's pattern
Kept = list[tuple[float, str]]  # the priority and name of each checkpoint, the lowest first


class Ranking(NamedTuple):
    """What a checkpoint is named and ranked by."""

    step: int | None
    priority: float  # the score, or without one the step


class Plan(NamedTuple):
    """What one save writes, keeps and deletes. The saving rank makes it."""

    filename: str
    priority: float
    kept: Kept
    obsolete: list[str]


def name_for(keys: Collection[str]) -> str:
    """Return the field ``name`` in the file name of a checkpoint with these keys."""
    return next(iter(keys)) if len(keys) == 1 else "checkpoint"


class Retention:
    """Names, ranks and finds the checkpoints of a handler, by that handler's settings and Ignite's rules.

    Args:
        tag: what goes in front of each name, to tell it from the names of another process group.
        keys: the checkpoint's keys, if a subclass of ``Checkpoint`` has made them differ from those of ``to_save``.
    """

    def __init__(self, handler: _ignite.HookedCheckpoint, tag: str, keys: Collection[str] | None = None) -> None:
        self._handler = handler
        self._tag = tag
        self._name = name_for(handler.to_save if keys is None else keys)
        self._fields = {
            "global_step": None,
            "score": None,
            "filename_prefix": handler.filename_prefix,
            "ext": handler.ext,
            "name": self._name,
            "score_name": handler.score_name,
        }

    # Keeping

    def kept(self) -> Kept:
        """Return the checkpoints that the handler keeps."""
        return [(item.priority, item.filename) for item in _ignite.saved.get(self._handler)]

    def keep(self, kept: Kept) -> None:
        """Replace the handler's list of the checkpoints that it keeps."""
        _ignite.saved.set(self._handler, [self._handler.Item(priority, name) for priority, name in kept])

    def admits(self, ranking: Ranking) -> bool:
        """Return whether the kept checkpoints leave room for one with this ranking."""
        handler = self._handler
        if handler.score_function:
            if self._would_replace_better(ranking):
                return False
        elif any(priority == ranking.priority for priority, _ in self.kept()):
            return True  # A second save at the same step has the newer state.
        return _ignite.has_room(handler) or _ignite.outranks_lowest(handler, ranking.priority)

    def _would_replace_better(self, ranking: Ranking) -> bool:
        """Return whether a better checkpoint has the name that this one would get, as with a fixed name."""
        better = [name for priority, name in self.kept() if priority > ranking.priority]
        if not better:
            return False
        variants = [Retention(self._handler, self._tag, [name]) for name in self._possible_names()]
        return any(variant.filename_of(ranking) in better for variant in variants)

    def plan(self, ranking: Ranking, left_behind: list[str]) -> Plan:
        """Return the plan for a checkpoint that has been admitted. What a failed save has ``left_behind`` goes too."""
        n_saved = self._handler.n_saved
        filename = self.filename_of(ranking)
        others = [(priority, name) for priority, name in self.kept() if name != filename]
        other_names = [name for _, name in others]
        surplus = max(0, len(others) + 1 - n_saved) if n_saved else 0
        obsolete = other_names[:surplus]
        obsolete += [name for name in left_behind if name != filename and name not in other_names]
        kept = sorted([*others[surplus:], (ranking.priority, filename)], key=lambda item: item[0])
        return Plan(filename, ranking.priority, kept, obsolete)

    # Naming

    @property
    def basename(self) -> str:
        """The prefix and the name, such as ``"best_model"``."""
        return "_".join(str(part) for part in (self._handler.filename_prefix, self._name) if part)

    def filename_of(self, ranking: Ranking) -> str:
        score = None
        if self._handler.score_function:
            score = f"{ranking.priority}" if isinstance(ranking.priority, int) else f"{ranking.priority:.4f}"
        return self.filename({"global_step": ranking.step, "score": score})

    def filename(self, fields: StateDict) -> str:
        """Return the name that the handler's pattern gives with these fields in place of its own."""
        fields = {**self._fields, **fields, _TAG: self._tag}
        pattern = _ignite.filename_pattern(self._handler, fields["global_step"])
        return _with_tag_field(pattern).format(**fields)

    def _possible_names(self) -> list[str]:
        """Return what the field ``name`` may be. A subclass may keep only one object, whose key is then the name."""
        return ["checkpoint", *self._handler.to_save] if self._handler.zero_edits_state() else [self._name]

    @property
    def _has_step(self) -> bool:
        return bool(self._handler.global_step_transform or not self._handler.score_function)

    def matcher(self, tags: str | None = None, any_step: bool = False) -> re.Pattern[str]:
        """Return an expression for the names that the handler gives.

        Args:
            tags: an expression for the tags to match, in place of the handler's own.
            any_step: match a step that is no whole number too. Such a name may also be that of a score.
        """
        has_score = self._handler.score_function
        varying = {_TAG: tags or re.escape(self._tag)}
        if has_score:
            varying["score"] = _NUMBER
        if self._handler.zero_edits_state():
            varying["name"] = "|".join(re.escape(str(name)) for name in self._possible_names())
        if self._has_step:
            varying["global_step"] = _NUMBER if has_score or any_step else _INTEGER
        pattern = _ignite.filename_pattern(self._handler, 0 if self._has_step else None)
        try:
            return _name_matcher(_with_tag_field(pattern), self._fields, varying)
        except (KeyError, ValueError, TypeError):
            fields = list(self._fields)
            raise ValueError(f"filename_pattern={pattern!r} is not allowed. Use the fields {fields}.") from None

    # Finding

    def tags_in(self, root: Location, tags: str) -> set[str]:
        """Return the tags that match ``tags``, of all checkpoints that have the handler's names behind a tag."""
        return {match[_TAG] for match in _matches_in(root, self.matcher(tags))}

    def sweep(self, root: Location) -> None:
        """Remove what killed runs have left of their unfinished checkpoints."""
        matcher = self.matcher()
        for folder in _folders_to_search(root, matcher):
            storage_at(folder).sweep(lambda path: matcher.fullmatch(path.relative_to(root).as_posix()))

    def newest_first(self, root: Location) -> list[str]:
        """Return the names of the handler's checkpoints below ``root``, the most recently written first.

        Steps and file times usually give that order. If they disagree, as after a copy or a roll-back, the serial
        numbers inside the checkpoints are read.
        """
        root = downloads.cached(root)
        steps = self._steps_by_name(root)
        if len(steps) < 2:
            return list(steps)
        modified = storage_at(root).at_once(lambda name: storage_at(root / name).modified(), steps)
        times = dict(zip(steps, modified))
        names = sorted(steps, key=lambda name: (steps[name], times[name]), reverse=True)
        if all(steps[new] > steps[old] and times[new] > times[old] for new, old in itertools.pairwise(names)):
            return names
        serials = {}
        for name in names:
            serial = _serial_of(root / name)
            if serial is None:  # Something else than this package has written it.
                return names
            serials[name] = serial
        return sorted(names, key=lambda name: serials[name], reverse=True)

    def _steps_by_name(self, root: Location) -> dict[str, float]:
        """Return the handler's checkpoints below ``root``, each with the step in its name, or else 0."""
        steps = {}
        for match in _matches_in(root, self._wide_matcher()):
            name = match.group()
            if self._is_ours(root, name):
                steps[name] = float(match.groupdict().get("global_step", 0))
        return steps

    def _wide_matcher(self) -> re.Pattern[str]:
        """Return an expression for the handler's names, which allows a ``global_step_transform`` to give fractions."""
        return self.matcher(any_step=bool(self._handler.global_step_transform))

    def _is_ours(self, root: Location, name: str) -> bool:
        """Return whether a name such as ``model_0.5.pt`` is for half an epoch, and not for another handler's score."""
        if self.matcher().fullmatch(name):
            return True
        try:
            return read_extras(root / name).get("scored") is False
        except (ValueError, FileNotFoundError):
            return False

    def check_findable(self) -> None:
        """Raise if the pattern formats a step in such a way that ``newest_first`` would not know the name."""
        try:
            example = self.filename_of(Ranking(step=123_456 if self._has_step else None, priority=0.5))
        except TypeError:  # The pattern formats a score or a step that the handler does not have, so no save works.
            return
        if not self._wide_matcher().fullmatch(example):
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
    """Return the pattern with a field for the tag in front of the file's name, after any subfolders."""
    folders, slash, name = pattern.rpartition("/")
    return folders + slash + "{" + _TAG + "}" + name


def _folders_to_search(root: Location, matcher: re.Pattern[str]) -> list[Location]:
    """Return the folders in which the names may lie. A pattern such as ``"{global_step}/model.pt"`` has subfolders."""
    return list(storage_at(root).folders_at(matcher.pattern.count("/")))


def _matches_in(root: Location, matcher: re.Pattern[str]) -> list[re.Match[str]]:
    """Return the match of each checkpoint's name below ``root``."""

    def matches_in(folder: Location) -> list[re.Match[str]]:
        prefix = "" if folder == root else f"{folder.relative_to(root).as_posix()}/"

        def match_of(name: str) -> re.Match[str] | None:
            return matcher.fullmatch(prefix + name)

        names = storage_at(folder).names(match_of)
        return [match for match in map(match_of, names) if match]

    return [match for folder in _folders_to_search(root, matcher) for match in matches_in(folder)]


def _name_matcher(pattern: str, fixed: StateDict, varying: Mapping[str, str]) -> re.Pattern[str]:
    """Return an expression for the names that ``pattern.format`` can give.

    Args:
        fixed: the value of each field.
        varying: an expression for each field whose value is not fixed. Its first use becomes a group of that name.
    """
    pieces = []
    named = set()
    for literal, field, specification, _ in string.Formatter().parse(pattern):
        pieces.append(re.escape(literal))
        if field is None:
            continue
        if field in named:
            pieces.append(f"(?:{varying[field]})")
        elif field in varying:
            pieces.append(f"(?P<{field}>{varying[field]})")
            named.add(field)
        else:
            pieces.append(re.escape(format(fixed[field], specification or "")))
    return re.compile("".join(pieces))


def _serial_of(path: Location) -> float | None:
    """Return a checkpoint's serial number, which is higher the later it was written, or ``None`` if it has none."""
    try:
        return read_extras(path).get("serial")
    except FileNotFoundError:
        return -math.inf
    except ValueError:  # It is damaged. It may be the newest, so it is tried first, and the user hears what is wrong.
        return math.inf
