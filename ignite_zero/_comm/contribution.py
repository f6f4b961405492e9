"""What one rank adds to a reduce. It is never put together as a whole, since each pass over it costs."""

from __future__ import annotations

import bisect
import dataclasses
import functools
import itertools
from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor

from ignite_zero import _torch

_FEW = 6
_SHORT_GAP = 64


@dataclasses.dataclass
class Contribution:
    """Flat tensors at their places in a chunk, with zeros between them.

    Args:
        offsets: where each tensor would start, in order. The same on all ranks, as are ``large`` and ``weight``.
        tensors: those that this rank has, by their index in ``offsets``.
        large: the places of those that are worth a message of their own.
        weight: what each rank's values are multiplied by in the sum.
        scale: what ``tensors`` are divided by first.
        earlier: values for the whole chunk that are added to them.
        narrow: a 16-bit dtype that holds every rank's values exactly, if there is one. The same on all ranks.
        may_keep: whether one of ``tensors`` may be read until the reduce is over, and not only at its start.
        kept: those of which ``view_of`` has returned a part.
    """

    offsets: Sequence[int]
    tensors: Mapping[int, Tensor]
    large: Sequence[range] = ()
    weight: float = 1.0
    scale: float = 1.0
    earlier: Tensor | None = None
    narrow: torch.dtype | None = None
    may_keep: Callable[[Tensor], bool] = lambda tensor: True
    kept: list[Tensor] = dataclasses.field(default_factory=list)

    @classmethod
    def of(cls, whole: Tensor) -> Contribution:
        return cls([0], {0: whole})

    def split(self, start: int, stop: int) -> list[range]:
        """Split those elements into spans that are either part of one large tensor or of none."""
        edges = {edge for span in self.large for edge in (span.start, span.stop) if start < edge < stop}
        ordered = sorted({start, stop, *edges})
        return [range(*pair) for pair in itertools.pairwise(ordered)]

    def view_of(self, span: range, dtype: torch.dtype) -> Tensor | None:
        """The unweighted values of ``span``, if they are in memory just as they are wanted."""
        index = bisect.bisect_right(self.offsets, span.start) - 1
        flat, offset = self.tensors.get(index), self.offsets[index]
        if flat is None or self.earlier is not None or self.scale != 1 or span.stop > offset + flat.numel():
            return None
        if flat.dtype != dtype or not _torch.holds_its_values(flat) or index not in self._keepable:
            return None
        self.kept.append(flat)
        return flat[span.start - offset : span.stop - offset]

    @functools.cached_property
    def _keepable(self) -> set[int]:
        """Computed once, before ``view_of`` makes another view of any."""
        return {index for index, flat in self.tensors.items() if self.may_keep(flat)}

    def write(self, target: Tensor, start: int, plus: Tensor | None = None, weighted: bool = True) -> None:
        """Set ``target`` to the elements from ``start`` on, and ``plus``."""
        offsets, stop, weight = self.offsets, start + target.numel(), self.weight if weighted else 1.0
        runs: list[Tensor | int] = []  # values, and counts of zeros between them
        done = start
        for index in range(max(bisect.bisect_right(offsets, start) - 1, 0), bisect.bisect_left(offsets, stop)):
            if (flat := self.tensors.get(index)) is None:
                continue
            offset, numel = offsets[index], flat.numel()
            first, last = max(offset, start), min(offset + numel, stop)
            if first < last:
                if first > done:
                    runs.append(first - done)
                runs.append(flat if last - first == numel else flat[first - offset : last - offset])
                done = last
        _write(runs + [stop - done] * (done < stop), weight / self.scale, target, plus)
        if self.earlier is not None:
            target.add_(self.earlier[start:stop], alpha=weight)


def _write(runs: list[Tensor | int], factor: float, target: Tensor, plus: Tensor | None) -> None:
    """Large tensors take one pass. For many small ones, a second pass costs less than a call for each."""

    def scale(values: Tensor, place: Tensor, other: Tensor | None) -> None:
        if other is not None:
            torch.add(other, values, alpha=factor, out=place)
        elif factor != 1:
            torch.mul(values, factor, out=place)
        elif values is not place:
            place.copy_(values)

    dense = [run < _SHORT_GAP if isinstance(run, int) else run.dtype == target.dtype for run in runs]
    if len(runs) > _FEW and all(dense):
        zeros = target.new_zeros(_SHORT_GAP)
        scale(torch.cat([zeros[:run] if isinstance(run, int) else run for run in runs], out=target), target, plus)
        return
    sizes = [run if isinstance(run, int) else run.numel() for run in runs]
    others = [None] * len(runs) if plus is None else plus.split_with_sizes(sizes)
    for run, place, other in zip(runs, target.split_with_sizes(sizes), others):
        if isinstance(run, int):
            place.zero_() if other is None else place.copy_(other)
        else:
            scale(run if run.dtype == target.dtype else place.copy_(run), place, other)
