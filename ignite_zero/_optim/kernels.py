"""Calling one of torch's own optimizers on other tensors than its parameters, with the fastest kernel that fits."""

import collections
import contextlib
from collections.abc import Iterable, Iterator, Mapping, Sequence

import torch
from torch import Tensor, optim

from ignite_zero import _torch
from ignite_zero._optim.kinds import step_of
from ignite_zero._optim.outline import SCALAR_STATE, State
from ignite_zero._optim.param_groups import ParamGroup, counts_steps_on_device


def step_tensors(
    optimizer: optim.Optimizer,
    tensors: Mapping[int, Sequence[Tensor]],
    states: dict[Tensor, State],
    factor: Tensor | None = None,
) -> None:
    """Step ``tensors`` in place of the optimizer's parameters.

    Args:
        tensors: by the index of their group. The first tensor of a group decides the group's kernel.
        states: the state of each tensor. The step adds what is missing.
        factor: multiplies the gradients in place, before the step.
    """
    real_state = optimizer.state
    originals = []
    try:
        optimizer.state = collections.defaultdict(dict, states)
        for index, group in enumerate(optimizer.param_groups):
            stepped = list(tensors.get(index, ()))
            changes: dict[str, object] = {"params": stepped}
            if stepped:
                changes.update(kernel_settings(optimizer, group, stepped[0].device, stepped[0].dtype))
            if "param_names" in group:
                changes["param_names"] = [""] * len(stepped)
            originals.append((group, {name: group[name] for name in changes}))
            group.update(changes)
        with contextlib.nullcontext() if factor is None else _scaled_gradients(optimizer, factor):
            _torch.bare_step(optimizer)(optimizer)
        states.update(optimizer.state)
    finally:
        optimizer.state = real_state
        for group, original in originals:
            group.update(original)


def kernel_settings(
    optimizer: optim.Optimizer, group: ParamGroup, device: torch.device, dtype: torch.dtype
) -> dict[str, bool]:
    """Return the settings of ``group`` to override while it steps tensors of this device and dtype.

    Adam and AdamW get the fused kernel for fp32, unless the user has chosen a kernel.
    """
    changes = {}
    if device.type == "cpu" and group.get("capturable"):
        changes["capturable"] = False
    if "fused" not in group:
        return changes
    user_has_chosen = group["fused"] is not None or group.get("foreach") is not None or group.get("capturable")
    if group["fused"]:
        # On the CPU, torch's fused SGD leaves some elements of a 16-bit tensor unchanged.
        skips_elements = device.type == "cpu" and isinstance(optimizer, optim.SGD) and dtype.itemsize == 2
        changes["fused"] = not skips_elements and device.type != "meta"
    elif not user_has_chosen and dtype == torch.float32 and device.type != "meta" and _is_adam(optimizer):
        changes["fused"] = not any(isinstance(beta, Tensor) for beta in group["betas"])
    return changes


def place_scalars(states: Iterable[State], group: ParamGroup, device: torch.device) -> None:
    """Move numbers such as ``step`` to where the group's kernel wants them, for parameters on ``device``."""
    if device.type == "meta":
        return
    is_beside = counts_steps_on_device(group)
    target = device if is_beside else torch.device("cpu")
    keys = SCALAR_STATE if is_beside or device.type == "cpu" else ("step",)
    for state in states:
        for key in keys:
            value = state.get(key)
            if isinstance(value, Tensor) and value.device != target:
                _torch.swap(value, value.to(target))  # in place, because the parameter's outline holds it too


def state_multiple(optimizer: optim.Optimizer) -> float:
    """Return the size of the optimizer's state as a multiple of the parameters', such as 2 for Adam."""
    shape = (8, 8)
    samples = {}
    for index, group in enumerate(optimizer.param_groups):
        if group["params"]:
            sample = torch.ones(shape, device="cpu")
            sample.grad = torch.ones_like(sample)
            samples[index] = [sample]
    states: dict[Tensor, State] = {}
    step_tensors(optimizer, samples, states)
    values = [value for state in states.values() for value in state.values()]
    large = [value for value in values if isinstance(value, Tensor) and value.shape == shape]
    return len(large) / max(len(samples), 1)


@contextlib.contextmanager
def _scaled_gradients(optimizer: optim.Optimizer, factor: Tensor) -> Iterator[None]:
    """Context in which the step sees the gradients times ``factor``.

    Fused Adam divides the gradients by its ``grad_scale`` as it reads them, which saves a pass over them.
    """
    groups = [group for group in optimizer.param_groups if group["params"]]
    gradients = [tensor.grad for group in groups for tensor in group["params"]]
    is_fused_adam = _is_adam(optimizer) and all(group.get("fused") for group in groups)
    if is_fused_adam and {tensor.dtype for tensor in (factor, *gradients)} == {torch.float32}:
        vars(optimizer)["grad_scale"] = factor.reciprocal()
        try:
            yield
        finally:
            del vars(optimizer)["grad_scale"]
    else:
        for gradient in gradients:
            gradient.mul_(factor)
        yield


def _is_adam(optimizer: optim.Optimizer) -> bool:
    """Return whether the optimizer takes Adam's step, as AdamW does too."""
    return step_of(type(optimizer)) is step_of(optim.Adam)
