"""What a block's call depends on beside its arguments, recorded so that a second call computes the same."""

import contextlib
import functools
import pickle
import random
from collections.abc import Callable, Container, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from ignite_zero import _torch
from ignite_zero._model.recompute.call_counters import CallCounters
from ignite_zero._model.recompute.contents import NestedState, is_recorded

OF_EVERY_MODULE = frozenset(vars(nn.Module()))
_OF_THE_LIBRARY = ("_zero", "named_parameters", "__getstate__")  # how the attributes begin that the library sets
_MISSING = object()


class RandomSource(NamedTuple):
    """A generator of random numbers."""

    get_state: Callable[[], Any]
    set_state: Callable[[Any], object]


def global_random_sources(device: torch.device) -> list[RandomSource]:
    """Return the generators that any code may draw from. Stochastic depth, for one, often uses Python's or NumPy's."""
    sources = [
        RandomSource(torch.get_rng_state, torch.set_rng_state),
        RandomSource(random.getstate, random.setstate),
        RandomSource(np.random.get_state, np.random.set_state),
    ]
    if device.type not in ("cpu", "meta"):
        runtime = torch.get_device_module(device)
        get_state = functools.partial(runtime.get_rng_state, device)
        sources.append(RandomSource(get_state, lambda state: runtime.set_rng_state(state, device)))
    return sources


def _source_of(generator: Any) -> RandomSource:
    if isinstance(generator, torch.Generator):
        return RandomSource(generator.get_state, generator.set_state)
    if isinstance(generator, random.Random):
        return RandomSource(generator.getstate, generator.setstate)
    # NumPy's states are nested dicts, some with arrays. As bytes they can be compared.
    if isinstance(generator, np.random.RandomState):
        return RandomSource(
            lambda: pickle.dumps(generator.get_state(legacy=False)),
            lambda state: generator.set_state(pickle.loads(state)),
        )
    return RandomSource(
        lambda: pickle.dumps(generator.bit_generator.state),
        lambda state: setattr(generator.bit_generator, "state", pickle.loads(state)),
    )


class RandomStates:
    """The states of some generators before a call."""

    def __init__(self, sources: Sequence[RandomSource]) -> None:
        self._states = [(source, source.get_state()) for source in sources]

    def forget_unused(self) -> None:
        """Keep only the generators that the call has drawn from. Another thread may be using the others."""
        self._states = [(source, state) for source, state in self._states if not _is_same(state, source.get_state())]

    @contextlib.contextmanager
    def restored(self) -> Iterator[None]:
        present = [(source, source.get_state()) for source, _ in self._states]
        try:
            for source, state in self._states:
                source.set_state(state)
            yield
        finally:
            for source, state in present:
                source.set_state(state)


def _is_same(first: Any, second: Any) -> bool:
    """Return whether two states of a generator are equal."""
    if isinstance(first, Tensor):
        return torch.equal(first, second)
    if isinstance(first[1], np.ndarray):
        return first[2:] == second[2:] and first[1].tobytes() == second[1].tobytes()
    return first == second


