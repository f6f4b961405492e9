"""The wrapper around the calls of a whole model, outside its hooks."""

import warnings
from typing import Any

import torch
from torch import nn

from ignite_zero import _torch
from ignite_zero._model.recompute import recomputer
from ignite_zero._sharding.context import ChunkContext
from ignite_zero._sharding.layout import is_callable


class ModelWrapper(_torch.CallWrapper):
    """Adds advice to an out-of-memory error, and wraps the recomputed blocks anew if one was compiled or replaced."""

    def __init__(self, model: nn.Module, context: ChunkContext, recomputers: list[recomputer.Recomputer]) -> None:
        super().__init__(model)
        self._context = context
        self._recomputers = recomputers

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return self.inner_call()(*args, **kwargs)
        if not all(map(recomputer.Recomputer.is_in_place, self._recomputers)):
            model = self.module()
            assert model is not None
            self._recomputers = recomputer.install(model, self._context)
        with self._context.pool.advice:
            return self.inner_call()(*args, **kwargs)


def install(model: nn.Module, context: ChunkContext) -> None:
    """Wrap the calls of the model and of its blocks, as far as the settings and the device call for it."""
    recompute = context.config.recompute
    recomputers = recomputer.install(model, context) if recompute else []
    if recompute is True and not recomputers:
        warnings.warn(
            f"recompute=True finds no block in this {type(model).__name__}, whose children are single operators. "
            "Group them into modules, such as one nn.Sequential for each layer with its activation.",
            stacklevel=2,
        )
    if is_callable(model) and (recomputers or not context.pool.in_host_memory):
        ModelWrapper(model, context, recomputers)
