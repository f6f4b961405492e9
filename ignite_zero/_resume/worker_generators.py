"""The random generators inside a loader's workers, where starting the pass again would not put them back.

Persistent workers go on drawing from one pass to the next, and torchdata's loader resumes in the middle of a pass. Such
workers write their generators' states to shared memory after each batch, where a save reads them. Nothing is seeded or
drawn for this, so the run has the random numbers that it would have without a checkpoint.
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
from ignite_zero._resume import workers
from ignite_zero._resume.data_objects import Pipeline, has_state
from ignite_zero._tree import StateDict, rebuild

_WAIT_SECONDS = 10.0  # for a worker to begin a pass, or to finish the batches that it has been asked for
_MOST_BATCHES_BEHIND = 32  # of one worker, since the last snapshot of torchdata's loader
# The columns of ``_Log.counts``.
_PASSES = 0
_FETCHES = 1
_PASS_START = -1  # the slot for the states with which a worker's pass began
_recorders: weakref.WeakKeyDictionary[object, "Recorder"] = weakref.WeakKeyDictionary()  # by the loader's iterator


class WorkerStates(TypedDict):
    """The workers' generators at one moment."""

    seeded_from: Tensor  # the state of the generator from which torch drew the workers' seed
    drawn: list[StateDict]  # for each worker, the generators that have been used since it started


