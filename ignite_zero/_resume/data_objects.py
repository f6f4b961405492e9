"""The objects behind an engine's data that decide which samples come next, found by following attributes.

They are of three kinds: random generators, objects with ``set_epoch``, and objects with a ``state_dict``.
"""

import collections
import contextlib
import copy
import functools
import logging
import random
import types
from collections.abc import Iterable, Iterator, Mapping, Sized
from typing import Any, TypedDict, TypeVar

import numpy
from ignite.engine import Engine
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader, Dataset, IterableDataset

from ignite_zero._checkpoint import rank_state
from ignite_zero._checkpoint.capture import portable
from ignite_zero._checkpoint.objects import is_from
from ignite_zero._checkpoint.rank_state import fingerprint
from ignite_zero._ignite import Data
from ignite_zero._tree import StateDict, Stateful, leaves

T = TypeVar("T")
ROOT = "data"
_MOST_ITEMS = 256  # A longer list is taken to hold samples.
_MOST_BYTES = 64 << 20  # A larger state is taken to hold samples.
_MOST_OBJECTS = 5000
_NO_PARTS = (
    *(str, bytes, int, float, type(None), Tensor, numpy.ndarray, type, types.ModuleType, types.FunctionType),
    *(logging.Logger, nn.Module, Optimizer, Engine),
)
# What format version 1 first called the only parts that it knew.
_FIRST_NAMES = {ROOT: ["loader"], "data.sampler": ["inner_sampler", "sampler"], "data.batch_sampler": ["batch_sampler"]}


class Order(TypedDict, total=False):
    """What decides the next samples at one moment: the global generators, and the parts by their dotted names."""

    random: StateDict
    generators: StateDict
    epochs: dict[str, int]
    states: StateDict


class Pipeline:
    """The parts of some data, as they are now.

    Attributes:
        stateful: the outermost objects with a ``state_dict``, apart from those whose ``iter`` always starts afresh
            unless a state was loaded: torchdata's loaders and Hugging Face's streams.
        source: the name of the object whose state may say where a pass has got to, or ``None``.
        is_stream: whether samples are read in sequence from something with a state, and not by their index.
        loses_samples: whether the source's state leaves out samples that wait in a buffer.
    """

    def __init__(self, data: Data | None) -> None:
        self.data = data
        self._parts: dict[str, Any] = {}
        self.stateful: dict[str, Stateful] = {}
        self._inside: set[str] = set()  # the parts that the state of one of ``stateful`` may cover
        for name, part, inside in _walk(data):
            self._parts[name] = part
            if inside:
                self._inside.add(name)
            elif _keeps_state(part):
                self.stateful[name] = part
        self._streams = [part for part in self._parts.values() if is_from(part, "datasets", "IterableDataset")]
        self._loaders = [part for part in self._parts.values() if _is_torchdata(part)]
        in_sequence = isinstance(data, DataLoader) and isinstance(data.dataset, IterableDataset)
        self.is_stream = bool(self.stateful or self._streams or self._loaders)
        self.is_stream &= in_sequence or not isinstance(data, DataLoader)
        self.loses_samples = any(is_from(part, "datasets", "BufferShuffledExamplesIterable") for part in self)
        self.source = ROOT if has_state(data) else None
        if not self.source and in_sequence and not self.workers and has_state(self._parts.get("data.dataset")):
            self.source = "data.dataset"

    def __iter__(self) -> Iterator[Any]:
        return iter(self._parts.values())

    def items(self) -> Iterable[tuple[str, Any]]:
        return self._parts.items()

    def __getitem__(self, name: str) -> Any:
        return self._parts[name]

    @property
    def workers(self) -> int:
        return worker_count(self.data)

    def capture(self, states: bool = False) -> Order:
        generators = {name: rank_state.generator_state(generator) for name, generator in self.generators().items()}
        order = Order(random=rank_state.capture_random(), generators=generators, epochs=self.epochs())
        return order | Order(states=self.states()) if states else order

    def generators(self) -> dict[str, rank_state.Generator]:
        return {name: part for name, part in self._parts.items() if _is_generator(part)}

    @property
    def draws_in_workers(self) -> bool:
        """Whether the dataset has generators of its own, of which each worker uses a copy."""
        names = () if self._streams or not self.workers else self.generators()
        return any(name.startswith("data.dataset") for name in names)

    def epochs(self) -> dict[str, int]:
        found = {name: _epoch_of(part) for name, part in self._parts.items() if hasattr(type(part), "set_epoch")}
        return {name: epoch for name, epoch in found.items() if isinstance(epoch, int)}

    def states(self) -> dict[str, StateDict]:
        found = {}
        for name, part in self.stateful.items():
            with contextlib.suppress(Exception):  # Nobody asked for this state, and the method may need arguments.
                state = part.state_dict()
                if _bytes_in(state) <= _MOST_BYTES:
                    found[name] = copy.deepcopy(portable(state))
        return found

    def restore(self, order: Order | None, inside: bool = True) -> None:
        """Put back the generators and epochs. Without ``inside``, those that a loaded state may have set are left."""
        order = order or Order()
        if "random" in order:
            rank_state.restore_random(order["random"])
        self.set_epochs(order.get("epochs", {}))
        self.restore_generators(order, inside=False)
        if inside:
            self.restore_generators(order, inside=True)

    def restore_generators(self, order: Order, inside: bool) -> None:
        for name, generator in self.generators().items():
            state = _saved_for(name, order.get("generators", {}))
            if state is not None and (name in self._inside) == inside:
                rank_state.set_generator_state(generator, state)

    def set_epochs(self, epochs: dict[str, int], always: bool = False) -> None:
        for name, now in self.epochs().items():
            if (epoch := _saved_for(name, epochs)) is not None and (always or epoch != now):
                self._parts[name].set_epoch(epoch)

    def load_states(self, order: Order) -> None:
        for name, state in order.get("states", {}).items():
            if name in self.stateful:
                self.stateful[name].load_state_dict(copy.deepcopy(state))

    def adopt_states(self, order: Order) -> None:
        """Load the states that differ from the present ones. An object that does not then report the loaded state has
        kept it for its next pass, so it gets its own back."""

        def differing() -> dict[str, StateDict]:
            wanted = order.get("states", {})
            now = self.states()
            return {
                name: now[name]
                for name in now
                if name in wanted and fingerprint(wanted[name]) != fingerprint(now[name])
            }

        self.load_states(Order(states={name: order["states"][name] for name in differing()}))
        self.load_states(Order(states=differing()))

    def forget_loaded(self) -> None:
        """Have the next pass start from the beginning, even if a state was loaded."""
        for part in (*self._loaders, *self._streams):
            part.load_state_dict({} if isinstance(part, DataLoader) else None)

    def end_resumed_pass(self) -> None:
        """Clear the loaded state of Hugging Face's streams, which would start there in every pass of the epoch."""
        if not self._streams:
            return
        for stream in self._streams:
            stream.load_state_dict(None)
        for loader in self._loaders:
            if getattr(loader, "persistent_workers", False):  # They have copies of the stream.
                order = self.capture()
                loader.load_state_dict({})
                loader.state_dict()  # This starts new workers, which draws a seed that the unbroken run did not.
                self.restore(order)

    @contextlib.contextmanager
    def continuing(self) -> Iterator[None]:
        """Surrounds the ``iter`` that goes on from a loaded state, and keeps it within the pass of that state.

        Hugging Face would show workers the next epoch at once, and a ``Loader`` at its end would start the next pass.
        """
        changes = [
            (stream, "_epoch", stream._epoch.clone())
            for stream in self._streams
            if isinstance(vars(stream).get("_epoch"), Tensor)
        ]
        changes += [
            (loader, "restart_on_stop_iteration", False)
            for loader in self._loaders
            if not isinstance(loader, DataLoader)
        ]
        with contextlib.ExitStack() as stack:
            for part, name, value in changes:
                stack.callback(setattr, part, name, getattr(part, name))
                setattr(part, name, value)
            yield


