"""The choice of the device that a model computes on."""

import contextlib
from collections.abc import Collection

import torch
from torch import Tensor

from ignite_zero import _ignite
from ignite_zero._comm.group import RankGroup
from ignite_zero._config import ZeroConfig


def compute_device(config: ZeroConfig, group: RankGroup, parameters: Collection[Tensor] = ()) -> torch.device:
    """Return the ``device`` setting, or else the device that the script has chosen in another way, with its index.

    It is called on all ranks at once.
    """
    wanted = config.device or _chosen_by_script(config, group, parameters)
    try:
        device = torch.empty(0, device=wanted).device
    except (AssertionError, RuntimeError, ImportError) as error:
        raise ValueError(f"device={str(wanted)!r} is not available here: {error}. Choose another.") from error
    if group.connection.link.real and group.size == torch.distributed.get_world_size():
        _set_up_ignite(device)
    return device


def _set_up_ignite(device: torch.device) -> None:
    """Make Ignite's first call on all ranks, as ``idist.auto_model`` does. The script's may be on rank 0 alone."""
    on_own_gpu = torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext()
    with on_own_gpu, contextlib.suppress(RuntimeError, ValueError):  # Ignite knows only some backends
        _ignite.set_up_distributed()


def _chosen_by_script(config: ZeroConfig, group: RankGroup, parameters: Collection[Tensor]) -> torch.device:
    """Go by ``model.to(...)``, then by ``init_process_group(device_id=...)``, then by ``torch.cuda.set_device``.

    ``idist.device()`` knows only the last of these.
    """
    places = {parameter.device for parameter in parameters}
    if group.connection.backend == "fake" and torch.device("meta") in places:
        return torch.device("meta")

    choices = []
    accelerators = [place for place in places if place.type not in ("cpu", "meta")]
    if len(accelerators) == 1:
        choices.append(accelerators[0])
    if torch.distributed.is_initialized():
        for process_group in (config.process_group, torch.distributed.group.WORLD):
            if process_group is not None and process_group.bound_device_id is not None:
                choices.append(process_group.bound_device_id)
    if torch.cuda.is_available():
        choices.append(torch.device("cuda", torch.cuda.current_device()))
    if not choices:
        return torch.device("cpu")
    if group.size == 1:
        return choices[0]
    # A device other than number 0 comes first. Weights land on GPU 0 without anyone choosing it, as when every rank
    # loads a file that rank 0 has saved.
    return next((choice for choice in choices if choice.index), choices[0])
