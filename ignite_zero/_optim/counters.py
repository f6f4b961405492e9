"""What an optimizer keeps for all of its parameters together, such as ``group["step"]``.

Note [One step, many calls]: an optimizer of a known class is called once for each chunk, so that only one chunk's whole
tensors are in memory at a time. Each call finds the counters as they were before the step, and the step advances them
once. Those classes are known to count only in plain attributes, in their groups, and under keys of ``state``. Nothing
that those refer to is looked at.
"""

from collections.abc import Hashable, Iterable, Mapping, MutableMapping
from typing import Any

from torch import Tensor

from ignite_zero._optim.outline import mapped
from ignite_zero._optim.wrapped import Unsupported, Wrapped

Place = tuple[int, Hashable]  # the number of a holder, and a key there
_ATTRIBUTES = 0  # the numbers of the holders. The groups follow these two.
_LOOSE = 1
_PLAIN = (bool, int, float, str)


class Counters:
    """The optimizer's attributes, the settings of its groups, and its state under other keys than parameters.

    Attributes:
        changes: the numbers and strings that the calls so far have set.
    """

    def __init__(self, wrapped: Wrapped) -> None:
        self._name = wrapped.name
        optimizer = wrapped.optimizer
        self._holders: list[MutableMapping[Any, Any]] = [vars(optimizer), wrapped.loose, *optimizer.param_groups]
        self._before = [dict(holder) for holder in self._holders]
        self._before[_LOOSE] = mapped(wrapped.loose, _copy_of_tensor)  # MADGRAD counts in place, in a tensor
        self.changes: dict[Place, object] = {}

    def reset(self) -> None:
        """Put everything back as it was when this object was made."""
        for number, (holder, before) in enumerate(zip(self._holders, self._before)):
            for key in holder.keys() - before.keys():
                del holder[key]
            holder.update(mapped(before, _copy_of_tensor) if number == _LOOSE else before)

    def note_call(self) -> None:
        """Add to ``changes`` what the last call has set."""
        found = {}
        for number, (holder, before) in enumerate(zip(self._holders, self._before)):
            for key, value in holder.items():
                if type(value) in _PLAIN and not _is_same(value, before.get(key)):
                    found[number, key] = value
        self._merge(found)

    def finish(self, everyone: Iterable[Mapping[Place, object]]) -> None:
        """Apply the ``changes`` of all ranks. A rank that has stepped nothing of a group may not have counted."""
        for changes in everyone:
            self._merge(changes)
        for (number, key), value in self.changes.items():
            self._holders[number][key] = value

    def _merge(self, changes: Mapping[Place, object]) -> None:
        for place, value in changes.items():
            if not _is_same(value, self.changes.setdefault(place, value)):
                raise Unsupported(
                    f"{self._name} keeps in {_describe(place)} a value that depends on several parameters. Set "
                    "optimizer_sharding='replicated'."
                )


def _copy_of_tensor(value: object) -> object:
    return value.clone() if isinstance(value, Tensor) else value


def _is_same(value: object, other: object) -> bool:
    return type(value) is type(other) and repr(value) == repr(other)  # also for NaN


def _describe(place: Place) -> str:
    number, key = place
    if number == _ATTRIBUTES:
        return f"the attribute {key!r}"
    return f"state[{key!r}]" if number == _LOOSE else f"group[{key!r}]"
