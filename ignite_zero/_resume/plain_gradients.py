"""The gradients of an optimizer that is no ``ZeroOptimizer``, and whether they are still to go into a step.

Most loops leave the gradients in place after the step, so their presence says nothing. They count as unused if the
optimizer has not stepped since the trainer's iteration began.
"""

import contextlib
import weakref

import torch
import torch.distributed as dist
from ignite.engine import Engine, Events
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from ignite_zero._checkpoint import finite, fsdp
from ignite_zero._checkpoint.capture import SAVING
from ignite_zero._comm.group import RankGroup
from ignite_zero._engine.extension import extend, extension_of, is_running
from ignite_zero._optim.optimizer import ZeroOptimizer
from ignite_zero._tensors.handles import handle_of
from ignite_zero._tree import StateDict, find


class _StepWatch:
    """Notes whether one optimizer has stepped in the present iteration.

    Attributes:
        engines: those that are saved with the optimizer. An evaluator may be among them.
    """

    def __init__(self, has_stepped: bool) -> None:
        self.has_stepped = has_stepped
        self.engines: weakref.WeakSet[Engine] = weakref.WeakSet()

    def after_step(self, *_: object) -> None:
        self.has_stepped = True

    def after_handlers(self, engine: Engine, event: Events) -> None:
        if event is not Events.ITERATION_STARTED:
            return
        # An evaluator's iterations come while the trainer is in the handler that runs the evaluator.
        if not any(extension_of(other).in_handlers for other in self.engines):
            self.has_stepped = False


_watches: weakref.WeakKeyDictionary[Optimizer, _StepWatch] = weakref.WeakKeyDictionary()


def watch_steps(objects: StateDict) -> None:
    """Follow the steps of the plain optimizers among ``objects`` from now on, if there is a trainer among them."""
    trainers = find(objects, Engine).values()
    if not trainers:
        return
    for optimizer in find(objects, Optimizer).values():
        if isinstance(optimizer, ZeroOptimizer):
            continue
        if optimizer not in _watches:
            # In a run that is under way, it is not known whether the optimizer has stepped.
            _watches[optimizer] = _StepWatch(has_stepped=not any(map(is_running, trainers)))
            # A wrapper that does not call Optimizer.__init__ takes no hook. Its gradients are then always saved.
            with contextlib.suppress(AttributeError):
                optimizer.register_step_post_hook(_watches[optimizer].after_step)
        watch = _watches[optimizer]
        for trainer in trainers:
            if trainer not in watch.engines:
                watch.engines.add(trainer)
                extend(trainer).after_handlers.insert(0, watch.after_handlers)


def note_loaded(optimizer: Optimizer) -> None:
    """Count the gradients that were loaded for a watched optimizer as unused."""
    if optimizer in _watches:
        _watches[optimizer].has_stepped = False


def are_unused(optimizer: Optimizer) -> bool:
    """Return whether a watched optimizer is between a backward and its step on this rank."""
    if optimizer not in _watches or _watches[optimizer].has_stepped:
        return False
    # After an overflow, a GradScaler leaves the step out and the gradients in place.
    return bool(_local_gradients(optimizer)) and are_finite(optimizer)


def are_finite(optimizer: Optimizer) -> bool:
    """Return whether this rank's gradients hold neither NaN nor infinity."""
    return not any(finite.in_state((), _local_gradients(optimizer)))


def average(wrappers: list[DistributedDataParallel], parameters: list[Tensor], group: RankGroup) -> None:
    """Replace the dense gradients of those parameters that DDP manages by their mean. Call it on every rank.

    The window's last backward then gives the same sums as it would have, and a checkpoint holds one copy for all ranks.
    If the ranks have found different ``wrappers``, nothing is averaged, and each rank saves its own gradients.
    """
    indices_by_wrapper = [_managed_by(wrapper, parameters) for wrapper in wrappers]
    if any(found != indices_by_wrapper for found in group.gather(SAVING, indices_by_wrapper)):
        return
    for wrapper, indices in zip(wrappers, indices_by_wrapper):
        all_ranks_are_here = set(dist.get_process_group_ranks(wrapper.process_group)) <= set(group.ranks)
        if indices and all_ranks_are_here:
            _average_over(wrapper.process_group, [parameters[index] for index in indices])


def _managed_by(wrapper: DistributedDataParallel, parameters: list[Tensor]) -> list[int]:
    """Return the indices of the parameters whose gradients the wrapper averages."""
    named = wrapper.module.named_parameters()
    managed_ids = {id(parameter) for name, parameter in named if name not in wrapper.parameters_to_ignore}
    return [index for index, parameter in enumerate(parameters) if id(parameter) in managed_ids]


def _average_over(group: dist.ProcessGroup, managed: list[Tensor]) -> None:
    # A rank has no gradient for a layer that it has not run.
    own_flags = [(weight.grad is not None, weight.grad is not None and weight.grad.is_sparse) for weight in managed]
    flags = torch.tensor(own_flags, dtype=torch.int32, device=managed[0].device)
    dist.all_reduce(flags, dist.ReduceOp.MAX, group)
    for parameter, (exists, is_sparse) in zip(managed, flags.tolist()):
        if is_sparse or not exists:
            continue
        if parameter.grad is None:
            parameter.grad = torch.zeros_like(parameter)
        gradient = parameter.grad.detach()
        share = (gradient / group.size()).contiguous()
        dist.all_reduce(share, group=group)
        gradient.copy_(share)


def _local_gradients(optimizer: Optimizer) -> list[Tensor]:
    """Return the gradients that exist. Of one that FSDP2 shards, return this rank's part."""
    gradients = []
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            gradient = None if handle_of(parameter) else parameter.grad
            if gradient is not None:
                gradients.append(gradient.to_local() if fsdp.is_dtensor(gradient) else gradient)
    return gradients