def worker_count(data: Data | None) -> int:
    return data.num_workers if isinstance(data, DataLoader) else 0


def _bytes_in(state: StateDict) -> int:
    return sum(leaf.nbytes for _, leaf in leaves(state) if isinstance(leaf, Tensor | numpy.ndarray))


def has_state(part: object) -> bool:
    return hasattr(type(part), "state_dict") and hasattr(type(part), "load_state_dict")


def _is_torchdata(part: object) -> bool:
    return is_from(part, "torchdata", "StatefulDataLoader") or is_from(part, "torchdata", "Loader")


def _keeps_state(part: object) -> bool:
    from_datasets = is_from(part, "datasets", "IterableDataset") or is_from(part, "datasets", "_BaseExamplesIterable")
    return (
        has_state(part) and isinstance(part, Iterable | Sized | Dataset) and not (from_datasets or _is_torchdata(part))
    )


def _is_generator(part: object) -> bool:
    return isinstance(part, rank_state.Generator) and not isinstance(part, random.SystemRandom)


def _epoch_of(part: object) -> object:
    return getattr(part, "epoch", getattr(part, "_epoch", None))


def _saved_for(name: str, saved: Mapping[str, T]) -> T | None:
    names = (name, *_FIRST_NAMES.get(name.removesuffix(".generator"), ()))
    return next((saved[known] for known in names if known in saved), None)


def _walk(data: Data | None) -> Iterator[tuple[str, Any, bool]]:
    """Yield each object once, the nearest first, with its name and whether it is inside one that keeps a state."""
    waiting = collections.deque([(ROOT, data, False)])
    seen = {id(data)}
    while waiting and len(seen) < _MOST_OBJECTS + len(waiting):
        name, part, inside = waiting.popleft()
        yield name, part, inside
        for key, child in _children(part).items():
            if not isinstance(child, _NO_PARTS) and id(child) not in seen:
                seen.add(id(child))
                waiting.append((f"{name}.{key}", child, inside or _keeps_state(part)))


def _children(part: object) -> dict[Any, Any]:
    if type(part) in (list, tuple, dict):
        items: Any = part
        return {} if len(items) > _MOST_ITEMS else dict(items if type(part) is dict else enumerate(items))
    if isinstance(part, DataLoader):
        sampler = getattr(part.batch_sampler, "sampler", part.sampler)
        names = ("generator", "batch_sampler", "dataset", "collate_fn")
        return {"sampler": sampler} | {name: getattr(part, name, None) for name in names}
    if isinstance(part, types.MethodType):
        return {"self": part.__self__}
    if isinstance(part, functools.partial):
        return {"func": part.func, "args": part.args} | part.keywords
    attributes = getattr(part, "__dict__", None)
    return _shared_generators(type(part)) | attributes if isinstance(attributes, dict) else {}


def _shared_generators(kind: type) -> dict[str, rank_state.Generator]:
    """Return the generators that are attributes of a class, as MONAI's transforms have until they are seeded."""
    return {name: getattr(kind, name) for name in _generator_attributes(kind)}  # type: ignore[arg-type]


@functools.lru_cache(maxsize=256)
def _generator_attributes(kind: type) -> list[str]:
    found = ((name, value) for base in kind.__mro__ for name, value in vars(base).items())
    return [name for name, value in found if issubclass(type(value), rank_state.Generator)]
