"""Autograd's engine and nodes, and the hooks on gradients and on saved tensors."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ignite_zero._torch.support import Hook, looking_up, remove_hooks

with looking_up():
    backward_id = torch._C._current_graph_task_id
    running_node = torch._C._current_autograd_node
    next_node_number = torch._C._autograd._get_sequence_nr  # type: ignore[attr-defined]
    set_node_number = torch._C._FunctionBase._set_sequence_nr  # type: ignore[attr-defined]
    push_saved_hooks = torch._C._autograd._push_saved_tensors_default_hooks
    pop_saved_hooks = torch._C._autograd._pop_saved_tensors_default_hooks
    saved_hooks_allowed = torch._C._autograd._saved_tensors_hooks_is_enabled  # type: ignore[attr-defined]
    _top_saved_hooks = torch._C._autograd._top_saved_tensors_default_hooks
    _will_execute = torch._C._will_engine_execute_node
    _engine = torch.autograd.Variable._execution_engine
    runs_every_node = _engine.is_checkpoint_valid
    """Return whether the running backward is a plain one: no ``autograd.grad``, and no ``inputs``."""
    _forward_grad_enabled = torch._C._is_fwd_grad_enabled

SavedHooks = tuple[Callable[[Tensor], Any], Callable[[Any], Tensor]]  # pack and unpack
RUNS_AT_ONCE = 2**63 - 1  # as a node's number. Of the nodes that are ready, autograd runs the highest first.

top_saved_hooks: Callable[[], SavedHooks | None] = functools.partial(_top_saved_hooks, True)
"""Return the hooks on saved tensors that are in force. A step asks often, so this runs no Python."""


def bare_backward(tensor: Tensor, gradient: Tensor) -> None:
    """Run ``tensor.backward(gradient)`` without the checks in Python, which take several times as long."""
    _engine.run_backward((tensor,), (gradient,), False, False, (), allow_unreachable=True, accumulate_grad=True)


def after_backward(callback: Callable[[], None]) -> None:
    """Have ``callback`` called at the end of the backward that is running."""
    _engine.queue_callback(callback)


def in_custom_forward() -> bool:
    """Return whether a custom autograd function's ``forward`` may be running. It turns forward-mode gradients off."""
    return not _forward_grad_enabled()


def node_number(node: torch.autograd.graph.Node) -> int:
    """Return the number of a node. Each thread numbers its nodes in the order in which it makes them."""
    return node._sequence_nr()


def bare_apply(function: type[torch.autograd.Function]) -> Hook:
    """Return ``function.apply`` without torch's Python around ``forward`` and ``backward``, which doubles their cost.

    That Python serves torch.func, and chooses between ``backward`` and ``vjp``.
    """
    function._backward_cls.apply = function.backward  # type: ignore[attr-defined]
    return super(torch.autograd.Function, function).apply  # type: ignore[misc]


def will_accumulate(leaf: torch.autograd.graph.Node) -> bool:
    """Return whether this backward adds to the ``.grad`` behind the node ``leaf``. ``autograd.grad`` does not."""
    try:
        return _will_execute(leaf)
    except RuntimeError:
        return False


def has_one_gradient_hook(parameter: Tensor) -> bool:
    """Return whether the parameter has a single hook on its gradient, which runs after accumulation."""
    return not parameter._backward_hooks and len(parameter._post_accumulate_grad_hooks or ()) == 1


def gradient_hooks(tensor: Tensor) -> tuple[list[Hook], list[Hook]]:
    """Return the hooks from ``register_hook``, and the hooks from ``register_post_accumulate_grad_hook``."""
    before = tensor._backward_hooks
    after = tensor._post_accumulate_grad_hooks
    return list(before.values()) if before else [], list(after.values()) if after else []


def share_gradient_hooks(source: Tensor, target: Tensor) -> None:
    """Give ``target`` the very tables of hooks that ``source`` has, so that the handles of the hooks keep working."""
    if source._backward_hooks is not None:
        target._backward_hooks = source._backward_hooks
    if source._post_accumulate_grad_hooks is not None:
        target._post_accumulate_grad_hooks = source._post_accumulate_grad_hooks


def remove_gradient_hook(tensor: Tensor, hook: Hook) -> None:
    """Remove a hook that ``register_post_accumulate_grad_hook`` has added."""
    remove_hooks(tensor._post_accumulate_grad_hooks or {}, lambda registered: registered is hook)
