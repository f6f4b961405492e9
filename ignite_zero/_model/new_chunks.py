"""Moving parameters into new chunks: plan the chunks, check the budgets, and fill them."""

from collections.abc import Mapping, Sequence

from torch import Tensor, nn

from ignite_zero import _torch
from ignite_zero._sharding.budget import check_budgets
from ignite_zero._sharding.chunk import Chunk
from ignite_zero._sharding.collect import distribute, reshard
from ignite_zero._sharding.connect import warm_up
from ignite_zero._sharding.footprint import Workload
from ignite_zero._sharding.layout import ALIGNMENT, ChunkKind, ChunkPlan, choose_chunk_size, plan
from ignite_zero._sharding.member import Member
from ignite_zero._sharding.model import ShardedModel
from ignite_zero._sharding.needs import ModelNeeds, needs_of
from ignite_zero._sharding.stored import stored
from ignite_zero._sizes import round_up
from ignite_zero._tensors import views
from ignite_zero._tensors.handles import ParamHandle, handle_of
from ignite_zero._tensors.parameters import ManagedParameter, bind
from ignite_zero._tensors.proxy import ProxyTensor
from ignite_zero._tensors.search import tensors_in

SET_UP = "sharding the model"  # the label of every meeting during set-up


def add_chunks(
    sharded: ShardedModel,
    model: nn.Module,
    parameters: Mapping[str, Tensor],
    trained: Sequence[Tensor],
    states: float,
    views_of: dict[int, views.Views],
) -> list[nn.Module]:
    """Move ``parameters`` into new chunks of ``sharded``, and return the model's blocks. Called on every rank.

    Args:
        trained: the parameters of a new optimizer.
        states: that optimizer's state, as a multiple of the size of ``trained``.
        views_of: by a parameter's id, the user's views of it. Each entry is removed once its views follow.
    """
    needs = _plan(sharded, model, parameters, trained, states)
    if needs.largest_chunk:
        sharded.schedule.gatherer.set_cap(sharded.context, needs.block_sizes, needs.largest_chunk, needs.all_chunks)
    _check_budgets(sharded, parameters, needs.workload)

    plans = needs.workload.plans
    warm_up(sharded.context, plans)
    on_modules: set[Tensor] = set()
    if any(views_of.values()):
        on_modules = set(tensors_in([vars(module) for module in model.modules()]))
    for chunk_plan in plans:
        _fill(sharded, chunk_plan)
        for parameter in chunk_plan.parameters.values():
            _move_views(views_of.pop(id(parameter), []), parameter, chunk_plan.kind, on_modules)
    return needs.blocks


def _plan(
    sharded: ShardedModel, model: nn.Module, parameters: Mapping[str, Tensor], trained: Sequence[Tensor], states: float
) -> ModelNeeds:
    """Cut ``parameters`` into chunks, and return what the model then needs.

    The result refers to no earlier chunk, so that each of those is freed as soon as its parameters have left it.
    """
    context = sharded.context
    if not context.chunk_size:  # budgets may differ by rank, and the layout must not
        own_choice = choose_chunk_size(sharded.config, model, sharded.device)
        context.chunk_size = min(sharded.group.gather(SET_UP, own_choice))
    earlier_chunks = list(sharded.chunks.values())
    persistent = sum(chunk.numel for chunk in earlier_chunks if chunk.resident)
    earlier_chunk_of: dict[int, Chunk] = {}
    for parameter in (*stored(model), *trained):
        handle = handle_of(parameter)
        if handle:
            earlier_chunk_of[id(parameter)] = handle.chunk
    gatherer = sharded.schedule.gatherer
    return needs_of(
        model,
        plan(model, parameters, sharded.config, context.chunk_size, persistent),
        chunk_size=context.chunk_size,
        ranks=sharded.group.size,
        shards=context.transport.size,
        overlaps=context.transport.overlaps,
        trained=trained,
        states=states,
        has_optimizer=bool(sharded.optimizers),
        earlier_chunks=earlier_chunks,
        earlier_chunk_of=earlier_chunk_of,
        strict_cap=gatherer.cap if gatherer.strict else None,
    )


def _check_budgets(sharded: ShardedModel, parameters: Mapping[str, Tensor], workload: Workload) -> None:
    """Raise on all ranks if the new chunks do not fit on one. The pools that ``parameters`` leave count as free."""
    leaving = {parameter._zero.pool for parameter in parameters.values() if isinstance(parameter, ManagedParameter)}
    sharded.group.run_local(SET_UP, lambda: check_budgets(sharded.context, workload, leaving))
    leaving.clear()


def _fill(sharded: ShardedModel, chunk_plan: ChunkPlan) -> None:
    """Make one chunk from rank 0's values, or from earlier shards. Only one parameter is in transit at a time."""
    group = sharded.group
    shards = sharded.context.transport.size
    length = chunk_plan.shard_length(shards, group.size // shards)
    starts = [(rank % shards) * length for rank in range(group.size)]
    shard_ranges = [range(start, start + length) for start in starts]

    members = []
    offset = 0
    for name, parameter in chunk_plan.parameters.items():
        member = Member(name, parameter, offset, shard_ranges[group.rank])
        if isinstance(parameter, ManagedParameter):
            member.original_dtype = parameter._zero.member.original_dtype
        members.append(member)
        offset += round_up(parameter.numel(), ALIGNMENT)
    chunk = group.run_collective(SET_UP, lambda: sharded.add_chunk(sharded.next_index, members, chunk_plan.kind))

    def own_piece(member: Member, parameter: Tensor) -> tuple[Member, Tensor]:
        spans = [member.span_in(shard) for shard in shard_ranges]
        if isinstance(parameter, ManagedParameter):
            return member, reshard(group, parameter._zero.local_shard(), spans, SET_UP)
        flat = member.flatten(parameter.detach()) if group.rank == 0 else None
        return member, distribute(group, flat, spans, parameter.dtype)

    with_values = [] if sharded.device.type == "meta" else list(chunk_plan.parameters.values())
    chunk.fill(map(own_piece, members, with_values))
    chunk.refresh()
    chunk.wait()
    for index, parameter in enumerate(chunk_plan.parameters.values()):
        _move_parameter(parameter, ParamHandle(sharded, chunk, index))


def _move_parameter(parameter: Tensor, handle: ParamHandle) -> None:
    """Bind a parameter to its place in a filled chunk. A gradient that it has already goes along."""
    previous = vars(parameter).get("_zero")
    gradient = _torch.raw_grad.__get__(parameter)
    if isinstance(previous, ParamHandle) and parameter.grad is not None:
        gradient = parameter.grad.clone()  # the ranks' mean, which stays the mean when every rank adds it
    bind(parameter, handle)
    if previous is not None and not isinstance(previous, ParamHandle):  # its shard from inside Init
        previous.free()
    if gradient is not None:
        handle.sharded.schedule.reducer.add_earlier(handle.chunk, handle.index, gradient.to(handle.sharded.device))


def _move_views(found: views.Views, parameter: Tensor, kind: ChunkKind, on_modules: set[Tensor]) -> None:
    """Have the user's views follow a parameter into its chunk: now, or else once the weight changes.

    Args:
        found: the views of ``parameter``.
        on_modules: the tensors that the model's modules hold as attributes or buffers.
    """
    if not found:
        return
    stay_ordinary = kind.resident and not kind.lowered  # the views keep their dtype, and have memory
    if (
        stay_ordinary
        or parameter.requires_grad
        or any(isinstance(view, ProxyTensor) or view in on_modules for view, _ in found)
    ):
        views.follow(found, parameter)
    else:
        views.follow_when_changed(found, parameter)
