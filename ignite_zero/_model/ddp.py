"""What a script tells DistributedDataParallel through its model: the tensors that are each rank's own."""

from collections.abc import Iterable, Iterator

from torch import Tensor, nn

from ignite_zero import _torch
from ignite_zero._sharding.layout import is_callable
from ignite_zero._tensors.parameters import ManagedParameter

DDP_ERROR = (
    "A model cannot be in DistributedDataParallel or DataParallel and be sharded as well. ZeroOptimizer takes the "
    "place of idist.auto_model and idist.auto_optim: pass it the plain model, and leave those out."
)


class RefuseDDP:
    """Makes DistributedDataParallel refuse a sharded model, by raising when it is iterated.

    It takes the place of ``_ddp_params_and_buffers_to_ignore``, which DDP reads before it changes the model.
    """

    def __init__(self, names: Iterable[str]) -> None:
        self.names = list(names)  # the user's own

    def __iter__(self) -> Iterator[str]:
        raise RuntimeError(DDP_ERROR)

    def __reduce__(self) -> tuple[type, tuple[list[str]]]:
        return tuple, (self.names,)


def left_alone_by_ddp(model: nn.Module) -> list[str]:
    """Return the names of the parameters and buffers that the user has marked as each rank's own."""
    listed = getattr(model, _torch.DDP_IGNORES, ())
    names = list(listed.names if isinstance(listed, RefuseDDP) else listed)
    if not is_callable(model):  # a list of models, each of which DDP would wrap alone
        for prefix, child in model.named_children():
            names += [f"{prefix}.{name}" for name in left_alone_by_ddp(child)]
    return list(dict.fromkeys(names))


def own_weights(model: nn.Module, trained: Iterable[Tensor] = ()) -> dict[str, Tensor]:
    """Return the parameters that stay ordinary: those on the ignore list, unless they are among ``trained``."""
    names = set(left_alone_by_ddp(model))
    if not names:
        return {}
    taken = set(map(id, trained))
    return {
        name: parameter
        for name, parameter in model.named_parameters(remove_duplicate=False)
        if name in names and id(parameter) not in taken and not isinstance(parameter, ManagedParameter)
    }
