"""Every private name of Ignite that this package uses. Each is checked on import, so a change fails at once."""

import functools
import inspect
import os
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from types import ModuleType
from typing import Any, Generic, TypeVar

import ignite
import ignite.distributed as idist
from ignite.engine import CallableEventWithFilter, DeterministicEngine, Engine, EventEnum, State
from ignite.handlers import Checkpoint, DiskSaver, param_scheduler
from ignite.metrics import EpochMetric, Metric, Precision
from torch import Tensor, device
from torch.optim.lr_scheduler import LRScheduler

T = TypeVar("T")
Data = Iterable[Any]
Event = EventEnum | CallableEventWithFilter | str | None
Handler = Callable[..., Any]


def _require(owner: type | ModuleType, name: str, attribute: bool = False) -> str:
    """Return ``name`` if the owner has it. An instance's ``attribute`` is looked for in the code of the methods."""
    classes = owner.__mro__ if attribute and isinstance(owner, type) else ()
    methods = [method for cls in classes for _, method in inspect.getmembers(cls, inspect.isfunction)]
    if not (hasattr(owner, name) or any(name in inspect.unwrap(method).__code__.co_names for method in methods)):
        raise ImportError(
            f"ignite_zero does not support pytorch-ignite {ignite.__version__}: {owner.__name__} has no {name}. "
            "Install pytorch-ignite 0.5.5, which it is tested with, or a newer release of ignite_zero."
        )
    return name


class _Attribute(Generic[T]):
    """A private attribute of the instances of a class."""

    def __init__(self, owner: type, name: str) -> None:
        self.name = _require(owner, name, attribute=True)

    def get(self, obj: object) -> T:
        return getattr(obj, self.name)

    def set(self, obj: object, value: T) -> None:
        setattr(obj, self.name, value)


def _method(owner: type, name: str) -> Handler:
    """A function that calls a private method of its first argument, so that a subclass's version counts."""
    _require(owner, name)
    return lambda obj, *args, **kwargs: getattr(obj, name)(*args, **kwargs)


# Engine. ``first_iteration`` is the number of iterations that the next epoch starts with as done.
handlers = _Attribute[dict[Event, list[tuple[Handler, tuple, dict]]]](Engine, "_event_handlers")
process_function = _Attribute[Handler](Engine, "_process_function")
data_iterator = _Attribute[Iterator[Any] | None](Engine, "_dataloader_iter")
first_iteration = _Attribute[int | None](Engine, "_init_iter")
run_loop = _Attribute[Generator[State | None, None, State] | None](Engine, "_internal_run_generator")
new_run_loop: Callable[[Engine], Generator[State | None, None, State]] = _method(Engine, "_internal_run_as_gen")
data_length: Callable[[Engine, Data], int | None] = _method(Engine, "_get_data_length")
IS_DONE = _require(Engine, "_is_done")
MAKE_ITERATOR = _require(Engine, "_setup_dataloader_iter")
WRAPPED_HANDLER = _require(Engine, "_parent", attribute=True)  # on a wrapper, a function that gives the user's handler
FIRE_EVENT = _require(Engine, "_fire_event")

# DeterministicEngine
known_data_length = _Attribute[int | None](DeterministicEngine, "_dataloader_len")
set_seed = _method(DeterministicEngine, "_setup_seed")
ITERATOR_FROM = _require(DeterministicEngine, "_from_iteration")

# Checkpoint and DiskSaver. ``saved`` is sorted by priority, the lowest first.
saved = _Attribute[list[Checkpoint.Item]](Checkpoint, "_saved")
has_room: Callable[[Checkpoint], bool] = _method(Checkpoint, "_check_lt_n_saved")
outranks_lowest: Callable[[Checkpoint, float], bool] = _method(Checkpoint, "_compare_fn")
filename_pattern: Callable[[Checkpoint, float | None], str] = _method(Checkpoint, "_get_filename_pattern")
check_objects: Handler = getattr(Checkpoint, _require(Checkpoint, "_check_objects"))
_require(Checkpoint, "_setup_checkpoint")
WRITE_FILE = _require(DiskSaver, "_save_func")

# Schedulers. Ignite puts this class around torch's scheduler of that name.
WarmRestarts: type = getattr(param_scheduler, _require(param_scheduler, "_CosineAnnealingWarmRestarts"))
wrapped_scheduler = _Attribute[LRScheduler](WarmRestarts, "_lr_scheduler")

# Metrics. A metric's state is a list under one key, with an item for each rank.
metric_device = _Attribute[device](Metric, "_device")
metric_state_keys = _Attribute[tuple[str, ...]](Metric, "_state_dict_all_req_keys")
predictions = _Attribute[list[Tensor]](EpochMetric, "_predictions")
targets = _Attribute[list[Tensor]](EpochMetric, "_targets")
LEARNED_FROM_DATA = [_require(Precision, name, attribute=True) for name in ("_updated", "_type", "_num_classes")]


class HookedEngine(Engine):
    """An engine whose events pass through ``zero_fire``, and which takes empty data for data of unknown length."""

    def zero_fire(self, event: Event, run_handlers: Callable[[], None]) -> None:
        raise NotImplementedError

    def _fire_event(self, event_name: Any, *event_args: Any, **event_kwargs: Any) -> None:
        self.zero_fire(event_name, functools.partial(super()._fire_event, event_name, *event_args, **event_kwargs))

    def _get_data_length(self, data: Data) -> int | None:
        # Ignite refuses a length of 0, and finds an unknown one by running out, which takes this rank to the others.
        return length_of(data) or None


class HookedCheckpoint(Checkpoint):
    """A checkpoint whose state is taken beforehand, and then passes through the hook that subclasses override."""

    _taken: Mapping[str, Any] | None = None

    def zero_edit(self, state: Mapping[str, Any]) -> Mapping[str, Any]:
        self._taken = state
        try:
            return self._setup_checkpoint()
        finally:
            self._taken = None

    def _setup_checkpoint(self) -> dict[str, Any]:
        return super()._setup_checkpoint() if self._taken is None else dict(self._taken)

    @classmethod
    def zero_has_hook(cls) -> bool:
        return cls._setup_checkpoint is not HookedCheckpoint._setup_checkpoint


def is_done(engine: Engine) -> bool:
    return getattr(engine, IS_DONE)(engine.state)


def set_up_distributed() -> None:
    """Have ``ignite.distributed`` notice the process group, and leave ``LOCAL_RANK`` as the launcher has set it.

    Call it before any part of Ignite that asks for the rank. The first call takes every rank of the world. In a Slurm
    job, Ignite would replace ``LOCAL_RANK`` with ``SLURM_LOCALID``, which is 0 for all ranks under ``srun torchrun``.
    """
    srun_gives_local_rank = "SLURM_LOCALID" in os.environ and "LOCAL_RANK" not in os.environ
    job = None if srun_gives_local_rank else os.environ.pop("SLURM_JOB_ID", None)
    try:
        idist.get_rank()
    finally:
        if job is not None:
            os.environ["SLURM_JOB_ID"] = job


def length_of(data: Data | None) -> int | None:
    try:
        return len(data)  # type: ignore[arg-type]
    except TypeError:
        return None
