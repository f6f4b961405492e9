"""Sharding a model in place, and making it an ordinary one again."""

from __future__ import annotations

import dataclasses
import functools
import gc
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from ignite_zero import _torch
from ignite_zero._chunks.budget import check_budgets
from ignite_zero._chunks.chunk import Chunk
from ignite_zero._chunks.collect import broadcast, collect, distribute
from ignite_zero._chunks.gathering import too_small
from ignite_zero._chunks.layout import ChunkPlan, aligned, choose_chunk_size, plan
from ignite_zero._chunks.member import Member
from ignite_zero._chunks.owner import Owner, owners_of
from ignite_zero._config import ZeroConfig, merge
from ignite_zero._memory.heap import trim_heap
from ignite_zero._memory.tiers import DEVICE, HOST
from ignite_zero._model import calls, checks, hooks
from ignite_zero._model.parameters import Managed, Whole, bind, unbind
from ignite_zero._model.slots import Slot, slot_of
from ignite_zero._model.state import check_equal, check_room, part_bytes
from ignite_zero._transfer.connect import connect
from ignite_zero._transfer.team import Team

M = TypeVar("M", bound=nn.Module)
_SET_UP = "sharding the model"


def shard(model: M, config: ZeroConfig | None = None, **settings: Any) -> M:
    """Shard a model's weights without an optimizer: a reference model, a teacher, inference. Call it on every rank.

    Args:
        model: sharded in place, and returned.
        config: by default the one that the model was built under, or else stage 3.
        settings: override ``config``; see :class:`ZeroConfig`.

    Examples:
        >>> reference = shard(torch.nn.Linear(512, 512).requires_grad_(False))
    """
    config = stage_3(config, settings, config_of(model), "shard")
    if config.max_grad_norm is not None:
        raise ValueError("max_grad_norm belongs to an optimizer, and shard() makes none. Pass it to ZeroOptimizer.")
    adopt(model, config)
    return model


def unshard(model: M, keep_weights: bool = True) -> M:
    """Make a sharded model an ordinary one on the CPU, or on ``meta`` without ``keep_weights``. Call it on every rank.

    Its optimizers are destroyed with it. An ordinary model is returned as it is.
    """
    dissolve(model, owners_of(model), keep_weights)
    return model


def stage_3(
    config: ZeroConfig | None, settings: Mapping[str, Any], default: ZeroConfig | None, name: str
) -> ZeroConfig:
    if default is None or default.stage != 3:
        default = ZeroConfig(stage=3)
    merged = merge(config, {"stage": 3, **settings} if config is None else settings, default)
    if merged.stage != 3:
        raise ValueError(f"{name} shards weights, which is stage 3, and stage={merged.stage} was given. Set stage=3.")
    return merged


def config_of(model: nn.Module) -> ZeroConfig | None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"The model must be a torch.nn.Module, not {type(model).__name__}.")
    return next((owner.config for owner in owners_of(model)), None)


def _differences(owner: Owner, config: ZeroConfig, device: torch.device) -> list[str]:
    """The settings that ``owner``'s chunks would have to be made anew for."""
    names = {field.name for field in dataclasses.fields(config)} - {"max_grad_norm", "loss_scale", "device"}
    found = [name for name in sorted(names) if getattr(owner.config, name) != getattr(config, name)]
    return found + ["device"] * (owner.device != device) + ["process_group"] * bool(owner.team.failure)


def adopt(
    model: nn.Module,
    config: ZeroConfig,
    trained: Sequence[Tensor] = (),
    states: float = 0,
    facts: Mapping[str, str] | None = None,
    problem: Exception | None = None,
) -> Team:
    """Called on every rank: bring the model's parameters, and any others among ``trained``, under ``config``.

    Args:
        states: the optimizer's state for ``trained``, as a multiple of their size.
        facts: what else must be equal on all ranks.
        problem: an error that this rank has found, to be raised on all.
    """
    team, timeout = Team.of(config.process_group, config.timeout), config.timeout
    parameters: dict[str, Tensor] = dict(model.named_parameters())
    known = set(map(id, parameters.values()))
    parameters |= {f"(optimizer).{index}": each for index, each in enumerate(trained) if id(each) not in known}

    team.vote(_SET_UP, 0, timeout)
    device = team.attempt(_SET_UP, lambda: checks.compute_device(config, team, parameters.values()), timeout)

    def check() -> None:
        if problem:
            raise problem
        checks.check_shard_size(config, team)
        checks.check_model(model, parameters, device)
        _check_owners(parameters.values(), config, device)

    try:
        team.run(_SET_UP, check, timeout)
    finally:
        problem = None
    facts = checks.describe(model, parameters, config) | dict(facts or {})
    team.require_equal(_SET_UP, facts, "Every rank must have the same model, optimizer and settings.", timeout)

    fitting = [owner for owner in _owners(parameters.values()) if not _differences(owner, config, device)]
    # Parts that were sharded one by one become one model, under one cap.
    fitting = [owner for owner in fitting if owner.optimizers] or fitting[:1]
    fresh = {
        name: each for name, each in parameters.items() if not ((slot := slot_of(each)) and slot.chunk.owner in fitting)
    }
    if not fitting:
        team.meet_in_shared_memory(config.shared_memory, timeout)
        transport = connect(team, device, checks.check_shard_size(config, team), config.shared_memory, timeout)
        fitting = [Owner(config, team, device, transport)]
    with _torch.plumbing():
        _lay_out(fitting[0], model, fresh, trained, states)
    return team


