"""The random generators inside a loader's workers, where starting the traversal again would not put them back.

Persistent workers go on drawing from one traversal to the next, and torchdata's loader resumes in the middle of one.
Such workers write their generators' states to a *log* in shared memory after each batch, where a save reads them.
Nothing is seeded or drawn for this, so the run has the random numbers that it would have without a checkpoint.
"""

import contextlib
import functools
import pickle
import random
import time
import weakref
import zlib
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any, TypedDict

import numpy
import torch
from torch import Tensor
from torch.utils.data import DataLoader, get_worker_info

from ignite_zero import _torch
from ignite_zero._checkpoint.rank_state import Generator, generator_state, set_generator_state
from ignite_zero._libraries import torchdata
from ignite_zero._resume import workers
from ignite_zero._resume.data_objects import Pipeline, has_state
from ignite_zero._tree import StateDict, rebuild

_WAIT_SECONDS = 10.0  # for a worker to begin a traversal, or to finish the batches that it has been asked for
_WAIT_SECONDS_AFTER_SIGNAL = 0.5  # The worker may be dead.
_MOST_BATCHES_BEHIND = 32  # of one worker, since the last snapshot of torchdata's loader
_SPARE_SLOTS = 3  # for the batches that are being made and used while the log is read
# The columns of ``_Log.counts``: the traversals that a worker has begun, and the batches that it has made in the last.
_TRAVERSALS = 0
_FETCHES = 1
_TRAVERSAL_START = -1  # in place of a number of fetches: before the dataset's iterator was made
_readers: weakref.WeakKeyDictionary[object, "WorkerLogReader"] = weakref.WeakKeyDictionary()  # by a loader's iterator


class WorkerStates(TypedDict):
    """The workers' generators at one moment."""

    seeded_from: Tensor  # the state of the generator from which torch drew the workers' seed
    drawn: list[StateDict]  # for each worker, the generators that have been used since it started


class _Log:
    """Shared memory with each worker's counts, and a ring of slots with its states after its last few fetches.

    One further slot, the last, has the states with which the worker's traversal began.
    """

    def __init__(self, loader: DataLoader) -> None:
        all_states = _pickled_states(_generators([loader.dataset, loader.collate_fn]))
        slot_bytes = 2 * len(pickle.dumps(all_states))  # A worker_init_fn may add generators.
        behind = min(torchdata.snapshot_interval(loader) // loader.num_workers, _MOST_BATCHES_BEHIND)
        self._ring_size = (loader.prefetch_factor or 0) + behind + _SPARE_SLOTS
        self.counts = _shared_zeros(torch.int64, loader.num_workers, 2)
        self._headers = _shared_zeros(torch.int64, loader.num_workers, self._ring_size + 1, 2)  # length and checksum
        self._slots = _shared_zeros(torch.uint8, loader.num_workers, self._ring_size + 1, slot_bytes)

    def write(self, worker: int, fetches: int, states: dict[str, bytes]) -> None:
        data = pickle.dumps(states)
        slot = self._slot(fetches)
        if len(data) <= self._slots.size(2):
            self._slots.numpy()[worker, slot, : len(data)] = numpy.frombuffer(data, numpy.uint8)
            self._headers.numpy()[worker, slot] = (len(data), zlib.crc32(data))

    def read(self, worker: int, fetches: int) -> StateDict:
        """Return a worker's states after so many fetches. There are none if it has not started, or died as it wrote."""
        slot = self._slot(fetches)
        length, checksum = self._headers[worker, slot].tolist()
        data = self._slots.numpy()[worker, slot, :length].tobytes()
        if not length or zlib.crc32(data) != checksum:
            return {}
        return {name: _unpickled_state(state) for name, state in pickle.loads(data).items()}

    def _slot(self, fetches: int) -> int:
        return self._ring_size if fetches == _TRAVERSAL_START else fetches % self._ring_size


class WorkerLogReader:
    """Reads the states of one set of workers, in the rank."""

    def __init__(self, log: _Log, seeded_from: Tensor) -> None:
        self._log = log
        self._seeded_from = seeded_from
        self._worker_count = len(log.counts)
        self._traversals = 1  # those that the workers have been asked to begin

    def note_new_traversal(self) -> None:
        """Note that ``iter`` is about to have the workers begin another traversal. Other code may have run some too."""
        self._traversals = int(self._log.counts[:, _TRAVERSALS].max()) + 1

    def at_traversal_start(self) -> WorkerStates:
        """Return the states with which this traversal began."""
        _wait_until(self._all_have_begun)
        return self._read([_TRAVERSAL_START] * self._worker_count)

    def after(self, batches: int, first_worker: int) -> WorkerStates:
        """Return the states after so many batches of this traversal, which the workers have made in turns."""
        _wait_until(self._all_have_begun)
        fetches = []
        for worker, made in enumerate(self._fetches()):
            first_batch = (worker - first_worker) % self._worker_count
            share = len(range(first_batch, batches, self._worker_count))
            fetches.append(min(share, made))
        return self._read(fetches)

    def latest(self, batches_to_finish: int = 0) -> WorkerStates:
        """Return the present states, once the workers have made so many batches of this traversal."""
        _wait_until(lambda: sum(self._fetches()) >= batches_to_finish)
        return self._read(self._fetches())

    def _all_have_begun(self) -> bool:
        return int(self._log.counts[:, _TRAVERSALS].min()) >= self._traversals

    def _fetches(self) -> list[int]:
        return self._log.counts[:, _FETCHES].tolist()

    def _read(self, fetches_by_worker: list[int]) -> WorkerStates:
        drawn = [self._log.read(worker, fetches) for worker, fetches in enumerate(fetches_by_worker)]
        return WorkerStates(seeded_from=self._seeded_from, drawn=drawn)


def _wait_until(condition: Callable[[], bool]) -> None:
    """Wait for a condition on the workers, and give up after a while."""
    seconds = _WAIT_SECONDS_AFTER_SIGNAL if workers.may_have_died() else _WAIT_SECONDS
    deadline = time.monotonic() + seconds
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.002)


