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
        earlier_versions: the versions that the parameter had counted when it last changed its class.
        count: how many edits have been noticed.
        source: what was last copied into a 16-bit weight inside ``gathered()``, for the other ranks' masters.
        handed_out: the tensors that ``.data`` and ``detach()`` have returned.
    """

    def __init__(self) -> None:
        self.digest = 0
        self.earlier_versions = 0
        self.count = 0
        self.source: Tensor | None = None
        self.handed_out: list[weakref.ref[Tensor]] = []
        self._seen = 0  # the version up to which edits of the whole parameter have been noticed
        self._data: Tensor | None = None  # the tensor behind ``.data``, which has a version counter of its own
        # The checksum of a whole weight on the CPU when a tensor over it was handed out. NumPy can write through such a
        # tensor without changing any version.
        self._exposed: int | None = None

    # What the user is given

    def hand_out(self, data: Tensor) -> Tensor:
        """Note a tensor that ``.data`` or ``detach()`` is about to return, and return it."""
        self.handed_out = [reference for reference in self.handed_out if reference() is not None]
        self.handed_out.append(weakref.ref(data))
        return data

    def forget_handed_out(self) -> None:
        self.handed_out = []

    def data_of(self, whole: Tensor) -> Tensor:
        """Return a tensor for ``whole.data``. All such tensors share one version counter, which ``edited`` reads."""
        if self._data is None:
            with _torch.internal_ops():
                self._data = _torch.raw_data.__get__(whole)
        return self.hand_out(self._data.detach())

    def data_version(self) -> int:
        """Return how often the weight has been changed in place through ``.data``."""
        return 0 if self._data is None else _torch.version(self._data)

    def forget_data(self) -> None:
        """Let go of the tensor behind ``.data``, which keeps the weight's memory alive."""
        self._data = None

    def expose(self, whole: Tensor) -> None:
        """Take the checksum of a weight that NumPy may be about to write to."""
        if self._exposed is None and whole.is_cpu:
            self._exposed = checksum(_torch.raw_data.__get__(whole))

    # Versions

    def follow(self, whole: Tensor) -> None:
        """Count edits from now on, in a tensor that has just become the parameter."""
        self._seen = _torch.version(whole)
        self._data = None
        self._exposed = None

    def follow_new_alias(self) -> None:
        """Count edits from now on in an alias that has just been made, and so has version 0."""
        self._seen = 0

    def carry_versions(self, old: Tensor, new: Tensor) -> None:
        """Keep ``Member.version`` as it is, although the parameter is about to be swapped for ``new``."""
        self.earlier_versions += _torch.version(old) - _torch.version(new)

    def skip_version(self) -> None:
        """Do not take the next rise of the version for an edit of the user's. A step raises it, for example."""
        self._seen += 1

    def note_edit(self) -> None:
        """Count an edit that has not raised a version, such as one through a state dict."""
        self.count += 1

    def edited(self, whole: Tensor) -> bool:
        """Return whether ``whole``, the parameter's weights, has been written to since this was last asked."""
        version = _torch.version_of(whole)
        if self._data is not None:
            version += _torch.version(self._data)
        changed = version != self._seen
        self._seen = version
        if self._exposed is not None:
            changed = changed or self._exposed != checksum(_torch.raw_data.__get__(whole))
            self._exposed = None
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
