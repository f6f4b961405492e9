"""The hooks of an optimizer, and what learning-rate schedulers expect of its ``step``."""

import torch

from ignite_zero._torch.support import Hook


def bare_step(optimizer: torch.optim.Optimizer) -> Hook:
    """Return the ``step`` of the optimizer's class, without the wrapper that runs step hooks."""
    step: Hook = type(optimizer).step
    while getattr(step, "hooked", False) and hasattr(step, "__wrapped__"):
        step = step.__wrapped__
    return step


def hide_from_schedulers(step: Hook) -> None:
    """Keep a learning-rate scheduler from wrapping this replacement of ``step``, and from warning about it."""
    vars(step)["_wrapped_by_lr_sched"] = True


def note_step_for_schedulers(optimizer: torch.optim.Optimizer) -> None:
    """Set what a scheduler looks at to see whether its optimizer has stepped."""
    vars(optimizer)["_opt_called"] = True


def optimizer_hook_table(kind: str) -> str:
    """Return the name of the attribute that holds an optimizer's hooks of one ``kind``.

    ``kind`` is ``step``, ``state_dict`` or ``load_state_dict``, followed by ``_pre`` or ``_post``.
    """
    return f"_optimizer_{kind}_hooks"


def optimizer_hooks(optimizer: torch.optim.Optimizer, kind: str) -> dict[int, Hook]:
    """Return an optimizer's table of hooks of one ``kind``."""
    return getattr(optimizer, optimizer_hook_table(kind), {})


def share_optimizer_hooks(source: torch.optim.Optimizer, target: torch.optim.Optimizer, kind: str) -> None:
    """Give ``target`` the very table of hooks that ``source`` has."""
    setattr(target, optimizer_hook_table(kind), optimizer_hooks(source, kind))
