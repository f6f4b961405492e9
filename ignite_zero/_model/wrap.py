"""Sharding a model in place."""

import dataclasses
import gc
from collections.abc import Collection, Mapping, Sequence
from typing import TypeVar

import torch
from torch import Tensor, nn

from ignite_zero import _torch
from ignite_zero._comm.group import RankGroup
from ignite_zero._config import OF_THE_STEP, Setting, ZeroConfig, merge
from ignite_zero._libraries import bitsandbytes
from ignite_zero._memory.tiers import trim_heap
from ignite_zero._model import aliases, automatic, checks, escaped, hooks, outermost
from ignite_zero._model.buffers import move_buffers
from ignite_zero._model.ddp import own_weights
from ignite_zero._model.device import compute_device
from ignite_zero._model.new_chunks import SET_UP, add_chunks
from ignite_zero._sharding.connect import connect
from ignite_zero._sharding.fp32 import check_choice
from ignite_zero._sharding.model import ShardedModel
from ignite_zero._sharding.planner import Choice
from ignite_zero._sharding.stored import named_stored
from ignite_zero._tensors import arrays, views, wrappers
from ignite_zero._tensors.handles import handle_of, sharded_models_of

M = TypeVar("M", bound=nn.Module)
_SHARDS_WEIGHTS = (3, "auto")  # stages


def shard(model: M, config: ZeroConfig | None = None, **settings: Setting) -> M:
    """Shard a model's weights without an optimizer: a reference model, a teacher, inference. Call it on every rank.

    Args:
        model: sharded in place, and returned.
        config: by default the one that the model was built under, or else stage 3.
        settings: override ``config``; see :class:`ZeroConfig`.

    Examples:
        >>> reference = shard(torch.nn.Linear(512, 512).requires_grad_(False))
    """
    config = stage_3(config, settings, config_of(model), "shard")
    for name in OF_THE_STEP:
        if getattr(config, name) != getattr(ZeroConfig, name):
            raise ValueError(f"{name} belongs to an optimizer, and shard() makes none. Pass it to ZeroOptimizer.")
    check_choice(model, config.fp32_modules)
    apply_sharding(model, config)
    return model


def stage_3(
    config: ZeroConfig | None, settings: Mapping[str, Setting], default: ZeroConfig | None, name: str
) -> ZeroConfig:
    """Return the merged settings for ``shard`` or ``Init``, which ``name`` names. Raise for a stage below 3."""
    if default is None or default.stage not in _SHARDS_WEIGHTS:
        default = ZeroConfig(stage=3)
    merged = merge(config, settings, default)
    if merged.stage not in _SHARDS_WEIGHTS:
        raise ValueError(f"{name} shards weights, which is stage 3, and stage={merged.stage} was given. Set stage=3.")
    return merged


def config_of(model: nn.Module) -> ZeroConfig | None:
    """Return the settings that the user gave when the model was sharded, or ``None`` for an ordinary model."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"The model must be a torch.nn.Module, not {type(model).__name__}.")
    sharded_models = sharded_models_of(model)
    return sharded_models[0].choice.requested if sharded_models else None


def apply_sharding(
    model: nn.Module,
    config: ZeroConfig,
    trained: Sequence[Tensor] | None = (),
    states: float = 0,
    facts: Mapping[str, str] | None = None,
    problem: Exception | None = None,
    may_plan_again: bool = True,
) -> RankGroup:
    """Bring the model's parameters, and any others among ``trained``, under ``config``. Called on every rank.

    Args:
        trained: the parameters of the optimizer, or ``None`` if it is not known yet whether there will be one.
        states: the optimizer's state for ``trained``, as a multiple of their size.
        facts: further values that must be equal on all ranks, by their names in the error.
        problem: an error that this rank has found, to be raised on all.
        may_plan_again: whether ``stage="auto"`` may replace an earlier choice for a model that has no optimizer.
    """
    stepped = trained or ()
    group = RankGroup.of(config.process_group, config.timeout)
    group.vote(SET_UP)
    group.run_collective(SET_UP, lambda: _prepare_quantised(model))
    own = own_weights(model, stepped)
    parameters = _parameters_to_shard(model, stepped, own)
    device = group.run_collective(SET_UP, lambda: compute_device(config, group, parameters.values()))

    # Check each rank's model, and then that all ranks have the same one.
    views_of: dict[int, views.Views] = {}  # by a parameter's id

    def check() -> None:
        if problem:
            raise problem
        checks.check_shard_size(config, group)
        checks.check_own_weights(own, config)
        if stepped:  # inside Init, the model may not have all of its modules yet
            check_choice(model, config.fp32_modules)
        checks.check_model(model, parameters, device, group.size)
        views_of.update(views.find_views(parameters, device))
        arrays.note_arrays(parameters.values(), views_of)

    try:
        group.run_local(SET_UP, check)
    finally:
        problem = None  # its traceback holds this frame, which would make a reference cycle
    facts = checks.describe(model, parameters, config) | dict(facts or {})
    group.require_equal(SET_UP, facts, "Every rank must have the same model, optimizer and settings.")

    # Choose the settings, and the sharded model that takes the parameters.
    def choose() -> Choice:
        choice = automatic.choose(config, parameters.values(), trained, states, group, device, may_plan_again)
        _check_other_optimizers(parameters.values(), choice, device)
        return choice

    choice = group.run_collective(SET_UP, choose)
    kept = _models_to_keep(parameters.values(), choice, device)
    moving = {name: parameter for name, parameter in parameters.items() if not _belongs_to(parameter, kept)}
    target = kept[0] if kept else _new_model(choice, group, device)
    target.choice.reasons.update(choice.reasons)

    # Move the parameters, together with the views that the user holds of them.
    for previous in sharded_models_of(moving.values()):
        previous.user_tensors.before_change()
        for chunk in previous.chunks.in_order():
            chunk.note_change()
    for parameter in moving.values():
        if handle_of(parameter):
            views_of[id(parameter)] = views.handed_out(parameter)
    had_chunks = len(target.chunks) > 0
    with target.context, target.pool.advice, _torch.internal_ops():
        blocks = add_chunks(target, model, moving, stepped, states, views_of)
        if moving or not had_chunks:
            move_buffers(model, target.device, target.group)
        _install_hooks(target, model, blocks)
        target.pool.drop_cache()
        trim_heap()
    for wrapper in wrappers.wrappers_in(model).values():
        wrappers.follow_parts(wrapper)
    arrays.follow_weights(moving.values())
    return group


def _prepare_quantised(model: nn.Module) -> None:
    for name, wrapper in wrappers.wrappers_in(model).items():
        wrappers.check(name, wrapper)
        wrappers.detach_parts(wrapper)
    bitsandbytes.keep_layout(model)


def _parameters_to_shard(model: nn.Module, trained: Sequence[Tensor], own: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return by name the model's stored tensors without each rank's ``own``, and what is ``trained`` outside it."""
    own_ids = set(map(id, own.values()))
    parameters = {name: tensor for name, tensor in named_stored(model) if id(tensor) not in own_ids}
    in_model = set(map(id, (*model.parameters(), *parameters.values())))
    for index, parameter in enumerate(trained):
        if id(parameter) not in in_model:
            parameters[f"(optimizer).{index}"] = parameter
    return parameters


