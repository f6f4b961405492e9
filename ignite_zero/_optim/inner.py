"""The user's own optimizer: what kind it is, and how it is run on tensors that are not its parameters."""

import collections
import contextlib
import copy
import enum
import functools
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn, optim

from ignite_zero import _torch

State = dict[str, Any]
ParamGroup = Mapping[str, Any]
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
SCALAR_STATE = ("step", "mu_product", "eta", "mu")  # of those optimizers; all the rest has the parameter's shape


class Kind(enum.Enum):
    ELEMENTWISE = enum.auto()  # may be given flat pieces
    PER_TENSOR = enum.auto()  # needs whole tensors, and treats each on its own
    COUPLED = enum.auto()  # needs all tensors at once


def refuse_unsupported(optimizer: object) -> None:
    name = type(optimizer).__name__
    if not isinstance(optimizer, optim.Optimizer):
        raise TypeError(f"The optimizer must be a torch.optim.Optimizer that is already built, not {name}.")
    closure = inspect.signature(type(optimizer).step).parameters.get("closure")
    if closure is not None and closure.default is closure.empty:
        raise ValueError(
            f"{name} runs the model again inside its step, which cannot be sharded. Use another, like AdamW."
        )
    if isinstance(optimizer, optim.SparseAdam):
        raise ValueError("SparseAdam needs sparse gradients, which cannot be sharded. Use Adam, and sparse=False.")
    if any(isinstance(value, optim.Optimizer) for value in vars(optimizer).values()):
        raise ValueError(f"{name} wraps another optimizer, and cannot be wrapped itself. Pass the innermost one.")
    if any(group.get("differentiable") for group in optimizer.param_groups):
        raise ValueError("An optimizer with differentiable=True cannot be sharded. Build it without.")


def _step_of(cls: type[optim.Optimizer]) -> Callable[..., object]:
    return inspect.unwrap(cls.step)


def classify(optimizer: optim.Optimizer) -> tuple[Kind, float]:
    """The kind, and the state as a multiple of the parameters' size.

    Only torch's own are trusted with pieces. Any other is tried on small tensors, together and apart.
    """
    elementwise = any(_step_of(type(optimizer)) is _step_of(cls) for cls in _ELEMENTWISE)
    try:
        with torch.random.fork_rng(devices=[]), torch.device("cpu"):
            together, states, changed = _trial(optimizer, [(0, 1)])
            apart = together if elementwise else _trial(optimizer, [(0,), (1,)])[0]
    except Exception:  # it may need a real device, or the parameters that it was built with
        return (Kind.ELEMENTWISE, 1) if elementwise else (Kind.COUPLED, 0)
    if elementwise:
        return Kind.ELEMENTWISE, states
    separable = not changed and all(torch.equal(first, second) for first, second in zip(together, apart))
    return Kind.PER_TENSOR if separable else Kind.COUPLED, states


def _trial(optimizer: optim.Optimizer, batches: list[tuple[int, ...]]) -> tuple[list[Tensor], float, bool]:
    """Step two tensors of each group, in ``batches``. Also tell whether the optimizer changed its own settings."""
    clone = object.__new__(type(optimizer))
    own = {name: value for name, value in vars(optimizer).items() if name not in ("state", "param_groups", "step")}
    same = {id(each): each for group in optimizer.param_groups for each in group["params"]}  # not to be copied
    vars(clone).update({name: value if "hooks" in name else copy.deepcopy(value, same) for name, value in own.items()})
    real = [group for group in optimizer.param_groups if group["params"]]
    clone.param_groups = [copy.deepcopy(settings_of(group), same) | {"params": []} for group in real]
    clone.state = collections.defaultdict(dict)
    before = repr(vars(clone))

    generator = torch.Generator().manual_seed(0)
    shapes = [(8,) * min(group["params"][0].dim(), 4) for group in real]
    tensors = [[nn.Parameter(torch.randn(shape, generator=generator)) for _ in range(2)] for shape in shapes]
    states: dict[Tensor, State] = collections.defaultdict(dict)
    for sizes in ((1e3, 1.0), (1e-3, 1.0), (1.0, 1e2)):  # wide apart, so that a shared norm or limit shows
        for pair in tensors:
            for tensor, size in zip(pair, sizes):
                tensor.grad = size * torch.randn(tensor.shape, generator=generator)
        for batch in batches:
            run(clone, {group: [pair[each] for each in batch] for group, pair in enumerate(tensors)}, states)
    flat: list[Tensor] = [tensor for pair in tensors for tensor in pair]
    held = sum(each.numel() for state in states.values() for key, each in state.items() if _is_sized(key, each))
    return flat, held / sum(tensor.numel() for tensor in flat), repr(vars(clone)) != before


def _is_sized(key: str, value: object) -> bool:
    return isinstance(value, Tensor) and key not in SCALAR_STATE


def settings_of(group: ParamGroup) -> dict[str, object]:
    return {name: value for name, value in group.items() if name != "params"}


