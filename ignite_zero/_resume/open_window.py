"""The gradients that lie between a backward and its step when a checkpoint is saved.

A save usually waits for the end of the accumulation window. It cannot wait in a run that has been interrupted, for an
evaluator's score, or in a loop that accumulates by itself, as that of ``create_supervised_trainer`` does. The trainer's
position then counts batches that have not gone into a step. So their gradients are saved too, under ``KEY``.
"""

import dataclasses
from collections.abc import Collection, Mapping
from typing import Any

import torch
from ignite.engine import Engine, Events
from torch import Tensor
from torch.amp import GradScaler
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from ignite_zero._checkpoint import fsdp, own_state
from ignite_zero._checkpoint.capture import SAVING
from ignite_zero._checkpoint.formats.common import Extras
from ignite_zero._comm.group import RankGroup
from ignite_zero._engine.extension import extension_of
from ignite_zero._optim.optimizer import ZeroOptimizer
from ignite_zero._optim.step import gradients_are_finite
from ignite_zero._resume import plain_gradients
from ignite_zero._resume.references import used_by_trainers
from ignite_zero._sharding.lazy import read_whole
from ignite_zero._tensors.handles import handle_of
from ignite_zero._tree import StateDict, dotted, find

KEY = "ignite_zero_window"  # beside the keys of ``to_save``
_SCALERS_PROGRESS = ("scale", "_growth_tracker")  # The other keys of a GradScaler's state are the script's settings.


def unlisted_scalers(objects: StateDict) -> list[GradScaler]:
    """Return the trainers' enabled scalers that are not among ``objects``. The gradients have their scale."""
    listed = find(objects, GradScaler).values()
    return [scaler for scaler in used_by_trainers(objects, GradScaler) if scaler.is_enabled() and scaler not in listed]


# Saving


def optimizers_before_a_step(objects: StateDict) -> list[str]:
    """Return the names of the optimizers that have, on this rank, gradients which no step has used yet."""
    return [name for name, optimizer in find(objects, Optimizer).items() if _is_before_a_step(optimizer)]


def _is_before_a_step(optimizer: Optimizer) -> bool:
    if isinstance(optimizer, ZeroOptimizer):
        return optimizer._core.in_window or optimizer._core.has_unused_gradients()
    return plain_gradients.are_unused(optimizer)


@dataclasses.dataclass
class _WindowPart:
    """A part of the window's state, as an object to save. Like any object without shards, it may differ by rank."""

    state: StateDict

    def state_dict(self) -> StateDict:
        return self.state


class OpenWindow:
    """The gradients of some optimizers, the counts of the trainers' windows, and the scales of the gradients.

    Args:
        names: the results of ``optimizers_before_a_step`` on all ranks.
    """

    def __init__(self, objects: StateDict, names: Collection[str]) -> None:
        self._objects = objects
        self._optimizers = {name: obj for name, obj in find(objects, Optimizer).items() if name in names}
        self._trainers = find(objects, Engine)

    def can_be_saved(self, group: RankGroup) -> bool:
        """Return whether a resumed run could go on from these gradients. Call it on every rank."""
        if not (self._optimizers and self._trainers) or any(map(self._has_dropped_window, self._trainers.values())):
            return False
        for optimizer in self._optimizers.values():
            _sync_gradients(optimizer, self._objects, group)
        # The weights are still good, and a gradient that is not finite would spoil every run that resumes from them.
        return all(_has_finite_gradients(optimizer, group) for optimizer in self._optimizers.values())

    def _has_dropped_window(self, trainer: Engine) -> bool:
        """Return whether the gradients are left over from an exception, which may have come in mid-backward."""
        extension = extension_of(trainer)
        has_closed_window = bool(extension.windows and not extension.windows.is_open)
        is_abandoned = has_closed_window and bool(find(self._optimizers, ZeroOptimizer))
        return extension.event is Events.EXCEPTION_RAISED or is_abandoned

    def as_objects(self) -> StateDict:
        """Return the objects to save under ``KEY``. Call ``can_be_saved`` first."""
        counts = {}
        for name, trainer in self._trainers.items():
            windows = extension_of(trainer).windows
            if windows and windows.is_open:
                counts[name] = windows.counts()
        scalers = {}
        for number, scaler in enumerate(unlisted_scalers(self._objects)):
            state = scaler.state_dict()
            scalers[str(number)] = {key: state[key] for key in _SCALERS_PROGRESS}
        gradients = {name: _WindowPart(_gradients_of(optimizer)) for name, optimizer in self._optimizers.items()}
        return {"gradients": gradients, "counts": _WindowPart(counts), "scalers": _WindowPart(scalers)}


def _sync_gradients(optimizer: Optimizer, objects: StateDict, group: RankGroup) -> None:
    """Average the gradients that ``no_sync`` has kept on each rank, at stage 1 or under DDP. Call it on every rank."""
    if isinstance(optimizer, ZeroOptimizer):
        for sharded in optimizer._core.sharded_models:
            sharded.schedule.sync_gradients()
    else:
        wrappers = list(used_by_trainers(objects, DistributedDataParallel))
        plain_gradients.average(wrappers, _parameters_of(optimizer), group)


