"""The model that an optimizer is given: one module, or a list of them."""

import gc
from collections.abc import Sequence

from torch import Tensor, nn

from ignite_zero import _torch
from ignite_zero._model.hooks import left_alone_by_ddp
from ignite_zero._tensors.handles import handle_of

Models = nn.Module | Sequence[nn.Module]


class ModelList(nn.ModuleList):
    """Several models, which are sharded as one. Each is still called on its own."""

    def __init__(self, models: Sequence[nn.Module]) -> None:
        super().__init__(models)
        ignored = []  # the models' own lists of what DDP leaves alone, under the names that they have in here
        for index, model in enumerate(models):
            ignored += [f"{index}.{name}" for name in left_alone_by_ddp(model)]
        vars(self)[_torch.DDP_IGNORES] = ignored


def as_one_module(models: Models) -> nn.Module:
    """Return the model, or a ``ModelList`` of several."""
    if not isinstance(models, list | tuple):
        return models  # type: ignore[return-value]
    if not models:
        raise ValueError("The list of models is empty. Pass the models that the optimizer's parameters belong to.")
    for model in models:
        if not isinstance(model, nn.Module):
            raise TypeError(f"Each model in the list must be a torch.nn.Module, not {type(model).__name__}.")
    return ModelList(models)


def roots_of(model: nn.Module) -> list[nn.Module]:
    """Return the modules that the user has passed."""
    return list(model) if isinstance(model, ModelList) else [model]


def refuse_missing_model(model: nn.Module, parameters: Sequence[Tensor]) -> None:
    """Raise if some of the optimizer's parameters belong to another network that has running statistics.

    Nothing would keep the statistics equal on all ranks. A Parameter does not know its module, so this searches the
    heap, but only if the optimizer has parameters from outside ``model``.
    """
    inside = {id(parameter) for parameter in model.parameters()}
    outside = {id(parameter) for parameter in parameters if id(parameter) not in inside and not handle_of(parameter)}
    if not outside:
        return
    for module in gc.get_objects():
        is_built_module = issubclass(type(module), nn.Module) and vars(module).keys() >= _torch.MODULE_INTERNALS
        if not is_built_module:
            continue
        own = {id(parameter) for parameter in module.parameters()}
        has_statistics = any(name.endswith("running_mean") for name, _ in module.named_buffers())
        if has_statistics and own & outside and not own & inside:
            raise ValueError(
                f"The optimizer also has parameters of a {type(module).__name__} that is not part of the model, so its "
                "running statistics would differ between ranks. Pass all networks in a list, as in "
                "ZeroOptimizer([model, other], optimizer)."
            )
