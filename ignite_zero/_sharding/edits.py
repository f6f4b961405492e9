"""Noticing the user's edits of a parameter, so that they reach its master and can be compared between ranks."""

import weakref
import zlib

import torch
from torch import Tensor

from ignite_zero import _torch
from ignite_zero._sharding.lazy import FileTensor

WEIGHTS_DIFFER = (
    "was edited on some ranks only, or in different ways. Make the same edit on every rank, or make it on rank 0 "
    "inside `with gathered(model, write=True)`. To read weights on one rank while they change, use ZeroStatsHandler."
)
GRADIENTS_DIFFER = (
    "was cleared or edited on some ranks only, or in different ways. Clear, edit and read gradients on every rank. "
    "To log them from one rank, use ZeroStatsHandler."
)
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32}
# How many elements a checksum adds into one wrapping sum. It is odd, so rows of different constants never sum alike.
_ROW = 1021


class EditTracker:
    """Follows one parameter's version counters.

    Attributes:
        digest: stands for the edits since the ranks last agreed, and must be the same on all ranks.
        seen: the version up to which edits of the whole parameter have been noticed.
        earlier_versions: the versions that the parameter had counted when it last changed its class.
        data: the tensor behind ``.data``, which has a version counter of its own.
        exposed: the checksum of a whole weight on the CPU when a tensor over it was handed out. NumPy can write through
            such a tensor without changing any version.
        count: how many edits have been noticed.
        source: what was last copied into a 16-bit weight inside ``gathered()``, for the other ranks' masters.
        handed_out: the tensors that ``.data`` and ``detach()`` have returned.
    """

    def __init__(self) -> None:
        self.digest = 0
        self.seen = 0
        self.earlier_versions = 0
        self.count = 0
        self.exposed: int | None = None
        self.source: Tensor | None = None
        self.data: Tensor | None = None
        self.handed_out: list[weakref.ref[Tensor]] = []

    def hand_out(self, data: Tensor) -> Tensor:
        """Note a tensor that ``.data`` or ``detach()`` is about to return, and return it."""
        self.handed_out = [reference for reference in self.handed_out if reference() is not None]
        self.handed_out.append(weakref.ref(data))
        return data

    def follow(self, whole: Tensor) -> None:
        """Count edits from now on, in a tensor that has just become the parameter."""
        self.seen = _torch.version(whole)
        self.data = None
        self.exposed = None

    def expose(self, whole: Tensor) -> None:
        """Take the checksum of a weight that NumPy may be about to write to."""
        if self.exposed is None and whole.is_cpu:
            self.exposed = checksum(_torch.raw_data.__get__(whole))

    def edited(self, whole: Tensor) -> bool:
        """Return whether ``whole``, the parameter's weights, has been written to since this was last asked."""
        version = _torch.version_of(whole)
        if self.data is not None:
            version += _torch.version(self.data)
        changed = version != self.seen
        self.seen = version
        if self.exposed is not None:
            changed = changed or self.exposed != checksum(_torch.raw_data.__get__(whole))
            self.exposed = None
        if changed:
            self.count += 1
        return changed


def merged(fine: Tensor, edited: Tensor) -> Tensor:
    """Return the values of ``edited``, but those of ``fine`` wherever ``edited`` only holds their rounding."""
    if edited.element_size() >= fine.element_size():
        return edited
    return torch.where(edited == fine.to(edited.dtype), fine, edited.to(fine.dtype))


def checksum(tensor: Tensor) -> int:
    """Return a cheap digest of the values, by which ranks notice that they wrote different things.

    It is never 0, which stands for no edit. The values are laid out as a table, and both its rows and its columns are
    summed, so that an edit which only moves values is seen too.
    """
    if isinstance(tensor, FileTensor) or tensor.is_meta or not tensor.numel():
        return 1
    bits = tensor.contiguous().view(-1).view(_INTEGERS[min(tensor.element_size(), 4)])
    rows = len(bits) // _ROW
    table = bits[: rows * _ROW].view(rows, _ROW)
    parts = [table.sum(0, dtype=bits.dtype), table.sum(1, dtype=bits.dtype)] if rows else []
    return 1 + zlib.crc32(torch.cat([*parts, bits[rows * _ROW :]]).cpu().numpy().tobytes())