def _owners(parameters: Iterable[Tensor]) -> list[Owner]:
    return list(dict.fromkeys(slot.chunk.owner for slot in map(slot_of, parameters) if slot))


def _check_owners(parameters: Collection[Tensor], config: ZeroConfig, device: torch.device) -> None:
    for owner in _owners(parameters):
        names = _differences(owner, config, device)
        if names and owner.optimizers:
            gc.collect()
        if names and owner.optimizers:
            raise ValueError(
                f"Another ZeroOptimizer has sharded this model with {names[0]}={getattr(owner.config, names[0])!r}, "
                f"not {getattr(config, names[0])!r}. Give both the same settings, or destroy() the first."
            )


def _lay_out(
    owner: Owner, model: nn.Module, fresh: dict[str, Tensor], trained: Sequence[Tensor], states: float
) -> None:
    config, team = owner.config, owner.team
    total = sum(each.numel() for each in model.parameters())
    if not owner.chunk_size:  # budgets may differ by rank, and the layout must not
        size = choose_chunk_size(config, total, owner.device)
        owner.chunk_size = min(team.gather(_SET_UP, size, owner.timeout))
    plans = plan(
        model, fresh, config, owner.chunk_size, sum(each.numel for each in owner.all_chunks() if each.resident)
    )
    holders: dict[int, Any] = {id(each): slot.chunk for each in model.parameters() if (slot := slot_of(each))}
    holders |= {id(parameter): each for each in plans for parameter in each.parameters.values()}
    blocks, at_once = _choose_blocks(owner, model, {key: each for key, each in holders.items() if not each.resident})

    dtypes = {id(each): slot.chunk.master.dtype for each in trained if (slot := slot_of(each))}
    dtypes |= {id(parameter): each.master_dtype for each in plans for parameter in each.parameters.values()}
    gradient_bytes = sum(each.numel() * dtypes[id(each)].itemsize for each in trained if each.requires_grad)
    leaving = {_account_of(each) for each in fresh.values() if isinstance(each, Managed)}
    team.run(_SET_UP, lambda: check_budgets(owner, plans, at_once, gradient_bytes, states, [*leaving]), owner.timeout)
    leaving.clear()
    holders.clear()

    first = not owner.chunks
    for each in plans:
        _fill(owner, each)
    if first or fresh:
        _move_buffers(model, owner.device, team, owner.timeout)
    hooks.install(model, blocks, config.precision, config.offload_activations or bool(config.precision))
    owner.account.drop_cache()
    trim_heap()


def _account_of(parameter: Any) -> Any:
    source = parameter._zero
    return source.chunk.owner.account if isinstance(source, Slot) else source.store.account


def _choose_blocks(owner: Owner, model: nn.Module, where: dict[int, Any]) -> tuple[list[nn.Module], int]:
    """The modules that are lent their weights, and the most that one needs at once. It sets the default cap."""
    gatherer, blocks = owner.gatherer, []
    largest = at_once = max((each.numel for each in where.values()), default=0)
    for name, (module, chunks) in hooks.find_blocks(model, where, owner.chunk_size).items():
        needed = sum(each.numel for each in chunks)
        if not gatherer.strict or needed <= gatherer.cap:
            blocks.append(module)
            at_once = max(at_once, needed)
        elif not any(id(each) in where for child in module.children() for each in child.parameters()):
            raise too_small(gatherer.cap, repr(name), needed)  # a parent can leave it to its children; a leaf cannot
    if gatherer.strict and largest > gatherer.cap:
        name = next(
            name for name, each in model.named_parameters() if id(each) in where and where[id(each)].numel == largest
        )
        raise too_small(gatherer.cap, f"the chunk with {name!r}", largest)
    if not gatherer.strict and at_once:
        ahead = largest if owner.transport.overlaps or owner.config.offload_params else 0
        gatherer.cap = max(gatherer.cap, at_once + ahead)
    return blocks, at_once


