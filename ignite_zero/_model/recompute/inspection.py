"""Watching a block's first call for the reasons why it cannot be run twice, or need not be."""

import contextlib
from collections.abc import Iterator, Sequence

from torch import Tensor, nn

from ignite_zero import _torch
from ignite_zero._model.recompute.conditions import OF_EVERY_MODULE
from ignite_zero._model.saved import innermost_foreign_hooks
from ignite_zero._tensors.search import tensors_in


def is_in_torch_checkpoint() -> bool:
    """Return whether the running code is inside ``torch.utils.checkpoint`` with ``use_reentrant=False``."""
    hooks = innermost_foreign_hooks()
    return hooks is not None and getattr(hooks[0], "__module__", None) == "torch.utils.checkpoint"


@contextlib.contextmanager
def inspected(modules: Sequence[nn.Module]) -> Iterator[list[str]]:
    """Surround a call of the first of ``modules``. The list then has the reasons to leave that block alone."""
    reasons: list[str] = []

    def notice_checkpoint(module: nn.Module, args: object) -> None:
        if is_in_torch_checkpoint() or _torch.in_custom_forward():
            reasons.append("it checkpoints its activations by itself")

    held = [(name, value, _versions(value)) for name, value in _attributes(modules)]
    with contextlib.ExitStack() as hooks:
        if not any(map(_torch.is_compiled, modules)):  # a new hook would have them compiled again
            for module in modules[1:]:
                hooks.enter_context(module.register_forward_pre_hook(notice_checkpoint))
        yield reasons
    for name, value, before in held:
        if _versions(value) != before:
            reasons.append(f"its call changes the tensors in its attribute {name!r}")


def _attributes(modules: Sequence[nn.Module]) -> Iterator[tuple[str, object]]:
    for module in modules:
        for name, value in vars(module).items():
            is_the_users = name not in OF_EVERY_MODULE and not name.startswith("_zero")
            if is_the_users and not callable(value):
                yield name, value


def _versions(value: object) -> list[tuple[int, int]]:
    """Return a list that differs once a tensor in ``value`` is added, replaced or changed in place.

    Weights do not count. A recurrent layer, for one, keeps a list of them that each call renews.
    """
    tensors: list[Tensor] = [tensor for tensor in tensors_in(value) if not isinstance(tensor, nn.Parameter)]
    return [(id(tensor), _torch.version(tensor)) for tensor in tensors]