def _differences(sharded: ShardedModel, choice: Choice, device: torch.device) -> list[str]:
    """Return the names of the settings for which the chunks of ``sharded`` would have to be made anew."""
    if sharded.choice.is_automatic != choice.is_automatic:
        return ["stage"]
    config = choice.config
    names = {field.name for field in dataclasses.fields(config)} - {*OF_THE_STEP, "loss_scale", "device"}
    differences = [name for name in sorted(names) if getattr(sharded.config, name) != getattr(config, name)]
    if sharded.device != device:
        differences.append("device")
    if sharded.group.connection.failure:
        differences.append("process_group")
    return differences


def _was_frozen_or_thawed(sharded: ShardedModel) -> bool:
    """Return whether a 16-bit weight has been frozen or thawed since the layout, as happens when adapters are added.

    That changes whether the weight needs a master.
    """
    for chunk in sharded.chunks.values():
        if not chunk.lowered:
            continue
        for member in chunk.members:
            parameter = member.parameter()
            if parameter is not None and parameter.requires_grad == chunk.frozen:
                return True
    return False


def _models_to_keep(parameters: Collection[Tensor], choice: Choice, device: torch.device) -> list[ShardedModel]:
    """Return the sharded models of ``parameters`` whose chunks stay as they are. The first takes the other parameters.

    Parts that were sharded one by one become one model under one cap, unless they have optimizers.
    """
    alike = [sharded for sharded in sharded_models_of(parameters) if not _differences(sharded, choice, device)]
    with_optimizers = [sharded for sharded in alike if sharded.optimizers]
    if with_optimizers:
        return with_optimizers
    unchanged = [sharded for sharded in alike if not _was_frozen_or_thawed(sharded)]
    return unchanged[:1]


def _belongs_to(parameter: Tensor, sharded_models: Collection[ShardedModel]) -> bool:
    handle = handle_of(parameter)
    return handle is not None and handle.sharded in sharded_models


def _new_model(choice: Choice, group: RankGroup, device: torch.device) -> ShardedModel:
    sharded = ShardedModel(choice, group, device, connect(group, device, choice.config))
    automatic.report(choice, group)
    sharded.user_tensors.replace_kept_views = escaped.replace_kept_views
    aliases.count_holders()
    return sharded


def _install_hooks(sharded: ShardedModel, model: nn.Module, blocks: list[nn.Module]) -> None:
    config = sharded.config
    has_arrays = any(arrays.memory_of(parameter) is not None for parameter in model.parameters())
    every_call = bool(config.offload_activations or config.precision or sharded.pool.headroom or has_arrays)
    hooks.install(model, blocks, config, every_call)
    outermost.install(model, sharded.context)


def _check_other_optimizers(parameters: Collection[Tensor], choice: Choice, device: torch.device) -> None:
    """Raise if a living optimizer has sharded some of ``parameters`` with other settings."""
    for sharded in sharded_models_of(parameters):
        names = _differences(sharded, choice, device)
        if names and sharded.optimizers:
            gc.collect()  # a dropped optimizer may be waiting in a reference cycle
        if names and sharded.optimizers:
            present = getattr(sharded.choice.requested, names[0])
            wanted = getattr(choice.requested, names[0])
            raise ValueError(
                f"Another ZeroOptimizer has sharded this model with {names[0]}={present!r}, "
                f"not {wanted!r}. Give both the same settings, or destroy() the first."
            )
