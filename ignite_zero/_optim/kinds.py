"""The ways to run an optimizer, and what is known of one from its class alone."""

import enum
import inspect
import sys
from collections.abc import Callable

from torch import optim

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
# Their kernels are compiled, or want a real device, so they cannot be tried. Each quantises a tensor in blocks.
_PER_TENSOR_PACKAGES = ("bitsandbytes.optim", "torchao.optim")
_NOT_IN_A_STEP = ("state_dict", "load_state_dict", "add_param_group", "zero_grad")


class Kind(enum.Enum):
    """From the cheapest to the safest. The values are those of ``optimizer_sharding``."""

    ELEMENTWISE = "elementwise"  # is given flat pieces
    RECORDED = "auto"  # is given tensors without values, and what it does to them is repeated on the pieces
    PER_TENSOR = "per_tensor"  # is given whole tensors, each on one rank
    REPLICATED = "replicated"  # is given all tensors, on every rank

    @property
    def in_pieces(self) -> bool:
        return self in (Kind.ELEMENTWISE, Kind.RECORDED)


def step_of(cls: type[optim.Optimizer]) -> Callable[..., object]:
    return inspect.unwrap(cls.step)


def known_kind(optimizer: optim.Optimizer) -> Kind | None:
    """That of a class whose step has been read, or of a subclass that changes no part of the step."""
    own: set[str] = set()
    for cls in type(optimizer).__mro__:
        packaged = any(name in sys.modules and cls.__module__.startswith(f"{name}.") for name in _PER_TENSOR_PACKAGES)
        if cls in _ELEMENTWISE or cls in _PER_TENSOR or packaged:
            replaced = [name for name in own if hasattr(cls, name) and name not in (*_NOT_IN_A_STEP, "step")]
            if replaced or step_of(type(optimizer)) is not step_of(cls):
                return None
            return Kind.ELEMENTWISE if cls in _ELEMENTWISE else Kind.PER_TENSOR
        own |= {name for name, value in vars(cls).items() if callable(value) and not name.startswith("__")}
    return None


def refuse_unsupported(optimizer: object) -> None:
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