def _has_finite_gradients(optimizer: Optimizer, group: RankGroup) -> bool:
    """Return whether the optimizer's gradients are finite on all ranks. Call it on every rank."""
    if not isinstance(optimizer, ZeroOptimizer):
        return not group.vote(SAVING, not plain_gradients.are_finite(optimizer))
    return gradients_are_finite(optimizer._core, optimizer._core.gradient_norm())


def _parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def _gradients_of(optimizer: Optimizer) -> StateDict:
    """Return the gradients that exist, and the index of each one's parameter. A sharded one is a ``LocalShard``."""
    gradients: dict[int, object] = {}
    for index, parameter in enumerate(_parameters_of(optimizer)):
        handle = handle_of(parameter)
        if handle and handle.chunk.gradients.exists(handle.index):
            gradients[index] = handle.chunk.gradients.local_shard(handle.index)
        elif not handle and parameter.grad is not None:
            gradients[index] = parameter.grad.detach()
    return {"indices": list(gradients), "values": list(gradients.values())}


# Loading


def saved_for(objects: StateDict, checkpoint: object) -> StateDict | None:
    """Return the checkpoint's open window, if it has one and ``objects`` has a trainer to go on with it."""
    if isinstance(checkpoint, Mapping) and KEY in checkpoint and find(objects, Engine):
        return checkpoint[KEY]
    return None


def _optimizers_to_load(objects: StateDict, saved: StateDict) -> dict[str, Optimizer]:
    """Return the optimizers that have saved gradients. A run with a new optimizer starts a new window."""
    return {name: obj for name, obj in find(objects, Optimizer).items() if name in saved["gradients"]}


def check_scalers(objects: StateDict, saved: StateDict, source: str) -> None:
    """Raise if the saved gradients are to be loaded, and their scale cannot be."""
    if "scalers" not in saved or not _optimizers_to_load(objects, saved):
        return
    found = len(unlisted_scalers(objects))
    if found != len(saved["scalers"]):
        raise ValueError(
            f"{source} holds the gradients of an unfinished accumulation. Its trainer used {len(saved['scalers'])} "
            f"enabled GradScaler beyond to_save, and this one uses {found}, so their scale would be wrong. Nothing was "
            "loaded. Build the same scalers before you resume, or call load_objects without the trainer."
        )


def load_gradients(objects: StateDict, saved: StateDict, extras: Extras, rank: int | None, source: str) -> None:
    """Give each optimizer its saved gradients, and each scaler their scale. Call it on every rank.

    Args:
        rank: this rank's index, or ``None`` if the checkpoint is of another world size.
    """
    plain_gradients.watch_steps(objects)
    optimizers = _optimizers_to_load(objects, saved)
    for name, optimizer in optimizers.items():
        optimizer.zero_grad()
        parameters = _parameters_of(optimizer)
        own_rank = None if isinstance(optimizer, ZeroOptimizer) else rank  # A sharded gradient is one for all ranks.
        for index, value in _saved_gradients(name, saved, extras, own_rank, source).items():
            _set_gradient(parameters[index], read_whole(value))
        plain_gradients.note_loaded(optimizer)
    if optimizers:
        for scaler, progress in zip(unlisted_scalers(objects), saved.get("scalers", {}).values()):
            scaler.load_state_dict(scaler.state_dict() | read_whole(progress))


def _saved_gradients(name: str, saved: StateDict, extras: Extras, rank: int | None, source: str) -> dict[int, Any]:
    """Return one optimizer's gradients by their parameters' indices.

    They differ by rank if the script averages them by hand at the step. Without a ``rank``, their mean is returned.
    """
    state = saved["gradients"][name]
    part_name = dotted((KEY, "gradients", name))
    if part_name not in extras.get("differing", ()):
        return dict(zip(state["indices"], state["values"]))
    ranks: Collection[int] = range(len(extras["ranks"])) if rank is None else [rank]
    means: dict[int, Tensor] = {}
    for saved_rank in ranks:
        ((_, _, own),) = own_state.for_rank([(part_name, None, state)], extras, saved_rank, source, with_buffers=True)
        for index, value in zip(own["indices"], own["values"]):
            share = read_whole(value).cpu() / len(ranks)
            means[index] = means[index] + share if index in means else share
    return means


def _set_gradient(parameter: Tensor, gradient: Tensor) -> None:
    handle = handle_of(parameter)
    if handle:
        parameter.grad = gradient
        handle.sharded.schedule.reducer.arrivals += 1  # As after a backward, the next save must find it unused.
    elif fsdp.is_dtensor(parameter):
        parameter.grad = fsdp.distribute_like(parameter, gradient.to(parameter.dtype))
    elif gradient.layout == torch.strided:
        parameter.grad = torch.empty_like(parameter).copy_(gradient)  # Fused optimizers need the parameter's strides.
    else:
        parameter.grad = gradient.to(parameter.device, parameter.dtype, copy=True)


def reopen_windows(objects: StateDict, saved: StateDict) -> None:
    """Have each trainer's ``ZeroUpdate`` go on with the saved window. Call it after the trainers have been loaded."""
    has_all_gradients = saved["gradients"].keys() <= find(objects, object).keys()
    for name, trainer in find(objects, Engine).items():
        windows = extension_of(trainer).windows
        if windows and has_all_gradients and name in saved["counts"]:
            windows.reopen(saved["counts"][name])
