"""What an optimizer keeps for all of its parameters together: attributes, settings of groups, and loose state.

Note [One step, many calls]: a step may be tried and taken back, and may be made as one call for each chunk. Each call
must find the counters as they were before the step, and the step must advance them once.
"""

import collections
import contextlib
import functools
import logging
import operator
import pickle
import random
import types
from collections.abc import Callable, Hashable, Iterable, MutableMapping
from typing import Any

import numpy
import torch
from torch import Tensor, nn

from ignite_zero import _torch
from ignite_zero._optim.wrapped import HOOKS, Wrapped

Place = tuple[str | int, Hashable]  # "self", "state" or the number of a group; and a key there

_ATOMS = (type(None), bool, int, float, complex, str, bytes, torch.dtype, torch.device, numpy.generic)
_NOT_ITS_OWN = (nn.Parameter, nn.Module, logging.Logger, type, types.ModuleType, types.FunctionType, types.MethodType)
_SKIPPED: dict[object, set[str]] = {
    "self": {"state", "param_groups", *map(_torch.optimizer_hook_table, HOOKS)},
    "state": set(),
}


class Saved:
    """A value with all that it holds, which can be put back in place.

    Attributes:
        facts: equal for equal values. Tensors on a device count by their shape, since their values take a wait.
        tensors: those that it holds.
        generators: the states of the random generators that it holds.
    """

    def __init__(self, value: object, outside: set[int]) -> None:
        self.value, self._outside = value, outside
        self.tensors: list[Tensor] = []
        self.generators: list[object] = []
        self._restores: list[Callable[[], object]] = []
        self._seen: set[int] = set()
        self.facts = self._walk(value)

    def restore(self) -> None:
        for restore in self._restores:
            restore()

    def _walk(self, value: Any) -> object:
        if isinstance(value, _ATOMS):
            return repr(value)
        if id(value) in self._outside or isinstance(value, _NOT_ITS_OWN):
            return id(value) if id(value) in self._outside else type(value)
        if isinstance(value, tuple | frozenset):
            return [self._walk(each) for each in value]
        if id(value) in self._seen:
            return "again"
        self._seen.add(id(value))
        if isinstance(value, Tensor):
            return self._tensor(value)
        if isinstance(value, dict | list | set | collections.deque):
            content = list(value.items() if isinstance(value, dict) else value)
            self._restores.append(functools.partial(_refill, value, content))
            return [self._walk(each) for each in content]
        if isinstance(value, numpy.ndarray):
            if value.flags.writeable:
                self._restores.append(functools.partial(numpy.copyto, value, value.copy()))
            return value.tobytes()
        if (generator := _generator_state(value)) is not None:
            self._restores.append(generator[1])
            self.generators.append(generator[0])
            return generator[0]
        return type(value), self._walk(getattr(value, "__dict__", None))

    def _tensor(self, tensor: Tensor) -> object:
        self.tensors.append(tensor)
        if type(tensor) is not Tensor or tensor.layout != torch.strided:
            return type(tensor)
        self._restores.append(functools.partial(setattr, tensor, "data", tensor.data))
        if not tensor.is_cpu or tensor.is_inference():
            values = tensor.detach().clone()
            self._restores.append(lambda: tensor.data.copy_(values))
            return tensor.shape, tensor.dtype
        values = tensor.detach().clone(memory_format=torch.contiguous_format)
        self._restores.append(lambda: torch.equal(tensor, values) or tensor.data.copy_(values))
        return tensor.shape, tensor.dtype, hash(values.view(-1).view(torch.uint8).numpy().tobytes())


def _refill(container: Any, content: list[Any]) -> None:
    now = list(container.items() if isinstance(container, dict) else container)
    same = (lambda a, b: a[0] is b[0] and a[1] is b[1]) if isinstance(container, dict) else operator.is_
    if len(now) == len(content) and all(map(same, now, content)):  # others may be using it
        return
    container.clear()
    (container.update if isinstance(container, dict | set) else container.extend)(content)


def _generator_state(value: object) -> tuple[object, Callable[[], object]] | None:
    """The state of a random generator in a form that can be compared, and what puts it back."""
    state: Any
    if isinstance(value, torch.Generator):
        return (state := value.get_state()).numpy().tobytes(), lambda: value.set_state(state)
    if value is random or isinstance(value, random.Random):
        return (state := value.getstate()), lambda: value.setstate(state)
    if value is numpy.random or isinstance(value, numpy.random.RandomState):
        return pickle.dumps(state := value.get_state()), lambda: value.set_state(state)
    if isinstance(value, numpy.random.Generator):
        return repr(state := value.bit_generator.state), lambda: setattr(value.bit_generator, "state", state)
    return None


