"""The objects behind an engine's data that decide which samples come next, found by following attributes.

They are of three kinds: random generators, objects with ``set_epoch``, and objects with a ``state_dict``. Each is a
*part* of the data, and is named by the attributes that lead to it, such as ``"data.sampler.generator"``.
"""

import collections
import contextlib
import copy
import functools
import logging
import random
import types
from collections.abc import Iterable, Iterator, Mapping, Sized
from typing import Any, NamedTuple, TypedDict, TypeVar

import numpy
from ignite.engine import Engine
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader, Dataset, IterableDataset

from ignite_zero._checkpoint import rank_state
from ignite_zero._checkpoint.capture import portable
from ignite_zero._checkpoint.fingerprint import fingerprint
from ignite_zero._ignite import Data
from ignite_zero._libraries import datasets, torchdata
from ignite_zero._tree import StateDict, Stateful, leaves

T = TypeVar("T")
ROOT = "data"  # the name of the data itself
_DATASET = "data.dataset"
_MOST_ITEMS = 256  # A longer list is taken to hold samples.
_MOST_BYTES = 64 << 20  # A larger state is taken to hold samples.
_MOST_PARTS = 5000
# The search stops at plain values, and at objects that a dataset may refer to without owning them.
_VALUES = (str, bytes, int, float, type(None), Tensor, numpy.ndarray, type, types.ModuleType, types.FunctionType)
_NOT_PARTS = (*_VALUES, logging.Logger, nn.Module, Optimizer, Engine)
# What format version 1 first called the only parts that it knew.
_FIRST_NAMES = {ROOT: ["loader"], "data.sampler": ["inner_sampler", "sampler"], "data.batch_sampler": ["batch_sampler"]}


class Order(TypedDict, total=False):
    """What decides the next samples at one moment. All but ``random`` are keyed by the names of parts."""

    random: StateDict  # the global generators
    generators: StateDict
    epochs: dict[str, int]
    states: StateDict


