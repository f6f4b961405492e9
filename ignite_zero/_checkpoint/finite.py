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
    DOUBTFUL = 0  # minus infinity, a lone infinite number, or a Python number: these are often meant
    SPOILED = 1  # NaN or plus infinity in a tensor, unless it has been there from the start
    FATAL = 2  # in a trainable weight, in running statistics or in an optimizer's state, where it is never meant


class Finding(NamedTuple):
    name: str
    value: str  # "nan", "inf" or "-inf"
    severity: Severity
    in_module: bool

    @property
    def label(self) -> str:
        return f"{self.name}={self.value}"


def in_module(keys: Keys, module: nn.Module, state: StateDict) -> Iterator[Finding]:
    """Yield the findings in a module's local state. ``keys`` lead to the module."""
    trainable = {name: weight.requires_grad for name, weight in module.named_parameters(remove_duplicate=False)}
    for key, entry in state.items():
        is_learned = trainable.get(key, isinstance(entry, LocalShard) or key.endswith(_STATISTICS))
        for finding in in_state((*keys, key), entry):
            yield finding._replace(severity=Severity.FATAL if is_learned else finding.severity, in_module=True)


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
        yield Finding(dotted((*keys, *inner)), str(value), Severity.SPOILED if is_spoiled else Severity.DOUBTFUL, False)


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
    if not isinstance(leaf, Tensor) or type(leaf) not in (Tensor, nn.Parameter) or leaf.is_meta or leaf.is_nested:
        return None
    values = leaf.detach()
    if values.layout != torch.strided:
        values = values.coalesce().values() if values.is_sparse else values.values()
    if values.is_complex():
        values = torch.view_as_real(values.resolve_conj())
    return values if values.is_floating_point() and values.itemsize > 1 and values.numel() else None
