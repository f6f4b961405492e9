"""What an optimizer keeps for all of its parameters together, such as ``group["step"]``.

Note [One step, many calls]: an optimizer of a known class is called once for each chunk, so that only one chunk's whole
tensors are in memory at a time. Each call finds the counters as they were before the step, and the step advances them
once. The known classes count only in three kinds of dict, the *holders*: the optimizer's attributes, its groups, and
its ``state``. Objects that a holder refers to are not searched.
"""

import contextlib
from collections.abc import Hashable, Iterable, Iterator, Mapping, MutableMapping
from typing import Any

from torch import Tensor

from ignite_zero._optim.outline import mapped
from ignite_zero._optim.wrapped import Unsupported, Wrapped

Place = tuple[int, Hashable]  # the number of a holder, and a key there

# The numbers of the first two holders. The groups follow.
_ATTRIBUTES = 0
_LOOSE = 1

_PLAIN = (bool, int, float, str)


class Counters:
    """The optimizer's attributes, the settings of its groups, and its state under other keys than parameters.

    Attributes:
        calls: how many calls have been made inside ``one_call``.
        changes: the numbers and strings that the calls so far have set.
    """

    def __init__(self, wrapped: Wrapped) -> None:
        self._name = wrapped.name
        optimizer = wrapped.optimizer
        self._holders: list[MutableMapping[Any, Any]] = [vars(optimizer), wrapped.loose, *optimizer.param_groups]
        self._before = [dict(holder) for holder in self._holders]
        self._before[_LOOSE] = mapped(wrapped.loose, _copy_of_tensor)  # MADGRAD counts in place, in a tensor
        self.calls = 0
        self.changes: dict[Place, object] = {}

    def reset(self) -> None:
        """Put everything back as it was when this object was made."""
        for number, (holder, before) in enumerate(zip(self._holders, self._before)):
            for key in holder.keys() - before.keys():
                del holder[key]
            holder.update(mapped(before, _copy_of_tensor) if number == _LOOSE else before)

    @contextlib.contextmanager
    def one_call(self) -> Iterator[None]:
        """Context for a call, which finds the counters as they were before the step. It adds to ``changes``."""
        if self.calls:
            self.reset()
        self.calls += 1
        yield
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
    return type(value) is type(other) and repr(value) == repr(other)  # by their text, so that NaN equals NaN


def _describe(place: Place) -> str:
    number, key = place
    if number == _ATTRIBUTES:
        return f"the attribute {key!r}"
    return f"state[{key!r}]" if number == _LOOSE else f"group[{key!r}]"
