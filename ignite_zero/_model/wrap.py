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
from ignite_zero._sharding.budget import check_budgets
from ignite_zero._sharding.chunk import Chunk
from ignite_zero._sharding.collect import distribute, reshard
from ignite_zero._sharding.connect import connect, warm_up
from ignite_zero._sharding.footprint import Workload, gradient_bytes, largest_of
from ignite_zero._sharding.fp32 import check_choice
from ignite_zero._sharding.gatherer import too_small
from ignite_zero._sharding.layout import ALIGNMENT, ChunkPlan, choose_chunk_size, find_blocks, plan
from ignite_zero._sharding.member import Member
from ignite_zero._sharding.model import ShardedModel
from ignite_zero._sharding.planner import Choice
from ignite_zero._sharding.stored import named_stored, stored
from ignite_zero._sizes import round_up
from ignite_zero._tensors import views, wrappers
from ignite_zero._tensors.handles import ParamHandle, handle_of, sharded_models_of
from ignite_zero._tensors.parameters import ManagedParameter, bind
from ignite_zero._tensors.proxy import ProxyTensor
from ignite_zero._tensors.search import tensors_in

M = TypeVar("M", bound=nn.Module)
_SET_UP = "sharding the model"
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
    if default is None or default.stage not in _SHARDS_WEIGHTS:
        default = ZeroConfig(stage=3)
    merged = merge(config, settings, default)
    if merged.stage not in _SHARDS_WEIGHTS:
        raise ValueError(f"{name} shards weights, which is stage 3, and stage={merged.stage} was given. Set stage=3.")
    return merged


def config_of(model: nn.Module) -> ZeroConfig | None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"The model must be a torch.nn.Module, not {type(model).__name__}.")
    return next((sharded.choice.requested for sharded in sharded_models_of(model)), None)


def _differences(sharded: ShardedModel, choice: Choice, device: torch.device) -> list[str]:
    """The settings that ``sharded``'s chunks would have to be made anew for."""
    if sharded.choice.is_automatic != choice.is_automatic:
        return ["stage"]
    config = choice.config
    names = {field.name for field in dataclasses.fields(config)} - {*OF_THE_STEP, "loss_scale", "device"}
    found = [name for name in sorted(names) if getattr(sharded.config, name) != getattr(config, name)]
    return found + ["device"] * (sharded.device != device) + ["process_group"] * bool(sharded.group.connection.failure)


def _frozen_otherwise(sharded: ShardedModel) -> bool:
    """Whether weights that could do without a master have been frozen or thawed since the layout, as adapters do."""
    members = ((chunk, member.parameter()) for chunk in sharded.chunks.values() for member in chunk.members)
    return any(chunk.lowered and each is not None and each.requires_grad == chunk.frozen for chunk, each in members)


