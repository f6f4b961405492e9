"""The gradients that lie between a backward and its step when a checkpoint is saved.

A save usually waits for the end of the accumulation window. It cannot wait in a run that has been interrupted, for an
evaluator's score, or in a loop that accumulates by itself, as that of ``create_supervised_trainer`` does. The trainer's
position then counts batches that have not gone into a step. So their gradients are saved too, under ``KEY``.
"""

from collections.abc import Collection, Mapping
from typing import Any

from ignite.engine import Engine, Events
from torch import Tensor

from ignite_zero._engine.extension import extension_of
from ignite_zero._optim.optimizer import ZeroOptimizer
from ignite_zero._optim.step import gradients_are_finite
from ignite_zero._sharding.lazy import read_whole
from ignite_zero._tensors.handles import handle_of
from ignite_zero._tree import StateDict, find

KEY = "ignite_zero_window"  # beside the keys of ``to_save``


def optimizers_before_a_step(objects: StateDict) -> list[str]:
    """Return the names of the optimizers that have, on this rank, gradients which no step has used yet."""
    optimizers = find(objects, ZeroOptimizer)
    return [name for name, obj in optimizers.items() if obj._core.in_window or obj._core.has_unused_gradients()]


class OpenWindow:
    """Gives the gradients of some optimizers, and the counts of the trainers' windows, as a sharded state.

    Args:
        names: the results of ``optimizers_before_a_step`` on all ranks.
    """

    def __init__(self, objects: StateDict, names: Collection[str]) -> None:
        self._optimizers = {name: obj for name, obj in find(objects, ZeroOptimizer).items() if name in names}
        self._trainers = find(objects, Engine)

    def can_be_saved(self) -> bool:
        """Return whether a resumed run could go on from these gradients. Call it on every rank."""
        if not (self._optimizers and self._trainers) or any(map(_has_dropped_window, self._trainers.values())):
            return False
        cores = [optimizer._core for optimizer in self._optimizers.values()]
        for core in cores:
            for sharded in core.sharded_models:
                sharded.schedule.sync_gradients()  # At stage 1, no_sync has kept each rank's gradients on that rank.
        # The weights are still good, and a gradient that is not finite would spoil every run that resumes from them.
        return all(gradients_are_finite(core, core.gradient_norm()) for core in cores)

    def state_dict(self) -> StateDict:
        """Return the state, with this rank's ``LocalShard`` of each gradient. Call ``can_be_saved`` first."""
        windows_by_trainer = {name: extension_of(trainer).windows for name, trainer in self._trainers.items()}
        return {
            "gradients": {name: _gradients_of(optimizer) for name, optimizer in self._optimizers.items()},
            "counts": {name: windows.counts() for name, windows in windows_by_trainer.items() if windows},
        }


def _has_dropped_window(trainer: Engine) -> bool:
    """Return whether the gradients are left over from an exception, which may have come in the middle of a backward."""
    extension = extension_of(trainer)
    return extension.event is Events.EXCEPTION_RAISED or bool(extension.windows and not extension.windows.is_open)


def _parameters_of(optimizer: ZeroOptimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def _gradients_of(optimizer: ZeroOptimizer) -> StateDict:
    """Return the gradients that exist, and the index of each one's parameter in the optimizer."""
    indices = []
    values = []
    for index, parameter in enumerate(_parameters_of(optimizer)):
        handle = handle_of(parameter)
        if handle and handle.chunk.gradients.exists(handle.index):
            indices.append(index)
            values.append(handle.chunk.gradients.local_shard(handle.index))
    return {"indices": indices, "values": values}


def saved_for(objects: StateDict, checkpoint: object) -> StateDict | None:
    """Return the checkpoint's open window, if it has one and ``objects`` has a trainer to go on with it."""
    if isinstance(checkpoint, Mapping) and KEY in checkpoint and find(objects, Engine):
        return checkpoint[KEY]
    return None


def load_gradients(objects: StateDict, saved: StateDict) -> None:
    """Give each optimizer its saved gradients. Call it on every rank."""
    for name, gradients in saved["gradients"].items():
        optimizer: Any = find(objects, object).get(name)
        if optimizer is None:  # The run goes on with a new optimizer, and so with a new window.
            continue
        optimizer.zero_grad()
        parameters = _parameters_of(optimizer)
        for index, value in zip(gradients["indices"], gradients["values"]):
            _set_gradient(parameters[index], read_whole(value))


def _set_gradient(parameter: Tensor, gradient: Tensor) -> None:
    handle = handle_of(parameter)
    if handle is None:  # The run goes on without this package.
        parameter.grad = gradient.to(parameter, copy=True)
        return
    parameter.grad = gradient
    handle.sharded.schedule.reducer.arrivals += 1  # As after a backward, the next save must find it unused.


def reopen_windows(objects: StateDict, saved: StateDict) -> None:
    """Have each trainer's ``ZeroUpdate`` go on with the saved window. Call it after the trainers have been loaded."""
    has_all_gradients = saved["gradients"].keys() <= find(objects, object).keys()
    for name, trainer in find(objects, Engine).items():
        windows = extension_of(trainer).windows
        if windows and has_all_gradients and name in saved["counts"]:
            windows.reopen(saved["counts"][name])