def log_reader_of(data: object) -> WorkerLogReader | None:
    """Return the reader for a loader's present workers, or ``None`` if they keep no log."""
    iterator = _torch.kept_iterator(data)
    return None if iterator is None else _readers.get(iterator)


@contextlib.contextmanager
def recording(loader: DataLoader, saved: WorkerStates | None, for_next_traversal: bool) -> Iterator[None]:
    """Have the workers that ``loader`` starts in this block keep a log, if they are of a kind that needs one.

    Args:
        saved: states for the workers to go on from.
        for_next_traversal: the traversal that starts the workers will be thrown away, and ``saved`` is for the next.
    """
    reader = log_reader_of(loader) if _torch.reuses_workers(loader) else None
    if reader:
        reader.note_new_traversal()
    if reader or not (loader.persistent_workers or has_state(loader)):
        yield
        return
    own_generator = loader.generator
    drawn = None
    if saved:
        loader.generator = torch.Generator(own_generator.device if own_generator else "cpu")
        loader.generator.set_state(saved["seeded_from"])
        if len(saved["drawn"]) == loader.num_workers:
            drawn = saved["drawn"]
    seeded_from = (loader.generator or torch.default_generator).get_state()
    earlier_iterator = _torch.kept_iterator(loader)
    log = _Log(loader)
    try:
        with workers.calling_in_workers(loader, functools.partial(_start_log, log, drawn, for_next_traversal)):
            yield
    finally:
        loader.generator = own_generator
    iterator = _torch.kept_iterator(loader)
    if iterator is not earlier_iterator:
        _readers[iterator] = WorkerLogReader(log, seeded_from)


def _start_log(log: _Log, drawn: list[StateDict] | None, for_next_traversal: bool) -> None:
    """Have the worker in which this runs write to the log from now on."""
    info = get_worker_info()
    assert info is not None
    writer = _LogWriter(log, info.id, drawn[info.id] if drawn else {}, for_next_traversal)
    _torch.around_worker_passes(writer.around_traversal_start, writer.after_fetch)


class _LogWriter:
    """Loads the ``saved`` states of one worker and writes its later ones, in that worker."""

    def __init__(self, log: _Log, worker: int, saved: StateDict, for_next_traversal: bool) -> None:
        self._log = log
        self._worker = worker
        self._counts = log.counts.numpy()[worker]
        self._saved = saved
        self._traversal_is_thrown_away = for_next_traversal
        self._generators: dict[str, Generator | ModuleType] = {}
        self._first_states: dict[str, bytes] = {}  # as the worker started

    @contextlib.contextmanager
    def around_traversal_start(self, dataset: object, collate: object) -> Iterator[None]:
        """Surround the making of the worker's iterator over the dataset, which may draw random numbers."""
        is_first = not self._counts[_TRAVERSALS]
        if is_first:  # The worker_init_fn has run by now.
            self._generators = _generators([dataset, collate])
            self._first_states = _pickled_states(self._generators)
        elif self._traversal_is_thrown_away:
            self._traversal_is_thrown_away = False
            self._load()
        self._write(_TRAVERSAL_START)
        yield
        if is_first:
            self._load()
        self._counts[_FETCHES] = 0
        self._write(0)
        self._counts[_TRAVERSALS] += 1

    def after_fetch(self) -> None:
        if not self._traversal_is_thrown_away:
            self._write(self._counts[_FETCHES] + 1)
            self._counts[_FETCHES] += 1

    def _load(self) -> None:
        for name, state in self._saved.items():
            if name in self._generators:
                set_generator_state(self._generators[name], state)

    def _write(self, fetches: int) -> None:
        """Write the states of the generators that have been used since the worker started."""
        states = _pickled_states(self._generators)
        used = {name: state for name, state in states.items() if state != self._first_states[name]}
        self._log.write(self._worker, fetches, used)


def _generators(parts: list[object]) -> dict[str, Generator | ModuleType]:
    """Return the global generators, and those inside the parts."""
    return {"torch": torch.default_generator, "python": random, "numpy": numpy.random, **Pipeline(parts).generators()}


def _pickled_states(generators: dict[str, Generator | ModuleType]) -> dict[str, bytes]:
    """Return each generator's state as bytes, which are equal for equal states. A pickled tensor's would not be."""

    def to_array(_: object, leaf: Any) -> Any:
        return leaf.numpy() if isinstance(leaf, Tensor) else leaf

    return {name: pickle.dumps(rebuild(generator_state(source), to_array)) for name, source in generators.items()}


def _unpickled_state(data: bytes) -> Any:
    def to_tensor(_: object, leaf: Any) -> Any:
        return torch.tensor(leaf, device="cpu") if isinstance(leaf, numpy.ndarray) else leaf

    return rebuild(pickle.loads(data), to_tensor)


def _shared_zeros(dtype: torch.dtype, *shape: int) -> Tensor:
    return torch.zeros(shape, dtype=dtype, device="cpu").share_memory_()