def _fill(owner: Owner, layout: ChunkPlan) -> None:
    """Make one chunk from rank 0's values. Only one parameter is in transit at a time."""
    team, shards = owner.team, owner.transport.size
    length = layout.shard_length(shards, team.size // shards)
    ranges = [range(rank % shards * length, (rank % shards + 1) * length) for rank in range(team.size)]
    members, offset = [], 0
    for name, parameter in layout.parameters.items():
        members.append(Member(name, parameter, offset, ranges[team.rank]))
        if isinstance(parameter, Managed):
            members[-1].original_dtype = parameter._zero.member.original_dtype
        offset += aligned(parameter.numel())
    make = functools.partial(
        Chunk, owner, owner.next_index, members, layout.dtype, layout.master_dtype, layout.resident
    )
    chunk = team.attempt(_SET_UP, make, owner.timeout)

    site = DEVICE if chunk.master.home == DEVICE else HOST
    with chunk.master.visit(site, read=False, write=True) as master:
        master.zero_()
        for member, parameter in zip(members, layout.parameters.values()) if not master.is_meta else ():
            whole = _on_rank_0(parameter, owner)
            flat = member.flatten(whole) if team.rank == 0 else None
            spans = [member.span_in(each) for each in ranges]
            dtype = _part(parameter).dtype if isinstance(parameter, Managed) else parameter.dtype
            master[member.low : member.high].copy_(distribute(team, flat, spans, dtype, owner.timeout))
            del whole, flat
        chunk.publish(master, site)
    if chunk.resident:
        chunk.refresh()
        chunk.wait()
    for index, parameter in enumerate(layout.parameters.values()):
        gradient, previous = _torch.raw_grad.__get__(parameter), vars(parameter).get("_zero")
        bind(parameter, Slot(chunk, index))
        if previous is not None and not isinstance(previous, Slot):
            previous.leave()
        if gradient is not None:  # from a backward before the model was sharded
            owner.reducer.keep(chunk, index, gradient.to(owner.device))


def _part(parameter: Any) -> Any:
    source = parameter._zero
    if isinstance(source, Slot):
        source.chunk.notice_edits()
        return source.chunk.part(source.member)
    return source.part()


def _on_rank_0(parameter: Tensor, owner: Owner) -> Any:
    if not isinstance(parameter, Managed):
        return parameter.detach()
    return collect(owner.team, [_part(parameter)], owner.team.rank == 0, _SET_UP, owner.timeout)[0]


def _move_buffers(model: nn.Module, device: Any, team: Team | None = None, timeout: float | None = None) -> None:
    """With a ``team``, they also become rank 0's."""
    moved: dict[Tensor, Tensor] = {}
    for table in map(_torch.own_buffers, model.modules()):
        for name, buffer in table.items():
            if buffer is not None and buffer not in moved:
                moved[buffer] = buffer.to(device) if not buffer.is_meta else buffer
                if team and team.link.real and buffer.layout == torch.strided and not moved[buffer].is_meta:
                    moved[buffer] = broadcast(team, moved[buffer], timeout)
            table[name] = None if buffer is None else moved[buffer]


def dissolve(model: nn.Module, owners: Sequence[Owner], keep_weights: bool, communicate: bool = True) -> None:
    """Free all that ``owners`` hold. Without communication, weights that this rank does not have whole go to meta."""
    calls.unwind()
    owners = [owner for owner in owners if owner.alive]
    if not owners:
        return
    if communicate:
        check_equal(owners if keep_weights else [], "destroy()")
        owners[0].team.vote("destroy()", 0, owners[0].timeout)
    if keep_weights and communicate:
        parts = [chunk.part(member) for owner in owners for chunk in owner.all_chunks() for member in chunk.members]
        team = owners[0].team
        team.run("destroy()", lambda: check_room(part_bytes(parts), None, "The whole model", team.neighbours))
        del parts
    for owner in owners:
        for optimizer in list(owner.optimizers):
            optimizer._retire()
        with _torch.plumbing():
            for index in sorted(owner.chunks):
                _dissolve_chunk(owner.chunks[index], keep_weights, communicate)
        owner.alive = False
        owner.account.close()
    if not owners_of(model):
        hooks.remove(model)
        with _torch.plumbing():
            _move_buffers(model, "cpu" if keep_weights else "meta")
        for module in model.modules():
            _refresh_weight_lists(module)
    trim_heap()


def _dissolve_chunk(chunk: Chunk, keep_weights: bool, communicate: bool) -> None:
    owner = chunk.owner
    chunk.notice_edits()
    for member in chunk.members:
        parameter, values = member.parameter(), None
        local = isinstance(parameter, Whole) and (chunk.master is chunk.weights or not communicate)
        if keep_weights and owner.device.type != "meta":
            if communicate and not (chunk.resident and chunk.master is chunk.weights):
                values = collect(owner.team, [chunk.part(member)], True, "destroy()", owner.timeout)[0]
            elif owner.transport.size == 1:
                values = member.shaped(chunk.master.read(member.low, member.high).to("cpu", copy=True))
            elif local:
                values = parameter.detach().to("cpu", copy=True)  # type: ignore[union-attr]
        if values is None:
            values = torch.empty_strided(member.shape, member.strides, device="meta")
        if parameter is not None and (slot := slot_of(parameter)) and slot.chunk is chunk:
            unbind(parameter, values.to(member.original_dtype))
    chunk.free()


def _refresh_weight_lists(module: nn.Module) -> None:
    """Recurrent layers keep a list of their weights, which has the last call's aliases. An empty move renews it."""
    if isinstance(module, nn.RNNBase):
        module.to()
