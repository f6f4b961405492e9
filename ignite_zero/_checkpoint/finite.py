"""Finding NaN and infinity in the state that is about to be saved.

Not all of it is a fault: a mask holds minus infinity, and a best score starts at infinity. So each value that is not
finite is given a ``Severity``, and the handler compares the findings with those of its earlier checkpoints.
"""

import enum
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy
import torch
from torch import Tensor, nn

from ignite_zero._sharding.lazy import LocalShard
from ignite_zero._tree import Keys, StateDict, dotted, leaves

_STATISTICS = ("running_mean", "running_var")


class Severity(enum.IntEnum):
    """How sure it is that a value which is not finite is a fault."""

    DOUBTFUL = 0  # minus infinity, a lone infinite number, or a Python number: these are often meant
    SPOILED = 1  # NaN or plus infinity in a tensor, unless it has been there from the start
    FATAL = 2  # in a trainable weight, in running statistics or in an optimizer's state, where it is never meant


class Finding(NamedTuple):
    """A value in the state that holds NaN or infinity."""

    name: str
    value: str  # "nan", "inf" or "-inf"
    severity: Severity
    in_module: bool

    @property
    def label(self) -> str:
        return f"{self.name}={self.value}"


def in_module(keys: Keys, module: nn.Module, state: StateDict) -> Iterator[Finding]:
    """Yield the findings in a module's local state. ``keys`` lead to the module."""
    requires_grad = {name: weight.requires_grad for name, weight in module.named_parameters(remove_duplicate=False)}
    for key, value in state.items():
        if key in requires_grad:
            is_learned = requires_grad[key]
        else:
            is_learned = isinstance(value, LocalShard) or key.endswith(_STATISTICS)
        for finding in in_state((*keys, key), value):
            severity = Severity.FATAL if is_learned else finding.severity
            yield finding._replace(severity=severity, in_module=True)


def in_optimizer(keys: Keys, states: object) -> Iterator[Finding]:
    """Yield the findings in the states of an optimizer's parameters. A lone number may be a best loss so far."""
    for inner, leaf in leaves(states):
        has_dimensions = isinstance(leaf, LocalShard) or (isinstance(leaf, Tensor) and leaf.dim() > 0)
        for finding in in_state((*keys, "state", *inner), leaf):
            yield finding._replace(severity=Severity.FATAL) if has_dimensions else finding


def in_state(keys: Keys, state: object) -> Iterator[Finding]:
    """Yield the findings in any nested state."""
    for inner, leaf in leaves(state):
        value = _worst_value(leaf)
        if math.isfinite(value):
            continue
        is_array = isinstance(leaf, Tensor | LocalShard | numpy.ndarray)
        is_spoiled = is_array and (math.isnan(value) or (value > 0 and math.prod(leaf.shape) > 1))
        severity = Severity.SPOILED if is_spoiled else Severity.DOUBTFUL
        yield Finding(dotted((*keys, *inner)), str(value), severity, in_module=False)


def _worst_value(leaf: object) -> float:
    """Return NaN if this rank's part of a leaf holds any; or else infinity, minus infinity or a finite number."""
    if isinstance(leaf, float):
        return float(leaf)
    if isinstance(leaf, numpy.ndarray) and leaf.dtype.kind == "f":
        leaf = torch.from_numpy(leaf.astype(numpy.float64))
    values = _floats(leaf)
    if values is None or math.isfinite(values.sum()):  # A sum is the quickest pass, but it can also overflow.
        return 0.0
    lowest, highest = map(float, torch.aminmax(values))
    return lowest if math.isfinite(highest) else highest


def _floats(leaf: object) -> Tensor | None:
    """Return this rank's floating-point values of a tensor or shard, if it has any."""
    if isinstance(leaf, LocalShard):
        if leaf.start >= leaf.stop or not (leaf.dtype.is_floating_point or leaf.dtype.is_complex):
            return None
        leaf = leaf.read()
    values = _as_plain_tensor(leaf)
    if values is None or values.is_meta or values.is_nested:
        return None
    if values.layout != torch.strided:
        values = values.coalesce().values() if values.is_sparse else values.values()
    if values.is_complex():
        values = torch.view_as_real(values.resolve_conj())
    if not values.is_floating_point() or not values.numel():
        return None
    if str(values.dtype).startswith("torch.float8"):
        return _distinct_float8_values(values)
    return values if values.itemsize > 1 else None  # torch cannot compute with packed 4-bit numbers.


def _as_plain_tensor(leaf: object) -> Tensor | None:
    """Return a tensor's values as an ordinary tensor, or ``None`` if it has no memory of its own, as a wrapper."""
    if not isinstance(leaf, Tensor) or nn.parameter.is_lazy(leaf):
        return None
    if type(leaf) in (Tensor, nn.Parameter):
        return leaf.detach()
    # A subclass that leaves the operators alone, such as MONAI's MetaTensor, only adds attributes to its memory.
    if type(leaf).__torch_dispatch__ is Tensor.__torch_dispatch__ and leaf.layout == torch.strided:
        return leaf.as_subclass(Tensor).detach()
    return None


def _distinct_float8_values(values: Tensor) -> Tensor:
    """Return in fp32 those of the 256 possible values that occur. torch has no sum for 8 bits."""
    counts = torch.bincount(values.view(torch.uint8).reshape(-1))
    codes = counts.nonzero().to("cpu", torch.uint8)
    return codes.view(values.dtype).float()
