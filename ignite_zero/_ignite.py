"""Every private name of Ignite that this package uses. Each is checked on import, so a change fails at once."""

import abc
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
    """Return ``name`` if the class or module has it, and raise otherwise.

    Args:
        attribute: the name is that of an attribute of the class's instances.
    """
    if hasattr(owner, name) or (attribute and isinstance(owner, type) and _methods_mention(owner, name)):
        return name
    raise ImportError(
        f"ignite_zero does not support pytorch-ignite {ignite.__version__}: {owner.__name__} has no {name}. "
        "Install pytorch-ignite 0.5.5, which it is tested with, or a newer release of ignite_zero."
    )


def _methods_mention(owner: type, name: str) -> bool:
    """Return whether the code of a method uses ``name``. That finds an attribute without making an instance."""
    for base in owner.__mro__:
        for _, method in inspect.getmembers(base, inspect.isfunction):
            if name in inspect.unwrap(method).__code__.co_names:
                return True
    return False


class _Attribute(Generic[T]):
    """A private attribute of the instances of a class."""

    def __init__(self, owner: type, name: str) -> None:
        self.name = _require(owner, name, attribute=True)

    def get(self, obj: object) -> T:
        return getattr(obj, self.name)

    def set(self, obj: object, value: T) -> None:
        setattr(obj, self.name, value)


def _method(owner: type, name: str) -> Handler:
    """Return a function that calls a private method of its first argument, so that a subclass's version counts."""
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
make_iterator: Callable[[Engine], None] = _method(Engine, "_setup_dataloader_iter")
_is_done: Callable[[Engine, State], bool] = _method(Engine, "_is_done")
_require(Engine, "_fire_event")
# The attribute of a handler's wrapper that holds a function which returns the user's handler.
WRAPPED_HANDLER = _require(Engine, "_parent", attribute=True)

# DeterministicEngine
known_data_length = _Attribute[int | None](DeterministicEngine, "_dataloader_len")
set_seed = _method(DeterministicEngine, "_setup_seed")
_require(DeterministicEngine, "_from_iteration")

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

# Metrics. ``LEARNED_FROM_DATA`` names what a classification metric notes from its first batch.
metric_device = _Attribute[device](Metric, "_device")
metric_state_keys = _Attribute[tuple[str, ...]](Metric, "_state_dict_all_req_keys")
predictions = _Attribute[list[Tensor]](EpochMetric, "_predictions")
targets = _Attribute[list[Tensor]](EpochMetric, "_targets")
LEARNED_FROM_DATA = [_require(Precision, name, attribute=True) for name in ("_updated", "_type", "_num_classes")]


class HookedEngine(Engine):
    """An engine whose private methods call hooks. It goes before the user's class among the bases of a subclass.

    Its metaclass is not ``ABCMeta``, which could conflict with that of the user's class.
    """

    @abc.abstractmethod
    def zero_fire(self, event: Event, run_handlers: Callable[[], None]) -> None:
        """Fire an event."""

    @abc.abstractmethod
    def zero_make_iterator(self, data: Data | None, make_iterator: Callable[[], None]) -> None:
        """Have the engine begin to iterate over ``data``."""

    @abc.abstractmethod
    def zero_iterator_from(self, iteration: int, make_iterator: Callable[[], Iterator[Any]]) -> Iterator[Any] | None:
        """Return the iterator with which a ``DeterministicEngine`` begins a run at ``iteration``."""

    @abc.abstractmethod
    def zero_data_length(self, length: int | None) -> int | None:
        """Return what the engine is to take for the length of data that has this ``length``."""

    @abc.abstractmethod
    def zero_state_for_limits(self, state: State) -> State:
        """Return the state by which the engine is to judge whether its run is done."""

    def _fire_event(self, event_name: Any, *event_args: Any, **event_kwargs: Any) -> None:
        self.zero_fire(event_name, functools.partial(super()._fire_event, event_name, *event_args, **event_kwargs))

    def _setup_dataloader_iter(self) -> None:
        self.zero_make_iterator(self.state.dataloader, super()._setup_dataloader_iter)

    def _from_iteration(self, iteration: int) -> Iterator[Any] | None:
        from_iteration = super()._from_iteration  # type: ignore[misc]  # Only a DeterministicEngine comes here.
        return self.zero_iterator_from(iteration, functools.partial(from_iteration, iteration))

    def _get_data_length(self, data: Data) -> int | None:
        return self.zero_data_length(super()._get_data_length(data))

    def _is_done(self, state: State) -> bool:  # type: ignore[override]
        return super()._is_done(self.zero_state_for_limits(state))


class HookedCheckpoint(Checkpoint):
    """A checkpoint whose state is captured beforehand, and then goes through the method that subclasses override."""

    _captured: Mapping[str, Any] | None = None

    def zero_edit(self, state: Mapping[str, Any]) -> Mapping[str, Any]:
        """Return the state as a subclass wants it saved. Its call of the base's method gets ``state``."""
        self._captured = state
        try:
            return self._setup_checkpoint()
        finally:
            self._captured = None

    def _setup_checkpoint(self) -> dict[str, Any]:
        return super()._setup_checkpoint() if self._captured is None else dict(self._captured)

    @classmethod
    def zero_edits_state(cls) -> bool:
        """Return whether a subclass overrides the method, and may so change the checkpoint's keys."""
        return cls._setup_checkpoint is not HookedCheckpoint._setup_checkpoint


class AttachmentSignature(inspect.Signature):
    """A handler's ``__signature__`` that tells the handler when it is added to an engine, and with which arguments.

    ``add_event_handler`` binds the arguments to the signature in order to check them. It gives no other notice.
    """

    on_attach: Callable[[list[object]], None] | None = None  # A copy, as from ``replace``, has none.

    @classmethod
    def of(cls, call: Handler, on_attach: Callable[[list[object]], None]) -> "AttachmentSignature":
        """Return the signature of ``call``. ``on_attach`` will get the values of the arguments."""
        signature = cls(list(inspect.signature(call).parameters.values()))
        signature.on_attach = on_attach
        return signature

    def bind(self, /, *args: Any, **kwargs: Any) -> inspect.BoundArguments:
        bound = super().bind(*args, **kwargs)
        if self.on_attach:
            self.on_attach([*args, *kwargs.values()])
        return bound


def is_done(engine: Engine) -> bool:
    """Return whether the engine has reached ``max_epochs`` or ``max_iters``."""
    return _is_done(engine, engine.state)


def owner_of(handler: Handler) -> object:
    """Return the object whose method a handler is, also behind an event's filter. For a function, return ``None``."""
    return getattr(inspect.unwrap(handler, stop=inspect.ismethod), "__self__", None)


def owners_of_handlers(engine: Engine, event: Event) -> list[object]:
    """Return the result of ``owner_of`` for the handlers of an event, each object once."""
    owners = [owner_of(handler) for handler, _, _ in handlers.get(engine)[event]]
    return list({id(owner): owner for owner in owners}.values())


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
    """Return the number of batches, or ``None`` if the data has no length."""
    try:
        return len(data)  # type: ignore[arg-type]
    except TypeError:
        return None