def apply_sharding(
    model: nn.Module,
    config: ZeroConfig,
    trained: Sequence[Tensor] | None = (),
    states: float = 0,
    facts: Mapping[str, str] | None = None,
    problem: Exception | None = None,
    may_plan_again: bool = True,
) -> RankGroup:
    """Called on every rank: bring the model's parameters, and any others among ``trained``, under ``config``.

    Args:
        trained: the parameters of the optimizer, or ``None`` if it is not known yet whether there will be one.
        states: the optimizer's state for ``trained``, as a multiple of their size.
        facts: what else must be equal on all ranks.
        problem: an error that this rank has found, to be raised on all.
        may_plan_again: whether ``stage="auto"`` may replace an earlier choice for a model that has no optimizer.
    """
    expected = trained
    trained = trained or ()
    group = RankGroup.of(config.process_group, config.timeout)
    group.vote(_SET_UP)
    group.run_collective(_SET_UP, lambda: _prepare_quantised(model))
    own = own_weights(model, trained)
    own_ids = set(map(id, own.values()))
    parameters = {name: tensor for name, tensor in named_stored(model) if id(tensor) not in own_ids}
    known = {id(each) for each in (*model.parameters(), *parameters.values())}
    parameters |= {f"(optimizer).{index}": each for index, each in enumerate(trained) if id(each) not in known}
    earlier: dict[int, views.Views] = {}
    device = group.run_collective(_SET_UP, lambda: compute_device(config, group, parameters.values()))

    def check() -> None:
        if problem:
            raise problem
        checks.check_shard_size(config, group)
        checks.check_own_weights(own, config)
        if trained:  # inside Init, the model may not have all of its modules yet
            check_choice(model, config.fp32_modules)
        checks.check_model(model, parameters, device, group.size)
        earlier.update(views.find_views(parameters, device))

    try:
        group.run_local(_SET_UP, check)
    finally:
        problem = None
    facts = checks.describe(model, parameters, config) | dict(facts or {})
    group.require_equal(_SET_UP, facts, "Every rank must have the same model, optimizer and settings.")

    def choose() -> Choice:
        choice = automatic.choose(config, parameters.values(), expected, states, group, device, may_plan_again)
        _check_other_optimizers(parameters.values(), choice, device)
        return choice

    choice = group.run_collective(_SET_UP, choose)
    fitting = [
        sharded for sharded in sharded_models_of(parameters.values()) if not _differences(sharded, choice, device)
    ]
    fitting = [sharded for sharded in fitting if sharded.optimizers or not _frozen_otherwise(sharded)]
    # Parts that were sharded one by one become one model, under one cap.
    fitting = [sharded for sharded in fitting if sharded.optimizers] or fitting[:1]
    fresh = {
        name: each
        for name, each in parameters.items()
        if not ((handle := handle_of(each)) and handle.sharded in fitting)
    }
    if not fitting:
        fitting = [ShardedModel(choice, group, device, connect(group, device, choice.config))]
        automatic.report(choice, group)
        fitting[0].replace_kept = escaped.replace_kept
        aliases.count_holders()
    fitting[0].choice.reasons.update(choice.reasons)
    for sharded in sharded_models_of(fresh.values()):
        sharded.before_change()
        for chunk in sharded.chunks.in_order():
            chunk.note_change()
    earlier |= {id(each): views.handed_out(each) for each in fresh.values() if handle_of(each)}
    with fitting[0].context, fitting[0].pool.advice, _torch.internal_ops():
        _lay_out(fitting[0], model, fresh, trained, states, earlier)
    for wrapper in wrappers.wrappers_in(model).values():
        wrappers.follow_parts(wrapper)
    return group


def _prepare_quantised(model: nn.Module) -> None:
    for name, wrapper in wrappers.wrappers_in(model).items():
        wrappers.check(name, wrapper)
        wrappers.detach_parts(wrapper)
    bitsandbytes.keep_layout(model)


def _check_other_optimizers(parameters: Collection[Tensor], choice: Choice, device: torch.device) -> None:
    for sharded in sharded_models_of(parameters):
        names = _differences(sharded, choice, device)
        if names and sharded.optimizers:
            gc.collect()
        if names and sharded.optimizers:
            present = getattr(sharded.choice.requested, names[0])
            wanted = getattr(choice.requested, names[0])
            raise ValueError(
                f"Another ZeroOptimizer has sharded this model with {names[0]}={present!r}, "
                f"not {wanted!r}. Give both the same settings, or destroy() the first."
            )


def _lay_out(
    sharded: ShardedModel,
    model: nn.Module,
    fresh: dict[str, Tensor],
    trained: Sequence[Tensor],
    states: float,
    viewed: dict[int, views.Views],
) -> None:
    config, group, context, transport = sharded.config, sharded.group, sharded.context, sharded.context.transport
    if not context.chunk_size:  # budgets may differ by rank, and the layout must not
        context.chunk_size = min(group.gather(_SET_UP, choose_chunk_size(config, model, sharded.device)))
    earlier = {id(chunk): chunk.length for chunk in sharded.chunks.values()}
    persistent = sum(chunk.numel for chunk in sharded.chunks.values() if chunk.resident)
    plans = plan(model, fresh, config, context.chunk_size, persistent)
    holders: dict[int, Chunk | ChunkPlan] = {
        id(each): handle.chunk for each in (*stored(model), *trained) if (handle := handle_of(each))
    }
    holders |= {id(parameter): each for each in plans for parameter in each.parameters.values()}
    where = {key: each for key, each in holders.items() if not each.kind.resident}
    blocks, at_once = _choose_blocks(sharded, model, where)

    replicas = group.size // transport.size
    lengths = {id(each): each.shard_length(transport.size, replicas) for each in plans} | earlier
    chunks: list[Chunk | ChunkPlan] = [*plans, *sharded.chunks.values()]
    sizes = [(lengths[id(each)], each.kind.dtype.itemsize) for each in chunks]
    updated = [
        holders[id(each)] for each in (*model.parameters(), *trained) if each.requires_grad and id(each) in holders
    ]
    widest = max((gradient_bytes(lengths[id(each)], each.kind) for each in updated), default=0)
    gradient = sum(
        each.numel() * holders[id(each)].kind.master_dtype.itemsize for each in trained if each.requires_grad
    )
    training = bool(gradient or sharded.optimizers)
    work = Workload(plans, largest_of(sizes), widest, at_once, gradient, states, training, transport.overlaps)
    leaving = {each._zero.pool for each in fresh.values() if isinstance(each, ManagedParameter)}
    group.run_local(_SET_UP, lambda: check_budgets(sharded.context, work, leaving))
    leaving.clear()
    holders.clear()
    del chunks, updated
    where.clear()

    warm_up(context, plans)
    held = set(tensors_in([vars(each) for each in model.modules()])) if any(viewed.values()) else set()
    for each in plans:
        _fill(sharded, each)
        for parameter in each.parameters.values():
            if found := viewed.pop(id(parameter), None):
                ordinary = each.kind.resident and not each.kind.lowered  # following leaves them their dtype and memory
                now = ordinary or parameter.requires_grad
                now = now or any(isinstance(it, ProxyTensor) or it in held for it, _ in found)
                (views.follow if now else views.follow_when_changed)(found, parameter)
    if not earlier or fresh:
        move_buffers(model, sharded.device, group)
    every_call = bool(config.offload_activations or config.precision or sharded.pool.headroom)
    hooks.install(model, blocks, config, every_call)
    outermost.install(model, context)
    sharded.pool.drop_cache()
    trim_heap()


