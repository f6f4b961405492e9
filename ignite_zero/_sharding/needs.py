"""A model's blocks and ``Workload``, from shapes alone. Sharding and ``ignite-zero estimate`` both get them here."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from torch import Tensor, nn

from ignite_zero._sharding.chunk import Chunk
from ignite_zero._sharding.footprint import Workload, gradient_bytes, largest_of
from ignite_zero._sharding.gatherer import too_small
from ignite_zero._sharding.layout import ChunkPlan, find_blocks
from ignite_zero._sharding.stored import named_stored, stored

_ChunkOf = Mapping[int, Chunk | ChunkPlan]  # by a parameter's id, the chunk that holds it


class ModelNeeds(NamedTuple):
    """What the calls of a model gather, and what its footprint depends on.

    Args:
        blocks: the modules that get their weights all at once.
        block_sizes: the elements that each outermost block gathers.
        largest_chunk: the elements of the largest sharded chunk.
        all_chunks: the elements of all sharded chunks.
    """

    blocks: list[nn.Module]
    block_sizes: list[int]
    largest_chunk: int
    all_chunks: int
    workload: Workload


def needs_of(
    model: nn.Module,
    plans: Sequence[ChunkPlan],
    *,
    chunk_size: int,
    ranks: int,
    shards: int,
    overlaps: bool,
    trained: Sequence[Tensor],
    states: float,
    has_optimizer: bool,
    earlier_chunks: Sequence[Chunk] = (),
    earlier_chunk_of: Mapping[int, Chunk] | None = None,
    strict_cap: int | None = None,
) -> ModelNeeds:
    """Return what ``model`` needs once the chunks in ``plans`` have been added. This changes nothing.

    Args:
        shards: the number of ranks that share one copy of the model.
        overlaps: whether transfers go on during compute.
        trained: the parameters of a new optimizer.
        states: that optimizer's state, as a multiple of the gradient.
        has_optimizer: whether the model is trained even if nothing in ``trained`` needs a gradient.
        earlier_chunks: the chunks that the sharded model has already.
        earlier_chunk_of: by a parameter's id, the chunk that holds it now. ``plans`` take precedence.
        strict_cap: the most elements that may be gathered at once, if the user has set that.

    Raises:
        ValueError: if a chunk or a module without children exceeds ``strict_cap``.
    """
    chunk_of: dict[int, Chunk | ChunkPlan] = dict(earlier_chunk_of or {})
    for plan in plans:
        chunk_of.update(dict.fromkeys(map(id, plan.parameters.values()), plan))
    sharded_chunk_of = {key: chunk for key, chunk in chunk_of.items() if not chunk.kind.resident}

    blocks = _choose_blocks(model, sharded_chunk_of, chunk_size, strict_cap)
    nested: set[nn.Module] = set()
    for block in blocks:
        for child in block.children():
            nested.update(child.modules())
    block_sizes = [size for block, size in blocks.items() if block not in nested]
    largest_chunk = _largest_chunk(model, sharded_chunk_of, strict_cap)
    chunk_sizes = {id(chunk): chunk.numel for chunk in sharded_chunk_of.values()}

    def shard_length(chunk: Chunk | ChunkPlan) -> int:
        return chunk.length if isinstance(chunk, Chunk) else chunk.shard_length(shards, ranks // shards)

    all_chunks: list[Chunk | ChunkPlan] = [*plans, *earlier_chunks]
    largest_shard = largest_of((shard_length(chunk), chunk.kind.dtype.itemsize) for chunk in all_chunks)

    with_gradients = {}  # chunks, by their ids
    for parameter in (*model.parameters(), *trained):
        if parameter.requires_grad and id(parameter) in chunk_of:
            chunk = chunk_of[id(parameter)]
            with_gradients[id(chunk)] = chunk
    gradient_shards = [gradient_bytes(shard_length(chunk), chunk.kind) for chunk in with_gradients.values()]

    trained_bytes = 0
    for parameter in trained:
        if parameter.requires_grad:
            trained_bytes += parameter.numel() * chunk_of[id(parameter)].kind.master_dtype.itemsize

    workload = Workload(
        plans,
        largest_shard,
        widest=max(gradient_shards, default=0),
        at_once=max([largest_chunk, *block_sizes]),
        trained=trained_bytes,
        states=states,
        training=has_optimizer or trained_bytes > 0,
        overlaps=overlaps,
    )
    return ModelNeeds(list(blocks), block_sizes, largest_chunk, sum(chunk_sizes.values()), workload)


def _choose_blocks(model: nn.Module, chunk_of: _ChunkOf, chunk_size: int, cap: int | None) -> dict[nn.Module, int]:
    """Return the blocks, each with the elements that it gathers. One above the cap leaves that to its children."""
    blocks = {}
    for name, (module, size) in find_blocks(model, chunk_of, chunk_size).items():
        if cap is None or size <= cap:
            blocks[module] = size
        elif not any(_has_sharded_weights(child, chunk_of) for child in module.children()):
            raise too_small(cap, repr(name), size)
    return blocks


def _has_sharded_weights(module: nn.Module, chunk_of: _ChunkOf) -> bool:
    return any(id(tensor) in chunk_of for tensor in stored(module))


def _largest_chunk(model: nn.Module, chunk_of: _ChunkOf, cap: int | None) -> int:
    """Return the elements of the model's largest sharded chunk, or raise if they exceed the cap."""
    sizes = {name: chunk_of[id(tensor)].numel for name, tensor in named_stored(model) if id(tensor) in chunk_of}
    largest = max(sizes.values(), default=0)
    if cap is not None and largest > cap:
        name = max(sizes, key=sizes.__getitem__)
        raise too_small(cap, f"the chunk with {name!r}", largest)
    return largest
