"""The ways to run an optimizer, and what is known of one from its class alone."""

import dataclasses
import enum
import inspect
from collections.abc import Callable, Iterable
from typing import Any

from torch import optim

from ignite_zero._optim import published

_ELEMENTWISE = (
    optim.Adadelta,
    optim.Adagrad,
    optim.Adam,
    optim.Adamax,
    optim.AdamW,
    optim.ASGD,
    optim.NAdam,
    optim.RAdam,
    optim.RMSprop,
    optim.Rprop,
    optim.SGD,
)
_PER_TENSOR = (optim.Adafactor, optim.Muon)
_PER_TENSOR_PACKAGES = ("bitsandbytes.optim.", "torchao.optim.")  # each quantises a tensor in blocks
_COMPILED_PACKAGES = ("apex.", "deepspeed.", "transformer_engine.")  # their kernels cannot take stand-ins
_NOT_IN_A_STEP = ("state_dict", "load_state_dict", "add_param_group", "zero_grad")


class Kind(enum.Enum):
    """A way to run an optimizer, from the cheapest to the safest. The values are those of ``optimizer_sharding``."""

    ELEMENTWISE = "elementwise"  # is given flat pieces
    RECORDED = "auto"  # is given tensors without values, and what it does to them is carried out on the pieces
    PER_TENSOR = "per_tensor"  # is given whole tensors, each on one rank
    REPLICATED = "replicated"  # is given all tensors, on every rank

    @property
    def in_pieces(self) -> bool:
        """Whether each rank keeps a flat piece of every tensor of state."""
        return self in (Kind.ELEMENTWISE, Kind.RECORDED)

    def is_safer_than(self, other: "Kind") -> bool:
        return list(Kind).index(self) > list(Kind).index(other)


@dataclasses.dataclass(frozen=True)
class KnownClass:
    """An optimizer, and the class from torch, bitsandbytes, torchao or ``published.py`` whose step it takes."""

    optimizer: optim.Optimizer
    cls: type[optim.Optimizer]

    @staticmethod
    def of(optimizer: optim.Optimizer) -> "KnownClass | None":
        """Return the optimizer's class or its nearest base that is known, unless a part of the step is changed."""
        overrides = set(replaced_on_instance(optimizer))  # the methods that hide those of the class at hand
        for cls in type(optimizer).__mro__:
            known = KnownClass(optimizer, cls)
            if known.is_standard or published.requirements_of(cls):
                step = step_of(cls)
                is_step_replaced = step_of(type(optimizer)) is not step or _package(step) != _package(cls)
                is_helper_replaced = any(hasattr(cls, name) and name not in _NOT_IN_A_STEP for name in overrides)
                return None if is_step_replaced or is_helper_replaced else known
            for name, value in vars(cls).items():
                is_method = callable(value) or isinstance(value, property)
                if is_method and not name.startswith("__") and name != "step":
                    overrides.add(name)
        return None

    @property
    def is_torchs(self) -> bool:
        return self.cls in _ELEMENTWISE or self.cls in _PER_TENSOR

    @property
    def is_standard(self) -> bool:
        """Whether the step ignores the loss and parameters without a gradient, and never couples parameters."""
        return self.is_torchs or self.cls.__module__.startswith(_PER_TENSOR_PACKAGES)

    def kind(self) -> Kind:
        """Return the kind that the optimizer needs with its present options."""
        if self.cls in _ELEMENTWISE:
            return Kind.ELEMENTWISE
        requirements = published.requirements_of(self.cls)
        if requirements is None:
            return Kind.PER_TENSOR
        if self._turned_on(requirements.couples_with):
            return Kind.REPLICATED
        is_whole = requirements.whole_with is None or self._turned_on(requirements.whole_with)
        return Kind.PER_TENSOR if is_whole else Kind.RECORDED

    def reason_to_replicate(self) -> str:
        """Return the end of a sentence that starts with the optimizer's name."""
        requirements = published.requirements_of(self.cls)
        assert requirements is not None
        option = self._turned_on(requirements.couples_with)[0]
        return f"needs all parameters in one call with the option {option!r}"

    def _turned_on(self, options: Iterable[str]) -> list[str]:
        holders = [*self.optimizer.param_groups, self.optimizer.defaults, vars(self.optimizer)]
        return [option for option in options if any(published.is_on(option, holder) for holder in holders)]


def has_compiled_kernels(optimizer: optim.Optimizer) -> bool:
    return any(cls.__module__.startswith(_COMPILED_PACKAGES) for cls in type(optimizer).__mro__)


def _module_of(function: object) -> str:
    """Return the module in which a function was written, which ``functools.wraps`` does not change."""
    return getattr(function, "__globals__", {}).get("__name__", "")


def _package(function_or_class: object) -> str:
    """Return the top-level package in which a function or a class was written."""
    module = function_or_class.__module__ if isinstance(function_or_class, type) else _module_of(function_or_class)
    return module.partition(".")[0]


def _without_torchs_wrappers(function: Callable[..., Any]) -> Callable[..., Any]:
    """Return what is inside ``no_grad``, the wrapper that runs hooks, and the one that a scheduler adds."""
    return inspect.unwrap(function, stop=lambda wrapper: _package(wrapper) != "torch")


def step_of(cls: type[optim.Optimizer]) -> Callable[..., object]:
    """Return the function that a class's author wrote as ``step``."""
    return _without_torchs_wrappers(cls.step)


def replaced_on_instance(optimizer: optim.Optimizer) -> dict[str, Callable[..., Any]]:
    """Return the methods that the user has replaced on the object itself, as by ``optimizer.step = ...``."""
    cls = type(optimizer)
    replaced = {
        name: value
        for name, value in vars(optimizer).items()
        if callable(value) and inspect.isroutine(getattr(cls, name, None))
    }
    if "step" in replaced:  # a scheduler puts a wrapper of the class's own step there, which does not count
        step = _without_torchs_wrappers(replaced["step"])
        if _without_torchs_wrappers(getattr(step, "__func__", step)) is step_of(cls):
            del replaced["step"]
    return replaced


def refuse_unsupported(optimizer: object) -> None:
    """Raise for what can be told not to work before the first step."""
    name = type(optimizer).__name__
    if not isinstance(optimizer, optim.Optimizer):
        raise TypeError(f"The optimizer must be a torch.optim.Optimizer that is already built, not {name}.")
    if isinstance(optimizer, optim.LBFGS):
        raise ValueError(
            f"{name} runs the model again inside its step, which cannot be sharded. Use another, like AdamW."
        )
    if isinstance(optimizer, optim.SparseAdam):
        raise ValueError("SparseAdam needs sparse gradients, which cannot be sharded. Use Adam, and sparse=False.")
    if any(isinstance(value, optim.Optimizer) for value in vars(optimizer).values()):
        raise ValueError(f"{name} wraps another optimizer, and cannot be wrapped itself. Pass the innermost one.")
    if hasattr(optimizer, "fused_backward"):
        raise ValueError(f"{name} updates the weights during backward, which cannot be sharded. Use another, like SGD.")
    if any(group.get("differentiable") for group in optimizer.param_groups):
        raise ValueError("An optimizer with differentiable=True cannot be sharded. Build it without.")
