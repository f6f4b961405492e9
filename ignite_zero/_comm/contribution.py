"""What one rank adds to a reduce. Its tensors are not joined in advance, since each pass over them takes time."""

from __future__ import annotations

import bisect
import dataclasses
import functools
import itertools
from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor

from ignite_zero import _torch

_FEW_RUNS = 6  # up to this many tensors and gaps are written one by one
_SHORT_GAP = 64  # elements. Shorter gaps can take part in one ``torch.cat``.


@dataclasses.dataclass
class Contribution:
    """Flat tensors at their places in a chunk, with zeros between them.

    Args:
        offsets: where each tensor would start, in order. The same on all ranks, as are ``large`` and ``weight``.
        tensors: the tensors that this rank has, by their index in ``offsets``.
        large: the places of the tensors that are worth a message of their own.
        weight: what each rank's values are multiplied by in the sum.
        scale: what ``tensors`` are divided by first.
        earlier: values for the whole chunk that are added to ``tensors``.
        narrow: a 16-bit dtype that holds every rank's values exactly, if there is one. The same on all ranks.
        may_keep: whether one of ``tensors`` may be read until the reduce is over, and not only at its start.
        kept: the tensors of which ``view_of`` has returned a part.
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
        """Return the contribution that is just one flat tensor."""
        return cls([0], {0: whole})

    def split(self, start: int, stop: int) -> list[range]:
        """Return the elements from ``start`` to ``stop`` as spans, each within one large tensor or outside all."""
        edges = {edge for span in self.large for edge in (span.start, span.stop) if start < edge < stop}
        ordered = sorted({start, stop, *edges})
        return [range(*pair) for pair in itertools.pairwise(ordered)]

    def view_of(self, span: range, dtype: torch.dtype) -> Tensor | None:
        """Return a view of the unweighted values of ``span``, or ``None`` if they would have to be computed."""
        index = bisect.bisect_right(self.offsets, span.start) - 1
        flat = self.tensors.get(index)
        offset = self.offsets[index]
        if flat is None or self.earlier is not None or self.scale != 1 or span.stop > offset + flat.numel():
            return None
        if flat.dtype != dtype or not _torch.holds_its_values(flat) or index not in self._keepable:
            return None
        self.kept.append(flat)
        return flat[span.start - offset : span.stop - offset]

    @functools.cached_property
    def _keepable(self) -> set[int]:
        """The indices that pass ``may_keep``. They are found once, since that test would count our own views too."""
        return {index for index, flat in self.tensors.items() if self.may_keep(flat)}

    def write(self, target: Tensor, start: int, plus: Tensor | None = None, weighted: bool = True) -> None:
        """Set ``target`` to this contribution's elements from ``start`` on, with ``plus`` added."""
        offsets = self.offsets
        stop = start + target.numel()
        weight = self.weight if weighted else 1.0
        runs: list[Tensor | int] = []  # values, and counts of zeros between them
        done = start  # where the runs so far end
        first_index = max(bisect.bisect_right(offsets, start) - 1, 0)
        for index in range(first_index, bisect.bisect_left(offsets, stop)):
            flat = self.tensors.get(index)
            if flat is None:
                continue
            offset = offsets[index]
            numel = flat.numel()
            first = max(offset, start)
            last = min(offset + numel, stop)
            if first < last:
                if first > done:
                    runs.append(first - done)
                runs.append(flat if last - first == numel else flat[first - offset : last - offset])
                done = last
        if done < stop:
            runs.append(stop - done)
        _write(runs, weight / self.scale, target, plus)
        if self.earlier is not None:
            target.add_(self.earlier[start:stop], alpha=weight)


def _write(runs: list[Tensor | int], factor: float, target: Tensor, plus: Tensor | None) -> None:
    """Set ``target`` to ``factor`` times the runs, laid end to end, with ``plus`` added.

    A few tensors take one pass each. Many are joined first, since a second pass costs less than a call for each.
    """

    def scale(values: Tensor, place: Tensor, addend: Tensor | None) -> None:
        if addend is not None:
            torch.add(addend, values, alpha=factor, out=place)
        elif factor != 1:
            torch.mul(values, factor, out=place)
        elif values is not place:
            place.copy_(values)

    gaps = [run for run in runs if isinstance(run, int)]
    dtypes = {run.dtype for run in runs if not isinstance(run, int)}
    if len(runs) > _FEW_RUNS and dtypes == {target.dtype} and max(gaps, default=0) < _SHORT_GAP:
        if gaps:
            zeros = target.new_zeros(_SHORT_GAP)
            runs = [zeros[:run] if isinstance(run, int) else run for run in runs]
        torch.cat(runs, out=target)  # type: ignore[arg-type]
        scale(target, target, plus)
        return
    sizes = [run if isinstance(run, int) else run.numel() for run in runs]
    addends = [None] * len(runs) if plus is None else plus.split_with_sizes(sizes)
    for run, place, addend in zip(runs, target.split_with_sizes(sizes), addends):
        if isinstance(run, int):
            if addend is None:
                place.zero_()
            else:
                place.copy_(addend)
        elif run.dtype == target.dtype:
            scale(run, place, addend)
        else:  # cast first, so that the product is not rounded to 16 bits
            place.copy_(run)
            scale(place, place, addend)