class Snapshot:
    """The shared state at one moment, with the process's random state."""

    def __init__(self, wrapped: Wrapped, devices: Iterable[torch.device] = ()) -> None:
        self.wrapped, self._devices, optimizer = wrapped, list(devices), wrapped.optimizer
        groups = optimizer.param_groups
        self._holders: dict[str | int, MutableMapping[Any, Any]] = {"self": vars(optimizer), "state": wrapped.loose}
        self._holders.update(enumerate(groups))
        self._outside = set(map(id, (optimizer, groups, *groups, *wrapped.parameters())))
        self.saved = {place: Saved(self._holders[place[0]][place[1]], self._outside) for place in self._places()}
        self._random = [
            it for each in (torch.default_generator, random, numpy.random) if (it := _generator_state(each))
        ]
        for device in self._devices:
            module = torch.get_device_module(device) if device.type not in ("cpu", "meta") else None
            if module is not None and hasattr(module, "get_rng_state"):
                state = module.get_rng_state(device)
                self._random.append((state.numpy().tobytes(), functools.partial(module.set_rng_state, state, device)))

    def _places(self) -> list[Place]:
        holders = self._holders.items()
        return [(name, key) for name, holder in holders for key in holder if key not in _SKIPPED.get(name, {"params"})]

    def again(self) -> "Snapshot":
        return Snapshot(self.wrapped, self._devices)

    def save(self, value: object) -> Saved:
        return Saved(value, self._outside)

    def put(self, place: Place, saved: Saved | None) -> None:
        if saved is None:
            self._holders[place[0]].pop(place[1], None)
        else:
            self._holders[place[0]][place[1]] = saved.value
            saved.restore()

    def restore(self, random_state: bool = True) -> None:
        for place in dict.fromkeys([*self.saved, *self._places()]):
            self.put(place, self.saved.get(place))
        for _, restore in self._random if random_state else ():
            restore()

    def changes_since(self, before: "Snapshot") -> dict[Place, Saved | None]:
        places = dict.fromkeys([*before.saved, *self.saved])
        return {it: self.saved.get(it) for it in places if facts(self.saved.get(it)) != facts(before.saved.get(it))}

    def drew_since(self, before: "Snapshot") -> bool:
        """Whether any random number has been drawn."""

        def states(snapshot: Snapshot) -> list[object]:
            own = [state for saved in snapshot.saved.values() for state in saved.generators]
            return own + [state for state, _ in snapshot._random]

        return states(self) != states(before)


def facts(saved: Saved | None) -> object:
    return saved and saved.facts


def describe(place: Place) -> str:
    holder, key = place
    return (
        f"the attribute {key!r}" if holder == "self" else f"state[{key!r}]" if holder == "state" else f"group[{key!r}]"
    )


class Coupled(Exception):
    """The optimizer does not treat each parameter on its own. The message completes "It ..."."""


class Calls:
    """Makes several calls count as one. See Note [One step, many calls]."""

    def __init__(self, before: Snapshot) -> None:
        self._before, self._made = before, False
        self.changes: dict[Place, Saved | None] = {}
        self._earlier: dict[Place, Saved | None] = {}  # those that the last call did not make

    def __enter__(self) -> None:
        if self._made:
            self._before.restore(random_state=False)
        self._made = True

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        changes = {} if kind else self._before.again().changes_since(self._before)
        for place, saved in changes.items():
            if facts(self.changes.setdefault(place, saved)) != facts(saved):
                raise Coupled(f"keeps in {describe(place)} a value that depends on several parameters")
        self._earlier = {place: saved for place, saved in self.changes.items() if place not in changes}

    def finish(self) -> None:
        for place, saved in self._earlier.items():
            self._before.put(place, saved)

    def exchange(self, gather: Callable[[dict[Place, bytes]], list[dict[Place, bytes]]]) -> None:
        """Take over the changes that only other ranks' calls have made, such as the count of a small group."""
        mine = {}
        for place, saved in self.changes.items():
            with contextlib.suppress(pickle.PicklingError, TypeError, AttributeError):  # a cache, such as of a kernel
                mine.update({place: pickle.dumps(saved.value)} if saved else {})
        for theirs in gather(mine):
            for place in theirs.keys() - self.changes.keys():
                self.changes[place] = self._before.save(pickle.loads(theirs[place]))
                self._before.put(place, self.changes[place])
