"""Looking values up in a nested configuration, and reporting the keys that were never looked up."""

import difflib
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TypeVar, Union

T = TypeVar("T")
Value = Union[float, str, os.PathLike[str], None, Sequence["Value"], "Section"]  # noqa: UP007
Section = Mapping[str, Value]
_KeyPath = tuple[str, ...]


class KeyReader:
    """Hands out values by dotted name, such as ``fp16.enabled``.

    Attributes:
        origin: what errors call the configuration.
        found: the names that were asked for and have a value.
        automatic: the names that were asked for and are ``"auto"``.
        notes: lines for the warning, which the callers add.
    """

    def __init__(self, tree: Section, origin: str) -> None:
        self.tree = tree
        self.origin = origin
        self.found: list[str] = []
        self.automatic: list[str] = []
        self.notes: list[str] = []
        self._asked: set[_KeyPath] = set()

    def error(self, problem: str) -> ValueError:
        return ValueError(f"In {self.origin}, {problem}")

    def get(self, spellings: Mapping[str, Callable[[Value], T]]) -> T | None:
        """Return the value that the spellings of one key agree on, or ``None`` if it is absent, null or "auto".

        Each spelling has a function that converts its value, or raises a ``ValueError`` with what it expects.
        """
        values = {}
        for name, convert in spellings.items():
            value = self._look_up(name)
            if value == "auto":
                self.automatic.append(name)
            elif value is not None:
                try:
                    values[name] = convert(value)
                except ValueError as expected:
                    raise self.error(f"{name} is {value!r}. It must be {expected}.") from None
        if len(set(values.values())) > 1:
            raise self.error(f"{' and '.join(values)} are the same setting with different values. Keep one.")
        return next(iter(values.values()), None)

    def report(self, replacements: Mapping[str, str]) -> list[str]:
        """Return the lines of the warning. ``replacements`` says what takes the place of some unused keys."""
        lines = list(self.notes)
        meaningless = []
        for path in self._unused(self.tree, ()):
            name = ".".join(path)
            advice = replacements.get(name) or self._correction(path)
            if advice:
                lines.append(f"{name} is not used: {advice}")
            else:
                meaningless.append(name)
        if self.automatic:
            lines.append(f'"auto" leaves these at the defaults of ZeroConfig: {", ".join(self.automatic)}')
        if meaningless:
            lines.append(f"these have no meaning here: {', '.join(meaningless)}")
        return lines

    def _look_up(self, name: str) -> Value:
        path = tuple(name.split("."))
        self._asked.add(path)
        value: Value = self.tree
        for depth, key in enumerate(path):
            if not isinstance(value, Mapping):
                raise self.error(f"{'.'.join(path[:depth])} is {value!r}. It must be a section, {{{key!r}: ...}}.")
            value = value.get(key)
            is_section = depth + 1 < len(path)
            if value is None or (is_section and value == "auto"):
                return value
        self.found.append(name)
        return value

    def _unused(self, section: Section, above: _KeyPath) -> Iterator[_KeyPath]:
        """Yield the keys that were not asked for. A section in which nothing was asked for counts as one key."""
        for key, value in section.items():
            path = (*above, str(key))
            if not any(asked[: len(path)] == path for asked in self._asked):
                yield path
            elif isinstance(value, Mapping):
                yield from self._unused(value, path)

    def _correction(self, path: _KeyPath) -> str | None:
        """Return a suggestion, if the key looks like a misspelling of one that was asked for in its section."""
        depth = len(path) - 1
        siblings = {asked[depth] for asked in self._asked if len(asked) > depth and asked[:depth] == path[:-1]}
        close = difflib.get_close_matches(path[-1].strip().lower(), siblings, n=1, cutoff=0.9)
        return f"did you mean {close[0]!r}?" if close else None