def _choose_blocks(
    sharded: ShardedModel, model: nn.Module, where: dict[int, Chunk | ChunkPlan]
) -> tuple[list[nn.Module], int]:
    """The modules that get their weights all at once, and the most that one needs. It sets the default cap."""
    gatherer, blocks = sharded.schedule.gatherer, {}
    sizes = {name: where[id(each)].numel for name, each in named_stored(model) if id(each) in where}
    largest = max(sizes.values(), default=0)
    for name, (module, needed) in find_blocks(model, where, sharded.context.chunk_size).items():
        if not gatherer.strict or needed <= gatherer.cap:
            blocks[module] = needed
        elif not any(id(each) in where for child in module.children() for each in stored(child)):
            raise too_small(gatherer.cap, repr(name), needed)  # a parent can leave it to its children; a leaf cannot
    if gatherer.strict and largest > gatherer.cap:
        raise too_small(gatherer.cap, f"the chunk with {max(sizes, key=sizes.__getitem__)!r}", largest)
    inner = {each for block in blocks for child in block.children() for each in child.modules()}
    needs = [needed for block, needed in blocks.items() if block not in inner]
    if largest:
        total = sum({id(each): each.numel for each in where.values()}.values())
        gatherer.set_cap(sharded.context, needs, largest, total)
    return list(blocks), max([largest, *needs])


def _fill(sharded: ShardedModel, layout: ChunkPlan) -> None:
    """Make one chunk from rank 0's values, or from earlier shards. Only one parameter is in transit at a time."""
    group, shards = sharded.group, sharded.context.transport.size
    length = layout.shard_length(shards, group.size // shards)
    ranges = [range(rank % shards * length, (rank % shards + 1) * length) for rank in range(group.size)]
    members, offset = [], 0
    for name, parameter in layout.parameters.items():
        members.append(Member(name, parameter, offset, ranges[group.rank]))
        if isinstance(parameter, ManagedParameter):
            members[-1].original_dtype = parameter._zero.member.original_dtype
        offset += round_up(parameter.numel(), ALIGNMENT)
    chunk = group.run_collective(_SET_UP, lambda: sharded.add_chunk(sharded.next_index, members, layout.kind))

    def piece(member: Member, parameter: Tensor) -> tuple[Member, Tensor]:
        spans = [member.span_in(shard) for shard in ranges]
        if isinstance(parameter, ManagedParameter):
            return member, reshard(group, parameter._zero.local_shard(), spans, _SET_UP)
        flat = member.flatten(parameter.detach()) if group.rank == 0 else None
        return member, distribute(group, flat, spans, parameter.dtype)

    chunk.fill(map(piece, members, layout.parameters.values() if sharded.device.type != "meta" else ()))
    chunk.refresh()
    chunk.wait()
    for index, parameter in enumerate(layout.parameters.values()):
        gradient, previous = _torch.raw_grad.__get__(parameter), vars(parameter).get("_zero")
        if isinstance(previous, ParamHandle) and parameter.grad is not None:  # the mean, which every rank now adds
            gradient = parameter.grad.clone()
        bind(parameter, ParamHandle(sharded, chunk, index))
        if previous is not None and not isinstance(previous, ParamHandle):  # its shard from inside Init
            previous.free()
        if gradient is not None:
            sharded.schedule.reducer.add_earlier(chunk, index, gradient.to(sharded.device))
