"""Whole tensors from the ranks' parts and back, over the hosts' link. This is for state, not for the training step."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ignite_zero._chunks.parts import Part
from ignite_zero._memory.tiers import host_tensor
from ignite_zero._transfer.link import as_bytes
from ignite_zero._transfer.team import Team

_TAG = 1


def collect(team: Team, parts: Sequence[Part], wanted: bool, label: str, timeout: float | None) -> list[Any]:
    """Called on all ranks at once. Those that have ``wanted`` it get whole CPU tensors, and the others ``None``."""
    everyone = team.gather(label, (wanted, [(part.start, part.stop) for part in parts]), timeout)
    takers = [rank for rank, (wants, _) in enumerate(everyone) if wants and rank != team.rank]
    link, results = team.link, []
    for index, part in enumerate(parts):
        flat = host_tensor(math.prod(part.shape), part.dtype) if wanted else None
        mine = part.read() if part.stop > part.start and (wanted or takers) else None
        with team.waiting_for(label, timeout) as patience:
            messages = [link.send(as_bytes(mine), rank, _TAG) for rank in takers] if mine is not None else []
            if flat is not None:
                for rank, (_, spans) in enumerate(everyone):
                    start, stop = spans[index]
                    if stop > start and rank != team.rank:
                        messages.append(link.receive(as_bytes(flat[start:stop]), rank, _TAG))
                if mine is not None:
                    flat[part.start : part.stop].copy_(mine)
            link.finish(messages, patience)
        results.append(None if flat is None else _shaped(flat, part))
    return results


def _shaped(flat: Tensor, part: Part) -> Tensor:
    back = [part.order.index(dim) for dim in range(len(part.order))]
    return flat.view([part.shape[dim] for dim in part.order]).permute(back).data


def distribute(
    team: Team, flat: Tensor | None, spans: Sequence[range], dtype: torch.dtype, timeout: float | None
) -> Tensor:
    """Called on all ranks at once. Each gets its span of rank 0's ``flat``; the others need not pass one."""
    link, span = team.link, spans[team.rank]
    with team.waiting_for("the copy of rank 0's weights", timeout) as patience:
        if team.rank != 0:
            mine = host_tensor(len(span), dtype)
            link.finish([link.receive(as_bytes(mine), 0, _TAG)] if span else [], patience)
            return mine
        assert flat is not None
        if team.size > 1:
            flat = flat.cpu()
            pieces = {rank: flat[each.start : each.stop] for rank, each in enumerate(spans) if rank and each}
            link.finish([link.send(as_bytes(piece), rank, _TAG) for rank, piece in pieces.items()], patience)
        return flat[span.start : span.stop]


def broadcast(team: Team, tensor: Tensor, timeout: float | None) -> Tensor:
    """Called on all ranks at once: ``tensor`` with rank 0's values. It is the same object, unless that is read-only."""
    if not (team.link.real and tensor.numel()):
        return tensor
    flat = tensor.contiguous().view(-1) if team.rank == 0 else None
    values = distribute(team, flat, [range(tensor.numel())] * team.size, tensor.dtype, timeout)
    if team.rank == 0:
        return tensor
    expanded = any(size > 1 and stride == 0 for size, stride in zip(tensor.shape, tensor.stride()))
    return (torch.empty_like(tensor) if expanded or tensor.is_inference() else tensor).copy_(values.view(tensor.shape))