def hyperparameters(groups: Sequence[ParamGroup]) -> dict[str, str]:
    """Those that can be compared between processes without waiting for the device."""

    def is_plain(value: object) -> bool:
        if isinstance(value, list | tuple):
            return all(map(is_plain, value))
        return isinstance(value, int | float | str | None) or (isinstance(value, Tensor) and value.is_cpu)

    return {
        f"{name} of group {index}": repr(value.tolist() if isinstance(value, Tensor) else value)
        for index, group in enumerate(groups)
        for name, value in group.items()
        if name not in ("params", "param_names") and is_plain(value)
    }


def switches(optimizer: optim.Optimizer) -> list[list[bool]]:
    """Which settings are on. While that stays the same, torch's optimizers update their state in place and add none."""
    groups = optimizer.param_groups
    return [[bool(value) for value in group.values() if isinstance(value, int | float)] for group in groups]


def run(
    optimizer: optim.Optimizer,
    tensors: Mapping[int, Sequence[Tensor]],
    states: dict[Tensor, State],
    factor: Tensor | None = None,
) -> None:
    """One step on ``tensors``, by group, in place of the optimizer's parameters. ``states`` is updated.

    Their gradients are first multiplied by ``factor``, in place.
    """
    groups, real_state = optimizer.param_groups, optimizer.state
    originals = []
    try:
        optimizer.state = collections.defaultdict(dict, states)
        for index, group in enumerate(groups):
            mine = list(tensors.get(index, ()))
            changes = {"params": mine, **_kernel(optimizer, group, mine)}
            if "param_names" in group:
                names = dict(zip(map(id, group["params"]), group["param_names"]))
                changes["param_names"] = [names.get(id(tensor), "") for tensor in mine]
            originals.append((group, {name: group[name] for name in changes}))
            group.update(changes)
            for tensor in mine if _has_accelerator() else ():
                _move_scalars(optimizer.state.get(tensor, {}), tensor, group)
        with _scaled(optimizer, factor) if factor is not None else contextlib.nullcontext():
            _torch.bare_step(optimizer)(optimizer)
        states.update(optimizer.state)
    finally:
        optimizer.state = real_state
        for group, original in originals:
            group.update(original)


@contextlib.contextmanager
def _scaled(optimizer: optim.Optimizer, factor: Tensor) -> Iterator[None]:
    """Fused Adam divides the gradients by its ``grad_scale`` as it reads them, which saves a pass over them."""
    groups = [group for group in optimizer.param_groups if group["params"]]
    gradients = [tensor.grad for group in groups for tensor in group["params"]]
    fused = _is_adam(optimizer) and all(group.get("fused") for group in groups)
    if not (fused and all(each.dtype == torch.float32 for each in (factor, *gradients))):
        for gradient in gradients:
            gradient.mul_(factor)
        yield
        return
    vars(optimizer)["grad_scale"] = factor.reciprocal()
    try:
        yield
    finally:
        del vars(optimizer)["grad_scale"]


def is_fused(optimizer: optim.Optimizer, tensors: Mapping[int, Sequence[Tensor]]) -> bool:
    """Whether a step on ``tensors``, by group, would run in fused kernels, which make no temporaries."""
    groups = optimizer.param_groups
    return all(_kernel(optimizer, groups[index], mine).get("fused") for index, mine in tensors.items())


def _is_adam(optimizer: optim.Optimizer) -> bool:
    return _step_of(type(optimizer)) is _step_of(optim.Adam)


@functools.cache
def _has_accelerator() -> bool:
    return torch.accelerator.is_available()


def _kernel(optimizer: optim.Optimizer, group: ParamGroup, tensors: Sequence[Tensor]) -> dict[str, bool]:
    """Settings that choose an implementation, changed for the length of one call."""
    if not tensors:
        return {}
    device, dtype = tensors[0].device.type, tensors[0].dtype
    changes = {"capturable": False} if device == "cpu" and group.get("capturable") else {}
    if "fused" not in group:
        return changes
    if group["fused"]:
        wrong = device == "cpu" and isinstance(optimizer, optim.SGD) and dtype.itemsize == 2  # it skips elements
        return changes | {"fused": not (wrong or device == "meta")}
    undecided = group["fused"] is None and group.get("foreach") is None and not group.get("capturable")
    adam = undecided and _is_adam(optimizer)
    if adam and device in ("cpu", "cuda") and all(each.dtype == torch.float32 for each in tensors):
        changes["fused"] = not any(isinstance(beta, Tensor) for beta in group["betas"])
    return changes


def _move_scalars(state: State, tensor: Tensor, group: ParamGroup) -> None:
    """Fused kernels want the step count beside the parameter, and the others want it on the CPU."""
    beside = group.get("fused") or group.get("capturable")
    for key in SCALAR_STATE if not tensor.is_meta else ():
        value, device = state.get(key), tensor.device if beside else torch.device("cpu")
        if isinstance(value, Tensor) and value.device != device and (key == "step" or beside or tensor.is_cpu):
            _torch.swap(value, value.to(device))  # in place, for whoever else holds it