class Modes:
    """The settings of autocast, and torch's function modes, at the time of a call."""

    def __init__(self, device: torch.device) -> None:
        self._autocast = [
            (kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind))
            for kind in {"cpu", device.type} - {"meta"}
        ]
        self._function_modes = _torch.function_modes()

    @contextlib.contextmanager
    def restored(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for kind, dtype, enabled in self._autocast:
                if enabled or torch.is_autocast_enabled(kind):
                    stack.enter_context(torch.autocast(kind, dtype, enabled))
            active = _torch.function_modes()
            for mode in self._function_modes:
                if mode not in active:
                    stack.enter_context(mode)
            stack.enter_context(torch.enable_grad())
            yield


class ModuleStates:
    """The attributes and buffers of a block's modules before a call.

    A second call works on copies of the buffers, so that running statistics count each batch once.

    Args:
        constants: the ids of buffers that need no copy, because no call changes them.
        earlier: the ``nested`` of the block's last call, which is used again if nothing in it has changed.

    Attributes:
        nested: the contents of the attributes.
        random_sources: the generators among the attributes. A module may get a new one at any time.
    """

    def __init__(
        self,
        modules: Sequence[nn.Module],
        constants: Container[int],
        counters: CallCounters,
        earlier: NestedState | None,
    ) -> None:
        self._counters = counters
        self._tables = list(map(vars, modules))
        self._attributes = list(map(dict, self._tables))
        self._places: list[tuple[int, str]] = []  # of the attributes in ``nested``: a module's index, and a name
        for index, attributes in enumerate(self._attributes):
            for name, value in attributes.items():
                if name not in OF_EVERY_MODULE and is_recorded(type(value)) and not name.startswith(_OF_THE_LIBRARY):
                    self._places.append((index, name))
        values = [self._attributes[index][name] for index, name in self._places]
        self.nested = earlier if earlier is not None and earlier.describes(values) else NestedState(values)
        self._tensor_versions = list(map(_torch.version, self.nested.tensors))
        self.random_sources = list(map(_source_of, self.nested.generators))
        self._constants = constants
        self._buffer_tables = list(filter(None, map(_torch.own_buffers, modules)))
        self._buffers = list(map(self._with_copies, self._buffer_tables))

    def _with_copies(self, buffers: dict[str, Tensor | None]) -> dict[str, Tensor | None]:
        copies = dict(buffers)
        for name, buffer in buffers.items():
            if buffer is not None and id(buffer) not in self._constants:
                copies[name] = buffer.detach().clone().requires_grad_(buffer.requires_grad)
        return copies

    def replace_changed_objects(self) -> None:
        """Record a copy with the old contents in the place of each list or other object that has changed.

        Do this after the first call too, so that the record holds no tensor with a graph, as in ``self.outputs[0]``.
        """
        for (index, name), value in zip(self._places, self.nested.recorded()):
            self._attributes[index][name] = value

    def reusable(self) -> NestedState | None:
        """Return ``nested`` if the modules still hold its objects. Otherwise keeping it would keep those alive."""
        values = [self._tables[index].get(name) for index, name in self._places]
        return self.nested if self.nested.is_of(values) else None

    def have_changed(self) -> bool:
        """Return whether a tensor in an attribute has been changed in place. Unlike a buffer, it has no copy."""
        return list(map(_torch.version, self.nested.tensors)) != self._tensor_versions

    def unchanged_buffers(self) -> list[Tensor]:
        """Return the buffers that still have the recorded values. This waits for the device."""
        unchanged = []
        for table, recorded in zip(self._buffer_tables, self._buffers):
            for name, before in recorded.items():
                now = table.get(name)
                if now is not None and before is not None and _have_same_values(now, before):
                    unchanged.append(now)
        return unchanged

    @contextlib.contextmanager
    def restored(self) -> Iterator[None]:
        self.replace_changed_objects()
        with contextlib.ExitStack() as stack:
            for table, recorded in zip(self._tables, self._attributes):
                stack.callback(_undo_second_call, table, dict(table), recorded, self._counters)
                _set_attributes(table, recorded)
            for table, recorded in zip(self._buffer_tables, self._buffers):
                stack.callback(table.update, dict(table))
                table.update(self._with_copies(recorded))
            yield


def _have_same_values(first: Tensor, second: Tensor) -> bool:
    return first.layout == torch.strided and not first.is_meta and torch.equal(first, second)


def _set_attributes(table: dict[str, Any], values: dict[str, Any]) -> None:
    """Give a module exactly the attributes in ``values``, but leave the library's own alone."""
    for name in table.keys() | values.keys():
        value = values.get(name, _MISSING)
        if table.get(name, _MISSING) is value or name.startswith(_OF_THE_LIBRARY):
            continue
        if value is _MISSING:
            del table[name]
        else:
            table[name] = value


def _undo_second_call(
    table: dict[str, Any], present: dict[str, Any], recorded: dict[str, Any], counters: CallCounters
) -> None:
    """Put a module's present attributes back. One that does nothing but count calls counts the second one too."""
    for name, before in recorded.items():
        is_integer = type(before) is int and type(present.get(name)) is int and type(table.get(name)) is int
        if is_integer and table[name] != before and counters.only_counts(name):
            present[name] += table[name] - before
    _set_attributes(table, present)
