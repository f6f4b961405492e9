"""Calling the user's optimizer with other tensors in the place of its parameters and state.

Note [The Parameter stands in]: an optimizer may know a parameter by its identity, its attributes or its position in a
group. So the lists stay as they are, and each Parameter object becomes another tensor for the length of a call.
"""

import collections
import contextlib
import dataclasses
import functools
import inspect
import itertools
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ignite_zero import _torch
from ignite_zero._optim.bucket import Entry
from ignite_zero._optim.inner import ParamGroup
from ignite_zero._optim.kinds import replaced_on_instance
from ignite_zero._optim.outline import State
from ignite_zero._optim.paging import is_paged
from ignite_zero._sharding.edits import checksum
from ignite_zero._sharding.stored import is_wrapper_class

HOOKS = [f"{call}_{when}" for call in ("step", "state_dict", "load_state_dict") for when in ("pre", "post")]
StateContainer = collections.defaultdict[Any, State]
Left = dict[Entry, tuple[Tensor, Tensor | None]]  # the weights and the gradient, as a call has left them


class Unsupported(ValueError):
    """The optimizer does something that no way of running it can serve."""


class Outcome(NamedTuple):
    """What a call has returned, or else what it has raised."""

    result: object = None
    error: Exception | None = None


def parameters_of(group: ParamGroup) -> list[Tensor]:
    """Return a group's parameters, without quantised wrappers. Those are frozen, and stay as they are in every call."""
    return [parameter for parameter in group["params"] if not is_wrapper_class(type(parameter))]  # type: ignore[arg-type]


class Wrapped:
    """The user's optimizer.

    Attributes:
        loose: what its ``state`` holds under keys that are not parameters. Every rank has all of it.
        replaced: the names of the methods that the library has replaced on the instance, with what it had there before.
        overrides: the methods that the user has replaced on the instance, as by ``optimizer.step = ...``.
    """

    def __init__(self, optimizer: torch.optim.Optimizer) -> None:
        self.optimizer = optimizer
        self.name = type(optimizer).__name__
        self.loose: dict[Hashable, State] = {
            key: value for key, value in optimizer.state.items() if not isinstance(key, Tensor)
        }
        self.replaced: dict[str, object] = {}
        self.overrides = replaced_on_instance(optimizer)
        self.was_paged = is_paged(optimizer)
        arguments = inspect.signature(self.method("step")).parameters.values()
        first_argument = [argument for argument in arguments if argument.name != "self"][:1]
        self.takes_closure = any(
            argument.name == "closure" or argument.kind is argument.VAR_POSITIONAL for argument in first_argument
        )

    def method(self, name: str) -> Callable[..., Any]:
        """Return the optimizer's own method, bound. The class's ``step`` comes without the wrapper that runs hooks."""
        if name in self.overrides:
            return self.overrides[name]
        function = _torch.bare_step(self.optimizer) if name == "step" else getattr(type(self.optimizer), name)
        return functools.partial(function, self.optimizer)

    def parameters(self) -> list[Tensor]:
        return [parameter for group in self.optimizer.param_groups for parameter in parameters_of(group)]

    def own_methods(self) -> list[str]:
        """Return the public methods that the optimizer's class adds to those of all optimizers."""
        classes = [cls for cls in type(self.optimizer).__mro__ if not cls.__module__.startswith("torch.optim")]
        names = {name for cls in classes for name in vars(cls) if not name.startswith("_")}
        names -= {*dir(torch.optim.Optimizer), *vars(self.optimizer)}
        return sorted(name for name in names if inspect.isfunction(inspect.getattr_static(self.optimizer, name)))

    def chosen_dtypes(self) -> set[torch.dtype]:
        """Return the dtypes that the optimizer's settings and attributes name, such as a ``momentum_dtype``."""
        classes = type(self.optimizer).__mro__
        holders = [*self.optimizer.param_groups, vars(self.optimizer), *map(vars, classes)]
        return {value for holder in holders for value in holder.values() if isinstance(value, torch.dtype)}

    @contextlib.contextmanager
    def holding(self, states: dict[Tensor, State], container: StateContainer | None = None) -> Iterator[None]:
        """Context in which it is a plain optimizer with ``states``, which get what it leaves. No hook runs.

        Args:
            container: serves as its ``state``, together with what is in there already.
        """
        attributes = vars(self.optimizer)
        tables = [name for name in map(_torch.optimizer_hook_table, HOOKS) if name in attributes]
        before = {name: attributes.pop(name) for name in ("state", *tables, *self.replaced) if name in attributes}
        attributes.update({name: collections.OrderedDict() for name in tables})
        given = collections.defaultdict(dict) if container is None else container
        dict.update(given, states | self.loose)
        attributes["state"] = given
        try:
            yield
            if attributes["state"] is not given:
                given.clear()  # so that a container which watches its use sees this too
        finally:
            left = list(dict.items(attributes["state"]))
            attributes.update(before)
            states.clear()
            states.update((key, value) for key, value in left if isinstance(key, Tensor))
            self.loose.clear()
            self.loose.update((key, value) for key, value in left if not isinstance(key, Tensor))


