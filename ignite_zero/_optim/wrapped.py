"""Calling the user's optimizer with other tensors in the place of its parameters and state.

Note [The Parameter stands in]: an optimizer may know a parameter by its identity, its attributes or its position in a
group. So the lists stay as they are, and each Parameter object becomes another tensor for the length of a call.
"""

import collections
import contextlib
import dataclasses
import inspect
import itertools
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ignite_zero import _torch
from ignite_zero._optim.inner import ParamGroup
from ignite_zero._optim.outline import State
from ignite_zero._optim.paging import is_paged
from ignite_zero._sharding.edits import checksum
from ignite_zero._sharding.stored import is_wrapper_class

HOOKS = [f"{call}_{when}" for call in ("step", "state_dict", "load_state_dict") for when in ("pre", "post")]
StateClass = type[collections.defaultdict]


class Unsupported(ValueError):
    """The optimizer does something that no way of running it can serve."""


def parameters_of(group: ParamGroup) -> list[Tensor]:
    """Without quantised wrappers, which are frozen. Those stay as they are in every call."""
    return [parameter for parameter in group["params"] if not is_wrapper_class(type(parameter))]


class Wrapped:
    """The user's optimizer.

    Attributes:
        loose: what its ``state`` holds under keys that are not parameters. Every rank has all of it.
        replaced: the names of its methods that the instance has replacements for, with what it had there before.
    """

    def __init__(self, optimizer: torch.optim.Optimizer) -> None:
        self.optimizer, self.name = optimizer, type(optimizer).__name__
        self.loose: dict[Hashable, State] = {
            key: value for key, value in optimizer.state.items() if not isinstance(key, Tensor)
        }
        self.replaced: dict[str, object] = {}
        self.was_paged = is_paged(optimizer)
        closure = [*inspect.signature(type(optimizer).step).parameters.values()][1:2]
        self.takes_closure = any(each.name == "closure" or each.kind is each.VAR_POSITIONAL for each in closure)
        self.needs_closure = any(each.name == "closure" and each.default is each.empty for each in closure)

    def parameters(self) -> list[Tensor]:
        return [parameter for group in self.optimizer.param_groups for parameter in parameters_of(group)]

    def own_methods(self) -> list[str]:
        """The public ones that its class adds to those of all optimizers."""
        classes = [cls for cls in type(self.optimizer).__mro__ if not cls.__module__.startswith("torch.optim")]
        names = {name for cls in classes for name in vars(cls) if not name.startswith("_")}
        names -= {*dir(torch.optim.Optimizer), *vars(self.optimizer)}
        return sorted(name for name in names if inspect.isfunction(inspect.getattr_static(self.optimizer, name)))

    @contextlib.contextmanager
    def holding(self, states: dict[Tensor, State], kind: StateClass | None = None) -> Iterator[None]:
        """Context in which it is a plain optimizer with ``states``, which get what it leaves. No hook runs."""
        attributes = vars(self.optimizer)
        tables = [name for name in map(_torch.optimizer_hook_table, HOOKS) if name in attributes]
        before = {name: attributes.pop(name) for name in ("state", *tables, *self.replaced) if name in attributes}
        attributes.update({name: collections.OrderedDict() for name in tables})
        attributes["state"] = given = (kind or collections.defaultdict)(dict, states | self.loose)
        try:
            yield
            if attributes["state"] is not given:
                given.clear()  # so that a ``kind`` which watches its use sees this too
        finally:
            left = list(dict.items(attributes["state"]))
            attributes.update(before)
            states.clear()
            states.update(item for item in left if isinstance(item[0], Tensor))
            self.loose.clear()
            self.loose.update(item for item in left if not isinstance(item[0], Tensor))


@dataclasses.dataclass
class Call:
    """One call of a method of the user's optimizer. It may be made several times, on different tensors.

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

    def __call__(self, states: dict[Tensor, State], moved: Callable[[], bool], kind: StateClass | None = None) -> Any:
        """``moved`` tells whether the weights have changed since the call began."""
        optimizer, name, closures = self.wrapped.optimizer, self.wrapped.name, itertools.count()

        def closure() -> object:
            if next(closures) or moved():
                raise Unsupported(
                    f"{name} calls its closure again, or at other weights, and a sharded model cannot run inside a "
                    "step. Call step() without a closure, or use a form of this optimizer that takes none."
                )
            assert self.loss is not None
            return self.loss[0].clone() if isinstance(self.loss[0], Tensor) else self.loss[0]

        function = _torch.bare_step(optimizer) if self.is_step else getattr(type(optimizer), self.method)
        args = (closure,) if self.loss and self.wrapped.takes_closure else self.args
        try:
            with self.wrapped.holding(states, kind):
                result = function(optimizer, *args, **self.kwargs)
        except RuntimeError as error:
            if "does not require grad" not in str(error):
                raise
            raise Unsupported(
                f"{name} differentiates the gradients, and sharded ones keep no graph, even after "
                "backward(create_graph=True). Use an optimizer that needs no second derivatives."
            ) from error
        return None if self.is_step else result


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


def as_parameter(parameter: Tensor, values: Tensor, gradient: Tensor | None = None) -> Tensor:
    """A leaf over ``values``, of the class that ``parameter`` had before it was sharded."""
    tensor = values.data.requires_grad_(parameter.requires_grad and (values.is_floating_point() or values.is_complex()))
    kind = getattr(type(parameter), "original_class", type(parameter))
    tensor.__class__ = kind if kind.__torch_dispatch__ is Tensor.__torch_dispatch__ else nn.Parameter
    _torch.raw_grad.__set__(tensor, gradient)
    return tensor


def absent(parameter: Tensor, dtype: torch.dtype, device: torch.device) -> Tensor:
    """For a parameter that a call is not about: it has no elements and no gradient."""
    return as_parameter(parameter, torch.empty((0,) * max(parameter.dim(), 1), dtype=dtype, device=device))


def watch_values(tensors: list[Tensor]) -> Callable[[], bool]:
    """Tells whether any of them has changed since. A version would miss a change through ``.data``."""

    def checksums() -> list[int]:
        with _torch.internal_ops():
            return [checksum(each.detach()) for each in tensors]

    before = checksums()
    return lambda: checksums() != before
