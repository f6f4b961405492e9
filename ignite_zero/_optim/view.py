"""What ``optimizer.state`` is while the state is sharded."""

import weakref
from collections.abc import Callable, Hashable, Iterator, MutableMapping
from typing import NoReturn

from torch import Tensor

from ignite_zero._optim.outline import State


class StateElsewhere(MutableMapping[Hashable, State]):
    """A mapping from which a parameter's state can be dropped, but not read.

    An ordinary dict in its place would seem empty, or would hold one rank's pieces.

    Args:
        loose: what the optimizer keeps under keys that are not parameters.
        drop: drops the state of one parameter, or of all. It is held weakly.
        stepped: whether any parameter may have state. Until then the mapping can be listed.
    """

    def __init__(self, loose: dict[Hashable, State], drop: Callable[[Tensor | None], None], stepped: bool) -> None:
        self._loose = loose
        self._drop = weakref.WeakMethod(drop)
        self.stepped = stepped

    def _refuse(self) -> NoReturn:
        raise RuntimeError(
            "The optimizer's state is sharded over the ranks, so optimizer.state cannot show it. Use the "
            "ZeroOptimizer's state_dict() and load_state_dict()."
        )

    def _drop_state(self, parameter: Tensor | None) -> None:
        drop = self._drop()
        if drop is None:
            self._refuse()
        drop(parameter)

    def __getitem__(self, key: Hashable) -> State:
        if isinstance(key, Tensor):
            self._refuse()
        return self._loose[key]

    def __setitem__(self, key: Hashable, value: object) -> None:
        if not isinstance(key, Tensor):
            self._loose[key] = value
        elif isinstance(value, dict) and not value:
            del self[key]
        else:
            self._refuse()

    def __delitem__(self, key: Hashable) -> None:
        if isinstance(key, Tensor):
            self._drop_state(key)
        else:
            del self._loose[key]

    def clear(self) -> None:
        self._drop_state(None)
        self._loose.clear()
        self.stepped = False

    def __iter__(self) -> Iterator[Hashable]:
        if self.stepped:
            self._refuse()
        return iter(self._loose)

    def __len__(self) -> int:
        if self.stepped:
            self._refuse()
        return len(self._loose)

    def __bool__(self) -> bool:
        return self.stepped or bool(self._loose)

    def __repr__(self) -> str:
        return "<sharded optimizer state>"