@dataclasses.dataclass
class Call:
    """A call of a method of the user's optimizer.

    Args:
        loss: what the step's closure has returned, if it has one. The optimizer gets a closure that repeats this.
    """

    wrapped: Wrapped
    method: str = "step"
    args: tuple[object, ...] = ()
    kwargs: Mapping[str, object] = dataclasses.field(default_factory=dict)
    loss: tuple[object] | None = None

    @property
    def is_step(self) -> bool:
        return self.method == "step"

    def __call__(
        self, states: dict[Tensor, State], moved: Callable[[], bool] = bool, container: StateContainer | None = None
    ) -> Any:
        """Make the call, inside ``Wrapped.holding``. ``moved`` tells whether it has changed the weights so far."""
        name = self.wrapped.name
        closure_calls = itertools.count()

        def closure() -> object:
            if next(closure_calls) or moved():
                raise Unsupported(
                    f"{name} calls its closure again, or at other weights, and a sharded model cannot run inside a "
                    "step. Call step() without a closure, or use a form of this optimizer that takes none."
                )
            assert self.loss is not None
            return self.loss[0].clone() if isinstance(self.loss[0], Tensor) else self.loss[0]

        args = (closure,) if self.loss and self.wrapped.takes_closure else self.args
        try:
            with self.wrapped.holding(states, container):
                result = self.wrapped.method(self.method)(*args, **self.kwargs)
        except RuntimeError as error:
            if "does not require grad" not in str(error):
                raise
            raise Unsupported(
                f"{name} differentiates the gradients, and sharded ones keep no graph, even after "
                "backward(create_graph=True). Use an optimizer that needs no second derivatives."
            ) from error
        return None if self.is_step else result

    def attempt(
        self, states: dict[Tensor, State], moved: Callable[[], bool], container: StateContainer | None = None
    ) -> Outcome:
        """Make the call, and return its error in place of raising it. The caller can then finish its transfers."""
        try:
            return Outcome(self(states, moved, container))
        except Exception as error:
            return Outcome(error=error)


@contextlib.contextmanager
def standing_in(tensors: Mapping[Tensor, Tensor]) -> Iterator[None]:
    """Context in which each Parameter is its tensor. See Note [The Parameter stands in]."""
    torch.clear_autocast_cache()  # it holds weak references that would forbid the swap
    swapped = []
    try:
        for pair in tensors.items():
            _torch.swap(*pair)
            swapped.append(pair)
        yield
    finally:
        for pair in swapped:
            _torch.swap(*pair)


def left_by_call(entries: Iterable[Entry]) -> Left:
    """Return what the Parameters hold after a call. They must still be standing in."""
    return {entry: (entry.parameter.detach(), entry.parameter.grad) for entry in entries}


def original_class(parameter: Tensor) -> type[Tensor]:
    """Return the class that ``parameter`` had before it was sharded, if a plain tensor can have that."""
    cls = getattr(type(parameter), "original_class", type(parameter))
    return cls if cls.__torch_dispatch__ is Tensor.__torch_dispatch__ else nn.Parameter


def as_parameter(parameter: Tensor, values: Tensor, gradient: Tensor | None = None) -> Tensor:
    """Return a leaf over ``values`` that can take the place of ``parameter``."""
    tensor = values.data.requires_grad_(parameter.requires_grad and (values.is_floating_point() or values.is_complex()))
    tensor.__class__ = original_class(parameter)
    _torch.raw_grad.__set__(tensor, gradient)
    return tensor


def absent(parameter: Tensor, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Return a leaf for a parameter that a call is not about. It has no elements and no gradient."""
    return as_parameter(parameter, torch.empty((0,) * max(parameter.dim(), 1), dtype=dtype, device=device))


def watch_values(tensors: Iterable[Tensor]) -> Callable[[], bool]:
    """Return a function that tells whether any tensor has changed. A version would miss a change through ``.data``."""
    watched = [tensor for tensor in tensors if type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__]

    def checksums() -> list[int]:
        with _torch.internal_ops():
            return [checksum(tensor.detach()) for tensor in watched]

    before = checksums()
    return lambda: checksums() != before