class Pipeline:
    """The parts of some data, as they are now.

    Attributes:
        parts: by name, the nearest to the data first.
        stateful: the outermost parts with a ``state_dict``. torchdata's loaders and Hugging Face's streams are not
            among them, because their ``iter`` always starts afresh unless a state was loaded.
        workers: the number of the loader's worker processes.
        source: the name of the part whose state may say where a traversal has got to, or ``None``.
        is_stream: whether samples are read in sequence from something with a state, and not by their index.
        loses_samples: whether the source's state leaves out samples that wait in a buffer.
    """

    def __init__(self, data: Data | None) -> None:
        self.parts: dict[str, Any] = {}
        self.stateful: dict[str, Stateful] = {}
        self._covered: set[str] = set()  # the parts inside one of ``stateful``, whose state may include theirs
        for found in _walk(data):
            self.parts[found.name] = found.part
            if found.is_covered:
                self._covered.add(found.name)
            elif _keeps_state(found.part):
                self.stateful[found.name] = found.part
        self._hugging_face_streams = [part for part in self.parts.values() if datasets.is_stream(part)]
        self._torchdata_loaders = [part for part in self.parts.values() if torchdata.is_loader(part)]
        self.workers = worker_count(data)
        has_any_state = bool(self.stateful or self._hugging_face_streams or self._torchdata_loaders)
        self.is_stream = has_any_state and not is_indexed(data)
        self.loses_samples = any(datasets.is_shuffle_buffer(part) for part in self.parts.values())
        self.source = self._find_source(data)

    def _find_source(self, data: Data | None) -> str | None:
        if has_state(data):
            return ROOT
        reads_dataset_in_this_process = isinstance(data, DataLoader) and not is_indexed(data) and not self.workers
        if reads_dataset_in_this_process and has_state(self.parts.get(_DATASET)):
            return _DATASET
        return None

    # Reading the order

    def capture(self, with_states: bool = False) -> Order:
        """Return the present order."""
        generators = {name: rank_state.generator_state(generator) for name, generator in self.generators().items()}
        order = Order(random=rank_state.capture_random(), generators=generators, epochs=self.epochs())
        if with_states:
            order["states"] = self.states()
        return order

    def generators(self) -> dict[str, rank_state.Generator]:
        return {name: part for name, part in self.parts.items() if _is_generator(part)}

    @property
    def draws_in_workers(self) -> bool:
        """Whether the dataset has generators of its own, of which each worker uses a copy."""
        if self._hugging_face_streams or not self.workers:
            return False
        return any(name.startswith(_DATASET) for name in self.generators())

    def epochs(self) -> dict[str, int]:
        """Return the epoch of each part that has ``set_epoch``."""
        found = {name: _epoch_of(part) for name, part in self.parts.items() if hasattr(type(part), "set_epoch")}
        return {name: epoch for name, epoch in found.items() if isinstance(epoch, int)}

    def states(self) -> dict[str, StateDict]:
        """Return a copy of the state of each of ``stateful``, apart from those that are too large or cannot be had."""
        found = {}
        for name, part in self.stateful.items():
            with contextlib.suppress(Exception):  # Nobody asked for this state, and the method may need arguments.
                state = part.state_dict()
                if _bytes_in(state) <= _MOST_BYTES:
                    found[name] = copy.deepcopy(portable(state))
        return found

    # Putting an order back

    def restore(self, order: Order | None, covered: bool = True) -> None:
        """Put back the generators and the epochs.

        Args:
            covered: also put back the generators inside stateful parts, which a loaded state may have set already.
        """
        order = order or Order()
        if "random" in order:
            rank_state.restore_random(order["random"])
        self.set_epochs(order.get("epochs", {}))
        self._restore_generators(order, self.parts.keys() - self._covered)
        if covered:
            self.restore_covered_generators(order)

    def restore_covered_generators(self, order: Order) -> None:
        """Put back only the generators inside stateful parts."""
        self._restore_generators(order, self._covered)

    def _restore_generators(self, order: Order, names: set[str]) -> None:
        for name, generator in self.generators().items():
            state = _saved_for(name, order.get("generators", {}))
            if state is not None and name in names:
                rank_state.set_generator_state(generator, state)

    def set_epochs(self, epochs: dict[str, int], even_if_equal: bool = False) -> None:
        for name, present_epoch in self.epochs().items():
            epoch = _saved_for(name, epochs)
            if epoch is not None and (even_if_equal or epoch != present_epoch):
                self.parts[name].set_epoch(epoch)

    def load_states(self, order: Order) -> None:
        for name, state in order.get("states", {}).items():
            if name in self.stateful:
                self.stateful[name].load_state_dict(copy.deepcopy(state))

    def adopt_states(self, order: Order) -> None:
        """Load those of the order's states that differ from the present ones and that take effect at once.

        A part that does not then report the loaded state has kept it for its next ``iter``, so it gets its own back.
        """
        wanted = order.get("states", {})
        self.load_states(Order(states={name: wanted[name] for name in self._states_other_than(wanted)}))
        self.load_states(Order(states=self._states_other_than(wanted)))

    def _states_other_than(self, wanted: StateDict) -> dict[str, StateDict]:
        """Return the present state of each part for which ``wanted`` has a different one."""
        present = {name: state for name, state in self.states().items() if name in wanted}
        return {name: state for name, state in present.items() if fingerprint(state) != fingerprint(wanted[name])}

    # Loaded states in torchdata's loaders and Hugging Face's streams

    def forget_loaded_states(self) -> None:
        """Have the next traversal start from the beginning, even if a state was loaded."""
        for loader in self._torchdata_loaders:
            torchdata.forget_loaded_state(loader)
        for stream in self._hugging_face_streams:
            datasets.forget_loaded_state(stream)

    def end_resumed_traversal(self) -> None:
        """Clear the loaded state of Hugging Face's streams, which would start there in each traversal of the epoch."""
        if not self._hugging_face_streams:
            return
        for stream in self._hugging_face_streams:
            datasets.forget_loaded_state(stream)
        for loader in self._torchdata_loaders:
            if has_persistent_workers(loader):  # The workers have copies of the stream, with the loaded state.
                order = self.capture()
                torchdata.restart_workers(loader)
                self.restore(order)  # The unbroken run drew no seed for new workers.

    @contextlib.contextmanager
    def continuing(self) -> Iterator[None]:
        """Surround the ``iter`` that goes on from a loaded state, and keep it within the traversal of that state."""
        with contextlib.ExitStack() as stack:
            for stream in self._hugging_face_streams:
                stack.enter_context(datasets.with_unshared_epoch(stream))
            for loader in self._torchdata_loaders:
                stack.enter_context(torchdata.without_restart(loader))
            yield


