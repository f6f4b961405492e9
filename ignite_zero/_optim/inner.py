"""The settings of an optimizer's groups, and the direct way to run torch's elementwise ones on pieces."""

import collections
import contextlib
import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, optim

from ignite_zero import _torch
from ignite_zero._optim.bucket import Entry
from ignite_zero._optim.kinds import step_of
from ignite_zero._optim.outline import State, taken_apart

ParamGroup = Mapping[str, Any]
SCALAR_STATE = ("step", "mu_product", "eta", "mu")  # of those optimizers; all the rest has the parameter's shape


def state_multiple(optimizer: optim.Optimizer) -> float:
    """Return the state that one of torch's optimizers keeps, as a multiple of the parameters' size."""
    shape = (8, 8)
    groups = optimizer.param_groups
    tensors = {index: [torch.ones(shape, device="cpu")] for index, group in enumerate(groups) if group["params"]}
    states: dict[Tensor, State] = {}
    for (tensor,) in tensors.values():
        tensor.grad = torch.ones_like(tensor)
    run(optimizer, tensors, states)
    values = [value for state in states.values() for value in state.values()]
    return sum(isinstance(value, Tensor) and value.shape == shape for value in values) / max(len(tensors), 1)


def settings_of(group: ParamGroup) -> dict[str, object]:
    return {name: value for name, value in group.items() if name != "params"}


def hyperparameters(groups: Sequence[ParamGroup]) -> dict[str, str]:
    """Return the settings that can be compared between processes without waiting for the device."""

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
    """Return which settings are on. While that stays the same, torch's optimizers make no new tensors of state."""
    groups = optimizer.param_groups
    return [[bool(value) for value in group.values() if isinstance(value, int | float)] for group in groups]


def run(
    optimizer: optim.Optimizer,
    tensors: Mapping[int, Sequence[Tensor]],
    states: dict[Tensor, State],
    factor: Tensor | None = None,
) -> None:
    """Step ``tensors``, by group, in place of the optimizer's parameters. ``states`` is updated.

    Their gradients are first multiplied by ``factor``, in place.
    """
    groups = optimizer.param_groups
    real_state = optimizer.state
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
            if _has_accelerator():
                for tensor in mine:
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
    if not (fused and all(tensor.dtype == torch.float32 for tensor in (factor, *gradients))):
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
    """Return whether a step on ``tensors``, by group, would run in fused kernels, which make no temporaries."""
    groups = optimizer.param_groups
    return all(_kernel(optimizer, groups[index], mine).get("fused") for index, mine in tensors.items())


def _is_adam(optimizer: optim.Optimizer) -> bool:
    return step_of(type(optimizer)) is step_of(optim.Adam)


@functools.cache
def _has_accelerator() -> bool:
    return torch.accelerator.is_available()


def _kernel(optimizer: optim.Optimizer, group: ParamGroup, tensors: Sequence[Tensor]) -> dict[str, bool]:
    """Return the settings that choose an implementation, to be changed for the length of one call."""
    if not tensors:
        return {}
    device = tensors[0].device.type
    dtype = tensors[0].dtype
    changes = {"capturable": False} if device == "cpu" and group.get("capturable") else {}
    if "fused" not in group:
        return changes
    if group["fused"]:
        wrong = device == "cpu" and isinstance(optimizer, optim.SGD) and dtype.itemsize == 2  # it skips elements
        return changes | {"fused": not (wrong or device == "meta")}
    undecided = group["fused"] is None and group.get("foreach") is None and not group.get("capturable")
    adam = undecided and _is_adam(optimizer)
    if adam and device != "meta" and all(tensor.dtype == torch.float32 for tensor in tensors):
        changes["fused"] = not any(isinstance(beta, Tensor) for beta in group["betas"])
    return changes


def _move_scalars(state: State, tensor: Tensor, group: ParamGroup) -> None:
    """Fused kernels want the step count beside the parameter, and the others want it on the CPU."""
    beside = group.get("fused") or group.get("capturable")
    if tensor.is_meta:
        return
    device = tensor.device if beside else torch.device("cpu")
    for key in SCALAR_STATE:
        value = state.get(key)
        if isinstance(value, Tensor) and value.device != device and (key == "step" or beside or tensor.is_cpu):
            _torch.swap(value, value.to(device))  # in place, for whoever else holds it


def follow_parameter(entry: Entry, device: torch.device, group: ParamGroup) -> None:
    """After a load or a move, put the tensors that stay in the outline where ``load_state_dict`` would put them."""

    def moved(key: object, value: object) -> object:
        on_host = key == "step" and not (group.get("fused") or group.get("capturable"))
        return value.to("cpu" if on_host else device) if isinstance(value, Tensor) else value

    if entry.device != device:
        entry.outline = taken_apart(entry.outline, moved)
        entry.device = device