class _Log:
    """Shared memory with each worker's counts, and its states after its last few fetches."""

    def __init__(self, loader: DataLoader) -> None:
        everything = _states_of(_generators([loader.dataset, loader.collate_fn]))
        size = 2 * len(pickle.dumps(everything))  # A worker_init_fn may add generators.
        behind = min(_snapshot_interval(loader) // loader.num_workers, _MOST_BATCHES_BEHIND)
        self._recent = (loader.prefetch_factor or 0) + behind + 3
        self.counts = _shared_zeros(torch.int64, loader.num_workers, 2)
        self._headers = _shared_zeros(torch.int64, loader.num_workers, self._recent + 1, 2)  # length and checksum
        self._slots = _shared_zeros(torch.uint8, loader.num_workers, self._recent + 1, size)

    def write(self, worker: int, fetches: int, states: dict[str, bytes]) -> None:
        data = pickle.dumps(states)
        slot = self._slot(fetches)
        if len(data) <= self._slots.size(2):
            self._slots.numpy()[worker, slot, : len(data)] = numpy.frombuffer(data, numpy.uint8)
            self._headers.numpy()[worker, slot] = (len(data), zlib.crc32(data))

    def read(self, worker: int, fetches: int) -> StateDict:
        slot = self._slot(fetches)
        length, checksum = self._headers[worker, slot].tolist()
        data = self._slots.numpy()[worker, slot, :length].tobytes()
        if not length or zlib.crc32(data) != checksum:  # The worker has not started, or died as it wrote.
            return {}
        states = {name: pickle.loads(state) for name, state in pickle.loads(data).items()}
        return rebuild(
            states, lambda _, leaf: torch.tensor(leaf, device="cpu") if isinstance(leaf, numpy.ndarray) else leaf
        )

    def _slot(self, fetches: int) -> int:
        return fetches if fetches == _PASS_START else fetches % self._recent


class Recorder:
    """Reads the states of one set of workers, in the rank."""

    def __init__(self, log: _Log, seeded_from: Tensor) -> None:
        self._log = log
        self._seeded_from = seeded_from
        self._workers = range(len(log.counts))
        self._passes = 1  # those that the workers have been asked to begin

    def note_new_pass(self) -> None:
        """Call this right before ``iter`` has the workers begin another pass. Other code may have run passes too."""
        self._passes = int(self._log.counts[:, _PASSES].max()) + 1

    def at_pass_start(self) -> WorkerStates:
        self._wait(lambda counts: counts[:, _PASSES].min() >= self._passes)
        return self._read([_PASS_START for _ in self._workers])

    def after(self, batches: int, first_worker: int) -> WorkerStates:
        """Return the states after so many batches of this pass, which the workers have made in turns."""
        self._wait(lambda counts: counts[:, _PASSES].min() >= self._passes)
        turns = [(worker - first_worker) % len(self._workers) for worker in self._workers]
        shares = [len(range(turn, batches, len(self._workers))) for turn in turns]
        return self._read(list(map(min, shares, self._log.counts[:, _FETCHES].tolist())))

    def latest(self, batches_to_finish: int = 0) -> WorkerStates:
        self._wait(lambda counts: counts[:, _FETCHES].sum() >= batches_to_finish)
        return self._read(self._log.counts[:, _FETCHES].tolist())

    def _wait(self, condition: Callable[[Tensor], Tensor]) -> None:
        deadline = time.monotonic() + (0.5 if workers.may_have_died() else _WAIT_SECONDS)
        while not condition(self._log.counts) and time.monotonic() < deadline:
            time.sleep(0.002)

    def _read(self, fetches: list[int]) -> WorkerStates:
        drawn = [self._log.read(worker, fetches[worker]) for worker in self._workers]
        return WorkerStates(seeded_from=self._seeded_from, drawn=drawn)


def recorder_of(data: object) -> Recorder | None:
    iterator = _torch.kept_iterator(data)
    return None if iterator is None else _recorders.get(iterator)


def snapshot_before(loader: DataLoader, batches: int) -> int:
    """Return the batch at which torchdata's loader last took its workers' state. A resume goes on from there."""
    return batches - batches % _snapshot_interval(loader)


@contextlib.contextmanager
def recording(loader: DataLoader, saved: WorkerStates | None = None, for_next_pass: bool = False) -> Iterator[None]:
    """Record the generators of the workers that ``loader`` starts in this block.

    Args:
        saved: states to go on from.
        for_next_pass: the pass that starts the workers will be thrown away, and ``saved`` is for the one after it.
    """
    if recorder := recorder_of(loader) if _torch.reuses_workers(loader) else None:
        recorder.note_new_pass()
    if recorder or not (loader.persistent_workers or has_state(loader)):
        yield
        return
    own_generator = loader.generator
    if saved:
        loader.generator = torch.Generator(own_generator.device if own_generator else "cpu")
        loader.generator.set_state(saved["seeded_from"])
    seeded_from = (loader.generator or torch.default_generator).get_state()
    earlier_iterator = _torch.kept_iterator(loader)
    log = _Log(loader)
    drawn = saved["drawn"] if saved and len(saved["drawn"]) == loader.num_workers else None
    try:
        with workers.calling_in_workers(loader, functools.partial(_record, log, drawn, for_next_pass)):
            yield
    finally:
        loader.generator = own_generator
    if _torch.kept_iterator(loader) is not earlier_iterator:
        _recorders[_torch.kept_iterator(loader)] = Recorder(log, seeded_from)


def _record(log: _Log, drawn: list[StateDict] | None, for_next_pass: bool) -> None:
    """Run in a worker."""
    info = get_worker_info()
    assert info is not None
    writer = _Writer(log, info.id, drawn[info.id] if drawn else {}, for_next_pass)
    _torch.around_worker_passes(writer.around_pass_start, writer.after_fetch)


class _Writer:
    """Loads and writes the states of one worker, in that worker."""

    def __init__(self, log: _Log, worker: int, saved: StateDict, for_next_pass: bool) -> None:
        self._log = log
        self._worker = worker
        self._counts = log.counts.numpy()[worker]
        self._saved = saved
        self._throws_pass_away = for_next_pass
        self._generators: dict[str, Generator | ModuleType] = {}
        self._unused: dict[str, bytes] = {}

    @contextlib.contextmanager
    def around_pass_start(self, dataset: object, collate: object) -> Iterator[None]:
        is_first = not self._counts[_PASSES]
        if is_first:  # The worker_init_fn has run by now.
            self._generators = _generators([dataset, collate])
            self._unused = _states_of(self._generators)
        elif self._throws_pass_away:
            self._throws_pass_away = False
            self._load()
        self._log.write(self._worker, _PASS_START, self._used_states())
        yield
        if is_first:
            self._load()
        self._counts[_FETCHES] = 0
        self._log.write(self._worker, 0, self._used_states())
        self._counts[_PASSES] += 1

    def after_fetch(self) -> None:
        if not self._throws_pass_away:
            self._log.write(self._worker, self._counts[_FETCHES] + 1, self._used_states())
            self._counts[_FETCHES] += 1

    def _load(self) -> None:
        for name, state in self._saved.items():
            if name in self._generators:
                set_generator_state(self._generators[name], state)

    def _used_states(self) -> dict[str, bytes]:
        return {name: state for name, state in _states_of(self._generators).items() if state != self._unused[name]}


def _generators(parts: list[object]) -> dict[str, Generator | ModuleType]:
    return {"torch": torch.default_generator, "python": random, "numpy": numpy.random, **Pipeline(parts).generators()}


def _states_of(generators: dict[str, Generator | ModuleType]) -> dict[str, bytes]:
    def to_array(_: object, leaf: Any) -> Any:
        return leaf.numpy() if isinstance(leaf, Tensor) else leaf

    return {name: pickle.dumps(rebuild(generator_state(source), to_array)) for name, source in generators.items()}


def _shared_zeros(dtype: torch.dtype, *shape: int) -> Tensor:
    return torch.zeros(shape, dtype=dtype, device="cpu").share_memory_()


def _snapshot_interval(loader: DataLoader) -> int:
    return getattr(loader, "snapshot_every_n_steps", None) or 1
