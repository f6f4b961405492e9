"""ATen's operators: their types and schemas, and the private ones that we call."""

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ignite_zero._torch.support import looking_up

with looking_up():
    from torch.utils._pytree import tree_leaves as tree_leaves
    from torch.utils._pytree import tree_map as tree_map
    from torch.utils._pytree import tree_map_only as tree_map_only

    Operator = torch._ops.OpOverload
    READ_SCALAR = torch.ops.aten._local_scalar_dense.default
    unscale_and_check = torch._amp_foreach_non_finite_check_and_unscale_
    foreach_norm = torch._foreach_norm
    foreach_multiply = torch._foreach_mul_

# What an operator takes and returns.
Args = Sequence[Any]
Kwargs = dict[str, Any]
Result = Tensor | Sequence[Tensor | None] | complex | None


def allow_foreach(kind: type[Tensor]) -> None:
    """Have torch's clipping give tensors of this class to the ``foreach`` operators, and not take them one by one."""
    with contextlib.suppress(AttributeError):
        torch.utils._foreach_utils._foreach_supported_types.append(kind)


def is_in_place(op: Operator) -> bool:
    """Return whether an operator changes its first argument. Names do not tell: ``__rshift__`` changes nothing."""
    alias = op._schema.arguments[0].alias_info if op._schema.arguments else None
    return alias is not None and alias.is_write


def written_arguments(op: Operator, args: Sequence[object], kwargs: Mapping[str, object]) -> list[object]:
    """Return the arguments that an operator changes in place, with lists flattened."""
    found = []
    for position, argument in enumerate(op._schema.arguments):
        if argument.alias_info is not None and argument.alias_info.is_write:
            found += tree_leaves(args[position] if position < len(args) else kwargs.get(argument.name))
    return found
