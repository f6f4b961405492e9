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
from ignite_zero._optim.bucket import ParamEntry
from ignite_zero._optim.kinds import replaced_on_instance
from ignite_zero._optim.outline import State
from ignite_zero._optim.paging import is_paged
from ignite_zero._optim.param_groups import parameters_of
from ignite_zero._optim.standin import as_leaf
from ignite_zero._sharding.edits import checksum

STEP_LABEL = "optimizer.step()"  # how errors and logs name the place where the ranks wait
HOOKS = ("step_pre", "step_post", "state_dict_pre", "state_dict_post", "load_state_dict_pre", "load_state_dict_post")
StateContainer = collections.defaultdict[Any, State]  # an optimizer's ``state``


class Unsupported(ValueError):
    """The optimizer does something that no way of running it can serve."""


class Outcome(NamedTuple):
    """What a call has returned, or else what it has raised."""

    result: object = None
    error: Exception | None = None


class ClosureResult(NamedTuple):
    """What a step's closure has returned, which may be ``None``."""

    value: object


class ParamTensors(NamedTuple):
    """A parameter's weights and gradient, whole or as pieces."""

    weights: Tensor
    gradient: Tensor | None


def never() -> bool:
    return False


class Wrapped:
    """The user's optimizer.

    Attributes:
        loose: what its ``state`` holds under keys that are not parameters. Every rank has all of it.
        replaced: the names of the methods that the library has replaced on the instance, with what was there before.
        overrides: the methods that the user has replaced on the instance, as by ``optimizer.step = ...``.
        was_paged: whether it was built as one of bitsandbytes' paged optimizers.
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
        self.takes_closure = _takes_closure(self.method("step"))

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
        """Context in which the optimizer has its own methods, no hooks, and an ordinary ``state``.

        Args:
            states: the parameters' state. At the end this dict holds the state that the optimizer has left.
            container: serves as ``optimizer.state``, and keeps what it holds already. It may watch its own use.
        """
        attributes = vars(self.optimizer)
        hook_tables = [name for name in map(_torch.optimizer_hook_table, HOOKS) if name in attributes]
        before = {name: attributes.pop(name) for name in ("state", *hook_tables, *self.replaced) if name in attributes}
        attributes.update({name: collections.OrderedDict() for name in hook_tables})
        given = collections.defaultdict(dict) if container is None else container
        dict.update(given, states | self.loose)  # through ``dict``, so that it does not count as a use
        attributes["state"] = given
        try:
            yield
            if attributes["state"] is not given:
                given.clear()  # the optimizer has assigned a new ``state``, which must count as a use of the old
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
        loss: the result of the step's closure, if it has one. The optimizer gets a closure that returns this again.
    """

    wrapped: Wrapped
    method: str = "step"
    args: tuple[object, ...] = ()
    kwargs: Mapping[str, object] = dataclasses.field(default_factory=dict)
    loss: ClosureResult | None = None

    def watch_weights(self, parameters: Iterable[Tensor]) -> Callable[[], bool]:
        """Return a function that tells whether the weights have changed. Only a call with a closure needs to know."""
        return watch_values(parameters) if self.loss else never

    def __call__(
        self,
        states: dict[Tensor, State],
        weights_changed: Callable[[], bool] = never,
        container: StateContainer | None = None,
    ) -> Any:
        """Make the call inside ``Wrapped.holding``, and return its result. A step returns ``None``."""
        name = self.wrapped.name
        closure_calls = itertools.count()

        def closure() -> object:
            if next(closure_calls) > 0 or weights_changed():
                raise Unsupported(
                    f"{name} calls its closure again, or at other weights, and a sharded model cannot run inside a "
                    "step. Call step() without a closure, or use a form of this optimizer that takes none."
                )
            assert self.loss is not None
            loss = self.loss.value
            return loss.clone() if isinstance(loss, Tensor) else loss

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
        return None if self.method == "step" else result

    def attempt(
        self, states: dict[Tensor, State], weights_changed: Callable[[], bool], container: StateContainer | None = None
    ) -> Outcome:
        """Make the call, and return its error in place of raising it. The caller can then finish its transfers."""
        try:
            return Outcome(self(states, weights_changed, container))
        except Exception as error:
            return Outcome(error=error)


@contextlib.contextmanager
def standing_in(tensors: Mapping[Tensor, Tensor]) -> Iterator[None]:
    """Context in which each Parameter is swapped with the tensor that it maps to.

    See Note [The Parameter stands in]. A second use with the same mapping, inside the first, swaps them back.
    """
    torch.clear_autocast_cache()  # the cache holds weak references, which would forbid the swap
    swapped = []
    try:
        for parameter, tensor in tensors.items():
            _torch.swap(parameter, tensor)
            swapped.append((parameter, tensor))
        yield
    finally:
        for parameter, tensor in swapped:
            _torch.swap(parameter, tensor)


def tensors_of(entries: Iterable[ParamEntry]) -> dict[ParamEntry, ParamTensors]:
    """Return what the Parameters hold after a call. This must be called inside ``standing_in``."""
    return {entry: ParamTensors(entry.parameter.detach(), entry.parameter.grad) for entry in entries}


def _takes_closure(step: Callable[..., object]) -> bool:
    arguments = [argument for argument in inspect.signature(step).parameters.values() if argument.name != "self"]
    if not arguments:
        return False
    return arguments[0].name == "closure" or arguments[0].kind is inspect.Parameter.VAR_POSITIONAL


def original_class(parameter: Tensor) -> type[Tensor]:
    """Return the class that ``parameter`` had before it was sharded, if a plain tensor can have that."""
    cls = getattr(type(parameter), "original_class", type(parameter))
    return cls if cls.__torch_dispatch__ is Tensor.__torch_dispatch__ else nn.Parameter


def as_parameter(parameter: Tensor, values: Tensor, gradient: Tensor | None = None) -> Tensor:
    """Return a leaf over ``values`` that can take the place of ``parameter``."""
    tensor = as_leaf(values.data, parameter, gradient)
    tensor.__class__ = original_class(parameter)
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