def fingerprints_of(states: StateDict) -> dict[str, int]:
    return {name: fingerprint(state) for name, state in states.items()}


def worker_count(data: Data | None) -> int:
    return data.num_workers if isinstance(data, DataLoader) else 0


def has_persistent_workers(data: Data | None) -> bool:
    return getattr(data, "persistent_workers", False)


def is_indexed(data: Data | None) -> bool:
    """Return whether the data is a loader that takes samples by their index, and not in sequence."""
    return isinstance(data, DataLoader) and not isinstance(data.dataset, IterableDataset)


def has_state(part: object) -> bool:
    return hasattr(type(part), "state_dict") and hasattr(type(part), "load_state_dict")


def _keeps_state(part: object) -> bool:
    """Return whether a part belongs in ``Pipeline.stateful``, unless it lies inside another such part."""
    if datasets.is_stream(part) or datasets.is_stage_of_stream(part) or torchdata.is_loader(part):
        return False
    return has_state(part) and isinstance(part, Iterable | Sized | Dataset)


def _is_generator(part: object) -> bool:
    return isinstance(part, rank_state.Generator) and not isinstance(part, random.SystemRandom)


def _epoch_of(part: object) -> object:
    return getattr(part, "epoch", datasets.epoch_of(part))


def _bytes_in(state: StateDict) -> int:
    return sum(leaf.nbytes for _, leaf in leaves(state) if isinstance(leaf, Tensor | numpy.ndarray))


def _saved_for(name: str, saved: Mapping[str, T]) -> T | None:
    """Return what was saved for a part, under its name or under the one that format version 1 first used."""
    first_names = _FIRST_NAMES.get(name.removesuffix(".generator"), ())
    for candidate in (name, *first_names):
        if candidate in saved:
            return saved[candidate]
    return None


# The search


class _Found(NamedTuple):
    name: str
    part: Any
    is_covered: bool  # whether the part lies inside one that keeps a state


def _walk(data: Data | None) -> Iterator[_Found]:
    """Yield each part once, the nearest first."""
    waiting = collections.deque([_Found(ROOT, data, is_covered=False)])
    seen = {id(data)}
    for _ in range(_MOST_PARTS):
        if not waiting:
            return
        found = waiting.popleft()
        yield found
        for key, child in children_of(found.part).items():
            if not isinstance(child, _NOT_PARTS) and id(child) not in seen:
                seen.add(id(child))
                is_covered = found.is_covered or _keeps_state(found.part)
                waiting.append(_Found(f"{found.name}.{key}", child, is_covered))


def children_of(part: Any) -> dict[Any, Any]:
    """Return the objects that a part refers to, by attribute, key or index."""
    if type(part) in (list, tuple, dict):
        if len(part) > _MOST_ITEMS:
            return {}
        return dict(part) if type(part) is dict else dict(enumerate(part))
    if isinstance(part, DataLoader):
        children = {"sampler": getattr(part.batch_sampler, "sampler", part.sampler)}
        for name in ("generator", "batch_sampler", "dataset", "collate_fn"):
            children[name] = getattr(part, name, None)
        return children
    if isinstance(part, types.MethodType):
        return {"self": part.__self__}
    if isinstance(part, functools.partial):
        return {"func": part.func, "args": part.args} | part.keywords
    attributes = getattr(part, "__dict__", None)
    if not isinstance(attributes, dict):
        return {}
    cls: Any = type(part)
    return {name: getattr(cls, name) for name in _generators_on_class(cls)} | attributes


@functools.lru_cache(maxsize=256)
def _generators_on_class(cls: type) -> list[str]:
    """Return the names of generators that are class attributes, as in MONAI's transforms until they are seeded."""
    names: list[str] = []
    for base in cls.__mro__:
        names.extend(name for name, value in vars(base).items() if issubclass(type(value), rank_state.Generator))
    return names
