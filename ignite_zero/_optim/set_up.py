"""Sharding a model for an optimizer, and taking over the state that the optimizer has so far."""

import functools
import gc
from collections.abc import Mapping, Sequence

from torch import Tensor, nn

from ignite_zero import _torch
from ignite_zero._comm.group import RankGroup
from ignite_zero._comm.request import digest
from ignite_zero._config import ZeroConfig
from ignite_zero._model.wrap import apply_sharding
from ignite_zero._optim.kinds import refuse_unsupported
from ignite_zero._optim.models import ModelList, refuse_missing_model
from ignite_zero._optim.outline import State, is_empty, put_together, taken_apart, values_in
from ignite_zero._optim.param_groups import ParamGroup, hyperparameters, parameters_of
from ignite_zero._optim.runner import Runner
from ignite_zero._optim.sharded_state import States
from ignite_zero._sharding.collect import broadcast
from ignite_zero._sharding.member import Member
from ignite_zero._tensors.handles import ParamHandle, handle_of

NOT_SHARDED = (
    "param_groups has gained a parameter that is not part of the sharded model. Add it with add_param_group(), on "
    "every rank."
)


def shard_for_optimizer(
    model: nn.Module, config: ZeroConfig, runner: Runner, groups: Sequence[ParamGroup], earlier: States
) -> RankGroup:
    """Called on every rank: shard the model and the parameters in ``groups``, and return the ranks that share them.

    Args:
        earlier: the state that the optimizer has for those parameters already.
    """
    optimizer = runner.wrapped.optimizer
    parameters = [parameter for group in groups for parameter in parameters_of(group)]
    facts = {"the optimizer's class": runner.wrapped.name} | _facts_to_compare(model, groups, earlier)
    problem = None  # this rank's, which ``apply_sharding`` raises on all ranks
    state_multiple = 0.0
    try:
        refuse_unsupported(optimizer)
        refuse_taken(parameters)
        refuse_missing_model(model, parameters)
        state_multiple = runner.state_multiple()
    except ValueError as error:
        problem = ValueError(*error.args)
    try:
        ranks = apply_sharding(model, config, parameters, state_multiple, facts, problem)
    finally:
        del problem  # its traceback holds this frame, and the cycle would keep the model alive
    if isinstance(model, ModelList):  # each model gets the hooks of an outermost module
        for root in model:
            apply_sharding(root, config, may_plan_again=False)
    return ranks


def _facts_to_compare(model: nn.Module, groups: Sequence[ParamGroup], earlier: States) -> dict[str, str]:
    """Return what must be the same on all ranks, by the names that an error gives."""
    facts = hyperparameters(groups)
    names = {id(parameter): name for name, parameter in model.named_parameters()}
    for index, group in enumerate(groups):
        order = digest([names.get(id(parameter)) for parameter in group["params"]])
        facts[f"the parameters of group {index}"] = f"digest {order:x}"
    shapes = []
    for state in earlier.values():
        shapes.append([getattr(value, "shape", None) for value in values_in(state)])
    facts["the optimizer's state so far, as from load_state_dict()"] = f"digest {digest(shapes):x}"
    return facts


def adopted_states(states: States, runner: Runner, group: RankGroup) -> dict[Tensor, State]:
    """Called on every rank: return the state from before the sharding as rank 0 has it, and as wide as the masters."""
    chosen_dtypes = runner.wrapped.chosen_dtypes()

    def adopt(handle: ParamHandle, key: object, value: object) -> object:
        if not isinstance(value, Tensor):
            return value
        if not runner.is_standard:  # its constructor may have copied the weights, which differed between ranks
            value = broadcast(group, value)
        follows_parameter = value.dtype == handle.member.original_dtype and value.dtype not in chosen_dtypes
        return value.to(handle.chunk.master_dtype) if follows_parameter and key != "step" else value

    adopted = {}
    with _torch.internal_ops():
        for parameter, state in states.items():
            adopted[parameter] = put_together(taken_apart(state, functools.partial(adopt, sharded_handle(parameter))))
    return adopted


def states_of(parameters: Sequence[Tensor], state: Mapping[Tensor, State]) -> dict[Tensor, State]:
    """Return what an optimizer's ``state`` holds for those of ``parameters`` that have any."""
    if not state:
        return {}
    found = {parameter: state[parameter] for parameter in parameters if parameter in state}
    return {parameter: value for parameter, value in found.items() if not is_empty(value)}


def sharded_handle(parameter: Tensor) -> ParamHandle:
    """Return the handle of a parameter in the optimizer's groups, or raise if it is not sharded."""
    handle = handle_of(parameter)
    if handle is None:
        raise ValueError(NOT_SHARDED)
    return handle


def taken_members(parameters: Sequence[Tensor], but: object = None) -> list[Member]:
    """Return the members behind those of ``parameters`` that belong to an optimizer in use, other than ``but``."""
    members = [handle.member for handle in map(handle_of, parameters) if handle]
    members = [member for member in members if member.optimizer() not in (None, but)]
    if members:
        gc.collect()  # an optimizer may have been dropped in a reference cycle, and then all ranks must see it gone
    return [member for member in members if member.optimizer()]


def refuse_taken(parameters: Sequence[Tensor], but: object = None) -> None:
    """Raise if a parameter would be stepped twice, by one optimizer or by two."""
    if len(set(map(id, parameters))) < len(parameters):
        raise ValueError("The optimizer lists a parameter twice. List each once, as model.parameters() does.")
    taken = taken_members(parameters, but)
    if taken:
        raise ValueError(
            f"{taken[0].name!r} already belongs to a ZeroOptimizer. Give each parameter to one optimizer, or build a "
            "new ZeroOptimizer to replace the first."
        )
