"""A pickle of a sharded model is an ordinary model, which loads without this package. A deep copy is sharded."""

import collections
import copy
import weakref
from collections.abc import Callable
from typing import Any

from torch import nn

ATTRIBUTE = "__getstate__"
State = dict[str, Any]


class StateGetter:
    """Takes the place of one module's ``__getstate__``.

    Args:
        strip: removes the library's hooks and attributes from a module.
        to_cpu: whether the weights are pickled on the CPU, so that the buffers must be too.
    """

    def __init__(self, module: nn.Module, strip: Callable[[nn.Module], None], to_cpu: bool) -> None:
        self.module = weakref.ref(module)
        self.strip = strip
        self.to_cpu = to_cpu

    def __call__(self) -> object:
        module = self.module()
        assert module is not None
        state = type(module).__getstate__(module)
        return _State(state, self) if isinstance(state, dict) else state

    def __deepcopy__(self, memo: dict[int, Any]) -> "StateGetter":
        """Return a getter for the module's copy. ``deepcopy`` has put that in ``memo`` before it copies attributes."""
        module = self.module()
        assert module is not None
        return StateGetter(memo.get(id(module), module), self.strip, self.to_cpu)

    def __reduce__(self) -> tuple[type, tuple[()]]:
        """Refuse, for a class that pickles its ``__dict__`` in a way of its own, hooks and all."""
        raise RuntimeError(
            f"A sharded {type(self.module()).__name__} cannot be pickled, because its class has its own way to do "
            "that. Save its state_dict(), or call unshard(model) or optimizer.destroy() first."
        )


class _State(State):
    """A module's attributes. ``pickle`` and ``deepcopy`` ask for them alike, and are told apart here."""

    def __init__(self, state: State, getter: StateGetter) -> None:
        super().__init__({name: value for name, value in state.items() if name != ATTRIBUTE})
        self._getter = getter

    def __deepcopy__(self, memo: dict[int, Any]) -> State:
        return copy.deepcopy({**self, ATTRIBUTE: self._getter}, memo)

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        plain = nn.Module()
        tables = {name for name, value in vars(plain).items() if isinstance(value, dict)}
        vars(plain).update({name: copy.copy(value) if name in tables else value for name, value in self.items()})
        self._getter.strip(plain)
        if self._getter.to_cpu:
            for name, buffer in list(plain.named_buffers(recurse=False, remove_duplicate=False)):
                if not buffer.is_meta:
                    setattr(plain, name, buffer.cpu())
        state = {name: value for name, value in vars(plain).items() if name in self}
        return collections.OrderedDict, (), None, None, iter(state.items())
